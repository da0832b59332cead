"""Arrays of other frameworks, read without a copy."""

from typing import Any

import numpy as np

from roikernels._device import Array

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13


def read_foreign(value: Any, name: str) -> Array:
    if getattr(value, "requires_grad", False):
        raise TypeError(
            f"{name} requires gradients, which these functions do not record: "
            f"pass {name}.detach(), or use roikernels.torch for autograd"
        )
    kind = value.__dlpack_device__()[0]
    if kind in (_CPU, _CUDA_HOST):
        return np.from_dlpack(value)
    if kind in (_CUDA, _CUDA_MANAGED):
        from roikernels._backends.cuda.runtime import from_dlpack

        return from_dlpack(value)
    raise TypeError(f"{name} must be on the CPU or a CUDA device, got DLPack device {kind!r}")
