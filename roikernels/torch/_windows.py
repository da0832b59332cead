"""The window operators on tensors."""

from typing import Any

from torch import Tensor

from roikernels._ops.sliding import Padding
from roikernels._ops.window_call import Sizes
from roikernels.torch._ops import calls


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
    """`roikernels.max_pool` on tensors.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.tensor([[[1.0, 3, 2, 0, 4]]])
    >>> rkt.max_pool(x, 3, 2, 1, return_indices=True)
    (tensor([[[3., 3., 4.]]]), tensor([[[1, 1, 4]]]))
    """
    given = kernel_size, stride, padding, dilation, ceil_mode
    return calls.pool_windows("max_pool", x, given, channel_axis, return_indices)


def avg_pool(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    divisor_override: int | None = None,
    channel_axis: int = 1,
) -> Tensor:
    """`roikernels.avg_pool` on tensors. Unlike PyTorch's, it leaves padding out by default.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.tensor([[[1.0, 3, 2, 0, 4]]])
    >>> rkt.avg_pool(x, 2, ceil_mode=True)
    tensor([[[2., 1., 4.]]])
    """
    given = kernel_size, stride, padding, dilation, ceil_mode, count_include_pad, divisor_override
    return calls.pool_windows("avg_pool", x, given, channel_axis)


def adaptive_max_pool(
    x: Tensor, output_size: Sizes, *, return_indices: bool = False, channel_axis: int = 1
) -> Any:
    """`roikernels.adaptive_max_pool` on tensors.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.tensor([[[1.0, 3, 2, 0, 4]]])
    >>> rkt.adaptive_max_pool(x, 2)
    tensor([[[3., 4.]]])
    """
    return calls.pool_windows("adaptive_max_pool", x, (output_size,), channel_axis, return_indices)


def adaptive_avg_pool(x: Tensor, output_size: Sizes, *, channel_axis: int = 1) -> Tensor:
    """`roikernels.adaptive_avg_pool` on tensors.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> x = torch.tensor([[[1.0, 3, 2, 0, 4]]])
    >>> rkt.adaptive_avg_pool(x, 1)
    tensor([[[2.]]])
    """
    return calls.pool_windows("adaptive_avg_pool", x, (output_size,), channel_axis)
