"""This engine measures overlaps in tiles, and suppresses boxes in rounds.

A round takes the best boxes that are left and settles them among themselves. Those that it keeps
then find the boxes near them in a tree of bounds, and drop the ones that they overlap too much.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.overlap import SLACK, PairJob, SweepJob
from roikernels._core.types import FLOAT32, FLOAT64, quietly
from roikernels._geometry.overlaps import rotated_gradient, rotated_overlap, upright_overlap
from roikernels._geometry.suppression import BUNCH, by_falling_score, evened, is_bunched, labels_of

_PAIRS = 2**14  # This many are measured at a time, so that the temporaries stay in the cache.
_ROUND = 256
_BRANCHES = 16


def _records(boxes: HostArray, turn: int | None) -> HostArray:
    """Return the boxes as the (4, K) or (6, K) fields that `_geometry/overlaps.py` takes."""
    if turn is None:
        return np.ascontiguousarray(boxes.T)
    records, angles = np.empty((6, len(boxes)), boxes.dtype), boxes[:, 4].astype(FLOAT64) * turn
    records[:2], records[2:4] = boxes.T[:2], boxes.T[2:4].clip(0) * 0.5
    records[4], records[5] = np.cos(angles), np.sin(angles)
    return records


def _overlap(a: HostArray, b: HostArray, over_first: bool = False) -> HostArray:
    overlap = upright_overlap if len(a) == 4 else rotated_overlap
    result: HostArray = overlap(np, list(a), list(b), over_first)
    return result


def _corners(records: HostArray, margin: float = 0) -> tuple[HostArray, HostArray]:
    """Return each box's least and greatest x and y as (2, K), less `margin` of its sides."""
    if len(records) == 4:
        inset = (records[2:] * 0.5 - records[:2] * 0.5) * (2 * margin)  # Halves cannot overflow.
        return records[:2] + inset, records[2:] - inset
    halves, cos, sin = records[2:4], abs(records[4]), abs(records[5])
    reach = (halves * cos + halves[::-1] * sin) * (1 + SLACK - 2 * margin)
    return records[:2] - reach, records[:2] + reach


def _meet(
    low: HostArray, high: HostArray, other_low: HostArray, other_high: HostArray
) -> HostArray:
    """Say where two sets of bounds meet along every axis."""
    met: HostArray = (low[0] <= other_high[0]) & (high[0] >= other_low[0])
    for axis in range(1, len(low)):
        met &= low[axis] <= other_high[axis]
        met &= high[axis] >= other_low[axis]
    return met


def _pairs(met: HostArray) -> tuple[HostArray, HostArray]:
    """Return `met.nonzero()`, which NumPy itself is several times slower at on two axes."""
    rows, columns = np.divmod(np.flatnonzero(met), met.shape[1])
    return rows, columns


def _pieces(count: int, size: int = _PAIRS) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


@quietly
def overlaps(job: PairJob, boxes: HostArray, others: HostArray, out: HostArray) -> None:
    a, b = (_records(given.astype(job.working, copy=False), job.turn) for given in (boxes, others))
    if job.paired:
        for own in _pieces(len(out)):
            out[own] = _overlap(a[:, own], b[:, own], job.over_first)
    elif job.turn is None:
        _all_upright(a, b, job.over_first, out)
    else:
        _all_rotated(a, b, job.over_first, out)


@quietly
def gradients(
    job: PairJob, grad: HostArray, boxes: HostArray, others: HostArray, outs: tuple[Any, Any]
) -> None:
    for own in _pieces(len(grad), _PAIRS // 4):
        a, b = (list(_records(given[own].astype(FLOAT64), job.turn)) for given in (boxes, others))
        overlap = rotated_overlap(np, a, b, job.over_first)
        for out, pair, is_first in (outs[0], (a, b), True), (outs[1], (b, a), False):
            if out is not None:
                slopes = np.array(rotated_gradient(np, *pair, overlap, job.over_first, is_first))
                slopes[4] *= job.turn
                out[own] = (slopes * grad[own].astype(FLOAT64)).T


def _all_upright(a: HostArray, b: HostArray, over_first: bool, out: HostArray) -> None:
    if out.shape[1] < min(len(out), 256):  # NumPy is slow along a short last axis.
        for rows in _pieces(len(out), _PAIRS // out.shape[1] + 256):
            out[rows] = _overlap(a[:, None, rows], b[:, :, None], over_first).T
        return
    for rows in _pieces(len(out), _PAIRS // out.shape[1] + 1):
        for columns in _pieces(out.shape[1]):
            out[rows, columns] = _overlap(a[:, rows, None], b[:, None, columns], over_first)


def _all_rotated(a: HostArray, b: HostArray, over_first: bool, out: HostArray) -> None:
    (low, high), other_corners = _corners(a), _corners(b)
    out.fill(0)
    for rows in _pieces(len(out), 16 * _PAIRS // out.shape[1] + 1):
        first, second = _pairs(_meet(low[:, rows, None], high[:, rows, None], *other_corners))
        for own in _pieces(len(first)):
            i, j = first[own] + rows.start, second[own]
            out[i, j] = _overlap(a.take(i, 1), b.take(j, 1), over_first)


def _spread_bits(cells: HostArray) -> HostArray:
    for shift, mask in (8, 0x00FF00FF), (4, 0x0F0F0F0F), (2, 0x33333333), (1, 0x55555555):
        cells = (cells | cells << shift) & mask
    return cells


def _keys(centres: HostArray, labels: HostArray) -> HostArray:
    """Pack each box's label and its cell on a Z curve into a number. This overwrites `centres`."""
    centres -= centres.min(axis=1, keepdims=True)
    centres /= centres.max() or 1
    keys = labels.astype(np.int64) << 32
    for axis in range(2):
        keys |= _spread_bits((centres[axis] * 65535).astype(np.uint32)) << axis
    return keys


def _along_curve(records: HostArray, labels: HostArray, boxes: HostArray) -> HostArray:
    """Sort the indices `boxes` by label, and then along a Z curve."""

    def centres_on(axis: int) -> HostArray:
        centres: HostArray = records[axis, boxes] * 0.25
        return centres + records[2 + axis, boxes] * 0.25 if len(records) == 4 else centres

    keys = _keys(np.array([centres_on(0), centres_on(1)]), labels[boxes])
    order = keys.argsort()
    if is_bunched(keys[order[::BUNCH]]):
        del keys, order
        places = np.array([evened(centres_on(axis)).astype(FLOAT32) for axis in range(2)])
        order = _keys(places, labels[boxes]).argsort()
    return boxes.take(order)


def _cores(records: HostArray, labels: HostArray, boxes: HostArray, margin: float) -> HostArray:
    """Return the least and the greatest x, y and group of some boxes' cores, as (2, 3, K)."""
    bounds = np.empty((2, 3, len(boxes)), records.dtype)
    for own in _pieces(len(boxes)):
        bounds[0, :2, own], bounds[1, :2, own] = _corners(records.take(boxes[own], 1), margin)
        # Each label becomes a distinct float that is not a denormal.
        bounds[:, 2, own] = (labels[boxes[own]] + 2**23).view(FLOAT32)
    return bounds


class _Tree:
    """The tree holds the bounds of runs of nearby boxes, of runs of those runs, and so on."""

    def __init__(
        self, records: HostArray, labels: HostArray, left: HostArray, margin: float
    ) -> None:
        self.boxes = self._in_runs(_along_curve(records, labels, np.flatnonzero(left)))
        cores = _cores(records, labels, self.boxes.ravel(), margin)
        low, high = cores.reshape(2, 3, -1, _BRANCHES)
        self.levels: list[tuple[HostArray, HostArray]] = [(low, high)]  # (axes, nodes, branches)
        while low.shape[1] > 1:
            low, high = self._in_runs(low.min(axis=2)), self._in_runs(high.max(axis=2))
            self.levels.append((low, high))
        for (lows, _), (below, _) in zip(self.levels[1:], self.levels, strict=False):
            lows[-1].reshape(-1)[below.shape[1] :] = np.inf  # The padding is in no group.

    @staticmethod
    def _in_runs(values: HostArray) -> HostArray:
        """Split the last axis into runs, and pad the last run with the last value."""
        count = values.shape[-1]
        places = np.arange(count + -count % _BRANCHES).reshape(-1, _BRANCHES)
        return values.take(places, -1, mode="clip")

    def near(
        self, low: HostArray, high: HostArray, left: HostArray
    ) -> Iterator[tuple[HostArray, HostArray]]:
        """Yield pairs of a column of the given bounds and a box that is `left` and meets them."""
        queries = np.arange(low.shape[1])
        stack = [(len(self.levels) - 1, queries, np.zeros_like(queries))]
        while stack:
            level, queries, nodes = stack.pop()
            bounds = [side.take(nodes, 1) for side in self.levels[level]]
            met = _meet(low.take(queries, 1)[..., None], high.take(queries, 1)[..., None], *bounds)
            if level == 0:
                met &= left[self.boxes.take(nodes, 0)]
            rows, branches = _pairs(met)
            queries, nodes = queries[rows], nodes[rows] * _BRANCHES + branches
            if level == 0:
                yield queries, self.boxes.take(nodes)
            else:
                pieces = _pieces(len(nodes), 2 * _PAIRS // _BRANCHES)
                stack += [(level - 1, queries[own], nodes[own]) for own in pieces]


def _settled(count: int, earlier: HostArray, later: HostArray) -> HostArray:
    """Return which boxes stay, if each `earlier` one that stays drops its `later` one.

    Each pass is right for one more link of every chain, and a pass that changes nothing is right.
    """
    stays = np.ones(count, bool)
    while True:
        before, stays = stays, np.ones(count, bool)
        stays[later[before[earlier]]] = False
        if (stays == before).all():
            return stays


@quietly
def suppress(
    job: SweepJob, boxes: HostArray, scores: HostArray, groups: HostArray | None, kept: HostArray
) -> int:
    kept.fill(-1)
    if not len(boxes):
        return 0
    order = by_falling_score(scores)
    labels = labels_of(groups, len(order))[0][order]
    records = np.empty((4 if job.turn is None else 6, len(order)), boxes.dtype)
    for own in _pieces(len(order)):
        records[:, own] = _records(boxes.take(order[own], 0), job.turn)
    left = np.logical_and(*(records[2:4] > (records[:2] if job.turn is None else 0)))
    stays = ~left  # Boxes without area overlap nothing.

    def too_close(earlier: HostArray, later: HostArray) -> HostArray:
        return _overlap(records.take(earlier, 1), records.take(later, 1)) > job.threshold

    tree, start, count = None, 0, 0
    while start < len(left) and count < len(kept):
        best = start + np.flatnonzero(left[start : start + 16 * _ROUND])[:_ROUND]
        stop = int(best[-1]) + 1 if len(best) == _ROUND else start + 16 * _ROUND
        left[best] = False
        low, high = cores = _cores(records, labels, best, job.margin)
        i, j = _pairs(_meet(low[..., None], high[..., None], low, high))
        i, j = i[i < j], j[i < j]
        clash = too_close(best[i], best[j])
        is_kept = _settled(len(best), i[clash], j[clash])
        best, cores = best[is_kept], cores.compress(is_kept, 2)
        stays[best] = True
        start, count = stop, count + int(np.count_nonzero(stays[start:stop]))
        if len(best) and count < len(kept) and left[start:].any():
            tree = tree or _Tree(records, labels, left, job.margin)
            for earlier, later in tree.near(cores[0], cores[1], left):
                left[later[too_close(best[earlier], later)]] = False
    found = order[np.flatnonzero(stays)[: len(kept)]]
    kept[: len(found)] = found
    return len(found)
