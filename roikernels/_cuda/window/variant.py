"""Chooses the macros of window/tile.cu, and knows how much shared memory they need."""

from typing import NamedTuple

from roikernels._core.geometry import WindowAxis
from roikernels._cuda.launching import ceil_div
from roikernels._cuda.replay.symbols import largest
from roikernels._cuda.tuning import runtime as gpu
from roikernels._cuda.tuning import window as tuning
from roikernels._cuda.window.axis import most_sources, needs_wide_offsets, span, three
from roikernels._cuda.window.job import WindowJob, WindowProblem, sizes

_BANKS, _SECTOR = 128, 32  # bytes
_LOOPED = 4  # the unrolling at which a kernel loops over a target's sources


class Variant(NamedTuple):
    """The macros that depend on the windows. Changing sizes reach only a few values of each."""

    width: int
    vector: bool
    deep: bool
    adaptive: bool
    dilated: bool
    kernel_y: int
    kernel_x: int
    run_y: int
    run_x: int
    unroll_y: int
    unroll_x: int
    long_sums: bool
    staged: bool
    is_wide: bool

    def least_chunk(self, problem: WindowProblem) -> int:
        """Return how many neighbouring packs it takes to use all of a sector of memory."""
        pack = self.width if self.vector else 1
        return max(min(_SECTOR // problem.source.itemsize, problem.inner) // pack, 1)

    def slot_size(self, problem: WindowProblem) -> int:
        """Return the bytes of a thread's partial results for one cell."""
        size = 8 if self.long_sums else max(problem.target.itemsize, 4)
        if problem.has_indices:
            size = 2 * max(size, 8 if self.is_wide else 4)
        elif problem.maximum:
            size = problem.target.itemsize
        return size * self.width

    def room(self, problem: WindowProblem) -> int:
        """Return the most slots that each row of a band can have. Gaps take up to a fifth."""
        return tuning.TILE_BYTES * 4 // (5 * self.run_y * self.slot_size(problem)) - 1 - self.run_x

    def pitch(self, problem: WindowProblem, columns: int) -> int:
        """Return the bytes of a row of `Slots`. An odd size puts rows in different banks."""
        slot = self.slot_size(problem)
        gap, gaps = min(slot, 16), 0
        if self.run_x > 1:
            gaps = ceil_div(columns, self.run_x)
        elif problem.inner == 1 and not problem.backward:
            gaps = columns * slot // _BANKS + columns * slot * gap // _BANKS**2
        return (columns * (slot // gap) + gaps | 1) * gap


def splits_channels(problem: WindowProblem) -> bool:
    """Return whether lines that are no vector come from parts of the channels, not the images."""
    return problem.inner >= tuning.LEAST_SPLIT_CHANNELS


def fills_gpu(job: WindowJob, lines: int) -> bool:
    """Return whether columns are short, or enough to fill the GPU at `lines` for each thread."""
    backward, (z, y, x) = job.problem.backward, three(job.axes)
    if most_sources(z, backward) * most_sources(y, backward) <= tuning.LONG_COLUMN:
        return True
    (_, depth), (_, height), (width, _) = [sizes(axis, backward) for axis in (z, y, x)]
    columns = job.outer * job.problem.inner * depth * height * width
    return columns >= gpu.MULTIPROCESSORS * tuning.LEAST_COLUMNS * ceil_div(lines, 2)


def _run(axis: WindowAxis, has_indices: bool) -> tuple[int, int]:
    """Return the size of windows that share their taps in runs, or else 0, and a run's length."""
    # A run visits every tap, so windows that lie mostly in the padding are better off alone.
    overlap = axis.stride == axis.dilation == 1 and axis.outputs > 1
    if not overlap or not tuning.RUN <= axis.kernel <= 2 * axis.length + 32:
        return 0, 1
    is_long = axis.kernel >= tuning.LEAST_KERNEL_FOR_LONG_RUNS[has_indices]
    return int(axis.kernel), tuning.LONG_RUN if is_long else tuning.RUN


def _unroll(axis: WindowAxis, taps: int) -> int:
    return int(taps) if taps <= (tuning.MOST_UNROLLED_TAPS if axis.kernel else 3) else _LOOPED


def _most_lines(problem: WindowProblem, run_y: int, run_x: int) -> int:
    itemsize = max(problem.source.itemsize, problem.target.itemsize)
    if itemsize == 8 or (problem.has_indices and run_x > 1):
        return tuning.HEAVY_LINES
    is_light = itemsize <= 2 and run_y == run_x == 1 and not problem.has_indices
    return tuning.LIGHT_LINES if is_light else tuning.LINES


def variant_of(job: WindowJob) -> Variant | None:
    """Return the macros for a job, or None if its windows are too wide for shared memory."""
    problem, backward = job.problem, job.problem.backward
    z, y, x = three(job.axes)
    (kernel_y, run_y), (kernel_x, run_x) = [_run(axis, problem.has_indices) for axis in (y, x)]
    deep, down, across = [most_sources(axis, backward) for axis in (z, y, x)]
    long_sums = (backward or not problem.maximum) and largest(
        deep, down, across
    ) > tuning.SHORT_AXIS
    if backward and problem.maximum:
        kernel_y, run_y = 0, max(run_y, tuning.RUN) if y.length > 1 else 1
        down = span(y, backward, run_y)
    width = _most_lines(problem, run_y, run_x)
    vector = problem.width(problem.inner, width)
    is_vector = vector > 1
    # A run can overhang the arrays by a few rows, and offsets there must not wrap.
    overhang = (kernel_y + run_y) * largest(x.length, x.outputs) * problem.inner
    is_wide = job.is_wide or overhang > gpu.NARROW_OFFSETS
    variant = Variant(
        vector if is_vector else width,
        is_vector,
        len(job.axes) == 3,
        any(axis.kernel == 0 for axis in job.axes),
        any(axis.dilation > 1 for axis in job.axes),
        kernel_y,
        kernel_x,
        run_y,
        run_x,
        1 if kernel_y else _unroll(y, down),
        1 if kernel_x else _unroll(x, across),
        long_sums,
        run_x > 1 and not is_vector and not splits_channels(problem),
        is_wide or any(needs_wide_offsets(axis, max(run_y, run_x)) for axis in job.axes),
    )
    # A thread gets fewer lines if there are too few, or if a row would have no room for two runs.
    lines = problem.inner if is_vector or splits_channels(problem) else job.outer
    while (width := variant.width) > 1:
        are_enough = lines >= width * width or (width - 1) * ceil_div(lines, width) <= lines > 1
        slots = 2 * span(x, backward, run_x) * (1 if is_vector else variant.least_chunk(problem))
        if are_enough and slots <= variant.room(problem) and fills_gpu(job, width):
            return variant
        variant = variant._replace(width=width // 2, vector=is_vector and width > 2)
    return variant if span(x, backward, run_x) <= variant.room(problem) else None
