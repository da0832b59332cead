"""Taps as kernels take them."""

from typing import NamedTuple

from roikernels._core.device import HostArray
from roikernels._numba.jit import inline
from roikernels._numba.simd.memory import get


class BoxTaps(NamedTuple):
    """A bin's pixels are on the map, rise, and do not repeat."""

    start: HostArray  # (boxes, PH + PW + 1): of each row bin, each column bin, and their end
    pixel: HostArray
    weight: HostArray
    derivatives: HostArray | None  # (2, taps): of the weights, in the box's low and high edge
    rows: int
    columns: int
    extents: HostArray


@inline
def taps_of(taps: BoxTaps, k: int, number: int) -> tuple[int, int]:
    """The range of taps of a row bin, or of a column bin if `taps.rows` is added to its number."""
    at = k * (taps.rows + taps.columns + 1) + number
    return get(taps.start, at), get(taps.start, at + 1)
