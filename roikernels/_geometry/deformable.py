"""The part of deformable pooling's geometry that does not depend on the offsets.

Samples are never reused and their table would outweigh the input, so engines place them: sample
`t` of bin `i` lies at `((i * bin + start) + (offset * offset_scale) * size) + t * step`.
"""

from typing import NamedTuple

import numpy as np

from roikernels._device import HostArray
from roikernels._geometry.whole_pixels import inclusive_corners
from roikernels._operators import Deformable, Size


class Frames(NamedTuple):
    """The first four are (K, 2), as x then y. The last two have one entry per bin, (PH, PW)."""

    start: HostArray
    size: HostArray
    bin: HostArray
    step: HostArray
    group: HostArray  # the bin's channel within those of one output channel
    part: HostArray  # the bin's place in a plane of offsets


def frames_of(operator: Deformable, boxes: HostArray, parts: Size) -> Frames:
    corners = inclusive_corners(boxes, operator.scales[0]) - 0.5
    size = np.maximum(corners[:, 2:] - corners[:, :2], 0.1)
    width = size / np.array(operator.size[::-1], boxes.dtype)
    group, part = (_cell_of_bins(operator.size, grid) for grid in (operator.groups, parts))
    return Frames(corners[:, :2].copy(), size, width, width / operator.samples, group, part)


def _cell_of_bins(size: Size, grid: Size) -> HostArray:
    row, column = (np.arange(n) * cells // n for n, cells in zip(size, grid, strict=True))
    cell: HostArray = row[:, None] * grid[1] + column
    return cell
