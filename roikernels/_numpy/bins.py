"""Bins are grouped by how many rows and columns they tap, so each group is one dense array."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from roikernels._core.device import HostArray, Shape
from roikernels._geometry.ragged import equal_runs
from roikernels._geometry.taps import Taps
from roikernels._numpy.geometry import TapBatches
from roikernels._numpy.indexing import pieces


class BinGroup(NamedTuple):
    """These n bins have equally many taps, whose indices in `taps` are `down` and `across`."""

    box: HostArray
    image: HostArray
    number: HostArray  # i * PW + j
    down: HostArray  # (n, rows)
    across: HostArray  # (n, columns)
    taps: Taps


def bin_groups(batches: TapBatches, size: Shape, channels: int) -> Iterator[BinGroup]:
    """Yield every bin that has taps, in groups of bounded size."""
    height, width = size
    for box, image, taps in batches:
        starts = taps.start[:-1].reshape(len(box), -1)
        counts = np.diff(taps.start).reshape(len(box), -1)
        for some, lines in product(pieces(len(box), height * width), pieces(height, width)):
            # Sort by bin and then by box, so that neighbours in a group read the same planes.
            tall, wide = counts[some, lines].T[:, None], counts[some, height:].T
            keys = np.where((tall > 0) & (wide > 0), (tall << 32) + wide, 0).ravel()
            order = keys.argsort(kind="stable")
            for run in equal_runs(keys[order]):
                rows, columns = divmod(keys.item(order[run.start]), 2**32)
                for piece in pieces(run.stop - run.start if rows else 0, rows * columns * channels):
                    number, k = np.divmod(order[run][piece], some.stop - some.start)
                    k, number = k + some.start, number + lines.start * width
                    down = _counting_from(starts[k, number // width], rows)
                    across = _counting_from(starts[k, height + number % width], columns)
                    yield BinGroup(box[k], image[k], number, down, across, taps)


def _counting_from(firsts: HostArray, count: int) -> HostArray:
    if len(firsts) == 1:  # A lone bin may be very long, so allocate its indices only once.
        return np.arange(firsts[0], firsts[0] + count)[None]
    return firsts[:, None] + np.arange(count)


def row_bands(group: BinGroup, channels: int) -> Iterator[HostArray]:
    """Yield `group.down` in pieces, since a single bin can be as large as the map."""
    for band in pieces(group.down.shape[1], group.across.size * channels):
        yield group.down[:, band]


def by_bin(array: HostArray) -> HostArray:
    """View a dense (K, C, PH, PW) as (K, PH * PW, C)."""
    return array.reshape(*array.shape[:2], -1).transpose(0, 2, 1)
