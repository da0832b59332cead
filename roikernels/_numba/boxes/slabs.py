"""An RoI kernel sees an array one slab at a time: a few channels, which its vectors span."""

from typing import NamedTuple

from roikernels._core.device import DType, HostArray
from roikernels._core.types import FLOAT64, LONG_SUM, sum_type
from roikernels._numba.jit import as_int64, inline, kernel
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

# These are the columns of a geometry's `extents`. They give the half-open ranges of the pixels that
# a box reads, how many reads it makes, and the number of terms in its longest sum.
TOP, BOTTOM, LEFT, RIGHT, READS, LONGEST, COLUMNS = range(7)
VECTOR_CHANNELS = 8  # Fewer channels do not repay being transposed into lanes.
BinRange = tuple[int, int, int, int]  # top, bottom, left, right


class Slab(NamedTuple):
    """Channel c of pixel (y, x) is at base + (y & row_mask) * row + x * pixel + c * lane.

    If it holds every bin's own planes, those of the next bin are `bin` further on.
    """

    data: HostArray
    base: int
    bin: int
    row_mask: int  # This wraps the rows of a ring buffer, and is -1 otherwise.
    row: int
    pixel: int
    lane: int
    channels: int


class Crop(NamedTuple):
    """This holds some of a box's bins.

    Channel c of bin (i, j) is at base + (i * PW + j) * bin + c * lane.
    """

    data: HostArray
    base: int
    bin: int
    lane: int
    end: int  # A store may run on up to here, because what follows is written later.
    top: int
    bottom: int
    left: int
    right: int
    columns: int  # PW
    crops: HostArray
    wanted: int  # The next box's planes start here in `crops`, or it is -1. They are prefetched.


class Maps(NamedTuple):
    """This is (N, channels * groups, H, W) with any strides. With groups, each serves a bin."""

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
        """Return the elements in a picture's pixel if its channels are adjacent, else 1."""
        is_interleaved = abs(self.per_channel) == 1 and 1 < self.channels <= self.per_pixel <= 4
        return self.per_pixel if is_interleaved else 1


class Summary(NamedTuple):
    """These totals and maxima of a batch's extents decide how it is run."""

    reads: float
    area: float
    rows: float
    tallest: int
    widest: int
    longest: int

    def sum_type(self, features: DType) -> DType:
        return FLOAT64 if self.longest > LONG_SUM else sum_type(features)


class Crops(NamedTuple):
    """This is a dense (K, C, PH, PW), with the row in it of each box of a batch."""

    data: HostArray
    box: HostArray
    channels_last: bool
    rows: int
    columns: int


def has_channels_innermost(array: HostArray) -> bool:
    """Say whether an array is dense with channels last, as one pixel or channel always is."""
    return array.transpose(0, 2, 3, 1).flags.c_contiguous


def maps_of(x: HostArray, channels: int) -> Maps:
    """Describe `x` to the kernels, for crops with that many channels."""
    _, planes, height, columns = x.shape
    per_image, per_group, per_row, per_pixel = [step // x.itemsize for step in x.strides]
    # An axis of one element can have any stride.
    per_group = per_group if planes > 1 else 1
    per_pixel = per_pixel if columns > 1 else planes if per_group == 1 else 1
    per_row, groups = per_row if height > 1 else columns * per_pixel, planes // (channels or 1) or 1
    steps = per_image, per_group, per_group * groups, per_row, per_pixel
    if x.flags.c_contiguous or has_channels_innermost(x):
        return Maps(flat(x), 0, *steps, height, columns, channels, groups)
    origin = origin_of(x.shape, x.strides, x.itemsize)
    return Maps(spanned(x), origin, *steps, height, columns, channels, groups)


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
    """Return `count` channels of one image in place. `groups` is 1, or all of them."""
    base = x.origin + image * x.per_image + group * x.per_group + channel * x.per_channel
    return Slab(
        x.data,
        base,
        x.per_group * (groups > 1),
        as_int64(-1),
        x.per_row,
        x.per_pixel,
        x.per_channel,
        count,
    )


@inline
def bins_of_group(crops: Crops, x: Maps, group: int, groups: int) -> BinRange:
    """Return the bins that read one group of channels, or all bins if all groups are taken."""
    if groups == x.groups:
        return as_int64(0), crops.rows, as_int64(0), crops.columns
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
    """Return a box's bins in `buffer`, or else in place. The box `following` comes next."""
    plane, wanted = crops.rows * crops.columns, as_int64(-1)
    data, start, step, lane, end = crops.data, as_int64(0), lanes, as_int64(1), as_int64(0)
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
def prefetch_next_crop(crop: Crop, number: int, like: Vector) -> None:
    """Prefetch one bin's share of the next box's planes, while this box is summed."""
    if crop.wanted >= 0:
        prefetch(crop.crops, crop.wanted + number * width(like))
        prefetch(crop.crops, crop.wanted + number * width(like) + LINE)


@inline
def put(crop: Crop, number: int, channel: int, channels: int, value: Vector) -> None:
    """Write a vector of bin `number`. Bins must be written in order."""
    at = crop.base + number * crop.bin + offset_of(channel, crop.lane, value)
    prefetch_next_crop(crop, number, value)
    store(crop.data, at, value, max(channels - channel, crop.end - at))


@inline
def offset_of(channel: int, lane: int, like: Vector) -> int:
    """Return where a channel starts. Vectors of several lanes only meet adjacent channels."""
    return channel * lane if width(like) == 1 else channel


@inline
def row_of(slab: Slab, y: int) -> int:
    return slab.base + (y & slab.row_mask) * slab.row
