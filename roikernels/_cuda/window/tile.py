"""Plans window/tile.cu, which reduces any windows one axis after another."""

import ctypes
from typing import NamedTuple

from roikernels._core.device import Fields
from roikernels._core.geometry import WindowAxis
from roikernels._cuda.launching import (
    Defines,
    Divisor,
    Plan,
    ceil_div,
    divisor,
    planned,
    power_of_two_at_most,
)
from roikernels._cuda.replay.symbols import largest, smallest
from roikernels._cuda.tuning import runtime as gpu
from roikernels._cuda.tuning import window as tuning
from roikernels._cuda.window.axis import (
    AxisGeometry,
    geometry_fields,
    most_sources,
    span,
    targets_within,
    three,
)
from roikernels._cuda.window.job import WindowArrays, WindowJob, WindowProblem, sizes
from roikernels._cuda.window.variant import Variant, fills_gpu, splits_channels


class Spacing(ctypes.Structure):
    _fields_ = (("step", ctypes.c_int64), ("last", ctypes.c_int64))


class TileAxis(ctypes.Structure):
    _fields_ = (
        ("windows", AxisGeometry),
        ("source_size", ctypes.c_int64),
        ("target_size", ctypes.c_int64),
        ("parts", Divisor),
    )


class TileParams(ctypes.Structure):
    _fields_ = (
        ("arrays", WindowArrays),
        *[(name, TileAxis) for name in "zyx"],
        *[(name, Divisor) for name in ("chunks", "chunk")],
        *[(name, Divisor) for name in ("source_lanes", "run_lanes", "target_lanes")],
        ("target_width", Divisor),
        *[(name, Spacing) for name in ("source_lines", "target_lines")],
        *[(name, ctypes.c_int64) for name in ("first_block", "bands", "channels", "channel_end")],
        *[(name, ctypes.c_int64) for name in ("repeated_offsets", "repeated_channels")],
        *[(name, ctypes.c_int32) for name in ("block_bands", "columns", "pitch")],
    )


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
    plan = problem.plan("window/tile.cu", "window_tile", TileParams(), variant.is_wide, defines)
    return plan, gpu.MULTIPROCESSORS * resident


def suits(job: WindowJob) -> bool:
    """Return whether tiles would keep their threads busy, which few long windows do not."""
    backward, (z, y, x) = job.problem.backward, three(job.axes)
    down, across = most_sources(z, backward) * most_sources(y, backward), most_sources(x, backward)
    width, targets = sizes(x, backward)
    is_short = across <= tuning.LONG_ROW * down or width < tuning.LONG_ROW * targets
    return is_short and fills_gpu(job, 1)


class Cut(NamedTuple):
    """How a row is cut into tiles."""

    chunks: int
    chunk: int  # the packs of each
    tiles: int
    runs: int  # of each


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
