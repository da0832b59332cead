"""Suppression on every back end."""

import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest

import roikernels as rk
from roikernels._numba import threads
from roikernels._numpy import overlap as numpy_engine
from tests.overlaps.boxes import UPRIGHT, assert_same, both_kinds, on_numpy, scores_of


@both_kinds
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_against_the_definition(backend, kind, dtype):
    for count, threshold in (1, 0.5), (16, 0.3), (17, 0), (130, 0.6), (257, 0.1):
        given = kind.crowd(count, dtype), scores_of(count, levels=20), threshold
        for groups in None, np.arange(count) % 3:
            want = kind.true_nms(*given, groups=groups)
            assert_same(backend.call(kind.nms, *given, groups=groups), want)
            for size in 0, len(want) // 2, len(want), count + 5:
                padded = np.append(want, [-1] * size)[:size].astype("int64")
                assert_same(backend.call(kind.nms, *given, groups=groups, size=size), padded)


def greedy(overlaps, scores, threshold, groups):
    is_left, kept = np.ones(len(scores), bool), []
    for box in np.argsort(-scores, kind="stable"):
        if is_left[box]:
            kept.append(box)
            is_left &= (overlaps[box] <= threshold) | (groups != groups[box])
    return np.array(kept)


@both_kinds
@pytest.mark.parametrize(("objects", "threshold"), [(200, 0.4), (3, 0.8)])
def test_many_boxes_follow_the_overlaps_to_the_bit(backend, kind, objects, threshold):
    """Each box has a twin, so that the best of a pair ties and overlaps by exactly 1."""
    boxes, scores = np.tile(kind.crowd(550, objects=objects), (2, 1)), scores_of(1100, levels=300)
    groups = np.arange(1100) % 2
    overlaps = backend.call(kind.iou, boxes, boxes)
    nearest = overlaps.flat[np.abs(overlaps - threshold).argmin()]
    for limit in float(nearest), 1.0:
        got = backend.call(kind.nms, boxes, scores, limit, groups=groups)
        assert_same(got, greedy(overlaps, scores, limit, groups))


@both_kinds
@pytest.mark.parametrize("threshold", [0.02, 0.2, 0.5, 0.7])
def test_no_bound_hides_a_pair_of_thin_or_unequal_boxes(backend, kind, threshold):
    rng = np.random.default_rng(0)
    rows = rng.uniform([0, 0, 40, 1, 0.5], [30, 30, 300, 8, 0.6], (700, 5))
    rows[::2, 2:] = rows[::2, [3, 2, 4]] + [0, 0, np.pi / 2]
    boxes, scores = kind.of(rows), scores_of(700)
    want = greedy(backend.call(kind.iou, boxes, boxes), scores, threshold, np.zeros(700))
    assert 1 < len(want) < 690
    assert_same(backend.call(kind.nms, boxes, scores, threshold), want)


@pytest.mark.slow
@both_kinds
@pytest.mark.parametrize("size", [None, 700])
def test_threads_that_share_the_groups_keep_the_same_boxes(kind, size, monkeypatch):
    boxes, scores = kind.crowd(12_000), scores_of(12_000, levels=900)
    groups = np.minimum(np.random.default_rng(0).geometric(0.3, 12_000), 9)
    want = on_numpy(kind.nms, boxes, scores, 0.4, groups=groups, size=size)
    for count in 1, 2, 5:
        monkeypatch.setattr(threads, "chosen", count)
        with rk.cpu_backend("numba"):
            assert_same(kind.nms(boxes, scores, 0.4, groups=groups, size=size), want)


@both_kinds
def test_a_chain_in_which_each_box_decides_the_next(backend, kind):
    boxes = kind.of([[n, 0, 4, 4, 0] for n in range(300)])
    assert_same(backend.call(kind.nms, boxes, -np.arange(300), 0.5), np.arange(0, 300, 2))


@both_kinds
def test_only_an_overlap_above_the_threshold_drops(backend, kind):
    boxes = kind.of([[5, 5, 10, 10, 0], [5, 0.5, 10, 1, 0], [15, 5, 10, 10, 0]])
    assert backend.call(kind.nms, boxes, [3, 2, 1], 0.1).tolist() == [0, 1, 2]
    assert backend.call(kind.nms, boxes, [3, 2, 1], 0.0999).tolist() == [0, 2]
    assert backend.call(kind.nms, boxes, [3, 2, 1], 0).tolist() == [0, 2]


@pytest.mark.filterwarnings("ignore::roikernels.BoxWarning")
@both_kinds
def test_boxes_without_area_are_all_kept(backend, kind):
    boxes = kind.of([[1, 1, w, h, 0] for w, h in [(0, 0), (4, 4), (0, 4), (-4, -4), (4, -4)] * 8])
    want = [n for n in range(40) if n == 1 or n % 5 != 1]
    assert backend.call(kind.nms, boxes, np.ones(40), 0).tolist() == want


@both_kinds
@pytest.mark.parametrize(("scale", "shift"), [(1e-4, 0), (1, -1e5), (1e15, 0)])
def test_any_scale_and_a_box_far_away(backend, kind, scale, shift):
    boxes, scores, groups = kind.crowd(120, objects=6), scores_of(120), np.arange(120) % 4
    boxes[:, :4] *= scale
    boxes[:, : 4 if kind is UPRIGHT else 2] += shift
    boxes[7, :4] = -3e38, -3e38, 3e38, 3e38
    want = greedy(backend.call(kind.iou, boxes, boxes), scores, 0.3, groups)
    assert len(want) < 100
    assert_same(backend.call(kind.nms, boxes, scores, 0.3, groups=groups), want)


SCORES = {
    "float32": [-np.inf, -1, -0.0, 0.0, 1e-30, 1, np.inf],
    "float64": [-1e300, -0.0, 0.0, 1, 1 + 1e-15, 1e300],
    "float16": [-np.inf, -0.0, 0.0, 0.5],
    "int64": [-(2**63), -1, 0, 2**63 - 2, 2**63 - 1],
    "uint64": [0, 1, 2**63, 2**64 - 2, 2**64 - 1],
    "int8": [-128, 0, 127],
    "uint8": [0, 1, 255],
    "bool": [False, True],
}


@pytest.mark.parametrize("dtype", SCORES)
@pytest.mark.parametrize("count", [40, 600])
def test_scores_of_every_type_are_ordered_exactly(backend, dtype, count):
    scores = np.random.default_rng(0).choice(np.array(SCORES[dtype], dtype), count)
    want = sorted(range(count), key=lambda n: -scores[n].item())
    got = backend.call(rk.nms, np.zeros((count, 4), "float32"), backend.place_boxes(scores), 0.5)
    assert got.tolist() == want


@pytest.mark.parametrize(
    "labels",
    [
        np.array([-(2**63), -1, 0, 2**32, 2**63 - 2, 2**63 - 1]),
        np.array([2**40, 2**40 + 1]),
        np.array([0, 2**64 - 2, 2**64 - 1], "uint64"),
        np.array([-128, 0, 127], "int8"),
        np.array([-1.0, 0, 79], "float16"),
        np.array([False, True]),
        np.arange(300) * 3,
    ],
    ids=lambda labels: f"{len(labels)} of {labels.dtype}",
)
def test_groups_of_any_value(backend, labels):
    groups = backend.place_boxes(np.tile(labels, 3))
    boxes, scores = (
        np.tile(np.float32([0, 0, 1, 1]), (3 * len(labels), 1)),
        np.ones(3 * len(labels)),
    )
    assert_same(backend.call(rk.nms, boxes, scores, 0.5, groups=groups), np.arange(len(labels)))


@both_kinds
def test_no_boxes(backend, kind):
    none = kind.crowd(0)
    assert_same(backend.call(kind.nms, none, [], 0.5, groups=[]), np.zeros(0, "int64"))
    assert_same(backend.call(kind.nms, none, [], 0.5, size=3), np.full(3, -1))


@pytest.mark.slow
@both_kinds
@pytest.mark.parametrize("objects", [20, 100_000])
def test_200_000_boxes_take_little_scratch_and_both_cpu_back_ends_agree(kind, objects):
    pytest.importorskip("numba")
    given, results = (kind.crowd(200_000, objects=objects), scores_of(200_000), 0.5), []
    for name in "numpy", "numba":
        with rk.cpu_backend(name):
            kind.nms(given[0][:20], given[1][:20], 0.5)
            tracemalloc.start()
            results.append(kind.nms(*given))
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < 64_000_000 + 200 * 200_000
    assert_same(*results)
    assert objects / 2 < len(results[0]) < 200_000


@pytest.mark.slow
@both_kinds
def test_numpy_takes_under_200_bytes_for_each_further_box(kind):
    def peak(count):
        boxes, scores = np.asfortranarray(kind.crowd(count, "float64")), scores_of(count)
        boxes[0, :4] += 1e12
        tracemalloc.start()
        on_numpy(kind.nms, boxes, scores, 0.5, size=300)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    kept_and_groups = 16
    assert (peak(400_000) - peak(200_000)) / 200_000 + kept_and_groups < 200


def with_a_far_box(kind):
    boxes, scores = kind.crowd(4000), scores_of(4000)
    far = np.vstack([boxes, kind.of([[1e12, -1e12, 1e7, 1e7, 0]])]), np.append(scores, -1)
    return (boxes, scores, 0.5), (*far, 0.5)


@both_kinds
def test_a_far_box_does_not_make_numpy_test_all_pairs(kind):
    results, tested = [], []
    for given in with_a_far_box(kind):
        with patch.object(numpy_engine, "_pairs", wraps=numpy_engine._pairs) as pairs:
            results.append(on_numpy(kind.nms, *given))
        tested.append(sum(call.args[0].size for call in pairs.call_args_list))
    assert_same(results[1], np.append(results[0], 4000))
    assert tested[1] < 1.5 * tested[0]


@pytest.mark.slow
@both_kinds
def test_a_far_box_leaves_the_others_apart_on_numbas_curve(kind):
    engine = pytest.importorskip("roikernels._numba.overlap")
    _, given = with_a_far_box(kind)
    with rk.cpu_backend("numba"), patch.object(engine, "sweep", wraps=engine.sweep) as sweep:
        assert_same(kind.nms(*given), on_numpy(kind.nms, *given))
    keys = sweep.call_args.args[0].keys
    assert len(np.unique(keys >> len(keys).bit_length())) > 3900


@pytest.mark.slow
def test_jax_keeps_numpys_64_bit_scores_and_groups_apart():
    from roikernels.jax import nms

    wide = np.array([1, 2**32 + 1, 2**33 + 1])
    assert nms(np.tile(np.float32([0, 0, 1, 1]), (3, 1)), wide, 0.5, groups=wide).tolist() == [
        2,
        1,
        0,
    ]
