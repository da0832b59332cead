"""The window kernels share three spatial axes, blocks of rows as work items, and a reduction."""

import math
from typing import NamedTuple

import numpy as np

from roikernels._core.device import DType, HostArray
from roikernels._core.geometry import WindowAxis
from roikernels._geometry import windows
from roikernels._numba.jit import as_int64, inline, kernel
from roikernels._numba.simd.maxima import greater
from roikernels._numba.simd.vectors import Vector

_taps_on_input = inline(windows.sliding_taps)

Axes = tuple[WindowAxis, WindowAxis, WindowAxis]
PerAxis = tuple[HostArray, HostArray, HostArray]
AHEAD = 2048  # Prefetching this many elements ahead keeps memory busy.
_OVERREACH = 32
UNIT = WindowAxis(1, 1, 1)
_ITEM_ELEMENTS = 2**14


@inline
def quotient(a: int, b: int) -> int:
    """Divide numbers that are not negative, in 32 bits if they fit, which is far quicker."""
    return a // b if (a | b) >> 32 else as_int64(np.uint32(a) // np.uint32(b))


@inline
def _split(a: int, b: int) -> tuple[int, int]:
    whole = quotient(a, b)
    return whole, a - whole * b


@inline
def taps_on_input(axis: WindowAxis, window: int) -> tuple[int, int]:
    """Return a window's first input cell and its number of cells."""
    if axis.kernel:
        return _taps_on_input(axis, window)
    first = quotient(window * axis.length, axis.outputs)
    return first, quotient((window + 1) * axis.length - 1, axis.outputs) + 1 - first


@inline
def windows_over(axis: WindowAxis, cell: int) -> tuple[int, int]:
    """Return the first window over a cell and how many there are, dividing as little as it can."""
    if not axis.kernel:
        first = quotient(cell * axis.outputs, axis.length)
        return first, quotient((cell + 1) * axis.outputs - 1, axis.length) + 1 - first
    last = cell + axis.before
    first = max(last - (axis.kernel - 1) * axis.dilation + axis.stride - 1, 0)
    if axis.stride > 2:
        first, last = quotient(first, axis.stride), quotient(last, axis.stride)
    else:
        first, last = first >> axis.stride - 1, last >> axis.stride - 1
    return first, max(min(last + 1, axis.outputs) - first, 0)


@inline
def combine(so_far: Vector, value: Vector, counts: PerAxis | None) -> Vector:
    """Add a value to a mean's sum, or without `counts` take the maximum."""
    if counts is None:
        return greater(value, so_far)
    return so_far + value


@inline
def has_tap(axis: WindowAxis, window: int, cell: int) -> bool:
    """Say whether a window whose extent covers a cell has a tap on it."""
    return axis.dilation == 1 or (cell + axis.before - window * axis.stride) % axis.dilation == 0


def three_axes(axes: tuple[WindowAxis, ...]) -> Axes:
    """Fold trailing whole axes into longer rows, then pad to three axes."""
    *outer, last = axes
    while outer and windows.is_whole(last):
        n, outputs, kernel, stride, before, after, dilation = outer[-1]
        if not kernel or dilation > 1:
            break
        outer.pop()
        scaled = [size * last.length for size in (kernel, stride, before, after)]
        last = WindowAxis(n * last.length, outputs, *scaled)
    deep, tall, wide = (UNIT, UNIT, *outer, last)[-3:]
    return deep, tall, wide


def has_short_extent(wide: WindowAxis) -> bool:
    """Say whether the windows slide, and pad a row by no more than about twice its length."""
    return 0 < wide.kernel * wide.dilation <= 2 * wide.length + 32


@kernel
def _count_taps(axes: Axes, count_padding: bool, counts: PerAxis) -> None:
    for number in range(3):
        length, outputs, size, stride, before, after, dilation = axes[number]
        if count_padding and size:
            length, before = length + before + after, as_int64(0)
        axis = WindowAxis(length, outputs, size, stride, before, after, dilation)
        for window in range(len(counts[number])):
            counts[number][window] = taps_on_input(axis, window)[1] if window < outputs else 1


def counts_of(axes: Axes, count_padding: bool, divisor: int, dtype: DType) -> PerAxis:
    """Return each axis's factor of each window's divisor, padded for vector loads."""
    deep, tall, wide = counts = tuple([np.empty(axis.outputs + _OVERREACH, dtype) for axis in axes])
    if divisor:
        for along, factor in zip(counts, (1, 1, divisor), strict=True):
            along.fill(factor)
    else:
        _count_taps(axes, count_padding, (deep, tall, wide))
    return deep, tall, wide


class Strides(NamedTuple):
    """These strides count elements. Rows are dense. With channels first, each plane is a volume."""

    origin: int
    planes: int  # An image has this many planes, or 1 if all volumes are evenly spaced.
    image: int
    plane: int
    slice: int
    row: int


@inline
def volume_start(strides: Strides, volume: int) -> int:
    if strides.planes == 1:
        return strides.origin + volume * strides.image
    image, plane = _split(volume, strides.planes)
    return strides.origin + image * strides.image + plane * strides.plane


class Blocks(NamedTuple):
    """This cuts a written array, (volumes, depth, height, width, channels), into work items.

    An item is `rows` rows and `columns` columns of one slice.
    """

    volumes: int
    depth: int
    height: int
    width: int
    channels: int
    rows: int
    columns: int

    @property
    def items(self) -> int:
        blocks = -(-self.height // self.rows) * -(-self.width // self.columns)
        return self.volumes * self.depth * blocks


def blocks_of(size: int, sides: list[int], channels: int) -> Blocks:
    depth, height, across = sides
    rows = min(max(_ITEM_ELEMENTS // (across * channels), 1), height)
    columns = min(max(_ITEM_ELEMENTS // channels, 1), across)
    return Blocks(
        size // (math.prod(sides) * channels), depth, height, across, channels, rows, columns
    )


@inline
def item_of(plan: Blocks, item: int) -> tuple[int, int, int, int, int, int, int]:
    """Return an item's volume, slice, top, bottom, left and right, and where its memory ends."""
    top, bottom, left, right = 0, plan.height, 0, plan.width
    if plan.columns < plan.width:
        item, block = _split(item, quotient(plan.width - 1, plan.columns) + 1)
        left = block * plan.columns
        right = min(left + plan.columns, right)
    if plan.rows < plan.height:
        item, block = _split(item, quotient(plan.height - 1, plan.rows) + 1)
        top = block * plan.rows
        bottom = min(top + plan.rows, bottom)
    end = ((item * plan.height + bottom - 1) * plan.width + right) * plan.channels
    volume, depth = _split(item, plan.depth) if plan.depth > 1 else (item, as_int64(0))
    return volume, depth, top, bottom, left, right, end
