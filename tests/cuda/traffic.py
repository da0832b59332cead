"""Prints the table of docs/cuda-box-kernels.md: counts from the plans, the taps and sm_90's code.

python -m tests.cuda.traffic
"""

import math
from unittest.mock import patch

import numpy as np

from roikernels._backends.cpu import CpuBackend
from roikernels._backends.numpy.precise import precise_taps
from roikernels._geometry.batches import tap_batches
from roikernels._geometry.deformable import frames_of
from tests.benchmarks.cases import Case
from tests.benchmarks.report import markdown
from tests.benchmarks.workloads import LAYOUTS, ROWS
from tests.cuda.nvrtc import compile_kernel
from tests.cuda.workloads import launches_of_row

NAMES = ("rfcn", "deformable", "iounet", "tracker", "fpn_box", "fpn_mask", "one_level")
ITEM, BOX = 4, 24  # bytes of a float32, and of a box with its place


def job_of(row):
    with patch.object(CpuBackend, "roi_engine") as engine:
        row.with_channels(1).data().call("forward")()
    return engine.call_args.args[0]


def tap_reads(job, run):
    """Row taps times column reads, over all boxes. Pixels in one `run` of a bin share a read.

    Without a run, neighbouring bins share a column too.
    """
    total, (rows, columns) = 0, job.operator.size
    for level, shape in enumerate(job.shapes):
        for _, _, taps in tap_batches(job.operator, job.boxes, level, shape[2:], precise_taps):
            for first in range(0, len(taps.start) - 1, rows + columns):
                starts = taps.start[first + rows : first + rows + columns + 1]
                bins = np.split(taps.pixel[starts[0] : starts[-1]], starts[1:-1] - starts[0])
                lists = [pixels // run for pixels in bins] if run else [np.concatenate(bins)]
                total += (starts[0] - taps.start[first]) * sum(len(set(each)) for each in lists)
    return total


def requested(row, job, launch):
    """The bytes of every thread's loads and stores in global memory."""
    name, defines = launch.kernel.name, dict(launch.kernel.defines)
    count, channels = row.output_shape[:2]
    outputs, maps = math.prod(row.output_shape), ITEM * sum(map(math.prod, row.shapes))
    search, offsets = BOX * count * launch.grid[0], ITEM * math.prod(row.offsets_shape or [0])
    if name in ("pool_staged", "planes_backward"):
        return maps + outputs * (ITEM + BOX) + offsets + search
    if name == "planes_geometry":
        frames = frames_of(job.operator, job.boxes.coordinates, row.shape[2:], job.operator.size)
        return outputs * (ITEM * frames.window.prod(axis=1).mean() + ITEM + BOX) + 2 * offsets
    if name == "separable_backward":
        return ITEM * channels * tap_reads(job, defines["STRIP"]) + maps + search
    if name == "transpose":
        return 2 * ITEM * outputs
    if name == "add_shares":
        return 0
    return ITEM * (channels * tap_reads(job, 0 if defines.get("STAGED") else 1) + outputs)


def main():
    lines = []
    for name in NAMES:
        row, job = ROWS[name], job_of(ROWS[name])
        both = [launches_of_row(row, "float32", layout == "nhwc") for layout in LAYOUTS]
        for way, pair in zip(("forward", "backward"), zip(*both, strict=True), strict=True):
            pair = [[x for x in each if x.kernel.name != "normalise_boxes"] for each in pair]
            mains = [max(each, key=lambda x: requested(row, job, x)) for each in pair]
            figures = {
                "Blocks": [launch.grid[0] for launch in mains],
                "Registers": [compile_kernel(launch.kernel).registers for launch in mains],
                "Needed, MB": [Case(name, way, "nchw").least_bytes() / 1e6],
                "Requested, MB": [sum(requested(row, job, x) for x in each) / 1e6 for each in pair],
            }
            cells = {k: " / ".join(f"{n:.{int(n < 10)}f}" for n in v) for k, v in figures.items()}
            lines.append({"Workload": f"{row.title}, {way}", **cells})
    print(markdown(lines))


if __name__ == "__main__":
    main()
