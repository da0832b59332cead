"""These functions cut one map's boxes into batches whose geometry takes bounded memory.

A box that is too large for a batch comes in parts, one after another, whose results add up.
"""

from collections.abc import Iterable
from itertools import starmap
from typing import Any

import numpy as np

from roikernels._core.backend import Batch, HostBoxes
from roikernels._core.device import HostArray, Shape
from roikernels._geometry import ragged
from roikernels._geometry.taps import TapRequest, Taps, UprightGeometry, bin_table
from roikernels._geometry.warps import Rotated, WarpGeometry, Warps

# A batch has this many samples, taps or spans. Each takes about 100 bytes to compute.
_BUDGET = 2**17

TapBatches = Iterable[Batch[Taps]]
WarpBatches = Iterable[Batch[Warps]]
_Shares = Iterable[tuple[HostArray, ragged.Part]]


def tap_batches(
    geometry: UprightGeometry,
    boxes: HostBoxes,
    level: int,
    shape: Shape,
    with_derivatives: bool,
) -> tuple[TapBatches, TapBatches]:
    """Return the batches of whole boxes, and the parts of the boxes that are too long for one."""
    scale, coordinates, sides = geometry.scales[level], boxes.coordinates, (shape[2], shape[3])
    bins = bin_table(geometry.size, sides, coordinates.dtype)
    samples, lengths = geometry.stated_samples(), None
    costs: Any = (samples or 2) * sum(geometry.size)
    if not samples and (costs + 4 * max(sides)) * len(coordinates) > _BUDGET:
        extents = np.abs(coordinates[:, 2:] - coordinates[:, :2]) * scale
        costs = np.fmin(extents, 2 * max(sides)).sum(axis=1) + costs
        # Maxima of parts do not add up.
        if max(sides) > _BUDGET // 2 and geometry.engine() != "bin_max":
            lengths = np.fmin(extents, sides[::-1])

    def batch(box: HostArray, part: ragged.Part) -> Batch[Taps]:
        by_bin = part and (part[0].take(bins.axis), part[1].take(bins.axis))
        request = TapRequest(coordinates.take(box, axis=0), scale, bins, with_derivatives, by_bin)
        return Batch(box, boxes.image.take(box), geometry.taps(request))

    whole, parts = _divide(boxes, level, costs, lengths)
    return starmap(batch, whole), starmap(batch, parts)


def warp_batches(
    geometry: WarpGeometry, boxes: HostBoxes, shape: Shape
) -> tuple[WarpBatches, WarpBatches]:
    """Return the batches of whole boxes, and the parts of those with too many rows for one."""
    sides = shape[2], shape[3]
    rows, lengths = geometry.rows(boxes.coordinates, sides), None
    most = rows.max(initial=0) if isinstance(rows, np.ndarray) else rows
    if most > _BUDGET // 2 and isinstance(geometry, Rotated):  # A quad has only PH rows.
        lengths = np.broadcast_to(rows, len(boxes.image))[:, None]

    def batch(box: HostArray, part: ragged.Part) -> Batch[Warps]:
        warps = geometry.warps(boxes.coordinates.take(box, axis=0), sides, part)
        return Batch(box, boxes.image.take(box), warps)

    whole, parts = _divide(boxes, 0, rows, lengths)
    return starmap(batch, whole), starmap(batch, parts)


def _divide(
    boxes: HostBoxes, level: int, costs: float | HostArray, lengths: HostArray | None
) -> tuple[_Shares, _Shares]:
    """Return runs of whole boxes, and single boxes cut along each axis of `lengths`, (K, axes)."""
    order = np.lexsort((boxes.coordinates[:, 1], boxes.image))
    if boxes.level is not None:
        order = order[boxes.level.take(order) == level]
    parts: _Shares = ()
    if lengths is not None:
        cuts = np.fmax(np.ceil(lengths / (_BUDGET // 2)), 1).astype(np.int64)
        is_cut = cuts.max(axis=1)[order] > 1
        long, order = order[is_cut], order[~is_cut]
        parts = ((k[None], (np.array(n), cuts[k])) for k in long for n in np.ndindex(*cuts[k]))
    if len(order) and isinstance(costs, np.ndarray):
        runs = ragged.batches(costs.take(order).astype(np.float64), _BUDGET)
        return [(order[run], None) for run in runs], parts
    count = int(-(-_BUDGET // costs)) if len(order) else 1
    return [(order[at : at + count], None) for at in range(0, len(order), count)], parts
