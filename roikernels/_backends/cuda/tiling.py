"""The Python side of tile.cuh, and what the tiled backward kernels share."""

import ctypes

from roikernels._backends.cuda import tuning_warp as tuning
from roikernels._backends.cuda.launching import Divisor, ceil_div, divisor
from roikernels._device import Shape
from roikernels._operators import Size


class Tiling(ctypes.Structure):
    _fields_ = (
        ("across", Divisor),
        ("down", Divisor),
        ("chunks", Divisor),
        ("count", ctypes.c_int64),
    )


def tiling(shape: Shape, tile: Size, chunk: int) -> Tiling:
    """Cover a map with tiles of (width, height) pixels and `chunk` channels."""
    images, channels, height, width = shape
    across, down = ceil_div(width, tile[0]), ceil_div(height, tile[1])
    chunks = ceil_div(channels, chunk)
    return Tiling(divisor(across), divisor(down), divisor(chunks), images * chunks * down * across)


def has_long_sums(shape: Shape, boxes: int, terms_per_box: int) -> bool:
    """Whether so many terms can fall on one pixel that a float32 total would drift."""
    images, _, height, width = shape
    return (
        max(boxes, terms_per_box) > tuning.LONG_SUM
        or boxes * terms_per_box > tuning.LONG_AVERAGE_SUM * images * height * width
    )
