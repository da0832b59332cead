"""The warp engine: bilinear samples through a rotation or a homography."""

from typing import cast

from roikernels._backends.cuda import copying, limits
from roikernels._backends.cuda.boxes import normalise_boxes
from roikernels._backends.cuda.launching import alignment
from roikernels._backends.cuda.warp_plans import (
    BOUNDS_BYTES,
    FRAME_BYTES,
    BackwardParams,
    BoxExtras,
    ForwardParams,
    PrepareParams,
    Warp,
    WarpJob,
    plan_backward,
    plan_forward,
    plan_prepare,
)
from roikernels._backends.interface import RoiJob
from roikernels._device import DeviceArray, Runtime
from roikernels._operators import Perspective, Rotated
from roikernels._types import UINT8


class WarpEngine:
    """Runs one Perspective or Rotated job."""

    __slots__ = ("boxes", "job", "runtime", "workspace")

    def __init__(self, runtime: Runtime, job: RoiJob) -> None:
        self.runtime = runtime
        self.boxes = normalise_boxes(runtime, job)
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
        launch, template = plan_prepare(self.job)
        params = PrepareParams.from_buffer_copy(template)
        warp: Warp = params.warp
        warp.boxes = self.boxes.fields
        params.bounds = warp.bounds = self.workspace.pointer
        params.frames = warp.frames = self.workspace.pointer + self.job.boxes * BOUNDS_BYTES
        if extras:
            params.extras = BoxExtras(extras[1].pointer, extras[2].pointer)
        self.runtime.launch(launch, params)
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
