"""This module composes `crop` from PyTorch's own operators, all in the type of the sums."""

from typing import Any

import torch
from torch import Tensor

from roikernels._core.crop import MOST_SAMPLES, Cropping
from roikernels._geometry import crops, quads
from roikernels.torch._export.axes import TensorMath, constants, numbers
from roikernels.torch._export.compose import read_regions, spoiled
from roikernels.torch._export.warps import as_matrices
from roikernels.torch._ops.library import is_jit_tracing
from roikernels.torch._ops.memory import torch_type


def _warps(cropping: Cropping, given: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the matrices, the used widths, and the (K, 2) samples per pixel down and across."""
    (height, width), corners = cropping.size, given.unbind(1)
    used = torch.full_like(corners[0], width)
    if cropping.kind.is_matrix:
        nine, least = (*corners, 0.0, 0.0, 1.0)[:9], torch.finfo(given.dtype).eps
        matrix, corners, is_valid = crops.invert(nine, height, width, least)
    else:
        if cropping.kind is crops.BOXES:
            corners = tuple([corners[n] for n in crops.BOX_CORNERS])
        if cropping.keep_aspect:
            used = quads.steps_across(TensorMath, corners, height, used)
        matrix, is_valid = crops.fit_to_corners(corners, height, used), quads.is_convex(corners)
    most = MOST_SAMPLES if cropping.antialias else 1
    samples = torch.stack(crops.sample_counts(TensorMath, corners, height, used, float(most)), 1)
    samples = torch.where(is_valid[:, None], samples, 1.0)
    return as_matrices(matrix, is_valid), torch.where(is_valid, used, 0.0), samples


def _most(samples: Tensor) -> Any:
    """Return the most samples that any region has. A graph keeps this number symbolic."""
    most = torch.cat([samples, samples.new_ones(1)]).max().long()
    if is_jit_tracing():
        return most
    count = most.item()
    torch._check(count >= 1)
    return count


def _sample(picture: Tensor, image: Tensor, x: Tensor, y: Tensor, cropping: Cropping) -> Tensor:
    """Return bilinear samples, with the channels as a last axis."""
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
    """Return the (K, h, w, C) crops. The axes of the samples are (K, h, Sy, w, Sx)."""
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
    """Return the output, the matrices and the widths. `picture` is (N, H, W, C)."""
    regions, is_usable = read_regions(cropping, named, picture, torch_type(cropping.real))
    matrix, used, samples = _warps(cropping, regions.boxes)
    output = _normalised(cropping, picture, regions.image, matrix, samples)
    output = torch.where(
        (numbers(cropping.size[1], used) < used[:, None])[:, None, :, None], output, 0.0
    )
    if cropping.dtype.kind == "u":
        output = torch.where(output > 0, output.clamp(max=255) + 0.5, 0.0)
    output = output.permute(0, 3, 1, 2) if cropping.channels_first else output
    results = output.to(torch_type(cropping.dtype)).contiguous(), matrix.float(), used.long()
    return [spoiled(result, is_usable) for result in results]
