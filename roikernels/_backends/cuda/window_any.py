"""Plans window_any.cu: every window that has no kernel of its own."""

import ctypes
import math

from roikernels._backends.cuda import tuning_window as tuning
from roikernels._backends.cuda.launching import (
    WARP,
    Divisor,
    ceil_div,
    divisor,
    grid_for,
    power_of_two_at_least,
)
from roikernels._backends.cuda.window_job import Step, WindowArrays, WindowJob, WindowPlan
from roikernels._device import Kernel, Launch
from roikernels._operators import WindowAxis

LARGEST_CELL_BYTES = 16  # a float64 maximum and its 64-bit place


class Ratio(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64) for name in ("whole", "numerator", "denominator", "scaled")
    )


class AxisGeometry(ctypes.Structure):
    _fields_ = (
        *[
            (name, ctypes.c_int64)
            for name in ("length", "kernel", "before", "counted_begin", "counted_end", "outputs")
        ],
        ("stride", Divisor),
        ("dilation", Divisor),
        ("cells_per_window", Ratio),
        ("windows_per_cell", Ratio),
        ("common_factor", Divisor),
        ("period", Divisor),
        ("inverse_stride", Ratio),
    )


class AnyAxis(ctypes.Structure):
    _fields_ = (
        ("windows", AxisGeometry),
        ("target_size", Divisor),
        ("source_size", ctypes.c_int64),
        ("worker_bits", ctypes.c_int64),
    )


class AnyParams(ctypes.Structure):
    _fields_ = (
        ("arrays", WindowArrays),
        ("partials", ctypes.c_void_p),
        ("z", AnyAxis),
        ("y", AnyAxis),
        ("x", AnyAxis),
        ("packs", Divisor),
        ("items", ctypes.c_int64),
        ("lane_bits", ctypes.c_int32),
        ("split_bits", ctypes.c_int32),
        ("run_bits", ctypes.c_int32),
    )


def ratio(numerator: int, denominator: int) -> Ratio:
    whole, left = divmod(numerator, denominator)
    return Ratio(whole, left, denominator, (left << 64) // denominator)


def geometry(job: WindowJob, axis: WindowAxis) -> AxisGeometry:
    common_factor = math.gcd(axis.stride, axis.dilation)
    period = axis.dilation // common_factor
    return AxisGeometry(
        axis.length,
        axis.kernel,
        axis.before,
        *job.counted(axis),
        axis.outputs,
        divisor(axis.stride),
        divisor(axis.dilation),
        ratio(axis.length, axis.outputs),
        ratio(axis.outputs, axis.length),
        divisor(common_factor),
        divisor(period),
        ratio(pow(axis.stride // common_factor, -1, period), period),
    )


def most_sources(job: WindowJob, axis: WindowAxis) -> int:
    """About how many sources one target has along `axis`."""
    source_size, target_size = job.sizes(axis)
    if axis.kernel == 0:
        return ceil_div(source_size, target_size)
    if job.backward:
        common_factor = math.gcd(axis.stride, axis.dilation)
        return min(ceil_div(axis.kernel * common_factor, axis.stride), axis.outputs)
    return min(axis.kernel, ceil_div(axis.length, axis.dilation))


def log2(value: int) -> int:
    """Rounded down, and 0 below 1."""
    return max(value.bit_length() - 1, 0)


def share_out(sources: list[int], bits: int, first_along_x: int) -> list[int]:
    """Give 2^bits workers to the axes: some to x, to read neighbours, then outermost first."""
    room = [log2(power_of_two_at_least(n)) for n in sources]
    shares = [0, 0, min(bits, first_along_x, room[2])]
    for axis in range(3):
        shares[axis] += min(bits - sum(shares), room[axis] - shares[axis])
    return shares


def plan(job: WindowJob) -> WindowPlan:
    axes, threads = job.three_axes, tuning.ANY_THREADS
    width = job.width(job.inner)
    packs = job.inner // width
    items = job.outer * math.prod(job.sizes(axis)[1] for axis in axes) * packs
    sources = [most_sources(job, axis) for axis in axes]
    taps = math.prod(sources)

    # Windows that lie far apart along x get lanes even on a full GPU, so that reads coalesce.
    source_size, target_size = job.sizes(axes[2])
    gap = min(source_size // target_size, sources[2])
    coalescing_bits = min(log2(gap // tuning.ANY_UNROLL), log2(WARP // packs))
    busy_threads = job.limits.multiprocessors * tuning.BUSY_THREADS * (2 if width == 1 else 1)
    filling_bits = log2(busy_threads // items)
    least_taps = 1 if job.limits.small_tiles else tuning.LEAST_TAPS_PER_WORKER
    least_split_taps = 1 if job.limits.small_tiles else tuning.LEAST_TAPS_PER_SPLIT_WORKER
    least_run = min(power_of_two_at_least(packs), tuning.LEAST_CHANNEL_RUN)
    most_lane_bits = 2 if job.limits.small_tiles else log2(threads // least_run)
    lane_bits = min(
        max(min(filling_bits, log2(taps // least_taps)), coalescing_bits), most_lane_bits
    )
    split_bits = max(min(filling_bits, log2(taps // least_split_taps)) - lane_bits, 0)
    if job.limits.small_tiles:
        split_bits = min(split_bits, 3)
    along_x = max(coalescing_bits, min(lane_bits, log2(sources[2] // tuning.ANY_UNROLL)))
    worker_bits = share_out(sources, lane_bits + split_bits, along_x)

    params = AnyParams(packs=divisor(packs), items=items, split_bits=split_bits)
    for name, axis, bits in zip("zyx", axes, worker_bits, strict=True):
        source_size, target_size = job.sizes(axis)
        setattr(params, name, AnyAxis(geometry(job, axis), divisor(target_size), source_size, bits))
    largest_position = max(
        a.length + a.before + a.after + a.stride + a.kernel * a.dilation for a in axes
    )
    has_long_rows = width == 1 and sources[2] >> worker_bits[2] >= 2 * tuning.ANY_SCALAR_UNROLL
    defines = (
        *job.defines(largest_position),
        ("WIDTH", width),
        (
            "LONG_SUMS",
            int(taps >> lane_bits > tuning.SHORT_SUM and (job.backward or not job.maximum)),
        ),
        ("UNROLL", tuning.ANY_SCALAR_UNROLL if has_long_rows else tuning.ANY_UNROLL),
        ("THREADS", threads),
    )

    def step(name: str, lane_bits: int, splits: int) -> Step:
        own = AnyParams.from_buffer_copy(params)
        own.lane_bits = lane_bits
        own.run_bits = log2(min(power_of_two_at_least(packs), threads >> lane_bits))
        grid = grid_for(ceil_div(items, threads >> lane_bits) * splits, job.limits)
        return Step(Launch(Kernel("window_any.cu", name, defines), grid, (threads, 1, 1)), own)

    first = step("window_any", lane_bits, 1 << split_bits)
    if split_bits == 0:
        return WindowPlan((first,))
    second = step("window_finish", min(split_bits, most_lane_bits), 1)
    return WindowPlan((first, second), (items << split_bits) * width * LARGEST_CELL_BYTES)
