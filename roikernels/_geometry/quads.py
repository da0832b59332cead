"""Quadrilaterals to homographies. Corners are (K, 8), already scaled."""

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.geometry import Size
from roikernels._geometry.rounding import round_half_away

_NEXT = [1, 2, 3, 0]
_AROUND = np.array([0, 2, 4, 6, 0, 2, 1, 3, 5, 7, 1, 3])


def _points(corners: HostArray) -> HostArray:
    """(K, 4) complex numbers x + iy."""
    return corners.astype(np.float64).view(np.complex128)


def _cross(a: HostArray, b: HostArray) -> HostArray:
    product: HostArray = a.real * b.imag - a.imag * b.real
    return product


def _turns(corners: HostArray) -> HostArray:
    """(4, K): the cross product of the two sides at each corner."""
    # With the boxes innermost every step is a long loop. Corners 0 and 1 come again at the end.
    around = corners.T.astype(np.float64, "C").take(_AROUND, axis=0)
    steps = around[1:] - around[:-1]  # five along x, one that is unused, and five along y
    turns: HostArray = steps[:4] * steps[7:] - steps[6:10] * steps[1:5]
    return turns


def are_not_convex(corners: HostArray) -> HostArray:
    """Whether some corners do not turn, or turn different ways."""
    turns = _turns(corners)
    if 0 not in (turns > 0).tobytes():  # all in the documented order, as is usual
        return np.zeros(len(corners), np.bool_)
    odd: HostArray = np.abs(np.sign(turns).sum(axis=0)) != 4
    return odd


def least_stretch(corners: HostArray) -> HostArray:
    """The least Jacobian of the map from the unit square, at a corner; infinite if not convex."""
    turns = _turns(corners)
    turns *= np.sign(turns[0])
    return np.where(turns.min(axis=0) > 0, turns.prod(axis=0) / turns.max(axis=0) ** 3, np.inf)


def from_unit_square(corners: HostArray) -> HostArray:
    """(3, 3, K) float64: the maps (a u + b v + origin) / (g u + h v + 1)."""
    origin, right, far, bottom = _points(corners).T
    skew, from_right, from_bottom = origin - right + far - bottom, right - far, bottom - far
    area = _cross(from_right, from_bottom)
    g, h = _cross(skew, from_bottom) / area, _cross(from_right, skew) / area
    a, b = right - origin + g * right, bottom - origin + h * bottom
    matrix = np.array([[a.real, b.real, origin.real], [a.imag, b.imag, origin.imag], [g, h, g]])
    matrix[2, 2] = 1
    return matrix


def side_lengths(corners: HostArray) -> HostArray:
    """(4, K): top, right, bottom and left."""
    points = corners.reshape(-1, 4, 2)
    squares = np.square(points[:, _NEXT] - points)
    lengths: HostArray = np.sqrt(squares[..., 0] + squares[..., 1]).T
    return lengths


def rectify(corners: HostArray, size: Size, keep_aspect: bool) -> tuple[HostArray, HostArray]:
    """The float64 matrices (K, 3, 3) and used widths (K,), both 0 for a quad that is not convex."""
    matrices, widths = np.zeros((len(corners), 3, 3)), np.zeros(len(corners), np.int64)
    convex = ~are_not_convex(corners)
    corners = corners[convex]
    height, width = size
    used = _used_width(corners, height, width) if keep_aspect else width
    matrix = from_unit_square(corners)
    matrix[:, 0] /= used - 1
    matrix[:, 1] /= height - 1
    matrices[convex], widths[convex] = matrix.transpose(2, 0, 1), used
    return matrices, widths


def _used_width(corners: HostArray, height: int, width: int) -> HostArray:
    top, right, bottom, left = side_lengths(corners)
    columns = round_half_away(((top + bottom) / 2) * (height - 1) / ((left + right) / 2)) + 1
    # fmin drops the NaN of a quad so small that its squared sides underflow.
    used: HostArray = np.maximum(np.fmin(columns, width), 2).astype(np.int64)
    return used
