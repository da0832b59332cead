"""The sweep of odd shapes on the GPU. ODD_SHAPES_SEED draws other calls."""

import os

import numpy as np
import pytest

from tests.benchmarks import flat, gpu_timing
from tests.benchmarks.gpu_timing import REHEARSAL, CupySide, Replay, placed, torch_side
from tests.benchmarks.odd_rows import FAMILIES, boxes, draw, points, windows
from tests.benchmarks.peer import Peer
from tests.benchmarks.peers import TOLERANCE, assert_agree, widened

pytestmark = pytest.mark.gpu

# A window may take as long as a copy at this share of its bandwidth, and a launch.
SHARE_OF_COPY, LAUNCH_SECONDS = 0.6, 3e-6
PEERS = {windows: Peer("pytorch", "pytorch"), boxes: Peer("torchvision", "roi_align")}
CALLS = {
    f"{family.__name__}-{number}": (family, number)
    for family, count in FAMILIES.items()
    for number in range(1 if REHEARSAL else count)
}


def replay_of(side, call_of, data, direction):
    sizes = []
    data.map(lambda array: sizes.append(array.nbytes))
    count = min(gpu_timing.set_count(sum(sizes) // 2), 32)
    calls = [call_of(placed(side, data), direction) for _ in range(count)]
    calls[0]()
    return Replay(side, calls)


@pytest.mark.parametrize("call", CALLS)
def test_gpu_odd_shapes(benchmark, call):
    (family, number), seed = CALLS[call], int(os.environ.get("ODD_SHAPES_SEED", 0))
    row, direction, layout, dtype = draw(family, seed, number, REHEARSAL)
    data = row.data(layout, dtype)
    name, theirs = (
        ("flat", flat.call_of) if family is points else (PEERS[family].name, PEERS[family].call)
    )
    pytest.importorskip("cupy").get_default_memory_pool().free_all_blocks()
    side = CupySide() if family is points else torch_side()
    with side.active():
        # PyTorch's float16 positions and its channels-last gradients are not to be trusted.
        plain = data.map(lambda array: np.ascontiguousarray(widened(array)))
        want = side.fetch(theirs(placed(side, plain), direction)())
        peer_seconds = replay_of(side, theirs, data, direction).seconds_per_call()
    with (side := CupySide()).active():
        replay = replay_of(side, lambda data, way: data.call(way), data, direction)
        assert_agree(want, side.fetch(replay.results[-1]), TOLERANCE[dtype])
        benchmark.pedantic(replay.round, rounds=gpu_timing.ROUNDS)
    if benchmark.disabled:
        return
    limit = peer_seconds
    if family is windows:
        copy = row.window_bytes(direction, dtype) / gpu_timing.copy_bandwidth()
        limit = min(limit, copy / SHARE_OF_COPY + LAUNCH_SECONDS)
    title = f"{row.title} {dtype} {'' if family is points else layout.upper()}"
    seconds = benchmark.stats.stats.median / replay.calls
    benchmark.extra_info["gpu_odd"] = f"{direction}: {title}", name, seconds, peer_seconds, limit
