"""Plans window_patch.cu: the common small windows."""

import ctypes
import math

from roikernels._backends.cuda import tuning_window as tuning
from roikernels._backends.cuda.launching import Divisor, ceil_div, divisor, grid_for
from roikernels._backends.cuda.window_job import Step, WindowArrays, WindowJob, WindowPlan
from roikernels._device import Kernel, Launch
from roikernels._operators import WindowAxis

COMMON_WINDOWS = {(1, 1), (2, 2), (3, 2), (3, 1)}  # (kernel, stride)


class PatchAxis(ctypes.Structure):
    _fields_ = (
        ("patches", Divisor),
        ("source_size", ctypes.c_int64),
        ("target_size", ctypes.c_int64),
        ("counted_begin", ctypes.c_int64),
        ("counted_end", ctypes.c_int64),
    )


class PatchParams(ctypes.Structure):
    _fields_ = (
        ("arrays", WindowArrays),
        ("z", PatchAxis),
        ("y", PatchAxis),
        ("x", PatchAxis),
        ("packs", Divisor),
        ("count", ctypes.c_int64),
    )


def suits(job: WindowJob) -> bool:
    return all(
        (axis.kernel, axis.stride) in COMMON_WINDOWS and axis.dilation == 1 and axis.before <= 1
        for axis in job.axes
    )


def runs(job: WindowJob, axis: WindowAxis, windows: int) -> tuple[int, int]:
    """The sources and the targets that a patch of `windows` calls its own."""
    cells = windows * axis.stride
    return (windows, cells) if job.backward else (cells, windows)


def patch_count(job: WindowJob, axis: WindowAxis, windows: int) -> int:
    return ceil_div(job.sizes(axis)[1], runs(job, axis, windows)[1])


def is_whole(job: WindowJob, axis: WindowAxis, windows: int) -> bool:
    """Whether every patch has all the sources and targets that it calls its own."""
    sources, targets = (patch_count(job, axis, windows) * n for n in runs(job, axis, windows))
    source_size, target_size = job.sizes(axis)
    return sources <= source_size and targets == target_size


def windows_down(job: WindowJob, row_results: int, row_loads: int) -> int:
    """How many windows a patch spans along y: as many as registers allow, with little waste."""
    z, y, _ = job.three_axes
    with_indices = job.has_indices and not job.backward
    results = tuning.PATCH_RESULTS_WITH_INDICES if with_indices else tuning.PATCH_RESULTS
    rows_per_window = 1 if job.backward else y.stride
    most = min(
        tuning.PATCH_OVERLAPPING_ROWS // y.stride
        if y.kernel > y.stride
        else tuning.PATCH_DISJOINT_ROWS,
        results // (row_results * runs(job, z, 1)[1] * runs(job, y, 1)[1]),
        (tuning.PATCH_LOADS // (row_loads * z.kernel) - y.kernel + y.stride) // rows_per_window,
    )
    needed = patch_count(job, y, 1)
    even = next((n for n in range(most, most // 2, -1) if needed % n == 0), None)
    return even or ceil_div(needed, ceil_div(needed, max(most, 1)))


def plan(job: WindowJob) -> WindowPlan:
    axes = job.three_axes
    x = axes[2]
    width = job.width(job.inner)
    across = 1
    source_vector = target_vector = False
    if job.inner == 1 and job.is_aligned:
        across = max(job.width(x.length) // x.stride, 1)
        source_run, target_run = runs(job, x, across)
        source_size, target_size = job.sizes(x)
        stays_inside = patch_count(job, x, across) * source_run <= source_size
        source_vector = source_run > 1 and source_size % source_run == 0 and stays_inside
        target_vector = target_run > 1 and target_size % target_run == 0
    source_run, target_run = runs(job, x, across)
    row_loads = (1 if source_vector else source_run) + x.kernel - x.stride
    windows = (1, windows_down(job, target_run * width, row_loads), across)

    patches = [patch_count(job, axis, n) for axis, n in zip(axes, windows, strict=True)]
    params = PatchParams(packs=divisor(job.inner // width))
    params.count = job.outer * math.prod(patches) * job.inner // width
    # A patch can overhang the arrays by a few planes, and offsets there must not wrap.
    plane = max(axes[1].length, axes[1].outputs) * max(x.length, x.outputs) * job.inner
    # With more loads than fit in registers, a promise of any makes the compiler spill. 0 is none.
    is_heavy = job.source.itemsize == 8 or (len(job.axes) == 3 and width == tuning.WIDTH)
    resident_threads = 0 if is_heavy else tuning.PATCH_RESIDENT_THREADS
    defines = [
        *job.defines(largest_position=4 * plane),
        ("RANK", len(job.axes)),
        ("CHANNELS_LAST", int(job.inner > 1)),
        ("WIDTH", width),
        ("SOURCE_VECTOR", int(source_vector)),
        ("TARGET_VECTOR", int(target_vector)),
        ("THREADS", tuning.PATCH_THREADS),
        ("RESIDENT_BLOCKS", resident_threads // tuning.PATCH_THREADS),
    ]
    for name, axis, n, count in zip("ZYX", axes, windows, patches, strict=True):
        setattr(
            params, name.lower(), PatchAxis(divisor(count), *job.sizes(axis), *job.counted(axis))
        )
        defines += [
            (f"KERNEL_{name}", axis.kernel),
            (f"STRIDE_{name}", axis.stride),
            (f"BEFORE_{name}", axis.before),
            (f"WINDOWS_{name}", n),
            (f"WHOLE_{name}", int(is_whole(job, axis, n))),
        ]
    kernel = Kernel("window_patch.cu", "window_patch", tuple(defines))
    grid = grid_for(ceil_div(params.count, tuning.PATCH_THREADS), job.limits)
    return WindowPlan((Step(Launch(kernel, grid, (tuning.PATCH_THREADS, 1, 1)), params),))
