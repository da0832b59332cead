"""A new user's usual slips get a message that leads to the fix."""

import numpy as np
import pytest

import roikernels
from roikernels import BoxWarning

PICTURE = np.zeros((60, 80, 3), np.uint8)
BATCH = np.zeros((2, 3, 60, 80), np.uint8)
BOX = [[20, 10, 50, 40]]


@pytest.mark.parametrize("image", [PICTURE, PICTURE[..., 0]])
def test_an_image_without_a_batch_axis(image):
    with pytest.raises(ValueError, match=r"(?s)\bx\b.*(None|batch)") as refusal:
        roikernels.roi_align(image, BOX, 7)
    assert str(image.shape) in str(refusal.value)


def test_channels_last_without_saying_so():
    with pytest.warns(BoxWarning, match="channel_axis"):
        roikernels.roi_align(PICTURE[None], BOX, 7)
    with pytest.raises(ValueError, match="channel_axis"):
        roikernels.psroi_pool(np.zeros((1, 60, 80, 49), np.float32), BOX, 7)


@pytest.mark.parametrize(
    ("picture", "channel_axis", "fix"),
    [
        (PICTURE, 1, r"x\[None\] with channel_axis=-1"),
        (PICTURE, -1, r"x\[None\] with channel_axis=-1"),
        (PICTURE[None], 1, "pass channel_axis=-1"),
        (BATCH[0], 1, r"pass x\[None\]$"),
    ],
)
@pytest.mark.parametrize("pool", [roikernels.max_pool, roikernels.adaptive_avg_pool])
def test_a_picture_whose_colours_or_rows_would_be_pooled_wrongly(pool, picture, channel_axis, fix):
    with roikernels.cpu_backend("numpy"), pytest.warns(UserWarning, match=fix):
        pool(picture, 2, channel_axis=channel_axis)


@pytest.mark.filterwarnings("error")
def test_a_picture_with_the_right_axes_gives_no_warning():
    with roikernels.cpu_backend("numpy"):
        assert roikernels.max_pool(PICTURE[None], 2, channel_axis=-1).shape == (1, 30, 40, 3)
        assert roikernels.max_pool(BATCH, 2).shape == (2, 3, 30, 40)


def test_channels_last_is_noticed_even_if_a_box_meets_the_colours():
    with pytest.warns(BoxWarning, match="channel_axis=-1") as warnings:
        roikernels.roi_align(PICTURE[None], [[0, 0, 80, 60]], 7)
    assert len(warnings) == 1


def callers(rotated):
    """Return every function that takes such boxes, as a function of two boxes alone."""
    suffix = "_rotated" * rotated
    pool, iou, nms = (getattr(roikernels, n + suffix) for n in ("roi_align", "box_iou", "nms"))
    good = [[20, 10, 50, 40, 0][: 4 + rotated]]
    calls = [lambda b: pool(BATCH[:1], b, 7), lambda b: iou(b, good), lambda b: iou(good, b)]
    crop = [lambda b: roikernels.crop(PICTURE, 7, boxes=b)] * (not rotated)
    return [*calls, lambda b: nms(b, [2, 1], 0.5), *crop]


@pytest.mark.parametrize(
    ("rotated", "box", "cause"),
    [(False, [40, 30, 10, 10], "x2 = x \\+ w"), (True, [40, 30, 10, 10, 45], "radians")],
)
def test_boxes_in_another_convention_warn(rotated, box, cause):
    for call in callers(rotated):
        with roikernels.cpu_backend("numpy"), pytest.warns(BoxWarning, match=cause) as warnings:
            call([box, box])
        assert [warning.filename for warning in warnings] == [__file__]


@pytest.mark.parametrize(
    ("rotated", "box", "cause"),
    [
        (False, [20.5, 10, 50, 40, 0.9], r"scores.*\[:, :4\]"),
        (False, [20, 10, 50, 40, 0.9, 3], r"scores.*\[:, :4\]"),
        (True, [20, 10, 50, 40, 0.1, 0.9], r"scores.*\[:, :5\]"),
        (False, [[20, 10], [50, 40]], r"reshape\(-1, 4\)"),
        *[(rotated, np.ones(shape), "corners") for rotated in (0, 1) for shape in [8, (4, 2)]],
        *[(rotated, ((20, 10), (8, 4), 30.0), "OpenCV's nested") for rotated in (0, 1)],
    ],
)
def test_boxes_in_another_format_are_refused_by_name(rotated, box, cause):
    for call in callers(rotated):
        with pytest.raises(ValueError, match=cause):
            call(np.array([box, box]) if isinstance(box, list | np.ndarray) else [box, box])


def test_boxes_in_image_pixels_without_a_scale():
    with pytest.warns(BoxWarning, match="spatial_scale"):
        roikernels.roi_align(BATCH[:1], [[320, 160, 800, 640]], 7)


def test_boxes_as_corner_and_size():
    with pytest.warns(BoxWarning, match=r"x1, y1, x2, y2"):
        roikernels.roi_align(BATCH[:1], [[40, 30, 10, 10]], 7)


def test_one_box_without_its_outer_list():
    with pytest.raises(ValueError, match=r"(?s)boxes.*\(4,\)"):
        roikernels.roi_align(BATCH[:1], BOX[0], 7)


def test_a_batch_whose_boxes_name_no_image():
    with pytest.raises(ValueError, match="image_index"):
        roikernels.roi_align(BATCH, BOX, 7)


def test_counts_that_do_not_add_up():
    with pytest.raises(ValueError, match="boxes_per_image") as refusal:
        roikernels.roi_align(BATCH, BOX * 5, 7, boxes_per_image=[3, 4])
    assert {"5", "7"} <= set(str(refusal.value))


def test_upright_boxes_given_to_the_perspective_transform():
    with pytest.raises(ValueError, match=r"(?s)boxes.*\b8\b"):
        roikernels.roi_perspective_transform(BATCH[:1], BOX, (8, 32))


def test_corners_in_reading_order():
    with pytest.warns(BoxWarning, match="top-left, top-right, bottom-right, bottom-left"):
        roikernels.roi_perspective_transform(BATCH[:1], [[10, 10, 50, 10, 10, 20, 50, 20]], (8, 32))


def test_corners_that_start_elsewhere_turn_the_crop():
    """`cv2.boxPoints` may start at the bottom-left. That quad is convex, so nothing can warn."""
    x = np.arange(16.0).reshape(1, 1, 4, 4)
    crop = roikernels.roi_perspective_transform(x, [[0, 3, 0, 0, 3, 0, 3, 3]], 4).output
    np.testing.assert_allclose(crop, np.rot90(x, -1, axes=(2, 3)), atol=1e-9)


def test_one_map_given_to_the_multiscale_operator():
    with pytest.raises((TypeError, ValueError), match=r"(?s)\bx\b.*(list|sequence)"):
        roikernels.multiscale_roi_align(BATCH, [BOX, BOX], 7, spatial_scales=[1, 0.5])


def test_a_tensor_that_requires_gradients():
    torch = pytest.importorskip("torch")
    x, boxes = torch.zeros(1, 1, 60, 80), torch.tensor(BOX, dtype=torch.float32)
    for arguments in (x.clone().requires_grad_(), boxes), (x, boxes.clone().requires_grad_()):
        with pytest.raises(TypeError, match=r"\.detach\(\)") as refusal:
            roikernels.roi_align(*arguments, 7)
        assert "roikernels.torch" in str(refusal.value)
