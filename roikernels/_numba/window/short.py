"""This kernel pools short windows of planes in registers, with an output in each lane.

    line[w] = reduce over the rows h of window oh of x[h, w]
    out[oh, ow] = reduce over the columns w of window ow of line[w]

The shapes are those of forward.py, with one channel. A thread owns a block of the written rows.
A stretch of the line is `stride` vectors long, and each tap is a shuffle of it. The last few lanes
have windows that end beyond the stretch, so the next stretch starts with those.
"""

from typing import Any

import numpy as np
from numba import types

from roikernels._core.device import HostArray
from roikernels._numba.jit import kernel
from roikernels._numba.private import cgutils
from roikernels._numba.simd.memory import LINE, fetch, get, load, prefetch, store
from roikernels._numba.simd.vectors import (
    Lanes,
    cast,
    filled,
    lane_numbers,
    primitive,
    shuffle,
    unroll_loops,
    where,
    width,
    zeros,
)
from roikernels._numba.window.rows import (
    Axes,
    Blocks,
    PerAxis,
    Strides,
    combine,
    item_of,
    taps_on_input,
    volume_start,
)

_AHEAD = 1024  # The last row of a window is prefetched this many elements ahead.


@primitive
def _taps(stretch: Any, kernel_size: Any, like: Any) -> Any:
    """Return a vector for each tap, which holds that cell of every window in a stretch."""
    stride, last = stretch.lanes // like.lanes, stretch.lanes - 1

    def emit(context: Any, builder: Any, line: Any, *_: Any) -> Any:
        orders = [range(tap, tap + stretch.lanes, stride) for tap in range(len(kernel_size))]
        taps = [shuffle(builder, line, line, [min(n, last) for n in order]) for order in orders]
        return cgutils.pack_array(builder, taps)

    return types.UniTuple(like, len(kernel_size)), emit


@kernel
def pool(
    first: int,
    stop: int,
    plan: Blocks,
    axes: Axes,
    strides: Strides,
    counts: PerAxis | None,
    empty: float,
    stretch: Lanes,
    kernel_size: Lanes,
    x: HostArray,
    out: HostArray,
) -> None:
    """Pool each block. `stretch` and `kernel_size` are as long as those sizes along a row."""
    unroll_loops()
    deep, tall, wide = axes
    like, nothing = filled(empty), cast(empty, zeros(stretch))
    stride, numbers = width(nothing) // width(like), lane_numbers(nothing, np.uint32)
    whole = min((width(nothing) - len(kernel_size)) // stride + 1, width(like))
    for item in range(first, stop):
        volume, od, top, bottom, left, right, end = item_of(plan, item)
        d0, slices = taps_on_input(deep, od)
        corner = volume_start(strides, volume) + d0 * strides.slice
        for oh in range(top, bottom):
            h0, rows = taps_on_input(tall, oh)
            to = ((volume * plan.depth + od) * plan.height + oh) * plan.width
            ow = left
            while ow < right:
                column, line, d = ow * stride - wide.before, nothing, 0
                while d < slices:
                    at = corner + d * deep.dilation * strides.slice + h0 * strides.row + column
                    cells, h = fetch(x, at, 1, nothing), 1
                    while h < rows:
                        at, h = at + tall.dilation * strides.row, h + 1
                        cells = combine(cells, fetch(x, at, 1, nothing), counts)
                    line, d = combine(line, cells, counts) if d else cells, d + 1
                    for n in range(0, width(nothing), LINE):
                        prefetch(x, at + _AHEAD + n)
                line = where(numbers + column < wide.length, line, nothing)
                taps = _taps(line, kernel_size, like)
                value = taps[0]
                for tap in range(1, len(kernel_size)):
                    value = combine(value, taps[tap], counts)
                if counts is not None:
                    down = get(counts[0], od) * get(counts[1], oh)
                    value = value / (load(counts[2], ow, value) * down)
                store(out, to + ow, value, end - to - ow)
                ow += whole
