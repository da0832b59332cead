"""This engine runs roi_pool with the kernels of kernels_cu/bin_max/."""

import math
from typing import Any

from roikernels._core.backend import RoiJob
from roikernels._core.device import DeviceArray, DType, Fields, Runtime
from roikernels._core.types import FLOAT64, INT64, sum_type
from roikernels._cuda.boxes import Problem, problem_of, upright_boxes
from roikernels._cuda.launching import (
    WARP,
    Plan,
    alignment,
    c_type,
    ceil_div,
    divisor,
    planned,
    vector_width,
)
from roikernels._cuda.tiles import Tiling, Weights, has_long_sums
from roikernels._cuda.tuning import bin_max as tuning


def _plan(problem: Problem, file: str, constants: Fields, **more: str | int) -> Plan:
    geometry = problem.geometry
    grid = {"scale": geometry.scales[0], "channels": problem.channels}
    grid["bins_y"], grid["bins_x"] = geometry.size
    defines = problem.defines(THREADS=tuning.THREADS, **more)
    return Plan(f"bin_max/{file}.cu", f"bin_max_{file}", defines, grid=grid, **constants)


@planned
def plan_forward(
    problem: Problem, dtype: DType, has_argmax: bool, index: DType, aligned_to: int
) -> tuple[Plan, int]:
    """Return the plan and the number of threads that each box takes."""
    channels, owned = problem.channels, tuning.CHANNELS
    if problem.channels_last:
        itemsize = dtype.itemsize if aligned_to == 16 else 16
        owned = vector_width(itemsize, aligned_to, channels, owned)
    packs = ceil_div(channels, owned)
    params = {"packs": divisor(packs)}
    params["bins_y"], params["bins_x"] = map(divisor, problem.geometry.size)
    types = {"ELEMENT": c_type(dtype), "INDEX": c_type(index)}
    plan = _plan(problem, "forward", params, **types, OWNED=owned, WRITES_ARGMAX=int(has_argmax))
    return plan, math.prod(problem.geometry.size) * packs


@planned
def plan_backward(
    problem: Problem, source: DType, index: DType, target: DType, long_sums: bool
) -> tuple[Plan, Tiling]:
    """Return the plan and its tiling of the gradient."""
    geometry, channels, _, channels_last, _ = problem
    shape = tuning.CHANNELS_LAST_TILE if channels_last else tuning.CHANNELS_FIRST_TILE
    tile, owned = shape[:2], shape[2]
    total, depth = FLOAT64 if long_sums else sum_type(target), tuning.THREADS // WARP * owned
    plan = _plan(
        problem,
        "backward",
        {},
        SOURCE=c_type(source),
        INDEX=c_type(index),
        TARGET=c_type(target),
        TOTAL=c_type(total),
        OWNED=owned,
        TILE_HEIGHT=tile[0],
        TILE_WIDTH=tile[1],
    )
    weights = Weights(*tuning.WEIGHTS, bins=math.prod(geometry.size))
    slabs, block_bytes = ceil_div(channels, depth), math.prod(tile) * depth * total.itemsize
    return plan, Tiling(problem, tile, slabs, block_bytes, weights)


class BinMaxEngine:
    """This implements `RoiEngine` for roi_pool."""

    __slots__ = ("bins", "boxes", "job", "memory", "problem", "runtime")

    def __init__(self, runtime: Runtime, job: RoiJob) -> None:
        self.runtime, self.job = runtime, job
        self.problem, self.bins = problem_of(job), math.prod(job.geometry.size)
        self.boxes, self.memory = upright_boxes(runtime, job)

    def forward(
        self, maps: list[DeviceArray], out: DeviceArray | None, extras: tuple[DeviceArray, ...]
    ) -> None:
        x, maxima = maps[0], out.pointer if out else 0
        argmax, index = (extras[0].pointer, extras[0].dtype) if extras else (0, INT64)
        aligned_to = alignment(x.pointer | maxima | argmax)
        plan, per_box = plan_forward(self.problem, x.dtype, bool(extras), index, aligned_to)
        count = self.job.output_shape[0] * per_box
        fields = self._fields(map=x.pointer, out=maxima, argmax=argmax, count=count)
        plan.launch(self.runtime, ceil_div(count, plan.block[0]), fields)

    def backward(
        self, grad: DeviceArray, grad_maps: list[DeviceArray], argmax: DeviceArray | None
    ) -> None:
        assert argmax is not None
        target = grad_maps[0]
        long_sums = has_long_sums(target.shape, self.job.output_shape[0], self.bins)
        plan, tiling = plan_backward(
            self.problem, grad.dtype, argmax.dtype, target.dtype, long_sums
        )
        arrays = {"grad": grad.pointer, "argmax": argmax.pointer, "grad_map": target.pointer}
        fields = self._fields(**arrays, width=divisor(target.shape[3]))
        tiling.launch(self.runtime, plan, fields, self.boxes, self.job.shapes)

    def geometry_gradient(
        self, grad: DeviceArray, maps: list[DeviceArray], out: DeviceArray
    ) -> None:
        raise TypeError("the boxes of roi_pool have no gradient")

    def _fields(self, **more: Any) -> Fields:
        _, _, height, width = self.job.shapes[0]
        return {"grid": {"boxes": self.boxes, "height": height, "width": width}, **more}
