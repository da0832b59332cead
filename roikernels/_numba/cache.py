"""Compiled kernels are kept on disk, in one file for each kernel and signature.

Numba's own cache misses edits to a helper in another file, and has an index that two processes can
leave naming each other's code. Here a file's name says what it holds, and it opens with a digest of
its sources and its contents. So a file that is stale or damaged is only compiled again.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

import numba
import numpy as np
from numba.extending import is_jitted

from roikernels._numba import private

F = TypeVar("F", bound=Callable[..., Any])

_FOLDER = Path(__file__).parent
_PACKAGE = __name__.rpartition(".")[0]
_read = cache(Path.read_bytes)
# Every kernel is built with these.
_COMMON = [_FOLDER / "jit.py", _FOLDER / "private.py", *sorted(_FOLDER.glob("simd/*.py"))]
_COMMON_SOURCES = list(map(_read, _COMMON))
_compiled: set[Any] = set()


def _source(module: str) -> bytes:
    return _read(Path(str(sys.modules[module].__file__)))


def track(function: F) -> F:
    """Record a function as compiled, and read its file now, before an edit can change it."""
    _compiled.add(function)
    _source(function.__module__)
    return function


def _ingredients(module: str, seen: set[str]) -> Iterator[bytes]:
    """Yield a module's source and constants, and those of the compiled code that it imports."""
    if module in seen or module.startswith((f"{_PACKAGE}.simd", f"{_PACKAGE}.jit")):
        return
    seen.add(module)
    yield _source(module)
    for name, value in vars(sys.modules[module]).items():
        function = value.py_func if is_jitted(value) else value
        if isinstance(value, int | float):
            yield f"{name}={value}".encode()
        elif isinstance(function, FunctionType) and function in _compiled:
            yield from _ingredients(function.__module__, seen)
        elif isinstance(value, type) and value.__module__.startswith(_PACKAGE):
            yield from _ingredients(value.__module__, seen)


def _named_tuples(kinds: Any) -> Iterator[Any]:
    for kind in kinds:
        if isinstance(kind, numba.types.BaseNamedTuple):
            yield kind.instance_class
        if isinstance(kind, numba.types.BaseTuple):
            yield from _named_tuples(kind)


def _folders() -> list[Path]:
    """Return where kernels are kept. All are read, and the first that can be is written."""
    # Each installation has its own name in a folder that several may share.
    own = f"roikernels-{sha256(bytes(_FOLDER)).hexdigest()[:16]}"
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, own)]
    return [_FOLDER / "__pycache__", Path(private.user_cache_dir("numba"), own)]


class KernelCache(private.NullCache):  # type: ignore[misc]
    """This replaces the disk cache of one kernel's dispatcher."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _entry(self, signature: Any, codegen: Any) -> tuple[str, bytes]:
        """Return one signature's file name, and a digest of all that is compiled into it."""
        function, tuples = self._function, list(_named_tuples(signature))
        versions = sys.version, numba.__version__, np.__version__
        target = private.target_of(codegen), numba.config.BOUNDSCHECK
        key = function.__module__, signature, target, versions
        name = f"{function.__name__}-{sha256(repr(key).encode()).hexdigest()[:24]}.nbc"

        # A loop that several engines share is specialised by a named tuple of the engine's own.
        own = [kind.__module__ for kind in tuples if kind.__module__.startswith(_PACKAGE)]
        parts = [*_COMMON_SOURCES, repr([kind._fields for kind in tuples]).encode()]
        seen: set[str] = set()
        for module in function.__module__, *own:
            parts += _ingredients(module, seen)
        return name, sha256(name.encode() + b"".join(parts)).digest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        name, sources = self._entry(signature, context.codegen())
        for folder in _folders():
            with suppress(OSError):
                stored = (folder / name).read_bytes()
                digest, contents = stored[: len(sources)], stored[len(sources) :]
                if digest == sha256(sources + contents).digest():
                    return private.load_compiled(context, contents)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        name, sources = self._entry(signature, result.codegen)
        contents = private.dump_compiled(result)
        for folder in _folders():
            draft = folder / f"{name}.{os.urandom(8).hex()}.tmp"
            with suppress(OSError):  # A full or read-only disk costs only the next process's time.
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    draft.write_bytes(sha256(sources + contents).digest() + contents)
                    draft.replace(folder / name)
                    return
                finally:
                    draft.unlink(missing_ok=True)
