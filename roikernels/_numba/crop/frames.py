"""The matrix and the samples of each region, as in `_geometry/crops.py`, and a test of its values.

`rows` is (K, numbers) float64, or has an image column first. The calling thread does them all.
"""

import numpy as np

from roikernels._core.crop import LEAST_DETERMINANT, SAMPLE_SLACK
from roikernels._core.device import HostArray
from roikernels._geometry.crops import BOX_CORNERS, FARTHEST
from roikernels._numba.geometry.warps import from_unit_square
from roikernels._numba.grids import EACH_U, EACH_V, GRID, IMAGE, ROW_LENGTH
from roikernels._numba.jit import as_int64, inline, kernel
from roikernels._numba.simd.memory import assign, get

SCRATCH = 17  # an outline's eight numbers, and then a matrix as it was given
_GIVEN = 8


@inline
def _invert(scratch: HostArray, matrices: HostArray, at: int, height: int, width: int) -> bool:
    """Also writes the outline, and says whether it is sound."""
    determinant, terms, last = 0.0, 0.0, 0.0
    for n in range(8, -1, -1):
        below, beside = _GIVEN + (n // 3 + 1) % 3 * 3, (n + 1) % 3
        lowest, farthest = _GIVEN + (n // 3 + 2) % 3 * 3, (n + 2) % 3
        plus = get(scratch, below + beside) * get(scratch, lowest + farthest)
        minus = get(scratch, below + farthest) * get(scratch, lowest + beside)
        last = plus - minus if n == 8 else last
        assign(matrices, at + n % 3 * 3 + n // 3, (plus - minus) / last)
        entry = get(scratch, _GIVEN + n) if n < 3 else 0.0
        determinant += entry * (plus - minus)
        terms += abs(entry) * (abs(plus) + abs(minus))
    is_sound: bool = abs(determinant) > LEAST_DETERMINANT * terms
    for n in range(8):
        u, v, row = (n + 2 >> 2 & 1) * width - 0.5, (n >> 2) * height - 0.5, at + 3 * (n & 1)
        depth = get(matrices, at + 6) * u + get(matrices, at + 7) * v + 1
        position = (
            get(matrices, row) * u + get(matrices, row + 1) * v + get(matrices, row + 2)
        ) / depth
        assign(scratch, n, position)
        is_sound &= (depth > 0) & (abs(position) <= FARTHEST)
    return is_sound


@inline
def _stretch(outline: HostArray, matrices: HostArray, at: int, height: int, used: float) -> None:
    x, y = get(outline, 0), get(outline, 1)
    right, far = (
        (get(outline, 2) - x, get(outline, 3) - y),
        (get(outline, 4) - x, get(outline, 5) - y),
    )
    square = from_unit_square((0.0, 0.0, *right, *far, get(outline, 6) - x, get(outline, 7) - y))
    g, h = square[4] / used, square[5] / height
    depth = 1 + (g + h) / 2
    for axis in range(3):
        along, down = square[2 * axis] / used, square[2 * axis + 1] / height
        middle, origin = (along + down) / 2, get(outline, axis) - 0.5 if axis < 2 else 0.0
        assign(matrices, at + 3 * axis, (along + origin * g) / depth)
        assign(matrices, at + 3 * axis + 1, (down + origin * h) / depth)
        assign(matrices, at + 3 * axis + 2, (middle + origin * depth) / depth if axis < 2 else 1.0)


@kernel
def tabulate(
    rows: HostArray,
    image: HostArray,
    rule: tuple[int, ...],
    matrices: HostArray,
    grids: HostArray,
    matrix_out: HostArray,
    width_out: HostArray,
) -> tuple[bool, int]:
    """Returns whether no region needs an error or a warning, and the samples of a row of each.

    `matrices` has room for the scratch at its start.
    """
    numbers, is_narrow, keep_aspect, most_samples, height, width, images, tall, wide = rule
    columns, is_matrix, scratch = rows.shape[1], numbers % 3 == 0, matrices
    is_plain, is_on_picture, samples = True, is_matrix, as_int64(0)
    for k in range(len(rows)):
        at, first = SCRATCH + 9 * k, (k + 1) * columns - numbers
        index = (
            np.float64(get(image, k))
            if len(image)
            else get(rows, k * columns) * (columns > numbers)
        )
        is_plain &= (index >= 0) & (index < images) & (index == np.floor(index))
        for n in range(9 if is_matrix else 8):
            own = BOX_CORNERS[n & 7] if numbers == 4 else n
            value = get(rows, first + own) if own < numbers else 1.0 * (n == 8)
            value = np.float64(np.float32(value)) if is_narrow else value
            assign(scratch, n + _GIVEN * is_matrix, value)
        is_sound = _invert(scratch, matrices, at, height, width) if is_matrix else True

        turns, across, down, sides = as_int64(0), 0.0, 0.0, as_int64(0)
        for n in range(0, 8, 2):
            x, y = get(scratch, n), get(scratch, n + 1)
            next_x, next_y = get(scratch, n + 2 & 7), get(scratch, n + 3 & 7)
            dx, dy = next_x - x, next_y - y
            turn = dx * (get(scratch, n + 5 & 7) - next_y) - dy * (get(scratch, n + 4 & 7) - next_x)
            turns += as_int64(turn > 0) - as_int64(turn < 0)
            half = np.sqrt(dx * dx + dy * dy) / 2
            across, down = (across, down + half) if n & 2 else (across + half, down)
            sides |= (x > -1) + 2 * (x < wide) + 4 * (y > -1) + 8 * (y < tall)
            is_plain &= (abs(x) <= FARTHEST) & (abs(y) <= FARTHEST)
        is_sound &= is_matrix | (abs(turns) == 4)
        is_mirrored = (get(scratch, 4) < get(scratch, 0)) | (get(scratch, 5) < get(scratch, 1))
        is_plain &= is_sound & ((numbers != 4) | ~is_mirrored)
        is_on_picture |= sides == 15

        used, kept = float(width), height * across / down
        if keep_aspect and kept < used:
            used = max(np.floor(kept + 0.5), 1.0)
        if not is_matrix:
            _stretch(scratch, matrices, at, height, used)
        for n in range(9):
            assign(matrix_out, 9 * k + n, get(matrices, at + n) if is_sound else 0.0)
        each_v = as_int64(min(max(1.0, np.ceil(down / height - SAMPLE_SLACK)), most_samples))
        each_u = as_int64(min(max(1.0, np.ceil(across / used - SAMPLE_SLACK)), most_samples))
        assign(width_out, k, used * is_sound)
        assign(grids, GRID * k + IMAGE, index if 0 <= index < images else 0.0)
        assign(grids, GRID * k + ROW_LENGTH, used * is_sound)
        assign(grids, GRID * k + EACH_V, each_v)
        assign(grids, GRID * k + EACH_U, each_u)
        samples += each_v * each_u * as_int64(used)
    return is_plain & is_on_picture, samples
