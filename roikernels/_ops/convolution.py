"""This operator is deformable convolution."""

from typing import Any

import numpy as np

from roikernels._inputs import options
from roikernels._inputs.convolution import read_steps
from roikernels._ops.convolution_call import ConvolutionCall
from roikernels._ops.record import ArrayOperator
from roikernels._ops.window_call import Sizes

_ARRAYS = ("x", "offsets", "weight", "bias", "mask")


def _sample(random: Any) -> dict[str, Any]:
    shapes = (2, 8, 6, 7), (2, 36, 6, 7), (4, 8, 3, 3), (4,), (2, 18, 6, 7)
    drawn = [random.standard_normal(shape, np.float32) for shape in shapes]
    return dict(zip(_ARRAYS, drawn, strict=True), padding=1)


DEFORMABLE_CONV2D = ArrayOperator("deformable_conv2d", _ARRAYS, _sample, _ARRAYS)


def deformable_conv2d(
    x: Any,
    offsets: Any,
    weight: Any,
    bias: Any = None,
    *,
    mask: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    out: Any = None,
) -> Any:
    """Convolve with taps that are each moved by an offset, as Deformable ConvNets v1 and v2 do.

    Tap `(i, j)` of output `(v, u)` samples `x` bilinearly at the row
    `v * stride - padding + i * dilation + dy`, and likewise the column. Pixels off the map count as
    0. A NaN offset or a non-finite mask makes the outputs that use it non-finite.

    Parameters
    ----------
    x : array
        (N, C, H, W), in either memory order, which the result follows.
    offsets : array
        (N, G * KH * KW * 2, OH, OW): each tap's `dy` and then its `dx`, in pixels. Each of the G
        offset groups moves C / G consecutive channels.
    weight : array
        (O, C / groups, KH, KW). The number of groups follows from its shape, and divides O.
    bias : array, optional
        (O,).
    mask : array, optional
        (N, G * KH * KW, OH, OW): each sample's factor. It is used as it is, with no sigmoid.
    stride, padding, dilation : int or pair of int
        As in a plain convolution.
    out : array, optional
        A dense array to write the result to.

    Returns
    -------
    array
        (N, O, OH, OW), in the floating type of `x`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x, weight = np.arange(4.0).reshape(1, 1, 2, 2), np.ones((1, 1, 1, 1))
    >>> offsets = np.zeros((1, 2, 2, 2))
    >>> offsets[:, 1] = 0.5  # half a pixel to the right
    >>> rk.deformable_conv2d(x, offsets, weight)[0, 0].tolist()
    [[0.5, 0.5], [2.5, 1.5]]
    """
    steps = read_steps(stride, padding, dilation)
    return ConvolutionCall(x, offsets, weight, bias, mask, steps).forward(out)


def deformable_conv2d_backward(
    grad_output: Any,
    x: Any,
    offsets: Any,
    weight: Any,
    bias: Any = None,
    *,
    mask: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    wrt: str | tuple[str, ...] = "x",
) -> Any:
    """Compute the gradients of `x`, `offsets`, `weight`, `bias` and `mask` in `deformable_conv2d`.

    `grad_output` is the gradient of the result. `wrt` is one of those five names or a tuple of
    them, and each gradient has the shape and type of its input. At a whole coordinate, as under
    zero offsets, the derivative is the one to the right. The other parameters are those of
    `deformable_conv2d`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x, weight = np.arange(4.0).reshape(1, 1, 2, 2), np.ones((1, 1, 1, 1))
    >>> slopes, grad_weight = rk.deformable_conv2d_backward(
    ...     np.ones((1, 1, 2, 2)), x, np.zeros((1, 2, 2, 2)), weight, wrt=("offsets", "weight")
    ... )
    >>> slopes[0, :, 0, 0].tolist(), grad_weight.item()
    ([2.0, 1.0], 6.0)
    """
    names = options.gradient_names(wrt, DEFORMABLE_CONV2D.gradients)
    call = ConvolutionCall(x, offsets, weight, bias, mask, read_steps(stride, padding, dilation))
    results = call.gradients(grad_output, names)
    return tuple([results[name] for name in names]) if isinstance(wrt, tuple) else results[names[0]]
