"""Serves the extension's deformable attention, whose backward fills tensors that it is given."""

from types import ModuleType
from typing import Any

from torch import Tensor

from roikernels.torch import ms_deform_attn
from roikernels.torch.mmcv._tensors import fill
from roikernels.torch.ms_deform_attn import ms_deform_attn_forward

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]


def ms_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    level_start_index: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_locations: Tensor,
    grad_weights: Tensor,
    im2col_step: int,
) -> None:
    gradients = ms_deform_attn.ms_deform_attn_backward(
        value, shapes, level_start_index, locations, weights, grad_output, im2col_step
    )
    for target, gradient in zip((grad_value, grad_locations, grad_weights), gradients, strict=True):
        fill(target, gradient)


def _forward_without_casts(ctx: Any, *arguments: Any) -> Tensor:
    *tensors, ctx.im2col_step = arguments
    ctx.save_for_backward(*tensors)
    return ms_deform_attn_forward(*arguments)


def patch(module: ModuleType) -> None:
    """Make mmcv's attention use our kernels on every device, with locations in their own type.

    Off the GPU it would call `grid_sample`. On the GPU its autograd function would round the
    locations to the type of the values, which in bfloat16 moves a sample by up to 1/512 of the map.
    That function stays the same class, since mmdeploy attaches its export to it.
    """
    names = vars(module)
    replacement = ms_deform_attn.multi_scale_deformable_attn_pytorch
    names["multi_scale_deformable_attn_pytorch"] = replacement
    names["MultiScaleDeformableAttnFunction"].forward = staticmethod(_forward_without_casts)
