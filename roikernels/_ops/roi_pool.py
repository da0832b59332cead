"""This operator is Fast R-CNN's maximum pooling."""

from collections.abc import Sequence
from typing import Any

from roikernels._geometry.whole_pixels import BinMax
from roikernels._inputs import options
from roikernels._inputs.box_forms import BoxArguments
from roikernels._ops.record import Operator
from roikernels._ops.replay import replayed
from roikernels._ops.roi_call import pool, pool_backward


def describe_bin_max(output_size: Any, spatial_scale: Any) -> BinMax:
    return BinMax(options.size(output_size), (options.positive(spatial_scale),))


ROI_POOL = Operator("roi_pool", BinMax, describe_bin_max, {"output_size": 3}, maximum=True)


@replayed
def roi_pool(
    x: Any,
    boxes: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float = 1.0,
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    out: Any = None,
) -> Any:
    """Take the maximum of the whole pixels in each bin of each box, as Fast R-CNN does.

    Parameters
    ----------
    x, boxes, output_size, spatial_scale, image_index, boxes_per_image, channel_axis, out
        As in `roi_align`.

    Returns
    -------
    array
        (K, C, PH, PW) in the type of `x`. A bin without pixels is 0, and one with a NaN is NaN.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.arange(16.0).reshape(1, 1, 4, 4)
    >>> rk.roi_pool(x, [[0, 0, 3, 3]], 2)[0, 0]
    array([[ 5.,  7.],
           [13., 15.]])
    """
    geometry = describe_bin_max(output_size, spatial_scale)
    regions = BoxArguments(boxes, image_index, boxes_per_image)
    return pool(ROI_POOL, geometry, x, regions, channel_axis, out)


@replayed
def roi_pool_backward(
    grad_output: Any,
    x: Any,
    boxes: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float = 1.0,
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    wrt: str | tuple[str, ...] = "x",
) -> Any:
    """Compute the gradient of `x` in `roi_pool`.

    `grad_output` is the gradient of the result. The values of `x` are needed to find each maximum.
    `wrt` is "x", or a tuple of it to get a tuple. The other parameters are those of `roi_pool`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.array([[[[1.0, 7.0, 7.0, 2.0]]]])
    >>> rk.roi_pool_backward(np.ones((1, 1, 1, 1)), x, [[0, 0, 3, 0]], 1)
    array([[[[0., 1., 0., 0.]]]])
    """
    geometry = describe_bin_max(output_size, spatial_scale)
    regions = BoxArguments(boxes, image_index, boxes_per_image)
    return pool_backward(ROI_POOL, geometry, grad_output, x, regions, channel_axis, wrt)
