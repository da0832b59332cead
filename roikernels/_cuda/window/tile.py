"""This module launches window/tile.cu, which reduces any windows one axis after another.

window/tile.cuh explains its lines, bands, runs and slots.
"""

from typing import NamedTuple

from roikernels._core.device import Fields
from roikernels._core.geometry import WindowAxis
from roikernels._cuda.launching import (
    Defines,
    Plan,
    ceil_div,
    divisor,
    planned,
    power_of_two_at_most,
)
from roikernels._cuda.replay.symbols import largest, smallest
from roikernels._cuda.tuning import runtime as gpu
from roikernels._cuda.tuning import window as tuning
from roikernels._cuda.window.job import (
    WindowJob,
    WindowProblem,
    geometry_fields,
    most_sources,
    needs_wide_offsets,
    sizes,
    span,
    targets_within,
    three,
)

_BANKS, _SECTOR = 128, 32  # Shared memory's banks and a sector span this many bytes.
_LOOPED = 4  # A kernel that loops over a target's sources unrolls this many.


class Variant(NamedTuple):
    """This holds the -D options that depend on the windows. Sizes reach few values of each."""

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


@planned
def plan_tile(problem: WindowProblem, variant: Variant) -> tuple[Plan, int]:
    """Return the plan, and how many of its blocks the GPU runs at once."""
    defines: Defines = {name.upper(): int(value) for name, value in variant._asdict().items()}
    del defines["IS_WIDE"]
    has_one_row = variant.unroll_y == variant.run_y == 1 and not variant.deep
    # Along z a run's results are held twice.
    held = (
        max(variant.run_y << variant.deep, variant.run_x)
        * variant.width
        * (1 + problem.has_indices)
    )
    is_heavy = held * max(problem.target.itemsize, 4) > tuning.LIGHT_RUN_BYTES
    resident = max(tuning.TILE_RESIDENT_THREADS[is_heavy] // tuning.TILE_THREADS, 1)
    defines.update(
        CHANNELS_LAST=int(problem.inner > 1),
        ROWS_AT_ONCE=min(tuning.LOADS_AT_ONCE // variant.width, 8) if has_one_row else 1,
        THREADS=tuning.TILE_THREADS,
        RESIDENT_BLOCKS=resident,
    )
    plan = problem.plan("window/tile.cu", "window_tile", variant.is_wide, defines)
    return plan, gpu.MULTIPROCESSORS * resident


def suits(job: WindowJob) -> bool:
    """Return whether tiles would keep their threads busy, which few long windows do not."""
    backward, (z, y, x) = job.problem.backward, three(job.axes)
    down, across = most_sources(z, backward) * most_sources(y, backward), most_sources(x, backward)
    width, targets = sizes(x, backward)
    is_short = across <= tuning.LONG_ROW * down or width < tuning.LONG_ROW * targets
    return is_short and fills_gpu(job, 1)


class Cut(NamedTuple):
    """This says how a row is cut into chunks of channels and tiles of columns."""

    chunks: int
    chunk: int  # Each chunk has this many packs of channels.
    tiles: int
    runs: int  # Each tile has this many runs of targets.


def _cut(problem: WindowProblem, variant: Variant, x: WindowAxis, packs: int) -> Cut:
    """Give a tile's row about a slot for each thread, or more if windows overlap by much."""
    backward, run, room = problem.backward, variant.run_x, variant.room(problem)
    (source_size, size), slots = sizes(x, backward), min(tuning.TILE_THREADS, room)
    overlap = 2 * span(x, backward, 1) - span(x, backward, 2)
    wanted = smallest(span(x, backward, largest(tuning.OVERLAPS_PER_TILE * overlap, run)), room)
    chunks, chunk, runs = 1, 1, ceil_div(size, run)
    if packs > 1:
        chunk = smallest(power_of_two_at_most(slots // wanted), tuning.LEAST_CHANNEL_RUN)
        chunk = largest(chunk, power_of_two_at_most(slots // largest(source_size, runs * run)))
        chunk = largest(chunk, smallest(variant.least_chunk(problem), room // wanted))
        if variant.staged:
            chunk = smallest(chunk, tuning.TILE_THREADS // variant.run_y)
        chunks = ceil_div(packs, chunk)
        chunk = ceil_div(packs, chunks)
    slots = largest(slots // chunk, wanted)
    columns = smallest(targets_within(x, backward, slots), slots)
    most_runs = largest(columns // run, columns // size * runs, 1)
    if variant.staged:
        most_runs = smallest(most_runs, tuning.TILE_THREADS // variant.run_y // chunk)
    tiles = ceil_div(runs, most_runs)
    return Cut(chunks, chunk, tiles, ceil_div(runs, tiles))


def _lines(job: WindowJob, variant: Variant) -> tuple[int, int, Fields]:
    """Return the images and the packs that threads' first lines cover, and where the others are."""
    problem, outer, inner = job.problem, job.outer, job.problem.inner
    if variant.vector:
        return outer, inner // variant.width, {"channel_end": inner}
    if splits_channels(problem):
        packs = ceil_div(inner, variant.width)
        fields: Fields = dict.fromkeys(("source_lines", "target_lines"), (packs, inner - packs))
        fields.update(channel_end=packs, repeated_channels=packs * variant.width - inner)
        return outer, packs, fields
    images, source, target = ceil_div(outer, variant.width), inner, inner
    for axis in job.axes:
        source_size, target_size = sizes(axis, problem.backward)
        source, target = source * source_size, target * target_size
    fields = {"channel_end": inner, "repeated_offsets": (images * variant.width - outer) * target}
    fields["source_lines"] = images * source, (outer - images) * source
    fields["target_lines"] = images * target, (outer - images) * target
    return images, inner, fields


def launch(job: WindowJob, variant: Variant) -> None:
    """Size the tiles so that they fit shared memory and fill the GPU, and launch them."""
    problem, backward, threads = job.problem, job.problem.backward, tuning.TILE_THREADS
    z, y, x = axes = three(job.axes)
    plan, wave = plan_tile(problem, variant)
    images, packs, fields = _lines(job, variant)
    chunks, chunk, tiles, runs = _cut(problem, variant, x, packs)
    columns = runs * variant.run_x
    sources = span(x, backward, columns)
    pitch = variant.pitch(problem, largest(sources, columns) if variant.staged else sources)

    parts = sizes(z, backward)[1], ceil_div(sizes(y, backward)[1], variant.run_y), tiles
    bands, band_bytes = images * parts[0] * parts[1], variant.run_y * chunk * pitch
    most_rows = threads // (runs * chunk) if variant.staged else threads
    most_bands = smallest(largest(tuning.TILE_BYTES // band_bytes, 1), most_rows // variant.run_y)
    # Blocks run in waves, so each gets an equal share of as few waves as will hold them. Only
    # small calls reach the floor, which keeps half of a block's threads busy.
    waves = ceil_div(ceil_div(bands, most_bands) * tiles * chunks, wave)
    floor = smallest(threads // (2 * largest(sources, runs) * chunk), most_bands)
    block_bands = largest(ceil_div(bands, waves * wave // (tiles * chunks)), floor)

    for name, axis, count in zip("zyx", axes, parts, strict=True):
        source_size, target_size = sizes(axis, backward)
        own: Fields = {"source_size": source_size, "target_size": target_size}
        own.update(windows=geometry_fields(axis, job.count_padding), parts=divisor(count))
        fields[name] = own
    for name, count in ("source", sources), ("run", runs), ("target", columns):
        fields[f"{name}_lanes"] = divisor(smallest(count * chunk, threads))
    fields.update(arrays=job.arrays, chunks=divisor(chunks), chunk=divisor(chunk))
    fields.update(target_width=divisor(sizes(x, backward)[1]), channels=problem.inner)
    fields.update(bands=bands, block_bands=block_bands, columns=columns, pitch=pitch)
    blocks = ceil_div(bands, block_bands) * tiles * chunks
    plan.launch_each(job.runtime, blocks, fields, block_bands * band_bytes)
