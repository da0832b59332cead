"""Sample u of row v lies at (x, y) / depth, where (x, y, depth) = matrix[k] @ (u, v, 1).

The matrices are (boxes, 3, 3). Positions are computed eight at a time, in float64.
"""

from typing import NamedTuple

import numpy as np

from roikernels._core.device import HostArray
from roikernels._numba.jit import as_int64, inline
from roikernels._numba.simd.memory import flat, get
from roikernels._numba.simd.vectors import (
    Vector,
    at_least,
    at_most,
    cast,
    floor,
    fma,
    lane_numbers,
    zeros,
)

TOGETHER = 8
STRETCH = 64  # samples that are located before any is read
_POSITIONS = (0.0,) * TOGETHER


# The columns of `Grids.grid`. A bin has EACH_V by EACH_U samples, and the rows from FIRST_ROW up to
# STOP_ROW count. Of a huge box's rows only a part is on the map.
EACH_V, EACH_U, FIRST_ROW, STOP_ROW, ROW_LENGTH, IS_HUGE, IMAGE, GRID = range(8)
NO_MASK = flat(np.empty(0, bool))


class Grids(NamedTuple):
    """The samples of some boxes. One more than `margin` outside the edge pixels counts as 0."""

    matrix: HostArray
    grid: HostArray
    extents: HostArray
    margin: float
    height: int
    width: int
    box: HostArray
    mask: HostArray  # to fill, unless it is empty


class Line(NamedTuple):
    """A row of samples on a map, in homogeneous coordinates: its origin, and a step along it."""

    x: float
    y: float
    depth: float
    x_step: float
    y_step: float
    depth_step: float
    height: int
    width: int
    margin: float


@inline
def line_of(matrices: HostArray, k: int, v: int, height: int, width: int, margin: float) -> Line:
    x, y, depth = 9 * k, 9 * k + 3, 9 * k + 6
    return Line(
        get(matrices, x + 1) * v + get(matrices, x + 2),
        get(matrices, y + 1) * v + get(matrices, y + 2),
        get(matrices, depth + 1) * v + get(matrices, depth + 2),
        get(matrices, x),
        get(matrices, y),
        get(matrices, depth),
        height,
        width,
        margin,
    )


@inline
def clipped(
    first: int, stop: int, origin: float, step: float, low: float, high: float
) -> tuple[int, int]:
    """Narrow range(first, stop) to about the `t` for which low <= origin + t * step <= high."""
    a, b = (low - 0.5 - origin) / (step or 1e-100), (high + 0.5 - origin) / (step or 1e-100)
    first = as_int64(min(max(np.floor(min(a, b)), first), stop))
    return first, as_int64(min(max(np.ceil(max(a, b)) + 1, first), stop))


@inline
def is_within(position: Vector, side: int, margin: float) -> Vector:
    return (position >= -margin) & (position <= side - 1 + margin)


@inline
def _split(position: Vector, side: int, margin: float) -> tuple[Vector, Vector, Vector]:
    """Whether positions count, the lower of their two pixels, and the higher one's weight."""
    inside = is_within(position, side, margin)
    position = at_most(at_least(position, 0), side - 1)
    below = at_most(floor(position), side - 1 - (side > 1))
    return inside, below, position - below


@inline
def locate(line: Line, first: int, like: HostArray) -> tuple[Vector, ...]:
    """Whether samples count, their top-left pixels' rows and columns, and their two fractions.

    The fractions, down and across, have the type of the array `like`.
    """
    u = lane_numbers(zeros(_POSITIONS), np.float64) + first
    x, y = fma(u, line.x_step, line.x), fma(u, line.y_step, line.y)
    if line.depth_step != 0 or line.depth != 1:
        near = 1.0 / fma(u, line.depth_step, line.depth)
        x, y = x * near, y * near
    in_x, column, across = _split(x, line.width, line.margin)
    in_y, row, down = _split(y, line.height, line.margin)
    real = lane_numbers(u, like)
    return in_x & in_y, row, column, cast(down, real), cast(across, real)
