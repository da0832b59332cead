"""Numba lacks float16 and bfloat16, so arrays hold them as 16-bit records that vectors convert.

Without instructions for float16 LLVM would call a library that Numba does not link. There, and for
bfloat16, the conversions are integer arithmetic.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from roikernels._numba.private import target_of
from roikernels._numba.simd.vectors import constant

RECORDS = {name: np.dtype([(name, np.uint16)], align=True) for name in ("float16", "bfloat16")}
_REBIAS = (127 - 15) << 23  # Adding this turns float16's exponent into float32's.
_INFINITY = 0x7F800000


def _as(builder: Any, step: str, value: Any, element: Any) -> Any:
    return getattr(builder, step)(value, ir.VectorType(element, value.type.count))


def _has_instructions(context: Any, name: str) -> bool:
    return name == "float16" and "+f16c" in target_of(context.codegen())[2]


def widen(context: Any, builder: Any, name: str, bits: Any) -> Any:
    """Emit a conversion of 16-bit patterns to float32."""
    if _has_instructions(context, name):
        return _as(builder, "fpext", _as(builder, "bitcast", bits, ir.HalfType()), ir.FloatType())
    bits = _as(builder, "zext", bits, ir.IntType(32))

    def each(value: int) -> Any:
        return constant(bits, value)

    if name == "bfloat16":
        return _as(builder, "bitcast", builder.shl(bits, each(16)), ir.FloatType())
    size = builder.and_(bits, each(0x7FFF))
    is_special = builder.icmp_signed(">", size, each(0x7BFF))
    rebias = builder.select(is_special, each(2 * _REBIAS), each(_REBIAS))
    normal = builder.add(builder.shl(size, each(13)), rebias)
    tiny = _as(builder, "sitofp", size, ir.FloatType())
    tiny = builder.bitcast(builder.fmul(tiny, constant(tiny, 2.0**-24)), bits.type)
    result = builder.select(builder.icmp_signed("<", size, each(0x400)), tiny, normal)
    sign = builder.shl(builder.xor(bits, size), each(16))
    return _as(builder, "bitcast", builder.or_(result, sign), ir.FloatType())


def narrow(context: Any, builder: Any, name: str, value: Any) -> Any:
    """Emit a conversion of float32 to 16-bit patterns, rounding to nearest and ties to even."""
    if _has_instructions(context, name):
        return _as(
            builder, "bitcast", _as(builder, "fptrunc", value, ir.HalfType()), ir.IntType(16)
        )
    bits = _as(builder, "bitcast", value, ir.IntType(32))

    def each(value: int) -> Any:
        return constant(bits, value)

    def drop_bits(number: Any, count: int) -> Any:
        is_odd = builder.and_(builder.lshr(number, each(count)), each(1))
        nudge = builder.add(is_odd, each(2 ** (count - 1) - 1))
        return builder.lshr(builder.add(number, nudge), each(count))

    size = builder.and_(bits, each(0x7FFFFFFF))
    if name == "bfloat16":
        result, quiet_nan = drop_bits(size, 16), 0x7FC0
    else:
        result, quiet_nan = drop_bits(builder.sub(size, each(_REBIAS)), 13), 0x7E00
        overflows = builder.icmp_signed(">", result, each(0x7C00))
        result = builder.select(overflows, each(0x7C00), result)
        # Beside 0.5, the last bit of a float32 is worth a subnormal float16's.
        tiny = builder.fadd(builder.bitcast(size, value.type), constant(value, 0.5))
        tiny = builder.sub(builder.bitcast(tiny, bits.type), each(0x3F000000))
        is_tiny = builder.icmp_signed("<", size, each(_REBIAS + (1 << 23)))
        result = builder.select(is_tiny, tiny, result)
    result = builder.select(
        builder.icmp_signed(">", size, each(_INFINITY)), each(quiet_nan), result
    )
    sign = builder.lshr(builder.xor(bits, size), each(16))
    return _as(builder, "trunc", builder.or_(result, sign), ir.IntType(16))
