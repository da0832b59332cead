"""How a call on the CPU is measured."""

import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

import roikernels as rk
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
    threads = rk.get_num_threads()
    source, target = np.ones((2, threads, (256 << 20) // threads), np.uint8)
    wait_until_idle()
    with ThreadPoolExecutor(threads) as pool:
        times = [seconds_of(lambda: list(pool.map(np.copyto, target, source))) for _ in range(7)]
    return 2 * source.nbytes / min(times)
