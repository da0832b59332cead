"""This engine runs RoIAlign and Precise RoI Pooling with kernels_cu/separable/.

A thread works on a group of channels, and a block on a slab of groups and a patch of a box's bins.
"""

from functools import reduce
from math import prod
from operator import or_
from typing import Any, NamedTuple

from roikernels._core.backend import RoiJob
from roikernels._core.device import DeviceArray, DType, Fields, Runtime, Shape
from roikernels._cuda import copying
from roikernels._cuda.boxes import (
    MAX_LEVELS,
    Problem,
    axis_rule,
    launch_count,
    problem_of,
    upright_boxes,
)
from roikernels._cuda.launching import (
    VECTOR_BYTES,
    Defines,
    Plan,
    c_type,
    ceil_div,
    constant,
    divisor,
    planned,
    power_of_two_at_most,
)
from roikernels._cuda.tiles import Tiling, Weights
from roikernels._cuda.tuning import runtime as gpu
from roikernels._cuda.tuning import separable as tuning

# The kernels have the same constants.
CHUNK = 8  # Backward weighs this many bins at a time along an axis.
QUAD = 4  # A 16-byte vector holds this many float32 channels.


class BoxPlan(NamedTuple):
    """This holds a kernel's plan for each group of levels, and the blocks that each box takes."""

    groups: list[Plan]
    blocks_per_box: int
    finish: Plan | None = None  # This adds up the results of a box's blocks.


class TileShape(NamedTuple):
    """A block owns this many pixels and groups of channels of the features' gradient."""

    height: int
    width: int
    lanes: int


def poolings(problem: Problem) -> list[Fields]:
    """Return the constant fields of a `Pooling` for each launch's group of levels."""
    geometry, groups = problem.geometry, []
    rows, columns = geometry.size
    for first in range(0, len(geometry.scales), MAX_LEVELS):
        pooling: Fields = {"rule": axis_rule(geometry), "first_level": first}
        pooling["scales"] = tuple(map(constant, geometry.scales[first : first + MAX_LEVELS]))
        pooling.update(
            rows=launch_count(rows), columns=launch_count(columns), channels=problem.channels
        )
        groups.append(pooling | {"bin_rows": rows, "bin_columns": columns})
    return groups


def group_width(problem: Problem, itemsize: int, is_aligned: bool) -> int:
    """Return the channels in a group, which fill 16 bytes if they can and are otherwise one."""
    width = VECTOR_BYTES // itemsize
    return width if is_aligned and problem.channels % width == 0 else 1


def pieces_of(problem: Problem, width: int, boxes: int, is_large: bool = False) -> Fields:
    """Return the fields of a `Pieces`, which cuts each box's work into patches and slabs."""
    patches = [ceil_div(bins, tuning.PATCH_BINS) for bins in problem.geometry.size]
    sides = [ceil_div(*pair) for pair in zip(problem.geometry.size, patches, strict=True)]
    groups = problem.channels // width
    # Half precision has twice the arithmetic for each byte, and needs the whole slab's table.
    slab = tuning.SLAB_GROUPS // (2 if is_large and problem.channels_last and width == QUAD else 1)
    slab *= QUAD if width == 1 else 1
    wanted = tuning.BLOCKS_PER_MULTIPROCESSOR * gpu.MULTIPROCESSORS
    while (
        slab // 2 >= tuning.LEAST_SLAB_GROUPS
        and boxes * prod(patches) * ceil_div(groups, slab) < wanted
    ):
        slab //= 2
    pieces: Fields = {"slab_groups": slab, "count": prod(patches) * ceil_div(groups, slab)}
    pieces["patch_rows"], pieces["patch_columns"] = map(divisor, patches)
    pieces["patch_height"], pieces["patch_width"] = sides
    return pieces


def reading_width(problem: Problem, feature: DType, is_aligned: bool) -> int:
    """Return the channels in a group when the features are read.

    Only channels-last groups move as vectors. Bytes come four at a time, as do their sums.
    """
    if problem.channels_last and feature.itemsize > 1:
        return group_width(problem, feature.itemsize, is_aligned)
    return group_width(problem, problem.real.itemsize, is_aligned or not problem.channels_last)


@planned
def plan_forward(
    problem: Problem, feature: DType, result: DType, is_aligned: bool, is_large: bool, box_bits: int
) -> BoxPlan:
    """Plan the pooling. `box_bits` is the box count's bit length, and large maps outgrow L2."""
    width = reading_width(problem, feature, is_aligned)
    has_few_channels = problem.channels < QUAD
    staged = not (problem.channels_last or has_few_channels)
    threads, resident = tuning.GATHER_THREADS, tuning.GATHER_RESIDENT_BLOCKS
    if staged:
        threads, resident = tuning.STAGED_THREADS, tuning.STAGED_RESIDENT_BLOCKS
    elif has_few_channels:
        resident = resident * threads // tuning.FEW_CHANNELS_THREADS
        threads = tuning.FEW_CHANNELS_THREADS
    elif width > QUAD:
        resident = tuning.HALF_GATHER_RESIDENT_BLOCKS
    defines = problem.defines(
        AXIS=problem.geometry.cuda_axis,
        FEATURE=c_type(feature),
        RESULT=c_type(result),
        WIDTH=width,
        STAGED=int(staged),
        THREADS=threads,
        RESIDENT_BLOCKS=problem.resident_blocks(resident),
        MAX_TAPS=tuning.MAX_TAPS,
        STAGE_SLOTS=tuning.STAGE_SLOTS,
    )
    pieces = pieces_of(problem, width, 1 << box_bits - 1, is_large)
    return BoxPlan(_plans(problem, "forward", defines, pieces=pieces), pieces["count"])


@planned
def plan_box_gradient(
    problem: Problem, feature: DType, grad: DType, is_aligned: bool, box_bits: int
) -> BoxPlan:
    """Plan the boxes' gradient. `box_bits` is the bit length of their count."""
    width = reading_width(problem, feature, is_aligned)
    defines = problem.defines(
        AXIS=problem.geometry.cuda_axis,
        FEATURE=c_type(feature),
        GRAD=c_type(grad),
        WIDTH=width,
        THREADS=tuning.GATHER_THREADS,
        RESIDENT_BLOCKS=problem.resident_blocks(tuning.BOX_GRADIENT_RESIDENT_BLOCKS),
        MAX_TAPS=tuning.MAX_TAPS,
    )
    pieces = pieces_of(problem, width, 1 << box_bits - 1)
    wanted = tuning.BOX_GRADIENT_BLOCKS_PER_MULTIPROCESSOR * gpu.MULTIPROCESSORS
    shares = max(min(wanted >> box_bits - 1, pieces["count"]), 1)
    finish = Plan("separable/box_gradient.cu", "add_shares", defines, share_count=shares)
    groups = _plans(problem, "box_gradient", defines, pieces=pieces, share_count=shares)
    return BoxPlan(groups, shares, finish if shares > 1 else None)


def _plans(problem: Problem, file: str, defines: Defines, **constants: Any) -> list[Plan]:
    """Plan a kernel once for each group of levels."""
    return [
        Plan(f"separable/{file}.cu", f"separable_{file}", defines, pooling=pooling, **constants)
        for pooling in poolings(problem)
    ]


def tile_shape(problem: Problem, width: int, strip: int, is_small: bool) -> TileShape:
    """Return the tile with the most lanes that the channels fill."""
    groups = problem.channels // width
    small = TileShape(*tuning.SMALL_MAP_TILE)
    if is_small and groups >= small.lanes:
        return small
    height, threads = tuning.TILE_HEIGHT, tuning.BACKWARD_THREADS
    if not problem.channels_last:
        height, threads = tuning.CHANNELS_FIRST_TILE_HEIGHT, tuning.CHANNELS_FIRST_BACKWARD_THREADS
    sides = [tuning.TILE_WIDTH, 2 * tuning.TILE_WIDTH]
    if not problem.channels_last and width > QUAD:
        del sides[0]  # A row of a plane would be half a sector.
    tiles = [TileShape(height, side, threads * strip // (height * side)) for side in sides]
    tiles.append(TileShape(*tuning.FEW_CHANNELS_TILE))
    filled = (tile for tile in tiles if 3 * tile.lanes <= 4 * groups)
    return next(filled, TileShape(*tuning.ONE_CHANNEL_TILE))


@planned
def plan_backward(
    problem: Problem, grad: DType, result: DType, is_aligned: bool, is_small: bool
) -> list[tuple[Tiling, Plan]]:
    """Plan the features' gradient for each group of levels. Small maps get smaller blocks."""
    width = group_width(problem, result.itemsize, is_aligned)
    strip = min(tuning.STRIP_SUMS // width, 8)
    tile = tile_shape(problem, width, strip, is_small)
    threads = tile.lanes * tile.height * tile.width // strip
    sum_bytes = problem.real.itemsize
    chunk_bytes = CHUNK * (tile.height + tile.width + QUAD) * sum_bytes
    defines = problem.defines(
        AXIS=problem.geometry.cuda_axis,
        GRAD=c_type(grad),
        RESULT=c_type(result),
        WIDTH=width,
        STRIP=strip,
        TILE_HEIGHT=tile.height,
        TILE_WIDTH=tile.width,
        LANES=tile.lanes,
        THREADS=threads,
        RESIDENT_BLOCKS=problem.resident_blocks(
            min(tuning.BACKWARD_RESIDENT_THREADS // threads, 16)
        ),
        BATCH=power_of_two_at_most(min(tuning.BATCH_BYTES // chunk_bytes, threads // (2 * CHUNK))),
        LOADS=min(max(tuning.BACKWARD_LOADED_SUMS // width, 1), 4),
        CHUNKS_PER_TOTAL=tuning.CHUNKS_PER_TOTAL,
    )
    slabs = ceil_div(problem.channels // width, tile.lanes)
    weights = Weights(*tuning.WEIGHTS, bins=prod(problem.geometry.size))
    block_bytes = threads * strip * width * sum_bytes
    given = problem, tile[:2], slabs, block_bytes, weights
    return [
        (Tiling(*given, first_level=group * MAX_LEVELS), plan)
        for group, plan in enumerate(_plans(problem, "backward", defines))
    ]


class SeparableEngine:
    """This implements `RoiEngine` for operators whose weights serve every channel."""

    __slots__ = ("boxes", "job", "memory", "problem", "runtime")

    def __init__(self, runtime: Runtime, job: RoiJob) -> None:
        self.runtime, self.job, self.problem = runtime, job, problem_of(job)
        self.boxes, self.memory = upright_boxes(runtime, job)

    def forward(self, maps: list[DeviceArray], out: DeviceArray, extras: tuple[Any, ...]) -> None:
        count, is_aligned = self.job.output_shape[0], _are_aligned(out, *maps)
        is_large = _pixels(self.job.shapes) > tuning.PIXELS_IN_L2
        groups, blocks_per_box, _ = plan_forward(
            self.problem, maps[0].dtype, out.dtype, is_aligned, is_large, count.bit_length()
        )
        for group, plan in enumerate(groups):
            fields = self._fields(maps, group, out=out.pointer, box_count=divisor(count))
            plan.launch_each(self.runtime, count * blocks_per_box, fields)

    def backward(
        self, grad: DeviceArray, grad_maps: list[DeviceArray], argmax: DeviceArray | None
    ) -> None:
        runtime, problem, shapes = self.runtime, self.problem, self.job.shapes
        # A tile reads a few bins of many channels, which would waste most of each sector.
        if not problem.channels_last and problem.channels > 1 and problem.geometry.size != (1, 1):
            grad = copying.reordered(runtime, grad, True)
        groups = plan_backward(
            problem,
            grad.dtype,
            grad_maps[0].dtype,
            _are_aligned(grad, *grad_maps) if problem.channels_last else _are_aligned(grad),
            _pixels(shapes) * problem.channels < tuning.SMALL_MAP_ELEMENTS,
        )
        for group, (tiling, plan) in enumerate(groups):
            fields = self._fields(grad_maps, group, grad=grad.pointer)
            some = shapes[group * MAX_LEVELS : (group + 1) * MAX_LEVELS]
            tiling.launch(runtime, plan, fields, self.boxes, some)

    def geometry_gradient(
        self, grad: DeviceArray, maps: list[DeviceArray], out: DeviceArray
    ) -> None:
        count, columns = self.job.output_shape[0], out.shape[1]
        groups, share_count, finish = plan_box_gradient(
            self.problem, maps[0].dtype, grad.dtype, _are_aligned(grad, *maps), count.bit_length()
        )
        shares = out
        if finish:
            size = count * share_count * columns
            shares = self.runtime.empty((size,), out.dtype, (out.dtype.itemsize,))
        arrays = {"grad": grad.pointer, "shares": shares.pointer, "out": out.pointer}
        for group, plan in enumerate(groups):
            fields = self._fields(maps, group, **arrays, columns=columns)
            plan.launch(self.runtime, count * share_count, fields)
        if finish:
            finish.launch(self.runtime, ceil_div(count * columns, finish.block[0]), fields)

    def _fields(self, maps: list[DeviceArray], group: int, **more: Any) -> Fields:
        """Return the fields for one group of levels, with `more`."""
        some = maps[group * MAX_LEVELS : (group + 1) * MAX_LEVELS]
        pointers, sides = tuple([x.pointer for x in some]), tuple([x.shape[2:] for x in some])
        return {"maps": pointers, "boxes": self.boxes, "pooling": {"maps": sides}, **more}


def _are_aligned(*arrays: DeviceArray) -> bool:
    return reduce(or_, [array.pointer for array in arrays]) % VECTOR_BYTES == 0


def _pixels(shapes: tuple[Shape, ...]) -> int:
    return shapes[0][0] * sum([height * width for _, _, height, width in shapes])
