"""These kernels transpose between the two memory orders, or cast to and from float32.

The arrays are (N, C, pixels) and (N, pixels, C). A thread owns a tile of one image's matrix, or
for a cast a run of elements.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from roikernels._core.device import DType, HostArray, Shape
from roikernels._core.layout import channels_to_back, dense_strides, is_dense
from roikernels._core.types import FLOAT32
from roikernels._numba.jit import as_int64, kernel, routine
from roikernels._numba.simd.memory import (
    BLOCK,
    copy_element,
    fetch,
    flat,
    prefetch,
    store,
    transpose_block,
)
from roikernels._numba.simd.vectors import Lanes, lanes_of, zeros
from roikernels._numba.threads import run_shared

_TILE = 128  # A work item has this many rows and columns. Two such tiles fit the L2 cache.
_SMALL = 2**15  # NumPy copies this many elements in less time than a kernel takes to load.
_CAST = 1024
AHEAD = 64  # Prefetching this many elements ahead covers the wait for memory.


@routine
def transpose(
    source: HostArray,
    at: int,
    step: int,
    target: HostArray,
    to: int,
    to_step: int,
    rows: int,
    columns: int,
    ahead: int,
) -> None:
    """Set target[to + column * to_step + row] = source[at + row * step + column].

    Unless `ahead` is 0, prefetch the source that many elements ahead.
    """
    if rows < BLOCK or columns < BLOCK:
        for row in range(rows):
            for column in range(columns):
                copy_element(source, at + row * step + column, target, to + column * to_step + row)
        return
    # Go along the longer side, to keep few streams open. The last blocks overlap others.
    is_wide = columns >= rows
    across, along = (rows, columns) if is_wide else (columns, rows)
    for outer in range(0, across, BLOCK):
        for inner in range(0, along, BLOCK):
            a, b = min(outer, across - BLOCK), min(inner, along - BLOCK)
            row, column = (a, b) if is_wide else (b, a)
            start, end = at + row * step + column, to + column * to_step + row
            if ahead and is_wide and not inner & BLOCK:
                for n in range(BLOCK):
                    prefetch(source, start + n * step + ahead)
            transpose_block(source, start, step, target, end, to_step)


@kernel
def _transpose_matrices(
    first: int, stop: int, source: HostArray, target: HostArray, rows: int, columns: int
) -> None:
    down, across = -(-rows // _TILE), -(-columns // _TILE)
    for item in range(first, stop):
        matrix = item // (down * across) * rows * columns
        row, column = item // across % down * _TILE, item % across * _TILE
        at, to = matrix + row * columns + column, matrix + column * rows + row
        height, width = min(rows - row, _TILE), min(columns - column, _TILE)
        transpose(source, at, columns, target, to, rows, height, width, as_int64(AHEAD))


@kernel
def _cast(first: int, stop: int, source: HostArray, target: HostArray, lanes: Lanes) -> None:
    for at in range(first * _CAST, min(stop * _CAST, source.size), len(lanes)):
        store(target, at, fetch(source, at, 1, zeros(lanes)), source.size - at)


def _is_dense(array: HostArray, channels_last: bool) -> bool:
    is_plain = array.flags.aligned and array.dtype.isnative
    return is_plain and is_dense(array.shape, array.strides, array.itemsize, channels_last)


def copy(source: HostArray, target: HostArray) -> None:
    """Copy and cast from any strides and type to a dense array."""
    for last in (False, True) if source.size > _SMALL and source.ndim > 2 else ():
        if not _is_dense(source, last):
            continue
        names = {source.dtype.name, target.dtype.name}
        if names in ({"float32", "float16"}, {"float32", "bfloat16"}) and _is_dense(target, last):
            arguments = flat(source), flat(target), lanes_of(FLOAT32, 16)
            return run_shared(_cast, -(-source.size // _CAST), 2 * source.size, *arguments)
        if len(names) == 1 and _is_dense(target, not last):
            channels, pixels = source.shape[1], source[0, 0].size
            rows, columns = (pixels, channels) if last else (channels, pixels)
            items = len(source) * -(-rows // _TILE) * -(-columns // _TILE)
            arguments = flat(source), flat(target), rows, columns  # type: ignore[assignment]
            return run_shared(_transpose_matrices, items, 2 * source.size, *arguments)
    return _copy_by_numpy(source, target)


def _copy_by_numpy(source: HostArray, target: HostArray) -> None:
    """Copy with NumPy, a whole pixel at a time if it has few channels, which is faster."""
    is_alike = source.ndim > 2 and source.dtype == target.dtype and 1 < source.shape[1] < BLOCK
    if is_alike and source.strides[1] == target.strides[1] == source.itemsize:
        axes, pixel = channels_to_back(source.ndim), f"V{source.shape[1] * source.itemsize}"
        source, target = (array.transpose(axes).view(pixel) for array in (source, target))
    np.copyto(target, source, "unsafe")


def empty_in_order(shape: Shape, dtype: DType, channels_last: bool) -> HostArray:
    return np.ndarray(shape, dtype, strides=dense_strides(shape, dtype.itemsize, channels_last))


def in_order(source: HostArray, channels_last: bool) -> HostArray:
    """Return a dense array in the given memory order, copied if need be."""
    if _is_dense(source, channels_last):
        return source
    target = empty_in_order(source.shape, source.dtype, channels_last)
    copy(source, target)
    return target


@contextmanager
def written_in_order(target: HostArray, channels_last: bool) -> Iterator[HostArray]:
    """Lend an array in the given memory order, whose contents end up in `target`."""
    lent = target
    if not _is_dense(target, channels_last):
        lent = empty_in_order(target.shape, target.dtype, channels_last)
    yield lent
    if lent is not target:
        copy(lent, target)
