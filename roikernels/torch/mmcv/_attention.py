"""Serves the extension's deformable attention, whose backward fills tensors that it is given."""

from torch import Tensor

from roikernels.torch import ms_deform_attn
from roikernels.torch.mmcv._results import fill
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
