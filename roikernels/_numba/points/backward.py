"""This kernel finds the three gradients of deformable attention in one pass over the points.

    grad_value[n, pixel, m] = Σ over the taps on that pixel of weight · grad[n, q, m]

Those of a point's weight and location combine its taps' dots, grad[n, q, m] · value[n, pixel, m].
The shapes are those of `_core/points.py`. A thread owns one head of one image, on a *band* of
levels, and keeps that head's pixels and their sums dense. In the caller's arrays they are a power
of two apart, so that they would share few sets of the cache, and share lines with other threads.
"""

from typing import Any, NamedTuple

from roikernels._core.device import HostArray
from roikernels._numba.jit import inline, kernel
from roikernels._numba.points import taps
from roikernels._numba.points.forward import channels_at
from roikernels._numba.points.taps import LANES, Levels, locate
from roikernels._numba.simd.memory import LINE, assign, get, load, prefetch, store
from roikernels._numba.simd.vectors import (
    Lanes,
    Vector,
    VectorType,
    evens,
    fma,
    fold,
    interleaved,
    lane_numbers,
    odds,
    primitive,
    where,
    width,
    zeros,
)

# One head's rows are too far apart for the hardware to prefetch.
_AHEAD, _PIXELS_AHEAD = 4, 12
_TERMS_PER_FLUSH = 255


class Scratch(NamedTuple):
    """This is a thread's scratch. A row is one pixel's channels. Each array has a spare vector."""

    grad: Any  # This is one row.
    value: Any  # This and the next two have a row for each pixel of the band.
    sums: Any
    totals: Any  # A long sum continues here, if `is_flushed`.
    dots: Any  # (4, LANES, LANES): for each tap and point, the terms of its dot
    numbers: Any
    pixels: HostArray
    # This uint8 counts the points whose first tap is the pixel, since its last flush.
    terms: HostArray
    is_flushed: HostArray
    is_staged: HostArray  # This says whether a pixel's rows and counts have been set up.


@primitive
def narrowed(vector: Any) -> Any:
    """Add a vector's halves until it has LANES."""
    return VectorType(vector.dtype, LANES), lambda _, builder, a: fold(builder, a, LANES)


@inline
def first_lanes(count: int, chosen: Vector, other: Vector, like: HostArray) -> Vector:
    """Return `count` lanes of `chosen`, then `other`. Only a narrow vector passes a row's end."""
    is_ragged = width(chosen) == LANES
    return where(lane_numbers(chosen, like) < count, chosen, other) if is_ragged else chosen


@inline
def _prefetch_row(array: HostArray, at: int, row: int) -> None:
    for channel in range(0, row + LINE - 1, LINE):
        prefetch(array, at + channel)


@inline
def _copy_row(source: HostArray, at: int, row: int, slab: HostArray, to: int, zero: Vector) -> None:
    for channel in range(0, row, width(zero)):
        store(slab, to + channel, channels_at(source, at + channel, zero))


@inline
def _stage(
    scratch: Scratch, pixel: int, value: HostArray, at: int, row: int, sums: bool, zero: Vector
) -> None:
    """Copy a pixel's row from `value[at]` unless that is empty, and clear any `sums`."""
    for channel in range(0, row, width(zero)):
        to, count = pixel * row + channel, row - channel
        if value.size:
            store(scratch.value, to, channels_at(value, at + channel, zero), count)
        if sums:
            store(scratch.sums, to, zero, count)
    assign(scratch.terms, pixel, 0)
    assign(scratch.is_flushed, pixel, 0)
    assign(scratch.is_staged, pixel, 1)


@inline
def _flush(scratch: Scratch, pixel: int, line: int, end: int, row: int, zero: Vector) -> None:
    """Move the sums of four pixels to their totals, and leave the rounding error behind."""
    for tap in range(4):
        each = pixel + tap % 2 + tap // 2 * line
        for at in range(each * row, (each + (each < end)) * row, width(zero)):
            sums, stored = load(scratch.sums, at, zero), load(scratch.totals, at, zero)
            earlier = stored if get(scratch.is_flushed, each) else zero
            total, count = earlier + sums, (each + 1) * row - at
            error = where(total * 0 == 0, sums - (total - earlier), zero)
            store(scratch.totals, at, first_lanes(count, total, stored, scratch.sums))
            store(scratch.sums, at, first_lanes(count, error, sums, scratch.sums))
        if each < end:
            assign(scratch.is_flushed, each, 1)


@inline
def _pair_sums(a: Vector, b: Vector) -> Vector:
    return evens(a, b) + odds(a, b)


@inline
def _finish_dots(dots: HostArray, zero: Vector) -> None:
    """Leave each tap's dots, a point in each lane, as its first vector."""
    for tap in range(0, 4 * LANES * LANES, LANES * LANES):
        a = _pair_sums(load(dots, tap, zero), load(dots, tap + LANES, zero))
        b = _pair_sums(load(dots, tap + 2 * LANES, zero), load(dots, tap + 3 * LANES, zero))
        c = _pair_sums(load(dots, tap + 4 * LANES, zero), load(dots, tap + 5 * LANES, zero))
        d = _pair_sums(load(dots, tap + 6 * LANES, zero), load(dots, tap + 7 * LANES, zero))
        store(dots, tap, _pair_sums(_pair_sums(a, b), _pair_sums(c, d)))


@inline
def point_gradients(dots: HostArray, numbers: HostArray, zero: Vector) -> tuple[Vector, ...]:
    """Return the gradients of a group's x, y and weights, from the terms of its taps' dots."""
    _finish_dots(dots, zero)
    tap = LANES * LANES
    a, b = load(dots, 0, zero), load(dots, tap, zero)
    c, d = load(dots, 2 * tap, zero), load(dots, 3 * tap, zero)
    left, right = load(numbers, taps.LEFT, zero), load(numbers, taps.RIGHT, zero)
    top, bottom = load(numbers, taps.TOP, zero), load(numbers, taps.BOTTOM, zero)
    upper, lower = a * left + b * right, c * left + d * right
    x = (b * top + d * bottom) * load(numbers, taps.HAS_RIGHT, zero)
    x = x - (a * top + c * bottom) * load(numbers, taps.HAS_LEFT, zero)
    y = lower * load(numbers, taps.HAS_BOTTOM, zero) - upper * load(numbers, taps.HAS_TOP, zero)
    return x, y, upper * top + lower * bottom


@inline
def _write_point_gradients(
    scratch: Scratch,
    grad_locations: HostArray,
    grad_weights: HostArray,
    at: int,
    count: int,
    zero: Vector,
) -> None:
    x, y, weight = point_gradients(scratch.dots, scratch.numbers, zero)
    if grad_weights.size:
        store(grad_weights, at, weight, count)
    if grad_locations.size:
        first, second = interleaved(x, y)
        store(grad_locations, 2 * at, first, 2 * count)
        if 2 * count > LANES:
            store(grad_locations, 2 * at + LANES, second, 2 * count - LANES)


@inline
def _dot(scratch: Scratch, origin: int, row: int, lane: int, tap: int, zero: Vector) -> None:
    at = (get(scratch.pixels, tap * LANES + lane) - origin) * row
    terms = load(scratch.value, at, zero) * load(scratch.grad, 0, zero)
    terms, channel = first_lanes(row, terms, zero, scratch.sums), width(zero)
    while channel < row:
        more = fma(
            load(scratch.value, at + channel, zero), load(scratch.grad, channel, zero), terms
        )
        terms, channel = (
            first_lanes(row - channel, more, terms, scratch.sums),
            channel + width(zero),
        )
    store(scratch.dots, (tap * LANES + lane) * LANES, narrowed(terms))


@inline
def _add(scratch: Scratch, origin: int, row: int, channel: int, entry: int, grad: Vector) -> None:
    at = (get(scratch.pixels, entry) - origin) * row + channel
    earlier = load(scratch.sums, at, grad)
    sums = fma(grad, get(scratch.numbers, entry), earlier)
    store(scratch.sums, at, first_lanes(row - channel, sums, earlier, scratch.sums))


@kernel
def spread_heads(
    first: int,
    stop: int,
    grad: HostArray,
    value: HostArray,
    locations: HostArray,
    weights: HostArray,
    grad_value: HostArray,
    grad_locations: HostArray,
    grad_weights: HostArray,
    bands: HostArray,
    is_sparse: bool,
    shape: tuple[int, int, int, int, int],
    levels: Levels,
    point_lanes: Lanes,
    lanes: Lanes,
    scratch: Scratch,
) -> None:
    """Sum one band of one head for each item. An array that is not wanted is empty.

    If `is_sparse`, only the pixels that points read are staged, and `grad_value` starts as zeros.
    """
    image_pixels, heads, channels, queries, points = shape
    zero, no_points, row = zeros(lanes), zeros(point_lanes), channels
    has_sums = grad_value.size > 0
    for item in range(first, stop):
        band, head, image = (
            item % len(bands),
            item // len(bands) % heads,
            item // len(bands) // heads,
        )
        first_point, origin = get(bands, 4 * band), get(bands, 4 * band + 1)
        end_point, pixels = get(bands, 4 * band + 2), get(bands, 4 * band + 3) - origin
        head_at, step = (
            ((image * image_pixels + origin) * heads + head) * channels,
            heads * channels,
        )
        for pixel in range(pixels):
            if is_sparse:
                assign(scratch.is_staged, pixel, 0)
            else:
                if value.size:
                    _prefetch_row(value, head_at + (pixel + _PIXELS_AHEAD) * step, row)
                _stage(scratch, pixel, value, head_at + pixel * step, row, has_sums, zero)

        for query in range(image * queries, (image + 1) * queries):
            own = query * heads + head
            _prefetch_row(grad, own * channels + _AHEAD * step, row)
            _copy_row(grad, own * channels, channels, scratch.grad, 0, zero)
            for point in range(first_point, end_point, LANES):
                sample, count = own * points + point, min(end_point - point, LANES)
                later = sample + _AHEAD * heads * points
                prefetch(locations, 2 * later)
                prefetch(weights, later)
                locate(
                    locations,
                    weights,
                    sample,
                    levels,
                    point,
                    scratch.pixels,
                    scratch.numbers,
                    0,
                    no_points,
                    True,
                )
                for entry in range(4 * LANES if is_sparse else 0):
                    lane, pixel = entry % LANES, get(scratch.pixels, entry) - origin
                    is_read = lane < count and get(scratch.pixels, lane) >= 0
                    if is_read and not get(scratch.is_staged, pixel):
                        _stage(scratch, pixel, value, head_at + pixel * step, row, has_sums, zero)
                for lane in range(count):
                    pixel = get(scratch.pixels, lane)
                    if pixel < 0:
                        for tap in range(4):
                            store(scratch.dots, (tap * LANES + lane) * LANES, no_points)
                        continue
                    if value.size:
                        _dot(scratch, origin, row, lane, 0, zero)
                        _dot(scratch, origin, row, lane, 1, zero)
                        _dot(scratch, origin, row, lane, 2, zero)
                        _dot(scratch, origin, row, lane, 3, zero)
                    if not grad_value.size:
                        continue
                    for channel in range(0, row, width(zero)):
                        upstream = load(scratch.grad, channel, zero)
                        _add(scratch, origin, row, channel, lane, upstream)
                        _add(scratch, origin, row, channel, lane + LANES, upstream)
                        _add(scratch, origin, row, channel, lane + 2 * LANES, upstream)
                        _add(scratch, origin, row, channel, lane + 3 * LANES, upstream)
                    terms = get(scratch.terms, pixel - origin)
                    assign(scratch.terms, pixel - origin, terms + 1)
                    if terms == _TERMS_PER_FLUSH:
                        line = int(get(levels.width, point + lane))
                        end = get(levels.start, point + lane) - origin
                        end += line * int(get(levels.height, point + lane))
                        _flush(scratch, pixel - origin, line, end, row, zero)
                if value.size:
                    _write_point_gradients(
                        scratch, grad_locations, grad_weights, sample, count, no_points
                    )

        for pixel in range(pixels if has_sums else 0):
            if not get(scratch.is_staged, pixel):
                continue
            if not is_sparse:
                _prefetch_row(grad_value, head_at + (pixel + _PIXELS_AHEAD) * step, row)
            for channel in range(0, channels, width(zero)):
                sums = load(scratch.sums, pixel * row + channel, zero)
                if get(scratch.is_flushed, pixel):
                    sums += load(scratch.totals, pixel * row + channel, zero)
                store(grad_value, head_at + pixel * step + channel, sums, channels - channel)
