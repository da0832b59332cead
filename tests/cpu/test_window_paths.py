"""Each way in which the CPU walks a window: long ones, narrow pixels, views and global pooling."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import roikernels as rk
from tests import reference
from tests.benchmarks.timing import with_scratch
from tests.operators.arrays import LAYOUTS, assert_close, both_orders
from tests.operators.calls import on_cpu

pytestmark = [on_cpu, pytest.mark.slow]
both_kinds = pytest.mark.parametrize("kind", ["max", "avg"])
VIEWS = {
    "dense": lambda x: x,
    "cropped": lambda x: x[:, :, 1:-2, 3:],
    "upside down": lambda x: x[::-1, :, ::-1],
    "mirrored": lambda x: x[..., ::-1],
    "transposed": lambda x: x.swapaxes(2, 3),
    "some channels": lambda x: x[:, 1:],
}


def features(shape, layout, dtype="float32"):
    x = np.random.default_rng(0).integers(1, 200, shape).astype(dtype)
    return LAYOUTS[layout](x)


def by_definition(kind, x, kernel, stride, padding, dilation=1):
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *[(n, n) for n in padding]])
    spans = (np.array(kernel) - 1) * dilation + 1
    taps = sliding_window_view(padded, spans, (2, 3))[..., ::dilation, ::dilation]
    taps = taps[:, :, :: stride[0], :: stride[1]]
    return taps.max((4, 5)) if kind == "max" else taps.sum((4, 5)) / (taps != 0).sum((4, 5))


@both_kinds
@both_orders
@pytest.mark.parametrize("channels", [1, 3, 20])
@pytest.mark.parametrize(
    ("sides", "kernel", "stride", "padding", "dilation"),
    [
        ((45, 70), (31, 31), (1, 1), (15, 15), 1),  # rows are shared, and spans have two levels
        ((70, 30), (25, 2), (2, 2), (20, 1), 1),
        ((9, 300), (2, 23), (1, 5), (0, 9), 2),  # outputs are picked
        ((2, 9000), (1, 10), (1, 10), (0, 3), 1),  # several blocks to a row
        ((3, 200), (2, 3), (1, 3), (0, 1), 1),  # lanes are three and four cells apart
        ((3, 200), (1, 9), (2, 4), (0, 4), 2),
        ((1, 900), (1, 401), (1, 1), (0, 200), 1),
        ((1, 900), (1, 101), (1, 50), (0, 0), 1),
        ((30, 700), (12, 5), (1, 1), (6, 2), 1),
    ],
)
def test_long_windows(backend, kind, layout, channels, sides, kernel, stride, padding, dilation):
    x = features((1, channels, *sides), layout)
    got = getattr(rk, f"{kind}_pool")(x, kernel, stride, padding, dilation=dilation)
    assert_close(got, by_definition(kind, x, kernel, stride, padding, dilation))


@both_kinds
def test_a_nan_stays_in_its_long_windows(backend, kind):
    x = features((1, 3, 60, 60), "innermost")
    x[0, 1, 20, 40], x[0, 2, 5, 5] = np.nan, 1e30
    got = getattr(rk, f"{kind}_pool")(x, 21, 1, 10)
    np.testing.assert_allclose(got, by_definition(kind, x, (21, 21), (1, 1), (10, 10)), 1e-5)


@both_kinds
def test_a_picture_of_bytes(backend, kind):
    x = features((1, 3, 40, 150), "innermost", "uint8")
    for kernel, stride in (3, 1), (15, 1), (4, 3):
        want = by_definition(kind, x, (kernel,) * 2, (stride,) * 2, (1, 1))
        np.testing.assert_allclose(getattr(rk, f"{kind}_pool")(x, kernel, stride, 1), want, 1e-5)


@both_kinds
@both_orders
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", [(2, 5, 9, 21), (2, 300, 7, 7), (1, 3, 300, 3000)], ids=str)
def test_views(backend, kind, layout, view, shape):
    x = VIEWS[view](features(shape, layout))
    x[0, 0, -1, -1], x[-1, -1, 0, 0] = 250, 251
    want = x.max((2, 3), keepdims=True) if kind == "max" else x.mean((2, 3), float, keepdims=True)
    assert_close(getattr(rk, f"adaptive_{kind}_pool")(x, 1), want.astype(float))
    if x.size < 1e5:
        want = by_definition(kind, x, (3, 3), (2, 2), (1, 1))
        assert_close(getattr(rk, f"{kind}_pool")(x, 3, 2, 1), want)


def test_a_view_with_a_single_row_in_each_slice(backend):
    x = features((2, 3, 7, 4, 6), "dense")[:, :, :, :1]
    want = np.stack([x[:, :, a:b].mean((2, 3, 4)) for a, b in [(0, 3), (2, 5), (4, 7)]], 2)
    assert_close(rk.adaptive_avg_pool(x, (3, 1, 1))[..., 0, 0], want.astype(float))


@pytest.mark.parametrize("channels", [1, 3, 40])
@pytest.mark.parametrize(
    "kernel", [(16, 16), (16, 17), (31, 31), (32, 32), (33, 32), (64, 16), (65, 4), (2, 500)]
)
def test_the_brightest_bytes_do_not_overflow_their_sums(backend, kernel, channels):
    x = LAYOUTS["innermost"](np.full((1, channels, kernel[0] + 3, kernel[1] + 40), 255, np.uint8))
    for stride in 1, 3:
        assert (rk.avg_pool(x, kernel, stride) == 255).all()


@both_kinds
@pytest.mark.parametrize("sides", [(65, 65), (3, 9000), (1100, 1000), (2**20 + 5000,)], ids=str)
def test_global_pooling_of_large_planes(backend, kind, sides):
    x, axes = features((1, 2, *sides), "dense"), tuple(range(2, 2 + len(sides)))
    x[0, 0].flat[-1], x[0, 1].flat[4097] = 250, 251
    want = x.max(axes, keepdims=True) if kind == "max" else x.mean(axes, float, keepdims=True)
    assert_close(getattr(rk, f"adaptive_{kind}_pool")(x, 1), want.astype(float))


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((33, 17, 7, 9), "dense"), *[((2, c, 23, 31), "innermost") for c in (2, 3, 16, 35)]],
    ids=str,
)
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 2},
        {"kernel_size": 2, "stride": 5},  # some cells are under no window
        {"kernel_size": 5, "stride": 3, "padding": 2, "ceil_mode": True},
        {"kernel_size": (7, 3), "stride": (1, 2), "dilation": (1, 2)},
        {"kernel_size": 3, "stride": 4, "dilation": (2, 1)},
        *[{"output_size": size} for size in (1, 3, (2, 40))],
    ],
    ids=str,
)
def test_means_of_small_planes_and_of_runs_of_cells(backend, shape, layout, options):
    name, x = "adaptive_" * ("output_size" in options) + "avg_pool", features(shape, layout)
    want = getattr(reference, name)(x.astype(float), **options)
    assert_close(getattr(rk, name)(x, **options), want)
    grad = features(want.shape, layout)
    want = getattr(reference, f"{name}_backward")(grad.astype(float), x.astype(float), **options)
    assert_close(getattr(rk, f"{name}_backward")(grad, x, **options), want)


@both_orders
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("shape", [(70, 3, 4, 4), (2, 40, 16, 16), (1, 40, 160, 160)], ids=str)
def test_every_index_is_checked_as_it_is_scattered(backend, shape, dtype, layout):
    x = features(shape, layout, dtype)
    grad, indices = rk.max_pool(x, 4, return_indices=True)
    assert rk.max_pool_backward(grad, x, 4, indices=indices).sum(dtype=float) == grad.sum(
        dtype=float
    )
    for place, index in [(0, -1), (-1, x[0, 0].size), (indices.size // 2, 2**62)]:
        spoiled = indices.copy("K")
        spoiled.flat[place] = index
        with pytest.raises(ValueError, match="indices must be flat"):
            rk.max_pool_backward(grad, x, 4, indices=spoiled)


@pytest.mark.parametrize("shape", [(33, 17, 7, 9), (300, 2, 11, 5), (600, 1, 13)], ids=str)
@pytest.mark.parametrize("step", [1, -1])
def test_maxima_of_many_small_planes_keep_their_indices(backend, shape, step):
    x = (features(shape, "dense") % 4)[::step]  # with many ties
    want = reference.max_pool(x, 3, 2, 1, return_indices=True)
    for got, own in zip(rk.max_pool(x, 3, 2, 1, return_indices=True), want, strict=True):
        assert got.flags.c_contiguous
        np.testing.assert_array_equal(got, own)


@pytest.mark.parametrize("images", [1, 3, 1024])
def test_many_small_planes_are_transposed_within_the_scratch_limit(backend, images):
    x = np.resize(features((7, 1, 8, 8), "dense", "float16"), (images, 2**18 // images, 8, 8))
    want = rk.max_pool_backward(x[:1, :7], x[:1, :7], 3, 1, 1)
    got, scratch = with_scratch(lambda: rk.max_pool_backward(x, x, 3, 1, 1))
    np.testing.assert_array_equal(got, np.resize(want, x.shape))
    assert scratch < 2 * 2 * 4 * x.size + 32e6


@pytest.mark.parametrize("layout", ["dense", "innermost"])
def test_few_half_precision_maxima_are_summed_before_they_are_rounded(backend, layout):
    x = LAYOUTS[layout](np.zeros((2, 3, 15, 15), np.float16))
    x[..., 7, 7] = 1  # This cell is in all four windows.
    grad = np.resize(np.float16([2048, 1, 1, 0]), (2, 3, 2, 2))
    got = backend.call(rk.adaptive_max_pool_backward, grad, x, 2)
    np.testing.assert_array_equal(got, 2050 * x)
