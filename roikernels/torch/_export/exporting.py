"""Tells compiled code whether ONNX is being exported.

The decorator loads the compiler, which takes seconds, so this is imported only while compiling.
"""

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_in_onnx_export() -> bool:
    """Return what PyTorch's function does. Called directly, the compiler takes it to be false."""
    return torch.onnx.is_in_onnx_export()
