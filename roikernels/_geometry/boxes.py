"""A box is upright, rotated, or a quad of four corners."""

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.geometry import BoxKind
from roikernels._geometry.quads import are_not_convex


def _point_bounds(boxes: HostArray) -> tuple[HostArray, HostArray]:
    # NumPy reduces long rows faster.
    points = boxes.reshape(len(boxes), -1, 2).transpose(1, 2, 0).copy()
    return points.min(axis=0).T, points.max(axis=0).T


def _point_sizes(boxes: HostArray) -> HostArray:
    low, high = _point_bounds(boxes)
    return high - low


def _circle_bounds(boxes: HostArray) -> tuple[HostArray, HostArray]:
    radius = np.hypot(boxes[:, 2:3], boxes[:, 3:4]) / 2
    return boxes[:, :2] - radius, boxes[:, :2] + radius


UPRIGHT = BoxKind(
    numbers=4,
    lengths=4,
    meaning="x1, y1, x2, y2",
    unit=(0, 0, 1, 1),
    as_points=None,
    bounds=_point_bounds,
    sizes=_point_sizes,
    # NumPy is far quicker down one column than across two.
    are_odd=lambda boxes: (boxes[:, 2] < boxes[:, 0]) | (boxes[:, 3] < boxes[:, 1]),
    oddity="have x2 < x1 or y2 < y1",
    advice=(
        "Boxes are x1, y1, x2, y2; convert x, y, w, h with x2 = x + w and y2 = y + h, "
        "and leave out any column of scores"
    ),
)
ROTATED = BoxKind(
    numbers=5,
    lengths=4,
    meaning="cx, cy, width, height, angle",
    unit=(0, 0, 1, 1, 0),
    as_points=None,
    bounds=_circle_bounds,
    sizes=lambda boxes: np.abs(boxes[:, 2:4]),
    are_odd=lambda boxes: np.minimum(boxes[:, 2], boxes[:, 3]) < 0,
    oddity="have a negative size",
    advice="Boxes are cx, cy, width, height, angle",
)
QUAD = BoxKind(
    numbers=8,
    lengths=8,
    meaning="four corners as x, y",
    unit=(0, 0, 1, 0, 1, 1, 0, 1),
    as_points=(4, 2),
    bounds=_point_bounds,
    sizes=_point_sizes,
    are_odd=are_not_convex,
    oddity="are not strictly convex and give zeros",
    advice="The corner order is top-left, top-right, bottom-right, bottom-left, each as x, y",
)
