"""Plans window/whole.cu: one window over the whole of each plane."""

import ctypes

from roikernels._backends.cuda.runtime import tuning as gpu
from roikernels._backends.cuda.runtime.launching import (
    WARP,
    Defines,
    Divisor,
    Plan,
    ceil_div,
    divisor,
    planned,
    power_of_two_at_least,
    power_of_two_at_most,
)
from roikernels._backends.cuda.window import tuning
from roikernels._backends.cuda.window.job import WindowArrays, WindowJob, WindowProblem
from roikernels._core.device import Fields
from roikernels._core.geometry import WindowAxis
from roikernels._core.symbols import smallest


class GlobalParams(ctypes.Structure):
    _fields_ = (
        ("arrays", WindowArrays),
        ("cells", Divisor),
        ("packs", Divisor),
        ("count", ctypes.c_int64),
        ("lane_bits", ctypes.c_int32),
    )


def is_global(axis: WindowAxis) -> bool:
    return axis.kernel == axis.length and axis.outputs == axis.dilation == 1 and not axis.before


def suits(job: WindowJob) -> bool:
    problem = job.problem
    if len(job.axes) > 1 or not is_global(job.axes[0]):
        return False
    if problem.backward:
        return True
    fills_gpu = job.outer * WARP >= gpu.MULTIPROCESSORS * tuning.BUSY_THREADS // 2
    largest = tuning.LARGEST_PLANE if fills_gpu else tuning.SMALL_PLANE
    return problem.inner == 1 and job.axes[0].length <= largest


@planned
def plan_global(problem: WindowProblem, is_wide: bool, most_width: int) -> tuple[Plan, int]:
    """The plan and its elements per access, which with channels first are at most `most_width`."""
    if problem.inner > 1:
        width = problem.width(problem.inner)
    else:
        # Only one index goes with a whole plane, so indices do not narrow the vectors.
        width = problem._replace(has_indices=False).width(most_width)
    defines: Defines = {
        "CHANNELS_LAST": int(problem.inner > 1),
        "WIDTH": width,
        "UNROLL": tuning.GLOBAL_UNROLL,
        "THREADS": tuning.GLOBAL_THREADS,
    }
    name = "global_backward" if problem.backward else "global_forward"
    params = GlobalParams(packs=divisor(ceil_div(problem.inner, width)))
    return problem.plan("window/whole.cu", name, params, is_wide, defines), width


def launch(job: WindowJob) -> None:
    problem, outer, cells = job.problem, job.outer, job.axes[0].length
    bits = outer * cells | power_of_two_at_most(cells) | tuning.WIDTH
    plan, width = plan_global(problem, job.is_wide, bits & -bits)
    fields: Fields = {"arrays": job.arrays, "cells": divisor(cells)}
    if problem.backward:
        fields["count"] = count = outer * cells * problem.inner // width
        threads = ceil_div(count, tuning.GLOBAL_UNROLL)
    else:
        vectors = ceil_div(cells + (width - 1 if cells % width else 0), width)
        lanes = smallest(power_of_two_at_least(ceil_div(vectors, tuning.GLOBAL_UNROLL)), WARP)
        fields.update(count=outer, lane_bits=lanes.bit_length() - 1)
        threads = outer * lanes
    plan.launch(job.runtime, ceil_div(threads, plan.block[0]), fields)
