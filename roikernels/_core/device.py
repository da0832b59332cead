"""GPU memory as the rest of the package sees it, whichever framework owns it."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Strides = Shape | None  # in bytes. None is C order, which frameworks allocate soonest
DType = np.dtype[Any]
# Values for a kernel's parameters, by name. A tuple sets a whole struct or array, with zeros after
# its last item, and a dict some fields of a struct.
Fields = dict[str, Any]


class Kernel(NamedTuple):
    """One `extern "C"` entry point of a file in kernels_cu, specialised by -D options."""

    file: str
    name: str
    defines: tuple[tuple[str, str | int], ...] = ()


class Launch(NamedTuple):
    """A kernel and its launch shape, which on a GPU extends along x only."""

    kernel: Kernel
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int = 0


Launches = list[tuple[Launch, ctypes.Structure]]
Launcher = Callable[..., None]  # takes the blocks and the shared bytes of each launch, as a pair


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

    def launch_with(self, launch: Launch, template: ctypes.Structure, fields: Fields) -> None:
        self.launch(launch, filled(template, fields))

    def first_rows(self, array: "DeviceArray", count: "DeviceArray") -> Any:
        """Wait for the one number in `count`, and give the caller that many rows of a result.

        An array that only stands for memory has no framework's array, and is given whole.
        """
        rows = array.owner
        return rows if isinstance(rows, DeviceArray) else rows[: count.owner.item()]

    # A compiled call uses the rest, for which a framework may have quicker ways.

    def allocate(self, size: int, shape: Shape, dtype: DType, strides: Strides) -> tuple[Any, int]:
        """As `empty`, for `size` bytes. Returns the framework's array and its address."""
        in_order = [prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        array = self.empty(shape, dtype, strides or tuple(in_order))
        return array.owner, array.pointer

    def reserve(self, size: int) -> tuple[Any, int]:
        """As `allocate`, for memory that no caller sees."""
        return self.allocate(size, (size,), np.dtype(np.uint8), None)

    def launcher(self, launches: Launches) -> Launcher:
        """Do beforehand all that can be done to queue some kernels, whose parameters may change."""

        def launch_all(*shapes: tuple[int, int]) -> None:
            for (launch, parameters), (blocks, shared) in zip(launches, shapes, strict=True):
                self.launch(launch._replace(grid=(blocks, 1, 1), shared_bytes=shared), parameters)

        return launch_all


def aligned(size: int) -> int:
    """Round a size up to the 256 bytes to which GPU allocations are aligned."""
    return (size + 255) & -256


def filled(template: ctypes.Structure, fields: Fields) -> ctypes.Structure:
    """A copy of a kernel's parameters, with some fields set."""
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
