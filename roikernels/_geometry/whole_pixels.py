"""The ranges of whole pixels that psroi_pool and roi_pool read, as taps of equal weight."""

import numpy as np

from roikernels._device import HostArray
from roikernels._geometry import ragged
from roikernels._geometry.rounding import round_half_away
from roikernels._geometry.taps import Bins, Taps, edges_by_bin
from roikernels._operators import BinMax, BinMean


def whole_pixel_taps(
    operator: BinMean | BinMax, boxes: HostArray, scale: float, bins: Bins
) -> Taps:
    side = bins.side
    if isinstance(operator, BinMean) and not operator.round_after_scaling:
        start, end = edges_by_bin(inclusive_corners(boxes, scale), bins)
        width = np.maximum(end - start, 0.1) / bins.total
        low, high = (
            np.floor(width * bins.number + start),
            np.ceil(width * (bins.number + 1) + start),
        )
    else:
        start, end = edges_by_bin(round_half_away(boxes * scale), bins)
        if isinstance(operator, BinMax):
            width = np.maximum(end - start + 1, 1) / bins.total
        else:
            width, side = np.maximum(end - start, 1) / bins.total, side - 1
        low, high = (
            np.floor(width * bins.number) + start,
            np.ceil(width * (bins.number + 1)) + start,
        )
    low, high = np.fmin(np.fmax(low, 0), side), np.fmin(np.fmax(high, 0), side)
    count = np.maximum(high - low, 0).astype(np.int64).ravel()
    starts = ragged.row_starts(count)
    weight = (1 / np.maximum(count, 1)).astype(boxes.dtype).repeat(count)
    return Taps(starts, ragged.ranges(low.astype(np.int64), count, starts), weight)


def inclusive_corners(boxes: HostArray, scale: float) -> HostArray:
    """R-FCN's box: rounded, taking in the pixel at x2, y2, and then scaled."""
    corners = round_half_away(boxes)
    corners[:, 2:] += 1
    corners *= scale
    return corners
