"""Prints, as JSON, the host's time for one GPU call of every operator, on the stubbed driver.

    python -m tests.benchmarks.host_times ROUNDS

It is the best round of 50 repeated calls. Real CuPy allocates and launches.
The stub's own callbacks count, and a real driver's work does not.
"""

import json
import sys
import timeit
from dataclasses import replace
from unittest.mock import patch

from roikernels._backends.cuda import runtime
from tests.backends import to_cupy
from tests.benchmarks.workloads import ROWS
from tests.cuda import stub_driver

OPERATORS = {
    **{row.operator: row for row in ROWS.values() if row.wrt},
    "psroi_align": replace(ROWS["rfcn"], operator="psroi_align"),
    "roi_pool": replace(ROWS["one_level"], operator="roi_pool"),
    "adaptive_max_pool": replace(ROWS["global"], operator="adaptive_max_pool"),
    "prroi_pool": ROWS["iounet"],
    "prroi_pool_for_boxes": ROWS["tracker"],
}


def main(count):
    stub_driver.install(drop_launches=True)
    import cupy

    # A launch costs the host the same whatever the kernel does, so none is compiled but this.
    nothing = cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing")
    calls = {}
    with patch.object(runtime, "load_function", lambda kernel: nothing):
        for name, row in OPERATORS.items():
            data = row.shrunk().data().map(to_cupy)
            calls |= {f"{name}-{way}": data.call(way) for way in ("forward", "backward")}
        for call in [*calls.values()] * 2:  # the second of each is recorded
            call()
        # In turns, so that a busy moment of the machine spoils no call's every round.
        rounds = [
            [timeit.timeit(call, number=50) / 50 for call in calls.values()] for _ in range(count)
        ]
    print(json.dumps(dict(zip(calls, map(min, zip(*rounds, strict=True)), strict=True))))


if __name__ == "__main__":
    main(int(sys.argv[1]))
