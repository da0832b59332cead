"""Launches points/many.cu: the gradient of the value from sorted points, as under an encoder."""

from typing import NamedTuple

from roikernels._core.device import DeviceArray, Fields, Runtime
from roikernels._core.points import PointsJob
from roikernels._cuda.launching import (
    VECTOR_BYTES,
    Plan,
    ceil_div,
    planned,
    power_of_two_at_least,
    vector_width,
)
from roikernels._cuda.points import sorting
from roikernels._cuda.points.plans import PointsParams, Problem, Step
from roikernels._cuda.replay.symbols import largest, smallest
from roikernels._cuda.tuning import points as tuning

# points/buckets.cuh fixes a bucket's cells, and so a block's groups.
_HEIGHT, _WIDTH = 8, 16
_LANES, _THREADS = 8, 256
_CELLS, _PIXELS = _HEIGHT * _WIDTH, (_HEIGHT + 1) * (_WIDTH + 1)


class Steps(NamedTuple):
    listing: Step
    pieces: Step
    merge: Step
    piece: int  # its most points
    slice: int  # the channels of a block


@planned
def plan_steps(problem: Problem, strides: bool) -> Steps:
    itemsize, channels = max(problem.types[0].itemsize, 4), problem.channels
    width = vector_width(
        itemsize, VECTOR_BYTES, channels, power_of_two_at_least(ceil_div(channels, _LANES))
    )
    rounds = max(tuning.PIECE_ROUNDS * 4 // itemsize, 1)
    unroll, blocks = tuning.PIECES
    defines = problem.defines(_THREADS, unroll, blocks) | {"LANES": _LANES, "WIDTH": width}
    listing = defines | {"LANES": 1, "WIDTH": 1, "OWNED": tuning.SORTED_PER_THREAD}
    row = min(_LANES * width, channels)
    defines["STRIDES"] = int(strides)
    defines.update(ROW=row, BLOCKS=blocks, ROUNDS=rounds, MERGED=tuning.MERGED_PER_GROUP)

    def step(file: str, name: str, run: int) -> Step:
        own = listing if file == "list" else defines
        return Step(Plan(f"points/{file}.cu", f"points_{name}", own, PointsParams()), run)

    return Steps(
        step("list", "list", _THREADS * tuning.SORTED_PER_THREAD),
        step("many", "pieces", 1),
        step("many", "merge", _THREADS // _LANES * tuning.MERGED_PER_GROUP),
        rounds * _THREADS,
        row,
    )


def _buckets(job: PointsJob) -> tuple[int, int]:
    """Return an estimate of the levels' buckets, and a bound. Thin levels have the most."""
    if isinstance(job.shapes, DeviceArray):
        square = job.pixels // _CELLS + 2 * len(job.points)
        return square + square // 4, square + job.pixels // _HEIGHT
    count = sum([(height // _HEIGHT + 1) * (width // _WIDTH + 1) for height, width in job.shapes])
    return count, count


def launch(
    runtime: Runtime, job: PointsJob, problem: Problem, out: DeviceArray, fields: Fields
) -> None:
    """Write all of `out`. `fields` has the other arrays."""
    steps = plan_steps(problem, isinstance(job.shapes, DeviceArray))
    heads, count = job.images * job.heads, job.queries * sum(job.points)
    likely, most = _buckets(job)
    buckets, slots = most + 8 & -8, ceil_div(count, steps.piece)
    rows = job.pixels * _PIXELS // _CELLS + slots * _PIXELS

    # As many slices of channels go at once as the limit on scratch allows.
    itemsize, slices = job.real.itemsize, ceil_div(job.channels, steps.slice)
    allowed = 16 * count + 2 * (job.queries + job.pixels) * job.channels * itemsize
    at_once = largest(smallest(allowed // (rows * steps.slice * itemsize), slices), 1)
    # The sums take the place of the list that the sort leaves behind.
    sums = sorting.integers(
        runtime, heads * largest(rows * at_once * steps.slice * itemsize // 4, 2 * count)
    )
    sort = sorting.Sort(runtime, heads, count, buckets, sums)
    fields.update(entries=sort.unsorted.pointer, counts=sort.counts.pointer)
    steps.listing.launch(runtime, job, count, fields)
    sort.launch()
    fields.update(entries=sort.entries.pointer, starts=sort.starts.pointer, buckets=buckets)
    fields.update(sums=sums.pointer, rows=rows, out=out.pointer)
    for first in range(0, slices, at_once):
        fields["first_channel"], own = first * steps.slice, min(at_once, slices - first)
        steps.pieces._replace(slices=own).launch(runtime, job, slots + likely, fields)
        steps.merge._replace(slices=own).launch(runtime, job, job.pixels, fields)
