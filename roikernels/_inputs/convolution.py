"""These functions check the arguments of deformable convolution."""

from math import prod
from typing import Any

from roikernels._core.device import Array, Shape
from roikernels._core.points import Grid
from roikernels._inputs import limits, options


def read_steps(stride: Any, padding: Any, dilation: Any) -> tuple[Any, Any, Any]:
    """Check the three options, and return each as a pair for the height and the width."""
    return (
        options.per_axis(stride, "stride", 2, 1, limits.WINDOW),
        options.per_axis(padding, "padding", 2, 0, limits.WINDOW),
        options.per_axis(dilation, "dilation", 2, 1, limits.WINDOW),
    )


def count_groups(x: Shape, weight: Shape) -> int:
    """Check the shapes of `x` and `weight`, and return the number of the weight's groups."""
    if len(x) != 4 or 0 in x[2:]:
        raise ValueError(f"x must have the axes (N, C, H, W) and some pixels, got shape {x}")
    if len(weight) != 4 or not 0 < prod(weight[2:]) <= limits.WINDOW:
        raise ValueError(
            "weight must have the axes (O, C / groups, KH, KW) and 1 to 2**20 taps, "
            f"got shape {weight}"
        )
    groups = max(x[1] // (weight[1] or 1), 1)
    if groups * weight[1] != x[1] or weight[0] % groups:
        raise ValueError(
            f"weight must have shape (O, C / groups, KH, KW), where groups divides O and the "
            f"{x[1]} channels of x, got {weight}. The arguments are x, offsets, weight"
        )
    return groups


def grid_of(x: Shape, weight: Shape, steps: tuple[Any, Any, Any]) -> Grid:
    """Return where the taps lie before they are moved, or raise if the kernel does not fit."""
    (stride, padding, dilation), kernel = steps, (weight[2], weight[3])
    padded = [side + 2 * pad for side, pad in zip(x[2:], padding, strict=True)]
    spans = [(taps - 1) * step + 1 for taps, step in zip(kernel, dilation, strict=True)]
    if spans[0] > padded[0] or spans[1] > padded[1]:
        raise ValueError(
            f"the kernel of weight must fit the padded x, but with its dilation it spans "
            f"{tuple(spans)} pixels of {tuple(padded)}"
        )
    if max(x[1], *padded) > limits.COORDINATE or prod(padded) > limits.POINTS:
        raise ValueError(
            "x must have at most 2**24 channels and, with its padding, 2**24 pixels a side and "
            f"2**30 in all, got shape {x} and padding {padding}"
        )
    height, width = [(padded[axis] - spans[axis]) // stride[axis] + 1 for axis in (0, 1)]
    return Grid((height, width), kernel, stride, padding, dilation)


def count_offset_groups(x: Shape, grid: Grid, offsets: Shape, mask: Array | None) -> int:
    """Check the shapes of `offsets` and `mask`, and return the number of their groups."""
    taps, (height, width) = prod(grid.kernel), grid.size
    groups = max(offsets[1] // (2 * taps), 1) if len(offsets) == 4 else 1
    if offsets != (x[0], 2 * groups * taps, height, width) or x[1] % groups:
        is_joined = len(offsets) == 4 and offsets[1] % (3 * taps) == 0 and mask is None
        raise ValueError(
            f"offsets must have shape (N, G * KH * KW * 2, OH, OW) = ({x[0]}, G * {2 * taps}, "
            f"{height}, {width}), where G divides the {x[1]} channels of x, got {offsets}"
            + ". If they hold the mask too, split it off and pass it as mask"
            * is_joined
        )
    if mask is not None and mask.shape != (shape := (x[0], groups * taps, height, width)):
        raise ValueError(f"mask must have shape {shape}, half of offsets, got {mask.shape}")
    return groups
