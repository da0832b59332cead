"""How a call on the GPU is measured: graphs that go through more input sets than L2 can hold."""

import statistics
import time
from functools import cache, partial
from importlib import import_module

from tests.backends import each_array, from_cupy, to_cupy
from tests.benchmarks.cases import arrays_of
from tests.benchmarks.timing import seconds_of
from tests.cuda import stub_driver

REHEARSAL = stub_driver.driver is not None
_L2_SIZE, _DEVICE_TO_DEVICE = 38, 3  # a cudaDeviceAttr and a cudaMemcpyKind
# Long enough that the wait at its end, about 10 µs, is lost in it.
_ROUND_SECONDS = 0.004
ROUNDS = 1 if REHEARSAL else 7


def set_count(least_bytes, waits=False):
    """So many input sets that a set's bytes come round again only after four times L2's size."""
    cache_size = import_module("cupy").cuda.runtime.deviceGetAttribute(_L2_SIZE, 0)
    return 2 if REHEARSAL or waits else 2 + 4 * cache_size // least_bytes


class CupySide:
    """Our kernels and the flat baseline."""

    upload = staticmethod(to_cupy)

    def __init__(self):
        self.cuda = import_module("cupy").cuda
        self.stream = self.cuda.Stream(non_blocking=True)

    def active(self):
        return self.stream

    def wait(self):
        self.cuda.runtime.deviceSynchronize()

    def fetch(self, result):
        self.wait()
        return each_array(from_cupy, arrays_of(result))

    def capture(self, calls):
        """Returns the replay, and the results, which are kept so that each has its own memory."""
        self.stream.begin_capture()
        try:
            results = [call() for call in calls]
        finally:
            graph = self.stream.end_capture()
        return partial(graph.launch, self.stream), results


class TorchSide:
    """The peers. Autograd runs a backward on its forward's stream, so everything uses one."""

    device = "cuda"

    def __init__(self):
        self.torch = import_module("torch")
        self.stream = self.torch.cuda.Stream()

    def upload(self, array):
        return self.torch.from_numpy(array).to(self.device)

    def active(self):
        return self.torch.cuda.stream(self.stream)

    def wait(self):
        self.torch.cuda.synchronize()

    def fetch(self, result):
        return result

    def capture(self, calls):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph, stream=self.stream):
            results = [call() for call in calls]
        return graph.replay, results


torch_side = cache(TorchSide)  # PyTorch reuses memory only within one stream


def placed(side, data):
    """A new copy of `data` on the GPU."""
    side.wait()  # uploads can go on another stream, into memory that was in use
    copy = data.map(side.upload)
    side.wait()
    return copy


def host_seconds(side, calls):
    """The time to queue one call, in bursts too short to fill the driver's queue."""
    burst, times = (calls * 4)[:8], []
    for _ in range(ROUNDS):
        side.wait()
        start = time.perf_counter()
        for call in burst:
            call()
        times.append((time.perf_counter() - start) / len(burst))
    return statistics.median(times)


class Replay:
    """A graph of calls that have run before. One round replays it, and waits.

    The graph writes to workspaces that are back in the pool, so allocate nothing between rounds.
    """

    def __init__(self, side, calls, waits=False):
        """Calls that wait for the GPU are simply made again, so their host time counts too."""
        self.side, self.repeats = side, 1
        if waits:
            self.replay, self.results = lambda: [call() for call in calls], [calls[-1]()]
        else:
            self.replay, self.results = side.capture(calls)
        self.round()  # the first replay uploads the graph
        self.repeats += 0 if REHEARSAL else int(_ROUND_SECONDS / seconds_of(self.round))
        self.calls = self.repeats * len(calls)

    def round(self):
        for _ in range(self.repeats):
            self.replay()
        self.side.wait()

    def seconds_per_call(self):
        return statistics.median(seconds_of(self.round) for _ in range(ROUNDS)) / self.calls


@cache
def copy_bandwidth():
    """Bytes read and written per second by a device-to-device copy."""
    side, size = CupySide(), 1 << (16 if REHEARSAL else 30)
    source, target = side.cuda.alloc(size), side.cuda.alloc(size)
    arguments = target.ptr, source.ptr, size, _DEVICE_TO_DEVICE, side.stream.ptr

    def ten_copies():
        for _ in range(10):
            side.cuda.runtime.memcpyAsync(*arguments)
        side.wait()

    return 20 * size / min(seconds_of(ten_copies) for _ in range(ROUNDS))


@cache
def card_name():
    runtime = import_module("cupy").cuda.runtime
    return "no GPU: a rehearsal" if REHEARSAL else runtime.getDeviceProperties(0)["name"].decode()
