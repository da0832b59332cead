"""Bilinear samples through a matrix.

A stretch of a span is located first, with samples in the lanes. Then each sample is read or
added, with channels in the lanes.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from roikernels._backends.numba.gathering import Gathering, visit_box
from roikernels._backends.numba.jit import implements, inline, plain
from roikernels._backends.numba.memory import fetch, flat, get, load, store
from roikernels._backends.numba.slabs import Crop, Slab, measure_box, put, row_of
from roikernels._backends.numba.spreading import add_to, spread, spread_box
from roikernels._backends.numba.vectors import (
    Vector,
    at_least,
    at_most,
    cast,
    floor,
    fma,
    lane_numbers,
    where,
    width,
    zeros,
)
from roikernels._backends.numpy import warp as numpy_warp
from roikernels._device import HostArray
from roikernels._geometry.batches import Batch
from roikernels._geometry.warps import Warps
from roikernels._types import FLOAT64, LONG_SUM, sum_type

_POSITIONS = (0.0,) * 8
# The notes hold six tables of one stretch each, and then the sums of one row of bins.
_STRETCH = 64
_ROW, _COLUMN, _WEIGHTS, _LINE = (n * _STRETCH for n in (0, 1, 2, 6))
_NO_MASK = flat(np.empty(0, bool))


class Grids(NamedTuple):
    """`Warps` on a map of a known size, and the mask to fill if there is one."""

    matrix: HostArray
    samples: HostArray
    start: HostArray
    spans: HostArray
    margin: float
    height: int
    width: int
    box: HostArray
    mask: HostArray


@inline
def _ends(grids: Grids, k: int, span: int, axis: int, side: int) -> tuple[int, int]:
    """The pixels along x or y that a span can touch. It is a straight line, so its ends tell."""
    m, v = grids.matrix[k], grids.spans[span, 0]
    low, high = np.inf, -np.inf
    for u in (grids.spans[span, 1], grids.spans[span, 2] - 1):
        depth = m[2, 0] * u + m[2, 1] * v + m[2, 2]
        position = (m[axis, 0] * u + m[axis, 1] * v + m[axis, 2]) / depth
        if not depth > 1e-9:  # a quad so nearly degenerate that rounding decides
            return 0, side
        low, high = min(low, position), max(high, position)
    first = int(max(min(low - 1e-3, side - 2), 0))
    return first, min(int(max(min(high + 1e-3, side), 0)) + 2, side)


@implements(measure_box, Grids)
def _measure(grids: Grids, k: int) -> tuple[int, int, int, int, int]:
    top, bottom, left, right, reads = grids.height, 0, grids.width, 0, 0
    for span in range(grids.start[k], grids.start[k + 1]):
        if grids.spans[span, 1] < grids.spans[span, 2]:
            reads += 4 * (grids.spans[span, 2] - grids.spans[span, 1])
            low, high = _ends(grids, k, span, plain(1), grids.height)
            top, bottom = min(top, low), max(bottom, high)
            low, high = _ends(grids, k, span, plain(0), grids.width)
            left, right = min(left, low), max(right, high)
    return min(top, bottom), bottom, min(left, right), right, reads


@inline
def _split(position: Vector, side: int, margin: float) -> tuple[Vector, Vector, Vector]:
    """Whether positions count, the lower of their two pixels, and the higher one's weight."""
    inside = (position >= -margin) & (position <= side - 1 + margin)
    position = at_most(at_least(position, 0), side - 1)
    below = at_most(floor(position), max(side - 2, 0))
    return inside, below, position - below


@inline
def _locate(grids: Grids, k: int, v: int, first: int, count: int, notes: HostArray) -> None:
    """Note each sample's top-left pixel and four weights. Its row is -1 if it does not count."""
    m, share = grids.matrix[k], 1 / (grids.samples[k, 0] * grids.samples[k, 1])
    x0, y0, depth0 = m[0, 1] * v + m[0, 2], m[1, 1] * v + m[1, 2], m[2, 1] * v + m[2, 2]
    x_step, y_step, depth_step = m[0, 0], m[1, 0], m[2, 0]
    for n in range(0, count, len(_POSITIONS)):
        u = lane_numbers(zeros(_POSITIONS), np.float64) + (first + n)
        near = 1.0 / fma(u, depth_step, depth0)
        in_x, column, right = _split(fma(u, x_step, x0) * near, grids.width, grids.margin)
        in_y, row, down = _split(fma(u, y_step, y0) * near, grids.height, grids.margin)
        store(notes, _ROW + n, where(in_x & in_y, row, -1.0))
        store(notes, _COLUMN + n, column)
        like = lane_numbers(u, notes)
        right, down = cast(right, like), cast(down, like) * share
        left, up = 1.0 - right, share - down
        store(notes, _WEIGHTS + n, up * left)
        store(notes, _WEIGHTS + _STRETCH + n, up * right)
        store(notes, _WEIGHTS + 2 * _STRETCH + n, down * left)
        store(notes, _WEIGHTS + 3 * _STRETCH + n, down * right)


@inline
def _weight(notes: HostArray, corner: int, n: int) -> float:
    weight: float = get(notes, _WEIGHTS + corner * _STRETCH + n)
    return weight


@inline
def _add_span(
    grids: Grids, k: int, span: int, slab: Slab, mask_at: int, zero: Vector, notes: HostArray
) -> None:
    """Add a span's samples to the sums of its row of bins."""
    v, first, stop = grids.spans[span, 0], grids.spans[span, 1], grids.spans[span, 2]
    each, padded = grids.samples[k, 1], -(-slab.channels // width(zero)) * width(zero)
    beside, below = slab.pixel * (grids.width > 1), grids.height > 1
    sums, taken = _LINE + first // each * padded, first % each
    for start in range(first, stop, _STRETCH):
        count = min(_STRETCH, stop - start)
        _locate(grids, k, v, start, count, notes)
        for n in range(0, count if mask_at >= 0 else 0, len(_POSITIONS)):
            rows = load(notes, _ROW + n, lane_numbers(zeros(_POSITIONS), notes))
            store(grids.mask, mask_at + start + n, rows >= 0, count - n)
        for n in range(count):
            y = int(get(notes, _ROW + n))
            if y >= 0:
                column = int(get(notes, _COLUMN + n)) * slab.pixel
                upper, lower = row_of(slab, y) + column, row_of(slab, y + below) + column
                for c in range(0, slab.channels, width(zero)):
                    a = fetch(slab.data, upper + c, slab.lane, zero) * _weight(notes, 0, n)
                    b = fetch(slab.data, lower + c, slab.lane, zero) * _weight(notes, 2, n)
                    a = fma(
                        fetch(slab.data, upper + beside + c, slab.lane, zero),
                        _weight(notes, 1, n),
                        a,
                    )
                    b = fma(
                        fetch(slab.data, lower + beside + c, slab.lane, zero),
                        _weight(notes, 3, n),
                        b,
                    )
                    store(notes, sums + c, load(notes, sums + c, zero) + (a + b))
            taken += 1
            if taken == each:
                sums, taken = sums + padded, 0


@implements(visit_box, Grids)
def _pool(
    grids: Grids, k: int, part: int, slab: Slab, crop: Crop, zero: Vector, notes: HostArray
) -> None:
    span = grids.start[k]
    for i in range(crop.bottom):
        mask_at = (grids.box[k] * crop.bottom + i) * crop.columns
        if part > 0 or not grids.mask.size:
            mask_at = -1
        while span < grids.start[k + 1] and grids.spans[span, 0] < (i + 1) * grids.samples[k, 0]:
            _add_span(grids, k, span, slab, mask_at, zero, notes)
            span += 1
        sums = _LINE
        for j in range(crop.columns):
            for channel in range(0, slab.channels, width(zero)):
                put(crop, i * crop.columns + j, channel, slab.channels, load(notes, sums, zero))
                store(notes, sums, zero)
                sums += width(zero)


@implements(spread_box, Grids)
def _spread(
    grids: Grids,
    k: int,
    band: tuple[int, int],
    slab: Slab,
    crop: Crop,
    zero: Vector,
    notes: HostArray,
) -> None:
    beside, each = slab.pixel * (grids.width > 1), grids.samples[k, 1]
    for span in range(grids.start[k], grids.start[k + 1]):
        top, bottom = _ends(grids, k, span, plain(1), grids.height)
        if top >= band[1] or bottom <= band[0]:
            continue
        v, first, stop = grids.spans[span, 0], grids.spans[span, 1], grids.spans[span, 2]
        source = crop.base + (v // grids.samples[k, 0] * crop.columns + first // each) * crop.bin
        taken = first % each
        for start in range(first, stop, _STRETCH):
            count = min(_STRETCH, stop - start)
            _locate(grids, k, v, start, count, notes)
            for n in range(count):
                y, column = int(get(notes, _ROW + n)), int(get(notes, _COLUMN + n)) * slab.pixel
                for row in range(max(y, band[0]), min(y + 2, band[1]) if y >= 0 else 0):
                    at = row_of(slab, row) + column
                    left, right = (
                        _weight(notes, 2 * (row - y), n),
                        _weight(notes, 2 * (row - y) + 1, n),
                    )
                    for c in range(0, slab.channels, width(zero)):
                        upstream = fetch(crop.data, source + c, 1, zero)
                        add_to(slab, at + c, slab.channels - c, upstream, left)
                        add_to(slab, at + beside + c, slab.channels - c, upstream, right)
                taken += 1
                if taken == each:
                    source, taken = source + crop.bin, 0


def _grids(
    batches: Iterable[Batch[Warps]], x: HostArray, mask: HostArray
) -> Iterator[Batch[Grids]]:
    for box, image, warps in batches:
        yield Batch(box, image, Grids(*warps, x.shape[2], x.shape[3], box, mask))


def forward(
    x: HostArray, batches: Iterable[Batch[Warps]], out: HostArray, mask: HostArray | None = None
) -> None:
    if not out.size:  # only the mask is left to compute
        return numpy_warp.forward(x, batches, out, mask)
    if mask is not None:
        mask.fill(False)
    for batch in _grids(batches, x, _NO_MASK if mask is None else flat(mask)):
        is_long = batch.geometry.samples.prod(axis=1).max() > LONG_SUM
        dtype = FLOAT64 if is_long else sum_type(x.dtype)
        gathering = Gathering(batch.geometry, batch, x, out, dtype)
        line = out.shape[3] * (gathering.span + len(gathering.lanes))
        gathering.run(batch.geometry, notes=(_LINE + line, dtype))


def backward(grad: HostArray, batches: Iterable[Batch[Warps]], grad_x: HostArray) -> None:
    spread(_grids(batches, grad_x, _NO_MASK), grad, grad_x, notes=(_LINE, grad_x.dtype))
