"""Plans the three warp kernels."""

import ctypes
import math
from typing import Any

from roikernels._core.device import DType
from roikernels._core.types import FLOAT32
from roikernels._cuda.boxes.normalise import BoxList, NormaliseParams, level_groups
from roikernels._cuda.boxes.problem import Problem
from roikernels._cuda.boxes.tiling import TILED_FIELDS, Tiling, Weights
from roikernels._cuda.launching import (
    WARP,
    Defines,
    Divisor,
    Plan,
    c_type,
    ceil_div,
    divisor,
    offset_type,
    planned,
    power_of_two_at_least,
    vector_width,
)
from roikernels._cuda.tuning import warp as tuning
from roikernels._geometry.boxes import ROTATED
from roikernels._geometry.warps import WarpGeometry

FRAME_BYTES = 112  # the largest Frame
BOUNDS_BYTES = 16


class Warp(ctypes.Structure):
    _fields_ = (
        ("boxes", BoxList),
        ("frames", ctypes.c_void_p),
        ("height", ctypes.c_int32),
        ("width", ctypes.c_int32),
        ("scale", ctypes.c_double),
        *[(name, ctypes.c_int32) for name in ("bins_y", "bins_x")],
        *[(name, ctypes.c_int32) for name in ("ratio", "aligned", "clockwise", "keep_aspect")],
    )


class BoxExtras(ctypes.Structure):
    _fields_ = (("matrix", ctypes.c_void_p), ("width", ctypes.c_void_p))


class PrepareParams(ctypes.Structure):
    _fields_ = (
        ("given", NormaliseParams),
        ("warp", Warp),
        ("frames", ctypes.c_void_p),
        ("bounds", ctypes.c_void_p),
        ("extras", BoxExtras),
    )


class ForwardParams(ctypes.Structure):
    _fields_ = (
        ("warp", Warp),
        *[(name, ctypes.c_void_p) for name in ("map", "out", "mask")],
        *[(name, Divisor) for name in ("bins_x", "bins_y", "blocks_per_chunk")],
        *[(name, ctypes.c_int64) for name in ("channels", "bins", "blocks")],
    )


class BackwardParams(ctypes.Structure):
    _fields_ = (
        *TILED_FIELDS,
        ("warp", Warp),
        ("grad", ctypes.c_void_p),
        ("grad_map", ctypes.c_void_p),
        ("channels", ctypes.c_int64),
    )


def compiled_samples(problem: Problem) -> int:
    """Samples per bin and axis if one batch holds them, else 0."""
    samples: int = problem.geometry.stated_samples()
    return samples if samples <= 2 else 0


def _plan(problem: Problem, file: str, params: Any, threads: int, **more: str | int) -> Plan:
    geometry = problem.geometry
    bins = {"bins_y": geometry.size[0], "bins_x": geometry.size[1]}
    params.warp = Warp(scale=geometry.scales[0], **bins, **geometry.cuda_rule())
    defines: Defines = {
        "REAL": c_type(problem.real),
        "ROTATED": int(geometry.boxes is ROTATED),
        "SAMPLES": compiled_samples(problem),
        "THREADS": threads,
    }
    return Plan(f"warp/{file}.cu", f"warp_{file}", more | defines, params)


@planned
def plan_prepare(problem: Problem) -> Plan:
    (given,) = level_groups(problem.geometry)
    numbers = problem.geometry.boxes.numbers
    sizes = {"FRAME_BYTES": FRAME_BYTES, "NUMBERS": numbers}
    return _plan(problem, "prepare", PrepareParams(given), tuning.PREPARE_THREADS, **sizes)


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
    """The last results are a block's bins, and the blocks that share each bin's channels.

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
    # 0 leaves it to the compiler.
    resident_threads = tuning.LIGHT_RESIDENT_THREADS if is_light else 0
    params = ForwardParams(channels=channels)
    params.bins_y, params.bins_x = map(divisor, problem.geometry.size)
    plan = _plan(
        problem,
        "forward",
        params,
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
        BackwardParams(channels=channels),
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
    """Along one axis. Adaptive sampling counts as the usual 2."""
    return geometry.stated_samples() or 2


def batches_per_box(geometry: WarpGeometry) -> int:
    return geometry.size[0] * geometry.size[1] * ((samples_per_bin(geometry) + 1) // 2) ** 2
