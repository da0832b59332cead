"""Answers that need no reference. Most are inputs that some other library gets wrong."""

import numpy as np
import pytest

import roikernels

from .arrays import assert_close, named_type
from .calls import MAXIMA, Call
from .examples import OPERATORS, ROI_OPERATORS, WINDOW_OPERATORS, as_kind, example, for_each

A = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)


@pytest.mark.parametrize("box", [[0, *[np.nan] * 4], [1, 0, 0, 3, 3], [0.9, 0, 0, 3, 3]])
def test_boxes_that_crash_or_fool_torchvision(backend, box):
    boxes = np.array([[0, 0, 0, 4, 4], box], np.float32)
    with pytest.raises(ValueError, match=r"(row |box |\[)1\b"):
        backend.call(roikernels.roi_align, A, boxes, 1)
    if backend.is_gpu:
        output = backend.call(roikernels.roi_align, A, backend.place_boxes(boxes), 1)
        np.testing.assert_array_equal(output.ravel(), [7.5, np.nan])


@for_each([name for name in OPERATORS if name not in MAXIMA and "perspective" not in name])
def test_the_mean_of_float16_ones_is_one(backend, name):
    options = {"kernel_size": 64, "padding": 0} if name == "avg_pool" else {"output_size": 1}
    if name == "deformable_psroi_pool":
        options["sample_per_part"] = 64
    if name == "multiscale_roi_align":
        options["levels"] = [0]
    call = example(name, "float16", size=(64, 64), upright=[[0, 0, 0, 63, 63]], **options)
    assert (call.map_x(np.ones_like).forward(backend) == 1).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@for_each(ROI_OPERATORS)
def test_piled_boxes_add_up_in_half_precision(backend, name, dtype):
    """Half-precision sums of ones stall at 2048, or at 256."""
    box = [0, -0.4, -0.4, 0.4, 0.4]
    channels = 8 if dtype == "bfloat16" else 4
    one = example(name, named_type(dtype), size=(1, 1), channels=channels, upright=[box])
    ones = np.ones_like(one.upstream())
    want = one.expected_gradients(ones)[0]
    got = one.only_boxes([0] * 3000).backward(backend, ones.repeat(3000, axis=0))
    assert np.max(want) * 3000 > 1000
    assert_close(got, [3000 * level for level in want])


def test_3000_boxes_on_one_pixel(backend):
    ones, boxes = np.ones((3000, 1, 1, 1), np.float16), [[1, 1, 2, 2]] * 3000
    gradient = backend.call(roikernels.roi_align_backward, ones, A.shape, boxes, 1)
    np.testing.assert_array_equal(gradient, 3000 * (A == 5))


def test_ceil_mode_keeps_no_window_beyond_the_input(backend):
    x = np.ones((1, 1, 8, 8), np.float32)
    output = backend.call(roikernels.avg_pool, x, 3, (3, 4), ceil_mode=True)
    assert_close(output, np.ones((1, 1, 3, 2)), tolerance=1e-6)


def test_count_include_pad_never_counts_the_overhang(backend):
    x, options = np.ones((1, 1, 6), np.float32), {"ceil_mode": True, "count_include_pad": True}
    output = backend.call(roikernels.avg_pool, x, 3, 2, 1, **options)
    assert_close(output, np.array([[[2 / 3, 1, 1, 1 / 2]]]))


def test_same_padding_puts_the_odd_cell_at_the_end(backend):
    x = np.float32([[[1, 2, 3, 4]]])
    assert backend.call(roikernels.avg_pool, x, 2, 1, "SAME").tolist() == [[[1.5, 2.5, 3.5, 4]]]


@pytest.mark.parametrize(
    ("values", "winner"),
    [
        ([1, np.nan, 3, 2], 1),
        ([np.inf, 0, np.nan, np.nan], 2),
        ([-np.inf] * 4, 0),
        ([2, 3, 3, 3], 1),
        ([-1, -0.0, 0.0, -1], 1),
    ],
)
@for_each(MAXIMA)
def test_which_cell_wins_a_maximum(backend, name, values, winner):
    x = np.float32(values).reshape(1, 1, 2, 2)
    arguments = {
        "roi_pool": {"boxes": [[0, 0, 1, 1]], "output_size": 1},
        "max_pool": {"kernel_size": 3, "stride": 2, "padding": ((1, 0), (1, 0))},
        "adaptive_max_pool": {"output_size": 1},
    }
    call = Call(name, x, arguments[name])
    np.testing.assert_array_equal(call.forward(backend).ravel(), [values[winner]])
    gradient = call.backward(backend, np.ones((1, 1, 1, 1), np.float32))
    assert gradient.ravel().tolist() == np.eye(4)[winner].tolist()
    if name in WINDOW_OPERATORS:
        assert call.forward(backend, return_indices=True)[1].item() == winner


def test_psroi_align_of_an_empty_box_is_zero(backend):
    assert backend.call(roikernels.psroi_align, A + 1, [[2, 2, 2, 2]], 1).item() == 0


@pytest.mark.parametrize("size", [(2, 2), (7, 31), (48, 320), (301, 203)])
def test_the_whole_map_as_a_quad_is_the_map(backend, size):
    height, width = size
    x = np.random.default_rng(0).random((1, 1, height, width), np.float32)
    corners = np.array([[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]])
    result = backend.call(roikernels.roi_perspective_transform, x, [corners], size)
    assert isinstance(result, roikernels.Rectified)
    assert result.mask.all()
    assert_close(
        [result.output, result.matrix, result.width], [x, np.eye(3)[None], np.array([width])]
    )
    mirrored = backend.call(roikernels.roi_perspective_transform, x, [corners[[1, 0, 3, 2]]], size)
    assert_close(mirrored.output, x[..., ::-1])


def test_a_quad_keeps_the_pixels_on_its_own_edges(backend):
    rng = np.random.default_rng(0)
    start = rng.uniform(80, 120, (300, 2))
    upright = np.hstack([start, start + rng.uniform([40, 8], [80, 20], (300, 2))])
    quads = as_kind("roi_perspective_transform", upright, rng.uniform(-0.5, 0.5, 300))
    x = np.ones((1, 1, 240, 240), np.float32)
    output, mask, _, width = backend.call(roikernels.roi_perspective_transform, x, quads, (8, 64))
    used = np.broadcast_to(np.arange(64) < width.reshape(-1, 1, 1, 1), mask.shape)
    np.testing.assert_array_equal(mask, used)
    assert_close(output, used)


def test_a_quad_along_the_outer_edge_of_the_map_is_all_inside(backend):
    x = np.ones((1, 1, 700, 1500), np.float32)
    quad = [[-0.5, -0.5, 1499.5, -0.5, 1499.5, 699.5, -0.5, 699.5]]
    result = backend.call(
        roikernels.roi_perspective_transform, x, quad, (14, 38), keep_aspect=False
    )
    assert result.mask.all()


@pytest.mark.parametrize(("clockwise", "quarter_turns"), [(False, -1), (True, 1)])
def test_the_direction_of_rotation(backend, clockwise, quarter_turns):
    box = [[2, 2, 4, 4, np.pi / 2]]
    output = backend.call(roikernels.roi_align_rotated, A, box, 4, clockwise=clockwise)
    assert_close(output, np.rot90(A, quarter_turns, axes=(2, 3)))
