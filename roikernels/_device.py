"""GPU memory as the rest of the package sees it, whichever framework owns it."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
DType = np.dtype[Any]


class Kernel(NamedTuple):
    """One `extern "C"` entry point of a file in kernels_cu, specialised by -D options."""

    file: str
    name: str
    defines: tuple[tuple[str, str | int], ...] = ()


class Launch(NamedTuple):
    """A kernel and its launch shape."""

    kernel: Kernel
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int = 0


class Runtime(ABC):
    """One device of one framework: its allocator and its current stream."""

    device: int

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> "DeviceArray":
        """Allocate a dense array. Strides are in bytes."""

    @abstractmethod
    def upload(self, host: NDArray[Any]) -> "DeviceArray":
        """Copy a C-contiguous host array to the device, without waiting for the stream."""

    @abstractmethod
    def launch(self, launch: Launch, parameters: ctypes.Structure) -> None:
        """Queue a kernel whose only argument is `parameters`, passed by value."""

    def allocator(
        self, shape: Shape, dtype: DType, strides: Shape
    ) -> Callable[[], tuple[Any, int]]:
        """`empty`, prepared for many calls. Each gives the framework's array and its address."""

        def allocate() -> tuple[Any, int]:
            array = self.empty(shape, dtype, strides)
            return array.owner, array.pointer

        return allocate

    def launcher(self, launch: Launch, parameters: ctypes.Structure) -> Callable[[], None]:
        """`launch`, prepared for many calls. Each passes what `parameters` holds by then."""
        return partial(self.launch, launch, parameters)


class DeviceArray:
    """A strided view of GPU memory. `owner` is the framework's array, which keeps it alive."""

    __slots__ = ("dtype", "owner", "pointer", "runtime", "shape", "strides")

    def __init__(
        self, pointer: int, shape: Shape, strides: Shape, dtype: DType, runtime: Runtime, owner: Any
    ) -> None:
        self.pointer = pointer
        self.shape = shape
        self.strides = strides  # in bytes, as NumPy's
        self.dtype = dtype
        self.runtime = runtime
        self.owner = owner

    def transpose(self, axes: Shape) -> "DeviceArray":
        shape = tuple([self.shape[axis] for axis in axes])
        strides = tuple([self.strides[axis] for axis in axes])
        return DeviceArray(self.pointer, shape, strides, self.dtype, self.runtime, self.owner)


HostArray = NDArray[Any]
Array = HostArray | DeviceArray
