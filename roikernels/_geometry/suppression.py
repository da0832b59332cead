"""Both CPU back ends order the boxes of a suppression by score, by group and by position."""

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.types import FLOAT32

_FEW = 512  # Up to here the stable sort is quicker than packing the keys for the vectorised one.
_LABELS = 2**20
BUNCH = 512  # This many boxes in one cell cost about as much to search as to sort again.


def by_falling_score(scores: HostArray) -> HostArray:
    """Return the indices from the highest score down, the lower index first among equals."""
    if scores.dtype.kind in "biu":
        keys = ~scores
    else:
        keys = -(scores if scores.itemsize >= 4 else scores.astype(FLOAT32))
    if len(keys) <= _FEW:
        return keys.argsort(kind="stable")
    # Each key becomes an integer of 32 bits in the same order, and its index fills the other half.
    if keys.dtype == FLOAT32:
        bits = keys.view(np.int32)
        packed = ((bits & 2**31 - 1) * (bits >> 31 | 1)).astype(np.int64)  # Both zeros give 0.
    else:
        packed = np.unique(keys, return_inverse=True)[1].astype(np.int64)
    packed <<= 32
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= 2**32 - 1
    return packed


def labels_of(groups: HostArray | None, count: int) -> tuple[HostArray, int]:
    """Number the groups from 0 up as int32, and also return how many bits those labels take."""
    if groups is None:
        return np.zeros(count, np.int32), 0
    if groups.dtype.kind in "iu":
        least, most = groups.item(groups.argmin()), groups.item(groups.argmax())
        if most - least < _LABELS and abs(least) < 2**30:
            return groups.astype(np.int32) - least, (most - least).bit_length()
    values, labels = np.unique(groups, return_inverse=True)
    return labels.astype(np.int32), len(values).bit_length()


def is_bunched(cells: HostArray) -> bool:
    """Say whether BUNCH boxes share a cell, given the cell of every BUNCH-th box along the Z curve.

    A few far boxes can leave all the rest in one cell. The search tree cannot tell those apart.
    """
    return bool(np.count_nonzero(cells[1:] == cells[:-1]))


def evened(centres: HostArray) -> HostArray:
    """Return the rank of each centre along one axis, which spreads bunched boxes evenly."""
    ranks: HostArray = np.sort(centres).searchsorted(centres)
    return ranks
