"""The planes engine: position-sensitive and deformable pooling."""

from collections.abc import Callable
from typing import Any

from roikernels._backends.cuda import limits
from roikernels._backends.cuda.boxes import normalise_boxes
from roikernels._backends.cuda.planes_plans import (
    NO_OFFSETS,
    plan_backward,
    plan_forward,
    plan_geometry,
)
from roikernels._backends.cuda.upright import problem_of
from roikernels._backends.interface import RoiJob
from roikernels._device import DeviceArray, Launch, Runtime


class PlanesEngine:
    """The `RoiEngine` protocol for operators whose bins each read their own plane."""

    __slots__ = ("boxes", "count", "offsets", "problem", "runtime")

    def __init__(self, runtime: Runtime, job: RoiJob) -> None:
        self.runtime = runtime
        self.problem = problem_of(job)
        self.count = job.box_count
        self.offsets: DeviceArray | None = job.offsets
        self.boxes = normalise_boxes(runtime, job)

    def forward(self, maps: list[DeviceArray], out: DeviceArray, extras: tuple[Any, ...]) -> None:
        launch, params = self._prepare(plan_forward, maps[0], out)
        params.x, params.out = maps[0].pointer, out.pointer
        self.runtime.launch(launch, params)

    def backward(
        self, grad: DeviceArray, grad_maps: list[DeviceArray], places: DeviceArray | None
    ) -> None:
        launch, params = self._prepare(plan_backward, grad, grad_maps[0])
        params.grad, params.grad_x = grad.pointer, grad_maps[0].pointer
        self.runtime.launch(launch, params)

    def geometry_gradient(
        self, grad: DeviceArray, maps: list[DeviceArray], out: DeviceArray
    ) -> None:
        launch, params = self._prepare(plan_geometry, maps[0], grad)
        params.x, params.grad, params.out = maps[0].pointer, grad.pointer, out.pointer
        params.columns = out.shape[1]
        self.runtime.launch(launch, params)

    def _prepare(
        self, plan: Callable[..., tuple[Launch, Any]], first: DeviceArray, second: DeviceArray
    ) -> tuple[Launch, Any]:
        """Plan for the types of two arrays, and fill in the boxes and offsets."""
        offsets = self.offsets
        shape = NO_OFFSETS if offsets is None else offsets.shape[1:]
        launch, template = plan(
            self.problem, shape, first.dtype, second.dtype, self.count, limits.current
        )
        params = type(template).from_buffer_copy(template)
        planes = params.planes
        planes.boxes = self.boxes.fields
        if offsets is not None:
            planes.offsets = offsets.pointer
        return launch, params
