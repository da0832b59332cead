"""Plans the three warp kernels."""

import ctypes
import math
from functools import lru_cache
from typing import NamedTuple

from roikernels._backends.cuda import tuning_warp as tuning
from roikernels._backends.cuda.boxes import BoxList, NormaliseParams, numbers_per_box
from roikernels._backends.cuda.launching import (
    WARP,
    Divisor,
    c_type,
    ceil_div,
    divisor,
    grid_for,
    offset_type,
    power_of_two_at_least,
    vector_width,
)
from roikernels._backends.cuda.limits import Limits
from roikernels._backends.cuda.tiling import Tiling, has_long_sums, tiling
from roikernels._device import DType, Kernel, Launch, Shape
from roikernels._operators import Perspective, Rotated
from roikernels._types import FLOAT32, UINT8

FRAME_BYTES = 112  # the largest Frame
BOUNDS_BYTES = 16


class Warp(ctypes.Structure):
    _fields_ = (
        ("boxes", BoxList),
        ("frames", ctypes.c_void_p),
        ("bounds", ctypes.c_void_p),
        ("scale", ctypes.c_double),
        *[(name, ctypes.c_int32) for name in ("height", "width", "bins_y", "bins_x")],
        *[(name, ctypes.c_int32) for name in ("ratio", "aligned", "clockwise", "keep_aspect")],
    )


class BoxExtras(ctypes.Structure):
    _fields_ = (("matrix", ctypes.c_void_p), ("width", ctypes.c_void_p))


class PrepareParams(ctypes.Structure):
    _fields_ = (
        ("warp", Warp),
        ("frames", ctypes.c_void_p),
        ("bounds", ctypes.c_void_p),
        ("extras", BoxExtras),
    )


class NormaliseAndPrepareParams(ctypes.Structure):
    _fields_ = (*PrepareParams._fields_, ("given", NormaliseParams))


class ForwardParams(ctypes.Structure):
    _fields_ = (
        ("warp", Warp),
        *[(name, ctypes.c_void_p) for name in ("map", "out", "mask")],
        *[(name, Divisor) for name in ("bins_x", "bins_y", "blocks_per_chunk")],
        *[(name, ctypes.c_int64) for name in ("channels", "bins", "blocks")],
    )


class BackwardParams(ctypes.Structure):
    _fields_ = (
        ("warp", Warp),
        ("grad", ctypes.c_void_p),
        ("grad_map", ctypes.c_void_p),
        ("tiling", Tiling),
        ("channels", ctypes.c_int64),
    )


class WarpJob(NamedTuple):
    """The hashable part of an RoI job."""

    operator: Rotated | Perspective
    shape: Shape
    boxes: int
    geometry: DType
    channels_last: bool
    limits: Limits

    @property
    def samples(self) -> int:
        """Per bin and axis. Adaptive sampling counts as the usual 2."""
        return (self.operator.samples or 2) if isinstance(self.operator, Rotated) else 1

    @property
    def compiled_samples(self) -> int:
        """Samples per bin and axis if one batch holds them, else 0."""
        samples = self.operator.samples if isinstance(self.operator, Rotated) else 1
        return samples if samples <= 2 else 0

    @property
    def bins(self) -> int:
        return self.boxes * math.prod(self.operator.size)

    def launch(self, name: str, blocks: int, threads: int, **defines: str | int) -> Launch:
        defines |= {
            "REAL": c_type(self.geometry),
            "ROTATED": int(isinstance(self.operator, Rotated)),
            "SAMPLES": self.compiled_samples,
            "THREADS": threads,
        }
        kernel = Kernel(f"{name}.cu", name, tuple(defines.items()))
        return Launch(kernel, grid_for(blocks, self.limits), (threads, 1, 1))

    def offset_type(self) -> str:
        images, channels, height, width = self.shape
        return offset_type(
            max(max(images, 1) * height * width, self.bins) * max(channels, 1), self.limits
        )


@lru_cache(maxsize=1024)
def plan_warp(job: WarpJob) -> Warp:
    """The fields that every warp kernel reads, without the pointers."""
    operator, warp = job.operator, Warp()
    warp.scale = operator.scales[0]
    warp.height, warp.width = job.shape[2:]
    warp.bins_y, warp.bins_x = operator.size
    if isinstance(operator, Rotated):
        warp.ratio, warp.aligned = operator.samples, operator.aligned
        warp.clockwise = operator.clockwise
    else:
        warp.keep_aspect = operator.keep_aspect
    return warp


@lru_cache(maxsize=1024)
def plan_prepare(job: WarpJob, boxes: int, on_device: bool) -> Launch:
    threads = tuning.PREPARE_THREADS
    return job.launch(
        "warp_prepare",
        ceil_div(boxes, threads),
        threads,
        FRAME_BYTES=FRAME_BYTES,
        NUMBERS=numbers_per_box(job.operator),
        ON_DEVICE=int(on_device),
    )


def transposes_map(job: WarpJob) -> bool:
    """Whether forward should read a channels-last copy of a channels-first map."""
    images, channels, height, width = job.shape
    taps, pixels = 4 * job.samples**2 * job.bins, images * height * width
    return (
        not job.channels_last
        and channels >= tuning.CHANNELS_TO_TRANSPOSE
        and taps >= tuning.TAPS_PER_PIXEL_TO_TRANSPOSE * pixels > 0
    )


@lru_cache(maxsize=1024)
def plan_forward(
    job: WarpJob, source: DType, target: DType, aligned_to: int
) -> tuple[Launch, ForwardParams, bool]:
    """The last result says whether the kernel wants the map transposed."""
    channels, threads = job.shape[1], tuning.FORWARD_THREADS
    transposed = transposes_map(job)
    out_last = job.channels_last and channels > 1
    lanes = width = 1
    if out_last and channels <= tuning.FEW_CHANNELS:
        packs = channels
    elif out_last or transposed:
        itemsize = max(source.itemsize, target.itemsize)
        width = vector_width(itemsize, 16 if transposed else aligned_to, channels)
        most_lanes = (
            threads // WARP if transposed else min(tuning.LINE_BYTES // (width * itemsize), WARP)
        )
        lanes = min(power_of_two_at_least(channels // width), most_lanes)
        packs = min(ceil_div(channels, lanes * width), tuning.FORWARD_SUMS // max(width, 4))
    else:
        packs = min(power_of_two_at_least(channels), tuning.FORWARD_PLANES)
    owns_pixel = (lanes, width, packs) == (1, 1, channels) and (out_last or channels == 1)
    # Whole words must not reach past either end of the map.
    in_words = aligned_to >= 8 and math.prod(job.shape) % 8 == 0 and job.shape[3] > 1

    is_light = job.compiled_samples == 1 and packs * width * job.geometry.itemsize <= 32
    # 0 leaves it to the compiler.
    resident_threads = tuning.LIGHT_RESIDENT_THREADS if is_light else 0
    blocks_per_chunk = ceil_div(job.bins, threads // lanes)
    params = ForwardParams(channels=channels, bins=job.bins)
    params.bins_y, params.bins_x = map(divisor, job.operator.size)
    params.blocks_per_chunk = divisor(blocks_per_chunk)
    params.blocks = blocks_per_chunk * max(ceil_div(channels, lanes * packs * width), 1)
    launch = job.launch(
        "warp_forward",
        params.blocks,
        threads,
        SOURCE=c_type(source),
        TARGET=c_type(target),
        OFFSET=job.offset_type(),
        MAP_CHANNELS_LAST=int(out_last or transposed),
        OUT_CHANNELS_LAST=int(out_last),
        STAGED=int(transposed or (out_last and owns_pixel)),
        BYTE_PIXELS=int(source == UINT8 and owns_pixel and in_words),
        WHOLE_CHUNKS=int(channels > 0 and channels % (lanes * packs * width) == 0),
        RESIDENT_BLOCKS=resident_threads // threads,
        LANES=lanes,
        PACKS=packs,
        WIDTH=width,
        CLIPPED_SAMPLES=tuning.CLIPPED_SAMPLES,
    )
    return launch, params, transposed


@lru_cache(maxsize=1024)
def plan_backward(
    job: WarpJob, source: DType, target: DType, aligned_to: int
) -> tuple[Launch, BackwardParams]:
    channels = job.shape[1]
    batches = math.prod(job.operator.size) * ceil_div(job.samples, 2) ** 2
    long_sums = job.geometry == FLOAT32 and has_long_sums(job.shape, job.boxes, batches)
    if channels <= tuning.FEW_CHANNELS:
        lanes, tile = 1, tuning.BACKWARD_TILE_FEW_CHANNELS
    else:
        lanes, tile = tuning.BACKWARD_LANES, tuning.BACKWARD_TILE
    most_owned = tuning.BACKWARD_SUM_BYTES // (8 if long_sums else job.geometry.itemsize)
    if job.limits.small_tiles:
        tile, most_owned = (8 // lanes, 4), 4
    owned = min(power_of_two_at_least(ceil_div(channels, lanes)), most_owned)
    itemsize = max(source.itemsize, target.itemsize)
    threads = math.prod(tile) * lanes
    is_light = job.compiled_samples > 0 and job.geometry == FLOAT32
    resident_threads = tuning.BACKWARD_RESIDENT_THREADS if is_light else 0
    if job.compiled_samples > 1 and itemsize == 2 and not job.channels_last:
        resident_threads = tuning.BACKWARD_RESIDENT_THREADS_ROOMY
    params = BackwardParams(tiling=tiling(job.shape, tile, lanes * owned), channels=channels)
    launch = job.launch(
        "warp_backward",
        params.tiling.count,
        threads,
        SOURCE=c_type(source),
        TARGET=c_type(target),
        OFFSET=job.offset_type(),
        CHANNELS_LAST=int(job.channels_last),
        LONG_SUMS=int(long_sums),
        TILE_WIDTH=tile[0],
        TILE_HEIGHT=tile[1],
        LANES=lanes,
        OWNED=owned,
        WIDTH=vector_width(itemsize, aligned_to, channels, owned) if job.channels_last else 1,
        RESIDENT_BLOCKS=resident_threads // threads,
        WHOLE_CHUNKS=int(channels % (lanes * owned) == 0),
        QUEUED_BOXES=4 if job.limits.small_tiles else tuning.QUEUED_BOXES,
    )
    return launch, params
