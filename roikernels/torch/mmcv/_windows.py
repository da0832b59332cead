"""Serves the extension's masked convolution and CARAFE, which both read a window of a map."""

from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from roikernels.torch.mmcv._tensors import fill, widened

__all__ = [
    "carafe_backward",
    "carafe_forward",
    "carafe_naive_backward",
    "carafe_naive_forward",
    "masked_col2im_forward",
    "masked_im2col_forward",
]


def masked_im2col_forward(
    im: Tensor,
    mask_h_idx: Tensor,
    mask_w_idx: Tensor,
    col: Tensor,
    kernel_h: int,
    kernel_w: int,
    pad_h: int,
    pad_w: int,
) -> None:
    """Write the window of each listed pixel as a column. mmcv multiplies those by the weights."""
    padded = functional.pad(im[0], (pad_w, kernel_w, pad_h, kernel_h))
    windows = padded.unfold(1, kernel_h, 1).unfold(2, kernel_w, 1).permute(0, 3, 4, 1, 2)
    fill(col, windows[..., mask_h_idx, mask_w_idx].flatten(0, 2))


def masked_col2im_forward(
    col: Tensor,
    mask_h_idx: Tensor,
    mask_w_idx: Tensor,
    im: Tensor,
    height: int,
    width: int,
    channels: int,
) -> None:
    """Write each column to its pixel."""
    if ((mask_h_idx >= height) | (mask_w_idx >= width)).any():
        raise ValueError(
            f"the mask is set outside the {height} x {width} result: pad by half of the kernel"
        )
    im[0][:, mask_h_idx, mask_w_idx] = col.to(im.dtype)


def _reassembled(
    features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int
) -> Tensor:
    """Upsample a map, weighing the window around each source pixel by the new pixel's own mask."""
    height, width = map(int, features.shape[2:])  # ONNX's exporter fails on a traced size plus 0.
    padded = functional.pad(widened(features), [kernel_size // 2] * 4)
    padded = torch.unflatten(padded, 1, (group_size, -1, 1))
    # The new pixels that share a source pixel go on an axis of their own, before the rows.
    weights = functional.pixel_unshuffle(widened(masks), scale_factor)
    taps = torch.unflatten(weights, 1, (group_size, 1, kernel_size**2, -1)).unbind(3)
    total = padded.new_zeros(*padded.shape[:3], scale_factor**2, height, width)
    for (row, column), tap in zip(product(range(kernel_size), repeat=2), taps, strict=True):
        total.addcmul_(padded[..., row : row + height, column : column + width], tap)
    return functional.pixel_shuffle(total.flatten(1, 3), scale_factor)


def carafe_naive_forward(
    features: Tensor, masks: Tensor, output: Tensor, *options: Any, **named: Any
) -> None:
    fill(output, _reassembled(features, masks, *options, **named))


def carafe_naive_backward(
    top_grad: Tensor,
    features: Tensor,
    masks: Tensor,
    bottom_grad: Tensor,
    mask_grad: Tensor,
    *options: Any,
    **named: Any,
) -> None:
    features, masks = features.detach().requires_grad_(), masks.detach().requires_grad_()
    with torch.enable_grad():
        output = _reassembled(features, masks, *options, **named)
    gradients = torch.autograd.grad(output, (features, masks), top_grad.to(output.dtype))
    for target, gradient in zip((bottom_grad, mask_grad), gradients, strict=True):
        fill(target, gradient)


def carafe_forward(
    features: Tensor, masks: Tensor, rfeatures: Tensor, *rest: Any, **named: Any
) -> None:
    """Run CARAFE. `rest` is two scratch tensors, the output, and any options."""
    fill(rfeatures, features.clone())  # mmcv gives the backward this in place of the features.
    carafe_naive_forward(features, masks, *rest[2:], **named)


def carafe_backward(
    top_grad: Tensor, rfeatures: Tensor, masks: Tensor, *rest: Any, **named: Any
) -> None:
    """Differentiate CARAFE. `rest` is four scratch tensors, the two gradients, and any options."""
    carafe_naive_backward(top_grad, rfeatures, masks, *rest[4:], **named)
