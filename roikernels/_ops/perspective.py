"""This operator straightens quadrilaterals into rectangles."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from roikernels._core.types import BOOL, INT64
from roikernels._geometry.warps import Perspective
from roikernels._inputs import options
from roikernels._inputs.box_forms import BoxArguments
from roikernels._ops.record import Extra, Operator
from roikernels._ops.replay import replayed
from roikernels._ops.roi_call import pool, pool_backward


class Rectified(NamedTuple):
    """This is the result of `roi_perspective_transform`.

    Attributes
    ----------
    output : array
        The crops, (K, C, h, w), with zeros where `mask` is false.
    mask : array
        (K, 1, h, w) bool: true within the used width, where the point is on the map.
    matrix : array
        (K, 3, 3), from (column, row, 1) of a crop to the map's pixels.
    width : array
        (K,) int64: how many columns of each crop are used.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> quad = [[0, 0], [6, 0], [6, 2], [0, 2]]
    >>> rk.roi_perspective_transform(np.ones((1, 1, 8, 8)), [quad], (3, 10)).width
    array([7])
    """

    output: Any
    mask: Any
    matrix: Any
    width: Any


Rectified.__module__ = "roikernels"  # Pickles must name no private module.


def describe_perspective(output_size: Any, spatial_scale: Any, keep_aspect: Any) -> Perspective:
    return Perspective(
        options.size(output_size, least=2),
        (options.positive(spatial_scale),),
        options.flag(keep_aspect, "keep_aspect"),
    )


ROI_PERSPECTIVE_TRANSFORM = Operator(
    "roi_perspective_transform",
    Perspective,
    describe_perspective,
    {"output_size": (4, 9)},
    extras=(
        Extra(lambda shape: (shape[0], 1, *shape[2:]), lambda real: BOOL, has_channel_axis=True),
        Extra(lambda shape: (shape[0], 3, 3), lambda real: real),
        Extra(lambda shape: shape[:1], lambda real: INT64),
    ),
    results=Rectified,
)


@replayed
def roi_perspective_transform(
    x: Any,
    boxes: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float = 1.0,
    keep_aspect: bool = True,
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    out: Any = None,
) -> Rectified:
    """Straighten quadrilaterals, such as lines of text, into rectangles.

    The first corner becomes the crop's top-left one. `cv2.boxPoints` may start at any corner,
    which turns the crop: for text within 45 degrees of level, reorder its result with
    ``np.roll(corners, -corners.sum(axis=1).argmin(), axis=0)``.

    Parameters
    ----------
    boxes : array or list
        (K, 8) or (K, 4, 2): the top-left, top-right, bottom-right and bottom-left corners as x,
        y, at pixel centres. Also (K, 9) with the image first, or a list with one set per image.
    output_size : int or (int, int)
        The crop's (h, w), at least 2 each.
    keep_aspect : bool
        Fill only as many columns as keep the quad's proportions, and leave the rest 0.
    x, spatial_scale, image_index, boxes_per_image, channel_axis, out
        As in `roi_align`.

    Returns
    -------
    Rectified
        The named tuple (output, mask, matrix, width). `out` receives `output`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.arange(16.0).reshape(1, 1, 4, 4)
    >>> upside_down = [[3, 3], [0, 3], [0, 0], [3, 0]]
    >>> rk.roi_perspective_transform(x, [upside_down], 2).output[0, 0]
    array([[15., 12.],
           [ 3.,  0.]])
    """
    geometry = describe_perspective(output_size, spatial_scale, keep_aspect)
    regions = BoxArguments(boxes, image_index, boxes_per_image)
    results: Rectified = pool(ROI_PERSPECTIVE_TRANSFORM, geometry, x, regions, channel_axis, out)
    return results


@replayed
def roi_perspective_transform_backward(
    grad_output: Any,
    x: Any,
    boxes: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float = 1.0,
    keep_aspect: bool = True,
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    wrt: str | tuple[str, ...] = "x",
) -> Any:
    """Compute the gradient of `x` in `roi_perspective_transform`.

    `grad_output` is the gradient of `output`. `x` may be just its shape. `wrt` is "x", or a tuple
    of it to get a tuple. The other parameters are those of `roi_perspective_transform`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> grad, quad = np.ones((1, 1, 2, 2)), [[0, 0], [2, 0], [2, 1], [0, 1]]
    >>> rk.roi_perspective_transform_backward(grad, (1, 1, 2, 3), [quad], 2)[0, 0]
    array([[1., 0., 1.],
           [1., 0., 1.]])
    """
    geometry = describe_perspective(output_size, spatial_scale, keep_aspect)
    regions = BoxArguments(boxes, image_index, boxes_per_image)
    return pool_backward(
        ROI_PERSPECTIVE_TRANSFORM, geometry, grad_output, x, regions, channel_axis, wrt
    )
