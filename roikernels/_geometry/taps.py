"""Upright boxes as taps: along each axis, the pixels that a bin reads and their weights.

Both axes are computed at once, in arrays of (boxes, PH + PW): the row bins, then the column bins.
"""

from functools import lru_cache
from typing import ClassVar, NamedTuple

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
    # (2, taps): the weights' derivatives in the box's low and high edge, before scaling.
    derivatives: HostArray | None = None


class BinTable(NamedTuple):
    """Facts about each of the PH + PW bins of any box, in the type of the boxes."""

    axis: HostArray  # 1 for y and 0 for x, as in x1, y1
    number: HostArray  # within its axis
    total: HostArray  # bins on its axis
    side: HostArray  # pixels on its axis


class TapRequest(NamedTuple):
    """Some boxes on one map."""

    boxes: HostArray  # (K, 4), not yet scaled
    scale: float
    bins: BinTable
    with_derivatives: bool
    part: Part  # of each bin's samples or pixels


class AxisRule(NamedTuple):
    """What the struct of geometry/upright.cuh that places a box's bins on a GPU is told."""

    samples: int = 0
    variant: bool = False
    offset_scale: float = 0


class UprightGeometry(RoiGeometry):
    """The bins of an upright box, whose weights are a row's times a column's."""

    boxes = UPRIGHT
    cuda_axis: ClassVar[str]  # the name of that struct

    def axis_rule(self) -> AxisRule:
        return AxisRule()

    def stated_samples(self) -> int:
        """Per bin and axis, or 0 if a larger box has more taps."""
        return 0

    def terms_per_pixel(self, boxes: HostArray, scale: float) -> HostArray:
        """A bound on the terms that each box adds to one pixel's gradient."""
        most = [-(-n // groups) for n, groups in zip(self.size, self.channel_groups(), strict=True)]
        if (every_bin := most[0] * most[1]) == 1 or every_bin * len(boxes) <= MOST_TERMS:
            return np.full(len(boxes), float(every_bin))  # a closer bound would change nothing
        terms = np.ones(len(boxes))
        for axis, bins, own in zip((1, 0), self.size, most, strict=True):
            size = np.maximum((boxes[:, axis + 2] - boxes[:, axis]) * scale, 1)
            terms *= np.minimum(2 * bins / size + 2, own)  # within 1 of the pixel
        return terms

    def taps(self, request: TapRequest) -> Taps:
        raise NotImplementedError


@lru_cache(maxsize=64)
def bin_table(size: Size, sides: Size, real: DType) -> BinTable:
    number = np.concatenate([np.arange(n, dtype=real) for n in size])
    total, side = np.array([size, sides], real).repeat(size, axis=1)
    return BinTable(np.repeat([1, 0], size), number, total, side)


def edges_by_bin(boxes: HostArray, bins: BinTable) -> tuple[HostArray, HostArray]:
    """The box's low and high edge along the axis of each bin."""
    return boxes.take(bins.axis, axis=1), boxes.take(bins.axis + 2, axis=1)
