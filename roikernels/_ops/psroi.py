"""These operators are R-FCN's position-sensitive pooling, plain and deformable."""

import math
from collections.abc import Sequence
from typing import Any

from roikernels._geometry.deformable import AlignedDeformable, Deformable
from roikernels._geometry.whole_pixels import BinMean
from roikernels._inputs import limits, options
from roikernels._inputs.box_forms import BoxArguments
from roikernels._ops.record import Operator
from roikernels._ops.replay import replayed
from roikernels._ops.roi_call import pool, pool_backward


def describe_bin_mean(output_size: Any, spatial_scale: Any, convention: Any) -> BinMean:
    convention = options.choice(convention, "convention", ("paddle", "torchvision"))
    return BinMean(
        options.size(output_size), (options.positive(spatial_scale),), convention == "torchvision"
    )


def describe_deformable(
    output_size: Any,
    spatial_scale: Any,
    group_size: Any,
    sample_per_part: Any,
    trans_std: Any,
    convention: Any,
) -> Deformable:
    size = options.size(output_size)
    aligned = options.choice(convention, "convention", ("paddle", "mmcv")) == "mmcv"
    least = -math.inf if aligned else 1
    return (AlignedDeformable if aligned else Deformable)(
        size,
        (options.positive(spatial_scale),),
        size if group_size is None else options.size(group_size, "group_size"),
        max(options.integer(sample_per_part, "sample_per_part", least, limits.SAMPLES), 0),
        options.finite(trans_std, "trans_std"),
    )


PSROI_POOL = Operator("psroi_pool", BinMean, describe_bin_mean, {"output_size": 2})
DEFORMABLE_PSROI_POOL = Operator(
    "deformable_psroi_pool",
    Deformable,
    describe_deformable,
    {"output_size": 2},
    gradients=("x", "offsets"),
    inputs=("offsets",),
)


@replayed
def psroi_pool(
    x: Any,
    boxes: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float = 1.0,
    convention: str = "paddle",
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    out: Any = None,
) -> Any:
    """Average the whole pixels in each bin from its own channel, as R-FCN does.

    Parameters
    ----------
    x : array
        Features, (N, C_out * PH * PW, H, W).
    convention : {"paddle", "torchvision"}
        How boxes are rounded. Paddle's way, which is the paper's, includes the pixel at x2, y2.
    boxes, output_size, spatial_scale, image_index, boxes_per_image, channel_axis, out
        As in `roi_align`.

    Returns
    -------
    array
        (K, C_out, PH, PW). Output (c, i, j) comes from channel (c * PH + i) * PW + j.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.arange(16.0).reshape(1, 4, 2, 2)
    >>> rk.psroi_pool(x, [[0, 0, 1, 1]], 2)[0, 0]
    array([[ 0.,  5.],
           [10., 15.]])
    """
    geometry = describe_bin_mean(output_size, spatial_scale, convention)
    regions = BoxArguments(boxes, image_index, boxes_per_image)
    return pool(PSROI_POOL, geometry, x, regions, channel_axis, out)


@replayed
def psroi_pool_backward(
    grad_output: Any,
    x: Any,
    boxes: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float = 1.0,
    convention: str = "paddle",
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    wrt: str | tuple[str, ...] = "x",
) -> Any:
    """Compute the gradient of `x` in `psroi_pool`.

    `grad_output` is the gradient of the result. `x` may be just its shape. `wrt` is "x", or a tuple
    of it to get a tuple. The other parameters are those of `psroi_pool`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> rk.psroi_pool_backward(np.ones((1, 1, 1, 1)), (1, 1, 1, 4), [[0, 0, 1, 0]], 1)
    array([[[[0.5, 0.5, 0. , 0. ]]]])
    """
    geometry = describe_bin_mean(output_size, spatial_scale, convention)
    regions = BoxArguments(boxes, image_index, boxes_per_image)
    return pool_backward(PSROI_POOL, geometry, grad_output, x, regions, channel_axis, wrt)


@replayed
def deformable_psroi_pool(
    x: Any,
    boxes: Any,
    offsets: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float = 1.0,
    group_size: int | Sequence[int] | None = None,
    sample_per_part: int = 1,
    trans_std: float = 0.1,
    convention: str = "paddle",
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    out: Any = None,
) -> Any:
    """Average bins that learned offsets have moved, as Deformable ConvNets do.

    Parameters
    ----------
    x : array
        Features, (N, C_out * GH * GW, H, W).
    offsets : array or None
        (K, 2 * classes, part_h, part_w) whatever `channel_axis` is, with x before y for each
        class. None leaves the bins where they are.
    group_size : int or (int, int), optional
        (GH, GW), by default `output_size`. With 1 every bin reads the same channel.
    sample_per_part : int
        Bilinear samples per bin and axis. With `convention="mmcv"`, 0 or less takes one for each
        pixel of the bin.
    trans_std : float
        An offset of 1 moves a bin by this fraction of its box.
    convention : {"paddle", "mmcv"}
        Paddle's way, which is the paper's, rounds the box and averages the samples that are on the
        map. mmcv's samples each moved bin as `roi_align` does.
    boxes, output_size, spatial_scale, image_index, boxes_per_image, channel_axis, out
        As in `roi_align`.

    Returns
    -------
    array
        (K, C_out, PH, PW).

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.arange(16.0).reshape(1, 1, 4, 4)
    >>> right = np.array([1.0, 0.0]).reshape(1, 2, 1, 1)
    >>> rk.deformable_psroi_pool(x, [[1, 1, 2, 2]], right, 1, trans_std=0.5)
    array([[[[3.5]]]])
    """
    geometry = describe_deformable(
        output_size, spatial_scale, group_size, sample_per_part, trans_std, convention
    )
    regions = BoxArguments(boxes, image_index, boxes_per_image, offsets)
    return pool(DEFORMABLE_PSROI_POOL, geometry, x, regions, channel_axis, out)


@replayed
def deformable_psroi_pool_backward(
    grad_output: Any,
    x: Any,
    boxes: Any,
    offsets: Any,
    output_size: int | Sequence[int],
    *,
    spatial_scale: float = 1.0,
    group_size: int | Sequence[int] | None = None,
    sample_per_part: int = 1,
    trans_std: float = 0.1,
    convention: str = "paddle",
    image_index: Any = None,
    boxes_per_image: Any = None,
    channel_axis: int = 1,
    wrt: str | tuple[str, ...] = "x",
) -> Any:
    """Compute the gradients of `x` and `offsets` in `deformable_psroi_pool`.

    `grad_output` is the gradient of the result. `wrt` is "x", "offsets" or a tuple of them, and
    each gradient has the form of its input. Without "offsets", `x` may be just its shape. The other
    parameters are those of `deformable_psroi_pool`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.arange(16.0).reshape(1, 1, 4, 4)
    >>> grad, offsets = np.ones((1, 1, 1, 1)), np.zeros((1, 2, 1, 1))
    >>> box = [[1, 1, 2, 2]]
    >>> rk.deformable_psroi_pool_backward(grad, x, box, offsets, 1, wrt="offsets").ravel()
    array([0.2, 0.8])
    """
    geometry = describe_deformable(
        output_size, spatial_scale, group_size, sample_per_part, trans_std, convention
    )
    regions = BoxArguments(boxes, image_index, boxes_per_image, offsets)
    if offsets is None and "offsets" in options.gradient_names(
        wrt, DEFORMABLE_PSROI_POOL.gradients
    ):
        raise ValueError("wrt cannot be 'offsets' when offsets is None")
    return pool_backward(
        DEFORMABLE_PSROI_POOL, geometry, grad_output, x, regions, channel_axis, wrt
    )
