"""Takes a call's arguments apart, into what must be equal for a replay and what may differ."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from roikernels._core.device import DeviceArray
from roikernels._core.geometry import BoxKind, RoiGeometry
from roikernels._inputs.arrays import is_cupy, is_foreign, read_array
from roikernels._inputs.dlpack import Imports, is_on_gpu, read_foreign
from roikernels._inputs.windows import Adaptive, Sliding
from roikernels._ops.record import Operator
from roikernels._ops.shape_only import SHAPE_ONLY

_SCALARS = {int, float, bool, str, type(None), np.int32, np.int64, np.float32, np.float64}
_MOST = 400  # items. A longer list costs more to describe than it could save, or holds itself
_ROLES: dict[Any, str] = {
    **dict.fromkeys(_SCALARS, "scalar"),
    DeviceArray: "view",
    np.ndarray: "host",
}


def role_of(kind: Any) -> str:
    """What a value of some type is to us."""
    # The first five are ours.
    if issubclass(kind, (Operator, RoiGeometry, BoxKind, Sliding, Adaptive, np.dtype, type)):
        return _ROLES.setdefault(kind, "scalar")
    if issubclass(kind, (list, tuple)):
        return _ROLES.setdefault(kind, "sequence")
    other = "foreign" if is_foreign(kind) else "other"
    return _ROLES.setdefault(kind, "cupy" if is_cupy(kind) else other)


def holds_rows(value: Sequence[Any]) -> bool:
    """Whether a list is a table, as of boxes. Its numbers differ from call to call."""
    return bool(value) and type(value[0]) in (list, tuple) and float in map(type, value[0])


def _read(value: Any, role: str, follows_gpu_array: bool, imports: Imports) -> Any:
    """As an array, in a GPU's call. What is refused under any name is left to the planned call."""
    with suppress(Exception):
        if role == "sequence" and follows_gpu_array:
            return read_array(value, "out")
        if role == "foreign" and (follows_gpu_array or is_on_gpu(value)):
            if id(value) not in imports:
                imports[id(value)] = read_foreign(value, "out")
            return imports[id(value)]
    return NotImplemented


def gather(
    values: Sequence[Any],
    key: list[Any],
    sizes: list[int],
    places: list[Any],
    imports: Imports,
    is_nested: bool,
) -> bool:
    """Append the facts of some values, or give up, with False, at one that is of no known kind.

    `key` gets the options and the types, `sizes` every shape and stride, and `places` each array
    and its address. An integer in a list or tuple counts as a size, since shapes are passed so.
    """
    # Single appends are quicker than extending by a tuple.
    for value in values:
        kind = type(value)
        role = _ROLES[kind] if kind in _ROLES else role_of(kind)
        key.append(kind)  # 1, 1.0 and True are equal, but not all are accepted
        if role == "scalar":
            (sizes if is_nested and kind is int else key).append(value)
            continue
        if role == "cupy":
            memory = value.data
            key.append(memory.device_id)
            places.append(value)
            places.append(memory.ptr)
            sizes += value.strides
        elif role == "view" and value.runtime is not SHAPE_ONLY:
            key.append(value.runtime)
            places.append(value.owner)
            places.append(value.pointer)
            sizes += value.strides
        elif role == "host" and places:  # or else the call runs on the CPU
            places.append(value)
        else:
            if role == "sequence" and not holds_rows(value):
                key.append(len(value))
                is_short = len(key) + len(value) <= _MOST
                fits = is_short and gather(value, key, sizes, places, imports, True)
            elif role == "sequence" or role == "foreign":
                array = _read(value, role, bool(places), imports)
                fits = gather([array], key, sizes, places, imports, False)
            else:
                fits = False
            if fits:
                continue
            return False
        shape = value.shape
        key.append(value.dtype)
        key.append(len(shape))
        sizes += shape
    return True
