"""This kernel samples a picture through a matrix for each crop.

    out[k, c, i, j] = (the mean of the pixel's samples of channel c - mean[c]) * gain[c]

The picture is (N, H, W, C) with any strides. A thread owns rows of crops, and works down a stretch
of their columns at a time. The lanes are columns, so each of a pixel's samples is a pass over the
stretch: it locates them in float64, and then adds their taps to a plane of sums for each channel.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from roikernels._core.device import DType, HostArray, Shape
from roikernels._core.geometry import Size
from roikernels._core.types import BOOL, INT64, LONG_SUM, UINT8
from roikernels._numba.crop.pixels import (
    BIAS,
    LANES,
    MOST_TOGETHER,
    STRETCH,
    WORD,
    add_pairs,
    load_planes,
    plus_planes,
    prefetch_rows,
    store_planes,
    write_stretch,
)
from roikernels._numba.grids import (
    EACH_U,
    EACH_V,
    GRID,
    IMAGE,
    ROW_LENGTH,
    is_within,
)
from roikernels._numba.jit import as_int64, inline, kernel
from roikernels._numba.simd.memory import LINE, clear, get, line_start, load, origin_of, store
from roikernels._numba.simd.vectors import (
    Lanes,
    Vector,
    at_least,
    at_most,
    cast,
    floor,
    fma,
    lane_numbers,
    magnitude,
    where,
    zeros,
)

# The scratch holds planes of zeros, of four taps' weights, of the weights off the picture, and then
# of the sums, and of the two rows that bilinear.py keeps. The float64 scratch holds a plane of
# addresses, and then the totals of long sums.
ZEROS, WEIGHTS, OFF, SUMS = (n * STRETCH for n in (0, 4, 8, 9))
POSITIONS = (0.0,) * LANES
_ROUNDING = 1e-3  # Rounding moves a sample less than this from the line between two others.
ROWS_AHEAD = 4  # The picture is prefetched this many rows of the crop ahead.


class Layout(NamedTuple):
    """This holds the shapes and strides of the picture and the output.

    Strides are in elements, and 0 along an axis of one.
    Kernels take it as a plain tuple, which Numba types far sooner.
    """

    origin: int
    per_image: int
    per_row: int
    per_pixel: int
    height: int
    width: int
    reach: int  # This is 1 if samples fade to the fill over the pixel beyond the edge, else 0.
    skip: int  # A word has this many bytes before its left pixel.
    spare: int  # It has this many after its right one.
    planes: int
    rows: int  # This and the rest describe a crop.
    columns: int
    out_per_crop: int
    out_per_channel: int
    out_per_row: int
    out_per_pixel: int


class Bins(NamedTuple):
    """This holds an RoI operator's further arguments. Its matrices count samples, not pixels."""

    box: HostArray  # This gives the row of `out` for each matrix.
    mask: HostArray  # The kernel fills this, unless it is empty.


def _choose_reads(channels: Sequence[int], steps: list[int], dtype: DType) -> tuple[Any, ...]:
    """Return a pixel's read offsets, each channel's plane, `pixel`, and a word's padding.

    `pixel` is a tuple as long as the channels that are read together, and a word is an 8-byte load.
    """
    _, per_row, per_pixel, per_channel = steps
    offsets = [channel * per_channel for channel in channels]
    groups = sorted(set(offsets))
    if not groups:  # Only a mask is wanted.
        return [], [], (), (0, 0)
    span, room, is_bytes = groups[-1] + 1 - groups[0], WORD - abs(per_pixel), dtype in (UINT8, BOOL)
    in_words = is_bytes and abs(per_row) >= WORD and room > 0
    in_quartets = not is_bytes and span >= MOST_TOGETHER - 1 and per_pixel > 0
    if span <= MOST_TOGETHER and (in_quartets or (in_words and span <= room)):
        groups, planes = groups[:1], [offset - groups[0] for offset in offsets]
    else:
        span, planes = int(in_words), np.searchsorted(groups, offsets).tolist()
    return groups, planes, (0,) * span, (max(-per_pixel, 0), room - span) if in_words else (0, 0)


def plan_layout(
    choose_reads: Callable[..., tuple[Any, ...]],
    shape: Shape,
    strides: Shape,
    dtype: DType,
    channels: Sequence[int],
    size: Size,
    channels_first: bool,
    fades: bool,
    norms: HostArray,
) -> tuple[Any, ...]:
    """Return a kernel's arguments from `layout` to `interleaved`.

    The picture is (N, H, W, C). `norms` has rows for the fill, the negated mean and the gain.
    """
    (rows, columns), depth = size, len(channels)
    steps = [stride // dtype.itemsize * (n > 1) for n, stride in zip(shape, strides, strict=True)]
    groups, planes, pixel, unused = choose_reads(channels, steps, dtype)
    count = len(groups) * max(len(pixel), 1)
    out_steps = (rows * columns, columns, 1) if channels_first else (1, columns * depth, depth)
    origin = origin_of(shape, strides, dtype.itemsize)
    layout = origin, *steps[:3], *shape[1:3], int(fades), *unused, count, rows, columns
    interleaved = depth if depth <= MOST_TOGETHER and not channels_first else 1
    tables = np.array(groups, INT64), np.array(planes, INT64) * STRETCH, norms.T.ravel()
    return (*layout, depth * rows * columns, *out_steps), *tables, pixel, (0,) * interleaved


def plan_sampling(*given: Any) -> tuple[tuple[Any, ...], Callable[[], tuple[Any, ...]], int]:
    """Return `plan_layout` of the arguments, a function that makes scratch, and a sample's work."""
    layout, _, _, norms, pixel, _ = constants = plan_layout(_choose_reads, *given)
    count = Layout(*layout).planes
    room = count * STRETCH
    return (
        constants,
        lambda: (np.empty(2 * STRETCH + room), np.empty(SUMS + 3 * room + LINE, norms.dtype)),
        2 + (1 if pixel else 4) * count,
    )


@inline
def reading_of(x: Layout, start: int, is_last: bool) -> tuple[int, int, int]:
    """Return where a word starts, and how far into it its two pixels are.

    A word starts at its pixels, but in the last row in memory it ends there, to stay inside.
    """
    skip = x.skip + is_last * x.spare
    return start - skip, skip, skip + x.per_pixel


@inline
def taps_at(position: Vector, side: int, reach: int, zero: Vector) -> tuple[Vector, ...]:
    """Return the first of two pixels on the picture, their weights, and the weight off it."""
    last = min(side - 1, 1)
    position = at_most(at_least(position, -reach), side - 1 + reach)
    first = at_most(at_least(floor(position), 0), side - 1 - last)
    share = cast(position - first, zero)
    before, after = 1.0 - magnitude(share), at_most(share, 2.0 - share) * last
    off = at_least(0.0 - share, share - last)
    return first, at_least(before, 0), at_least(after, 0), at_least(off, 0)


@inline
def _is_inside(near: float, far: float, side: int) -> bool:
    return (min(near, far) > _ROUNDING) & (max(near, far) < side - 1 - _ROUNDING)


@inline
def _positions(line: tuple[float, ...], u: Vector) -> tuple[Vector, Vector]:
    x, y, depth, x_step, y_step, depth_step = line
    across, down = fma(u, x_step, x), fma(u, y_step, y)
    if (depth_step != 0) | (depth != 1):
        inverse_depth = 1.0 / fma(u, depth_step, depth)
        across, down = across * inverse_depth, down * inverse_depth
    return across, down


@inline
def _store_taps(
    x: Layout,
    across: Vector,
    down: Vector,
    n: int,
    tables: int,
    addresses: HostArray,
    scratch: HostArray,
) -> None:
    (column, left, right), (row, upper, lower) = across, down
    store(addresses, n, fma(row, x.per_row, fma(column, x.per_pixel, BIAS)))
    store_planes(
        scratch, tables + WEIGHTS + n, (upper * left, upper * right, lower * left, lower * right)
    )


@inline
def _locate(
    x: Layout,
    matrices: HostArray,
    at: int,
    place: tuple[float, float, int],
    margin: float,
    count: int,
    off: int,
    tables: int,
    addresses: HostArray,
    scratch: HostArray,
    zero: Vector,
) -> int:
    """Write the addresses and weights of a row of samples.

    `place` is the first sample's u and v, and the step in u. `off` is the plane that holds the
    weights off the picture so far, and the one that holds them afterwards is returned.
    """
    u, v, apart = place
    x_step, y_step, depth_step = get(matrices, at), get(matrices, at + 3), get(matrices, at + 6)
    x0 = x_step * u + get(matrices, at + 1) * v + get(matrices, at + 2)
    y0 = y_step * u + get(matrices, at + 4) * v + get(matrices, at + 5)
    depth = depth_step * u + get(matrices, at + 7) * v + 1
    x_step, y_step, depth_step = x_step * apart, y_step * apart, depth_step * apart
    last = (count - 1) | (LANES - 1)
    far = depth + depth_step * last
    is_inside = (far > _ROUNDING * depth) & (depth > _ROUNDING * far) & (depth > 0)
    is_inside &= _is_inside(x0 / depth, (x0 + x_step * last) / far, x.width)
    is_inside &= _is_inside(y0 / depth, (y0 + y_step * last) / far, x.height)
    line, lanes, n = (
        (x0, y0, depth, x_step, y_step, depth_step),
        lane_numbers(zeros(POSITIONS), np.float64),
        0,
    )
    while is_inside and n < count:
        across, down = _positions(line, lanes)
        column, row = floor(across), floor(down)
        right, lower = cast(across - column, zero), cast(down - row, zero)
        _store_taps(
            x,
            (column, 1.0 - right, right),
            (row, 1.0 - lower, lower),
            n,
            tables,
            addresses,
            scratch,
        )
        lanes, n = lanes + LANES, n + LANES
    while n < count:
        across, down = _positions(line, lanes)
        column, left, right, beside = taps_at(across, x.width, x.reach, zero)
        row, upper, lower, above = taps_at(down, x.height, x.reach, zero)
        is_counted = is_within(across, x.width, margin) & is_within(down, x.height, margin)
        upper, lower = where(is_counted, upper, zero), where(is_counted, lower, zero)
        rest = where(is_counted, fma(beside, 1.0 - above, above), 1.0)
        store(scratch, tables + OFF + n, rest + load(scratch, tables + off + n, zero))
        _store_taps(x, (column, left, right), (row, upper, lower), n, tables, addresses, scratch)
        lanes, n = lanes + LANES, n + LANES
    return off if is_inside else OFF


@inline
def _carry(
    x: Layout,
    count: int,
    has_totals: bool,
    tables: int,
    off: int,
    totals: HostArray,
    scratch: HostArray,
) -> None:
    """Add a block of a long sum to float64 totals, so that it cannot drift, and copy those back."""
    nothing = zeros(POSITIONS)
    for plane in range(0, (1 + x.planes) * STRETCH, STRETCH):
        source = tables + (OFF + plane if plane else off)
        for n in range(0, count, LANES):
            total = load(scratch, source + n, nothing)
            if has_totals:
                total = total + load(totals, STRETCH + plane + n, nothing)
            store(totals, STRETCH + plane + n, total)
            store(scratch, tables + OFF + plane + n, total)


@kernel
def sample_warped(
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
    pixel: Lanes,
    interleaved: Lanes,
    bins: Bins | None,
    addresses: HostArray,
    scratch: HostArray,
) -> None:
    """Write the rows of crops from `first` to `stop`.

    A sample that is more than `margin` beyond the centres of the edge pixels is the fill.
    `groups` are the offsets at which a pixel is read, and `planes` say where each output channel is
    summed. `interleaved` is as long as the channels that one store writes.
    """
    x, tables = Layout(*layout), line_start(scratch)
    zero = cast(0, lane_numbers(zeros(POSITIONS), scratch))
    clear(scratch, tables + ZEROS, tables + WEIGHTS, zero)
    upper, lower = (
        reading_of(x, as_int64(0), x.per_row < 0),
        reading_of(x, x.per_row, x.per_row > 0),
    )
    while first < stop:
        k, top = divmod(first, x.rows)
        bottom, at = min(top + stop - first, x.rows), 9 * k
        box = k if bins is None else get(bins.box, k)
        each_v, each_u = get(grids, GRID * k + EACH_V), get(grids, GRID * k + EACH_U)
        used, base = (
            min(get(grids, GRID * k + ROW_LENGTH), x.columns),
            x.origin + get(grids, GRID * k + IMAGE) * x.per_image,
        )
        ahead = as_int64(ROWS_AHEAD * min(max(-99.0, get(matrices, at + 4)), 99.0)) * x.per_row
        ahead += as_int64(ROWS_AHEAD * min(max(-99.0, get(matrices, at + 1)), 99.0)) * x.per_pixel
        for start in range(0, x.columns, STRETCH):
            count = min(max(used - start, 0), STRETCH)
            samples = each_v * each_u if count else 0
            for i in range(top, bottom):
                off, s, t = as_int64(ZEROS), as_int64(0), as_int64(0)
                for sample in range(samples):
                    is_first = sample % LONG_SUM == 0
                    off = as_int64(ZEROS) if is_first else off
                    if bins is None:
                        u, v = start + ((s + 0.5) / each_u - 0.5), i + ((t + 0.5) / each_v - 0.5)
                        own = u, v, as_int64(1)
                    else:
                        own = float(start * each_u + s), float(i * each_v + t), each_u
                    s, t = (s + 1, t) if s + 1 < each_u else (as_int64(0), t + 1)
                    off = _locate(
                        x, matrices, at, own, margin, count, off, tables, addresses, scratch, zero
                    )
                    for group in range(len(groups)):
                        sums = tables + SUMS + group * STRETCH
                        n, nothing = 0, load_planes(scratch, tables + ZEROS, pixel)
                        corner = base + get(groups, group)
                        a = corner + upper[0], upper[1], upper[2]
                        b = corner + lower[0], lower[1], lower[2]
                        while n < count:
                            prefetch_rows(data, addresses, n, b[0] + ahead)
                            w = load_planes(scratch, tables + WEIGHTS + n, (0, 0, 0, 0))
                            total = add_pairs(data, addresses, n, a, pixel, w[0], w[1], nothing)
                            total = add_pairs(data, addresses, n, b, pixel, w[2], w[3], total)
                            if not is_first:
                                total = plus_planes(scratch, sums + n, total)
                            store_planes(scratch, sums + n, total)
                            n += LANES
                    if samples > LONG_SUM and ((sample + 1) % LONG_SUM == 0 or t == each_v):
                        _carry(x, count, sample >= LONG_SUM, tables, off, addresses, scratch)
                        off = as_int64(OFF)
                to = box * x.out_per_crop + i * x.out_per_row + start * x.out_per_pixel
                place = (
                    to,
                    x.out_per_channel,
                    x.out_per_pixel,
                    count,
                    min(x.columns - start, STRETCH),
                )
                sums, share = tables + SUMS, 1 / (each_v * each_u)
                write_stretch(
                    out, place, planes, norms, interleaved, scratch, sums, tables + off, share
                )
                if bins is not None:
                    to, length = (box * x.rows + i) * x.columns + start, place[4]
                    for n in range(0, length if bins.mask.size else 0, LANES):
                        is_on = load(scratch, tables + off + n, zero) == 0
                        is_on = is_on & (lane_numbers(zero, scratch) < count - n)
                        store(bins.mask, to + n, is_on, length - n)
        first += bottom - top
