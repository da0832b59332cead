"""Window pooling, with the lanes across channels, across outputs, or along one window.

Each kernel is compiled apart for a mean (`counts` given), a maximum, and a maximum with `indices`.
`empty` is the vector that changes no result, and `cells` has the integer type of a place.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from roikernels._backends.numba import window_lines
from roikernels._backends.numba.jit import inline, kernel
from roikernels._backends.numba.maxima import beats, greater
from roikernels._backends.numba.memory import (
    LINE,
    compared_type,
    fetch,
    flat,
    get,
    load,
    prefetch,
    store,
)
from roikernels._backends.numba.slabs import lanes_for
from roikernels._backends.numba.vectors import (
    Lanes,
    Vector,
    cast,
    evens,
    lane_numbers,
    lanes_of,
    odds,
    unroll_loops,
    where,
    zeros,
)
from roikernels._backends.numba.window_lines import COMMON_STRIDE, has_short_span, in_blocks
from roikernels._backends.numba.window_rows import (
    Axes,
    PerAxis,
    Rows,
    counts_of,
    item_of,
    rows_of,
    taps_on_input,
    three_axes,
)
from roikernels._backends.threads import run_shared
from roikernels._device import DType, HostArray
from roikernels._geometry.windows import is_whole, most_taps
from roikernels._operators import Window, WindowAxis
from roikernels._types import FLOAT64, INT64, LONG_SUM, sum_type

Counts = PerAxis | None
_AHEAD = 512  # elements that a long read prefetches
_INT32 = np.dtype(np.int32)


@inline
def _absorb(
    best: Vector, place: Vector, value: Vector, cell: Any, counts: Counts, indices: HostArray | None
) -> tuple[Vector, Vector]:
    if counts is not None:
        return best + value, place
    if indices is None:
        return greater(value, best), place
    wins = beats(value, best)
    return where(wins, value, best), where(wins, cell, place)


@kernel
def _across_channels(
    first: int,
    stop: int,
    plan: Rows,
    axes: Axes,
    x: HostArray,
    out: HostArray,
    counts: Counts,
    indices: HostArray | None,
    empty: Lanes,
    cells: Lanes,
    together: int,
    partial: HostArray,
) -> None:
    """A pass over the channels takes `together` columns of a window, and leaves `partial`."""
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
                for done in range(0, columns, together):
                    some = min(together, columns - done)
                    for c in range(0, channels, len(empty)):
                        best = load(partial, c, nothing) if done else nothing
                        place = cast(corner, zeros(cells))
                        for d in range(slices):
                            for h in range(rows):
                                down = d * deep.dilation * tall.length + h * tall.dilation
                                cell = corner + down * wide.length + done * wide.dilation
                                for _ in range(some):
                                    at = base + cell * channels + c
                                    value = fetch(x, at, 1, nothing)
                                    if together == 1:  # each row of the window is one stream
                                        prefetch(x, at + _AHEAD // 2)
                                        prefetch(x, at + _AHEAD // 2 + LINE)
                                    best, place = _absorb(best, place, value, cell, counts, indices)
                                    cell += wide.dilation
                        if done + some < columns:
                            store(partial, c, best)
                            continue
                        if counts is not None:
                            best = best / (
                                get(counts[0], od) * get(counts[1], oh) * get(counts[2], ow)
                            )
                        store(out, to + c, best, end - to - c)
                        if indices is not None:
                            store(indices, to + c, place, end - to - c)


@kernel
def _across_outputs(
    first: int,
    stop: int,
    plan: Rows,
    axes: Axes,
    x: HostArray,
    out: HostArray,
    indices: HostArray,
    empty: Lanes,
    cells: Lanes,
    kernel_size: Lanes,
    stride: Lanes,
) -> None:
    """Maxima with indices. The last two are as long as those sizes on a row, or 0 if uncommon."""
    unroll_loops()
    deep, tall, wide = axes
    nothing, lanes, step = cast(empty[0], zeros(empty)), len(empty), len(stride) or wide.stride
    spacing = lane_numbers(nothing, cells) * step
    for item in range(first, stop):
        volume, od, top, bottom, left, right, end = item_of(plan, item)
        base = volume * deep.length * tall.length * wide.length
        d0, slices = taps_on_input(deep, od)
        for oh in range(top, bottom):
            h0, rows = taps_on_input(tall, oh)
            corner = (d0 * tall.length + h0) * wide.length
            for ow in range(left, right, lanes):
                w0, low, high = ow * step - wide.before, 0, len(kernel_size)
                if not len(kernel_size):  # only the taps that some lane has on the input
                    low = max(-((w0 + (lanes - 1) * step) // wide.dilation), 0)
                    high = min((wide.length - 1 - w0) // wide.dilation + 1, wide.kernel)
                best, place = nothing, cast(-1, spacing)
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
                            # A window of only `nothing` needs a place too.
                            place = where(is_real & (place < 0), columns + row, place)
                            best, place = _absorb(best, place, value, columns + row, None, indices)
                to = ((volume * plan.depth + od) * plan.height + oh) * plan.width + ow
                store(out, to, best, end - to)
                store(indices, to, place, end - to)


@kernel
def _whole_volumes(
    first: int,
    stop: int,
    x: HostArray,
    out: HostArray,
    counts: Counts,
    empty: Lanes,
    cells: int,
) -> None:
    """Global pooling without indices."""
    nothing, lanes = cast(empty[0], zeros(empty)), len(empty)
    whole = (cells - 1) // lanes * lanes
    is_real = lane_numbers(nothing, np.int32) < cells - whole
    for volume in range(first, stop):
        start, best = volume * cells, nothing
        for at in range(start, start + whole, lanes):
            prefetch(x, at + _AHEAD)
            best, _ = _absorb(best, best, load(x, at, nothing), 0, counts, None)
        last = where(is_real, fetch(x, start + whole, 1, nothing), nothing)
        best, _ = _absorb(best, best, last, 0, counts, None)
        best, _ = _merge_lanes(best, best, counts, None)
        if counts is not None:
            best = best / cells
        store(out, volume, best, 1)


@kernel
def _along_window(
    first: int,
    stop: int,
    plan: Rows,
    axes: Axes,
    x: HostArray,
    out: HostArray,
    counts: Counts,
    indices: HostArray | None,
    empty: Lanes,
    cells: Lanes,
) -> None:
    deep, tall, wide = axes
    nothing, lanes = cast(empty[0], zeros(empty)), len(empty)
    numbers = lane_numbers(nothing, cells)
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
                best, place = nothing, cast(corner, numbers)
                for d in range(slices):
                    for h in range(rows):
                        down = d * deep.dilation * tall.length + h * tall.dilation
                        cell = corner + down * wide.length
                        for done in range(0, columns, lanes):
                            value = fetch(x, base + cell, wide.dilation, nothing)
                            if columns - done < lanes:
                                value = where(numbers < columns - done, value, nothing)
                            best, place = _absorb(
                                best, place, value, spacing + cell, counts, indices
                            )
                            cell += lanes * wide.dilation
                best, place = _merge_lanes(best, place, counts, indices)
                if counts is not None:
                    best = best / (get(counts[0], od) * get(counts[1], oh) * get(counts[2], ow))
                to = ((volume * plan.depth + od) * plan.height + oh) * plan.width + ow
                store(out, to, best, 1)
                if indices is not None:
                    store(indices, to, place, 1)


@inline
def _merge_lanes(
    best: Vector, place: Vector, counts: Counts, indices: HostArray | None
) -> tuple[Vector, Vector]:
    """Reduce eight lanes into the first, in pairs, the earlier place first."""
    for _ in range(3):
        a, b, at_a, at_b = (
            evens(best, best),
            odds(best, best),
            evens(place, place),
            odds(place, place),
        )
        if indices is not None:
            swap = at_b < at_a
            a, b = where(swap, b, a), where(swap, a, b)
            at_a, at_b = where(swap, at_b, at_a), where(swap, at_a, at_b)
        best, place = _absorb(a, at_a, b, at_b, counts, indices)
    return best, place


@cache
def _lowest(dtype: DType, lanes: int) -> Lanes:
    return (dtype.type(-np.inf if dtype.kind == "f" else np.iinfo(dtype).min),) * lanes


def forward(
    window: Window, x: HostArray, out: HostArray, indices: HostArray | None, channels_last: bool
) -> None:
    axes = three_axes(window.axes)
    wide, taps = axes[2], math.prod(map(most_taps, axes))
    counts: Any = None
    if window.maximum:
        dtype = compared_type(x.dtype)
    else:
        dtype = FLOAT64 if taps > LONG_SUM else sum_type(x.dtype)
        counts = counts_of(axes, window.count_padding, dtype)

    def empty(lanes: int) -> Lanes:
        return _lowest(dtype, lanes) if window.maximum else lanes_of(dtype, lanes)

    channels, cells = x.shape[1] if channels_last else 1, math.prod(x.shape[2:])
    plan, work = (
        rows_of(out.size, [axis.outputs for axis in axes], channels),
        x.size + out.size * (taps / 4 + 1),
    )
    both: tuple[Any, ...] = flat(x), flat(out)
    places = None if indices is None else flat(indices)
    reach = cells + 32 * (wide.stride + wide.dilation) + wide.before + wide.after
    place_type = _INT32 if reach < 2**30 else INT64

    if channels_last:
        lanes, together = len(lanes_for(dtype, channels)), _columns_together(x, wide, indices)
        arguments = (
            plan,
            axes,
            *both,
            counts,
            places,
            empty(lanes),
            lanes_of(place_type, lanes),
            together,
        )
        return run_shared(
            _across_channels,
            plan.items,
            work,
            *arguments,
            scratch=lambda: (np.empty(channels + lanes, dtype),),
        )
    if indices is None and all(map(is_whole, axes)):
        return run_shared(_whole_volumes, out.size, work, *both, counts, empty(8), cells)
    if has_short_span(wide) and wide.outputs >= 4 and (wide.stride <= 2 or wide.kernel < 8):
        lanes = 16 if dtype.itemsize < 8 else 8
        is_common = wide.kernel in (2, 3) and wide.stride <= 2
        sizes = (
            (0,) * (wide.kernel * is_common),
            (0,) * (wide.stride * (wide.stride <= COMMON_STRIDE)),
        )
        if indices is not None:
            arguments = plan, axes, *both, places, empty(lanes), lanes_of(place_type, lanes), *sizes
            return run_shared(_across_outputs, plan.items, work, *arguments)
        span = (plan.columns - 1) * wide.stride + wide.kernel * wide.dilation
        plan, lines = in_blocks(plan, span, most_taps(axes[0]) * most_taps(axes[1]), empty(lanes))
        arguments = plan, axes, *both, counts, empty(lanes), *sizes
        return run_shared(window_lines.pool, plan.items, work, *arguments, scratch=lines)
    arguments = plan, axes, *both, counts, places, empty(8), lanes_of(place_type, 8)
    return run_shared(_along_window, plan.items, work, *arguments)


def _columns_together(x: HostArray, wide: WindowAxis, indices: HostArray | None) -> int:
    """A prefetcher follows a few streams, each in its own page, and no interleaved ones."""
    pixel_bytes = x.shape[1] * x.itemsize
    is_in_cache = 0 < 2 * wide.stride <= wide.kernel < 8  # from the neighbouring windows
    if indices is not None or pixel_bytes <= 256 or is_in_cache:  # indices need row-major order
        return wide.length
    return 7 if pixel_bytes >= 4096 else 1
