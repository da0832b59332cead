"""Overlaps on every back end."""

import numpy as np
import pytest

import roikernels as rk
from tests.overlaps.boxes import ROTATED, both_kinds


@both_kinds
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_tables_and_pairs(backend, kind, dtype, tolerance):
    turns = [{"clockwise": True}, {}] if kind is ROTATED else [{}]
    for number, (rows, columns) in enumerate([(1, 1), (15, 17), (300, 3), (2, 270), (33, 33)]):
        boxes, others = np.split(kind.crowd(rows + columns, dtype, objects=3), [rows])
        for over in "union", "first":
            options = {"over": over, **turns[number % len(turns)]}
            for paired in {False, rows == columns}:
                got = backend.call(kind.iou, boxes, others, paired=paired, **options)
                want = kind.true_iou(boxes, others, paired=paired, **options)
                assert (got.dtype, got.shape) == (dtype, want.shape)
                np.testing.assert_allclose(got, want, rtol=0, atol=tolerance)


def hard_pairs(count, dtype="float32"):
    """Equal, nearly equal, turned by quarters, touching, nested and tiny within huge."""
    rng = np.random.default_rng(0)
    height, angle = 10 ** rng.uniform(0, 1.5, count), rng.uniform(-7, 7, count)
    angle[::3] = rng.integers(-4, 5, len(angle[::3])) * np.pi / 4
    width = height * rng.choice([1, 3, 100, 0.01], count)
    centre = rng.uniform(-1, 1, (count, 2)) * rng.choice([1, 1e3, 1e5], (count, 1))
    boxes = np.column_stack([centre, width, height, angle])

    def moved(share):
        step = np.column_stack([np.cos(angle), -np.sin(angle), np.zeros((count, 3))])
        return boxes + step * (width * share)[:, None]

    others = [
        boxes,
        *[boxes + rng.normal(0, size, boxes.shape) for size in (1e-7, 1e-5, 1e-3)],
        *[boxes + np.array([0, 0, 0, 0, turn]) for turn in (1e-6, 1e-2, np.pi / 2, np.pi)],
        boxes[:, [0, 1, 3, 2, 4]] + [0, 0, 0, 0, np.pi / 2],
        moved(1),
        moved(0.25) * [1, 1, 0.5, 1, 1],
        (boxes + np.array([0, 0, 0, 0, 0.7])) * [1, 1, 3e3, 3e3, 1],
    ]
    return np.tile(boxes, (len(others), 1)).astype(dtype), np.vstack(others).astype(dtype)


@pytest.mark.parametrize("over", ["union", "first"])
def test_hard_pairs(backend, over):
    boxes, others = hard_pairs(150)
    for pair in (boxes, others), (others, boxes):
        got = backend.call(rk.box_iou_rotated, *pair, paired=True, over=over)
        # About its first centre, so that the reference loses no digits.
        shifted = [a.astype(float) - pair[0] * [1, 1, 0, 0, 0] for a in pair]
        want = ROTATED.true_iou(*shifted, paired=True, over=over)
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4)
        assert (got[:150] == 1).all()
        assert 0 <= got.min() <= got.max() <= 1


def test_the_share_of_a_small_box_on_the_edge_of_a_huge_one(backend):
    angle = np.linspace(-3, 3, 40)
    along, across = np.array([np.cos(angle), -np.sin(angle)]), [np.sin(angle), np.cos(angle)]
    small = np.vstack([along * 9000 + np.multiply(across, 100), np.ones((2, 40)), angle]).T
    pair = small.astype("float32"), ROTATED.of([[0, 0, 20_000, 200, turn] for turn in angle])
    want = ROTATED.true_iou(*pair, paired=True, over="first")
    paired = backend.call(rk.box_iou_rotated, *pair, paired=True, over="first")
    for got in paired, backend.call(rk.box_iou_rotated, *pair, over="first").diagonal():
        np.testing.assert_allclose(got, want.astype("float32"), rtol=0, atol=1e-6, strict=True)


@both_kinds
def test_boxes_that_are_apart_give_exactly_zero(backend, kind):
    boxes = kind.crowd(60, objects=4)
    is_apart = kind.true_iou(boxes, boxes) == 0
    assert is_apart.sum() > 1000
    assert not backend.call(kind.iou, boxes, boxes)[is_apart].any()


@both_kinds
@pytest.mark.parametrize("over", ["union", "first"])
@pytest.mark.filterwarnings("ignore::roikernels.BoxWarning")
def test_a_box_without_positive_sides_overlaps_nothing(backend, kind, over):
    sides = [(4, 4), (0, 4), (4, 0), (0, 0), (-2, 3), (3, -2), (-3, -3)]
    boxes, want = kind.of([[1, 1, w, h, 0.3] for w, h in sides]), np.zeros((7, 7))
    want[0, 0] = 1
    got = backend.call(kind.iou, boxes, boxes, over=over)
    np.testing.assert_array_equal(got, want)
    assert not np.signbit(got).any()


@both_kinds
@pytest.mark.parametrize("over", ["union", "first"])
@pytest.mark.filterwarnings("ignore::roikernels.BoxWarning")
def test_any_finite_boxes_give_a_share(backend, kind, over):
    values = [0, 1e-44, 1e-25, 1, 3, 1e19, 1e25, 3e38]
    boxes = np.random.default_rng(0).choice(values + [-v for v in values], (200, kind.numbers))
    boxes = boxes.astype("float32")
    got = backend.call(kind.iou, boxes, boxes, over=over)
    assert ((got >= 0) & (got <= 1)).all()


@both_kinds
@pytest.mark.parametrize("order", ["C", "F"])
def test_out(backend, kind, order):
    boxes, others = np.split(kind.crowd(30, objects=2), [11])
    out = np.full((11, 19), np.nan, "float32", order)
    assert backend.call(kind.iou, boxes, others, out=out) is out
    np.testing.assert_array_equal(out, backend.call(kind.iou, boxes, others))


@both_kinds
def test_no_boxes(backend, kind):
    boxes = kind.crowd(3)
    assert backend.call(kind.iou, boxes[:0], boxes).shape == (0, 3)
    assert backend.call(kind.iou, boxes, []).shape == (3, 0)
    assert backend.call(kind.iou, boxes[:0], boxes[:0], paired=True).shape == (0,)
