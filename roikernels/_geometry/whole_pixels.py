"""`psroi_pool` and `roi_pool` read ranges of whole pixels, which become taps of equal weight."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from roikernels._core.geometry import Reach, Size
from roikernels._geometry import ragged
from roikernels._geometry.taps import Axis, AxisRule, TapRequest, Taps, UprightGeometry

# This says whether a box is rounded before it is scaled, how many pixels are added to its size,
# and how many at the end of the map are never read.
Rounding = tuple[bool, int, int]


class WholePixels(UprightGeometry):
    """A bin reads a range of whole pixels on each axis."""

    def rounding(self) -> Rounding:
        raise NotImplementedError

    def reach(self) -> Reach:
        return inclusive_reach(self.scales[0], 1, 0.1) if self.rounding()[0] else Reach(0.5, 1.5)

    def taps(self, request: TapRequest) -> Taps:
        low, high = pixel_range(np, self.rounding(), request.axis(), request.bins.number)
        whole = np.maximum(high - low, 0).astype(np.int64)
        first, count = ragged.part_of(low.astype(np.int64), whole, request.part)
        starts = ragged.row_starts(count)
        weight = (1 / np.maximum(whole, 1)).astype(low.dtype).repeat(count.ravel())
        return Taps(starts, ragged.ranges(first, count, starts), weight)


@dataclass(frozen=True, slots=True)
class BinMean(WholePixels):
    """A bin is the mean of its whole pixels, on a plane of its own."""

    round_after_scaling: bool  # This is torchvision's convention. Paddle rounds first.

    cuda_axis = "MeanAxis"

    def engine(self) -> str:
        return "planes"

    def channel_groups(self) -> Size:
        return self.size

    def axis_rule(self) -> AxisRule:
        return AxisRule(variant=self.round_after_scaling)

    def rounding(self) -> Rounding:
        return not self.round_after_scaling, 0, int(self.round_after_scaling)


class BinMax(WholePixels):
    """A bin is the maximum of its whole pixels."""

    def engine(self) -> str:
        return "bin_max"

    def rounding(self) -> Rounding:
        return False, 1, 0


def round_half_away(xp: Any, values: Any) -> Any:
    """Round as C does, with halves away from zero. Adding 0.5 first would not be exact."""
    whole = xp.trunc(values)
    return whole + xp.trunc((values - whole) + (values - whole))


def pixel_range(xp: Any, rule: Rounding, axis: Axis, number: Any, real: Any = float) -> Any:
    """Return the first pixel of bin `number` and the one after its last, clipped to the map."""
    (rounds_first, added, trimmed), (low, high, scale, bins, side) = rule, axis
    if rounds_first:
        start, end = inclusive_edges(xp, low, high, scale, real)
        width = xp.divide(xp.fmax(end - start, real(0.1)), bins)
        first = xp.floor(xp.multiply(width, number) + start)
        stop = xp.ceil(xp.multiply(width, number + real(1)) + start)
    else:
        start, end = round_half_away(xp, low * scale), round_half_away(xp, high * scale)
        width = xp.divide(xp.fmax(end - start + real(added), real(1)), bins)
        first, stop = xp.floor(width * number) + start, xp.ceil(width * (number + real(1))) + start
    return xp.fmin(xp.fmax(first, 0), side - trimmed), xp.fmin(xp.fmax(stop, 0), side - trimmed)


def inclusive_edges(xp: Any, low: Any, high: Any, scale: Any, real: Any = float) -> tuple[Any, Any]:
    """Return R-FCN's edges, which are rounded, take in the pixel at `high`, and are then scaled."""
    start, end = round_half_away(xp, low), round_half_away(xp, high) + real(1)
    return xp.multiply(start, scale), xp.multiply(end, scale)


def inclusive_reach(scale: float, before: float, after: float, offset_scale: float = 0) -> Reach:
    """Return the reach of bins that go `before` and `after` past their `inclusive_edges`."""
    scale *= 1.0001  # This stays above what float32 rounds it to.
    return Reach(before + 0.5 * scale, after + 1.5 * scale, 0, abs(offset_scale))
