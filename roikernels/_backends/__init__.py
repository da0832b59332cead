"""Chooses the back end of a call. Each is imported at its first use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from roikernels._backends.interface import Backend
from roikernels._device import Runtime
from roikernels._inputs.options import choice

CPU_BACKENDS = ("numpy", "numba")
_VARIABLE = "ROIKERNELS_CPU_BACKEND"
_forced: ContextVar[str | None] = ContextVar("cpu_backend", default=None)


@contextmanager
def cpu_backend(name: str) -> Iterator[None]:
    """Force the back end for arrays on the CPU, in this thread or task.

    Without it `ROIKERNELS_CPU_BACKEND` decides, and without that Numba is used if it is installed.

    Parameters
    ----------
    name : {"numpy", "numba"}
        The back end to use inside the `with` block.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> with rk.cpu_backend("numpy"):
    ...     rk.max_pool(np.array([[[1, 3, 2, 0]]]), 2)
    array([[[3, 2]]])
    """
    _load(choice(name, "the CPU back end", CPU_BACKENDS))
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def cpu_backend_name() -> str:
    name = _forced.get() or os.environ.get(_VARIABLE) or _default_name()
    return choice(name, _VARIABLE, CPU_BACKENDS)


def backend_for(runtime: Runtime | None) -> Backend[Any]:
    return _load(cpu_backend_name()) if runtime is None else _cuda(runtime)


@cache
def _default_name() -> str:
    return "numba" if find_spec("numba") else "numpy"


@lru_cache(maxsize=64)
def _cuda(runtime: Runtime) -> Backend[Any]:
    from roikernels._backends.cuda import CudaBackend

    return CudaBackend(runtime)


@cache
def _load(name: str) -> Backend[Any]:
    from roikernels._backends.cpu import CpuBackend

    if name == "numba":
        try:
            import_module("numba")
        except ImportError as error:
            raise ImportError(
                f"the Numba back end cannot be loaded ({error}): install it with "
                f"`pip install numba`, or set {_VARIABLE}=numpy"
            ) from error
    return CpuBackend(f"{__name__}.{name}")
