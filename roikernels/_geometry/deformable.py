"""The part of deformable pooling's geometry that does not depend on the offsets.

Samples are never reused and their table would outweigh the input, so engines place them. Sample
`t` of the `count` in bin `i` lies at

    ((i * bin + start) + (offset * offset_scale) * size) + t * (bin / count)

and in an aligned geometry at

    ((start + (offset_scale * size) * offset) + i * bin) + (t + 0.5) * bin / count
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.geometry import Reach, Size
from roikernels._geometry.align import CLIP_MARGIN
from roikernels._geometry.taps import AxisRule, UprightGeometry
from roikernels._geometry.whole_pixels import inclusive_corners, inclusive_reach

# Adaptive samples per axis in one run. More would need long sums, and tables as large as the map.
RUN = 64


@dataclass(frozen=True, slots=True)
class Deformable(UprightGeometry):
    """The mean of those bilinear samples that are on the map, in bins that learned offsets move."""

    groups: Size
    samples: int  # per bin and axis; 0 is adaptive
    offset_scale: float

    aligned: ClassVar[bool] = False
    margin: ClassVar[float] = 0.5  # a sample further than this from the outer pixels is dropped
    cuda_axis = "DeformedAxis"
    groups_option = "group_size"

    def engine(self) -> str:
        return "deformable"

    def channel_groups(self) -> Size:
        return self.groups

    def reach(self) -> Reach:
        return inclusive_reach(self.scales[0], 1.5, 0.6, self.offset_scale)

    def terms_per_pixel(self, boxes: HostArray, scale: float) -> HostArray:
        # Offsets can bring all the bins together, and two samples an axis can share a pixel.
        rows, columns = (-(-n // groups) for n, groups in zip(self.size, self.groups, strict=True))
        return np.full(len(boxes), rows * columns * (1 if self.samples == 1 else 4), np.float64)

    def axis_rule(self) -> AxisRule:
        return AxisRule(self.samples, self.aligned, self.offset_scale)

    def extents(self, boxes: HostArray) -> tuple[HostArray, HostArray]:
        """Each box's start and size on the map, as x then y."""
        corners = inclusive_corners(boxes, self.scales[0]) - 0.5
        return corners[:, :2], np.maximum(corners[:, 2:] - corners[:, :2], 0.1)


@dataclass(frozen=True, slots=True)
class AlignedDeformable(Deformable):
    """Each moved bin is sampled, averaged and differentiated as by aligned RoIAlign."""

    aligned = True
    margin = 1.0
    cuda_axis = "MovedSampledAxis"

    def reach(self) -> Reach:
        return Reach(1.5, 0.5, 0, abs(self.offset_scale))

    def extents(self, boxes: HostArray) -> tuple[HostArray, HostArray]:
        corners = boxes * self.scales[0] - 0.5
        return corners[:, :2], corners[:, 2:] - corners[:, :2]


class Frames(NamedTuple):
    """Dense (K, 2), as x then y, but for the last two, which are (PH, PW)."""

    start: HostArray
    size: HostArray
    bin: HostArray
    step: HostArray
    samples: HostArray  # of a bin
    taken: HostArray  # of those, one after another. Any past the last are dropped
    skipped: HostArray  # before them, in a run
    # The taps of a bin: this many pixels in a row, or two per sample if it is twice those taken.
    taps: HostArray
    group: HostArray  # the bin's channel within those of one output channel
    part: HostArray  # the bin's index in a plane of offsets


class MovedBins(NamedTuple):
    """All that places the samples of some boxes, or of some runs of one box."""

    geometry: Deformable
    frames: Frames
    offsets: HostArray  # (K, 2 * classes, h, w)
    image: HostArray  # (K,)
    # Runs skip from CLIP_MARGIN samples before the map, so that a huge box costs no more.
    are_runs: bool = False


def frames_of(geometry: Deformable, boxes: HostArray, sides: Size, parts: Size) -> Frames:
    """A box with over RUN adaptive samples gets none here. They are in its `runs_of`."""
    start, size = map(np.ascontiguousarray, geometry.extents(boxes))
    width = size / np.array(geometry.size[::-1], boxes.dtype)
    if geometry.samples:
        count = np.full_like(width, geometry.samples)
    else:
        count = np.maximum(np.ceil(width), 0)
        count[(count > RUN).any(axis=1)] = 0
    taken = np.maximum(count, 1)
    step, taken = width / taken, taken.astype(np.int64)
    taps = _taps(width, step, taken, sides)
    group, part = (_grid_indices(geometry.size, grid) for grid in (geometry.groups, parts))
    return Frames(start, size, width, step, count, taken, np.zeros_like(step), taps, group, part)


def boxes_in_runs(bins: MovedBins) -> list[int]:
    if bins.geometry.samples:
        return []
    width = bins.frames.bin
    boxes: list[int] = np.flatnonzero((width > RUN).any(axis=1) & (width > 0).all(axis=1)).tolist()
    return boxes


def runs_of(bins: MovedBins, box: int, sides: Size, most: int) -> Iterator[MovedBins]:
    """The rectangles of samples whose sum is one box, `most` at a time."""
    width = bins.frames.bin[box]
    count = np.ceil(width)
    step = width / count
    near = np.minimum(count, np.ceil(np.add(sides[::-1], 1) / step) + 2 * CLIP_MARGIN + 2)
    across, down = np.ceil(near / RUN).astype(np.int64).tolist()
    for first in range(0, across * down, most):
        numbers = np.arange(first, min(first + most, across * down))
        skipped = np.stack(np.divmod(numbers, across)[::-1], axis=1) * RUN
        taken, own = np.minimum(near - skipped, RUN).astype(np.int64), np.full(len(numbers), box)
        frames = Frames(
            bins.frames.start[own],
            bins.frames.size[own],
            bins.frames.bin[own],
            np.tile(step, (len(own), 1)),
            np.tile(count, (len(own), 1)),
            taken,
            skipped.astype(width.dtype),
            _taps(width, step, taken, sides),
            bins.frames.group,
            bins.frames.part,
        )
        yield MovedBins(bins.geometry, frames, bins.offsets[own], bins.image[own], True)


def _taps(width: HostArray, step: HostArray, taken: HostArray, sides: Size) -> HostArray:
    if max(sides) > 2**22:  # float32 could not count the pixels of a row
        return 2 * taken
    slack = 2**-9 + (max(sides) + np.abs(width)) * 2**-21  # for rounded positions
    taps: HostArray = np.fmin(np.ceil(np.abs(step) * (taken - 1) + slack) + 2, 2 * taken)
    return taps.astype(np.int64)


def _grid_indices(size: Size, grid: Size) -> HostArray:
    row, column = (np.arange(n) * side // n for n, side in zip(size, grid, strict=True))
    index: HostArray = row[:, None] * grid[1] + column
    return index
