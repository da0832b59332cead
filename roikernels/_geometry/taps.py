"""Upright boxes as taps: along each axis, the pixels that a bin reads and their weights.

Both axes are computed at once, in arrays of (boxes, PH + PW): the row bins, then the column bins.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from roikernels._device import DType, HostArray
from roikernels._operators import Size


class Taps(NamedTuple):
    """Bin `b` of box `k` has the taps from `start[k * (PH + PW) + b]` up to the next start.

    A bin's pixels are on the map, rise, and do not repeat.
    """

    start: HostArray
    pixel: HostArray
    weight: HostArray
    # (2, taps): the weights' derivatives in the box's low and high edge, before scaling.
    slopes: HostArray | None = None


class Bins(NamedTuple):
    """Facts about each of the PH + PW bins of any box, in the geometry's type."""

    axis: HostArray  # 1 for y and 0 for x, as in x1, y1
    number: HostArray  # within its axis
    total: HostArray  # bins on its axis
    side: HostArray  # pixels on its axis


@lru_cache(maxsize=64)
def bins_of(size: Size, sides: Size, geometry: DType) -> Bins:
    number = np.concatenate([np.arange(n, dtype=geometry) for n in size])
    total, side = np.array([size, sides], geometry).repeat(size, axis=1)
    return Bins(np.repeat([1, 0], size), number, total, side)


def edges_by_bin(boxes: HostArray, bins: Bins) -> tuple[HostArray, HostArray]:
    """The box's low and high edge along the axis of each bin."""
    return boxes.take(bins.axis, axis=1), boxes.take(bins.axis + 2, axis=1)
