"""What every window operator does around its engine, forward and backward."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from roikernels._device import Array, Shape
from roikernels._inputs import arrays, options
from roikernels._inputs.features import (
    WINDOW_RANKS,
    Features,
    check_result_shape,
    read_features,
    read_features_or_shape,
)
from roikernels._inputs.windows import check_indices
from roikernels._operators import Window
from roikernels._ops.call import Call
from roikernels._types import INT64, averaged_type, mean_type, native_type, sum_type

Sizes = int | Sequence[int]
Describe = Callable[[Shape], Window]  # from the spatial sizes, which are known only once x is read


class WindowCall(Call):
    """One checked call of a window operator."""

    __slots__ = ("shape", "window", "x")

    def __init__(self, describe: Describe, x: Features, at_back: bool, anchor: Array) -> None:
        super().__init__(arrays.runtime_of(anchor), at_back, x.channels_last)
        self.x = x
        self.window = describe(x.shape[2:])
        self.shape = (*x.shape[:2], *[axis.outputs for axis in self.window.axes])

    def check_beside(self, given: Features, name: str, shape: Shape) -> Array:
        array = given.values(name)
        arrays.check_device(array, name, self.runtime)
        check_result_shape(given, name, shape, self.at_back)
        return array

    def forward(self, source: Array, target: Array, indices: Array | None) -> None:
        if 0 not in self.shape:
            dtype = (native_type if self.window.maximum else averaged_type)(source.dtype)
            source = self.dense(source, dtype, self.channels_last)
            self.backend.window_forward(self.window, source, target, indices, self.channels_last)


def pool(
    describe: Describe, x: Any, channel_axis: int, out: Any, return_indices: bool = False
) -> Any:
    at_back = options.channels_at_back(channel_axis)
    features = read_features(x, "x", at_back, WINDOW_RANKS)
    source = features.values("pooling")
    call = WindowCall(describe, features, at_back, source)
    indices = indices_target = None
    if options.flag(return_indices, "return_indices"):
        indices, indices_target = call.allocate(call.shape, INT64)
    dtype = (native_type if call.window.maximum else mean_type)(source.dtype)
    result, target = call.output(call.shape, dtype, out, [source])
    call.forward(source, target, indices_target)
    if out is not None:
        call.deliver(result, target)
    if indices is None:
        return arrays.native(result)
    return arrays.native(result), arrays.native(indices)


def _backward_call(
    describe: Describe, gradient: Any, name: str, x: Any, channel_axis: int
) -> tuple[WindowCall, Features]:
    at_back = options.channels_at_back(channel_axis)
    grad = read_features(gradient, name, at_back, WINDOW_RANKS)
    features = read_features_or_shape(x, "x", at_back, WINDOW_RANKS, grad)
    anchor = grad.values(name) if features.array is None else features.array
    return WindowCall(describe, features, at_back, anchor), grad


def pool_backward(
    describe: Describe, grad_output: Any, x: Any, channel_axis: int, wrt: Any, indices: Any = None
) -> Any:
    names = options.gradient_names(wrt, ("x",))
    call, upstream = _backward_call(describe, grad_output, "grad_output", x, channel_axis)
    grad = call.check_beside(upstream, "grad_output", call.shape)
    if indices is not None:
        indices = _read_indices(call, indices)
    elif call.window.maximum:
        source = call.x.values("finding each maximum without `indices`")
    if not names:
        return ()
    result, target = call.allocate(call.x.shape, mean_type(call.x.dtype))
    if 0 not in call.shape:
        if call.window.maximum and indices is None:
            maxima = call.scratch(call.shape, native_type(source.dtype), call.channels_last)
            indices = call.scratch(call.shape, INT64, call.channels_last)
            call.forward(source, maxima, indices)
        grad = call.upstream(grad, call.x.dtype)
        call.backend.window_backward(call.window, grad, indices, target, call.channels_last)
    gradient = arrays.native(result)
    return (gradient,) * len(names) if isinstance(wrt, tuple) else gradient


def _read_indices(call: WindowCall, value: Any) -> Array:
    given = read_features(value, "indices", call.at_back, WINDOW_RANKS)
    indices = call.check_beside(given, "indices", call.shape)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must have an integer type, got {indices.dtype}")
    indices = call.dense(indices, INT64, call.channels_last)
    if isinstance(indices, np.ndarray):
        check_indices(indices, call.x.shape[2:])
    return indices


def pool_double_backward(
    describe: Describe, grad_grad_input: Any, x: Any, channel_axis: int
) -> Any:
    """Averaging is linear, so this is the forward call in the type and order of `x`."""
    call, given = _backward_call(describe, grad_grad_input, "grad_grad_input", x, channel_axis)
    source = call.check_beside(given, "grad_grad_input", call.x.shape)
    dtype = mean_type(call.x.dtype)
    result, target = call.allocate(call.shape, dtype)
    source = call.upstream(source, call.x.dtype)
    if source.dtype == dtype:
        call.forward(source, target, None)
    elif 0 not in call.shape:
        sums = call.scratch(call.shape, sum_type(dtype), call.channels_last)
        call.forward(source, sums, None)
        call.backend.copy(sums, target)
    return arrays.native(result)
