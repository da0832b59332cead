"""Slow, obvious float64 definitions of every operator, sharing no code with the package.

Names and options are the public ones, but `x` is always a channels-first array and boxes always
carry a leading image column. Results are float64, whatever the type of `x`. That type still picks
the geometry's type, in which pixels are chosen. Boxes are taken to be valid.
"""

from .attention import deformable_attention as deformable_attention
from .attention import deformable_attention_backward as deformable_attention_backward
from .convolution import deformable_conv2d as deformable_conv2d
from .convolution import deformable_conv2d_backward as deformable_conv2d_backward
from .crops import crop as crop
from .linear import backward_of, forward_of
from .maxima import maximum_backward_of, maximum_of
from .overlaps import box_iou as box_iou
from .overlaps import box_iou_rotated as box_iou_rotated
from .overlaps import box_iou_rotated_backward as box_iou_rotated_backward
from .overlaps import nms as nms
from .overlaps import nms_rotated as nms_rotated
from .upright import (
    deformable_bins,
    multiscale_bins,
    prroi_bins,
    psroi_align_bins,
    psroi_pool_bins,
    roi_align_bins,
    roi_pool_windows,
)
from .warped import perspective_bins, rectify, rotated_bins
from .windows import adaptive_windows, means_of, sliding_windows

psroi_pool = forward_of(psroi_pool_bins)
psroi_pool_backward = backward_of(psroi_pool_bins)
deformable_psroi_pool = forward_of(deformable_bins)
deformable_psroi_pool_backward = backward_of(deformable_bins)
prroi_pool = forward_of(prroi_bins)
prroi_pool_backward = backward_of(prroi_bins)
roi_perspective_transform = rectify
roi_perspective_transform_backward = backward_of(perspective_bins)

roi_align = forward_of(roi_align_bins)
roi_align_backward = backward_of(roi_align_bins)
psroi_align = forward_of(psroi_align_bins)
psroi_align_backward = backward_of(psroi_align_bins)
roi_pool = maximum_of(roi_pool_windows)
roi_pool_backward = maximum_backward_of(roi_pool_windows)
roi_align_rotated = forward_of(rotated_bins)
roi_align_rotated_backward = backward_of(rotated_bins)
multiscale_roi_align = forward_of(multiscale_bins)
multiscale_roi_align_backward = backward_of(multiscale_bins)

max_pool = maximum_of(sliding_windows)
max_pool_backward = maximum_backward_of(sliding_windows)
avg_pool, avg_pool_backward = means_of(sliding_windows)
avg_pool_double_backward = avg_pool  # The transpose of the transpose.
adaptive_max_pool = maximum_of(adaptive_windows)
adaptive_max_pool_backward = maximum_backward_of(adaptive_windows)
adaptive_avg_pool, adaptive_avg_pool_backward = means_of(adaptive_windows)
