"""Deformable attention gathers each point's four pixels, and multiplies them by their weights."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.points import PointGradients, PointsJob
from roikernels._core.types import FLOAT64, LONG_SUM, quietly

_PIECE = 2**19  # This many numbers are gathered at a time, so that they stay in the cache.
_PIECE_OF_TAPS = 2**16


class _Taps(NamedTuple):
    """These are the taps of R pairs of a query and a head. Each 2 is a lower and an upper pixel."""

    rows: HostArray  # (R, T, 2, 2), by y and then x. They index what `_rows_of` returns.
    along_y: HostArray  # (R, T, 2)
    along_x: HostArray  # (R, T, 2)

    def weighted(self, weights: HostArray) -> HostArray:
        """Return each tap's weight times its point's, as (R, 4 * T)."""
        along_y = self.along_y * weights.astype(self.along_y.dtype)[..., None]
        both: HostArray = along_y[..., None] * self.along_x[..., None, :]
        return both.reshape(len(both), -1)


def _sides(job: PointsJob) -> HostArray:
    """Return the width and height of each point's level, as (T, 2)."""
    return np.repeat(np.array(job.shapes)[:, ::-1], job.points, 0)


def _pieces(job: PointsJob, locations: HostArray) -> Iterator[tuple[slice, slice, _Taps]]:
    """Cut one image's Q * M rows of points into pieces, and yield their slices and taps."""
    areas = np.prod(np.array(job.shapes), 1)
    all_sides, all_starts = _sides(job), np.repeat(areas.cumsum() - areas, job.points)
    locations, pair = locations.reshape(-1, len(all_sides), 2), np.arange(2)
    most_points = max(min(_PIECE // job.channels, _PIECE_OF_TAPS) // 4, 1)
    point_step = min(len(all_sides), most_points, LONG_SUM)
    for first in range(0, len(locations), step := most_points // point_step):
        own = slice(first, first + step)
        heads = np.arange(*own.indices(len(locations))) % job.heads
        for start in range(0, len(all_sides), point_step):
            some = slice(start, start + point_step)
            sides, starts = all_sides[some], all_starts[some]
            real_sides = sides.astype(job.real)
            position = locations[own, some].astype(job.real) * real_sides - 0.5
            position = np.clip(position, -2, 2 * real_sides)  # This keeps a NaN.
            low = np.floor(position)
            fraction = position - low
            pixel = np.fmax(low, -2).astype(np.intp)[..., None] + pair
            # Off the level, a pixel is so large that the sum below is too.
            pixel[(pixel < 0) | (pixel >= sides[..., None])] = job.pixels
            y = pixel[:, :, 1] * sides[:, :1] + starts[:, None]
            rows = np.minimum(y[..., None] + pixel[:, :, None, 0], job.pixels)
            along = np.stack([1 - fraction, fraction], -1)
            rows = rows * job.heads + heads[:, None, None, None]
            yield own, some, _Taps(rows, along[:, :, 1], along[:, :, 0])


def _rows_of(job: PointsJob, value: HostArray) -> HostArray:
    """Return one image as ((S + 1) * M, D). Every tap off its level reads the last pixel, 0."""
    rows = np.empty((job.pixels + 1, job.heads, job.channels), job.real)
    rows[:-1], rows[-1] = value, 0
    return rows.reshape(-1, job.channels)


@quietly
def forward(
    job: PointsJob, value: HostArray, locations: HostArray, weights: HostArray, out: HostArray
) -> None:
    weights = weights.reshape(job.images, job.queries * job.heads, -1)
    out = out.reshape(job.images, -1, job.channels)
    for image in range(job.images):
        rows, sums = _rows_of(job, value[image]), np.zeros(())
        for own, some, taps in _pieces(job, locations[image]):
            factors = taps.weighted(weights[image, own, some])
            part = (factors[:, None] @ rows.take(taps.rows.reshape(factors.shape), 0))[:, 0]
            out[image, own] = sums = np.add(sums, part, dtype=FLOAT64) if some.start else part


@quietly
def backward(
    job: PointsJob,
    grad: HostArray,
    value: HostArray | None,
    locations: HostArray,
    weights: HostArray,
    gradients: PointGradients,
) -> None:
    shape = job.images, job.queries * job.heads, sum(job.points)
    grad, weights = grad.reshape(*shape[:2], -1), weights.reshape(shape)
    sides, channels = _sides(job).astype(job.real), np.arange(job.channels)
    for image in range(job.images):
        rows = None if value is None else _rows_of(job, value[image])
        if gradients.value is not None:
            sums = np.zeros((job.pixels + 1) * job.heads * job.channels)
        for own, some, taps in _pieces(job, locations[image]):
            upstream = grad[image, own].astype(job.real)
            factors = weights[image, own, some].astype(job.real)
            listed = taps.rows.reshape(len(upstream), -1)
            if gradients.value is not None:
                terms = taps.weighted(factors).astype(FLOAT64)[..., None] * upstream[:, None]
                places = listed[..., None] * job.channels + channels
                np.add.at(sums, places.ravel(), terms.ravel())
            if rows is None:
                continue
            dots = (rows.take(listed, 0) @ upstream[..., None]).reshape(taps.rows.shape)
            # This holds even for a non-finite gradient.
            dots[taps.rows >= job.pixels * job.heads] = 0
            (left, right), (top, bottom) = (np.moveaxis(a, -1, 0) for a in taps[:0:-1])
            upper = dots[..., 0, 0] * left + dots[..., 0, 1] * right
            lower = dots[..., 1, 0] * left + dots[..., 1, 1] * right
            if gradients.weights is not None:
                gradients.weights.reshape(shape)[image, own, some] = upper * top + lower * bottom
            if gradients.locations is not None:
                steps = dots[..., 1] - dots[..., 0]
                slopes = np.stack([steps[..., 0] * top + steps[..., 1] * bottom, lower - upper], -1)
                factors += (right + bottom) * 0  # A NaN location spoils both gradients.
                slopes *= factors[..., None] * sides[some]
                gradients.locations.reshape(*shape, 2)[image, own, some] = slopes
        if gradients.value is not None:
            gradients.value[image] = sums.reshape(-1, job.heads, job.channels)[:-1]
