"""out[o] = the maximum of x over the cells of window o, or their sum over its divisor.

`x` is (volumes, D, H, W, channels) and `out` (volumes, OD, OH, OW, channels), where channels-first
arrays have one channel. A thread owns some rows of `out`. The lanes run across channels, across
outputs, or along one window. These kernels find indices, and take the windows that lines.py leaves.

Each is compiled apart for a mean (`counts` given), a maximum, and a maximum with `indices`. `empty`
changes no result, and `index_lanes` has the integer type of an argmax.
"""

from typing import Any

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.types import LONG_SUM
from roikernels._numba.jit import inline, kernel
from roikernels._numba.simd.maxima import beats, greatest
from roikernels._numba.simd.memory import assign, fetch, get, load, prefetch, store
from roikernels._numba.simd.vectors import (
    Lanes,
    Vector,
    cast,
    evens,
    filled,
    lane_numbers,
    odds,
    total,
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

Counts = PerAxis | None
_AHEAD_IN_ROW = 192  # Several rows are read at once, so each is prefetched only this far ahead.


@inline
def _absorb(
    best: Vector,
    argmax: Vector,
    value: Vector,
    cell: Any,
    counts: Counts,
    indices: HostArray | None,
) -> tuple[Vector, Vector]:
    """Take one more cell into a sum or a maximum, and into its argmax if `indices` are wanted."""
    if indices is None:
        return combine(best, value, counts), argmax
    wins = beats(value, best)
    return where(wins, value, best), where(wins, cell, argmax)


@kernel
def across_channels(
    first: int,
    stop: int,
    plan: Blocks,
    axes: Axes,
    counts: Counts,
    empty: Lanes,
    index_lanes: Lanes,
    kernel_rows: Lanes,
    kernel_columns: Lanes,
    x: HostArray,
    out: HostArray,
    indices: HostArray | None,
) -> None:
    """Pool channels-last windows, with a channel in each lane.

    A window of `len(kernel_rows)` by `len(kernel_columns)` cells takes a tight, unrolled loop. Its
    loads jump between pixels, so it prefetches each row in the order of memory.
    """
    unroll_loops()
    deep, tall, wide = axes
    nothing, channels = cast(empty[0], zeros(empty)), plan.channels
    for item in range(first, stop):
        volume, od, top, bottom, left, right, end = item_of(plan, item)
        base = volume * deep.length * tall.length * wide.length * channels
        d0, slices = taps_on_input(deep, od)
        for oh in range(top, bottom):
            h0, rows = taps_on_input(tall, oh)
            for ow in range(left, right):
                w0, columns = taps_on_input(wide, ow)
                corner = (d0 * tall.length + h0) * wide.length + w0
                to = (((volume * plan.depth + od) * plan.height + oh) * plan.width + ow) * channels
                if counts is not None:
                    divisor = get(counts[0], od) * get(counts[1], oh) * get(counts[2], ow)
                at, done = base + corner * channels, 0
                is_unrolled = rows == len(kernel_rows) and columns == len(kernel_columns)
                while is_unrolled and done + len(empty) <= channels:
                    for tap in range(len(kernel_rows) * len(kernel_columns)):
                        h, w = tap // len(kernel_columns), tap % len(kernel_columns)
                        along = done * len(kernel_columns) + w * len(empty) + _AHEAD_IN_ROW
                        prefetch(x, at + h * wide.length * channels + along)
                    best = load(x, at + done, nothing)
                    for tap in range(1, len(kernel_rows) * len(kernel_columns)):
                        h, w = tap // len(kernel_columns), tap % len(kernel_columns)
                        value = load(x, at + (h * wide.length + w) * channels + done, nothing)
                        best = combine(best, value, counts)
                    if counts is not None:
                        best = best / divisor
                    store(out, to + done, best)
                    done += len(empty)
                for c in range(done, channels, len(empty)):
                    best, argmax = nothing, cast(corner, zeros(index_lanes))
                    for d in range(slices):
                        for h in range(rows):
                            down = d * deep.dilation * tall.length + h * tall.dilation
                            cell = corner + down * wide.length
                            for _ in range(columns):
                                value = fetch(x, base + cell * channels + c, 1, nothing)
                                best, argmax = _absorb(best, argmax, value, cell, counts, indices)
                                cell += wide.dilation
                    if counts is not None:
                        best = best / divisor
                    store(out, to + c, best, end - to - c)
                    if indices is not None:
                        store(indices, to + c, argmax, end - to - c)


@kernel
def across_outputs(
    first: int,
    stop: int,
    plan: Blocks,
    axes: Axes,
    empty: Lanes,
    index_lanes: Lanes,
    kernel_size: Lanes,
    stride: Lanes,
    x: HostArray,
    out: HostArray,
    indices: HostArray,
) -> None:
    """Find maxima and their indices, with an output in each lane.

    `kernel_size` and `stride` are as long as those sizes along a row, or empty if they are
    uncommon.
    """
    unroll_loops()
    deep, tall, wide = axes
    nothing, lanes, step = cast(empty[0], zeros(empty)), len(empty), len(stride) or wide.stride
    spacing = lane_numbers(nothing, index_lanes) * step
    for item in range(first, stop):
        volume, od, top, bottom, left, right, end = item_of(plan, item)
        base = volume * deep.length * tall.length * wide.length
        d0, slices = taps_on_input(deep, od)
        for oh in range(top, bottom):
            h0, rows = taps_on_input(tall, oh)
            corner = (d0 * tall.length + h0) * wide.length
            for ow in range(left, right, lanes):
                w0, low, high = ow * step - wide.before, 0, len(kernel_size)
                if not len(kernel_size):  # Take only the taps that some lane has on the input.
                    low = max(-((w0 + (lanes - 1) * step) // wide.dilation), 0)
                    high = min((wide.length - 1 - w0) // wide.dilation + 1, wide.kernel)
                best, argmax = nothing, cast(-1, spacing)
                for d in range(slices):
                    for h in range(rows):
                        down = d * deep.dilation * tall.length + h * tall.dilation
                        row = corner + down * wide.length
                        for tap in range(low, high):
                            column = w0 + tap * wide.dilation
                            at = base + row + column
                            if len(stride) == 2:
                                value = evens(fetch(x, at, 1, best), fetch(x, at + lanes, 1, best))
                            else:
                                value = fetch(x, at, step, best)
                            columns = spacing + column
                            is_real = (columns >= 0) & (columns < wide.length)
                            value = where(is_real, value, nothing)
                            # A window of only `nothing` needs an argmax too.
                            argmax = where(is_real & (argmax < 0), columns + row, argmax)
                            best, argmax = _absorb(
                                best, argmax, value, columns + row, None, indices
                            )
                to = ((volume * plan.depth + od) * plan.height + oh) * plan.width + ow
                store(out, to, best, end - to)
                store(indices, to, argmax, end - to)


@kernel
def whole_volumes(
    first: int,
    stop: int,
    strides: Strides,
    rows: int,
    columns: int,
    counts: Counts,
    empty: float,
    x: HostArray,
    out: HostArray,
) -> None:
    """Pool whole planes, without indices. A long row is summed in pieces."""
    nothing = filled(empty)
    lanes = width(nothing)
    whole = (columns - 1) // lanes * lanes
    is_real = lane_numbers(nothing, np.int32) < columns - whole
    for volume in range(first, stop):
        start, best = volume_start(strides, volume), nothing
        for _ in range(rows):
            last = where(is_real, fetch(x, start + whole, 1, nothing), nothing)
            at = start
            while at < start + whole:
                piece, end = nothing, min(at + LONG_SUM * lanes, start + whole)
                while at < end:
                    prefetch(x, at + AHEAD)
                    value, at = load(x, at, nothing), at + lanes
                    piece = combine(piece, value, counts)
                last = combine(last, piece, counts)
            best, start = combine(best, last, counts), start + strides.row
        if counts is None:
            assign(out, volume, greatest(best))
        else:
            assign(out, volume, total(best) / get(counts[2], 0))


@kernel
def along_window(
    first: int,
    stop: int,
    plan: Blocks,
    axes: Axes,
    counts: Counts,
    empty: Lanes,
    index_lanes: Lanes,
    x: HostArray,
    out: HostArray,
    indices: HostArray | None,
) -> None:
    """Pool one window at a time, with its cells in the lanes."""
    deep, tall, wide = axes
    nothing, lanes = cast(empty[0], zeros(empty)), len(empty)
    numbers = lane_numbers(nothing, index_lanes)
    spacing = numbers * wide.dilation
    for item in range(first, stop):
        volume, od, top, bottom, left, right, _ = item_of(plan, item)
        base = volume * deep.length * tall.length * wide.length
        d0, slices = taps_on_input(deep, od)
        for oh in range(top, bottom):
            h0, rows = taps_on_input(tall, oh)
            for ow in range(left, right):
                w0, columns = taps_on_input(wide, ow)
                corner = (d0 * tall.length + h0) * wide.length + w0
                best, argmax = nothing, cast(corner, numbers)
                for d in range(slices):
                    for h in range(rows):
                        down = d * deep.dilation * tall.length + h * tall.dilation
                        cell = corner + down * wide.length
                        for done in range(0, columns, lanes):
                            value = fetch(x, base + cell, wide.dilation, nothing)
                            if columns - done < lanes:
                                value = where(numbers < columns - done, value, nothing)
                            best, argmax = _absorb(
                                best, argmax, value, spacing + cell, counts, indices
                            )
                            cell += lanes * wide.dilation
                best, argmax = _merge_lanes(best, argmax, counts, indices)
                if counts is not None:
                    best = best / (get(counts[0], od) * get(counts[1], oh) * get(counts[2], ow))
                to = ((volume * plan.depth + od) * plan.height + oh) * plan.width + ow
                store(out, to, best, 1)
                if indices is not None:
                    store(indices, to, argmax, 1)


@inline
def _merge_lanes(
    best: Vector, argmax: Vector, counts: Counts, indices: HostArray | None
) -> tuple[Vector, Vector]:
    """Reduce eight lanes into the first, in pairs, the earlier cell first."""
    for _ in range(3):
        a, b = evens(best, best), odds(best, best)
        at_a, at_b = evens(argmax, argmax), odds(argmax, argmax)
        if indices is not None:
            swap = at_b < at_a
            a, b = where(swap, b, a), where(swap, a, b)
            at_a, at_b = where(swap, at_b, at_a), where(swap, at_a, at_b)
        best, argmax = _absorb(a, at_a, b, at_b, counts, indices)
    return best, argmax
