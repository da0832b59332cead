"""Converts between tensors and our arrays: NumPy views on the CPU, and pointers on a GPU."""

import ctypes
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roikernels._core import products
from roikernels._core.device import (
    Array,
    DeviceArray,
    DType,
    HostArray,
    Launch,
    Launcher,
    Launches,
    Runtime,
    Shape,
    Strides,
)
from roikernels._core.types import UINT8
from roikernels._cuda.cupy_runtime import launcher_on_stream
from roikernels._inputs.dlpack import bfloat16
from roikernels.torch._ops.private import current_stream

_Storage: Any = torch.UntypedStorage
_PLAIN_TYPES = {torch.bool, torch.float16, torch.float32, torch.float64} | {
    getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


@cache
def numpy_type(dtype: torch.dtype, name: str = "x") -> DType:
    if dtype == torch.bfloat16:
        return bfloat16()
    if dtype not in _PLAIN_TYPES:
        raise TypeError(
            f"{name} must be float16, bfloat16, float32, float64, an integer type or bool, "
            f"got {dtype}"
        )
    return np.dtype(str(dtype).removeprefix("torch."))


@cache
def torch_type(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def _matrices(array: Array) -> Tensor:
    """Return a tensor that shares the memory of a view of our own."""
    if not isinstance(array, DeviceArray):
        return torch.from_numpy(array)
    owner, item = array.owner, array.dtype.itemsize
    offset = owner.storage_offset() + (array.pointer - owner.data_ptr()) // item
    tensor: Tensor = owner.detach().as_strided(
        array.shape, [n // item for n in array.strides], offset
    )
    return tensor


def multiply(a: Any, b: Any, out: Any, addend: Any) -> None:
    """Run `products.multiply` with PyTorch's product, in the types that it is given."""
    device = out.owner.device.type if isinstance(out, DeviceArray) else "cpu"
    with torch.autocast(device, enabled=False):
        products.multiply(torch.matmul, _matrices, a, b, out, addend)


class TorchRuntime(Runtime):
    """Allocates and launches on one GPU, with PyTorch's allocator and its current stream there."""

    def __init__(self, device: int) -> None:
        self.device, self.multiply = device, multiply
        self.place = torch.device("cuda", device)

    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> DeviceArray:
        tensor, pointer = self.allocate(prod(shape) * dtype.itemsize, shape, dtype, strides)
        return DeviceArray(pointer, shape, strides, dtype, self, tensor)

    def allocate(self, size: int, shape: Shape, dtype: DType, strides: Strides) -> tuple[Any, int]:
        kind, place = torch_type(dtype), self.place
        steps = [stride // dtype.itemsize for stride in strides] if strides else []
        if torch.are_deterministic_algorithms_enabled():
            # In that mode PyTorch would launch a kernel to fill what ours are about to write.
            storage = _Storage(size, device=place)
            tensor = torch.empty(0, dtype=kind, device=place).set_(storage, 0, shape, steps)
        elif steps:
            tensor = torch.empty_strided(shape, steps, dtype=kind, device=place)
        else:
            tensor = torch.empty(shape, dtype=kind, device=place)
        return tensor, tensor.data_ptr()

    def upload(self, host: HostArray) -> DeviceArray:
        with torch.cuda.device(self.device):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "a CUDA graph cannot capture an upload from host memory: pass boxes, "
                    "image_index, boxes_per_image and levels as tensors on the GPU"
                )
        # A copy from pageable memory can wait for the stream. PyTorch reuses this pinned block
        # only once the stream has read it.
        if torch.are_deterministic_algorithms_enabled():  # Then `empty` would fill it first.
            # Memory that is pinned already is not copied by pinning, and the caller may change it.
            pinned = torch.from_numpy(host.flatten().view(UINT8)).pin_memory()
        else:
            pinned = torch.empty(host.nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
            ctypes.memmove(pinned.data_ptr(), host.ctypes.data, host.nbytes)
        memory = self.empty((host.nbytes,), UINT8, (1,))
        memory.owner.copy_(pinned, non_blocking=True)
        return DeviceArray(memory.pointer, host.shape, host.strides, host.dtype, self, memory.owner)

    def launch(self, launch: Launch, parameters: ctypes.Structure) -> None:
        self.launcher([(launch, parameters)])((launch.grid[0], launch.shared_bytes))

    def launcher(self, launches: Launches) -> Launcher:
        return launcher_on_stream(launches, self.device, current_stream)


_runtime = cache(TorchRuntime)


def runtime_of(tensor: Tensor) -> TorchRuntime | None:
    return _runtime(tensor.get_device()) if tensor.is_cuda else None


class _HostView:
    """Lends NumPy a tensor's memory. `Tensor.numpy` would stop its storage from ever resizing."""

    __slots__ = ("__array_interface__", "tensor")

    def __init__(self, tensor: Tensor, strides: Shape, typestr: str) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": strides,
            "typestr": typestr,
            "version": 3,
        }


def view(tensor: Tensor, name: str) -> Array:
    """Return an array that reads a tensor in place. `name` is for error messages."""
    dtype = numpy_type(tensor.dtype, name)
    strides = tuple([step * dtype.itemsize for step in tensor.stride()])
    if runtime := runtime_of(tensor):
        return DeviceArray(tensor.data_ptr(), tuple(tensor.shape), strides, dtype, runtime, tensor)
    if not tensor.is_cpu:
        raise TypeError(f"{name} must be on the CPU or a CUDA device, got {tensor.device}")
    if not tensor.numel():  # Its pointer is null, but its strides still give a memory order.
        return np.ndarray(tuple(tensor.shape), dtype, bytearray(1), 0, strides)
    if tensor.dtype == torch.bfloat16:
        return np.asarray(_HostView(tensor, strides, "u2")).view(dtype)
    return np.asarray(_HostView(tensor, strides, dtype.str))


def as_tensor(result: Any) -> Tensor:
    """Return a result as a tensor, without a copy. On a GPU it already is one."""
    if isinstance(result, Tensor):
        return result
    dtype = torch_type(result.dtype)
    if dtype == torch.bfloat16:
        return torch.from_numpy(result.view(np.int16)).view(dtype)
    return torch.from_numpy(result)
