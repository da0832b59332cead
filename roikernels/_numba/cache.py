"""Compiled kernels are kept on disk, in one file for each kernel and signature.

Numba's own cache misses edits to a helper in another file, and has an index that two processes can
leave naming each other's code. Here a file's name says what it holds, and it opens with a digest of
its sources and its contents. So a file that is stale or damaged is only compiled again.
"""

import os
import pickle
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
from numba.core import caching, serialize

F = TypeVar("F", bound=Callable[..., Any])

_FOLDER = Path(__file__).parent
_PACKAGE = __name__.rpartition(".")[0]
_read = cache(Path.read_bytes)
# Every kernel is built with these.
_COMMON = [_read(path) for path in (_FOLDER / "jit.py", *sorted(_FOLDER.glob("simd/*.py")))]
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
        function = value.py_func if isinstance(value, numba.core.dispatcher.Dispatcher) else value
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


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """This replaces a dispatcher's cache, in the folder that Numba would choose."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._format = function, caching.CompileResultCacheImpl(function)

    def _entry(self, signature: Any, codegen: Any) -> tuple[Path, bytes]:
        """Return the file of one signature, and a digest of all that is compiled into it."""
        function, tuples = self._function, list(_named_tuples(signature))
        versions = sys.version, numba.__version__, np.__version__, numba.config.BOUNDSCHECK
        key = function.__module__, signature, codegen.magic_tuple(), versions
        name = f"{function.__name__}-{sha256(repr(key).encode()).hexdigest()[:24]}.nbc"

        # A loop that several engines share is specialised by a named tuple of the engine's own.
        own = [kind.__module__ for kind in tuples if kind.__module__.startswith(_PACKAGE)]
        parts, seen = [*_COMMON, repr([kind._fields for kind in tuples]).encode()], set[str]()
        for module in function.__module__, *own:
            parts += _ingredients(module, seen)
        sources = sha256(name.encode() + b"".join(parts)).digest()
        return Path(self._format.locator.get_cache_path(), name), sources

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        path, sources = self._entry(signature, context.codegen())
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        digest, contents = stored[: len(sources)], stored[len(sources) :]
        if digest != sha256(sources + contents).digest():
            return None
        return self._format.rebuild(context, pickle.loads(contents))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not self._format.check_cachable(result):
            return
        path, sources = self._entry(signature, result.codegen)
        contents = serialize.dumps(self._format.reduce(result))
        draft = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
        with suppress(OSError):  # A full disk costs only the next process's time.
            try:
                self._format.locator.ensure_cache_path()
                draft.write_bytes(sha256(sources + contents).digest() + contents)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
