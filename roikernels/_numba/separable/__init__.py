"""out[k, c, i, j] = sum over taps y, x of wy[k, i, y] * wx[k, j, x] * x[image[k], c, y, x].

`x` is (N, C, H, W) and `out` (K, C, PH, PW), with the lanes across channels. The gradient of `x`
is the transpose, and that of a box the same sum with the weights' derivatives, times `grad`.
A thread owns some channels of a run of boxes, or for the gradient of `x` of a band of rows.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from roikernels._core.backend import Batch
from roikernels._core.device import HostArray
from roikernels._geometry.crowding import Crowding
from roikernels._numba.boxes.gathering import Gathering, visit_box
from roikernels._numba.boxes.slabs import (
    Crop,
    Slab,
    maps_of,
    offset_of,
    prefetch_next_crop,
    put,
    row_of,
    summarise,
)
from roikernels._numba.boxes.spreading import add_to, spread, spread_box
from roikernels._numba.boxes.taps import BoxTaps, taps_of
from roikernels._numba.jit import implements, inline
from roikernels._numba.separable import pictures
from roikernels._numba.simd.memory import LINE, fetch, get, prefetch
from roikernels._numba.simd.vectors import (
    Vector,
    fma,
    folded,
    lane_numbers,
    total,
    where,
    width,
)

TapBatches = Iterable[Batch[BoxTaps]]


class Pooling(NamedTuple):
    """This job pools the boxes, or spreads their gradient."""

    taps: BoxTaps


class Differentiating(NamedTuple):
    """This job sums the gradient of each box's edges."""

    taps: BoxTaps
    sums: HostArray  # (parts, boxes, 4) float64


@inline
def _start(slab: Slab, number: int, channel: int, zero: Vector) -> int:
    """Return where a bin's channels start in a pixel. Only one-lane vectors take all groups."""
    return number * slab.bin + channel * slab.lane if width(zero) == 1 else channel


@inline
def _to_next_bin(
    taps: BoxTaps, k: int, slab: Slab, top: int, bottom: int, left: int, right: int, j: int
) -> int:
    """Return about how far on the next bin's pixels are, or 0 if they need no prefetch."""
    if slab.row_mask >= 0 or top == bottom or left == right:
        return 0
    if j + 1 < taps.columns:
        bottom, right = top, min(right, len(taps.pixel) - 1)
    else:
        right = taps_of(taps, k, taps.rows)[0]
    down: int = get(taps.pixel, bottom) - get(taps.pixel, top)
    across: int = get(taps.pixel, right) - get(taps.pixel, left)
    return down * slab.row + across * slab.pixel


@implements(visit_box, Pooling)
def _pool(
    job: Pooling, k: int, part: int, slab: Slab, crop: Crop, zero: Vector, scratch: HostArray
) -> None:
    taps = job.taps
    for i in range(crop.top, crop.bottom):
        top, bottom = taps_of(taps, k, i)
        for j in range(crop.left, crop.right):
            left, right = taps_of(taps, k, taps.rows + j)
            ahead = 0
            if width(zero) > 1 and slab.lane == 1:
                ahead = _to_next_bin(taps, k, slab, top, bottom, left, right, j)
            for channel in range(0, slab.channels, width(zero)):
                pooled = zero
                for a in range(top, bottom):
                    row = row_of(slab, get(taps.pixel, a)) + _start(
                        slab, i * crop.columns + j, channel, zero
                    )
                    line = zero
                    for b in range(left, right):
                        at = row + get(taps.pixel, b) * slab.pixel
                        if ahead:
                            prefetch(slab.data, at + ahead)
                            prefetch(slab.data, at + ahead + LINE)
                        line = fma(fetch(slab.data, at, slab.lane, zero), get(taps.weight, b), line)
                    pooled = fma(line, get(taps.weight, a), pooled)
                put(crop, i * crop.columns + j, channel, slab.channels, pooled)


@implements(spread_box, Pooling)
def _spread(
    job: Pooling,
    k: int,
    band: tuple[int, int],
    slab: Slab,
    crop: Crop,
    zero: Vector,
    scratch: HostArray,
) -> None:
    taps = job.taps
    for i in range(crop.top, crop.bottom):
        top, bottom = taps_of(taps, k, i)
        while top < bottom and get(taps.pixel, top) < band[0]:
            top += 1
        while top < bottom and get(taps.pixel, bottom - 1) >= band[1]:
            bottom -= 1
        for j in range(crop.left, crop.right if top < bottom else 0):
            prefetch_next_crop(crop, i * crop.columns + j, zero)
            left, right = taps_of(taps, k, taps.rows + j)
            source = crop.base + (i * crop.columns + j) * crop.bin
            for channel in range(0, slab.channels, width(zero)):
                upstream = fetch(crop.data, source + offset_of(channel, crop.lane, zero), 1, zero)
                for a in range(top, bottom):
                    row = row_of(slab, get(taps.pixel, a)) + _start(
                        slab, i * crop.columns + j, channel, zero
                    )
                    line = upstream * get(taps.weight, a)
                    for b in range(left, right):
                        at = row + get(taps.pixel, b) * slab.pixel
                        add_to(slab, at, slab.channels - channel, line, get(taps.weight, b))


@implements(visit_box, Differentiating)
def _differentiate(
    job: Differentiating,
    k: int,
    part: int,
    slab: Slab,
    crop: Crop,
    zero: Vector,
    scratch: HostArray,
) -> None:
    taps, by_high = job.taps, len(job.taps.pixel)
    x1 = y1 = x2 = y2 = 0.0
    for i in range(crop.top, crop.bottom):
        top, bottom = taps_of(taps, k, i)
        for j in range(crop.left, crop.right):
            left, right = taps_of(taps, k, taps.rows + j)
            source = crop.base + (i * crop.columns + j) * crop.bin
            for channel in range(0, slab.channels if left < right else 0, width(zero)):
                upstream = fetch(crop.data, source + offset_of(channel, crop.lane, zero), 1, zero)
                low_x = low_y = high_x = high_y = folded(zero)
                for a in range(top, bottom):
                    row = row_of(slab, get(taps.pixel, a)) + _start(
                        slab, i * crop.columns + j, channel, zero
                    )
                    line = low = high = folded(zero)
                    for b in range(left, right):
                        at = row + get(taps.pixel, b) * slab.pixel
                        terms = fetch(slab.data, at, slab.lane, zero) * upstream
                        if slab.channels - channel < width(zero):
                            is_real = lane_numbers(zero, np.int32) < slab.channels - channel
                            terms = where(is_real, terms, zero)
                        dot = folded(terms)
                        line = fma(dot, get(taps.weight, b), line)
                        low = fma(dot, get(taps.derivatives, b), low)
                        high = fma(dot, get(taps.derivatives, by_high + b), high)
                    low_x = fma(low, get(taps.weight, a), low_x)
                    high_x = fma(high, get(taps.weight, a), high_x)
                    low_y = fma(line, get(taps.derivatives, a), low_y)
                    high_y = fma(line, get(taps.derivatives, by_high + a), high_y)
                x1, y1 = x1 + total(low_x), y1 + total(low_y)
                x2, y2 = x2 + total(high_x), y2 + total(high_y)
    for column, value in enumerate((x1, y1, x2, y2)):
        job.sums[part, k, column] = value


def forward(x: HostArray, batches: TapBatches, out: HostArray) -> None:
    maps = maps_of(x, out.shape[1])
    for batch in batches:
        summary = summarise(batch.geometry.extents)
        dtype = summary.sum_type(x.dtype)
        if pictures.suits(maps, summary):
            pictures.forward(maps, batch, maps_of(out, maps.channels), summary, dtype)
        else:
            Gathering(batch, x, out, summary, dtype).run(Pooling(batch.geometry))


def backward(grad: HostArray, batches: TapBatches, grad_x: HostArray, crowding: Crowding) -> None:
    spread(Pooling, batches, grad, grad_x, crowding.terms)


def box_gradient(grad: HostArray, x: HostArray, batches: TapBatches, out: HostArray) -> None:
    for batch in batches:
        summary = summarise(batch.geometry.extents)
        gathering = Gathering(batch, x, grad, summary, summary.sum_type(x.dtype))
        sums = np.empty((gathering.parts, len(batch.box), 4))
        gathering.run(Differentiating(batch.geometry, sums), writes_crops=False)
        out[batch.box] += sums.sum(axis=0)
