"""These functions sort one map's boxes into batches. No box is too large for a batch here.

The calling thread sorts the boxes by counting. Their tables are shared among the threads.
"""

from collections.abc import Iterator

import numpy as np

from roikernels._core.backend import Batch, HostBoxes
from roikernels._core.device import HostArray, Shape
from roikernels._core.types import INT32, INT64
from roikernels._geometry.taps import UprightGeometry
from roikernels._geometry.warps import WarpGeometry
from roikernels._numba.boxes.slabs import COLUMNS
from roikernels._numba.boxes.taps import BoxTaps
from roikernels._numba.geometry import upright, warps
from roikernels._numba.grids import GRID, NO_MASK, Grids
from roikernels._numba.jit import as_int64, kernel
from roikernels._numba.simd.memory import assign, get
from roikernels._numba.threads import run_shared

_BUDGET = 2**19  # A batch has this many taps, which take 8 bytes each.
_NO_LEVELS = np.empty(0, INT64)


@kernel
def _sort(
    boxes: HostArray,
    image: HostArray,
    levels: HostArray,
    level: int,
    scale: float,
    sizes: tuple[int, ...],
    counts: HostArray,
    table: HostArray,
) -> tuple[int, int]:
    """Fill the table's rows: each box's number, its image, and where its taps start.

    Return how many boxes are on the level, and how many taps they can have. They are sorted by
    image, and then into bands of rows.
    """
    height, width, rows, columns, samples = sizes
    first_image = last_image = get(image, 0)
    for k in range(len(image)):
        first_image, last_image = min(first_image, get(image, k)), max(last_image, get(image, k))
    numbers, stride, total = boxes.shape[1], table.shape[1], 0
    bands = min(len(counts) // (last_image + 1 - first_image), height)
    for key in range(len(counts)):
        assign(counts, key, 0)
    for is_placing in range(2):
        for k in range(len(image)):
            if not len(levels) or get(levels, k) == level:
                y = get(boxes, k * numbers + 1) * scale * bands / height
                key = (get(image, k) - first_image) * bands + as_int64(
                    min(max(y, 0.0), bands - 1.0)
                )
                place = get(counts, key)
                assign(counts, key, place + 1)
                if is_placing:
                    assign(table, place, k)
                    assign(table, stride + place, get(image, k))
        for key in range(0 if is_placing else len(counts)):
            count = get(counts, key)
            assign(counts, key, total)
            total += count
    room = 0
    for n in range(total if rows else 0):
        assign(table, 2 * stride + n, room)
        for axis in range(2):
            at = get(table, n) * numbers + axis
            low, high = get(boxes, at) * scale, get(boxes, at + 2) * scale
            bins, side = (rows, height) if axis else (columns, width)
            # Neighbouring bins share three pixels, or more where float32 is coarse.
            shared = 3 + max(abs(low), abs(high)) * 2.0**-20
            taps = as_int64(min(abs(high - low) + 2 * scale, side) + shared * bins) + 4
            room += min(taps, 2 * samples * bins) if samples else taps
    assign(table, 2 * stride + total, room)
    return total, room


def _sorted(
    boxes: HostBoxes, level: int, images: int, scale: float, sizes: tuple[int, ...]
) -> tuple[int, int, HostArray]:
    coordinates, image, levels = boxes
    counts, table = np.empty(images + len(image), INT64), np.empty((3, len(image) + 1), INT64)
    given = coordinates, image, _NO_LEVELS if levels is None else levels, level, scale, sizes
    count, taps = _sort(*given, counts, table)
    return count, taps, table


def tap_batches(
    geometry: UprightGeometry, boxes: HostBoxes, level: int, shape: Shape, with_derivatives: bool
) -> tuple[Iterator[Batch[BoxTaps]], tuple[()]]:
    return _tap_batches(geometry, boxes, level, shape, with_derivatives), ()


def _tap_batches(
    geometry: UprightGeometry, boxes: HostBoxes, level: int, shape: Shape, with_derivatives: bool
) -> Iterator[Batch[BoxTaps]]:
    scale, (rows, columns), real = geometry.scales[level], geometry.size, boxes.coordinates.dtype
    sides, samples = (shape[2], shape[3]), geometry.stated_samples()
    count, total, table = _sorted(boxes, level, shape[0], scale, (*sides, rows, columns, samples))
    rule, first = upright.rule_of(geometry), 0
    while first < count:
        stop, size = count, total
        if total > _BUDGET:
            start = table.item(2, first)
            stop = max(int(table[2, : count + 1].searchsorted(start + _BUDGET)) - 1, first + 1)
            size = table.item(2, stop) - start
        box, room = table[0, first:stop], table[2, first : stop + 1]
        starts, extents = (
            np.empty((len(box), rows + columns + 1), INT64),
            np.empty((len(box), COLUMNS), INT64),
        )
        derivatives = np.empty((2, size), real) if with_derivatives else None
        taps = BoxTaps(
            starts, np.empty(size, INT32), np.empty(size, real), derivatives, rows, columns, extents
        )
        given = rule, boxes.coordinates, real.type(scale), sides, box, room, taps
        run_shared(upright.tabulate, len(box), 40 * size, *given)
        yield Batch(box, table[1, first:stop], taps)
        first = stop


def warp_batches(
    geometry: WarpGeometry, boxes: HostBoxes, shape: Shape
) -> tuple[list[Batch[Grids]], tuple[()]]:
    sides = shape[2], shape[3]
    count, _, table = _sorted(boxes, 0, shape[0], geometry.scales[0], (*sides, 0, 0, 0))
    (box, image, _), (rule, margin) = table[:, :count], warps.rule_of(geometry, sides)
    tables = (
        np.empty((count, 3, 3)),
        np.empty((count, GRID), INT64),
        np.empty((count, COLUMNS), INT64),
    )
    scale = boxes.coordinates.dtype.type(geometry.scales[0])
    given = rule, boxes.coordinates, scale, (*sides, *geometry.size), box, image, *tables
    run_shared(warps.tabulate, count, 1000 * count, *given)
    return [Batch(box, image, Grids(*tables, margin, *sides, box, NO_MASK))], ()
