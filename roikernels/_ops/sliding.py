"""These operators pool over sliding windows, in one to three dimensions."""

from collections.abc import Sequence
from typing import Any

from roikernels._inputs.windows import Sliding, describe_sliding
from roikernels._ops.record import Operator
from roikernels._ops.replay import replayed
from roikernels._ops.window_call import Sizes, pool, pool_backward, pool_double_backward

Padding = int | str | Sequence[int | Sequence[int]]


_SAMPLE = {"kernel_size": 3, "stride": 2, "padding": 1}
MAX_POOL = Operator("max_pool", Sliding, describe_sliding, _SAMPLE, maximum=True)
AVG_POOL = Operator("avg_pool", Sliding, describe_sliding, _SAMPLE)


@replayed
def max_pool(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    channel_axis: int = 1,
    out: Any = None,
) -> Any:
    """Take the maximum of each sliding window.

    Padding is ignored, and a window with a NaN gives NaN.

    Parameters
    ----------
    x : array
        (N, C, *spatial) with one to three spatial axes. Its device decides the back end.
    kernel_size : int or one per axis
        The number of cells that a window reads along each axis.
    stride : int or one per axis, optional
        The step between windows, by default `kernel_size`.
    padding : int, one int or (before, after) per axis, "valid" or "same"
        Cells added around the input. "same" gives ceil(size / stride) outputs.
    dilation : int or one per axis
        The step between the cells of a window.
    ceil_mode : bool
        Keep a last window that overhangs the padding, if it starts on the input.
    return_indices : bool
        Also return where each maximum is: int64, flat over the spatial axes of `x`.
    channel_axis : {1, -1}
        With -1, `x` and the result have their channels last.
    out : array, optional
        A dense array that receives the result.

    Returns
    -------
    array or (array, array)
        The maxima, in the type of `x`, and their indices if asked for.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.array([[[1.0, 3.0, 2.0, 0.0, 4.0]]])
    >>> rk.max_pool(x, 3, 2, 1, return_indices=True)
    (array([[[3., 3., 4.]]]), array([[[1, 1, 4]]]))
    """
    given = kernel_size, stride, padding, dilation, ceil_mode
    return pool(MAX_POOL, given, x, channel_axis, out, return_indices)


@replayed
def max_pool_backward(
    grad_output: Any,
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    indices: Any = None,
    channel_axis: int = 1,
    wrt: str | tuple[str, ...] = "x",
) -> Any:
    """Compute the gradient of `x` in `max_pool`.

    `grad_output` is the gradient of the result, and goes to the first of equal maxima. With the
    `indices` that the forward call returned there is no second search, and `x` may be just its
    shape. `wrt` is "x", or a tuple of it to get a tuple. The other parameters are those of
    `max_pool`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.array([[[1.0, 3.0, 2.0, 0.0, 4.0]]])
    >>> rk.max_pool_backward(np.ones((1, 1, 3)), x, 3, 2, 1)
    array([[[0., 2., 0., 0., 1.]]])
    """
    given = kernel_size, stride, padding, dilation, ceil_mode
    return pool_backward(MAX_POOL, given, grad_output, x, channel_axis, wrt, indices)


@replayed
def avg_pool(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    divisor_override: int | None = None,
    channel_axis: int = 1,
    out: Any = None,
) -> Any:
    """Average each sliding window.

    Parameters
    ----------
    count_include_pad : bool
        Count a window's cells of padding in its divisor, as well as those of the input.
    divisor_override : int, optional
        Divide every sum by this instead. It must not be 0, and 1 gives the sums.
    x, kernel_size, stride, padding, dilation, ceil_mode, channel_axis, out
        As in `max_pool`.

    Returns
    -------
    array
        The means, (N, C, *outputs).

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.array([[[1.0, 3.0, 2.0, 0.0, 4.0]]])
    >>> rk.avg_pool(x, 2, ceil_mode=True)
    array([[[2., 1., 4.]]])
    """
    given = kernel_size, stride, padding, dilation, ceil_mode, count_include_pad, divisor_override
    return pool(AVG_POOL, given, x, channel_axis, out)


@replayed
def avg_pool_backward(
    grad_output: Any,
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    divisor_override: int | None = None,
    channel_axis: int = 1,
    wrt: str | tuple[str, ...] = "x",
) -> Any:
    """Compute the gradient of `x` in `avg_pool`.

    `grad_output` is the gradient of the result. `x` may be just its shape. `wrt` is "x", or a tuple
    of it to get a tuple. The other parameters are those of `avg_pool`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> rk.avg_pool_backward(np.ones((1, 1, 2)), (1, 1, 5), 2)
    array([[[0.5, 0.5, 0.5, 0.5, 0. ]]])
    """
    given = kernel_size, stride, padding, dilation, ceil_mode, count_include_pad, divisor_override
    return pool_backward(AVG_POOL, given, grad_output, x, channel_axis, wrt)


@replayed
def avg_pool_double_backward(
    grad_grad_input: Any,
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    divisor_override: int | None = None,
    channel_axis: int = 1,
) -> Any:
    """Compute the gradient of `grad_output` in `avg_pool_backward`.

    `grad_grad_input` is the gradient of that function's result, and is shaped as `x`. `x` may be
    just its shape. The other parameters are those of `avg_pool`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> rk.avg_pool_double_backward(np.array([[[1.0, 3.0, 2.0, 0.0]]]), (1, 1, 4), 2)
    array([[[2., 1.]]])
    """
    given = kernel_size, stride, padding, dilation, ceil_mode, count_include_pad, divisor_override
    return pool_double_backward(AVG_POOL, given, grad_grad_input, x, channel_axis)
