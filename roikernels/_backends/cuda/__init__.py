"""The CUDA back end: it chooses an engine, and the engine plans and launches kernels."""

from roikernels._backends.cuda import copying
from roikernels._backends.cuda.bin_max import BinMaxEngine
from roikernels._backends.cuda.planes import PlanesEngine
from roikernels._backends.cuda.separable import SeparableEngine
from roikernels._backends.cuda.warp import WarpEngine
from roikernels._backends.cuda.window import pool
from roikernels._backends.interface import RoiEngine, RoiJob
from roikernels._device import DeviceArray, DType, Runtime, Shape
from roikernels._operators import Align, BinMax, Perspective, Precise, Rotated, Window


class CudaBackend:
    """The `Backend` protocol on one runtime."""

    __slots__ = ("runtime",)

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> DeviceArray:
        return self.runtime.empty(shape, dtype, strides)

    def copy(self, source: DeviceArray, target: DeviceArray) -> None:
        copying.copy(self.runtime, source, target)

    def zero(self, target: DeviceArray) -> None:
        copying.zero(self.runtime, target)

    def roi_engine(self, job: RoiJob) -> RoiEngine[DeviceArray]:
        operator = job.operator
        if isinstance(operator, (Align, Precise)) and not operator.per_bin:
            return SeparableEngine(self.runtime, job)
        if isinstance(operator, (Perspective, Rotated)):
            return WarpEngine(self.runtime, job)
        if isinstance(operator, BinMax):
            return BinMaxEngine(self.runtime, job)
        return PlanesEngine(self.runtime, job)

    def window_forward(
        self,
        window: Window,
        x: DeviceArray,
        out: DeviceArray,
        indices: DeviceArray | None,
        channels_last: bool,
    ) -> None:
        pool(self.runtime, window, x, out, indices, channels_last, backward=False)

    def window_backward(
        self,
        window: Window,
        grad: DeviceArray,
        indices: DeviceArray | None,
        grad_x: DeviceArray,
        channels_last: bool,
    ) -> None:
        pool(self.runtime, window, grad, grad_x, indices, channels_last, backward=True)
