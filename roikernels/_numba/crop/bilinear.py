"""This kernel computes what sampling.py does for upright boxes with one sample a pixel.

The columns are located once for a whole crop. Each row of the picture is resized across once, and
the last even and odd ones are kept, so that a row of the crop only blends those two.
"""

import numpy as np

from roikernels._core.device import HostArray
from roikernels._numba.crop.pixels import (
    BIAS,
    LANES,
    STRETCH,
    add_pairs,
    load_planes,
    prefetch_rows,
    store_planes,
    write_stretch,
)
from roikernels._numba.crop.sampling import (
    OFF,
    POSITIONS,
    ROWS_AHEAD,
    SUMS,
    WEIGHTS,
    ZEROS,
    Layout,
    reading_of,
    taps_at,
)
from roikernels._numba.grids import EACH_U, EACH_V, GRID, IMAGE, ROW_LENGTH, is_within
from roikernels._numba.jit import as_int64, kernel
from roikernels._numba.simd.memory import clear, get, line_start, load, store
from roikernels._numba.simd.vectors import Lanes, cast, fma, lane_numbers, where, zeros

_ALL_OFF = WEIGHTS + 2 * STRETCH  # This plane of ones serves a row that is off the picture.


@kernel
def sample_bilinear(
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
    bins: None,
    addresses: HostArray,
    scratch: HostArray,
) -> None:
    """Write rows of crops as `sample_warped` does, but skip those with several samples a pixel."""
    x, tables = Layout(*layout), line_start(scratch)
    lanes = lane_numbers(zeros(POSITIONS), np.float64)
    zero, real = cast(0, lane_numbers(lanes, scratch)), scratch.dtype.type
    clear(scratch, tables + ZEROS, tables + WEIGHTS, zero)
    clear(scratch, tables + _ALL_OFF, tables + _ALL_OFF + STRETCH, zero + 1)
    nothing, last_row = (
        load_planes(scratch, tables + ZEROS, pixel),
        (x.height - 1) * (x.per_row > 0),
    )
    sums, room = tables + SUMS, x.planes * STRETCH
    while first < stop:
        k, top = divmod(first, x.rows)
        bottom, at = min(top + stop - first, x.rows), 9 * k
        first += bottom - top
        if get(grids, GRID * k + EACH_V) * get(grids, GRID * k + EACH_U) > 1:
            continue
        base, scale = x.origin + get(grids, GRID * k + IMAGE) * x.per_image, get(matrices, at + 4)
        ahead = as_int64(min(max(1.0, ROWS_AHEAD * scale), 99.0)) * x.per_row
        for start in range(0, x.columns, STRETCH):
            count = min(max(get(grids, GRID * k + ROW_LENGTH) - start, 0), STRETCH)
            for n in range(0, count, LANES):
                across = fma(lanes + (start + n), get(matrices, at), get(matrices, at + 2))
                column, left, right, _ = taps_at(across, x.width, x.reach, zero)
                is_on = where(is_within(across, x.width, margin), zero + 1, zero)
                store(addresses, n, fma(column, x.per_pixel, BIAS))
                store_planes(scratch, tables + WEIGHTS + n, (left * is_on, right * is_on))
                store(scratch, tables + OFF + n, 1.0 - is_on)
            even = odd = as_int64(-1)
            for i in range(top, bottom):
                down = i * scale + get(matrices, at + 5)
                is_row_on = count > 0 and -margin <= down <= x.height - 1 + margin
                down = min(max(down, 0.0), x.height - 1.0) if is_row_on else 0.0
                y = as_int64(down)
                lower = real(down - y)
                for row in range(y, y + is_row_on + (lower > 0)):
                    if row == (odd if row & 1 else even):
                        continue
                    even, odd = (even, row) if row & 1 else (row, odd)
                    for group in range(len(groups)):
                        corner = base + row * x.per_row + get(groups, group)
                        reading = reading_of(x, corner, row == last_row)
                        line = sums + (1 + (row & 1)) * room + group * STRETCH
                        for n in range(0, count, LANES):
                            prefetch_rows(data, addresses, n, corner + ahead)
                            w = load_planes(scratch, tables + WEIGHTS + n, (0, 0))
                            resized = add_pairs(
                                data, addresses, n, reading, pixel, w[0], w[1], nothing
                            )
                            store_planes(scratch, line + n, resized)
                for plane in range(sums, sums + room, STRETCH):
                    # A row without weight is read as zeros, which keeps out a NaN.
                    a = plane + (1 + (y & 1)) * room if is_row_on and lower < 1 else tables + ZEROS
                    b = plane + (2 - (y & 1)) * room if lower > 0 else tables + ZEROS
                    n = 0
                    while n < count:
                        above = load(scratch, a + n, zero) * (1 - lower)
                        store(scratch, plane + n, fma(load(scratch, b + n, zero), lower, above))
                        n += LANES
                to = k * x.out_per_crop + i * x.out_per_row + start * x.out_per_pixel
                length, off = min(x.columns - start, STRETCH), OFF if is_row_on else _ALL_OFF
                place = to, x.out_per_channel, x.out_per_pixel, count, length
                write_stretch(
                    out, place, planes, norms, interleaved, scratch, sums, tables + off, 1.0
                )
