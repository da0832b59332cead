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
from tests.benchmarks.report import LEVEL, slow_limit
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
    got, want = np.asarray(arrays_of(contest.ours())[0]), contest.theirs()
    want = np.asarray(want[0] if isinstance(want, tuple) else want)  # the first of some gradients
    assert got.shape == want.shape, contest.title
    got, want = (array[contest.compared].astype(np.float64) for array in (got, want))
    assert np.abs(got - want).max() <= contest.tolerance * np.abs(want).max(), contest.title


def race(contest):
    """Each side's median. They take turns of three calls, so that a busy moment hits both."""
    times, deadline = ([], []), time.perf_counter() + _SECONDS
    while len(times[0]) < 6 or time.perf_counter() < deadline:
        for own, call in zip(times, (contest.ours, contest.theirs), strict=True):
            own += [seconds_of(call) for _ in range(3)]
    return [statistics.median(own) for own in times]


@pytest.mark.benchmark(group="odd shapes")
@pytest.mark.usefixtures("_one_thread")
def test_odd_shapes(benchmark):
    contests, results = import_module("tests.benchmarks.odd_shapes").contests, []
    seed = int(os.environ.get("ODD_SHAPES_SEED", 0))

    def sweep():
        for contest in contests(seed, 2 if benchmark.disabled else None):
            check(contest)
            if benchmark.enabled:
                results.append((contest.title, contest.peer, *race(contest)))

    with rk.cpu_backend("numba"):
        benchmark.pedantic(sweep)
    if benchmark.enabled:
        worst = max(ours / slow_limit(theirs) for *_, ours, theirs in results)
        lost = sum(ours > LEVEL * theirs for *_, ours, theirs in results) / len(results)
        figures = [
            ("Odd shapes, worst time over twice the peer's plus 30 µs", worst, 1, "x"),
            ("Odd shapes, share on which the peer is ahead", lost, 0.15, "share"),
        ]
        benchmark.extra_info.update(table="costs", figures=figures, odd=results)
