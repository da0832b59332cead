"""A quick test of boxes, passed only by those that give no error or warning.

`rows` is (K, numbers), or has an image column first. A thread owns a run of boxes.
"""

import numpy as np

from roikernels._core.backend import HostBoxes
from roikernels._core.device import DType, HostArray, Shape
from roikernels._core.geometry import BoxKind, RoiGeometry
from roikernels._core.types import INT64
from roikernels._geometry.boxes import QUAD, ROTATED, UPRIGHT
from roikernels._numba import tape
from roikernels._numba.jit import kernel, plain
from roikernels._numba.simd.memory import assign, get

_UPRIGHT, _ROTATED, _QUAD = range(3)
_KINDS: dict[BoxKind, int] = {UPRIGHT: _UPRIGHT, ROTATED: _ROTATED, QUAD: _QUAD}
_UNUSABLE, _ODD, _ON_MAP = range(3)  # what some box is
_SURELY_IN_RANGE = 2.0**23


@kernel
def _check(
    first: int,
    stop: int,
    rows: HostArray,
    kind: int,
    lengths: int,
    images: int,
    maps: HostArray,
    boxes: HostArray,
    image: HostArray,
    levels: HostArray,
    found: HostArray,
) -> None:
    """`maps` has a scale, a height and a width for each level, and then the least coarse side."""
    numbers, columns = boxes.shape[1], rows.shape[1]
    is_usable, is_odd, is_on_map = True, False, False
    for k in range(first, stop):
        at, level = k * numbers, 0
        for n in range(numbers):
            assign(boxes, at + n, get(rows, (k + 1) * columns - numbers + n))
        if columns > numbers:
            index = get(rows, k * columns)
            is_usable &= 0 <= index < images and index == np.floor(index)
            assign(image, k, index if is_usable else 0.0)
        x, y, across, down = (
            get(boxes, at),
            get(boxes, at + 1),
            get(boxes, at + 2),
            get(boxes, at + 3),
        )
        if kind == _UPRIGHT:
            across, down = across - x, down - y
        if kind != _QUAD:
            is_odd |= across < 0 or down < 0
        else:
            turns = 0
            for n in range(0, 8, 2):
                a, b, c = at + n, at + (n + 2 & 7), at + (n + 4 & 7)
                bx, by = np.float64(get(boxes, b)), np.float64(get(boxes, b + 1))
                turn = (bx - get(boxes, a)) * (get(boxes, c + 1) - by)
                turn -= (by - get(boxes, a + 1)) * (get(boxes, c) - bx)
                turns += plain(turn > 0) - plain(turn < 0)
            is_odd |= abs(turns) != 4
        if len(levels):
            side = np.sqrt(across * down)
            for n in range(3, len(maps) - 1, 3):
                level += get(maps, n) * side >= get(maps, len(maps) - 1)
            assign(levels, k, level)
        scale = get(maps, 3 * level)
        for n in range(numbers):
            is_usable &= abs(get(boxes, at + n)) * (scale if n < lengths else 0) < _SURELY_IN_RANGE
        is_on_map |= -0.5 < x * scale < get(maps, 3 * level + 2) and -0.5 < y * scale < get(
            maps, 3 * level + 1
        )
    # Threads only ever raise a flag.
    if not is_usable:
        assign(found, _UNUSABLE, 1)
    if is_odd:
        assign(found, _ODD, 1)
    if is_on_map:
        assign(found, _ON_MAP, 1)


def _are_doubtful(found: HostArray, quiet: bool) -> tuple[bool]:
    is_unusable, is_odd, is_on_map = found.tolist()
    found.fill(0)
    return (is_unusable or (not quiet and (is_odd or not is_on_map)),)


def accept_boxes(
    rows: HostArray,
    image: HostArray | None,
    geometry: RoiGeometry,
    shapes: tuple[Shape, ...],
    real: DType,
    quiet: bool,
) -> HostBoxes | None:
    kind, count = geometry.boxes, len(rows)
    if max(geometry.scales) > _SURELY_IN_RANGE or geometry.least_coarse_side() > _SURELY_IN_RANGE:
        return None  # NumPy would warn as it converts them
    maps: list[float] = []
    for scale, (_, _, height, width) in zip(geometry.scales, shapes, strict=True):
        maps += scale, 0.999 * height, 0.999 * width
    maps.append(geometry.least_coarse_side())
    boxes, image = (
        np.empty((count, kind.numbers), real),
        np.empty(count, INT64) if image is None else image,
    )
    levels, found = np.empty(count * (len(shapes) > 1), INT64), np.zeros(3, INT64)
    given = rows, _KINDS[kind], kind.lengths, shapes[0][0], np.array(maps, real)
    tape.share(_check, count, 100 * count, *given, boxes, image, levels, found)
    if tape.measure(_are_doubtful, (0,), found, quiet)[0]:
        return None
    return HostBoxes(boxes, image, levels if len(shapes) > 1 else None)
