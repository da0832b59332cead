"""Prints, as JSON, the host's time for one GPU call of every operator, on the stubbed driver.

    python -m tests.benchmarks.host_times CALLS

Real CuPy allocates and launches. The stub's own callbacks count, and a real driver's work does not.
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


def main(calls):
    stub_driver.install(drop_launches=True)
    import cupy

    # A launch costs the host the same whatever the kernel does, so none is compiled but this.
    nothing = cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing")
    times = {}
    with patch.object(runtime, "load_function", lambda kernel: nothing):
        for name, row in OPERATORS.items():
            data = row.shrunk().data().map(to_cupy)
            for direction in ("forward", "backward"):
                call = data.call(direction)
                call(), call()  # the second is recorded
                times[f"{name}-{direction}"] = min(timeit.repeat(call, number=calls)) / calls
    print(json.dumps(times))


if __name__ == "__main__":
    main(int(sys.argv[1]))
