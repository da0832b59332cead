"""out[k, c, i, j] = the mean of the bilinear samples of bin (i, j), moved by its offset.

`x` is (N, C * groups, H, W), `offsets` (K, 2 * classes, h, w) and `out` (K, C, PH, PW). A thread
owns some channels of one class: for a run of boxes, or for the gradient of `x` in one image.

Channels seldom share offsets, so the lanes run across a box's bins. A bin's samples are a product
of two axes. Each axis's are merged into taps, which then serve every channel of the class.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.types import FLOAT64, LONG_SUM
from roikernels._geometry.align import CLIP_MARGIN
from roikernels._geometry.deformable import RUN, Frames, MovedBins
from roikernels._numba.boxes.slabs import Maps, maps_of
from roikernels._numba.copying import in_order, written_in_order
from roikernels._numba.geometry.upright import moved_origin
from roikernels._numba.jit import implements, inline, kernel
from roikernels._numba.simd.memory import (
    clear,
    fetch,
    flat,
    gather,
    get,
    load,
    scatter_add,
    store,
)
from roikernels._numba.simd.vectors import (
    Lanes,
    Vector,
    at_least,
    at_most,
    cast,
    ceil,
    floor,
    fma,
    lane_numbers,
    lanes_of,
    magnitude,
    unroll_loops,
    where,
    zeros,
)
from roikernels._numba.threads import run_shared

_LANES = 8
_WANTED_ITEMS = 32
# These are offsets in the table of samples.
_KEPT, _ABOVE, _SAMPLE = _LANES, 2 * _LANES, 3 * _LANES


class DeformPlan(NamedTuple):
    """A work item is a run of boxes, a class, and `block` of its channels."""

    order: HostArray
    runs: HostArray
    image: HostArray
    frames: Frames
    offsets: HostArray  # flat
    numbers: HostArray  # (2, padded bins): each bin's column and row
    lookup: HostArray  # (2, padded bins): each bin's group and part
    bins: int
    classes: int
    parts: int
    offset_scale: float
    margin: float
    are_runs: bool
    block: int
    clears: bool  # If set, run n is all the boxes of image n, whose planes must be zeroed first.
    # Each is (True,) or (), since a length is a constant of the compiled kernel.
    aligned: tuple[bool, ...]
    derivatives: tuple[bool, ...]


class Tables(NamedTuple):
    """These flat (axis, tap, lane) tables hold the taps of one vector of bins."""

    addresses: HostArray
    weights: HostArray  # These are already divided by the number of samples.
    derivatives: HostArray  # These say how the weights change as all samples move.
    # This is (sample, 3, lane). It holds the clamped position, 1 if the sample is kept, and the
    # pixel that gains weight as it moves right. Without a derivative that is the pixel that loses.
    samples: HostArray


class BinVector(NamedTuple):
    """This locates one vector of bins of one channel."""

    planes: Vector  # Each bin's plane starts here.
    at: int  # This is the first bin's address in the crops.
    left: int  # The channel has this many bins from the first one on.
    rows: range
    columns: range
    slots: Vector  # This is the flat index of each bin's x offset.
    box: int


class Pooling(NamedTuple):
    out: HostArray


class Spreading(NamedTuple):
    grad: HostArray


class Differentiating(NamedTuple):
    grad: HostArray
    sums: HostArray


def _visit(
    action: Any, plan: DeformPlan, x: HostArray, tables: Tables, bins: BinVector, zero: Vector
) -> None:
    """Do one direction's work on a vector of bins."""
    raise NotImplementedError


@inline
def _record(table: HostArray, at: int, position: Vector, side: int, margin: float) -> Vector:
    """Write one sample of each bin, and return 1 for those that are kept."""
    zero = cast(0, position)
    is_kept = where((position >= -margin) & (position <= side - 1 + margin), zero + 1, zero)
    store(table, at, at_most(at_least(position, 0), side - 1))
    store(table, at + _KEPT, is_kept)
    return is_kept


@inline
def _place(
    plan: DeformPlan, own: int, number: Vector, offset: Vector, side: int, table: HostArray
) -> Vector:
    """Fill the table with one axis's samples, and return how many each bin averages.

    `own` is the flat index, in `plan.frames`, of that axis of the box.
    """
    frames, tick, end = plan.frames, cast(0, offset), get(plan.frames.taken, own) * _SAMPLE
    start, size = cast(get(frames.start, own), tick), cast(get(frames.size, own), tick)
    width, step = cast(get(frames.bin, own), tick), cast(get(frames.step, own), tick)
    extent = start, size, width
    origin = moved_origin(len(plan.aligned) > 0, extent, number, offset, plan.offset_scale)
    if not len(plan.aligned):
        count = tick
        for at in range(0, end, _SAMPLE):
            count += _record(table, at, origin + tick * step, side, plan.margin)
            if len(plan.derivatives):
                store(table, at + _ABOVE, ceil(load(table, at, tick)))
            tick += 1
        return count
    count = cast(get(frames.samples, own), tick)
    if plan.are_runs:
        tick = at_least(floor((-1 - origin) / step) - CLIP_MARGIN, 0) + get(frames.skipped, own)
    for at in range(0, end, _SAMPLE):
        position = origin + where(tick < count, (tick + 0.5) * width / count, np.nan)
        to = end - _SAMPLE - at if get(frames.step, own) < 0 else at  # Positions must rise.
        _record(table, to, position, side, plan.margin)
        if len(plan.derivatives):
            is_free = (position >= 0) & (position < side - 1)
            store(table, to + _ABOVE, where(is_free, floor(position) + 1, load(table, to, tick)))
        tick += 1
    return count


@inline
def _merge(
    plan: DeformPlan, own: int, count: Vector, side: int, stride: int, tables: Tables
) -> range:
    """Turn the placed samples into one axis's taps, and return where those are in the tables."""
    samples, taps = get(plan.frames.taken, own), get(plan.frames.taps, own)
    share, whole, zero = 1 / at_least(count, 1), lane_numbers(count, np.int64), cast(0, count)
    start, end = (own & 1) * (len(tables.weights) >> 1), samples * _SAMPLE
    first = floor(load(tables.samples, 0, zero))
    for tap in range(taps):
        if taps < 2 * samples:  # The taps are consecutive pixels, to which any sample may add.
            pixel, weight, derivative = first + tap, zero, zero
            for at in range(0, end, _SAMPLE):
                position = load(tables.samples, at, zero)
                is_kept = load(tables.samples, at + _KEPT, zero)
                weight += at_least(is_kept - magnitude(position - pixel), 0)
                if len(plan.derivatives):
                    above = load(tables.samples, at + _ABOVE, zero)
                    derivative += where(above == pixel, is_kept, zero)
                    derivative = derivative - where(floor(position) == pixel, is_kept, zero)
        else:  # Each sample has two taps of its own.
            at = tap // 2 * _SAMPLE
            position = load(tables.samples, at, zero)
            is_kept = load(tables.samples, at + _KEPT, zero)
            below, above = floor(position), ceil(position)
            if len(plan.derivatives):
                above = load(tables.samples, at + _ABOVE, zero)
            pixel, weight = above, (position - below) * is_kept
            derivative = (above - below) * is_kept
            if tap % 2 == 0:
                pixel, weight, derivative = below, is_kept - weight, 0 - derivative
        pixels = cast(at_most(pixel, side - 1), lane_numbers(count, np.int32))
        # The mask changes nothing, but lets the product leave out the high halves.
        store(tables.addresses, start + tap * _LANES, (cast(pixels, whole) & 0xFFFFFFFF) * stride)
        store(tables.weights, start + tap * _LANES, weight * share)
        if len(plan.derivatives):
            store(tables.derivatives, start + tap * _LANES, derivative * share)
    return range(start, start + taps * _LANES, _LANES)


@kernel
def _deform(
    first: int, stop: int, action: Any, plan: DeformPlan, x: Maps, lanes: Lanes, tables: Tables
) -> None:
    unroll_loops()
    zero = zeros(lanes)
    real, whole = lane_numbers(zero, plan.offsets), lane_numbers(zero, np.int64)
    per_class, padded = x.channels // plan.classes, plan.lookup.shape[1]
    blocks = -(-per_class // plan.block)
    for item in range(first, stop):
        run, part = item // (plan.classes * blocks), item % (plan.classes * blocks)
        kind = part // blocks
        low = kind * per_class + part % blocks * plan.block
        high = min(low + plan.block, (kind + 1) * per_class)
        if plan.clears:
            start, each = run * x.per_image, x.per_image // x.channels
            clear(x.data, start + low * each, start + high * each, zero)
        for k in plan.order[plan.runs[run] : plan.runs[run + 1]]:
            for number in range(0, plan.bins, _LANES):
                slots = load(plan.lookup, padded + number, whole)
                slots += (k * plan.classes + kind) * 2 * plan.parts
                rows = columns = range(0)
                for axis in range(2):
                    offset = gather(plan.offsets, slots + axis * plan.parts, real)
                    numbers = load(plan.numbers, axis * padded + number, real)
                    side, stride = (x.height, x.per_row) if axis else (x.width, x.per_pixel)
                    samples = _place(plan, 2 * k + axis, numbers, offset, side, tables.samples)
                    columns, rows = rows, _merge(plan, 2 * k + axis, samples, side, stride, tables)
                planes = load(plan.lookup, number, whole) + (x.origin + plan.image[k] * x.per_image)
                for channel in range(low, high):
                    at, count = (k * x.channels + channel) * plan.bins + number, plan.bins - number
                    bins = BinVector(
                        planes + channel * x.per_channel, at, count, rows, columns, slots, k
                    )
                    _visit(action, plan, x.data, tables, bins, zero)


@inline
def _weighed(value: Vector, weight: Vector, total: Vector) -> Vector:
    """Add value * weight where the weight is not 0, so that an untouched NaN stays out."""
    return fma(where(weight != 0, value, 0), weight, total)


@implements(_visit, Pooling)
def _pool(
    action: Pooling, plan: DeformPlan, x: HostArray, tables: Tables, bins: BinVector, zero: Vector
) -> None:
    pooled = zero
    for a in bins.rows:
        row, line = bins.planes + load(tables.addresses, a, bins.planes), zero
        for b in bins.columns:
            value = gather(x, row + load(tables.addresses, b, row), zero)
            line = _weighed(value, load(tables.weights, b, zero), line)
        pooled = _weighed(line, load(tables.weights, a, zero), pooled)
    store(action.out, bins.at, pooled, bins.left)


@inline
def _upstream(grad: HostArray, bins: BinVector, zero: Vector) -> Vector:
    return where(lane_numbers(zero, np.int64) < bins.left, fetch(grad, bins.at, 1, zero), zero)


@implements(_visit, Spreading)
def _spread(
    action: Spreading, plan: DeformPlan, x: HostArray, tables: Tables, bins: BinVector, zero: Vector
) -> None:
    upstream = _upstream(action.grad, bins, zero)
    for a in bins.rows:
        row = bins.planes + load(tables.addresses, a, bins.planes)
        line = _weighed(upstream, load(tables.weights, a, zero), zero)
        for b in bins.columns:
            value = _weighed(line, load(tables.weights, b, zero), zero)
            scatter_add(x, row + load(tables.addresses, b, row), value)


@implements(_visit, Differentiating)
def _differentiate(
    action: Differentiating,
    plan: DeformPlan,
    x: HostArray,
    tables: Tables,
    bins: BinVector,
    zero: Vector,
) -> None:
    by_x = by_y = zero
    for a in bins.rows:
        row, line, derivative = bins.planes + load(tables.addresses, a, bins.planes), zero, zero
        for b in bins.columns:
            value = gather(x, row + load(tables.addresses, b, row), zero)
            line = _weighed(value, load(tables.weights, b, zero), line)
            derivative = _weighed(value, load(tables.derivatives, b, zero), derivative)
        by_x = _weighed(derivative, load(tables.weights, a, zero), by_x)
        by_y = _weighed(line, load(tables.derivatives, a, zero), by_y)
    upstream = _upstream(action.grad, bins, zero)
    for axis, derivative in enumerate((by_x, by_y)):
        derivative = derivative * (get(plan.frames.size, 2 * bins.box + axis) * plan.offset_scale)
        derivative = where(lane_numbers(zero, np.int64) < bins.left, derivative, zero)
        scatter_add(
            action.sums, bins.slots + axis * plan.parts, _weighed(upstream, derivative, zero)
        )


def _run(action: Any, moved: MovedBins, x: HostArray, clears: bool = False) -> None:
    geometry, frames, offsets, image, are_runs = moved
    maps = maps_of(x, x.shape[1] // (geometry.groups[0] * geometry.groups[1]))
    classes, bins = offsets.shape[1] // 2, frames.group.size
    order, block = image.argsort(kind="stable"), maps.channels // classes
    if isinstance(action, Spreading):
        runs = image[order].searchsorted(np.arange(len(x) + 1))
        block = -(-block // -(-_WANTED_ITEMS // 4 // (len(x) * classes)))
    else:
        runs = np.linspace(0, len(order), -(-_WANTED_ITEMS // classes) + 1).astype(np.int64)
    padded = np.minimum(np.arange(-(-bins // _LANES) * _LANES), bins - 1)
    numbers = np.array(np.divmod(padded, geometry.size[1])[::-1], offsets.dtype)
    lookup = np.array([frames.group.take(padded) * maps.per_group, frames.part.take(padded)])
    plan = DeformPlan(
        order,
        runs,
        image,
        frames,
        flat(offsets),
        numbers,
        lookup,
        bins,
        classes,
        offsets[0, 0].size,
        geometry.offset_scale,
        geometry.margin,
        are_runs,
        block,
        clears,
        (True,) * geometry.aligned,
        (True,) * isinstance(action, Differentiating),
    )

    def scratch() -> tuple[Tables]:
        size = 4 * (geometry.samples or RUN) * _LANES
        return (Tables(np.empty(size, np.int64), *np.empty((3, size), offsets.dtype)),)

    dtype = FLOAT64 if 4 * geometry.samples > LONG_SUM else offsets.dtype
    items = (len(runs) - 1) * classes * -(-maps.channels // classes // block)
    work = float(frames.taps.prod(axis=1).sum()) * maps.channels * bins * 4
    run_shared(_deform, items, work, action, plan, maps, lanes_of(dtype, _LANES), scratch=scratch)


def forward(x: HostArray, bins: MovedBins, out: HostArray) -> None:
    with written_in_order(out, channels_last=False) as crops:
        _run(Pooling(flat(crops)), bins, x)


def backward(batches: Iterable[tuple[HostArray, MovedBins]], grad_x: HostArray) -> None:
    with written_in_order(grad_x, channels_last=False) as planes:
        for number, (grad, bins) in enumerate(batches):
            action = Spreading(flat(in_order(grad, channels_last=False)))
            _run(action, bins, planes, clears=number == 0)


def offset_gradient(grad: HostArray, x: HostArray, bins: MovedBins, out: HostArray) -> None:
    is_long = 2 * grad.size > LONG_SUM * out.size
    sums = np.zeros(out.shape) if is_long else out
    sums.fill(0)
    action = Differentiating(flat(in_order(grad, channels_last=False)), flat(sums))
    _run(action, bins, x)
    out[...] = sums
