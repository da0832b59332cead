"""Option values that must be refused."""

import numpy as np

from .examples import OPERATORS, ROI_OPERATORS, WINDOW_OPERATORS

SINGLE_MAP = [name for name in ROI_OPERATORS if name != "multiscale_roi_align"]
SAMPLED = ["roi_align", "psroi_align", "roi_align_rotated", "multiscale_roi_align"]
SLIDING = ["max_pool", "avg_pool"]
DEFORMABLE, MULTISCALE = ["deformable_psroi_pool"], ["multiscale_roi_align"]

# An option, the operators that have it, and values that none of them may accept.
BAD_OPTIONS = [
    ("output_size", [*ROI_OPERATORS, *WINDOW_OPERATORS[2:]], [0, -3, 2.5, (2, 0), (2, 2, 2), "7"]),
    ("output_size", ["roi_perspective_transform"], [1, (1, 8), (8, 1)]),
    ("channel_axis", OPERATORS, [0, 2, -2, "last"]),
    ("spatial_scale", SINGLE_MAP, [0, -0.5, np.nan, np.inf, "half", None]),
    ("sampling_ratio", SAMPLED, [1025, 1.5, None]),
    ("convention", ["psroi_pool"], ["caffe", "mmcv", None]),
    ("convention", DEFORMABLE, ["torchvision", None]),
    ("sample_per_part", DEFORMABLE, [0, -1, 1025, 1.5]),
    ("group_size", DEFORMABLE, [0, (1, 2, 3), 1.5]),
    ("trans_std", DEFORMABLE, [np.nan, np.inf, "wide"]),
    ("canonical_size", MULTISCALE, [0, -224, np.nan]),
    ("canonical_level", MULTISCALE, [np.nan, "four"]),
    ("kernel_size", SLIDING, [0, -1, 2.5, (2, 2, 2), None]),
    ("stride", SLIDING, [0, -1, 1.5, (1, 1, 1)]),
    ("dilation", SLIDING, [0, -1, 1.5, (1, 1, 1)]),
    ("divisor_override", ["avg_pool"], [0, 1.5, "4"]),
    ("padding", SLIDING, [-1, 0.5, "full", (1, 1, 1), ((1, 1, 1), (1, 1, 1)), ((0, -1), (0, 0))]),
]
