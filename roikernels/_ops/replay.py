"""Spares a call its checks and its planning, which can take longer than its kernels.

On a GPU, what a call does follows from its options and its arrays' types, shapes, strides and
addresses. The third call with the same options and types is traced, and compiled to a function of
the rest. A later call that would take other branches than any traced one is planned as the first.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from roikernels._inputs.dlpack import Imports, imported
from roikernels._ops.facts import gather

P = ParamSpec("P")
R = TypeVar("R")

_MOST_PLAYS = 32
# Tracing takes as long as planning dozens of calls. Where it does not help it is tried ever more
# rarely: the wait doubles with every few traces.
_TRACES_PER_DOUBLING, _LONGEST_WAIT = 4, 2**12


class _History:
    """What is known of the calls that have the same options and types."""

    __slots__ = ("plays", "steady", "traces", "wait")

    def __init__(self) -> None:
        self.plays: tuple[Callable[..., Any], ...] = ()  # the newest first
        self.steady: list[int | None] = []  # each size, or None once it has changed
        self.traces, self.wait = 0, 3

    def is_due(self, sizes: list[int]) -> bool:
        """Note a call that was planned, and say whether to trace it."""
        pairs = zip(self.steady or sizes, sizes, strict=True)
        self.steady = [size if size == before else None for before, size in pairs]
        self.wait -= 1
        if self.wait > 0:
            return False
        self.traces += 1
        self.wait = min(1 << self.traces // _TRACES_PER_DOUBLING, _LONGEST_WAIT)
        return True


@lru_cache(maxsize=1024)
def history_of(*key: Any) -> _History:
    return _History()


def forget_calls() -> None:
    history_of.cache_clear()


def replayed(function: Callable[P, R]) -> Callable[P, R]:
    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> Any:
        if arguments and type(arguments[0]) is np.ndarray:
            return function(*arguments, **options)
        key: list[Any] = [function, *options]
        sizes: list[int] = []
        places: list[Any] = []
        imports: Imports = {}
        history = None
        if gather((*arguments, *options.values()), key, sizes, places, imports, False):
            history = history_of(*key)
            for play in history.plays:
                if (results := play(sizes, places)) is not None:
                    return results
        token = imported.set(imports)
        try:
            results = function(*arguments, **options)
            if history and history.is_due(sizes):
                from roikernels._ops.tracing import record

                if new := record(function, arguments, options, sizes, places, history.steady):
                    history.plays = (new, *history.plays)[:_MOST_PLAYS]
            return results
        finally:
            imported.reset(token)

    return call
