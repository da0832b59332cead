"""Bins grouped by how many rows and columns they tap, so that each group is one dense array."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from roikernels._core.device import HostArray, Shape
from roikernels._geometry.batches import TapBatches
from roikernels._geometry.ragged import equal_runs
from roikernels._geometry.taps import Taps
from roikernels._numpy.indexing import pieces


class BinGroup(NamedTuple):
    """Some bins with taps. The first three are (n,); `down` and `across` number their taps."""

    box: HostArray
    image: HostArray
    number: HostArray  # i * PW + j
    down: HostArray  # (n, rows)
    across: HostArray  # (n, columns)
    taps: Taps


def bin_groups(batches: TapBatches, size: Shape, channels: int) -> Iterator[BinGroup]:
    height, width = size
    for box, image, taps in batches:
        starts = taps.start[:-1].reshape(len(box), -1)
        counts = np.diff(taps.start).reshape(len(box), -1)
        for some, lines in product(pieces(len(box), height * width), pieces(height, width)):
            # Bin before box, so that neighbours in a group read the same planes.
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
    if len(firsts) == 1:  # a lone bin may be too long to number twice
        return np.arange(firsts[0], firsts[0] + count)[None]
    return firsts[:, None] + np.arange(count)


def row_bands(group: BinGroup, channels: int) -> Iterator[HostArray]:
    """`group.down` in pieces, for a single bin can be as large as the map."""
    for band in pieces(group.down.shape[1], group.across.size * channels):
        yield group.down[:, band]


def by_bin(array: HostArray) -> HostArray:
    """A dense (K, C, PH, PW) as (K, PH * PW, C)."""
    return array.reshape(*array.shape[:2], -1).transpose(0, 2, 1)
