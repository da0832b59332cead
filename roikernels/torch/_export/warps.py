"""The operators on rotated boxes and quads. `x` is (N, C, H, W) and the crops (K, C, PH, PW)."""

from typing import Any

import torch
from torch import Tensor

from roikernels._geometry.warps import Perspective, Rotated
from roikernels.torch._export.axes import Samples, locate, numbers, round_half_away
from roikernels.torch._export.upright import Regions, interpolate, pixel_table
from roikernels.torch._ops.library import is_jit_tracing


def _sample(x: Tensor, image: Tensor, down: Samples, across: Samples) -> Tensor:
    table, first = pixel_table(x), (image * x.shape[2]).reshape(-1, *[1] * (down.kept.dim() - 1))
    return interpolate(lambda row, column: table[(first + row) * x.shape[3] + column], down, across)


def _adaptive_bound(samples: Tensor) -> int:
    """Reading the most samples that any box has waits for the device, and no graph can."""
    if is_jit_tracing() or torch.compiler.is_compiling():
        raise NotImplementedError(
            "roi_align_rotated cannot be put in a graph of standard operators with adaptive "
            "sampling: set sampling_ratio, to 2 for example"
        )
    return max(int(samples.max()), 1) if samples.numel() else 1


def rotated(geometry: Rotated, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    """The axes of the samples are (K, PH, rows, PW, columns)."""
    x, boxes, scale = maps[0], regions.boxes.detach()[:, :, None, None], geometry.scales[0]
    local, weights = [], []
    for axis, bins in enumerate(geometry.size):
        size = boxes[:, 3 - axis] * scale
        size = size if geometry.aligned else size.clamp(min=1)
        count = (
            torch.full_like(size, geometry.samples) if geometry.samples else (size / bins).ceil()
        )
        sample, width = numbers(geometry.samples or _adaptive_bound(count), x), size / bins
        origin = numbers(bins, x)[:, None] * width - size / 2
        local.append(origin + (sample + 0.5) * width / count.clamp(min=1))
        weights.append((sample < count).to(x.dtype) / count.clamp(min=1))
    v, u = local[0][..., None, None], local[1][:, None, None]
    centre = boxes[:, :2, ..., None, None] * scale - (0.5 if geometry.aligned else 0.0)
    angle = boxes[:, 4, ..., None, None] * (-1 if geometry.clockwise else 1)
    cos, sin = angle.cos(), angle.sin()
    down = locate(centre[:, 1] - u * sin + v * cos, numbers(x.shape[2], x)[-1], 1)
    across = locate(centre[:, 0] + u * cos + v * sin, numbers(x.shape[3], x)[-1], 1)
    weight = weights[0][..., None, None] * weights[1][:, None, None]
    down = down._replace(kept=down.kept & (weight > 0))
    return [
        (_sample(x, regions.image, down, across) * weight[..., None])
        .sum((2, 4))
        .permute(0, 3, 1, 2)
    ]


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return a[..., :1] * b[..., 1:] - a[..., 1:] * b[..., :1]


def is_convex(corners: Tensor) -> Tensor:
    """(K, 1), from (K, 4, 2)."""
    sides = corners[:, [1, 2, 3, 0]] - corners
    return _cross(sides, sides[:, [1, 2, 3, 0]]).sign().sum(1).abs() == 4


def from_unit_square(corners: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The columns of the maps (a u + b v + origin) / (g u + h v + 1)."""
    origin, right, far, bottom = corners.unbind(1)
    skew, area = (origin - right) + (far - bottom), _cross(right - far, bottom - far)
    g, h = _cross(skew, bottom - far) / area, _cross(right - far, skew) / area
    along_u = torch.cat([right - origin + g * right, g], 1)
    along_v = torch.cat([bottom - origin + h * bottom, h], 1)
    return along_u, along_v, torch.cat([origin, torch.ones_like(g)], 1)


def perspective(geometry: Perspective, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    """The crops, their masks, their matrices and their used widths."""
    x, (height, width) = maps[0], geometry.size
    corners = (regions.boxes.detach() * geometry.scales[0]).reshape(-1, 4, 2)
    sides = corners[:, [1, 2, 3, 0]] - corners
    is_sound = is_convex(corners)
    used: Any = torch.full_like(corners[:, 0, :1], width)
    if geometry.keep_aspect:
        top, right, bottom, left = (sides * sides).sum(2, keepdim=True).sqrt().unbind(1)
        columns = round_half_away(((top + bottom) / 2) * (height - 1) / ((left + right) / 2)) + 1
        used = torch.where(columns < width, columns, used).clamp(min=2)

    along_u, along_v, origin = from_unit_square(corners)
    matrix = torch.stack([along_u / (used - 1), along_v / (height - 1), origin], 2)
    matrix, used = torch.where(is_sound[..., None], matrix, 0.0), torch.where(is_sound, used, 0.0)

    u, v, terms = numbers(width, x), numbers(height, x)[:, None], matrix[..., None, None]
    point = terms[:, :, 0] * u + terms[:, :, 1] * v + terms[:, :, 2]
    lasts = numbers(x.shape[2], x)[-1], numbers(x.shape[3], x)[-1]
    margin = 0.5 + 2.0**-20 * (torch.maximum(*lasts) + 1)
    down, across = (locate(point[:, 1 - n] / point[:, 2], lasts[n], margin) for n in (0, 1))
    mask = down.kept & across.kept & (u < used[..., None])
    crops = _sample(x, regions.image, down._replace(kept=mask), across).permute(0, 3, 1, 2)
    return [crops, mask[:, None], matrix, used[:, 0].long()]
