"""Window pooling is cut into tiles whose scratch stays small, however large one plane is."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from roikernels._core.device import HostArray, Shape
from roikernels._core.geometry import WindowAxis
from roikernels._geometry.windows import taps_on_input, windows_over
from roikernels._numpy.indexing import pieces

_TILE_ELEMENTS = 2**19  # Finding maxima takes about 50 bytes for each.


class Side(NamedTuple):
    """A tile's side is some windows along one axis, and the input cells that they read."""

    axis: WindowAxis
    dimension: int
    windows: slice
    cells: slice

    def numbers(self) -> HostArray:
        return np.arange(self.windows.start, self.windows.stop)

    def tap_slices(self) -> Iterator[tuple[slice, slice]]:
        """For each tap, yield the windows in which it falls on the tile, and its cells."""
        axis, _, windows, cells = self
        for tap in range(axis.kernel):
            shift = windows.start * axis.stride + tap * axis.dilation - axis.before - cells.start
            first = max(-(shift // axis.stride), 0)
            stop = min((size(cells) - 1 - shift) // axis.stride + 1, size(windows))
            if first < stop:
                ends = first * axis.stride + shift, (stop - 1) * axis.stride + shift + 1
                yield slice(first, stop), slice(*ends, axis.stride)


Tile = tuple[Side, ...]


def size(part: slice) -> int:
    return int(part.stop - part.start)


def _by_windows(axis: WindowAxis, dimension: int, step: int) -> Iterator[Side]:
    for first in range(0, axis.outputs, step):
        last = min(first + step, axis.outputs) - 1
        if axis.kernel:
            start = max(first * axis.stride - axis.before, 0)
            stop = min(last * axis.stride - axis.before + axis.kernel * axis.dilation, axis.length)
        else:
            start, stop = taps_on_input(axis, first)[0], sum(taps_on_input(axis, last))
        yield Side(axis, dimension, slice(first, last + 1), slice(start, stop))


def _by_cells(axis: WindowAxis, dimension: int, step: int) -> Iterator[Side]:
    step = -(-step * axis.length // axis.outputs)
    for first in range(0, axis.length, step):
        last = min(first + step, axis.length) - 1
        # A side needs at least one window.
        start = int(min(windows_over(axis, first)[0], axis.outputs - 1))
        stop = int(min(max(sum(windows_over(axis, last)), start + 1), axis.outputs))
        yield Side(axis, dimension, slice(start, stop), slice(first, last + 1))


def _sides(axes: tuple[WindowAxis, ...], channels: int, by_cells: bool) -> list[list[Side]]:
    sides, elements = [], channels * math.prod(max(a.length, a.outputs) for a in axes)
    for dimension, axis in enumerate(axes, 2):
        # With fewer windows, tiles would be mostly overlap.
        least = max(axis.kernel * axis.dilation // axis.stride, 1)
        step = min(max(axis.outputs * _TILE_ELEMENTS // elements, least), axis.outputs)
        elements = -(-elements * step // axis.outputs)
        sides.append(list((_by_cells if by_cells else _by_windows)(axis, dimension, step)))
    return sides


def tiles(
    axes: tuple[WindowAxis, ...], shape: Shape, channels_last: bool, by_cells: bool = False
) -> Iterator[tuple[Tile, list[tuple[slice, slice]]]]:
    """Yield tiles, each with its blocks of images and channels.

    The tiles share no window, or with `by_cells` no cell. A block has as many planes as stay in
    cache between the passes.
    """
    for tile in product(*_sides(axes, shape[1] if channels_last else 1, by_cells)):
        plane = math.prod([max(size(side.cells), size(side.windows)) for side in tile])
        channels = pieces(shape[1], plane // 16 if channels_last else plane)
        yield tile, list(product(pieces(shape[0], plane * shape[1]), channels))
