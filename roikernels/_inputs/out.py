"""The `out` argument must fit the result and overlap no input."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from roikernels._core.device import Array, DeviceArray, DType, Runtime, Shape
from roikernels._core.layout import byte_range, is_dense_in_some_order
from roikernels._cuda.replay.symbols import largest, smallest
from roikernels._inputs import arrays


def read_out(
    value: Any, shape: Shape, dtype: DType, runtime: Runtime | None, inputs: Iterable[Array | None]
) -> Array:
    """Check `out` against the result's shape, type and device, and return it as an array."""
    if isinstance(value, np.ndarray) and value.dtype != dtype:
        raise TypeError(f"out must have type {dtype}, got {value.dtype}")
    out = arrays.read_data(value, "out")
    arrays.check_device(out, "out", runtime, "the input")
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {out.shape}")
    if out.dtype != dtype:
        raise TypeError(f"out must have type {dtype}, got {out.dtype}")
    if not is_dense_in_some_order(out.shape, out.strides, dtype.itemsize):
        raise ValueError(f"out must be dense, got shape {out.shape} with strides {out.strides}")
    owner = arrays.native(out)
    if isinstance(owner, np.ndarray) and not owner.flags.writeable:
        raise ValueError("out must be writable, got a read-only array")
    if any(_overlap(out, other) for other in inputs):
        raise ValueError("out must not overlap an input, got an array that shares its memory")
    return out


def _overlap(out: Array, other: Array | None) -> bool:
    if isinstance(out, DeviceArray) and isinstance(other, DeviceArray):
        (start, end), (other_start, other_end) = _span(out), _span(other)
        return largest(start, other_start) < smallest(end, other_end)
    owner = arrays.native(out)
    both_on_host = isinstance(owner, np.ndarray) and isinstance(other, np.ndarray)
    return both_on_host and np.shares_memory(owner, other)


def _span(array: DeviceArray) -> tuple[int, int]:
    start, end = byte_range(array.shape, array.strides, array.dtype.itemsize)
    return array.pointer + start, array.pointer + end
