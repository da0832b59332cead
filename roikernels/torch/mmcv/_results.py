"""mmcv allocates each result and gives it to the extension to fill."""

import torch
from torch import Tensor


def fill(target: Tensor, result: Tensor) -> None:
    """Give `target` the values of a new tensor, and its memory too where that spares a copy."""
    if target.shape != result.shape:
        raise ValueError(
            f"the tensor to fill must have shape {tuple(result.shape)}, got {tuple(target.shape)}"
        )
    is_recorded = torch.compiler.is_compiling() or result.requires_grad
    if (
        not is_recorded
        and target._base is None
        and (target.dtype, target.device) == (result.dtype, result.device)
        and target.stride() == result.stride()
    ):
        target.set_(result)  # type: ignore[call-overload]
    else:
        target.copy_(result)


def widened(tensor: Tensor) -> Tensor:
    """In float32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
