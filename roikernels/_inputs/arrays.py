"""These functions read any framework's array as a NumPy array or a view of GPU memory."""

import sys
from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any

import numpy as np

from roikernels._core.device import Array, DeviceArray, Runtime
from roikernels._core.types import is_feature_type, is_real
from roikernels._cuda.replay.symbols import HostStandIn, Stage, opaque
from roikernels._inputs import limits
from roikernels._inputs.box_hints import holds_opencv_rectangles
from roikernels._inputs.dlpack import read_foreign
from roikernels._inputs.options import shown


def is_cupy(kind: Any) -> bool:
    return issubclass(kind, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_foreign(kind: Any) -> bool:
    return _reader(kind) is read_foreign


@cache
def _reader(kind: Any) -> Callable[[Any, str], Array]:
    """Return the function that reads arrays of one Python type."""
    if issubclass(kind, (DeviceArray, HostStandIn)):
        return lambda value, name: value
    if issubclass(kind, np.ndarray):
        return _read_subclass if kind is not np.ndarray else lambda value, name: value
    if is_cupy(kind):
        from roikernels._cuda.cupy_runtime import wrap_cupy

        return wrap_cupy
    if issubclass(kind, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        return _refuse_tracer
    return read_foreign if hasattr(kind, "__dlpack__") else _refuse


def _read_subclass(value: Any, name: str) -> Array:
    if np.ma.is_masked(value):
        raise ValueError(
            f"{name} has masked cells, which would be read as data: pass {name}.filled(value)"
        )
    return np.asarray(value)


def _refuse(value: Any, name: str) -> Array:
    raise TypeError(f"{name} must be a NumPy, CuPy or DLPack array, got {type(value).__name__}")


def _refuse_tracer(value: Any, name: str) -> Array:
    raise TypeError(
        f"{name} is being traced by JAX, and has no values yet: under jit, grad or vmap use the "
        "function of the same name in roikernels.jax"
    )


def _check_listed(value: Any, name: str) -> None:
    """Refuse lists that NumPy would take too long over, such as one that holds itself."""
    shape: list[int] = []
    while isinstance(value, (list, tuple, range)) and value:
        if len(shape) == limits.LIST_DEPTH:
            raise ValueError(f"{name} must be nested at most {limits.LIST_DEPTH} lists deep")
        if isinstance(value, range) and value[limits.RANGE :]:
            raise ValueError(f"{name} must be an array, not so long a range, got {shown(value)}")
        shape.append(len(value))
        value = value[0]
    if prod(shape[1:]) > limits.ROW and prod(shape) > limits.LIST_OF_LONG_ROWS:
        raise ValueError(f"{name} must have a few numbers per box, got lists of shape {shape}")


@opaque(Stage.GIVEN)
def _listed_array(value: Any, name: str) -> Array:
    try:
        return np.array(value)
    except ValueError as error:
        if holds_opencv_rectangles(value):
            raise ValueError(
                f"{name} must be flat numbers, got OpenCV's nested rectangles. Write "
                "((cx, cy), (w, h), degrees) as the rotated box [cx, cy, w, h, -radians(degrees)], "
                "or take its corners from cv2.boxPoints"
            ) from None
        raise ValueError(f"{name} must have rows of one length: {error}") from None
    except getattr(sys.modules.get("jax.errors"), "TracerArrayConversionError", ()):
        return _refuse_tracer(value, name)


def read_array(value: Any, name: str) -> Array:
    """Read an array that may be on another device than the features. Lists and tables count."""
    kind: Any = type(value)
    if isinstance(value, (list, tuple, range)):
        _check_listed(value, name)
        value = _listed_array(value, name)
    elif _reader(kind) is _refuse and hasattr(value, "__array__"):
        value = np.asarray(value)
        if value.dtype == object:  # A data frame's nullable columns arrive as objects.
            value = np.array(value.tolist())
    kind = type(value)
    array = _reader(kind)(value, name)
    if not is_real(array.dtype):
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    return array


def read_data(value: Any, name: str) -> Array:
    """Read an array that must be on the device of the features."""
    kind: Any = type(value)
    array = _reader(kind)(value, name)
    if not is_feature_type(array.dtype):
        raise TypeError(
            f"{name} must be float16, bfloat16, float32, float64, an integer type or bool, "
            f"got {array.dtype}"
        )
    return array


def check_device(array: Array, name: str, runtime: Runtime | None, anchor: str = "x") -> None:
    """Require `array` to be where `runtime` is, or on the CPU if that is None."""
    own = array.runtime if isinstance(array, DeviceArray) else None
    if own is not runtime and _place(own) != _place(runtime):
        raise ValueError(
            f"{name} is on {_place(own)} but {anchor} is on {_place(runtime)}: "
            "move them to one device"
        )


def _place(runtime: Runtime | None) -> str:
    return "the CPU" if runtime is None else f"GPU {runtime.device}"


def native(array: Array) -> Any:
    """Return an array that we allocated as the caller's framework knows it."""
    return array.owner if isinstance(array, DeviceArray) else array
