"""This module holds the formulas that take a quadrilateral to a homography.

They take numbers, arrays or tensors alike, so NumPy, Numba and PyTorch all call them. `corners` is
x0, y0 ... x3, y3 from the top-left clockwise, and `xp` supplies sqrt, floor, fmin and fmax as NumPy
has them. A `matrix` is the first eight numbers of a 3 x 3 homography whose last is 1.
"""

from typing import Any

import numpy as np

from roikernels._core.device import HostArray


def turns(corners: Any) -> tuple[Any, ...]:
    """Return the cross product of the two sides that meet at each corner."""
    x0, y0, x1, y1, x2, y2, x3, y3 = corners
    ax, bx, cx, dx = x1 - x0, x2 - x1, x3 - x2, x0 - x3
    ay, by, cy, dy = y1 - y0, y2 - y1, y3 - y2, y0 - y3
    return ax * by - ay * bx, bx * cy - by * cx, cx * dy - cy * dx, dx * ay - dy * ax


def is_convex(corners: Any) -> Any:
    """Return whether all four corners turn strictly the same way."""
    a, b, c, d = turns(corners)
    return ((a > 0) & (b > 0) & (c > 0) & (d > 0)) | ((a < 0) & (b < 0) & (c < 0) & (d < 0))


def length(xp: Any, dx: Any, dy: Any) -> Any:
    """Return a side's length. Unlike hypot, this rounds the same way on every back end."""
    return xp.sqrt(dx * dx + dy * dy)


def opposite_sides(xp: Any, corners: Any) -> tuple[Any, Any]:
    """Return the summed lengths of the top and bottom, and those of the left and right sides."""
    x0, y0, x1, y1, x2, y2, x3, y3 = corners
    across = length(xp, x1 - x0, y1 - y0) + length(xp, x2 - x3, y2 - y3)
    return across, length(xp, x3 - x0, y3 - y0) + length(xp, x2 - x1, y2 - y1)


def steps_across(xp: Any, corners: Any, steps_down: Any, most: Any) -> Any:
    """Return the whole number of steps across, from 1 to `most`, that keeps the quad's proportions.

    Pass `corners` and `steps_down` in the boxes' own type, so that a tie rounds alike everywhere.
    """
    across, down = opposite_sides(xp, corners)
    # fmax drops the NaN of a quad so small that its squared sides underflow.
    return xp.fmin(xp.fmax(xp.floor(across * steps_down / down + 0.5), 1.0), most)


def homography(corners: Any, across: Any, down: Any) -> tuple[Any, ...]:
    """Return the matrix that takes the rectangle from (0, 0) to (across, down) to the quad."""
    x0, y0, x1, y1, x2, y2, x3, y3 = corners
    skew_x, skew_y = (x0 - x1) + (x2 - x3), (y0 - y1) + (y2 - y3)
    determinant = (x1 - x2) * (y3 - y2) - (y1 - y2) * (x3 - x2)
    g = (skew_x * (y3 - y2) - skew_y * (x3 - x2)) / determinant
    h = ((x1 - x2) * skew_y - (y1 - y2) * skew_x) / determinant
    xu, xv, yu, yv = x1 - x0 + g * x1, x3 - x0 + h * x3, y1 - y0 + g * y1, y3 - y0 + h * y3
    return xu / across, xv / down, x0, yu / across, yv / down, y0, g / across, h / down


def project(matrix: Any, u: Any, v: Any) -> tuple[Any, Any, Any]:
    """Return the x and y that the matrix takes (u, v) to, and the depth that divided them."""
    xu, xv, x0, yu, yv, y0, g, h = matrix
    depth = g * u + h * v + 1
    return (xu * u + xv * v + x0) / depth, (yu * u + yv * v + y0) / depth, depth


def edge_margin(longest_side: Any) -> Any:
    """Return how far beyond the centres of the edge pixels a sample still lies on the picture."""
    return 0.5 + 2.0**-20 * longest_side  # This is half a pixel, and some slack for rounding.


def columns_of(rows: HostArray) -> tuple[HostArray, ...]:
    """Split a (K, numbers) array into the float64 vectors that these formulas take."""
    return tuple(rows.T.astype(np.float64, "C"))


def as_matrices(matrix: tuple[HostArray, ...], is_valid: HostArray) -> HostArray:
    """Stack eight vectors into (K, 3, 3) matrices, which are 0 where they are not valid."""
    return np.where(is_valid, [*matrix, is_valid], 0).T.reshape(-1, 3, 3).copy()


def are_not_convex(quads: HostArray) -> HostArray:
    """Return a (K,) mask of the (K, 8) quads that are not strictly convex."""
    return ~np.asarray(is_convex(columns_of(quads)))
