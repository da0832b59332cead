"""This module launches window/general.cu, for windows that are too few or too large for tiles."""

import math

from roikernels._core.device import Fields
from roikernels._core.geometry import WindowAxis
from roikernels._core.types import UINT8
from roikernels._cuda.launching import (
    WARP,
    Defines,
    Plan,
    ceil_div,
    divisor,
    log2,
    planned,
    power_of_two_at_least,
)
from roikernels._cuda.replay.symbols import largest, smallest
from roikernels._cuda.tuning import runtime as gpu
from roikernels._cuda.tuning import window as tuning
from roikernels._cuda.window.job import (
    ABSENT,
    WindowJob,
    WindowProblem,
    geometry_fields,
    most_sources,
    needs_wide_offsets,
    sizes,
)

LARGEST_CELL_BYTES = 16  # A float64 maximum and its 64-bit argmax take this much.


def axis_fields(axis: WindowAxis, backward: bool, count_padding: bool) -> Fields:
    """Return the fields of an `AnyAxis`, except its workers."""
    source_size, target_size = sizes(axis, backward)
    windows = geometry_fields(axis, count_padding)
    return {"windows": windows, "source_size": source_size, "target_size": divisor(target_size)}


def share_out(sources: list[int], bits: int, first_along_x: int) -> list[int]:
    """Give 2^bits workers to the axes: some to x, to read neighbours, then outermost first."""
    shares = [0] * len(sources)
    shares[-1] = smallest(bits, first_along_x, (sources[-1] - 1).bit_length())
    for axis, count in enumerate(sources):
        shares[axis] += smallest(bits - sum(shares), (count - 1).bit_length() - shares[axis])
    return shares


@planned
def plan_any(
    problem: WindowProblem, is_wide: bool, long_sums: bool, long_rows: bool
) -> tuple[Plan, Plan]:
    """Return the plans of window_any and window_finish."""
    width = problem.width(problem.inner)
    defines: Defines = {
        "WIDTH": width,
        "ADAPTIVE": 1,
        "DILATED": 1,
        "LONG_SUMS": int(long_sums),
        "UNROLL": tuning.ANY_SCALAR_UNROLL if long_rows else tuning.ANY_UNROLL,
        "THREADS": tuning.ANY_THREADS,
    }
    absent = axis_fields(ABSENT, False, False)
    constants = {"packs": divisor(problem.inner // width), "z": absent, "y": absent}
    first, second = (
        problem.plan("window/general.cu", name, is_wide, defines, **constants)
        for name in ("window_any", "window_finish")
    )
    return first, second


def launch(job: WindowJob) -> None:
    """Share each window among enough threads and blocks to fill the GPU, and launch them."""
    runtime, problem, arrays, axes, outer, count_padding, is_wide = job
    backward, threads = problem.backward, tuning.ANY_THREADS
    width = problem.width(problem.inner)
    packs = problem.inner // width
    items, sources = outer * packs, []
    for axis in axes:
        source_size, target_size = sizes(axis, backward)
        items *= target_size
        sources.append(most_sources(axis, backward))
        is_wide = is_wide or needs_wide_offsets(axis)
    taps, along_row = math.prod(sources), sources[-1]

    # Windows that lie far apart along x get lanes even on a full GPU, so that reads coalesce.
    gap = smallest(source_size // target_size, along_row)
    coalescing_bits = log2(smallest(gap // tuning.ANY_UNROLL, WARP // packs))
    busy_threads = gpu.MULTIPROCESSORS * tuning.BUSY_THREADS * (2 if width == 1 else 1)
    least_taps, least_split_taps = tuning.LEAST_TAPS_PER_WORKER, tuning.LEAST_TAPS_PER_SPLIT_WORKER
    run = power_of_two_at_least(packs)
    most_lane_bits = log2(
        smallest(threads // smallest(run, tuning.LEAST_CHANNEL_RUN), tuning.MOST_LANES)
    )
    filling = busy_threads // items
    lane_bits = smallest(
        largest(log2(smallest(filling, taps // least_taps)), coalescing_bits), most_lane_bits
    )
    split_bits = largest(log2(smallest(filling, taps // least_split_taps)) - lane_bits, 0)
    split_bits = smallest(split_bits, log2(tuning.MOST_SPLITS))
    along_x = largest(coalescing_bits, smallest(lane_bits, log2(along_row // tuning.ANY_UNROLL)))
    worker_bits = share_out(sources, lane_bits + split_bits, along_x)

    long_sums = taps >> lane_bits > tuning.SHORT_SUM and (backward or not problem.maximum)
    long_rows = width == 1 and along_row >> worker_bits[-1] >= 2 * tuning.ANY_SCALAR_UNROLL
    first, second = plan_any(problem, is_wide, long_sums, long_rows)
    fields: Fields = {"arrays": arrays, "items": items, "split_bits": split_bits}
    for name, axis, bits in zip("zyx"[-len(axes) :], axes, worker_bits, strict=True):
        fields[name] = axis_fields(axis, backward, count_padding) | {"worker_bits": bits}
    steps = [(first, lane_bits, 1 << split_bits)]
    if split_bits:
        partials = runtime.empty(((items << split_bits) * width * LARGEST_CELL_BYTES,), UINT8, (1,))
        fields["partials"] = partials.pointer
        steps.append((second, smallest(split_bits, most_lane_bits), 1))
    for plan, bits, splits in steps:
        fields.update(lane_bits=bits, run_bits=log2(smallest(run, threads >> bits)))
        plan.launch(runtime, ceil_div(items, threads >> bits) * splits, fields)
