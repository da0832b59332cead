"""The orders in which both CPU back ends take the boxes that they suppress."""

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.types import FLOAT32

_FEW = 512  # up to here the stable sort is quicker than the vectorised one and a look for ties
_LABELS = 2**20


def by_falling_score(scores: HostArray) -> HostArray:
    """Indices, the lower first among equal scores."""
    if scores.dtype.kind in "biu":
        keys = ~scores
    else:
        keys = -(scores if scores.itemsize >= 4 else scores.astype(FLOAT32))
    if len(keys) <= _FEW:
        return keys.argsort(kind="stable")
    order = keys.argsort()
    ordered = keys[order]
    rises = ordered[1:] != ordered[:-1]
    if not rises.all():
        order[1:] |= rises.cumsum() << 32
        order.sort()
        order &= 2**32 - 1
    return order


def labels_of(groups: HostArray | None, count: int) -> tuple[HostArray, int]:
    """Each group as an int32 from 0 up, and the bits that those take."""
    if groups is None:
        return np.zeros(count, np.int32), 0
    if groups.dtype.kind in "iu":
        least, most = groups.item(groups.argmin()), groups.item(groups.argmax())
        if most - least < _LABELS and abs(least) < 2**30:
            return groups.astype(np.int32) - least, (most - least).bit_length()
    values, labels = np.unique(groups, return_inverse=True)
    return labels.astype(np.int32), len(values).bit_length()
