"""Runs every operator on PyTorch tensors, with autograd, and has the RoI operators as modules."""

from roikernels._ops.crops import Crops
from roikernels._ops.perspective import Rectified
from roikernels.torch import vision
from roikernels.torch._export.portable import decompositions
from roikernels.torch._functions import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    box_iou,
    box_iou_rotated,
    crop,
    deformable_attention,
    deformable_conv2d,
    deformable_psroi_pool,
    max_pool,
    multiscale_roi_align,
    nms,
    nms_rotated,
    prroi_pool,
    psroi_align,
    psroi_pool,
    roi_align,
    roi_align_rotated,
    roi_perspective_transform,
    roi_pool,
)
from roikernels.torch._modules import (
    DeformablePSRoIPool,
    MultiScaleRoIAlign,
    PrRoIPool,
    PrRoIPool2D,
    PSRoIAlign,
    PSRoIPool,
    RoIAlign,
    RoIAlignRotated,
    RoIPerspectiveTransform,
    RoIPool,
)
from roikernels.torch._stored import release_0_1

__all__ = [
    "Crops",
    "DeformablePSRoIPool",
    "MultiScaleRoIAlign",
    "PSRoIAlign",
    "PSRoIPool",
    "PrRoIPool",
    "PrRoIPool2D",
    "Rectified",
    "RoIAlign",
    "RoIAlignRotated",
    "RoIPerspectiveTransform",
    "RoIPool",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "box_iou",
    "box_iou_rotated",
    "crop",
    "decompositions",
    "deformable_attention",
    "deformable_conv2d",
    "deformable_psroi_pool",
    "max_pool",
    "multiscale_roi_align",
    "nms",
    "nms_rotated",
    "prroi_pool",
    "psroi_align",
    "psroi_pool",
    "roi_align",
    "roi_align_rotated",
    "roi_perspective_transform",
    "roi_pool",
    "vision",
]

release_0_1.define_aliases()

# Pickles hold a class's path, so it must be a public one.
for _name in __all__:
    if _name[0].isupper() and _name not in ("Crops", "Rectified"):
        globals()[_name].__module__ = __name__
