"""This engine computes IoU and NMS, upright or rotated, with kernels_cu/overlap/."""

from typing import Any, NamedTuple

from roikernels._core.device import DeviceArray, DType, Fields, Runtime, aligned
from roikernels._core.overlap import PairJob, SweepJob
from roikernels._core.types import FLOAT64, INT64, UINT8
from roikernels._cuda.launching import (
    WARP,
    Defines,
    Plan,
    c_type,
    ceil_div,
    constant,
    divisor,
    planned,
    type_code,
)
from roikernels._cuda.replay.symbols import smallest
from roikernels._cuda.tuning import overlap as tuning

_ENTRY_BYTES = 8
# These arrays of the workspace take this many bytes for each box. A record's size varies.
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


class SweepPlans(NamedTuple):
    """This holds the kernels of NMS in the order in which they run."""

    sort: Plan
    rank: Plan
    clashes: Plan
    sweep: Plan


def _strided(array: DeviceArray, real: DType) -> tuple[int, ...]:
    """Return the fields of a `StridedArray`, which describes an array of any type and strides."""
    first, row_stride, step = array.pointer, array.strides[0], array.strides[-1]
    is_native = array.dtype == real and (first | row_stride | step) % real.itemsize == 0
    return first, row_stride, step, type_code(array.dtype), is_native


@planned
def plan_table(is_rotated: bool, real: DType, working: DType, paired: bool) -> Plan:
    """Plan the IoU of every pair of boxes, or of `paired` ones."""
    defines: Defines = {"REAL": c_type(real), "ROTATED": int(is_rotated)}
    defines.update(WORKING=c_type(working), THREADS=tuning.TABLE_THREADS)
    name = "overlap_paired" if paired else "overlap_table"
    return Plan("overlap/table.cu", name, defines)


@planned
def plan_gradient(real: DType) -> Plan:
    """Plan the gradients of paired rotated boxes."""
    defines: Defines = {"REAL": c_type(real), "ROTATED": 1}
    defines.update(WORKING=c_type(FLOAT64), THREADS=tuning.GRADIENT_THREADS)
    return Plan("overlap/gradient.cu", "overlap_gradient", defines)


@planned
def plan_sweep(is_rotated: bool, real: DType) -> SweepPlans:
    """Plan the kernels of NMS."""

    def plan(file: str, name: str, threads: int, **more: str | int) -> Plan:
        defines: Defines = {"REAL": c_type(real), "ROTATED": int(is_rotated), **more}
        defines.update(WORKING=defines["REAL"], CHUNK=tuning.CHUNK, THREADS=threads)
        return Plan(f"overlap/{file}.cu", name, defines)

    return SweepPlans(
        plan(
            "sort", "sort_tiles", tuning.SORT_THREADS, TILE=tuning.SORT_TILE, SHARERS=tuning.SHARERS
        ),
        plan("rank", "rank_boxes", tuning.RANK_THREADS, TILE=tuning.SORT_TILE),
        plan("clashes", "find_clashes", tuning.CLASH_THREADS[is_rotated]),
        # It reads no box, so one kernel serves every kind.
        plan("sweep", "sweep_strip", tuning.CHUNK, STRIP=tuning.STRIP, REAL="float32", ROTATED=0),
    )


class OverlapEngine:
    """This computes overlaps and suppresses boxes on one runtime."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def overlaps(
        self, job: PairJob, boxes: DeviceArray, others: DeviceArray, out: DeviceArray
    ) -> None:
        plan = plan_table(job.turn is not None, job.real, job.working, job.paired)
        rows, columns, threads = boxes.shape[0], others.shape[0], plan.block[0]
        fields: Fields = {"boxes": _strided(boxes, job.real), "others": _strided(others, job.real)}
        fields.update(out=out.pointer, rows=rows, columns=columns)
        fields.update(turn=job.turn or 0, over_first=job.over_first)
        if job.paired:
            return plan.launch(self.runtime, ceil_div(rows, threads), fields)
        width = smallest(columns, threads // 2)
        turns = rows * columns // (threads * tuning.TABLE_BLOCKS)
        height = smallest(threads // width * smallest(turns + 1, tuning.PAIRS_PER_THREAD), threads)
        across = ceil_div(columns, width)
        fields.update(tile_rows=height, tiles=across * ceil_div(rows, height))
        fields.update(tile_columns=divisor(width), tiles_across=divisor(across))
        return plan.launch(self.runtime, fields["tiles"], fields)

    def gradients(
        self, job: PairJob, grad: Any, boxes: Any, others: Any, outs: tuple[Any, Any]
    ) -> None:
        plan, rows = plan_gradient(job.real), grad.shape[0]
        start, stop = rows if outs[0] is None else 0, rows if outs[1] is None else 2 * rows
        fields: Fields = {"boxes": _strided(boxes, job.real), "others": _strided(others, job.real)}
        fields["grad_boxes"], fields["grad_others"] = (0 if a is None else a.pointer for a in outs)
        fields.update(grad=_strided(grad, job.real), start=start, stop=stop, rows=rows)
        fields.update(turn=job.turn or 0, over_first=job.over_first)
        plan.launch(self.runtime, ceil_div(stop - start, plan.block[0]), fields)

    def suppress(
        self, job: SweepJob, boxes: DeviceArray, scores: DeviceArray, groups: Any, kept: DeviceArray
    ) -> DeviceArray:
        """Write the kept boxes' indices into `kept`, and return their count as a GPU array."""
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
        fields.update(boxes=_strided(boxes, real), scores=_strided(scores, real))
        fields.update(groups=() if groups is None else _strided(groups, real), kept=kept.pointer)
        fields.update(found=found.pointer, threshold=constant(job.threshold), count=count)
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
