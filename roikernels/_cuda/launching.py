"""Helpers that the launch plans share: the Python side of common/common.cuh."""

import ctypes
from collections.abc import Callable
from functools import cache, lru_cache, wraps
from typing import Any, TypeVar, cast

from roikernels._core.device import DType, Fields, Kernel, Launch, Runtime
from roikernels._cuda.replay.symbols import largest, pinned
from roikernels._cuda.tuning import runtime as tuning

Defines = dict[str, str | int]

WARP = 32
VECTOR_BYTES = 16

# In the order of TypeCode in common/any_type.cuh.
TYPE_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
)


F = TypeVar("F", bound=Callable[..., Any])
_plan_caches: list[Any] = []


def planned(function: F) -> F:
    """Cache a pure function of its arguments and of the tuning constants.

    A compiled call holds only for the arguments that it was traced with, so pass no bare size.
    """
    _plan_caches.append(cached := lru_cache(maxsize=512)(function))
    return cast(F, wraps(function)(lambda *arguments: cached(*pinned(arguments))))


def forget_plans() -> None:
    """Call this after changing a tuning constant."""
    for plans in _plan_caches:
        plans.cache_clear()


class Plan:
    """A kernel and its constant parameters.

    Plans are cached. None depends on a map's size or the number of boxes, except through a choice
    among a few, so a detector's changing sizes neither plan nor compile anew.
    """

    __slots__ = ("block", "kernel", "max_grid", "template")

    def __init__(self, file: str, name: str, defines: Defines, template: ctypes.Structure) -> None:
        self.kernel, self.template = Kernel(file, name, tuple(defines.items())), template
        self.block, self.max_grid = (int(defines["THREADS"]), 1, 1), tuning.MAX_GRID

    def launch(self, runtime: Runtime, blocks: int, fields: Fields, shared_bytes: int = 0) -> None:
        """Queue the kernel, which strides over any blocks beyond the largest grid."""
        grid = (min(blocks, self.max_grid), 1, 1)
        launch = Launch(self.kernel, grid, self.block, shared_bytes)
        runtime.launch_with(launch, self.template, fields)

    def launch_each(
        self, runtime: Runtime, blocks: int, fields: Fields, shared_bytes: int = 0
    ) -> None:
        """Queue a kernel that does not stride, but starts at its parameter `first_block`.

        From a loop around a long kernel the compiler hoists so much that it slows or spills.
        """
        self.launch(runtime, blocks, fields, shared_bytes)
        first = 0
        while (first := first + self.max_grid) < blocks:
            self.launch(runtime, blocks - first, fields | {"first_block": first}, shared_bytes)


class Constant(ctypes.Structure):
    _fields_ = (("wide", ctypes.c_double), ("narrow", ctypes.c_float))


def constant(value: float) -> Constant:
    return Constant(value, value)


class Divisor(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_int64),
        ("wide_multiplier", ctypes.c_uint64),
        ("narrow_multiplier", ctypes.c_uint32),
        ("shift", ctypes.c_uint32),
    )


def divisor(value: int) -> tuple[int, int, int, int]:
    """The `Divisor` for `value`, which is at least 1: a multiplication and a shift."""
    shift = (value - 1).bit_length()
    excess = (1 << shift) - value
    return value, (excess << 64) // value + 1, (excess << 32) // value + 1, shift


@cache
def c_type(dtype: DType) -> str:
    """The name of `dtype` in a kernel."""
    return "boolean" if dtype.kind == "b" else dtype.name


@cache
def type_code(dtype: DType) -> int:
    """What `load_real` takes to read `dtype`."""
    return TYPE_NAMES.index(dtype.name)


def offset_type(is_wide: bool) -> str:
    return "int64" if is_wide else "int32"


def alignment(addresses: int) -> int:
    """The alignment in bytes, at most 16, of the pointers that were ORed into `addresses`."""
    addresses |= VECTOR_BYTES
    return addresses & -addresses


def vector_width(itemsize: int, aligned_to: int, *counts: int) -> int:
    """The most elements per access that the alignment allows and that divides every count."""
    bits = largest(aligned_to // itemsize, 1)
    for count in counts:
        bits |= count
    return bits & -bits


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + (denominator - 1)) // denominator


def power_of_two_at_least(value: int) -> int:
    return 1 << largest(value - 1, 0).bit_length()


def power_of_two_at_most(value: int) -> int:
    """Never less than 1."""
    return 1 << (value | 1).bit_length() - 1
