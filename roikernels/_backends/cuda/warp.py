"""The warp engine: bilinear samples through a rotation or a homography."""

from typing import cast

from roikernels._backends.cuda import copying, limits
from roikernels._backends.cuda.boxes import allocate_boxes, conversions
from roikernels._backends.cuda.launching import alignment
from roikernels._backends.cuda.warp_plans import (
    BOUNDS_BYTES,
    FRAME_BYTES,
    BackwardParams,
    BoxExtras,
    ForwardParams,
    NormaliseAndPrepareParams,
    PrepareParams,
    Warp,
    WarpJob,
    plan_backward,
    plan_forward,
    plan_prepare,
    plan_warp,
)
from roikernels._backends.interface import DeviceBoxes, RoiJob
from roikernels._device import DeviceArray, Runtime
from roikernels._operators import Perspective, Rotated
from roikernels._types import UINT8


class WarpEngine:
    """Runs one Perspective or Rotated job."""

    __slots__ = ("boxes", "job", "roi_job", "runtime", "workspace")

    def __init__(self, runtime: Runtime, job: RoiJob) -> None:
        self.runtime = runtime
        self.roi_job = job
        self.boxes = allocate_boxes(runtime, job)
        self.workspace = runtime.empty((job.box_count * (BOUNDS_BYTES + FRAME_BYTES),), UINT8, (1,))
        self.job = WarpJob(
            cast("Rotated | Perspective", job.operator),
            job.shapes[0],
            job.box_count,
            job.geometry,
            job.channels_last,
            limits.current,
        )

    def _prepare(self, extras: tuple[DeviceArray, ...] = ()) -> Warp:
        """Launch the kernel that makes frames, and writes any matrices and widths."""
        warp = Warp.from_buffer_copy(plan_warp(self.job))
        warp.boxes = self.boxes.fields
        warp.bounds = bounds = self.workspace.pointer
        warp.frames = frames = bounds + self.job.boxes * BOUNDS_BYTES
        per_box = BoxExtras(*[array.pointer for array in extras[1:]])
        if isinstance(boxes := self.roi_job.boxes, DeviceBoxes):
            for count, given in conversions(self.roi_job, boxes, self.boxes.fields):
                params = NormaliseAndPrepareParams(warp, frames, bounds, per_box, given)
                self.runtime.launch(plan_prepare(self.job, count, True), params)
        else:
            launch = plan_prepare(self.job, self.job.boxes, False)
            self.runtime.launch(launch, PrepareParams(warp, frames, bounds, per_box))
        return warp

    def _channels_last_copy(self, source: DeviceArray) -> DeviceArray:
        _, channels, height, width = source.shape
        itemsize = source.dtype.itemsize
        pixel = channels * itemsize
        strides = (height * width * pixel, itemsize, width * pixel, pixel)
        target = self.runtime.empty(source.shape, source.dtype, strides)
        copying.copy(self.runtime, source, target)
        return target

    def forward(
        self, maps: list[DeviceArray], out: DeviceArray, extras: tuple[DeviceArray, ...]
    ) -> None:
        source = maps[0]
        aligned_to = alignment(source.pointer | out.pointer)
        launch, template, transposed = plan_forward(self.job, source.dtype, out.dtype, aligned_to)
        params = ForwardParams.from_buffer_copy(template)
        params.warp = self._prepare(extras)
        if transposed:
            source = self._channels_last_copy(source)
        params.map, params.out = source.pointer, out.pointer
        if extras:
            params.mask = extras[0].pointer
        self.runtime.launch(launch, params)

    def backward(
        self, grad: DeviceArray, grad_maps: list[DeviceArray], places: DeviceArray | None
    ) -> None:
        target = grad_maps[0]
        aligned_to = alignment(grad.pointer | target.pointer)
        launch, template = plan_backward(self.job, grad.dtype, target.dtype, aligned_to)
        params = BackwardParams.from_buffer_copy(template)
        params.warp = self._prepare()
        params.grad, params.grad_map = grad.pointer, target.pointer
        self.runtime.launch(launch, params)

    def geometry_gradient(
        self, grad: DeviceArray, maps: list[DeviceArray], out: DeviceArray
    ) -> None:
        raise TypeError("rotated boxes and quads have no gradient")
