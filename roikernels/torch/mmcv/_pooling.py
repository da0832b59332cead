"""Serves the extension's RoI functions. mmcv passes the options by these names."""

from typing import Any

from torch import Tensor

from roikernels.torch._ops.autograd import OPS
from roikernels.torch._ops.calls import pool_as_drop_in
from roikernels.torch._ops.library import is_jit_tracing
from roikernels.torch.mmcv._tensors import fill, warn_if_rounded

__all__ = [
    "deform_roi_pool_backward",
    "deform_roi_pool_forward",
    "prroi_pool_backward",
    "prroi_pool_coor_backward",
    "prroi_pool_forward",
    "roi_align_backward",
    "roi_align_forward",
    "roi_align_rotated_backward",
    "roi_align_rotated_forward",
]

_AVERAGE = 1  # This is the extension's code for `pool_mode="avg"`.
Given = tuple[Any, ...]  # An operator's options are in the order of its `describe`.


def _arguments(name: str, rois: Tensor, given: Given, inputs: tuple[Tensor, ...]) -> list[Any]:
    """Return an op's regions, options and `channel_axis`."""
    return [
        rois.detach(),
        [],
        None,
        None,
        *inputs,
        *OPS[name].shared.op_options(given, 2, False),
        1,
    ]


def fill_output(
    output: Tensor, name: str, x: Tensor, rois: Tensor, given: Given, *inputs: Tensor
) -> None:
    warn_if_rounded(rois)
    if is_jit_tracing():
        # mmcv writes its own ONNX node for the whole call, so our composition must stay out of it.
        pooled = OPS[name].forward.overload(x, *_arguments(name, rois, given, inputs), True, True)
    else:
        pooled = pool_as_drop_in(name, x, rois, given, *inputs)
    fill(output, pooled)


def fill_grad_x(
    name: str, grad: Tensor, rois: Tensor, given: Given, grad_x: Tensor, *inputs: Tensor
) -> None:
    arguments = _arguments(name, rois, given, inputs)
    fill(grad_x, OPS[name].grad_x.overload(grad, *arguments, grad_x.shape, False))


def _grad_regions(
    name: str, grad: Tensor, x: Tensor, rois: Tensor, given: Given, *inputs: Tensor
) -> Tensor:
    gradient: Tensor = OPS[name].grad_regions.overload(
        grad, x, *_arguments(name, rois, given, inputs)
    )
    return gradient


def _align_options(
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> Given:
    if pool_mode != _AVERAGE:
        raise NotImplementedError(
            "roi_align with pool_mode='max' is not served by roikernels: use pool_mode='avg', or a "
            "compiled mmcv"
        )
    return (aligned_height, aligned_width), spatial_scale, sampling_ratio, bool(aligned)


def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    *options: Any,
    **named: Any,
) -> None:
    fill_output(output, "roi_align", input, rois, _align_options(*options, **named))


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    *options: Any,
    **named: Any,
) -> None:
    fill_grad_x("roi_align", grad_output, rois, _align_options(*options, **named), grad_input)


def _rotated_options(
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> Given:
    size = pooled_height, pooled_width
    return size, spatial_scale, sampling_ratio, bool(aligned), bool(clockwise)


def roi_align_rotated_forward(
    input: Tensor, rois: Tensor, output: Tensor, *options: Any, **named: Any
) -> None:
    fill_output(output, "roi_align_rotated", input, rois, _rotated_options(*options, **named))


def roi_align_rotated_backward(
    grad_output: Tensor, rois: Tensor, grad_input: Tensor, *options: Any, **named: Any
) -> None:
    fill_grad_x(
        "roi_align_rotated", grad_output, rois, _rotated_options(*options, **named), grad_input
    )


def _precise_options(pooled_height: int, pooled_width: int, spatial_scale: float) -> Given:
    return (pooled_height, pooled_width), spatial_scale, False


def prroi_pool_forward(
    input: Tensor, rois: Tensor, output: Tensor, *options: Any, **named: Any
) -> None:
    fill_output(output, "prroi_pool", input, rois, _precise_options(*options, **named))


def prroi_pool_backward(
    grad_output: Tensor, rois: Tensor, grad_input: Tensor, *options: Any, **named: Any
) -> None:
    fill_grad_x("prroi_pool", grad_output, rois, _precise_options(*options, **named), grad_input)


def prroi_pool_coor_backward(
    output: Tensor,
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    grad_rois: Tensor,
    *options: Any,
    **named: Any,
) -> None:
    given = _precise_options(*options, **named)
    fill(grad_rois, _grad_regions("prroi_pool", grad_output, input, rois, given))


def _deformable_call(
    offset: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> tuple[str, Given, list[Tensor]]:
    """Return the operator, its options and its inputs. Without offsets, RoIAlign is faster."""
    size = pooled_height, pooled_width
    if not offset.numel():
        return "roi_align", (size, spatial_scale, sampling_ratio, True), []
    if offset.shape[1:] != (2, *size):  # Our operator would take it for classes or parts.
        raise ValueError(
            f"offset must have shape (K, 2, {size[0]}, {size[1]}), got {tuple(offset.shape)}"
        )
    given = size, spatial_scale, 1, sampling_ratio, gamma, "mmcv"
    return "deformable_psroi_pool", given, [offset]


def deform_roi_pool_forward(
    input: Tensor, rois: Tensor, offset: Tensor, output: Tensor, *options: Any, **named: Any
) -> None:
    name, given, inputs = _deformable_call(offset, *options, **named)
    fill_output(output, name, input, rois, given, *inputs)


def deform_roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    *options: Any,
    **named: Any,
) -> None:
    name, given, inputs = _deformable_call(offset, *options, **named)
    fill_grad_x(name, grad_output, rois, given, grad_input, *inputs)
    if inputs:
        fill(grad_offset, _grad_regions(name, grad_output, input, rois, given, *inputs))
