"""The window engine: chooses among its kernels, and remembers the choice."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from roikernels._core.backend import WindowStep
from roikernels._core.device import DType, HostArray, Shape
from roikernels._core.geometry import Window
from roikernels._core.types import INT64, UINT8
from roikernels._geometry.windows import is_whole, most_overlap
from roikernels._numba.copying import copy
from roikernels._numba.prepared import prepare
from roikernels._numba.simd.memory import compared_type, flat
from roikernels._numba.simd.runs import lanes_for
from roikernels._numba.simd.vectors import lanes_of
from roikernels._numba.window import backward as backward_kernels
from roikernels._numba.window import line_gradients, maxima_gradients, small_planes
from roikernels._numba.window.plans import Source, plan_forward
from roikernels._numba.window.rows import (
    counts_of,
    has_short_extent,
    rows_of,
    three_axes,
)

# Plans hold a table as long as each axis. A larger call has no need to remember one.
_REMEMBERED = 2**17


def _is_remembered(pooled: HostArray) -> bool:
    return pooled.size <= _REMEMBERED or max(pooled.shape[2:]) <= _REMEMBERED


def forward(
    window: Window, x: HostArray, out: HostArray, indices: HostArray | None, channels_last: bool
) -> WindowStep | None:
    plan = _forward_plan if (is_kept := _is_remembered(out)) else _forward_plan.__wrapped__
    step = plan(window, x.shape, x.strides, x.dtype, channels_last, indices is not None)
    step(x, out, indices)
    return step if is_kept else None


@lru_cache(maxsize=64)
def _forward_plan(
    window: Window, shape: Shape, strides: Shape, dtype: DType, last: bool, has_indices: bool
) -> WindowStep:
    if not last and small_planes.suit(window, shape):
        return partial(small_planes.transposed, partial(forward, window, channels_last=True))
    run = plan_forward(window, Source(shape, strides, dtype, last), has_indices)
    if has_indices:
        return lambda x, out, indices: run(x, flat(out), flat(indices), None)
    if not window.maximum or compared_type(dtype).kind != "f":
        return lambda x, out, _: run(x, flat(out), None, None)

    def minding_ties(x: HostArray, out: HostArray, _: None) -> None:
        run(x, flat(out), None, saw_negative_zero := np.zeros(1, UINT8))
        if saw_negative_zero[0]:
            # The cells' order now shows in the result, and only a search for indices keeps it.
            forward(window, x, out, np.empty_like(out, INT64), last)

    return minding_ties


def backward(
    window: Window,
    grad: HostArray,
    indices: HostArray | None,
    grad_x: HostArray,
    dtype: DType,
    channels_last: bool,
) -> None:
    if not channels_last and indices is None and small_planes.suit(window, grad_x.shape):
        return small_planes.transposed(
            lambda source, target, _: backward(window, source, None, target, dtype, True),
            grad,
            grad_x,
            None,
        )
    channels = grad.shape[1] if channels_last else 1
    if indices is None:
        plan = _mean_plan if _is_remembered(grad) else _mean_plan.__wrapped__
        run, is_gathered = plan(window, grad_x.size, channels, dtype, grad.dtype, grad_x.dtype)
        if is_gathered or grad_x.dtype == dtype:
            return run(flat(grad), flat(grad_x))
    elif grad_x.dtype == dtype or maxima_gradients.are_few(grad, grad_x):
        return maxima_gradients.scatter(grad, indices, grad_x, dtype, channels)
    # What is scattered is summed in place.
    backward(window, grad, indices, sums := np.empty_like(grad_x, dtype), dtype, channels_last)
    return copy(sums, grad_x)


@lru_cache(maxsize=64)
def _mean_plan(
    window: Window, size: int, channels: int, dtype: DType, *array_types: DType
) -> tuple[Callable[..., None], bool]:
    """The gradient of a mean for an `x` of `size` elements, and whether it is gathered."""
    axes = three_axes(window.axes)
    wide, overlaps = axes[2], list(map(most_overlap, axes))
    counts = counts_of(axes, window.count_padding, window.divisor, dtype)
    shares = tuple([1 / along for along in counts])
    plan = rows_of(size, [axis.length for axis in axes], channels)
    work = size * (math.prod(overlaps) / 4 + 1)

    def tables() -> tuple[Any, ...]:
        return np.empty(math.prod(overlaps) + 1, np.int64), np.empty(math.prod(overlaps) + 1, dtype)

    if channels > 1:
        constants = plan, axes, shares, lanes_for(dtype, channels)
        return prepare(backward_kernels.across_channels, constants, plan.items, work, tables), True
    if all(map(is_whole, axes)):
        sizes = wide.length, float(window.divisor or wide.length), lanes_of(dtype, 8)
        return prepare(backward_kernels.fill_volumes, sizes, plan.volumes, work), True
    if has_short_extent(wide) and wide.kernel <= 32 and wide.stride <= 2:
        lanes = lanes_of(dtype, 64 // dtype.itemsize)
        windows = (plan.columns + wide.kernel * wide.dilation) // wide.stride + 2
        plan, lines = line_gradients.in_blocks(plan, windows, overlaps[0] * overlaps[1], lanes)
        by_rows = plan, axes, shares, lanes, (0,) * wide.stride
        return prepare(line_gradients.spread, by_rows, plan.items, work, lines), True
    scattered = axes, shares, lanes_of(dtype, 8)
    return prepare(backward_kernels.along_window, scattered, plan.volumes, work), False
