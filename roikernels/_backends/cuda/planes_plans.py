"""Chooses the planes engine's kernels and launch shapes. Plans are pure and cached."""

import ctypes
from functools import lru_cache
from math import prod

from roikernels._backends.cuda import tuning_roi as tuning
from roikernels._backends.cuda.boxes import BoxList
from roikernels._backends.cuda.launching import (
    VECTOR_BYTES,
    WARP,
    Divisor,
    c_type,
    ceil_div,
    divisor,
    grid_for,
    offset_type,
    power_of_two_at_least,
)
from roikernels._backends.cuda.limits import Limits
from roikernels._backends.cuda.upright import (
    AxisRule,
    Constant,
    Problem,
    Whole,
    axis_rule,
    constant,
    power_of_two_at_most,
    whole,
)
from roikernels._device import DType, Kernel, Launch, Shape
from roikernels._operators import Deformable

# The last three axes of the offsets, for an operator that has none: one class with one part.
NO_OFFSETS = (2, 1, 1)


class Planes(ctypes.Structure):
    _fields_ = (
        ("offsets", ctypes.c_void_p),
        ("boxes", BoxList),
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
        ("height", ctypes.c_int32),
        ("width", ctypes.c_int32),
    )


class PlanesForwardParams(ctypes.Structure):
    _fields_ = (
        ("x", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
        ("planes", Planes),
        ("plane_sets", Divisor),
        ("box_ranges", Divisor),
        ("count", ctypes.c_int64),
        ("range_boxes", ctypes.c_int32),
        ("shift", ctypes.c_int32),
    )


class PlanesBackwardParams(ctypes.Structure):
    _fields_ = (
        ("grad_x", ctypes.c_void_p),
        ("grad", ctypes.c_void_p),
        ("planes", Planes),
        ("plane_sets", Divisor),
        ("tile_columns", Divisor),
        ("tile_rows", Divisor),
        ("count", ctypes.c_int64),
        ("tile_height", ctypes.c_int32),
        ("tile_width", ctypes.c_int32),
        ("pitch", ctypes.c_int32),
    )


class PlanesGeometryParams(ctypes.Structure):
    _fields_ = (
        ("x", ctypes.c_void_p),
        ("grad", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
        ("planes", Planes),
        ("count", ctypes.c_int64),
        ("shift", ctypes.c_int32),
        ("columns", ctypes.c_int32),
    )


def groups_of(problem: Problem) -> Shape:
    operator = problem.operator
    return operator.groups if isinstance(operator, Deformable) else operator.size


def outputs_per_box(problem: Problem) -> int:
    return problem.shapes[0][1] // prod(groups_of(problem)) * prod(problem.operator.size)


def bins_per_plane(problem: Problem) -> int:
    """The most bins of one box that read one plane."""
    return prod(map(ceil_div, problem.operator.size, groups_of(problem)))


@lru_cache(maxsize=512)
def planes_of(problem: Problem, offsets: Shape) -> Planes:
    operator, groups = problem.operator, groups_of(problem)
    channels, classes = problem.shapes[0][1] // prod(groups), offsets[0] // 2
    counts = (channels, *operator.size, *groups, classes, channels // classes, *offsets[1:])
    rules = axis_rule(operator), constant(operator.scales[0]), *map(whole, operator.size)
    return Planes(None, BoxList(), *rules, *map(divisor, counts), *problem.shapes[0][1:])


def offsets_of(problem: Problem, offsets: Shape, boxes: int, limits: Limits) -> str:
    per_box = max(outputs_per_box(problem), prod(offsets))
    return offset_type(max(prod(problem.shapes[0]), boxes * per_box), limits)


def team_shift(items: int, most: int, limits: Limits) -> int:
    """log2 of the threads that share an item, of which `most` could have work."""
    wanted = tuning.TEAM_THREADS_PER_MULTIPROCESSOR * limits.multiprocessors // items
    return power_of_two_at_most(min(wanted, most, tuning.PLANES_THREADS)).bit_length() - 1


@lru_cache(maxsize=2048)
def plan_forward(
    problem: Problem, offsets: Shape, feature: DType, result: DType, boxes: int, limits: Limits
) -> tuple[Launch, PlanesForwardParams]:
    images, channels, height, width = problem.shapes[0]
    resident = max(tuning.PLANES_RESIDENT_BLOCKS * 4 // problem.geometry.itemsize, 1)
    params = PlanesForwardParams(planes=planes_of(problem, offsets))
    plane_bytes = height * width * feature.itemsize
    bins = boxes * bins_per_plane(problem)
    is_dense = 0 < images * plane_bytes <= bins * tuning.STAGED_BYTES_PER_BIN
    is_countable = bins_per_plane(problem) * tuning.PLANES_QUEUE < 2**31
    if is_dense and is_countable and plane_bytes <= tuning.PLANES_STAGE_BYTES:
        fitting = min(tuning.PLANES_STAGE_BYTES // plane_bytes, tuning.MOST_STAGED_PLANES)
        planes = power_of_two_at_most(min(fitting, power_of_two_at_least(channels)))
        sets = ceil_div(channels, planes)
        worthwhile = bins // (images * (4 if limits.small_tiles else tuning.BINS_PER_RANGE))
        wanted = resident * limits.multiprocessors // (images * sets)
        params.range_boxes = ceil_div(boxes, max(min(worthwhile, wanted), 1))
        ranges = ceil_div(boxes, params.range_boxes)
        params.plane_sets, params.box_ranges = divisor(sets), divisor(ranges)
        params.shift = planes.bit_length() - 1
        blocks = params.count = images * ranges * sets
        name, threads = "pool_staged", tuning.PLANES_STAGED_THREADS
        shared = planes * plane_bytes + VECTOR_BYTES
    else:
        params.count = boxes * outputs_per_box(problem)
        rows = problem.operator.size[0] * (1 if limits.small_tiles else tuning.ROWS_PER_MEMBER)
        params.shift = team_shift(params.count, height // rows, limits)
        name, threads, shared = "pool_direct", tuning.PLANES_THREADS, 0
        resident = 1  # the staged kernel is compiled beside it, and must still fit sm_75
        blocks = ceil_div(params.count << params.shift, threads)
    defines = problem.defines(
        offsets_of(problem, offsets, boxes, limits),
        FEATURE=c_type(feature),
        RESULT=c_type(result),
        THREADS=threads,
        RESIDENT_BLOCKS=resident,
        QUEUE=8 if limits.small_tiles else tuning.PLANES_QUEUE,
    )
    kernel = Kernel("planes_forward.cu", name, defines)
    return Launch(kernel, grid_for(blocks, limits), (threads, 1, 1), shared), params


@lru_cache(maxsize=2048)
def plan_backward(
    problem: Problem, offsets: Shape, grad: DType, result: DType, boxes: int, limits: Limits
) -> tuple[Launch, PlanesBackwardParams]:
    images, channels, height, width = problem.shapes[0]
    threads = tuning.PLANES_BACKWARD_THREADS
    terms = 16 if limits.small_tiles else tuning.PLAIN_SUM_TERMS
    compensated = boxes * bins_per_plane(problem) > terms
    pixel_bytes = problem.geometry.itemsize * (2 if compensated else 1)
    pixels, widest = tuning.PLANES_TILE_BYTES // pixel_bytes, tuning.WIDEST_PLANES_TILE
    if limits.small_tiles:
        pixels, widest = 30, 6
    columns = ceil_div(width, max(widest, pixels // height))
    tile_width = ceil_div(width, columns)
    rows = ceil_div(height, pixels // tile_width)
    tile_height = ceil_div(height, rows)
    sets = ceil_div(channels, threads // WARP)
    spare = VECTOR_BYTES // result.itemsize
    pitch = (ceil_div(tile_height * tile_width, spare) + 1) * spare
    count = images * rows * columns * sets
    defines = problem.defines(
        offsets_of(problem, offsets, boxes, limits),
        GRAD=c_type(grad),
        RESULT=c_type(result),
        THREADS=threads,
        RESIDENT_BLOCKS=tuning.PLANES_BACKWARD_RESIDENT_BLOCKS * 4 // problem.geometry.itemsize,
        QUEUE=40 if limits.small_tiles else tuning.PLANES_QUEUE,
        COMPENSATED=int(compensated),
        TILE_BITS=(pixels - 1).bit_length(),
    )
    kernel = Kernel("planes_backward.cu", "planes_backward", defines)
    shared = threads // WARP * pitch * pixel_bytes
    divisors = map(divisor, (sets, columns, rows))
    planes = planes_of(problem, offsets)
    params = PlanesBackwardParams(
        None, None, planes, *divisors, count, tile_height, tile_width, pitch
    )
    return Launch(kernel, grid_for(count, limits), (threads, 1, 1), shared), params


@lru_cache(maxsize=2048)
def plan_geometry(
    problem: Problem, offsets: Shape, feature: DType, grad: DType, boxes: int, limits: Limits
) -> tuple[Launch, PlanesGeometryParams]:
    threads, parts = tuning.PLANES_THREADS, prod(offsets) // 2
    defines = problem.defines(
        offsets_of(problem, offsets, boxes, limits),
        FEATURE=c_type(feature),
        GRAD=c_type(grad),
        THREADS=threads,
        RESIDENT_BLOCKS=max(
            tuning.PLANES_GEOMETRY_RESIDENT_BLOCKS * 4 // problem.geometry.itemsize, 1
        ),
    )
    params = PlanesGeometryParams(planes=planes_of(problem, offsets), count=boxes * parts)
    params.shift = team_shift(params.count, outputs_per_box(problem) // parts, limits)
    grid = grid_for(ceil_div(params.count << params.shift, threads), limits)
    kernel = Kernel("planes_geometry.cu", "planes_geometry", defines)
    return Launch(kernel, grid, (threads, 1, 1)), params
