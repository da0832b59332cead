"""In position-sensitive pooling, each bin weighs the taps of its own planes."""

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.types import FLOAT64, LONG_SUM
from roikernels._geometry.crowding import Crowding, in_float64
from roikernels._numpy.bins import BinGroup, bin_groups, by_bin, row_bands
from roikernels._numpy.geometry import TapBatches
from roikernels._numpy.indexing import add_at, flat


def _addresses(x: HostArray, group: BinGroup, down: HostArray, channels: int) -> HostArray:
    """Return where the taps are in the memory of `x`, as (bins, rows * columns, channels)."""
    _, (per_image, per_channel, per_row, per_column) = flat(x)
    rows = group.taps.pixel[down] * per_row
    rows += (group.image * per_image + group.number * per_channel)[:, None]
    pixels = rows[:, :, None] + group.taps.pixel[group.across][:, None] * per_column
    planes = np.arange(channels) * (x.shape[1] // channels * per_channel)
    addresses: HostArray = pixels.reshape(len(down), -1, 1) + planes
    return addresses


def _outer(down: HostArray, across: HostArray) -> HostArray:
    """Multiply (bins, ..., rows) by (bins, ..., columns) into (bins, ..., rows * columns)."""
    product: HostArray = down[..., None] * across[..., None, :]
    return product.reshape(*down.shape[:-1], -1)


def _weigh(
    x: HostArray, group: BinGroup, channels: int, by_row: HostArray, by_column: HostArray
) -> HostArray:
    """Sum each bin's taps with n pairs of weights, each (n, taps), into (bins, n, channels)."""
    is_long = group.down.shape[1] * group.across.shape[1] > LONG_SUM
    dtype = FLOAT64 if is_long else by_row.dtype
    across = by_column[:, group.across].transpose(1, 0, 2).astype(dtype)
    total = np.zeros((len(group.box), len(by_row), channels), dtype)
    for down in row_bands(group, channels):
        values = flat(x)[0].take(_addresses(x, group, down, channels)).astype(dtype, copy=False)
        total += _outer(by_row[:, down].transpose(1, 0, 2), across) @ values
    return total


def forward(x: HostArray, batches: TapBatches, out: HostArray) -> None:
    out.fill(0)
    for group in bin_groups(batches, out.shape[2:], out.shape[1]):
        weights = group.taps.weight[None]
        pooled = _weigh(x, group, out.shape[1], weights, weights)
        by_bin(out)[group.box, group.number] = pooled[:, 0]


def backward(grad: HostArray, batches: TapBatches, grad_x: HostArray, crowding: Crowding) -> None:
    channels = grad.shape[1]
    with in_float64(grad_x, crowding.crowds_pixels()) as sums:
        sums.fill(0)
        for group in bin_groups(batches, grad.shape[2:], channels):
            upstream = by_bin(grad)[group.box, group.number].astype(grad_x.dtype, copy=False)
            for down in row_bands(group, channels):
                weights = _outer(group.taps.weight[down], group.taps.weight[group.across])
                values = weights[:, :, None] * upstream[:, None]
                add_at(flat(sums)[0], _addresses(sums, group, down, channels), values)


def box_gradient(grad: HostArray, x: HostArray, batches: TapBatches, out: HostArray) -> None:
    totals = np.zeros(out.shape)
    for batch in batches:
        assert batch.geometry.derivatives is not None
        weight, (by_low, by_high) = batch.geometry.weight, batch.geometry.derivatives
        by_row = np.array([weight, by_low, weight, by_high])  # These are for x1, y1, x2 and y2.
        by_column = np.array([by_low, weight, by_high, weight])
        for group in bin_groups([batch], grad.shape[2:], grad.shape[1]):
            derivatives = _weigh(x, group, grad.shape[1], by_row, by_column)
            upstream = by_bin(grad)[group.box, group.number].astype(FLOAT64)
            np.add.at(totals, group.box, (derivatives * upstream[:, None]).sum(axis=2))
    out[...] = totals
