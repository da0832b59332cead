"""These functions size the work of each forward kernel, and run it on flat arrays."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from roikernels._core.device import DType, HostArray, Shape
from roikernels._core.geometry import Window, WindowAxis
from roikernels._core.layout import dense_strides, is_dense
from roikernels._core.types import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    LONG_SUM,
    UINT8,
    UINT16,
    is_floating,
    sum_type,
)
from roikernels._geometry.windows import most_taps
from roikernels._numba.simd.memory import compared_type, flat, memory_of, origin_of
from roikernels._numba.simd.vectors import REGISTER, lanes_for, lanes_of
from roikernels._numba.threads import run_shared
from roikernels._numba.window import forward as kernels
from roikernels._numba.window import lines, short
from roikernels._numba.window.lines import RADIX
from roikernels._numba.window.rows import (
    UNIT,
    Axes,
    Blocks,
    Strides,
    blocks_of,
    counts_of,
    has_short_extent,
    three_axes,
)

_BLOCK_BYTES = 2**14  # A block's lines take this many bytes, which is half of a core's L1 cache.
# Tall windows share lines of this many bytes, which stay in the L2 cache.
_SHARED_BYTES = 3 * 2**17
# A window with more elements than this in a row is read from the input itself.
_LONGEST_LINE = 2**18
_SHORT_WINDOW = 10  # A window with up to this many columns, and rows, is pooled in registers.
_LONG_WINDOW = 24  # This many cells repay a reduction across the lanes.
_SHARED_OVERLAP = 10  # With this many windows over a row, sharing saves more than its extra pass.
# Fetching or merging a vector's lanes one by one costs this many plain loads.
_FETCH_COST, _MERGE_COST = 6, 12
_MOST_UINT8_TERMS = 257  # A uint16 holds the sum of this many uint8 values.
# A global window is cut into such pieces, for threads and for accurate sums.
_PIECE_ROWS, _PIECE_ELEMENTS = 128, 2**13
_NO_PICKS: HostArray = np.empty(0, INT64)


class Source(NamedTuple):
    """This is an input's memory and layout, with the axes (N, C, *spatial) and strides in bytes."""

    memory: HostArray
    shape: Shape
    strides: Shape
    dtype: DType
    channels_last: bool
    origin: int = 0  # The first element is this far into `memory`.

    @property
    def channels(self) -> int:
        """Return how many channels lie side by side in memory."""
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


def source_of(x: HostArray, channels_last: bool) -> Source:
    origin = origin_of(x.shape, x.strides, x.itemsize)
    return Source(memory_of(x), x.shape, x.strides, x.dtype, channels_last, origin)


def _identity(window: Window, dtype: DType) -> Any:
    """Return the number that changes no result: zero for a sum, and the lowest for a maximum."""
    lowest = -np.inf if dtype.kind == "f" else np.iinfo(dtype).min
    return dtype.type(lowest if window.maximum else 0)


def _reduction(window: Window, axes: Axes, dtype: DType, terms: int) -> tuple[Any, Any]:
    """Return the kernels' `counts` and `empty`, in a type that can sum `terms` numbers."""
    if window.maximum:
        return None, _identity(window, compared_type(dtype))
    dtype = FLOAT64 if terms > LONG_SUM else sum_type(dtype)
    return counts_of(axes, window.count_padding, window.divisor, dtype), _identity(window, dtype)


def _outputs(source: Source, axes: Axes) -> int:
    return source.shape[0] * source.shape[1] * math.prod([axis.outputs for axis in axes])


def _suits_outputs(wide: WindowAxis, taps: int) -> bool:
    """Say whether to give each output a lane. Cells over two apart must be fetched one by one."""
    fetching = _FETCH_COST * taps * -(-wide.outputs // 16)
    merging = wide.outputs * (_MERGE_COST + taps / wide.kernel)
    return wide.stride <= 2 or (wide.kernel < 8 and fetching < merging)


def _is_unrolled(axes: Axes) -> bool:
    """Say whether channels-last windows are short and flat, and do not overlap."""
    are_short = all(0 < axis.kernel <= min(axis.stride, 4) for axis in axes[1:])
    return are_short and axes[0].kernel == axes[1].dilation == axes[2].dilation == 1


def pool_directly(window: Window, source: Source, out: HostArray, indices: Any) -> None:
    """Pool a dense input by reading each window's cells in turn."""
    axes = three_axes(window.axes)
    wide, taps, outputs = axes[2], math.prod(map(most_taps, axes)), _outputs(source, axes)
    counts, empty = _reduction(window, axes, source.dtype, taps)
    reach = math.prod(source.shape[2:]) + 32 * (wide.stride + wide.dilation) + wide.before
    numbers = partial(lanes_of, INT32 if reach + wide.after < 2**30 else INT64)
    plan = blocks_of(outputs, [axis.outputs for axis in axes], source.channels)
    work = math.prod(source.shape) + outputs * (taps / 4 + 1)
    share, arrays = (plan.items, work, plan, axes), (source.memory, out, indices)
    if source.channels > 1:
        is_unrolled = indices is None and _is_unrolled(axes)
        lanes = 16 if is_unrolled else len(lanes_for(empty.dtype, source.channels))
        unrolled = [(0,) * (axis.kernel * is_unrolled) for axis in axes[1:]]
        vectors = (empty,) * lanes, numbers(lanes), *unrolled
        run_shared(kernels.across_channels, *share, counts, *vectors, *arrays)
    elif indices is not None and has_short_extent(wide) and _suits_outputs(wide, taps):
        lanes = 16 if empty.itemsize < 8 else 8
        is_common = wide.kernel in (2, 3) and wide.stride <= 2 and source.dtype == FLOAT32
        sizes = (0,) * (wide.kernel * is_common), (0,) * (wide.stride * (wide.stride <= 2))
        run_shared(
            kernels.across_outputs, *share, (empty,) * lanes, numbers(lanes), *sizes, *arrays
        )
    else:
        run_shared(kernels.along_window, *share, counts, (empty,) * 8, numbers(8), *arrays)


def pool_sliding(window: Window, source: Source, out: HostArray) -> bool:
    """Pool down the columns and then along the rows, or return False if that does not suit."""
    axes = three_axes(window.axes)
    if axes != (UNIT, UNIT, *window.axes)[-3:]:  # Blocks were joined, which needs a dense array.
        if not source.is_dense():
            return False
        shape = (*source.shape[:2], *[axis.length for axis in axes])
        source = source._replace(shape=shape).dense()
    wide = axes[2]
    if _is_short(axes, source) and source.channels == 1:
        return _pool_short(window, axes, source, out)
    if source.channels % 16 == 0 and source.is_dense() and _is_unrolled(axes):
        return False  # No cell is read twice, so a second pass would save nothing.
    is_long = min(most_taps(wide), wide.length // wide.outputs) >= _LONG_WINDOW
    if is_long and source.channels == most_taps(axes[0]) == most_taps(axes[1]) == 1:
        return False  # Each window has one row, so a pass down the columns would only copy it.
    return _pool_lines(window, axes, source, out)


def _is_short(axes: Axes, source: Source) -> bool:
    """Say whether windows are short enough to be pooled in registers."""
    deep, tall, wide = axes
    fills_lanes = wide.stride > 2 or wide.kernel - wide.stride <= 4
    fits = fills_lanes and wide.kernel > 0 and max(wide.kernel, wide.stride) <= _SHORT_WINDOW
    fits = fits and wide.dilation == 1 and most_taps(deep) * most_taps(tall) <= _SHORT_WINDOW
    return fits and wide.length < 2**31 and is_floating(source.dtype) and source.has_dense_rows()


def _pool_short(window: Window, axes: Axes, source: Source, out: HostArray) -> bool:
    wide, taps = axes[2], math.prod(map(most_taps, axes))
    counts, empty = _reduction(window, axes, source.dtype, taps)
    plan = blocks_of(out.size, [axis.outputs for axis in axes], 1)
    stretch = (wide.stride if wide.stride <= 2 else 4) * REGISTER // empty.itemsize
    rows = min(axes[1].kernel, _SHORT_WINDOW)
    sizes = lanes_of(empty.dtype, stretch), (0,) * rows, (0,) * wide.kernel, (0,) * wide.stride
    arguments = plan, axes, source.in_elements(), counts, empty, *sizes, source.memory, out
    run_shared(short.pool, plan.items, math.prod(source.shape) + out.size, *arguments)
    return True


def _pool_lines(window: Window, axes: Axes, source: Source, out: HostArray) -> bool:
    """Run the kernel of lines.py, or return False if its lines cannot hold these windows."""
    (deep, tall, wide), channels = axes, source.channels
    span = (wide.kernel - 1) * wide.dilation + 1 if wide.kernel else most_taps(wide)
    down, spacing = most_taps(deep) * most_taps(tall), wide.length / wide.outputs
    fits = span * channels <= _LONGEST_LINE and span <= 2 * wide.length + 32
    if not fits or not source.has_dense_rows():
        return False

    is_short = (
        not window.maximum and source.dtype == UINT8 and _fit_short(wide, channels, down, span)
    )
    dtype = UINT16 if is_short else (compared_type if window.maximum else sum_type)(source.dtype)
    lanes = REGISTER // dtype.itemsize
    lane_step, is_picked = _second_pass(wide, channels, lanes)
    levels = _levels(wide, channels, lanes, lane_step)
    while is_short and down * RADIX**levels > _MOST_UINT8_TERMS:
        levels -= 1
    spans = _spans(wide.kernel or span, levels)
    counts, empty = _reduction(window, axes, source.dtype, max(down // RADIX, len(spans)))
    empty = UINT16.type(0) if is_short else empty
    last_type = INT32 if is_short and down * span > _MOST_UINT8_TERMS else empty.dtype
    lanes = REGISTER // empty.itemsize
    if counts and channels > 1 and lane_step:
        counts = *counts[:2], counts[2].repeat(channels)

    overlap = -(-tall.kernel // tall.stride) if tall.dilation == 1 else 0
    shares_rows = overlap >= _SHARED_OVERLAP
    rows = min(overlap, tall.outputs, 256) if shares_rows else 1
    budget = (_SHARED_BYTES // rows if shares_rows else _BLOCK_BYTES) // empty.itemsize // channels
    step = wide.stride if wide.kernel else math.ceil(spacing)
    # A narrower block would be mostly overlap.
    columns = max((budget - span) // step + 1, 2 * span // step - 1, 1)
    columns = -(-wide.outputs // -(-wide.outputs // columns))
    pitch = (((columns - 1) * step + span) * channels // lanes + 4) * lanes
    if not shares_rows:
        rows = min(max(_BLOCK_BYTES // (pitch * empty.itemsize), 1), tall.outputs)
    elif rows * pitch > 4 * _LONGEST_LINE:
        rows = max(4 * _LONGEST_LINE // pitch, 1)

    outputs, gap = _outputs(source, axes), channels * wide.dilation
    volumes = source.shape[0] * source.shape[1] // channels
    plan = Blocks(volumes, deep.outputs, tall.outputs, wide.outputs, channels, rows, columns)
    # Each level joins RADIX spans of the one before. The next stage joins a window's spans, and a
    # last one may copy the picked outputs. Stage n reads the line that is n pitches back.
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
    picks = _NO_PICKS
    if is_picked:
        picks = np.add.outer(np.arange(columns) * step * channels, np.arange(channels)).ravel()
    layout = lines.Lines(pitch, table, picks, lane_step, shares_rows)
    apart = (0,) * max(lane_step, 2)
    size = (len(stages) + rows) * pitch + (2 + len(apart)) * lanes
    run_shared(
        lines.pool,
        plan.items,
        math.prod(source.shape) + outputs * (min(down, 12) + len(spans)) / 4,
        *(plan, axes, source.in_elements(), layout, counts, empty, lanes_of(last_type, 1), apart),
        *(source.memory, out),
        scratch=lambda: (np.zeros(size, empty.dtype),),  # Stray denormals would slow spare lanes.
        most_threads=(math.prod(source.shape) + 2**22) // size,
    )
    return True


def _fit_short(wide: WindowAxis, channels: int, down: int, span: int) -> bool:
    """Say whether sums of bytes can have lines of 16 bits, which take half the work.

    The last stage may add a few spans in a wider type, unless windows are stored to be picked.
    """
    _, is_picked = _second_pass(wide, channels, REGISTER // UINT16.itemsize)
    return down * max(span if is_picked else span / RADIX, 1) <= _MOST_UINT8_TERMS


def _spans(taps: int, levels: int) -> list[tuple[int, int]]:
    """Return the level and first tap of each span of a window, longest first."""
    spans, at = [], 0
    for level in range(levels, -1, -1):
        firsts = range(at, taps - RADIX**level + 1, RADIX**level)
        spans += [(level, first) for first in firsts]
        at += len(firsts) * RADIX**level
    return spans


def _second_pass(wide: WindowAxis, channels: int, lanes: int) -> tuple[int, bool]:
    """Return the step between lanes, and whether to pool at every column and pick the outputs."""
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
    """Return the same cells with positive strides, longest first, and adjacent axes merged."""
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


def pool_whole(window: Window, given: Source, out: HostArray) -> bool:
    """Pool each whole plane in memory order, or return False if its layout does not suit.

    A large plane is pooled in pieces. A recursive call, with no `window.axes`, pools their results.
    """
    source, channels = _in_memory_order(given), given.channels
    cells, volumes = math.prod(source.shape[2:]), source.shape[0] * source.shape[1] // channels
    is_sparse = source.shape[-1] == 1 < cells and channels < 16
    if len(source.shape) > 4 or is_sparse or not source.has_dense_rows():
        return False
    is_signal = channels == 1 and given.is_dense() and given.shape[-1] == cells and window.axes
    window = Window((), window.maximum, False, window.divisor or cells)
    rows, columns = (1, *source.shape[2:])[-2:]
    counts, empty = _reduction(window, (UNIT, UNIT, UNIT), source.dtype, 1)
    pieces_of_row = columns * empty.itemsize // REGISTER // LONG_SUM
    if channels == 1 and max(rows, pieces_of_row) <= LONG_SUM:
        arguments = source.in_elements(), rows, columns, counts, empty, source.memory, out
        run_shared(kernels.whole_volumes, volumes, volumes * (cells + 32), *arguments)
        return True
    if is_signal:
        return False  # Each window has one row, so a pass down the columns would only copy it.

    if rows == 1:  # Any length of row will do, so take one that repays a pass.
        lengths = [n for n, least in ((1, 256), (given.shape[-1], 32)) if n * channels >= least]
        columns = lengths[0] if lengths else cells
        rows, pixel = cells // columns, source.strides[-1]
        strides = *source.strides[:2], columns * pixel, pixel
        source = source._replace(shape=(*source.shape[:2], rows, columns), strides=strides)
    tall, wide = _pieces(rows, _PIECE_ROWS), _pieces(columns, max(_PIECE_ELEMENTS // channels, 1))
    axes = UNIT, tall, wide
    if tall.outputs == wide.outputs == 1:
        return _pool_lines(window, axes, source, out)
    shape = (*source.shape[:2], tall.outputs, wide.outputs)
    memory = flat(np.empty(math.prod(shape), empty.dtype))
    pieces = Source(memory, shape, (), empty.dtype, source.channels_last).dense()
    is_pooled = _pool_lines(window._replace(divisor=1), axes, source, memory)
    return is_pooled and pool_whole(window, pieces, out)


def _pieces(length: int, most: int) -> WindowAxis:
    size = -(-length // -(-length // most))
    return WindowAxis(length, -(-length // size), size, size)
