"""Where the CPU engines cut their work: rings, bands, batches, blocks and tiles."""

import numpy as np
import pytest

from roikernels._geometry import align
from roikernels._numpy import geometry, indexing, separable, tiling
from tests.backends import BACKENDS
from tests.operators.arrays import LAYOUTS, assert_close, both_orders
from tests.operators.calls import on_cpu
from tests.operators.examples import ROI_OPERATORS, VARIANTS, WINDOW_OPERATORS, example, for_each

on_numpy = pytest.mark.parametrize("backend", ["numpy"], indirect=True)


def small_boxes(count, height, width, tallest):
    rng = np.random.default_rng(0)
    sizes = rng.uniform(0.3, 1, (count, 2)) * tallest
    corners = rng.uniform(0, 1, (count, 2)) * ([width, height] - sizes)
    return np.column_stack([np.arange(count) % 2, corners, corners + sizes])


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
@pytest.mark.parametrize(("count", "tallest"), [(40, 6), (40, 11), (300, 7), (300, 13)])
@for_each(["roi_align", "roi_pool", "roi_align_rotated"])
def test_many_small_boxes_on_a_large_map(backend, name, count, tallest):
    """Numba's ring wraps many times, by stretches for few boxes and by whole rows for many."""
    upright = small_boxes(count, 70, 300, tallest)
    call = example(name, channels=8, size=(70, 300), upright=upright, output_size=(5, 6))
    grad_output = np.random.default_rng(1).normal(size=(count, 8, 5, 6)).astype(np.float32)
    with BACKENDS["numpy"].activate():  # the reference would take minutes
        want = call.results(backend, grad_output)
    assert_close(call.results(backend, grad_output), want)


@on_cpu
@both_orders
@for_each(ROI_OPERATORS)
def test_boxes_in_many_batches(backend, name, layout, monkeypatch):
    monkeypatch.setattr(geometry, "_BUDGET", 12)
    if backend.name == "numba":
        monkeypatch.setattr("roikernels._numba.geometry._BUDGET", 150)
    monkeypatch.setattr(align, "_SAMPLES_AT_ONCE", 5)
    example(name, channels=8).map_x(LAYOUTS[layout]).check(backend)


@on_numpy
@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "uint8"])
@for_each(["prroi_pool-sensitive", "psroi_pool-torchvision", "roi_align_rotated-legacy"])
def test_boxes_in_many_parts(backend, name, dtype, monkeypatch):
    monkeypatch.setattr(geometry, "_BUDGET", 4)
    example(name, dtype).check(backend)


@on_numpy
@both_orders
@for_each(ROI_OPERATORS)
def test_boxes_in_many_pieces(backend, name, layout, monkeypatch):
    monkeypatch.setattr(indexing, "PIECE", 16)
    example(name, channels=8).map_x(LAYOUTS[layout]).check(backend)


@on_numpy
@for_each(["roi_align", "prroi_pool"])
def test_bins_in_several_blocks(backend, name, monkeypatch):
    monkeypatch.setattr(separable, "_BLOCK", 2)
    example(name, output_size=(3, 5)).check(backend)


@on_numpy
@both_orders
def test_crops_with_many_bins(backend, layout):
    """Each is pooled axis by axis, but for those with an empty bin."""
    call = example("roi_pool", channels=2, size=(50, 90), count=5, output_size=(32, 33))
    call = call.map_x(LAYOUTS[layout])
    assert_close(call.forward(backend), call.expected(), tolerance=0)


@on_cpu
def test_a_dilated_window_that_reaches_past_a_vector(backend):
    options = {"kernel_size": (1, 3), "stride": 1, "padding": 0, "dilation": (1, 20)}
    example("max_pool", channels=1, size=(3, 90), **options).check(backend)


@pytest.fixture(params=[1, 40, 700])
def small_tiles(request, monkeypatch):
    monkeypatch.setattr(tiling, "_TILE_ELEMENTS", request.param)


WINDOWS = [(name, {}) for name in VARIANTS if name.partition("-")[0] in WINDOW_OPERATORS] + [
    ("avg_pool", {"kernel_size": (1, 17), "stride": (4, 20), "padding": 0}),
    ("avg_pool", {"kernel_size": (2, 18), "stride": (3, 2), "padding": (1, 5)}),
    ("max_pool", {"kernel_size": (2, 17), "stride": 1, "padding": (1, 3)}),
    ("adaptive_avg_pool", {"output_size": (25, 7)}),
]


@on_numpy
@both_orders
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(("name", "options"), WINDOWS)
def test_windows_in_many_tiles(backend, name, options, layout):
    call = example(name, images=1, channels=2, size=(11, 63), **options)
    call.map_x(LAYOUTS[layout]).check(backend)
