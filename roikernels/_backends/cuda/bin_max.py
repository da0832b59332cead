"""roi_pool: plans and launches bin_max_forward.cu and bin_max_backward.cu."""

import ctypes
import math
from functools import lru_cache
from typing import NamedTuple

from roikernels._backends.cuda import limits
from roikernels._backends.cuda import tuning_warp as tuning
from roikernels._backends.cuda.boxes import BoxList, normalise_boxes
from roikernels._backends.cuda.launching import (
    WARP,
    Divisor,
    alignment,
    c_type,
    ceil_div,
    divisor,
    grid_for,
    offset_type,
    vector_width,
)
from roikernels._backends.cuda.limits import Limits
from roikernels._backends.cuda.tiling import Tiling, has_long_sums, tiling
from roikernels._backends.interface import RoiJob
from roikernels._device import DeviceArray, DType, Kernel, Launch, Runtime, Shape
from roikernels._operators import RoiOperator
from roikernels._types import FLOAT64, sum_type


class BinGrid(ctypes.Structure):
    _fields_ = (
        ("boxes", BoxList),
        ("scale", ctypes.c_double),
        ("channels", ctypes.c_int64),
        *[(name, ctypes.c_int32) for name in ("height", "width", "bins_y", "bins_x")],
    )


class BinMaxParams(ctypes.Structure):
    _fields_ = (
        ("grid", BinGrid),
        *[(name, ctypes.c_void_p) for name in ("map", "out", "places")],
        *[(name, Divisor) for name in ("bins_x", "bins_y", "packs")],
        ("count", ctypes.c_int64),
    )


class BinMaxBackwardParams(ctypes.Structure):
    _fields_ = (
        ("grid", BinGrid),
        *[(name, ctypes.c_void_p) for name in ("grad", "places", "grad_map")],
        ("tiling", Tiling),
        ("width", Divisor),
    )


class BinMaxJob(NamedTuple):
    """The hashable part of an RoI job."""

    operator: RoiOperator
    shape: Shape
    boxes: int
    geometry: DType
    channels_last: bool
    limits: Limits

    def grid(self) -> BinGrid:
        return BinGrid(BoxList(), self.operator.scales[0], *self.shape[1:], *self.operator.size)

    def launch(self, name: str, blocks: int, **defines: str | int) -> Launch:
        outputs = self.boxes * self.shape[1] * math.prod(self.operator.size)
        elements = max(self.shape[0], 1) * math.prod(self.shape[1:])
        defines |= {
            "REAL": c_type(self.geometry),
            "OFFSET": offset_type(max(elements, outputs), self.limits),
            "CHANNELS_LAST": int(self.channels_last),
            "THREADS": tuning.BIN_MAX_THREADS,
        }
        kernel = Kernel(f"{name}.cu", name, tuple(defines.items()))
        return Launch(kernel, grid_for(blocks, self.limits), (tuning.BIN_MAX_THREADS, 1, 1))


@lru_cache(maxsize=1024)
def plan_forward(
    job: BinMaxJob, dtype: DType, has_places: bool, aligned_to: int
) -> tuple[Launch, BinMaxParams]:
    channels, owned = job.shape[1], tuning.BIN_MAX_CHANNELS
    if job.channels_last:
        itemsize = dtype.itemsize if aligned_to == 16 else 16
        owned = vector_width(itemsize, aligned_to, channels, owned)
    packs = ceil_div(channels, owned)
    params = BinMaxParams(grid=job.grid(), packs=divisor(packs))
    params.bins_y, params.bins_x = map(divisor, job.operator.size)
    params.count = job.boxes * math.prod(job.operator.size) * packs
    blocks = ceil_div(params.count, tuning.BIN_MAX_THREADS)
    launch = job.launch(
        "bin_max_forward", blocks, ELEMENT=c_type(dtype), OWNED=owned, PLACES=int(has_places)
    )
    return launch, params


@lru_cache(maxsize=1024)
def plan_backward(
    job: BinMaxJob, source: DType, target: DType
) -> tuple[Launch, BinMaxBackwardParams]:
    owned = max(tuning.BIN_MAX_TILES) if job.channels_last else 1
    tile = (8, 4) if job.limits.small_tiles else tuning.BIN_MAX_TILES[owned]
    long_sums = has_long_sums(job.shape, job.boxes, math.prod(job.operator.size))
    params = BinMaxBackwardParams(grid=job.grid(), width=divisor(job.shape[3]))
    params.tiling = tiling(job.shape, tile, tuning.BIN_MAX_THREADS // WARP * owned)
    launch = job.launch(
        "bin_max_backward",
        params.tiling.count,
        SOURCE=c_type(source),
        TARGET=c_type(target),
        TOTAL=c_type(FLOAT64 if long_sums else sum_type(target)),
        OWNED=owned,
        TILE_WIDTH=tile[0],
        TILE_HEIGHT=tile[1],
    )
    return launch, params


class BinMaxEngine:
    """Runs one BinMax job."""

    __slots__ = ("boxes", "job", "runtime")

    def __init__(self, runtime: Runtime, job: RoiJob) -> None:
        self.runtime = runtime
        self.boxes = normalise_boxes(runtime, job)
        self.job = BinMaxJob(
            job.operator,
            job.shapes[0],
            job.box_count,
            job.geometry,
            job.channels_last,
            limits.current,
        )

    def forward(
        self, maps: list[DeviceArray], out: DeviceArray, extras: tuple[DeviceArray, ...]
    ) -> None:
        places = extras[0].pointer if extras else 0
        aligned_to = alignment(maps[0].pointer | out.pointer | places)
        launch, template = plan_forward(self.job, out.dtype, bool(extras), aligned_to)
        params = BinMaxParams.from_buffer_copy(template)
        params.grid.boxes = self.boxes.fields
        params.map, params.out, params.places = maps[0].pointer, out.pointer, places
        self.runtime.launch(launch, params)

    def backward(
        self, grad: DeviceArray, grad_maps: list[DeviceArray], places: DeviceArray | None
    ) -> None:
        assert places is not None
        launch, template = plan_backward(self.job, grad.dtype, grad_maps[0].dtype)
        params = BinMaxBackwardParams.from_buffer_copy(template)
        params.grid.boxes = self.boxes.fields
        params.grad, params.places = grad.pointer, places.pointer
        params.grad_map = grad_maps[0].pointer
        self.runtime.launch(launch, params)

    def geometry_gradient(
        self, grad: DeviceArray, maps: list[DeviceArray], out: DeviceArray
    ) -> None:
        raise TypeError("the boxes of roi_pool have no gradient")
