"""Where many boxes pile up, one pixel's gradient can be a sum too long for float32."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from roikernels._core.backend import HostBoxes
from roikernels._core.device import HostArray
from roikernels._core.geometry import Size
from roikernels._core.types import FLOAT64, MOST_TERMS
from roikernels._geometry.taps import UprightGeometry
from roikernels._geometry.warps import WarpGeometry

_GRID = 64  # Terms are counted on a grid with at most this many squares a side.


class Crowding:
    """This finds piles of boxes on one map. Box k adds at most `terms[k]` terms to any pixel."""

    def __init__(
        self,
        geometry: UprightGeometry | WarpGeometry,
        boxes: HostBoxes,
        level: int,
        sides: Size,
        offsets: HostArray | None,
    ) -> None:
        self._geometry, self._boxes, self._sides, self._offsets = geometry, boxes, sides, offsets
        self._scale = geometry.scales[level]
        self.terms = geometry.terms_per_pixel(boxes.coordinates.astype(FLOAT64), self._scale)
        if boxes.level is not None:
            self.terms *= boxes.level == level

    def crowds_pixels(self, most_per_box: float = math.inf) -> bool:
        """Say whether some pixel may get more than MOST_TERMS terms from all the boxes."""
        terms, image = np.minimum(self.terms, most_per_box), self._boxes.image
        if terms.sum() <= MOST_TERMS:
            return False
        busy = np.flatnonzero(np.bincount(image, terms) > MOST_TERMS)
        if not len(busy):
            return False
        (left, top), (right, bottom) = self._squares()
        corners = np.array([top, top, bottom, bottom]) * (_GRID + 1) + [left, right, left, right]
        steps, order = np.outer([1, -1, -1, 1], terms), image.argsort(kind="stable")
        for first, stop in image[order].searchsorted(busy[:, None] + [0, 1]):
            own = order[first:stop]
            changes = np.bincount(corners[:, own].ravel(), steps[:, own].ravel(), (_GRID + 1) ** 2)
            if changes.reshape(_GRID + 1, -1).cumsum(axis=0).cumsum(axis=1).max() > MOST_TERMS:
                return True
        return False

    def _squares(self) -> tuple[HostArray, HostArray]:
        """Return the start and stop of the squares that each box can reach, as (2, K) x and y."""
        reach = self._geometry.reach()
        low, high = (
            a.T * self._scale for a in self._geometry.boxes.bounds(self._boxes.coordinates)
        )
        margin = max(reach.before, reach.after) + reach.least_size + 1
        if self._offsets is not None:
            moves = np.abs(self._offsets).max(axis=(1, 2, 3)) * reach.offset_scale
            margin = margin + moves * (high - low + 2 * margin)
        side = np.ceil(np.array(self._sides[::-1]) / _GRID)[:, None]
        # A NaN offset leaves the box every square.
        first = np.fmin(np.fmax((low - margin) / side, 0), _GRID - 1)
        last = np.fmax(np.fmin((high + margin) / side, _GRID - 1), 0)
        return first.astype(np.int64), last.astype(np.int64) + 1


@contextmanager
def in_float64(target: HostArray, is_needed: bool) -> Iterator[HostArray]:
    """Lend `target` to sum in, or if needed a float64 array that is rounded into it once."""
    sums = np.empty_like(target, FLOAT64) if is_needed and target.dtype != FLOAT64 else target
    yield sums
    if sums is not target:
        target[...] = sums
