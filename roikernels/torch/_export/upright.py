"""These compositions pool upright boxes. `x` is (N, C, H, W) and the results (K, C, PH, PW)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roikernels._geometry.align import Align, sampled_bin
from roikernels._geometry.deformable import Deformable, moved_origin
from roikernels._geometry.precise import Precise
from roikernels._geometry.taps import Axis
from roikernels._geometry.whole_pixels import BinMax, BinMean, pixel_range
from roikernels.torch._export import axes
from roikernels.torch._export.axes import Samples, TensorMath, numbers

_SYMBOLIC_BITS = 16  # A width that is not known yet is taken to have this many bits.


class Regions(NamedTuple):
    """These boxes are all valid, and have the type in which sums are taken."""

    boxes: Tensor
    image: Tensor
    level: Tensor
    offsets: Tensor | None


def _bins(geometry: Any, boxes: Tensor, axis: int, scale: Any, side: Any) -> tuple[Axis, Tensor]:
    """Return the boxes' rows (axis 0) or columns (axis 1), and the numbers of their bins."""
    low, high, bins = boxes[:, 1 - axis, None, None], boxes[:, 3 - axis, None, None], geometry.size
    return Axis(low, high, scale, bins[axis], side), numbers(bins[axis], boxes)[:, None]


def pixel_table(x: Tensor) -> Tensor:
    """Return the map as (N * H * W, C), with a row for each pixel."""
    return x.permute(0, 2, 3, 1).flatten(0, 2)


def interpolate(read: Callable[[Tensor, Tensor], Tensor], down: Samples, across: Samples) -> Tensor:
    """Return bilinear samples. `read` takes rows and columns, and adds an axis of channels."""
    left, right, fall = 1 - across.share[..., None], across.share[..., None], down.share[..., None]
    upper = read(down.lower, across.lower) * left + read(down.lower, across.upper) * right
    lower = read(down.upper, across.lower) * left + read(down.upper, across.upper) * right
    return torch.where((down.kept & across.kept)[..., None], upper * (1 - fall) + lower * fall, 0.0)


def _separable(geometry: Any, x: Tensor, scale: float, regions: Regions, weigh: Any) -> Any:
    """Pool with two matrix products, in which the rows of all images are one axis."""
    down, across = (
        weigh(*_bins(geometry, regions.boxes, axis, scale, pixels[-1] + 1), pixels)
        for axis, pixels in enumerate(numbers(side, x) for side in x.shape[2:])
    )
    rows = numbers(x.shape[0] * x.shape[2], regions.image)
    image = rows // x.shape[2]
    down = torch.where(
        image == regions.image[:, None, None], down[..., rows - image * x.shape[2]], 0.0
    )
    if geometry.channel_groups() == (1, 1):
        lines = down @ x.permute(1, 0, 2, 3).flatten(1, 2)[:, None]  # (C, K, PH, W)
        return (lines @ across.transpose(1, 2)).transpose(0, 1)
    planes = x.reshape(x.shape[0], -1, *geometry.size, x.shape[2], x.shape[3])
    lines = down.transpose(0, 1)[:, None] @ planes.permute(1, 2, 3, 0, 4, 5).flatten(3, 4)
    return (lines * across.transpose(0, 1)).sum(4).permute(3, 0, 1, 2)


def _align_stated(geometry: Align, maps: list[Tensor], regions: Regions) -> Tensor:
    """Gather a stated number of samples, from one table that holds the pixels of all levels."""
    boxes, level, table = regions.boxes, regions.level, torch.cat([pixel_table(x) for x in maps])
    lasts = [torch.stack([numbers(x.shape[axis], level)[-1] for x in maps]) for axis in (2, 3)]
    pixels = (lasts[0] + 1) * (lasts[1] + 1)
    first = ((pixels.cumsum(0) - pixels) * maps[0].shape[0])[level] + regions.image * pixels[level]
    scale = axes.constants(geometry.scales, boxes)[level, None, None]
    down, across = (
        axes.stated_samples(
            origin, width, geometry.samples, lasts[axis][level, None, None].to(boxes.dtype)
        )
        for axis in (0, 1)
        for origin, width, _ in [
            sampled_bin(TensorMath, geometry.aligned, *_bins(geometry, boxes, axis, scale, None))
        ]
    )
    first, width = (value[:, None, None, None, None] for value in (first, lasts[1][level] + 1))
    samples = interpolate(
        lambda row, column: table[first + row * width + column],
        Samples(*[part[..., None, None] for part in down]),
        Samples(*[part[:, None, None] for part in across]),
    )
    return samples.mean((2, 4)).permute(0, 3, 1, 2)


def align(geometry: Align, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    if geometry.samples and not geometry.per_bin:
        return [_align_stated(geometry, maps, regions)]

    def weigh(axis: Axis, number: Tensor, pixels: Tensor) -> Tensor:
        origin, width, _ = sampled_bin(TensorMath, geometry.aligned, axis, number)
        return axes.sampled_weights(geometry.samples, origin, width, pixels)

    pooled = _separable(geometry, maps[0], geometry.scales[0], regions, weigh)
    for level in range(1, len(maps)):
        own = _separable(geometry, maps[level], geometry.scales[level], regions, weigh)
        pooled = torch.where((regions.level == level)[:, None, None, None], own, pooled)
    return [pooled]


def precise(geometry: Precise, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    return [_separable(geometry, maps[0], geometry.scales[0], regions, axes.integrated_weights)]


def bin_mean(geometry: BinMean, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    def weigh(axis: Axis, number: Tensor, pixels: Tensor) -> Any:
        first, stop = pixel_range(TensorMath, geometry.rounding(), axis, number)
        return ((pixels >= first) & (pixels < stop)).to(pixels.dtype) / (stop - first).clamp(min=1)

    return [_separable(geometry, maps[0], geometry.scales[0], regions, weigh)]


def _earlier_wins(earlier: tuple[Tensor, ...], later: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Return the greater of two maxima with its column. A tie or a NaN keeps the earlier."""
    wins = ~(later[0] <= earlier[0]) & (earlier[0] == earlier[0])
    return tuple([torch.where(wins, b, a) for a, b in zip(earlier, later, strict=True)])


def bin_max(geometry: BinMax, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    """Return the maxima and their indices. Two spans of 2 ** n columns cover any bin's."""
    x, image, boxes = maps[0], regions.image, regions.boxes
    rows, columns = numbers(x.shape[2], image), numbers(x.shape[3], image)
    (top, bottom), (left, right) = (
        [edge.long()[..., 0] for edge in pixel_range(TensorMath, geometry.rounding(), *bins)]
        for axis, pixels in enumerate((rows, columns))
        for bins in [_bins(geometry, boxes, axis, geometry.scales[0], pixels.to(boxes)[-1] + 1)]
    )
    values = x.detach().permute(0, 3, 2, 1)
    spans: list[tuple[Tensor, ...]] = [(values, columns[:, None, None].expand_as(values))]
    width = x.shape[3]
    for bit in range((width.bit_length() if type(width) is int else _SYMBOLIC_BITS) - 1):
        further = torch.minimum(columns + 2**bit, columns[-1])
        spans.append(_earlier_wins(spans[-1], tuple([part[:, further] for part in spans[-1]])))
    lengths = axes.constants([2**bit for bit in range(len(spans))], image)
    span = ((right - left)[..., None] >= lengths[1:]).sum(2)
    tables = [torch.stack(parts) for parts in zip(*spans, strict=True)]
    starts = torch.minimum(left, columns[-1]), (right - lengths[span]).clamp(min=0)
    first, last = (tuple([table[span, image[:, None], at] for table in tables]) for at in starts)
    best, column = _earlier_wins(first, last)  # (K, PW, H, C)

    lowest = -torch.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    cells = []
    for i in range(geometry.size[0]):
        is_in_bin = (rows >= top[:, i, None]) & (rows < bottom[:, i, None])
        row = torch.where(is_in_bin[:, None, :, None], best, lowest).argmax(2, keepdim=True)
        row = torch.minimum(torch.maximum(row, top[:, i, None, None, None]), rows[-1])
        cells.append(
            (image[:, None, None, None] * x.shape[2] + row) * x.shape[3] + column.gather(2, row)
        )
    argmax = torch.cat(cells, 2).permute(0, 3, 2, 1)
    maxima = pixel_table(x)[argmax, numbers(x.shape[1], image)[:, None, None]]
    is_empty = ((top >= bottom)[:, :, None] | (left >= right)[:, None])[:, None]
    return [maxima.masked_fill(is_empty, 0), argmax.masked_fill(is_empty, -1)]


def _moved_bins(
    geometry: Deformable, boxes: Tensor, offsets: Tensor, axis: int, number: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the bins' origins, (K, classes, PH, PW), and their width."""
    edges = [boxes.detach()[:, edge - axis, None, None, None] for edge in (1, 3)]
    start, size = geometry.extents(TensorMath, *edges)
    extent, moves = (start, size, size / geometry.size[axis]), offsets[:, 1 - axis :: 2]
    return moved_origin(geometry.aligned, extent, number, moves, geometry.offset_scale), extent[2]


def _deformable_adaptive(
    geometry: Deformable, x: Tensor, image: Tensor, moved: list[tuple[Tensor, Tensor]]
) -> Tensor:
    """Pool one column of bins at a time, by products in which each has weights of its own."""
    classes, (height, width), groups = moved[0][0].shape[1], geometry.size, geometry.groups
    down, across = (
        axes.sampled_weights(0, origin[..., None], side[..., None], numbers(x.shape[2 + axis], x))
        for axis, (origin, side) in enumerate(moved)
    )
    down, across = (a.permute(3, 1, 2, 0, 4) for a in (down, across))  # (PW, classes, PH, K, n)
    rows = numbers(x.shape[0] * x.shape[2], image)
    owner = rows // x.shape[2]
    planes = x.reshape(x.shape[0], classes, -1, *groups, x.shape[2], x.shape[3])
    planes = planes.permute(4, 1, 2, 3, 0, 5, 6).flatten(4, 5)  # (GW, classes, C, GH, N * H, W)
    if groups[0] > 1:
        planes = planes.index_select(3, numbers(height, image) * groups[0] // height)
    columns = []
    for j in range(width):
        weights = torch.where(owner == image[:, None], down[j][..., rows - owner * x.shape[2]], 0.0)
        lines = weights[:, None] @ planes[j * groups[1] // width]  # (classes, C, PH, K, W)
        columns.append((lines * across[j][:, None]).sum(4))
    means = torch.stack(columns, 4).permute(3, 0, 1, 2, 4)
    return means.reshape(-1, x.shape[1] // (groups[0] * groups[1]), height, width)


def deformable(geometry: Deformable, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    """Pool the moved bins, whose samples have the axes (K, classes, PH, PW, rows, columns)."""
    x, (boxes, image, _, offsets), (height, width) = maps[0], regions, geometry.size
    offsets = torch.zeros_like(boxes[:, :2, None, None]) if offsets is None else offsets
    bins = numbers(height, image)[:, None], numbers(width, image)
    offsets = offsets.index_select(2, bins[0][:, 0] * offsets.shape[2] // height)
    offsets = offsets.index_select(3, bins[1] * offsets.shape[3] // width)
    moved = [_moved_bins(geometry, boxes, offsets, n, bins[n].to(x.dtype)) for n in (0, 1)]
    if not (count := geometry.samples):
        return [_deformable_adaptive(geometry, x, image, moved)]
    located = []
    for axis, (origin, side) in enumerate(moved):
        origin, side, last = origin[..., None], side[..., None], numbers(x.shape[2 + axis], x)[-1]
        if geometry.aligned:
            found = axes.stated_samples(origin, side, count, last)
        else:
            found = axes.locate(origin + numbers(count, x) * (side / count), last, geometry.margin)
            found = found._replace(upper=torch.where(found.share > 0, found.upper, found.lower))
        located.append(Samples(*[part.unsqueeze(5 - axis) for part in found]))

    classes, (rows, columns) = offsets.shape[1] // 2, geometry.groups
    planes = x.reshape(x.shape[0], classes, -1, rows * columns, x.shape[2], x.shape[3])
    table = planes.permute(0, 1, 3, 4, 5, 2).flatten(0, 4)
    group = bins[0] * rows // height * columns + bins[1] * columns // width
    plane = image[:, None, None, None] * classes + numbers(classes, image)[:, None, None]
    first = ((plane * (rows * columns) + group) * x.shape[2])[..., None, None]
    samples = interpolate(lambda row, column: table[(first + row) * x.shape[3] + column], *located)
    kept = (located[0].kept & located[1].kept).to(x.dtype).sum((4, 5)).clamp(min=1)
    divisor = count**2 if geometry.aligned else kept[..., None]
    means = (samples.sum((4, 5)) / divisor).permute(0, 1, 4, 2, 3)
    return [means.reshape(-1, x.shape[1] // (rows * columns), height, width)]
