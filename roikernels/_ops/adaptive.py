"""These operators pool to a given size, in one to three dimensions."""

from typing import Any

from roikernels._inputs.windows import Adaptive, describe_adaptive
from roikernels._ops.record import Operator
from roikernels._ops.replay import replayed
from roikernels._ops.window_call import Sizes, pool, pool_backward

_SAMPLE = {"output_size": (5, 4)}
ADAPTIVE_MAX_POOL = Operator(
    "adaptive_max_pool", Adaptive, describe_adaptive, _SAMPLE, maximum=True
)
ADAPTIVE_AVG_POOL = Operator("adaptive_avg_pool", Adaptive, describe_adaptive, _SAMPLE)


@replayed
def adaptive_max_pool(
    x: Any,
    output_size: Sizes,
    *,
    return_indices: bool = False,
    channel_axis: int = 1,
    out: Any = None,
) -> Any:
    """Take the maxima of a given number of windows that cover the input.

    Window i of P on an axis of n cells runs from floor(i * n / P) to ceil((i + 1) * n / P).

    Parameters
    ----------
    output_size : int or one per axis
        The number of windows. 1 is global pooling.
    x, return_indices, channel_axis, out
        As in `max_pool`.

    Returns
    -------
    array or (array, array)
        The maxima, in the type of `x`, and their indices if asked for.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.array([[[1.0, 3.0, 2.0, 0.0, 4.0]]])
    >>> rk.adaptive_max_pool(x, 2)
    array([[[3., 4.]]])
    """
    return pool(ADAPTIVE_MAX_POOL, (output_size,), x, channel_axis, out, return_indices)


@replayed
def adaptive_max_pool_backward(
    grad_output: Any,
    x: Any,
    output_size: Sizes,
    *,
    indices: Any = None,
    channel_axis: int = 1,
    wrt: str | tuple[str, ...] = "x",
) -> Any:
    """Compute the gradient of `x` in `adaptive_max_pool`.

    `grad_output` is the gradient of the result, and goes to the first of equal maxima. With the
    `indices` that the forward call returned there is no second search, and `x` may be just its
    shape. `wrt` is "x", or a tuple of it to get a tuple. The other parameters are those of
    `adaptive_max_pool`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.array([[[1.0, 3.0, 2.0, 0.0, 4.0]]])
    >>> rk.adaptive_max_pool_backward(np.ones((1, 1, 2)), x, 2)
    array([[[0., 1., 0., 0., 1.]]])
    """
    return pool_backward(
        ADAPTIVE_MAX_POOL, (output_size,), grad_output, x, channel_axis, wrt, indices
    )


@replayed
def adaptive_avg_pool(
    x: Any,
    output_size: Sizes,
    *,
    channel_axis: int = 1,
    out: Any = None,
) -> Any:
    """Average a given number of windows that cover the input.

    Parameters
    ----------
    x, output_size, channel_axis, out
        As in `adaptive_max_pool`, whose windows these are.

    Returns
    -------
    array
        The means, (N, C, *outputs).

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> x = np.array([[[1.0, 3.0, 2.0, 0.0, 4.0]]])
    >>> rk.adaptive_avg_pool(x, 1)
    array([[[2.]]])
    """
    return pool(ADAPTIVE_AVG_POOL, (output_size,), x, channel_axis, out)


@replayed
def adaptive_avg_pool_backward(
    grad_output: Any,
    x: Any,
    output_size: Sizes,
    *,
    channel_axis: int = 1,
    wrt: str | tuple[str, ...] = "x",
) -> Any:
    """Compute the gradient of `x` in `adaptive_avg_pool`.

    `grad_output` is the gradient of the result. `x` may be just its shape. `wrt` is "x", or a tuple
    of it to get a tuple. The other parameters are those of `adaptive_avg_pool`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> rk.adaptive_avg_pool_backward(np.ones((1, 1, 1)), (1, 1, 4), 1)
    array([[[0.25, 0.25, 0.25, 0.25]]])
    """
    return pool_backward(ADAPTIVE_AVG_POOL, (output_size,), grad_output, x, channel_axis, wrt)
