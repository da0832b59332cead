"""This operator is Precise RoI Pooling, which integrates where RoIAlign samples."""

from collections.abc import Sequence
from typing import Any

from roikernels._geometry.precise import Precise
from roikernels._inputs import options
from roikernels._inputs.box_forms import BoxArguments
from roikernels._ops.record import Operator
from roikernels._ops.replay import replayed
from roikernels._ops.roi_call import pool, pool_backward


def describe_precise(output_size: Any, spatial_scale: Any, position_sensitive: Any) -> Precise:
    per_bin = options.flag(position_sensitive, "position_sensitive")
    return Precise(options.size(output_size), (options.positive(spatial_scale),), per_bin)


PRROI_POOL = Operator("prroi_pool", Precise, describe_precise, {"output_size": 3}, ("x", "boxes"))


@replayed
def prroi_pool(
    x: Any,
    boxes: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float = 1.0,
    position_sensitive: bool = False,
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    out: Any = None,
) -> Any:
    """Integrate the bilinear surface over each bin, as IoU-Net, ATOM and DiMP do.

    Nothing is sampled or rounded, so the result is smooth in the boxes. Pixel centres are at
    whole coordinates, and the surface falls to 0 one pixel outside the map.

    Parameters
    ----------
    position_sensitive : bool
        Give each bin its own channels, as `psroi_pool` does.
    x, boxes, output_size, spatial_scale, image_index, boxes_per_image, channel_axis, out
        As in `roi_align`.

    Returns
    -------
    array
        (K, C, PH, PW), with C / (PH * PW) channels if position-sensitive.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.arange(16.0).reshape(1, 1, 4, 4)
    >>> rk.prroi_pool(x, [[0, 0, 2, 2]], 2)[0, 0]
    array([[2.5, 3.5],
           [6.5, 7.5]])
    """
    geometry = describe_precise(output_size, spatial_scale, position_sensitive)
    regions = BoxArguments(boxes, image_index, boxes_per_image)
    return pool(PRROI_POOL, geometry, x, regions, channel_axis, out)


@replayed
def prroi_pool_backward(
    grad_output: Any,
    x: Any,
    boxes: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float = 1.0,
    position_sensitive: bool = False,
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    wrt: str | tuple[str, ...] = "x",
) -> Any:
    """Compute the gradients of `x` and `boxes` in `prroi_pool`.

    `grad_output` is the gradient of the result. `wrt` is "x", "boxes" or a tuple of them, and each
    gradient has the form of its input. Without "boxes", `x` may be just its shape. The other
    parameters are those of `prroi_pool`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.arange(16.0).reshape(1, 1, 4, 4)
    >>> rk.prroi_pool_backward(np.ones((1, 1, 1, 1)), x, [[0, 0, 2, 2]], 1, wrt="boxes")
    array([[0.5, 2. , 0.5, 2. ]])
    """
    geometry = describe_precise(output_size, spatial_scale, position_sensitive)
    regions = BoxArguments(boxes, image_index, boxes_per_image)
    return pool_backward(PRROI_POOL, geometry, grad_output, x, regions, channel_axis, wrt)
