"""Memory, streams and launches through CuPy. Every GPU call passes here, so it is kept lean."""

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
from roikernels._cuda.compiler import load_cupy, load_function

_HOST_TO_DEVICE = 1  # a cudaMemcpyKind


StreamOf = Callable[[int], Any]  # a device's current stream


class _Stream:
    """All that CuPy's launcher reads of a stream."""

    __slots__ = ("ptr",)

    def __init__(self, pointer: int) -> None:
        self.ptr = pointer


class _Function:
    """One kernel on one device."""

    __slots__ = ("call", "parameter_type", "raw", "shared_bytes")

    def __init__(self, raw: Any, parameter_bytes: int) -> None:
        self.raw = raw
        self.call = raw.kernel.linear_launch  # a quarter quicker than calling with a grid
        self.parameter_type = np.dtype([("bytes", np.void, parameter_bytes)])
        self.shared_bytes = 0

    def arguments(self, parameters: Any) -> tuple[np.void]:
        """CuPy passes a `np.void` by value. One with a field is a view, not a copy."""
        return (np.frombuffer(parameters, self.parameter_type)[0],)

    def allow_shared(self, size: int) -> None:
        """Opt in to dynamic shared memory, whose default limit is 48 KiB less the static part."""
        with _opt_in_lock:
            if size > self.raw.max_dynamic_shared_size_bytes:
                self.raw.max_dynamic_shared_size_bytes = size
            self.shared_bytes = max(size, self.shared_bytes)


_opt_in_lock = threading.Lock()


class _Staging(NamedTuple):
    """Pinned host memory, which a stream is reading until `copied` is done."""

    pointer: int
    view: memoryview
    copied: Any


class CupyRuntime(Runtime):
    """One device, with CuPy's allocator and CuPy's current stream on that device."""

    def __init__(self, device: int) -> None:
        self.device = device
        self._cupy = load_cupy()
        self._current_device = self._cupy.cuda.runtime.getDevice
        self._current_stream = self._cupy.cuda.get_current_stream
        self._allocate, self._ndarray = self._cupy.cuda.alloc, self._cupy.ndarray
        self._staging: deque[_Staging] = deque()  # the longest unused first
        self._staging_lock = threading.Lock()
        self._functions: dict[Kernel, _Function] = {}

    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> DeviceArray:
        array, pointer = self.allocate(prod(shape) * dtype.itemsize, shape, dtype, strides)
        return DeviceArray(pointer, shape, strides, dtype, self, array)

    def allocate(self, size: int, shape: Shape, dtype: DType, strides: Strides) -> tuple[Any, int]:
        is_current = self._current_device() == self.device
        memory = self._allocate(size) if is_current else self.reserve(size)[0]
        # CuPy makes an array soonest from a scalar type.
        return self._ndarray(shape, dtype.type, memory, strides), memory.ptr

    def reserve(self, size: int) -> tuple[Any, int]:
        """A `cupy.ndarray` costs more than its memory does."""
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
        with self._staging_lock:
            while self._staging and self._staging[0].copied.done:
                staging = self._staging.popleft()
                if len(staging.view) >= size:
                    return staging
        pinned = self._cupy.cuda.alloc_pinned_memory(size)
        event = self._cupy.cuda.Event(disable_timing=True)
        return _Staging(pinned.ptr, memoryview(pinned).cast("B"), event)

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

        def launch_all(*shapes: tuple[int, int]) -> None:  # recursion would make it a cycle
            if current_device() == device:
                return launch_here(shapes)
            with self._cupy.cuda.Device(device):
                return launch_here(shapes)

        return launch_all

    def _prepared(self, launch: Launch, parameters: ctypes.Structure) -> tuple[Any, ...]:
        """CuPy's launcher and its arguments, which follow later changes to `parameters`."""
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
    """View a `cupy.ndarray`."""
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
    """For another framework's current stream, whose pointer it gives for a device."""
    return cupy_runtime(device).launcher(launches, lambda device: _Stream(pointer_of(device)))
