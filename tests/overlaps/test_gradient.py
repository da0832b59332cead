"""The gradient of paired rotated overlaps, on every back end and in the frameworks."""

from functools import cache, partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import roikernels as rk
import roikernels.torch as rkt
from roikernels.torch._export import portable
from tests.overlaps.boxes import ROTATED, assert_same, on_numpy
from tests.overlaps.test_cuda import cramped, on_a_gpu
from tests.overlaps.test_iou import hard_pairs
from tests.pytorch.test_emulated import gpu  # noqa: F401
from tests.reference import overlaps as reference

BOTH = {"paired": True, "wrt": ("boxes", "others")}
any_divisor = pytest.mark.parametrize("over", ["union", "first"])
any_device = pytest.mark.parametrize("has_kernels", [True, False], ids=["kernels", "composed"])


def pairs(count, dtype="float32"):
    """Return a gradient and pairs of boxes, most of which overlap."""
    boxes = ROTATED.crowd(2 * count, dtype, objects=1)
    boxes[:count:7, 0] += 200
    return np.linspace(-1, 2, count, dtype=dtype), boxes[:count], boxes[count:]


def gradients(backend, boxes, others, **options):
    grad = np.ones(len(boxes))
    return backend.call(rk.box_iou_rotated_backward, grad, boxes, others, **BOTH, **options)


@any_divisor
@pytest.mark.parametrize(("dtype", "count"), [("float32", 70), ("float64", 15)])
def test_central_differences(backend, over, dtype, count):
    given, options = pairs(count, dtype), {"paired": True, "over": over, "clockwise": count > 20}
    both = backend.call(rk.box_iou_rotated_backward, *given, **options, wrt=("others", "boxes"))
    for got, name in zip(both, ("others", "boxes"), strict=True):
        want = reference.box_iou_rotated_backward(*given, **options, wrt=name).astype(dtype)
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-8, strict=True)
        assert_same(backend.call(rk.box_iou_rotated_backward, *given, **options, wrt=name), got)


@cache
def hard_slopes(dtype, over):
    """Return hard pairs, and the least and the greatest that their gradients may be."""
    boxes, others = (a[: 11 * 24] for a in hard_pairs(24, dtype))
    shifted = boxes[:24].copy()
    shifted[:, :2] += shifted[:, 2:4] / 8
    boxes = np.vstack([boxes, shifted])
    others = np.vstack([others, boxes[:24] + np.array([0, 0, 0, 0, np.pi], dtype)])
    options = {"paired": True, "over": over}
    sides = [reference.differences(boxes, others, step, **options) for step in (1e-7, -1e-7)]
    short, long = np.sort(boxes[:, 2:4]).T
    slack = 2e-3 * np.column_stack([*[1 / short] * 4, long / short])
    return boxes, others, np.minimum(*sides) - slack, np.maximum(*sides) + slack


@any_divisor
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_hard_pairs_lie_between_the_one_sided_derivatives(backend, dtype, over):
    boxes, others, least, greatest = hard_slopes(dtype, over)
    got = np.array(gradients(backend, boxes, others, over=over))
    assert np.argwhere(~((least <= got) & (got <= greatest))).tolist() == []
    assert over == "first" or not got[:, :24].any()  # These boxes are equal.


def test_an_edge_on_an_edge_counts_half(backend):
    boxes, others = np.array([[[0, 0, 4, 2, 0.0]], [[2, 0, 4, 2, 0.0]]])
    got = gradients(backend, boxes, others, over="first", clockwise=True)[1]
    assert got.tolist() == [[-2 / 8, 0, 1 / 8, 1 / 8, 0]]


@any_divisor
@pytest.mark.filterwarnings("ignore::roikernels.BoxWarning")
def test_a_box_without_area_has_no_gradient(backend, over):
    flat = ROTATED.of([[1, 1, w, h, 0.3] for w, h in [(0, 4), (4, 0), (0, 0), (-2, 3), (-3, -3)]])
    sound = ROTATED.of([[1, 1, 4, 4, 0.5]] * 5)
    for pair in (flat, sound), (sound, flat), (flat, flat):
        assert not np.any(gradients(backend, *pair, over=over))


@any_divisor
@pytest.mark.filterwarnings("ignore::roikernels.BoxWarning")
def test_extreme_boxes_have_finite_gradients(backend, over):
    values = [0, 1e-15, 1, 3, 1e15, 3e38]
    boxes = np.random.default_rng(0).choice(values, (2, 2000, 5)).astype("float32")
    assert not np.isnan(gradients(backend, *boxes, over=over)).any()
    assert np.isfinite(gradients(backend, *boxes.astype(float), over=over)).all()


def test_inputs_of_any_type_and_strides(backend):
    _, boxes, others = (a.round() for a in pairs(20))
    backward = partial(backend.call, rk.box_iou_rotated_backward, paired=True)
    want = backward(np.full(20, 3, "float32"), boxes, others)
    given = np.broadcast_to(np.int8(3), 20), np.asfortranarray(boxes, "float16"), others.astype(int)
    assert_same(backward(*given), want)
    assert backward([3] * 20, boxes, others.tolist()).dtype == np.float64
    assert backward(want[:0, 0], boxes[:0], []).shape == (0, 5)


def test_bad_calls():
    grad, boxes, others = pairs(4)
    for given, options, message in [
        ((grad, boxes, others), {}, "paired must be True"),
        ((grad[:3], boxes, others), BOTH, r"grad_output must have shape \(4,\)"),
        ((grad, boxes, others[:3]), BOTH, "others must have as many rows"),
        ((grad, boxes, others + np.inf), BOTH, "others row 0 must be finite"),
        ((grad, boxes, others), {"paired": True, "wrt": "x"}, "wrt must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            rk.box_iou_rotated_backward(*given, **options)


@on_a_gpu
def test_bad_boxes_on_the_device(backend):
    _, boxes, others = pairs(12)
    want = np.array(gradients(backend, boxes, others))
    boxes[1, 4], others[2, 0], want[:, 1:3] = np.inf, np.nan, np.nan
    assert_same(np.array(gradients(backend, boxes, backend.place_boxes(others))), want)


@pytest.mark.slow
def test_a_cramped_grid():
    want = on_numpy(rk.box_iou_rotated_backward, *pairs(100), **BOTH)
    got = cramped(rk.box_iou_rotated_backward, *pairs(100), **BOTH)
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-12)


@pytest.fixture
def device(has_kernels):
    """Without kernels, the CPU stands for a device that runs the composition."""
    served = {"cpu"} if has_kernels else set()
    with rk.cpu_backend("numpy"), patch.object(portable, "_SERVED", served):
        yield


def check_autograd(iou, count=20, **options):
    grad, *pair = pairs(count)
    leaves = [torch.tensor(a, requires_grad=True) for a in pair]
    got = torch.autograd.grad(iou(*leaves, paired=True, **options), leaves, torch.tensor(grad))
    want = on_numpy(rk.box_iou_rotated_backward, grad, *pair, **BOTH, **options)
    assert_close(got, tuple(map(torch.tensor, want)))


@any_device
def test_autograd(device):
    check_autograd(rkt.box_iou_rotated)
    check_autograd(rkt.box_iou_rotated, over="first", clockwise=True)
    boxes = torch.tensor(hard_pairs(24)[0][:24], requires_grad=True)
    rkt.box_iou_rotated(boxes, boxes.detach(), paired=True).sum().backward()
    assert not boxes.grad.any()


@any_device
def test_function_transforms(device):
    _, boxes, others = map(torch.tensor, pairs(6))
    iou = partial(rkt.box_iou_rotated, paired=True)
    want = torch.tensor(rk.box_iou_rotated_backward(np.ones(6), boxes, others, paired=True))
    assert_close(torch.func.jacrev(iou)(boxes, others).sum(0), want)
    each = torch.func.vmap(torch.func.grad(lambda a, b: iou(a, b).sum()))
    assert_close(each(boxes.view(2, 3, 5), others.view(2, 3, 5)).view(6, 5), want)


def test_a_table_and_a_second_derivative_are_refused():
    boxes = torch.tensor(pairs(3)[1], requires_grad=True)
    with rk.cpu_backend("numpy"):
        with pytest.raises(NotImplementedError, match="paired=True"):
            rkt.box_iou_rotated(boxes, boxes).sum().backward()
        loss = rkt.box_iou_rotated(boxes, boxes + 1, paired=True).sum()
        with pytest.raises(NotImplementedError, match="cannot be differentiated"):
            torch.autograd.grad(loss, boxes, create_graph=True)[0].sum().backward()


@pytest.mark.slow
@any_device
def test_compiled_autograd(device):
    torch.compiler.reset()
    iou = torch.compile(rkt.box_iou_rotated, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in 20, 9:
        check_autograd(iou, count, clockwise=True)


@pytest.mark.slow
def test_autograd_on_a_gpu_whose_calls_are_replayed(gpu):  # noqa: F811
    cases = [(pairs(count), []) for count in (20, 9, 70, 33, 5, 130)]
    for given, want in cases:
        want += map(torch.tensor, on_numpy(rk.box_iou_rotated_backward, *given, **BOTH))
    gpu.enter()
    for (grad, *pair), want in cases:
        leaves = [torch.tensor(a, requires_grad=True) for a in pair]
        overlaps = rkt.box_iou_rotated(*leaves, paired=True)
        assert_close(list(torch.autograd.grad(overlaps, leaves, torch.tensor(grad))), want)
    assert gpu.launches


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jax():
    jax = pytest.importorskip("jax")
    import roikernels.jax as rkj

    def loss(boxes, others, paired=True):
        return (rkj.box_iou_rotated(boxes, others, paired=paired, clockwise=True) * grad).sum()

    grad, *pair = pairs(20)
    want = rk.box_iou_rotated_backward(grad, *pair, **BOTH, clockwise=True)
    assert_same(np.array(jax.jit(jax.grad(loss, (0, 1)))(*pair)), np.array(want))
    assert_same(np.array(jax.vmap(jax.grad(loss, 1))(*np.array(pair)[:, None])[0]), want[1])
    with pytest.raises(NotImplementedError, match="no gradient without paired=True"):
        jax.grad(loss)(*pair, False)
