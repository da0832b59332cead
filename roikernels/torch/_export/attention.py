"""Deformable attention is composed of gathers and matrix products, or in ONNX of GridSample.

The levels' shapes may be data. Where they are wrong, the results are NaN.
"""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from roikernels._core.types import mean_type, sum_type
from roikernels.torch._export.axes import as_size, numbers
from roikernels.torch._ops.memory import numpy_type, torch_type

Level = tuple[Tensor, Any, Any]  # These are its first pixel, its height and its width.


def _by_gathers(rows: Tensor, value: Tensor, level: Level, points: Tensor, weights: Tensor) -> Any:
    """Return one level's sums as (N, Q, M, 1, D). `rows` holds zeros and then `value`."""
    (start, height, width), (images, pixels, heads, _) = level, value.shape

    def taps(location: Tensor, side: Any) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return the pixel on each side, with whether it is on the level and its weight."""
        position = location * side - 0.5
        position = torch.where((position < -2) | (position > side), -2.0, position)
        low = position.detach().floor()
        pixel, fraction = torch.where(low >= -2, low, -2.0).long(), position - low
        pairs = (pixel, 1 - fraction), (pixel + 1, fraction)
        return [(n, (n >= 0) & (n < side), weight) for n, weight in pairs]

    first = numbers(images, start)[:, None, None, None] * pixels + start
    first, columns = first * heads + numbers(heads, start)[:, None] + 1, taps(points[..., 0], width)
    sums: Any = 0
    for y, has_y, along_y in taps(points[..., 1], height):
        for x, has_x, along_x in columns:
            at = (first + (y * width + x) * heads) * (has_y & has_x).long()
            sums = sums + (weights * along_y * along_x)[..., None, :] @ torch.embedding(rows, at)
    return sums


def _by_head(values: Tensor) -> Tensor:
    """Turn (N, Q, M, P, n) into (N * M, P, Q, n). In ONNX, Q may be 0 only if it stays in place."""
    images, queries, heads, points, last = values.shape
    return values.transpose(0, 1).reshape(queries, images * heads, points, last).permute(1, 2, 0, 3)


def _by_grid(value: Tensor, level: Level, points: Tensor, weights: Tensor) -> Tensor:
    """Return one level's sums as (N * M, D, Q), with each head sampled as a picture."""
    start, height, width = level
    pixels = start + numbers(height, start)[:, None] * width + numbers(width, start)
    pictures = value[:, pixels].permute(0, 3, 4, 1, 2).flatten(0, 1)
    # A far location must still add 0, and a NaN must still show.
    grid = _by_head(torch.where(points.abs() < 2, points * 2 - 1, 3.0))
    weights = torch.where(points[..., 0].isnan() | points[..., 1].isnan(), torch.nan, weights)
    samples = torch.nn.functional.grid_sample(pictures, grid, align_corners=False)
    return (samples * _by_head(weights[..., None])[:, None, :, :, 0]).sum(2)


def attend(
    value: Tensor,
    shapes: Tensor | None,
    locations: Tensor,
    weights: Tensor,
    sizes: list[Any],
    points_per_level: list[int] | None,
    for_onnx: bool,
) -> Tensor:
    given = numpy_type(value.dtype, "value")
    value, locations, weights = (
        a.to(torch_type(sum_type(given))) for a in (value, locations, weights)
    )
    zero = value.new_zeros((), dtype=torch.int64)
    table = torch.stack([zero + n for n in sizes]) if shapes is None else shapes.long().to(zero)
    table = table.reshape(-1, 2)
    areas = table[:, 0] * table[:, 1]
    is_wrong = (areas.sum() != value.shape[1]) | (table < 1).any()
    starts = torch.where(is_wrong, 0, areas.cumsum(0) - areas).unbind()
    if shapes is not None:
        sizes = list(torch.where(is_wrong, 1, table).flatten().unbind())
        sizes = [as_size(size, 1) for size in sizes] if for_onnx else sizes
    if points_per_level is None:
        points = list(zip(locations.unbind(3), weights.unbind(3), strict=True))
    else:
        own = [slice(*ends) for ends in pairwise(accumulate(points_per_level, initial=0))]
        points = [(locations[:, :, :, some], weights[:, :, :, some]) for some in own]
    levels = zip(zip(starts, sizes[::2], sizes[1::2], strict=True), points, strict=True)

    sums = torch.where(is_wrong, torch.nan, 0.0).to(value.dtype)
    images, queries, channels = *weights.shape[:2], value.shape[2] * value.shape[3]
    if for_onnx:
        sums = sum((_by_grid(value, level, *own) for level, own in levels), sums)
        sums = sums.permute(2, 0, 1).reshape(queries, images, channels).transpose(0, 1)
    else:
        rows = torch.nn.functional.pad(value.flatten(0, 2), (0, 0, 1, 0))
        sums = sum((_by_gathers(rows, value, level, *own) for level, own in levels), sums)
        sums = sums.reshape(images, queries, channels)
    return sums.to(torch_type(mean_type(given)))
