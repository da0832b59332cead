"""This kernel pools short windows of planes in registers, with an output in each lane.

    line[w] = reduce over the rows h of window oh of x[h, w]
    out[oh, ow] = reduce over the columns w of window ow of line[w]

The shapes are those of forward.py, with one channel. A thread owns a block of the written rows.
A stretch of the line is 1, 2 or 4 vectors long, and each tap is a shuffle of it. The last
lanes have windows that end beyond the stretch, so the next stretch starts with those.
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
    AHEAD,
    Axes,
    Blocks,
    PerAxis,
    Strides,
    combine,
    item_of,
    taps_on_input,
    volume_start,
)


@primitive
def _taps(stretch: Any, kernel_size: Any, stride: Any, like: Any) -> Any:
    """Return a vector for each tap, which holds that cell of every window in a stretch."""
    cells, last = range(0, like.lanes * len(stride), len(stride)), stretch.lanes - 1

    def emit(context: Any, builder: Any, line: Any, *_: Any) -> Any:
        orders = [[min(cell + tap, last) for cell in cells] for tap in range(len(kernel_size))]
        taps = [shuffle(builder, line, line, order) for order in orders]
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
    stride: Lanes,
    x: HostArray,
    out: HostArray,
) -> None:
    """Pool each block. The three tuples of lanes are as long as those sizes along a row."""
    unroll_loops()
    deep, tall, wide = axes
    like, nothing = filled(empty), cast(empty, zeros(stretch))
    numbers = lane_numbers(nothing, np.uint32)
    whole = min((width(nothing) - len(kernel_size)) // len(stride) + 1, width(like))
    for item in range(first, stop):
        volume, od, top, bottom, left, right, end = item_of(plan, item)
        d0, slices = taps_on_input(deep, od)
        corner = volume_start(strides, volume) + d0 * strides.slice
        for oh in range(top, bottom):
            h0, rows = taps_on_input(tall, oh)
            to = ((volume * plan.depth + od) * plan.height + oh) * plan.width
            ow = left
            while ow < right:
                column, line, d = ow * len(stride) - wide.before, nothing, 0
                while d < slices:
                    at = corner + d * deep.dilation * strides.slice + h0 * strides.row + column
                    h = 0
                    while h < rows:
                        for n in range(0, width(nothing), LINE):
                            prefetch(x, at + AHEAD + n)
                        cells = fetch(x, at, 1, nothing)
                        line = combine(line, cells, counts) if h or d else cells
                        at, h = at + tall.dilation * strides.row, h + 1
                    d += 1
                line = where(numbers + column < wide.length, line, nothing)
                taps = _taps(line, kernel_size, stride, like)
                value = taps[0]
                for tap in range(1, len(kernel_size)):
                    value = combine(value, taps[tap], counts)
                if counts is not None:
                    down = get(counts[0], od) * get(counts[1], oh)
                    value = value / (load(counts[2], ow, value) * down)
                store(out, to + ow, value, end - to - ow)
                ow += whole
