"""out[n, q, m, d] = Σ over points t and their four taps of weight · value[n, pixel, m, d].

The shapes are those of `_core/points.py`. A thread owns a run of queries, with the lanes across
channels. It locates all of a query's points first, so that their pixels load side by side.
"""

from roikernels._core.device import HostArray
from roikernels._core.types import LONG_SUM
from roikernels._numba.jit import inline, kernel
from roikernels._numba.points.taps import LANES, NUMBERS, PIXELS, Levels, locate
from roikernels._numba.simd.memory import fetch, get, load, store
from roikernels._numba.simd.vectors import Lanes, Vector, fma, width, zeros

_GROUPS_PER_SUM = LONG_SUM // LANES


@inline
def channels_at(array: HostArray, at: int, zero: Vector) -> Vector:
    """Load a vector of channels. Only the narrowest one can pass the array's end."""
    return fetch(array, at, 1, zero) if width(zero) == LANES else load(array, at, zero)


@kernel
def sum_queries(
    first: int,
    stop: int,
    value: HostArray,
    locations: HostArray,
    weights: HostArray,
    out: HostArray,
    shape: tuple[int, int, int, int, int],
    levels: Levels,
    point_lanes: Lanes,
    lanes: Lanes,
    pixels: HostArray,
    numbers: HostArray,
) -> None:
    image_pixels, heads, channels, queries, points = shape
    groups, step, zero = (points + LANES - 1) // LANES, heads * channels, zeros(lanes)
    no_points = zeros(point_lanes)
    for query in range(first, stop):
        for head in range(heads):
            for group in range(groups):
                point, place = group * LANES, head * groups + group
                sample = (query * heads + head) * points + point
                locate(
                    locations,
                    weights,
                    sample,
                    levels,
                    point,
                    pixels,
                    numbers,
                    place,
                    no_points,
                    False,
                )
        image = query // queries * image_pixels * step
        for head in range(heads):
            for channel in range(0, channels, width(zero)):
                at, upper, lower, total = image + head * channels + channel, zero, zero, zero
                for group in range(groups):
                    p = (head * groups + group) * PIXELS
                    w = (head * groups + group) * NUMBERS
                    for _ in range(min(points - group * LANES, LANES)):
                        pixel = get(pixels, p)
                        if pixel < 0:
                            upper += get(numbers, w)  # This adds 0, or NaN.
                        else:
                            tap = channels_at(value, at + pixel * step, zero)
                            upper = fma(tap, get(numbers, w), upper)
                            tap = channels_at(value, at + get(pixels, p + LANES) * step, zero)
                            upper = fma(tap, get(numbers, w + LANES), upper)
                            tap = channels_at(value, at + get(pixels, p + 2 * LANES) * step, zero)
                            lower = fma(tap, get(numbers, w + 2 * LANES), lower)
                            tap = channels_at(value, at + get(pixels, p + 3 * LANES) * step, zero)
                            lower = fma(tap, get(numbers, w + 3 * LANES), lower)
                        p, w = p + 1, w + 1
                    if (group + 1) % _GROUPS_PER_SUM == 0:
                        total, upper, lower = total + (upper + lower), zero, zero
                to = query * step + head * channels + channel
                store(out, to, total + (upper + lower), channels - channel)
