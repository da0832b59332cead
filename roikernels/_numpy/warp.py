"""This engine takes bilinear samples through a matrix, a few rows of samples at a time.

Values are (C, spans, samples) in shape. In memory the channels are innermost if there are many,
so that NumPy's inner loops are long either way.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from roikernels._core.device import DType, HostArray, Shape
from roikernels._core.types import FLOAT64, LONG_SUM, sum_type
from roikernels._geometry.crowding import Crowding, in_float64
from roikernels._geometry.ragged import equal_runs
from roikernels._numpy.geometry import WarpBatches
from roikernels._numpy.indexing import add_at, flat, pieces

_MANY_CHANNELS = 8


class _Samples(NamedTuple):
    """These spans, or rows of samples, start in one column and have equally many in a bin."""

    box: HostArray  # This and `row` are (spans,).
    row: HostArray
    columns: HostArray  # This is the bin of each sample, (samples,).
    share: float  # Each sample has this weight in its bin.
    inside: HostArray  # This and the rest are (spans, samples).
    pixel: HostArray  # This is the top-left pixel of the four, flat over (N, H, W).
    down: HostArray  # This is the weight of the lower two pixels.
    right: HostArray


def _samples(batches: WarpBatches, shape: Shape, dtype: DType) -> Iterator[_Samples]:
    channels, height, width = shape[1:]
    for box, image, warps in batches:
        owner = np.arange(len(box)).repeat(np.diff(warps.start))
        v, first, stop = warps.spans.T
        keys = (warps.samples[:, 0] << 32) + warps.samples[:, 1]
        order = np.lexsort((first, keys[owner]))
        order = order[stop[order] > first[order]]
        if not len(order):
            continue
        changes = np.diff(keys[owner[order]], prepend=0) | np.diff(first[order], prepend=0)
        for run in equal_runs((changes != 0).cumsum()):
            alike = order[run]
            tall, wide = warps.samples[owner[alike[0]]].tolist()
            start, length = first[alike[0]], stop[alike].max() - first[alike[0]]
            each = max(channels, _MANY_CHANNELS)
            for some, part in product(pieces(len(alike), length * each), pieces(length, each // 4)):
                spans = alike[some]
                k = owner[spans]
                u = np.arange(start + part.start, min(start + part.stop, stop[spans].max()))
                if not len(u):
                    continue
                lines = warps.matrix[k].transpose(1, 0, 2)
                lines[..., 1] = lines[..., 1] * v[spans] + lines[..., 2]
                x, y, depth = lines[..., :2] @ np.array([u, np.ones_like(u)], FLOAT64)
                inside = np.ones(x.shape, bool)
                if stop[spans].min() <= u[-1]:
                    inside = u < stop[spans, None]
                row, down = _locate(np.divide(y, depth, out=y), height, warps.margin, inside, dtype)
                column, right = _locate(
                    np.divide(x, depth, out=x), width, warps.margin, inside, dtype
                )
                if image[k].any():
                    row += image[k, None] * height
                row *= width
                pixel = np.add(row, column, out=row).astype(np.int64)
                share = 1 / (tall * wide)
                yield _Samples(
                    box[k], v[spans] // tall, u // wide, share, inside, pixel, down, right
                )


def _locate(
    position: HostArray, side: int, margin: float, inside: HostArray, dtype: DType
) -> tuple[HostArray, HostArray]:
    """Return the lower of two pixels and the higher one's weight. Clear `inside` off the map."""
    if not (position.min() >= 0 and position.max() < side - 1):
        inside &= (position >= -margin) & (position <= side - 1 + margin)
        position = np.fmin(np.fmax(position, 0), side - 1)
        below = np.minimum(np.floor(position), max(side - 2, 0))
    else:
        below = np.floor(position)
    return below, np.subtract(position, below, out=position).astype(dtype)


def _corners(shape: Shape) -> list[int]:
    """Return the offsets of a sample's four pixels from the top-left one."""
    right, down = int(shape[3] > 1), shape[3] * (shape[2] > 1)
    return [0, right, down, down + right]


def _first_channel(array: HostArray, pixel: HostArray) -> tuple[HostArray, int]:
    """Return where pixels start in the memory of `array`, and the step between them."""
    channels, plane = array.shape[1], array.shape[2] * array.shape[3]
    if not array.flags.c_contiguous:
        return pixel * channels, channels
    if len(array) > 1:
        pixel = pixel + pixel // plane * (plane * (channels - 1))
    return pixel, 1


def _addresses(array: HostArray, first: HostArray) -> HostArray:
    """Return the addresses of every channel, as (C, *first.shape)."""
    addresses: HostArray = first + np.arange(array.shape[1])[:, None, None] * flat(array)[1][1]
    return addresses


def _read_corners(x: HostArray, pixel: HostArray) -> list[HostArray]:
    if x.shape[1] >= _MANY_CHANNELS and not x.flags.c_contiguous:
        table = x.transpose(0, 2, 3, 1).reshape(-1, x.shape[1])
        return [table[n:].take(pixel, axis=0).transpose(2, 0, 1) for n in _corners(x.shape)]
    memory, (_, per_channel, *_) = flat(x)
    first, step = _first_channel(x, pixel)
    if x.shape[1] < _MANY_CHANNELS:  # One small array of addresses serves every gather.
        values = np.empty((4, x.shape[1], *pixel.shape), x.dtype)
        for corner, n in zip(values, _corners(x.shape), strict=True):
            for channel, plane in enumerate(corner):
                memory[n * step + channel * per_channel :].take(first, out=plane, mode="clip")
        return list(values)
    addresses = _addresses(x, first)
    return [memory[n * step :].take(addresses) for n in _corners(x.shape)]


def forward(x: HostArray, batches: WarpBatches, out: HostArray, *extras: HostArray) -> None:
    dtype, mask = sum_type(x.dtype), extras[0] if extras else None
    if x.shape[1] >= _MANY_CHANNELS and 4 * out.size > x.size:
        x = np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    if mask is not None:
        mask.fill(False)
    out.fill(0)
    for batch in batches:
        if extras:
            extras[1][batch.box], extras[2][batch.box] = (
                batch.geometry.matrix,
                batch.geometry.widths,
            )
        most = batch.geometry.samples.prod(axis=1).max()
        if most > 1:
            sums_type = FLOAT64 if most > LONG_SUM else dtype
            sums = np.zeros((len(batch.box), *out.shape[2:], out.shape[1]), sums_type)
            rows, batch = batch.box, batch._replace(box=np.arange(len(batch.box)))
        for samples in _samples([batch], x.shape, dtype):
            stretch = slice(samples.columns[0], samples.columns[-1] + 1)
            if mask is not None:
                mask[samples.box, 0, samples.row, stretch] = samples.inside
            values = _interpolate(_read_corners(x, samples.pixel), samples)
            if most > 1:
                _add_to_bins(sums[:, :, stretch], samples, values.transpose(1, 2, 0))
            else:
                _write_rows(out[..., stretch], samples, values)
        if most > 1:
            out[rows] = sums.transpose(0, 3, 1, 2)


def _write_rows(out: HostArray, samples: _Samples, values: HostArray) -> None:
    # Otherwise NumPy's inner loop would run over the few channels.
    if len(values) < _MANY_CHANNELS:
        for channel, plane in enumerate(values):
            out[samples.box, channel, samples.row] = plane
    else:
        out[samples.box, :, samples.row] = values.transpose(1, 0, 2)


def _weights(samples: _Samples) -> list[HostArray]:
    down = samples.down if samples.share == 1 else samples.down * samples.share
    up, left = samples.share - down, 1 - samples.right
    return [up * left, up * samples.right, down * left, down * samples.right]


def _interpolate(corners: list[HostArray], samples: _Samples) -> HostArray:
    total, *others = (corner.astype(samples.down.dtype, copy=False) for corner in corners)
    first, *weights = _weights(samples)
    total *= first
    for values, weight in zip(others, weights, strict=True):
        values *= weight
        total += values
    if not samples.inside.all():
        total[:, ~samples.inside] = 0
    return total


def _add_to_bins(sums: HostArray, samples: _Samples, values: HostArray) -> None:
    """Add (spans, samples, C) to (boxes, PH, the bins that they reach, C)."""
    bins, columns = sums.shape[2], samples.columns
    each = len(columns) // bins
    if np.array_equal(columns, columns[0] + np.arange(bins).repeat(each)):
        lines = values.reshape(len(values), bins, each, -1).sum(axis=2, dtype=sums.dtype)
    else:
        edges = np.flatnonzero(np.diff(columns, prepend=-1))
        lines = np.add.reduceat(values, edges, axis=1, dtype=sums.dtype)
    for run in equal_runs(samples.box * sums.shape[1] + samples.row):
        sums[samples.box[run.start], samples.row[run.start]] += lines[run].sum(axis=0)


def backward(grad: HostArray, batches: WarpBatches, grad_x: HostArray, crowding: Crowding) -> None:
    with in_float64(grad_x, crowding.crowds_pixels()) as sums:
        sums.fill(0)
        for samples in _samples(batches, sums.shape, grad_x.dtype):
            upstream = grad[samples.box, :, samples.row].take(samples.columns, axis=2)
            upstream = np.where(samples.inside, upstream.transpose(1, 0, 2), 0).astype(grad_x.dtype)
            first, step = _first_channel(sums, samples.pixel)
            addresses = _addresses(sums, first)
            for corner, weight in zip(_corners(sums.shape), _weights(samples), strict=True):
                add_at(flat(sums)[0][corner * step :], addresses, upstream * weight)
