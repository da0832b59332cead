"""Fills the results that mmcv allocates and passes to its extension."""

import torch
from torch import Tensor

from roikernels.torch._ops.private import is_view


def fill(target: Tensor, result: Tensor) -> None:
    """Give `target` the values of a new tensor, and its memory too where that spares a copy."""
    if target.shape != result.shape:
        raise ValueError(
            f"the tensor to fill must have shape {tuple(result.shape)}, got {tuple(target.shape)}"
        )
    is_recorded = torch.compiler.is_compiling() or result.requires_grad
    if (
        not is_recorded
        and not is_view(target)
        and (target.dtype, target.device) == (result.dtype, result.device)
        and target.stride() == result.stride()
    ):
        target.set_(result)  # type: ignore[call-overload]
    else:
        target.copy_(result)


def widened(tensor: Tensor) -> Tensor:
    """Return a tensor in float32, or in float64 if it already is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
