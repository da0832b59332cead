"""grad_x[cell] = the sum of grad[o] / divisor[o] over the windows o that tap the cell.

`grad` is (volumes, OD, OH, OW, channels) and `grad_x` (volumes, D, H, W, channels). `shares` holds
the reciprocals of the divisors' factors along each axis.

It is gathered, here or in line_gradients.py, by a thread that owns some rows of `grad_x`. That of
irregular windows on a plane is scattered, by one that owns whole volumes.
"""

from roikernels._core.device import HostArray
from roikernels._core.geometry import WindowAxis
from roikernels._numba.jit import inline, kernel
from roikernels._numba.simd.memory import (
    LINE,
    assign,
    clear,
    fetch,
    get,
    load,
    prefetch,
    scalar,
    store,
)
from roikernels._numba.simd.vectors import (
    Lanes,
    Vector,
    cast,
    filled,
    fma,
    width,
    zeros,
)
from roikernels._numba.window.rows import (
    Axes,
    Blocks,
    PerAxis,
    has_tap,
    item_of,
    taps_on_input,
    windows_over,
)

_LEAST_PERIOD = 256  # A load from fewer elements back would wait for several stores.
_MANY_CHANNELS = 32  # This many channels are summed again as quickly as they are copied.


@inline
def _repeat(data: HostArray, at: int, stop: int, period: int, end: int, like: Vector) -> None:
    """Copy from `period` elements earlier. It may overreach up to `end`."""
    for to in range(at, stop, width(like)):
        store(data, to, fetch(data, to - period, 1, like), end - to)


@inline
def _run_end(axis: WindowAxis, cell: int, first: int, count: int) -> int:
    """Return the next cell that lies under other windows than `cell` does."""
    if axis.dilation > 1 or (axis.stride == 1 and axis.kernel and axis.outputs > 1):
        return cell + 1
    end = axis.length
    if first + count < axis.outputs:
        end = taps_on_input(axis, first + count)[0]
    if count:
        start, taps = taps_on_input(axis, first)
        end = min(end, start + taps)
    return max(end, cell + 1)


@kernel
def across_channels(
    first: int,
    stop: int,
    plan: Blocks,
    axes: Axes,
    shares: PerAxis,
    lanes: Lanes,
    grad: HostArray,
    grad_x: HostArray,
    starts: HostArray,
    weights: HostArray,
) -> None:
    """Gather a channels-last gradient. `starts` and `weights` are scratch for one cell's windows.

    Cells under the same windows are alike, so a run of them is summed once, and a row is copied.
    """
    deep, tall, wide = axes
    zero, channels = zeros(lanes), plan.channels
    whole, pitch = filled(weights.dtype.type(0)), plan.width * channels
    period = (_LEAST_PERIOD // channels + 1) * channels if channels < _MANY_CHANNELS else pitch
    for item in range(first, stop):
        volume, d, top, bottom, left, right, end = item_of(plan, item)
        (d0, slices), h0, rows = windows_over(deep, d), -1, 0
        for h in range(top, bottom):
            to = ((volume * plan.depth + d) * plan.height + h) * pitch + left * channels
            above, (h0, rows), w = (h0, rows), windows_over(tall, h), left
            # An item of several rows holds whole rows.
            if above == (h0, rows) and tall.dilation == 1:
                _repeat(grad_x, to, to + pitch, pitch, end, whole)
                continue
            while w < right:
                w0, columns = windows_over(wide, w)
                count = 0
                for od in range(d0, d0 + slices):
                    for oh in range(h0, h0 + rows):
                        if has_tap(deep, od, d) and has_tap(tall, oh, h):
                            row = ((volume * deep.outputs + od) * tall.outputs + oh) * wide.outputs
                            share = get(shares[0], od) * get(shares[1], oh)
                            for ow in range(w0, w0 + columns):
                                assign(starts, count, (row + ow) * channels)
                                assign(weights, count, share * get(shares[2], ow))
                                count += has_tap(wide, ow, w)
                run = min(_run_end(wide, w, w0, columns), right) - w
                w, last = w + run, to + run * channels
                newest = get(starts, max(count - 1, 0)) + channels  # No cell has read this yet.
                start, long_run, last = to, last, min(last, to + period)
                while to < last:
                    total = zero
                    for c in range(0, channels, len(lanes)):
                        total = zero
                        prefetch(grad, newest + c)
                        prefetch(grad, newest + c + LINE)
                        for n in range(count):
                            upstream = fetch(grad, get(starts, n) + c, 1, zero)
                            total = fma(upstream, get(weights, n), total)
                        store(grad_x, to + c, total, end - to - c)
                    to += channels
                    while to < last and channels <= len(lanes):
                        store(grad_x, to, total, end - to)
                        to += channels
                _repeat(grad_x, to, long_run, to - start, end, whole)
                to = long_run


@inline
def _add_windows(
    grad: HostArray,
    at: int,
    wide: WindowAxis,
    share: float,
    shares: HostArray,
    grad_x: HostArray,
    row: int,
    zero: Vector,
) -> None:
    """Add a row of windows to a row of cells. Partial vectors would stall, so tails are scalar."""
    for ow in range(wide.outputs):
        w0, columns = taps_on_input(wide, ow)
        value, to = scalar(grad, at + ow) * (share * get(shares, ow)), row + w0
        while columns >= width(zero) and wide.dilation == 1:
            store(grad_x, to, load(grad_x, to, zero) + value)
            to, columns = to + width(zero), columns - width(zero)
        while columns > 0:
            assign(grad_x, to, get(grad_x, to) + value)
            to, columns = to + wide.dilation, columns - 1


@kernel
def along_window(
    first: int,
    stop: int,
    axes: Axes,
    shares: PerAxis,
    lanes: Lanes,
    grad: HostArray,
    grad_x: HostArray,
) -> None:
    """Scatter the windows over a row in turn, or copy the row above. An item is a volume."""
    deep, tall, wide = axes
    zero, pitch = zeros(lanes), wide.length
    to, end = first * deep.length * tall.length * pitch, stop * deep.length * tall.length * pitch
    for volume in range(first, stop):
        for d in range(deep.length):
            (d0, slices), h0, rows = windows_over(deep, d), -1, 0
            for h in range(tall.length):
                above, (h0, rows), row, to = (h0, rows), windows_over(tall, h), to, to + pitch
                if above == (h0, rows) and tall.dilation == 1:
                    _repeat(grad_x, row, to, pitch, end, zero)
                    continue
                clear(grad_x, row, to, zero)
                for od in range(d0, d0 + slices):
                    for oh in range(h0, h0 + rows):
                        if has_tap(deep, od, d) and has_tap(tall, oh, h):
                            at = ((volume * deep.outputs + od) * tall.outputs + oh) * wide.outputs
                            share = get(shares[0], od) * get(shares[1], oh)
                            _add_windows(grad, at, wide, share, shares[2], grad_x, row, zero)


@kernel
def fill_volumes(
    first: int,
    stop: int,
    cells: int,
    divisor: float,
    lanes: Lanes,
    grad: HostArray,
    grad_x: HostArray,
) -> None:
    """Fill each volume with its share of the gradient of a global mean."""
    for volume in range(first, stop):
        value = cast(scalar(grad, volume) / divisor, zeros(lanes))
        for to in range(volume * cells, (volume + 1) * cells, len(lanes)):
            store(grad_x, to, value, stop * cells - to)
