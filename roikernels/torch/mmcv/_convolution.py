"""Serves the extension's deformable convolutions through torchvision's ops.

Both libraries lay offsets out as (N, groups * KH * KW * 2, OH, OW), with y before x.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roikernels.torch.mmcv._tensors import fill, widened

__all__ = [
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
]

_PENDING = "roikernels_grad_weight"


class _Options(NamedTuple):
    """Holds a convolution's options, in the order that torchvision's ops take them."""

    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    group: int
    deformable_group: int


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


def _torchvision() -> Any:
    """Return torchvision's ops.

    We call its private `_deform_conv2d_backward`, because the public way, through autograd, would
    repeat the forward pass.
    """
    if find_spec("torchvision") is None:
        raise NotImplementedError(
            "deform_conv2d and modulated_deform_conv2d are served through torchvision's: "
            "pip install torchvision"
        )
    if "torchvision" not in sys.modules:
        with ThreadPoolExecutor(1) as other:  # Its import fails on a thread that is being traced.
            other.submit(import_module, "torchvision").result()
    return torch.ops.torchvision


def _operands(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    """Return the tensors that torchvision's ops take, widened since they have no bfloat16."""
    mask = input.new_zeros(input.shape[0], 1) if mask is None else mask
    bias = weight.new_zeros(weight.shape[0]) if bias is None else bias
    return [widened(tensor) for tensor in (input, weight, offset, mask, bias)]


def _gradients(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    options: _Options,
) -> tuple[Tensor, ...]:
    """Return the gradients of the input, weight, offset, mask and bias."""
    operands = _operands(input, weight, offset, mask, None)
    gradients: tuple[Tensor, ...] = _torchvision()._deform_conv2d_backward(
        widened(grad), *operands, *options, mask is not None
    )
    # At exactly -1, where a new layer's taps on the padding lie, mmcv's derivative is 0.
    offsets = torch.unflatten(operands[2], 1, (options.deformable_group, *weight.shape[2:], 2))
    for axis in (0, 1):
        stride, pad, dilation = options[axis:6:2]
        taps = torch.arange(weight.shape[2 + axis], device=grad.device) * dilation - pad
        starts = torch.arange(grad.shape[2 + axis], device=grad.device) * stride
        base = taps.view(-1, *[1] * (3 - axis)) + starts.view(-1, *[1] * (1 - axis))
        is_outside = offsets.select(4, axis) + base <= -1
        gradients[2].view(offsets.shape).select(4, axis).masked_fill_(is_outside, 0)
    return gradients


def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    columns: Tensor,
    ones: Tensor,
    **named: Any,
) -> None:
    operands = _operands(input, weight, offset, None, None)
    fill(output, _torchvision().deform_conv2d(*operands, *_unmodulated_options(**named), False))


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
    gradients = _gradients(grad_output, input, weight, offset, None, _unmodulated_options(**named))
    fill(grad_input, gradients[0])
    fill(grad_offset, gradients[2])
    # torchvision computes them all at once. mmcv passes this buffer to the next call too.
    vars(columns)[_PENDING] = grad_output, gradients[1]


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
    upstream, gradient = vars(columns).pop(_PENDING, (None, None))
    if upstream is not grad_output:
        weight = torch.zeros_like(grad_weight)  # Its gradient does not depend on its values.
        gradient = _gradients(
            grad_output, input, weight, offset, None, _unmodulated_options(**named)
        )[1]
    fill(grad_weight, gradient * scale)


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
    operands = _operands(input, weight, offset, mask, bias if with_bias else None)
    fill(output, _torchvision().deform_conv2d(*operands, *options, True))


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
    gradients = _gradients(grad_output, input, weight, offset, mask, options)
    fill(grad_input, gradients[0])
    fill(grad_weight, gradients[1])
    for target, gradient in (grad_offset, gradients[2]), (grad_mask, gradients[3]):
        if unread := prod(target.shape[1:]) - prod(gradient.shape[1:]):
            gradient = torch.nn.functional.pad(gradient.flatten(1), (0, unread))
        fill(target, gradient.reshape(target.shape))
    if with_bias:
        fill(grad_bias, gradients[4])
