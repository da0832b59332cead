"""Checked, hashable descriptions of the operators: all that a back end learns of the options.

Sizes are (height, width). `scales` has one entry per feature map. `per_bin` means
position-sensitive: output (c, i, j) reads channel (c * PH + i) * PW + j.
"""

from typing import NamedTuple

Size = tuple[int, int]


class Align(NamedTuple):
    """roi_align, psroi_align and multiscale_roi_align."""

    size: Size
    scales: tuple[float, ...]
    samples: int  # per bin and axis; 0 is adaptive
    aligned: bool
    per_bin: bool = False
    level_threshold: float = 0.0  # the least scaled box side that a coarser map takes


class Precise(NamedTuple):
    """prroi_pool."""

    size: Size
    scales: tuple[float, ...]
    per_bin: bool


class BinMean(NamedTuple):
    """psroi_pool."""

    size: Size
    scales: tuple[float, ...]
    round_after_scaling: bool  # torchvision's convention; Paddle rounds first


class BinMax(NamedTuple):
    """roi_pool."""

    size: Size
    scales: tuple[float, ...]


class Deformable(NamedTuple):
    """deformable_psroi_pool."""

    size: Size
    scales: tuple[float, ...]
    groups: Size
    samples: int
    offset_scale: float


class Rotated(NamedTuple):
    """roi_align_rotated."""

    size: Size
    scales: tuple[float, ...]
    samples: int  # per bin and axis; 0 is adaptive
    aligned: bool
    clockwise: bool


class Perspective(NamedTuple):
    """roi_perspective_transform."""

    size: Size
    scales: tuple[float, ...]
    keep_aspect: bool


RoiOperator = Align | Precise | BinMean | BinMax | Deformable | Rotated | Perspective


class WindowAxis(NamedTuple):
    """The windows along one spatial axis. Each holds at least one input cell.

    Window `i` has taps `i * stride - before + t * dilation` for `t < kernel`. A `kernel` of 0
    means adaptive: `floor(i * length / outputs)` up to `ceil((i + 1) * length / outputs)`.
    Adaptive axes whose windows are all alike, global ones too, arrive as plain windows.
    """

    length: int
    outputs: int
    kernel: int
    stride: int = 1
    before: int = 0
    after: int = 0
    dilation: int = 1


class Window(NamedTuple):
    """max_pool, avg_pool and their adaptive forms."""

    axes: tuple[WindowAxis, ...]  # one to three
    maximum: bool
    count_padding: bool = False
