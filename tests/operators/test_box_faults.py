"""Faulty boxes raise or warn in host memory, and spoil only themselves in GPU memory."""

import numpy as np
import pytest

from roikernels import BoxWarning

from .arrays import assert_close, channels_innermost
from .calls import on_gpu, output_of
from .examples import ROI_OPERATORS, SCALE, example, for_each

ROW = 7
# The column of a box with an image column, and the value to put there.
FAULTS = {
    "nan": (1, np.nan),
    "last nan": (-1, np.nan),
    "inf": (3, np.inf),
    "last -inf": (-1, -np.inf),
    "too far": (2, -(2.0**27) - 16),
    "too large": (4, 3e38),
    "image past the end": (0, 2),
    "negative image": (0, -1),
    "fractional image": (0, 0.9),
    "nan image": (0, np.nan),
    "image that wraps to 0": (0, 2.0**32),
    "image whose low byte is 0": (0, 256),
}
UPRIGHT = [name for name in ROI_OPERATORS if "rotated" not in name and "perspective" not in name]
NOT_CONVEX = {
    "crossed": [2, 2, 12, 2, 2, 10, 12, 10],
    "dented": [2, 2, 12, 2, 5, 4, 2, 10],
    "triangle": [2, 2, 12, 2, 7, 6, 2, 10],
    "flat": [2, 2, 6, 2, 12, 2, 4, 2],
    "point": [4] * 8,
}


def with_value(array, index, value):
    changed = array.astype(np.result_type(array, value))
    changed[index] = value
    return changed


def assert_row_refused(backend, call, grad_output):
    for attempt in lambda: call.forward(backend), lambda: call.backward(backend, grad_output):
        with pytest.raises(ValueError, match=rf"(row |box |\[){ROW}\b"):
            attempt()


def assert_only_rows_spoiled(backend, good, faulty, rows):
    """Those rows are NaN and add no gradient, whatever comes down to them. The rest are right."""
    want, grad_output = good.expected(), good.upstream()
    spoiled = np.isin(np.arange(len(grad_output)), rows).reshape(-1, 1, 1, 1)
    result, gradients = faulty.results(backend, np.where(spoiled, np.nan, grad_output))
    output = output_of(result)
    blank = 0 if output.dtype.kind in "iub" else np.nan
    assert_close(output, np.where(spoiled, blank, output_of(want)), ignore=good.undecided())
    if isinstance(result, tuple):
        assert_close(result.mask, want[1] & ~spoiled, ignore=good.undecided())
    wanted = list(good.expected_gradients(grad_output * ~spoiled))
    if "boxes" in good.wrt:
        wanted[1] = wanted[1][:, -gradients[1].shape[1] :]
    good.check_gradients(gradients, wanted)


@for_each(ROI_OPERATORS)
def test_host_faults_name_their_row(backend, name):
    call = example(name)
    grad_output = call.upstream()
    for column, value in FAULTS.values():
        rows = with_value(call.boxes, (ROW, column), value)
        assert_row_refused(backend, call.but(boxes=rows), grad_output)
        apart = call.but(boxes=rows[:, 1:], image_index=rows[:, 0])
        assert_row_refused(backend, apart, grad_output)


@on_gpu
@pytest.mark.parametrize("fault", FAULTS)
@for_each([*ROI_OPERATORS, "prroi_pool-sensitive"])
def test_gpu_faults_spoil_their_own_box(backend, name, fault):
    call, (column, value) = example(name), FAULTS[fault]
    if column == 0:
        call = call.map_x(channels_innermost)
    boxes = backend.place_boxes(with_value(call.boxes, ([0, ROW], column), value))
    assert_only_rows_spoiled(backend, call, call.but(boxes=boxes), [0, ROW])


@on_gpu
def test_gpu_fault_gives_zero_in_an_integer_result(backend):
    call = example("roi_pool", "uint8", channels=3).map_x(channels_innermost)
    boxes = backend.place_boxes(with_value(call.boxes, (ROW, 1), np.nan))
    assert_only_rows_spoiled(backend, call, call.but(boxes=boxes), [ROW])


# These survive only if the test comes before any narrowing to float32 or int32.
BAD_POSITIONS = [-1, 3, 0.5, np.nan, np.int64(2**32), np.int64(-(2**63)), np.float64(1 + 1e-12)]


@pytest.mark.parametrize("value", BAD_POSITIONS)
@pytest.mark.parametrize("argument", ["image_index", "levels"])
def test_bad_image_index_or_level(backend, argument, value):
    good = example("multiscale_roi_align", levels=np.arange(9) % 3)
    apart = good.but(boxes=good.boxes[:, 1:], image_index=good.boxes[:, 0].astype(np.int64))
    positions = with_value(apart.arguments[argument], ROW, value)
    assert_row_refused(backend, apart.but(**{argument: positions}), good.upstream())
    if backend.is_gpu:
        on_device = {argument: positions, "boxes": apart.boxes}
        faulty = apart.but(**{key: backend.place_boxes(array) for key, array in on_device.items()})
        assert_only_rows_spoiled(backend, good, faulty, [ROW])


@pytest.mark.parametrize("counts", [[4, 4], [5, 5], [10, -1], [-1, 10], [4.5, 4.5], [np.nan, 9]])
def test_host_counts_that_do_not_add_up(backend, counts):
    call = example("roi_align")
    with pytest.raises(ValueError, match="boxes_per_image"):
        call.forward(backend, boxes=call.boxes[:, 1:], boxes_per_image=counts)


def test_host_counts_whose_sum_wraps_around(backend):
    call = example("roi_align", images=3)
    with pytest.raises(ValueError, match="boxes_per_image"):
        call.forward(backend, boxes=call.boxes[:, 1:], boxes_per_image=[2**63 - 1, 2**63 - 1, 11])


@on_gpu
@pytest.mark.parametrize(
    ("counts", "orphans"), [([4, 3], [7, 8]), ([4, 50], []), ([4, -2], range(4, 9))]
)
@for_each(["roi_align", "psroi_pool", "roi_pool", "roi_perspective_transform"])
def test_gpu_counts_leave_boxes_without_an_image(backend, name, counts, orphans):
    good = example(name)
    good.boxes[:, 0] = np.arange(9) >= 4
    boxes, counts = backend.place_boxes(good.boxes[:, 1:]), backend.place_boxes(np.array(counts))
    assert_only_rows_spoiled(backend, good, good.but(boxes=boxes, boxes_per_image=counts), orphans)


@for_each([name for name in UPRIGHT if name != "multiscale_roi_align"])
def test_the_limit_on_coordinates_is_scaled_and_inclusive(backend, name):
    fixed = {"sampling_ratio": 2} if "align" in name else {}
    call = example(name, **fixed)
    call = call.but(boxes=with_value(call.boxes, (ROW, 3), 2**24 / SCALE))
    call.check(backend)
    assert_close(call.forward(backend, boxes=backend.place_boxes(call.boxes)), call.expected())
    beyond = with_value(call.boxes, (ROW, 3), (2**24 + 2) / SCALE)
    assert_row_refused(backend, call.but(boxes=beyond), call.upstream())


def test_the_limit_applies_at_the_level_of_the_box(backend):
    call = example("multiscale_roi_align", sampling_ratio=2)
    call = call.but(boxes=with_value(call.boxes, (ROW, 3), 2.0**26))
    call.check(backend)
    assert_close(call.forward(backend, boxes=backend.place_boxes(call.boxes)), call.expected())
    assert_row_refused(backend, call.but(levels=np.zeros(9, int)), call.upstream())


def test_a_huge_angle_warns_but_has_no_limit(backend):
    call = example("roi_align_rotated")
    call = call.but(boxes=with_value(call.boxes, ([0, ROW], 5), np.float32([1e9, -3e30])))
    assert_warns_on_host_only(backend, call, "2 of 9", "radians")


def assert_warns_on_host_only(backend, call, *words):
    with pytest.warns(BoxWarning) as caught:
        result = call.forward(backend)
    (warning,) = [item for item in caught if item.category is BoxWarning]
    assert all(word in str(warning.message) for word in words)
    assert "roikernels" not in warning.filename.split("/")[-3:-1], "it points at the caller"
    call.check_result(result, call.expected(), call.undecided())
    with pytest.warns(BoxWarning):
        call.check(backend)
    if backend.is_gpu:
        quiet = call.but(boxes=backend.place_boxes(call.boxes))
        assert_only_rows_spoiled(backend, call, quiet, [])


@for_each([*UPRIGHT, "psroi_pool-torchvision", "roi_align-legacy", "psroi_align-fixed"])
def test_reversed_boxes_warn_once_and_follow_the_formulas(backend, name):
    call = example(name)
    for row, order in (0, [3, 2, 1, 4]), (5, [1, 4, 3, 2]), (ROW, [3, 4, 1, 2]):
        call.boxes[row, 1:] = call.boxes[row, order]
    assert_warns_on_host_only(backend, call)


@pytest.mark.parametrize("options", [{}, {"sampling_ratio": 2}, {"aligned": False}])
def test_negative_rotated_sizes_warn_once_and_follow_the_formulas(backend, options):
    call = example("roi_align_rotated", **options)
    call.boxes[[0, 5, ROW], 3:5] *= [[-1, 1], [1, -1], [-1, -1]]
    assert_warns_on_host_only(backend, call)


@pytest.mark.parametrize("shape", NOT_CONVEX)
def test_quads_that_are_not_convex_warn_once_and_give_zeros(backend, shape):
    call = example("roi_perspective_transform")
    call.boxes[[0, ROW], 1:] = NOT_CONVEX[shape]
    assert_warns_on_host_only(backend, call, "order")
    for boxes in [backend.place_boxes(call.boxes)] * backend.is_gpu:
        assert not any(part[[0, ROW]].any() for part in call.forward(backend, boxes=boxes))


@pytest.mark.parametrize("shift", [(500, 0), (0, 500), (-500, 0), (0, -500)])
@for_each(ROI_OPERATORS)
def test_boxes_all_off_the_map_warn_once(backend, name, shift):
    upright = np.array([[0, 1, 2, 7, 6], [1, 3, 3, 9, 8]]) + np.array([0, *shift, *shift])
    call = example(name, upright=upright)
    assert_warns_on_host_only(backend, call, "spatial_scale", "channel_axis")


@for_each(ROI_OPERATORS)
def test_one_box_on_the_map_is_enough_to_stay_quiet(backend, name):
    """The suite turns every unexpected BoxWarning into an error."""
    example(name, upright=[[0, 500, 0, 508, 8], [1, -30, -30, 50, 50]]).check(backend)
