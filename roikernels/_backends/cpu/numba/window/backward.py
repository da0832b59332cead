"""grad_x[cell] = the sum of grad[o] / divisor[o] over the windows o that tap the cell.

For a maximum it is the sum of grad[o] over those whose index is the cell. `grad` is (volumes, OD,
OH, OW, channels) and `grad_x` (volumes, D, H, W, channels). `shares` holds the reciprocals of the
divisors' factors along each axis.

A mean's gradient is gathered, here or in line_gradients.py, by a thread that owns some rows of
`grad_x`. A maximum's is scattered, as is that of irregular windows, by one that owns whole volumes.
"""

from roikernels._backends.cpu.numba.jit import kernel
from roikernels._backends.cpu.numba.simd.memory import (
    LINE,
    assign,
    fetch,
    get,
    prefetch,
    scalar,
    store,
)
from roikernels._backends.cpu.numba.simd.runs import clear
from roikernels._backends.cpu.numba.simd.vectors import Lanes, cast, fma, unroll_loops, zeros
from roikernels._backends.cpu.numba.window.rows import (
    Axes,
    PerAxis,
    Rows,
    has_tap,
    item_of,
    taps_on_input,
    windows_over,
)
from roikernels._core.device import HostArray


@kernel
def across_channels(
    first: int,
    stop: int,
    plan: Rows,
    axes: Axes,
    shares: PerAxis,
    lanes: Lanes,
    grad: HostArray,
    grad_x: HostArray,
    starts: HostArray,
    weights: HostArray,
) -> None:
    """The last two are scratch, for the windows that tap one cell."""
    deep, tall, wide = axes
    zero, channels = zeros(lanes), plan.channels
    for item in range(first, stop):
        volume, d, top, bottom, left, right, end = item_of(plan, item)
        d0, slices = windows_over(deep, d)
        for h in range(top, bottom):
            h0, rows = windows_over(tall, h)
            for w in range(left, right):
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
                to = (((volume * plan.depth + d) * plan.height + h) * plan.width + w) * channels
                newest = get(starts, max(count - 1, 0)) + channels  # which no cell has read yet
                for c in range(0, channels, len(lanes)):
                    total = zero
                    prefetch(grad, newest + c)
                    prefetch(grad, newest + c + LINE)
                    for n in range(count):
                        upstream = fetch(grad, get(starts, n) + c, 1, zero)
                        total = fma(upstream, get(weights, n), total)
                    store(grad_x, to + c, total, end - to - c)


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
    """Scatter each window in turn. An item is a volume."""
    deep, tall, wide = axes
    zero, cells = zeros(lanes), deep.length * tall.length * wide.length
    at = first * deep.outputs * tall.outputs * wide.outputs
    for volume in range(first, stop):
        clear(grad_x, volume * cells, (volume + 1) * cells, zero)
        for od in range(deep.outputs):
            d0, slices = taps_on_input(deep, od)
            for oh in range(tall.outputs):
                h0, rows = taps_on_input(tall, oh)
                for ow in range(wide.outputs):
                    w0, columns = taps_on_input(wide, ow)
                    share = get(shares[0], od) * get(shares[1], oh) * get(shares[2], ow)
                    value, at = scalar(grad, at) * share, at + 1
                    for d in range(d0, d0 + slices * deep.dilation, deep.dilation):
                        for h in range(h0, h0 + rows * tall.dilation, tall.dilation):
                            row = volume * cells + (d * tall.length + h) * wide.length + w0
                            step = len(lanes) if wide.dilation == 1 else 1
                            for done in range(0, columns, step):
                                to, count = row + done * wide.dilation, min(step, columns - done)
                                store(grad_x, to, fetch(grad_x, to, 1, zero) + value, count)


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
    """Global pooling."""
    for volume in range(first, stop):
        value = cast(scalar(grad, volume) / divisor, zeros(lanes))
        for to in range(volume * cells, (volume + 1) * cells, len(lanes)):
            store(grad_x, to, value, stop * cells - to)


@kernel
def scatter(
    first: int,
    stop: int,
    grad: HostArray,
    indices: HostArray,
    grad_x: HostArray,
    sizes: tuple[int, int, int, int],
    lanes: Lanes,
) -> None:
    """A maximum's gradient. An item is `block` channels of a volume."""
    unroll_loops()
    outputs, cells, channels, block = sizes
    blocks = -(-channels // block)
    for item in range(first, stop):
        volume, low = item // blocks, item % blocks * block
        base, high = volume * cells * channels, min(low + block, channels)
        cleared, end = base, base + cells * channels
        if blocks > 1:
            for at in range(base, end, channels):
                clear(grad_x, at + low, at + high, zeros(lanes))
            cleared = end
        if channels == 1:
            clear(grad_x, base, end, zeros(lanes))
            for at in range(volume * outputs, (volume + 1) * outputs):
                to = base + get(indices, at)
                assign(grad_x, to, get(grad_x, to) + scalar(grad, at))
            continue
        for at in range(volume * outputs * channels, (volume + 1) * outputs * channels, channels):
            last = 0
            for c in range(at + low, at + high):
                last = max(last, get(indices, c))
            if base + last * channels >= cleared:  # only just ahead, so the sums find it in cache
                start, cleared = cleared, base + (last + 1) * channels
                clear(grad_x, start, cleared, zeros(lanes))
            for c in range(low, high):
                to = base + get(indices, at + c) * channels + c
                assign(grad_x, to, get(grad_x, to) + scalar(grad, at + c))
        clear(grad_x, cleared, end, zeros(lanes))


@kernel
def scatter_few(
    first: int,
    stop: int,
    grad: HostArray,
    indices: HostArray,
    grad_x: HostArray,
    sizes: tuple[int, int, int],
    lanes: Lanes,
    sums: HostArray,
) -> None:
    """As `scatter`, through wider `sums` of one volume, of which it touches only what it needs."""
    outputs, cells, channels = sizes
    for volume in range(first, stop):
        base = volume * cells * channels
        clear(grad_x, base, base + cells * channels, zeros(lanes))
        for step in range(3):
            for at in range(
                volume * outputs * channels, (volume + 1) * outputs * channels, channels
            ):
                for c in range(channels):
                    to = get(indices, at + c) * channels + c
                    if step == 2:
                        assign(grad_x, base + to, get(sums, to))
                    else:
                        assign(sums, to, get(sums, to) + scalar(grad, at + c) if step else 0.0)
