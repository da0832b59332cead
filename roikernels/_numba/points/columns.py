"""This kernel writes the columns of a deformable convolution, or finds their gradients.

    columns[n, q, t, m] = mask[n, m, t, q] · Σ over its four taps of weight · value[n, pixel, m]

The shapes are those of `_core/points.py`. It locates a vector of output pixels at a time, and then
has the lanes across channels. A thread owns some output pixels, except that for the gradient of the
value it owns some channels. So even one image with one head is shared, and no sum's order changes.
"""

from typing import NamedTuple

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
    run: int  # An item has at most this many queries.
    slices: int  # This many items share the channels of all heads.


class _Head(NamedTuple):
    """This describes the channels of one head that an item has."""

    at: int  # They start here in the value's first pixel.
    step: int  # The next pixel is this far on.
    channels: int
    zero: Vector
    # This has an item if they are exactly one vector. Being a type, it removes the loops and tests,
    # which would double the time for such a narrow head.
    single: tuple[int, ...]


@inline
def _load(array: HostArray, at: int, head: _Head) -> Vector:
    return load(array, at, head.zero) if len(head.single) else channels_at(array, at, head.zero)


@inline
def _corners(head: _Head, pixels: HostArray, lane: int) -> tuple[int, int, int, int]:
    """Return where a sample's four taps start in the value."""
    a, b = get(pixels, lane), get(pixels, lane + LANES)
    c, d = get(pixels, lane + 2 * LANES), get(pixels, lane + 3 * LANES)
    at, step = head.at, head.step
    return at + a * step, at + b * step, at + c * step, at + d * step


@inline
def _weights(numbers: HostArray, lane: int) -> tuple[float, float, float, float]:
    a, b = get(numbers, lane), get(numbers, lane + LANES)
    return a, b, get(numbers, lane + 2 * LANES), get(numbers, lane + 3 * LANES)


@inline
def _sample(
    value: HostArray,
    head: _Head,
    pixels: HostArray,
    numbers: HostArray,
    lane: int,
    columns: HostArray,
    to: int,
) -> None:
    """Write one sample's channels."""
    (a, b, c, d), weights = _corners(head, pixels, lane), _weights(numbers, lane)
    for channel in range(0, head.channels, width(head.zero)):
        sums = head.zero + weights[0]  # Off the map this is 0, or NaN.
        if get(pixels, lane) >= 0:
            sums = _load(value, a + channel, head) * weights[0]
            sums = fma(_load(value, b + channel, head), weights[1], sums)
            sums = fma(_load(value, c + channel, head), weights[2], sums)
            sums = fma(_load(value, d + channel, head), weights[3], sums)
        store(columns, to + channel, sums, head.channels - channel)


@inline
def _dot(
    value: HostArray,
    head: _Head,
    pixels: HostArray,
    dots: HostArray,
    lane: int,
    grads: HostArray,
    at: int,
) -> None:
    """Write the terms of each tap's dot with one sample's gradient."""
    corners = _corners(head, pixels, lane)
    a = b = c = d = head.zero
    for channel in range(0, head.channels if get(pixels, lane) >= 0 else 0, width(head.zero)):
        grad, left = _load(grads, at + channel, head), head.channels - channel
        a = first_lanes(left, fma(grad, _load(value, corners[0] + channel, head), a), a, dots)
        b = first_lanes(left, fma(grad, _load(value, corners[1] + channel, head), b), b, dots)
        c = first_lanes(left, fma(grad, _load(value, corners[2] + channel, head), c), c, dots)
        d = first_lanes(left, fma(grad, _load(value, corners[3] + channel, head), d), d, dots)
    store(dots, lane * LANES, narrowed(a))
    store(dots, (lane + LANES) * LANES, narrowed(b))
    store(dots, (lane + 2 * LANES) * LANES, narrowed(c))
    store(dots, (lane + 3 * LANES) * LANES, narrowed(d))


@inline
def _spread(
    sums: HostArray,
    head: _Head,
    pixels: HostArray,
    numbers: HostArray,
    lane: int,
    grads: HostArray,
    at: int,
) -> None:
    """Add one sample's gradient to its taps."""
    (a, b, c, d), weights = _corners(head, pixels, lane), _weights(numbers, lane)
    for channel in range(0, head.channels if get(pixels, lane) >= 0 else 0, width(head.zero)):
        grad, left = _load(grads, at + channel, head), head.channels - channel
        store(sums, a + channel, fma(grad, weights[0], _load(sums, a + channel, head)), left)
        store(sums, b + channel, fma(grad, weights[1], _load(sums, b + channel, head)), left)
        store(sums, c + channel, fma(grad, weights[2], _load(sums, c + channel, head)), left)
        store(sums, d + channel, fma(grad, weights[3], _load(sums, d + channel, head)), left)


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
    single: tuple[int, ...],
    pixels: HostArray,
    numbers: HostArray,
    dots: HostArray,
) -> None:
    """Write `columns`, unless they hold a gradient, as they do if an option is not None.

    Then write the `gradients` of the offsets and the mask, or with `adds` add to `value`. An absent
    mask or gradient is empty. `corners` and `taps` are the two parts of `Grid.positions`.
    """
    zero, no_points, points = zeros(lanes), zeros(point_lanes), len(taps[0])
    channels, plane, step = sizes.channels, sizes.plane, sizes.heads * sizes.channels
    runs, vectors = -(-sizes.queries // sizes.run), -(-step // width(zero))
    sides = cast(sizes.height, no_points), cast(sizes.width, no_points)
    ones, has_slopes = (no_points + 1, no_points + 1), gradients is not None
    for item in range(first, stop):
        rest, part = divmod(item, sizes.slices)
        image, begin = rest // runs, rest % runs * sizes.run
        end = min(begin + sizes.run, sizes.queries)
        origin = image * sizes.height * sizes.width * step
        low = vectors * part // sizes.slices * width(zero)
        high = min(vectors * (part + 1) // sizes.slices * width(zero), step)
        for run in range(begin, end, RUN):
            for number in range(low // channels, -(-high // channels)):
                channel = max(number * channels, low)
                count = width(zero) if len(single) else min((number + 1) * channels, high) - channel
                head = _Head(origin + channel, step, count, zero, single)
                for point in range(points):
                    planes = ((image * sizes.heads + number) * points + point) * plane
                    for query in range(run, min(run + RUN, end), LANES):
                        own, some = planes + sizes.first + query, min(end - query, LANES)
                        # There are too many planes for the hardware to prefetch.
                        prefetch(offsets, planes + own + 4 * plane)
                        prefetch(offsets, planes + own + 5 * plane)
                        prefetch(mask, own + 2 * plane)
                        y = load(corners[0], query, no_points) + get(taps[0], point)
                        x = load(corners[1], query, no_points) + get(taps[1], point)
                        y += fetch(offsets, planes + own, 1, no_points)
                        x += fetch(offsets, planes + own + plane, 1, no_points)
                        factor = fetch(mask, own, 1, no_points) if mask.size else ones[0]
                        write_taps((y, x), factor, sides, 0, ones, pixels, numbers, 0, has_slopes)
                        row = ((image * sizes.queries + query) * points + point) * step + channel
                        for lane in range(some):
                            at = row + lane * points * step
                            if gradients is not None:
                                _dot(value, head, pixels, dots, lane, columns, at)
                            elif adds is not None:
                                _spread(value, head, pixels, numbers, lane, columns, at)
                            else:
                                _sample(value, head, pixels, numbers, lane, columns, at)
                        if gradients is not None:
                            x, y, factor = point_gradients(dots, numbers, no_points)
                            if gradients[0].size:
                                store(gradients[0], planes + own, y, some)
                                store(gradients[0], planes + own + plane, x, some)
                            if gradients[1].size:
                                store(gradients[1], own, factor, some)
