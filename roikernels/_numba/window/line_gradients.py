"""The gradient of a channels-first mean takes two passes: down the columns, then along lines.

    line[h, ow] = the sum over the windows oh that tap row h of grad[oh, ow] / divisor[oh, ow]
    grad_x[h, w] = the sum over the windows ow that tap column w of line[h, ow]

The shapes are those of backward.py, with one channel. A thread owns a block of the written rows.
The lines are padded with zeros, so the second pass needs no masks. It runs only once the block's
lines are written, since a load that straddles two recent stores must wait.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from roikernels._core.device import HostArray
from roikernels._numba.jit import kernel
from roikernels._numba.simd.memory import (
    assign,
    clear,
    fetch,
    get,
    load,
    store,
    workspace,
)
from roikernels._numba.simd.vectors import (
    Lanes,
    fma,
    interleaved,
    lane_numbers,
    where,
    zeros,
)
from roikernels._numba.window.rows import (
    Axes,
    Blocks,
    PerAxis,
    has_tap,
    item_of,
    windows_over,
)

_BLOCK_ELEMENTS = 2**12  # This is half of a core's L1 cache.


class LineScratch(NamedTuple):
    """This is a thread's scratch."""

    data: Any
    pitch: int
    starts: HostArray  # One line sums the rows that start here.
    weights: HostArray  # Those rows have these weights.


def in_blocks(
    plan: Blocks, cells: int, rows_read: int, lanes: Lanes
) -> tuple[Blocks, Callable[[], tuple[LineScratch]]]:
    """Return blocks whose lines of `cells` fit the cache, and a function that makes scratch."""
    width, dtype = len(lanes), lanes[0].dtype
    pitch = (-(-cells // width) + 1) * width  # A store can run on by a vector.
    rows = min(max(_BLOCK_ELEMENTS // pitch, 1), plan.height)

    def scratch() -> tuple[LineScratch]:
        starts, weights = np.empty(rows_read + 1, np.int64), np.empty(rows_read + 1, dtype)
        data = workspace(rows * pitch + width, dtype)
        return (LineScratch(data, pitch, starts, weights),)

    return plan._replace(rows=rows), scratch


@kernel
def spread(
    first: int,
    stop: int,
    plan: Blocks,
    axes: Axes,
    shares: PerAxis,
    lanes: Lanes,
    stride: Lanes,
    grad: HostArray,
    grad_x: HostArray,
    lines: LineScratch,
) -> None:
    """Write the gradient of a mean. `len(stride)` is the stride along the rows, 1 or 2.

    A line has one element for each window, so each cell adds those of the windows that tap it.
    """
    deep, tall, wide = axes
    zero, width, shift = zeros(lanes), len(lanes), len(stride) - 1
    numbers, margin = lane_numbers(zero, np.int32), -1
    reach = (wide.kernel - 1) * wide.dilation
    for item in range(first, stop):
        volume, d, top, bottom, left, right, end = item_of(plan, item)
        origin = (left + wide.before - reach) >> shift  # A line's first element is this window.
        low, high = max(origin, 0), min(origin + lines.pitch - width, wide.outputs)
        if left != margin:
            margin = left
            clear(lines.data, 0, lines.data.size, zero)
        whole = low + (high - low - 1) // width * width
        is_real = numbers < high - whole
        d0, slices = windows_over(deep, d)
        for h in range(top, bottom):
            h0, rows = windows_over(tall, h)
            count = 0
            for od in range(d0, d0 + slices):
                for oh in range(h0, h0 + rows):
                    row = (volume * deep.outputs + od) * tall.outputs + oh
                    assign(lines.starts, count, row * wide.outputs)
                    assign(lines.weights, count, get(shares[0], od) * get(shares[1], oh))
                    count += has_tap(deep, od, d) & has_tap(tall, oh, h)
            to = (h - top) * lines.pitch - origin
            for ow in range(low, high, width):
                value = zero
                for n in range(count):
                    upstream = fetch(grad, get(lines.starts, n) + ow, 1, zero)
                    value = fma(upstream, get(lines.weights, n), value)
                value = value * load(shares[2], ow, zero)
                store(lines.data, to + ow, where(is_real, value, zero) if ow == whole else value)
        for h in range(top, bottom):
            to = ((volume * plan.depth + d) * plan.height + h) * plan.width
            for w in range(left, right, width << shift):
                even = odd = zero  # With stride 2 these sum alternate cells.
                start = w + wide.before  # This window's first tap is the first lane's cell.
                for _ in range(wide.kernel):
                    at = (h - top) * lines.pitch + ((start + shift) >> shift) - origin
                    if start & shift:
                        odd += load(lines.data, at, zero)
                    else:
                        even += load(lines.data, at, zero)
                    start -= wide.dilation
                if shift:
                    even, odd = interleaved(even, odd)
                store(grad_x, to + w, even, end - to - w)
                if shift and w + width < right:
                    store(grad_x, to + w + width, odd, end - to - w - width)
