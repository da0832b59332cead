"""A call keeps track of where its arrays live, and of their order of axes and of memory."""

from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np

from roikernels._core.device import Array, DeviceArray, DType, Shape
from roikernels._core.layout import as_given, channels_to_front, dense_strides, is_dense
from roikernels._core.types import mean_type, sum_type
from roikernels._inputs import limits
from roikernels._inputs.out import read_out
from roikernels._ops.backends import cpu, cuda


def check_result_size(shape: Shape, dtype: DType, channel_axis: int) -> None:
    """Refuse a result that is too large to be anything but a mistake."""
    size = (prod(shape) or prod([n or 1 for n in shape])) * dtype.itemsize
    if size > limits.RESULT_BYTES and (0 not in shape or size > 2**62):
        raise ValueError(
            f"a result must take at most {limits.RESULT_BYTES >> 30} GiB, but one of shape "
            f"{as_given(shape, channel_axis)} takes {size >> 30} GiB: "
            "check output_size and the shapes"
        )


class Call:
    """This hands a back end dense arrays with the axes (N, C, *spatial), in one memory order."""

    __slots__ = ("backend", "channel_axis", "channels_last", "runtime")

    def __init__(self, anchor: Array, channel_axis: int, channels_last: bool) -> None:
        """Choose the back end by the device of `anchor`."""
        self.runtime = runtime = anchor.runtime if isinstance(anchor, DeviceArray) else None
        self.backend = cuda(runtime) if runtime else cpu()
        self.channel_axis = channel_axis
        self.channels_last = channels_last

    def scratch(self, shape: Shape, dtype: DType, channels_last: bool) -> Array:
        """Allocate an array whose axes do not depend on `channel_axis`."""
        check_result_size(shape, dtype, 1)
        strides = dense_strides(shape, dtype.itemsize, channels_last)
        array: Array = self.backend.empty(shape, dtype, strides)
        return array

    def allocate(self, shape: Shape, dtype: DType) -> tuple[Array, Array]:
        """Allocate a result, and return it with the caller's axes and with the back end's."""
        check_result_size(shape, dtype, self.channel_axis)
        strides = dense_strides(shape, dtype.itemsize, self.channels_last)
        if self.channel_axis == 1:
            result = self.backend.empty(shape, dtype, strides)
            return result, result
        result = self.backend.empty(as_given(shape, -1), dtype, as_given(strides, -1))
        return result, self._channels_first(result)

    def output(
        self, shape: Shape, dtype: DType, out: Any, inputs: Iterable[Any]
    ) -> tuple[Array, Array]:
        """Return what `allocate` does, for a given `out`. Call `deliver` once it is written."""
        result = read_out(out, as_given(shape, self.channel_axis), dtype, self.runtime, inputs)
        target = self._channels_first(result)
        if not _is_ready(target, self.channels_last):
            target = self.scratch(shape, dtype, self.channels_last)
        return result, target

    def deliver(self, result: Array, target: Array) -> None:
        """Copy `target` into `out`, if the back end could not write that in place."""
        view = self._channels_first(result)
        if 0 not in view.shape and not _is_ready(view, self.channels_last):
            self.backend.copy(target, view)

    def dense(self, array: Array, dtype: DType, channels_last: bool) -> Array:
        """Return an array in the given type and memory order, copied if need be."""
        if array.dtype == dtype and _is_ready(array, channels_last):
            return array
        copy = self.scratch(array.shape, dtype, channels_last)
        if 0 not in array.shape:
            self.backend.copy(array, copy)
        return copy

    def features(self, array: Any, dtype: DType) -> Array:
        """Return an input as the engines read it, which may be a strided view."""
        if self.backend.reads_views and array.dtype == dtype and array.flags.aligned:
            return array  # type: ignore[no-any-return]
        return self.dense(array, dtype, self.channels_last)

    def upstream(self, grad: Array, feature_type: DType) -> Array:
        """Return a gradient as the engines read it, never rounded to a half-precision type."""
        fits = grad.dtype == mean_type(feature_type)
        return self.dense(grad, grad.dtype if fits else sum_type(feature_type), self.channels_last)

    def zero(self, array: Array) -> None:
        if 0 not in array.shape:
            self.backend.zero(array)

    def _channels_first(self, array: Array) -> Array:
        if self.channel_axis == 1:
            return array
        return array.transpose(channels_to_front(len(array.shape)))


def _is_ready(array: Array, channels_last: bool) -> bool:
    if isinstance(array, np.ndarray) and not array.flags.aligned:
        return False
    return is_dense(array.shape, array.strides, array.dtype.itemsize, channels_last)
