"""This package composes every operator of PyTorch's own, for other devices, ONNX and compilers.

Nothing here branches on a value or on a size that can be dynamic. Such a size is an int, a symbol,
or under `torch.jit.trace` a tensor, so it is only given to `arange` and to arithmetic.
"""
