"""These operators run RoIAlign of upright boxes on one map."""

from collections.abc import Sequence
from typing import Any

from roikernels._geometry.align import Align
from roikernels._inputs import options
from roikernels._inputs.box_forms import BoxArguments
from roikernels._ops.record import Operator
from roikernels._ops.replay import replayed
from roikernels._ops.roi_call import pool, pool_backward


def describe_align(
    output_size: Any,
    spatial_scale: Any,
    sampling_ratio: Any,
    aligned: Any,
    per_bin: bool = False,
) -> Align:
    return Align(
        options.size(output_size),
        (options.positive(spatial_scale),),
        options.sampling_ratio(sampling_ratio),
        options.flag(aligned, "aligned"),
        per_bin,
    )


def describe_sensitive_align(output_size: Any, spatial_scale: Any, sampling_ratio: Any) -> Align:
    return describe_align(output_size, spatial_scale, sampling_ratio, True, True)


ROI_ALIGN = Operator("roi_align", Align, describe_align, {"output_size": 3}, ("x", "boxes"))
PSROI_ALIGN = Operator("psroi_align", Align, describe_sensitive_align, {"output_size": 2})


@replayed
def roi_align(
    x: Any,
    boxes: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    out: Any = None,
) -> Any:
    """Average bilinear samples in each bin of each box, as Mask R-CNN does.

    Parameters
    ----------
    x : array
        Features, (N, C, H, W). Its device decides the back end.
    boxes : array or list
        (K, 4) as x1, y1, x2, y2; (K, 5) with the image first; or a list with one set per image.
    output_size : int or (int, int)
        The number of bins per box, (PH, PW).
    spatial_scale : float
        Multiplies box coordinates to give map pixels, such as 1/16.
    sampling_ratio : int
        Samples per bin and axis. 0 or less gives about one per pixel.
    aligned : bool
        If true, shift boxes by half a pixel, so that (0, 0) is the map's outer corner. If false,
        do not shift them, and make them at least one pixel in size.
    image_index, boxes_per_image : array, optional
        The image of each box, (K,), or the number of boxes on each image, (N,).
    channel_axis : {1, -1}
        With -1, `x` and the result have their channels last.
    out : array, optional
        A dense array that receives the result.

    Returns
    -------
    array
        (K, C, PH, PW).

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.arange(16.0).reshape(1, 1, 4, 4)
    >>> rk.roi_align(x, [[0, 0, 4, 4]], 2)[0, 0]
    array([[ 2.5,  4.5],
           [10.5, 12.5]])
    """
    geometry = describe_align(output_size, spatial_scale, sampling_ratio, aligned)
    regions = BoxArguments(boxes, image_index, boxes_per_image)
    return pool(ROI_ALIGN, geometry, x, regions, channel_axis, out)


@replayed
def roi_align_backward(
    grad_output: Any,
    x: Any,
    boxes: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    wrt: str | tuple[str, ...] = "x",
) -> Any:
    """Compute the gradients of `x` and `boxes` in `roi_align`.

    `grad_output` is the gradient of the result. `wrt` is "x", "boxes" or a tuple of them, and each
    gradient has the form of its input. Without "boxes", `x` may be just its shape. The other
    parameters are those of `roi_align`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.arange(16.0).reshape(1, 1, 4, 4)
    >>> grad = np.ones((1, 1, 1, 1))
    >>> grad_x, grad_boxes = rk.roi_align_backward(grad, x, [[1, 1, 3, 3]], 1, wrt=("x", "boxes"))
    >>> grad_x[0, 0, 1], grad_boxes
    (array([0.  , 0.25, 0.25, 0.  ]), array([[0.5, 2. , 0.5, 2. ]]))
    """
    geometry = describe_align(output_size, spatial_scale, sampling_ratio, aligned)
    regions = BoxArguments(boxes, image_index, boxes_per_image)
    return pool_backward(ROI_ALIGN, geometry, grad_output, x, regions, channel_axis, wrt)


@replayed
def psroi_align(
    x: Any,
    boxes: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    out: Any = None,
) -> Any:
    """Run an aligned `roi_align` in which each bin reads its own channel.

    Parameters
    ----------
    x : array
        Features, (N, C_out * PH * PW, H, W).
    boxes, output_size, spatial_scale, sampling_ratio
        As in `roi_align`.
    image_index, boxes_per_image, channel_axis, out
        As in `roi_align`.

    Returns
    -------
    array
        (K, C_out, PH, PW). Output (c, i, j) comes from channel (c * PH + i) * PW + j.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.arange(16.0).reshape(1, 4, 2, 2)
    >>> rk.psroi_align(x, [[0, 0, 2, 2]], 2)[0, 0]
    array([[ 0.,  5.],
           [10., 15.]])
    """
    geometry = describe_sensitive_align(output_size, spatial_scale, sampling_ratio)
    regions = BoxArguments(boxes, image_index, boxes_per_image)
    return pool(PSROI_ALIGN, geometry, x, regions, channel_axis, out)


@replayed
def psroi_align_backward(
    grad_output: Any,
    x: Any,
    boxes: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    wrt: str | tuple[str, ...] = "x",
) -> Any:
    """Compute the gradient of `x` in `psroi_align`.

    `grad_output` is the gradient of the result. `x` may be just its shape. `wrt` is "x", or a tuple
    of it to get a tuple. The other parameters are those of `psroi_align`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> rk.psroi_align_backward(np.ones((1, 1, 1, 1)), (1, 1, 1, 4), [[0, 0, 2, 1]], 1)
    array([[[[0.5, 0.5, 0. , 0. ]]]])
    """
    geometry = describe_sensitive_align(output_size, spatial_scale, sampling_ratio)
    regions = BoxArguments(boxes, image_index, boxes_per_image)
    return pool_backward(PSROI_ALIGN, geometry, grad_output, x, regions, channel_axis, wrt)
