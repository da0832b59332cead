"""GPU memory as the rest of the package sees it, whichever framework owns it."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
DType = np.dtype[Any]
# Runs a script on its inputs' addresses, a list that it may extend, and returns the results.
Player = Callable[[list[int]], list[Any]]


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

    def first_rows(self, array: "DeviceArray", count: "DeviceArray") -> Any:
        """Wait for the one number in `count`, and give the caller that many rows of a result.

        An array that only stands for memory has no framework's array, and is given whole.
        """
        rows = array.owner
        return rows if isinstance(rows, DeviceArray) else rows[: count.owner.item()]

    def player(self, script: "Script") -> Player:
        """Do beforehand all that can be done to run `script`, if this runtime runs kernels."""
        raise NotImplementedError


class Script(NamedTuple):
    """What one call allocates and launches. Its arrays are the inputs, results and a workspace."""

    input_count: int
    results: list[tuple[Shape, DType, Shape]]
    workspace_bytes: int
    launches: list[tuple[Launch, ctypes.Structure]]
    # Some parameters as 64-bit words, the word to fill, the number of an array, and bytes into it.
    pointers: list[tuple[memoryview, int, int, int]]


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
