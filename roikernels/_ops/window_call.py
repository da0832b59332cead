"""Every window operator takes these steps around its engine, forward and backward.

`given` is either the options, in the order that the operator's `describe` takes them, or what
`describe` has already made of them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from roikernels._core.device import Array, Shape
from roikernels._core.types import INT64, averaged_type, mean_type, native_type, sum_type
from roikernels._inputs import arrays, options
from roikernels._inputs.features import (
    WINDOW_RANKS,
    Features,
    FeatureSpec,
    check_result_shape,
    order_of,
    read_features,
    read_features_or_shape,
    values_of,
    warn_if_picture,
)
from roikernels._inputs.windows import Adaptive, Sliding, bad_indices
from roikernels._ops.call import Call
from roikernels._ops.record import Operator

Sizes = int | Sequence[int]
Given = tuple[Any, ...] | Sliding | Adaptive


class WindowCall(Call):
    """This is one checked call of a window operator."""

    __slots__ = ("shape", "window", "x")

    def __init__(
        self, operator: Operator, given: Given, x: Features, channel_axis: int, anchor: Array
    ) -> None:
        Call.__init__(self, anchor, channel_axis, order_of(x))
        sides = x.shape[2:]
        geometry = operator.describe(len(sides), *given) if isinstance(given, tuple) else given
        self.x, self.window = x, geometry.window(sides, operator.maximum)
        self.shape = (*x.shape[:2], *[axis.outputs for axis in self.window.axes])

    def check_beside(self, array: Array, name: str, shape: Shape) -> None:
        """Check that another array of the call has the given shape and the device of `x`."""
        arrays.check_device(array, name, self.runtime)
        check_result_shape(array, name, shape, self.channel_axis)

    def forward(self, source: Array, target: Array, indices: Array | None) -> None:
        """Pool `source` into `target`, and write any `indices`."""
        if 0 not in self.shape:
            dtype = (native_type if self.window.maximum else averaged_type)(source.dtype)
            features = self.features(source, dtype)
            self.backend.window_forward(self.window, features, target, indices, self.channels_last)

    def backward(self, grad: Array, indices: Array | None, target: Array) -> None:
        """Write the gradient of `x` into `target`."""
        grad = self.upstream(grad, self.x.dtype)
        try:
            self.backend.window_backward(self.window, grad, indices, target, self.channels_last)
        except IndexError:
            if not isinstance(indices, np.ndarray):
                raise
            raise bad_indices(indices, self.x.shape[2:]) from None


def pool(
    operator: Operator,
    given: Given,
    x: Any,
    channel_axis: int,
    out: Any,
    return_indices: bool = False,
) -> Any:
    """Run a window operator forward, and return what its public function does."""
    channel_axis = options.channel_axis(channel_axis)
    source = read_features(x, "x", channel_axis, WINDOW_RANKS)
    call = WindowCall(operator, given, source, channel_axis, source)
    warn_if_picture(source, channel_axis, UserWarning)
    indices = indices_target = None
    if options.flag(return_indices, "return_indices"):
        indices, indices_target = call.allocate(call.shape, INT64)
    dtype = (native_type if operator.maximum else mean_type)(source.dtype)
    if out is None:
        result, target = call.allocate(call.shape, dtype)
    else:
        result, target = call.output(call.shape, dtype, out, [source])
    call.forward(source, target, indices_target)
    if out is not None:
        call.deliver(result, target)
    if indices is None:
        return arrays.native(result)
    return arrays.native(result), arrays.native(indices)


def _backward_call(
    operator: Operator, given: Given, gradient: Any, name: str, x: Any, channel_axis: int
) -> tuple[WindowCall, Array]:
    channel_axis = options.channel_axis(channel_axis)
    grad = read_features(gradient, name, channel_axis, WINDOW_RANKS)
    features = read_features_or_shape(x, "x", channel_axis, WINDOW_RANKS, grad)
    anchor = grad if isinstance(features, FeatureSpec) else features
    return WindowCall(operator, given, features, channel_axis, anchor), grad


def pool_backward(
    operator: Operator,
    given: Given,
    grad_output: Any,
    x: Any,
    channel_axis: int,
    wrt: Any,
    indices: Any = None,
) -> Any:
    """Return the gradient of `x`. A maximum without `indices` searches for them first."""
    names = options.gradient_names(wrt, operator.gradients)
    call, grad = _backward_call(operator, given, grad_output, "grad_output", x, channel_axis)
    call.check_beside(grad, "grad_output", call.shape)
    if indices is not None:
        indices = _read_indices(call, indices)
    elif operator.maximum:
        source = values_of(call.x, "finding each maximum without `indices`")
    if not names:
        return ()
    result, target = call.allocate(call.x.shape, mean_type(call.x.dtype))
    if 0 not in call.shape:
        if operator.maximum and indices is None:
            maxima = call.scratch(call.shape, native_type(source.dtype), call.channels_last)
            indices = call.scratch(call.shape, INT64, call.channels_last)
            call.forward(source, maxima, indices)
        call.backward(grad, indices, target)
    gradient = arrays.native(result)
    return (gradient,) * len(names) if isinstance(wrt, tuple) else gradient


def _read_indices(call: WindowCall, value: Any) -> Array:
    indices = read_features(value, "indices", call.channel_axis, WINDOW_RANKS)
    call.check_beside(indices, "indices", call.shape)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must have an integer type, got {indices.dtype}")
    return call.dense(indices, INT64, call.channels_last)


def pool_double_backward(
    operator: Operator, given: Given, grad_grad_input: Any, x: Any, channel_axis: int
) -> Any:
    """Pool `grad_grad_input` in the type and order of `x`, since an average is linear."""
    name = "grad_grad_input"
    call, source = _backward_call(operator, given, grad_grad_input, name, x, channel_axis)
    call.check_beside(source, name, call.x.shape)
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
