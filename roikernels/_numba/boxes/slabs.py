"""What the RoI engines see of an array: a slab of some channels, which vectors run across."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from roikernels._core.device import DType, HostArray, Shape
from roikernels._core.layout import is_dense
from roikernels._core.types import FLOAT64, LONG_SUM, sum_type
from roikernels._numba.jit import inline, kernel, plain
from roikernels._numba.simd.memory import (
    LINE,
    flat,
    get,
    origin_of,
    prefetch,
    spanned,
    store,
)
from roikernels._numba.simd.vectors import Vector, width

# The columns of a geometry's `extents`: half-open ranges that hold the pixels that a box reads, how
# many reads it makes, and the terms in its longest sum.
TOP, BOTTOM, LEFT, RIGHT, READS, LONGEST, COLUMNS = range(7)
VECTOR_CHANNELS = 8  # fewer do not repay being transposed into lanes
BinRange = tuple[int, int, int, int]  # top, bottom, left, right


class Slab(NamedTuple):
    """Channel c of pixel (y, x) is at base + (y & row_mask) * row + x * pixel + c * lane.

    If it holds every bin's own planes, those of the next bin are `bin` further on.
    """

    data: HostArray
    base: int
    bin: int
    row_mask: int  # wraps the rows of a ring; -1 otherwise
    row: int
    pixel: int
    lane: int
    channels: int


class Crop(NamedTuple):
    """Some of a box's bins. Channel c of bin (i, j) is at base + (i * PW + j) * bin + c * lane."""

    data: HostArray
    base: int
    bin: int
    lane: int
    end: int  # up to here a store may overreach, because what follows is written later
    top: int
    bottom: int
    left: int
    right: int
    columns: int  # PW
    crops: HostArray
    wanted: int  # where the planes start in `crops` that a buffer is next copied to or from, or -1


class Maps(NamedTuple):
    """An (N, channels * groups, H, W) with any strides. With several groups, each serves a bin."""

    data: HostArray
    origin: int
    per_image: int
    per_group: int
    per_channel: int
    per_row: int
    per_pixel: int
    height: int
    width: int
    channels: int
    groups: int

    def interleaved_step(self) -> int:
        """The elements in a picture's pixel, if its channels are side by side. Else 1."""
        is_interleaved = abs(self.per_channel) == 1 and 1 < self.channels <= self.per_pixel <= 4
        return self.per_pixel if is_interleaved else 1


class Summary(NamedTuple):
    """Of the extents of a batch."""

    reads: float
    area: float
    rows: float
    tallest: int
    widest: int
    longest: int

    def sum_type(self, features: DType) -> DType:
        return FLOAT64 if self.longest > LONG_SUM else sum_type(features)


class Crops(NamedTuple):
    """A dense (K, C, PH, PW), and the row in it of each box of a batch."""

    data: HostArray
    box: HostArray
    channels_last: bool
    rows: int
    columns: int


def has_channels_innermost(array: HostArray) -> bool:
    """Of a dense array. That holds in either order if there is one pixel or one channel."""
    return array.transpose(0, 2, 3, 1).flags.c_contiguous


def maps_of(x: HostArray, channels: int) -> Maps:
    memory, facts = _layout(x.shape, x.strides, x.itemsize, channels)
    return Maps(memory(x), *facts)


@lru_cache(maxsize=64)
def _layout(
    shape: Shape, strides: Shape, itemsize: int, channels: int
) -> tuple[Callable[[HostArray], HostArray], Shape]:
    _, planes, height, columns = shape
    per_image, per_group, per_row, per_pixel = (step // itemsize for step in strides)
    # An axis of one element can have any stride.
    per_group = per_group if planes > 1 else 1
    per_pixel = per_pixel if columns > 1 else planes if per_group == 1 else 1
    per_row, groups = per_row if height > 1 else columns * per_pixel, planes // (channels or 1) or 1
    is_plain = 0 in shape or any(is_dense(shape, strides, itemsize, last) for last in (False, True))
    steps = per_image, per_group, per_group * groups, per_row, per_pixel
    origin = 0 if is_plain else origin_of(shape, strides, itemsize)
    return flat if is_plain else spanned, (origin, *steps, height, columns, channels, groups)


@kernel
def _summarise(extents: HostArray) -> tuple[float, float, float, int, int, int]:
    reads = area = rows = 0.0
    tallest = widest = longest = 0
    for k in range(len(extents)):
        at = k * COLUMNS
        height = get(extents, at + BOTTOM) - get(extents, at + TOP)
        columns = get(extents, at + RIGHT) - get(extents, at + LEFT)
        reads, area, rows = reads + get(extents, at + READS), area + height * columns, rows + height
        tallest, widest = max(tallest, height), max(widest, columns)
        longest = max(longest, get(extents, at + LONGEST))
    return reads, area, rows, tallest, widest, longest


def summarise(extents: HostArray) -> Summary:
    """Return the totals and the extremes of a batch's extents."""
    return Summary(*_summarise(extents))


def crops_of(array: HostArray, box: HostArray) -> Crops:
    return Crops(flat(array), box, has_channels_innermost(array), array.shape[2], array.shape[3])


@inline
def slab_of(x: Maps, image: int, group: int, groups: int, channel: int, count: int) -> Slab:
    """`groups` is 1, or all of them."""
    base = x.origin + image * x.per_image + group * x.per_group + channel * x.per_channel
    return Slab(
        x.data,
        base,
        x.per_group * (groups > 1),
        plain(-1),
        x.per_row,
        x.per_pixel,
        x.per_channel,
        count,
    )


@inline
def bins_of_group(crops: Crops, x: Maps, group: int, groups: int) -> BinRange:
    if groups == x.groups:
        return plain(0), crops.rows, plain(0), crops.columns
    top, left = group // crops.columns, group % crops.columns
    return top, top + 1, left, left + 1


@inline
def crop_of(
    crops: Crops,
    x: Maps,
    k: int,
    bins: BinRange,
    channel: int,
    buffer: HostArray | None,
    lanes: int,
    following: int,
) -> Crop:
    """The box's bins in `buffer`, or without one in place. The box `following` is copied next."""
    plane, wanted = crops.rows * crops.columns, plain(-1)
    data, start, step, lane, end = crops.data, plain(0), lanes, plain(1), plain(0)
    if buffer is not None:
        data, end = buffer, buffer.size
        wanted = (get(crops.box, following) * x.channels + channel) * plane
    else:
        step, lane = (x.channels, lane) if crops.channels_last else (lane, plane)
        start = get(crops.box, k) * plane * x.channels
        if x.channels <= lanes and x.groups == 1:
            end = start + plane * x.channels
        start += channel * lane
    top, bottom, left, right = bins
    return Crop(
        data, start, step, lane, end, top, bottom, left, right, crops.columns, crops.data, wanted
    )


@inline
def anticipate(crop: Crop, number: int, like: Vector) -> None:
    """Fetch one bin's share of the planes that are wanted next, while the sums go on."""
    if crop.wanted >= 0:
        prefetch(crop.crops, crop.wanted + number * width(like))
        prefetch(crop.crops, crop.wanted + number * width(like) + LINE)


@inline
def put(crop: Crop, number: int, channel: int, channels: int, value: Vector) -> None:
    """Write a vector of bin `number`. Bins must be written in order."""
    at = crop.base + number * crop.bin + offset_of(channel, crop.lane, value)
    anticipate(crop, number, value)
    store(crop.data, at, value, max(channels - channel, crop.end - at))


@inline
def offset_of(channel: int, lane: int, like: Vector) -> int:
    """Wider vectors take several steps only through channels that are side by side."""
    return channel * lane if width(like) == 1 else channel


@inline
def row_of(slab: Slab, y: int) -> int:
    return slab.base + (y & slab.row_mask) * slab.row
