"""This module composes the operators on rotated boxes and quads from PyTorch's own.

`x` is (N, C, H, W), and the crops are (K, C, PH, PW).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from roikernels._geometry import quads
from roikernels._geometry.warps import Perspective, Rotated
from roikernels.torch._export.axes import Samples, TensorMath, locate, numbers
from roikernels.torch._export.upright import Regions, interpolate, pixel_table
from roikernels.torch._ops.library import is_jit_tracing


def _sample(x: Tensor, image: Tensor, down: Samples, across: Samples) -> Tensor:
    table, first = pixel_table(x), (image * x.shape[2]).reshape(-1, *[1] * (down.kept.dim() - 1))
    return interpolate(lambda row, column: table[(first + row) * x.shape[3] + column], down, across)


def _adaptive_bound(samples: Tensor) -> int:
    """Return the most samples that any box has. This waits for the device, which no graph can."""
    if is_jit_tracing() or torch.compiler.is_compiling():
        raise NotImplementedError(
            "roi_align_rotated cannot be put in a graph of standard operators with adaptive "
            "sampling: set sampling_ratio, to 2 for example"
        )
    return max(int(samples.max()), 1) if samples.numel() else 1


def rotated(geometry: Rotated, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    """Compose `roi_align_rotated`. The axes of the samples are (K, PH, rows, PW, columns)."""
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


def as_matrices(matrix: Sequence[Tensor], is_valid: Tensor) -> Tensor:
    """Stack eight vectors into (K, 3, 3) matrices, which are 0 where they are not valid."""
    stacked = torch.stack([*matrix, torch.ones_like(matrix[0])], 1)
    return torch.where(is_valid[:, None], stacked, 0.0).reshape(-1, 3, 3)


def perspective(geometry: Perspective, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    """Return the crops, their masks, their matrices and their used widths."""
    x, (height, width) = maps[0], geometry.size
    corners = (regions.boxes.detach() * geometry.scales[0]).unbind(1)
    steps, is_valid = torch.full_like(corners[0], width - 1), quads.is_convex(corners)
    if geometry.keep_aspect:
        steps = quads.steps_across(TensorMath, corners, height - 1, steps)
    matrix = as_matrices(quads.homography(corners, steps, height - 1), is_valid)
    used = torch.where(is_valid, steps + 1, 0.0)

    u, v = numbers(width, x), numbers(height, x)[:, None]
    points = quads.project(matrix.flatten(1)[:, :8, None, None].unbind(1), u, v)
    lasts = numbers(x.shape[2], x)[-1], numbers(x.shape[3], x)[-1]
    margin = quads.edge_margin(torch.maximum(*lasts) + 1)
    down, across = (locate(points[1 - n], lasts[n], margin) for n in (0, 1))
    mask = down.kept & across.kept & (u < used[:, None, None])
    crops = _sample(x, regions.image, down._replace(kept=mask), across).permute(0, 3, 1, 2)
    return [crops, mask[:, None], matrix, used.long()]
