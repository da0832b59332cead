"""How a call on the CPU is measured."""

import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest.mock import patch

import numpy as np

import roikernels as rk
from roikernels._numba import threads
from tests.benchmarks.workloads import as_list

_SECONDS = 0.3  # for each benchmark, unless its least rounds take longer
_SLOW = 0.3  # a longer call varies little, so it gets two rounds, or one if it takes a second


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def wait_until_idle():
    """Thread pools spin for a while after their work, which would slow the next contender."""
    for _ in range(100):
        start = time.process_time()
        time.sleep(0.01)
        if time.process_time() - start < 0.002:
            return
    raise RuntimeError("a thread is still busy after a second")


def measure(benchmark, call, estimate):
    """Time a call that has already run once, in about `estimate` seconds."""
    if benchmark.disabled:
        benchmark(lambda: None)
        return
    wait_until_idle()
    rounds = 2 if estimate < 1 else 1
    if estimate < _SLOW:
        rounds = max(int(_SECONDS / seconds_of(call)), 3)
    benchmark.pedantic(call, rounds=rounds)


def serial_share(call):
    """The part of a call's work that one thread does while the others wait."""
    run_on, shared, shares = threads._run_on, [], []

    def timed(count, *arguments):
        shared.append((count, seconds_of(lambda: run_on(count, *arguments))))

    with patch.object(threads, "_run_on", timed):
        for _ in range(5):
            shared.clear()
            kept = []  # so that freeing the result is not counted
            alone = seconds_of(lambda kept=kept: kept.append(call())) - sum(s for _, s in shared)
            shares.append(alone / (alone + sum(count * seconds for count, seconds in shared)))
    return min(shares)


def with_scratch(call):
    """A call's result, and the most memory that it held beyond that result."""
    tracemalloc.start()
    try:
        result = call()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return result, peak - sum(array.nbytes for array in as_list(result))


@cache
def copy_bandwidth():
    """Bytes read and written per second, by our number of threads, between touched arrays."""
    count = rk.get_num_threads()
    source, target = np.ones((2, count, (256 << 20) // count), np.uint8)
    wait_until_idle()
    with ThreadPoolExecutor(count) as pool:
        times = [seconds_of(lambda: list(pool.map(np.copyto, target, source))) for _ in range(7)]
    return 2 * source.nbytes / min(times)
