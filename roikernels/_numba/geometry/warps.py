"""The matrix and the grid of samples of each quad or rotated box, as in `_geometry/warps.py`.

`boxes` is (K, 8) or (K, 5). A thread owns a run of them.
"""

from typing import Any, NamedTuple

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.geometry import Size
from roikernels._geometry.warps import LEAST_DEPTH, Perspective, Rotated, WarpGeometry
from roikernels._numba.boxes.slabs import LEFT, LONGEST, READS
from roikernels._numba.geometry.upright import round_half_away
from roikernels._numba.grids import GRID, IMAGE, clipped
from roikernels._numba.jit import as_int64, implements, inline, kernel
from roikernels._numba.simd.memory import assign, get

Matrix = tuple[float, ...]  # all but the last of its nine numbers, which is 1 unless all are 0
Grid = tuple[int, ...]  # as a row of `Grids.grid`, up to its image


class Quad(NamedTuple):
    keep_aspect: bool


class Turned(NamedTuple):
    samples: int
    aligned: bool
    clockwise: bool


def rule_of(geometry: WarpGeometry, sides: Size) -> tuple[Any, float]:
    """And how far beyond the edge pixels' centres a sample counts."""
    if isinstance(geometry, Perspective):
        return Quad(geometry.keep_aspect), 0.5 + 2**-20 * max(sides)
    assert isinstance(geometry, Rotated)
    return Turned(geometry.samples, geometry.aligned, geometry.clockwise), 1.0


def _frame(rule: Any, boxes: HostArray, k: int, scale: Any, sizes: Grid) -> tuple[Matrix, Grid]:
    """`sizes` are the height and width of the map, and then those of a crop."""
    raise NotImplementedError


@inline
def from_unit_square(corners: tuple[Any, ...]) -> tuple[float, ...]:
    """The x of a and b, their y, g and h in the map (a u + b v + origin) / (g u + h v + 1)."""
    x0, y0, x1, y1, x2, y2, x3, y3 = corners
    skew_x, skew_y = x0 - x1 + x2 - x3, y0 - y1 + y2 - y3
    area = (x1 - x2) * (y3 - y2) - (y1 - y2) * (x3 - x2)
    g = (skew_x * (y3 - y2) - skew_y * (x3 - x2)) / area
    h = ((x1 - x2) * skew_y - (y1 - y2) * skew_x) / area
    return x1 - x0 + g * x1, x3 - x0 + h * x3, y1 - y0 + g * y1, y3 - y0 + h * y3, g, h


@implements(_frame, Quad)
def _rectify(rule: Quad, boxes: HostArray, k: int, scale: Any, sizes: Grid) -> tuple[Matrix, Grid]:
    real, (_, _, rows, used), at = boxes.dtype.type, sizes, 8 * k
    turns, across, down = 0, real(0), real(0)
    for n in range(0, 8, 2):
        a, b, c = at + n, at + (n + 2 & 7), at + (n + 4 & 7)
        ax, ay = get(boxes, a) * scale, get(boxes, a + 1) * scale
        bx, by = get(boxes, b) * scale, get(boxes, b + 1) * scale
        turn = (np.float64(bx) - ax) * (get(boxes, c + 1) * scale - np.float64(by))
        turn -= (np.float64(by) - ay) * (get(boxes, c) * scale - np.float64(bx))
        turns += as_int64(turn > 0) - as_int64(turn < 0)
        side = np.sqrt((bx - ax) * (bx - ax) + (by - ay) * (by - ay))
        across, down = (across, down + side) if n & 2 else (across + side, down)
    one, zero = as_int64(1), as_int64(0)
    if abs(turns) != 4:
        return (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0), (one, one, zero, zero, zero, zero)
    columns = round_half_away(across / real(2) * real(rows - 1) / (down / real(2))) + 1
    if rule.keep_aspect and columns < used:
        used = max(as_int64(columns), 2)

    x0, y0 = np.float64(get(boxes, at) * scale), np.float64(get(boxes, at + 1) * scale)
    x1, y1 = np.float64(get(boxes, at + 2) * scale), np.float64(get(boxes, at + 3) * scale)
    x2, y2 = np.float64(get(boxes, at + 4) * scale), np.float64(get(boxes, at + 5) * scale)
    x3, y3 = np.float64(get(boxes, at + 6) * scale), np.float64(get(boxes, at + 7) * scale)
    xu, xv, yu, yv, g, h = from_unit_square((x0, y0, x1, y1, x2, y2, x3, y3))
    u, v = used - 1, rows - 1
    matrix = xu / u, xv / v, x0, yu / u, yv / v, y0, g / u, h / v
    return matrix, (one, one, zero, rows, used, zero)


@implements(_frame, Turned)
def _turn(rule: Turned, boxes: HostArray, k: int, scale: Any, sizes: Grid) -> tuple[Matrix, Grid]:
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
    is_huge |= rows > 2 * (height + width) and not rule.samples  # long, however thin
    if is_huge:  # keep only the rows that can be on the map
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
    for k in range(first, stop):
        matrix, grid = _frame(rule, boxes, get(box, k), scale, sizes)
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
            along, side, low, high = 9 * k + 3 - 3 * is_x, sizes[is_x], np.inf, -np.inf
            for corner in range(4):
                u, v = (columns - 1) * (corner & 1), bottom - 1 if corner & 2 else top
                depth = matrix[6] * u + matrix[7] * v + 1
                position = get(matrices, along) * u + get(matrices, along + 1) * v
                position = (position + get(matrices, along + 2)) / depth
                is_sound = depth > LEAST_DEPTH
                low = min(low, position) if is_sound else -np.inf
                high = max(high, position) if is_sound else np.inf
            low, high = max(min(low - 1e-3, side - 2), 0), min(max(high + 1e-3, 0) + 2, side)
            assign(extents, at + is_x * LEFT, low if reads else 0)
            assign(extents, at + is_x * LEFT + 1, high if reads else 0)
