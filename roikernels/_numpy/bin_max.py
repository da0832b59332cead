"""This engine takes the maximum of each bin's whole pixels."""

from functools import reduce

import numpy as np

from roikernels._core.backend import Batch
from roikernels._core.device import HostArray
from roikernels._geometry.taps import Taps
from roikernels._numpy.bins import bin_groups, by_bin
from roikernels._numpy.geometry import TapBatches
from roikernels._numpy.indexing import add_at, flat, pieces

# A crop with a size between these is pooled on its own. A smaller one does not repay the NumPy
# calls, and a larger one would take too much scratch.
_LARGE_CROP, _HUGE_CROP = 2**11, 2**20


def _pool_crop(image: HostArray, taps: Taps, starts: HostArray, out: HostArray) -> bool:
    """Pool one box axis by axis, or return False if its bins do not suit that."""
    edges, ranges = (starts[: out.shape[1] + 1], starts[out.shape[1] :]), []
    for edge in edges:
        counts = np.diff(edge)
        if not counts.all() or counts.max() > len(counts):  # `bin_groups` takes empty or long bins.
            return False
        ranges.append((taps.pixel[edge[:-1]], counts - 1))
    values = image[:, *[slice(first[0], first[-1] + last[-1] + 1) for first, last in ranges]]
    if values[:, 0].size * out.shape[1] > _HUGE_CROP:
        return False
    for axis, (first, last) in enumerate(ranges, 1):
        lines = (first - first[0] + np.minimum(last, tap) for tap in range(last.max() + 1))
        values = reduce(np.maximum, (values[(slice(None),) * axis + (line,)] for line in lines))
    out[...] = values
    return True


def _left_over(x: HostArray, batches: TapBatches, out: HostArray) -> TapBatches:
    """Pool the boxes that `_pool_crop` can, and give each of the others as a batch."""
    bins = sum(out.shape[2:])
    for box, image, taps in batches:
        for k in range(len(box)):
            starts = taps.start[k * bins : (k + 1) * bins + 1]
            if not _pool_crop(x[image[k]], taps, starts, out[box[k]]):
                yield Batch(box[k : k + 1], image[k : k + 1], taps._replace(start=starts))


def forward(
    x: HostArray, batches: TapBatches, out: HostArray | None, argmax: HostArray | None = None
) -> None:
    result = out if argmax is None else argmax
    assert result is not None
    if out is not None:
        out.fill(0)
    if argmax is not None:
        argmax.fill(-1)
    elif _LARGE_CROP <= result[0].size <= _HUGE_CROP and result.shape[1] < result.shape[3]:
        batches = _left_over(x, batches, result)
    channels, height, width = x.shape[1:]
    pixels = x.transpose(0, 2, 3, 1)
    for group in bin_groups(batches, result.shape[2:], channels):
        top, left = group.taps.pixel[group.down[:, :1]], group.taps.pixel[group.across[:, :1]]
        tall, wide = group.down.shape[1], group.across.shape[1]
        if len(top) == 1:  # A large bin comes alone, and a slice needs no indices.
            values = pixels[group.image[0], top.item() :, left.item() :][:tall, :wide]
        else:
            rows, columns = top + np.arange(tall), left + np.arange(wide)
            values = pixels[group.image[:, None, None], rows[:, :, None], columns[:, None]]
        values = values.reshape(len(top), -1, channels)
        if out is not None:
            by_bin(out)[group.box, group.number] = values.max(axis=1)
        if argmax is not None:
            down, across = np.divmod(values.argmax(axis=1), wide)  # A NaN wins here too.
            row = group.image[:, None] * height + top + down
            by_bin(argmax)[group.box, group.number] = row * width + left + across


def backward(grad: HostArray, argmax: HostArray, grad_x: HostArray) -> None:
    grad_x.fill(0)
    memory, (per_image, per_channel, per_row, per_column) = flat(grad_x)
    height, width = grad_x.shape[2:]
    planes = np.arange(grad.shape[1])[:, None, None] * per_channel
    for some in pieces(len(grad), grad[0].size):
        for channels in pieces(grad.shape[1], grad[0, 0].size):
            pixels = argmax[some, channels]
            image, pixel = np.divmod(pixels.astype(np.int64), height * width)
            pixel *= per_column if width > 1 else per_row
            found, targets = pixels >= 0, image * per_image + planes[channels] + pixel
            add_at(memory, targets[found], grad[some, channels][found])
