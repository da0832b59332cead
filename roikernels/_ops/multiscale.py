"""This operator runs RoIAlign on a feature pyramid."""

from collections.abc import Sequence
from typing import Any

from roikernels._geometry.align import Align
from roikernels._inputs import options
from roikernels._inputs.box_forms import BoxArguments
from roikernels._ops.record import Operator
from roikernels._ops.replay import replayed
from roikernels._ops.roi_call import pool, pool_backward

# This keeps a box that sits exactly on a threshold from being rounded down to the finer level.
_THRESHOLD_SLACK = 1 - 2**-20


def describe_pyramid(
    x: Any,
    output_size: Any,
    spatial_scales: Any,
    sampling_ratio: Any,
    aligned: Any,
    canonical_size: Any,
    canonical_level: Any,
    levels: Any,
) -> Align:
    if not isinstance(x, list | tuple):
        raise TypeError(f"x must be a list of maps, finest first, got {type(x).__name__}")
    if not x:
        raise ValueError("x must hold at least one map, got none")
    spatial_scales = options.listed(spatial_scales, "spatial_scales")
    if not options.is_sequence(spatial_scales) or len(spatial_scales) != len(x):
        raise ValueError(
            f"spatial_scales must hold one scale per map in x, {len(x)}, "
            f"got {options.shown(spatial_scales)}"
        )
    scales = [options.positive(scale, "spatial_scales") for scale in spatial_scales]
    if levels is None and scales != sorted(scales, reverse=True):
        raise ValueError(
            f"spatial_scales must start with the finest map, as in (1/4, 1/8), got {scales}"
        )
    size = options.positive(canonical_size, "canonical_size")
    level = options.integer(canonical_level, "canonical_level", -64, 64)
    return Align(
        options.size(output_size),
        tuple(scales),
        options.sampling_ratio(sampling_ratio),
        options.flag(aligned, "aligned"),
        False,
        _THRESHOLD_SLACK * size / 2.0**level,
    )


MULTISCALE_ROI_ALIGN = Operator(
    "multiscale_roi_align",
    Align,
    describe_pyramid,
    {"output_size": 3, "spatial_scales": (1, 0.5), "canonical_size": 52},
    gradients=("x", "boxes"),
    inputs=("levels",),
    pyramid=True,
)


@replayed
def multiscale_roi_align(
    x: Sequence[Any],
    boxes: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scales: Sequence[float],
    sampling_ratio: int = 0,
    aligned: bool = True,
    canonical_size: float = 224,
    canonical_level: int = 4,
    levels: Any = None,
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    out: Any = None,
) -> Any:
    """Run `roi_align` for each box on the pyramid level that suits its size, as FPN does.

    A box is pooled from the coarsest map on which the square root of its area is at least
    canonical_size / 2**canonical_level pixels, else from the finest.

    Parameters
    ----------
    x : list of arrays
        The maps, each (N, C, H, W), finest first.
    spatial_scales : sequence of float
        For each map, multiplies box coordinates to give its pixels, such as (1/4, 1/8, 1/16).
    canonical_size : float
        The side of the smallest box that goes to `canonical_level`.
    canonical_level : int
        The level whose scale is 1 / 2**canonical_level.
    levels : array, optional
        Each box's map as a position in `x`, (K,). It replaces the choice by size.
    boxes, output_size, sampling_ratio, aligned, image_index, boxes_per_image, channel_axis, out
        As in `roi_align`.

    Returns
    -------
    array
        (K, C, PH, PW), in the order of `boxes`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = [np.zeros((1, 1, 64, 64)), np.ones((1, 1, 32, 32))]
    >>> boxes = [[0, 0, 200, 200], [0, 0, 40, 40]]
    >>> rk.multiscale_roi_align(x, boxes, 1, spatial_scales=(1 / 4, 1 / 8)).ravel().round(6)
    array([1., 0.])
    """
    geometry = describe_pyramid(
        x,
        output_size,
        spatial_scales,
        sampling_ratio,
        aligned,
        canonical_size,
        canonical_level,
        levels,
    )
    regions = BoxArguments(boxes, image_index, boxes_per_image, levels=levels)
    return pool(MULTISCALE_ROI_ALIGN, geometry, x, regions, channel_axis, out)


@replayed
def multiscale_roi_align_backward(
    grad_output: Any,
    x: Sequence[Any],
    boxes: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scales: Sequence[float],
    sampling_ratio: int = 0,
    aligned: bool = True,
    canonical_size: float = 224,
    canonical_level: int = 4,
    levels: Any = None,
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    wrt: str | tuple[str, ...] = "x",
) -> Any:
    """Compute the gradients of `x` and `boxes` in `multiscale_roi_align`.

    `grad_output` is the gradient of the result. `wrt` is "x", "boxes" or a tuple of them, and each
    gradient has the form of its input. Without "boxes", `x` may be just a list of shapes. The other
    parameters are those of `multiscale_roi_align`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> grad, shapes = np.ones((1, 1, 1, 1)), [(1, 1, 64, 64), (1, 1, 32, 32)]
    >>> grads = rk.multiscale_roi_align_backward(
    ...     grad, shapes, [[0, 0, 128, 128]], 1, spatial_scales=(1 / 4, 1 / 8)
    ... )
    >>> [float(level.sum()) for level in grads]
    [0.0, 1.0]
    """
    geometry = describe_pyramid(
        x,
        output_size,
        spatial_scales,
        sampling_ratio,
        aligned,
        canonical_size,
        canonical_level,
        levels,
    )
    regions = BoxArguments(boxes, image_index, boxes_per_image, levels=levels)
    return pool_backward(MULTISCALE_ROI_ALIGN, geometry, grad_output, x, regions, channel_axis, wrt)
