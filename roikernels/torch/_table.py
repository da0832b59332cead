"""The thirteen operators, and what their calls carry through PyTorch's dispatcher."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from roikernels._device import Shape
from roikernels._inputs import limits, options
from roikernels._inputs.windows import read_adaptive_windows, read_sliding, read_windows
from roikernels._operators import (
    Align,
    BinMax,
    BinMean,
    Deformable,
    Perspective,
    Precise,
    Rotated,
    Window,
)
from roikernels._ops.align import describe_align
from roikernels._ops.multiscale import describe_pyramid
from roikernels._ops.perspective import describe_perspective
from roikernels._ops.prroi import describe_precise
from roikernels._ops.psroi import describe_bin_mean, describe_deformable
from roikernels._ops.roi_pool import describe_bin_max
from roikernels._ops.rotated import describe_rotated


class Sliding(NamedTuple):
    """The options of sliding windows. Unlike `Window`, they hold for an input of any size."""

    kernel_size: Shape
    stride: Shape
    before: Shape
    after: Shape
    same: bool
    dilation: Shape
    ceil_mode: bool
    count_include_pad: bool

    def window(self, sides: Shape, maximum: bool) -> Window:
        padding = "same" if self.same else tuple(zip(self.before, self.after, strict=True))
        axes = read_windows(
            sides, self.kernel_size, self.stride, padding, self.dilation, self.ceil_mode
        )
        return Window(axes, maximum, self.count_include_pad)


class Adaptive(NamedTuple):
    """The options of adaptive windows."""

    output_size: Shape

    def window(self, sides: Shape, maximum: bool) -> Window:
        return Window(read_adaptive_windows(sides, self.output_size), maximum)


@lru_cache(maxsize=256)
def window_of(windows: Sliding | Adaptive, maximum: bool, sides: Shape) -> Window:
    return windows.window(sides, maximum)


def describe_sliding(
    sides: Shape,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    count_include_pad: Any = False,
) -> Sliding:
    given = kernel_size, stride, padding, dilation, ceil_mode
    kernels, strides, paddings, dilations, ceil_mode = read_sliding(len(sides), *given)
    pairs = [(0, 0) if isinstance(pair, str) else pair for pair in paddings]
    before, after = tuple([pair[0] for pair in pairs]), tuple([pair[1] for pair in pairs])
    if max(*kernels, *strides, *dilations, *before, *after) >= 2**63:
        read_windows(sides, *given)  # raises, and more clearly than the dispatcher would
    return Sliding(
        kernels,
        strides,
        before,
        after,
        paddings[0] == "same",
        dilations,
        ceil_mode and not isinstance(padding, str),
        options.flag(count_include_pad, "count_include_pad"),
    )


def describe_adaptive(sides: Shape, output_size: Any) -> Adaptive:
    most = limits.RESULT_BYTES
    return Adaptive(options.per_axis(output_size, "output_size", len(sides), 1, most))


class Row(NamedTuple):
    """One operator."""

    kind: Any  # a named tuple, whose fields are the last arguments of its ops
    describe: Callable[..., Any]  # checks the public options and returns a `kind`
    geometry: str = ""  # the argument besides x that has a gradient
    maximum: bool = False


ROWS = {
    "roi_align": Row(Align, describe_align, "boxes"),
    "psroi_align": Row(Align, describe_align),
    "multiscale_roi_align": Row(Align, describe_pyramid, "boxes"),
    "prroi_pool": Row(Precise, describe_precise, "boxes"),
    "psroi_pool": Row(BinMean, describe_bin_mean),
    "deformable_psroi_pool": Row(Deformable, describe_deformable, "offsets"),
    "roi_pool": Row(BinMax, describe_bin_max, maximum=True),
    "roi_align_rotated": Row(Rotated, describe_rotated),
    "roi_perspective_transform": Row(Perspective, describe_perspective),
    "max_pool": Row(Sliding, describe_sliding, maximum=True),
    "avg_pool": Row(Sliding, describe_sliding),
    "adaptive_max_pool": Row(Adaptive, describe_adaptive, maximum=True),
    "adaptive_avg_pool": Row(Adaptive, describe_adaptive),
}


class Setup(NamedTuple):
    """What an operator's ops have in common."""

    row: Row
    operator: Any  # a `row.kind`
    roles: list[str]  # of each tensor in `regions`: its argument's name, or PER_IMAGE
    at_back: bool

    @property
    def channel_axis(self) -> int:
        return -1 if self.at_back else 1

    @property
    def is_window(self) -> bool:
        return not self.roles


PER_IMAGE = "boxes[]"


def argument_of(role: str) -> str:
    return role.removesuffix("[]")
