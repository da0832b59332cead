"""The parameters and launch plans of deformable attention's kernels."""

import ctypes
from itertools import accumulate
from typing import NamedTuple

from roikernels._core.device import DeviceArray, DType, Fields, Runtime
from roikernels._core.points import MOST_LEVELS, PointsJob
from roikernels._cuda.launching import (
    Defines,
    Divisor,
    Plan,
    c_type,
    ceil_div,
    divisor,
    planned,
    power_of_two_at_least,
    type_code,
    vector_width,
)
from roikernels._cuda.tuning import points as tuning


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
        *[(name, ctypes.c_void_p) for name in ("entries", "counts", "starts", "sums")],
        *[(name, Divisor) for name in ("slices", "heads", "runs", "points")],
        *[(name, ctypes.c_int32) for name in ("first_block", "pixels", "channels", "queries")],
        *[(name, ctypes.c_int32) for name in ("buckets", "rows", "first_channel")],
        ("shapes", Shapes),
    )


class Problem(NamedTuple):
    """All that a plan may know of a job. It leaves out the sizes that vary from step to step."""

    types: tuple[DType, DType, DType, DType]  # value, upstream gradient, locations and weights
    channels: int
    aligned_to: int

    def defines(self, threads: int, unroll: int, blocks: int) -> Defines:
        """Return the macros of points.cuh, and those of a kernel's loads and registers."""
        value, grad = self.types[:2]
        width = vector_width(max(value.itemsize, grad.itemsize), self.aligned_to, self.channels)
        lanes = min(power_of_two_at_least(self.channels // width), tuning.MOST_LANES)
        names = "VALUE", "GRAD", "LOCATION", "WEIGHT"
        defines: Defines = dict(zip(names, map(c_type, self.types), strict=True))
        defines.update(THREADS=threads, LANES=lanes, WIDTH=width, UNROLL=unroll)
        # Sums of doubles or of eight halves take twice the registers.
        is_heavy = value.itemsize == 8 or width == 8
        defines["BLOCKS"] = max(blocks * 3 // 4 if is_heavy else blocks, 1)
        return defines | {"ONE_SLICE": int(lanes * width == self.channels)}


class Step(NamedTuple):
    plan: Plan
    run: int = 1  # the queries, entries or tiles of a block
    slices: int = 1  # the blocks that share their channels

    def launch(self, runtime: Runtime, job: PointsJob, rows: int, fields: Fields) -> None:
        runs = ceil_div(rows, self.run)
        fields.update(slices=divisor(self.slices), runs=divisor(runs))
        self.plan.launch_each(runtime, job.images * runs * job.heads * self.slices, fields)


@planned
def plan_queries(problem: Problem, backward: bool, are_few: bool) -> Step:
    """Plan forward, or the gradients of the locations and weights."""
    defines = problem.defines(*(tuning.FEW_QUERIES if are_few else tuning.MANY_QUERIES))
    threads, lanes, width = [int(defines[name]) for name in ("THREADS", "LANES", "WIDTH")]
    defines["UNROLL"] = min(int(defines["UNROLL"]), lanes)
    if backward:
        plan = Plan("points/point_gradients.cu", "point_gradients", defines, PointsParams())
        return Step(plan, threads // lanes)
    plan = Plan("points/forward.cu", "points_forward", defines, PointsParams())
    return Step(plan, threads // lanes, ceil_div(problem.channels, lanes * width))


def shared_fields(job: PointsJob, locations: DeviceArray, weights: DeviceArray) -> Fields:
    """Return the fields that every kernel takes."""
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
