"""Along each axis, an upright box's bin has taps: the pixels that it reads, and their weights.

Both axes are computed at once, in arrays of (boxes, PH + PW): the row bins, then the column bins.
"""

from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from roikernels._core.device import DType, HostArray
from roikernels._core.geometry import RoiGeometry, Size
from roikernels._core.types import MOST_TERMS
from roikernels._geometry.boxes import UPRIGHT
from roikernels._geometry.ragged import Part


class Taps(NamedTuple):
    """Bin `b` of box `k` has the taps from `start[k * (PH + PW) + b]` up to the next start.

    A bin's pixels are on the map, rise, and do not repeat.
    """

    start: HostArray
    pixel: HostArray
    weight: HostArray
    # These (2, taps) are the weights' derivatives in the box's unscaled low and high edge.
    derivatives: HostArray | None = None


class Axis(NamedTuple):
    """The shared formulas take one axis of a box in this form, as numbers or as arrays."""

    low: Any  # The edges are not yet scaled.
    high: Any
    scale: Any
    bins: Any
    side: Any  # The map has this many pixels along the axis.


class BinTable(NamedTuple):
    """Each array has an entry for each of a box's PH + PW bins."""

    axis: HostArray  # 1 for y and 0 for x, as in x1, y1
    number: HostArray  # within its axis
    total: HostArray  # bins on its axis
    side: HostArray  # pixels on its axis


class TapRequest(NamedTuple):
    """A geometry is asked for the taps of these boxes, which are all on one map."""

    boxes: HostArray  # (K, 4), not yet scaled
    scale: float
    bins: BinTable
    with_derivatives: bool
    part: Part  # Only this part of each bin's samples or pixels is wanted.

    def axis(self) -> Axis:
        """Return the axis that each bin of each box lies along."""
        low, high = (self.boxes.take(self.bins.axis + edge, axis=1) for edge in (0, 2))
        return Axis(low, high, self.scale, self.bins.total, self.bins.side)


class AxisRule(NamedTuple):
    """These options go to the struct of geometry/upright.cuh that places the bins on a GPU."""

    samples: int = 0
    variant: bool = False
    offset_scale: float = 0


class UprightGeometry(RoiGeometry):
    """An upright box's bin weighs a pixel by the product of its row's and its column's weights."""

    boxes = UPRIGHT
    cuda_axis: ClassVar[str]  # This names the struct that takes the `axis_rule`.

    def axis_rule(self) -> AxisRule:
        return AxisRule()

    def stated_samples(self) -> int:
        """Return a bin's samples along one axis, or 0 if a larger box has more taps."""
        return 0

    def terms_per_pixel(self, boxes: HostArray, scale: float) -> HostArray:
        """Return a bound on the number of terms that each box adds to one pixel's gradient."""
        most = [-(-n // groups) for n, groups in zip(self.size, self.channel_groups(), strict=True)]
        if (every_bin := most[0] * most[1]) == 1 or every_bin * len(boxes) <= MOST_TERMS:
            return np.full(len(boxes), float(every_bin))  # A closer bound would change nothing.
        terms = np.ones(len(boxes))
        for axis, bins, own in zip((1, 0), self.size, most, strict=True):
            size = np.maximum((boxes[:, axis + 2] - boxes[:, axis]) * scale, 1)
            terms *= np.minimum(2 * bins / size + 2, own)  # These bins lie within 1 of it.
        return terms

    def taps(self, request: TapRequest) -> Taps:
        raise NotImplementedError


@lru_cache(maxsize=64)
def bin_table(size: Size, sides: Size, real: DType) -> BinTable:
    number = np.concatenate([np.arange(n, dtype=real) for n in size])
    total, side = np.array([size, sides], real).repeat(size, axis=1)
    return BinTable(np.repeat([1, 0], size), number, total, side)
