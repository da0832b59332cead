"""Every row on the CPU, beside its peers. An id is row-direction-layout-type-contender.

With --benchmark-disable each runs once on thin rows, and is only checked.
"""

import time
from functools import lru_cache

import pytest

import roikernels as rk
from tests import reference
from tests.benchmarks.cases import CPU_CASES
from tests.benchmarks.peers import TOLERANCE, assert_agree, peers_of
from tests.benchmarks.timing import copy_bandwidth, measure, seconds_of, serial_share, with_scratch

torch = pytest.importorskip("torch")
CLOSE = TOLERANCE["float32"]


@lru_cache(maxsize=1)
def numpy_run(case, thin):
    """The result that every contender must match, its scratch, and roughly its time."""
    data = case.data(thin=thin)
    with rk.cpu_backend("numpy"):
        if all(peer.matching for peer in peers_of(case, "cpu").values()):
            # No peer computes this very result, so the float64 definition stands in.
            some = data.some_boxes(3)
            want = some.call(case.direction, reference)()
            assert_agree(some.call(case.direction)(), want, CLOSE)
        call, start = data.call(case.direction), time.perf_counter()
        return *with_scratch(call), time.perf_counter() - start


def run_ours(benchmark, case, backend):
    want, scratch, seconds = numpy_run(case, benchmark.disabled)
    with rk.cpu_backend(backend):
        call = case.data(thin=benchmark.disabled).call(case.direction)
        if backend == "numba":
            assert_agree(call(), want, CLOSE)
            scratch, seconds = with_scratch(call)[1], 0
        measure(benchmark, call, seconds)
        if backend == "numba":
            benchmark.extra_info["serial"] = serial_share(call)
    if benchmark.enabled:
        benchmark.extra_info.update(
            scratch=scratch, bytes=case.least_bytes(), copy_bandwidth=copy_bandwidth()
        )


def run_peer(benchmark, case, peer):
    torch.set_num_threads(rk.get_num_threads())

    def call_on(data):
        return peer.call(data.map(torch.from_numpy) if peer.uses_torch else data, case.direction)

    call, results = call_on(case.data(thin=benchmark.disabled)), []
    seconds = seconds_of(lambda: results.append(call()))
    if peer.matching:
        data = peer.matching(case.data(thin=benchmark.disabled))
        with rk.cpu_backend("numpy"):
            assert_agree(call_on(data)(), data.call(case.direction)(), CLOSE)
    else:
        assert_agree(results[0], numpy_run(case, benchmark.disabled)[0], peer.tolerance or CLOSE)
    results.clear()
    measure(benchmark, call, seconds)
    benchmark.extra_info["related"] = bool(peer.matching)


def pytest_generate_tests(metafunc):
    is_timed, pairs = not metafunc.config.option.benchmark_disable, []
    for case in CPU_CASES:
        peers = [name for name, p in peers_of(case, "cpu").items() if is_timed or not p.compiles]
        pairs += [(case, name) for name in ["numpy", "numba", *peers]]
    metafunc.parametrize(("case", "contender"), pairs, ids=str)


def test_cpu(benchmark, case, contender):
    benchmark.group = f"cpu {case}"
    benchmark.extra_info.update(
        table="cpu", case=case, contender=contender, threads=rk.get_num_threads()
    )
    if peer := peers_of(case, "cpu").get(contender):
        run_peer(benchmark, case, peer)
    else:
        run_ours(benchmark, case, contender)
