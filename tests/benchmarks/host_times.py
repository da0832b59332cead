"""Prints, as JSON, the host's time for one GPU call of every operator, on the stubbed driver.

    python -m tests.benchmarks.host_times ROUNDS

Each figure is the best round, on a row's full shapes and in its slower layout. Real CuPy allocates
and launches. The stub's own callbacks count, and a real driver's work does not.
"""

import json
import sys
import timeit
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np

from roikernels._backends.cuda import runtime
from roikernels._ops.replay import history_of
from tests.benchmarks.workloads import LAYOUTS, ROWS
from tests.cuda import stub_driver

OPERATORS = {
    **{row.operator: row for row in ROWS.values() if row.wrt},
    "psroi_align": replace(ROWS["rfcn"], operator="psroi_align"),
    "roi_pool": replace(ROWS["one_level"], operator="roi_pool"),
    "adaptive_max_pool": replace(ROWS["global"], operator="adaptive_max_pool"),
    "prroi_pool": ROWS["iounet"],
    "prroi_pool_for_boxes": ROWS["tracker"],
}
RECORDED = "repeated", "repeated with out"  # the situations that the target is for


def _unwritten(array):
    """A CuPy array of the same form. The host never reads its values."""
    import cupy

    return cupy.ndarray(array.shape, array.dtype, cupy.cuda.alloc(array.nbytes), array.strides)


def _forgotten(call):
    history_of.cache_clear()
    call()


def _situations(data, boxes_on_host, direction):
    call = data.call(direction)
    yield "repeated", call
    yield "first of its kind", partial(_forgotten, call)
    if direction == "forward":
        result = call()
        yield "repeated with out", partial(call, out=getattr(result, "output", result))
    if boxes_on_host is not None:
        yield "boxes in host memory", replace(data, boxes=boxes_on_host).call(direction)


def _calls():
    """Each call, under its operator, direction and situation."""
    for name, row in OPERATORS.items():
        for layout in LAYOUTS:
            on_host = row.data(layout)
            data = on_host.map(_unwritten)
            for direction in "forward", "backward":
                for situation, call in _situations(data, on_host.boxes, direction):
                    yield (name, direction, situation), call


def _seconds(key, call):
    count = 50 if key[2] in RECORDED else 5
    call(), call()  # the second is recorded
    return timeit.timeit(call, number=count) / count


def main(count):
    stub_driver.install(drop_launches=True)
    import cupy

    # A launch costs the host the same whatever the kernel does, so none is compiled but this.
    nothing = cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing")
    with patch.object(runtime, "load_function", lambda kernel: nothing):
        calls = list(_calls())
        # In turns, so that a busy moment of the machine spoils no call's every round.
        best = np.min([[_seconds(*pair) for pair in calls] for _ in range(count)], axis=0)
    slowest = {}
    for (key, _), seconds in zip(calls, best, strict=True):
        slowest[key] = max(seconds, slowest.get(key, 0))
    print(json.dumps([[*key, seconds] for key, seconds in slowest.items()]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
