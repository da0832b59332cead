"""The separable engine: RoIAlign on one or several maps, and Precise RoI Pooling."""

from functools import reduce
from operator import or_
from typing import Any

from roikernels._core.backend import RoiJob
from roikernels._core.device import DeviceArray, Fields, Runtime, Shape
from roikernels._cuda.boxes.normalise import MAX_LEVELS, upright_boxes
from roikernels._cuda.boxes.problem import problem_of
from roikernels._cuda.copying import engine as copying
from roikernels._cuda.launching import VECTOR_BYTES, ceil_div, divisor
from roikernels._cuda.separable.plans import (
    plan_backward,
    plan_box_gradient,
    plan_forward,
)
from roikernels._cuda.tuning import separable as tuning


class SeparableEngine:
    """The `RoiEngine` protocol for operators whose taps serve every channel."""

    __slots__ = ("boxes", "job", "memory", "problem", "runtime")

    def __init__(self, runtime: Runtime, job: RoiJob) -> None:
        self.runtime, self.job, self.problem = runtime, job, problem_of(job)
        self.boxes, self.memory = upright_boxes(runtime, job)

    def forward(self, maps: list[DeviceArray], out: DeviceArray, extras: tuple[Any, ...]) -> None:
        count, is_aligned = self.job.output_shape[0], _are_aligned(out, *maps)
        is_large = _pixels(self.job.shapes) > tuning.PIXELS_IN_L2
        groups, blocks_per_box, _ = plan_forward(
            self.problem, maps[0].dtype, out.dtype, is_aligned, is_large, count.bit_length()
        )
        for group, plan in enumerate(groups):
            fields = self._fields(maps, group, out=out.pointer, box_count=divisor(count))
            plan.launch_each(self.runtime, count * blocks_per_box, fields)

    def backward(
        self, grad: DeviceArray, grad_maps: list[DeviceArray], argmax: DeviceArray | None
    ) -> None:
        runtime, problem, shapes = self.runtime, self.problem, self.job.shapes
        # A tile reads a few bins of many channels, which would waste most of each sector.
        if not problem.channels_last and problem.channels > 1 and problem.geometry.size != (1, 1):
            grad = copying.reordered(runtime, grad, True)
        groups = plan_backward(
            problem,
            grad.dtype,
            grad_maps[0].dtype,
            _are_aligned(grad, *grad_maps) if problem.channels_last else _are_aligned(grad),
            _pixels(shapes) * problem.channels < tuning.SMALL_MAP_ELEMENTS,
        )
        for group, (tiling, plan) in enumerate(groups):
            fields = self._fields(grad_maps, group, grad=grad.pointer)
            some = shapes[group * MAX_LEVELS : (group + 1) * MAX_LEVELS]
            tiling.launch(runtime, plan, fields, self.boxes, some)

    def geometry_gradient(
        self, grad: DeviceArray, maps: list[DeviceArray], out: DeviceArray
    ) -> None:
        count, columns = self.job.output_shape[0], out.shape[1]
        groups, share_count, finish = plan_box_gradient(
            self.problem, maps[0].dtype, grad.dtype, _are_aligned(grad, *maps), count.bit_length()
        )
        shares = out
        if finish:
            size = count * share_count * columns
            shares = self.runtime.empty((size,), out.dtype, (out.dtype.itemsize,))
        arrays = {"grad": grad.pointer, "shares": shares.pointer, "out": out.pointer}
        for group, plan in enumerate(groups):
            fields = self._fields(maps, group, **arrays, columns=columns)
            plan.launch(self.runtime, count * share_count, fields)
        if finish:
            finish.launch(self.runtime, ceil_div(count * columns, finish.block[0]), fields)

    def _fields(self, maps: list[DeviceArray], group: int, **more: Any) -> Fields:
        some = maps[group * MAX_LEVELS : (group + 1) * MAX_LEVELS]
        pointers, sides = tuple([x.pointer for x in some]), tuple([x.shape[2:] for x in some])
        return {"maps": pointers, "boxes": self.boxes, "pooling": {"maps": sides}, **more}


def _are_aligned(*arrays: DeviceArray) -> bool:
    return reduce(or_, [array.pointer for array in arrays]) % VECTOR_BYTES == 0


def _pixels(shapes: tuple[Shape, ...]) -> int:
    return shapes[0][0] * sum([height * width for _, _, height, width in shapes])
