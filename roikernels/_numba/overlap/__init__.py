"""out[k, j] = the overlap of boxes[k] and others[j], and suppression by it.

A thread owns runs of LANES columns of `out`. In suppression it owns some of the groups.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.overlap import PairJob, SweepJob
from roikernels._core.types import FLOAT64, quietly
from roikernels._geometry.suppression import BUNCH, by_falling_score, evened, is_bunched, labels_of
from roikernels._numba.jit import kernel
from roikernels._numba.overlap.gradient import write_gradient
from roikernels._numba.overlap.records import (
    LANES,
    RUN,
    address_of,
    overlap,
    repeated,
    run_at,
    write_record,
)
from roikernels._numba.overlap.sweep import empty_tree, sweep, write_keys
from roikernels._numba.simd.memory import flat, store
from roikernels._numba.simd.vectors import Lanes, lanes_of, zeros
from roikernels._numba.threads import run_shared

_WORK_PER_BOX = 200  # A sweep takes about as long over a box as a copy does over this many numbers.
_LEAST_TREE = 1024  # Fewer boxes do not repay the start of another tree.
_MOST_TREES = 8  # Each takes four bytes for every box of the call.


@kernel
def _tabulate(boxes: HostArray, count: int, turn: Any, table: HostArray) -> None:
    for box in range(count):
        write_record(table, address_of(box), boxes, box, turn)


@kernel
def _overlaps(
    start: int,
    stop: int,
    first: HostArray,
    second: HostArray,
    columns: int,
    turn: Any,
    paired: bool,
    over_first: bool,
    out: HostArray,
    lanes: Lanes,
) -> None:
    """Write runs of LANES overlaps. Paired boxes make a single row."""
    zero, runs = zeros(lanes), columns + 15 >> 4
    row, run = start // runs, start % runs
    for _ in range(start, stop):
        a = run_at(first, run * RUN, zero) if paired else repeated(first, address_of(row), zero)
        values = overlap(a, run_at(second, run * RUN, zero), turn, over_first, zero)
        store(out, row * columns + run * LANES, values, columns - run * LANES)
        run += 1
        if run == runs:
            row, run = row + 1, 0


def _runs(count: int) -> int:
    return -(-count // LANES)


def _table(boxes: HostArray, turn: float | None) -> HostArray:
    table = np.zeros(_runs(len(boxes)) * RUN, boxes.dtype)
    _tabulate(flat(boxes), len(boxes), turn, table)
    return table


def overlaps(job: PairJob, boxes: HostArray, others: HostArray, out: HostArray) -> None:
    turn = job.turn and float(job.turn)
    items = (1 if job.paired else len(boxes)) * _runs(len(others))
    tables = [_table(given.astype(job.working, copy=False), turn) for given in (boxes, others)]
    given = len(others), turn, job.paired, job.over_first, flat(out), lanes_of(job.working, LANES)
    run_shared(_overlaps, items, items * LANES * (6 if turn else 2), *tables, *given)


@quietly
def gradients(
    job: PairJob, grad: HostArray, boxes: HostArray, others: HostArray, outs: tuple[Any, Any]
) -> None:
    count, runs, turn = len(grad), _runs(len(grad)), float(job.turn or 0)
    a, b = (_table(given.astype(FLOAT64, copy=False), turn) for given in (boxes, others))
    rows, lanes = np.zeros((7, runs * LANES)), lanes_of(FLOAT64, LANES)
    values, factors, slopes = flat(rows[0]), flat(rows[1]), rows[2:]
    rows[1, :count] = grad
    run_shared(_overlaps, runs, 12 * count, a, b, count, turn, True, job.over_first, values, lanes)
    for out, pair, is_first in (outs[0], (a, b), True), (outs[1], (b, a), False):
        if out is not None:
            given = values, factors, turn, job.over_first, is_first, flat(slopes), lanes
            run_shared(write_gradient, runs, 24 * count, *pair, *given)
            out.T[...] = slopes[:, :count]


@quietly
def _evened(boxes: HostArray) -> HostArray:
    """Return boxes of the same kind, whose centres are in the same order but evenly spread."""
    spread = np.zeros_like(boxes)
    for axis in range(2):
        far_side = boxes[:, 2 + axis] * 0.5 if boxes.shape[1] == 4 else 0
        spread[:, axis] = evened(boxes[:, axis] * 0.5 + far_side)
    return spread


def _sorted_keys(boxes: HostArray, turn: Any, labels: HostArray, label_bits: int) -> HostArray:
    """Return the boxes' keys, which order them by label and then along a Z curve."""
    rank_bits, keys = len(boxes).bit_length(), np.empty(len(boxes), np.int64)
    curve = turn, labels, min(63 - label_bits - rank_bits, 32), rank_bits, keys
    write_keys(flat(boxes), *curve)
    keys.sort()
    if len(boxes) > BUNCH and is_bunched(keys[::BUNCH] >> rank_bits):
        write_keys(flat(_evened(boxes)), *curve)
        keys.sort()
    return keys


def _split_by_group(keys: HostArray, labels: HostArray) -> list[HostArray]:
    """Cut the sorted keys into runs of whole groups, which threads can sweep apart."""
    count = min(len(keys) // _LEAST_TREE, _MOST_TREES)
    if count < 2 or not labels.any():
        return [keys]
    ends = np.bincount(labels).cumsum()
    cuts = {int(ends[np.abs(ends - len(keys) * n // count).argmin()]) for n in range(1, count + 1)}
    return [keys[start:stop] for start, stop in pairwise(sorted({0, *cuts}))]


def suppress(
    job: SweepJob, boxes: HostArray, scores: HostArray, groups: HostArray | None, kept: HostArray
) -> int:
    kept.fill(-1)
    if not len(boxes):
        return 0
    order, turn = by_falling_score(scores), job.turn and float(job.turn)
    labels, label_bits = labels_of(groups, len(boxes))
    boxes, labels = boxes.take(order, 0), labels.take(order)  # A box's row is now its rank.
    keys = _sorted_keys(boxes, turn, labels, label_bits)
    trees = busy = [empty_tree(run, boxes, len(kept)) for run in _split_by_group(keys, labels)]
    given = flat(boxes), turn, labels, job.threshold, job.margin, lanes_of(job.real, LANES)

    def advance(first: int, stop: int) -> None:
        for tree in busy[first:stop]:
            sweep(tree, *given)

    while busy:
        run_shared(advance, len(busy), _WORK_PER_BOX * len(boxes))
        busy = [tree for tree in busy if not tree.is_finished()]
    ranks = np.sort(np.concatenate([tree.kept_ranks() for tree in trees]))[: len(kept)]
    kept[: len(ranks)] = order.take(ranks)
    return len(ranks)
