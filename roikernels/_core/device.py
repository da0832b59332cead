"""This module describes GPU memory and launches, whichever framework owns the device."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roikernels._core.products import Multiply

Shape = tuple[int, ...]
# Strides are in bytes. None means C order, which frameworks allocate fastest.
Strides = Shape | None
DType = np.dtype[Any]
# These are values for a kernel's parameters, by name. A tuple sets a whole struct or array, with
# zeros after its last item, and a dict sets some fields of a struct.
Fields = dict[str, Any]


class Kernel(NamedTuple):
    """This names an `extern "C"` entry point of a file in kernels_cu, and its -D options."""

    file: str
    name: str
    defines: tuple[tuple[str, str | int], ...] = ()


class Launch(NamedTuple):
    """This holds a kernel and its launch shape, which on a GPU extends along x only."""

    kernel: Kernel
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int = 0


Launches = list[tuple[Launch, ctypes.Structure]]
# A launcher takes one (blocks, shared bytes) pair for each of its launches, and queues them all.
Launcher = Callable[..., None]


class Runtime(ABC):
    """A runtime allocates on one device and launches on its current stream, for one framework."""

    device: int
    # This is the matrix product of the framework's own library, if there is one.
    multiply: Multiply | None = None

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> "DeviceArray":
        """Allocate a dense array. Strides are in bytes."""

    @abstractmethod
    def upload(self, host: NDArray[Any]) -> "DeviceArray":
        """Copy a C-contiguous host array to the device, without waiting for the stream."""

    @abstractmethod
    def launch(self, launch: Launch, parameters: ctypes.Structure) -> None:
        """Queue a kernel whose only argument is `parameters`, passed by value."""

    def launch_with(self, launch: Launch, template: ctypes.Structure, fields: Fields) -> None:
        """Queue a kernel on a copy of `template` with `fields` set."""
        self.launch(launch, filled(template, fields))

    def first_rows(self, array: "DeviceArray", count: "DeviceArray") -> Any:
        """Wait for the number in `count`, and return that many rows of the framework's array.

        An array that has only a shape, and no memory, is returned whole.
        """
        rows = array.owner
        return rows if isinstance(rows, DeviceArray) else rows[: count.owner.item()]

    # Replays use the methods below, which a framework may override with quicker ones.

    def allocate(self, size: int, shape: Shape, dtype: DType, strides: Strides) -> tuple[Any, int]:
        """Allocate an array of `size` bytes, and return the framework's array and its address."""
        in_order = [prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        array = self.empty(shape, dtype, strides or tuple(in_order))
        return array.owner, array.pointer

    def reserve(self, size: int) -> tuple[Any, int]:
        """Allocate a workspace, and return the object that keeps it alive and its address."""
        return self.allocate(size, (size,), np.dtype(np.uint8), None)

    def launcher(self, launches: Launches) -> Launcher:
        """Return a function that queues these kernels, with their parameters as they are then."""

        def launch_all(*shapes: tuple[int, int]) -> None:
            for (launch, parameters), (blocks, shared) in zip(launches, shapes, strict=True):
                self.launch(launch._replace(grid=(blocks, 1, 1), shared_bytes=shared), parameters)

        return launch_all


def aligned(size: int) -> int:
    """Round a size up to the 256 bytes to which GPU allocations are aligned."""
    return (size + 255) & -256


def filled(template: ctypes.Structure, fields: Fields) -> ctypes.Structure:
    """Return a copy of a kernel's parameters with some fields set."""
    parameters = type(template).from_buffer_copy(template)
    _fill(parameters, fields)
    return parameters


def _fill(parameters: Any, fields: Fields) -> None:
    for name, value in fields.items():
        if type(value) is dict:
            _fill(getattr(parameters, name), value)
        else:
            setattr(parameters, name, value)


class DeviceArray:
    """This is a strided view of GPU memory, kept alive by the framework's array `owner`."""

    __slots__ = ("dtype", "owner", "pointer", "runtime", "shape", "strides")

    def __init__(
        self, pointer: int, shape: Shape, strides: Shape, dtype: DType, runtime: Runtime, owner: Any
    ) -> None:
        self.pointer = pointer
        self.shape = shape
        self.strides = strides  # They are in bytes, as NumPy's are.
        self.dtype = dtype
        self.runtime = runtime
        self.owner = owner

    def transpose(self, axes: Shape) -> "DeviceArray":
        shape = tuple([self.shape[axis] for axis in axes])
        strides = tuple([self.strides[axis] for axis in axes])
        return DeviceArray(self.pointer, shape, strides, self.dtype, self.runtime, self.owner)


HostArray = NDArray[Any]
Array = HostArray | DeviceArray
