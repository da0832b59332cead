"""The arrays of one call: where they live, and in which order of axes and memory."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from roikernels._backends import backend_for
from roikernels._device import Array, DType, Runtime, Shape
from roikernels._inputs import limits
from roikernels._inputs.features import as_given
from roikernels._inputs.out import read_out
from roikernels._layout import channels_to_front, dense_strides, is_dense
from roikernels._types import mean_type, sum_type


@lru_cache(maxsize=1024)
def result_layout(
    shape: Shape, dtype: DType, channels_last: bool, at_back: bool
) -> tuple[Shape, Shape]:
    """The shape and strides of a result as the caller sees it."""
    size = math.prod([max(n, 1) for n in shape]) * dtype.itemsize
    if size > (2**62 if 0 in shape else limits.RESULT_BYTES):
        raise ValueError(
            f"a result must take at most {limits.RESULT_BYTES >> 30} GiB, but one of shape "
            f"{as_given(shape, at_back)} takes {size >> 30} GiB: check output_size and the shapes"
        )
    strides = dense_strides(shape, dtype.itemsize, channels_last)
    return as_given(shape, at_back), as_given(strides, at_back)


class Call:
    """Hands a back end dense arrays with the axes (N, C, *spatial), all in one memory order."""

    __slots__ = ("at_back", "backend", "channels_last", "runtime")

    def __init__(self, runtime: Runtime | None, at_back: bool, channels_last: bool) -> None:
        self.runtime = runtime
        self.backend = backend_for(runtime)
        self.at_back = at_back
        self.channels_last = channels_last

    def scratch(self, shape: Shape, dtype: DType, channels_last: bool) -> Array:
        """An array whose axes do not depend on `channel_axis`."""
        shape, strides = result_layout(shape, dtype, channels_last, False)
        array: Array = self.backend.empty(shape, dtype, strides)
        return array

    def allocate(self, shape: Shape, dtype: DType) -> tuple[Array, Array]:
        """A result as the caller sees it, and as the back end does."""
        shape, strides = result_layout(shape, dtype, self.channels_last, self.at_back)
        result = self.backend.empty(shape, dtype, strides)
        return result, self._channels_first(result)

    def output(
        self, shape: Shape, dtype: DType, out: Any, inputs: Iterable[Array | None]
    ) -> tuple[Array, Array]:
        """As `allocate`, or from `out`. Call `deliver` once the back end has written it."""
        if out is None:
            return self.allocate(shape, dtype)
        result = read_out(out, as_given(shape, self.at_back), dtype, self.runtime, inputs)
        target = self._channels_first(result)
        if not self._is_ready(target, self.channels_last):
            target = self.scratch(shape, dtype, self.channels_last)
        return result, target

    def deliver(self, result: Array, target: Array) -> None:
        view = self._channels_first(result)
        if 0 not in view.shape and not self._is_ready(view, self.channels_last):
            self.backend.copy(target, view)

    def dense(self, array: Array, dtype: DType, channels_last: bool) -> Array:
        if array.dtype == dtype and self._is_ready(array, channels_last):
            return array
        copy = self.scratch(array.shape, dtype, channels_last)
        if 0 not in array.shape:
            self.backend.copy(array, copy)
        return copy

    def upstream(self, grad: Array, feature_type: DType) -> Array:
        """A gradient as the engines read it, never rounded to a half-precision type."""
        fits = grad.dtype == mean_type(feature_type)
        return self.dense(grad, grad.dtype if fits else sum_type(feature_type), self.channels_last)

    def zero(self, array: Array) -> None:
        if 0 not in array.shape:
            self.backend.zero(array)

    def _channels_first(self, array: Array) -> Array:
        return array.transpose(channels_to_front(len(array.shape))) if self.at_back else array

    @staticmethod
    def _is_ready(array: Array, channels_last: bool) -> bool:
        if isinstance(array, np.ndarray) and not array.flags.aligned:
            return False
        return is_dense(array.shape, array.strides, array.dtype.itemsize, channels_last)
