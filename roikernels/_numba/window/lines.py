"""This kernel pools in two passes: down the columns into padded lines, then along those.

    line[oh, w] = reduce over the rows h of window oh of x[h, w]
    out[oh, ow] = reduce over the columns w of window ow of line[oh, w]

The shapes are those of forward.py. A row is W * channels numbers, and the lanes run along it. A
thread owns a block of the written rows and columns. The padding holds what changes no result, so
the second pass needs no masks.

No sum subtracts, which would carry a NaN out of its window. Instead tall windows that all cross one
row share the reductions up to it and on from it, and wide ones are pieced together from spans of
1, 4, 16 ... columns.
"""

from typing import NamedTuple

from roikernels._core.device import HostArray
from roikernels._numba.jit import inline, kernel
from roikernels._numba.simd.memory import (
    assign,
    fetch,
    get,
    line_start,
    load,
    load_every,
    store,
)
from roikernels._numba.simd.vectors import (
    Lanes,
    Vector,
    cast,
    filled,
    lane_numbers,
    width,
)
from roikernels._numba.window.rows import (
    Axes,
    Blocks,
    PerAxis,
    Strides,
    combine,
    item_of,
    quotient,
    taps_on_input,
    volume_start,
)

RADIX = 4  # One pass joins this many spans.
_ROWS_AT_ONCE = 8


class Lines(NamedTuple):
    """This lays out the second pass, whose stages each reduce some offsets all along a line.

    All but the last write their results one line further back, over lines that are done with.
    """

    pitch: int
    # Each row has a stage's shortfall from the line's end, its taps, and their offsets.
    stages: HostArray
    picks: HostArray  # These positions, if any, are gathered for the last stage.
    step: int  # The last stage's lanes are 1 to 4 apart, or 0 if they hold one output's channels.
    shares_rows: bool  # If set, every window of a block starts before the first one ends.


@inline
def _take_rows(
    x: HostArray,
    at: int,
    step: int,
    rows: int,
    data: HostArray,
    to: int,
    carried: int,
    count: int,
    like: Vector,
    counts: PerAxis | None,
) -> None:
    """Reduce some rows of `count` elements, and any `carried` line, into a line."""
    n, lanes = 0, width(like)
    inside = min(count, x.size - lanes + 1 - max(at, at + (rows - 1) * step))
    while n < inside:
        value = load(x, at + n, like)
        if rows > 1:
            value = combine(value, load(x, at + step + n, like), counts)
            if rows > 2:
                value = combine(value, load(x, at + 2 * step + n, like), counts)
                row, place = 3, at + 3 * step + n
                while row < rows:
                    value = combine(value, load(x, place, like), counts)
                    row, place = row + 1, place + step
        if carried >= 0:
            value = combine(load(data, carried + n, like), value, counts)
        store(data, to + n, value)
        n += lanes
    while n < count:  # These vectors would pass the end of the array.
        value, row = like, 0
        while row < rows:
            cells = fetch(x, at + row * step + n, 1, like)
            value, row = combine(value, cells, counts) if row else cells, row + 1
        if carried >= 0:
            value = combine(load(data, carried + n, like), value, counts)
        store(data, to + n, value)
        n += lanes


@inline
def _stage_of(lines: Lines, stage: int) -> tuple[int, int, int, int, int]:
    """Return a stage's number of taps, where their offsets are, and the first three of those."""
    stages, at = lines.stages, stage * lines.stages.shape[1] + 2
    return get(stages, at - 1), at, get(stages, at), get(stages, at + 1), get(stages, at + 2)


@inline
def _fold(
    data: HostArray,
    at: int,
    lines: Lines,
    stage: tuple[int, ...],
    step: tuple[int, ...],
    like: Vector,
    counts: PerAxis | None,
) -> Vector:
    """Reduce one window in each lane. The lanes are `len(step)` apart."""
    taps, offsets, first, second, third = stage
    value = load_every(data, at + first, step, like)
    if taps > 1:
        value = combine(value, load_every(data, at + second, step, like), counts)
        if taps > 2:
            value, tap = combine(value, load_every(data, at + third, step, like), counts), 3
            while tap < taps:
                cells = load_every(data, at + get(lines.stages, offsets + tap), step, like)
                value, tap = combine(value, cells, counts), tap + 1
    return value


@kernel
def pool(
    first: int,
    stop: int,
    plan: Blocks,
    axes: Axes,
    strides: Strides,
    lines: Lines,
    counts: PerAxis | None,
    empty: float,
    last_type: Lanes,
    apart: Lanes,
    x: HostArray,
    out: HostArray,
    data: HostArray,
) -> None:
    """Pool each block. If the lanes span outputs, `counts[2]` repeats for every channel.

    The lines have the type of `empty`, and the last stage that of `last_type`. `apart` is as long
    as any `lines.step` over 1.
    """
    deep, tall, wide = axes
    nothing = filled(empty)
    last_like = lane_numbers(nothing, last_type)
    lanes, channels, pitch = width(nothing), plan.channels, lines.pitch
    earlier, row_step = len(lines.stages) - 1, strides.row * tall.dilation
    first_line = line_start(data) + lanes + earlier * pitch
    for item in range(first, stop):
        volume, od, top, bottom, left, right, end = item_of(plan, item)
        # This is the first column of a line, padding included.
        origin = left * wide.stride - wide.before
        columns = (right - left - 1) * wide.stride + (wide.kernel - 1) * wide.dilation + 1
        if not wide.kernel:
            origin = quotient(left * wide.length, wide.outputs)
            columns = quotient(right * wide.length - 1, wide.outputs) + 1 - origin
        before, rows = max(-origin, 0) * channels, bottom - top
        cells = min(wide.length - origin, columns) * channels - before
        # This and all that follow count from a line's first cell.
        extent = columns * channels - before
        start = first_line + (before + lanes - 1 & -lanes)
        d0, slices = taps_on_input(deep, od)
        corner = volume_start(strides, volume) + d0 * strides.slice + max(origin, 0) * channels

        # Shared rows go up from the first window's end, and then down from it in a spare line.
        shared = edge = min(top * tall.stride - tall.before + tall.kernel, tall.length)
        spare = start + rows * pitch
        for number in range(2 * rows - 1 if lines.shares_rows else rows):
            own = abs(rows - 1 - number) if lines.shares_rows else number
            h, count = taps_on_input(tall, top + own)
            line = to = start + own * pitch
            carried = -1
            if number >= rows:
                to, carried = spare, spare if own > 1 else -1
                h, count, shared = shared, h + count - shared, h + count
            elif lines.shares_rows:
                carried, count, edge = to + pitch if number else -1, edge - h, h
            n = 0
            while n < cells and not count:
                store(data, to + n, nothing if carried < 0 else load(data, carried + n, nothing))
                n += lanes
            d = done = 0
            while d < slices and count:
                at = corner + d * deep.dilation * strides.slice + h * strides.row + done * row_step
                some = min(count - done, _ROWS_AT_ONCE)
                _take_rows(x, at, row_step, some, data, to, carried, cells, nothing, counts)
                carried, done = to, done + some
                if done == count:
                    d, done = d + 1, 0
            n = 0
            while n < cells and number >= rows:
                value = load(data, spare + n, nothing)
                store(data, line + n, combine(load(data, line + n, value), value, counts))
                n += lanes
            n = 0
            while n < before:
                n += lanes
                store(data, line - n, nothing)
            n = cells
            while n < extent:
                store(data, line + n, nothing)
                n += lanes

        row = ((volume * plan.depth + od) * plan.height + top) * plan.width * channels
        for oh in range(top, bottom):
            line, number = start + (oh - top) * pitch - before, 0
            stage = _stage_of(lines, number)
            while number < earlier:
                n, last = line, line + before + extent - get(lines.stages, stage[1] - 2)
                number += 1
                while n < last:
                    value = _fold(data, n, lines, stage, (0,), nothing, counts)
                    store(data, n - number * pitch, value)
                    n += lanes
                stage = _stage_of(lines, number)
            n, at = 0, line - earlier * pitch
            while n < min(len(lines.picks), (right - left) * channels):
                assign(data, at + n, get(data, at + get(lines.picks, n)))
                n += 1
            n, last = left * channels, right * channels
            room = end - row if plan.columns == plan.width else last
            if counts is not None:
                down = get(counts[0], od) * get(counts[1], oh)
            while n < last and lines.step:
                if lines.step == 1:
                    whole = _fold(data, line, lines, stage, (0,), last_like, counts)
                else:
                    whole = _fold(data, line, lines, stage, apart, last_like, counts)
                if counts is None:
                    store(out, row + n, whole, room - n)
                else:
                    sums = cast(whole, lane_numbers(whole, counts[2]))
                    store(out, row + n, sums / (load(counts[2], n, sums) * down), room - n)
                line, n = line + lanes * lines.step, n + lanes
            ow = left
            while n < last:
                column = ow * wide.stride - wide.before
                if not wide.kernel:
                    column, taps = taps_on_input(wide, ow)
                    stage = taps, stage[1], stage[2], stage[3], stage[4]
                at, end_of_pixel = line + (column - origin) * channels - n, n + channels
                while n < end_of_pixel:
                    whole = _fold(data, at + n, lines, stage, (0,), last_like, counts)
                    if counts is None:
                        store(out, row + n, whole, room - n)
                    else:
                        sums = cast(whole, lane_numbers(whole, counts[2]))
                        store(out, row + n, sums / (get(counts[2], ow) * down), room - n)
                    n += lanes
                n, ow = end_of_pixel, ow + 1
            row += plan.width * channels
