"""Deformable pooling moves each bin by a learned offset, and averages samples in it.

A table of the samples would outweigh the input, so the engines place them. Sample `t` of `count`
lies `t * (width / count)` past its bin's origin, or if aligned `(t + 0.5) * width / count` past.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.geometry import Reach, Size
from roikernels._geometry.align import CLIP_MARGIN
from roikernels._geometry.taps import AxisRule, UprightGeometry
from roikernels._geometry.whole_pixels import inclusive_edges, inclusive_reach

# A run has this many adaptive samples per axis. More would need long sums and map-sized tables.
RUN = 64


@dataclass(frozen=True, slots=True)
class Deformable(UprightGeometry):
    """A moved bin is the mean of those of its bilinear samples that are on the map."""

    groups: Size
    samples: int  # per bin and axis; 0 is adaptive
    offset_scale: float

    aligned: ClassVar[bool] = False
    margin: ClassVar[float] = 0.5  # A sample further than this from the outer pixels is dropped.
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

    def extents(self, xp: Any, low: Any, high: Any) -> tuple[Any, Any]:
        """Return a box's start and size on the map, given its edges."""
        start, end = (edge - 0.5 for edge in inclusive_edges(xp, low, high, self.scales[0]))
        return start, xp.fmax(end - start, 0.1)


@dataclass(frozen=True, slots=True)
class AlignedDeformable(Deformable):
    """Each moved bin is sampled, averaged and differentiated as by aligned RoIAlign."""

    aligned = True
    margin = 1.0
    cuda_axis = "MovedSampledAxis"

    def reach(self) -> Reach:
        return Reach(1.5, 0.5, 0, abs(self.offset_scale))

    def extents(self, xp: Any, low: Any, high: Any) -> tuple[Any, Any]:
        start, end = (xp.multiply(edge, self.scales[0]) - 0.5 for edge in (low, high))
        return start, end - start


def moved_origin(aligned: bool, extent: Any, number: Any, offset: Any, offset_scale: Any) -> Any:
    """Return where bin `number` starts. `extent` is the box's start and size, and a bin's width."""
    start, size, width = extent
    if aligned:
        return (start + (size * offset_scale) * offset) + number * width
    return (number * width + start) + (offset * offset_scale) * size


class Frames(NamedTuple):
    """These lay out the unmoved bins. All are dense (K, 2), as x then y, but the last two."""

    start: HostArray
    size: HostArray
    bin: HostArray
    step: HostArray
    samples: HostArray  # A bin has this many along the axis.
    taken: HostArray  # This many are read here, and any past the bin's last are dropped.
    skipped: HostArray  # A run leaves out this many before them.
    # A bin reads this many pixels in a row, or two for each sample if this is twice those taken.
    taps: HostArray
    group: HostArray  # (PH, PW): the bin's channel among those of one output channel
    part: HostArray  # (PH, PW): the bin's index in a plane of offsets


class MovedBins(NamedTuple):
    """This holds all that places the samples of some boxes, or of some runs of one box."""

    geometry: Deformable
    frames: Frames
    offsets: HostArray  # (K, 2 * classes, h, w)
    image: HostArray  # (K,)
    # Runs skip from CLIP_MARGIN samples before the map, so that a huge box costs no more.
    are_runs: bool = False


def frames_of(geometry: Deformable, boxes: HostArray, sides: Size, parts: Size) -> Frames:
    """Lay out the bins. A box with over RUN adaptive samples gets none here: see `runs_of`."""
    start, size = map(np.ascontiguousarray, geometry.extents(np, boxes[:, :2], boxes[:, 2:]))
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
    """Return the boxes that have too many adaptive samples for one run."""
    if bins.geometry.samples:
        return []
    width = bins.frames.bin
    boxes: list[int] = np.flatnonzero((width > RUN).any(axis=1) & (width > 0).all(axis=1)).tolist()
    return boxes


def runs_of(bins: MovedBins, box: int, sides: Size, most: int) -> Iterator[MovedBins]:
    """Yield the rectangles of samples that add up to one box, `most` at a time."""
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
    """Return a bound on the pixels that a bin's samples touch along each axis."""
    if max(sides) > 2**22:  # float32 could not count the pixels of a row.
        return 2 * taken
    slack = 2**-9 + (max(sides) + np.abs(width)) * 2**-21  # Positions are rounded.
    taps: HostArray = np.fmin(np.ceil(np.abs(step) * (taken - 1) + slack) + 2, 2 * taken)
    return taps.astype(np.int64)


def _grid_indices(size: Size, grid: Size) -> HostArray:
    """Return the flat index of the cell that each bin falls in, on a grid over the box."""
    row, column = (np.arange(n) * side // n for n, side in zip(size, grid, strict=True))
    index: HostArray = row[:, None] * grid[1] + column
    return index
