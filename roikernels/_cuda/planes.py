"""This engine runs position-sensitive and deformable pooling with kernels_cu/planes/."""

from math import prod
from typing import Any, NamedTuple

from roikernels._core.backend import RoiJob
from roikernels._core.device import DeviceArray, DType, Fields, Runtime, Shape
from roikernels._core.layout import dense_strides
from roikernels._core.types import FLOAT32
from roikernels._cuda import copying
from roikernels._cuda.boxes import (
    Problem,
    axis_rule,
    launch_count,
    problem_of,
    upright_boxes,
)
from roikernels._cuda.launching import (
    VECTOR_BYTES,
    WARP,
    Defines,
    Plan,
    c_type,
    ceil_div,
    constant,
    divisor,
    log2,
    planned,
    power_of_two_at_least,
    power_of_two_at_most,
)
from roikernels._cuda.replay.symbols import largest, smallest
from roikernels._cuda.tiles import Tiling, Weights, has_long_sums
from roikernels._cuda.tuning import planes as tuning
from roikernels._cuda.tuning import runtime as gpu

# An operator without offsets is planned as if their last axes were these: one class with one part.
NO_OFFSETS = (2, 1, 1)
_DIVISORS = (
    *("out_channels", "bin_rows", "bin_columns", "group_rows", "group_columns"),
    *("classes", "class_channels", "part_rows", "part_columns"),
)


class Counts(NamedTuple):
    """This holds the counts that follow from the channels, the options and the offsets' shape."""

    planes: Fields  # These are the constant fields of a `Planes`.
    plane_sets: int  # Each set is `class_channels` planes that are read through the same bins.
    outputs_per_box: int
    bins_per_plane: int  # One box has at most this many bins on a plane.
    class_channels: int  # This many output channels have bins with the same weights.
    gathers: bool  # Backward, each pixel gathers its gradient. Otherwise each bin scatters it.

    def stacks(self, depth: int) -> int:
        """Return how many stacks of up to `depth` planes with the same bins cover an image."""
        return self.plane_sets * ceil_div(self.class_channels, depth)


@planned
def counts_of(problem: Problem, offsets: Shape) -> Counts:
    geometry = problem.geometry
    groups = geometry.channel_groups()
    channels, classes = problem.channels // prod(groups), offsets[0] // 2
    counts = (channels, *geometry.size, *groups, classes, channels // classes, *offsets[1:])
    planes: Fields = dict(zip(_DIVISORS, map(divisor, counts), strict=True))
    planes.update(rule=axis_rule(geometry), scale=constant(geometry.scales[0]))
    planes.update(rows=launch_count(geometry.size[0]), columns=launch_count(geometry.size[1]))
    planes["channels"], shared = problem.channels, channels // classes
    outputs, bins = channels * prod(geometry.size), prod(map(ceil_div, geometry.size, groups))
    gathers = shared >= tuning.LEAST_GATHERED_PLANES or geometry.engine() == "planes"
    return Counts(planes, problem.channels // shared, outputs, bins, shared, gathers)


def _forward_defines(problem: Problem, feature: DType, result: DType, **more: int) -> Defines:
    return problem.defines(
        AXIS=problem.geometry.cuda_axis,
        FEATURE=c_type(feature),
        RESULT=c_type(result),
        STAGING_LOADS=tuning.STAGING_LOADS * 4 // max(feature.itemsize, 4),
        **more,
    )


@planned
def plan_direct(problem: Problem, offsets: Shape, feature: DType, result: DType) -> Plan:
    """Plan the forward kernel that reads each bin from global memory."""
    # The staged kernel is compiled beside it, and must still fit sm_75.
    shape = {"THREADS": tuning.THREADS, "RESIDENT_BLOCKS": 1, "DEPTH": 1}
    defines = _forward_defines(problem, feature, result, **shape)
    planes = counts_of(problem, offsets).planes
    return Plan("planes/forward.cu", "pool_direct", defines, planes=planes)


@planned
def plan_staged(
    problem: Problem,
    offsets: Shape,
    feature: DType,
    result: DType,
    fitting: int,
    useful_turns: int,
    images: int,
) -> tuple[Plan, Tiling, int]:
    """Plan the forward kernel that first copies whole planes into shared memory.

    Return the plan, its tiling, and how many planes a block copies of the `fitting` that it could.
    The caller rounds the last three arguments down to powers of two.
    """
    counts = counts_of(problem, offsets)
    depth = min(fitting, tuning.STAGED_DEPTH, power_of_two_at_least(counts.class_channels))
    stacks = min(fitting, power_of_two_at_least(problem.channels)) if depth == 1 else 1
    defines = _forward_defines(
        problem,
        feature,
        result,
        THREADS=tuning.STAGED_THREADS if depth > 1 else tuning.UNSHARED_STAGED_THREADS,
        RESIDENT_BLOCKS=problem.resident_blocks(tuning.STAGED_RESIDENT_BLOCKS),
        DEPTH=depth,
    )
    sets = ceil_div(counts.stacks(depth), stacks)
    wanted = tuning.STAGED_RESIDENT_BLOCKS * gpu.MULTIPROCESSORS // (images * sets)
    turns = max(min(useful_turns, wanted), 1)
    constants = {"planes": counts.planes, "turns": turns, "shift": log2(stacks)}
    plan = Plan("planes/forward.cu", "pool_staged", defines, **constants)
    return plan, Tiling(problem, (), sets * turns, 0, None, every_box=True), depth * stacks


@planned
def plan_gather(
    problem: Problem, offsets: Shape, grad: DType, result: DType, long_sums: bool
) -> tuple[Plan, Tiling]:
    """Plan the backward kernel in which each pixel adds up the bins that touch it."""
    counts = counts_of(problem, offsets)
    sum_bytes = problem.real.itemsize
    run = VECTOR_BYTES // sum_bytes
    most = tuning.GATHER_SUM_BYTES // (8 if long_sums else sum_bytes)
    evenly = ceil_div(counts.class_channels, ceil_div(counts.class_channels, most))
    depth = ceil_div(evenly, run) * run
    tile = tuning.GATHER_TILE
    defines = problem.defines(
        AXIS=problem.geometry.cuda_axis,
        GRAD=c_type(grad),
        RESULT=c_type(result),
        THREADS=prod(tile),
        RESIDENT_BLOCKS=problem.resident_blocks(tuning.GATHER_BACKWARD_RESIDENT_BLOCKS),
        TILE_HEIGHT=tile[0],
        TILE_WIDTH=tile[1],
        DEPTH=depth,
        ENTRIES=tuning.GATHER_ENTRIES,
        LONG_SUMS=int(long_sums),
    )
    bins = min(counts.bins_per_plane, 2**24)  # A tile computes them all, near it or not.
    weights = Weights(bins, tuning.LEAST_HEAVY_GATHER, bins=0)
    given = tile, counts.stacks(depth), prod(tile) * depth * sum_bytes, weights
    tiling = Tiling(problem, *given)
    return Plan("planes/gather.cu", "planes_gather", defines, planes=counts.planes), tiling


@planned
def plan_scatter(
    problem: Problem, offsets: Shape, grad: DType, result: DType, compensated: bool
) -> tuple[Plan, Tiling, int, int]:
    """Plan the backward kernel in which each bin adds itself to a tile in shared memory.

    Return the plan, its tiling, the most pixels of a tile, and the shared bytes for each pixel.
    """
    threads = tuning.SCATTER_THREADS
    pixel_bytes = problem.real.itemsize * (2 if compensated else 1)
    pixels = tuning.SCATTER_TILE_BYTES // pixel_bytes
    defines = problem.defines(
        AXIS=problem.geometry.cuda_axis,
        GRAD=c_type(grad),
        RESULT=c_type(result),
        THREADS=threads,
        RESIDENT_BLOCKS=problem.resident_blocks(tuning.SCATTER_RESIDENT_BLOCKS),
        COMPENSATED=int(compensated),
        TILE_BITS=(pixels - 1).bit_length(),
    )
    planes = counts_of(problem, offsets).planes
    plan = Plan("planes/scatter.cu", "planes_scatter", defines, planes=planes)
    slabs = ceil_div(problem.channels, threads // WARP)
    tiling = Tiling(problem, (), slabs, 0, None)
    return plan, tiling, pixels, threads // WARP * pixel_bytes


@planned
def plan_geometry(
    problem: Problem, offsets: Shape, feature: DType, grad: DType
) -> tuple[Plan, int]:
    """Plan the gradient of the boxes or offsets, and return it with a box's pairs of offsets."""
    defines = problem.defines(
        AXIS=problem.geometry.cuda_axis,
        FEATURE=c_type(feature),
        GRAD=c_type(grad),
        THREADS=tuning.THREADS,
        RESIDENT_BLOCKS=problem.resident_blocks(tuning.GEOMETRY_RESIDENT_BLOCKS),
    )
    planes = counts_of(problem, offsets).planes
    plan = Plan("planes/geometry_gradient.cu", "planes_geometry", defines, planes=planes)
    return plan, prod(offsets) // 2


@planned
def plan_largest(real: DType) -> Plan:
    defines: Defines = {"REAL": c_type(real), "THREADS": tuning.THREADS}
    return Plan("planes/largest_offsets.cu", "largest_offsets", defines)


class PlanesEngine:
    """This implements `RoiEngine` for operators whose bins each read their own plane."""

    __slots__ = ("boxes", "counts", "job", "memory", "offsets", "plan_key", "runtime")

    def __init__(self, runtime: Runtime, job: RoiJob) -> None:
        self.runtime, self.job = runtime, job
        self.offsets: DeviceArray | None = job.offsets
        problem = problem_of(job)
        offsets = NO_OFFSETS if job.offsets is None else job.offsets.shape[1:]
        self.counts = counts_of(problem, offsets)
        self.plan_key = problem, offsets  # Every plan takes these first.
        self.boxes, self.memory = upright_boxes(runtime, job)

    def forward(self, maps: list[DeviceArray], out: DeviceArray, extras: tuple[Any, ...]) -> None:
        x = maps[0]
        images, _, height, width = x.shape
        plane_bytes = height * width * x.dtype.itemsize
        bins = self.job.output_shape[0] * self.counts.bins_per_plane
        has_many_bins = 0 < images * plane_bytes <= bins * tuning.STAGED_BYTES_PER_BIN
        if has_many_bins and plane_bytes <= tuning.STAGE_BYTES:
            return self._pool_staged(x, out, plane_bytes, bins)
        plan = plan_direct(*self.plan_key, x.dtype, out.dtype)
        count = self.job.output_shape[0] * self.counts.outputs_per_box
        shift = self._team_shift(count, height // (tuning.ROWS_PER_MEMBER * out.shape[2]))
        fields = self._fields(x=x.pointer, out=out.pointer, count=count, shift=shift)
        plan.launch(self.runtime, ceil_div(count << shift, plan.block[0]), fields)

    def _pool_staged(self, x: DeviceArray, out: DeviceArray, plane_bytes: int, bins: int) -> None:
        runtime, problem, images = self.runtime, self.plan_key[0], x.shape[0]
        fitting = smallest(tuning.STAGE_BYTES // plane_bytes, tuning.MOST_STAGED_PLANES)
        sizes = map(
            power_of_two_at_most, (fitting, bins // (images * tuning.BINS_PER_TURN), images)
        )
        plan, tiling, planes = plan_staged(*self.plan_key, x.dtype, out.dtype, *sizes)
        # Reorder first, since reading one channels-last plane would waste most of each memory
        # sector.
        if problem.channels_last:
            x = copying.reordered(runtime, x, False)
        fields = self._fields(x=x.pointer, out=out.pointer)
        shared_bytes = planes * plane_bytes + VECTOR_BYTES
        if tiling.needs_lists(self.boxes, images):
            tiling.launch(
                runtime, plan, fields, self.boxes, (x.shape,), 0, 0, x.shape[2:], shared_bytes
            )
        else:
            tiling.launch_unlisted(runtime, plan, fields, self.boxes, images, shared_bytes)

    def backward(
        self, grad: DeviceArray, grad_maps: list[DeviceArray], argmax: DeviceArray | None
    ) -> None:
        (self._gather if self.counts.gathers else self._scatter)(grad, grad_maps[0])

    def _gather(self, grad: DeviceArray, grad_x: DeviceArray) -> None:
        runtime, job, target, shape = self.runtime, self.job, grad_x, grad_x.shape
        terms = self.counts.bins_per_plane
        long_sums = job.real == FLOAT32 and has_long_sums(shape, job.output_shape[0], terms)
        plan, tiling = plan_gather(*self.plan_key, grad.dtype, grad_x.dtype, long_sums)
        if job.channels_last:
            strides = dense_strides(shape, grad_x.dtype.itemsize, False)
            target = runtime.empty(shape, grad_x.dtype, strides)
        fields = self._fields(grad=grad.pointer, grad_x=target.pointer)
        reach = self._largest_offsets()
        tiling.launch(runtime, plan, fields, self.boxes, (shape,), 0, reach.pointer if reach else 0)
        if job.channels_last:
            copying.copy(runtime, target, grad_x)

    def _scatter(self, grad: DeviceArray, grad_x: DeviceArray) -> None:
        images, _, height, width = shape = grad_x.shape
        terms = self.job.output_shape[0] * self.counts.bins_per_plane
        compensated = terms > tuning.UNCOMPENSATED_TERMS
        plan, tiling, pixels, shared_per_pixel = plan_scatter(
            *self.plan_key, grad.dtype, grad_x.dtype, compensated
        )
        widest = largest(tuning.WIDEST_SCATTER_TILE, pixels // height)
        tile_width = ceil_div(width, ceil_div(width, widest))
        tile = ceil_div(height, ceil_div(height, pixels // tile_width)), tile_width
        spare = VECTOR_BYTES // grad_x.dtype.itemsize
        pitch = (ceil_div(tile[0] * tile_width, spare) + 1) * spare
        fields = self._fields(grad=grad.pointer, grad_x=grad_x.pointer, pitch=pitch)
        fields["tile_height"], fields["tile_width"] = tile
        given, shared_bytes = (self.runtime, plan, fields, self.boxes), pitch * shared_per_pixel
        if tile == (height, width) and not tiling.needs_lists(self.boxes, images):
            return tiling.launch_unlisted(*given, images, shared_bytes)
        reach = self._largest_offsets()
        tiling.launch(*given, (shape,), 0, reach.pointer if reach else 0, tile, shared_bytes)

    def geometry_gradient(
        self, grad: DeviceArray, maps: list[DeviceArray], out: DeviceArray
    ) -> None:
        plan, parts = plan_geometry(*self.plan_key, maps[0].dtype, grad.dtype)
        count = self.job.output_shape[0] * parts
        shift = self._team_shift(count, self.counts.outputs_per_box // parts)
        arrays = {"x": maps[0].pointer, "grad": grad.pointer, "out": out.pointer}
        fields = self._fields(**arrays, count=count, shift=shift, columns=out.shape[1])
        plan.launch(self.runtime, ceil_div(count << shift, plan.block[0]), fields)

    def _fields(self, **more: int) -> Fields:
        _, _, height, width = self.job.shapes[0]
        offsets = self.offsets.pointer if self.offsets else 0
        planes = {"boxes": self.boxes, "offsets": offsets, "height": height, "width": width}
        return {"planes": planes, **more}

    def _team_shift(self, items: int, most: int) -> int:
        """Return log2 of the threads that share an item, of which `most` could have work."""
        threads = tuning.TEAM_THREADS_PER_MULTIPROCESSOR * gpu.MULTIPROCESSORS
        return log2(smallest(threads // items, most, tuning.THREADS))

    def _largest_offsets(self) -> DeviceArray | None:
        """Compute each box's largest offset, which bounds the tiles that its bins can move to."""
        if self.offsets is None:
            return None
        (count, planes, rows, columns), dtype = self.offsets.shape, self.offsets.dtype
        found = self.runtime.empty((count,), dtype, (dtype.itemsize,))
        fields = {"offsets": self.offsets.pointer, "largest": found.pointer}
        fields.update(per_box=planes * rows * columns, box_count=count)
        plan_largest(dtype).launch(self.runtime, count, fields)
        return found
