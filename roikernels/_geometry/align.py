"""RoIAlign places samples in each bin, and merges them into taps that read each pixel once."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.geometry import Reach, Size
from roikernels._geometry import ragged
from roikernels._geometry.taps import Axis, AxisRule, TapRequest, Taps, UprightGeometry

# In float32 a position near 2**24 is off by up to 4 pixels, which is 8 adaptive samples.
CLIP_MARGIN = 12
_SAMPLES_AT_ONCE = 2**17  # Each takes about 150 bytes.


@dataclass(frozen=True, slots=True)
class Align(UprightGeometry):
    """A bin is the mean of bilinear samples on a grid."""

    samples: int  # per bin and axis; 0 is adaptive
    aligned: bool
    per_bin: bool = False  # position-sensitive
    level_threshold: float = 0.0

    cuda_axis = "SampledAxis"

    def engine(self) -> str:
        return "planes" if self.per_bin else "separable"

    def channel_groups(self) -> Size:
        return self.size if self.per_bin else (1, 1)

    def least_coarse_side(self) -> float:
        return self.level_threshold

    def reach(self) -> Reach:
        # A sample weighs the pixels within 1 of it.
        return Reach(1.5, 0.5) if self.aligned else Reach(1, 1, least_size=1)

    def axis_rule(self) -> AxisRule:
        return AxisRule(self.samples, self.aligned)

    def stated_samples(self) -> int:
        return self.samples

    def taps(self, request: TapRequest) -> Taps:
        bins = request.bins
        origin, width, is_held = sampled_bin(np, self.aligned, request.axis(), bins.number)
        samples = np.full_like(width, self.samples) if self.samples else np.fmax(np.ceil(width), 0)
        first, stop = np.zeros_like(samples), samples
        if not self.samples and samples.max() > CLIP_MARGIN:
            step = np.where(samples > 1, width / samples.astype(np.float64), 1)
            first, stop = samples_near_map(np, origin, step, samples, bins.side)
        first, stop = first.astype(np.int64), stop.astype(np.int64)
        first, count = ragged.part_of(first, stop - first, request.part)
        column = np.arange(count.size) % len(bins.axis)
        fields = [a.ravel() for a in (origin, width, samples, first, count, is_held, column)]
        parts = [
            _merged_samples(_SampledBins(*[a[run] for a in fields]), request)
            for run in ragged.batches(count.ravel(), _SAMPLES_AT_ONCE)
        ]
        if len(parts) == 1:
            return parts[0]
        starts, *arrays = zip(*parts, strict=True)
        joined = [np.concatenate(a, axis=-1) for a in arrays if a[0] is not None]
        return Taps(ragged.row_starts(np.concatenate([np.diff(a) for a in starts])), *joined)


def choose_levels(xp: Any, boxes: Any, scales: Any, least_side: float) -> Any:
    """Return the coarsest map on which each box has that side. The scales never rise."""
    side = xp.sqrt((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]))  # NaN passes no test.
    return (scales[1:, None] * side >= least_side).sum(0)


def sampled_bin(xp: Any, aligned: bool, axis: Axis, number: Any, real: Any = float) -> Any:
    """Return the origin and width of bin `number`, and whether the box is held at one pixel."""
    shift = real(0.5 if aligned else 0.0)
    start = xp.multiply(axis.low, axis.scale) - shift
    size = (xp.multiply(axis.high, axis.scale) - shift) - start
    width = xp.divide(size if aligned else xp.fmax(size, real(1)), axis.bins)
    return start + number * width, width, size < (-np.inf if aligned else 1.0)


def samples_near_map(xp: Any, origin: Any, step: Any, samples: Any, side: Any) -> tuple[Any, Any]:
    """Return the range of a bin's samples that covers the map, so that a huge box costs no more."""
    first = xp.floor((-1 - origin) / step) - CLIP_MARGIN
    stop = xp.ceil((side - origin) / step) + CLIP_MARGIN
    return xp.fmin(xp.fmax(first, 0.0), samples), xp.fmin(xp.fmax(stop, 0.0), samples)


class _SampledBins(NamedTuple):
    """Each array has an entry for each bin of each box."""

    origin: HostArray
    width: HostArray
    samples: HostArray
    first: HostArray  # This is the first sample that can be on the map,
    taken: HostArray  # and this many can.
    is_held: HostArray  # The box is held at one pixel, so only its low edge moves the samples.
    column: HostArray  # This is the bin's position in the BinTable.


def _merged_samples(some: _SampledBins, request: TapRequest) -> Taps:
    """Return the taps of some bins, in which the samples that share a pixel are added up."""
    _, scale, bins, with_derivatives, _ = request
    origin, width, samples, first, count, is_held, column = some
    real, owner = origin.dtype, np.arange(count.size).repeat(count)
    centre = ragged.ranges(first, count, ragged.row_starts(count)).astype(real) + 0.5
    width, samples = width.take(owner), samples.take(owner)
    if some.width.min() < 0:
        centre = np.where(width < 0, samples - centre, centre)  # Positions must rise.
    position = origin.take(owner) + centre * width / samples
    side = bins.side.take(column).take(owner)
    kept = (position >= -1) & (position <= side)
    if not kept.all():
        owner, centre, samples = owner[kept], centre[kept], samples[kept]
        position, side = position[kept], side[kept]

    clamped = np.minimum(np.maximum(position, 0), side - 1)
    below = np.floor(clamped)
    merge = _Merge(owner, below.astype(np.int64), below < side - 1, count.size)
    share = 1 / samples
    above = (clamped - below) * share
    weight = merge.sum(share - above, above).astype(real)
    if not with_derivatives:
        return Taps(merge.start, merge.pixel, weight)

    rate = np.where((position >= 0) & (position < side - 1), share.astype(np.float64), 0) * scale
    column = column.take(owner)
    along = bins.number.take(column) + centre / samples.astype(np.float64)
    along /= bins.total.take(column)
    along[is_held.take(owner)] = 0
    derivatives = [merge.sum(-part, part) for part in (rate * (1 - along), rate * along)]
    return Taps(merge.start, merge.pixel, weight, np.array(derivatives, real))


class _Merge:
    """Each sample gets a slot for the pixel below it, and the next slot for the pixel above."""

    def __init__(self, owner: HostArray, below: HostArray, has_above: HostArray, bins: int) -> None:
        # Pixels rise within a bin, so a sample adds only those past its predecessor's last.
        last = below + has_above
        added = has_above + 1
        gain = last[1:] - last[:-1]
        np.minimum(added[1:], gain, out=added[1:], where=owner[1:] == owner[:-1])
        self.above = added.cumsum() - 1
        self.below = self.above - has_above
        self.start = ragged.row_starts(np.bincount(owner, added, bins).astype(np.int64))
        self.pixel = np.empty(self.start[-1], np.int64)
        self.pixel[self.below], self.pixel[self.above] = below, last

    def sum(self, below: HostArray, above: HostArray) -> HostArray:
        taps = len(self.pixel)
        return np.bincount(self.below, below, taps) + np.bincount(self.above, above, taps)
