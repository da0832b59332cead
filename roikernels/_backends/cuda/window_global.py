"""Plans window_global.cu: one window over the whole of each plane."""

import ctypes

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


class GlobalParams(ctypes.Structure):
    _fields_ = (
        ("arrays", WindowArrays),
        ("cells", Divisor),
        ("packs", Divisor),
        ("count", ctypes.c_int64),
        ("lane_bits", ctypes.c_int32),
    )


def is_global(axis: WindowAxis) -> bool:
    return (axis.kernel, axis.outputs, axis.before, axis.dilation) == (axis.length, 1, 0, 1)


def suits(job: WindowJob) -> bool:
    if len(job.axes) > 1 or not is_global(job.axes[0]):
        return False
    if job.backward:
        return True
    fills_gpu = job.outer * WARP >= job.limits.multiprocessors * tuning.BUSY_THREADS // 2
    largest = tuning.LARGEST_PLANE if fills_gpu else tuning.SMALL_PLANE
    return job.inner == 1 and job.axes[0].length <= largest


def plan(job: WindowJob) -> WindowPlan:
    cells = job.axes[0].length
    threads, unroll = tuning.GLOBAL_THREADS, tuning.GLOBAL_UNROLL
    if job.inner > 1:
        width = job.width(job.inner)
    else:
        # Only one index goes with a whole plane, so indices do not narrow the vectors.
        longest = 1 << cells.bit_length() - 1
        width = job._replace(has_indices=False).width(job.outer * cells, longest)
    params = GlobalParams(cells=divisor(cells), packs=divisor(ceil_div(job.inner, width)))
    if job.backward:
        name = "global_backward"
        params.count = job.outer * cells * job.inner // width
        blocks = ceil_div(params.count, threads * unroll)
    else:
        name = "global_forward"
        vectors = ceil_div(cells + (width - 1 if cells % width else 0), width)
        lanes = min(power_of_two_at_least(ceil_div(vectors, unroll)), WARP)
        params.count, params.lane_bits = job.outer, lanes.bit_length() - 1
        blocks = ceil_div(job.outer * lanes, threads)
    defines = (
        *job.defines(),
        ("CHANNELS_LAST", int(job.inner > 1)),
        ("WIDTH", width),
        ("UNROLL", unroll),
        ("THREADS", threads),
    )
    kernel = Kernel("window_global.cu", name, defines)
    return WindowPlan(
        (Step(Launch(kernel, grid_for(blocks, job.limits), (threads, 1, 1)), params),)
    )
