"""This engine pools one axis at a time, since maxima and sums over a window are separable."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from roikernels._core.device import DType, HostArray
from roikernels._core.geometry import Window
from roikernels._core.types import FLOAT64, LONG_SUM, quietly, sum_type
from roikernels._geometry.ragged import equal_runs
from roikernels._geometry.windows import divisors, is_whole, most_taps, taps_on_input, windows_over
from roikernels._numpy.indexing import add_at, flat, pieces
from roikernels._numpy.tiling import Side, Tile, size, tiles

_SHORT_KERNEL = 16  # Up to here, a pass for each tap beats gathering the windows.


def _along(dimension: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * dimension + (index,)


def _resized(like: HostArray, dimension: int, length: int, dtype: DType) -> HostArray:
    shape = (*like.shape[:dimension], length, *like.shape[dimension + 1 :])
    return np.empty_like(like, dtype, shape=shape)


def _gathered(
    x: HostArray, dimension: int, first: HostArray, count: HostArray, step: int
) -> Iterator[tuple[HostArray, HostArray]]:
    """Yield the numbers of ranges that are equally long, and their cells along a new axis."""
    order = count.argsort(kind="stable")
    for run in equal_runs(count[order]):
        alike, taps = order[run], count.item(order[run.start])
        for some in pieces(len(alike), x.size // x.shape[dimension] * taps):
            starts = first[alike[some]]
            if len(starts) == 1:  # Take a view, since one window can be the whole input.
                cells = x[_along(dimension, slice(starts[0], starts[0] + taps * step, step))]
                yield alike[some], np.expand_dims(cells, dimension)
            else:
                yield alike[some], x[_along(dimension, starts[:, None] + np.arange(taps) * step)]


def _windows(x: HostArray, side: Side) -> Iterator[tuple[Any, HostArray]]:
    first, count = taps_on_input(side.axis, side.numbers())
    return _gathered(x, side.dimension, first - side.cells.start, count, side.axis.dilation)


def _by_doubling(combine: np.ufunc, empty: float, x: HostArray, side: Side, out: HostArray) -> None:
    """Build long, overlapping windows from spans of 1, 2, 4 ... taps."""
    axis, dimension, step = side.axis, side.dimension, side.axis.dilation
    reach = (size(side.windows) - 1) * axis.stride + 1
    spans = _resized(x, dimension, reach + (axis.kernel - 1) * step, out.dtype)
    before = side.cells.start + axis.before - side.windows.start * axis.stride
    cells = min(size(side.cells), spans.shape[dimension] - before)
    spans.fill(empty)
    spans[_along(dimension, slice(before, before + cells))] = x[_along(dimension, slice(cells))]
    out.fill(empty)
    at = 0
    for bit in range(axis.kernel.bit_length()):
        if bit:
            near, far = (_along(dimension, part) for part in (slice(-step), slice(step, None)))
            spans, step = combine(spans[near], spans[far]), 2 * step
        if axis.kernel >> bit & 1:
            combine(out, spans[_along(dimension, slice(at, at + reach, axis.stride))], out=out)
            at += step


def _reduce(combine: np.ufunc, empty: float, x: HostArray, side: Side, dtype: DType) -> HostArray:
    """Reduce `x` over the windows along one side of a tile."""
    dimension = side.dimension
    out = _resized(x, dimension, size(side.windows), dtype)
    kernel, span = side.axis.kernel, side.axis.kernel * side.axis.dilation
    overlap = min(kernel // side.axis.stride, size(side.windows))
    if overlap > kernel.bit_length() + 4 and span <= 2 * side.axis.length:
        _by_doubling(combine, empty, x, side, out)
        return out
    if not 0 < kernel <= _SHORT_KERNEL:
        for numbers, cells in _windows(x, side):
            out[_along(dimension, numbers)] = combine.reduce(cells, dimension + 1, dtype.type)
        return out
    # Make a pass for each tap. Two taps that every window has share the first pass.
    taps = [(out[_along(dimension, w)], x[_along(dimension, c)]) for w, c in side.tap_slices()]
    taps.sort(key=lambda tap: -tap[0].size)
    if len(taps) > 1 and taps[1][0].size == out.size:
        combine(taps.pop(0)[1], taps.pop(0)[1], out=out, dtype=dtype.type)
    else:
        out.fill(empty)
    for results, cells in taps:
        combine(results, cells, out=results)
    return out


def _maximum(x: HostArray, side: Side) -> HostArray:
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else x.dtype.kind != "b" and -np.inf
    return _reduce(np.maximum, lowest, x, side, x.dtype)


def _winners(x: HostArray, best: HostArray, side: Side) -> HostArray:
    """Return the first cell along one side of the tile that holds each window's maximum."""
    cell, dimension = np.zeros_like(best, np.int64), side.dimension
    column = -1, *[1] * (x.ndim - dimension - 1)
    if 0 < side.axis.kernel <= _SHORT_KERNEL:
        numbers = np.arange(size(side.cells)).reshape(column)
        for windows, cells in reversed(list(side.tap_slices())):
            values, within = x[_along(dimension, cells)], _along(dimension, windows)
            wins = (values == best[within]) | (values != values)
            cell[within] += wins * (numbers[cells] - cell[within])
        return cell
    for some, taps in _windows(x, side):
        cell[_along(dimension, some)] = taps.argmax(axis=dimension + 1) * side.axis.dilation
    cell += taps_on_input(side.axis, side.numbers())[0].reshape(column) - side.cells.start
    return cell


def _search(x: HostArray, tile: Tile) -> tuple[HostArray, Any]:
    """Return maxima and their indices. The last axis goes first, so ties go by row-major order."""
    argmax, step = None, 1
    for side in reversed(tile):
        best = _maximum(x, side)
        cell = _winners(x, best, side)
        later = 0 if argmax is None else np.take_along_axis(argmax, cell, side.dimension)
        cell += side.cells.start
        x, argmax, step = best, cell * step + later, step * side.axis.length
    return x, argmax


def _counts(window: Window, tile: Tile, dtype: DType) -> HostArray:
    """Return the divisor of each window of a tile."""
    counts = np.array(window.divisor or 1, dtype)
    for side in () if window.divisor else tile:
        along = divisors(side.axis, window.count_padding, side.numbers())
        counts = np.multiply.outer(counts, along.astype(dtype))
    return counts


@quietly
def forward(
    window: Window, x: HostArray, out: HostArray, indices: HostArray | None, channels_last: bool
) -> None:
    plane = math.prod(x.shape[2:])
    is_short_mean = not window.maximum and plane <= LONG_SUM and x.dtype == sum_type(x.dtype)
    if is_short_mean and all(map(is_whole, window.axes)):  # BLAS sums short rows far faster.
        planes = x.reshape(len(x), -1, plane) if channels_last else x.reshape(-1, plane)
        out[...] = (planes @ np.ones(plane, x.dtype)).reshape(out.shape) / (window.divisor or plane)
        return
    for tile, blocks in tiles(window.axes, x.shape, channels_last):
        cells, windows = [side.cells for side in tile], [side.windows for side in tile]
        if not window.maximum:
            dtype = FLOAT64 if sum(map(most_taps, window.axes)) > LONG_SUM else sum_type(x.dtype)
            counts = _counts(window, tile, dtype)
        for block in blocks:
            values = x[*block, *cells]
            if not window.maximum:
                for side in tile:
                    values = _reduce(np.add, 0, values, side, dtype)
                values /= counts
            elif indices is not None:
                values, indices[*block, *windows] = _search(values, tile)
            else:
                values = reduce(_maximum, tile, values)
            out[*block, *windows] = values


def _spread(grad: HostArray, side: Side) -> HostArray:
    """Add each window's gradient to its cells, along one side of a tile."""
    axis, dimension = side.axis, side.dimension
    out = _resized(grad, dimension, size(side.cells), grad.dtype)
    if 0 < axis.kernel <= _SHORT_KERNEL or axis.dilation > 1:
        out.fill(0)
        for windows, cells in side.tap_slices():
            out[_along(dimension, cells)] += grad[_along(dimension, windows)]
    else:
        first, count = windows_over(axis, np.arange(side.cells.start, side.cells.stop))
        for numbers, taps in _gathered(grad, dimension, first - side.windows.start, count, 1):
            out[_along(dimension, numbers)] = taps.sum(axis=dimension + 1)
    return out


def _mean_backward(window: Window, grad: HostArray, grad_x: HostArray, channels_last: bool) -> None:
    if all(map(is_whole, window.axes)):
        grad_x[...] = grad.astype(grad_x.dtype) / (window.divisor or math.prod(grad_x.shape[2:]))
        return
    for tile, blocks in tiles(window.axes, grad.shape, channels_last, by_cells=True):
        cells, windows = [side.cells for side in tile], [side.windows for side in tile]
        counts = _counts(window, tile, grad_x.dtype)
        for block in blocks:
            values = grad[*block, *windows].astype(grad_x.dtype)
            values /= counts
            grad_x[*block, *cells] = reduce(_spread, reversed(tile), values)


@quietly
def backward(
    window: Window,
    grad: HostArray,
    indices: HostArray | None,
    grad_x: HostArray,
    dtype: DType,
    channels_last: bool,
) -> None:
    if grad_x.dtype != dtype:
        backward(window, grad, indices, sums := np.empty_like(grad_x, dtype), dtype, channels_last)
        return np.copyto(grad_x, sums, "unsafe")
    if indices is None:
        return _mean_backward(window, grad, grad_x, channels_last)
    if indices.view(np.uint64).max() >= math.prod(grad_x.shape[2:]):
        raise IndexError
    grad_x.fill(0)
    memory, (per_image, per_channel, *_) = flat(grad_x)
    planes = np.add.outer(np.arange(len(grad)) * per_image, np.arange(grad.shape[1]) * per_channel)
    planes = planes.reshape(*planes.shape, *[1] * len(window.axes))
    order = (0, *range(2, grad.ndim), 1) if channels_last else range(grad.ndim)
    for tile, blocks in tiles(window.axes, grad.shape, channels_last):
        for block in blocks:
            some = *block, *[side.windows for side in tile]
            addresses = indices[some] * (grad.shape[1] if channels_last else 1) + planes[block]
            add_at(memory, addresses.transpose(order), grad[some].transpose(order))
