"""This module describes the regions of `crop`, and turns each into a matrix and a grid of samples.

The formulas follow the conventions of quads.py, so NumPy, Numba and PyTorch all call them. A crop's
matrix takes its (column, row, 1) to the picture, both by pixel centres.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from roikernels._core.crop import ALLOWED_SAMPLES, LEAST_DETERMINANT, SAMPLE_SLACK, Cropping
from roikernels._core.device import HostArray
from roikernels._core.geometry import BoxKind, Size
from roikernels._geometry.boxes import QUAD, UPRIGHT
from roikernels._geometry.quads import columns_of, edge_margin, homography, opposite_sides, project

FARTHEST = 2.0**24  # A matrix that takes a crop's corner beyond this is as good as singular.
BOX_CORNERS = (0, 1, 2, 1, 2, 3, 0, 3)  # These pick a box's corners from x1, y1, x2, y2.
_UNIT_CORNERS = np.array([[0, 0, 1, 1], [0, 1, 1, 0]])[..., None]  # These are v, and then u.
_ALL_OFF = (
    " lie off the picture, whose width is {} and height {}. Check that they are in its pixels, "
    "x before y, and that image has the axes (H, W, C)"
)

BOXES = replace(
    UPRIGHT,
    are_odd=lambda boxes: (boxes[:, 2] <= boxes[:, 0]) | (boxes[:, 3] <= boxes[:, 1]),
    oddity="have x2 <= x1 or y2 <= y1, and are mirrored or without area give zeros",
    anchor="image",
    all_off="all boxes" + _ALL_OFF,
)
QUADS = replace(QUAD, name="quads", anchor="image", all_off="all quads" + _ALL_OFF)


@lru_cache(maxsize=64)
def matrix_kind(rows: int, size: Size) -> BoxKind:
    """Describe matrices of two or three rows, whose validity depends on the crop's size."""
    return replace(
        QUADS,
        name="matrices",
        numbers=3 * rows,
        lengths=0,
        meaning="the rows of a matrix",
        unit=(1, 0, 0, 0, 1, 0, 0, 0, 1)[: 3 * rows],
        as_points=(rows, 3),
        # A matrix that misses the picture gets no warning.
        bounds=lambda matrices: (np.zeros((1, 2)), np.zeros((1, 2))),
        are_odd=lambda matrices: _are_invalid(matrices, size),
        oddity="have no inverse, or a horizon that meets the crop, and give zeros",
        advice="A matrix takes the picture's pixels to the crop's, as in cv2.warpAffine",
    )


MATRICES = matrix_kind(3, (1, 1))  # This stands for any matrices until their shape has been read.


def invert(given: Any, least_determinant: float) -> tuple[Any, Any]:
    """Return the inverse of nine numbers, and whether there is one."""
    a, b, c, d, e, f, g, h, i = given
    ei, fh, fg, di, dh, eg = e * i, f * h, f * g, d * i, d * h, e * g
    xu, yu, wu, last = ei - fh, fg - di, dh - eg, a * e - b * d
    x = xu / last, (c * h - b * i) / last, (b * f - c * e) / last
    y = yu / last, (a * i - c * g) / last, (c * d - a * f) / last
    matrix = *x, *y, wu / last, (b * g - a * h) / last
    terms = abs(a) * (abs(ei) + abs(fh)) + abs(b) * (abs(fg) + abs(di))
    terms = terms + abs(c) * (abs(dh) + abs(eg))
    return matrix, abs(a * xu + b * yu + c * wu) > least_determinant * terms


def corner(matrix: Any, u: Any, v: Any) -> tuple[Any, Any, Any]:
    """Return where a corner of the crop lies, and whether it is near and before the horizon."""
    x, y, depth = project(matrix, u, v)
    return x, y, (abs(x) <= FARTHEST) & (abs(y) <= FARTHEST) & (depth > 0)


def from_matrix(given: Any, height: Any, width: Any, least_determinant: float) -> tuple[Any, ...]:
    """Return the crop's matrix for the nine numbers of a region, its corners and if it is valid."""
    (matrix, is_valid), right, bottom = invert(given, least_determinant), width - 0.5, height - 0.5
    a, b = corner(matrix, -0.5, -0.5), corner(matrix, right, -0.5)
    c, d = corner(matrix, right, bottom), corner(matrix, -0.5, bottom)
    return matrix, a[:2] + b[:2] + c[:2] + d[:2], is_valid & a[2] & b[2] & c[2] & d[2]


def nine_numbers(columns: tuple[Any, ...]) -> tuple[Any, ...]:
    """Complete the six numbers of an affine matrix, or return the nine of any other."""
    return (*columns, 0.0, 0.0, 1.0)[:9]


def _are_invalid(matrices: HostArray, size: Size) -> HostArray:
    """Return the opposite of `from_matrix`'s last result, with all four corners in one step."""
    matrix, is_valid = invert(nine_numbers(columns_of(matrices)), LEAST_DETERMINANT)
    v, u = _UNIT_CORNERS * np.array(size)[:, None, None] - 0.5
    return ~np.asarray(is_valid & corner(matrix, u, v)[2].all(axis=0))


def fit_to_corners(corners: Any, height: Any, used: Any) -> tuple[Any, ...]:
    """Return the crop's matrix that takes the outer edges of its used columns to the corners."""
    x0, y0, x1, y1, x2, y2, x3, y3 = corners
    # Counting from the first corner keeps the digits of a small quad that is far from the origin.
    relative = 0.0, 0.0, x1 - x0, y1 - y0, x2 - x0, y2 - y0, x3 - x0, y3 - y0
    square = homography(relative, used, height)
    xu, xv, _, yu, yv, _, g, h = square
    x, y, depth = project(square, 0.5, 0.5)
    left, top = x0 - 0.5, y0 - 0.5
    across = (xu + left * g) / depth, (xv + left * h) / depth, x + left
    down = (yu + top * g) / depth, (yv + top * h) / depth, y + top
    return *across, *down, g / depth, h / depth


def sample_count(xp: Any, length: Any, pixels: Any, sides: Any) -> Any:
    """Return how many samples each of the `pixels` along `length` takes when antialiasing.

    `sides` is the picture's height plus its width, which no line on the picture is longer than.
    """
    # Taking off a half keeps a whole quotient whole in a runtime that multiplies by a reciprocal.
    most = xp.fmax(xp.ceil((sides - 0.5) / pixels), ALLOWED_SAMPLES)
    return xp.fmin(xp.fmax(xp.ceil(length / pixels - SAMPLE_SLACK), 1.0), most)


def sample_counts(xp: Any, corners: Any, height: Any, used: Any, sides: Any) -> tuple[Any, Any]:
    """Return how many samples a pixel takes down and across when antialiasing."""
    across, down = opposite_sides(xp, corners)
    return sample_count(xp, down / 2, height, sides), sample_count(xp, across / 2, used, sides)


def edge_rule(cropping: Cropping, longest_side: Any) -> tuple[bool, Any]:
    """Return whether samples fade to `fill` off the picture, and how far off they become it.

    A sample that fades mixes the edge with `fill` over one pixel, as in cv2.warpAffine. Any other
    is clamped to the picture. The margin counts from the centres of the edge pixels.
    """
    if cropping.replicate or cropping.kind.is_matrix:
        return not cropping.replicate, np.inf
    return False, edge_margin(longest_side)
