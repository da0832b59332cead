"""This file holds all that we use of Numba and llvmlite beyond their documented API.

Each item says why it is needed, so that an upgrade which breaks one can be mended here.
"""

import pickle
from typing import Any

from llvmlite.binding import ffi

# Intrinsics emit loops, stack slots and calls with these helpers, as Numba's own examples do.
from numba.core import cgutils as cgutils
from numba.core import serialize
from numba.core.caching import NullCache as NullCache  # A dispatcher's cache has this interface.
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

# Python has no operator for the index of a lowest set bit.
from numba.cpython.unsafe.numbers import trailing_zeros as trailing_zeros

# We keep kernels where Numba keeps its own, when the package's folder cannot be written.
from numba.misc.appdirs import user_cache_dir as user_cache_dir

# Kernels allocate nothing, so they need no reference counts, which are atomic and slow. They need
# no C wrapper either, and helpers no Python one, which would only lengthen compiling.
KERNEL_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True}
HELPER_OPTIONS = {**KERNEL_OPTIONS, "no_cpython_wrapper": True}

# A forked child would hang if another thread held one of these while it compiled.
COMPILER_LOCKS = [global_compiler_lock, ffi.lib._lock]


def import_compiler() -> None:
    """Import the rest of Numba now. At the first call, Ctrl-C could leave that half done."""
    with global_compiler_lock:
        cpu_target.target_context.refresh()


def set_cache(dispatcher: Any, cache: Any) -> None:
    """Replace a dispatcher's disk cache. cache.py says why Numba's own does not serve."""
    dispatcher._cache = cache


def target_of(codegen: Any) -> tuple[str, str, str]:
    """Return the platform, CPU and CPU features that code is compiled for."""
    target: tuple[str, str, str] = codegen.magic_tuple()
    return target


def dump_compiled(result: Any) -> bytes:
    """Serialise a compiled function, as Numba's own cache does."""
    assert not result.library.has_dynamic_globals  # Their addresses differ between processes.
    contents: bytes = serialize.dumps(result._reduce())
    return contents


def load_compiled(context: Any, contents: bytes) -> Any:
    """Rebuild what `dump_compiled` serialised."""
    context.refresh()
    return CompileResult._rebuild(context, *pickle.loads(contents))
