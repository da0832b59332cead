"""Chooses the kernel of a forward call, and does all that does not depend on the values."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from roikernels._core.device import DType, HostArray, Shape
from roikernels._core.geometry import Window, WindowAxis
from roikernels._core.layout import dense_strides, is_dense
from roikernels._core.types import FLOAT32, FLOAT64, INT32, INT64, LONG_SUM, UINT8, UINT16, sum_type
from roikernels._geometry.windows import is_whole, most_taps
from roikernels._numba.copying import copy
from roikernels._numba.prepared import prepare
from roikernels._numba.simd.memory import compared_type, flat, origin_of, spanned
from roikernels._numba.simd.runs import lanes_for
from roikernels._numba.simd.vectors import REGISTER, lanes_of
from roikernels._numba.window import forward as kernels
from roikernels._numba.window import lines
from roikernels._numba.window.lines import RADIX
from roikernels._numba.window.rows import (
    UNIT,
    Axes,
    Rows,
    Strides,
    counts_of,
    has_short_extent,
    rows_of,
    three_axes,
)

# Takes `x`, a flat `out`, and flat `indices` and `saw_negative_zero` or None for either.
Run = Callable[[HostArray, HostArray, Any, Any], None]

_BLOCK_BYTES = 2**14  # of lines: half of a core's L1 cache
_SHARED_BYTES = 3 * 2**17  # of the lines of tall windows, which stay in the L2 cache
_LONGEST_LINE = 2**18  # elements; a wider window is read from the input itself
_LONG_WINDOW = 24  # cells that repay a reduction across the lanes
_SHARED_OVERLAP = 10  # from this many windows on a row, sharing saves more than its extra pass
_FETCH_COST, _MERGE_COST = 6, 12  # of a vector's lanes, in plain loads
_BYTES_IN_SHORT = 257  # that can be summed in 16 bits
_PIECE_ROWS, _PIECE_ELEMENTS = 128, 2**13  # of a global window, for threads and for exact sums


class Source(NamedTuple):
    """An input without its values. The axes are (N, C, *spatial), and the strides are in bytes."""

    shape: Shape
    strides: Shape
    dtype: DType
    channels_last: bool
    origin: int = 0

    @property
    def channels(self) -> int:
        """Those that are innermost."""
        return self.shape[1] if self.channels_last else 1

    def is_dense(self) -> bool:
        return is_dense(self.shape, self.strides, self.dtype.itemsize, self.channels_last)

    def dense(self) -> "Source":
        strides = dense_strides(self.shape, self.dtype.itemsize, self.channels_last)
        return self._replace(strides=strides, origin=0)

    def has_dense_rows(self) -> bool:
        pixel = self.channels * self.dtype.itemsize
        return (self.shape[-1] == 1 or self.strides[-1] == pixel) and (
            self.channels == 1 or self.strides[1] == self.dtype.itemsize
        )

    def in_elements(self) -> Strides:
        image, plane, *outer, _ = (step // self.dtype.itemsize for step in self.strides)
        planes = self.shape[1] // self.channels
        if planes > 1 and (self.shape[0] == 1 or image == planes * plane):
            planes, image = 1, plane
        return Strides(self.origin, planes, image, plane, *(0, 0, *outer)[-2:])


def plan_forward(window: Window, source: Source, has_indices: bool) -> Run:
    is_plain = source.is_dense()
    if not has_indices:
        view = source._replace(
            origin=origin_of(source.shape, source.strides, source.dtype.itemsize)
        )
        whole = all(map(is_whole, window.axes))
        if planned := (_plan_whole if whole else _plan_sliding)(window, view):
            memory = flat if is_plain else spanned
            return lambda x, out, indices, flag: planned(memory(x), out, indices, flag)
    if is_plain:
        run = _plan_direct(window, source, has_indices)
        return lambda x, *results: run(flat(x), *results)
    dense = source.dense()
    run = plan_forward(window, dense, has_indices)

    def on_a_copy(x: HostArray, *results: Any) -> None:
        copy(x, copied := np.ndarray(dense.shape, dense.dtype, None, 0, dense.strides))
        run(copied, *results)

    return on_a_copy


def _empty(window: Window, dtype: DType) -> Any:
    """The number that changes no result."""
    lowest = -np.inf if dtype.kind == "f" else np.iinfo(dtype).min
    return dtype.type(lowest if window.maximum else 0)


def _reduction(window: Window, axes: Axes, dtype: DType, terms: int) -> tuple[Any, Any]:
    """The kernels' `counts` and `empty`, for sums of that many terms in a row."""
    if window.maximum:
        return None, _empty(window, compared_type(dtype))
    dtype = FLOAT64 if terms > LONG_SUM else sum_type(dtype)
    return counts_of(axes, window.count_padding, window.divisor, dtype), _empty(window, dtype)


def _outputs(source: Source, axes: Axes) -> int:
    return source.shape[0] * source.shape[1] * math.prod([axis.outputs for axis in axes])


def _suits_outputs(wide: WindowAxis, taps: int) -> bool:
    """Lanes over two cells apart are fetched singly, which must beat merging each output's."""
    fetching = _FETCH_COST * taps * -(-wide.outputs // 16)
    merging = wide.outputs * (_MERGE_COST + taps / wide.kernel)
    return wide.stride <= 2 or (wide.kernel < 8 and fetching < merging)


def _plan_direct(window: Window, source: Source, has_indices: bool) -> Run:
    axes = three_axes(window.axes)
    wide, taps, outputs = axes[2], math.prod(map(most_taps, axes)), _outputs(source, axes)
    counts, empty = _reduction(window, axes, source.dtype, taps)
    reach = math.prod(source.shape[2:]) + 32 * (wide.stride + wide.dilation) + wide.before
    numbers = partial(lanes_of, INT32 if reach + wide.after < 2**30 else INT64)
    plan = rows_of(outputs, [axis.outputs for axis in axes], source.channels)
    work = math.prod(source.shape) + outputs * (taps / 4 + 1)
    share = partial(prepare, items=plan.items, work=work)
    if source.channels > 1:
        lanes = len(lanes_for(empty.dtype, source.channels))
        run = share(kernels.across_channels, (plan, axes, counts, (empty,) * lanes, numbers(lanes)))
    elif has_indices and has_short_extent(wide) and _suits_outputs(wide, taps):
        lanes = 16 if empty.itemsize < 8 else 8
        is_common = wide.kernel in (2, 3) and wide.stride <= 2 and source.dtype == FLOAT32
        sizes = (0,) * (wide.kernel * is_common), (0,) * (wide.stride * (wide.stride <= 2))
        run = share(kernels.across_outputs, (plan, axes, (empty,) * lanes, numbers(lanes), *sizes))
    else:
        return share(kernels.along_window, (plan, axes, counts, (empty,) * 8, numbers(8)))
    return lambda x, out, indices, _: run(x, out, indices)


def _plan_sliding(window: Window, source: Source) -> Run | None:
    axes = three_axes(window.axes)
    if axes != (UNIT, UNIT, *window.axes)[-3:]:  # its rows are folded, which a view's cannot be
        if not source.is_dense():
            return None
        shape = (*source.shape[:2], *[axis.length for axis in axes])
        source = source._replace(shape=shape).dense()
    wide = axes[2]
    is_long = min(most_taps(wide), wide.length // wide.outputs) >= _LONG_WINDOW
    if is_long and source.channels == most_taps(axes[0]) == most_taps(axes[1]) == 1:
        return None  # a line would only be a copy
    return _plan_lines(window, axes, source)


def _plan_lines(window: Window, axes: Axes, source: Source) -> Run | None:
    (deep, tall, wide), channels = axes, source.channels
    span = (wide.kernel - 1) * wide.dilation + 1 if wide.kernel else most_taps(wide)
    down, spacing = most_taps(deep) * most_taps(tall), wide.length / wide.outputs
    fits = span * channels <= _LONGEST_LINE and span <= 2 * wide.length + 32
    if not fits or not source.has_dense_rows():
        return None

    is_short = (
        not window.maximum and source.dtype == UINT8 and _fit_short(wide, channels, down, span)
    )
    dtype = UINT16 if is_short else (compared_type if window.maximum else sum_type)(source.dtype)
    lanes = REGISTER // dtype.itemsize
    lane_step, is_picked = _second_pass(wide, channels, lanes)
    levels = _levels(wide, channels, lanes, lane_step)
    while is_short and down * RADIX**levels > _BYTES_IN_SHORT:
        levels -= 1
    spans = _spans(wide.kernel or span, levels)
    counts, empty = _reduction(window, axes, source.dtype, max(down // RADIX, len(spans)))
    empty = UINT16.type(0) if is_short else empty
    last_type = INT32 if is_short and down * span > _BYTES_IN_SHORT else empty.dtype
    lanes = REGISTER // empty.itemsize
    if counts and channels > 1 and lane_step:
        counts = *counts[:2], counts[2].repeat(channels)

    overlap = -(-tall.kernel // tall.stride) if tall.dilation == 1 else 0
    shares_rows = overlap >= _SHARED_OVERLAP
    rows = min(overlap, tall.outputs, 256) if shares_rows else 1
    budget = (_SHARED_BYTES // rows if shares_rows else _BLOCK_BYTES) // empty.itemsize // channels
    step = wide.stride if wide.kernel else math.ceil(spacing)
    columns = max((budget - span) // step + 1, 2 * span // step - 1, 1)  # or most is overlap
    columns = -(-wide.outputs // -(-wide.outputs // columns))
    pitch = (((columns - 1) * step + span) * channels // lanes + 4) * lanes
    if not shares_rows:
        rows = min(max(_BLOCK_BYTES // (pitch * empty.itemsize), 1), tall.outputs)
    elif rows * pitch > 4 * _LONGEST_LINE:
        rows = max(4 * _LONGEST_LINE // pitch, 1)

    outputs, gap = _outputs(source, axes), channels * wide.dilation
    volumes = source.shape[0] * source.shape[1] // channels
    plan = Rows(volumes, deep.outputs, tall.outputs, wide.outputs, channels, rows, columns)
    stages = [
        [
            (RADIX ** (n + 1) - 1) * gap,
            RADIX,
            *[t * RADIX**n * gap - n * pitch for t in range(RADIX)],
        ]
        for n in range(levels)
    ]
    stages += [[(wide.kernel - 1) * gap, len(spans), *[at * gap - n * pitch for n, at in spans]]]
    stages += [[0, 1, -len(stages) * pitch]] * is_picked
    longest = max(len(spans), RADIX) + 2
    table = np.array([stage + [0] * (longest - len(stage)) for stage in stages])
    picks = np.add.outer(np.arange(columns * is_picked) * step * channels, range(channels))
    layout = lines.Lines(pitch, table, picks.ravel(), lane_step, shares_rows)
    apart = (0,) * max(lane_step, 2)
    size = (len(stages) + rows) * pitch + (2 + len(apart)) * lanes
    run = prepare(
        lines.pool,
        (plan, axes, source.in_elements(), layout, counts, empty, lanes_of(last_type, 1), apart),
        items=plan.items,
        work=math.prod(source.shape) + outputs * (min(down, 12) + len(spans)) / 4,
        scratch=lambda: (np.zeros(size, empty.dtype),),  # stray denormals would slow spare lanes
        most_threads=(math.prod(source.shape) + 2**22) // size,
    )
    return lambda x, out, _, flag: run(x, out, flag)


def _fit_short(wide: WindowAxis, channels: int, down: int, span: int) -> bool:
    """Whether sums of bytes can have lines of 16 bits, which take half the work.

    The last stage may add a few spans in a wider type, unless windows are stored to be picked.
    """
    _, is_picked = _second_pass(wide, channels, REGISTER // UINT16.itemsize)
    return down * max(span if is_picked else span / RADIX, 1) <= _BYTES_IN_SHORT


def _spans(taps: int, levels: int) -> list[tuple[int, int]]:
    """The level and first tap of each span of a window, longest first."""
    spans, at = [], 0
    for level in range(levels, -1, -1):
        firsts = range(at, taps - RADIX**level + 1, RADIX**level)
        spans += [(level, first) for first in firsts]
        at += len(firsts) * RADIX**level
    return spans


def _second_pass(wide: WindowAxis, channels: int, lanes: int) -> tuple[int, bool]:
    """The `step` of `Lines`, and whether outputs are picked from windows at every column."""
    if not wide.kernel or channels >= lanes:
        return 0, False
    if wide.stride == 1 or (channels == 1 and wide.stride <= (4 if lanes <= 16 else 2)):
        return wide.stride, False
    is_picked = channels <= 8 and wide.stride * channels <= 2 * lanes and wide.outputs >= 4
    return int(is_picked), is_picked


def _levels(wide: WindowAxis, channels: int, lanes: int, lane_step: int) -> int:
    """Add levels while one saves more loads than its pass over the line takes."""
    vectors = wide.stride * channels / lanes  # of a line, for each output
    reads = vectors if lane_step else -(-channels // lanes)
    levels, count = 0, wide.kernel
    while count > LONG_SUM or count // RADIX * (RADIX - 1) * reads > (RADIX + 1) * vectors:
        levels, count = levels + 1, count // RADIX
    return levels


def _in_memory_order(source: Source) -> Source:
    """The same cells with rising strides, the longest first, and dense neighbours merged."""
    origin, merged = source.origin, [(1, source.channels * source.dtype.itemsize)]
    for step, side in sorted(zip(source.strides[2:], source.shape[2:], strict=True), key=_distance):
        origin += min(step, 0) * (side - 1) // source.dtype.itemsize
        if abs(step) == math.prod(merged[0]) or side == 1:
            merged[0] = merged[0][0] * side, merged[0][1]
        else:
            merged.insert(0, (side, abs(step)))
    sides, steps = zip(*merged, strict=True)
    shape, strides = source.shape[:2] + sides, source.strides[:2] + steps
    return source._replace(shape=shape, strides=strides, origin=origin)


def _distance(axis: tuple[int, int]) -> int:
    return abs(axis[0])


def _plan_whole(window: Window, given: Source) -> Run | None:
    """Global pooling, in any order of cells. A second stage has no `window.axes`."""
    source, channels = _in_memory_order(given), given.channels
    cells, volumes = math.prod(source.shape[2:]), source.shape[0] * source.shape[1] // channels
    is_sparse = source.shape[-1] == 1 < cells and channels < 16
    if len(source.shape) > 4 or is_sparse or not source.has_dense_rows():
        return None
    is_signal = channels == 1 and given.is_dense() and given.shape[-1] == cells and window.axes
    window = Window((), window.maximum, False, window.divisor or cells)
    rows, columns = (1, *source.shape[2:])[-2:]
    counts, empty = _reduction(window, (UNIT, UNIT, UNIT), source.dtype, 1)
    pieces_of_row = columns * empty.itemsize // REGISTER // LONG_SUM
    if channels == 1 and max(rows, pieces_of_row) <= LONG_SUM:
        constants = source.in_elements(), rows, columns, counts, empty
        run = prepare(kernels.whole_volumes, constants, items=volumes, work=volumes * (cells + 32))
        return lambda x, out, _, flag: run(x, out, flag)
    if is_signal:
        return None  # a line would only be a copy

    if rows == 1:  # any length of row will do, so take one that repays a pass
        lengths = [n for n, least in ((1, 256), (given.shape[-1], 32)) if n * channels >= least]
        columns = lengths[0] if lengths else cells
        rows, pixel = cells // columns, source.strides[-1]
        strides = *source.strides[:2], columns * pixel, pixel
        source = source._replace(shape=(*source.shape[:2], rows, columns), strides=strides)
    tall, wide = _pieces(rows, _PIECE_ROWS), _pieces(columns, max(_PIECE_ELEMENTS // channels, 1))
    is_last = tall.outputs == wide.outputs == 1
    pieces = Window((), window.maximum, False, window.divisor if is_last else 1)
    first = _plan_lines(pieces, (UNIT, tall, wide), source)
    if is_last or not first:
        return first

    shape = (*source.shape[:2], tall.outputs, wide.outputs)
    partials = Source(shape, (), empty.dtype, source.channels_last).dense()
    second = _plan_whole(window, partials)
    assert second is not None

    def in_two_stages(x: HostArray, out: HostArray, _: None, flag: Any) -> None:
        between = flat(np.empty(math.prod(shape), empty.dtype))
        first(x, between, None, flag)
        second(between, out, None, flag)

    return in_two_stages


def _pieces(length: int, most: int) -> WindowAxis:
    size = -(-length // -(-length // most))
    return WindowAxis(length, -(-length // size), size, size)
