"""This kernel computes what sampling.py does for boxes that shrink, one axis after the other.

A pixel's samples along an axis are merged into taps, one for each pixel of the picture that they
weigh. Eight rows of a crop are made together. Each first sums its rows of the picture, with
adjacent elements in the lanes. Those eight sums are transposed, so that a tap across them is one
vector of rows and channels, and the result is transposed back. So the work follows the region's
pixels, and no step gathers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from roikernels._core.device import DType, HostArray
from roikernels._core.types import BOOL, INT64
from roikernels._numba.crop.pixels import LANES, MOST_TOGETHER, STRETCH, write_stretch
from roikernels._numba.crop.sampling import Layout, plan_layout
from roikernels._numba.grids import EACH_U, EACH_V, GRID, IMAGE, ROW_LENGTH
from roikernels._numba.jit import as_int64, inline, kernel, routine
from roikernels._numba.simd.memory import (
    BLOCK,
    LINE,
    assign,
    fetch,
    get,
    line_start,
    load,
    prefetch,
    store,
    transpose_block,
)
from roikernels._numba.simd.vectors import Lanes, Vector, at_most, fma, lanes_of, width, zeros

_WINDOW = 384  # This many elements of a row are summed at a time, so they stay in the L1 cache.
_RUN = 64  # They are read this many at a time.
_FARTHEST_APART = 8  # Pixels that are further apart in memory are read one element at a time.
_SHORT_SUM = 64  # Longer sums are added in blocks, so that they do not drift.

# The scratch holds a plane of the samples off the picture, a window's rows, the same transposed,
# the transposed sums of the crop's columns, and then the planes of each of the eight rows.
_ROWS = STRETCH
_COLUMNS = _ROWS + BLOCK * _WINDOW
_SUMS = _COLUMNS + BLOCK * _WINDOW
_PLANES = _SUMS + BLOCK * MOST_TOGETHER * STRETCH

# An axis has the first sample's position, the step to the next, the samples per pixel, the length
# of the picture, and the margin beyond its edge pixels.
Axis = tuple[float, float, int, int, float]


def _choose_reads(channels: Sequence[int], steps: list[int], dtype: DType) -> tuple[Any, ...]:
    """Return what sampling.py's `_choose_reads` does. Adjacent channels are summed together."""
    offsets = [channel * steps[3] for channel in channels]
    groups = sorted(set(offsets))
    span = groups[-1] + 1 - groups[0]
    if span <= MOST_TOGETHER and abs(steps[2]) <= _FARTHEST_APART:
        return groups[:1], [offset - groups[0] for offset in offsets], (0,) * span, (0, 0)
    return groups, np.searchsorted(groups, offsets).tolist(), (0,), (0, 0)


def plan_upright(*given: Any) -> tuple[tuple[Any, ...], Callable[[], tuple[Any, ...]], int]:
    """Do for `sample_upright` what `plan_sampling` does for `sample_warped`."""
    layout, groups, planes, norms, pixel, interleaved = plan_layout(_choose_reads, *given)
    x, real, ceiling = Layout(*layout), norms.dtype, 1 if given[2] == BOOL else None
    # Three channels take the lanes of four, since LLVM moves a vector of 24 piece by piece.
    lanes = (
        lanes_of(real, BLOCK * (len(pixel) + (len(pixel) == 3))),
        lanes_of(real, _RUN),
        lanes_of(real, LANES),
    )
    # Two neighbouring pixels of a crop share at most two of the picture's.
    taps = x.height + x.width + 4 * (BLOCK + STRETCH)
    room = _PLANES + BLOCK * (x.planes * STRETCH + LINE) + LINE
    return (
        (layout, groups, planes, norms, interleaved, *lanes, ceiling),
        lambda: (np.empty(taps, INT64), np.empty(taps, real), np.zeros(room, real)),
        x.planes,
    )


@inline
def _axis_of(scale: float, shift: float, each: int, side: int, margin: float) -> Axis:
    """Return the samples along an axis, counted from its far end if the box is mirrored."""
    step = scale / each
    origin = shift + (step - scale) / 2
    return side - 1 - origin if scale < 0 else origin, abs(step), each, side, margin


@inline
def _add_tap(pixels: HostArray, weights: HostArray, tap: int, pixel: int, weight: float) -> int:
    """Append a tap unless it has no weight, which keeps out a NaN, and return the next place."""
    assign(pixels, tap, pixel)
    assign(weights, tap, weight)
    return tap + (weight > 0)


@routine
def _merge_taps(
    axis: Axis, first: int, count: int, pixels: HostArray, weights: HostArray, at: int
) -> int:
    """List the taps of `count` pixels of a crop from `first`, and return where the list ends.

    For the j-th, `pixels[at + j]` is the place of its first tap, and `weights[at + j]` counts its
    samples off the picture. The taps follow those entries.
    """
    (origin, step, each, side, margin), tap = axis, at + count + 1
    for j in range(count):
        assign(pixels, at + j, tap)
        pixel, lower, upper, off = as_int64(0), 0.0, 0.0, each
        for sample in range((first + j) * each, (first + j + 1) * each):
            position = origin + sample * step
            if -margin <= position <= side - 1 + margin:
                position = min(max(position, 0.0), side - 1.0)
                below = as_int64(position)
                if below > pixel + 1:
                    tap = _add_tap(pixels, weights, tap, pixel, lower)
                    pixel, lower, upper = pixel + 1, upper, 0.0
                if below > pixel:
                    tap = _add_tap(pixels, weights, tap, pixel, lower)
                    pixel, lower, upper = below, upper, 0.0
                share = position - below
                lower, upper, off = lower + (1 - share), upper + share, off - 1
        tap = _add_tap(pixels, weights, tap, pixel, lower)
        tap = _add_tap(pixels, weights, tap, pixel + 1, upper)
        assign(weights, at + j, off)
    assign(pixels, at + count, tap)
    return tap


@inline
def _sum_rows(
    data: HostArray,
    run: tuple[int, int, int, int],
    pixels: HostArray,
    weights: HostArray,
    at: int,
    scratch: HostArray,
    to: int,
    zero: Vector,
    ceiling: int | None,
) -> None:
    """Sum the rows of the picture that the crop's row listed at `at` weighs, into `scratch[to:]`.

    `run` is the first element of row 0, the step to the next row, and to the next element, and the
    number of elements. No element counts for more than `ceiling`.
    """
    (start, per_row, step, length), n = run, 0
    first, stop = get(pixels, at), get(pixels, at + 1)
    while n < length:
        total, tap = zero, first
        while tap < stop:
            part, end = zero, min(tap + _SHORT_SUM, stop)
            while tap < end:
                address = start + get(pixels, tap) * per_row + n * step
                prefetch(data, address + _WINDOW)
                values = fetch(data, address, step, zero)
                if ceiling is not None:
                    values = at_most(values, ceiling)
                part, tap = fma(values, get(weights, tap), part), tap + 1
            total = total + part
        store(scratch, to + n, total)
        n += _RUN


@inline
def _sum_tile(
    data: HostArray,
    place: tuple[int, int, int, int],
    tile: tuple[int, int, int],
    pixels: HostArray,
    weights: HostArray,
    scratch: HostArray,
    zeros_of: tuple[Vector, Vector],
    ceiling: int | None,
) -> None:
    """Write a vector of sums for each column of a tile, which holds its rows and some channels.

    `place` is the first channel of the picture's first pixel, the steps to the next row and pixel,
    and the number of channels. `tile` is its rows, its columns, and the end of the columns' taps.
    """
    (corner, per_row, per_pixel, span), (rows, count, end) = place, tile
    (zero, run_zero), base = zeros_of, line_start(scratch)
    # A window's elements are `step` apart in the picture, and its pixels `apart` in the window.
    step, apart = (1, per_pixel) if abs(per_pixel) <= _FARTHEST_APART else (per_pixel, 1)
    window = (_WINDOW - span) // max(abs(apart), 1)
    j, tap, total = 0, count + 1, zero
    while j < count:
        # The next column's taps can start one pixel before this one's last.
        low = max(get(pixels, tap) - 1, 0) if tap < end else 0
        high = min(low + window, get(pixels, end - 1) + 1)
        length = (high - low - 1) * abs(apart) + span if tap < end else 0
        lowest = low if apart > 0 else high - 1
        run = corner + lowest * per_pixel, per_row, step, length
        for i in range(rows):
            to = base + _ROWS + i * _WINDOW
            _sum_rows(data, run, pixels, weights, end + i, scratch, to, run_zero, ceiling)
        for n in range(0, length, BLOCK):
            to = base + _COLUMNS + n * BLOCK
            transpose_block(scratch, base + _ROWS + n, _WINDOW, scratch, to, BLOCK)

        columns = base + _COLUMNS - lowest * apart * BLOCK
        while j < count:
            part, last = zero, get(pixels, j + 1)
            while tap < last and get(pixels, tap) < high:
                own = load(scratch, columns + get(pixels, tap) * apart * BLOCK, zero)
                part, tap = fma(own, get(weights, tap), part), tap + 1
            total = total + part
            if tap < last:  # This column goes on in the next window.
                break
            store(scratch, base + _SUMS + j * width(zero), total)
            j, total = j + 1, zero


@kernel
def sample_upright(
    first: int,
    stop: int,
    data: HostArray,
    out: HostArray,
    matrices: HostArray,
    grids: HostArray,
    margin: float,
    layout: tuple[int, ...],
    groups: HostArray,
    planes: HostArray,
    norms: HostArray,
    interleaved: Lanes,
    tap_lanes: Lanes,
    run_lanes: Lanes,
    plane_lanes: Lanes,
    ceiling: int | None,
    pixels: HostArray,
    weights: HostArray,
    scratch: HostArray,
) -> None:
    """Write the rows of crops from `first` to `stop`, as `sample_warped` does.

    `pixels` and `weights` list the taps of a stretch of columns, and then those of a tile's rows.
    The three tuples of lanes give the vectors of a tap, of a run along a row, and of a plane.
    """
    x, base, zeros_of = Layout(*layout), line_start(scratch), (zeros(tap_lanes), zeros(run_lanes))
    span, each_sum, room = x.planes // len(groups), len(tap_lanes), x.planes * STRETCH + LINE
    while first < stop:
        k, top = divmod(first, x.rows)
        bottom, at, used = min(top + stop - first, x.rows), 9 * k, get(grids, GRID * k + ROW_LENGTH)
        each_v, each_u = get(grids, GRID * k + EACH_V), get(grids, GRID * k + EACH_U)
        if each_v * each_u <= 1:  # bilinear.py is quicker at these.
            first += bottom - top
            continue
        across = _axis_of(get(matrices, at), get(matrices, at + 2), each_u, x.width, margin)
        down = _axis_of(get(matrices, at + 4), get(matrices, at + 5), each_v, x.height, margin)
        corner = x.origin + get(grids, GRID * k + IMAGE) * x.per_image
        per_pixel, per_row = x.per_pixel, x.per_row
        if get(matrices, at) < 0:
            corner, per_pixel = corner + (x.width - 1) * per_pixel, -per_pixel
        if get(matrices, at + 4) < 0:
            corner, per_row = corner + (x.height - 1) * per_row, -per_row

        for start in range(0, x.columns, STRETCH):
            count = min(max(used - start, 0), STRETCH)
            end = _merge_taps(across, start, count, pixels, weights, as_int64(0))
            for tile in range(top, bottom, BLOCK):
                rows = min(bottom - tile, BLOCK)
                _merge_taps(down, tile, rows, pixels, weights, end)
                for group in range(len(groups)):
                    place = corner + get(groups, group), per_row, per_pixel, span
                    _sum_tile(
                        data, place, (rows, count, end), pixels, weights, scratch, zeros_of, ceiling
                    )
                    for c in range(span):
                        to = base + _PLANES + (group * span + c) * STRETCH
                        for n in range(0, count, BLOCK):
                            sums = base + _SUMS + n * each_sum + c * BLOCK
                            transpose_block(scratch, sums, each_sum, scratch, to + n, room)

                share, length = 1 / (each_v * each_u), min(x.columns - start, STRETCH)
                for i in range(rows):
                    above = get(weights, end + i)
                    is_as_before = i > 0 and above == get(weights, end + i - 1)
                    for n in range(0, 0 if is_as_before else count, LANES):
                        beside = load(weights, n, zeros(plane_lanes))
                        store(scratch, base + n, fma(beside, each_v - above, above * each_u))
                    to = k * x.out_per_crop + (tile + i) * x.out_per_row + start * x.out_per_pixel
                    target = to, x.out_per_channel, x.out_per_pixel, count, length
                    sums = base + _PLANES + i * room
                    write_stretch(
                        out, target, planes, norms, interleaved, scratch, sums, base, share
                    )
        first += bottom - top
