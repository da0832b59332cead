"""out[k, c, i, j] = (the mean of the pixel's samples of channel c - mean[c]) * gain[c].

The picture is (N, H, W, C) with any strides. A thread owns rows of crops, and works down a stretch
of their columns at a time. The lanes are columns, so each of a pixel's samples is a pass over the
stretch: it locates them in float64, and then adds their taps to a plane of sums for each channel.
"""

from typing import NamedTuple

import numpy as np

from roikernels._backends.cpu.numba.crop.frames import EACH_U, EACH_V, GRID, IMAGE, SCRATCH, USED
from roikernels._backends.cpu.numba.crop.pixels import (
    BIAS,
    LANES,
    STRETCH,
    add_pairs,
    foresee,
    load_planes,
    store_planes,
    write_stretch,
)
from roikernels._backends.cpu.numba.jit import inline, kernel, plain
from roikernels._backends.cpu.numba.simd.memory import get, line_start, load, store
from roikernels._backends.cpu.numba.simd.runs import clear
from roikernels._backends.cpu.numba.simd.vectors import (
    Lanes,
    Vector,
    at_least,
    at_most,
    cast,
    floor,
    fma,
    lane_numbers,
    magnitude,
    zeros,
)
from roikernels._core.crop import MOST_SAMPLES
from roikernels._core.device import HostArray

# The scratch, in planes: zeros, weights off the picture, tables of weights, and then the sums.
_ZEROS, _OFF, _ROW_OFF, _ROW_WEIGHTS, _WEIGHTS = (n * STRETCH for n in (0, 4, 5, 6, 9))
_SUMS = _WEIGHTS + 2 * MOST_SAMPLES * STRETCH
ADDRESSES = (MOST_SAMPLES + 1) * STRETCH
_ROWS = MOST_SAMPLES * STRETCH  # among the addresses
_POSITIONS = (0.0,) * LANES
_MARGIN = 1e-3  # more than rounding can move a sample from the line between two others
_ROWS_AHEAD = 4  # of the crop


class Layout(NamedTuple):
    """Strides are in elements, and 0 along an axis of one.

    Kernels take it as a plain tuple, which Numba types far sooner.
    """

    origin: int
    per_image: int
    per_row: int
    per_pixel: int
    height: int
    width: int
    reach: int  # how far off the picture a sample can differ from the edge: 1, or 0 to replicate
    skip: int  # the bytes of a word before its left pixel
    spare: int  # and those after both
    planes: int
    rows: int  # of a crop, as are the rest
    columns: int
    out_per_crop: int
    out_per_channel: int
    out_per_row: int
    out_per_pixel: int


def scratch_size(planes: int) -> int:
    """Beside the sums, an upright box keeps two of the picture's rows."""
    return _SUMS + 3 * planes * STRETCH + 16


@inline
def _reading(x: Layout, start: int, is_last: bool) -> tuple[int, int, int]:
    """A word starts at its two pixels. In the last row in memory it ends there, to stay inside."""
    skip = x.skip + is_last * x.spare
    return start - skip, skip, skip + x.per_pixel


@inline
def _taps(position: Vector, side: int, reach: int, zero: Vector) -> tuple[Vector, ...]:
    """The first of two pixels on the picture, their weights, and the weight that is off it."""
    last = min(side - 1, 1)
    position = at_most(at_least(position, -reach), side - 1 + reach)
    first = at_most(at_least(floor(position), 0), side - 1 - last)
    share = cast(position - first, zero)
    before, after = 1.0 - magnitude(share), at_most(share, 2.0 - share) * last
    off = at_least(0.0 - share, share - last)
    return first, at_least(before, 0), at_least(after, 0), at_least(off, 0)


@inline
def _is_inside(near: float, far: float, side: int) -> bool:
    return (min(near, far) > _MARGIN) & (max(near, far) < side - 1 - _MARGIN)


@inline
def _positions(line: tuple[float, ...], u: Vector) -> tuple[Vector, Vector]:
    x, y, depth, x_step, y_step, depth_step = line
    across, down = fma(u, x_step, x), fma(u, y_step, y)
    if (depth_step != 0) | (depth != 1):
        near = 1.0 / fma(u, depth_step, depth)
        across, down = across * near, down * near
    return across, down


@inline
def _tabulate(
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
        scratch, tables + _WEIGHTS + n, (upper * left, upper * right, lower * left, lower * right)
    )


@inline
def _locate(
    x: Layout,
    matrices: HostArray,
    at: int,
    u: float,
    v: float,
    count: int,
    off: int,
    tables: int,
    addresses: HostArray,
    scratch: HostArray,
    zero: Vector,
) -> int:
    """Tabulate a row of samples from (u, v). Takes and returns the plane of the weights off it."""
    x_step, y_step, depth_step = get(matrices, at), get(matrices, at + 3), get(matrices, at + 6)
    x0 = x_step * u + get(matrices, at + 1) * v + get(matrices, at + 2)
    y0 = y_step * u + get(matrices, at + 4) * v + get(matrices, at + 5)
    depth = depth_step * u + get(matrices, at + 7) * v + 1
    last = (count - 1) | (LANES - 1)
    far = depth + depth_step * last
    is_inside = (far > _MARGIN * depth) & (depth > _MARGIN * far) & (depth > 0)
    is_inside &= _is_inside(x0 / depth, (x0 + x_step * last) / far, x.width)
    is_inside &= _is_inside(y0 / depth, (y0 + y_step * last) / far, x.height)
    line, lanes, n = (
        (x0, y0, depth, x_step, y_step, depth_step),
        lane_numbers(zeros(_POSITIONS), np.float64),
        0,
    )
    while is_inside and n < count:
        across, down = _positions(line, lanes)
        column, row = floor(across), floor(down)
        right, lower = cast(across - column, zero), cast(down - row, zero)
        _tabulate(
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
        column, left, right, beside = _taps(across, x.width, x.reach, zero)
        row, upper, lower, above = _taps(down, x.height, x.reach, zero)
        rest = fma(beside, 1.0 - above, above)
        store(scratch, tables + _OFF + n, rest + load(scratch, tables + off + n, zero))
        _tabulate(x, (column, left, right), (row, upper, lower), n, tables, addresses, scratch)
        lanes, n = lanes + LANES, n + LANES
    return off if is_inside else _OFF


@kernel
def sample_warped(
    first: int,
    stop: int,
    data: HostArray,
    out: HostArray,
    matrices: HostArray,
    grids: HostArray,
    layout: tuple[int, ...],
    groups: HostArray,
    planes: HostArray,
    norms: HostArray,
    pixel: Lanes,
    woven: Lanes,
    addresses: HostArray,
    scratch: HostArray,
) -> None:
    """`groups` are where a pixel is read, and `planes` where each output channel is summed."""
    x, tables = Layout(*layout), line_start(scratch)
    zero = cast(0, lane_numbers(zeros(_POSITIONS), scratch))
    clear(scratch, tables + _ZEROS, tables + _OFF, zero)
    upper, lower = _reading(x, plain(0), x.per_row < 0), _reading(x, x.per_row, x.per_row > 0)
    while first < stop:
        k, top = divmod(first, x.rows)
        bottom, at = min(top + stop - first, x.rows), SCRATCH + 9 * k
        each_v, each_u = get(grids, GRID * k + EACH_V), get(grids, GRID * k + EACH_U)
        used, base = (
            get(grids, GRID * k + USED),
            x.origin + get(grids, GRID * k + IMAGE) * x.per_image,
        )
        ahead = plain(_ROWS_AHEAD * min(max(-99.0, get(matrices, at + 4)), 99.0)) * x.per_row
        ahead += plain(_ROWS_AHEAD * min(max(-99.0, get(matrices, at + 1)), 99.0)) * x.per_pixel
        for start in range(0, x.columns, STRETCH):
            count = min(max(used - start, 0), STRETCH)
            for i in range(top, bottom):
                off = plain(_ZEROS)
                for sample in range(each_v * each_u if count else 0):
                    u = start + ((sample % each_u + 0.5) / each_u - 0.5)
                    v = i + ((sample // each_u + 0.5) / each_v - 0.5)
                    off = _locate(
                        x, matrices, at, u, v, count, off, tables, addresses, scratch, zero
                    )
                    for group in range(len(groups)):
                        sums = tables + _SUMS + group * STRETCH
                        n, earlier = 0, sums if sample else tables + _ZEROS
                        corner = base + get(groups, group)
                        a = corner + upper[0], upper[1], upper[2]
                        b = corner + lower[0], lower[1], lower[2]
                        while n < count:
                            foresee(data, addresses, n, b[0] + ahead)
                            w = load_planes(scratch, tables + _WEIGHTS + n, (0, 0, 0, 0))
                            total = load_planes(scratch, earlier + n, pixel)
                            total = add_pairs(data, addresses, n, a, pixel, w[0], w[1], total)
                            total = add_pairs(data, addresses, n, b, pixel, w[2], w[3], total)
                            store_planes(scratch, sums + n, total)
                            n += LANES
                to = k * x.out_per_crop + i * x.out_per_row + start * x.out_per_pixel
                place = (
                    to,
                    x.out_per_channel,
                    x.out_per_pixel,
                    count,
                    min(x.columns - start, STRETCH),
                )
                sums, share = tables + _SUMS, 1 / (each_v * each_u)
                write_stretch(out, place, planes, norms, woven, scratch, sums, tables + off, share)
        first += bottom - top


@kernel
def sample_upright(
    first: int,
    stop: int,
    data: HostArray,
    out: HostArray,
    matrices: HostArray,
    grids: HostArray,
    layout: tuple[int, ...],
    groups: HostArray,
    planes: HostArray,
    norms: HostArray,
    pixel: Lanes,
    woven: Lanes,
    addresses: HostArray,
    scratch: HostArray,
) -> None:
    """The same for boxes. Their columns are located once, and a row of the picture is resized once.

    The last even row and the last odd one are kept, and each row of samples blends the two.
    """
    x, tables = Layout(*layout), line_start(scratch)
    lanes = lane_numbers(zeros(_POSITIONS), np.float64)
    zero = cast(0, lane_numbers(lanes, scratch))
    clear(scratch, tables + _ZEROS, tables + _OFF, zero)
    last_row = (x.height - 1) * (x.per_row > 0)
    sums, room, row_weights = tables + _SUMS, x.planes * STRETCH, tables + _ROW_WEIGHTS
    while first < stop:
        k, top = divmod(first, x.rows)
        bottom, at = min(top + stop - first, x.rows), SCRATCH + 9 * k
        each_v, each_u = get(grids, GRID * k + EACH_V), get(grids, GRID * k + EACH_U)
        used, base = (
            get(grids, GRID * k + USED),
            x.origin + get(grids, GRID * k + IMAGE) * x.per_image,
        )
        ahead = plain(min(max(1.0, _ROWS_AHEAD * get(matrices, at + 4) / each_v), 99.0)) * x.per_row
        for start in range(0, x.columns, STRETCH):
            count = min(max(used - start, 0), STRETCH)
            for sample in range(each_u):
                n, u = 0, start + ((sample + 0.5) / each_u - 0.5)
                while n < count:
                    across = fma(lanes + (u + n), get(matrices, at), get(matrices, at + 2))
                    column, left, right, beside = _taps(across, x.width, x.reach, zero)
                    store(addresses, sample * STRETCH + n, fma(column, x.per_pixel, BIAS))
                    store_planes(
                        scratch, tables + _WEIGHTS + 2 * sample * STRETCH + n, (left, right)
                    )
                    beside += load(scratch, tables + (_OFF if sample else _ZEROS) + n, zero)
                    store(scratch, tables + _OFF + n, beside)
                    n += LANES
            even, odd, taken = plain(-1), plain(-1), plain(LANES)
            for i in range(top, bottom):
                above = 0.0
                for sample in range(each_v if count else 0):
                    if taken == LANES:  # locate the next rows of samples together
                        v = (lanes + (i * each_v + sample + 0.5)) / each_v - 0.5
                        down = fma(v, get(matrices, at + 4), get(matrices, at + 5))
                        row, upper, lower, rest = _taps(down, x.height, x.reach, zero)
                        store(addresses, _ROWS, row)
                        store_planes(scratch, row_weights, (upper, lower, rest))
                        taken = 0
                    y = plain(get(addresses, _ROWS + taken))
                    rises, falls = (
                        get(scratch, row_weights + taken),
                        get(scratch, row_weights + STRETCH + taken),
                    )
                    above, taken = (
                        above + get(scratch, row_weights + 2 * STRETCH + taken),
                        taken + 1,
                    )
                    for own in range(y + (rises == 0), y + 1 + (falls > 0)):
                        if own == (odd if own & 1 else even):
                            continue
                        even, odd = (even, own) if own & 1 else (own, odd)
                        for group in range(len(groups)):
                            corner = base + own * x.per_row + get(groups, group)
                            reading = _reading(x, corner, own == last_row)
                            line = sums + (1 + (own & 1)) * room + group * STRETCH
                            for t in range(each_u):
                                n, earlier = 0, line if t else tables + _ZEROS
                                table, weights = t * STRETCH, tables + _WEIGHTS + 2 * t * STRETCH
                                while n < count:
                                    foresee(data, addresses, table + n, corner + ahead)
                                    w = load_planes(scratch, weights + n, (0, 0))
                                    total = load_planes(scratch, earlier + n, pixel)
                                    total = add_pairs(
                                        data,
                                        addresses,
                                        table + n,
                                        reading,
                                        pixel,
                                        w[0],
                                        w[1],
                                        total,
                                    )
                                    store_planes(scratch, line + n, total)
                                    n += LANES
                    for plane in range(sums, sums + room, STRETCH):
                        n, earlier = 0, plane if sample else tables + _ZEROS
                        a = plane + (1 + (y & 1)) * room if rises > 0 else tables + _ZEROS
                        b = plane + (2 - (y & 1)) * room if falls > 0 else tables + _ZEROS
                        while n < count:
                            value = fma(
                                load(scratch, a + n, zero), rises, load(scratch, earlier + n, zero)
                            )
                            store(scratch, plane + n, fma(load(scratch, b + n, zero), falls, value))
                            n += LANES
                n, off = 0, _OFF if above == 0 and each_v == 1 else _ROW_OFF
                while n < count and off == _ROW_OFF:
                    beside = load(scratch, tables + _OFF + n, zero)
                    store(scratch, tables + off + n, fma(beside, each_v - above, above * each_u))
                    n += LANES
                to = k * x.out_per_crop + i * x.out_per_row + start * x.out_per_pixel
                place = (
                    to,
                    x.out_per_channel,
                    x.out_per_pixel,
                    count,
                    min(x.columns - start, STRETCH),
                )
                share = 1 / (each_v * each_u)
                write_stretch(out, place, planes, norms, woven, scratch, sums, tables + off, share)
        first += bottom - top
