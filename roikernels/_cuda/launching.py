"""This module holds `Plan`, which launches a kernel, and the arithmetic that plans share."""

from collections.abc import Callable
from functools import cache, lru_cache, wraps
from typing import Any, TypeVar, cast

from roikernels._core.device import DType, Fields, Kernel, Launch, Runtime, filled
from roikernels._cuda.replay.symbols import largest, specialised
from roikernels._cuda.structs import parameters_of
from roikernels._cuda.tuning import runtime as tuning

Defines = dict[str, str | int]

WARP = 32
VECTOR_BYTES = 16

# These are in the order of TypeCode in common/any_type.cuh.
TYPE_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
)


F = TypeVar("F", bound=Callable[..., Any])
_plan_caches: list[Any] = []


def planned(function: F) -> F:
    """Cache a pure function of its arguments and of the tuning constants.

    A replay is valid only for the arguments that it was traced with, so pass no size that varies.
    """
    _plan_caches.append(cached := lru_cache(maxsize=512)(function))
    return cast(F, wraps(function)(lambda *arguments: cached(*specialised(arguments))))


def forget_plans() -> None:
    """Empty every cache of plans, as is needed after a tuning constant changes."""
    for plans in _plan_caches:
        plans.cache_clear()


class Plan:
    """A plan holds a kernel, its -D options, and the `constants` among its parameters.

    Plans are cached. None depends on a map's size or the number of boxes, except through a choice
    among a few, so a detector's changing sizes neither plan nor compile anew.
    """

    __slots__ = ("block", "kernel", "max_grid", "template")

    def __init__(self, file: str, name: str, defines: Defines, **constants: Any) -> None:
        self.kernel = Kernel(file, name, tuple(defines.items()))
        self.template = filled(parameters_of(file, name)(), constants)
        self.block, self.max_grid = (int(defines["THREADS"]), 1, 1), tuning.MAX_GRID

    def launch(self, runtime: Runtime, blocks: int, fields: Fields, shared_bytes: int = 0) -> None:
        """Queue the kernel with `fields` set. It loops over any blocks beyond the largest grid."""
        grid = (min(blocks, self.max_grid), 1, 1)
        launch = Launch(self.kernel, grid, self.block, shared_bytes)
        runtime.launch_with(launch, self.template, fields)

    def launch_each(
        self, runtime: Runtime, blocks: int, fields: Fields, shared_bytes: int = 0
    ) -> None:
        """Queue a kernel without such a loop, once for each grid, counting from its `first_block`.

        Long kernels have no loop, since the compiler would hoist so much out of it that they spill.
        """
        self.launch(runtime, blocks, fields, shared_bytes)
        first = 0
        while (first := first + self.max_grid) < blocks:
            self.launch(runtime, blocks - first, fields | {"first_block": first}, shared_bytes)


def constant(value: float) -> tuple[float, float]:
    """Return the fields of a `Constant`, which holds a value as a double and as a float."""
    return value, value


def divisor(value: int) -> tuple[int, int, int, int]:
    """Return the fields of a `Divisor`, which divides by `value` >= 1 by multiplying."""
    shift = (value - 1).bit_length()
    excess = (1 << shift) - value
    return value, (excess << 64) // value + 1, (excess << 32) // value + 1, shift


@cache
def c_type(dtype: DType) -> str:
    """Return the name of `dtype` in a kernel."""
    return "boolean" if dtype.kind == "b" else dtype.name


@cache
def type_code(dtype: DType) -> int:
    """Return the code by which a kernel's `load_real` knows `dtype`."""
    return TYPE_NAMES.index(dtype.name)


def offset_type(is_wide: bool) -> str:
    """Return the C type in which a kernel indexes its arrays."""
    return "int64" if is_wide else "int32"


def alignment(addresses: int) -> int:
    """Return the alignment in bytes, at most 16, of the pointers ORed into `addresses`."""
    addresses |= VECTOR_BYTES
    return addresses & -addresses


def vector_width(itemsize: int, aligned_to: int, *counts: int) -> int:
    """Return the most elements per access that fit the alignment and divide every count."""
    bits = largest(aligned_to // itemsize, 1)
    for count in counts:
        bits |= count
    return bits & -bits


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + (denominator - 1)) // denominator


def power_of_two_at_least(value: int) -> int:
    return 1 << largest(value - 1, 0).bit_length()


def power_of_two_at_most(value: int) -> int:
    """Round down to a power of two, but never below 1."""
    return 1 << log2(value)


def log2(value: int) -> int:
    """Return the binary logarithm rounded down, and 0 for 0."""
    return (value | 1).bit_length() - 1
