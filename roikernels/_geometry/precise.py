"""Precise RoI Pooling's taps: each pixel's hat function, averaged over the bin."""

import numpy as np

from roikernels._device import HostArray
from roikernels._geometry import ragged
from roikernels._geometry.taps import Bins, Taps, edges_by_bin

# A hat rises from -1 to 0 and falls from 0 to 1.
_HALF_STARTS = np.array([[-1.0], [0.0]])


def precise_taps(boxes: HostArray, scale: float, bins: Bins, with_slopes: bool) -> Taps:
    low, high = edges_by_bin(boxes * scale, bins)
    width = (np.maximum(high - low, 0) / bins.total).astype(np.float64)
    ahead = bins.number * width
    origin = low + ahead
    first = np.maximum(np.floor(origin), 0)
    stop = np.minimum(np.floor(origin + width) + 2, bins.side)
    count = (np.maximum(stop - first, 0) * (width > 0)).astype(np.int64).ravel()
    start = ragged.row_starts(count)
    pixel = ragged.ranges(first.astype(np.int64), count, start)

    # Overlaps come from the bin's start and width. A difference of two edges, or of two
    # antiderivatives, would lose every digit of a bin far smaller than a pixel.
    width = width.repeat(count)
    offset = (low.repeat(count) - pixel) + ahead.repeat(count)
    entry = np.maximum(offset, _HALF_STARTS)
    skipped = entry - offset
    overlap = np.maximum(np.minimum(width - skipped, _HALF_STARTS + 1 - entry), 0)
    share, half = overlap / width, overlap / 2
    parts = share * (1 - np.abs(entry + half))
    weight = (parts[0] + parts[1]).astype(boxes.dtype)
    if not with_slopes:
        return Taps(start, pixel, weight)

    # A point a fraction f along the box moves by 1 - f of the low edge's move and f of the high's.
    place = (np.arange(count.size) % len(bins.axis)).repeat(count)
    moments = share * (bins.number.take(place) + np.minimum((skipped + half) / width, 1))
    by_high = (moments[0] - moments[1]) / bins.total.take(place)
    slopes = np.array([share[0] - share[1] - by_high, by_high]) * scale
    return Taps(start, pixel, weight, slopes.astype(boxes.dtype))
