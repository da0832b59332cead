"""Other frameworks' arrays are read through DLPack, without a copy."""

import ctypes
import sys
from contextlib import nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np

from roikernels._core.device import Array, DType

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_UNSIGNED, _BFLOAT = 1, 4  # These are DLPack's type codes.
# Each kind of capsule keeps its type code at this offset, followed by the width in bits.
_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

Imports = dict[int, Array]  # The keys are the `id` of each argument.
# This holds what the current call has read, since some objects can export themselves only once.
imported: ContextVar[Imports | None] = ContextVar("imported", default=None)


@cache
def bfloat16() -> DType:
    try:
        import ml_dtypes
    except ImportError as error:
        raise ImportError("bfloat16 arrays need ml_dtypes: `pip install ml_dtypes`") from error
    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


class _Exporter:
    """This passes an array on with bfloat16 labelled uint16, since NumPy before 2.5 refuses it."""

    def __init__(self, array: Any, device: tuple[int, int]) -> None:
        self.array, self.device, self.is_bfloat16 = array, device, False

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(self, **request: Any) -> Any:
        capsule = self.array.__dlpack__(**request)
        kind = _capsule_name(capsule)
        label = (ctypes.c_uint8 * 2).from_address(
            _capsule_pointer(capsule, kind) + _TYPE_OFFSETS[kind]
        )
        if label[0] == _BFLOAT and label[1] == 16:
            label[0], self.is_bfloat16 = _UNSIGNED, True
        return capsule


def _exportable(value: Any, device: int) -> Any:
    """Return a context in which `value` can export. PyTorch needs its GPU to be the current one."""
    torch = sys.modules.get("torch")
    return torch.cuda.device(device) if torch and isinstance(value, torch.Tensor) else nullcontext()


def is_on_gpu(value: Any) -> bool:
    return value.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED)


def read_foreign(value: Any, name: str) -> Array:
    """Read a DLPack array in place, on the CPU or on a CUDA device."""
    if id(value) in (imports := imported.get() or {}):
        return imports[id(value)]
    if getattr(value, "requires_grad", False):
        raise TypeError(
            f"{name} requires gradients, which these functions do not record: "
            f"pass {name}.detach(), or use roikernels.torch for autograd"
        )
    # PyTorch can defer a negation, and exports the memory without it.
    if hasattr(value, "is_neg") and value.is_neg():
        if name == "out":
            raise ValueError("out must be a plain tensor, got a lazily negated view")
        value = value.resolve_neg()
    exporter = _Exporter(value, value.__dlpack_device__())
    kind = exporter.device[0]
    if kind in (_CPU, _CUDA_HOST):
        try:
            host = np.from_dlpack(exporter)
        except (BufferError, RuntimeError) as error:
            raise TypeError(f"{name} cannot be read through DLPack: {error}") from error
        return host.view(bfloat16()) if exporter.is_bfloat16 else host
    if kind in (_CUDA, _CUDA_MANAGED):
        from roikernels._cuda.cupy_runtime import from_dlpack, wrap_cupy

        with _exportable(value, exporter.device[1]):
            array = from_dlpack(exporter)
        return wrap_cupy(array.owner.view(bfloat16())) if exporter.is_bfloat16 else array
    raise TypeError(f"{name} must be on the CPU or a CUDA device, got DLPack device {kind!r}")
