"""Gradients of boxes and offsets, against finite differences and at their corner cases."""

import numpy as np
import pytest

from .arrays import assert_close
from .calls import Call
from .examples import example, for_each

STEP = 1e-6


def loss_per_box(backend, call, grad_output):
    return (call.output(backend) * grad_output).sum(axis=(1, 2, 3))


def central_differences(backend, call, grad_output, argument, positions):
    """Boxes are independent, so one pair of calls differences a number of all of them."""
    value = call.arguments[argument]
    differences = np.zeros(value.shape)
    for position in positions:
        nudge = np.zeros(value.shape)
        nudge[:, *position] = STEP
        above, below = (call.but(**{argument: value + sign * nudge}) for sign in (1, -1))
        rise = loss_per_box(backend, above, grad_output) - loss_per_box(backend, below, grad_output)
        differences[:, *position] = rise / (2 * STEP)
    return differences


@for_each(
    [
        "prroi_pool",
        "prroi_pool-sensitive",
        "roi_align",
        "roi_align-legacy",
        "multiscale_roi_align",
        "multiscale_roi_align-legacy",
    ]
)
def test_box_gradient_matches_finite_differences(backend, name):
    # The first two boxes put samples on whole coordinates, where there is a kink.
    call = example(name, "float64", count=14).only_boxes(slice(2, None))
    grad_output = call.upstream()
    want = central_differences(backend, call, grad_output, "boxes", [(1,), (2,), (3,), (4,)])
    assert abs(want).max() > 0.1
    assert_close(call.backward(backend, grad_output, wrt="boxes"), want, tolerance=1e-6)


@for_each(["deformable_psroi_pool", "deformable_psroi_pool-grouped", "deformable_psroi_pool-mmcv"])
def test_offset_gradient_matches_finite_differences(backend, name):
    call = example(name, "float64")
    grad_output = call.upstream()
    positions = np.ndindex(call.arguments["offsets"].shape[1:])
    want = central_differences(backend, call, grad_output, "offsets", positions)
    assert abs(want).max() > 0.1
    assert_close(call.backward(backend, grad_output, wrt="offsets"), want, tolerance=1e-6)


SQUARES = np.tile(np.arange(5.0) ** 2, (1, 1, 5, 1))  # The slope right of column p is 2p + 1.
ONE = np.ones((1, 1, 1, 1))


@pytest.mark.parametrize(
    ("sample", "slope"), [(2, 5), (0, 1), (4, 0), (-0.5, 0), (4.5, 0), (-1.25, 0), (5.25, 0)]
)
def test_roi_align_differentiates_to_the_right_and_not_when_clamped(backend, sample, slope):
    boxes = np.array([[0, sample - 1.5, 1, sample + 2.5, 3]])
    call = Call("roi_align", SQUARES, {"boxes": boxes, "output_size": 1, "sampling_ratio": 1})
    assert call.backward(backend, ONE, wrt="boxes").tolist() == [[0, slope / 2, 0, slope / 2, 0]]


def test_roi_align_has_no_gradient_through_a_size_held_at_its_minimum(backend):
    boxes = np.array([[0, 2, 1, 2.25, 3]])
    call = Call("roi_align", SQUARES, {"boxes": boxes, "output_size": 1, "aligned": False})
    assert call.backward(backend, ONE, wrt="boxes").tolist() == [[0, 5, 0, 0, 0]]


@pytest.mark.parametrize(("offset", "slope"), [(0.25, 0), (0.375, 5), (-0.875, 0)])
def test_offset_gradient_is_zero_at_a_whole_or_clamped_coordinate(backend, offset, slope):
    # The box starts at 1.5 and is 2 wide, so its one sample lies at 1.5 + 2 * offset.
    offsets = np.array([offset, 0]).reshape(1, 2, 1, 1)
    arguments = {"boxes": np.array([[0, 2.0, 2, 3, 3]]), "offsets": offsets, "output_size": 1}
    call = Call("deformable_psroi_pool", SQUARES, arguments | {"trans_std": 1.0})
    assert call.backward(backend, ONE, wrt="offsets").ravel().tolist() == [2 * slope, 0]


@pytest.mark.parametrize(
    ("dtype", "side"),
    [("float32", 1e-2), ("float32", 1e-5), ("float64", 1e-7), ("float64", 1e-13)],
)
@for_each(["prroi_pool", "prroi_pool-sensitive"])
def test_prroi_stays_accurate_in_tiny_bins(backend, name, dtype, side):
    corners = [(3.3, 4.6), (11.9, 9.2), (5, 7), (-0.4, 0.7), (12.5, 10.5)]
    upright = [[0, x, y, x + side, y + side] for x, y in corners] + [[1, 1.3, 2.2, 1.3 + side, 9]]
    example(name, dtype, upright=upright).check(backend)


@pytest.mark.parametrize(("dtype", "side"), [("float32", 1e-30), ("float64", 1e-200)])
def test_prroi_survives_a_bin_whose_area_underflows(backend, dtype, side):
    call = example("prroi_pool", dtype, upright=[[0, 0, 0, side, side]])
    call.check(backend)
    assert_close(call.forward(backend)[0, :, 0, 0], call.x[0, :, 0, 0])


@for_each(["prroi_pool", "prroi_pool-sensitive"])
def test_prroi_bin_without_area_gives_nothing(backend, name):
    call = example(name, upright=[[0, 2.5, 1, 2.5, 6], [1, 1, 3, 7, 3], [0, 4, 4, 4, 4]])
    output, (grad_x, grad_boxes) = call.results(backend, call.upstream())
    assert not output.any()
    assert not grad_x.any()
    assert not grad_boxes.any()
