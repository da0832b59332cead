"""These functions pool bins from a table that has a row of channels for each pixel.

Whatever describes the bins broadcasts to (K, classes, PH, PW), and results are (K, C, PH, PW). A
bin reads only its own pixels, so its cost does not depend on the map, and no infinity travels.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roikernels._core.geometry import RoiGeometry, Size
from roikernels.torch._export.axes import (
    PixelRange,
    Regions,
    Samples,
    broadcast,
    enumerated,
    numbers,
    side_of,
)
from roikernels.torch._ops.private import embedding_bag

_MOST_PARTS = 32  # More would make a graph slow to export.
_TAPS_AT_ONCE = 2**22  # Each takes about 50 bytes while its row is being found.
_PARTS_IN_A_GRAPH = 8  # A graph cannot choose the number of parts from the number of taps.


class Table(NamedTuple):
    """The pixels of all maps follow a row of zeros, which samples off their map read."""

    rows: Tensor
    first: Tensor  # Each bin's plane starts at this row,
    width: Tensor  # and has this many columns.
    size: Size  # in bins


def split_planes(geometry: RoiGeometry, x: Tensor, regions: Regions) -> tuple[Tensor, Tensor]:
    """Return a map as (planes, channels, H, W), in which a bin reads one plane, and which one."""
    image, (rows, columns) = regions.image[:, None, None, None], geometry.channel_groups()
    if regions.offsets is None and rows * columns == 1:
        return x, image
    classes = 1 if regions.offsets is None else regions.offsets.shape[1] // 2
    channels, (height, width) = x.shape[1] // (classes * rows * columns), geometry.size
    planes = x.reshape(x.shape[0] * classes, channels, rows * columns, x.shape[2], x.shape[3])
    group = numbers(height, image)[:, None] * rows // height * columns
    group = group + numbers(width, image) * columns // width
    plane = (image * classes + numbers(classes, image)[:, None, None]) * (rows * columns) + group
    return planes.transpose(1, 2).flatten(0, 1), plane


def table_of(geometry: RoiGeometry, maps: list[Tensor], regions: Regions) -> Table:
    split = [split_planes(geometry, x, regions) for x in maps]
    rows = [planes.permute(0, 2, 3, 1).flatten(0, 2) for planes, _ in split]
    height, width = (side_of(maps, axis, regions.level) for axis in (0, 1))
    first = split[0][1] * height * width + 1
    for level, before in enumerate(rows[:-1]):
        first = first + (regions.level[:, None, None, None] > level).long() * before.shape[0]
    zeros = rows[0].new_zeros((1, rows[0].shape[1]))
    return Table(torch.cat([zeros, *rows]), first, width, geometry.size)


def as_results(pooled: Tensor, size: Size) -> Tensor:
    """Turn (K, classes, PH * PW, channels of a class) into (K, C, PH, PW)."""
    shape = pooled.shape[0], pooled.shape[1] * pooled.shape[3], *size
    return pooled.transpose(2, 3).reshape(shape)


def weighted_sums(
    read: Callable[..., Tensor], weights: Tensor, sources: Sequence[Tensor], size: Size, taps: int
) -> Tensor:
    """Add up each bin's taps, which lie along further axes of `weights` and of each source.

    `read` takes the sources for some bins, and adds an axis of channels. The bins go in parts, so
    that the values read at once take about as much memory as the result.
    """
    bins, full = size[0] * size[1], broadcast(weights, *sources)
    weights, *sources = (a.reshape(a.shape[0], a.shape[1], bins, taps) for a in full)
    step = -(-bins // min(taps, _MOST_PARTS))
    parts = [
        weights[:, :, n : n + step, None] @ read(*[a[:, :, n : n + step] for a in sources])
        for n in range(0, bins, step)
    ]
    return as_results(torch.cat(parts, 2)[:, :, :, 0], size)


def bilinear_taps(
    first: Tensor, width: Tensor, down: Samples, across: Samples, weight: Any
) -> tuple[Tensor, Tensor]:
    """Return the weights and the rows of the samples' four pixels, joined along the last axis."""
    kept, weights, rows = down.kept & across.kept, [], []
    weight = kept.to(down.share.dtype) * weight
    for row, tall in (down.lower, 1 - down.share), (down.upper, down.share):
        for column, wide in (across.lower, 1 - across.share), (across.upper, across.share):
            weights.append(weight * (tall * wide))
            rows.append((first + row * width + column) * kept.long())
    last = kept.dim() - 1  # OpenVINO would mishandle a seventh axis.
    return torch.cat(weights, last), torch.cat(rows, last)


def sum_samples(table: Table, down: Samples, across: Samples, weight: Any, count: int) -> Tensor:
    """Add up each bin's `count` bilinear samples, which lie along two further axes."""
    first, width = table.first[..., None, None], table.width[..., None, None]
    weights, rows = bilinear_taps(first, width, down, across, weight)
    return weighted_sums(
        partial(torch.embedding, table.rows), weights, [rows], table.size, 4 * count
    )


def runs(taps: Tensor) -> Iterator[Tensor]:
    """Yield the numbers of the bins, in runs that have about equally many taps."""
    total = taps.sum()
    parts = 1 + known // _TAPS_AT_ONCE if type(known := total.item()) is int else _PARTS_IN_A_GRAPH
    part = taps.cumsum(0) * parts // (total + 1)
    for number in range(parts):
        yield (part == number).nonzero()[:, 0]


def join_runs(parts: Sequence[Tensor], table: Table) -> Tensor:
    """Turn the (bins, channels) of each run into the results."""
    rows, shape = torch.cat(list(parts)), (*table.first.shape[:2], table.size[0] * table.size[1])
    torch._check(rows.shape[0] == shape[0] * shape[1] * shape[2])
    return as_results(rows.reshape(*shape, rows.shape[1]), table.size)


def _bags(table: Table, down: PixelRange, across: PixelRange) -> Iterator[tuple[Any, ...]]:
    """Yield the arguments of `embedding_bag` for each run of bins.

    That op never holds the rows that it reads, so a large box costs only its indices.
    """
    corner = table.first + down.first * table.width + across.first
    fields = corner, table.width, down.count * across.count, across.count, down.start, across.start
    bins = torch.stack([a.flatten() for a in broadcast(*fields)])
    for run in runs(bins[2]):
        corner, width, count, columns, first_y, first_x = bins[:, run]
        own, tap, starts = enumerated(count)
        row = tap // columns[own]
        column, weights = tap - row * columns[own], None
        if down.weights is not None and across.weights is not None:
            weights = down.weights[first_y[own] + row] * across.weights[first_x[own] + column]
        yield corner[own] + row * width[own] + column, starts, weights


def sum_pixels(table: Table, down: PixelRange, across: PixelRange) -> Tensor:
    """Add up each bin's pixels, weighted by their row's and their column's weights."""
    sums = [embedding_bag(table.rows, *bags)[0] for bags in _bags(table, down, across)]
    return join_runs(sums, table)


def greatest_pixels(table: Table, down: PixelRange, across: PixelRange) -> list[Tensor]:
    """Return each bin's maximum and the index of the first pixel with it, or 0 and -1."""
    nans, maxima, indices = torch.where(table.rows.isnan(), table.rows, 0.0), [], []
    for at, starts, _ in _bags(table, down, across):
        best, index = embedding_bag(table.rows, at, starts, maximum=True)  # It skips NaN.
        maxima.append(best + embedding_bag(nans, at, starts)[0])
        indices.append(index - 1)
    return [join_runs(maxima, table), join_runs(indices, table)]
