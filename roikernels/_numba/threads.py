"""The Numba back end runs on this thread pool.

Numba's own `parallel=True` layers break under `fork` or under concurrent callers, and data
loaders do both.
"""

import os
from collections import deque
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

MOST_THREADS = 1024
# Waking a thread takes about 50 µs, so it must be given several times that much work.
_LEAST_WORK_PER_THREAD = 400_000
# Several shares a thread even out uneven items and busy cores.
_SHARES_PER_THREAD = 4
# Ctrl-C is noticed between shares, so none should take much over a tenth of a second.
_MOST_WORK_PER_SHARE = 200_000_000
chosen: int | None = None


def thread_count() -> int:
    if chosen is not None:
        return chosen
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        return min(int(outermost), MOST_THREADS)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool() -> Any:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(MOST_THREADS, "roikernels")  # Threads start only as they are needed.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # A child has none of the threads.


def _close_pool() -> None:
    """Drop or finish every queued task, since one whose thread failed to start is still queued."""
    if _pool.cache_info().currsize:
        pool = _pool()
        _pool.cache_clear()
        pool.shutdown(cancel_futures=True)


def threads_for(work: float) -> int:
    """Return how many threads that much work repays."""
    wanted = int(work / _LEAST_WORK_PER_THREAD)
    return min(wanted, thread_count()) if wanted > 1 else 1


def run_shared(
    kernel: Callable[..., None],
    items: int,
    work: float,
    *arguments: Any,
    scratch: Callable[[], tuple[Any, ...]] = tuple,
    most_threads: int = MOST_THREADS,
) -> None:
    """Call `kernel(start, stop, *arguments, *scratch())` over range(items).

    The items' outputs must be disjoint. `work` is roughly the number of elements read and
    written. Each thread makes its scratch once; `most_threads` bounds the total.
    """
    threads = max(min(items, most_threads, threads_for(work)), 1)
    if threads == 1 and work <= _MOST_WORK_PER_SHARE:
        kernel(0, items, *arguments, *scratch())
    else:
        parts = min(items, max(threads * _SHARES_PER_THREAD, int(work / _MOST_WORK_PER_SHARE)))
        _run_on(threads, parts, kernel, items, arguments, scratch)


def _run_on(
    threads: int,
    parts: int,
    kernel: Callable[..., None],
    items: int,
    arguments: tuple[Any, ...],
    scratch: Callable[[], tuple[Any, ...]],
) -> None:
    # Where there are items enough, the shares shrink, so that the threads finish together.
    power = 2 if items >= 4 * parts else 1
    ends = {items - items * left**power // parts**power for left in range(parts + 1)}
    shares = iter(list(pairwise(sorted(ends))))  # Its next() is atomic, so threads can share it.

    def take_shares() -> None:
        own = scratch()
        for start, stop in shares:
            kernel(start, stop, *arguments, *own)

    helpers = []
    try:
        try:
            for _ in range(threads - 1):
                helpers.append(_pool().submit(take_shares))
        except RuntimeError:  # The interpreter is exiting, or cannot start another thread.
            _close_pool()
        take_shares()
    finally:
        deque(shares, maxlen=0)  # After an interrupt this leaves the helpers nothing more to take.
        for helper in helpers:
            if not helper.cancel():
                helper.result()
