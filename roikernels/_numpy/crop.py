"""This engine runs `crop` in pieces. Samples have the axes (C, rows, Sy, Sx, columns)."""

from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from roikernels._core.crop import LEAST_DETERMINANT, Cropping
from roikernels._core.device import DType, HostArray
from roikernels._core.layout import byte_range
from roikernels._core.types import BOOL, UINT8, is_floating, quietly
from roikernels._geometry import crops, quads
from roikernels._numpy.indexing import pieces

_LIVE_ARRAYS = 3  # A piece holds this many beside its channels, and should stay in the cache.


class _Axis(NamedTuple):
    """This holds the first of two pixels on the picture, their weights, and that of `fill`."""

    first: HostArray
    weights: tuple[HostArray, HostArray]
    off: HostArray | None


def _axis(position: HostArray, side: int, fades: bool, margin: float, real: DType) -> _Axis:
    """Locate samples along an axis. `fades` and `margin` are the results of `edge_rule`."""
    if position.min() >= 0 and position.max() < side - 1:
        first = np.floor(position)
        share = np.subtract(position, first, out=position).astype(real)
        return _Axis(first, (1 - share, share), None)
    last, is_off = int(side > 1), (position < -margin) | (position > side - 1 + margin)
    position = np.fmin(np.fmax(position, -int(fades)), side - 1 + fades)
    position[is_off] = -1  # All of its weight is then off the picture.
    first = np.clip(np.floor(position), 0, side - 1 - last)
    share = (position - first).astype(real)
    weights = np.maximum(1 - abs(share), 0), np.maximum(np.minimum(share, 2 - share), 0) * last
    return _Axis(first, weights, np.maximum(np.maximum(-share, share - last), 0))


class _Sampler:
    """This reads a picture with any strides as flat memory, where `take` is quick."""

    def __init__(self, cropping: Cropping, picture: HostArray) -> None:
        self.cropping, self.sides, size = cropping, picture.shape[1:3], picture.itemsize
        pairs = zip(picture.shape, picture.strides, strict=True)
        self.steps = steps = [stride // size * (n > 1) for n, stride in pairs]
        start, end = byte_range(picture.shape, picture.strides, size)
        rising = picture[tuple([slice(None, None, -1 if step < 0 else 1) for step in steps])]
        self.memory = as_strided(rising, ((end - start) // size,), (size,))
        self.rule = *crops.edge_rule(cropping, max(self.sides)), cropping.real
        self.planes = np.array(cropping.channels) * steps[3] - start // size
        norms = np.array([cropping.fill, cropping.mean, cropping.gain], cropping.real)
        self.fill, self.mean, self.gain = norms[..., None, None]

    def sums(self, matrix: HostArray, image: HostArray, u: HostArray, v: HostArray) -> HostArray:
        """Return (C, rows, columns) sums of samples at `u` (Sx, columns) and `v` (rows, Sy)."""
        terms, v = matrix.transpose(1, 2, 0)[..., None, None, None], v[..., None, None]
        # An upright box keeps its axes apart, so that each is located once.
        x, y, depth = (
            (along * u if along.any() else 0) + ((down * v if down.any() else 0) + origin)
            for along, down, origin in terms
        )
        if terms[2, :2].any():
            x, y = x / depth, y / depth
        down, across = _axis(y, self.sides[0], *self.rule), _axis(x, self.sides[1], *self.rule)
        per_image, per_row, per_pixel, _ = self.steps
        lowest = min(per_row, 0) + min(per_pixel, 0)
        rows = down.first * per_row + (image[:, None, None, None] * per_image + lowest)
        corner = (rows + across.first * per_pixel).astype(np.int64)
        addresses = corner + self.planes[:, None, None, None, None]
        sums: Any = None
        for row, column in product(range(2), repeat=2):
            memory = self.memory[row * per_row + column * per_pixel - lowest :]
            taps = memory.take(addresses, mode="clip")  # This mode is quickest, and clips nothing.
            weight = down.weights[row] * across.weights[column]
            taps = (taps.view(UINT8) != 0 if taps.dtype == BOOL else taps).astype(weight.dtype)
            if is_floating(self.memory.dtype) and not weight.all():
                np.copyto(taps, 0, where=weight == 0)  # This keeps a NaN out.
            taps *= weight
            sums = taps if sums is None else np.add(sums, taps, out=sums)
        if (down.off is not None or across.off is not None) and self.fill.any():
            above, beside = (0 if axis.off is None else axis.off for axis in (down, across))
            sums += (beside * (1 - above) + above) * self.fill[..., None, None]
        if sums[0, 0, ..., 0].size == 1:
            return np.asarray(sums[:, :, 0, 0])
        return np.asarray(sums.sum(axis=(2, 3), dtype=np.float64))

    def normalised(self, means: HostArray) -> HostArray:
        """Normalise the means in place, and make them ready to truncate to uint8 if need be."""
        means -= self.mean
        means *= self.gain
        return np.fmin(np.fmax(means, 0), 255) + 0.5 if self.cropping.dtype == UINT8 else means


def _offsets(samples: int) -> HostArray:
    return (np.arange(samples) + 0.5) / samples - 0.5


def _warps(
    cropping: Cropping, regions: HostArray, sides: int
) -> tuple[HostArray, HostArray, HostArray]:
    """Return the matrices, the used widths, and the (K, 2) samples per pixel down and across."""
    height, used = cropping.size
    if cropping.kind.is_matrix:
        given = crops.nine_numbers(quads.columns_of(regions))
        matrix, corners, is_valid = crops.from_matrix(given, height, used, LEAST_DETERMINANT)
    else:
        if cropping.kind is crops.BOXES:
            regions = regions.take(crops.BOX_CORNERS, axis=1)
        if cropping.keep_aspect:
            used = quads.steps_across(np, regions.T, height, used)
        corners = quads.columns_of(regions)
        matrix, is_valid = crops.fit_to_corners(corners, height, used), quads.is_convex(corners)
    counts = np.ones((2, len(regions)), np.int64)
    if cropping.antialias:
        counts[...] = crops.sample_counts(np, corners, height, used, sides)
    return quads.as_matrices(matrix, is_valid), used * is_valid, counts.T


@quietly
def crop(cropping: Cropping, picture: HostArray, regions: Any, results: Any) -> None:
    """Implement `CropEngine.crop`."""
    out, matrix, widths = results
    matrices, widths[...], samples = _warps(cropping, regions.coordinates, sum(picture.shape[1:3]))
    matrix[...] = matrices
    if not out.size:
        return
    out = out if cropping.channels_first else out.transpose(0, 3, 1, 2)
    sampler, (height, width) = _Sampler(cropping, picture), cropping.size
    keys = samples @ [1 << 32, 1] * (widths > 0)
    out[widths == 0] = 0
    for key in np.unique(keys[keys > 0]):
        alike = np.flatnonzero(keys == key)
        tall, wide = samples[alike[0]].tolist()
        each = tall * wide * (out.shape[1] + _LIVE_ARRAYS)
        for some, part in product(pieces(len(alike) * height, width * each), pieces(width, each)):
            number, row = np.divmod(np.arange(some.start, some.stop), height)
            k = alike[number]
            columns = np.arange(part.start, max(min(part.stop, widths[k].max()), part.start + 1))
            u, v = columns + _offsets(wide)[:, None], row[:, None] + _offsets(tall)
            given, bands = (matrices[k], regions.image[k], u), pieces(tall, each // tall)
            sums = reduce(np.add, (sampler.sums(*given, v[:, band]) for band in bands))
            values = sampler.normalised(sums / (tall * wide) if tall * wide > 1 else sums)
            if cropping.keep_aspect:
                values = np.where(columns < widths[k, None], values, 0)
                out[k, :, row, columns[-1] + 1 : part.stop] = 0
            out[k, :, row, part.start : columns[-1] + 1] = values.transpose(1, 0, 2)
