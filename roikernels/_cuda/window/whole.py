"""This module launches window/whole.cu, for windows that are whole planes or long runs in 1-D."""

from roikernels._core.device import Fields
from roikernels._core.geometry import WindowAxis
from roikernels._cuda.launching import (
    WARP,
    Defines,
    Plan,
    ceil_div,
    divisor,
    planned,
    power_of_two_at_least,
    power_of_two_at_most,
)
from roikernels._cuda.replay.symbols import smallest
from roikernels._cuda.tuning import runtime as gpu
from roikernels._cuda.tuning import window as tuning
from roikernels._cuda.window.job import (
    WindowJob,
    WindowProblem,
    geometry_fields,
    most_sources,
    needs_wide_offsets,
)


def is_global(axis: WindowAxis) -> bool:
    """Return whether one window covers exactly the whole axis."""
    return axis.kernel == axis.length and axis.outputs == axis.dilation == 1 and not axis.before


def suits(job: WindowJob) -> bool:
    """Return whether these kernels serve a job, in which up to a warp reduces each window."""
    problem, axis = job.problem, job.axes[0]
    if len(job.axes) > 1 or axis.dilation > 1:
        return False
    if problem.backward or problem.inner > 1:
        return problem.backward and is_global(axis)
    taps, windows = most_sources(axis, False), job.outer * axis.outputs
    are_long = min(taps, axis.stride if axis.kernel else taps) >= tuning.LONG_ROW
    fills_gpu = windows * WARP >= gpu.MULTIPROCESSORS * tuning.BUSY_THREADS // 2
    most = tuning.LARGEST_PLANE if fills_gpu else tuning.SMALL_PLANE
    return (is_global(axis) or are_long) and taps <= most


@planned
def plan_global(
    problem: WindowProblem, is_wide: bool, is_whole: bool, most_width: int
) -> tuple[Plan, int]:
    """Return the plan and its elements per access, at most `most_width` with channels first."""
    if problem.inner > 1:
        width = problem.width(problem.inner)
    else:
        # Only one index goes with a whole plane, so indices do not narrow the vectors.
        width = problem._replace(has_indices=False).width(most_width)
    defines: Defines = {
        "CHANNELS_LAST": int(problem.inner > 1),
        "WIDTH": width,
        "WHOLE": int(is_whole),
        "ADAPTIVE": 1,
        "DILATED": 0,
        "UNROLL": tuning.GLOBAL_UNROLL,
        "THREADS": tuning.GLOBAL_THREADS,
    }
    name = "global_backward" if problem.backward else "global_forward"
    packs = divisor(ceil_div(problem.inner, width))
    return problem.plan("window/whole.cu", name, is_wide, defines, packs=packs), width


def launch(job: WindowJob) -> None:
    problem, outer, (axis,) = job.problem, job.outer, job.axes
    cells, is_whole = axis.length, is_global(axis)
    bits = outer * cells | power_of_two_at_most(cells) | tuning.WIDTH
    is_wide = job.is_wide or (not is_whole and needs_wide_offsets(axis))
    plan, width = plan_global(problem, is_wide, is_whole, bits & -bits)
    fields: Fields = {"arrays": job.arrays, "cells": divisor(cells)}
    if not is_whole:
        fields.update(
            windows=geometry_fields(axis, job.count_padding), outputs=divisor(axis.outputs)
        )
    if problem.backward:
        fields["count"] = count = outer * cells * problem.inner // width
        threads = ceil_div(count, tuning.GLOBAL_UNROLL)
    else:
        taps = most_sources(axis, False)
        is_aligned = is_whole and cells % width == 0
        vectors = ceil_div(taps if is_aligned else taps + width - 1, width)
        lanes = smallest(power_of_two_at_least(ceil_div(vectors, tuning.GLOBAL_UNROLL)), WARP)
        fields.update(count=outer * axis.outputs, lane_bits=lanes.bit_length() - 1)
        threads = outer * axis.outputs * lanes
    plan.launch(job.runtime, ceil_div(threads, plan.block[0]), fields)
