"""The CUDA back end chooses an engine, and the engine plans and launches kernels."""

from collections.abc import Callable
from math import prod
from typing import Any

from roikernels._core.backend import RoiEngine, RoiJob
from roikernels._core.device import DeviceArray, DType, Fields, Runtime, Shape
from roikernels._core.geometry import Window
from roikernels._cuda import copying
from roikernels._cuda.bin_max import BinMaxEngine
from roikernels._cuda.crop import CropEngine
from roikernels._cuda.launching import WARP, Defines, Plan, c_type, ceil_div, divisor
from roikernels._cuda.overlap import OverlapEngine
from roikernels._cuda.planes import PlanesEngine
from roikernels._cuda.points import PointsEngine
from roikernels._cuda.separable import SeparableEngine
from roikernels._cuda.warp import WarpEngine
from roikernels._cuda.window import pool

_ENGINES: dict[str, Callable[[Runtime, RoiJob], RoiEngine[DeviceArray]]] = {
    "separable": SeparableEngine,
    "planes": PlanesEngine,
    "deformable": PlanesEngine,
    "warp": WarpEngine,
    "bin_max": BinMaxEngine,
}


class CudaBackend:
    """This implements the `Backend` protocol on one runtime."""

    __slots__ = ("runtime",)
    reads_views = False

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> DeviceArray:
        return self.runtime.empty(shape, dtype, strides)

    def copy(self, source: DeviceArray, target: DeviceArray) -> None:
        copying.copy(self.runtime, source, target)

    def zero(self, target: DeviceArray) -> None:
        copying.zero(self.runtime, target)

    def multiply(self, a: Any, b: DeviceArray, out: DeviceArray, addend: Any) -> None:
        if self.runtime.multiply:
            return self.runtime.multiply(a, b, out, addend)
        fields: Fields = {"count": (count := prod(out.shape)), "depth": b.shape[-2]}
        fields.update(rows=divisor(out.shape[-2]), columns=divisor(out.shape[-1]))
        for name, array in {"a": a, "b": b, "out": out, "addend": addend}.items():
            if array and 0 not in array.shape:
                axes = zip(array.shape, array.strides, strict=True)
                steps = [step // array.dtype.itemsize * (n > 1) for n, step in axes]
                fields[name], fields[f"{name}_steps"] = array.pointer, (0, *steps)[-3:]
        defines: Defines = {"FACTOR": c_type(b.dtype), "RESULT": c_type(out.dtype), "THREADS": WARP}
        plan = Plan("points/product.cu", "product", defines)
        return plan.launch_each(self.runtime, ceil_div(count, WARP), fields)

    def roi_engine(self, job: RoiJob) -> RoiEngine[DeviceArray]:
        return _ENGINES[job.geometry.engine()](self.runtime, job)

    def points(self) -> PointsEngine:
        return PointsEngine(self.runtime)

    def overlap(self) -> OverlapEngine:
        return OverlapEngine(self.runtime)

    def crop(self) -> CropEngine:
        return CropEngine(self.runtime)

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
