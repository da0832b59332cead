"""These helpers serve the engines that gather and scatter by index."""

from collections.abc import Iterator

import numpy as np

from roikernels._core.device import HostArray, Shape
from roikernels._numpy import PIECE


def flat(array: HostArray) -> tuple[HostArray, Shape]:
    """Return a dense array in memory order, and its strides in elements."""
    return array.ravel("K"), tuple([step // array.itemsize for step in array.strides])


def pieces(count: int, elements_each: int) -> Iterator[slice]:
    """Cut `count` items into slices of about PIECE elements."""
    step = max(PIECE // max(elements_each, 1), 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def add_at(target: HostArray, addresses: HostArray, values: HostArray) -> None:
    """Add in order, to addresses that may repeat. `np.add.at` is quick only in this flat form."""
    np.add.at(target, addresses.ravel(), values.astype(target.dtype, copy=False).ravel())
