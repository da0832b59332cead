"""In deformable pooling a bin's samples form a grid, so the bin has taps along each axis.

Arrays are (taps, ..., boxes, classes, channels of a class, bins), with 1 where they do not vary.
"""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.types import FLOAT64, LONG_SUM
from roikernels._geometry.align import CLIP_MARGIN
from roikernels._geometry.deformable import MovedBins, moved_origin
from roikernels._geometry.ragged import equal_runs
from roikernels._numpy.indexing import add_at, flat, pieces


class _Axis(NamedTuple):
    pixel: HostArray
    weight: HostArray  # This is already divided by the number of samples.
    derivative: HostArray | None  # This is the weight's derivative as all samples move.


class _Piece(NamedTuple):
    """This holds the taps of some boxes, classes, channels and bins."""

    box: HostArray
    within: tuple[slice, slice, slice]  # These select the classes, their channels, and the bins.
    addresses: HostArray  # (rows, columns, ...) in the memory of x
    is_used: HostArray  # This is true where a sample touches that address.
    down: _Axis
    across: _Axis


def _positions(
    bins: MovedBins, box: HostArray, axis: int, number: HostArray, offset: HostArray
) -> HostArray:
    """Return the (S, ...) positions for boxes that take equally many. Unused ones are NaN."""
    geometry, frames = bins.geometry, bins.frames
    start, size, width, step = (a[box, axis, None, None, None] for a in frames[:4])
    ticks = np.arange(frames.taken[box[0], axis], dtype=offset.dtype).reshape(-1, 1, 1, 1, 1)
    extent = start, size, width
    origin = moved_origin(geometry.aligned, extent, number, offset, geometry.offset_scale)
    if not geometry.aligned:
        return np.asarray(origin + ticks * step)
    count = frames.samples[box, axis, None, None, None]
    if bins.are_runs:
        first = np.fmax(np.floor((-1 - origin) / step) - CLIP_MARGIN, 0)
        ticks = (first + frames.skipped[box, axis, None, None, None]) + ticks
    return np.asarray(origin + np.where(ticks < count, (ticks + 0.5) * width / count, np.nan))


def _axis(
    bins: MovedBins, box: HostArray, axis: int, given: HostArray, side: int, with_derivative: bool
) -> _Axis:
    """Turn positions into taps: consecutive pixels, or two per sample if that is fewer."""
    margin, taps = bins.geometry.margin, bins.frames.taps[box[0], axis]
    kept = (given >= -margin) & (given <= side - 1 + margin)
    position = np.fmin(np.fmax(given, 0), side - 1)
    below = np.floor(position)
    if bins.geometry.aligned:
        count = bins.frames.samples[box, axis, None, None, None]
        above = below + ((given >= 0) & (given < side - 1))
        first = np.where(bins.frames.step[box, axis, None, None, None] < 0, below[-1], below[0])
    else:
        count, above, first = kept.sum(axis=0, dtype=position.dtype), np.ceil(position), below[0]
    share = kept / np.maximum(count, 1)
    derivative = None
    if taps >= 2 * len(position):
        pixel, upper = np.concatenate([below, above]), (position - below) * share
        weight = np.concatenate([share - upper, upper])
        if with_derivative:
            derivative = np.concatenate([(below - above) * share, (above - below) * share])
    else:
        pixel = np.add.outer(np.arange(taps, dtype=position.dtype), first)
        weight = (np.maximum(1 - np.abs(position[:, None] - pixel), 0) * share[:, None]).sum(axis=0)
        if with_derivative:
            signs = (above[:, None] == pixel).view(np.int8) - (below[:, None] == pixel)
            derivative = (signs * share[:, None]).sum(axis=0)
        pixel = np.minimum(pixel, side - 1)
    return _Axis(pixel.astype(np.int64), weight, derivative)


def _pieces(bins: MovedBins, x: HostArray, with_derivatives: bool = False) -> Iterator[_Piece]:
    geometry, frames, offsets, image, _ = bins
    classes, groups = offsets.shape[1] // 2, geometry.groups[0] * geometry.groups[1]
    per_class = x.shape[1] // groups // classes
    _, (per_image, per_channel, *per_pixel) = flat(x)
    number = np.indices(geometry.size, offsets.dtype)[::-1].reshape(2, -1)  # as x, y
    planes = (np.arange(classes * per_class) * groups).reshape(classes, per_class, 1)
    group, part = frames.group.ravel(), frames.part.ravel()
    offsets = offsets.reshape(len(offsets), classes, 2, 1, -1)

    keys = ((frames.taps << 12) + frames.taken) @ [2**32, 1]
    order = keys.argsort(kind="stable")
    for run in equal_runs(keys[order]):
        alike, taps = order[run], frames.taps[order[run.start]].tolist()
        each = max(taps[0] * taps[1], int(frames.taken[alike[0]].max()) * max(taps) // 2)
        for box, within in _blocks(alike, classes, per_class, len(group), each):
            kinds, channels, some = within
            axes = []
            for axis in (1, 0):
                moved = offsets[box, kinds, axis].take(part[some], axis=3)
                given = _positions(bins, box, axis, number[axis, some], moved)
                axes.append(_axis(bins, box, axis, given, x.shape[3 - axis], with_derivatives))
            down, across = axes
            base = (planes[kinds, channels] + group[some]) * per_channel
            base = base + (image[box] * per_image).reshape(-1, 1, 1, 1)
            addresses = (down.pixel * per_pixel[0] + base)[:, None] + across.pixel * per_pixel[1]
            is_used = _touched(down)[:, None] & _touched(across)
            yield _Piece(box, within, addresses, is_used, down, across)


def _touched(axis: _Axis) -> HostArray:
    touched: HostArray = axis.weight != 0
    return touched if axis.derivative is None else touched | (axis.derivative != 0)


def _blocks(
    boxes: HostArray, classes: int, per_class: int, bins: int, per_bin: int
) -> Iterator[tuple[HostArray, tuple[slice, slice, slice]]]:
    """Yield blocks of work, channels outermost, so that planes stay in cache for all the boxes."""
    each = bins * per_bin // 4
    for kinds in pieces(classes, per_class * len(boxes) * each):
        for channels in pieces(per_class, each):
            count = (kinds.stop - kinds.start) * (channels.stop - channels.start)
            for some, own in product(pieces(len(boxes), count * each), pieces(bins, per_bin // 2)):
                yield boxes[some], (kinds, channels, own)


def _by_class(array: HostArray, offsets: HostArray) -> HostArray:
    classes = offsets.shape[1] // 2
    return array.reshape(len(array), classes, array.shape[1] // classes, -1)


def _read(x: HostArray, piece: _Piece) -> HostArray:
    is_long = piece.addresses.shape[0] + piece.addresses.shape[1] > LONG_SUM
    values = flat(x)[0].take(piece.addresses)
    values = values.astype(FLOAT64 if is_long else piece.down.weight.dtype, copy=False)
    return values if np.isfinite(values).all() else np.where(piece.is_used, values, 0)


def _weigh(values: HostArray, down: HostArray | None, across: HostArray | None) -> HostArray:
    total: HostArray = ((values * across).sum(axis=1) * down).sum(axis=0)
    return total


def forward(x: HostArray, bins: MovedBins, out: HostArray) -> None:
    for piece in _pieces(bins, x):
        pooled = _weigh(_read(x, piece), piece.down.weight, piece.across.weight)
        _by_class(out, bins.offsets)[piece.box, *piece.within] = pooled


def backward(batches: Iterable[tuple[HostArray, MovedBins]], grad_x: HostArray) -> None:
    grad_x.fill(0)
    for grad, bins in batches:
        _spread(grad, bins, grad_x)


def _spread(grad: HostArray, bins: MovedBins, grad_x: HostArray) -> None:
    for piece in _pieces(bins, grad_x):
        upstream = _by_class(grad, bins.offsets)[piece.box, *piece.within].astype(
            bins.offsets.dtype
        )
        values = (upstream * piece.down.weight)[:, None] * piece.across.weight
        if not np.isfinite(upstream).all():
            values = np.where(piece.is_used, values, 0)
        add_at(flat(grad_x)[0], piece.addresses, values)


def offset_gradient(grad: HostArray, x: HostArray, bins: MovedBins, out: HostArray) -> None:
    sums, frames, scale = np.zeros(out.shape), bins.frames, bins.geometry.offset_scale
    classes, parts = out.shape[1] // 2, out.shape[2] * out.shape[3]
    for piece in _pieces(bins, x, with_derivatives=True):
        upstream = _by_class(grad, bins.offsets)[piece.box, *piece.within].astype(out.dtype)
        upstream = np.where(piece.is_used.any(axis=(0, 1)), upstream, 0)
        values, down, across = _read(x, piece), piece.down, piece.across
        planes = (piece.box[:, None] * classes + np.arange(classes)[piece.within[0]]) * 2
        part = frames.part.ravel()[piece.within[2]]
        for axis, weights in enumerate(
            [(down.weight, across.derivative), (down.derivative, across.weight)]
        ):
            derivatives = (_weigh(values, *weights) * upstream).sum(axis=2, dtype=FLOAT64)
            derivatives *= frames.size[piece.box, axis, None, None] * scale
            add_at(sums.ravel(), (planes[..., None] + axis) * parts + part, derivatives)
    out[...] = sums
