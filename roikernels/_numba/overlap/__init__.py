"""out[k, j] = the overlap of boxes[k] and others[j], and suppression by it.

A thread owns runs of LANES columns of `out`. The sweep, which is serial, is in `sweep.py`.
"""

from typing import Any

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.overlap import PairJob, SweepJob
from roikernels._core.types import quietly
from roikernels._geometry.suppression import BUNCH, by_falling_score, evened, is_bunched, labels_of
from roikernels._numba.jit import kernel
from roikernels._numba.overlap.records import (
    LANES,
    RUN,
    address_of,
    overlap,
    repeated,
    run_at,
    write_record,
)
from roikernels._numba.overlap.sweep import STACK, sweep, write_keys
from roikernels._numba.simd.memory import flat, store
from roikernels._numba.simd.vectors import Lanes, lanes_of, zeros
from roikernels._numba.threads import run_shared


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
def _evened(boxes: HostArray) -> HostArray:
    """Return boxes of the same kind, whose centres are in the same order but evenly spread."""
    spread = np.zeros_like(boxes)
    for axis in range(2):
        far_side = boxes[:, 2 + axis] * 0.5 if boxes.shape[1] == 4 else 0
        spread[:, axis] = evened(boxes[:, axis] * 0.5 + far_side)
    return spread


def suppress(
    job: SweepJob, boxes: HostArray, scores: HostArray, groups: HostArray | None, kept: HostArray
) -> int:
    count, turn = len(boxes), job.turn and float(job.turn)
    if not count:
        kept.fill(-1)
        return 0
    (labels, label_bits), box_bits = labels_of(groups, count), count.bit_length()
    keys = np.arange(count)
    if count > LANES:
        curve = turn, labels, min(63 - label_bits - box_bits, 32), box_bits, keys
        write_keys(flat(boxes), *curve)
        keys.sort()
        if count > BUNCH and is_bunched(keys[::BUNCH] >> box_bits):
            write_keys(flat(_evened(boxes)), *curve)
            keys.sort()
    leaves = _runs(count)
    first_leaf = (LANES ** (((leaves - 1).bit_length() + 3) // 4) - 1) // (LANES - 1)
    reals = np.empty((first_leaf + 2 * leaves) * RUN, job.real)
    integers = np.zeros(first_leaf + leaves + count + STACK, np.int64)
    given = flat(boxes), turn, labels, keys, box_bits, by_falling_score(scores), job.threshold
    return sweep(*given, first_leaf, reals, integers, kept, lanes_of(job.real, LANES))
