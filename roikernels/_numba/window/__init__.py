"""The window engine chooses a kernel for each call, by its windows and its memory order."""

import math
from functools import partial

import numpy as np

from roikernels._core.device import DType, HostArray
from roikernels._core.geometry import Window
from roikernels._geometry.windows import is_whole, most_overlap
from roikernels._numba.copying import copy, in_order
from roikernels._numba.simd.memory import flat
from roikernels._numba.simd.vectors import lanes_for, lanes_of
from roikernels._numba.threads import run_shared
from roikernels._numba.window import backward as backward_kernels
from roikernels._numba.window import line_gradients, maxima_gradients, plans, small_planes
from roikernels._numba.window.rows import blocks_of, counts_of, has_short_extent, three_axes


def forward(
    window: Window, x: HostArray, out: HostArray, indices: HostArray | None, channels_last: bool
) -> None:
    """Pool `x` into `out`, and write any `indices`. A view is copied only if no kernel reads it."""
    if not channels_last and small_planes.suit(window, x.shape):
        step = partial(forward, window, channels_last=True)
        return small_planes.transposed(step, x, out, indices)
    source = plans.source_of(x, channels_last)
    if indices is None:
        pool = plans.pool_whole if all(map(is_whole, window.axes)) else plans.pool_sliding
        if pool(window, source, flat(out)):
            return None
    if not source.is_dense():
        return forward(window, in_order(x, channels_last), out, indices, channels_last)
    return plans.pool_directly(
        window, source, flat(out), None if indices is None else flat(indices)
    )


def backward(
    window: Window,
    grad: HostArray,
    indices: HostArray | None,
    grad_x: HostArray,
    dtype: DType,
    channels_last: bool,
) -> None:
    """Write the gradient of `x`, summed in `dtype`. A maximum's follows its `indices`."""
    if not channels_last and indices is None and small_planes.suit(window, grad_x.shape):
        return small_planes.transposed(
            lambda source, target, _: backward(window, source, None, target, dtype, True),
            grad,
            grad_x,
            None,
        )
    channels = grad.shape[1] if channels_last else 1
    if indices is None:
        if _mean_backward(window, flat(grad), flat(grad_x), channels, dtype):
            return None
    elif grad_x.dtype == dtype or maxima_gradients.are_few(grad, grad_x):
        return maxima_gradients.scatter(grad, indices, grad_x, dtype, channels)
    # A kernel that scatters adds in place, so it needs an array of the sums' type.
    backward(window, grad, indices, sums := np.empty_like(grad_x, dtype), dtype, channels_last)
    return copy(sums, grad_x)


def _mean_backward(
    window: Window, grad: HostArray, grad_x: HostArray, channels: int, dtype: DType
) -> bool:
    """Write the gradient of a mean, or return False if `grad_x` must first have type `dtype`."""
    axes = three_axes(window.axes)
    wide, overlaps = axes[2], list(map(most_overlap, axes))
    shares = tuple([1 / n for n in counts_of(axes, window.count_padding, window.divisor, dtype)])
    plan = blocks_of(grad_x.size, [axis.length for axis in axes], channels)
    most = math.prod(overlaps)
    work = grad_x.size * (most / 4 + 1)
    if channels > 1:
        run_shared(
            backward_kernels.across_channels,
            plan.items,
            work,
            *(plan, axes, shares, lanes_for(dtype, channels), grad, grad_x),
            scratch=lambda: (np.empty(most + 1, np.int64), np.empty(most + 1, dtype)),
        )
    elif all(map(is_whole, axes)):
        sizes = wide.length, float(window.divisor or wide.length), lanes_of(dtype, 8)
        run_shared(backward_kernels.fill_volumes, plan.volumes, work, *sizes, grad, grad_x)
    elif has_short_extent(wide) and wide.kernel <= 32 and wide.stride <= 2:
        lanes = lanes_of(dtype, 64 // dtype.itemsize)
        windows = (plan.columns + wide.kernel * wide.dilation) // wide.stride + 2
        plan, lines = line_gradients.in_blocks(plan, windows, overlaps[0] * overlaps[1], lanes)
        by_rows = plan, axes, shares, lanes, (0,) * wide.stride, grad, grad_x
        run_shared(line_gradients.spread, plan.items, work, *by_rows, scratch=lines)
    elif grad_x.dtype == dtype:
        scattered = axes, shares, lanes_of(dtype, 8), grad, grad_x
        run_shared(backward_kernels.along_window, plan.volumes, work, *scattered)
    else:
        return False
    return True
