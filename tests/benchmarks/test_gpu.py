"""Every row on the GPU, beside its peers. An id is row-direction-layout-type-contender."""

from functools import lru_cache

import numpy as np
import pytest

from tests.benchmarks import flat, gpu_timing
from tests.benchmarks.cases import GPU_CASES
from tests.benchmarks.gpu_timing import REHEARSAL, CupySide, Replay, placed, torch_side
from tests.benchmarks.peers import TOLERANCE, assert_agree, peers_of, widened

pytestmark = pytest.mark.gpu


def contenders_of(case):
    has_flat = case.row.operator in flat.ENTRIES
    return ["ours", *["flat"] * has_flat, *peers_of(case, "gpu")]


def our_result(data, direction):
    side = CupySide()
    with side.active():
        return side.fetch(placed(side, data).call(direction)())


@lru_cache(maxsize=1)
def expected(case):
    return our_result(case.data(REHEARSAL), case.direction)


def check_peer(peer, case, side, call):
    data = case.data(REHEARSAL)
    if peer.matching:
        data = peer.matching(data)
    want = our_result(data, case.direction) if peer.matching else expected(case)
    # Given float16 features, these peers keep positions in float16 too, and miss by a good part of
    # a pixel. They are timed like that, which favours them, and checked in float32.
    if peer.matching or (case.dtype == "float16" and getattr(case.row, "boxes", True)):
        call = peer.call(placed(side, data.map(widened)), case.direction)
    # On CUDA, PyTorch 2.11's channels-last backward ignores the padding.
    elif (case.row.operator, case.direction, case.layout) == ("avg_pool", "backward", "nhwc"):
        call = peer.call(placed(side, data.map(np.ascontiguousarray)), case.direction)
    assert_agree(call(), want, peer.tolerance or TOLERANCE[case.dtype])


@pytest.mark.parametrize(
    ("case", "contender"),
    [(case, name) for case in GPU_CASES for name in contenders_of(case)],
    ids=str,
)
def test_gpu(benchmark, case, contender):
    peer = peers_of(case, "gpu").get(contender)
    side = torch_side() if peer else CupySide()
    ours = {"ours": lambda data, direction: data.call(direction), "flat": flat.call_of}
    call_of = peer.call if peer else ours[contender]
    pytest.importorskip("cupy").get_default_memory_pool().free_all_blocks()  # PyTorch needs room
    want = expected(case)
    with side.active():
        sets = [
            placed(side, case.data(REHEARSAL))
            for _ in range(gpu_timing.set_count(case.least_bytes(), case.waits))
        ]
        calls = [call_of(data, case.direction) for data in sets]
        if peer:
            check_peer(peer, case, side, calls[0])
        calls[0]()
        host = gpu_timing.host_seconds(side, calls)
        replay = Replay(side, calls, case.waits)
        if not peer:  # what the graph wrote, against a plain call of ours, which each peer checks
            assert_agree(side.fetch(replay.results[-1]), want, TOLERANCE[case.dtype])
        benchmark.pedantic(replay.round, rounds=gpu_timing.ROUNDS)
    if benchmark.disabled:
        return
    rounds = benchmark.stats.stats.data
    rounds[:] = [seconds / replay.calls for seconds in rounds]
    benchmark.stats.group = f"gpu {case}"
    benchmark.extra_info.update(
        table="gpu",
        case=case,
        contender=contender,
        related=bool(peer and peer.matching),
        host=host,
        bytes=case.least_bytes(),
        copy_bandwidth=gpu_timing.copy_bandwidth(),
        card=gpu_timing.card_name(),
    )
