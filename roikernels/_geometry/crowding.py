"""Whether one pixel's gradient can be a sum too long for float32."""

import numpy as np

from roikernels._backends.interface import HostBoxes
from roikernels._operators import RoiOperator, Rotated

# Boxes seldom all lie on one pixel, so many more of them are allowed than of one box's samples.
_BOXES_PER_IMAGE = 8192
_SAMPLES_PER_PIXEL = 1024


def crowds_pixels(operator: RoiOperator, boxes: HostBoxes) -> bool:
    if len(boxes.image) > _BOXES_PER_IMAGE and np.bincount(boxes.image).max() > _BOXES_PER_IMAGE:
        return True
    is_rotated = isinstance(operator, Rotated)
    each = max(operator.samples, 1) if isinstance(operator, Rotated) else 1
    samples = operator.size[0] * operator.size[1] * each**2
    if samples <= _SAMPLES_PER_PIXEL:
        return False
    if is_rotated:
        extents = np.abs(boxes.coordinates[:, 2:4])
    else:
        extents = np.ptp(boxes.coordinates.reshape(len(boxes.image), -1, 2), axis=1)
    areas = (extents * min(operator.scales) + 1).prod(axis=1)
    return bool(samples > _SAMPLES_PER_PIXEL * areas.min())
