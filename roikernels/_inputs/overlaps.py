"""These functions read the arrays of overlaps and suppression, and check values on the host."""

from typing import Any, NoReturn

import numpy as np

from roikernels._core.device import Array, DeviceArray, DType, HostArray, Runtime
from roikernels._core.geometry import BoxKind
from roikernels._core.types import FLOAT32, FLOAT64, is_feature_type, native_type, quietly
from roikernels._inputs import arrays, box_checks, limits
from roikernels._inputs.box_hints import shape_hint


def _read(value: Any, name: str) -> Array:
    if value is None or isinstance(value, (int, float)):
        raise TypeError(f"{name} must be an array or a list, got {value!r}")
    return arrays.read_array(value, name)


def read_boxes(value: Any, name: str, kind: BoxKind) -> Array:
    boxes = _read(value, name)
    shape = boxes.shape
    if shape != (0,) and (len(shape) != 2 or shape[1] != kind.numbers):
        hint = shape_hint(shape, kind, name, False)
        raise ValueError(
            f"{name} must have shape (K, {kind.numbers}), as {kind.meaning}, got {shape}{hint}"
        )
    if shape[0] > limits.BOXES:
        raise ValueError(f"{name} must have at most 2**30 rows, got {shape[0]}")
    return boxes


def real_type(*sets: Array) -> DType:
    """Return the type of the geometry, which is float64 if any set of boxes is at least that."""
    is_wide = any(boxes.dtype.kind == "f" and boxes.dtype.itemsize >= 8 for boxes in sets)
    return FLOAT64 if is_wide else FLOAT32


def read_column(value: Any, name: str, count: int) -> Array:
    column = _read(value, name)
    if column.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), one per box, got {column.shape}")
    return column


@quietly
def _cast(array: HostArray, dtype: DType) -> HostArray:
    return array.astype(dtype, "C")


def _refuse(name: str, good: HostArray, rule: str, values: HostArray) -> NoReturn:
    row = int(good.argmin())
    raise ValueError(f"{name} row {row} must be {rule}, got {values[row].tolist()}")


def placed(array: Array, name: str, runtime: Runtime | None) -> Array:
    """Return an array on the call's device."""
    if isinstance(array, DeviceArray):
        arrays.check_device(array, name, runtime, "boxes")
        return array
    if not is_feature_type(array.dtype):  # This is a long double.
        array = _cast(array, FLOAT64)
    return (
        runtime.upload(np.ascontiguousarray(array, native_type(array.dtype))) if runtime else array
    )


def placed_boxes(
    boxes: Array, name: str, kind: BoxKind, real: DType, runtime: Runtime | None, lenient: bool
) -> tuple[Array, HostArray | None]:
    """Return boxes as an engine takes them, and a mask of any rows that `lenient` made empty."""
    if isinstance(boxes, np.ndarray):
        given, flags = boxes, boxes.flags
        if boxes.dtype != real or not (flags.c_contiguous and flags.aligned):
            boxes = _cast(boxes, real)
        finite = np.isfinite(boxes)
        if np.count_nonzero(finite) < finite.size and not (lenient and runtime):
            good = np.asarray(finite.all(axis=1))
            if not lenient:
                _refuse(name, good, f"finite in {real}", given)
            return np.where(good[:, None], boxes, 0), ~good
        if len(boxes) and not lenient:
            box_checks.warn_of_odd_boxes(kind, boxes, name)
    return placed(boxes, name, runtime), None


def placed_scores(scores: Array, runtime: Runtime | None, lenient: bool) -> Array:
    """Return scores on the call's device. If `lenient`, a NaN becomes the highest score."""
    if isinstance(scores, np.ndarray) and np.count_nonzero(bad := scores != scores):
        if not lenient:
            _refuse("scores", ~bad, "a number", scores)
        scores = np.where(bad, np.inf, scores)
    return placed(scores, "scores", runtime)


def placed_groups(groups: Array, runtime: Runtime | None, lenient: bool) -> Array:
    """Return groups on the call's device. Whole floats count, as classes often come so."""
    if isinstance(groups, np.ndarray) and groups.dtype.kind not in "biu":
        groups = _cast(groups, FLOAT64)
        good = np.isfinite(groups) & (groups == np.floor(groups))
        if not (lenient or good.all()):
            _refuse("groups", good, "a whole number", groups)
    return placed(groups, "groups", runtime)
