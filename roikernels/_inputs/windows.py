"""From kernel, stride and padding to the windows along each axis."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from roikernels._device import HostArray, Shape
from roikernels._inputs import limits, options
from roikernels._operators import WindowAxis

Padding = str | tuple[int, int]


def read_windows(
    sides: Shape, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> tuple[WindowAxis, ...]:
    return _axes(
        sides, *read_sliding(len(sides), kernel_size, stride, padding, dilation, ceil_mode)
    )


def read_sliding(
    rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> tuple[Shape, Shape, tuple[Padding, ...], Shape, bool]:
    """The options with one entry per axis, checked as far as the rank alone allows."""
    kernels = options.per_axis(kernel_size, "kernel_size", rank, 1, math.inf)
    strides = kernels if stride is None else options.per_axis(stride, "stride", rank, 1, math.inf)
    dilations = options.per_axis(dilation, "dilation", rank, 1, math.inf)
    paddings = _read_padding(padding, rank)
    return kernels, strides, paddings, dilations, options.flag(ceil_mode, "ceil_mode")


def read_adaptive_windows(sides: Shape, output_size: Any) -> tuple[WindowAxis, ...]:
    counts = options.per_axis(output_size, "output_size", len(sides), 1, limits.RESULT_BYTES)
    return tuple(
        [
            WindowAxis(n, count, 0) if n % count else WindowAxis(n, count, n // count, n // count)
            for n, count in zip(sides, counts, strict=True)
        ]
    )


def check_indices(indices: HostArray, sides: Shape) -> None:
    cells = math.prod(sides)
    if indices.view(np.uint64).max(initial=0) >= cells:
        raise ValueError(
            f"indices must be flat over the spatial axes {sides} of x, from 0 to {cells - 1}, "
            f"got values from {indices.min()} to {indices.max()}"
        )


def _read_padding(padding: Any, rank: int) -> tuple[Padding, ...]:
    if isinstance(padding, str):
        return (options.choice(padding.lower(), "padding", ("valid", "same")),) * rank
    if not options.is_sequence(padding):
        return (_read_pair(padding),) * rank
    if len(padding) != rank:
        raise ValueError(
            f"padding must be an integer, 'valid', 'same', or {rank} integers or (before, after) "
            f"pairs, one per spatial axis, got {padding!r}"
        )
    return tuple([_read_pair(item) for item in padding])


def _read_pair(item: Any) -> tuple[int, int]:
    if options.is_sequence(item) and len(item) != 2:
        raise ValueError(f"padding of one axis must be an integer or (before, after), got {item!r}")
    before, after = options.per_axis(item, "padding", 2, 0, math.inf)
    return before, after


@lru_cache(maxsize=256)
def _axes(
    sides: Shape,
    kernels: Shape,
    strides: Shape,
    paddings: tuple[Padding, ...],
    dilations: Shape,
    ceil_mode: bool,
) -> tuple[WindowAxis, ...]:
    each = zip(sides, kernels, strides, paddings, dilations, strict=True)
    return tuple(_axis(number, *axis, ceil_mode) for number, axis in enumerate(each))


def _axis(
    number: int, n: int, kernel: int, stride: int, padding: Padding, dilation: int, ceil_mode: bool
) -> WindowAxis:
    span = (kernel - 1) * dilation + 1
    if isinstance(padding, str):
        ceil_mode = False
        total = max((-(-n // stride) - 1) * stride + span - n, 0) if padding == "same" else 0
        padding = total // 2, total - total // 2
    before, after = padding
    sizes = (
        f"spatial axis {number} has size {n}, kernel_size {kernel}, stride {stride}, "
        f"padding {padding} and dilation {dilation}"
    )
    most = max(n, limits.WINDOW)
    if max(span, stride, dilation, before, after) > most:
        raise ValueError(f"a window's span, stride and padding must be at most {most}, but {sizes}")

    room = n + before + after - span
    outputs = (-(-room // stride) if ceil_mode else room // stride) + 1
    if ceil_mode and (outputs - 1) * stride - before >= n:
        outputs -= 1
    if outputs < 1:
        raise ValueError(f"a window of {span} cells must fit the padded input, but {sizes}")

    # A window that starts in the padding can stop short of the input or step over it.
    misses = before >= span or (outputs - 1) * stride - before >= n
    if not misses and dilation > n:
        starts = np.arange(-before, min(0, outputs * stride - before), stride)
        misses = bool((starts % dilation >= n).any())
    if misses:
        raise ValueError(f"every window must hold an input cell, not only padding, but {sizes}")
    return WindowAxis(n, outputs, kernel, stride, before, after, dilation if kernel > 1 else 1)
