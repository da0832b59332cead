"""Growth with size, start-up, and the host's time for a GPU call.

Each records `figures`: what was measured, its value, its limit and its unit. A value past its
limit fails the run.
"""

import json
import statistics

import numpy as np
import pytest

from roikernels._ops.backends import cpu_backend_name
from tests.benchmarks.cases import HOST_TIME, arrays_of
from tests.benchmarks.host_times import CHANGING, HOST_BOXES, REPEATED, WITH_OUT
from tests.benchmarks.timing import seconds_of
from tests.benchmarks.workloads import ROWS, Row
from tests.operators.processes import run_python

# One row for each engine's loops.
ENGINES = ["rfcn", "deformable", "spotting", "one_level", "rotated", "stem", "inception"]
GROWTHS = {"boxes": Row.with_more_boxes, "pixels": Row.with_more_pixels}
HOST_LIMITS = {
    REPEATED: HOST_TIME.value,
    WITH_OUT: HOST_TIME.value,
    CHANGING: 50e-6,
    HOST_BOXES: 100e-6,
}

IMPORT = """
import time, numpy
start = time.perf_counter()
import roikernels
print(time.perf_counter() - start)
"""
FIRST_CALL = """
import sys, time
from tests.benchmarks.workloads import ROWS
data = ROWS[sys.argv[1]].shrunk().data()
for direction in ("forward", "backward"):
    start = time.perf_counter()
    data.call(direction)()
    print(time.perf_counter() - start)
"""


def pytest_generate_tests(metafunc):
    if metafunc.function is test_startup_first_call:  # compiling is slow, and one row shows rot
        names = ["rfcn", "deformable", "one_level", "rotated", "stem"]
        metafunc.parametrize(
            "name", names[:1] if metafunc.config.option.benchmark_disable else names
        )


def record(benchmark, *figures):
    benchmark.extra_info.update(table="costs", figures=figures)


@pytest.mark.benchmark(group="growth")
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("name", "what"),
    [(name, what) for name in ENGINES for what in GROWTHS if ROWS[name].boxes or what == "pixels"],
)
def test_growth(benchmark, name, what, direction):
    """On the default back end, which ROIKERNELS_CPU_BACKEND can change."""
    row = ROWS[name].shrunk() if benchmark.disabled else ROWS[name]
    usual = row.data().call(direction)
    assert all(np.isfinite(array).all() for array in arrays_of(usual()))
    # The best of five, since a virtual machine is slow to back memory that it has never used.
    seconds = min(seconds_of(usual) for _ in range(5))
    benchmark.pedantic(GROWTHS[what](row, 10).data().call(direction), rounds=5)
    if benchmark.enabled:
        title = f"{row.title} {direction}, ten times the {what} ({cpu_backend_name()})"
        record(benchmark, (title, benchmark.stats["min"] / seconds, 12, "x"))


@pytest.mark.benchmark(group="start-up")
def test_startup_import(benchmark):
    times = []
    benchmark.pedantic(lambda: times.append(float(run_python("-c", IMPORT, seconds=60))), rounds=5)
    record(benchmark, ("`import roikernels` after NumPy", statistics.median(times), 0.05, "s"))


@pytest.mark.benchmark(group="start-up")
def test_startup_first_call(benchmark, name, tmp_path):
    """Forward and then backward, with an empty cache and again in a later process."""

    def first_calls():
        cache = {"NUMBA_CACHE_DIR": str(tmp_path), "ROIKERNELS_CPU_BACKEND": "numba"}
        printed = run_python("-c", FIRST_CALL, name, seconds=300, **cache)
        return [float(line) for line in printed.split()]

    cold, files = first_calls(), sorted(tmp_path.rglob("*.nbc"))
    later = benchmark.pedantic(first_calls)
    assert files, "nothing was cached"
    assert sorted(tmp_path.rglob("*.nbc")) == files, "the later process compiled"
    title = f"{ROWS[name].title}, first"
    record(
        benchmark,
        (f"{title} forward, empty cache", cold[0], 5, "s"),
        (f"{title} backward after it, empty cache", cold[1], 5, "s"),
        (f"{title} forward, later process", later[0], None, "s"),
    )


@pytest.mark.benchmark(group="host time")
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_host_time(benchmark, library):
    pytest.importorskip("cupy")
    pytest.importorskip(library)
    command = "-m", "tests.benchmarks.host_times", "1" if benchmark.disabled else "20", library
    times = json.loads(benchmark.pedantic(run_python, command, {"seconds": 300}))
    figures = [
        (
            f"Host time on the stubbed driver, {library}, `{name}` {direction}, {situation}",
            seconds,
            HOST_LIMITS.get(situation) if library == "cupy" else None,
            "s",
        )
        for name, direction, situation, seconds in times
    ]
    record(benchmark, *figures)
