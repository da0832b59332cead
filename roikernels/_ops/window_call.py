"""What every window operator does around its engine, forward and backward.

The functions take the operator's options as the arguments of its `describe`, after the rank, or
else already described.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from roikernels._core.backend import WindowStep
from roikernels._core.device import Array, HostArray, Shape
from roikernels._core.layout import channels_to_front
from roikernels._core.types import INT64, averaged_type, mean_type, native_type, sum_type
from roikernels._inputs import arrays, options
from roikernels._inputs.features import (
    WINDOW_RANKS,
    Features,
    Outline,
    check_result_shape,
    order_of,
    read_features,
    read_features_or_shape,
    values_of,
)
from roikernels._inputs.windows import Adaptive, Sliding, bad_indices
from roikernels._ops.call import Call
from roikernels._ops.record import Operator
from roikernels._ops.replay import host_history, layout_of_new

Sizes = int | Sequence[int]
Given = tuple[Any, ...] | Sliding | Adaptive


class WindowCall(Call):
    """One checked call of a window operator."""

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
        arrays.check_device(array, name, self.runtime)
        check_result_shape(array, name, shape, self.channel_axis)

    def forward(self, source: Array, target: Array, indices: Array | None) -> WindowStep | None:
        """Returns the back end's step for other such arrays, if `source` was read in place."""
        if 0 in self.shape:
            return None
        dtype = (native_type if self.window.maximum else averaged_type)(source.dtype)
        features = self.features(source, dtype)
        given = self.window, features, target, indices, self.channels_last
        step = self.backend.window_forward(*given)
        return step if features is source else None

    def repeater(self, step: WindowStep, result: Any, indices: Any) -> Callable[[HostArray], Any]:
        """The same forward call on another such host array, with nothing left to check."""
        layout, other = layout_of_new(result), indices is not None and layout_of_new(indices)
        front = self.channel_axis == -1 and channels_to_front(result.ndim)

        def repeat(x: HostArray) -> Any:
            result, indices = np.ndarray(*layout), np.ndarray(*other) if other else None
            if front:
                argmax = None if indices is None else indices.transpose(front)
                step(x.transpose(front), result.transpose(front), argmax)
            else:
                step(x, result, indices)
            return result if indices is None else (result, indices)

        return repeat

    def backward_step(self) -> WindowStep:
        """Takes the gradient, any indices, and what to write. It holds none of the arrays."""
        run, window, channels_last = self.backend.window_backward, self.window, self.channels_last
        sides = self.x.shape[2:]

        def step(grad: Any, indices: Any, target: Any) -> None:
            try:
                run(window, grad, indices, target, channels_last)
            except IndexError:
                if not isinstance(indices, np.ndarray):
                    raise
                raise bad_indices(indices, sides) from None

        return step

    def backward_repeater(self, result: HostArray) -> Callable[[HostArray, Any], HostArray]:
        """As `repeater`, for another such gradient and any indices."""
        step, layout = self.backward_step(), layout_of_new(result)
        front = self.channel_axis == -1 and channels_to_front(result.ndim)

        def repeat(grad: HostArray, indices: Any) -> HostArray:
            result: HostArray = np.ndarray(*layout)
            if front:
                argmax = None if indices is None else indices.transpose(front)
                step(grad.transpose(front), argmax, result.transpose(front))
            else:
                step(grad, indices, result)
            return result

        return repeat


def _history(array: Any, operator: Operator, given: Given, *facts: Any) -> Any:
    """Of the calls on host arrays that are alike, if equal options are sure to mean the same."""
    if type(array) is not np.ndarray:
        return None
    described, facts = ((), facts + given) if type(given) is tuple else ((given,), facts)
    return host_history(array, operator, *described, *facts) if options.are_exact(facts) else None


def _layout(value: Any) -> tuple[Any, ...]:
    """All that a backward call needs to know of `x` or `indices`, or else the value itself."""
    if type(value) is np.ndarray:
        return (
            value.shape,
            value.strides,
            value.dtype.char,
            value.dtype.isnative,
            value.flags.aligned,
        )
    return (
        (value.shape, value.dtype.char, value.channels_last) if type(value) is Outline else (value,)
    )


def pool(
    operator: Operator,
    given: Given,
    x: Any,
    channel_axis: int,
    out: Any,
    return_indices: bool = False,
) -> Any:
    history = _history(x, operator, given, channel_axis, return_indices) if out is None else None
    if history and history.repeat:
        return history.repeat(x)
    channel_axis = options.channel_axis(channel_axis)
    source = read_features(x, "x", channel_axis, WINDOW_RANKS)
    call = WindowCall(operator, given, source, channel_axis, source)
    indices = indices_target = None
    if options.flag(return_indices, "return_indices"):
        indices, indices_target = call.allocate(call.shape, INT64)
    dtype = (native_type if operator.maximum else mean_type)(source.dtype)
    if out is None:
        result, target = call.allocate(call.shape, dtype)
    else:
        result, target = call.output(call.shape, dtype, out, [source])
    if (step := call.forward(source, target, indices_target)) and history:
        history.repeat = call.repeater(step, result, indices)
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
    anchor = grad if isinstance(features, Outline) else features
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
    history = None
    if type(grad_output) is np.ndarray and (indices is None) != operator.maximum:
        history = _history(
            grad_output, operator, given, channel_axis, wrt, *_layout(x), *_layout(indices)
        )
    if history and history.repeat:
        return history.repeat(grad_output, indices)
    names, passed = options.gradient_names(wrt, operator.gradients), [grad_output, indices]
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
        grad = call.upstream(grad, call.x.dtype)
        call.backward_step()(grad, indices, target)
        if history and all(map(_is_in_place, passed, [grad, indices])):
            history.repeat = call.backward_repeater(arrays.native(result))
    gradient = arrays.native(result)
    return (gradient,) * len(names) if isinstance(wrt, tuple) else gradient


def _is_in_place(given: Any, read: Any) -> bool:
    return given is None or (isinstance(read, np.ndarray) and np.may_share_memory(given, read))


def _read_indices(call: WindowCall, value: Any) -> Array:
    indices = read_features(value, "indices", call.channel_axis, WINDOW_RANKS)
    call.check_beside(indices, "indices", call.shape)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must have an integer type, got {indices.dtype}")
    return call.dense(indices, INT64, call.channels_last)


def pool_double_backward(
    operator: Operator, given: Given, grad_grad_input: Any, x: Any, channel_axis: int
) -> Any:
    """Averaging is linear, so this is the forward call in the type and order of `x`."""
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
