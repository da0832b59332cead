"""A call on arrays without memory makes every check of shapes, and gives the results' shapes."""

from typing import Any

from roikernels._core.device import DeviceArray, DType, HostArray, Runtime, Shape
from roikernels._core.layout import dense_strides


class ShapeOnly(Runtime):
    """This stands for a device, its back end and their engines, and does nothing."""

    device = 0
    reads_views = False

    def array(self, shape: Shape, dtype: DType) -> DeviceArray:
        return self.empty(shape, dtype, dense_strides(shape, dtype.itemsize, False))

    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> DeviceArray:
        return DeviceArray(
            0, shape, strides, dtype, self, DeviceArray(0, shape, strides, dtype, self, None)
        )

    def upload(self, host: HostArray) -> DeviceArray:
        return self.array(host.shape, host.dtype)

    def roi_engine(self, *job: Any) -> "ShapeOnly":
        return self

    def launch(self, *arguments: Any) -> None:
        pass

    multiply = launch
    points = overlap = crop = roi_engine

    def __getattr__(self, name: str) -> Any:
        """Make any other method of a back end or an engine do nothing."""
        if name.startswith("_"):
            raise AttributeError(name)
        return self.launch


SHAPE_ONLY = ShapeOnly()
