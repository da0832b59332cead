"""out[k] = rows[k] @ x[image] @ columns[k].T, as two matrix products per block of a box's bins.

A block's matrices cover only the rows and columns that it taps. Its patch is held as (rows,
columns, C) or (rows, C, columns), whichever keeps the innermost axis of the features innermost.
"""

from collections.abc import Iterator
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np

from roikernels._core.device import HostArray, Shape
from roikernels._core.types import FLOAT64, LONG_SUM
from roikernels._geometry import ragged
from roikernels._geometry.crowding import Crowding, in_float64
from roikernels._geometry.taps import Taps
from roikernels._numpy import PIECE
from roikernels._numpy.geometry import TapBatches
from roikernels._numpy.indexing import pieces

_BLOCK = 64  # A block has this many bins a side. More would multiply each pixel by many zeros.


class _Axis(NamedTuple):
    """This holds the weights of one block of bins along one axis."""

    bins: slice
    pixels: HostArray  # The bins tap these pixels, in rising order.
    matrices: HostArray  # (1 or 3, bins, pixels): the weights, then their two derivatives


def _blocks(bins: int) -> list[slice]:
    return [slice(first, min(first + _BLOCK, bins)) for first in range(0, bins, _BLOCK)]


def _axes(taps: Taps, size: Shape) -> Iterator[_Axis]:
    """For each box in turn, yield its blocks of rows and then its blocks of columns."""
    counts, blocks = np.diff(taps.start), _blocks(size[0]) + _blocks(size[1])
    bins = np.tile([block.stop - block.start for block in blocks], len(counts) // sum(size))
    first_bin = ragged.row_starts(bins)
    first_tap = taps.start[first_bin]
    axis = np.arange(len(bins)).repeat(np.diff(first_tap))
    keys, index = np.unique((axis << 32) + taps.pixel, return_inverse=True)
    first_key = keys.searchsorted(np.arange(len(bins) + 1) << 32)
    widths, pixels = np.diff(first_key), keys & (2**32 - 1)
    number = np.arange(len(counts)).repeat(counts) - first_bin[axis]
    index = number * widths[axis] + index - first_key[axis]

    values = (
        taps.weight[None]
        if taps.derivatives is None
        else np.vstack([taps.weight, taps.derivatives])
    )
    dtype = FLOAT64 if counts.max() > LONG_SUM // 2 else values.dtype
    for group in ragged.batches(bins * widths, PIECE):
        offsets = ragged.row_starts(bins[group] * widths[group])
        within = slice(first_tap[group.start], first_tap[group.stop])
        dense = np.zeros((len(values), offsets[-1]), dtype)
        dense[:, offsets[axis[within] - group.start] + index[within]] = values[:, within]
        starts, key_starts = offsets.tolist(), first_key[group.start : group.stop + 1].tolist()
        for n, count in enumerate(bins[group].tolist()):
            matrices = dense[:, starts[n] : starts[n + 1]].reshape(len(values), count, -1)
            block = blocks[(group.start + n) % len(blocks)]
            yield _Axis(block, pixels[key_starts[n] : key_starts[n + 1]], matrices)


def _boxes(
    batches: TapBatches, size: Shape, maps: HostArray, writes: bool = False
) -> Iterator[tuple[int, HostArray, bool, _Axis, _Axis]]:
    """Yield each box's index, its image as (H, W, C), whether that is planar, and two axes.

    A planar image that many taps read is first copied to channels-last, where patches have long
    rows.
    """
    tall, wide = (len(_blocks(bins)) for bins in size)
    for batch in batches:
        axes = _axes(batch.geometry, size)
        edges = batch.geometry.start[:-1].reshape(len(batch.box), -1)[:, [0, size[0]]].ravel()
        taps = np.diff(edges, append=len(batch.geometry.pixel))
        for run in ragged.equal_runs(batch.image):
            planes = maps[batch.image[run.start]]
            reads = taps[::2][run] @ taps[1::2][run]
            transposes = (
                maps.flags.c_contiguous and len(planes) > 8 and reads > 1.5 * planes[0].size
            )
            image = planes.transpose(1, 2, 0)
            if transposes:
                image = np.empty(image.shape, image.dtype)
                _copy_in_tiles(planes, image.transpose(2, 0, 1))
            for box in batch.box[run].tolist():
                for rows, columns in product(islice(axes, tall), islice(axes, wide)):
                    yield box, image, maps.flags.c_contiguous and not transposes, rows, columns
            if transposes and writes:
                _copy_in_tiles(image.transpose(2, 0, 1), planes)


def _copy_in_tiles(source: HostArray, target: HostArray) -> None:
    """Copy (C, H, W) to the other memory order, in tiles that stay in the cache."""
    source, target = source.reshape(len(source), -1), target.reshape(len(source), -1)
    for pixels in pieces(source.shape[1], 4 * len(source)):
        target[:, pixels] = source[:, pixels]


def _bands(rows: _Axis, columns: _Axis, channels: int) -> Iterator[tuple[slice, HostArray, Any]]:
    """Yield bands of rows, as the bins that tap each, their matrices, and an (H, W, C) index."""
    if len(columns.pixels):
        across = _as_slice(columns.pixels)
        for band in pieces(len(rows.pixels), len(columns.pixels) * channels // 4):
            down, bins = _as_slice(rows.pixels[band]), slice(None)
            if isinstance(down, np.ndarray) and isinstance(across, np.ndarray):
                down = down[:, None]
            if band.stop - band.start < len(rows.pixels):
                used = np.flatnonzero(rows.matrices[:, :, band].any(axis=(0, 2)))
                bins = slice(used[0], used[-1] + 1) if len(used) else slice(1)
            yield bins, rows.matrices[:, bins, band], (down, across)


def _as_slice(pixels: HostArray) -> slice | HostArray:
    first, last = pixels.item(0), pixels.item(-1)
    return slice(first, last + 1) if last - first < len(pixels) else pixels


def _contract(patch: HostArray, down: HostArray, across: HostArray, planar: bool) -> HostArray:
    """Apply two matrices to the first two axes of (rows, columns, C)."""
    rows, columns, channels = patch.shape
    if planar:
        patch = np.ascontiguousarray(patch.transpose(0, 2, 1), down.dtype)
        lines = (down @ patch.reshape(rows, -1)).reshape(-1, columns)
        result: HostArray = (lines @ across.T).reshape(len(down), channels, -1)
        return result.transpose(0, 2, 1)
    lines = down @ patch.astype(down.dtype, copy=False).reshape(rows, -1)
    return np.asarray(across @ lines.reshape(-1, columns, channels))


def _pooled(image: HostArray, rows: _Axis, columns: _Axis, planar: bool) -> HostArray | None:
    """Return (n, row bins, n * column bins, C) for n matrices an axis, or None if it is all 0."""
    total = None
    for bins, down, index in _bands(rows, columns, image.shape[2]):
        across = columns.matrices.reshape(-1, len(columns.pixels))
        part = _contract(image[index], down.reshape(-1, down.shape[2]), across, planar)
        part = part.reshape(len(down), -1, *part.shape[1:])
        if bins == slice(None):
            return part
        if total is None:
            total = np.zeros_like(part, shape=(*rows.matrices.shape[:2], *part.shape[2:]))
        total[:, bins] += part
    return total


def forward(x: HostArray, batches: TapBatches, out: HostArray) -> None:
    crops = out.transpose(0, 2, 3, 1)
    for box, image, planar, rows, columns in _boxes(batches, out.shape[2:], x):
        pooled = _pooled(image, rows, columns, planar)
        crops[box, rows.bins, columns.bins] = 0 if pooled is None else pooled[0]


def backward(grad: HostArray, batches: TapBatches, grad_x: HostArray, crowding: Crowding) -> None:
    crops, size = grad.transpose(0, 2, 3, 1), grad.shape[2:]
    blocks = len(_blocks(size[0])) * len(_blocks(size[1]))  # Each block adds one term to a pixel.
    with in_float64(grad_x, crowding.crowds_pixels(blocks)) as sums:
        sums.fill(0)
        for box, image, planar, rows, columns in _boxes(batches, size, sums, writes=True):
            upstream = crops[box, rows.bins, columns.bins]
            for bins, down, index in _bands(rows, columns, grad.shape[1]):
                image[index] += _contract(upstream[bins], down[0].T, columns.matrices[0].T, planar)


def box_gradient(grad: HostArray, x: HostArray, batches: TapBatches, out: HostArray) -> None:
    crops, totals = grad.transpose(0, 2, 3, 1), out.astype(FLOAT64)
    for box, image, planar, rows, columns in _boxes(batches, grad.shape[2:], x):
        pooled = _pooled(image, rows, columns, planar)
        if pooled is not None:
            upstream = crops[box, rows.bins, columns.bins]
            pooled = pooled.reshape(3, len(upstream), 3, *upstream.shape[1:])
            by_edge = pooled[[0, 1, 0, 2], :, [1, 0, 2, 0]]  # x1, y1, x2, y2
            totals[box] += (by_edge * upstream).sum(axis=(1, 2, 3), dtype=FLOAT64)
    out[...] = totals
