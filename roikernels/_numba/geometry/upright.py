"""This kernel writes the taps of upright boxes: the pixels that each bin reads, and their weights.

`boxes` is (K, 4), and a thread owns a run of them. The formulas are those of `_geometry`.
"""

from typing import Any, NamedTuple

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.geometry import Size
from roikernels._geometry import align, deformable, precise, whole_pixels
from roikernels._geometry.align import CLIP_MARGIN
from roikernels._geometry.taps import Axis, UprightGeometry
from roikernels._numba.boxes.slabs import BOTTOM, LEFT, LONGEST, READS, TOP
from roikernels._numba.boxes.taps import BoxTaps
from roikernels._numba.jit import as_int64, implements, inline, kernel
from roikernels._numba.simd.memory import assign, get

# The disk cache finds a formula's source through its name here.
moved_origin, _rounded = inline(deformable.moved_origin), inline(whole_pixels.round_half_away)
_sampled_bin, _samples_near_map = inline(align.sampled_bin), inline(align.samples_near_map)
_pixel_range, _edges = inline(whole_pixels.pixel_range), inline(whole_pixels.inclusive_edges)
_pixels_under, _half_hat = inline(precise.pixels_under), inline(precise.half_hat)
_derivatives_of = inline(precise.derivatives_of)


class Sampled(NamedTuple):
    samples: int
    aligned: bool


class Rounded(NamedTuple):
    rounding: whole_pixels.Rounding


class Integrated(NamedTuple):
    unused: int


def rule_of(geometry: UprightGeometry) -> Any:
    """Return the geometry's options, as a tuple whose type selects a version of `_bin_taps`."""
    if isinstance(geometry, align.Align):
        return Sampled(geometry.samples, geometry.aligned)
    if isinstance(geometry, whole_pixels.WholePixels):
        return Rounded(geometry.rounding())
    return Integrated(0)


def _bin_taps(
    rule: Any, axis: Axis, number: int, taps: BoxTaps, derivatives: Any, tap: int, end: int
) -> int:
    """Write a bin's taps from `tap` on, never reaching `end`, and return where they stop."""
    raise NotImplementedError


@implements(_bin_taps, Sampled)
def _merged_samples(
    rule: Sampled, axis: Axis, number: int, taps: BoxTaps, derivatives: Any, tap: int, end: int
) -> int:
    real = taps.weight.dtype.type
    zero, half, edge = real(0), real(0.5), real(axis.side - 1)
    origin, width, is_held = _sampled_bin(np, rule.aligned, axis, real(number), real)
    samples = real(rule.samples) if rule.samples else max(np.ceil(width), zero)
    t, stop, share = 0, as_int64(samples), real(1) / samples
    if stop > CLIP_MARGIN and not rule.samples:
        near = _samples_near_map(np, origin, np.float64(width) / samples, samples, axis.side)
        t, stop = as_int64(near[0]), as_int64(near[1])

    # Pixels rise, so only the sums of the last sample's two are still open.
    slot, last = tap - 2, -2
    lower = upper = lower_low = upper_low = lower_high = upper_high = 0.0
    while t < stop:
        centre, t = real(t) + half, t + 1
        centre = samples - centre if width < 0 else centre
        position = origin + centre * width / samples
        if not -1 <= position <= axis.side:
            continue
        clamped = min(max(position, zero), edge)
        below = as_int64(clamped)
        gain = min(below - last, 2)
        slot, last = min(slot + gain, end - 2), below
        stays, moves = np.float64(gain == 0), np.float64(gain == 1)
        above = (clamped - real(below)) * share
        lower, upper = lower * stays + upper * moves + (share - above), upper * stays + above
        assign(taps.pixel, slot, below)
        assign(taps.pixel, slot + 1, below + 1)
        assign(taps.weight, slot, lower)
        assign(taps.weight, slot + 1, upper)
        tap = slot + 1 + (clamped < edge)
        if derivatives is not None:
            rate = np.float64(share) * axis.scale * (0 <= position < edge)
            high = 0.0 if is_held else rate * (number + centre / np.float64(samples)) / axis.bins
            lower_low = lower_low * stays + upper_low * moves - (rate - high)
            lower_high = lower_high * stays + upper_high * moves - high
            upper_low, upper_high = upper_low * stays + (rate - high), upper_high * stays + high
            assign(derivatives, slot, lower_low)
            assign(derivatives, slot + 1, upper_low)
            assign(derivatives, len(taps.pixel) + slot, lower_high)
            assign(derivatives, len(taps.pixel) + slot + 1, upper_high)
    return tap


@implements(_bin_taps, Rounded)
def _range_of_pixels(
    rule: Rounded, axis: Axis, number: int, taps: BoxTaps, derivatives: None, tap: int, end: int
) -> int:
    real = taps.weight.dtype.type
    low, high = _pixel_range(np, rule.rounding, axis, real(number), real)
    pixel, stop = as_int64(low), as_int64(high)
    weight = real(1) / real(stop - pixel)
    while pixel < stop and tap < end:
        assign(taps.pixel, tap, pixel)
        assign(taps.weight, tap, weight)
        pixel, tap = pixel + 1, tap + 1
    return tap


@implements(_bin_taps, Integrated)
def _mean_hats(
    rule: Integrated, axis: Axis, number: int, taps: BoxTaps, derivatives: Any, tap: int, end: int
) -> int:
    low, high = axis.low * axis.scale, axis.high * axis.scale
    width = np.float64((high - low) / axis.bins) if high > low else 0.0
    pixel, count = _pixels_under(np, low + number * width, width, np.float64(axis.side))
    stop = min(tap + as_int64(count), end)
    while tap < stop:
        offset = (low - pixel) + number * width
        rise, fall = _half_hat(offset, width, -1.0), _half_hat(offset, width, 0.0)
        assign(taps.pixel, tap, pixel)
        assign(taps.weight, tap, rise[0] + fall[0])
        if derivatives is not None:
            by_low, by_high = _derivatives_of(rise, fall, number, axis.bins)
            assign(derivatives, tap, by_low * axis.scale)
            assign(derivatives, len(taps.pixel) + tap, by_high * axis.scale)
        pixel, tap = pixel + 1, tap + 1
    return tap


@kernel
def tabulate(
    first: int,
    stop: int,
    rule: Any,
    boxes: HostArray,
    scale: float,
    sides: Size,
    box: HostArray,
    room: HostArray,
    taps: BoxTaps,
) -> None:
    """Write the taps of each `box` from its `room` on, and record the rows and columns read."""
    real = taps.weight.dtype.type
    for k in range(first, stop):
        tap, end = get(room, k) - get(room, 0), get(room, k + 1) - get(room, 0)
        at, extents = k * taps.start.shape[1], k * taps.extents.shape[1]
        reads, longest = 1, 0
        for is_x in range(2):
            corner, bins = 4 * get(box, k) + 1 - is_x, taps.columns if is_x else taps.rows
            axis = Axis(get(boxes, corner), get(boxes, corner + 2), scale, real(bins), sides[is_x])
            low, high, before = axis.side, 0, tap
            for number in range(bins):
                assign(taps.start, at, tap)
                start, tap = tap, _bin_taps(rule, axis, number, taps, taps.derivatives, tap, end)
                at, longest = at + 1, max(longest, tap - start)
                if start < tap:
                    low = min(low, get(taps.pixel, start))
                    high = max(high, get(taps.pixel, tap - 1) + 1)
            assign(taps.extents, extents + is_x * LEFT, min(low, high))
            assign(taps.extents, extents + is_x * LEFT + 1, high)
            reads *= tap - before
        assign(taps.start, at, tap)
        assign(taps.extents, extents + READS, reads)
        assign(taps.extents, extents + LONGEST, 2 * longest)
        if not reads:
            assign(taps.extents, extents + BOTTOM, get(taps.extents, extents + TOP))
