"""Long sums, huge boxes, long axes, many boxes and offsets past 2^31."""

import tracemalloc

import numpy as np
import pytest

import roikernels

from .arrays import LAYOUTS, assert_close, channels_to_front, each, leaves
from .calls import Call, on_cpu, output_of
from .examples import ROI_OPERATORS, as_kind, example, for_each

MEANS = ["adaptive_avg_pool", "avg_pool", "psroi_pool", "prroi_pool", "roi_align", "psroi_align"]


def mean_of_everything(name, x):
    """A call that averages all of `x`. For `prroi_pool` that holds if the border is level."""
    height, width = x.shape[-2:]
    if name == "avg_pool":
        return Call(name, x, {"kernel_size": x.shape[2:]})
    if name == "adaptive_avg_pool":
        return Call(name, x, {"output_size": 1})
    short = name in ("psroi_pool", "prroi_pool")
    boxes = as_kind(name, np.array([[0.0, 0, width - short, height - short]]))
    return Call(name, x, {"boxes": boxes, "output_size": 1})


@pytest.mark.parametrize("channels", [1, 4])
@for_each([*MEANS, "roi_align_rotated"])
def test_long_sums(backend, name, channels):
    """Equal terms round the same way every time, so they are the hard case for a running sum."""
    side = 1200 if backend.name == "emulator" or "rotated" in name else 6000
    x = channels_to_front(np.full((1, side // channels, side, channels), 1.1, np.float32))
    x[:, :, 100:200, 300:900] = 3.7
    want = x.mean(axis=(2, 3), keepdims=True, dtype=np.float64)
    if name == "prroi_pool":
        want = 1.1 + (want - 1.1) * x[0, 0].size / np.prod(np.subtract(x.shape[2:], 1))
    assert_close(mean_of_everything(name, x).forward(backend), want, tolerance=1e-5)


@pytest.mark.parametrize("shape", [(2**21,), (2**20, 2), (128, 128, 128)])
def test_long_sums_of_any_shape(backend, shape):
    x = np.full((1, 1, *shape), 1.1, np.float32)
    assert backend.call(roikernels.adaptive_avg_pool, x, 1).item() == pytest.approx(1.1, rel=1e-5)


def peak_memory(function):
    function()  # Compilers allocate too.
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def boxes_around_the_map(name, side, dtype):
    """Centred on the map, cornered on it, and a long thin strip across it."""
    half = side / 2
    upright = [[0, -half, -half, half, half], [1, 2, 3, side, side], [0, -half, 2.5, half, 6.25]]
    call = example(name, dtype, upright=upright)
    if name == "roi_align_rotated":
        call.boxes[:, 5] = 0.7, 0, -2.1
    return call


@pytest.mark.parametrize("side", [2000, 300_001])
@for_each([name for name in ROI_OPERATORS if "perspective" not in name])
def test_huge_boxes_are_still_exact(backend, name, side):
    call = boxes_around_the_map(name, side, "float64")
    grad_output = call.upstream()
    output, gradients = call.results(backend, grad_output)
    # The map is a speck in these boxes, so compare each on its own scale.
    pairs = [
        *zip(output, call.expected(), strict=True),
        *zip(leaves(gradients), leaves(call.expected_gradients(grad_output)), strict=True),
    ]
    for got, want in pairs:
        scale = abs(want).max() or 1
        assert_close(got / scale, want / scale, tolerance=1e-6)


@pytest.mark.parametrize("side", [8e6, 2**24])
@for_each(ROI_OPERATORS)
def test_boxes_of_millions_of_pixels_cost_no_more_than_the_map(backend, name, side):
    """Visiting every sample would never end, and listing one axis of them would take 32 MB."""
    call = boxes_around_the_map(name, side, "float32")
    if "perspective" in name:
        call = call.only_boxes([0, 1])
    grad_output = np.ones_like(call.output(backend))
    results, peak = peak_memory(lambda: call.results(backend, grad_output))
    assert all(np.isfinite(array).all() for array in leaves(results))
    assert abs(output_of(results[0])).max() <= 1
    assert peak < 8e6


@pytest.mark.parametrize("tall", [True, False])
@for_each(ROI_OPERATORS)
def test_boxes_at_the_end_of_a_long_axis(backend, name, tall):
    upright = np.array([[0, 0.2, 69_990.3, 1.9, 70_000.5], [0, -1, 65_530.6, 2.5, 65_541.1]])
    size = (70_000, 2) if tall else (2, 70_000)
    upright = upright if tall else upright[:, [0, 2, 1, 4, 3]]
    options = {"images": 1, "channels": 1, "size": size, "output_size": 2}
    example(name, "float64", upright=upright, **options).check(backend)


@pytest.mark.parametrize("layout", ["dense", "innermost"])
@pytest.mark.parametrize("axis", [0, 1, 2, 3])
def test_windows_with_an_axis_longer_than_a_grid(backend, axis, layout):
    shape = [2, 2, 2, 2]
    shape[axis] = 66_000
    x = LAYOUTS[layout](np.random.default_rng(0).random(shape, np.float32))
    left, right = x[..., :-1], x[..., 1:]
    for name, want, share in [
        ("max_pool", np.maximum(left, right), left >= right),
        ("avg_pool", (left + right) / 2, 0.5),
    ]:
        call = Call(name, x, {"kernel_size": (1, 2), "stride": 1})
        want_gradient = np.zeros(shape)
        want_gradient[..., :-1] += want * share
        want_gradient[..., 1:] += want * (1 - share)
        output, (gradient,) = call.results(backend, want)
        assert_close([output, gradient], [want, want_gradient])


@for_each(ROI_OPERATORS)
def test_many_boxes(backend, name):
    few = example(name, "float64", channels=1, count=7, output_size=2)
    repeats = 300 if backend.name in ("numpy", "emulator") else 9500
    rows, grad_output = np.tile(np.arange(7), repeats), few.upstream()
    result, (grad_x, *per_box) = few.only_boxes(rows).results(backend, grad_output[rows])
    want_x, *want_per_box = few.expected_gradients(grad_output)
    assert_close(output_of(result), output_of(few.expected())[rows])
    assert_close(grad_x, each(lambda level: level * repeats, want_x))
    assert_close(per_box, [gradient[rows] for gradient in want_per_box])


SIDE, CORNER = 2**14, 16


def mostly_untouched(innermost):
    """3 GB of zeros, which take no memory until written, with values in the very last corner."""
    x = np.zeros((3, SIDE, SIDE, 4) if innermost else (3, 4, SIDE, SIDE), np.uint8)
    x = channels_to_front(x) if innermost else x
    corner = x[-1:, :, -CORNER:, -CORNER:]
    corner[...] = np.random.default_rng(0).integers(1, 256, corner.shape)
    return x, corner.copy()


@on_cpu
@pytest.mark.parametrize("innermost", [False, True])
@for_each([name for name in ROI_OPERATORS if name != "multiscale_roi_align"])
def test_boxes_past_two_to_the_31_in_an_image_read_in_place(backend, name, innermost):
    x, corner = mostly_untouched(innermost)
    upright = np.array([[4.0, 4, 12, 12]])
    arguments = {"output_size": 2, "boxes": np.insert(as_kind(name, upright), 0, 0, axis=1)}
    small = Call(name, corner, arguments | ({"offsets": None} if "deformable" in name else {}))
    far = small.but(x=x, boxes=np.insert(as_kind(name, upright + SIDE - CORNER), 0, 2, axis=1))
    output, peak = peak_memory(lambda: far.output(backend))
    assert_close(output, output_of(small.expected()))
    assert peak < SIDE**2


@on_cpu
@pytest.mark.parametrize("innermost", [False, True])
@for_each(["max_pool", "avg_pool"])
def test_windows_past_two_to_the_31(backend, name, innermost):
    x, corner = mostly_untouched(innermost)
    output = Call(name, x, {"kernel_size": 2, "stride": SIDE - 2}).forward(backend)
    want = np.zeros((3, 4, 2, 2))
    want[-1:, :, 1:, 1:] = Call(name, corner[..., -2:, -2:], {"kernel_size": 2}).expected()
    assert_close(output, want)


@on_cpu
def test_indices_past_two_to_the_31(backend):
    side = 46_400
    x = np.zeros((1, 1, side, side), np.uint8)
    x[..., -1, -1] = 9
    output, indices = roikernels.max_pool(x, 2, side - 2, return_indices=True)
    assert (output[0, 0, 1, 1], indices[0, 0, 1, 1]) == (9, side**2 - 1)
