"""This module allocates and launches through CuPy. Every GPU call passes here, so it is lean."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from roikernels._core import products
from roikernels._core.device import (
    DeviceArray,
    DType,
    HostArray,
    Kernel,
    Launch,
    Launcher,
    Launches,
    Runtime,
    Shape,
    Strides,
)
from roikernels._cuda.compiler import load_cupy, load_function, require_cublas
from roikernels._cuda.cupy_private import BorrowedStream, linear_launch

_HOST_TO_DEVICE = 1  # This is cudaMemcpyHostToDevice.
StreamOf = Callable[[int], Any]  # It returns a device's current stream.


class _Function:
    """This holds one kernel, loaded on one device."""

    __slots__ = ("call", "parameter_type", "raw", "shared_bytes")

    def __init__(self, raw: Any, parameter_bytes: int) -> None:
        self.raw = raw
        self.call = linear_launch(raw)
        self.parameter_type = np.dtype([("bytes", np.void, parameter_bytes)])
        self.shared_bytes = 0

    def arguments(self, parameters: Any) -> tuple[np.void]:
        """Return a view of the struct as a `np.void`, which CuPy passes by value.

        A void type without a field would give a copy, which would miss later changes.
        """
        return (np.frombuffer(parameters, self.parameter_type)[0],)

    def allow_shared(self, size: int) -> None:
        """Opt in to dynamic shared memory, whose default limit is 48 KiB less the static part."""
        with _opt_in_lock:
            if size > self.raw.max_dynamic_shared_size_bytes:
                self.raw.max_dynamic_shared_size_bytes = size
            self.shared_bytes = max(size, self.shared_bytes)


_opt_in_lock = threading.Lock()


class _Staging(NamedTuple):
    """This holds pinned host memory, which a stream is reading until `copied` is done."""

    pointer: int
    view: memoryview
    copied: Any


class CupyRuntime(Runtime):
    """This runs on one device with CuPy's allocator and CuPy's current stream there."""

    def __init__(self, device: int) -> None:
        self.device = device
        self._cupy = load_cupy()
        self._current_device = self._cupy.cuda.runtime.getDevice
        self._current_stream = self._cupy.cuda.get_current_stream
        self._allocate, self._ndarray = self._cupy.cuda.alloc, self._cupy.ndarray
        self._staging: deque[_Staging] = deque()  # The least recently used comes first.
        self._staging_lock = threading.Lock()
        self._functions: dict[Kernel, _Function] = {}

    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> DeviceArray:
        array, pointer = self.allocate(prod(shape) * dtype.itemsize, shape, dtype, strides)
        return DeviceArray(pointer, shape, strides, dtype, self, array)

    def allocate(self, size: int, shape: Shape, dtype: DType, strides: Strides) -> tuple[Any, int]:
        is_current = self._current_device() == self.device
        memory = self._allocate(size) if is_current else self.reserve(size)[0]
        # CuPy makes an array fastest from a scalar type.
        return self._ndarray(shape, dtype.type, memory, strides), memory.ptr

    def reserve(self, size: int) -> tuple[Any, int]:
        """Allocate bare memory, since making a `cupy.ndarray` costs more than its memory does."""
        if self._current_device() != self.device:
            with self._cupy.cuda.Device(self.device):
                return self.reserve(size)
        memory = self._allocate(size)
        return memory, memory.ptr

    def upload(self, host: HostArray) -> DeviceArray:
        if self._current_device() != self.device:
            with self._cupy.cuda.Device(self.device):
                return self.upload(host)
        size = host.nbytes
        memory = self._allocate(size)
        if size:
            stream = self._current_stream(self.device)
            if stream.ptr and stream.is_capturing():
                raise RuntimeError(
                    "a CUDA graph cannot capture an upload from host memory: put boxes, "
                    "image_index, boxes_per_image and levels on the GPU before capturing"
                )
            # A copy from pageable memory can wait for the stream.
            staging = self._take_staging(size)
            staging.view[:size] = host.tobytes()
            self._cupy.cuda.runtime.memcpyAsync(
                memory.ptr, staging.pointer, size, _HOST_TO_DEVICE, stream.ptr
            )
            staging.copied.record(stream)
            self._staging.append(staging)
        return DeviceArray(memory.ptr, host.shape, host.strides, host.dtype, self, memory)

    def _take_staging(self, size: int) -> _Staging:
        """Return idle pinned memory of at least `size` bytes, reusing an earlier upload's."""
        with self._staging_lock:
            while self._staging and self._staging[0].copied.done:
                staging = self._staging.popleft()
                if len(staging.view) >= size:
                    return staging
        pinned = self._cupy.cuda.alloc_pinned_memory(size)
        event = self._cupy.cuda.Event(disable_timing=True)
        return _Staging(pinned.ptr, memoryview(pinned).cast("B"), event)

    def multiply(self, a: Any, b: Any, out: Any, addend: Any) -> None:
        require_cublas()
        with self._cupy.cuda.Device(self.device):
            products.multiply(self._matmul, self._as_cupy, a, b, out, addend)

    def _as_cupy(self, view: DeviceArray) -> Any:
        memory = view.owner.data + (view.pointer - view.owner.data.ptr)
        return self._ndarray(view.shape, view.dtype, memory, view.strides)

    def _matmul(self, a: Any, b: Any, out: Any = None) -> Any:
        if a.dtype.name != "bfloat16":
            return self._cupy.matmul(a, b, out=out)
        product = a.astype(np.float32) @ b.astype(np.float32)  # CuPy has none of bfloat16.
        if out is not None:
            out[...] = product
        return product

    def launch(self, launch: Launch, parameters: ctypes.Structure) -> None:
        self.launcher([(launch, parameters)])((launch.grid[0], launch.shared_bytes))

    def launcher(self, launches: Launches, stream_of: StreamOf | None = None) -> Launcher:
        device, current_device = self.device, self._current_device
        current_stream = stream_of or self._current_stream
        prepared = [self._prepared(*pair) for pair in launches]

        def launch_here(shapes: tuple[tuple[int, int], ...]) -> None:
            stream = current_stream(device)
            for number, (blocks, shared_bytes) in enumerate(shapes):
                function, call, arguments, threads = prepared[number]
                if shared_bytes > function.shared_bytes:
                    function.allow_shared(shared_bytes)
                call(blocks * threads, arguments, shared_bytes, threads, stream)

        # Calling itself on the other device would make this closure a reference cycle.
        def launch_all(*shapes: tuple[int, int]) -> None:
            if current_device() == device:
                return launch_here(shapes)
            with self._cupy.cuda.Device(device):
                return launch_here(shapes)

        return launch_all

    def _prepared(self, launch: Launch, parameters: ctypes.Structure) -> tuple[Any, ...]:
        """Load a kernel, and return it with its launcher, its arguments and its block size."""
        kernel, grid, block, _ = launch
        assert grid[1:] == block[1:] == (1, 1)
        function = self._functions.get(kernel)
        if function is None:
            with self._cupy.cuda.Device(self.device):
                loaded = _Function(load_function(kernel), ctypes.sizeof(parameters))
            function = self._functions.setdefault(kernel, loaded)
        return function, function.call, function.arguments(parameters), block[0]


@cache
def cupy_runtime(device: int) -> CupyRuntime:
    return CupyRuntime(device)


def wrap_cupy(array: Any, name: str = "") -> DeviceArray:
    """Return a view of a `cupy.ndarray`."""
    data = array.data
    runtime = cupy_runtime(data.device_id)
    return DeviceArray(data.ptr, array.shape, array.strides, array.dtype, runtime, array)


def from_dlpack(foreign: Any) -> DeviceArray:
    """View another framework's GPU array, once CuPy's current stream has waited for its own."""
    return wrap_cupy(load_cupy().from_dlpack(foreign))


@contextmanager
def on_external_stream(pointer: int, device: int) -> Iterator[None]:
    """Make another framework's stream, and its device, CuPy's current ones."""
    cuda = load_cupy().cuda
    lender = SimpleNamespace(__cuda_stream__=lambda: (0, pointer))
    with cuda.Device(device), cuda.Stream.from_external(lender):
        yield


def launcher_on_stream(
    launches: Launches, device: int, pointer_of: Callable[[int], int]
) -> Launcher:
    """Return a launcher on another framework's current stream, which `pointer_of` gives."""
    return cupy_runtime(device).launcher(
        launches, lambda device: BorrowedStream(pointer_of(device))
    )
