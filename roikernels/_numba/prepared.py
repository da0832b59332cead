"""A kernel with the arguments that stay the same from call to call."""

from collections.abc import Callable
from functools import partial
from typing import Any

from roikernels._numba.threads import MOST_THREADS, is_small, run_shared

# Numba takes about 10 µs to choose a compiled version by the arguments' types, and 200 µs to say
# which it chose. So a plan asks once it has come this often.
_CALLS_BEFORE_BINDING = 3


def compiled_for(kernel: Any, arguments: tuple[Any, ...]) -> Any:
    """The version of a kernel for such arguments. It does not check the types of those it gets."""
    return kernel.compile(tuple(map(kernel.typeof_pyval, arguments)))


def prepare(
    kernel: Any,
    constants: tuple[Any, ...],
    items: int,
    work: float,
    scratch: Callable[[], tuple[Any, ...]] = tuple,
    most_threads: int = MOST_THREADS,
) -> Callable[..., None]:
    """`run_shared` as a function of the arguments between `constants` and the scratch.

    Those must have the same types in every call, for they soon go unchecked.
    """
    compiled, calls, is_inline = kernel, 0, is_small(work)
    bound = partial(kernel, 0, items, *constants)

    def run(*arrays: Any) -> None:
        nonlocal compiled, calls, bound
        if calls < _CALLS_BEFORE_BINDING and (calls := calls + 1) == _CALLS_BEFORE_BINDING:
            compiled = compiled_for(kernel, (0, items, *constants, *arrays, *scratch()))
            bound = partial(compiled, 0, items, *constants)
        if is_inline:
            bound(*arrays, *scratch())
        else:
            shared = *constants, *arrays
            run_shared(compiled, items, work, *shared, scratch=scratch, most_threads=most_threads)

    return run
