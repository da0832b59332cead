"""This kernel is the separable forward for a few channels, with 16 rows of bins in the lanes.

    tall[i, e] = the sum over the taps y of row bin i of wy * x[image, y, e]
    out[i, j] = the sum over the taps x of column bin j of wx * tall[i, x]

`x` is (N, C, H, W) with any strides, and `out` (K, C, PH, PW). The elements `e` of a row are all of
its pixels' channels if those are interleaved. A thread owns sixteen rows of a crop.
"""

import numpy as np

from roikernels._core.backend import Batch
from roikernels._core.device import DType, HostArray
from roikernels._core.types import UINT8
from roikernels._numba.boxes.slabs import LEFT, RIGHT, Maps, Summary
from roikernels._numba.boxes.taps import BoxTaps, taps_of
from roikernels._numba.jit import kernel
from roikernels._numba.simd.memory import (
    BLOCK,
    assign,
    fetch,
    get,
    line_start,
    load,
    store,
    transpose_block,
)
from roikernels._numba.simd.vectors import Lanes, fma, lanes_of, zeros
from roikernels._numba.threads import run_shared

_LANES = 16  # This many rows of a crop, or elements of a row of the map, are summed together.
WIDEST = 2**13  # A box may be this many pixels wide, since scratch takes up to 512 bytes for each.


@kernel
def _resample(
    first: int,
    stop: int,
    taps: BoxTaps,
    box: HostArray,
    image: HostArray,
    x: Maps,
    out: Maps,
    step: int,
    pitch: int,
    lanes: Lanes,
    data: HostArray,
    is_read: HostArray,
) -> None:
    """Pool each item. `step` is an interleaved pixel's elements, or 1. `pitch` exceeds any row."""
    zero = zeros(lanes)
    tall = line_start(data)
    wide, sums = tall + _LANES * pitch, tall + 2 * _LANES * pitch
    stride, lowest = x.per_pixel, 0
    if step > 1:
        stride, lowest = 1, min((x.channels - 1) * x.per_channel, 0)
    blocks, row = (out.height + _LANES - 1) >> 4, out.width * out.per_pixel
    column = step * _LANES
    k, block = divmod(first, blocks)
    for _ in range(first, stop):
        top = block * _LANES
        rows, extents = min(out.height - top, _LANES), k * taps.extents.shape[1]
        left = get(taps.extents, extents + LEFT)
        elements = (get(taps.extents, extents + RIGHT) - left) * step
        tap, end = taps_of(taps, k, taps.rows)[0], taps_of(taps, k, taps.rows + taps.columns - 1)[1]
        is_sparse = elements > _LANES * (end - tap) >> 1
        for n in range((elements >> 4) + 1):
            assign(is_read, n, not is_sparse)
        for n in range(tap, end if is_sparse else 0):
            at = (get(taps.pixel, n) - left) * step
            assign(is_read, at >> 4, 1)
            assign(is_read, at + step - 1 >> 4, 1)

        for c in range(x.channels):
            within = c * x.per_channel - lowest if step > 1 else 0
            corner = x.origin + get(image, k) * x.per_image + left * x.per_pixel
            corner += c * x.per_channel - within
            for i in range(rows if step == 1 or not c else 0):
                (upper, lower), e = taps_of(taps, k, top + i), 0
                while e < elements:
                    total, tap = zero, upper if get(is_read, e >> 4) else lower
                    while tap < lower:
                        at = corner + get(taps.pixel, tap) * x.per_row + e * stride
                        total = fma(fetch(x.data, at, stride, zero), get(taps.weight, tap), total)
                        tap += 1
                    store(data, tall + i * pitch + e, total)
                    e += _LANES
            e = 0 if step == 1 or not c else elements
            while e < elements:
                i = 0 if get(is_read, e >> 4) else rows
                while i < rows:
                    at, to = tall + i * pitch + e, wide + e * _LANES + i
                    transpose_block(data, at, pitch, data, to, _LANES)
                    i += BLOCK
                e += BLOCK
            at, to = wide + (within - left * step) * _LANES, sums + c * _LANES * (out.per_pixel > 1)
            number = k * taps.start.shape[1] + taps.rows
            tap = get(taps.start, number)
            for j in range(out.width):
                value, end = zero, get(taps.start, number + j + 1)
                if end - tap == 2:  # This is one sample, as in a resized crop.
                    near = load(data, at + get(taps.pixel, tap) * column, zero)
                    far = load(data, at + get(taps.pixel, tap + 1) * column, zero)
                    value = fma(near, get(taps.weight, tap), value)
                    value, tap = fma(far, get(taps.weight, tap + 1), value), end
                while tap < end:
                    cells = load(data, at + get(taps.pixel, tap) * column, zero)
                    value, tap = fma(cells, get(taps.weight, tap), value), tap + 1
                store(data, to, value)
                to += out.per_pixel * _LANES
            if out.per_pixel > 1 and c + 1 < x.channels:
                continue

            # The rows of a crop follow one another, so each may overreach into the next.
            e, finished = 0, sums + _LANES * (row + _LANES)
            while e < row:
                i = 0
                while i < rows:
                    at, to = sums + e * _LANES + i, finished + i * (row + _LANES) + e
                    transpose_block(data, at, _LANES, data, to, row + _LANES)
                    i += BLOCK
                e += BLOCK
            to = get(box, k) * out.per_image + top * row
            to += 0 if out.per_pixel > 1 else c * out.per_channel
            end = to + rows * row
            for i in range(rows):
                e, at = 0, finished + i * (row + _LANES)
                while e < row:
                    store(out.data, to + e, load(data, at + e, zero), end - to - e)
                    e += _LANES
                to += row
        k, block = (k, block + 1) if block + 1 < blocks else (k + 1, 0)


def suits(x: Maps, summary: Summary) -> bool:
    return x.channels <= 4 and x.groups == 1 and summary.widest <= WIDEST


def forward(x: Maps, batch: Batch[BoxTaps], out: Maps, summary: Summary, dtype: DType) -> None:
    step = x.interleaved_step()
    # An odd number of vectors keeps the rows in different sets of the cache.
    pitch = (summary.widest * step // _LANES + 1 | 1) * _LANES
    size = 2 * _LANES * (pitch + out.width * out.per_pixel + 2 * _LANES)
    run_shared(
        _resample,
        len(batch.box) * -(-out.height // _LANES),
        (summary.reads + 8 * len(batch.box) * out.height * out.width) * x.channels,
        batch.geometry,
        batch.box,
        batch.image,
        x,
        out,
        step,
        pitch,
        lanes_of(dtype, _LANES),
        scratch=lambda: (np.zeros(size, dtype), np.empty(pitch // _LANES + 1, UINT8)),
    )
