"""The window operators on tensors."""

from typing import Any

from torch import Tensor

from roikernels._ops.sliding import Padding
from roikernels._ops.window_call import Sizes
from roikernels.torch._calls import pool_windows


def max_pool(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    channel_axis: int = 1,
) -> Any:
    """Take the maximum of each sliding window.

    Parameters
    ----------
    x : Tensor
        (N, C, *spatial) with one to three spatial axes.
    kernel_size, stride, padding, dilation, ceil_mode, return_indices, channel_axis
        As in `roikernels.max_pool`.

    Returns
    -------
    Tensor or (Tensor, Tensor)
        The maxima, and their indices if asked for.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.tensor([[[1.0, 3, 2, 0, 4]]])
    >>> rkt.max_pool(x, 3, 2, 1, return_indices=True)
    (tensor([[[3., 3., 4.]]]), tensor([[[1, 1, 4]]]))
    """
    given = kernel_size, stride, padding, dilation, ceil_mode
    results = pool_windows("max_pool", x, given, channel_axis, return_indices)
    return tuple(results) if return_indices else results[0]


def avg_pool(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    channel_axis: int = 1,
) -> Tensor:
    """Average each sliding window. Unlike PyTorch's, it leaves padding out by default.

    Parameters
    ----------
    x : Tensor
        (N, C, *spatial) with one to three spatial axes.
    kernel_size, stride, padding, dilation, ceil_mode, count_include_pad, channel_axis
        As in `roikernels.avg_pool`.

    Returns
    -------
    Tensor
        The means, (N, C, *outputs).

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.tensor([[[1.0, 3, 2, 0, 4]]])
    >>> rkt.avg_pool(x, 2, ceil_mode=True)
    tensor([[[2., 1., 4.]]])
    """
    given = kernel_size, stride, padding, dilation, ceil_mode, count_include_pad
    return pool_windows("avg_pool", x, given, channel_axis)[0]


def adaptive_max_pool(
    x: Tensor, output_size: Sizes, *, return_indices: bool = False, channel_axis: int = 1
) -> Any:
    """Take the maxima of a given number of windows that cover the input.

    Parameters
    ----------
    x : Tensor
        (N, C, *spatial) with one to three spatial axes.
    output_size, return_indices, channel_axis
        As in `roikernels.adaptive_max_pool`.

    Returns
    -------
    Tensor or (Tensor, Tensor)
        The maxima, and their indices if asked for.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.tensor([[[1.0, 3, 2, 0, 4]]])
    >>> rkt.adaptive_max_pool(x, 2)
    tensor([[[3., 4.]]])
    """
    results = pool_windows("adaptive_max_pool", x, (output_size,), channel_axis, return_indices)
    return tuple(results) if return_indices else results[0]


def adaptive_avg_pool(x: Tensor, output_size: Sizes, *, channel_axis: int = 1) -> Tensor:
    """Average a given number of windows that cover the input.

    Parameters
    ----------
    x : Tensor
        (N, C, *spatial) with one to three spatial axes.
    output_size, channel_axis
        As in `roikernels.adaptive_avg_pool`.

    Returns
    -------
    Tensor
        The means, (N, C, *outputs).

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.tensor([[[1.0, 3, 2, 0, 4]]])
    >>> rkt.adaptive_avg_pool(x, 1)
    tensor([[[2.]]])
    """
    return pool_windows("adaptive_avg_pool", x, (output_size,), channel_axis)[0]
