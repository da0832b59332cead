"""Reads the tensors that mmcv passes to its extension, and fills those that are results."""

import warnings

import torch
from torch import Tensor

from roikernels import BoxWarning
from roikernels.torch._export.portable import quiet_tracer
from roikernels.torch._ops.library import is_jit_tracing
from roikernels.torch._ops.private import is_view


def fill(target: Tensor, result: Tensor) -> None:
    """Give `target` the values of a new tensor, and its memory too where that spares a copy."""
    if target.shape != result.shape:
        raise ValueError(
            f"the tensor to fill must have shape {tuple(result.shape)}, got {tuple(target.shape)}"
        )
    if is_jit_tracing():
        with quiet_tracer():
            is_zero = not target.any()
        # ONNX's exporter takes a sum in place, but refuses or loses the other ways to write.
        (target.add_ if is_zero else target.copy_)(result.to(target.dtype))
    elif (
        not (torch.compiler.is_compiling() or result.requires_grad)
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


def warn_if_rounded(*box_sets: Tensor) -> None:
    """Warn of boxes in bfloat16, which mmdetection casts to the type of the features."""
    if any(boxes.dtype == torch.bfloat16 for boxes in box_sets):
        warnings.warn(
            "boxes arrived in bfloat16, which keeps only every fourth whole coordinate from 512 to "
            "1024: keep them float32. mmdetection casts them to the type of the features, so train "
            "in float16, or give its RoI extractor float32 features",
            BoxWarning,
            stacklevel=1,
        )
