"""Window pooling, with the lanes across channels, across outputs, or along one window.

Each kernel is compiled apart for a mean (`counts` given), a maximum, and a maximum with `indices`.
`empty` is the vector that changes no result, and `cells` has the integer type of a place.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from roikernels._backends.numba.jit import inline, kernel
from roikernels._backends.numba.maxima import beats, greater
from roikernels._backends.numba.memory import compared_type, fetch, flat, get, store
from roikernels._backends.numba.slabs import lanes_for
from roikernels._backends.numba.vectors import (
    Lanes,
    Vector,
    at_least,
    cast,
    evens,
    lane_numbers,
    lanes_of,
    odds,
    where,
    zeros,
)
from roikernels._backends.numba.window_rows import (
    Axes,
    Rows,
    item_of,
    rows_of,
    taps_on_input,
    three_axes,
)
from roikernels._backends.threads import run_shared
from roikernels._device import DType, HostArray
from roikernels._geometry.windows import divisors, most_taps
from roikernels._operators import Window
from roikernels._types import FLOAT64, INT64, LONG_SUM, sum_type

Counts = tuple[HostArray, HostArray, HostArray] | None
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
) -> None:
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
                for c in range(0, channels, len(empty)):
                    best, place = nothing, cast(corner, zeros(cells))
                    for d in range(slices):
                        for h in range(rows):
                            down = d * deep.dilation * tall.length + h * tall.dilation
                            cell = corner + down * wide.length
                            for _ in range(columns):
                                value = fetch(x, base + cell * channels + c, 1, nothing)
                                best, place = _absorb(best, place, value, cell, counts, indices)
                                cell += wide.dilation
                    if counts is not None:
                        best = best / (get(counts[0], od) * get(counts[1], oh) * get(counts[2], ow))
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
    counts: Counts,
    indices: HostArray | None,
    empty: Lanes,
    cells: Lanes,
    kernel_size: Lanes,
    stride: Lanes,
) -> None:
    """The lengths of the last two are those sizes along the rows, or 0 if they are uncommon."""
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
                            if indices is not None:  # a window of only `nothing` needs a place too
                                place = where(is_real & (place < 0), columns + row, place)
                            best, place = _absorb(
                                best, place, value, columns + row, counts, indices
                            )
                if counts is not None:
                    across = at_least(fetch(counts[2], ow, 1, best), 1)
                    best = best / (across * (get(counts[0], od) * get(counts[1], oh)))
                to = ((volume * plan.depth + od) * plan.height + oh) * plan.width + ow
                store(out, to, best, end - to)
                if indices is not None:
                    store(indices, to, place, end - to)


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
        counts = tuple([divisors(axis, window.count_padding).astype(dtype) for axis in axes])

    run: Any
    sizes: tuple[Lanes, ...] = ()
    if channels_last:
        run, lanes = _across_channels, len(lanes_for(dtype, x.shape[1]))
    elif wide.kernel and wide.outputs >= 4 and (wide.stride <= 2 or wide.kernel < 8):
        run, lanes = _across_outputs, 16 if dtype.itemsize < 8 else 8
        is_common = wide.kernel in (2, 3) and wide.stride <= 2
        sizes = (0,) * (wide.kernel * is_common), (0,) * (wide.stride * (wide.stride <= 2))
    else:
        run, lanes = _along_window, 8
    reach = math.prod(x.shape[2:]) + 32 * (wide.stride + wide.dilation) + wide.before + wide.after
    plan = rows_of(out.size, [axis.outputs for axis in axes], x.shape[1] if channels_last else 1)
    run_shared(
        run,
        plan.items,
        x.size + out.size * (taps / 4 + 1),
        plan,
        axes,
        flat(x),
        flat(out),
        counts,
        None if indices is None else flat(indices),
        _lowest(dtype, lanes) if window.maximum else lanes_of(dtype, lanes),
        lanes_of(_INT32 if reach < 2**30 else INT64, lanes),
        *sizes,
    )
