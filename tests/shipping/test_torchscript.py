"""Scripted and traced programs: they give the eager results, train, and load in another process."""

import io

import pytest
import torch

from roikernels.torch import vision
from tests.operators.processes import run_python
from tests.pytorch.cases import BY_NAME, assert_identical, for_cases, leaves

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
FUNCTIONS = vision.roi_align, vision.roi_pool, vision.ps_roi_align, vision.ps_roi_pool
MODULES = [
    vision.RoIAlign(2, 1, -1, True),
    vision.RoIPool([2, 3], 0.5),
    vision.PSRoIAlign((2, 2), 0.5, 2),
    vision.PSRoIPool(2, 0.5),
]


def reloaded(program):
    file = io.BytesIO()
    torch.jit.save(program, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def with_gradient(function, x, *others):
    output = function(x := x.detach().requires_grad_(), *others)
    return output.detach(), torch.autograd.grad(output.square().sum(), x)[0]


def forms():
    x, rows = BY_NAME["roi_align"].tensors(channels_last=True).values()
    rows.requires_grad_()
    lists = [rows[:1, 1:], rows[1:, 1:]], [rows[:, 1:]], [rows[:, 1:], rows[:0, 1:], rows[:0, 1:]]
    return [(x, boxes) for boxes in (rows, *lists)]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_scripted_functions(function):
    scripted = torch.jit.script(function)
    for given in forms():
        for options in (2,), ((2, 1), 0.5):
            want = with_gradient(function, *given, *options)
            assert_identical(with_gradient(scripted, *given, *options), want)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: type(module).__name__)
def test_modules(module):
    scripted = reloaded(torch.jit.script(module))
    for x, boxes in forms():
        traced = reloaded(torch.jit.trace(module, (x.detach().requires_grad_(), boxes)))
        for program in scripted, traced:
            assert_identical(with_gradient(program, -x, boxes), with_gradient(module, -x, boxes))


@for_cases()
def test_a_trace_of_any_operator_can_be_saved_while_it_trains(case):
    tensors = case.tensors()
    inputs = tuple(tensors.values())
    leaves(inputs)[0].requires_grad_()
    traced = torch.jit.trace(lambda *a: case.pooled(**dict(zip(tensors, a, strict=True))), inputs)
    got = reloaded(traced)(*inputs)
    assert got.requires_grad
    assert_identical(got, case.pooled(**tensors))


@pytest.mark.parametrize("steps", [(4,), (4, 8, 16), (4, 16)], ids=str)
@pytest.mark.parametrize("was_called", [False, True])
def test_the_pyramid(steps, was_called):
    torch.manual_seed(0)
    x = {str(step): torch.randn(2, 3, 256 // step, 320 // step) for step in steps}
    boxes = [(torch.rand(count, 2, 2) * 256).sort(1)[0].flatten(1) for count in (9, 20)]
    eager, pooler = (vision.MultiScaleRoIAlign(list(x), 3, 2, canonical_scale=100) for _ in "ab")
    given = {**x, "unused": torch.ones(1)}, boxes, [(256, 320), (200, 300)]
    if was_called:
        pooler(*given)
    assert_identical(reloaded(torch.jit.script(pooler))(*given), eager(*given))


def test_a_pooler_with_its_own_levels_is_refused():
    pooler = vision.MultiScaleRoIAlign(["a", "b"], 3, 2)
    pooler.scales, pooler.map_levels = [0.25, 0.125], lambda boxes: torch.cat(boxes)[:, 0].long()
    with pytest.raises(NotImplementedError, match="map_levels"):
        torch.jit.script(pooler)


LOAD = """
import sys, torch, torchvision, roikernels.torch
image, want = torch.load(sys.argv[1])
torch.testing.assert_close(torch.jit.load(sys.argv[2])([image])[1][0], want)
torch.testing.assert_close(torch.jit.load(sys.argv[3])(image), want["masks"])
print(len(want["masks"]))
"""


class Masks(torch.nn.Module):
    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, image):
        return self.detector([image])[0]["masks"]


@pytest.mark.slow
def test_a_detector_loads_in_another_process(tmp_path):
    detection = pytest.importorskip("torchvision.models.detection")
    torch.manual_seed(0)
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    counts = {"rpn_post_nms_top_n_test": 30, "box_detections_per_img": 4}
    model = detection.MaskRCNN(backbone, 3, min_size=64, max_size=64, **counts).eval()
    for name, size in ("box_roi_pool", 7), ("mask_roi_pool", 14):
        setattr(model.roi_heads, name, vision.MultiScaleRoIAlign(list("0123"), size, 2))
    image, paths = torch.rand(3, 64, 64), [tmp_path / name for name in "abc"]
    torch.jit.script(model).save(paths[1])
    torch.jit.trace(Masks(model), torch.rand(3, 64, 64), check_trace=False).save(paths[2])
    with torch.no_grad():
        torch.save((image, model([image])[0]), paths[0])
    printed = run_python("-c", LOAD, *paths, seconds=300, ROIKERNELS_CPU_BACKEND="numpy")
    assert printed.split() == ["4"]
