"""Puts boxes of any form into the dense form of boxes/boxes.cuh."""

import ctypes
from typing import Any, NamedTuple

from roikernels._core.backend import RoiJob
from roikernels._core.device import DeviceArray, DType, Fields, Runtime
from roikernels._core.geometry import RoiGeometry
from roikernels._core.types import UINT8
from roikernels._cuda.launching import (
    Constant,
    Plan,
    c_type,
    ceil_div,
    planned,
    type_code,
)

# As in the kernels. The parts fill most of the 4 KiB that a kernel's argument may take.
MAX_PARTS = 64
MAX_LEVELS = 8
THREADS = 128
PLACE_BYTES = 8


class Size(ctypes.Structure):
    _fields_ = (("height", ctypes.c_int32), ("width", ctypes.c_int32))


class BoxList(ctypes.Structure):
    _fields_ = (
        ("numbers", ctypes.c_void_p),
        ("places", ctypes.c_void_p),
        *[(name, ctypes.c_int32) for name in ("count", "row_stride", "has_image_column", "images")],
        ("scale", Constant),
    )


class Column(ctypes.Structure):
    _fields_ = (("first", ctypes.c_void_p), ("stride", ctypes.c_int64), ("type", ctypes.c_int32))


class Part(ctypes.Structure):
    _fields_ = (
        ("first", ctypes.c_void_p),
        ("row_stride", ctypes.c_int64),
        ("group_stride", ctypes.c_int64),
        ("number_stride", ctypes.c_int64),
        ("first_box", ctypes.c_int32),
        ("type", ctypes.c_int32),
    )


class NormaliseParams(ctypes.Structure):
    _fields_ = (
        ("numbers", ctypes.c_void_p),
        ("places", ctypes.c_void_p),
        ("images", ctypes.c_int32),
        ("has_image_column", ctypes.c_int32),
        ("first_part", ctypes.c_int32),
        ("part_count", ctypes.c_int32),
        ("end_box", ctypes.c_int32),
        ("image_index", Column),
        ("boxes_per_image", Column),
        ("levels", Column),
        ("scales", ctypes.c_double * MAX_LEVELS),
        ("level_threshold", ctypes.c_double),
        ("first_level", ctypes.c_int32),
        ("level_count", ctypes.c_int32),
        ("parts", Part * MAX_PARTS),
    )


class BoxesParams(ctypes.Structure):
    _fields_ = (("given", NormaliseParams),)


class Boxes(NamedTuple):
    """The values of a `BoxList`."""

    numbers: int
    places: int
    total: int = 0
    row_stride: int = 0
    has_image_column: bool = False
    images: int = 0
    scale: tuple[float, float] = (0, 0)


def level_groups(geometry: RoiGeometry) -> list[NormaliseParams]:
    """The constant fields of the launch for each group of levels."""
    groups = []
    for first in range(0, len(geometry.scales), MAX_LEVELS):
        params = NormaliseParams(first_level=first, level_count=len(geometry.scales))
        params.scales = geometry.scales[first : first + MAX_LEVELS]
        params.level_threshold = geometry.least_coarse_side()
        groups.append(params)
    return groups


@planned
def plan_upright(geometry: RoiGeometry, real: DType) -> list[Plan]:
    defines: Any = {"NUMBERS": geometry.boxes.numbers, "REAL": c_type(real), "THREADS": THREADS}
    return [
        Plan("boxes/normalise.cu", "normalise_boxes", defines, BoxesParams(given))
        for given in level_groups(geometry)
    ]


def upright_boxes(runtime: Runtime, job: RoiJob) -> tuple[Boxes, DeviceArray]:
    """The job's boxes, of which there is at least one, and the memory to keep while they are used.

    The usual form for one level is read in place, which saves a launch.
    """
    boxes: Any = job.boxes
    parts, has_image_column, image_index, boxes_per_image, levels = boxes
    count, real, scales = job.output_shape[0], job.real, job.geometry.scales
    if len(parts) == len(scales) == 1 and image_index is boxes_per_image is levels is None:
        (row, step), first = parts[0].strides, parts[0].pointer
        is_plain = parts[0].dtype == real and step == real.itemsize
        if is_plain and (row | first) % step == 0 and abs(row) < 2**31:
            first += step if has_image_column else 0
            sizes = count, row // step, has_image_column, job.shapes[0][0]
            return Boxes(first, 0, *sizes, (scales[0], scales[0])), parts[0]
    places_at = 4 * count * real.itemsize
    memory = runtime.empty((places_at + count * PLACE_BYTES,), UINT8, (1,))
    dense = Boxes(memory.pointer, memory.pointer + places_at, count)
    for plan in plan_upright(job.geometry, real):
        normalise(runtime, job, dense, plan, {})
    return dense, memory


def normalise(runtime: Runtime, job: RoiJob, dense: Boxes, plan: Plan, fields: Fields) -> None:
    """Launch a kernel that calls `normalise` on its parameter `given`. `fields` are the others."""
    boxes: Any = job.boxes
    given: Fields = {
        "numbers": dense.numbers,
        "places": dense.places,
        "images": job.shapes[0][0],
        "has_image_column": boxes.has_image_column,
    }
    for name in "image_index", "boxes_per_image", "levels":
        if column := getattr(boxes, name):
            given[name] = column.pointer, column.strides[0], type_code(column.dtype)
    box, in_group = 0, 3 if job.geometry.boxes.is_matrix else 2
    for first_part in range(0, len(boxes.parts), MAX_PARTS):
        first_box, parts = box, []
        for part in boxes.parts[first_part : first_part + MAX_PARTS]:
            strides, step = part.strides, part.strides[-1]
            first = part.pointer + step if boxes.has_image_column else part.pointer
            group = strides[1] if len(strides) == 3 else in_group * step
            parts.append((first, strides[0], group, step, box, type_code(part.dtype)))
            box += part.shape[0]
        if box > first_box:
            given.update(first_part=first_part, part_count=len(parts), end_box=box)
            blocks = ceil_div(box - first_box, plan.block[0])
            plan.launch(runtime, blocks, fields | {"given": given | {"parts": tuple(parts)}})
