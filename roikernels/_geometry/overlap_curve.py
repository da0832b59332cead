"""What both CPU back ends do when a few far boxes leave the rest in one cell of the Z curve.

A tree cannot tell the boxes of a cell apart, so each would be tested against all the others.
"""

import numpy as np

from roikernels._core.device import HostArray

BUNCH = 512  # boxes in one cell, which cost about as much to search as to sort again


def is_bunched(cells: HostArray) -> bool:
    """From the cell of one box in every BUNCH along the curve."""
    return bool(np.count_nonzero(cells[1:] == cells[:-1]))


def evened(centres: HostArray) -> HostArray:
    """Along one axis, places in the same order that are evenly spread."""
    places: HostArray = np.sort(centres).searchsorted(centres)
    return places
