"""Deformable convolution is ONNX's `DeformConv`, and elsewhere gathers and matrix products."""

from itertools import product
from typing import Any

import torch
from torch import Tensor

from roikernels._core.layout import has_channels_last
from roikernels._core.types import mean_type, sum_type
from roikernels.torch._export import onnx
from roikernels.torch._export.portable import example_size, quiet_tracer
from roikernels.torch._ops.memory import numpy_type, torch_type


def memory_format(x: Tensor) -> torch.memory_format:
    """Return the memory order that the result, and the gradient of `x`, have."""
    with quiet_tracer():
        shape, strides = (tuple(map(example_size, sizes)) for sizes in (x.shape, x.stride()))
    return torch.channels_last if has_channels_last(shape, strides) else torch.contiguous_format


def convolve(
    x: Tensor,
    offsets: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    for_onnx: bool,
) -> Tensor:
    given, order = numpy_type(x.dtype), memory_format(x)
    real, result_type = torch_type(sum_type(given)), torch_type(mean_type(given))
    with quiet_tracer():
        channels, planes, outputs, inputs, *kernel = map(
            int, (x.shape[1], offsets.shape[1], *weight.shape)
        )
    taps = kernel[0] * kernel[1]
    groups, heads = max(channels // (inputs or 1), 1), planes // (2 * taps)
    x, offsets, weight = x.to(real), offsets.to(real), weight.to(real)
    bias = weight.new_zeros(outputs) if bias is None else bias.to(real)
    if for_onnx:
        counts = {"kernel_shape": kernel, "group": groups, "offset_group": heads}
        arrays = x, weight, offsets, bias, *([] if mask is None else [mask.to(real)])
        steps = list(stride), list(padding), list(dilation)
        return onnx.deform_conv(counts, steps, *arrays).to(result_type)

    images, size, device = x.shape[0], offsets.shape[2:], x.device
    count = size[0] * size[1]
    moves = offsets.reshape(images, heads, *kernel, 2, *size)

    def along(axis: int) -> list[tuple[Tensor, Tensor]]:
        """Return the pixel on each side in the padded map, and its weight."""
        steps = torch.arange(kernel[axis], device=device) * dilation[axis] - padding[axis]
        corners = torch.arange(size[axis], device=device) * stride[axis]
        grid = steps.reshape(-1, *[1] * (3 - axis)) + corners.reshape(-1, *[1] * (1 - axis))
        position = (moves.select(4, axis) + grid).reshape(images, heads, 1, taps, count)
        position = torch.where((position < -2) | (position > x.shape[2 + axis]), -2.0, position)
        low = position.detach().floor()
        pixel, fraction = torch.where(low >= -2, low, -2.0).long() + 2, position - low
        return [(pixel, 1 - fraction), (pixel + 1, fraction)]

    # A border of two zeros holds every tap that is off the map.
    padded, each = torch.nn.functional.pad(x, (2, 2, 2, 2)), channels // heads
    rows, across = padded.reshape(images, heads, each, padded.shape[2] * padded.shape[3]), along(1)
    down, weights = along(0), weight.reshape(groups, outputs // groups, inputs, taps)
    factors = None if mask is None else mask.to(real).reshape(images, heads, 1, taps, count)
    sums: Any = 0
    for tap in range(taps):  # Only one tap's samples are held at a time.
        samples: Any = 0
        for (y, along_y), (column, along_x) in product(down, across):
            pixels = y[..., tap, :] * padded.shape[3] + column[..., tap, :]
            share = along_y[..., tap, :] * along_x[..., tap, :]
            share = share if factors is None else share * factors[..., tap, :]
            samples = samples + rows.gather(3, pixels.expand(-1, -1, each, -1)) * share
        sums = sums + weights[..., tap] @ samples.reshape(images, groups, inputs, count)
    result: Tensor = sums.reshape(images, outputs, *size) + bias[:, None, None]
    return result.to(result_type).contiguous(memory_format=order)
