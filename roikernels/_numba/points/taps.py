"""These helpers turn a query's points in one head into taps, with a point in each lane.

A tap off its level has the weight 0, and the pixel of its neighbour on the level.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.points import PointsJob
from roikernels._numba.jit import inline
from roikernels._numba.simd.memory import fetch, load, store
from roikernels._numba.simd.vectors import (
    Vector,
    cast,
    evens,
    floor,
    lane_numbers,
    odds,
    where,
    width,
)

LANES = 8
# A group of LANES points has this many vectors of pixels, and of numbers. Those begin with the four
# taps' pixels and weights, row by row. A point with no tap on its level has the first pixel -1.
PIXELS, NUMBERS = 4 * LANES, 12 * LANES
# Next come the bilinear factors, which are 0 for a row or column off the level. The last four are
# the point's weight times the level's side where that row or column is on the level, and else 0.
LEFT, RIGHT, TOP, BOTTOM = (n * LANES for n in range(4, 8))
HAS_LEFT, HAS_RIGHT, HAS_TOP, HAS_BOTTOM = (n * LANES for n in range(8, 12))


class Levels(NamedTuple):
    """These arrays give the level of each point, and are padded by a vector."""

    height: HostArray
    width: HostArray
    start: HostArray  # int32: its first pixel


def levels_of(job: PointsJob) -> Levels:
    shapes: Any = job.shapes
    sides, counts = [*shapes, (1, 1)], (*job.points, LANES)
    heights, widths = np.array(sides, job.real).T.repeat(counts, axis=1)
    starts = [*accumulate([height * width for height, width in sides[:-1]], initial=0)]
    return Levels(heights, widths, np.array(starts, np.int32).repeat(counts))


@inline
def _axis(position: Vector, side: Vector) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    """Return the lower pixel, both weights, and whether each pixel is on the level."""
    position = where((position < -2) | (position > side), -2, position)  # This keeps a NaN.
    low = floor(position)
    has_low, has_high = (low >= 0) & (low < side), (low >= -1) & (low < side - 1)
    fraction = position - low
    nothing = fraction * 0
    weights = where(has_low, 1 - fraction, nothing), where(has_high, fraction, nothing)
    return where(low >= 0, low, 0), weights[0], weights[1], has_low, has_high


@inline
def locate(
    locations: HostArray,
    weights: HostArray,
    sample: int,
    levels: Levels,
    point: int,
    pixels: HostArray,
    numbers: HostArray,
    group: int,
    zero: Vector,
    with_derivatives: bool,
) -> None:
    """Write one group's taps. It starts at `sample` in the arrays, and at `point` in its head."""
    first = fetch(locations, 2 * sample, 1, zero)
    second = fetch(locations, 2 * sample + width(zero), 1, zero)
    weight, whole = fetch(weights, sample, 1, zero), lane_numbers(zero, np.int32)
    columns, rows = load(levels.width, point, zero), load(levels.height, point, zero)
    position = odds(first, second) * rows - 0.5, evens(first, second) * columns - 0.5
    sides, start = (rows, columns), load(levels.start, point, whole)
    write_taps(position, weight, sides, start, sides, pixels, numbers, group, with_derivatives)


@inline
def write_taps(
    position: tuple[Vector, Vector],
    weight: Vector,
    sides: tuple[Vector, Vector],
    start: Vector,
    scales: tuple[Vector, Vector],
    pixels: HostArray,
    numbers: HostArray,
    group: int,
    with_derivatives: bool,
) -> None:
    """Write the taps of positions in pixels. Pairs are y, x, and `scales` multiply the slopes."""
    x, left, right, has_left, has_right = _axis(position[1], sides[1])
    y, top, bottom, has_top, has_bottom = _axis(position[0], sides[0])

    whole = lane_numbers(weight, np.int32)
    line = cast(sides[1], whole)
    pixel = cast(y, whole) * line + cast(x, whole) + start
    across = where(has_left & has_right, cast(1, whole), 0)
    below = pixel + where(has_top & has_bottom, line, 0)
    at = group * PIXELS
    store(pixels, at, where((has_left | has_right) & (has_top | has_bottom), pixel, -1))
    store(pixels, at + LANES, pixel + across)
    store(pixels, at + 2 * LANES, below)
    store(pixels, at + 3 * LANES, below + across)

    at, upper, lower = group * NUMBERS, weight * top, weight * bottom
    store(numbers, at, upper * left)
    store(numbers, at + LANES, upper * right)
    store(numbers, at + 2 * LANES, lower * left)
    store(numbers, at + 3 * LANES, lower * right)
    if with_derivatives:
        store(numbers, at + LEFT, left)
        store(numbers, at + RIGHT, right)
        store(numbers, at + TOP, top)
        store(numbers, at + BOTTOM, bottom)
        weight = weight + (right + bottom) * 0  # A NaN location spoils both of its gradients.
        along_x, along_y = weight * scales[1], weight * scales[0]
        store(numbers, at + HAS_LEFT, where(has_left, along_x, along_x * 0))
        store(numbers, at + HAS_RIGHT, where(has_right, along_x, along_x * 0))
        store(numbers, at + HAS_TOP, where(has_top, along_y, along_y * 0))
        store(numbers, at + HAS_BOTTOM, where(has_bottom, along_y, along_y * 0))
