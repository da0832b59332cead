"""grad_x[cell] = the sum of grad[o] over the windows o whose index is the cell.

The shapes are those of backward.py. A thread owns whole volumes, or some of their channels. At an
index that is no cell it sets `is_bad` and stops.
"""

import math
from typing import Any

import numpy as np

from roikernels._core.device import DType, HostArray
from roikernels._core.types import UINT8, sum_type
from roikernels._numba.jit import as_int64, inline, kernel
from roikernels._numba.simd.memory import LINE, assign, clear, flat, get, scalar
from roikernels._numba.simd.vectors import Lanes, lanes_of, unroll_loops, zeros
from roikernels._numba.threads import run_shared, threads_for

# With this many cells an output, three passes over the outputs beat two over the cells.
_FEW_OUTPUTS = 12
_CLEARED_TOGETHER = 2**10  # Small volumes are cleared this many elements at a time.


@inline
def _refuses(index: Any, cells: int, is_bad: HostArray) -> bool:
    if np.uint64(index) < np.uint64(cells):
        return False
    assign(is_bad, 0, 1)
    return True


@kernel
def _scatter(
    first: int,
    stop: int,
    grad: HostArray,
    indices: HostArray,
    grad_x: HostArray,
    sizes: tuple[int, int, int, int],
    lanes: Lanes,
    is_bad: HostArray,
) -> None:
    """Scatter `block` channels of a volume for each item, clearing just ahead of the sums."""
    unroll_loops()
    outputs, cells, channels, block = sizes
    blocks, size, zero = -(-channels // block), cells * channels, zeros(lanes)
    (volume, part), cleared = divmod(first, blocks), first // blocks * size
    for _ in range(first, stop):
        low, base, start = part * block, volume * size, volume * outputs * channels
        high, end = min(low + block, channels), base + size
        if blocks > 1:
            for at in range(base, end, channels):
                clear(grad_x, at + low, at + high, zero)
            cleared = end
        elif cleared < end and (channels <= LINE or size < _CLEARED_TOGETHER):
            cleared, earlier = min(max(end, cleared + _CLEARED_TOGETHER), stop * size), cleared
            clear(grad_x, earlier, cleared, zero)
        if channels == 1:
            for at in range(start, start + outputs):
                index = get(indices, at)
                if _refuses(index, cells, is_bad):
                    return
                assign(grad_x, base + index, get(grad_x, base + index) + scalar(grad, at))
        elif cleared >= end and blocks == 1:
            own = base
            for at in range(start, start + outputs * channels):
                index = get(indices, at)
                if _refuses(index, cells, is_bad):
                    return
                to, own = own + index * channels, own + 1 if own + 1 < base + channels else base
                assign(grad_x, to, get(grad_x, to) + scalar(grad, at))
        else:
            for at in range(start, start + outputs * channels, channels):
                last = np.uint64(0)
                for c in range(at + low, at + high):
                    last = max(last, np.uint64(get(indices, c)))
                if _refuses(last, cells, is_bad):
                    return
                if base + as_int64(last) * channels >= cleared:
                    earlier, cleared = cleared, base + (as_int64(last) + 1) * channels
                    clear(grad_x, earlier, cleared, zero)
                for c in range(low, high):
                    to = base + get(indices, at + c) * channels + c
                    assign(grad_x, to, get(grad_x, to) + scalar(grad, at + c))
            clear(grad_x, cleared, end, zero)
            cleared = end
        volume, part = (volume, part + 1) if part + 1 < blocks else (volume + 1, as_int64(0))


@kernel
def _scatter_few(
    first: int,
    stop: int,
    grad: HostArray,
    indices: HostArray,
    grad_x: HostArray,
    sizes: tuple[int, int, int],
    lanes: Lanes,
    is_bad: HostArray,
    sums: HostArray,
) -> None:
    """Scatter through wider `sums` for one volume, touching only the cells that get a gradient."""
    outputs, cells, channels = sizes
    for volume in range(first, stop):
        base, start = volume * cells * channels, volume * outputs * channels
        clear(grad_x, base, base + cells * channels, zeros(lanes))
        for step in range(3):
            for at in range(start, start + outputs * channels, channels):
                for c in range(channels):
                    index = get(indices, at + c)
                    if _refuses(index, cells, is_bad):
                        return
                    to = index * channels + c
                    if step == 2:
                        assign(grad_x, base + to, get(sums, to))
                    else:
                        assign(sums, to, get(sums, to) + scalar(grad, at + c) if step else 0.0)


def are_few(grad: HostArray, grad_x: HostArray) -> bool:
    """Say whether `scatter` can take a `grad_x` that does not have the type of the sums."""
    return grad.size * _FEW_OUTPUTS < grad_x.size


def scatter(
    grad: HostArray, indices: HostArray, grad_x: HostArray, dtype: DType, channels: int
) -> None:
    """Add each gradient at its index, or raise IndexError if one is out of range."""
    cells, outputs = math.prod(grad_x.shape[2:]), math.prod(grad.shape[2:])
    volumes, work = grad_x.size // (cells * channels), grad_x.size + 8 * grad.size
    arrays, is_bad = (flat(grad), flat(indices), flat(grad_x)), np.zeros(1, UINT8)
    lanes = lanes_of(sum_type(grad_x.dtype), 16)
    if grad_x.dtype != dtype:
        given = *arrays, (outputs, cells, channels), lanes, is_bad
        run_shared(
            _scatter_few,
            volumes,
            work,
            *given,
            scratch=lambda: (np.empty(cells * channels, dtype),),
        )
    else:
        blocks = -(-threads_for(work) // volumes) if channels > LINE else 1
        block = min(-(-channels // (LINE * blocks)) * LINE, channels)
        sizes = outputs, cells, channels, block
        run_shared(_scatter, volumes * -(-channels // block), work, *arrays, sizes, lanes, is_bad)
    if is_bad[0]:
        raise IndexError
