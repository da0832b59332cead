"""Holds every operator as a function on tensors."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from roikernels._inputs import options
from roikernels._ops.crops import Crops
from roikernels._ops.perspective import Rectified
from roikernels._ops.sliding import Padding
from roikernels._ops.window_call import Sizes
from roikernels.torch._ops import attention, calls, convolution, crops, overlaps
from roikernels.torch._ops.private import register_result

Indices = Tensor | Sequence[int] | None
Boxes = Tensor | Sequence[Any]

register_result(Rectified)


def roi_align(
    x: Tensor,
    boxes: Boxes,
    output_size: Sizes,
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    image_index: Indices = None,
    boxes_per_image: Indices = None,
    channel_axis: int = 1,
) -> Tensor:
    """Run `roikernels.roi_align` on tensors, with gradients for `x` and `boxes`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.arange(16.0).reshape(1, 1, 4, 4)
    >>> boxes = torch.tensor([[1.0, 1, 3, 3]], requires_grad=True)
    >>> rkt.roi_align(x, boxes, 1).sum().backward()
    >>> boxes.grad.tolist()
    [[0.5, 2.0, 0.5, 2.0]]
    """
    given = output_size, spatial_scale, sampling_ratio, aligned
    return calls.pool("roi_align", x, boxes, given, channel_axis, image_index, boxes_per_image)


def psroi_align(
    x: Tensor,
    boxes: Boxes,
    output_size: Sizes,
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    image_index: Indices = None,
    boxes_per_image: Indices = None,
    channel_axis: int = 1,
) -> Tensor:
    """Run `roikernels.psroi_align` on tensors.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.arange(16.0).reshape(1, 4, 2, 2)
    >>> rkt.psroi_align(x, [[0, 0, 2, 2]], 2)[0, 0].tolist()
    [[0.0, 5.0], [10.0, 15.0]]
    """
    given = output_size, spatial_scale, sampling_ratio
    return calls.pool("psroi_align", x, boxes, given, channel_axis, image_index, boxes_per_image)


def multiscale_roi_align(
    x: Sequence[Tensor],
    boxes: Boxes,
    output_size: Sizes,
    *,
    spatial_scales: Sequence[float],
    sampling_ratio: int = 0,
    aligned: bool = True,
    canonical_size: float = 224,
    canonical_level: int = 4,
    levels: Indices = None,
    image_index: Indices = None,
    boxes_per_image: Indices = None,
    channel_axis: int = 1,
) -> Tensor:
    """Run `roikernels.multiscale_roi_align` on tensors, with gradients for every map and `boxes`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = [torch.zeros(1, 1, 64, 64), torch.ones(1, 1, 32, 32)]
    >>> boxes = torch.tensor([[0.0, 0, 128, 128], [0, 0, 40, 40]])
    >>> rkt.multiscale_roi_align(x, boxes, 1, spatial_scales=(1 / 4, 1 / 8)).flatten()
    tensor([1., 0.])
    """
    given = output_size, spatial_scales, sampling_ratio, aligned, canonical_size, canonical_level
    others = channel_axis, image_index, boxes_per_image, levels
    return calls.pool("multiscale_roi_align", x, boxes, given, *others)


def roi_align_rotated(
    x: Tensor,
    boxes: Boxes,
    output_size: Sizes,
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
    image_index: Indices = None,
    boxes_per_image: Indices = None,
    channel_axis: int = 1,
) -> Tensor:
    """Run `roikernels.roi_align_rotated` on tensors.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.arange(16.0).reshape(1, 1, 4, 4)
    >>> rkt.roi_align_rotated(x, [[2, 2, 4, 4, torch.pi / 2]], 2)[0, 0]
    tensor([[10.5000,  2.5000],
            [12.5000,  4.5000]])
    """
    given = output_size, spatial_scale, sampling_ratio, aligned, clockwise
    others = channel_axis, image_index, boxes_per_image
    return calls.pool("roi_align_rotated", x, boxes, given, *others)


def roi_pool(
    x: Tensor,
    boxes: Boxes,
    output_size: Sizes,
    *,
    spatial_scale: float = 1.0,
    image_index: Indices = None,
    boxes_per_image: Indices = None,
    channel_axis: int = 1,
) -> Tensor:
    """Run `roikernels.roi_pool` on tensors.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.arange(16.0).reshape(1, 1, 4, 4)
    >>> rkt.roi_pool(x, [[0, 0, 3, 3]], 2)[0, 0].tolist()
    [[5.0, 7.0], [13.0, 15.0]]
    """
    given = output_size, spatial_scale
    return calls.pool("roi_pool", x, boxes, given, channel_axis, image_index, boxes_per_image)


def psroi_pool(
    x: Tensor,
    boxes: Boxes,
    output_size: Sizes,
    *,
    spatial_scale: float = 1.0,
    convention: str = "paddle",
    image_index: Indices = None,
    boxes_per_image: Indices = None,
    channel_axis: int = 1,
) -> Tensor:
    """Run `roikernels.psroi_pool` on tensors.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.arange(16.0).reshape(1, 4, 2, 2)
    >>> rkt.psroi_pool(x, [[0, 0, 1, 1]], 2)[0, 0].tolist()
    [[0.0, 5.0], [10.0, 15.0]]
    """
    given = output_size, spatial_scale, convention
    return calls.pool("psroi_pool", x, boxes, given, channel_axis, image_index, boxes_per_image)


def deformable_psroi_pool(
    x: Tensor,
    boxes: Boxes,
    offsets: Tensor | None,
    output_size: Sizes,
    *,
    spatial_scale: float = 1.0,
    group_size: Sizes | None = None,
    sample_per_part: int = 1,
    trans_std: float = 0.1,
    convention: str = "paddle",
    image_index: Indices = None,
    boxes_per_image: Indices = None,
    channel_axis: int = 1,
) -> Tensor:
    """Run `roikernels.deformable_psroi_pool` on tensors, with gradients for `x` and `offsets`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.arange(16.0).reshape(1, 1, 4, 4)
    >>> offsets = torch.zeros(1, 2, 1, 1, requires_grad=True)
    >>> rkt.deformable_psroi_pool(x, [[1, 1, 2, 2]], offsets, 1).sum().backward()
    >>> offsets.grad.flatten()
    tensor([0.2000, 0.8000])
    """
    given = output_size, spatial_scale, group_size, sample_per_part, trans_std, convention
    others = channel_axis, image_index, boxes_per_image, offsets
    return calls.pool("deformable_psroi_pool", x, boxes, given, *others)


def prroi_pool(
    x: Tensor,
    boxes: Boxes,
    output_size: Sizes,
    *,
    spatial_scale: float = 1.0,
    position_sensitive: bool = False,
    image_index: Indices = None,
    boxes_per_image: Indices = None,
    channel_axis: int = 1,
) -> Tensor:
    """Run `roikernels.prroi_pool` on tensors, with gradients for `x` and `boxes`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.arange(16.0).reshape(1, 1, 4, 4)
    >>> boxes = torch.tensor([[0.0, 0, 2, 2]], requires_grad=True)
    >>> rkt.prroi_pool(x, boxes, 1).sum().backward()
    >>> boxes.grad
    tensor([[0.5000, 2.0000, 0.5000, 2.0000]])
    """
    given = output_size, spatial_scale, position_sensitive
    return calls.pool("prroi_pool", x, boxes, given, channel_axis, image_index, boxes_per_image)


def roi_perspective_transform(
    x: Tensor,
    boxes: Boxes,
    output_size: Sizes,
    *,
    spatial_scale: float = 1.0,
    keep_aspect: bool = True,
    image_index: Indices = None,
    boxes_per_image: Indices = None,
    channel_axis: int = 1,
) -> Rectified:
    """Run `roikernels.roi_perspective_transform` on tensors. Only `output` has a gradient.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.arange(16.0).reshape(1, 1, 4, 4)
    >>> upside_down = [[3, 3], [0, 3], [0, 0], [3, 0]]
    >>> rkt.roi_perspective_transform(x, [upside_down], 2).output[0, 0]
    tensor([[15., 12.],
            [ 3.,  0.]])
    """
    given = output_size, spatial_scale, keep_aspect
    others = channel_axis, image_index, boxes_per_image
    results = calls.pool("roi_perspective_transform", x, boxes, given, *others)
    return cast(Rectified, results)


def max_pool(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    channel_axis: int = 1,
) -> Any:
    """Run `roikernels.max_pool` on tensors.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.tensor([[[1.0, 3, 2, 0, 4]]])
    >>> rkt.max_pool(x, 3, 2, 1, return_indices=True)
    (tensor([[[3., 3., 4.]]]), tensor([[[1, 1, 4]]]))
    """
    given = kernel_size, stride, padding, dilation, ceil_mode
    return calls.pool_windows("max_pool", x, given, channel_axis, return_indices)


def avg_pool(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    divisor_override: int | None = None,
    channel_axis: int = 1,
) -> Tensor:
    """Run `roikernels.avg_pool` on tensors. Unlike PyTorch's, it leaves padding out by default.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.tensor([[[1.0, 3, 2, 0, 4]]])
    >>> rkt.avg_pool(x, 2, ceil_mode=True)
    tensor([[[2., 1., 4.]]])
    """
    given = kernel_size, stride, padding, dilation, ceil_mode, count_include_pad, divisor_override
    return calls.pool_windows("avg_pool", x, given, channel_axis)


def adaptive_max_pool(
    x: Tensor, output_size: Sizes, *, return_indices: bool = False, channel_axis: int = 1
) -> Any:
    """Run `roikernels.adaptive_max_pool` on tensors.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.tensor([[[1.0, 3, 2, 0, 4]]])
    >>> rkt.adaptive_max_pool(x, 2)
    tensor([[[3., 4.]]])
    """
    return calls.pool_windows("adaptive_max_pool", x, (output_size,), channel_axis, return_indices)


def adaptive_avg_pool(x: Tensor, output_size: Sizes, *, channel_axis: int = 1) -> Tensor:
    """Run `roikernels.adaptive_avg_pool` on tensors.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.tensor([[[1.0, 3, 2, 0, 4]]])
    >>> rkt.adaptive_avg_pool(x, 1)
    tensor([[[2.]]])
    """
    return calls.pool_windows("adaptive_avg_pool", x, (output_size,), channel_axis)


def deformable_attention(
    value: Tensor,
    shapes: Any,
    locations: Tensor,
    weights: Tensor,
    *,
    points_per_level: Sequence[int] | None = None,
) -> Tensor:
    """Run `roikernels.deformable_attention` on tensors.

    `value`, `locations` and `weights` have gradients. Under autocast each keeps its type, and
    positions and sums are at least float32.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> value = torch.rand(2, 8 * 8 + 4 * 4, 8, 32, requires_grad=True)
    >>> locations, weights = torch.rand(2, 100, 8, 2, 4, 2), torch.rand(2, 100, 8, 2, 4)
    >>> rkt.deformable_attention(value, [(8, 8), (4, 4)], locations, weights).shape
    torch.Size([2, 100, 256])
    """
    return attention.attend(value, shapes, locations, weights, points_per_level)


def deformable_conv2d(
    x: Tensor,
    offsets: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
) -> Tensor:
    """Run `roikernels.deformable_conv2d` on tensors.

    All five tensors have gradients. Under autocast each keeps its type, so the result has that of
    `x`. The products are `torch.matmul`'s, and follow its threads and precision settings.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x, weight = torch.rand(2, 8, 10, 12), torch.rand(16, 8, 3, 3, requires_grad=True)
    >>> offsets, mask = torch.randn(2, 18, 10, 12), torch.rand(2, 9, 10, 12)
    >>> rkt.deformable_conv2d(x, offsets, weight, mask=mask, padding=1).shape
    torch.Size([2, 16, 10, 12])
    """
    return convolution.convolve(x, offsets, weight, bias, mask, (stride, padding, dilation))


def box_iou(boxes: Tensor, others: Any, *, paired: bool = False, over: str = "union") -> Tensor:
    """Run `roikernels.box_iou` on tensors. It has no gradient, but `vision.box_iou` has one.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> rkt.box_iou(torch.tensor([[0.0, 0, 4, 4]]), torch.tensor([[0.0, 0, 4, 2], [2, 2, 4, 4]]))
    tensor([[0.5000, 0.2500]])
    """
    return overlaps.measure(boxes, others, paired, over, None)


def box_iou_rotated(
    boxes: Tensor,
    others: Any,
    *,
    paired: bool = False,
    over: str = "union",
    clockwise: bool = False,
) -> Tensor:
    """Run `roikernels.box_iou_rotated` on tensors. With `paired`, both sets have a gradient.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> boxes = torch.tensor([[0, 0, 4, 2, 0], [0, 0, 4, 2, torch.pi / 2]])
    >>> rkt.box_iou_rotated(boxes[:1], boxes[1:])
    tensor([[0.3333]])
    """
    return overlaps.measure(boxes, others, paired, over, options.flag(clockwise, "clockwise"))


def nms(
    boxes: Tensor, scores: Any, iou_threshold: float, *, groups: Any = None, size: int | None = None
) -> Tensor:
    """Run `roikernels.nms` on tensors. A CUDA graph can capture it if it has a `size`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> boxes = torch.tensor([[0.0, 0, 10, 10], [1, 0, 11, 10], [20, 0, 30, 10]])
    >>> rkt.nms(boxes, torch.tensor([0.8, 0.9, 0.7]), 0.5)
    tensor([1, 2])
    """
    return overlaps.suppress(boxes, scores, iou_threshold, groups, size, None)


def nms_rotated(
    boxes: Tensor,
    scores: Any,
    iou_threshold: float,
    *,
    groups: Any = None,
    size: int | None = None,
    clockwise: bool = False,
) -> Tensor:
    """Run `roikernels.nms_rotated` on tensors. A CUDA graph can capture it if it has a `size`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> boxes = torch.tensor([[0, 0, 10, 2, 0.0], [0, 0, 10, 2, 0.1], [0, 0, 10, 2, 1.5]])
    >>> rkt.nms_rotated(boxes, torch.tensor([0.9, 0.8, 0.7]), 0.5, size=3)
    tensor([ 0,  2, -1])
    """
    return overlaps.suppress(
        boxes, scores, iou_threshold, groups, size, options.flag(clockwise, "clockwise")
    )


def crop(
    image: Tensor,
    output_size: Sizes,
    *,
    boxes: Boxes | None = None,
    quads: Boxes | None = None,
    matrices: Boxes | None = None,
    keep_aspect: bool = False,
    antialias: bool = True,
    border: str = "constant",
    fill: float | Sequence[float] = 0,
    channels: Sequence[int] | None = None,
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1.0,
    dtype: str | torch.dtype = "float32",
    channels_first: bool = True,
    image_index: Indices = None,
    boxes_per_image: Indices = None,
) -> Crops:
    """Run `roikernels.crop` on tensors. It has no gradient, and autocast leaves `dtype` as it is.

    Pass a planar (C, H, W) picture as ``picture.permute(1, 2, 0)``, which is not copied.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> picture = torch.arange(16, dtype=torch.uint8).reshape(4, 4)
    >>> rkt.crop(picture, 2, boxes=[[0, 0, 4, 4]], dtype=torch.float16).output[0, 0].tolist()
    [[2.5, 4.5], [10.5, 12.5]]
    """
    given = {"keep_aspect": keep_aspect, "antialias": antialias, "border": border, "fill": fill}
    given |= {"channels": channels, "mean": mean, "std": std}
    given |= {"dtype": dtype, "channels_first": channels_first}
    images = {"image_index": image_index, "boxes_per_image": boxes_per_image}
    return crops.crop(image, (boxes, quads, matrices), images, output_size, given)
