"""This module launches window/patch.cu, in which a thread owns a patch of small, common windows."""

from typing import NamedTuple

from roikernels._core.device import Fields
from roikernels._core.geometry import WindowAxis
from roikernels._cuda.launching import Defines, Plan, ceil_div, divisor, planned
from roikernels._cuda.replay.symbols import largest
from roikernels._cuda.tuning import runtime as gpu
from roikernels._cuda.tuning import window as tuning
from roikernels._cuda.window.job import WindowJob, WindowProblem, counted, sizes

COMMON_WINDOWS = ((1, 1), (2, 1), (2, 2), (3, 2), (3, 1))  # Each is (kernel, stride).


class Stencil(NamedTuple):
    """This describes the windows along one axis, whatever its length."""

    kernel: int = 1
    stride: int = 1
    before: int = 0

    def runs(self, windows: int, backward: bool) -> tuple[int, int]:
        """Return how many sources and targets a patch of `windows` owns."""
        cells = windows * self.stride
        return (windows, cells) if backward else (cells, windows)


def suits(job: WindowJob) -> bool:
    """Return whether every axis has one of the common windows."""
    for axis in job.axes:
        if axis[2:4] not in COMMON_WINDOWS or axis.dilation > 1 or axis.before > 1:
            return False
    return True


def windows_down(
    problem: WindowProblem, z: Stencil, y: Stencil, row_results: int, row_loads: int
) -> int:
    """Return how many windows a patch spans along y, which is as many as registers allow."""
    backward = problem.backward
    with_indices = problem.has_indices and not backward
    results = tuning.PATCH_RESULTS_WITH_INDICES if with_indices else tuning.PATCH_RESULTS
    rows_per_window = 1 if backward else y.stride
    most = min(
        tuning.PATCH_OVERLAPPING_ROWS // y.stride
        if y.kernel > y.stride
        else tuning.PATCH_DISJOINT_ROWS,
        results // (row_results * z.runs(1, backward)[1] * y.runs(1, backward)[1]),
        (tuning.PATCH_LOADS // (row_loads * z.kernel) - y.kernel + y.stride) // rows_per_window,
    )
    return max(most, 1)


class RowShape(NamedTuple):
    """This holds all that a plan knows of a row's length."""

    across: int  # A patch has this many windows along the row.
    source_vector: bool
    target_vector: bool
    is_whole: bool  # No patch reaches past the end.


def row_of(problem: WindowProblem, axis: WindowAxis) -> RowShape:
    is_plane = problem.inner == 1 and problem.is_aligned
    across = int(largest(problem.width(axis.length) // axis.stride, 1)) if is_plane else 1
    source_size, target_size = sizes(axis, problem.backward)
    # Results that are no vector must go to neighbouring threads, or their stores would scatter.
    if not problem.backward and target_size % across:
        across = 1
    source_run, target_run = Stencil(*axis[2:5]).runs(across, problem.backward)
    stays_inside = ceil_div(target_size, target_run) * source_run <= source_size
    divides = target_size % target_run == 0
    return RowShape(
        across,
        is_plane and source_run > 1 and stays_inside and source_size % source_run == 0,
        is_plane and target_run > 1 and divides,
        stays_inside and divides,
    )


@planned
def plan_patch(
    problem: WindowProblem, is_wide: bool, row: RowShape, *axes: tuple[int, ...]
) -> tuple[Plan, list[tuple[str, int]], int]:
    """Return the plan, each axis's name with a patch's targets along it, and a patch's threads.

    `axes` are the fields of each `Stencil`.
    """
    dimensions, backward = len(axes), problem.backward
    z, y, x = stencils = [Stencil()] * (3 - dimensions) + [Stencil(*axis) for axis in axes]
    width, (across, source_vector, target_vector, is_whole) = problem.width(problem.inner), row
    source_run, target_run = x.runs(across, backward)
    row_loads = (1 if source_vector else source_run) + x.kernel - x.stride
    down = windows_down(problem, z, y, target_run * width, row_loads) if dimensions > 1 else 1
    # With more loads than fit in registers, a launch bound would make the compiler spill.
    is_heavy = problem.source.itemsize == 8 or (dimensions == 3 and width == tuning.WIDTH)
    defines: Defines = {
        "SPATIAL_AXES": dimensions,
        "CHANNELS_LAST": int(problem.inner > 1),
        "WIDTH": width,
        "SOURCE_VECTOR": int(source_vector),
        "TARGET_VECTOR": int(target_vector),
        "WHOLE_X": int(is_whole),
        "THREADS": tuning.PATCH_THREADS,
        "RESIDENT_BLOCKS": 0 if is_heavy else tuning.PATCH_RESIDENT_THREADS // tuning.PATCH_THREADS,
    }
    targets = []
    for name, stencil, windows in zip("ZYX", stencils, (1, down, across), strict=True):
        keys = [f"{key}_{name}" for key in ("KERNEL", "STRIDE", "BEFORE", "WINDOWS")]
        defines.update(zip(keys, (*stencil, windows), strict=True))
        targets.append((name.lower(), stencil.runs(windows, backward)[1]))
    packs = problem.inner // width
    plan = problem.plan("window/patch.cu", "window_patch", is_wide, defines, packs=divisor(packs))
    return plan, targets[-dimensions:], packs


def launch(job: WindowJob) -> None:
    runtime, problem, arrays, axes, count, count_padding, is_wide = job
    plane = problem.inner
    for axis in axes[-2:]:
        plane *= largest(*axis[:2])
    # A patch can overhang the arrays by a few planes, and offsets there must not wrap.
    is_wide = is_wide or 4 * plane > gpu.NARROW_OFFSETS
    row = row_of(problem, axes[-1])
    plan, targets, packs = plan_patch(problem, is_wide, row, *[axis[2:5] for axis in axes])
    fields: Fields = {"arrays": arrays}
    for axis, (name, run) in zip(axes, targets, strict=True):
        source_size, target_size = sizes(axis, problem.backward)
        patches = ceil_div(target_size, run)
        fields[name] = divisor(patches), source_size, target_size, *counted(axis, count_padding)
        count *= patches
    fields["count"] = count * packs
    plan.launch(runtime, ceil_div(count * packs, plan.block[0]), fields)
