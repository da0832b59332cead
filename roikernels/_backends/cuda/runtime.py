"""Memory, streams and launches through CuPy. Every GPU call passes here, so it is kept lean."""

import ctypes
import threading
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from roikernels._backends.cuda.compiler import load_cupy, load_function
from roikernels._device import DeviceArray, DType, HostArray, Kernel, Launch, Shape


class _Stream(NamedTuple):
    """All that CuPy's launcher reads of a stream."""

    ptr: int


class _Function:
    """One kernel on one device."""

    __slots__ = ("call", "parameter_type", "raw", "shared_bytes")

    def __init__(self, raw: Any, parameter_bytes: int) -> None:
        self.raw = raw
        self.call = raw.kernel
        self.parameter_type = np.dtype((np.void, parameter_bytes))
        self.shared_bytes = 0

    def allow_shared(self, size: int) -> None:
        """Opt in to dynamic shared memory, whose default limit is 48 KiB less the static part."""
        with _opt_in_lock:
            if size > self.raw.max_dynamic_shared_size_bytes:
                self.raw.max_dynamic_shared_size_bytes = size
            self.shared_bytes = max(size, self.shared_bytes)


_opt_in_lock = threading.Lock()


class CupyRuntime:
    """One device, with CuPy's allocator and CuPy's current stream on that device."""

    def __init__(self, device: int) -> None:
        self.device = device
        self._cupy = load_cupy()
        self._current_device = self._cupy.cuda.runtime.getDevice
        self._allocate = self._cupy.cuda.alloc
        self._functions: dict[Kernel, _Function] = {}

    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> DeviceArray:
        if self._current_device() != self.device:
            with self._cupy.cuda.Device(self.device):
                return self.empty(shape, dtype, strides)
        memory = self._allocate(prod(shape) * dtype.itemsize)
        owner = self._cupy.ndarray(shape, dtype, memory, strides)
        return DeviceArray(memory.ptr, shape, strides, dtype, self, owner)

    def upload(self, host: HostArray) -> DeviceArray:
        if self._current_device() != self.device:
            with self._cupy.cuda.Device(self.device):
                return self.upload(host)
        # CuPy stages the bytes in pinned memory, which it holds until the stream has read them.
        owner = self._cupy.asarray(host.reshape(-1).view(np.uint8))
        return DeviceArray(owner.data.ptr, host.shape, host.strides, host.dtype, self, owner)

    def launch(
        self, launch: Launch, parameters: ctypes.Structure, stream: _Stream | None = None
    ) -> None:
        if self._current_device() != self.device:
            with self._cupy.cuda.Device(self.device):
                return self.launch(launch, parameters, stream)
        kernel, grid, block, shared_bytes = launch
        function = self._functions.get(kernel)
        if function is None:
            loaded = _Function(load_function(kernel), ctypes.sizeof(parameters))
            function = self._functions.setdefault(kernel, loaded)
        if shared_bytes > function.shared_bytes:
            function.allow_shared(shared_bytes)
        # CuPy passes a NumPy array of one element by value.
        argument = np.frombuffer(parameters, function.parameter_type)
        function.call(grid, block, (argument,), shared_bytes, stream)


@cache
def cupy_runtime(device: int) -> CupyRuntime:
    return CupyRuntime(device)


def wrap_cupy(array: Any) -> DeviceArray:
    """View a `cupy.ndarray`."""
    data = array.data
    runtime = cupy_runtime(data.device_id)
    return DeviceArray(data.ptr, array.shape, array.strides, array.dtype, runtime, array)


def from_dlpack(foreign: Any) -> DeviceArray:
    """View another framework's GPU array, once CuPy's current stream has waited for its own."""
    cupy = load_cupy()
    with cupy.cuda.Device(foreign.__dlpack_device__()[1]):
        return wrap_cupy(cupy.from_dlpack(foreign))


def launch_on_stream(
    launch: Launch, parameters: ctypes.Structure, device: int, stream_pointer: int
) -> None:
    """Queue a kernel on another framework's stream."""
    cupy_runtime(device).launch(launch, parameters, _Stream(stream_pointer))
