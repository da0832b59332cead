"""Prints static counts for benchmark rows, by running each whole row in the emulator.

python -m tests.cuda.traffic float16 stem rotated
"""

import sys
from functools import partial
from operator import itemgetter
from unittest.mock import patch

from tests.benchmarks.cases import GPU_CASES
from tests.benchmarks.report import markdown
from tests.benchmarks.workloads import ROWS
from tests.cuda.nvrtc import compile_kernel
from tests.emulator import RUNTIME, emulate_cuda, on_device


def traffic_of(call):
    """Return each launch of an emulated call, with the bytes that its threads load and store."""
    with patch.object(RUNTIME, "traffic", []) as traffic:
        call()
    return traffic


def _counts(case, **options):
    with emulate_cuda():
        data = case.data().map(on_device, ("boxes",))
        traffic = traffic_of(partial(data.call(case.direction), **options))
    launch, _ = max(traffic, key=itemgetter(1))
    compiled = compile_kernel(launch.kernel)
    # With its indices, a maximum moves the same arrays as its backward.
    needed = case._replace(variant="backward") if options else case
    return {
        "Blocks": launch.grid[0],
        "Registers": compiled.registers,
        "Instructions": sum("NOP" not in line for line in compiled.sass().splitlines()),
        "Needed, MB": _megabytes(needed.least_bytes()),
        "Requested, MB": _megabytes(sum(size for _, size in traffic)),
    }


def _megabytes(size):
    return f"{size / 1e6:.{int(size < 1e7)}f}"


def _line(title, cases, **options):
    counts = [_counts(case, **options) for case in cases]
    cells = {key: " / ".join(str(each[key]) for each in counts) for key in counts[0]}
    return {"Workload": title, **cells, "Needed, MB": counts[0]["Needed, MB"]}


def _lines(name, dtype):
    row = ROWS[name]
    cases = [case for case in GPU_CASES if case.name == name and (row.dtype or case.dtype == dtype)]
    forward, backward = ([c for c in cases if c.variant == way] for way in ("forward", "backward"))
    yield _line(f"{row.title}, forward", forward)
    if row.operator == "max_pool":
        yield _line(f"{row.title}, with indices", forward, return_indices=True)
    if backward:
        yield _line(f"{row.title}, backward", backward)


def main(dtype, *names):
    print(markdown([line for name in names for line in _lines(name, dtype)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
