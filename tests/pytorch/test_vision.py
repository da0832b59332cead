"""The drop-in against the installed torchvision."""

import copy
import inspect
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torchvision import ops
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN

from roikernels.torch import vision
from tests.pytorch.cases import upstream

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "mask_rcnn_swap.py")
MODULES = {
    "roi_align": ("RoIAlign", 2, True),
    "roi_pool": ("RoIPool",),
    "ps_roi_align": ("PSRoIAlign", 2),
    "ps_roi_pool": ("PSRoIPool",),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def random_boxes(count, reach):
    corner = torch.rand(count, 2, dtype=torch.float64) * reach / 2
    sides = reach ** (0.3 + 0.7 * torch.rand(count, 1, dtype=torch.float64))
    return torch.cat([corner, corner + sides * (0.5 + torch.rand(count, 2))], 1)


def assert_agree(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs)
    assert ours.is_contiguous()
    grad = upstream(ours)
    torch.testing.assert_close(*[torch.autograd.grad(out, inputs, grad) for out in (ours, theirs)])


@pytest.mark.parametrize("name", vision.__all__)
def test_signatures(name):
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in found]

    ours, theirs = getattr(vision, name), getattr(ops, name)
    assert parameters(ours) == parameters(theirs)
    if inspect.isclass(ours):
        assert parameters(ours.forward) == parameters(theirs.forward)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_functions_and_modules(name, layout):
    x = torch.randn(3, 12, 20, 24, dtype=torch.float64).contiguous(memory_format=layout)
    x.requires_grad_()
    # torchvision's ps_roi_pool has the wrong gradient for boxes that reach the far edges.
    reach = 16 if name == "ps_roi_pool" else 60
    listed = [random_boxes(4, reach), random_boxes(5, reach)]  # the last image has none
    rois = torch.cat([torch.arange(4.0)[:, None] % 3, listed[0]], 1)
    module, *options = MODULES[name]
    ours, theirs = (getattr(library, module)((2, 3), 0.5, *options) for library in (vision, ops))
    assert repr(ours) == repr(theirs)
    for boxes in listed, rois, [*listed, *[listed[0][:0]] * 3]:
        assert_agree(ours(x, boxes), theirs(x, boxes), x)
        assert_agree(*[getattr(lib, name)(x, boxes, 2, 0.5) for lib in (vision, ops)], x)


@pytest.mark.parametrize("name", MODULES)
def test_boxes_get_no_gradient_and_no_warning(name):
    x = torch.randn(1, 4, 8, 8, requires_grad=True)
    flipped_and_far = torch.tensor([[0.0, 90, 90, 80, 80]], requires_grad=True)
    getattr(vision, name)(x, flipped_and_far, 2).sum().backward()
    getattr(vision, name)(x, [flipped_and_far[:, 1:]], 2).sum().backward()
    assert flipped_and_far.grad is None
    assert x.grad is not None
    with pytest.raises(ValueError, match="boxes row 0 must be finite"):
        getattr(vision, name)(x, flipped_and_far * torch.tensor([1, torch.nan, 1, 1, 1]), 2)


def pyramid(strides):
    return {
        str(stride): torch.randn(2, 3, -(-500 // stride), 640 // stride, dtype=torch.float64)
        .contiguous(memory_format=torch.channels_last)
        .requires_grad_()
        for stride in strides
    }


@pytest.mark.parametrize(
    "strides", [(4, 8, 16, 32), (16,), (8, 32), (4, 8, 32), (8, 8, 16), (32, 16), (16, 32, 64)]
)
@pytest.mark.parametrize("rule", [{}, {"canonical_scale": 100, "canonical_level": 3}])
def test_pyramids(strides, rule):
    x = {f"p{n}": pyramid([stride])[str(stride)] for n, stride in enumerate(strides)}
    on_thresholds = torch.tensor([[0, 0, n, n] for n in (0, 50, 56, 100, 112, 224, 448)]).double()
    boxes, shapes = [random_boxes(30, 600), on_thresholds], [(480, 640), (500, 600)]
    ours, theirs = (
        library.MultiScaleRoIAlign([*reversed(x), "absent"], 3, 2, **rule)
        for library in (vision, ops)
    )
    given = {"unused": torch.ones(1), **x}, boxes, shapes
    assert_agree(ours(*given), theirs(*given), list(x.values()))
    assert (repr(ours), ours.scales) == (repr(theirs), theirs.scales)
    assert vars(ours.map_levels) == vars(theirs.map_levels)
    assert torch.equal(ours.map_levels(boxes), theirs.map_levels(boxes))


def test_inferred_scales():
    for rows in range(1, 300, 7):
        x, boxes = {"0": torch.ones(1, 1, rows, 9)}, [torch.tensor([[0.0, 0, 1, 1]])]
        poolers = [library.MultiScaleRoIAlign(["0"], 1, 1) for library in (vision, ops)]
        for pooler in poolers:
            pooler(x, boxes, [(97, 30)])
        assert poolers[0].scales == poolers[1].scales


@pytest.mark.parametrize("size", [np.int16([500, 640]), np.int32([500, 640]), (500.0, 640.0)])
def test_image_shapes_can_be_any_numbers(size):
    pooler = vision.MultiScaleRoIAlign(["8", "32"], 2, 2)
    pooler(pyramid([8, 32]), [random_boxes(3, 400)], [size])
    assert pooler.scales == [1 / 8, 1 / 32]


def test_scales_and_levels_can_be_set():
    x, boxes = pyramid([8, 16]), [random_boxes(5, 400), random_boxes(0, 400)]
    pooled = []
    for library in vision, ops:
        pooler = library.MultiScaleRoIAlign(list(x), 2, 0)
        pooler.scales, pooler.map_levels = [0.1, 0.07], lambda _: torch.tensor([1, 0, 0, 1, 1])
        pooled.append(pooler(x, boxes, []))
    assert_agree(*pooled, list(x.values()))


def test_levels_of_mixed_types_give_the_type_of_the_first():
    x, boxes = pyramid([8, 16]), [random_boxes(9, 600).float()] * 2
    x = {"8": x["8"].half(), "16": x["16"].float()}
    with torch.autocast("cpu", torch.float16):
        ours, theirs = (
            library.MultiScaleRoIAlign(list(x), 2, 2)(x, boxes, [(500, 640)])
            for library in (vision, ops)
        )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.slow
def test_mask_rcnn_has_the_same_losses_gradients_and_detections():
    """In float64, where rounding cannot flip a ReLU or the order of two scores."""
    stages = [torch.nn.Conv2d(3, 4, 4, 4), *[torch.nn.Conv2d(4, 4, 2, 2) for _ in range(3)]]
    names = {name: name for name in "0123"}
    backbone = BackboneWithFPN(torch.nn.Sequential(*stages), names, [4] * 4, 8)
    heads = {"mask_head": torch.nn.Conv2d(8, 256, 1)}
    counts = {"rpn_post_nms_top_n_test": 12, "box_detections_per_img": 3}
    counts["box_batch_size_per_image"] = 12
    theirs = MaskRCNN(backbone, 3, min_size=128, max_size=128, **counts, **heads).double()
    ours = copy.deepcopy(theirs)
    runpy.run_path(EXAMPLE)["swap_poolers"](ours)
    assert type(ours.roi_heads.mask_roi_pool) is vision.MultiScaleRoIAlign
    images = [torch.rand(3, 128, 128).double(), torch.rand(3, 100, 128).double()]
    corners = [[[1.0, 2, 126, 125], [20, 30, 60, 70]], [[40.0, 10, 90, 80]]]
    targets = [
        {
            "boxes": torch.tensor(boxes).double(),
            "labels": torch.arange(len(boxes)) + 1,
            "masks": torch.randint(2, (len(boxes), *image.shape[1:]), dtype=torch.uint8),
        }
        for boxes, image in zip(corners, images, strict=True)
    ]

    def run(model):
        torch.manual_seed(1)
        losses = model.train()(images, targets)
        sum(losses.values()).backward()
        with torch.no_grad():
            detections = model.eval()(images)
        assert all(len(found["masks"]) == 3 for found in detections)
        return losses, [p.grad for p in model.parameters() if p.requires_grad], detections

    want = run(theirs)
    with patch.multiple(ops.boxes, batched_nms=vision.batched_nms, box_iou=vision.box_iou):
        torch.testing.assert_close(run(ours), want)


@pytest.mark.slow
def test_the_example_times_both_poolers(monkeypatch, capsys):
    pytest.importorskip("onnx")
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "--size", "32", "--repeats", "1"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1].startswith("ONNX Runtime finds the same 6 boxes")
    rows = [line for line in lines if line.endswith(" ms")]
    assert [row.split()[3] for row in rows] == ["torchvision", "roikernels"] * 2
