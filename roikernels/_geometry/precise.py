"""Precise RoI Pooling weighs each pixel by the mean of its hat function over the bin.

The formulas take float64 numbers or arrays of them, so that Numba can compile them as they are.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from roikernels._core.geometry import Size
from roikernels._geometry import ragged
from roikernels._geometry.taps import TapRequest, Taps, UprightGeometry


@dataclass(frozen=True, slots=True)
class Precise(UprightGeometry):
    """A bin is the integral of the bilinear surface over it, divided by its area."""

    per_bin: bool  # position-sensitive

    cuda_axis = "PreciseAxis"

    def engine(self) -> str:
        return "planes" if self.per_bin else "separable"

    def channel_groups(self) -> Size:
        return self.size if self.per_bin else (1, 1)

    def taps(self, request: TapRequest) -> Taps:
        boxes, scale, bins, with_derivatives, part = request
        low, high = (edge * scale for edge in request.axis()[:2])
        width = (np.maximum(high - low, 0) / bins.total).astype(np.float64)
        ahead = bins.number * width
        first, count = pixels_under(np, low + ahead, width, bins.side)
        first, count = ragged.part_of(first.astype(np.int64), count.astype(np.int64), part)
        count = count.ravel()
        start = ragged.row_starts(count)
        pixel = ragged.ranges(first, count, start)

        width, offset = width.repeat(count), (low.repeat(count) - pixel) + ahead.repeat(count)
        rise, fall = half_hat(offset, width, -1.0), half_hat(offset, width, 0.0)
        weight = (rise[0] + fall[0]).astype(boxes.dtype)
        if not with_derivatives:
            return Taps(start, pixel, weight)
        column = (np.arange(count.size) % len(bins.axis)).repeat(count)
        derivatives = np.array(
            derivatives_of(rise, fall, bins.number.take(column), bins.total.take(column))
        )
        return Taps(start, pixel, weight, (derivatives * scale).astype(boxes.dtype))


def pixels_under(xp: Any, origin: Any, width: Any, side: Any) -> tuple[Any, Any]:
    """Return the first pixel whose hat a bin covers, and how many it covers."""
    first = xp.fmax(xp.floor(origin), 0.0)
    stop = xp.fmin(xp.floor(origin + width) + 2.0, side)
    return first, xp.fmax(stop - first, 0.0) * (width > 0.0)


def half_hat(offset: Any, width: Any, start: Any) -> tuple[Any, Any, Any]:
    """Average a hat's rise (`start` -1) or fall (`start` 0) over a bin at `offset` from its pixel.

    Return the weight, the share of the bin that is over it, and the middle of that share as a
    fraction of the bin. A difference of two edges, or of two antiderivatives, would lose every
    digit of a bin far smaller than a pixel.
    """
    entry = np.maximum(offset, start)
    skipped = entry - offset
    overlap = np.maximum(np.minimum(width - skipped, start + 1.0 - entry), 0.0)
    share, half = overlap / width, overlap / 2.0
    return share * (1.0 - abs(entry + half)), share, np.minimum((skipped + half) / width, 1.0)


def derivatives_of(rise: Any, fall: Any, number: Any, total: Any) -> tuple[Any, Any]:
    """Return the derivatives of bin `number`'s weight in the box's edges, given its half hats.

    A point a fraction f along the box moves by 1 - f of the low edge's move and f of the high's.
    """
    by_high = (rise[1] * (number + rise[2]) - fall[1] * (number + fall[2])) / total
    return rise[1] - fall[1] - by_high, by_high
