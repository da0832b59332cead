"""The sweep of odd shapes, with one thread a side. ODD_SHAPES_SEED draws other calls.

With --benchmark-disable two calls of each family are only checked.
"""

import os
import statistics
import time
from importlib import import_module

import numpy as np
import pytest

import roikernels as rk
from tests.benchmarks.cases import arrays_of
from tests.benchmarks.report import LEVEL, LONG_CALL, slow_limit
from tests.benchmarks.timing import seconds_of

cv2, torch = pytest.importorskip("cv2"), pytest.importorskip("torch")
_SECONDS = 0.15  # for each call and its peer


@pytest.fixture
def _one_thread():
    setters = rk.set_num_threads, torch.set_num_threads, cv2.setNumThreads
    before = rk.get_num_threads(), torch.get_num_threads(), cv2.getNumThreads()
    for setter in setters:
        setter(1)
    yield
    for setter, count in zip(setters, before, strict=True):
        setter(count)


def check(contest):
    got = np.asarray(arrays_of(contest.ours())[0])
    for peer, theirs in contest.peers.items():
        want, title = theirs(), f"{contest.title}, beside {peer}"
        want = np.asarray(
            want[0] if isinstance(want, tuple) else want
        )  # This is the first gradient.
        assert got.shape == want.shape, title
        a, b = (array[contest.compared].astype(np.float64) for array in (got, want))
        assert np.abs(a - b).max() <= contest.tolerance * np.abs(b).max(), title


def race(contest):
    """Return the fastest peer, our median and its. All take turns, so a busy moment hits each."""
    calls, deadline = {None: contest.ours, **contest.peers}, time.perf_counter() + _SECONDS
    times = {name: [] for name in calls}
    while len(times[None]) < 6 or time.perf_counter() < deadline:
        for name, call in calls.items():
            times[name] += [seconds_of(call) for _ in range(3)]
    medians = {name: statistics.median(own) for name, own in times.items()}
    peer = min(contest.peers, key=medians.get)
    return peer, medians[None], medians[peer]


@pytest.mark.benchmark(group="odd shapes")
@pytest.mark.usefixtures("_one_thread")
def test_odd_shapes(benchmark):
    contests, results = import_module("tests.benchmarks.odd_shapes").contests, []
    seed = int(os.environ.get("ODD_SHAPES_SEED", 0))

    def sweep():
        for contest in contests(seed, 2 if benchmark.disabled else None):
            check(contest)
            if benchmark.enabled:
                results.append((contest.title, *race(contest)))

    with rk.cpu_backend("numba"):
        benchmark.pedantic(sweep)
    if benchmark.enabled:
        worst = max(ours / slow_limit(theirs) for *_, ours, theirs in results)
        lost = statistics.mean(a > LEVEL * b for *_, a, b in results if b > LONG_CALL)
        figures = [
            ("Odd shapes, worst time over twice the peer's plus 150 µs", worst, 1, "x"),
            ("Odd shapes, share of longer calls on which a peer is ahead", lost, 0.1, "share"),
        ]
        benchmark.extra_info.update(table="costs", figures=figures, odd=results)
