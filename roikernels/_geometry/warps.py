"""This module turns quads and rotated boxes into grids of samples seen through a matrix."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.geometry import RoiGeometry, Size
from roikernels._core.types import quietly
from roikernels._geometry import quads, ragged
from roikernels._geometry.boxes import QUAD, ROTATED

LEAST_DEPTH = 1e-9  # Below this a quad is so nearly degenerate that rounding decides its place.


class Warps(NamedTuple):
    """Sample (v, u) of box `k` lies at `matrix[k] @ (u, v, 1)`, in bin (v, u) // samples.

    A span is a stretch of one row of samples. Box `k` has those from `start[k]` to `start[k + 1]`,
    by rising row. A sample counts as 0 if it is in no span, or more than `margin` outside the
    centres of the edge pixels.
    """

    matrix: HostArray  # (k, 3, 3) float64
    samples: HostArray  # (k, 2) per bin, along v and u; at least 1
    start: HostArray  # (k + 1,)
    spans: HostArray  # (spans, 3): v, the first u, and the u to stop at
    margin: float

    @property
    def widths(self) -> HostArray:
        """Return the number of columns that each quad's crop uses."""
        widths: HostArray = np.append(self.spans[:, 2], 0)[self.start[:-1]]
        return widths * (self.start[1:] > self.start[:-1])


class WarpGeometry(RoiGeometry):
    """This describes bins whose samples lie on a grid that is seen through a matrix."""

    def engine(self) -> str:
        return "warp"

    def stated_samples(self) -> int:
        """Return the samples per bin and axis, or 0 if their number grows with the box."""
        return 1

    def cuda_rule(self) -> dict[str, int]:
        """Return the fields of warp/warp.cuh's `Warp` that this geometry reads."""
        raise NotImplementedError

    def rows(self, boxes: HostArray, sides: Size) -> float | HostArray:
        """Estimate how many rows of samples each box has."""
        return self.size[0]

    def terms_per_pixel(self, boxes: HostArray, scale: float) -> HostArray:
        """Return a bound on the terms that each box adds to one pixel's gradient."""
        raise NotImplementedError

    def warps(self, boxes: HostArray, sides: Size, part: ragged.Part) -> Warps:
        """Return the samples of the boxes on a map of size `sides`."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Perspective(WarpGeometry):
    """Each bin takes one bilinear sample, through the homography of a quad."""

    keep_aspect: bool

    boxes = QUAD

    def cuda_rule(self) -> dict[str, int]:
        return {"keep_aspect": self.keep_aspect}

    def terms_per_pixel(self, boxes: HostArray, scale: float) -> HostArray:
        # The Jacobian of the map from the unit square is least at a corner.
        turns = np.array(quads.turns(quads.columns_of(boxes * scale)))
        turns *= np.sign(turns[0])
        least = np.where(turns.min(axis=0) > 0, turns.prod(axis=0) / turns.max(axis=0) ** 3, np.inf)
        # A pixel weighs a square of side 2 there, or a whole row or column that is seen end on.
        samples = self.size[0] * self.size[1]
        terms: HostArray = 4 * samples / least + max(self.size)
        return np.fmin(terms, samples, out=terms)

    def warps(self, boxes: HostArray, sides: Size, part: ragged.Part) -> Warps:
        return _perspective_warps(self, boxes, sides)


@dataclass(frozen=True, slots=True)
class Rotated(WarpGeometry):
    """Each bin of a rotated box takes the mean of a grid of bilinear samples."""

    samples: int  # A bin takes this many along each axis, and 0 is adaptive.
    aligned: bool
    clockwise: bool

    boxes = ROTATED

    def stated_samples(self) -> int:
        return self.samples

    def terms_per_pixel(self, boxes: HostArray, scale: float) -> HostArray:
        size, bins = np.maximum(np.abs(boxes[:, 2:4]) * scale, 1), np.array(self.size[::-1])
        samples = bins * (self.samples or np.ceil(size / bins))
        # A pixel weighs the samples in a square of side 2, which is at most 2.83 across.
        u, v = (samples / size).T
        terms: HostArray = np.minimum(4 * u * v + 2.83 * (u + v) + 1, samples.prod(axis=-1))
        return terms

    def cuda_rule(self) -> dict[str, int]:
        return {"ratio": self.samples, "aligned": self.aligned, "clockwise": self.clockwise}

    def rows(self, boxes: HostArray, sides: Size) -> float | HostArray:
        if self.samples:
            return self.samples * self.size[0]
        heights: HostArray = np.abs(boxes[:, 3]) * self.scales[0]
        return np.minimum(heights, 2 * sum(sides)) + self.size[0]

    def warps(self, boxes: HostArray, sides: Size, part: ragged.Part) -> Warps:
        return _rotated_warps(self, boxes, sides, part)


@quietly
def _perspective_warps(geometry: Perspective, boxes: HostArray, sides: Size) -> Warps:
    scaled, (height, width) = boxes * geometry.scales[0], geometry.size
    corners, across = quads.columns_of(scaled), width - 1
    if geometry.keep_aspect:
        across = quads.steps_across(np, scaled.T, height - 1, across)
    is_valid = quads.is_convex(corners)
    matrix = quads.as_matrices(quads.homography(corners, across, height - 1), is_valid)
    widths, rows = (is_valid * (across + 1)).astype(np.int64), is_valid * height
    start = ragged.row_starts(rows)
    spans = np.zeros((start[-1], 3), np.int64)
    spans[:, 0], spans[:, 2] = ragged.ranges(0 * rows, rows, start), widths.repeat(rows)
    samples = np.ones((len(boxes), 2), np.int64)
    return Warps(matrix, samples, start, spans, quads.edge_margin(max(sides)))


def _rotated_warps(geometry: Rotated, boxes: HostArray, sides: Size, part: ragged.Part) -> Warps:
    scaled = boxes[:, :4] * geometry.scales[0]
    centre = (scaled[:, :2] - (0.5 if geometry.aligned else 0)).astype(np.float64)
    size = scaled[:, 2:] if geometry.aligned else np.maximum(scaled[:, 2:], 1)
    bins = np.array(geometry.size[::-1], boxes.dtype)
    samples = np.full_like(size, geometry.samples) if geometry.samples else np.ceil(size / bins)
    samples = np.maximum(samples, 0).astype(np.int64)  # The order is u, v.
    totals = samples * geometry.size[::-1] * samples.all(axis=1, keepdims=True)
    step = size / np.maximum(totals, 1)

    angle = boxes[:, 4].astype(np.float64) * (-1 if geometry.clockwise else 1)
    cos, sin = np.cos(angle), np.sin(angle)
    turn = np.array([[cos, sin], [-sin, cos]]).transpose(2, 0, 1)
    matrix = np.zeros((len(boxes), 3, 3))
    matrix[:, :2, :2] = turn * step[:, None]
    matrix[:, :2, 2] = centre + (turn * ((step - size) / 2)[:, None]).sum(axis=2)
    matrix[:, 2, 2] = 1

    first, stop = np.zeros(len(boxes), np.int64), totals[:, 1]
    is_huge = totals.prod(axis=1, dtype=np.float64).max() > 4 * sides[0] * sides[1]
    is_huge |= stop.max() > 2 * sum(sides) and not geometry.samples  # It may be long and thin.
    if is_huge:  # Keep only the rows, and further down the columns, that can be on the map.
        reach = np.abs(turn[:, :, 1]) @ (np.array(sides[::-1]) / 2 + 1)
        middle = ((np.array(sides[::-1]) - 1) / 2 - matrix[:, :2, 2]) * turn[:, :, 1]
        first, stop = _clip(first, stop, -middle.sum(axis=1), step[:, 1], -reach, reach)
    first, rows = ragged.part_of(first, stop - first, part)
    start = ragged.row_starts(rows)
    row = ragged.ranges(first, rows, start)
    first, stop = np.zeros_like(row), totals[:, 0].repeat(rows)
    if is_huge:
        for axis, side in enumerate(sides[::-1]):
            along_u, along_v, origin = matrix[:, axis].repeat(rows, axis=0).T
            first, stop = _clip(first, stop, origin + along_v * row, along_u, -1, side)
    spans = np.stack([row, first, stop], axis=1)
    return Warps(matrix, np.maximum(samples[:, ::-1], 1).copy(), start, spans, 1.0)


def _clip(
    first: HostArray,
    stop: HostArray,
    origin: HostArray,
    step: HostArray,
    low: HostArray | float,
    high: HostArray | float,
) -> tuple[HostArray, HostArray]:
    """Narrow range(first, stop) to about the `t` for which low <= origin + t * step <= high."""
    step = np.where(step == 0, 1e-100, step)
    ends = np.array([(low - 0.5 - origin) / step, (high + 0.5 - origin) / step])
    first = np.clip(np.floor(ends.min(axis=0)), first, stop).astype(np.int64)
    return first, np.clip(np.ceil(ends.max(axis=0)) + 1, first, stop).astype(np.int64)
