"""Scratch memory and work stay in proportion to the arrays, whatever their shape."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

import roikernels as rk
from roikernels._numpy import separable
from tests.operators.arrays import LAYOUTS, assert_close
from tests.operators.calls import on_cpu


def within_the_limit(function, *inputs, warm_up=None):
    """Scratch may be twice the inputs, plus the output, plus 32 MB."""
    (warm_up or function)(*inputs)  # compilers allocate too
    tracemalloc.start()
    try:
        result, peak = function(*inputs), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - result.nbytes <= 2 * sum(a.nbytes for a in inputs) + result.nbytes + 32e6
    return result


@on_cpu
@pytest.mark.slow
def test_millions_of_samples_in_one_box(backend):
    x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
    pool = partial(rk.roi_align, boxes=[[0, 0, 0, 2, 2]], output_size=(32768, 1))
    output = within_the_limit(partial(pool, sampling_ratio=1024), x, warm_up=pool)
    rows = np.maximum((np.arange(32768) + 0.5) / 16384 - 0.5, 0)
    assert_close(output.ravel(), 4 * rows + 9 / 16)


@on_cpu
def test_many_bins_on_a_tall_map(backend):
    x = np.arange(4096, dtype=np.float32).reshape(1, 1, -1, 1)
    pool = partial(rk.roi_align, boxes=[[0, 0, 1, 4096]], output_size=(8192, 1))
    assert_close(within_the_limit(pool, x).ravel(), np.clip(np.arange(8192) / 2 - 0.25, 0, 4095))


LONG = 2_000_000


@on_cpu
@pytest.mark.slow
@pytest.mark.parametrize("sides", [(2, LONG), (LONG, 2)], ids=["wide", "tall"])
@pytest.mark.parametrize("name", ["roi_align", "prroi_pool", "psroi_align", "psroi_pool"])
def test_one_box_along_a_very_long_map(backend, name, sides):
    x = np.indices(sides, np.float32).sum(axis=0)[None, None] / LONG
    options = {"boxes": [[0, 0, sides[1] - 1, sides[0] - 1]], "output_size": 1}
    output = within_the_limit(partial(getattr(rk, name), **options), x)
    assert_close(output, np.full(output.shape, 0.5))
    backward = partial(getattr(rk, f"{name}_backward"), **options)
    gradient = within_the_limit(backward, np.ones_like(output), x)
    assert (gradient * x).sum(dtype=float) == pytest.approx(0.5, rel=1e-5)


@on_cpu
@pytest.mark.slow
@pytest.mark.parametrize("sides", [(2, 100_000), (1500, 1500)], ids=["wide", "square"])
def test_one_deformable_bin_over_a_whole_map(backend, sides):
    x = np.indices(sides, np.float32).sum(axis=0)[None, None] / (sum(sides) - 2)
    options = {"boxes": [[0, 0, sides[1], sides[0]]], "offsets": None, "output_size": 1}
    options |= {"sample_per_part": 0, "convention": "mmcv"}
    output = within_the_limit(partial(rk.deformable_psroi_pool, **options), x)
    assert_close(output, np.full(output.shape, 0.5))
    backward = partial(rk.deformable_psroi_pool_backward, **options)
    gradient = within_the_limit(backward, np.ones_like(output), x)
    assert (gradient * x).sum(dtype=float) == pytest.approx(0.5, rel=1e-5)


@on_cpu
@pytest.mark.slow
def test_the_maximum_of_a_very_long_bin(backend):
    x = np.arange(LONG, dtype=np.float32).reshape(1, 1, 1, -1)
    pool = partial(rk.roi_pool, boxes=[[5, 0, LONG - 9, 0]], output_size=1)
    assert within_the_limit(pool, x).item() == LONG - 9


@on_cpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("height", "width", "box_height", "bins", "ratio"),
    [(4, 4, 2, 32768, 24), (LONG, 2, LONG - 2, 3, 0), (1000, 1000, LONG, 1, 0)],
    ids=["stated", "adaptive", "mostly_off_the_map"],
)
def test_one_rotated_box_with_very_many_rows(backend, height, width, box_height, bins, ratio):
    x = np.indices((height, width), np.float32)[:1, None] / height
    options = {"boxes": [[1, height / 2, 1, box_height, 0]], "output_size": (bins, 1)}
    options["sampling_ratio"] = ratio
    output = within_the_limit(partial(rk.roi_align_rotated, **options), x)
    rows = (height - 1) / 2 + ((np.arange(bins) + 0.5) / bins - 0.5) * box_height
    assert_close(output.ravel(), rows / height * min(height / box_height, 1))
    backward = partial(rk.roi_align_rotated_backward, **options)
    gradient = within_the_limit(backward, np.ones_like(output), x)
    assert (gradient * x).sum(dtype=float) == pytest.approx(output.sum(dtype=float), rel=1e-5)


WINDOWS = {
    "avg_pool": lambda x: {"kernel_size": 3, "stride": 1, "padding": 1},
    "max_pool": lambda x: {"kernel_size": 3, "stride": 1, "padding": 1},
    "adaptive_avg_pool": lambda x: {"output_size": [n - 1 for n in x.shape[2:]]},
}


@on_cpu
@pytest.mark.slow
@pytest.mark.parametrize("name", WINDOWS)
@pytest.mark.parametrize("shape", [(1, 1, 4_000_000), (1, 1, 2000, 2000), (1, 16, 360, 360)])
def test_windows_on_one_large_plane(backend, name, shape):
    x = LAYOUTS["innermost"](np.random.default_rng(0).random(shape, np.float32))
    options = WINDOWS[name](x)
    grad_output = within_the_limit(partial(getattr(rk, name), **options), x)
    gradient = within_the_limit(partial(getattr(rk, f"{name}_backward"), **options), grad_output, x)
    assert gradient.sum(dtype=float) == pytest.approx(grad_output.sum(dtype=float), rel=1e-6)


@on_cpu
@pytest.mark.slow
def test_the_gradient_of_many_large_maxima(backend):
    x = np.random.default_rng(0).random((1, 2, 256, 256), np.float32)
    corners = np.arange(256)[:, None] % [33, 29]
    pool = partial(rk.roi_pool_backward, boxes=np.hstack([corners, corners + 223]), output_size=224)
    few = partial(rk.roi_pool_backward, np.ones((1, 2, 224, 224), np.float32), x, [[0, 0, 99, 99]])
    grad_output = np.ones((256, 2, 224, 224), np.float32)
    gradient = within_the_limit(pool, grad_output, x, warm_up=lambda *_: few(224))
    want = np.zeros(x.shape)
    for left, top in corners:
        want[..., top : top + 224, left : left + 224] += 1
    assert_close(gradient, want, tolerance=0)


@pytest.mark.parametrize("bins", [7, 224])
def test_numpy_multiplies_in_proportion_to_the_pixels(monkeypatch, bins):
    contract, products = separable._contract, []

    def counted(patch, down, across, planar):
        products[-1] += len(down) * (patch.size + patch[0].size * len(across))
        return contract(patch, down, across, planar)

    monkeypatch.setattr(separable, "_contract", counted)
    for height, width in (950, 1265), (3000, 4000):
        products.append(0)
        photo = np.full((1, height, width, 3), 7, np.uint8)
        with rk.cpu_backend("numpy"):
            output = rk.roi_align(photo, [[0, 0, width, height]], bins, channel_axis=-1)
        assert_close(output, np.full(output.shape, 7))
    assert products[1] <= 12 * products[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (rk.roi_pool, ([[0, 0, 2, 2]], 2000)),
        (partial(rk.roi_align_rotated, sampling_ratio=24), ([[1, 1, 2, 2, 0.3]], (1, 32768))),
        (
            partial(rk.deformable_psroi_pool, group_size=1, sample_per_part=64),
            ([[0, 0, 2, 2]], None, (32768, 1)),
        ),
    ],
)
def test_numpy_cuts_up_one_box_with_many_bins(function, arguments):
    with rk.cpu_backend("numpy"):
        output = within_the_limit(lambda x: function(x, *arguments), np.ones((1, 1, 4, 4), "f4"))
    assert_close(output, np.ones(output.shape))
