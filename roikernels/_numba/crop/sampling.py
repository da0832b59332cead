"""out[k, c, i, j] = (the mean of the pixel's samples of channel c - mean[c]) * gain[c].

The picture is (N, H, W, C) with any strides. A thread owns rows of crops, and works down a stretch
of their columns at a time. The lanes are columns, so each of a pixel's samples is a pass over the
stretch: it locates them in float64, and then adds their taps to a plane of sums for each channel.
"""

from typing import NamedTuple

import numpy as np

from roikernels._core.crop import MOST_SAMPLES
from roikernels._core.device import HostArray
from roikernels._numba.crop.frames import SCRATCH
from roikernels._numba.crop.pixels import (
    BIAS,
    LANES,
    STRETCH,
    add_pairs,
    foresee,
    load_planes,
    plus_planes,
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
from roikernels._numba.simd.memory import clear, get, line_start, load, store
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

# The scratch, in planes: zeros, weights off the picture, tables of weights, and then the sums.
ZEROS, OFF, ROW_OFF, ROW_WEIGHTS, WEIGHTS = (n * STRETCH for n in (0, 4, 5, 6, 9))
SUMS = WEIGHTS + 2 * MOST_SAMPLES * STRETCH
ADDRESSES = (MOST_SAMPLES + 1) * STRETCH
POSITIONS = (0.0,) * LANES
_MARGIN = 1e-3  # more than rounding can move a sample from the line between two others
ROWS_AHEAD = 4  # of the crop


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


class Bins(NamedTuple):
    """What an RoI operator asks beside. Its matrices take the numbers of samples, not of pixels."""

    margin: float  # a sample that is further from the edge pixels counts as 0
    box: HostArray  # the row of `out` for each matrix
    mask: HostArray  # to fill, unless it is empty


def scratch_size(planes: int) -> int:
    """Beside the sums, an upright box keeps two of the picture's rows."""
    return SUMS + 3 * planes * STRETCH + 16


@inline
def reading_of(x: Layout, start: int, is_last: bool) -> tuple[int, int, int]:
    """A word starts at its two pixels. In the last row in memory it ends there, to stay inside."""
    skip = x.skip + is_last * x.spare
    return start - skip, skip, skip + x.per_pixel


@inline
def taps_at(position: Vector, side: int, reach: int, zero: Vector) -> tuple[Vector, ...]:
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
        scratch, tables + WEIGHTS + n, (upper * left, upper * right, lower * left, lower * right)
    )


@inline
def _locate(
    x: Layout,
    matrices: HostArray,
    at: int,
    place: tuple[float, float, int],
    bins: Bins | None,
    count: int,
    off: int,
    tables: int,
    addresses: HostArray,
    scratch: HostArray,
    zero: Vector,
) -> int:
    """Tabulate a row of samples. Takes and returns the plane of the weights off the picture.

    `place` is the first one's u and v, and the step in u.
    """
    u, v, apart = place
    x_step, y_step, depth_step = get(matrices, at), get(matrices, at + 3), get(matrices, at + 6)
    x0 = x_step * u + get(matrices, at + 1) * v + get(matrices, at + 2)
    y0 = y_step * u + get(matrices, at + 4) * v + get(matrices, at + 5)
    depth = depth_step * u + get(matrices, at + 7) * v + 1
    x_step, y_step, depth_step = x_step * apart, y_step * apart, depth_step * apart
    last = (count - 1) | (LANES - 1)
    far = depth + depth_step * last
    is_inside = (far > _MARGIN * depth) & (depth > _MARGIN * far) & (depth > 0)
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
        column, left, right, beside = taps_at(across, x.width, x.reach, zero)
        row, upper, lower, above = taps_at(down, x.height, x.reach, zero)
        rest = fma(beside, 1.0 - above, above)
        if bins is not None:
            counts = is_within(across, x.width, bins.margin) & is_within(
                down, x.height, bins.margin
            )
            upper, lower = where(counts, upper, zero), where(counts, lower, zero)
            rest = where(counts, zero, 1.0)
        store(scratch, tables + OFF + n, rest + load(scratch, tables + off + n, zero))
        _tabulate(x, (column, left, right), (row, upper, lower), n, tables, addresses, scratch)
        lanes, n = lanes + LANES, n + LANES
    return off if is_inside else OFF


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
    bins: Bins | None,
    addresses: HostArray,
    scratch: HostArray,
) -> None:
    """`groups` are where a pixel is read, and `planes` where each output channel is summed."""
    x, tables = Layout(*layout), line_start(scratch)
    zero = cast(0, lane_numbers(zeros(POSITIONS), scratch))
    clear(scratch, tables + ZEROS, tables + OFF, zero)
    upper, lower = (
        reading_of(x, as_int64(0), x.per_row < 0),
        reading_of(x, x.per_row, x.per_row > 0),
    )
    while first < stop:
        k, top = divmod(first, x.rows)
        bottom, at, box = min(top + stop - first, x.rows), SCRATCH + 9 * k, k
        if bins is not None:
            at, box = 9 * k, get(bins.box, k)
        each_v, each_u = get(grids, GRID * k + EACH_V), get(grids, GRID * k + EACH_U)
        used, base = (
            min(get(grids, GRID * k + ROW_LENGTH), x.columns),
            x.origin + get(grids, GRID * k + IMAGE) * x.per_image,
        )
        ahead = as_int64(ROWS_AHEAD * min(max(-99.0, get(matrices, at + 4)), 99.0)) * x.per_row
        ahead += as_int64(ROWS_AHEAD * min(max(-99.0, get(matrices, at + 1)), 99.0)) * x.per_pixel
        for start in range(0, x.columns, STRETCH):
            count = min(max(used - start, 0), STRETCH)
            for i in range(top, bottom):
                off, s, t = as_int64(ZEROS), as_int64(0), as_int64(0)
                for sample in range(each_v * each_u if count else 0):
                    if bins is None:
                        u, v = start + ((s + 0.5) / each_u - 0.5), i + ((t + 0.5) / each_v - 0.5)
                        own = u, v, as_int64(1)
                    else:
                        own = float(start * each_u + s), float(i * each_v + t), each_u
                    s, t = (s + 1, t) if s + 1 < each_u else (as_int64(0), t + 1)
                    off = _locate(
                        x, matrices, at, own, bins, count, off, tables, addresses, scratch, zero
                    )
                    for group in range(len(groups)):
                        sums = tables + SUMS + group * STRETCH
                        n, nothing = 0, load_planes(scratch, tables + ZEROS, pixel)
                        corner = base + get(groups, group)
                        a = corner + upper[0], upper[1], upper[2]
                        b = corner + lower[0], lower[1], lower[2]
                        while n < count:
                            foresee(data, addresses, n, b[0] + ahead)
                            w = load_planes(scratch, tables + WEIGHTS + n, (0, 0, 0, 0))
                            total = add_pairs(data, addresses, n, a, pixel, w[0], w[1], nothing)
                            total = add_pairs(data, addresses, n, b, pixel, w[2], w[3], total)
                            if sample:  # as one term, since four would let a long sum drift
                                total = plus_planes(scratch, sums + n, total)
                            store_planes(scratch, sums + n, total)
                            n += LANES
                to = box * x.out_per_crop + i * x.out_per_row + start * x.out_per_pixel
                place = (
                    to,
                    x.out_per_channel,
                    x.out_per_pixel,
                    count,
                    min(x.columns - start, STRETCH),
                )
                sums, share = tables + SUMS, 1 / (each_v * each_u)
                write_stretch(out, place, planes, norms, woven, scratch, sums, tables + off, share)
                if bins is not None:
                    to, length = (box * x.rows + i) * x.columns + start, place[4]
                    for n in range(0, length if bins.mask.size else 0, LANES):
                        is_on = load(scratch, tables + off + n, zero) == 0
                        is_on = is_on & (lane_numbers(zero, scratch) < count - n)
                        store(bins.mask, to + n, is_on, length - n)
        first += bottom - top
