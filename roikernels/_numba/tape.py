"""Records the steps of a forward call on boxes, to play them again on other values.

Planning a call takes several times as long as pooling a few boxes. A tape keeps the plan, with its
tables and scratch. So on a path that can be recorded, whatever reads or writes the values of an
array must be a step: `share`, `do` or `measure`.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.layout import is_dense_in_some_order
from roikernels._numba.prepared import compiled_for
from roikernels._numba.simd.memory import flat, spanned
from roikernels._numba.threads import MOST_THREADS, is_small, run_shared

_MOST_BYTES = 2**20  # that one tape keeps
_recording: ContextVar["Tape | None"] = ContextVar("tape", default=None)


class Tape:
    """Its plan also holds all boxes that the `earlier` tape's did."""

    def __init__(self, earlier: "Tape | None") -> None:
        self.ceilings: list[Sequence[Any]] = []
        self._earlier = earlier.ceilings if earlier else []
        self._steps: list[tuple[Any, tuple[Any, ...], Sequence[Any]]] = []
        self._is_whole = True

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _recording.set(self)
        try:
            yield
        finally:
            _recording.reset(token)

    def player(self, *arrays: HostArray) -> Callable[..., bool] | None:
        """Takes others like `arrays`, and returns whether the boxes stayed within the plan.

        Only one thread may call it at a time. It is None if the call cannot be played.
        """
        steps, kept = [], {}
        for function, arguments, ceiling in self._steps:
            holes = []
            for position, value in enumerate(arguments):
                for path, part in _arrays_in(value):
                    slot = [n for n, array in enumerate(arrays) if np.may_share_memory(part, array)]
                    if not slot:
                        owner = part.base if isinstance(part.base, np.ndarray) else part
                        kept[id(owner)] = owner.nbytes
                    elif len(slot) == 1 and (fill := _filler(value, path, part, arrays[slot[0]])):
                        holes.append((position, slot[0], fill))
                    else:
                        return None
            constants = list(arguments)
            for position, _, _ in holes:
                constants[position] = None  # or the caller's arrays would stay alive
            steps.append((function, constants, holes, ceiling))
        if not self._is_whole or sum(kept.values()) > _MOST_BYTES:
            return None
        self._steps = []

        def play(*arrays: HostArray) -> bool:
            for function, arguments, holes, ceiling in steps:
                if holes:
                    arguments = arguments.copy()
                    for position, slot, fill in holes:
                        arguments[position] = fill(arrays[slot])
                values = function(*arguments)
                if ceiling and any(map(operator.gt, values, ceiling)):
                    return False
            return True

        return play


def _arrays_in(value: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(value, np.ndarray):
        yield path, value
    for number, item in enumerate(value if isinstance(value, tuple) else ()):
        yield from _arrays_in(item, (*path, number))


def _filler(value: Any, path: tuple[int, ...], part: HostArray, array: HostArray) -> Any:
    """What makes `value` from another such array: itself, its memory, or a tuple with that."""
    if part is array and not path:
        return np.asarray
    memory = flat if is_dense_in_some_order(array.shape, array.strides, array.itemsize) else spanned
    if min(array.strides) < 0:
        memory = spanned
    if part.__array_interface__ != memory(array).__array_interface__ or path not in ((), (0,)):
        return None
    rest = tuple(value[1:]) if path else ()
    return (lambda other: (memory(other), *rest)) if path else memory


def share(
    kernel: Any,
    items: int,
    work: float,
    *arguments: Any,
    scratch: Callable[[], tuple[Any, ...]] = tuple,
    most_threads: int = MOST_THREADS,
) -> None:
    """`run_shared`, for a kernel that makes no use of what it last left in its scratch."""
    run_shared(kernel, items, work, *arguments, scratch=scratch, most_threads=most_threads)
    if tape := _recording.get():
        whole = 0, items, *arguments, *scratch()
        step = compiled_for(kernel, whole)
        if not is_small(work):
            step = partial(
                run_shared, step, items, work, scratch=scratch, most_threads=most_threads
            )
        tape._steps.append((step, whole if is_small(work) else arguments, ()))


def do(function: Callable[..., Any], *arguments: Any) -> None:
    function(*arguments)
    if tape := _recording.get():
        tape._steps.append((function, arguments, ()))


def measure(function: Any, limits: Sequence[float], *arguments: Any) -> Any:
    """Numbers that a plan depends on. On a tape it gets larger ones, which later boxes fit too.

    The plan must hold for any smaller numbers, and give the same bits for all up to `limits`.
    """
    values = function(*arguments)
    if not (tape := _recording.get()):
        return values
    tape._is_whole &= not any(map(operator.gt, values, limits))
    if not tape._is_whole:
        return values
    earlier = [*tape._earlier[len(tape.ceilings) :], values][0]
    ceiling = [
        type(n)(min(max(2 * n, m), most))
        for n, m, most in zip(values, earlier, limits, strict=True)
    ]
    tape.ceilings.append(ceiling)
    step = compiled_for(function, arguments) if hasattr(function, "py_func") else function
    tape._steps.append((step, arguments, ceiling))
    return ceiling
