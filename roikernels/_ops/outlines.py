"""Calls on arrays that have no memory: they make every check of shapes, and give the results'."""

from typing import Any

from roikernels._core.device import DeviceArray, DType, HostArray, Runtime, Shape
from roikernels._core.layout import dense_strides


class Outlines(Runtime):
    """A device, its back end and that one's engines, none of which do anything."""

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

    def roi_engine(self, *job: Any) -> "Outlines":
        return self

    def launch(self, *arguments: Any) -> None:
        pass

    points = overlap = crop = roi_engine

    def __getattr__(self, name: str) -> Any:
        """Any other method of a back end or an engine."""
        if name.startswith("_"):
            raise AttributeError(name)
        return self.launch


OUTLINES = Outlines()
