"""The taps of upright boxes: for each bin of each axis, the pixels that it reads and their weights.

`boxes` is (K, 4). A thread owns a run of them. Each rule is its namesake's in `_geometry`, computed
in the same order. Constants take the boxes' type first, or Numba would compute in float64.
"""

from typing import Any, NamedTuple

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.geometry import Size
from roikernels._geometry import precise
from roikernels._geometry.align import CLIP_MARGIN, Align
from roikernels._geometry.taps import UprightGeometry
from roikernels._geometry.whole_pixels import BinMax, BinMean
from roikernels._numba.boxes.slabs import BOTTOM, LEFT, LONGEST, READS, TOP
from roikernels._numba.boxes.taps import BoxTaps
from roikernels._numba.jit import as_int64, implements, inline, kernel
from roikernels._numba.simd.memory import assign, get

_pixels_under = inline(precise.pixels_under)
_half_hat = inline(precise.half_hat)
_derivatives_of = inline(precise.derivatives_of)


class Sampled(NamedTuple):
    samples: int
    aligned: bool


class WholePixels(NamedTuple):
    rounds_first: bool
    added: int  # to the box's size
    trimmed: int  # from the map's


class Integrated(NamedTuple):
    unused: int


_RULES: dict[type, Any] = {
    Align: lambda geometry: Sampled(geometry.samples, geometry.aligned),
    BinMean: lambda g: WholePixels(not g.round_after_scaling, 0, int(g.round_after_scaling)),
    BinMax: lambda geometry: WholePixels(False, 1, 0),
    precise.Precise: lambda geometry: Integrated(0),
}


def rule_of(geometry: UprightGeometry) -> Any:
    return _RULES[type(geometry)](geometry)


class Axis(NamedTuple):
    """One axis of one box. The first three have the boxes' type."""

    low: Any
    high: Any
    scale: Any
    bins: int
    side: int
    end: int  # of the box's room for taps, which is more than it can need


def _bin_taps(
    rule: Any, axis: Axis, number: int, taps: BoxTaps, derivatives: HostArray | None, tap: int
) -> int:
    """Write a bin's taps from `tap` on, and return where they end."""
    raise NotImplementedError


@implements(_bin_taps, Sampled)
def _merged_samples(
    rule: Sampled, axis: Axis, number: int, taps: BoxTaps, derivatives: HostArray | None, tap: int
) -> int:
    real = taps.weight.dtype.type
    zero, half, one, edge = real(0), real(0.5), real(1), real(axis.side - 1)
    shift = half if rule.aligned else zero
    low = axis.low * axis.scale - shift
    size = (axis.high * axis.scale - shift) - low
    is_held = size < 1 and not rule.aligned
    width = (one if is_held else size) / real(axis.bins)
    origin = low + real(number) * width
    samples = real(rule.samples) if rule.samples else max(np.ceil(width), zero)
    t, stop, share = 0, as_int64(samples), one / samples
    if stop > CLIP_MARGIN and not rule.samples:
        step = np.float64(width) / samples
        t = as_int64(max(np.floor((-1 - origin) / step) - CLIP_MARGIN, 0.0))
        stop = as_int64(min(np.ceil((axis.side - origin) / step) + CLIP_MARGIN, stop))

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
        slot, last = min(slot + gain, axis.end - 2), below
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


@inline
def round_half_away(value: Any) -> Any:
    whole = np.trunc(value)
    return whole + np.trunc((value - whole) + (value - whole))


@implements(_bin_taps, WholePixels)
def _range_of_pixels(
    rule: WholePixels, axis: Axis, number: int, taps: BoxTaps, derivatives: None, tap: int
) -> int:
    real = taps.weight.dtype.type
    scale, first, last = (
        real(1) if rule.rounds_first else axis.scale,
        real(number),
        real(number + 1),
    )
    start, end = round_half_away(axis.low * scale), round_half_away(axis.high * scale)
    if rule.rounds_first:
        start, end = start * axis.scale, (end + real(1)) * axis.scale
        width = max(end - start, real(0.1)) / real(axis.bins)
        low, high = np.floor(width * first + start), np.ceil(width * last + start)
    else:
        width = max(end - start + real(rule.added), real(1)) / real(axis.bins)
        low, high = np.floor(width * first) + start, np.ceil(width * last) + start
    side = real(axis.side - rule.trimmed)
    pixel, stop = as_int64(min(max(low, real(0)), side)), as_int64(min(max(high, real(0)), side))
    weight = real(1) / real(stop - pixel)
    while pixel < stop and tap < axis.end:
        assign(taps.pixel, tap, pixel)
        assign(taps.weight, tap, weight)
        pixel, tap = pixel + 1, tap + 1
    return tap


@implements(_bin_taps, Integrated)
def _mean_hats(
    rule: Integrated,
    axis: Axis,
    number: int,
    taps: BoxTaps,
    derivatives: HostArray | None,
    tap: int,
) -> int:
    low, high = axis.low * axis.scale, axis.high * axis.scale
    width = np.float64((high - low) / taps.weight.dtype.type(axis.bins)) if high > low else 0.0
    pixel, count = _pixels_under(low + number * width, width, np.float64(axis.side))
    stop = min(tap + as_int64(count), axis.end)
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
    """Write the taps of each `box` from its `room` on, and measure its extents."""
    for k in range(first, stop):
        tap, end = get(room, k) - get(room, 0), get(room, k + 1) - get(room, 0)
        at, extents = k * taps.start.shape[1], k * taps.extents.shape[1]
        reads, longest = 1, 0
        for is_x in range(2):
            corner, bins = 4 * get(box, k) + 1 - is_x, taps.columns if is_x else taps.rows
            axis = Axis(get(boxes, corner), get(boxes, corner + 2), scale, bins, sides[is_x], end)
            low, high, before = axis.side, 0, tap
            for number in range(bins):
                assign(taps.start, at, tap)
                start, tap = tap, _bin_taps(rule, axis, number, taps, taps.derivatives, tap)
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
