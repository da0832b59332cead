"""Every operator composed of PyTorch's own, for other devices, for ONNX and for compilers.

Nothing here branches on a value or on a size that can be dynamic. Such a size is an int, a symbol,
or under `torch.jit.trace` a tensor, so it is only given to `arange` and to arithmetic.
"""
