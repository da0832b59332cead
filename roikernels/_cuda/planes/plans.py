"""Chooses the planes engine's kernels and launch shapes. Plans are pure and cached."""

import ctypes
from math import prod
from typing import NamedTuple

from roikernels._core.device import DType, Shape
from roikernels._cuda.boxes.normalise import BoxList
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
    WARP,
    Constant,
    Defines,
    Divisor,
    Plan,
    c_type,
    ceil_div,
    constant,
    divisor,
    planned,
    power_of_two_at_least,
)
from roikernels._cuda.tuning import planes as tuning
from roikernels._cuda.tuning import runtime as gpu

# The last three axes of the offsets, for an operator that has none: one class with one part.
NO_OFFSETS = (2, 1, 1)


class Planes(ctypes.Structure):
    _fields_ = (
        ("boxes", BoxList),
        ("offsets", ctypes.c_void_p),
        ("height", ctypes.c_int32),
        ("width", ctypes.c_int32),
        ("rule", AxisRule),
        ("scale", Constant),
        ("rows", Whole),
        ("columns", Whole),
        ("out_channels", Divisor),
        ("bin_rows", Divisor),
        ("bin_columns", Divisor),
        ("group_rows", Divisor),
        ("group_columns", Divisor),
        ("classes", Divisor),
        ("class_channels", Divisor),
        ("part_rows", Divisor),
        ("part_columns", Divisor),
        ("channels", ctypes.c_int32),
    )


class PlanesForwardParams(ctypes.Structure):
    _fields_ = (
        *TILED_FIELDS,
        ("planes", Planes),
        ("x", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
        ("count", ctypes.c_int64),
        ("turns", ctypes.c_int32),
        ("shift", ctypes.c_int32),
    )


class GatherParams(ctypes.Structure):
    _fields_ = (
        *TILED_FIELDS,
        ("planes", Planes),
        ("grad_x", ctypes.c_void_p),
        ("grad", ctypes.c_void_p),
    )


class ScatterParams(ctypes.Structure):
    _fields_ = (
        *GatherParams._fields_,
        *[(name, ctypes.c_int32) for name in ("tile_height", "tile_width", "pitch")],
    )


class PlanesGeometryParams(ctypes.Structure):
    _fields_ = (
        ("planes", Planes),
        ("x", ctypes.c_void_p),
        ("grad", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
        ("count", ctypes.c_int64),
        ("shift", ctypes.c_int32),
        ("columns", ctypes.c_int32),
    )


class LargestParams(ctypes.Structure):
    _fields_ = (
        ("offsets", ctypes.c_void_p),
        ("largest", ctypes.c_void_p),
        ("per_box", ctypes.c_int64),
        ("box_count", ctypes.c_int32),
    )


class Counts(NamedTuple):
    """What follows from the channels, the options and the offsets' shape."""

    planes: Planes  # without its boxes, offsets and sides
    outputs_per_box: int
    bins_per_plane: int  # the most of one box
    class_channels: int  # output channels whose bins have the same weights
    gathers: bool

    def stacks(self, depth: int) -> int:
        classes = self.planes.channels // self.class_channels
        return int(classes * ceil_div(self.class_channels, depth))


@planned
def counts_of(problem: Problem, offsets: Shape) -> Counts:
    geometry = problem.geometry
    groups = geometry.channel_groups()
    channels, classes = problem.channels // prod(groups), offsets[0] // 2
    counts = (channels, *geometry.size, *groups, classes, channels // classes, *offsets[1:])
    rules = axis_rule(geometry), constant(geometry.scales[0]), *map(whole, geometry.size)
    planes = Planes(BoxList(), None, 0, 0, *rules, *map(divisor, counts), problem.channels)
    outputs, bins = channels * prod(geometry.size), prod(map(ceil_div, geometry.size, groups))
    is_shared = channels // classes >= tuning.LEAST_GATHERED_PLANES
    gathers = is_shared or geometry.engine() == "planes"
    return Counts(planes, outputs, bins, channels // classes, gathers)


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
    # The staged kernel is compiled beside it, and must still fit sm_75.
    shape = {"THREADS": tuning.PLANES_THREADS, "RESIDENT_BLOCKS": 1, "DEPTH": 1}
    defines = _forward_defines(problem, feature, result, **shape)
    params = PlanesForwardParams(planes=counts_of(problem, offsets).planes)
    return Plan("planes/forward.cu", "pool_direct", defines, params)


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
    """The last result is how many planes a block stages, of the `fitting` that it could.

    The last three arguments are rounded down to powers of two.
    """
    counts = counts_of(problem, offsets)
    depth = min(fitting, tuning.STAGED_DEPTH, power_of_two_at_least(counts.class_channels))
    stacks = min(fitting, power_of_two_at_least(problem.channels)) if depth == 1 else 1
    defines = _forward_defines(
        problem,
        feature,
        result,
        THREADS=tuning.PLANES_STAGED_THREADS if depth > 1 else tuning.UNSHARED_STAGED_THREADS,
        RESIDENT_BLOCKS=problem.resident_blocks(tuning.PLANES_RESIDENT_BLOCKS),
        DEPTH=depth,
    )
    sets = ceil_div(counts.stacks(depth), stacks)
    wanted = tuning.PLANES_RESIDENT_BLOCKS * gpu.MULTIPROCESSORS // (images * sets)
    turns = max(min(useful_turns, wanted), 1)
    params = PlanesForwardParams(planes=counts.planes, turns=turns, shift=stacks.bit_length() - 1)
    plan = Plan("planes/forward.cu", "pool_staged", defines, params)
    return plan, Tiling(problem, (), sets * turns, 0, None, every_box=True), depth * stacks


@planned
def plan_gather(
    problem: Problem, offsets: Shape, grad: DType, result: DType, long_sums: bool
) -> tuple[Plan, Tiling]:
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
    params = GatherParams(planes=counts.planes)
    bins = min(counts.bins_per_plane, 2**24)  # a tile works out all of them, near it or not
    weights = Weights(bins, tuning.LEAST_HEAVY_GATHER, bins=0)
    given = tile, counts.stacks(depth), prod(tile) * depth * sum_bytes, weights
    tiling = Tiling(problem, *given)
    return Plan("planes/gather.cu", "planes_gather", defines, params), tiling


@planned
def plan_scatter(
    problem: Problem, offsets: Shape, grad: DType, result: DType, compensated: bool
) -> tuple[Plan, Tiling, int, int]:
    """The last results are the most pixels of a tile, and the shared memory that each takes."""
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
    params = ScatterParams(planes=counts_of(problem, offsets).planes)
    plan = Plan("planes/scatter.cu", "planes_scatter", defines, params)
    slabs = ceil_div(problem.channels, threads // WARP)
    tiling = Tiling(problem, (), slabs, 0, None)
    return plan, tiling, pixels, threads // WARP * pixel_bytes


@planned
def plan_geometry(
    problem: Problem, offsets: Shape, feature: DType, grad: DType
) -> tuple[Plan, int]:
    """The last result is a box's pairs of offsets."""
    defines = problem.defines(
        AXIS=problem.geometry.cuda_axis,
        FEATURE=c_type(feature),
        GRAD=c_type(grad),
        THREADS=tuning.PLANES_THREADS,
        RESIDENT_BLOCKS=problem.resident_blocks(tuning.PLANES_GEOMETRY_RESIDENT_BLOCKS),
    )
    params = PlanesGeometryParams(planes=counts_of(problem, offsets).planes)
    plan = Plan("planes/geometry_gradient.cu", "planes_geometry", defines, params)
    return plan, prod(offsets) // 2


@planned
def plan_largest(real: DType) -> Plan:
    defines: Defines = {"REAL": c_type(real), "THREADS": tuning.PLANES_THREADS}
    return Plan("planes/largest_offsets.cu", "largest_offsets", defines, LargestParams())
