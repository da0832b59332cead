"""Imported only while compiling, since its decorator loads the compiler."""

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_in_onnx_export() -> bool:
    """The compiler would take PyTorch's own function to be false, even for ONNX's exporter."""
    return torch.onnx.is_in_onnx_export()
