"""This kernel writes the columns of a deformable convolution, or finds their gradients.

    columns[n, q, t, m] = mask[n, m, t, q] · Σ over its four taps of weight · value[n, pixel, m]

The shapes are those of `_core/points.py`. It locates a vector of output pixels at a time, and then
has the lanes across channels. A thread owns some output pixels, except that for the gradient of the
value it owns some channels. So even one image with one head is shared, and no sum's order changes.
"""

from typing import Any, NamedTuple

from roikernels._core.device import HostArray
from roikernels._numba.jit import inline, kernel
from roikernels._numba.points.backward import first_lanes, narrowed, point_gradients
from roikernels._numba.points.forward import channels_at
from roikernels._numba.points.taps import LANES, write_taps
from roikernels._numba.simd.memory import fetch, get, load, prefetch, store
from roikernels._numba.simd.vectors import Lanes, Vector, cast, fma, width, zeros

# This many output pixels go together, so that they read whole lines of each plane of the offsets.
RUN = 32


class Sizes(NamedTuple):
    """These are a tile's sizes, and how much of it one item of work takes."""

    height: int
    width: int
    heads: int
    channels: int
    queries: int
    first: int
    plane: int  # This is the number of output pixels in an image.
    run: int  # An item has this many queries,
    slices: int  # and one of this many slices of all heads' channels.


@inline
def _sample(
    value: HostArray,
    at: int,
    step: int,
    count: int,
    pixels: HostArray,
    numbers: HostArray,
    lane: int,
    columns: HostArray,
    to: int,
    zero: Vector,
) -> None:
    """Write `count` channels of one sample."""
    a, b = at + get(pixels, lane) * step, at + get(pixels, lane + LANES) * step
    c, d = at + get(pixels, lane + 2 * LANES) * step, at + get(pixels, lane + 3 * LANES) * step
    of_a, of_b = get(numbers, lane), get(numbers, lane + LANES)
    of_c, of_d = get(numbers, lane + 2 * LANES), get(numbers, lane + 3 * LANES)
    for channel in range(0, count, width(zero)):
        sums = zero + of_a  # Off the map this is 0, or NaN.
        if a >= at:
            sums = channels_at(value, a + channel, zero) * of_a
            sums = fma(channels_at(value, b + channel, zero), of_b, sums)
            sums = fma(channels_at(value, c + channel, zero), of_c, sums)
            sums = fma(channels_at(value, d + channel, zero), of_d, sums)
        store(columns, to + channel, sums, count - channel)


@inline
def _dots(
    value: HostArray,
    at: int,
    step: int,
    count: int,
    pixels: HostArray,
    dots: HostArray,
    lane: int,
    columns: HostArray,
    start: int,
    zero: Vector,
) -> None:
    """Write the terms of each tap's dot with one sample's gradient."""
    a = b = c = d = zero
    for channel in range(0, count if get(pixels, lane) >= 0 else 0, width(zero)):
        grad, left = channels_at(columns, start + channel, zero), count - channel
        tap = channels_at(value, at + channel + get(pixels, lane) * step, zero)
        a = first_lanes(left, fma(grad, tap, a), a, dots)
        tap = channels_at(value, at + channel + get(pixels, lane + LANES) * step, zero)
        b = first_lanes(left, fma(grad, tap, b), b, dots)
        tap = channels_at(value, at + channel + get(pixels, lane + 2 * LANES) * step, zero)
        c = first_lanes(left, fma(grad, tap, c), c, dots)
        tap = channels_at(value, at + channel + get(pixels, lane + 3 * LANES) * step, zero)
        d = first_lanes(left, fma(grad, tap, d), d, dots)
    store(dots, lane * LANES, narrowed(a))
    store(dots, (lane + LANES) * LANES, narrowed(b))
    store(dots, (lane + 2 * LANES) * LANES, narrowed(c))
    store(dots, (lane + 3 * LANES) * LANES, narrowed(d))


@inline
def _add(sums: HostArray, at: int, count: int, grad: Vector, weight: float) -> None:
    store(sums, at, fma(grad, weight, channels_at(sums, at, grad)), count)


@inline
def _spread(
    sums: HostArray,
    at: int,
    step: int,
    count: int,
    pixels: HostArray,
    numbers: HostArray,
    lane: int,
    columns: HostArray,
    start: int,
    zero: Vector,
) -> None:
    """Add `count` channels of one sample's gradient to its taps."""
    a, b = at + get(pixels, lane) * step, at + get(pixels, lane + LANES) * step
    c, d = at + get(pixels, lane + 2 * LANES) * step, at + get(pixels, lane + 3 * LANES) * step
    of_a, of_b = get(numbers, lane), get(numbers, lane + LANES)
    of_c, of_d = get(numbers, lane + 2 * LANES), get(numbers, lane + 3 * LANES)
    for channel in range(0, count if a >= at else 0, width(zero)):
        grad, left = channels_at(columns, start + channel, zero), count - channel
        _add(sums, a + channel, left, grad, of_a)
        _add(sums, b + channel, left, grad, of_b)
        _add(sums, c + channel, left, grad, of_c)
        _add(sums, d + channel, left, grad, of_d)


@kernel
def visit_samples(
    first: int,
    stop: int,
    value: HostArray,
    offsets: HostArray,
    mask: HostArray,
    columns: HostArray,
    gradients: tuple[HostArray, HostArray] | None,
    adds: bool | None,
    corners: tuple[HostArray, HostArray],
    taps: tuple[HostArray, HostArray],
    sizes: Sizes,
    point_lanes: Lanes,
    lanes: Lanes,
    pixels: HostArray,
    numbers: HostArray,
    dots: Any,
) -> None:
    """Write `columns`, unless they hold a gradient, as they do if an option is not None.

    Then write the `gradients` of the offsets and the mask, or with `adds` add to `value`. An absent
    mask or gradient is empty. `corners` and `taps` are the two parts of `Grid.positions`.
    """
    zero, no_points, points = zeros(lanes), zeros(point_lanes), len(taps[0])
    channels, plane, step = sizes.channels, sizes.plane, sizes.heads * sizes.channels
    runs, vectors = -(-sizes.queries // sizes.run), -(-step // width(zero))
    one, sides = no_points + 1, (cast(sizes.height, no_points), cast(sizes.width, no_points))
    for item in range(first, stop):
        rest, part = divmod(item, sizes.slices)
        image, begin = rest // runs, rest % runs * sizes.run
        end, origin = (
            min(begin + sizes.run, sizes.queries),
            image * sizes.height * sizes.width * step,
        )
        low = vectors * part // sizes.slices * width(zero)
        high = min(vectors * (part + 1) // sizes.slices * width(zero), step)
        first_head, end_head = low // channels, -(-high // channels)
        for run in range(begin, end, RUN):
            for point in range(points):
                for head in range(first_head, end_head):
                    channel = max(head * channels, low)
                    count, at = min((head + 1) * channels, high) - channel, origin + channel
                    planes = ((image * sizes.heads + head) * points + point) * plane
                    for query in range(run, min(run + RUN, end), LANES):
                        own, some = planes + sizes.first + query, min(end - query, LANES)
                        # There are too many planes for the hardware to prefetch.
                        later = (
                            points * plane
                            if head + 1 < end_head
                            else plane - (head - first_head) * points * plane
                        )
                        prefetch(offsets, planes + own + 2 * later)
                        prefetch(offsets, planes + own + 2 * later + plane)
                        prefetch(mask, own + later)
                        y = load(corners[0], query, no_points) + get(taps[0], point)
                        x = load(corners[1], query, no_points) + get(taps[1], point)
                        y += fetch(offsets, planes + own, 1, no_points)
                        x += fetch(offsets, planes + own + plane, 1, no_points)
                        factor = fetch(mask, own, 1, no_points) if mask.size else one
                        write_taps(
                            (y, x),
                            factor,
                            sides,
                            0,
                            (one, one),
                            pixels,
                            numbers,
                            0,
                            gradients is not None,
                        )
                        row = ((image * sizes.queries + query) * points + point) * step + channel
                        for lane in range(some):
                            to = row + lane * points * step
                            if gradients is not None:
                                _dots(value, at, step, count, pixels, dots, lane, columns, to, zero)
                            elif adds is not None:
                                _spread(
                                    value, at, step, count, pixels, numbers, lane, columns, to, zero
                                )
                            else:
                                _sample(
                                    value, at, step, count, pixels, numbers, lane, columns, to, zero
                                )
                        if gradients is not None:
                            x, y, factor = point_gradients(dots, numbers, no_points)
                            if gradients[0].size:
                                store(gradients[0], planes + own, y, some)
                                store(gradients[0], planes + own + plane, x, some)
                            if gradients[1].size:
                                store(gradients[1], own, factor, some)
