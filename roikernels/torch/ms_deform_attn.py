"""Stands in for the `MultiScaleDeformableAttention` extension of Deformable DETR and its heirs.

Examples
--------
>>> import torch
>>> import roikernels.torch.ms_deform_attn as MSDA  # was: import MultiScaleDeformableAttention
>>> value, shapes, starts = torch.rand(3, 16, 2, 8), torch.tensor([[4, 4]]), torch.tensor([0])
>>> locations, weights = torch.rand(3, 5, 2, 1, 4, 2), torch.rand(3, 5, 2, 1, 4)
>>> MSDA.ms_deform_attn_forward(value, shapes, starts, locations, weights, 2).shape
torch.Size([3, 5, 16])
"""

from typing import Any

import torch
from torch import Tensor

from roikernels.torch._export.portable import has_kernels
from roikernels.torch._functions import deformable_attention
from roikernels.torch._ops import attention

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]


def ms_deform_attn_forward(
    value: Tensor,
    shapes: Any,
    level_start_index: Any,
    locations: Tensor,
    weights: Tensor,
    im2col_step: int,
) -> Tensor:
    """Run `roikernels.torch.deformable_attention` with the extension's arguments.

    The levels follow one another, so `level_start_index` is not read. Nor is `im2col_step`: any
    batch size works.
    """
    return deformable_attention(value, shapes, locations, weights)


def ms_deform_attn_backward(
    value: Tensor,
    shapes: Any,
    level_start_index: Any,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    """Return the gradients of `value`, `locations` and `weights`."""
    if not has_kernels([value]):
        with torch.enable_grad():
            given = [tensor.detach().requires_grad_() for tensor in (value, locations, weights)]
            output = deformable_attention(given[0], shapes, given[1], given[2])
        return list(torch.autograd.grad(output, given, grad_output))
    table, sizes = attention.read_shapes(shapes)
    arguments = grad_output, value, table, locations, weights, sizes, None, value.shape, [True] * 3
    return list(attention.GRADIENTS.overload(*arguments))
