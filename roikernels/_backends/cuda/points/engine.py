"""Deformable attention: plans and launches the kernels of points/.

The gradient of the value is gathered from each head's points, sorted by pixel. Integer atomics on
fixed-point sums would repeat as well, but move four times eight bytes for each point and channel.
"""

import ctypes
from itertools import accumulate
from typing import Any, NamedTuple

from roikernels._backends.cuda.copying import engine as copying
from roikernels._backends.cuda.points import sorting, tuning
from roikernels._backends.cuda.runtime.launching import (
    VECTOR_BYTES,
    Divisor,
    Plan,
    alignment,
    c_type,
    ceil_div,
    divisor,
    planned,
    power_of_two_at_least,
    type_code,
    vector_width,
)
from roikernels._core.device import DeviceArray, DType, Fields, Runtime
from roikernels._core.points import MOST_LEVELS, PointGradients, PointsJob
from roikernels._core.symbols import largest


class Shapes(ctypes.Structure):
    _fields_ = (
        ("table", ctypes.c_void_p),
        *[(name, ctypes.c_int64) for name in ("row_stride", "column_stride")],
        *[(name, ctypes.c_int32) for name in ("type_code", "levels")],
        ("sizes", ctypes.c_int32 * (2 * MOST_LEVELS)),
        ("end_point", ctypes.c_int32 * MOST_LEVELS),
    )


class PointsParams(ctypes.Structure):
    _fields_ = (
        *[(name, ctypes.c_void_p) for name in ("value", "locations", "weights", "grad", "out")],
        *[(name, ctypes.c_void_p) for name in ("grad_locations", "grad_weights")],
        *[(name, ctypes.c_void_p) for name in ("entries", "ranges", "partials")],
        *[(name, Divisor) for name in ("slices", "heads", "runs", "points")],
        *[(name, ctypes.c_int32) for name in ("first_block", "pixels", "channels", "queries")],
        *[(name, ctypes.c_int32) for name in ("chunks", "chunk_shift", "rounds")],
        ("shapes", Shapes),
    )


class Step(NamedTuple):
    plan: Plan
    run: int  # the queries, pixels, chunks or entries of a block
    slices: int  # the blocks that share their channels


class Steps(NamedTuple):
    forward: Step
    point_gradients: Step
    cells: Step
    chunks: Step
    gather: Step


@planned
def plan_steps(types: tuple[DType, DType, DType, DType], channels: int, aligned_to: int) -> Steps:
    """`types` are those of the value, the upstream gradient, the locations and the weights."""
    width = vector_width(max(types[0].itemsize, types[1].itemsize), aligned_to, channels)
    lanes = min(power_of_two_at_least(channels // width), tuning.MOST_LANES)
    named = dict(zip(("VALUE", "GRAD", "LOCATION", "WEIGHT"), map(c_type, types), strict=True))
    shared: dict[str, Any] = {**named, "THREADS": tuning.THREADS}
    slices = ceil_div(channels, lanes * width)
    # Sums of doubles or of eight halves take twice the registers.
    is_heavy = types[0].itemsize == 8 or width == 8

    def step(file: str, name: str, unroll: int, blocks: int, slices: int = slices) -> Step:
        own = {"UNROLL": min(unroll, lanes), "BLOCKS": max(blocks - is_heavy, 1)}
        defines = (
            shared
            | {"LANES": lanes, "WIDTH": width, "ONE_SLICE": int(lanes * width == channels)}
            | own
        )
        plan = Plan(f"points/{file}.cu", name, defines, PointsParams())
        return Step(plan, tuning.THREADS // lanes, slices)

    defines = shared | {"LANES": 1, "WIDTH": 1, "OWNED": tuning.CELLS_PER_THREAD}
    cells = Plan("points/cells.cu", "points_cells", defines, PointsParams())
    return Steps(
        step("forward", "points_forward", *tuning.FORWARD),
        step("point_gradients", "point_gradients", *tuning.POINT_GRADIENTS, slices=1),
        Step(cells, tuning.THREADS * tuning.CELLS_PER_THREAD, 1),
        step("gather", "points_chunks", *tuning.CHUNKS),
        step("gather", "points_gather", *tuning.GATHER),
    )


def chunk_size(job: PointsJob) -> int:
    """Large enough that the partial sums fit in what the scratch limit leaves beside the lists."""
    row, count = job.channels * job.real.itemsize, job.queries * sum(job.points)
    room = 8 * count + 2 * row * job.queries + (2 * row - 8) * job.pixels  # for each head
    return power_of_two_at_least(largest(ceil_div(4 * row * count, room), tuning.LEAST_CHUNK))


def _aligned(runtime: Runtime, array: DeviceArray, to: int) -> DeviceArray:
    if not array.pointer % to:
        return array
    copy = runtime.empty(array.shape, array.dtype, array.strides)
    copying.copy(runtime, array, copy)
    return copy


def _fields(job: PointsJob, locations: DeviceArray, weights: DeviceArray) -> Fields:
    """Every kernel takes the same."""
    shapes: Fields = {"levels": len(job.points), "end_point": tuple(accumulate(job.points))}
    if isinstance(table := job.shapes, DeviceArray):
        shapes.update(table=table.pointer, type_code=type_code(table.dtype))
        shapes["row_stride"], shapes["column_stride"] = table.strides
    else:
        shapes["sizes"] = tuple([n for size in table for n in size])
    return {
        "locations": locations.pointer,
        "weights": weights.pointer,
        "heads": divisor(job.heads),
        "points": divisor(sum(job.points)),
        "pixels": job.pixels,
        "channels": job.channels,
        "queries": job.queries,
        "shapes": shapes,
    }


class Points:
    """The `PointsEngine` protocol on one runtime."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def _launch(self, step: Step, job: PointsJob, rows: int, fields: Fields) -> None:
        runs = ceil_div(rows, step.run)
        fields.update(slices=divisor(step.slices), runs=divisor(runs))
        step.plan.launch_each(self.runtime, job.images * runs * job.heads * step.slices, fields)

    def forward(
        self,
        job: PointsJob,
        value: DeviceArray,
        locations: DeviceArray,
        weights: DeviceArray,
        out: DeviceArray,
    ) -> None:
        types = value.dtype, value.dtype, locations.dtype, weights.dtype
        steps = plan_steps(types, job.channels, alignment(value.pointer | out.pointer))
        locations = _aligned(self.runtime, locations, 2 * locations.dtype.itemsize)
        fields = _fields(job, locations, weights)
        fields.update(value=value.pointer, out=out.pointer)
        self._launch(steps.forward, job, job.queries, fields)

    def backward(
        self,
        job: PointsJob,
        grad: DeviceArray,
        value: DeviceArray | None,
        locations: DeviceArray,
        weights: DeviceArray,
        gradients: PointGradients,
    ) -> None:
        like = value or gradients.value
        types = like.dtype, grad.dtype, locations.dtype, weights.dtype
        # The vectors' width sets the order of a dot, so it must not depend on an address.
        steps = plan_steps(types, job.channels, VECTOR_BYTES)
        grad = _aligned(self.runtime, grad, VECTOR_BYTES)
        value = value and _aligned(self.runtime, value, VECTOR_BYTES)
        locations = _aligned(self.runtime, locations, 2 * locations.dtype.itemsize)
        fields = _fields(job, locations, weights)
        fields["grad"], entries = grad.pointer, None
        if gradients.value and job.pixels:
            entries = sorting.pairs(
                self.runtime, job.images * job.heads, job.queries * sum(job.points)
            )
            fields.update(out=gradients.value.pointer, entries=entries.pointer)
        if value:
            fields["value"] = value.pointer
            fields["grad_locations"] = gradients.locations and gradients.locations.pointer
            fields["grad_weights"] = gradients.weights and gradients.weights.pointer
            self._launch(steps.point_gradients, job, job.queries, fields)
        elif entries:
            self._launch(steps.cells, job, entries.shape[1], fields)
        if entries:
            self._gather(steps, job, entries, fields)

    def _gather(self, steps: Steps, job: PointsJob, entries: DeviceArray, fields: Fields) -> None:
        (heads, count, _), size = entries.shape, chunk_size(job)
        entries, ranges = sorting.sort_by_cell(self.runtime, entries, job.pixels)
        chunks = ceil_div(count, size)
        fields.update(chunks=chunks, chunk_shift=size.bit_length() - 1)
        shape = (heads * chunks * 4 * job.channels,)
        partials = self.runtime.empty(shape, job.real, (job.real.itemsize,))
        fields.update(entries=entries.pointer, ranges=ranges.pointer, partials=partials.pointer)
        self._launch(steps.chunks, job, chunks, fields)
        fields["rounds"] = rounds = tuning.SPARSE_ROUNDS if count < 2 * job.pixels else 1
        self._launch(steps.gather, job, ceil_div(job.pixels, rounds), fields)
