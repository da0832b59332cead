"""These compositions pool windows. `x` is (N, C, *spatial), and a result may come with indices."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from roikernels._inputs.windows import Adaptive, Sliding

_MOST_PARTS = 16  # More would make a graph slow to export.


class Taps(NamedTuple):
    """This lists the cells that each window reads along one axis."""

    cells: Tensor  # (outputs, taps), where a tap that is off the input repeats one that is on it
    is_real: Tensor
    counts: Tensor  # (outputs,): what a sum is divided by


def _span(geometry: Sliding, axis: int) -> int:
    return (geometry.kernel_size[axis] - 1) * geometry.dilation[axis] + 1


def _padding(geometry: Sliding, axis: int, n: Any) -> tuple[Any, Any]:
    """Return the padding before and after in which just our windows fit. A negative one crops."""
    stride, span, after = geometry.stride[axis], _span(geometry, axis), geometry.after[axis]
    if geometry.same:
        total = span - 1 - (n - 1) % stride if stride > 1 else span - 1
        before = (total + abs(total)) // 4 if span < stride else total // 2
        return before, total - before
    return geometry.before[axis], min(after + stride - 1, span - 1) if geometry.ceil_mode else after


def _taps(geometry: Sliding | Adaptive, axis: int, x: Tensor) -> Taps:
    n = x.shape[2 + axis]

    def numbers(count: Any) -> Tensor:
        return torch.arange(count, device=x.device)

    if isinstance(geometry, Adaptive):
        outputs = geometry.output_size[axis]
        window = numbers(outputs)[:, None]
        cells = window * n // outputs + numbers(n // outputs + 2)
        is_real = counted = cells < ((window + 1) * n + outputs - 1) // outputs
    else:
        stride, (before, after) = geometry.stride[axis], _padding(geometry, axis, n)
        window = numbers((n + before + after - _span(geometry, axis)) // stride + 1)[:, None]
        cells = (
            window * stride - before + numbers(geometry.kernel_size[axis]) * geometry.dilation[axis]
        )
        is_real = counted = (cells >= 0) & (cells < n)
        if geometry.count_include_pad:
            counted = cells < n + (after if geometry.same else geometry.after[axis])
    first = cells.gather(1, is_real.to(torch.int32).argmax(1, keepdim=True))
    return Taps(torch.where(is_real, cells, first), is_real, counted.long().sum(1))


def _along(x: Tensor, axis: int, cells: Tensor) -> Tensor:
    """Gather the windows along one axis, with their taps on a new axis after it."""
    return x[(slice(None),) * (2 + axis) + (cells,)]


def _trailing(values: Tensor, axis: int, rank: int) -> Tensor:
    """Add an axis of length 1 for each spatial axis after `axis`."""
    return values[(..., *[None] * (rank - 1 - axis))]


def _padded(geometry: Sliding, x: Tensor, fill: float, most: list[int]) -> tuple[Tensor, list[int]]:
    """Return `x`, padded unless PyTorch's function can pad it by `most`, and what that must add."""
    is_even = geometry.before == geometry.after and not (geometry.same or geometry.ceil_mode)
    if is_even and all(p <= n for p, n in zip(geometry.before, most, strict=True)):
        return x, list(geometry.before)
    axes = reversed(range(len(most)))
    pads = [p for axis in axes for p in _padding(geometry, axis, x.shape[2 + axis])]
    return functional.pad(x, pads, value=fill), [0] * len(most)


def _native_maximum(
    geometry: Sliding, x: Tensor, with_indices: bool, for_onnx: bool
) -> list[Tensor]:
    """Pool floats with PyTorch's function."""
    rank, most, keys = x.dim() - 2, [k // 2 for k in geometry.kernel_size], x
    if with_indices and not for_onnx:
        # The first NaN must win as the first of equals does, and padding never.
        keys = x.detach().nan_to_num(math.inf)
    padded, padding = _padded(geometry, keys, -math.inf, most)
    sizes = [list(geometry.kernel_size), list(geometry.stride), padding, list(geometry.dilation)]
    if rank == 1:  # max_pool1d would fix the length of a graph's input.
        sizes = [[one, *size] for one, size in zip((1, 1, 0, 1), sizes, strict=True)]
    pool: Any = functional.max_pool3d if rank == 3 else functional.max_pool2d
    found = pool(padded[:, :, None] if rank == 1 else padded, *sizes, False, with_indices)
    results = [a[:, :, 0] if rank == 1 else a for a in (found if with_indices else [found])]
    if with_indices and padded is not keys:
        cells = torch.arange(math.prod(x.shape[2:]), device=x.device).reshape(1, 1, *x.shape[2:])
        results[1] = _padded(geometry, cells, 0, most)[0].flatten()[results[1]]
    if keys is not x:
        results[0] = x.flatten(2).gather(2, results[1].flatten(2)).reshape(results[1].shape)
    return results


def _native_mean(geometry: Sliding, x: Tensor) -> tuple[Tensor, bool]:
    """Pool with PyTorch's function, and say whether that gives the means or only sums to divide."""
    rank, kernel = x.dim() - 2, list(geometry.kernel_size)
    # A volume must hold a window without PyTorch's padding.
    padded, padding = _padded(geometry, x, 0.0, [k // 2 if rank < 3 else 0 for k in kernel])
    is_mean = padded is x and not geometry.divisor_override
    options = list(geometry.stride), padding, False, geometry.count_include_pad or not is_mean
    means = getattr(functional, f"avg_pool{rank}d")(padded, kernel, *options)
    return (means, True) if is_mean else (means * math.prod(kernel), False)


def _simplified(geometry: Sliding | Adaptive, x: Tensor) -> Sliding | Adaptive:
    """Turn adaptive windows into sliding ones, if the input's sizes are fixed and divide evenly."""
    if isinstance(geometry, Sliding):
        return geometry
    pairs = list(zip(x.shape[2:], geometry.output_size, strict=True))
    if not all(type(n) is int and n % outputs == 0 for n, outputs in pairs):
        return geometry
    kernel, zeros = tuple([n // outputs for n, outputs in pairs]), (0,) * len(pairs)
    return Sliding(kernel, kernel, zeros, zeros, False, (1,) * len(pairs), False, False)


def _channel_parts(geometry: Sliding | Adaptive, x: Tensor) -> Sequence[Tensor]:
    """Split the channels, so that the gathered windows of a part take about as much room as `x`."""
    if isinstance(geometry, Adaptive):
        return [x]
    copies = max(-(-k // s) for k, s in zip(geometry.kernel_size, geometry.stride, strict=True))
    return x.chunk(min(copies // 2 + 1, _MOST_PARTS), 1)


def _is_global(geometry: Sliding | Adaptive) -> bool:
    return isinstance(geometry, Adaptive) and set(geometry.output_size) == {1}


def _gathered_sums(x: Tensor, taps: list[Taps]) -> Tensor:
    for axis, own in enumerate(taps):
        is_real = _trailing(own.is_real, axis, len(taps))
        x = torch.where(is_real, _along(x, axis, own.cells), 0.0).sum(3 + axis)
    return x


def mean(geometry: Sliding | Adaptive, x: Tensor) -> list[Tensor]:
    if _is_global(geometry):
        return [x.mean(list(range(2, x.dim())), keepdim=True)]
    rank, geometry, sums = x.dim() - 2, _simplified(geometry, x), None
    # PyTorch's own has no dilation, and ONNX Runtime's no float64.
    if isinstance(geometry, Sliding) and set(geometry.dilation) == {1} and x.dtype == torch.float32:
        sums, is_divided = _native_mean(geometry, x)
        if is_divided:
            return [sums]
    taps = [_taps(geometry, axis, x) for axis in range(rank)]
    if sums is None:
        sums = torch.cat([_gathered_sums(part, taps) for part in _channel_parts(geometry, x)], 1)
    if isinstance(geometry, Sliding) and geometry.divisor_override:
        return [sums / geometry.divisor_override]
    counts = [_trailing(own.counts.to(x.dtype), axis, rank) for axis, own in enumerate(taps)]
    return [sums / math.prod(counts)]


def _gathered_maxima(x: Tensor, taps: list[Taps]) -> tuple[Tensor, Tensor]:
    """Return the maxima and their indices. The last axis goes first, so that rows break ties."""
    indices: Any = None
    step: Any = 1
    for axis, own in reversed(list(enumerate(taps))):
        window = _trailing(torch.arange(own.cells.shape[0], device=x.device), axis, len(taps))
        winner = _along(x.detach(), axis, own.cells).max(3 + axis)[1]
        cell = own.cells.flatten()[window * own.cells.shape[1] + winner]
        indices = cell if indices is None else indices.gather(2 + axis, cell) + cell * step
        x, step = x.gather(2 + axis, cell), step * x.shape[2 + axis]
    return x, indices


def maximum(
    geometry: Sliding | Adaptive, x: Tensor, with_indices: bool, for_onnx: bool
) -> list[Tensor]:
    if _is_global(geometry):
        return [_trailing(a, 0, x.dim() - 1) for a in x.flatten(2).max(2)]
    geometry = _simplified(geometry, x)
    if isinstance(geometry, Sliding) and x.is_floating_point():
        return _native_maximum(geometry, x, with_indices, for_onnx)
    taps = [_taps(geometry, axis, x) for axis in range(x.dim() - 2)]
    parts = [_gathered_maxima(part, taps) for part in _channel_parts(geometry, x)]
    return [torch.cat(results, 1) for results in zip(*parts, strict=True)]
