"""Replay spares a GPU call its checks and its planning, which can take longer than its kernels.

What a call does follows from its options and its arrays' types, shapes, strides and addresses. The
third call with the same options and types is traced, and compiled to a function of the rest. This
file keeps those functions and decides when to trace. docs/internals/replay.md has the whole design.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

# A replay takes a call's sizes and pointers. It returns the results, or None if a guard fails.
Replay = Callable[[list[int], list[Any]], Any]

_MOST_REPLAYS = 32
# Tracing takes as long as planning dozens of calls. Where it does not help it is tried ever more
# rarely: the wait doubles with every few traces.
_TRACES_PER_DOUBLING, _LONGEST_WAIT = 4, 2**12


class History:
    """This holds what is known of the calls that have the same options and types."""

    __slots__ = ("constant_sizes", "replays", "traces", "wait")

    def __init__(self) -> None:
        self.replays: tuple[Replay, ...] = ()
        self.constant_sizes: list[int | None] = []  # A size becomes None once it has changed.
        self.traces, self.wait = 0, 3

    def is_due(self, sizes: list[int]) -> bool:
        """Note a call that was planned, and return whether to trace it."""
        pairs = zip(self.constant_sizes or sizes, sizes, strict=True)
        self.constant_sizes = [size if size == before else None for before, size in pairs]
        self.wait -= 1
        if self.wait > 0:
            return False
        self.traces += 1
        self.wait = min(1 << self.traces // _TRACES_PER_DOUBLING, _LONGEST_WAIT)
        return True

    def add(self, replay: Replay) -> None:
        """Keep a replay, to be tried before the older ones."""
        self.replays = (replay, *self.replays)[:_MOST_REPLAYS]


@lru_cache(maxsize=1024)
def history_of(*cache_key: Any) -> History:
    """Return the one history of the calls with this function, these options and these types."""
    return History()


def forget_calls() -> None:
    """Drop every replay, so that the next calls are planned."""
    history_of.cache_clear()
