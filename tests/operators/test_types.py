"""Every element type gives the documented result type, with wide sums and wide geometry."""

import numpy as np
import pytest

import roikernels

from .arrays import assert_close, channels_innermost, named_type
from .examples import ENGINES, OPERATORS, example, for_each

OTHER_INTEGERS = ["bool", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


@for_each(OPERATORS)
def test_float16(backend, name):
    example(name, "float16").check(backend)


@for_each(ENGINES)
def test_bfloat16(backend, name):
    example(name, named_type("bfloat16"), channels=8).map_x(channels_innermost).check(backend)


@for_each(OPERATORS)
def test_uint8(backend, name):
    example(name, "uint8", channels=3).map_x(channels_innermost).check(backend)


@pytest.mark.parametrize("dtype", OTHER_INTEGERS)
@for_each(["roi_align", "avg_pool"])
def test_other_integers_are_averaged_as_floats(backend, name, dtype):
    example(name, dtype).check(backend)


@pytest.mark.parametrize("dtype", OTHER_INTEGERS)
def test_maxima_keep_integers_exact_to_their_limits(backend, dtype):
    low, high = (False, True) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = np.array([[[[low, low, high - 1, high, high, low]]]], dtype)
    output, indices = backend.call(roikernels.max_pool, x, (1, 2), return_indices=True)
    assert output.dtype == dtype
    assert output.ravel().tolist() == [low, high, high]
    assert indices.ravel().tolist() == [0, 3, 4]


@pytest.mark.parametrize("dtype", ["int8", "int64"])
@for_each(["roi_pool", "max_pool"])
def test_maxima_of_negative_integers(backend, name, dtype):
    example(name, dtype).map_x(lambda x: -abs(x // 2) - 1).check(backend)


def test_half_precision_maxima_order_every_kind_of_value(backend):
    ladder = [-np.inf, -65504, -1, -6e-8, 0, 6e-8, 6e-5, 1, 65504, np.inf, np.nan]
    x = np.array([[[ladder]]], np.float16)
    for values in x, x[..., ::-1]:
        call = example("max_pool", kernel_size=(1, 2), stride=1, padding=0).but(x=values)
        got = call.forward(backend, return_indices=True)
        assert_close(got, call.expected(return_indices=True), tolerance=0)


def test_half_precision_means_keep_every_finite_value(backend):
    bits = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = np.repeat(bits[np.isfinite(bits)], 2).reshape(1, 1, 248, -1)
    np.testing.assert_array_equal(backend.call(roikernels.avg_pool, x, (1, 2)), x[..., ::2])


@for_each(["roi_align", "prroi_pool", "psroi_pool", "roi_align_rotated"])
def test_half_precision_features_keep_float32_boxes(backend, name):
    # float16 has no odd numbers this large, and no fractions.
    call = example(name, "float16", size=(3, 2200), upright=[[0, 2101.25, 0.5, 2104.25, 2]])
    assert_close(call.forward(backend), call.expected())


@for_each(["roi_pool", "psroi_pool"])
def test_boxes_are_converted_to_the_geometry_type_first(backend, name):
    # In float32 this box starts at a half, which rounds up. In float64 it rounds down.
    boxes = np.array([[0, 2.5 - 1e-9, 2.5 - 1e-9, 8, 8]])
    for dtype in "float32", "float64":
        example(name, dtype, boxes=boxes, spatial_scale=1.0).check(backend)


@for_each(["roi_pool", "psroi_pool", "psroi_pool-torchvision", "deformable_psroi_pool"])
def test_halves_round_away_from_zero(backend, name):
    below_half = np.nextafter(np.float32(0.5), np.float32(0))
    boxes = [[0, 0.5, 2.5, 4.5, 6.5], [1, -0.5, -2.5, 8.5, 4.5], [0, below_half, -below_half, 5, 5]]
    call = example(name, count=3, boxes=np.array(boxes, np.float32), spatial_scale=1.0)
    call.check(backend)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32"])
def test_offsets_of_any_real_type(backend, dtype):
    call = example("deformable_psroi_pool")
    call.but(offsets=(2 * call.arguments["offsets"]).astype(dtype)).check(backend)
