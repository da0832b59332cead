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

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from roikernels._inputs import options, points
from roikernels.torch._export.portable import has_kernels
from roikernels.torch._functions import deformable_attention
from roikernels.torch._ops import attention
from roikernels.torch._ops.library import is_jit_tracing

__all__ = [
    "ms_deform_attn_backward",
    "ms_deform_attn_core_pytorch",
    "ms_deform_attn_forward",
    "multi_scale_deformable_attn_pytorch",
]


@torch.fx.wrap
def _in_order(value: Tensor, shapes: Any, level_start_index: Any) -> Tensor:
    """Return the levels' pixels one after another, which is `value` itself if they already are.

    That is assumed of starts on a GPU or in a graph, which cannot be read without waiting.
    """
    is_traced = torch.compiler.is_compiling() or is_jit_tracing()
    if level_start_index is None or is_traced or not getattr(level_start_index, "is_cpu", True):
        return value
    table: Any = points.read_shapes(shapes.tolist() if isinstance(shapes, Tensor) else shapes)
    sizes = [height * width for height, width in table]
    starts = options.listed(level_start_index, "level_start_index")
    starts = [options.integer(n, "level_start_index", 0, value.shape[1]) for n in starts]
    if [*starts, value.shape[1]] == [0, *accumulate(sizes)]:
        return value
    levels = [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
    if len(starts) < len(sizes) or any(level.stop > value.shape[1] for level in levels):
        raise ValueError(
            f"level_start_index must place levels of {sizes} pixels within the {value.shape[1]} "
            f"pixels of value, got {starts}"
        )
    return torch.cat([value[:, level] for level in levels], 1)


def ms_deform_attn_forward(
    value: Tensor,
    shapes: Any,
    level_start_index: Any,
    locations: Tensor,
    weights: Tensor,
    im2col_step: int,
) -> Tensor:
    """Run `roikernels.torch.deformable_attention` with the extension's arguments.

    In host memory, `level_start_index` can place the levels anywhere in `value`. On a GPU or in a
    compiled or exported graph it is not read, and the levels must follow one another. Any batch
    size works, so `im2col_step` is not read either.
    """
    value = _in_order(value, shapes, level_start_index)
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
    if not has_kernels([value]) or _in_order(value, shapes, level_start_index) is not value:
        with torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for tensor in (value, locations, weights)]
            output = ms_deform_attn_forward(
                leaves[0], shapes, level_start_index, leaves[1], leaves[2], im2col_step
            )
        return list(torch.autograd.grad(output, leaves, grad_output))
    table, sizes = attention.read_shapes(shapes)
    arguments = grad_output, value, table, locations, weights, sizes, None, value.shape, [True] * 3
    return list(attention.GRADIENTS.overload(*arguments))


def multi_scale_deformable_attn_pytorch(
    value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    """Replace the `grid_sample` function of this name in GroundingDINO, mmcv and ultralytics.

    The arguments are those of `roikernels.torch.deformable_attention`, except that the levels and
    points of the locations or the weights can be one axis.
    """
    levels = len(value_spatial_shapes)
    if sampling_locations.dim() == 5:
        sampling_locations = torch.unflatten(sampling_locations, 3, (levels, -1))
    if attention_weights.dim() == 4:
        attention_weights = torch.unflatten(attention_weights, 3, (levels, -1))
    return deformable_attention(value, value_spatial_shapes, sampling_locations, attention_weights)


def ms_deform_attn_core_pytorch(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    value_spatial_shapes_hw: Any = None,
    grid_sample: Any = None,
) -> Tensor:
    """Replace the `grid_sample` function of this name in Deformable DETR and `rfdetr`.

    `rfdetr` is told apart by its weights, whose levels and points are one axis. Its `value` is
    (N, M, D, S). It can give the shapes again as a list, and a sampler, which is not used.
    """
    if attention_weights.dim() == 4:
        value = value.permute(0, 3, 1, 2)
    shapes = value_spatial_shapes if value_spatial_shapes_hw is None else value_spatial_shapes_hw
    return multi_scale_deformable_attn_pytorch(value, shapes, sampling_locations, attention_weights)
