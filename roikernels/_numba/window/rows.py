"""What the window kernels share: three spatial axes, rows as items of work, and a reduction."""

import math
from typing import NamedTuple

import numpy as np

from roikernels._core.device import DType, HostArray
from roikernels._core.geometry import WindowAxis
from roikernels._geometry import windows
from roikernels._numba.jit import inline, plain
from roikernels._numba.simd.maxima import greater
from roikernels._numba.simd.vectors import Vector

_taps_on_input = inline(windows.sliding_taps)

Axes = tuple[WindowAxis, WindowAxis, WindowAxis]
PerAxis = tuple[HostArray, HostArray, HostArray]
_OVERREACH = 32
UNIT = WindowAxis(1, 1, 1)
_ITEM_ELEMENTS = 2**14


@inline
def quotient(a: int, b: int) -> int:
    """Of numbers that are not negative. Some CPUs take 90 cycles to divide in 64 bits."""
    return a // b if (a | b) >> 32 else plain(np.uint32(a) // np.uint32(b))


@inline
def _split(a: int, b: int) -> tuple[int, int]:
    whole = quotient(a, b)
    return whole, a - whole * b


@inline
def taps_on_input(axis: WindowAxis, window: int) -> tuple[int, int]:
    if axis.kernel:
        return _taps_on_input(axis, window)
    first = quotient(window * axis.length, axis.outputs)
    return first, quotient((window + 1) * axis.length - 1, axis.outputs) + 1 - first


@inline
def windows_over(axis: WindowAxis, cell: int) -> tuple[int, int]:
    """As its namesake in `_geometry`, with a shift for the usual strides."""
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
    """One step of a mean's sum, or without `counts` of a maximum."""
    if counts is None:
        return greater(value, so_far)
    return so_far + value


@inline
def has_tap(axis: WindowAxis, window: int, cell: int) -> bool:
    """Whether a window whose extent covers a cell has a tap on it."""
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
    depth, height, width = (UNIT, UNIT, *outer, last)[-3:]
    return depth, height, width


def has_short_extent(wide: WindowAxis) -> bool:
    """Whether a line's padding costs no more than its cells."""
    return 0 < wide.kernel * wide.dilation <= 2 * wide.length + 32


def counts_of(axes: Axes, count_padding: bool, divisor: int, dtype: DType) -> PerAxis:
    """Each axis's factor of each window's divisor, then ones for a vector to overreach into."""
    deep, tall, wide = (np.ones(axis.outputs + _OVERREACH, dtype) for axis in axes)
    if divisor:
        wide.fill(divisor)
        return deep, tall, wide
    for axis, counts in zip(axes, (deep, tall, wide), strict=True):
        for first in range(0, axis.outputs, _ITEM_ELEMENTS):  # so that the scratch stays small
            stop = min(first + _ITEM_ELEMENTS, axis.outputs)
            counts[first:stop] = windows.divisors(axis, count_padding, np.arange(first, stop))
    return deep, tall, wide


class Strides(NamedTuple):
    """In elements, of an array whose rows are dense. Channels-first, each plane is a volume."""

    origin: int
    planes: int  # in an image, or 1 if all volumes are evenly spaced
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


class Rows(NamedTuple):
    """A written array as (volumes, depth, height, width, channels), cut into items.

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


def rows_of(size: int, sides: list[int], channels: int) -> Rows:
    depth, height, width = sides
    rows = min(max(_ITEM_ELEMENTS // (width * channels), 1), height)
    columns = min(max(_ITEM_ELEMENTS // channels, 1), width)
    return Rows(
        size // (math.prod(sides) * channels), depth, height, width, channels, rows, columns
    )


@inline
def item_of(plan: Rows, item: int) -> tuple[int, int, int, int, int, int, int]:
    """The volume, slice, top, bottom, left and right of an item, and where its memory ends."""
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
    volume, depth = _split(item, plan.depth) if plan.depth > 1 else (item, plain(0))
    return volume, depth, top, bottom, left, right, end
