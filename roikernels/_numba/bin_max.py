"""out[k, c, i, j] = the maximum of x[image[k], c] over the whole pixels of bin (i, j).

`x` is (N, C, H, W). `out` and `argmax` are (K, C, PH, PW), with the lanes across channels. A thread
owns some channels of a run of boxes. The gradient adds `grad` at `argmax`, and there a thread owns
some channels of every image.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from roikernels._core.backend import Batch
from roikernels._core.device import HostArray
from roikernels._core.types import INT64
from roikernels._numba.boxes.gathering import Gathering, visit_box
from roikernels._numba.boxes.slabs import Crop, Slab, offset_of, put, row_of, summarise
from roikernels._numba.boxes.taps import BoxTaps, taps_of
from roikernels._numba.jit import as_int64, implements, inline, kernel
from roikernels._numba.simd.maxima import beats, greater
from roikernels._numba.simd.memory import (
    assign,
    compared_type,
    fetch,
    flat,
    gather,
    get,
    load,
    scalar,
    store,
)
from roikernels._numba.simd.vectors import (
    Vector,
    cast,
    lane_numbers,
    where,
    width,
    zeros,
)
from roikernels._numba.threads import run_shared

_CHANNELS_PER_ITEM = 16  # This is a cache line of float32, so that threads share few lines.
_BINS = (0,) * 8
_LEAST_BINS = 2  # Fewer bins do not repay a vector of them.
_LEFTS, _WIDTHS, _SOURCES, _TARGETS, _CELLS, _SCRATCH = range(0, 6 * len(_BINS), len(_BINS))


class Maxima(NamedTuple):
    """This job writes each bin's maximum."""

    taps: BoxTaps


class Argmax(NamedTuple):
    """This job writes the position of each bin's maximum."""

    taps: BoxTaps
    image: HostArray
    height: int
    width: int


class ArgmaxOfFew(NamedTuple):
    """This is `Argmax` for too few channels to fill the lanes, which hold a row of bins instead."""

    job: Argmax


@inline
def _pixels_of(taps: BoxTaps, k: int, number: int) -> tuple[int, int]:
    """Return a bin's first pixel along an axis, and how many it has."""
    first, stop = taps_of(taps, k, number)
    return as_int64(get(taps.pixel, first) if first < stop else 0), stop - first


@implements(visit_box, Maxima)
def _maxima(
    job: Maxima, k: int, part: int, slab: Slab, crop: Crop, zero: Vector, scratch: HostArray
) -> None:
    taps = job.taps
    for i in range(crop.bottom):
        top, rows = _pixels_of(taps, k, i)
        for j in range(crop.right):
            left, columns = _pixels_of(taps, k, taps.rows + j)
            for channel in range(0, slab.channels, width(zero)):
                best, y = zero, top
                while y < top + rows and columns:
                    at = row_of(slab, y) + left * slab.pixel + offset_of(channel, slab.lane, zero)
                    line, x = fetch(slab.data, at, slab.lane, zero), 1
                    while x < columns:
                        line = greater(fetch(slab.data, at + x * slab.pixel, slab.lane, zero), line)
                        x += 1
                    best, y = greater(line, best) if y > top else line, y + 1
                put(crop, i * crop.columns + j, channel, slab.channels, best)


@implements(visit_box, Argmax)
def _argmax(
    job: Argmax, k: int, part: int, slab: Slab, crop: Crop, zero: Vector, scratch: HostArray
) -> None:
    taps, image = job.taps, job.image[k] * job.height * job.width
    for i in range(crop.bottom):
        top, rows = _pixels_of(taps, k, i)
        for j in range(crop.right):
            left, columns = _pixels_of(taps, k, taps.rows + j)
            for channel in range(0, slab.channels, width(zero)):
                best, pixel = zero, cast(-1, lane_numbers(zero, np.int64))
                for y in range(top, top + rows if columns else top):
                    at = row_of(slab, y) + left * slab.pixel + offset_of(channel, slab.lane, zero)
                    cell = image + y * job.width + left
                    if y == top:
                        best, pixel = fetch(slab.data, at, slab.lane, zero), cast(cell, pixel)
                    for x in range(as_int64(y == top), columns):
                        value = fetch(slab.data, at + x * slab.pixel, slab.lane, zero)
                        wins = beats(value, best)
                        best, pixel = where(wins, value, best), where(wins, cell + x, pixel)
                put(crop, i * crop.columns + j, channel, slab.channels, pixel)


@implements(visit_box, ArgmaxOfFew)
def _argmax_of_few(
    few: ArgmaxOfFew, k: int, part: int, slab: Slab, crop: Crop, zero: Vector, scratch: HostArray
) -> None:
    """Search eight bins at once. A narrower one rereads its last column, which cannot win twice."""
    taps, lanes, wide = few.job.taps, len(_BINS), zeros(_BINS)
    image = get(few.job.image, k) * few.job.height * few.job.width
    like, narrow = lane_numbers(wide, zero), lane_numbers(wide, np.int32)
    for start in range(0, crop.right * slab.channels, lanes):
        count, widest = min(crop.right * slab.channels - start, lanes), 0
        channel, j = divmod(start, crop.right)
        for n in range(lanes):
            left, columns = _pixels_of(taps, k, taps.rows + j)
            assign(scratch, _LEFTS + n, left)
            assign(scratch, _WIDTHS + n, columns)
            assign(scratch, _SOURCES + n, left * slab.pixel + channel * slab.lane)
            assign(scratch, _TARGETS + n, crop.base + j * crop.bin + channel * crop.lane)
            widest, j = max(widest, columns), j + (n + 1 < count)
            if j == crop.right:
                channel, j = channel + 1, 0
        widths, sources = load(scratch, _WIDTHS, wide), load(scratch, _SOURCES, wide)
        for i in range(crop.bottom):
            top, rows = _pixels_of(taps, k, i)
            best = gather(slab.data, sources + row_of(slab, top), like)
            down = across = cast(0, narrow)
            for y in range(rows):
                at = sources + row_of(slab, top + y)
                for x in range(widest):
                    value = gather(slab.data, at, like)
                    wins = beats(value, best)
                    best = where(wins, value, best)
                    down, across = where(wins, y, down), where(wins, x, across)
                    at = where(widths > x + 1, at + slab.pixel, at)
            cells = (cast(down, wide) + top) * few.job.width + cast(across, wide)
            cells += load(scratch, _LEFTS, wide) + image
            store(scratch, _CELLS, where(widths > (0 if rows else widest), cells, -1))
            for n in range(count):
                to = get(scratch, _TARGETS + n) + i * crop.columns * crop.bin
                assign(crop.data, to, get(scratch, _CELLS + n))


def forward(
    x: HostArray,
    batches: Iterable[Batch[BoxTaps]],
    out: HostArray | None,
    argmax: HostArray | None = None,
) -> None:
    dtype = compared_type(x.dtype)
    for batch in batches:
        taps, summary = batch.geometry, summarise(batch.geometry.extents)
        if out is not None:
            Gathering(batch, x, out, summary, dtype).run(Maxima(taps))
        if argmax is not None:
            gathering = Gathering(batch, x, argmax, summary, dtype)
            job = Argmax(taps, batch.image, *x.shape[2:])
            if len(gathering.lanes) > 1 or x.shape[1] * taps.columns < _LEAST_BINS:
                gathering.run(job)
            else:
                gathering.run(ArgmaxOfFew(job), scratch=(_SCRATCH, INT64))


@kernel
def _scatter(
    first: int,
    stop: int,
    grad: HostArray,
    argmax: HostArray,
    grad_x: HostArray,
    shape: tuple[int, int, int, int],
    channels_last: bool,
) -> None:
    boxes, channels, bins, plane = shape
    image = 0
    for item in range(first, stop):
        low, high = item * _CHANNELS_PER_ITEM, min((item + 1) * _CHANNELS_PER_ITEM, channels)
        for k in range(boxes):
            for channel in range(low, high):
                for number in range(bins):
                    at = (k * channels + channel) * bins + number
                    if channels_last:
                        at = (k * bins + number) * channels + channel
                    pixel = get(argmax, at)
                    if pixel < 0:
                        continue
                    if channels_last:
                        to = pixel * channels + channel
                    else:
                        # This divides at most once for each box.
                        if not 0 <= pixel - image * plane < plane:
                            image = pixel // plane
                        to = pixel + (image * (channels - 1) + channel) * plane
                    assign(grad_x, to, get(grad_x, to) + scalar(grad, at))


def backward(grad: HostArray, argmax: HostArray, grad_x: HostArray) -> None:
    grad_x.fill(0)
    shape = *grad.shape[:2], grad[0, 0].size, grad_x[0, 0].size
    channels_last = not (grad.flags.c_contiguous and grad_x.flags.c_contiguous)
    arguments = flat(grad), flat(argmax), grad_x.ravel("K"), shape, channels_last
    run_shared(_scatter, -(-shape[1] // _CHANNELS_PER_ITEM), 8 * grad.size, *arguments)
