"""These decorators compile kernels and their helpers."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numba import njit
from numba.extending import overload, register_jitable

from roikernels._core import loading
from roikernels._numba import private
from roikernels._numba.cache import KernelCache, track

F = TypeVar("F", bound=Callable[..., Any])

# Dividing by zero raises nothing, and there is no fast-math.
_OPTIONS = {"error_model": "numpy", **private.KERNEL_OPTIONS}
_INNER = {"error_model": "numpy", **private.HELPER_OPTIONS}

loading.fork_locks += private.COMPILER_LOCKS
private.import_compiler()

# Numba compiles a function anew for each literal argument. Wrapping the literal in this avoids
# that.
as_int64 = cast(Callable[[Any], int], np.int64)


def kernel(function: F) -> F:
    """Compile a function that Python calls, and cache it on disk."""
    compiled = njit(nogil=True, **_OPTIONS)(track(function))
    private.set_cache(compiled, KernelCache(function))
    return cast(F, compiled)


def inline(function: F) -> F:
    """Compile a helper into each kernel that calls it."""
    return cast(F, register_jitable(forceinline=True, **_INNER)(track(function)))


def routine(function: F) -> F:
    """Compile a helper that is too large to repeat. Pass it no literal."""
    return cast(F, njit(**_INNER)(track(function)))


def implements(generic: Callable[..., Any], kind: type) -> Callable[[F], F]:
    """Make a function implement `generic` when its first argument is the named tuple `kind`.

    A kernel that took the function as an argument could not be cached. The cache finds the
    function by its tuple, so the two must be in one module.
    """

    def register(function: F) -> F:
        assert function.__module__ == kind.__module__

        def choose(*arguments: Any) -> F | None:
            return function if getattr(arguments[0], "instance_class", None) is kind else None

        overload(generic, strict=False, jit_options={"forceinline": True, **_INNER})(choose)
        return track(function)

    return register
