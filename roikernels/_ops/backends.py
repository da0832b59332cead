"""These functions choose a call's back end and its threads, and import it at its first use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, cast

from roikernels._core import loading
from roikernels._core.backend import Backend
from roikernels._core.device import Runtime
from roikernels._inputs.options import choice, integer
from roikernels._numba import threads
from roikernels._ops.shape_only import ShapeOnly

CPU_BACKENDS = ("numpy", "numba")
_VARIABLE = "ROIKERNELS_CPU_BACKEND"
_forced: ContextVar[str | None] = ContextVar("cpu_backend", default=None)


@contextmanager
def cpu_backend(name: str) -> Iterator[None]:
    """Force the back end for arrays on the CPU, in this thread or task.

    Without it `ROIKERNELS_CPU_BACKEND` decides, and without that Numba is used if it is installed.
    With `NUMBA_DISABLE_JIT=1` NumPy stands in for Numba.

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
    name = choice(name, "the CPU back end", CPU_BACKENDS)
    _load(name)
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def set_num_threads(n: int) -> None:
    """Set how many threads the Numba back end uses, in the whole process.

    Results do not depend on it, bit for bit.

    Parameters
    ----------
    n : int
        From 1 to 1024.

    Examples
    --------
    >>> import roikernels as rk
    >>> before = rk.get_num_threads()
    >>> rk.set_num_threads(1)
    >>> rk.get_num_threads()
    1
    >>> rk.set_num_threads(before)
    """
    threads.chosen = integer(n, "the number of threads n", 1, threads.MOST_THREADS)


def get_num_threads() -> int:
    """Return how many threads the Numba back end uses.

    Returns
    -------
    int
        What `set_num_threads` chose, else `OMP_NUM_THREADS`, else the number of CPUs that the
        process may use.

    Examples
    --------
    >>> import roikernels as rk
    >>> rk.get_num_threads() >= 1
    True
    """
    return threads.thread_count()


def cpu_backend_name() -> str:
    return choice(_chosen_name(), _VARIABLE, CPU_BACKENDS)


def cpu() -> Backend[Any]:
    """Return the CPU back end that this thread or task should use."""
    name = _chosen_name()
    return _load(name if name in CPU_BACKENDS else cpu_backend_name())


def _chosen_name() -> str:
    return _forced.get() or os.environ.get(_VARIABLE) or _default_name()


@cache
def _default_name() -> str:
    return "numba" if find_spec("numba") else "numpy"


def cuda(runtime: Runtime) -> Backend[Any]:
    """Return the CUDA back end on one framework's allocator and stream."""
    if isinstance(runtime, ShapeOnly):
        return cast(Backend[Any], runtime)
    from roikernels._cuda.backend import CudaBackend

    return CudaBackend(runtime)


@cache
def _load(name: str) -> Backend[Any]:
    with loading.undisturbed():
        from roikernels._cpu.backend import CpuBackend

        if name == "numba":
            try:
                if import_module("numba").config.DISABLE_JIT:  # Our kernels cannot be interpreted.
                    name = "numpy"
            except ImportError as error:
                raise ImportError(
                    f"the Numba back end cannot be loaded ({error}): install it with "
                    f"`pip install numba`, or set {_VARIABLE}=numpy"
                ) from error
    return CpuBackend(name)
