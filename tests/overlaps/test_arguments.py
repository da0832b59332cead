"""The forms that arguments come in, and the refusal of bad ones."""

import tracemalloc

import numpy as np
import pytest

import roikernels as rk
from tests.operators.arrays import named_type
from tests.overlaps.boxes import UPRIGHT, assert_same, both_kinds, scores_of


def read_only(array):
    array = array.copy()
    array.setflags(write=False)
    return array


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "columns of a wider array": lambda a: np.stack([a, -a, a], -1)[..., 2],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "Fortran": np.asfortranarray,
    "other byte order": lambda a: a.astype(a.dtype.newbyteorder()),
    "read-only": read_only,
    "unaligned": unaligned,
    **{
        t: lambda a, t=t: a.astype(named_type(t)) for t in ("float16", "bfloat16", "int16", "int64")
    },
}


@both_kinds
@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_same(backend, kind, form):
    boxes, scores = kind.crowd(50, objects=3).round(), scores_of(50, levels=30)
    groups = np.arange(50, dtype="int32") % 2
    a, b, c = (FORMS[form](array) for array in (boxes, scores, groups))
    want = backend.call(kind.nms, boxes, scores, 0.4, groups=groups)
    for place in backend.place_boxes, lambda array: array:
        assert_same(backend.call(kind.iou, a, place(a)), backend.call(kind.iou, boxes, boxes))
        assert_same(backend.call(kind.nms, a, place(b), 0.4, groups=place(c)), want)


def test_lists_and_the_type_of_the_geometry():
    boxes = [[0, 0, 3, 1], [0, 0, 1, 1]]
    with rk.cpu_backend("numpy"):
        assert_same(rk.box_iou(boxes[:1], np.float64(boxes)), np.float64([[1, 1 / 3]]))
        assert_same(rk.box_iou(boxes[:1], np.float32(boxes)), np.float32([[1, 1 / 3]]))
        assert_same(rk.box_iou(np.float64(boxes[:1]), boxes), np.float64([[1, 1 / 3]]))
        assert_same(rk.box_iou(np.array(boxes[:1], ">f8"), boxes), np.float64([[1, 1 / 3]]))
        assert rk.nms(boxes, (1, 2), np.float32(0.25), size=np.int8(2)).tolist() == [1, -1]
        assert rk.nms([], [], 0).shape == (0,)


@both_kinds
def test_either_set_in_float64_keeps_map_coordinates_exact(backend, kind):
    whole = kind.of([[500_002, 5_000_002, 4, 4, 0]], "int64")
    moved = kind.of([[500_002.3, 5_000_002.3, 4, 4, 0]], "float64")
    for pair in (whole, moved), (moved, whole):
        got = backend.call(kind.iou, pair[0], backend.place_boxes(pair[1]))
        np.testing.assert_allclose(got, np.float64([[3.7**2 / (32 - 3.7**2)]]), 1e-8, strict=True)


@both_kinds
def test_a_huge_table_is_refused_before_its_boxes_are_copied(kind):
    boxes = np.broadcast_to(kind.crowd(1, "int16"), (2**24, kind.numbers))
    tracemalloc.start()
    with pytest.raises(ValueError, match="GiB"):
        kind.iou(boxes, boxes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


BOXES, SCORES = UPRIGHT.crowd(3), scores_of(3)


def spoilt(array, value):
    array = array.astype(float)
    array.flat[array.size // 2] = value
    return array


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"boxes": BOXES[0]}, ValueError, r"boxes must have shape \(K, 4\).*boxes\[None\]"),
        ({"boxes": np.ones((3, 8))}, ValueError, "look like four corners"),
        ({"boxes": np.ones((3, 5))}, ValueError, r"got \(3, 5\). Leave out any column"),
        ({"boxes": BOXES[None]}, ValueError, r"got \(1, 3, 4\)"),
        ({"boxes": None}, TypeError, "boxes must be an array or a list, got None"),
        ({"boxes": BOXES + 0j}, TypeError, "boxes must hold real numbers"),
        ({"boxes": spoilt(BOXES, np.nan)}, ValueError, "boxes row 1 must be finite"),
        ({"boxes": spoilt(BOXES, -np.inf)}, ValueError, "boxes row 1 must be finite"),
        ({"scores": SCORES[:2]}, ValueError, r"scores must have shape \(3,\), one per box"),
        ({"scores": SCORES[:, None]}, ValueError, r"got \(3, 1\)"),
        ({"scores": 0.5}, TypeError, "scores must be an array"),
        ({"scores": spoilt(SCORES, np.nan)}, ValueError, "scores row 1 must be a number, got nan"),
        ({"groups": [0, 1]}, ValueError, r"groups must have shape \(3,\)"),
        ({"groups": [0, 0.5, 1]}, ValueError, "groups row 1 must be a whole number, got 0.5"),
        ({"groups": ["a", "b", "c"]}, TypeError, "groups must hold real numbers"),
        *[({"iou_threshold": t}, ValueError, "from 0 to 1") for t in (-0.1, 1.5, 50, np.nan)],
        *[({"iou_threshold": t}, TypeError, "iou_threshold must be") for t in (None, True, "1")],
        ({"size": -1}, ValueError, "size must be at least 0, got -1"),
        ({"size": 2**40}, ValueError, "size must be at most"),
        ({"size": 2.0}, TypeError, "size must be an integer"),
    ],
)
def test_nms_refuses(changes, error, message):
    with rk.cpu_backend("numpy"), pytest.raises(error, match=message):
        rk.nms(**{"boxes": BOXES, "scores": SCORES, "iou_threshold": 0.5, **changes})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"others": np.ones((2, 5))}, ValueError, r"others must have shape \(K, 4\)"),
        ({"others": spoilt(BOXES, np.inf)}, ValueError, "others row 1 must be finite in float64"),
        ({"others": BOXES[:2], "paired": True}, ValueError, "as many rows as boxes.*3, got 2"),
        ({"paired": "yes"}, TypeError, "paired must be True or False"),
        ({"over": "iof"}, ValueError, "over must be 'union' or 'first', got 'iof'"),
        ({"out": np.ones((3, 2), "float32")}, ValueError, r"out must have shape \(3, 3\)"),
        ({"out": np.ones((3, 3))}, TypeError, "out must have type float32"),
        ({"out": BOXES.ravel()[:9].reshape(3, 3)}, ValueError, "out must not overlap an input"),
        (
            dict.fromkeys(["boxes", "others"], np.broadcast_to(BOXES[0], (10**6, 4))),
            ValueError,
            "GiB",
        ),
    ],
)
def test_box_iou_refuses(changes, error, message):
    with rk.cpu_backend("numpy"), pytest.raises(error, match=message):
        rk.box_iou(**{"boxes": BOXES, "others": BOXES, **changes})


def test_rotated_boxes_have_five_numbers_and_a_direction():
    with pytest.raises(ValueError, match=r"\(K, 5\), as cx, cy, width, height, angle"):
        rk.nms_rotated(BOXES, SCORES, 0.5)
    with pytest.raises(TypeError, match="clockwise must be True or False, got None"):
        rk.box_iou_rotated(BOXES, BOXES, clockwise=None)
