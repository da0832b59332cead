"""Deformable attention is composed of gathers and matrix products, so `shapes` may be data."""

from typing import Any

import torch
from torch import Tensor

from roikernels._core.types import mean_type, sum_type
from roikernels.torch._ops.memory import numpy_type, torch_type


def _table(shapes: Tensor | None, sizes: list[Any], device: torch.device) -> Tensor:
    """Return the levels' heights and widths as (L, 2) int64. A size can be a symbol."""
    if shapes is not None:
        return shapes.long().to(device)
    zero = torch.zeros((), dtype=torch.int64, device=device)
    return torch.stack([zero + n for n in sizes]).reshape(-1, 2)


def attend(
    value: Tensor,
    shapes: Tensor | None,
    locations: Tensor,
    weights: Tensor,
    sizes: list[Any],
    points_per_level: list[int] | None,
    for_onnx: bool,
) -> Tensor:
    given, device = numpy_type(value.dtype, "value"), value.device
    real, table = torch_type(sum_type(given)), _table(shapes, sizes, device)
    images, pixels, heads, channels = value.shape
    areas = table[:, 0] * table[:, 1]
    is_wrong = (areas.sum() != pixels) | (table < 1).any()
    levels = torch.cat([table, (areas.cumsum(0) - areas)[:, None]], 1)
    if points_per_level is None:
        levels = levels[:, None].expand(-1, weights.shape[4], -1).flatten(0, 1)
        # Unlike a reshape, this works in ONNX with no queries.
        locations, weights = (torch.cat(a.unbind(3), 3) for a in (locations, weights))
    else:
        of_points = [level for level, count in enumerate(points_per_level) for _ in range(count)]
        levels = levels[torch.tensor(of_points, dtype=torch.int64, device=device)]
    height, width, start = levels.unbind(1)

    def taps(location: Tensor, side: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return the pixel on each side, with whether it is on the level and its weight."""
        length = side.to(real)
        position = location.to(real) * length - 0.5
        position = torch.where((position < -2) | (position > length), -2.0, position)
        low = position.detach().floor()
        pixel, fraction = torch.where(low >= -2, low, -2.0).long(), position - low
        pairs = (pixel, 1 - fraction), (pixel + 1, fraction)
        return [(n, (n >= 0) & (n < side) & ~is_wrong, weight) for n, weight in pairs]

    # A last pixel of zeros stands for all those off their level.
    rows = torch.nn.functional.pad(value.to(real), (0, 0, 0, 0, 0, 1)).flatten(0, 2)
    first = torch.arange(images, device=device)[:, None, None, None] * (pixels + 1)
    head, columns = torch.arange(heads, device=device)[:, None], taps(locations[..., 0], width)
    sums = torch.where(is_wrong, torch.nan, 0.0).to(real)
    for y, has_y, along_y in taps(locations[..., 1], height):
        for x, has_x, along_x in columns:
            pixel = torch.where(has_y & has_x, start + y * width + x, torch.zeros_like(x) + pixels)
            factors = weights.to(real) * along_y * along_x
            sums = sums + factors[..., None, :] @ rows[(first + pixel) * heads + head]
    return sums.reshape(*weights.shape[:2], heads * channels).to(torch_type(mean_type(given)))
