"""Every RoI engine writes the features' gradient through this loop.

    grad_x[n] = the sum of `spread_box(k)` over the boxes k of image n

`grad` is (K, C, PH, PW) and `grad_x` (N, C * groups, H, W). A thread owns a band of rows of one
image, for one group and one block of channels. It adds the boxes that touch the band, in order,
while the band is in cache. A channels-first band is summed with its channels innermost and
transposed once at the end, unless it has only a few: those are taken one at a time, in place.

A float32 sum drifts as it grows long. So a band counts the terms in each strip of its columns, and
before there are too many moves that strip into float64 totals. Only piles of boxes pay for this.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from roikernels._core.backend import Batch
from roikernels._core.device import HostArray
from roikernels._core.types import FLOAT64, MOST_TERMS
from roikernels._geometry.crowding import in_float64
from roikernels._numba.boxes.slabs import (
    BOTTOM,
    LEFT,
    RIGHT,
    TOP,
    VECTOR_CHANNELS,
    Crop,
    Crops,
    Maps,
    Slab,
    bins_of_group,
    crop_of,
    crops_of,
    maps_of,
    slab_of,
    summarise,
)
from roikernels._numba.copying import AHEAD, transpose
from roikernels._numba.jit import as_int64, inline, kernel, routine
from roikernels._numba.simd.memory import clear, fetch, store, workspace
from roikernels._numba.simd.vectors import Lanes, Vector, filled, fma, lanes_for, lanes_of, zeros
from roikernels._numba.threads import run_shared

_BAND_BYTES = 2**19
_LEAST_ROWS = 8  # A box is set up again in every band that it crosses.
_SHIFT = 4
_STRIP = 1 << _SHIFT  # A strip has this many columns.
_TOTALS = (0.0,) * 8


class SpreadPlan(NamedTuple):
    """A work item is an image, a band of `rows` rows, a group, and `block` channels."""

    first_box: HostArray  # Each image's boxes start here, and the last entry is the end.
    extents: HostArray
    terms: HostArray  # Each box adds at most this many terms to one pixel.
    rows: int
    block: int
    groups: int  # An item takes all groups if they are interleaved, and else one.
    is_first: bool  # If false, the gradient already holds earlier batches' sums.


class Strips(NamedTuple):
    """This tracks the strips of a thread's band. There are none if no sum can be long."""

    terms: HostArray  # This counts the terms that are not yet in the totals.
    has_totals: HostArray
    totals: HostArray  # These are laid out as the band is.


def spread_box(
    geometry: Any,
    k: int,
    band: tuple[int, int],
    slab: Slab,
    crop: Crop,
    zero: Vector,
    scratch: HostArray,
) -> None:
    """Add one box's gradient to the rows of a band."""
    raise NotImplementedError


@inline
def add_to(slab: Slab, at: int, count: int, value: Vector, weight: float) -> None:
    """Add `value * weight` to the first `count` channels at `at`."""
    store(slab.data, at, fma(value, weight, fetch(slab.data, at, 1, value)), count)


@routine
def _carry(slab: Slab, top: int, bottom: int, strips: Strips, strip: int, is_last: int) -> None:
    """Move a strip of the band into its totals, or at last the totals back."""
    zero, left = zeros(_TOTALS), strip * _STRIP * slab.pixel
    right = min(left + _STRIP * slab.pixel, slab.row)
    for y in range(top, bottom):
        for n in range(left, right, len(_TOTALS)):
            at, to = slab.base + y * slab.row + n, (y - top) * slab.row + n
            total = fetch(slab.data, at, 1, zero)
            if strips.has_totals[strip]:
                total += fetch(strips.totals, to, 1, zero)
            store(strips.totals, to, total, right - n)
            store(slab.data, at, total if is_last else zero, right - n)
    strips.terms[strip], strips.has_totals[strip] = 0, not is_last


@kernel
def _spread(
    first: int,
    stop: int,
    geometry: Any,
    plan: SpreadPlan,
    x: Maps,
    crops: Crops,
    lanes: Lanes,
    band: HostArray | None,
    buffer: HostArray | None,
    strips: Strips,
    scratch: HostArray,
) -> None:
    """Sum each item's band. Without `band` or `buffer`, the maps or crops are used in place."""
    blocks, bands = -(-x.channels // plan.block), -(-x.height // plan.rows)
    bins, step = crops.rows * crops.columns, as_int64(len(lanes))
    for item in range(first, stop):
        number, part = divmod(item, x.groups // plan.groups * blocks)
        group, channel = part // blocks, part % blocks * plan.block
        image, top = number // bands, number % bands * plan.rows
        bottom, count = min(top + plan.rows, x.height), min(plan.block, x.channels - channel)
        slab = slab_of(x, image, group, plan.groups, channel, count)
        own_bins = bins_of_group(crops, x, group, plan.groups)
        start, pixels = slab.base + top * slab.row, (bottom - top) * x.width
        if band is not None:
            row = x.width * step
            slab = Slab(band, -top * row, as_int64(0), as_int64(-1), row, step, as_int64(1), step)
        is_open = plan.is_first
        if is_open:
            at = slab.base + top * slab.row
            clear(slab.data, at, at + pixels * slab.pixel, filled(slab.data.dtype.type(0)))
        for strip in range(len(strips.terms)):  # Earlier batches count as a long sum.
            strips.terms[strip] = 0 if plan.is_first else MOST_TERMS
        for k in range(plan.first_box[image], plan.first_box[image + 1]):
            if plan.extents[k, TOP] >= bottom or plan.extents[k, BOTTOM] <= top:
                continue
            if band is not None and not is_open:
                transpose(
                    x.data,
                    start,
                    x.per_channel,
                    band,
                    as_int64(0),
                    step,
                    count,
                    pixels,
                    as_int64(AHEAD),
                )
            is_open = True
            left, right = plan.extents[k, LEFT], plan.extents[k, RIGHT] + _STRIP - 1
            for strip in range(left >> _SHIFT, min(right >> _SHIFT, len(strips.terms))):
                if strips.terms[strip] + plan.terms[k] > MOST_TERMS:
                    _carry(slab, top, bottom, strips, strip, as_int64(0))
                strips.terms[strip] += plan.terms[k]
            if buffer is not None:
                planes = (crops.box[k] * x.channels + channel) * bins
                transpose(
                    crops.data,
                    planes,
                    bins,
                    buffer,
                    as_int64(0),
                    step,
                    count,
                    bins,
                    as_int64(AHEAD),
                )
            crop = crop_of(
                crops, x, k, own_bins, channel, buffer, step, min(k + 1, len(crops.box) - 1)
            )
            spread_box(geometry, k, (top, bottom), slab, crop, zeros(lanes), scratch)
        for strip in range(len(strips.terms)):
            if strips.has_totals[strip]:
                _carry(slab, top, bottom, strips, strip, as_int64(1))
        if band is not None and is_open:
            transpose(
                band, as_int64(0), step, x.data, start, x.per_channel, pixels, count, as_int64(0)
            )


def spread(
    job: Callable[[Any], Any],
    batches: Iterable[Batch[Any]],
    grad: HostArray,
    grad_x: HostArray,
    terms: HostArray,
    scratch: int = 0,
) -> None:
    """Write `grad_x`. `job` makes the engine's tuple from a batch's geometry.

    `terms` comes from `Crowding`, and each thread gets `scratch` elements of scratch.
    """
    # Strips are carried between boxes, which cannot help if one box alone has too many terms.
    with in_float64(grad_x, terms.item(terms.argmax()) > MOST_TERMS) as sums:
        is_first = True
        for batch in batches:
            _spread_batch(job, batch, grad, sums, terms.take(batch.box), is_first, scratch)
            is_first = False
        if is_first:
            sums.fill(0)


def _spread_batch(
    job: Callable[[Any], Any],
    batch: Batch[Any],
    grad: HostArray,
    grad_x: HostArray,
    terms: HostArray,
    is_first: bool,
    scratch: int,
) -> None:
    maps, crops = maps_of(grad_x, grad.shape[1]), crops_of(grad, batch.box)
    is_interleaved = maps.per_pixel > 1
    is_direct = is_interleaved and maps.groups == 1 and crops.channels_last
    has_band = not is_interleaved and maps.channels >= VECTOR_CHANNELS
    lanes = (
        lanes_for(grad_x.dtype, maps.channels)
        if is_direct or has_band
        else lanes_of(grad_x.dtype, 1)
    )
    block, groups = (maps.channels, maps.groups) if is_interleaved else (len(lanes), 1)
    rows = max(_BAND_BYTES // (maps.width * block * groups * grad_x.itemsize), _LEAST_ROWS)
    bands = -(-maps.height // rows)
    rows = -(-maps.height // bands)
    extents = batch.geometry.extents
    first_box = batch.image.searchsorted(np.arange(len(grad_x) + 1))
    band_size = rows * maps.width * block * has_band
    buffer_size = crops.rows * crops.columns * block * (has_band and not crops.channels_last)
    can_drift = grad_x.dtype != FLOAT64 and (not is_first or terms.sum() > MOST_TERMS)
    count = -(-maps.width // _STRIP) if can_drift else 0
    totals_size = rows * maps.width * block * groups if can_drift else 0

    def allocate() -> tuple[Any, ...]:
        band, buffer = workspace(band_size, grad_x.dtype), workspace(buffer_size, crops.data.dtype)
        strips = Strips(np.empty(count), np.zeros(count, bool), np.empty(totals_size))
        return band, buffer, strips, np.zeros(scratch, grad_x.dtype)

    items = len(grad_x) * bands * maps.groups // groups * -(-maps.channels // block)
    work = summarise(extents).reads * maps.channels * (0.5 if len(lanes) > 4 else 4) + grad_x.size
    most = (grad_x.size + grad.size + 2**22) // (band_size + buffer_size + 2 * totals_size + 1)
    plan = SpreadPlan(first_box, extents, terms, rows, block, groups, is_first)
    arguments = job(batch.geometry), plan, maps, crops, lanes
    run_shared(_spread, items, work, *arguments, scratch=allocate, most_threads=most)
