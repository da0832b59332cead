"""The boxes of one map, in batches whose geometry takes bounded memory."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from roikernels._backends.interface import HostBoxes
from roikernels._device import HostArray
from roikernels._geometry import ragged
from roikernels._geometry.align import align_taps
from roikernels._geometry.taps import Taps, bins_of
from roikernels._geometry.warps import Warps, perspective_warps, rotated_warps
from roikernels._geometry.whole_pixels import whole_pixel_taps
from roikernels._operators import Align, BinMax, BinMean, Perspective, Precise, Rotated, Size

# Samples, taps or spans in a batch. Each takes about 100 bytes while it is computed.
_BUDGET = 2**17
G = TypeVar("G")


class Batch(NamedTuple, Generic[G]):
    """Some boxes, ordered by image and then from top to bottom, for the caches' sake."""

    box: HostArray  # each one's row in the caller's boxes
    image: HostArray
    geometry: G


def tap_batches(
    operator: Align | Precise | BinMean | BinMax,
    boxes: HostBoxes,
    level: int,
    sides: Size,
    precise_taps: Callable[..., Taps],
    with_slopes: bool = False,
) -> Iterator[Batch[Taps]]:
    """Each back end has a `precise_taps` of its own around the formulas of precise.py."""
    scale, coordinates = operator.scales[level], boxes.coordinates
    bins = bins_of(operator.size, sides, coordinates.dtype)
    samples = operator.samples if isinstance(operator, Align) else 0
    costs: Any = (samples or 2) * sum(operator.size)
    if not samples and (costs + 4 * max(sides)) * len(coordinates) > _BUDGET:
        extents = np.abs(coordinates[:, 2:] - coordinates[:, :2]) * scale
        costs = np.fmin(extents, 2 * max(sides)).sum(axis=1) + costs
    for box in _ordered_batches(boxes, level, costs):
        part = coordinates.take(box, axis=0)
        if isinstance(operator, Align):
            taps = align_taps(operator, part, scale, bins, with_slopes)
        elif isinstance(operator, Precise):
            taps = precise_taps(part, scale, bins, with_slopes)
        else:
            taps = whole_pixel_taps(operator, part, scale, bins)
        yield Batch(box, boxes.image.take(box), taps)


def warp_batches(
    operator: Perspective | Rotated, boxes: HostBoxes, sides: Size
) -> Iterator[Batch[Warps]]:
    costs: float | HostArray = operator.size[0]
    if isinstance(operator, Rotated):
        heights = np.abs(boxes.coordinates[:, 3]) * operator.scales[0]
        costs = (operator.samples * costs) or np.minimum(heights, 2 * sum(sides)) + costs
    for box in _ordered_batches(boxes, 0, costs):
        part = boxes.coordinates.take(box, axis=0)
        if isinstance(operator, Rotated):
            warps = rotated_warps(operator, part, sides)
        else:
            warps = perspective_warps(operator, part, sides)
        yield Batch(box, boxes.image.take(box), warps)


def _ordered_batches(boxes: HostBoxes, level: int, costs: float | HostArray) -> list[HostArray]:
    order = np.lexsort((boxes.coordinates[:, 1], boxes.image))
    if boxes.level is not None:
        order = order[boxes.level.take(order) == level]
    if not len(order):
        return []
    if isinstance(costs, np.ndarray):
        return [order[run] for run in ragged.batches(costs.take(order).astype(np.float64), _BUDGET)]
    count = int(-(-_BUDGET // costs))
    return [order[start : start + count] for start in range(0, len(order), count)]
