"""This engine pools rotated boxes and quads with the kernels of kernels_cu/warp/.

A box's frame is its mapping from bins to the map. A batch is up to 2 x 2 samples of one bin.
"""

import math

from roikernels._core.backend import RoiJob
from roikernels._core.device import DeviceArray, DType, Fields, Runtime
from roikernels._core.types import FLOAT32, UINT8
from roikernels._cuda import copying
from roikernels._cuda.boxes import (
    MAP_INDEX_BYTES,
    Boxes,
    Problem,
    level_groups,
    normalise,
    problem_of,
)
from roikernels._cuda.launching import (
    WARP,
    Defines,
    Plan,
    alignment,
    c_type,
    ceil_div,
    divisor,
    offset_type,
    planned,
    power_of_two_at_least,
    vector_width,
)
from roikernels._cuda.tiles import Tiling, Weights, has_long_sums
from roikernels._cuda.tuning import warp as tuning
from roikernels._geometry.boxes import ROTATED
from roikernels._geometry.warps import WarpGeometry

# The workspace holds each box's largest `Frame`, its bounds and its numbers.
FRAME_BYTES, BOUNDS_BYTES, NUMBERS_BYTES = 112, 16, 64


def compiled_samples(problem: Problem) -> int:
    """Return the samples per bin and axis if one batch holds them all, and otherwise 0."""
    samples: int = problem.geometry.stated_samples()
    return samples if samples <= 2 else 0


def _plan(problem: Problem, file: str, constants: Fields, threads: int, **more: str | int) -> Plan:
    geometry = problem.geometry
    bins = {"bins_y": geometry.size[0], "bins_x": geometry.size[1]}
    warp = {"scale": geometry.scales[0], **bins, **geometry.cuda_rule()}
    defines: Defines = {
        "REAL": c_type(problem.real),
        "ROTATED": int(geometry.boxes is ROTATED),
        "SAMPLES": compiled_samples(problem),
        "THREADS": threads,
    }
    return Plan(f"warp/{file}.cu", f"warp_{file}", more | defines, warp=warp, **constants)


@planned
def plan_prepare(problem: Problem) -> Plan:
    """Plan the kernel that turns each box into its frame."""
    (given,) = level_groups(problem.geometry)
    numbers = problem.geometry.boxes.numbers
    sizes = {"FRAME_BYTES": FRAME_BYTES, "NUMBERS": numbers}
    return _plan(problem, "prepare", {"given": given}, tuning.PREPARE_THREADS, **sizes)


@planned
def plan_forward(
    problem: Problem,
    source: DType,
    target: DType,
    aligned_to: int,
    out_aligned_to: int,
    transposed: bool,
    in_words: bool,
) -> tuple[Plan, int, int]:
    """Return the plan, a block's bins, and the blocks that share each bin's channels.

    A `transposed` map is a channels-last copy. One `in_words` can be read 8 bytes at a time.
    """
    channels, threads = problem.channels, tuning.FORWARD_THREADS
    out_last = problem.channels_last and channels > 1
    lanes = width = 1
    has_few_channels = 0 < channels <= tuning.FEW_CHANNELS
    if has_few_channels:
        packs, threads = channels, tuning.FEW_CHANNELS_THREADS
    elif out_last or transposed:
        itemsize = max(source.itemsize, target.itemsize)
        width = vector_width(
            itemsize, 16 if transposed else min(aligned_to, out_aligned_to), channels
        )
        most_lanes = (
            threads // WARP if transposed else min(tuning.LINE_BYTES // (width * itemsize), WARP)
        )
        lanes = min(power_of_two_at_least(channels // width), most_lanes)
        packs = min(ceil_div(channels, lanes * width), tuning.FORWARD_SUMS // max(width, 4))
    else:
        packs = min(power_of_two_at_least(channels), tuning.FORWARD_PLANES)
    owns_pixel = has_few_channels and (out_last or channels == 1)
    run = 1
    if has_few_channels and compiled_samples(problem) == 1:
        longest = tuning.RUN if owns_pixel else tuning.PLANES_RUN
        run = vector_width(target.itemsize, out_aligned_to, problem.geometry.size[1], longest)

    is_light = compiled_samples(problem) == 1 and packs * width * problem.real.itemsize <= 32
    # With 0 the compiler chooses how many registers to use.
    resident_threads = tuning.LIGHT_RESIDENT_THREADS if is_light else 0
    constants: Fields = {"channels": channels}
    constants["bins_y"], constants["bins_x"] = map(divisor, problem.geometry.size)
    plan = _plan(
        problem,
        "forward",
        constants,
        threads,
        SOURCE=c_type(source),
        TARGET=c_type(target),
        OFFSET=offset_type(problem.is_wide),
        MAP_CHANNELS_LAST=int(out_last or transposed),
        OUT_CHANNELS_LAST=int(out_last),
        STAGED=int(transposed or (out_last and owns_pixel)),
        BYTE_PIXELS=int(owns_pixel and in_words),
        WHOLE_CHUNKS=int(channels > 0 and channels % (lanes * packs * width) == 0),
        RESIDENT_BLOCKS=resident_threads // threads,
        RUN=run,
        LANES=lanes,
        PACKS=packs,
        WIDTH=width,
        CLIPPED_SAMPLES=tuning.CLIPPED_SAMPLES,
    )
    return plan, threads // lanes * run, max(ceil_div(channels, lanes * packs * width), 1)


@planned
def plan_backward(
    problem: Problem, source: DType, target: DType, aligned_to: int, long_sums: bool
) -> tuple[Plan, Tiling]:
    """Return the plan and its tiling of the gradient."""
    geometry, channels, real, channels_last, is_wide = problem
    if channels <= tuning.FEW_CHANNELS:
        lanes, tile = 1, tuning.BACKWARD_TILE_FEW_CHANNELS
    else:
        lanes, tile = tuning.BACKWARD_LANES, tuning.BACKWARD_TILE
    most_owned = tuning.BACKWARD_SUM_BYTES // (8 if long_sums else real.itemsize)
    owned = min(power_of_two_at_least(ceil_div(channels, lanes)), most_owned)
    itemsize = max(source.itemsize, target.itemsize)
    threads = math.prod(tile) * lanes
    is_light = compiled_samples(problem) > 0 and real == FLOAT32
    resident_threads = tuning.BACKWARD_RESIDENT_THREADS if is_light else 0
    if compiled_samples(problem) > 1 and itemsize == 2 and not channels_last:
        resident_threads = tuning.BACKWARD_RESIDENT_THREADS_ROOMY
    plan = _plan(
        problem,
        "backward",
        {"channels": channels},
        threads,
        SOURCE=c_type(source),
        TARGET=c_type(target),
        OFFSET=offset_type(is_wide),
        CHANNELS_LAST=int(channels_last),
        LONG_SUMS=int(long_sums),
        TILE_HEIGHT=tile[0],
        TILE_WIDTH=tile[1],
        LANES=lanes,
        OWNED=owned,
        WIDTH=vector_width(itemsize, aligned_to, channels, owned) if channels_last else 1,
        RESIDENT_BLOCKS=resident_threads // threads,
        WHOLE_CHUNKS=int(channels % (lanes * owned) == 0),
        QUEUED_BOXES=tuning.QUEUED_BOXES,
    )
    weights = Weights(*tuning.BACKWARD_WEIGHTS, bins=batches_per_box(geometry))
    slabs, block_bytes = ceil_div(channels, lanes * owned), threads * owned * real.itemsize
    return plan, Tiling(problem, tile, slabs, block_bytes, weights)


def samples_per_bin(geometry: WarpGeometry) -> int:
    """Return a bin's samples along one axis. Adaptive sampling counts as the usual 2."""
    return geometry.stated_samples() or 2


def batches_per_box(geometry: WarpGeometry) -> int:
    return geometry.size[0] * geometry.size[1] * ((samples_per_bin(geometry) + 1) // 2) ** 2


class WarpEngine:
    """This implements `RoiEngine` for rotated boxes and quads."""

    __slots__ = ("bins", "boxes", "job", "memory", "problem", "runtime")

    def __init__(self, runtime: Runtime, job: RoiJob) -> None:
        self.runtime, self.job = runtime, job
        count, _, rows, columns = job.output_shape
        self.problem, self.bins = problem_of(job), count * rows * columns
        # The workspace has the bounds, the frames, the numbers and the map indices, in that order.
        size = count * (BOUNDS_BYTES + FRAME_BYTES + NUMBERS_BYTES + MAP_INDEX_BYTES)
        self.memory = runtime.empty((size,), UINT8, (1,))
        numbers = self.memory.pointer + count * (BOUNDS_BYTES + FRAME_BYTES)
        self.boxes = Boxes(numbers, numbers + count * NUMBERS_BYTES, count)

    def _prepare(self, extras: tuple[DeviceArray, ...] = ()) -> Fields:
        """Compute the frames and any `extras`, and return the fields that point to the frames."""
        (_, _, height, width), bounds = self.job.shapes[0], self.memory.pointer
        frames = bounds + self.job.output_shape[0] * BOUNDS_BYTES
        warp = {"boxes": self.boxes, "frames": frames, "height": height, "width": width}
        fields: Fields = {"warp": warp, "frames": frames, "bounds": bounds}
        if extras:
            fields["extras"] = extras[1].pointer, extras[2].pointer
        normalise(self.runtime, self.job, self.boxes, plan_prepare(self.problem), fields)
        return {"warp": warp}

    def forward(
        self, maps: list[DeviceArray], out: DeviceArray, extras: tuple[DeviceArray, ...]
    ) -> None:
        source, problem, bins = maps[0], self.problem, self.bins
        images, channels, height, width = source.shape
        pixels, aligned_to = images * height * width, alignment(source.pointer)
        taps = 4 * samples_per_bin(problem.geometry) ** 2 * bins
        transposed = (
            not problem.channels_last
            and channels >= tuning.CHANNELS_TO_TRANSPOSE
            and taps >= tuning.TAPS_PER_PIXEL_TO_TRANSPOSE * pixels > 0
        )
        # Whole words must not reach past either end of the map.
        in_words = (
            source.dtype == UINT8 and aligned_to >= 8 and pixels * channels % 8 == 0 and width > 1
        )
        plan, block_bins, chunks = plan_forward(
            problem,
            source.dtype,
            out.dtype,
            aligned_to,
            alignment(out.pointer),
            transposed,
            in_words,
        )
        fields, blocks = self._prepare(extras), ceil_div(bins, block_bins)
        if transposed:
            source = copying.reordered(self.runtime, source, True)
        fields.update(map=source.pointer, out=out.pointer, mask=extras[0].pointer if extras else 0)
        fields.update(blocks_per_chunk=divisor(blocks), bins=bins, blocks=blocks * chunks)
        plan.launch(self.runtime, blocks * chunks, fields)

    def backward(
        self, grad: DeviceArray, grad_maps: list[DeviceArray], argmax: DeviceArray | None
    ) -> None:
        target, job, problem = grad_maps[0], self.job, self.problem
        aligned_to, terms = (
            alignment(grad.pointer | target.pointer),
            batches_per_box(problem.geometry),
        )
        long_sums = job.real == FLOAT32 and has_long_sums(target.shape, job.output_shape[0], terms)
        plan, tiling = plan_backward(problem, grad.dtype, target.dtype, aligned_to, long_sums)
        fields = self._prepare() | {"grad": grad.pointer, "grad_map": target.pointer}
        tiling.launch(self.runtime, plan, fields, self.boxes, job.shapes, self.memory.pointer)

    def geometry_gradient(
        self, grad: DeviceArray, maps: list[DeviceArray], out: DeviceArray
    ) -> None:
        raise TypeError("rotated boxes and quads have no gradient")
