"""The separable engine: RoIAlign on one or several maps, and Precise RoI Pooling."""

from typing import Any

from roikernels._backends.cuda import copying, limits
from roikernels._backends.cuda.boxes import normalise_boxes
from roikernels._backends.cuda.launching import VECTOR_BYTES, ceil_div, grid_for
from roikernels._backends.cuda.separable_plans import (
    MAX_LEVELS,
    plan_backward,
    plan_box_gradient,
    plan_forward,
)
from roikernels._backends.cuda.upright import power_of_two_at_most, problem_of
from roikernels._backends.interface import RoiJob
from roikernels._device import DeviceArray, Kernel, Launch, Runtime


def _are_aligned(pointers: list[int], other: int) -> bool:
    for pointer in pointers:
        other |= pointer
    return other % VECTOR_BYTES == 0


class SeparableEngine:
    """The `RoiEngine` protocol for operators whose taps serve every channel."""

    __slots__ = ("boxes", "count", "problem", "runtime")

    def __init__(self, runtime: Runtime, job: RoiJob) -> None:
        self.runtime = runtime
        self.problem = problem_of(job)
        self.count = job.box_count
        self.boxes = normalise_boxes(runtime, job)

    def forward(self, maps: list[DeviceArray], out: DeviceArray, extras: tuple[Any, ...]) -> None:
        pointers = [x.pointer for x in maps]
        plan = plan_forward(
            self.problem,
            maps[0].dtype,
            out.dtype,
            _are_aligned(pointers, out.pointer),
            power_of_two_at_most(self.count),
            limits.current,
        )
        launch = plan.launch(self.count, limits.current)
        for group, template in enumerate(plan.templates):
            params = self._fill_in(template, pointers, group)
            params.out = out.pointer
            self.runtime.launch(launch, params)

    def backward(
        self, grad: DeviceArray, grad_maps: list[DeviceArray], places: DeviceArray | None
    ) -> None:
        pointers = [x.pointer for x in grad_maps]
        channels_last = self.problem.channels_last
        if not channels_last:
            grad = self._with_channels_innermost(grad)
        is_aligned = _are_aligned(pointers if channels_last else [], grad.pointer)
        plan = plan_backward(
            self.problem, grad.dtype, grad_maps[0].dtype, is_aligned, limits.current
        )
        for group, (launch, template) in enumerate(plan):
            params = self._fill_in(template, pointers, group)
            params.grad = grad.pointer
            self.runtime.launch(launch, params)

    def geometry_gradient(
        self, grad: DeviceArray, maps: list[DeviceArray], out: DeviceArray
    ) -> None:
        pointers = [x.pointer for x in maps]
        plan = plan_box_gradient(
            self.problem,
            maps[0].dtype,
            grad.dtype,
            _are_aligned(pointers, grad.pointer),
            power_of_two_at_most(self.count),
            limits.current,
        )
        launch = plan.launch(self.count, limits.current)
        share_count, columns = plan.blocks_per_box, out.shape[1]
        shares = out
        if share_count > 1:
            size = self.count * share_count * columns
            shares = self.runtime.empty((size,), out.dtype, (out.dtype.itemsize,))
        for group, template in enumerate(plan.templates):
            params = self._fill_in(template, pointers, group)
            params.grad, params.shares, params.out = grad.pointer, shares.pointer, out.pointer
            params.share_count, params.columns = share_count, columns
            self.runtime.launch(launch, params)
        if share_count > 1:
            kernel = Kernel(plan.kernel.file, "add_shares", plan.kernel.defines)
            grid = grid_for(ceil_div(self.count * columns, plan.block[0]), limits.current)
            self.runtime.launch(Launch(kernel, grid, plan.block), params)

    def _fill_in(self, template: Any, pointers: list[int], group: int) -> Any:
        params = type(template).from_buffer_copy(template)
        some = pointers[group * MAX_LEVELS : (group + 1) * MAX_LEVELS]
        params.maps[: len(some)] = some
        params.boxes = self.boxes.fields
        return params

    def _with_channels_innermost(self, grad: DeviceArray) -> DeviceArray:
        """A tile reads a few bins of many channels, which would waste most of each sector."""
        _, channels, rows, columns = grad.shape
        if channels == 1 or rows * columns == 1:
            return grad
        item = grad.dtype.itemsize
        pixel = channels * item
        strides = (rows * columns * pixel, item, columns * pixel, pixel)
        turned = self.runtime.empty(grad.shape, grad.dtype, strides)
        copying.copy(self.runtime, grad, turned)
        return turned
