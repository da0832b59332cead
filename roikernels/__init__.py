"""Pooling, deformable attention and convolution, overlaps and crops on NumPy and CuPy arrays."""

import importlib as _importlib
import typing as _typing

from roikernels._core import loading as _loading

if _typing.TYPE_CHECKING:
    from roikernels._inputs.box_checks import BoxWarning
    from roikernels._ops.adaptive import (
        adaptive_avg_pool,
        adaptive_avg_pool_backward,
        adaptive_max_pool,
        adaptive_max_pool_backward,
    )
    from roikernels._ops.align import (
        psroi_align,
        psroi_align_backward,
        roi_align,
        roi_align_backward,
    )
    from roikernels._ops.attention import deformable_attention, deformable_attention_backward
    from roikernels._ops.backends import cpu_backend, get_num_threads, set_num_threads
    from roikernels._ops.convolution import deformable_conv2d, deformable_conv2d_backward
    from roikernels._ops.crops import Crops, crop
    from roikernels._ops.multiscale import multiscale_roi_align, multiscale_roi_align_backward
    from roikernels._ops.overlaps import (
        box_iou,
        box_iou_rotated,
        box_iou_rotated_backward,
        nms,
        nms_rotated,
    )
    from roikernels._ops.perspective import (
        Rectified,
        roi_perspective_transform,
        roi_perspective_transform_backward,
    )
    from roikernels._ops.prroi import prroi_pool, prroi_pool_backward
    from roikernels._ops.psroi import (
        deformable_psroi_pool,
        deformable_psroi_pool_backward,
        psroi_pool,
        psroi_pool_backward,
    )
    from roikernels._ops.roi_pool import roi_pool, roi_pool_backward
    from roikernels._ops.rotated import roi_align_rotated, roi_align_rotated_backward
    from roikernels._ops.sliding import (
        avg_pool,
        avg_pool_backward,
        avg_pool_double_backward,
        max_pool,
        max_pool_backward,
    )

__version__ = "0.3.0"

__all__ = [
    "BoxWarning",
    "Crops",
    "Rectified",
    "adaptive_avg_pool",
    "adaptive_avg_pool_backward",
    "adaptive_max_pool",
    "adaptive_max_pool_backward",
    "avg_pool",
    "avg_pool_backward",
    "avg_pool_double_backward",
    "box_iou",
    "box_iou_rotated",
    "box_iou_rotated_backward",
    "cpu_backend",
    "crop",
    "deformable_attention",
    "deformable_attention_backward",
    "deformable_conv2d",
    "deformable_conv2d_backward",
    "deformable_psroi_pool",
    "deformable_psroi_pool_backward",
    "get_num_threads",
    "max_pool",
    "max_pool_backward",
    "multiscale_roi_align",
    "multiscale_roi_align_backward",
    "nms",
    "nms_rotated",
    "prroi_pool",
    "prroi_pool_backward",
    "psroi_align",
    "psroi_align_backward",
    "psroi_pool",
    "psroi_pool_backward",
    "roi_align",
    "roi_align_backward",
    "roi_align_rotated",
    "roi_align_rotated_backward",
    "roi_perspective_transform",
    "roi_perspective_transform_backward",
    "roi_pool",
    "roi_pool_backward",
    "set_num_threads",
]

# A family is imported at the first use of one of its names, or of their backward functions.
_FAMILIES = {
    "_inputs.box_checks": ["BoxWarning"],
    "_ops.adaptive": ["adaptive_avg_pool", "adaptive_max_pool"],
    "_ops.align": ["psroi_align", "roi_align"],
    "_ops.attention": ["deformable_attention"],
    "_ops.backends": ["cpu_backend", "get_num_threads", "set_num_threads"],
    "_ops.convolution": ["deformable_conv2d"],
    "_ops.crops": ["Crops", "crop"],
    "_ops.multiscale": ["multiscale_roi_align"],
    "_ops.overlaps": ["box_iou", "box_iou_rotated", "nms", "nms_rotated"],
    "_ops.perspective": ["Rectified", "roi_perspective_transform"],
    "_ops.prroi": ["prroi_pool"],
    "_ops.psroi": ["deformable_psroi_pool", "psroi_pool"],
    "_ops.roi_pool": ["roi_pool"],
    "_ops.rotated": ["roi_align_rotated"],
    "_ops.sliding": ["avg_pool", "max_pool"],
}

if not _typing.TYPE_CHECKING:  # Otherwise mypy would accept a misspelt name.

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}", name=name)
        forward = name.removesuffix("_backward").removesuffix("_double")
        (family,) = [family for family, names in _FAMILIES.items() if forward in names]
        with _loading.undisturbed():
            globals()[name] = getattr(_importlib.import_module(f"{__name__}.{family}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
