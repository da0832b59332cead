"""out[k, c, i, j] = the mean of x[image[k], c] at matrix[k] @ (u, v, 1), over the bin's samples.

`x` is (N, C, H, W), read bilinearly, and `out` (K, C, PH, PW). A thread owns some channels of a run
of boxes, or for the gradient of a band of rows. Some samples of a row are located first, one in
each lane. Then each sample is read or added, with channels in the lanes.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from roikernels._core.backend import Batch
from roikernels._core.device import HostArray
from roikernels._geometry.crowding import Crowding
from roikernels._geometry.warps import LEAST_DEPTH
from roikernels._numba.boxes.gathering import Gathering, visit_box
from roikernels._numba.boxes.slabs import (
    Crop,
    Slab,
    prefetch_next_crop,
    put,
    row_of,
    summarise,
)
from roikernels._numba.boxes.spreading import add_to, spread, spread_box
from roikernels._numba.grids import (
    EACH_U,
    EACH_V,
    FIRST_ROW,
    GRID,
    IS_HUGE,
    ROW_LENGTH,
    STOP_ROW,
    STRETCH,
    TOGETHER,
    Grids,
    Line,
    clipped,
    line_of,
    locate,
)
from roikernels._numba.jit import as_int64, implements, inline
from roikernels._numba.simd.memory import fetch, flat, get, load, store
from roikernels._numba.simd.vectors import Vector, fma, where, width
from roikernels._numba.warp import pictures

# The scratch holds six tables of one stretch each, and then the sums of one row of bins.
_ROW, _COLUMN, _WEIGHTS, _LINE = (n * STRETCH for n in (0, 1, 2, 6))


class Warping(NamedTuple):
    grids: Grids


@inline
def _span(grids: Grids, k: int, v: int) -> tuple[Line, int, int]:
    """Return a row of samples, and the range of them that can be on the map."""
    line = line_of(grids.matrix, k, v, grids.height, grids.width, grids.margin)
    first, stop = as_int64(0), get(grids.grid, GRID * k + ROW_LENGTH)
    if get(grids.grid, GRID * k + IS_HUGE):
        first, stop = clipped(first, stop, line.x, line.x_step, -1.0, np.float64(line.width))
        first, stop = clipped(first, stop, line.y, line.y_step, -1.0, np.float64(line.height))
    return line, first, stop


@inline
def _locate(grids: Grids, k: int, line: Line, first: int, count: int, scratch: HostArray) -> None:
    """Store each sample's top-left pixel and four weights. Its row is -1 if it does not count."""
    share = 1 / (get(grids.grid, GRID * k + EACH_V) * get(grids.grid, GRID * k + EACH_U))
    for n in range(0, count, TOGETHER):
        inside, row, column, down, right = locate(line, first + n, scratch)
        down = down * share
        left, up = 1.0 - right, share - down
        store(scratch, _WEIGHTS + n, up * left)
        store(scratch, _WEIGHTS + STRETCH + n, up * right)
        store(scratch, _WEIGHTS + 2 * STRETCH + n, down * left)
        store(scratch, _WEIGHTS + 3 * STRETCH + n, down * right)
        store(scratch, _ROW + n, where(inside, row, -1.0))
        store(scratch, _COLUMN + n, column)


@inline
def _misses(line: Line, first: int, last: int, band: tuple[int, int]) -> bool:
    """Say whether a row of samples misses a band of rows. It is straight, so its ends tell."""
    near, far = line.depth + line.depth_step * first, line.depth + line.depth_step * last
    a, b = (line.y + line.y_step * first) / near, (line.y + line.y_step * last) / far
    top, bottom = band[0] - 1.001, band[1] + 0.001
    is_above = a < top and b < top and band[0] > 1
    is_below = a > bottom and b > bottom and band[1] < line.height - 1
    return near > LEAST_DEPTH and far > LEAST_DEPTH and (is_above or is_below)


@inline
def _weight(scratch: HostArray, corner: int, n: int) -> float:
    weight: float = get(scratch, _WEIGHTS + corner * STRETCH + n)
    return weight


@inline
def _add_span(
    grids: Grids, k: int, v: int, slab: Slab, mask_at: int, zero: Vector, scratch: HostArray
) -> None:
    """Add one row of samples to the sums of its row of bins."""
    line, first, stop = _span(grids, k, v)
    each, padded = (
        get(grids.grid, GRID * k + EACH_U),
        -(-slab.channels // width(zero)) * width(zero),
    )
    beside, below = slab.pixel * (grids.width > 1), grids.height > 1
    data, lane = slab.data, slab.lane
    sums, taken = _LINE + first // each * padded, first % each
    for start in range(first, stop, STRETCH):
        count = min(STRETCH, stop - start)
        _locate(grids, k, line, start, count, scratch)
        for n in range(0, count if mask_at >= 0 else 0, width(zero)):
            store(grids.mask, mask_at + start + n, load(scratch, _ROW + n, zero) >= 0, count - n)
        for n in range(count):
            y = int(get(scratch, _ROW + n))
            if y >= 0:
                column = int(get(scratch, _COLUMN + n)) * slab.pixel
                upper, lower = row_of(slab, y) + column, row_of(slab, y + below) + column
                for c in range(0, slab.channels, width(zero)):
                    a = fetch(data, upper, lane, zero) * _weight(scratch, 0, n)
                    b = fetch(data, lower, lane, zero) * _weight(scratch, 2, n)
                    a = fma(fetch(data, upper + beside, lane, zero), _weight(scratch, 1, n), a)
                    b = fma(fetch(data, lower + beside, lane, zero), _weight(scratch, 3, n), b)
                    store(scratch, sums + c, load(scratch, sums + c, zero) + (a + b))
                    upper, lower = upper + width(zero) * lane, lower + width(zero) * lane
            taken += 1
            if taken == each:
                sums, taken = sums + padded, 0


@implements(visit_box, Warping)
def _pool(
    job: Warping, k: int, part: int, slab: Slab, crop: Crop, zero: Vector, scratch: HostArray
) -> None:
    grids = job.grids
    v, stop = get(grids.grid, GRID * k + FIRST_ROW), get(grids.grid, GRID * k + STOP_ROW)
    for i in range(crop.bottom):
        mask_at = (grids.box[k] * crop.bottom + i) * crop.columns
        if part > 0 or not grids.mask.size:
            mask_at = -1
        while v < min((i + 1) * get(grids.grid, GRID * k + EACH_V), stop):
            _add_span(grids, k, v, slab, mask_at, zero, scratch)
            v += 1
        sums = _LINE
        for j in range(crop.columns):
            for channel in range(0, slab.channels, width(zero)):
                put(crop, i * crop.columns + j, channel, slab.channels, load(scratch, sums, zero))
                store(scratch, sums, zero)
                sums += width(zero)


@implements(spread_box, Warping)
def _spread(
    job: Warping,
    k: int,
    band: tuple[int, int],
    slab: Slab,
    crop: Crop,
    zero: Vector,
    scratch: HostArray,
) -> None:
    grids = job.grids
    beside, each = slab.pixel * (grids.width > 1), get(grids.grid, GRID * k + EACH_U)
    for v in range(get(grids.grid, GRID * k + FIRST_ROW), get(grids.grid, GRID * k + STOP_ROW)):
        line, first, stop = _span(grids, k, v)
        if _misses(line, first, stop - 1, band):
            continue
        number = v // get(grids.grid, GRID * k + EACH_V) * crop.columns + first // each
        source = crop.base + number * crop.bin
        taken = first % each
        for start in range(first, stop, STRETCH):
            count = min(STRETCH, stop - start)
            _locate(grids, k, line, start, count, scratch)
            for n in range(count):
                y, column = int(get(scratch, _ROW + n)), int(get(scratch, _COLUMN + n)) * slab.pixel
                for row in range(max(y, band[0]), min(y + 2, band[1]) if y >= 0 else 0):
                    at = row_of(slab, row) + column
                    corner = 2 * (row - y)
                    left, right = _weight(scratch, corner, n), _weight(scratch, corner + 1, n)
                    for c in range(0, slab.channels, width(zero)):
                        upstream = fetch(crop.data, source + c, 1, zero)
                        add_to(slab, at + c, slab.channels - c, upstream, left)
                        add_to(slab, at + beside + c, slab.channels - c, upstream, right)
                taken += 1
                if taken == each:
                    prefetch_next_crop(crop, number, zero)
                    source, taken, number = source + crop.bin, 0, number + 1


def forward(
    x: HostArray, batches: Iterable[Batch[Grids]], out: HostArray, *extras: HostArray
) -> None:
    for box, image, grids in batches:
        batch = Batch(box, image, Grids(*grids[:-1], flat(extras[0])) if extras else grids)
        if extras:
            _, matrix, used_width = extras
            matrix[box], used_width[box] = grids.matrix, grids.grid[:, ROW_LENGTH]
        summary = summarise(grids.extents)
        if pictures.suits(out, summary):
            pictures.forward(x, batch.geometry, out, summary)
            continue
        if extras:
            extras[0].fill(False)
        dtype = summary.sum_type(x.dtype)
        gathering = Gathering(batch, x, out, summary, dtype)
        line = out.shape[3] * (gathering.block + len(gathering.lanes))
        gathering.run(Warping(batch.geometry), scratch=(_LINE + line, dtype))


def backward(
    grad: HostArray, batches: Iterable[Batch[Grids]], grad_x: HostArray, crowding: Crowding
) -> None:
    spread(Warping, batches, grad, grad_x, crowding.terms, scratch=_LINE)
