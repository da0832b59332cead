"""Kernels read the taps of upright boxes from these tables."""

from typing import NamedTuple

from roikernels._core.device import HostArray
from roikernels._numba.jit import inline
from roikernels._numba.simd.memory import get


class BoxTaps(NamedTuple):
    """These are the taps of a batch. A bin's pixels are on the map, rise, and do not repeat."""

    start: HostArray  # (boxes, PH + PW + 1): where each row bin and column bin starts, then the end
    pixel: HostArray
    weight: HostArray
    # (2, taps): how the weights change with the box's low and high edge
    derivatives: HostArray | None
    rows: int
    columns: int
    extents: HostArray


@inline
def taps_of(taps: BoxTaps, k: int, number: int) -> tuple[int, int]:
    """Return the range of taps of a row bin, or of column bin `number - taps.rows`."""
    at = k * (taps.rows + taps.columns + 1) + number
    return get(taps.start, at), get(taps.start, at + 1)
