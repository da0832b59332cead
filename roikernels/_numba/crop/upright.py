"""This kernel computes what sampling.py does, for upright boxes.

Columns are located once, and a row of the picture is resized once. The last even row and the last
odd one are kept, and each row of samples blends the two.
"""

import numpy as np

from roikernels._core.crop import MOST_SAMPLES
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
    ROW_OFF,
    ROW_WEIGHTS,
    ROWS_AHEAD,
    SUMS,
    WEIGHTS,
    ZEROS,
    Layout,
    reading_of,
    taps_at,
)
from roikernels._numba.grids import EACH_U, EACH_V, GRID, IMAGE, ROW_LENGTH
from roikernels._numba.jit import as_int64, kernel
from roikernels._numba.simd.memory import clear, get, line_start, load, store
from roikernels._numba.simd.vectors import (
    Lanes,
    cast,
    fma,
    lane_numbers,
    zeros,
)

_ROWS = MOST_SAMPLES * STRETCH  # The numbers of the rows start here among the addresses.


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
    interleaved: Lanes,
    bins: None,
    addresses: HostArray,
    scratch: HostArray,
) -> None:
    """Write the rows of crops from `first` to `stop`, with the arguments of `sample_warped`."""
    x, tables = Layout(*layout), line_start(scratch)
    lanes = lane_numbers(zeros(POSITIONS), np.float64)
    zero = cast(0, lane_numbers(lanes, scratch))
    clear(scratch, tables + ZEROS, tables + OFF, zero)
    last_row = (x.height - 1) * (x.per_row > 0)
    sums, room, row_weights = tables + SUMS, x.planes * STRETCH, tables + ROW_WEIGHTS
    while first < stop:
        k, top = divmod(first, x.rows)
        bottom, at = min(top + stop - first, x.rows), 9 * k
        each_v, each_u = get(grids, GRID * k + EACH_V), get(grids, GRID * k + EACH_U)
        used, base = (
            get(grids, GRID * k + ROW_LENGTH),
            x.origin + get(grids, GRID * k + IMAGE) * x.per_image,
        )
        ahead = (
            as_int64(min(max(1.0, ROWS_AHEAD * get(matrices, at + 4) / each_v), 99.0)) * x.per_row
        )
        for start in range(0, x.columns, STRETCH):
            count = min(max(used - start, 0), STRETCH)
            for sample in range(each_u):
                n, u = 0, start + ((sample + 0.5) / each_u - 0.5)
                while n < count:
                    across = fma(lanes + (u + n), get(matrices, at), get(matrices, at + 2))
                    column, left, right, beside = taps_at(across, x.width, x.reach, zero)
                    store(addresses, sample * STRETCH + n, fma(column, x.per_pixel, BIAS))
                    store_planes(
                        scratch, tables + WEIGHTS + 2 * sample * STRETCH + n, (left, right)
                    )
                    beside += load(scratch, tables + (OFF if sample else ZEROS) + n, zero)
                    store(scratch, tables + OFF + n, beside)
                    n += LANES
            even, odd, taken = as_int64(-1), as_int64(-1), as_int64(LANES)
            for i in range(top, bottom):
                above = 0.0
                for sample in range(each_v if count else 0):
                    if taken == LANES:  # Locate the next rows of samples together.
                        v = (lanes + (i * each_v + sample + 0.5)) / each_v - 0.5
                        down = fma(v, get(matrices, at + 4), get(matrices, at + 5))
                        row, upper, lower, rest = taps_at(down, x.height, x.reach, zero)
                        store(addresses, _ROWS, row)
                        store_planes(scratch, row_weights, (upper, lower, rest))
                        taken = 0
                    y = as_int64(get(addresses, _ROWS + taken))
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
                            reading = reading_of(x, corner, own == last_row)
                            line = sums + (1 + (own & 1)) * room + group * STRETCH
                            for t in range(each_u):
                                n, earlier = 0, line if t else tables + ZEROS
                                table, weights = t * STRETCH, tables + WEIGHTS + 2 * t * STRETCH
                                while n < count:
                                    prefetch_rows(data, addresses, table + n, corner + ahead)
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
                        n, earlier = 0, plane if sample else tables + ZEROS
                        a = plane + (1 + (y & 1)) * room if rises > 0 else tables + ZEROS
                        b = plane + (2 - (y & 1)) * room if falls > 0 else tables + ZEROS
                        while n < count:
                            value = fma(
                                load(scratch, a + n, zero), rises, load(scratch, earlier + n, zero)
                            )
                            store(scratch, plane + n, fma(load(scratch, b + n, zero), falls, value))
                            n += LANES
                n, off = 0, OFF if above == 0 and each_v == 1 else ROW_OFF
                while n < count and off == ROW_OFF:
                    beside = load(scratch, tables + OFF + n, zero)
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
                write_stretch(
                    out, place, planes, norms, interleaved, scratch, sums, tables + off, share
                )
        first += bottom - top
