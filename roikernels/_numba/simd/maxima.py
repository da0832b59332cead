"""The order in which every maximum is taken: a tie keeps the first, and so does a NaN."""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types

from roikernels._core.device import HostArray
from roikernels._numba.jit import inline
from roikernels._numba.simd.memory import assign
from roikernels._numba.simd.vectors import (
    I32,
    Vector,
    call_llvm,
    constant,
    fold,
    primitive,
)


@inline
def beats(value: Vector, best: Vector) -> Vector:
    """Where a later value replaces the best so far."""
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
    """The new best, for when its index does not matter."""
    return best, lambda context, builder, a, b: _greater(builder, best.dtype, a, b)


@primitive
def greatest(vector: Any) -> Any:
    """Of the lanes, in no particular order."""

    def emit(context: Any, builder: Any, value: Any) -> Any:
        choose = partial(_greater, builder, vector.dtype)
        return builder.extract_element(fold(builder, value, 1, choose), I32(0))

    return vector.dtype, emit


def _bits(builder: Any, kind: Any, value: Any) -> Any:
    return builder.bitcast(value, ir.VectorType(ir.IntType(kind.dtype.bitwidth), kind.lanes))


@primitive
def watch(seen: Any, value: Any) -> Any:
    """Keep any -0 of either vector, in one instruction: its bits are the least signed integer."""

    def emit(context: Any, builder: Any, a: Any, b: Any) -> Any:
        low, high = _bits(builder, seen, a), _bits(builder, value, b)
        least = builder.select(builder.icmp_signed("<", low, high), low, high)
        return builder.bitcast(least, a.type)

    return seen, emit


@primitive
def _has_negative_zero(vector: Any) -> Any:
    def emit(context: Any, builder: Any, a: Any) -> Any:
        bits, whole = _bits(builder, vector, a), ir.IntType(vector.lanes)
        mask = builder.icmp_signed("==", bits, constant(bits, -1 << vector.dtype.bitwidth - 1))
        return builder.icmp_unsigned("!=", builder.bitcast(mask, whole), whole(0))

    return types.boolean, emit


@inline
def report(seen: Vector, saw_negative_zero: HostArray | None) -> None:
    """Raise the flag if `watch` kept a -0. Without a flag the watching is compiled away."""
    if saw_negative_zero is not None and _has_negative_zero(seen):
        assign(saw_negative_zero, 0, 1)
