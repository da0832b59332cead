"""These compositions pool upright boxes. `x` is (N, C, H, W) and the results (K, C, PH, PW)."""

from typing import Any

import torch
from torch import Tensor

from roikernels._core.geometry import Size
from roikernels._geometry.align import Align, sampled_bin
from roikernels._geometry.deformable import Deformable, moved_origin
from roikernels._geometry.precise import Precise
from roikernels._geometry.whole_pixels import BinMax, BinMean, WholePixels, pixel_range
from roikernels.torch._export import axes, tables
from roikernels.torch._export.axes import PixelRange, Regions, TensorMath, bins_of

Bins = tuple[Tensor, Tensor, Tensor]  # These are the origins, the width and the map's side.


def aligned_bins(geometry: Align, maps: list[Tensor], regions: Regions) -> list[Bins]:
    """Return RoIAlign's bins along y and along x."""
    both = [bins_of(geometry, maps, regions, axis) for axis in (0, 1)]
    return [(*sampled_bin(TensorMath, geometry.aligned, a, n)[:2], a.side) for a, n in both]


def _by_bin(offsets: Tensor, size: Size) -> Tensor:
    """Give each bin the offsets of the part that it falls in."""
    for axis, bins in enumerate(size, 2):
        part = torch.arange(bins, device=offsets.device) * offsets.shape[axis] // bins
        offsets = offsets.index_select(axis, part)
    return offsets


def moved_bins(geometry: Deformable, maps: list[Tensor], regions: Regions) -> list[Bins]:
    """Return deformable pooling's bins along y and along x."""
    offsets, found = regions.offsets, []
    offsets = None if offsets is None else _by_bin(offsets, geometry.size)
    for axis in 0, 1:
        (low, high, _, bins, side), number = bins_of(geometry, maps, regions, axis)
        start, size = geometry.extents(TensorMath, low.detach(), high.detach())
        extent = start, size, TensorMath.divide(size, bins)
        moves = 0.0 if offsets is None else offsets[:, 1 - axis :: 2]
        origin = moved_origin(geometry.aligned, extent, number, moves, geometry.offset_scale)
        found.append((origin, extent[2], side))
    return found


def whole_pixels(geometry: WholePixels, maps: list[Tensor], regions: Regions) -> list[Any]:
    """Return each bin's first pixel and its number of pixels, along y and along x."""
    both = [bins_of(geometry, maps, regions, axis) for axis in (0, 1)]
    ranges = [pixel_range(TensorMath, geometry.rounding(), *bins) for bins in both]
    return [(first, (stop - first).clamp(min=0)) for first, stop in ranges]


def _sampled(table: tables.Table, bins: list[Bins], count: int) -> Tensor:
    """Return the means of RoIAlign's samples: `count` along each axis, or adaptive if that is 0."""
    if not count:
        return tables.sum_pixels(table, *[axes.sampled_pixels(*own) for own in bins])
    down, across = (axes.stated_samples(*own, count, axis) for axis, own in enumerate(bins))
    return tables.sum_samples(table, down, across, count**-2, count**2)


def align(geometry: Align, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    table = tables.table_of(geometry, maps, regions)
    return [_sampled(table, aligned_bins(geometry, maps, regions), geometry.samples)]


def precise(geometry: Precise, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    ranges = [axes.integrated_pixels(*bins_of(geometry, maps, regions, axis)) for axis in (0, 1)]
    return [tables.sum_pixels(tables.table_of(geometry, maps, regions), *ranges)]


def bin_mean(geometry: BinMean, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    ranges = [
        axes.weighed(first, count, lambda _, pixels: 1 / pixels, count.detach())
        for first, count in whole_pixels(geometry, maps, regions)
    ]
    return [tables.sum_pixels(tables.table_of(geometry, maps, regions), *ranges)]


def bin_max(geometry: BinMax, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    """Return the maxima, and their indices among the pixels of all images."""
    ranges = [
        PixelRange(first.long(), count.long(), first.long(), None)
        for first, count in whole_pixels(geometry, maps, regions)
    ]
    return tables.greatest_pixels(tables.table_of(geometry, maps, regions), *ranges)


def deformable(geometry: Deformable, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    table, bins = tables.table_of(geometry, maps, regions), moved_bins(geometry, maps, regions)
    if geometry.aligned:
        return [_sampled(table, bins, geometry.samples)]
    count, located = geometry.samples, []
    for axis, own in enumerate(bins):
        origin, width, side = (a[..., None, None] for a in own)
        ahead = axes.numbers_along(count, axis, origin) * TensorMath.divide(width, count)
        found = axes.locate(origin + ahead, side - 1, geometry.margin)
        # At a whole coordinate, this convention's derivative is 0.
        located.append(found._replace(upper=torch.where(found.share > 0, found.upper, found.lower)))
    down, across = located
    kept = (down.kept & across.kept).to(table.rows.dtype).sum((4, 5), keepdim=True)
    return [tables.sum_samples(table, down, across, 1 / kept.clamp(min=1), count**2)]
