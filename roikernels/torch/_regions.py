"""The RoI operators on tensors."""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor
from torch.utils._pytree import _register_namedtuple

from roikernels._ops.perspective import Rectified
from roikernels._ops.window_call import Sizes
from roikernels.torch._ops import calls

Indices = Tensor | Sequence[int] | None
Boxes = Tensor | Sequence[Any]

# Lets torch.export save a program that returns one.
_register_namedtuple(Rectified, serialized_type_name="roikernels.Rectified")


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
    """`roikernels.roi_align` on tensors, with gradients for `x` and `boxes`.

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
    """`roikernels.psroi_align` on tensors.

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
    """`roikernels.multiscale_roi_align` on tensors, with gradients for every map and `boxes`.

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
    """`roikernels.roi_align_rotated` on tensors.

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
    """`roikernels.roi_pool` on tensors.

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
    """`roikernels.psroi_pool` on tensors.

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
    """`roikernels.deformable_psroi_pool` on tensors, with gradients for `x` and `offsets`.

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
    """`roikernels.prroi_pool` on tensors, with gradients for `x` and `boxes`.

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
    """`roikernels.roi_perspective_transform` on tensors. Only `output` has a gradient.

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
