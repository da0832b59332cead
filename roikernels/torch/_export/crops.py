"""`crop`, as `_geometry/crops.py` and the NumPy engine have it, in the type of the sums."""

from typing import Any

import torch
from torch import Tensor

from roikernels._core.crop import MOST_SAMPLES, SAMPLE_SLACK, Cropping
from roikernels._geometry.crops import BOX_CORNERS, BOXES, FARTHEST
from roikernels.torch._export.axes import constants, numbers, round_half_away
from roikernels.torch._export.compose import read_regions, spoiled
from roikernels.torch._export.warps import from_unit_square, is_convex
from roikernels.torch._ops.library import is_jit_tracing
from roikernels.torch._ops.memory import torch_type


def _inverted(given: Tensor, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """The inverses, the outlines (K, 4, 2), and which are sound (K, 1)."""
    last = constants((0, 0, 1), given) + given[:, :3] * 0
    forward = torch.cat([given, last], 1)[:, :9].reshape(-1, 3, 3)
    after, farthest = forward[:, [1, 2, 0]], forward[:, [2, 0, 1]]
    plus = after[:, :, [1, 2, 0]] * farthest[:, :, [2, 0, 1]]
    minus = after[:, :, [2, 0, 1]] * farthest[:, :, [1, 2, 0]]
    determinant = (forward * (plus - minus))[:, 0].sum(1, keepdim=True)
    terms = (forward.abs() * (plus.abs() + minus.abs()))[:, 0].sum(1, keepdim=True)
    inverse = (plus - minus).transpose(1, 2)
    inverse = inverse / inverse[:, 2:, 2:]
    u, v = constants((0, width, width, 0), given), constants((0, 0, height, height), given)
    points = inverse[..., :1] * (u - 0.5) + inverse[..., 1:2] * (v - 0.5) + inverse[..., 2:]
    outline = points[:, :2] / points[:, 2:]
    is_near = (points[:, 2:] > 0) & (outline.abs() <= FARTHEST)
    is_sound = is_near.to(given.dtype).flatten(1).sum(1, keepdim=True) == 8
    is_sound = is_sound & (determinant.abs() > torch.finfo(given.dtype).eps * terms)
    return inverse, outline.transpose(1, 2), is_sound


def _stretched(outline: Tensor, used: Tensor, height: int) -> Tensor:
    along_u, along_v, origin = from_unit_square(outline - outline[:, :1])
    along_u, along_v = along_u / used, along_v / height
    matrix = torch.stack([along_u, along_v, origin + (along_u + along_v) / 2], 2)
    shifted = matrix[:, :2] + (outline[:, 0, :, None] - 0.5) * matrix[:, 2:]
    return torch.cat([shifted, matrix[:, 2:]], 1) / matrix[:, 2:, 2:]


def _frames(cropping: Cropping, given: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The matrices, the used widths (K, 1), and the samples down and across (K, 2)."""
    height, width = cropping.size
    if cropping.kind.is_matrix:
        matrix, outline, is_sound = _inverted(given, height, width)
    else:
        outline = (given[:, list(BOX_CORNERS)] if cropping.kind is BOXES else given).reshape(
            -1, 4, 2
        )
        is_sound = is_convex(outline)
    sides = outline[:, [1, 2, 3, 0]] - outline
    top, right, bottom, left = (sides * sides).sum(2, keepdim=True).sqrt().unbind(1)
    across, down, used = (top + bottom) / 2, (left + right) / 2, torch.full_like(top, width)
    if cropping.keep_aspect:
        columns = round_half_away(height * across / down)
        used = torch.where(columns < width, columns, used).clamp(min=1)
    if not cropping.kind.is_matrix:
        matrix = _stretched(outline, used, height)
    samples = (torch.cat([down / height, across / used], 1) - SAMPLE_SLACK).ceil()
    samples = torch.where(
        is_sound, samples.clamp(1, MOST_SAMPLES if cropping.antialias else 1), 1.0
    )
    return torch.where(is_sound[..., None], matrix, 0.0), torch.where(is_sound, used, 0.0), samples


def _most(samples: Tensor) -> Any:
    """The most that any region has. Reading it waits for the device, and a graph keeps it free."""
    most = torch.cat([samples, samples.new_ones(1)]).max().long()
    if is_jit_tracing():
        return most
    count = most.item()
    torch._check(count >= 1)
    return count


def _sample(picture: Tensor, image: Tensor, x: Tensor, y: Tensor, cropping: Cropping) -> Tensor:
    """Bilinear samples, with the channels as a last axis."""
    table, fill, axes = picture.flatten(0, 2), constants(cropping.fill, x), []
    for position, side in (y, picture.shape[1]), (x, picture.shape[2]):
        last = numbers(side, x)[-1]
        position = torch.where(position >= -1, torch.minimum(position, last + 1), -1.0)
        first = position.floor()
        pairs = (first, 1 - (position - first)), (first + 1, position - first)
        axes.append([(at, torch.minimum(at.clamp(min=0), last), weight) for at, weight in pairs])
    total: Any = 0
    for wanted_row, row, tall in axes[0]:
        for wanted_column, column, wide in axes[1]:
            at = (image * picture.shape[1] + row.long()) * picture.shape[2] + column.long()
            is_read = tall * wide > 0
            if not cropping.replicate:
                is_read = is_read & (row == wanted_row) & (column == wanted_column)
            total = (
                total + torch.where(is_read[..., None], table[at], fill) * (tall * wide)[..., None]
            )
    summed: Tensor = total
    return summed


def _normalised(
    cropping: Cropping, picture: Tensor, image: Tensor, matrix: Tensor, samples: Tensor
) -> Tensor:
    """(K, h, w, C). The axes of the samples are (K, h, Sy, w, Sx)."""
    if not cropping.channels:
        return matrix.new_zeros((matrix.shape[0], *cropping.size, 0))
    real, positions, weights = matrix.dtype, [], []
    for axis, size in enumerate(cropping.size):
        count = samples[:, axis, None, None]
        sample = numbers(_most(samples[:, axis]) if cropping.antialias else 1, matrix)
        positions.append(numbers(size, matrix)[:, None] + ((sample + 0.5) / count - 0.5))
        weights.append((sample < count).to(real) / count)
    v, u = positions[0][..., None, None], positions[1][:, None, None]
    terms = matrix[..., None, None, None, None].unbind(1)
    x, y, depth = [row[:, 0] * u + row[:, 1] * v + row[:, 2] for row in terms]
    chosen = picture.index_select(3, constants(cropping.channels, matrix).long()).to(real)
    values = _sample(chosen, image[:, None, None, None, None], x / depth, y / depth, cropping)
    weight = (weights[0][..., None, None] * weights[1][:, None, None])[..., None]
    means = torch.where(weight > 0, values * weight, 0.0).sum((2, 4))
    return (means - constants(cropping.mean, means)) * constants(cropping.gain, means)


def crop(cropping: Cropping, picture: Tensor, named: dict[str, Any]) -> list[Tensor]:
    """`picture` is (N, H, W, C)."""
    regions, is_usable = read_regions(cropping, named, picture, torch_type(cropping.real))
    matrix, used, samples = _frames(cropping, regions.boxes)
    output = _normalised(cropping, picture, regions.image, matrix, samples)
    output = torch.where((numbers(cropping.size[1], used) < used)[:, None, :, None], output, 0.0)
    if cropping.dtype.kind == "u":
        output = torch.where(output > 0, output.clamp(max=255) + 0.5, 0.0)
    output = output.permute(0, 3, 1, 2) if cropping.channels_first else output
    results = output.to(torch_type(cropping.dtype)).contiguous(), matrix.float(), used[:, 0].long()
    return [spoiled(result, is_usable) for result in results]
