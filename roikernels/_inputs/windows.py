"""These classes turn kernel, stride and padding into the windows along each axis."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from roikernels._core.device import HostArray, Shape
from roikernels._core.geometry import Window, WindowAxis
from roikernels._inputs import limits, options

_MOST = 2**62  # Every option must fit 64 bits.


@dataclass(frozen=True, slots=True)
class Sliding:
    """This holds the options of sliding windows, one per axis, for an input of any size."""

    kernel_size: Shape
    stride: Shape
    before: Shape
    after: Shape
    same: bool  # If set, pad as TensorFlow's "SAME" does, whatever `before` and `after` say.
    dilation: Shape
    ceil_mode: bool
    count_include_pad: bool
    divisor_override: int = 0  # 0 means that there is none.

    boxes: ClassVar[None] = None

    def window(self, sides: Shape, maximum: bool) -> Window:
        axes = tuple(map(self._axis, range(len(sides)), sides))
        return Window(axes, maximum, self.count_include_pad, self.divisor_override)

    def _axis(self, number: int, n: int) -> WindowAxis:
        kernel, stride = self.kernel_size[number], self.stride[number]
        dilation, before, after = self.dilation[number], self.before[number], self.after[number]
        span = (kernel - 1) * dilation + 1
        if self.same:
            total = max((-(-n // stride) - 1) * stride + span - n, 0)
            before, after = total // 2, total - total // 2
        room = n + before + after - span
        outputs = (-(-room // stride) if self.ceil_mode else room // stride) + 1
        if self.ceil_mode and (outputs - 1) * stride - before >= n:
            outputs -= 1

        most = max(n, limits.WINDOW)
        if max(span, stride, dilation, before, after) > most:
            rule = f"a window's span, stride and padding must be at most {most}"
        elif outputs < 1:
            rule = f"a window of {span} cells must fit the padded input"
        elif (
            before >= span
            or (outputs - 1) * stride - before >= n
            or (dilation > n and _steps_over(n, outputs, stride, before, dilation))
        ):
            rule = "every window must hold an input cell, not only padding"
        else:
            dilation = dilation if kernel > 1 else 1
            return WindowAxis(n, outputs, kernel, stride, before, after, dilation)
        raise ValueError(
            f"{rule}, but spatial axis {number} has size {n}, kernel_size {kernel}, "
            f"stride {stride}, padding {before, after} and dilation {dilation}"
        )


@dataclass(frozen=True, slots=True)
class Adaptive:
    """This holds the options of windows that give a stated number of outputs."""

    output_size: Shape

    boxes: ClassVar[None] = None

    def window(self, sides: Shape, maximum: bool) -> Window:
        axes = [
            WindowAxis(n, count, 0) if n % count else WindowAxis(n, count, n // count, n // count)
            for n, count in zip(sides, self.output_size, strict=True)
        ]
        return Window(tuple(axes), maximum)


def describe_sliding(
    rank: int,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    count_include_pad: Any = False,
    divisor_override: Any = None,
) -> Sliding:
    """Check the options as far as the number of spatial axes alone allows."""
    kernels = options.per_axis(kernel_size, "kernel_size", rank, 1, _MOST)
    strides = kernels if stride is None else options.per_axis(stride, "stride", rank, 1, _MOST)
    dilations = options.per_axis(dilation, "dilation", rank, 1, _MOST)
    named = isinstance(padding, str) and options.choice(padding, "padding", ("valid", "same"))
    before, after = _read_padding(0 if named else padding, rank)
    return Sliding(
        kernels,
        strides,
        before,
        after,
        named == "same",
        dilations,
        options.flag(ceil_mode, "ceil_mode") and not named,
        options.flag(count_include_pad, "count_include_pad"),
        0 if divisor_override is None else _read_divisor(divisor_override),
    )


def describe_adaptive(rank: int, output_size: Any) -> Adaptive:
    return Adaptive(options.per_axis(output_size, "output_size", rank, 1, limits.RESULT_BYTES))


def bad_indices(indices: HostArray, sides: Shape) -> ValueError:
    return ValueError(
        f"indices must be flat over the spatial axes {sides} of x, from 0 to "
        f"{math.prod(sides) - 1}, got values from {indices.min()} to {indices.max()}"
    )


def _read_divisor(value: Any) -> int:
    divisor = options.integer(value, "divisor_override", -_MOST, _MOST)
    if divisor == 0:
        raise ValueError("divisor_override must not be 0; pass None to divide by the taps")
    return divisor


def _read_padding(padding: Any, rank: int) -> tuple[Shape, Shape]:
    """Return the padding before each axis, and that after it."""
    if not options.is_sequence(padding := options.unwrapped(padding, "padding")):
        both = options.per_axis(padding, "padding", rank, 0, _MOST)
        return both, both
    if len(padding) == 1 and not options.is_sequence(padding[0]):
        padding = [padding[0]] * rank
    if len(padding) != rank:
        raise ValueError(
            f"padding must be an integer, 'valid', 'same', or {rank} integers or (before, after) "
            f"pairs, one per spatial axis, got {options.shown(padding)}"
        )
    pairs = [_read_pair(item) for item in padding]
    return tuple([pair[0] for pair in pairs]), tuple([pair[1] for pair in pairs])


def _read_pair(item: Any) -> Shape:
    if options.is_sequence(item) and len(item) != 2:
        raise ValueError(
            f"padding of one axis must be an integer or (before, after), got {options.shown(item)}"
        )
    return options.per_axis(item, "padding", 2, 0, _MOST)


def _steps_over(n: int, outputs: int, stride: int, before: int, dilation: int) -> bool:
    """Say whether a window that starts in the padding has no tap on the `n` cells."""
    starts = np.arange(-before, min(0, outputs * stride - before), stride)
    return bool((starts % dilation >= n).any())
