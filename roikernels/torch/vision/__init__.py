"""Replaces the compiled operators of `torchvision.ops`, with their signatures.

As there, `input` is (N, C, H, W), and boxes are (K, 5) as image, x1, y1, x2, y2, or one (k, 4) set
per image. Results are contiguous, boxes get no gradient, and odd boxes give no warning.
"""

from collections.abc import Sequence

from torch import Tensor

from roikernels._ops.window_call import Sizes
from roikernels.torch._export import script
from roikernels.torch._modules import Configured
from roikernels.torch._ops import calls
from roikernels.torch.vision._boxes import batched_nms, box_iou, nms
from roikernels.torch.vision._convolution import DeformConv2d, deform_conv2d
from roikernels.torch.vision._pyramid import MultiScaleRoIAlign, _LevelMapper

__all__ = [
    "DeformConv2d",
    "MultiScaleRoIAlign",
    "PSRoIAlign",
    "PSRoIPool",
    "RoIAlign",
    "RoIPool",
    "batched_nms",
    "box_iou",
    "deform_conv2d",
    "nms",
    "ps_roi_align",
    "ps_roi_pool",
    "roi_align",
    "roi_pool",
]

# Pickles hold these paths, so they must be public ones.
MultiScaleRoIAlign.__module__ = _LevelMapper.__module__ = __name__
DeformConv2d.__module__ = deform_conv2d.__module__ = __name__
batched_nms.__module__ = box_iou.__module__ = nms.__module__ = __name__


@script.scripted_as(script.roi_align)
def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Sizes,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Run `roikernels.roi_align` with torchvision's arguments.

    Examples
    --------
    >>> import torch, roikernels.torch.vision as vision
    >>> x = torch.arange(16.0).reshape(1, 1, 4, 4)
    >>> vision.roi_align(x, torch.tensor([[0.0, 0, 0, 2, 2]]), 2)[0, 0].tolist()
    [[2.5, 3.5], [6.5, 7.5]]
    """
    given = output_size, spatial_scale, sampling_ratio, aligned
    return calls.pool_as_drop_in("roi_align", input, boxes, given)


@script.scripted_as(script.roi_pool)
def roi_pool(
    input: Tensor, boxes: Tensor | Sequence[Tensor], output_size: Sizes, spatial_scale: float = 1.0
) -> Tensor:
    """Run `roikernels.roi_pool` with torchvision's arguments.

    Examples
    --------
    >>> import torch, roikernels.torch.vision as vision
    >>> x = torch.arange(16.0).reshape(1, 1, 4, 4)
    >>> vision.roi_pool(x, torch.tensor([[0.0, 0, 0, 3, 3]]), 2)[0, 0].tolist()
    [[5.0, 7.0], [13.0, 15.0]]
    """
    given = output_size, spatial_scale
    return calls.pool_as_drop_in("roi_pool", input, boxes, given)


@script.scripted_as(script.ps_roi_align)
def ps_roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Sizes,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Tensor:
    """Run `roikernels.psroi_align` with torchvision's arguments.

    Examples
    --------
    >>> import torch, roikernels.torch.vision as vision
    >>> x = torch.arange(16.0).reshape(1, 4, 2, 2)
    >>> vision.ps_roi_align(x, torch.tensor([[0.0, 0, 0, 2, 2]]), 2)[0, 0].tolist()
    [[0.0, 5.0], [10.0, 15.0]]
    """
    given = output_size, spatial_scale, sampling_ratio
    return calls.pool_as_drop_in("psroi_align", input, boxes, given)


@script.scripted_as(script.ps_roi_pool)
def ps_roi_pool(
    input: Tensor, boxes: Tensor | Sequence[Tensor], output_size: Sizes, spatial_scale: float = 1.0
) -> Tensor:
    """Run `roikernels.psroi_pool` with torchvision's arguments and `convention="torchvision"`.

    Examples
    --------
    >>> import torch, roikernels.torch.vision as vision
    >>> x = torch.arange(36.0).reshape(1, 4, 3, 3)
    >>> vision.ps_roi_pool(x, torch.tensor([[0.0, 0, 0, 2, 2]]), 2)[0, 0].tolist()
    [[0.0, 10.0], [21.0, 31.0]]
    """
    given = output_size, spatial_scale, "torchvision"
    return calls.pool_as_drop_in("psroi_pool", input, boxes, given)


class RoIAlign(Configured):
    """Runs `roi_align` as a module, which is called with `(input, rois)`.

    Examples
    --------
    >>> import torch, roikernels.torch.vision as vision
    >>> pool = vision.RoIAlign(3, 0.5, 2)
    >>> pool(torch.ones(1, 18, 8, 8), [torch.tensor([[2.0, 2, 12, 9]])]).shape
    torch.Size([1, 18, 3, 3])
    """

    def __init__(
        self, output_size: Sizes, spatial_scale: float, sampling_ratio: int, aligned: bool = False
    ) -> None:
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
        )

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_align(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )


class RoIPool(Configured):
    """Runs `roi_pool` as a module, which is called with `(input, rois)`.

    Examples
    --------
    >>> import torch, roikernels.torch.vision as vision
    >>> pool = vision.RoIPool(3, 0.5)
    >>> pool(torch.ones(1, 18, 8, 8), [torch.tensor([[2.0, 2, 12, 9]])]).shape
    torch.Size([1, 18, 3, 3])
    """

    def __init__(self, output_size: Sizes, spatial_scale: float) -> None:
        super().__init__(output_size=output_size, spatial_scale=spatial_scale)

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)


class PSRoIAlign(Configured):
    """Runs `ps_roi_align` as a module, which is called with `(input, rois)`.

    Examples
    --------
    >>> import torch, roikernels.torch.vision as vision
    >>> pool = vision.PSRoIAlign(3, 0.5, 2)
    >>> pool(torch.ones(1, 18, 8, 8), [torch.tensor([[2.0, 2, 12, 9]])]).shape
    torch.Size([1, 2, 3, 3])
    """

    def __init__(self, output_size: Sizes, spatial_scale: float, sampling_ratio: int) -> None:
        super().__init__(
            output_size=output_size, spatial_scale=spatial_scale, sampling_ratio=sampling_ratio
        )

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return ps_roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio)


class PSRoIPool(Configured):
    """Runs `ps_roi_pool` as a module, which is called with `(input, rois)`.

    Examples
    --------
    >>> import torch, roikernels.torch.vision as vision
    >>> pool = vision.PSRoIPool(3, 0.5)
    >>> pool(torch.ones(1, 18, 8, 8), [torch.tensor([[2.0, 2, 12, 9]])]).shape
    torch.Size([1, 2, 3, 3])
    """

    def __init__(self, output_size: Sizes, spatial_scale: float) -> None:
        super().__init__(output_size=output_size, spatial_scale=spatial_scale)

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return ps_roi_pool(input, rois, self.output_size, self.spatial_scale)
