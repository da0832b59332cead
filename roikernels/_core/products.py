"""This module writes a matrix product once, for NumPy, CuPy and PyTorch."""

from collections.abc import Callable
from typing import Any

# This takes `a`, `b`, `out` and `addend` as `multiply` does, but as a back end's own arrays.
Multiply = Callable[[Any, Any, Any, Any], None]


def multiply(
    matmul: Any, convert: Callable[[Any], Any], a: Any, b: Any, out: Any, addend: Any
) -> None:
    """Set `out` to `a @ b + addend`, once `convert` has made them arrays of `matmul`'s library.

    They are matrices or stacks of them, with any strides. `addend` is None, a row, or `out` itself.
    In that last case `out` may have a wider type, and an `a` of None stands for a row of ones.
    """
    target = convert(out)
    if a is None:
        target[..., 0, :] += convert(b).sum(-2, dtype=target.dtype)
    elif addend is out:
        target += matmul(convert(a), convert(b))
    else:
        matmul(convert(a), convert(b), out=target)
        if addend is not None:
            target += convert(addend)
