"""Chooses the separable engine's kernels and launch shapes. Plans are pure and cached."""

import ctypes
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from roikernels._backends.cuda import tuning_roi as tuning
from roikernels._backends.cuda.boxes import BoxList
from roikernels._backends.cuda.launching import (
    VECTOR_BYTES,
    Divisor,
    c_type,
    ceil_div,
    divisor,
    grid_for,
    offset_type,
)
from roikernels._backends.cuda.limits import Limits
from roikernels._backends.cuda.upright import (
    AxisRule,
    Constant,
    Problem,
    Whole,
    axis_rule,
    constant,
    whole,
)
from roikernels._device import DType, Kernel, Launch, Shape
from roikernels._operators import Precise

# As in the kernels.
MAX_LEVELS = 8
PATCH = 16
CHUNK = 8
QUAD = 4


class Level(ctypes.Structure):
    _fields_ = (("scale", Constant), ("height", ctypes.c_int32), ("width", ctypes.c_int32))


class Pooling(ctypes.Structure):
    _fields_ = (
        ("levels", Level * MAX_LEVELS),
        ("rule", AxisRule),
        ("rows", Whole),
        ("columns", Whole),
        ("first_level", ctypes.c_int32),
        ("level_count", ctypes.c_int32),
        ("channels", ctypes.c_int32),
        ("bin_rows", ctypes.c_int32),
        ("bin_columns", ctypes.c_int32),
    )


class Pieces(ctypes.Structure):
    _fields_ = (
        ("patch_rows", Divisor),
        ("patch_columns", Divisor),
        ("patch_height", ctypes.c_int32),
        ("patch_width", ctypes.c_int32),
        ("slab_groups", ctypes.c_int32),
        ("count", ctypes.c_int32),
    )


class ForwardParams(ctypes.Structure):
    _fields_ = (
        ("maps", ctypes.c_void_p * MAX_LEVELS),
        ("out", ctypes.c_void_p),
        ("boxes", BoxList),
        ("pooling", Pooling),
        ("pieces", Pieces),
    )


class BoxGradientParams(ctypes.Structure):
    _fields_ = (
        ("maps", ctypes.c_void_p * MAX_LEVELS),
        ("grad", ctypes.c_void_p),
        ("shares", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
        ("boxes", BoxList),
        ("pooling", Pooling),
        ("pieces", Pieces),
        ("share_count", ctypes.c_int32),
        ("columns", ctypes.c_int32),
    )


class LevelTiles(ctypes.Structure):
    _fields_ = (("rows", Divisor), ("columns", Divisor), ("first", ctypes.c_int64))


class BackwardParams(ctypes.Structure):
    _fields_ = (
        ("maps", ctypes.c_void_p * MAX_LEVELS),
        ("grad", ctypes.c_void_p),
        ("boxes", BoxList),
        ("pooling", Pooling),
        ("tiles", LevelTiles * MAX_LEVELS),
        ("slabs", Divisor),
        ("count", ctypes.c_int64),
    )


class BoxPlan(NamedTuple):
    """A kernel with some blocks for each box, and its parameters for each group of levels."""

    kernel: Kernel
    block: tuple[int, int, int]
    blocks_per_box: int
    templates: list[Any]

    def launch(self, boxes: int, limits: Limits) -> Launch:
        return Launch(self.kernel, grid_for(boxes * self.blocks_per_box, limits), self.block)


class Tiling(NamedTuple):
    """The pixels and groups of channels that a block owns in the features' gradient."""

    height: int
    width: int
    lanes: int

    def blocks(self, shapes: tuple[Shape, ...], groups: int) -> int:
        tiles = sum(n * ceil_div(h, self.height) * ceil_div(w, self.width) for n, _, h, w in shapes)
        return tiles * ceil_div(groups, self.lanes)


def poolings(problem: Problem) -> list[Pooling]:
    """One for each launch's group of levels."""
    operator, shapes = problem.operator, problem.shapes
    levels = [
        Level(constant(s), *shape[2:]) for s, shape in zip(operator.scales, shapes, strict=True)
    ]
    groups = []
    for first in range(0, len(levels), MAX_LEVELS):
        some = tuple(levels[first : first + MAX_LEVELS])
        rules = axis_rule(operator), *map(whole, operator.size)
        groups.append(Pooling(some, *rules, first, len(some), shapes[0][1], *operator.size))
    return groups


def offsets_of(problem: Problem, limits: Limits, blocks: int = 0) -> str:
    sides = [problem.operator.size, *[shape[2:] for shape in problem.shapes]]
    return offset_type(max(problem.shapes[0][1] * max(map(prod, sides)), blocks), limits)


def group_width(problem: Problem, itemsize: int, is_aligned: bool) -> int:
    """Channels in a group: 16 bytes of them, or else one."""
    width = VECTOR_BYTES // itemsize
    return width if is_aligned and problem.shapes[0][1] % width == 0 else 1


def pieces_of(problem: Problem, width: int, boxes: int, limits: Limits) -> Pieces:
    most = 3 if limits.small_tiles else PATCH
    patches = [ceil_div(bins, most) for bins in problem.operator.size]
    sides = [ceil_div(*pair) for pair in zip(problem.operator.size, patches, strict=True)]
    groups = problem.shapes[0][1] // width
    slab = 3 if limits.small_tiles else tuning.SLAB_GROUPS * (QUAD if width == 1 else 1)
    wanted = tuning.BLOCKS_PER_MULTIPROCESSOR * limits.multiprocessors
    while (
        slab // 2 >= tuning.LEAST_SLAB_GROUPS
        and boxes * prod(patches) * ceil_div(groups, slab) < wanted
    ):
        slab //= 2
    return Pieces(*map(divisor, patches), *sides, slab, prod(patches) * ceil_div(groups, slab))


def reading_width(problem: Problem, feature: DType, is_aligned: bool) -> int:
    """Only channels-last groups move as vectors. Bytes come four at a time, as do their sums."""
    if problem.channels_last and feature.itemsize > 1:
        return group_width(problem, feature.itemsize, is_aligned)
    return group_width(problem, problem.geometry.itemsize, is_aligned or not problem.channels_last)


def most_taps(limits: Limits) -> int:
    return 8 if limits.small_tiles else tuning.MAX_TAPS


def registers_allow(problem: Problem, blocks: int) -> int:
    """The resident blocks to compile for. Doubles take twice the registers."""
    return max(blocks * 4 // problem.geometry.itemsize, 1)


@lru_cache(maxsize=512)
def plan_forward(
    problem: Problem, feature: DType, result: DType, is_aligned: bool, boxes: int, limits: Limits
) -> BoxPlan:
    """`boxes` need only be within a factor of two."""
    width = reading_width(problem, feature, is_aligned)
    has_few_channels = problem.shapes[0][1] < QUAD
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
        offsets_of(problem, limits),
        FEATURE=c_type(feature),
        RESULT=c_type(result),
        WIDTH=width,
        STAGED=int(staged),
        THREADS=threads,
        RESIDENT_BLOCKS=registers_allow(problem, resident),
        MAX_TAPS=most_taps(limits),
        STAGE_SLOTS=PATCH * most_taps(limits) if limits.small_tiles else tuning.STAGE_SLOTS,
    )
    pieces = pieces_of(problem, width, boxes, limits)
    templates = [ForwardParams(pooling=pooling, pieces=pieces) for pooling in poolings(problem)]
    kernel = Kernel("separable_forward.cu", "separable_forward", defines)
    return BoxPlan(kernel, (threads, 1, 1), pieces.count, templates)


@lru_cache(maxsize=512)
def plan_box_gradient(
    problem: Problem, feature: DType, grad: DType, is_aligned: bool, boxes: int, limits: Limits
) -> BoxPlan:
    """`boxes` need only be within a factor of two."""
    width = reading_width(problem, feature, is_aligned)
    defines = problem.defines(
        offsets_of(problem, limits),
        FEATURE=c_type(feature),
        GRAD=c_type(grad),
        WIDTH=width,
        THREADS=tuning.GATHER_THREADS,
        RESIDENT_BLOCKS=registers_allow(problem, tuning.BOX_GRADIENT_RESIDENT_BLOCKS),
        MAX_TAPS=most_taps(limits),
    )
    pieces = pieces_of(problem, width, boxes, limits)
    templates = [BoxGradientParams(pooling=pooling, pieces=pieces) for pooling in poolings(problem)]
    wanted = tuning.BOX_GRADIENT_BLOCKS_PER_MULTIPROCESSOR * limits.multiprocessors
    shares = max(min(wanted // boxes, pieces.count), 1)
    kernel = Kernel("separable_boxes.cu", "separable_boxes", defines)
    return BoxPlan(kernel, (tuning.GATHER_THREADS, 1, 1), shares, templates)


def tiling_of(problem: Problem, width: int, strip: int, limits: Limits) -> Tiling:
    """The tile with the most lanes that the channels fill, if it makes enough blocks."""
    groups = problem.shapes[0][1] // width

    if limits.small_tiles:
        return Tiling(QUAD, 2 * strip, 4)
    wide = [(tuning.TILE_HEIGHT, tuning.CHANNELS_FIRST_TILE_WIDTH)]
    if problem.channels_last:
        wide.insert(0, (tuning.TILE_HEIGHT, tuning.CHANNELS_LAST_TILE_WIDTH))
    tiles = [Tiling(h, w, tuning.BACKWARD_THREADS * strip // (h * w)) for h, w in wide]
    tiles.append(Tiling(*tuning.FEW_CHANNELS_TILE))
    filled = [tile for tile in tiles if 3 * tile.lanes <= 4 * groups]
    if not filled:
        return Tiling(*tuning.ONE_CHANNEL_TILE)
    small = Tiling(*tuning.SMALL_MAP_TILE)
    is_starved = filled[0].blocks(problem.shapes, groups) < limits.multiprocessors
    return small if is_starved and groups >= small.lanes else filled[0]


@lru_cache(maxsize=512)
def plan_backward(
    problem: Problem, grad: DType, result: DType, is_aligned: bool, limits: Limits
) -> list[tuple[Launch, BackwardParams]]:
    """A launch for each group of levels."""
    width = group_width(problem, result.itemsize, is_aligned)
    strip = min(tuning.STRIP_SUMS // width, 8)
    tile = tiling_of(problem, width, strip, limits)
    threads = tile.lanes * tile.height * tile.width // strip
    is_precise = isinstance(problem.operator, Precise)
    sum_bytes = problem.geometry.itemsize
    chunk_bytes = CHUNK * (tile.height + tile.width + QUAD) * sum_bytes
    images, channels = problem.shapes[0][:2]
    defines = problem.defines(
        offsets_of(problem, limits, tile.blocks(problem.shapes, channels // width)),
        GRAD=c_type(grad),
        RESULT=c_type(result),
        WIDTH=width,
        STRIP=strip,
        TILE_HEIGHT=tile.height,
        TILE_WIDTH=tile.width,
        LANES=tile.lanes,
        THREADS=threads,
        RESIDENT_BLOCKS=registers_allow(
            problem, min(tuning.BACKWARD_RESIDENT_THREADS // threads, 16)
        ),
        BATCH=min(tuning.BATCH_BYTES // chunk_bytes, threads // (2 * CHUNK)),
        LOADS=tuning.PRECISE_BACKWARD_LOADS if is_precise else tuning.BACKWARD_LOADS,
        QUEUE=40 if limits.small_tiles else tuning.BACKWARD_QUEUE,
        CHUNKS_PER_TOTAL=3 if limits.small_tiles else tuning.CHUNKS_PER_TOTAL,
    )
    kernel = Kernel("separable_backward.cu", "separable_backward", defines)
    slabs = ceil_div(channels // width, tile.lanes)
    launches = []
    for pooling in poolings(problem):
        params = BackwardParams(pooling=pooling, slabs=divisor(slabs))
        tiles = 0
        # Coarse levels go first: their tiles meet the most boxes.
        for index in reversed(range(pooling.level_count)):
            level = pooling.levels[index]
            rows, columns = ceil_div(level.height, tile.height), ceil_div(level.width, tile.width)
            params.tiles[index] = LevelTiles(divisor(rows), divisor(columns), tiles)
            tiles += images * rows * columns
        params.count = tiles * slabs
        launches.append((Launch(kernel, grid_for(params.count, limits), (threads, 1, 1)), params))
    return launches
