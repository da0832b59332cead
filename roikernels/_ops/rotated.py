"""This operator runs RoIAlign of rotated boxes."""

from collections.abc import Sequence
from typing import Any

from roikernels._geometry.warps import Rotated
from roikernels._inputs import options
from roikernels._inputs.box_forms import BoxArguments
from roikernels._ops.record import Operator
from roikernels._ops.replay import replayed
from roikernels._ops.roi_call import pool, pool_backward


def describe_rotated(
    output_size: Any, spatial_scale: Any, sampling_ratio: Any, aligned: Any, clockwise: Any
) -> Rotated:
    return Rotated(
        options.size(output_size),
        (options.positive(spatial_scale),),
        options.sampling_ratio(sampling_ratio),
        options.flag(aligned, "aligned"),
        options.flag(clockwise, "clockwise"),
    )


ROI_ALIGN_ROTATED = Operator("roi_align_rotated", Rotated, describe_rotated, {"output_size": 3})


@replayed
def roi_align_rotated(
    x: Any,
    boxes: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    out: Any = None,
) -> Any:
    """Average bilinear samples in each bin of each rotated box.

    Parameters
    ----------
    boxes : array or list
        (K, 5) as cx, cy, width, height and an angle in radians; (K, 6) with the image first; or
        a list with one set per image.
    clockwise : bool
        Whether a positive angle turns the box clockwise on the screen, where y points down.
    x, output_size, spatial_scale, sampling_ratio, aligned
        As in `roi_align`.
    image_index, boxes_per_image, channel_axis, out
        As in `roi_align`.

    Returns
    -------
    array
        (K, C, PH, PW).

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.arange(16.0).reshape(1, 1, 4, 4)
    >>> rk.roi_align_rotated(x, [[2, 2, 4, 4, np.pi / 2]], 2)[0, 0].round(6)
    array([[10.5,  2.5],
           [12.5,  4.5]])
    """
    geometry = describe_rotated(output_size, spatial_scale, sampling_ratio, aligned, clockwise)
    regions = BoxArguments(boxes, image_index, boxes_per_image)
    return pool(ROI_ALIGN_ROTATED, geometry, x, regions, channel_axis, out)


@replayed
def roi_align_rotated_backward(
    grad_output: Any,
    x: Any,
    boxes: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    wrt: str | tuple[str, ...] = "x",
) -> Any:
    """Compute the gradient of `x` in `roi_align_rotated`.

    `grad_output` is the gradient of the result. `x` may be just its shape. `wrt` is "x", or a tuple
    of it to get a tuple. The other parameters are those of `roi_align_rotated`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> grad = np.ones((1, 1, 1, 1))
    >>> rk.roi_align_rotated_backward(grad, (1, 1, 1, 4), [[1, 0.5, 2, 1, 0]], 1)
    array([[[[0.5, 0.5, 0. , 0. ]]]])
    """
    geometry = describe_rotated(output_size, spatial_scale, sampling_ratio, aligned, clockwise)
    regions = BoxArguments(boxes, image_index, boxes_per_image)
    return pool_backward(ROI_ALIGN_ROTATED, geometry, grad_output, x, regions, channel_axis, wrt)
