"""Chooses the separable engine's kernels and launch shapes. Plans are pure and cached."""

import ctypes
from math import prod
from typing import Any, NamedTuple

from roikernels._core.device import DType
from roikernels._cuda.boxes.normalise import MAX_LEVELS, BoxList, Size
from roikernels._cuda.boxes.problem import Problem
from roikernels._cuda.boxes.tiling import TILED_FIELDS, Tiling, Weights
from roikernels._cuda.boxes.upright import (
    AxisRule,
    Whole,
    axis_rule,
    whole,
)
from roikernels._cuda.launching import (
    VECTOR_BYTES,
    Constant,
    Defines,
    Divisor,
    Plan,
    c_type,
    ceil_div,
    constant,
    divisor,
    planned,
    power_of_two_at_most,
)
from roikernels._cuda.tuning import runtime as gpu
from roikernels._cuda.tuning import separable as tuning

# As in the kernels.
CHUNK = 8
QUAD = 4


class Pooling(ctypes.Structure):
    _fields_ = (
        ("maps", Size * MAX_LEVELS),
        ("scales", Constant * MAX_LEVELS),
        ("rule", AxisRule),
        ("rows", Whole),
        ("columns", Whole),
        ("first_level", ctypes.c_int32),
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
        ("box_count", Divisor),
        ("first_block", ctypes.c_int64),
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


class BackwardParams(ctypes.Structure):
    _fields_ = (
        *TILED_FIELDS,
        ("maps", ctypes.c_void_p * MAX_LEVELS),
        ("grad", ctypes.c_void_p),
        ("boxes", BoxList),
        ("pooling", Pooling),
    )


class BoxPlan(NamedTuple):
    """A kernel with some blocks for each box, and a plan for each group of levels."""

    groups: list[Plan]
    blocks_per_box: int
    finish: Plan | None = None  # adds up those blocks' results


class TileShape(NamedTuple):
    """The pixels and groups of channels that a block owns in the features' gradient."""

    height: int
    width: int
    lanes: int


def poolings(problem: Problem) -> list[Pooling]:
    """One for each launch's group of levels, without the maps' sizes."""
    geometry, groups = problem.geometry, []
    for first in range(0, len(geometry.scales), MAX_LEVELS):
        scales = tuple(map(constant, geometry.scales[first : first + MAX_LEVELS]))
        rules = axis_rule(geometry), *map(whole, geometry.size)
        groups.append(Pooling((), scales, *rules, first, problem.channels, *geometry.size))
    return groups


def group_width(problem: Problem, itemsize: int, is_aligned: bool) -> int:
    """Channels in a group: 16 bytes of them, or else one."""
    width = VECTOR_BYTES // itemsize
    return width if is_aligned and problem.channels % width == 0 else 1


def pieces_of(problem: Problem, width: int, boxes: int, is_large: bool = False) -> Pieces:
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
    return Pieces(*map(divisor, patches), *sides, slab, prod(patches) * ceil_div(groups, slab))


def reading_width(problem: Problem, feature: DType, is_aligned: bool) -> int:
    """Only channels-last groups move as vectors. Bytes come four at a time, as do their sums."""
    if problem.channels_last and feature.itemsize > 1:
        return group_width(problem, feature.itemsize, is_aligned)
    return group_width(problem, problem.real.itemsize, is_aligned or not problem.channels_last)


@planned
def plan_forward(
    problem: Problem, feature: DType, result: DType, is_aligned: bool, is_large: bool, box_bits: int
) -> BoxPlan:
    """`box_bits` is the bit length of the number of boxes. Maps that are `is_large` outgrow L2."""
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
    templates = [ForwardParams(pooling=pooling, pieces=pieces) for pooling in poolings(problem)]
    return BoxPlan(_plans("forward", defines, templates), pieces.count)


@planned
def plan_box_gradient(
    problem: Problem, feature: DType, grad: DType, is_aligned: bool, box_bits: int
) -> BoxPlan:
    """`box_bits` is the bit length of the number of boxes."""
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
    shares = max(min(wanted >> box_bits - 1, pieces.count), 1)
    templates = [
        BoxGradientParams(pooling=pooling, pieces=pieces, share_count=shares)
        for pooling in poolings(problem)
    ]
    finish = Plan("separable/box_gradient.cu", "add_shares", defines, templates[0])
    groups = _plans("box_gradient", defines, templates)
    return BoxPlan(groups, shares, finish if shares > 1 else None)


def _plans(file: str, defines: Defines, templates: list[Any]) -> list[Plan]:
    return [
        Plan(f"separable/{file}.cu", f"separable_{file}", defines, template)
        for template in templates
    ]


def tile_shape(problem: Problem, width: int, strip: int, is_small: bool) -> TileShape:
    """The tile with the most lanes that the channels fill."""
    groups = problem.channels // width
    small = TileShape(*tuning.SMALL_MAP_TILE)
    if is_small and groups >= small.lanes:
        return small
    height, threads = tuning.TILE_HEIGHT, tuning.BACKWARD_THREADS
    if not problem.channels_last:
        height, threads = tuning.PLANES_TILE_HEIGHT, tuning.PLANES_BACKWARD_THREADS
    sides = [tuning.TILE_WIDTH, 2 * tuning.TILE_WIDTH]
    if not problem.channels_last and width > QUAD:
        del sides[0]  # a row of a plane would be half a sector
    tiles = [TileShape(height, side, threads * strip // (height * side)) for side in sides]
    tiles.append(TileShape(*tuning.FEW_CHANNELS_TILE))
    filled = (tile for tile in tiles if 3 * tile.lanes <= 4 * groups)
    return next(filled, TileShape(*tuning.ONE_CHANNEL_TILE))


@planned
def plan_backward(
    problem: Problem, grad: DType, result: DType, is_aligned: bool, is_small: bool
) -> list[tuple[Tiling, Plan]]:
    """A pair for each group of levels. Maps that are `is_small` get smaller blocks."""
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
    weights = Weights(*tuning.SEPARABLE_WEIGHTS, bins=prod(problem.geometry.size))
    block_bytes = threads * strip * width * sum_bytes
    templates = [BackwardParams(pooling=pooling) for pooling in poolings(problem)]
    given = problem, tile[:2], slabs, block_bytes, weights
    return [
        (Tiling(*given, first_level=group * MAX_LEVELS), plan)
        for group, plan in enumerate(_plans("backward", defines, templates))
    ]
