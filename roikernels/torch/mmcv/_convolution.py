"""Serves the extension's deformable convolutions, whose offsets are laid out as ours are."""

from itertools import compress
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roikernels.torch._ops.convolution import GRADIENTS, convolve
from roikernels.torch.mmcv._tensors import fill, widened

__all__ = [
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
]


class _Options(NamedTuple):
    """Holds a convolution's options, under the names that the modulated one has for them."""

    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    group: int
    deformable_group: int

    @property
    def steps(self) -> tuple[Any, ...]:
        """Return the stride, the padding and the dilation."""
        return self[0:2], self[2:4], self[4:6]


def _unmodulated_options(
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> _Options:
    return _Options(dH, dW, padH, padW, dilationH, dilationW, group, deformable_group)


def _fill_gradients(
    grad: Tensor, inputs: tuple[Any, ...], targets: tuple[Any, ...], options: _Options
) -> None:
    """Fill the gradients of the input, offset, weight, bias and mask that are not None."""
    wanted = [target is not None for target in targets]
    gradients = GRADIENTS.in_backward(grad, *inputs, *options.steps, wanted)
    if wanted[1]:
        _zero_outside(gradients[1], inputs[1], inputs[2].shape[2:], options)
    for target, gradient in compress(zip(targets, gradients, strict=True), wanted):
        if unread := prod(target.shape[1:]) - prod(gradient.shape[1:]):  # See `_leading`.
            gradient = torch.nn.functional.pad(gradient.flatten(1), (0, unread))
        fill(target, gradient.reshape(target.shape))


def _zero_outside(gradient: Tensor, offset: Tensor, kernel: Any, options: _Options) -> None:
    """Zero the derivative at exactly -1, as mmcv does. A new layer has its padding's taps there."""
    offsets = torch.unflatten(widened(offset), 1, (-1, *kernel, 2))
    for axis in (0, 1):
        stride, pad, dilation = options[axis:6:2]
        taps = torch.arange(kernel[axis], device=offset.device) * dilation - pad
        starts = torch.arange(offset.shape[2 + axis], device=offset.device) * stride
        base = taps.view(-1, *[1] * (3 - axis)) + starts.view(-1, *[1] * (1 - axis))
        is_outside = offsets.select(4, axis) + base <= -1
        gradient.view(offsets.shape).select(4, axis).masked_fill_(is_outside, 0)


def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    columns: Tensor,
    ones: Tensor,
    **named: Any,
) -> None:
    fill(output, convolve(input, offset, weight, None, None, _unmodulated_options(**named).steps))


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    columns: Tensor,
    **named: Any,
) -> None:
    inputs, targets = (input, offset, weight, None, None), (grad_input, grad_offset, *[None] * 3)
    _fill_gradients(grad_output, inputs, targets, _unmodulated_options(**named))


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    columns: Tensor,
    ones: Tensor,
    scale: float,
    **named: Any,
) -> None:
    # The weight's gradient depends only on its shape, so that can stand in for it.
    inputs, targets = (
        (input, offset, grad_weight, None, None),
        (None, None, grad_weight, None, None),
    )
    _fill_gradients(grad_output, inputs, targets, _unmodulated_options(**named))
    grad_weight.mul_(scale)


def _leading(values: Tensor, name: str, channels: int, output: Tensor) -> Tensor:
    """Return each image's first values in the shape that the output needs.

    The extension reads those whatever their shape, and DyHead relies on it.
    """
    shape = output.shape[0], channels, *output.shape[2:]
    if values.shape == shape:
        return values
    if values.shape[:2] != shape[:2] or values.numel() < prod(shape):
        raise ValueError(f"{name} must have shape {shape}, got {tuple(values.shape)}")
    return values.flatten(1)[:, : prod(shape[1:])].reshape(shape)


def _offset_and_mask(
    offset: Tensor, mask: Tensor, weight: Tensor, output: Tensor, options: _Options
) -> tuple[Tensor, Tensor]:
    taps = options.deformable_group * prod(weight.shape[2:])
    return _leading(offset, "offset", 2 * taps, output), _leading(mask, "mask", taps, output)


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    *,
    kernel_h: int,
    kernel_w: int,
    with_bias: bool,
    **named: int,
) -> None:
    options = _Options(**named)
    offset, mask = _offset_and_mask(offset, mask, weight, output, options)
    fill(output, convolve(input, offset, weight, bias if with_bias else None, mask, options.steps))


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    *,
    kernel_h: int,
    kernel_w: int,
    with_bias: bool,
    **named: int,
) -> None:
    options = _Options(**named)
    offset, mask = _offset_and_mask(offset, mask, weight, grad_output, options)
    inputs = input, offset, weight, bias if with_bias else None, mask
    targets = grad_input, grad_offset, grad_weight, grad_bias if with_bias else None, grad_mask
    _fill_gradients(grad_output, inputs, targets, options)
