"""Overlaps and suppression: plans and launches the kernels of overlap/."""

import ctypes
from typing import Any, NamedTuple

from roikernels._core.device import DeviceArray, DType, Fields, Runtime, aligned
from roikernels._core.overlap import PairJob, SweepJob
from roikernels._core.types import INT64, UINT8
from roikernels._cuda.launching import (
    WARP,
    Constant,
    Defines,
    Divisor,
    Plan,
    c_type,
    ceil_div,
    divisor,
    planned,
    type_code,
)
from roikernels._cuda.replay.symbols import smallest
from roikernels._cuda.tuning import overlap as tuning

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


def _rows(array: DeviceArray, real: DType) -> tuple[int, ...]:
    """The values of a `Rows`."""
    first, row_stride, step = array.pointer, array.strides[0], array.strides[-1]
    is_plain = array.dtype == real and (first | row_stride | step) % real.itemsize == 0
    return first, row_stride, step, type_code(array.dtype), is_plain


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
        fields: Fields = {"boxes": _rows(boxes, job.real), "others": _rows(others, job.real)}
        fields.update(out=out.pointer, rows=rows, columns=columns)
        fields.update(turn=job.turn or 0, over_first=job.over_first)
        if job.paired:
            return plan.launch(self.runtime, ceil_div(rows, threads), fields)
        width, turns = (
            smallest(columns, threads // 2),
            rows * columns // (threads * tuning.TABLE_BLOCKS),
        )
        height = smallest(threads // width * smallest(turns + 1, tuning.PAIRS_PER_THREAD), threads)
        across = ceil_div(columns, width)
        fields.update(tile_rows=height, tiles=across * ceil_div(rows, height))
        fields.update(tile_columns=divisor(width), tiles_across=divisor(across))
        return plan.launch(self.runtime, fields["tiles"], fields)

    def suppress(
        self, job: SweepJob, boxes: DeviceArray, scores: DeviceArray, groups: Any, kept: DeviceArray
    ) -> DeviceArray:
        runtime, real, count, size = self.runtime, job.real, boxes.shape[0], kept.shape[0]
        plans = plan_sweep(job.turn is not None, real)
        found = runtime.empty((1,), INT64, (INT64.itemsize,))
        strip, tile = smallest(count, tuning.STRIP), plans.clashes.block[0]
        chunks = ceil_div(strip, tuning.CHUNK)
        entries = chunks * (chunks + 1) // 2 * tuning.CHUNK**2 // WARP
        record_bytes, starts = (8 if job.turn else 4) * real.itemsize, [0]
        for item_bytes in _PER_BOX.values():
            starts.append(starts[-1] + aligned(count * (item_bytes or record_bytes)))
        memory = runtime.empty((starts[-1] + entries * _ENTRY_BYTES + 1,), UINT8, (1,))
        arrays = zip((*_PER_BOX, "entries"), starts, strict=True)
        fields: Fields = {name: memory.pointer + start for name, start in arrays}
        fields.update(boxes=_rows(boxes, real), scores=_rows(scores, real))
        fields.update(groups=() if groups is None else _rows(groups, real), kept=kept.pointer)
        fields.update(found=found.pointer, threshold=(job.threshold, job.threshold), count=count)
        fields.update(size=size, turn=job.turn or 0, keeps_bad=job.keeps_bad)
        if not count:
            plans.sweep.launch(runtime, 1, fields)
            return found
        plans.sort.launch(runtime, ceil_div(count * tuning.SHARERS, tuning.SORT_THREADS), fields)
        plans.rank.launch(runtime, ceil_div(count, WARP), fields)
        for number in range(ceil_div(count, tuning.STRIP)):
            fields["start"] = start = number * tuning.STRIP
            fields["stop"] = stop = smallest(start + tuning.STRIP, count)
            tiles = ceil_div(stop - start, tile)
            across = tiles // 2 + 1 + ceil_div(smallest(start, size), tile)
            plans.clashes.launch(runtime, tiles * across, fields)
            plans.sweep.launch(runtime, 1, fields)
        return found
