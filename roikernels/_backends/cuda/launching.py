"""Helpers that the launch plans share: the Python side of common.cuh."""

import ctypes
from functools import cache

from roikernels._backends.cuda.limits import Limits
from roikernels._device import DType

WARP = 32
VECTOR_BYTES = 16

# In the order of TypeCode in any_type.cuh.
TYPE_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
)


class Divisor(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_int64),
        ("wide_multiplier", ctypes.c_uint64),
        ("narrow_multiplier", ctypes.c_uint32),
        ("shift", ctypes.c_uint32),
    )


def divisor(value: int) -> Divisor:
    """Prepare division by `value`, which is at least 1, as a multiplication and a shift."""
    shift = (value - 1).bit_length()
    excess = (1 << shift) - value
    return Divisor(value, (excess << 64) // value + 1, (excess << 32) // value + 1, shift)


@cache
def c_type(dtype: DType) -> str:
    """The name of `dtype` in a kernel. A bool is a byte there."""
    return "uint8" if dtype.kind == "b" else dtype.name


@cache
def type_code(dtype: DType) -> int:
    """What `load_real` takes to read `dtype`."""
    return TYPE_NAMES.index(dtype.name)


def offset_type(elements: int, limits: Limits) -> str:
    """The integer type that can address `elements`."""
    return "int32" if elements <= limits.narrow_offsets else "int64"


def alignment(addresses: int) -> int:
    """The alignment in bytes, at most 16, of the pointers that were ORed into `addresses`."""
    addresses |= VECTOR_BYTES
    return addresses & -addresses


def vector_width(itemsize: int, aligned_to: int, *counts: int) -> int:
    """The most elements per access that the alignment allows and that divides every count."""
    bits = max(aligned_to // itemsize, 1)
    for count in counts:
        bits |= count
    return bits & -bits


def aligned(size: int) -> int:
    """The next offset in an allocation that is as well aligned as an allocation."""
    return -(-size // 256) * 256


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def power_of_two_at_least(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def grid_for(blocks: int, limits: Limits) -> tuple[int, int, int]:
    """A one-dimensional grid for a kernel that strides over `blocks` pieces of work."""
    return (min(blocks, limits.max_grid), 1, 1)
