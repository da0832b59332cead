"""Puts boxes of any form into the dense form of boxes.cuh: by one upload, or by a kernel."""

import ctypes
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from roikernels._backends.cuda import copying, limits
from roikernels._backends.cuda import tuning_roi as tuning
from roikernels._backends.cuda.launching import c_type, ceil_div, grid_for, type_code
from roikernels._backends.cuda.limits import Limits
from roikernels._backends.interface import DeviceBoxes, HostBoxes, RoiJob
from roikernels._device import DeviceArray, DType, Kernel, Launch, Runtime
from roikernels._operators import Align, Perspective, RoiOperator, Rotated
from roikernels._types import UINT8

# As in normalise.cuh. The parts fill most of the 4 KiB that a kernel's argument may take.
MAX_PARTS = 64
MAX_SCALES = 8
THREADS = 128
PLACE_BYTES = 8


class BoxList(ctypes.Structure):
    _fields_ = (
        ("numbers", ctypes.c_void_p),
        ("places", ctypes.c_void_p),
        ("count", ctypes.c_int32),
        ("spans", ctypes.c_void_p),
    )


class Column(ctypes.Structure):
    _fields_ = (("first", ctypes.c_void_p), ("stride", ctypes.c_int64), ("type", ctypes.c_int32))


class Part(ctypes.Structure):
    _fields_ = (
        ("first", ctypes.c_void_p),
        ("row_stride", ctypes.c_int64),
        ("pair_stride", ctypes.c_int64),
        ("number_stride", ctypes.c_int64),
        ("first_box", ctypes.c_int32),
        ("type", ctypes.c_int32),
    )


class NormaliseParams(ctypes.Structure):
    _fields_ = (
        ("numbers", ctypes.c_void_p),
        ("places", ctypes.c_void_p),
        ("spans", ctypes.c_void_p),
        ("image_index", Column),
        ("boxes_per_image", Column),
        ("levels", Column),
        ("scales", ctypes.c_double * MAX_SCALES),
        ("level_threshold", ctypes.c_double),
        ("first_level", ctypes.c_int32),
        ("level_count", ctypes.c_int32),
        ("images", ctypes.c_int32),
        ("has_image_column", ctypes.c_int32),
        ("first_part", ctypes.c_int32),
        ("part_count", ctypes.c_int32),
        ("end_box", ctypes.c_int32),
        ("box_count", ctypes.c_int32),
        ("parts", Part * MAX_PARTS),
    )


# Writes a Part in a third of the time that ctypes takes.
_write_part = struct.Struct("Pqqqii").pack_into
_PART_OFFSETS = range(
    NormaliseParams.parts.offset, ctypes.sizeof(NormaliseParams), ctypes.sizeof(Part)
)


class DenseBoxes(NamedTuple):
    """Normalised boxes. Keep this for as long as kernels are launched with `fields`."""

    fields: BoxList
    memory: DeviceArray


def normalise_boxes(runtime: Runtime, job: RoiJob) -> DenseBoxes:
    """Prepare the job's boxes, of which there is at least one."""
    dense = allocate_boxes(runtime, job)
    if isinstance(job.boxes, DeviceBoxes):
        per_box = numbers_per_box(job.operator)
        for count, params in conversions(job, job.boxes, dense.fields):
            blocks = ceil_div(count, THREADS)
            runtime.launch(plan_launch(per_box, job.geometry, blocks, limits.current), params)
    return dense


def allocate_boxes(runtime: Runtime, job: RoiJob) -> DenseBoxes:
    """Upload host boxes, or make room for those on the GPU, which still need `conversions`."""
    count = job.box_count
    numbers = numbers_per_box(job.operator)
    # The places follow the numbers, on a multiple of their own size.
    places_at = (count * numbers * job.geometry.itemsize + PLACE_BYTES - 1) & -PLACE_BYTES
    spans_at = places_at + count * PLACE_BYTES
    images = job.shapes[0][0]
    least = 4 if limits.current.small_tiles else tuning.BOXES_SEARCHED_WHOLE
    span_bytes = images * PLACE_BYTES if images > 1 and count > least else 0
    if isinstance(job.boxes, HostBoxes):
        memory = _upload(runtime, job.boxes, places_at, spans_at, span_bytes)
    else:
        memory = runtime.empty((spans_at + span_bytes,), UINT8, (1,))
    start = memory.pointer
    fields = BoxList(start, start + places_at, count, start + spans_at if span_bytes else None)
    if span_bytes and isinstance(job.boxes, DeviceBoxes):
        spans = DeviceArray(start + spans_at, (span_bytes,), (1,), UINT8, runtime, None)
        copying.zero(runtime, spans)
    return DenseBoxes(fields, memory)


def numbers_per_box(operator: RoiOperator) -> int:
    kind = type(operator)
    return 8 if kind is Perspective else 5 if kind is Rotated else 4


def _upload(
    runtime: Runtime, boxes: HostBoxes, places_at: int, spans_at: int, span_bytes: int
) -> DeviceArray:
    coordinates = boxes.coordinates
    packed = np.zeros(spans_at + span_bytes, UINT8)
    np.ndarray(coordinates.shape, coordinates.dtype, packed)[...] = coordinates
    places = np.ndarray((len(coordinates), 2), np.int32, packed, places_at)
    places[:, 0] = boxes.image
    if boxes.level is not None:
        places[:, 1] = boxes.level
    if span_bytes:
        spans = packed[spans_at:].view(np.int32).reshape(-1, 2)
        after = np.arange(1, len(places) + 1, dtype=np.int32)
        np.maximum.at(spans[:, 0], boxes.image, after[::-1])
        np.maximum.at(spans[:, 1], boxes.image, after)
    return runtime.upload(packed)


@lru_cache(maxsize=512)
def plan_levels(operator: RoiOperator, images: int) -> list[NormaliseParams]:
    """The constant fields of the launch for each group of levels."""
    groups = []
    for first in range(0, len(operator.scales), MAX_SCALES):
        params = NormaliseParams(first_level=first, level_count=len(operator.scales), images=images)
        params.scales = operator.scales[first : first + MAX_SCALES]
        params.level_threshold = operator.level_threshold if isinstance(operator, Align) else 0
        groups.append(params)
    return groups


@lru_cache(maxsize=512)
def plan_launch(numbers: int, geometry: DType, blocks: int, limits: Limits) -> Launch:
    defines = (("NUMBERS", numbers), ("REAL", c_type(geometry)), ("THREADS", THREADS))
    kernel = Kernel("boxes.cu", "normalise_boxes", defines)
    return Launch(kernel, grid_for(blocks, limits), (THREADS, 1, 1))


def _column(array: DeviceArray) -> Column:
    return Column(array.pointer, array.strides[0], type_code(array.dtype))


def conversions(
    job: RoiJob, boxes: DeviceBoxes, dense: BoxList
) -> Iterator[tuple[int, NormaliseParams]]:
    """The number of boxes and the parameters of each launch that normalises them."""
    for template in plan_levels(job.operator, job.shapes[0][0]):
        end_box = 0
        for first_part in range(0, len(boxes.parts), MAX_PARTS):
            params = NormaliseParams.from_buffer_copy(template)
            parts = boxes.parts[first_part : first_part + MAX_PARTS]
            first_box = end_box
            end_box = _describe_parts(params, parts, first_box, boxes.has_image_column)
            if end_box == first_box:
                continue
            params.numbers, params.places, params.spans = dense.numbers, dense.places, dense.spans
            params.box_count = job.box_count
            params.first_part, params.part_count, params.end_box = first_part, len(parts), end_box
            params.has_image_column = boxes.has_image_column
            if boxes.image_index is not None:
                params.image_index = _column(boxes.image_index)
            if boxes.boxes_per_image is not None:
                params.boxes_per_image = _column(boxes.boxes_per_image)
            if boxes.levels is not None:
                params.levels = _column(boxes.levels)
            yield end_box - first_box, params


def _describe_parts(
    params: NormaliseParams, parts: list[DeviceArray], box: int, has_image_column: bool
) -> int:
    """Fill in `params.parts`, whose first box is `box`, and return the box after their last."""
    for offset, part in zip(_PART_OFFSETS, parts, strict=False):
        strides = part.strides
        step = strides[-1]
        pair = strides[1] if len(strides) == 3 else 2 * step
        first = part.pointer + step if has_image_column else part.pointer
        _write_part(params, offset, first, strides[0], pair, step, box, type_code(part.dtype))
        if 0 not in part.shape:
            box += part.shape[0]
    return box
