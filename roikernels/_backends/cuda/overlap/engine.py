"""Overlaps and suppression: plans and launches the kernels of overlap/."""

import ctypes
from typing import Any, NamedTuple

from roikernels._backends.cuda.overlap import tuning
from roikernels._backends.cuda.runtime.launching import (
    WARP,
    Constant,
    Defines,
    Divisor,
    Plan,
    aligned,
    c_type,
    ceil_div,
    divisor,
    planned,
    type_code,
)
from roikernels._core.device import DeviceArray, DType, Runtime
from roikernels._core.overlap import PairJob, SweepJob
from roikernels._core.types import INT64, UINT8

_ENTRY_BYTES = 8
# The workspace's arrays that have one item for each box, and the bytes of those that never differ.
_PER_BOX = {
    "sorted_keys": 8,
    "sorted_boxes": 4,
    "box_of_rank": 4,
    "records": 0,
    "bounds": 16,
    "cores": 16,
    "group_keys": 8,
    "states": 4,
    "kept_ranks": 4,
}


class Rows(ctypes.Structure):
    _fields_ = (
        ("first", ctypes.c_void_p),
        *[(name, ctypes.c_int64) for name in ("row_stride", "step")],
        *[(name, ctypes.c_int32) for name in ("type", "is_plain")],
    )


class TableParams(ctypes.Structure):
    _fields_ = (
        *[(name, Rows) for name in ("boxes", "others")],
        ("out", ctypes.c_void_p),
        *[(n, ctypes.c_int32) for n in ("rows", "columns", "turn", "over_first", "tile_rows")],
        *[(name, Divisor) for name in ("tile_columns", "tiles_across")],
        ("tiles", ctypes.c_int64),
    )


class Candidates(ctypes.Structure):
    _fields_ = (
        *[(name, Rows) for name in ("boxes", "scores", "groups")],
        *[(name, ctypes.c_void_p) for name in (*_PER_BOX, "entries", "kept", "found")],
        ("threshold", Constant),
        *[(n, ctypes.c_int32) for n in ("count", "size", "turn", "keeps_bad", "start", "stop")],
    )


class SweepPlans(NamedTuple):
    sort: Plan
    rank: Plan
    clashes: Plan
    sweep: Plan


def _rows(array: DeviceArray, real: DType) -> Rows:
    first, row_stride, step = array.pointer, array.strides[0], array.strides[-1]
    is_plain = array.dtype == real and (first | row_stride | step) % real.itemsize == 0
    return Rows(first, row_stride, step, type_code(array.dtype), is_plain)


@planned
def plan_table(is_rotated: bool, real: DType, working: DType, paired: bool) -> Plan:
    defines: Defines = {"REAL": c_type(real), "ROTATED": int(is_rotated)}
    defines.update(WORKING=c_type(working), THREADS=tuning.TABLE_THREADS)
    name = "overlap_paired" if paired else "overlap_table"
    return Plan("overlap/table.cu", name, defines, TableParams())


@planned
def plan_sweep(is_rotated: bool, real: DType) -> SweepPlans:
    def plan(file: str, name: str, threads: int, **more: str | int) -> Plan:
        defines: Defines = {"REAL": c_type(real), "ROTATED": int(is_rotated), **more}
        defines.update(WORKING=defines["REAL"], CHUNK=tuning.CHUNK, THREADS=threads)
        return Plan(f"overlap/{file}.cu", name, defines, Candidates())

    return SweepPlans(
        plan(
            "sort", "sort_tiles", tuning.SORT_THREADS, TILE=tuning.SORT_TILE, SHARERS=tuning.SHARERS
        ),
        plan("rank", "rank_boxes", tuning.RANK_THREADS, TILE=tuning.SORT_TILE),
        plan("clashes", "find_clashes", tuning.CLASH_THREADS[is_rotated]),
        # It reads no box, so one kernel serves every kind.
        plan("sweep", "sweep_strip", tuning.CHUNK, STRIP=tuning.STRIP, REAL="float32", ROTATED=0),
    )


class Overlap:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def overlaps(
        self, job: PairJob, boxes: DeviceArray, others: DeviceArray, out: DeviceArray
    ) -> None:
        plan = plan_table(job.turn is not None, job.real, job.working, job.paired)
        rows, columns, threads = boxes.shape[0], others.shape[0], plan.block[0]
        given = _rows(boxes, job.real), _rows(others, job.real), out.pointer, rows, columns
        params = TableParams(*given, job.turn or 0, job.over_first)
        if job.paired:
            return plan.launch(self.runtime, ceil_div(rows, threads), params)
        width = columns if columns <= threads // 2 else threads // 2
        turns = min(rows * columns // (threads * tuning.TABLE_BLOCKS) + 1, tuning.PAIRS_PER_THREAD)
        height, across = min(threads // width * turns, threads), ceil_div(columns, width)
        params.tile_rows, params.tiles = height, across * ceil_div(rows, height)
        params.tile_columns, params.tiles_across = divisor(width), divisor(across)
        return plan.launch(self.runtime, params.tiles, params)

    def suppress(
        self, job: SweepJob, boxes: DeviceArray, scores: DeviceArray, groups: Any, kept: DeviceArray
    ) -> DeviceArray:
        runtime, real, count, size = self.runtime, job.real, boxes.shape[0], kept.shape[0]
        plans = plan_sweep(job.turn is not None, real)
        found = runtime.empty((1,), INT64, (INT64.itemsize,))
        strip, tile = min(count, tuning.STRIP), plans.clashes.block[0]
        chunks = ceil_div(strip, tuning.CHUNK)
        entries = chunks * (chunks + 1) // 2 * tuning.CHUNK**2 // WARP
        record_bytes, starts = (8 if job.turn else 4) * real.itemsize, [0]
        for item_bytes in _PER_BOX.values():
            starts.append(starts[-1] + aligned(count * (item_bytes or record_bytes)))
        memory = runtime.empty((starts[-1] + entries * _ENTRY_BYTES + 1,), UINT8, (1,))
        params = Candidates(
            _rows(boxes, real),
            _rows(scores, real),
            Rows() if groups is None else _rows(groups, real),
            *[memory.pointer + start for start in starts],
            kept.pointer,
            found.pointer,
            (job.threshold, job.threshold),
            count,
            size,
            job.turn or 0,
            job.keeps_bad,
        )
        if not count:
            plans.sweep.launch(runtime, 1, params)
            return found
        plans.sort.launch(runtime, ceil_div(count * tuning.SHARERS, tuning.SORT_THREADS), params)
        plans.rank.launch(runtime, ceil_div(count, WARP), params)
        for start in range(0, count, strip):
            params.start, params.stop = start, min(start + strip, count)
            tiles = ceil_div(params.stop - start, tile)
            across = tiles // 2 + 1 + ceil_div(min(start, size), tile)
            plans.clashes.launch(runtime, tiles * across, params)
            plans.sweep.launch(runtime, 1, params)
        return found
