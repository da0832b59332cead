"""This engine runs `crop`: one kernel turns the regions into grids, and another samples them."""

from typing import Any

import numpy as np

from roikernels._core.crop import LEAST_DETERMINANT, Cropping
from roikernels._core.device import HostArray
from roikernels._core.types import BOOL, FLOAT64, INT64, quietly
from roikernels._geometry import crops
from roikernels._geometry.crops import BOX_CORNERS, BOXES
from roikernels._numba.crop import bilinear, sampling, upright
from roikernels._numba.geometry.warps import is_convex, read_corners, steps_across
from roikernels._numba.grids import EACH_U, EACH_V, GRID, IMAGE, ROW_LENGTH
from roikernels._numba.jit import inline, kernel
from roikernels._numba.simd.memory import assign, flat, get, memory_of
from roikernels._numba.threads import run_shared

for _helper in crops.invert, crops.corner, crops.sample_count:
    inline(_helper)
_from_matrix, _fit_to_corners = inline(crops.from_matrix), inline(crops.fit_to_corners)
_sample_counts = inline(crops.sample_counts)


@inline
def _read_row(rows: HostArray, at: int) -> tuple[Any, ...]:
    return np.float64(get(rows, at)), np.float64(get(rows, at + 1)), np.float64(get(rows, at + 2))


@kernel
def tabulate(
    rows: HostArray,
    image: HostArray,
    rule: tuple[int, ...],
    matrices: HostArray,
    grids: HostArray,
    matrix_out: HostArray,
    width_out: HostArray,
) -> float:
    """Write each region's matrix and grid, and return the samples in one row of all the crops.

    `rows` is (K, 8) for corners, or (K, 6) or (K, 9) for matrices.
    """
    keep_aspect, antialias, height, width, sides = rule
    numbers, samples = rows.shape[1], 0.0
    for k in range(len(rows)):
        at, used = numbers * k, float(width)
        if numbers == 8:
            own, corners = read_corners(rows, at, rows.dtype.type(1))
            if keep_aspect:
                used = steps_across(np, own, rows.dtype.type(height), used)
            matrix, is_valid = _fit_to_corners(corners, height, used), is_convex(corners)
        else:
            last = _read_row(rows, at + 6) if numbers == 9 else (0.0, 0.0, 1.0)
            given = *_read_row(rows, at), *_read_row(rows, at + 3), *last
            matrix, corners, is_valid = _from_matrix(given, height, width, LEAST_DETERMINANT)
        each_v, each_u = (
            _sample_counts(np, corners, height, used, sides) if antialias else (1.0, 1.0)
        )
        for n, number in enumerate((*matrix, 1.0)):
            assign(matrices, 9 * k + n, number)
            assign(matrix_out, 9 * k + n, number if is_valid else 0.0)
        assign(width_out, k, used * is_valid)
        assign(grids, GRID * k + IMAGE, get(image, k))
        assign(grids, GRID * k + ROW_LENGTH, used * is_valid)
        assign(grids, GRID * k + EACH_V, each_v)
        assign(grids, GRID * k + EACH_U, each_u)
        samples += each_v * each_u * used * is_valid
    return samples


@quietly
def _samplers(cropping: Cropping, picture: HostArray, samples: HostArray) -> list[tuple[Any, ...]]:
    """Return the kernels that regions with these `samples` a pixel need, each with its plan."""
    norms = np.array([cropping.fill, np.negative(cropping.mean), cropping.gain], cropping.real)
    fades, margin = crops.edge_rule(cropping, max(picture.shape[1:3]))
    given = picture.shape, picture.strides, picture.dtype, cropping.channels, cropping.size
    wanted, plans = (*given, cropping.channels_first, fades, norms), []
    data, is_upright = memory_of(picture), cropping.kind is BOXES
    if is_upright and samples.max() > 1:
        constants, *costs = upright.plan_upright(*wanted)
        plans.append((upright.sample_upright, data, (margin, *constants), *costs))
    if not is_upright or samples.min() <= 1:
        constants, *costs = sampling.plan_sampling(*wanted)
        sample = bilinear.sample_bilinear if is_upright else sampling.sample_warped
        data = data.view(BOOL) if picture.dtype == BOOL else data
        plans.append((sample, data, (margin, *constants, None), *costs))
    return plans


def crop(cropping: Cropping, picture: HostArray, regions: Any, results: Any) -> None:
    """Implement `CropEngine.crop`."""
    (out, *extras), rows, count = results, regions.coordinates, len(regions.image)
    is_upright, (height, width) = cropping.kind is BOXES, cropping.size
    sides = picture.shape[1] + picture.shape[2]
    rule = int(cropping.keep_aspect), int(cropping.antialias), height, width, sides
    tables = np.empty(9 * count, FLOAT64), np.empty(GRID * count, INT64)
    rows = rows.take(BOX_CORNERS, axis=1) if is_upright else rows
    samples = tabulate(rows, regions.image, rule, *tables, *extras)
    if out.size:
        per_pixel = tables[1][EACH_V::GRID] * tables[1][EACH_U::GRID]
        for sample, data, constants, scratch, work in _samplers(cropping, picture, per_pixel):
            arguments = data, flat(out), *tables, *constants
            run_shared(sample, count * height, samples * height * work, *arguments, scratch=scratch)
