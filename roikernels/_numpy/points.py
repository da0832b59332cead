"""This engine gathers each point's four pixels, and multiplies them by their weights."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.points import ColumnsJob, PointGradients, PointsJob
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

    def gradients(
        self, dots: HostArray, weights: HostArray, end: int
    ) -> tuple[HostArray, HostArray]:
        """Return the gradients of the weights and of the positions in pixels, from the taps' dots.

        Rows from `end` on are off their level, and count as 0 even for a non-finite gradient.
        """
        dots[self.rows >= end] = 0
        (left, right), (top, bottom) = (np.moveaxis(a, -1, 0) for a in self[:0:-1])
        upper = dots[..., 0, 0] * left + dots[..., 0, 1] * right
        lower = dots[..., 1, 0] * left + dots[..., 1, 1] * right
        steps = dots[..., 1] - dots[..., 0]
        slopes = np.stack([steps[..., 0] * top + steps[..., 1] * bottom, lower - upper], -1)
        slopes *= (weights + (right + bottom) * 0)[..., None]  # A NaN position spoils both.
        return upper * top + lower * bottom, slopes


def _locate(
    position: HostArray,
    sides: HostArray,
    starts: HostArray,
    pixels: int,
    heads: int,
    head: HostArray,
) -> _Taps:
    """Return the taps of (R, T, 2) positions in pixels. One off its level reads pixel `pixels`."""
    position = np.clip(position, -2, 2 * sides.astype(position.dtype))  # This keeps a NaN.
    low = np.floor(position)
    fraction = position - low
    pixel = np.fmax(low, -2).astype(np.intp)[..., None] + np.arange(2)
    # Off the level, a pixel is so large that the sum below is too.
    pixel[(pixel < 0) | (pixel >= sides[..., None])] = pixels
    y = pixel[:, :, 1] * sides[:, :1] + starts[..., None]
    rows = np.minimum(y[..., None] + pixel[:, :, None, 0], pixels)
    along = np.stack([1 - fraction, fraction], -1)
    return _Taps(rows * heads + head[:, None, None, None], along[:, :, 1], along[:, :, 0])


def _sides(job: PointsJob) -> HostArray:
    """Return the width and height of each point's level, as (T, 2)."""
    return np.repeat(np.array(job.shapes)[:, ::-1], job.points, 0)


def _pieces(job: PointsJob, locations: HostArray) -> Iterator[tuple[slice, slice, _Taps]]:
    """Cut one image's Q * M rows of points into pieces, and yield their slices and taps."""
    areas = np.prod(np.array(job.shapes), 1)
    all_sides, all_starts = _sides(job), np.repeat(areas.cumsum() - areas, job.points)
    locations = locations.reshape(-1, len(all_sides), 2)
    most_points = max(min(_PIECE // job.channels, _PIECE_OF_TAPS) // 4, 1)
    point_step = min(len(all_sides), most_points, LONG_SUM)
    for first in range(0, len(locations), step := most_points // point_step):
        own = slice(first, first + step)
        heads = np.arange(*own.indices(len(locations))) % job.heads
        for start in range(0, len(all_sides), point_step):
            some = slice(start, start + point_step)
            sides, starts = all_sides[some], all_starts[some]
            position = locations[own, some].astype(job.real) * sides.astype(job.real) - 0.5
            yield own, some, _locate(position, sides, starts, job.pixels, job.heads, heads)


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
            of_weights, slopes = taps.gradients(dots, factors, job.pixels * job.heads)
            if gradients.weights is not None:
                gradients.weights.reshape(shape)[image, own, some] = of_weights
            if gradients.locations is not None:
                slopes *= sides[some]
                gradients.locations.reshape(*shape, 2)[image, own, some] = slopes
        if gradients.value is not None:
            gradients.value[image] = sums.reshape(-1, job.heads, job.channels)[:-1]


def _by_sample(job: ColumnsJob, planes: HostArray) -> HostArray:
    """View a tile of the offsets, the mask or a gradient of theirs as (N, Q, T, M, 2 or 1)."""
    shape = job.images, job.heads, prod(job.grid.kernel), -1, prod(job.grid.size)
    return planes.reshape(shape)[..., job.first : job.first + job.queries].transpose(0, 4, 2, 1, 3)


def _samples(job: ColumnsJob, moves: list[Any]) -> Iterator[tuple[slice, HostArray, _Taps]]:
    """Cut a tile's samples into pieces, and yield their slices, their masks and their taps.

    Each sample is a query with one point, and the tile's images are as one level after another.
    """
    corners, steps = job.grid.positions(job.first, job.queries, job.real)
    grid = (corners[::-1].T[:, None] + steps[::-1].T)[:, :, None]
    offsets, area = _by_sample(job, moves[0])[..., ::-1], prod(job.sides)
    positions = np.add(offsets, grid, dtype=job.real, order="C").reshape(-1, 1, 2)
    count, sides = len(positions), np.array([job.sides[::-1]])
    mask = np.ones(count, job.real) if moves[1] is None else _by_sample(job, moves[1])
    mask = mask.astype(job.real, "C").reshape(-1, 1)
    for first in range(0, count, step := max(min(_PIECE // job.channels, _PIECE_OF_TAPS) // 4, 1)):
        number = np.arange(first, min(first + step, count))
        own, starts = (
            slice(first, first + len(number)),
            number[:, None] // (count // job.images) * area,
        )
        given = sides, starts, job.images * area, job.heads, number % job.heads
        yield own, mask[own], _locate(positions[own], *given)


def _pixels(job: ColumnsJob, array: HostArray) -> HostArray:
    """View a channels-last array with a row for each head of each pixel."""
    return array.transpose(0, 2, 3, 1).reshape(-1, job.channels)


@quietly
def sample(job: ColumnsJob, value: HostArray, moves: list[Any], columns: HostArray) -> None:
    rows, columns = _pixels(job, value), columns.reshape(-1, 1, job.channels)
    for own, mask, taps in _samples(job, moves):
        gathered = rows.take(listed := taps.rows.reshape(-1, 4), 0, mode="clip")
        gathered[listed >= len(rows)] = 0
        np.matmul(taps.weighted(mask)[:, None], gathered, out=columns[own])


@quietly
def sample_gradients(
    job: ColumnsJob, value: HostArray, moves: list[Any], grad: HostArray, gradients: list[Any]
) -> None:
    rows, grad, pieces = _pixels(job, value), grad.reshape(-1, job.channels, 1), []
    for own, mask, taps in _samples(job, moves):
        dots = rows.take(taps.rows.reshape(-1, 4), 0, mode="clip") @ grad[own]
        pieces.append(taps.gradients(dots.reshape(taps.rows.shape), mask, len(rows))[::-1])
    for target, parts in zip(gradients, zip(*pieces, strict=True), strict=True):
        if target is not None:
            view = _by_sample(job, target)[..., ::-1]
            view[...] = np.concatenate(parts).reshape(view.shape)


@quietly
def spread(job: ColumnsJob, moves: list[Any], grad: HostArray, sums: HostArray) -> None:
    rows, grad, channels = (
        _pixels(job, sums),
        grad.reshape(-1, job.channels),
        np.arange(job.channels),
    )
    if not job.first:
        rows.fill(0)
    for own, mask, taps in _samples(job, moves):
        (kept,) = np.nonzero(taps.rows.ravel() < len(rows))
        terms = taps.weighted(mask).ravel()[kept, None].astype(FLOAT64) * grad[own][kept // 4]
        places = taps.rows.ravel()[kept, None] * job.channels + channels
        np.add.at(rows.reshape(-1), places.ravel(), terms.ravel())
