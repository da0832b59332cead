"""This kernel writes the matrix and the grid of samples of each quad or rotated box.

It follows `_geometry/warps.py`. `boxes` is (K, 8) or (K, 5). A thread owns a run of them.
"""

from typing import Any, NamedTuple

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.geometry import Size
from roikernels._geometry import quads
from roikernels._geometry.warps import LEAST_DEPTH, Perspective, Rotated, WarpGeometry
from roikernels._numba.boxes.slabs import LEFT, LONGEST, READS
from roikernels._numba.grids import GRID, IMAGE, clipped
from roikernels._numba.jit import as_int64, implements, inline, kernel
from roikernels._numba.simd.memory import assign, get

Matrix = tuple[float, ...]  # The ninth number is left out. It is 1, unless all are 0.
Grid = tuple[int, ...]  # This is a row of `Grids.grid` without its image.

for _helper in quads.turns, quads.length, quads.opposite_sides:
    inline(_helper)
is_convex, steps_across = inline(quads.is_convex), inline(quads.steps_across)
_homography, _project = inline(quads.homography), inline(quads.project)


class QuadRule(NamedTuple):
    """This holds the options of a `Perspective` in a form that a kernel takes."""

    keep_aspect: bool


class RotatedRule(NamedTuple):
    """This holds the options of a `Rotated` in a form that a kernel takes."""

    samples: int
    aligned: bool
    clockwise: bool


def rule_of(geometry: WarpGeometry, sides: Size) -> tuple[Any, float]:
    """Return the kernel's options, and how far beyond the edge pixels' centres a sample counts."""
    if isinstance(geometry, Perspective):
        return QuadRule(geometry.keep_aspect), quads.edge_margin(max(sides))
    assert isinstance(geometry, Rotated)
    return RotatedRule(geometry.samples, geometry.aligned, geometry.clockwise), 1.0


def _warp_of(rule: Any, boxes: HostArray, k: int, scale: Any, sizes: Grid) -> tuple[Matrix, Grid]:
    """Return box `k`'s matrix and grid. `sizes` is the map's height and width, then a crop's."""
    raise NotImplementedError


@inline
def read_corners(boxes: HostArray, at: int, scale: Any) -> tuple[Any, Any]:
    """Return a quad's eight scaled numbers in their own type, and again as float64."""
    x0, y0 = get(boxes, at) * scale, get(boxes, at + 1) * scale
    x1, y1 = get(boxes, at + 2) * scale, get(boxes, at + 3) * scale
    x2, y2 = get(boxes, at + 4) * scale, get(boxes, at + 5) * scale
    x3, y3 = get(boxes, at + 6) * scale, get(boxes, at + 7) * scale
    top = np.float64(x0), np.float64(y0), np.float64(x1), np.float64(y1)
    bottom = np.float64(x2), np.float64(y2), np.float64(x3), np.float64(y3)
    return (x0, y0, x1, y1, x2, y2, x3, y3), top + bottom


@implements(_warp_of, QuadRule)
def _warp_of_quad(
    rule: QuadRule, boxes: HostArray, k: int, scale: Any, sizes: Grid
) -> tuple[Matrix, Grid]:
    (own, corners), (_, _, rows, used) = read_corners(boxes, 8 * k, scale), sizes
    one, zero = as_int64(1), as_int64(0)
    if not is_convex(corners):
        return (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0), (one, one, zero, zero, zero, zero)
    if rule.keep_aspect:
        used = as_int64(steps_across(np, own, boxes.dtype.type(rows - 1), used - 1)) + 1
    return _homography(corners, used - 1, rows - 1), (one, one, zero, rows, used, zero)


@implements(_warp_of, RotatedRule)
def _warp_of_rotated(
    rule: RotatedRule, boxes: HostArray, k: int, scale: Any, sizes: Grid
) -> tuple[Matrix, Grid]:
    real, (height, width, rows, columns), at = boxes.dtype.type, sizes, 5 * k
    shift, least = real(0.5 * rule.aligned), real(-np.inf if rule.aligned else 1)
    x, y = get(boxes, at) * scale - shift, get(boxes, at + 1) * scale - shift
    across, down = max(get(boxes, at + 2) * scale, least), max(get(boxes, at + 3) * scale, least)
    each_u = rule.samples or max(as_int64(np.ceil(across / real(columns))), 0)
    each_v = rule.samples or max(as_int64(np.ceil(down / real(rows))), 0)
    columns, rows = each_u * columns * (each_v > 0), each_v * rows * (each_u > 0)
    step_u, step_v = across / np.float64(max(columns, 1)), down / np.float64(max(rows, 1))
    angle = np.float64(get(boxes, at + 4)) * (1 - 2 * rule.clockwise)
    cos, sin, u, v = np.cos(angle), np.sin(angle), (step_u - across) / 2, (step_v - down) / 2
    x0, y0, first = x + (cos * u + sin * v), y + (cos * v - sin * u), as_int64(0)

    is_huge = np.float64(columns) * rows > 4 * height * width
    is_huge |= rows > 2 * (height + width) and not rule.samples  # It may be long and thin.
    if is_huge:  # Keep only the rows that can be on the map.
        reach = abs(sin) * (width / 2 + 1) + abs(cos) * (height / 2 + 1)
        middle = ((width - 1) / 2 - x0) * sin + ((height - 1) / 2 - y0) * cos
        first, rows = clipped(first, rows, -middle, step_v, -reach, reach)
    matrix = cos * step_u, sin * step_v, x0, -sin * step_u, cos * step_v, y0, 0.0, 0.0
    return matrix, (max(each_v, 1), max(each_u, 1), first, rows, columns, as_int64(is_huge))


@kernel
def tabulate(
    first: int,
    stop: int,
    rule: Any,
    boxes: HostArray,
    scale: float,
    sizes: Grid,
    box: HostArray,
    image: HostArray,
    matrices: HostArray,
    grids: HostArray,
    extents: HostArray,
) -> None:
    """Write each box's matrix, its grid, and the extent of the pixels that it reads."""
    for k in range(first, stop):
        matrix, grid = _warp_of(rule, boxes, get(box, k), scale, sizes)
        each_v, each_u, top, bottom, columns, is_huge = grid
        for n in range(8):
            assign(matrices, 9 * k + n, matrix[n])
        assign(matrices, 9 * k + 8, columns > 0)
        for n in range(len(grid)):
            assign(grids, GRID * k + n, grid[n])
        assign(grids, GRID * k + IMAGE, get(image, k))
        on_map = min(columns, 2 * (sizes[0] + sizes[1])) if is_huge else columns
        at, reads = k * extents.shape[1], 4 * (bottom - top) * on_map
        assign(extents, at + READS, reads)
        assign(extents, at + LONGEST, each_v * each_u)
        for is_x in range(2):
            side, low, high = sizes[is_x], np.inf, -np.inf
            for corner in range(4):
                u, v = (columns - 1) * (corner & 1), bottom - 1 if corner & 2 else top
                x, y, depth = _project(matrix, u, v)
                position, is_in_front = x if is_x else y, depth > LEAST_DEPTH
                low = min(low, position) if is_in_front else -np.inf
                high = max(high, position) if is_in_front else np.inf
            low, high = max(min(low - 1e-3, side - 2), 0), min(max(high + 1e-3, 0) + 2, side)
            assign(extents, at + is_x * LEFT, low if reads else 0)
            assign(extents, at + is_x * LEFT + 1, high if reads else 0)
