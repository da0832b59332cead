"""These primitives take maxima. A NaN beats any number, and the first of a tie keeps its index."""

from functools import partial
from typing import Any

from numba import types

from roikernels._numba.jit import inline
from roikernels._numba.simd.vectors import (
    I32,
    Vector,
    call_llvm,
    fold,
    primitive,
)


@inline
def beats(value: Vector, best: Vector) -> Vector:
    """Return a mask of the lanes in which a later value replaces the best so far."""
    return ~(value <= best) & (best == best)


def _greater(builder: Any, dtype: Any, value: Any, best: Any) -> Any:
    if not isinstance(dtype, types.Float):
        compare = builder.icmp_signed if dtype.signed else builder.icmp_unsigned
        return builder.select(compare(">", value, best), value, best)
    # The fence keeps this one instruction. LLVM would merge the two choices into four.
    larger = builder.select(builder.fcmp_ordered(">", value, best), value, best)
    larger = call_llvm(builder, "arithmetic.fence", larger)
    return builder.select(builder.fcmp_unordered("uno", value, value), value, larger)


@primitive
def greater(value: Any, best: Any) -> Any:
    """Return the greater of two vectors, or NaN if either is. A tie may give either one."""
    return best, lambda context, builder, a, b: _greater(builder, best.dtype, a, b)


@primitive
def greatest(vector: Any) -> Any:
    """Return the greatest lane, or NaN if any is."""

    def emit(context: Any, builder: Any, value: Any) -> Any:
        choose = partial(_greater, builder, vector.dtype)
        return builder.extract_element(fold(builder, value, 1, choose), I32(0))

    return vector.dtype, emit
