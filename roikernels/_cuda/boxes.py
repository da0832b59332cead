"""This module holds what the RoI engines share: a job's summary, and its boxes on the GPU."""

from typing import Any, NamedTuple

from roikernels._core.backend import RoiJob
from roikernels._core.device import DeviceArray, DType, Fields, Runtime
from roikernels._core.geometry import RoiGeometry
from roikernels._core.types import UINT8
from roikernels._cuda.launching import (
    Defines,
    Plan,
    c_type,
    ceil_div,
    constant,
    offset_type,
    planned,
    type_code,
)
from roikernels._cuda.tuning import runtime as tuning
from roikernels._geometry.taps import UprightGeometry

# The kernels have the same limits. The parts fill most of the 4 KiB that their argument may take.
MAX_PARTS = 64
MAX_LEVELS = 8
MAP_INDEX_BYTES = 8  # A box's image and level take this much.
THREADS = 128


class Problem(NamedTuple):
    """This holds all that a plan may know of an RoI job, which is no size that varies by step."""

    geometry: Any  # This is a `RoiGeometry` of the engine's kind.
    channels: int
    real: DType
    channels_last: bool
    is_wide: bool  # Some array needs 64-bit offsets.

    def defines(self, **more: str | int) -> Defines:
        """Return the -D options that every RoI kernel reads, with `more`."""
        return {
            "REAL": c_type(self.real),
            "CHANNELS_LAST": int(self.channels_last),
            "OFFSET": offset_type(self.is_wide),
            **more,
        }

    def resident_blocks(self, blocks: int) -> int:
        """Scale the blocks per multiprocessor for float32 to this type's use of registers."""
        return max(blocks * 4 // self.real.itemsize, 1)


def problem_of(job: RoiJob) -> Problem:
    """Summarise a job for its plans."""
    geometry, _, offsets, shapes, (count, pooled, rows, columns), real, channels_last = job
    images, channels, _, _ = shapes[0]
    pixels, most = sum([height * width for _, _, height, width in shapes]), tuning.NARROW_OFFSETS
    is_wide = (
        (images or 1) * (channels or 1) * pixels > most
        or count * (pooled or 1) * rows * columns > most
        or (offsets is not None and count * offsets.strides[0] > most * real.itemsize)
    )
    return Problem(geometry, channels, real, channels_last, is_wide)


class Boxes(NamedTuple):
    """This holds the fields of a `BoxList` (boxes/boxes.cuh), in their order."""

    numbers: int
    map_indices: int
    total: int = 0
    row_stride: int = 0
    has_image_column: bool = False
    images: int = 0
    scale: tuple[float, float] = (0, 0)


def level_groups(geometry: RoiGeometry) -> list[Fields]:
    """Return the constant fields of a `NormaliseParams` for each launch's group of levels."""
    return [
        {
            "scales": geometry.scales[first : first + MAX_LEVELS],
            "level_threshold": geometry.least_coarse_side(),
            "first_level": first,
            "level_count": len(geometry.scales),
        }
        for first in range(0, len(geometry.scales), MAX_LEVELS)
    ]


@planned
def plan_upright(geometry: RoiGeometry, real: DType) -> list[Plan]:
    """Plan the launches that normalise upright boxes, one for each group of levels."""
    defines: Any = {"NUMBERS": geometry.boxes.numbers, "REAL": c_type(real), "THREADS": THREADS}
    return [
        Plan("boxes/normalise.cu", "normalise_boxes", defines, given=given)
        for given in level_groups(geometry)
    ]


def upright_boxes(runtime: Runtime, job: RoiJob) -> tuple[Boxes, DeviceArray]:
    """Return a job's boxes as kernels read them, and the memory to keep alive meanwhile.

    There must be at least one box. The usual form for one level is read in place, which saves a
    launch.
    """
    boxes: Any = job.boxes
    parts, has_image_column, image_index, boxes_per_image, levels = boxes
    count, real, scales = job.output_shape[0], job.real, job.geometry.scales
    if len(parts) == len(scales) == 1 and image_index is boxes_per_image is levels is None:
        (row, step), first = parts[0].strides, parts[0].pointer
        is_readable = parts[0].dtype == real and step == real.itemsize
        if is_readable and (row | first) % step == 0 and abs(row) < 2**31:
            first += step if has_image_column else 0
            sizes = count, row // step, has_image_column, job.shapes[0][0]
            return Boxes(first, 0, *sizes, (scales[0], scales[0])), parts[0]
    indices_at = 4 * count * real.itemsize
    memory = runtime.empty((indices_at + count * MAP_INDEX_BYTES,), UINT8, (1,))
    dense = Boxes(memory.pointer, memory.pointer + indices_at, count)
    for plan in plan_upright(job.geometry, real):
        normalise(runtime, job, dense, plan, {})
    return dense, memory


def normalise(runtime: Runtime, job: RoiJob, dense: Boxes, plan: Plan, fields: Fields) -> None:
    """Launch a kernel that converts the job's boxes, in whatever form they came, to `dense`.

    This fills in the kernel's parameter `given`, and `fields` has its others.
    """
    boxes: Any = job.boxes
    given: Fields = {
        "numbers": dense.numbers,
        "map_indices": dense.map_indices,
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


def launch_count(count: int) -> Fields:
    """Return the fields of a `LaunchCount`, which holds a count and its reciprocal."""
    return {"value": constant(count), "inverse": constant(1 / count)}


def axis_rule(geometry: UprightGeometry) -> Fields:
    """Return the fields of an `AxisRule`, which passes options to geometry/upright.cuh."""
    samples, variant, offset_scale = geometry.axis_rule()
    rule = {"offset_scale": constant(offset_scale), "divisor": launch_count(samples or 1)}
    return rule | {"samples": samples, "variant": variant}
