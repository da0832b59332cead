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
from roikernels._numba.jit import inline, kernel
from roikernels._numba.private import cgutils
from roikernels._numba.simd.memory import LINE, fetch, get, load, prefetch, store
from roikernels._numba.simd.vectors import (
    Lanes,
    Vector,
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
def _taps(stretch: Any, kernel_columns: Any, stride: Any, like: Any) -> Any:
    """Return a vector for each tap, which holds that cell of every window in a stretch."""
    cells, last = range(0, like.lanes * len(stride), len(stride)), stretch.lanes - 1

    def emit(context: Any, builder: Any, line: Any, *_: Any) -> Any:
        orders = [[min(cell + tap, last) for cell in cells] for tap in range(len(kernel_columns))]
        taps = [shuffle(builder, line, line, order) for order in orders]
        return cgutils.pack_array(builder, taps)

    return types.UniTuple(like, len(kernel_columns)), emit


@inline
def _prefetch(x: HostArray, at: int, stretch: Vector) -> None:
    unroll_loops()
    for n in range(0, width(stretch), LINE):
        prefetch(x, at + AHEAD + n)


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
    kernel_rows: Lanes,
    kernel_columns: Lanes,
    stride: Lanes,
    x: HostArray,
    out: HostArray,
) -> None:
    """Pool each block. The four tuples of lanes are as long as those sizes."""
    unroll_loops()
    deep, tall, wide = axes
    like, nothing = filled(empty), cast(empty, zeros(stretch))
    numbers, step = lane_numbers(nothing, np.uint32), tall.dilation * strides.row
    whole = min((width(nothing) - len(kernel_columns)) // len(stride) + 1, width(like))
    for item in range(first, stop):
        volume, od, top, bottom, left, right, end = item_of(plan, item)
        d0, slices = taps_on_input(deep, od)
        corner = volume_start(strides, volume) + d0 * strides.slice
        for oh in range(top, bottom):
            h0, rows = taps_on_input(tall, oh)
            to = ((volume * plan.depth + od) * plan.height + oh) * plan.width
            row, ow = corner + h0 * strides.row - wide.before, left
            # Most rows take an unrolled loop, whose loads need no test for the ends of the array.
            lowest = row + min((rows - 1) * step, 0) + left * len(stride)
            highest = row + max((rows - 1) * step, 0) + right * len(stride) + width(nothing)
            is_usual = (
                slices == 1 and rows == len(kernel_rows) and lowest >= 0 and highest <= x.size
            )
            if counts is not None:
                down = get(counts[0], od) * get(counts[1], oh)
            while ow < right:
                at, line, d = row + ow * len(stride), nothing, 0
                if is_usual:
                    line, d = load(x, at, nothing), slices
                    for h in range(1, len(kernel_rows)):
                        line = combine(line, load(x, at + h * step, nothing), counts)
                    for h in range(min(len(stride), len(kernel_rows))):
                        _prefetch(x, at + (len(kernel_rows) - 1 - h) * step, nothing)
                while d < slices:
                    h = 0
                    while h < rows:
                        _prefetch(x, at + h * step, nothing)
                        cells = fetch(x, at + h * step, 1, nothing)
                        line, h = combine(line, cells, counts) if h or d else cells, h + 1
                    at, d = at + deep.dilation * strides.slice, d + 1
                line = where(
                    numbers + (ow * len(stride) - wide.before) < wide.length, line, nothing
                )
                taps = _taps(line, kernel_columns, stride, like)
                value = taps[0]
                for tap in range(1, len(kernel_columns)):
                    value = combine(value, taps[tap], counts)
                if counts is not None:
                    value = value / (load(counts[2], ow, value) * down)
                store(out, to + ow, value, end - to - ow)
                ow += whole
