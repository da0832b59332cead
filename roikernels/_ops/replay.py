"""This module connects the public functions to the replay of GPU calls in `_cuda/replay/`.

It splits a call's arguments into a cache key, which must be equal for a replay, and the sizes and
pointers, which may differ. To trace a call it puts symbols in the place of those.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

from roikernels._core.device import DeviceArray
from roikernels._core.geometry import BoxKind, RoiGeometry
from roikernels._cuda import replay
from roikernels._inputs.arrays import is_cupy, is_foreign, read_array
from roikernels._inputs.dlpack import Imports, imported, is_on_gpu, read_foreign
from roikernels._inputs.windows import Adaptive, Sliding
from roikernels._ops.record import Operator
from roikernels._ops.shape_only import SHAPE_ONLY

if TYPE_CHECKING:
    from roikernels._cuda.replay.tracing import Trace

P = ParamSpec("P")
R = TypeVar("R")

_SCALARS = {int, float, bool, str, type(None), np.int32, np.int64, np.float32, np.float64}
# A list with more items costs more to describe than a replay could save, or contains itself.
_LONGEST_KEY = 400
_ROLES: dict[Any, str] = {
    **dict.fromkeys(_SCALARS, "scalar"),
    DeviceArray: "view",
    np.ndarray: "host",
}


def replayed(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function try its compiled replays on GPU arrays before it checks and plans."""

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> Any:
        if arguments and type(arguments[0]) is np.ndarray:
            return function(*arguments, **options)
        cache_key: list[Any] = [function, *options]
        sizes: list[int] = []
        pointers: list[Any] = []
        imports: Imports = {}
        history = None
        if _split((*arguments, *options.values()), cache_key, sizes, pointers, imports, False):
            history = replay.history_of(*cache_key)
            for compiled in history.replays:
                if (results := compiled(sizes, pointers)) is not None:
                    return results
        token = imported.set(imports)
        try:
            results = function(*arguments, **options)
            if history and history.is_due(sizes):
                from roikernels._cuda.replay.tracing import Trace

                trace = Trace(sizes, pointers, history.constant_sizes)
                if new := trace.compile(function, arguments, options, _stand_in):
                    history.add(new)
            return results
        finally:
            imported.reset(token)

    return call


def _split(
    values: Sequence[Any],
    cache_key: list[Any],
    sizes: list[int],
    pointers: list[Any],
    imports: Imports,
    is_nested: bool,
) -> bool:
    """Sort values into three lists, or return False at one whose type cannot be replayed.

    `cache_key` gets the options and the types, `sizes` every shape and stride, and `pointers` each
    array and its address. An integer in a list or tuple counts as a size, since shapes are passed
    so.
    """
    # Single appends are quicker than extending by a tuple.
    for value in values:
        kind = type(value)
        role = _ROLES[kind] if kind in _ROLES else _role_of(kind)
        cache_key.append(kind)  # 1, 1.0 and True are equal, but not all are accepted.
        if role == "scalar":
            (sizes if is_nested and kind is int else cache_key).append(value)
            continue
        if role == "cupy":
            memory = value.data
            cache_key.append(memory.device_id)
            pointers.append(value)
            pointers.append(memory.ptr)
            sizes += value.strides
        elif role == "view" and value.runtime is not SHAPE_ONLY:
            cache_key.append(value.runtime)
            pointers.append(value.owner)
            pointers.append(value.pointer)
            sizes += value.strides
        elif role == "host" and pointers:  # Before any GPU array, it would mean a CPU call.
            pointers.append(value)
        else:
            if role == "sequence" and not _is_table(value):
                cache_key.append(len(value))
                is_short = len(cache_key) + len(value) <= _LONGEST_KEY
                fits = is_short and _split(value, cache_key, sizes, pointers, imports, True)
            elif role == "sequence" or role == "foreign":
                array = _as_array(value, role, bool(pointers), imports)
                fits = _split([array], cache_key, sizes, pointers, imports, False)
            else:
                fits = False
            if fits:
                continue
            return False
        shape = value.shape
        cache_key.append(value.dtype)
        cache_key.append(len(shape))
        sizes += shape
    return True


def _stand_in(trace: "Trace", value: Any, is_nested: bool = False) -> Any:
    """Return an argument with symbols for its sizes and pointers, in the order of `_split`."""
    role = _role_of(type(value))
    if role == "scalar":
        return next(trace.sizes) if is_nested and type(value) is int else value
    if role == "sequence" and not _is_table(value):
        make = list if isinstance(value, list) else getattr(value, "_make", tuple)
        return make([_stand_in(trace, item, True) for item in value])
    return trace.array_like(read_array(value, ""))


def _role_of(kind: Any) -> str:
    """Return how an argument of some type is split, and remember that in `_ROLES`."""
    # The first five are descriptions that our own layers pass as options.
    if issubclass(kind, (Operator, RoiGeometry, BoxKind, Sliding, Adaptive, np.dtype, type)):
        return _ROLES.setdefault(kind, "scalar")
    if issubclass(kind, (list, tuple)):
        return _ROLES.setdefault(kind, "sequence")
    other = "foreign" if is_foreign(kind) else "other"
    return _ROLES.setdefault(kind, "cupy" if is_cupy(kind) else other)


def _is_table(value: Sequence[Any]) -> bool:
    """Return whether a list holds rows of floats, such as boxes, which are data and not options."""
    return bool(value) and type(value[0]) in (list, tuple) and float in map(type, value[0])


def _as_array(value: Any, role: str, follows_gpu_array: bool, imports: Imports) -> Any:
    """Read a table or a DLPack array of a GPU call as an array, or return NotImplemented.

    An error is left for the planned call to raise, since that knows the argument's name.
    """
    with suppress(Exception):
        if role == "sequence" and follows_gpu_array:
            return read_array(value, "out")
        if role == "foreign" and (follows_gpu_array or is_on_gpu(value)):
            if id(value) not in imports:
                imports[id(value)] = read_foreign(value, "out")
            return imports[id(value)]
    return NotImplemented
