"""These compositions pool windows. `x` is (N, C, *spatial), and a result may come with indices."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from roikernels._inputs.windows import Adaptive, Sliding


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


def _along(x: Tensor, axis: int, taps: Taps) -> Tensor:
    """Gather the windows along one axis, with their taps on a new last axis."""
    return x[(slice(None),) * (2 + axis) + (taps.cells,)].transpose(3 + axis, -1)


def _restored(reduced: Tensor, axis: int) -> Tensor:
    """Undo what `_along` did to the last axis, once the taps are gone."""
    order = list(range(reduced.dim()))
    return reduced.permute(order[: 3 + axis] + order[4 + axis :] + order[3 + axis : 4 + axis])


def _pooled_natively(geometry: Sliding, x: Tensor, maximum: bool) -> tuple[Tensor, bool]:
    """Pool with PyTorch's function, and say whether that is final or gives sums to divide."""
    rank, kernel, stride = x.dim() - 2, list(geometry.kernel_size), list(geometry.stride)
    padding = list(geometry.before)
    is_plain = geometry.before == geometry.after and not (geometry.same or geometry.ceil_mode)
    # PyTorch pads by half a window at most, and a volume to average must hold one without that.
    most = [k // 2 if maximum or rank < 3 else 0 for k in kernel]
    if not (is_plain and all(p <= n for p, n in zip(padding, most, strict=True))):
        pads = [
            p for axis in reversed(range(rank)) for p in _padding(geometry, axis, x.shape[2 + axis])
        ]
        x, padding, is_plain = (
            functional.pad(x, pads, value=-math.inf if maximum else 0.0),
            [0] * rank,
            False,
        )
    if maximum and rank == 1:  # max_pool1d would fix the length of a graph's input.
        sizes = [1, *kernel], [1, *stride], [0, *padding], [1, *geometry.dilation]
        return functional.max_pool2d(x[:, :, None], *sizes)[:, :, 0], True
    if maximum:
        pool = getattr(functional, f"max_pool{rank}d")
        return pool(x, kernel, stride, padding, list(geometry.dilation)), True
    is_mean = is_plain and not geometry.divisor_override
    pool = getattr(functional, f"avg_pool{rank}d")
    means = pool(x, kernel, stride, padding, False, geometry.count_include_pad or not is_mean)
    return (means, True) if is_mean else (means * math.prod(kernel), False)


def _is_global(geometry: Sliding | Adaptive) -> bool:
    return isinstance(geometry, Adaptive) and set(geometry.output_size) == {1}


def mean(geometry: Sliding | Adaptive, x: Tensor) -> list[Tensor]:
    rank, sums = x.dim() - 2, x
    if _is_global(geometry):
        return [x.mean(list(range(2, x.dim())), keepdim=True)]
    # PyTorch's own has no dilation, and ONNX Runtime's no float64.
    is_plain = isinstance(geometry, Sliding) and set(geometry.dilation) == {1}
    is_native = is_plain and x.dtype == torch.float32
    if isinstance(geometry, Sliding) and is_native:
        sums, is_divided = _pooled_natively(geometry, x, False)
        if is_divided:
            return [sums]
    divisor = geometry.divisor_override if isinstance(geometry, Sliding) else 0
    for axis in range(rank):
        taps = _taps(geometry, axis, x)
        if not is_native:
            is_real = taps.is_real[(slice(None), *[None] * (rank - 1 - axis))]
            sums = _restored(torch.where(is_real, _along(sums, axis, taps), 0.0).sum(-1), axis)
        if not divisor:
            sums = sums / taps.counts.to(x.dtype)[(slice(None), *[None] * (rank - 1 - axis))]
    return [sums / divisor if divisor else sums]


def maximum(geometry: Sliding | Adaptive, x: Tensor, with_indices: bool) -> list[Tensor]:
    if not with_indices and isinstance(geometry, Sliding) and x.is_floating_point():
        return [_pooled_natively(geometry, x, True)[0]]
    # The last axis goes first, so that row-major order breaks ties.
    best, cells = x, torch.arange(math.prod(x.shape[2:]), device=x.device)
    cells = cells.reshape(x.shape[2:]).expand_as(x)
    for axis in reversed(range(x.dim() - 2)):
        taps = _taps(geometry, axis, x)
        values, numbers = _along(best, axis, taps), _along(cells, axis, taps)
        winner = values.argmax(values.dim() - 1, keepdim=True)
        best, cells = (
            _restored(a.gather(a.dim() - 1, winner)[..., 0], axis) for a in (values, numbers)
        )
    return [best, cells]
