"""This module tracks which host memory stands for GPU memory."""

import weakref
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

# Repeated, it is NaN in every floating type and far out of range as an index.
POISON = 0x7FFD
_POISON_BYTES = POISON.to_bytes(2, "little")


class Extent(NamedTuple):
    """This holds the bytes that an array spans, and the address of its first element."""

    begin: int
    end: int
    writable: bool
    pointer: int
    indirect: tuple = ()  # the extents that its contents point into


_live = {}  # from a weak reference's id to the reference and its array's extent


def register(array, writable, indirect=()):
    """Let kernels reach `array` for as long as it lives."""
    begin, end = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    reference = weakref.ref(array, lambda dead, live=_live: live.pop(id(dead)))
    _live[id(reference)] = reference, Extent(begin, end, writable, array.ctypes.data, indirect)


def live_extents():
    return [extent for _, extent in _live.copy().values()]


def extents_at(pointer, extents):
    """Return the arrays that start at `pointer`, or failing that those that hold it."""
    starting = [extent for extent in extents if extent.pointer == pointer]
    return starting or [extent for extent in extents if extent.begin <= pointer < extent.end]


def extents_named_in(table):
    """Return the arrays whose addresses appear in a table that is about to be uploaded."""
    words = np.frombuffer(table.tobytes(), np.uint64, table.nbytes // 8)
    return tuple(e for e in live_extents() if ((words >= e.begin) & (words < e.end)).any())


def poisoned(shape, dtype, strides=None):
    """Return a dense array that is aligned as a GPU allocation is, with poison in and around it."""
    raw = np.full(prod(shape) * dtype.itemsize // 2 + 512, POISON, np.uint16)
    return np.ndarray(shape, dtype, raw, 256 + -raw.ctypes.data % 256, strides)


def holds_poison(array):
    """Return whether an element was never written, or was computed from one that was not."""
    if array.dtype == np.bool_:
        return bool((array.view(np.uint8) > 1).any())
    if array.dtype.kind in "iu" and array.itemsize < 4:
        return False  # data can hold the same bits
    pattern = int.from_bytes(_POISON_BYTES * (array.itemsize // 2), "little")
    return bool((array.view(f"u{array.itemsize}") == pattern).any())
