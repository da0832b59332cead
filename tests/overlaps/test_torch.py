"""The PyTorch functions and the drop-in: eager, compiled, exported, scripted and on a GPU."""

import io
import pickle
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision import ops

import roikernels
import roikernels.torch as rkt
from roikernels.torch import vision
from roikernels.torch._export import portable
from roikernels.torch._ops import overlaps
from tests.overlaps.boxes import ROTATED, UPRIGHT, both_kinds, scores_of
from tests.pytorch.test_emulated import gpu, without_planning  # noqa: F401

assert_close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _numpy_back_end():
    with roikernels.cpu_backend("numpy"):
        yield


def candidates(count, kind=UPRIGHT, dtype="float32"):
    arrays = kind.crowd(count, dtype), scores_of(count).astype(dtype), np.arange(count) % 3
    return tuple(map(torch.from_numpy, arrays))


class Detector(torch.nn.Module):
    def __init__(self, kind, size):
        super().__init__()
        (self.iou, self.nms), self.size = kind.functions(rkt), size

    def forward(self, boxes, scores, groups):
        kept = self.nms(boxes, scores, 0.3, groups=groups, size=self.size)
        return kept, self.iou(boxes, boxes[kept], over="first")


def expected(kind, size, boxes, scores, groups):
    kept = kind.nms(boxes, scores, 0.3, groups=groups, size=size)
    return torch.from_numpy(kept), torch.from_numpy(kind.iou(boxes, boxes[kept], over="first"))


any_size = pytest.mark.parametrize("size", [None, 25])


@both_kinds
@any_size
def test_eager_in_every_way(kind, size):
    given = candidates(40, kind)
    want, (boxes, scores, groups) = expected(kind, size, *given), given
    assert_close(Detector(kind, size)(*given), want)
    assert_close(Detector(kind, size)(boxes, scores.tolist(), groups.numpy()), want)
    assert_close(Detector(kind, size)(torch._neg_view(-boxes), scores, groups), want)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(Detector(kind, size)(boxes.clone().requires_grad_(), scores, groups), want)
    assert_close(torch.fx.symbolic_trace(Detector(kind, size))(*given), want)
    with patch.object(portable, "_SERVED", set()):
        iou = kind.functions(rkt)[0](boxes, boxes[want[0]], over="first")
    assert_close(iou, want[1])


def test_clockwise_negates_the_angles():
    boxes, scores, _ = candidates(40, ROTATED)
    mirrored = boxes * torch.tensor([1, 1, 1, 1, -1])
    want = rkt.box_iou_rotated(mirrored, mirrored)
    assert_close(rkt.box_iou_rotated(boxes, boxes, clockwise=True), want)
    want = rkt.nms_rotated(mirrored, scores, 0.3)
    assert_close(rkt.nms_rotated(boxes, scores, 0.3, clockwise=True), want)


def test_a_device_without_kernels_suppresses_on_the_host():
    given = candidates(40)
    assert_close(
        overlaps._suppression_on_host(*given, 0.3, 25, None, False),
        expected(UPRIGHT, 25, *given)[0],
    )


def test_a_dispatch_mode_sees_the_ops():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            names.append(str(op))
            return op(*arguments, **keywords or {})

    names = []
    with Seen():
        Detector(UPRIGHT, None)(*candidates(9))
    assert {"roikernels.nms_forward.default", "roikernels.box_iou_forward.default"} <= set(names)


def test_a_gradient_is_refused_and_never_silently_zero():
    boxes = candidates(5)[0].requires_grad_()
    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        rkt.box_iou(boxes, boxes).sum().backward()


def test_bad_calls():
    boxes, scores, _ = candidates(5)
    with pytest.raises(TypeError, match=r"boxes must be a torch\.Tensor"):
        rkt.nms(boxes.numpy(), scores, 0.5)
    with pytest.raises(TypeError, match="scores must be a plain tensor"):
        rkt.nms(boxes, scores.to_sparse(), 0.5)
    with pytest.raises(ValueError, match="boxes row 0 must be finite"):
        rkt.nms(boxes / 0, scores, 0.5)
    with pytest.raises(ValueError, match="iou_threshold must be from 0 to 1"):
        vision.nms(boxes, scores, -1)
    with pytest.raises(ValueError, match="fmt must be one of xyxy"):
        vision.box_iou(boxes, boxes, "yxyx")
    with pytest.raises(
        ValueError, match=r"boxes2 must have shape \(\.\.\., K, 4\) as xywh, got \[4\]"
    ):
        vision.box_iou(boxes, boxes[0], "xywh")


@pytest.mark.slow
@both_kinds
@any_size
def test_one_compiled_graph_serves_every_count(kind, size):
    torch.compiler.reset()
    model = torch.compile(Detector(kind, size), fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in 40, 33, 70:
            given = candidates(count, kind)
            assert_close(model(*given), expected(kind, size, *given))


@pytest.mark.slow
def test_the_size_can_be_a_symbol_and_the_drop_in_compiles():
    def call(boxes, scores, groups):
        sized = rkt.nms(boxes, scores, 0.3, size=boxes.shape[0])
        return sized, vision.batched_nms(boxes, scores, groups, 0.3), vision.box_iou(boxes, boxes)

    for options in {"fullgraph": True, "dynamic": True}, {}:
        torch.compiler.reset()
        compiled = torch.compile(call, backend="aot_eager", **options)
        with torch._dynamo.config.patch(error_on_recompile=bool(options)):
            for count in 40, 33:
                assert_close(compiled(*candidates(count)), call(*candidates(count)))


@pytest.mark.slow
@both_kinds
@any_size
def test_export(kind, size):
    shapes = [{0: torch.export.Dim("count")}] * 3
    program = torch.export.export(Detector(kind, size), candidates(40, kind), dynamic_shapes=shapes)
    torch.export.save(program, file := io.BytesIO())
    decomposed = program.run_decompositions(rkt.decompositions())
    assert "box_iou" not in decomposed.graph_module.code.replace("box_iou_forward =", "")
    for each in torch.export.load(file), decomposed:
        assert_close(
            each.module()(*candidates(70, kind)), expected(kind, size, *candidates(70, kind))
        )


@pytest.mark.slow
@any_size
def test_the_gpu_path(gpu, size):  # noqa: F811
    givens = [
        (candidates(40)[0] * n, candidates(40)[1].roll(n), candidates(40)[2]) for n in range(1, 6)
    ]
    wanted = [expected(UPRIGHT, size, *given) for given in givens]
    gpu.enter()
    for step, (given, want) in enumerate(zip(givens, wanted, strict=True)):
        with without_planning() if step > 2 else nullcontext():
            assert_close(Detector(UPRIGHT, size)(*given), want)
    assert set(gpu.launches) == {(1, 71)}
    assert not any(gpu.pinned)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("threshold", [0, 0.1, 0.3, 0.7, 1, 1.5])
def test_suppression_is_torchvision_s(dtype, threshold):
    """Whole pixels make overlaps that equal the threshold. Odd values are as a diverging run's."""
    boxes, scores, groups = candidates(400, dtype=dtype)
    boxes = (boxes / 6).round()
    ours = vision.batched_nms(boxes, scores, groups, threshold)
    assert_close(ours, ops.boxes._batched_nms_vanilla(boxes, scores, groups, threshold))
    boxes[:4], boxes[4:8, 2:] = boxes[:4].roll(2, 1), boxes[4:8, :2]
    boxes[8, 0], boxes[9, 2], boxes[10, 1], scores[11] = torch.nan, torch.inf, -torch.inf, torch.nan
    for count in 400, 0:
        given = boxes[:count], scores[:count], threshold
        assert_close(vision.nms(*given), ops.nms(*given))


@pytest.mark.parametrize(
    "threshold", [np.float32(1.5), np.int64(2), np.array(1.5), torch.tensor([1.5]), np.inf]
)
def test_the_drop_in_takes_a_threshold_above_one_in_any_type(threshold):
    boxes, scores, groups = candidates(20)
    want = ops.nms(boxes, scores, threshold)
    assert_close(vision.nms(boxes, scores, threshold), want)
    assert_close(vision.batched_nms(boxes, scores, groups, threshold), want)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("boxes", [(0,), (0, 4), (0, 5), (3, 0), (2, 0, 4)])
@pytest.mark.parametrize("column", [(0,), (0, 1), (3,)])
def test_without_boxes_the_drop_in_checks_no_shape(boxes, column):
    given = torch.ones(boxes), torch.ones(column), torch.ones(column), 0.5
    for function in vision.batched_nms, torch.jit.script(vision.batched_nms):
        assert_close(function(*given), ops.batched_nms(*given))


@pytest.mark.slow
def test_the_drop_in_keeps_bad_boxes_on_a_gpu_too(gpu):  # noqa: F811
    boxes, scores, _ = candidates(60)
    boxes[8, 0], boxes[9, 2], scores[11] = torch.nan, torch.inf, torch.nan
    want = ops.nms(boxes, scores, 0.4)
    gpu.enter()
    assert_close(vision.nms(boxes, scores, 0.4), want)
    assert gpu.launches
    assert_close(vision.nms(boxes[:0], scores, 0.4), want[:0])


TYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int64]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("fmt", ["xyxy", "xywh", "cxcywh"])
def test_box_iou_is_torchvision_s(dtype, fmt):
    boxes = ops.box_convert(candidates(24)[0].div(2).round() * 2, "xyxy", fmt).to(dtype)
    for pair in (
        (boxes[:9], boxes),
        (boxes.view(2, 12, 4), boxes[:5]),
        (boxes, boxes.double()),
        (boxes[:0], boxes),
        (boxes[0], boxes),
    ):
        assert_close(vision.box_iou(*pair, fmt), ops.box_iou(*pair, fmt))


@pytest.mark.parametrize("fmt", ["cxcywhr", "xywhr", "xyxyxyxy"])
def test_rotated_formats_are_torchvision_s(fmt):
    boxes = candidates(30, ROTATED)[0] * torch.tensor([1, 1, 1, 1, 180 / np.pi])
    pair = ops.box_convert(boxes, "cxcywhr", fmt).split([12, 18])
    assert_close(vision.box_iou(*pair, fmt), ops.box_iou(*pair, fmt), atol=1e-4, rtol=0)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_degenerate_boxes_differ_only_where_torchvision_divides_zero_by_zero(requires_grad):
    rows = [[0, 0, 4, 4], [1, 1, 1, 1], [3, 1, 1, 3], [3, 3, 1, 1], [np.nan, 0, 2, 2]]
    boxes = torch.tensor(rows, requires_grad=requires_grad)
    want = ops.box_iou(boxes, boxes).detach()
    want[:4, :4].nan_to_num_(0)
    assert_close(vision.box_iou(boxes, boxes), want, equal_nan=True)


def test_box_iou_has_torchvision_s_derivatives():
    boxes = candidates(20, dtype="float64")[0].div(5).round()  # so that edges coincide
    pair, weights = (boxes[:8].clone(), boxes[4:].clone()), torch.rand(8, 16).double()
    results = []
    for library in vision, ops:
        leaves = [part.clone().requires_grad_() for part in pair]
        with torch.autograd.forward_ad.dual_level():
            dual = library.box_iou(torch.autograd.forward_ad.make_dual(pair[0], pair[0]), pair[1])
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        gradients = torch.autograd.grad(library.box_iou(*leaves), leaves, weights)
        results.append((gradients, tangent, torch.func.jacrev(library.box_iou)(*pair)))
    assert_close(*results)


class Head(torch.nn.Module):
    def forward(self, boxes, scores, groups):
        kept = vision.batched_nms(boxes, scores, groups, 0.3)
        return kept, vision.nms(boxes, scores, 0.4), vision.box_iou(boxes, boxes[kept])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_drop_in_scripts_traces_and_pickles():
    given = candidates(50)
    for model in torch.jit.script(Head()), torch.jit.trace(Head(), candidates(20)):
        torch.jit.save(model, file := io.BytesIO())
        assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(*given), Head()(*given))
    assert pickle.loads(pickle.dumps(vision.nms)) is vision.nms
