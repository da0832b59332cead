"""`crop`: one launch makes the frames, and one for every four channels samples the picture."""

import ctypes
from typing import Any

from roikernels._core.backend import RoiJob
from roikernels._core.crop import LEAST_DETERMINANT, MOST_SAMPLES, SAMPLE_SLACK, Cropping
from roikernels._core.device import DeviceArray, DType, Runtime, Shape
from roikernels._core.layout import byte_range
from roikernels._core.types import FLOAT64, UINT8
from roikernels._cuda.boxes.normalise import (
    PLACE_BYTES,
    Boxes,
    NormaliseParams,
    level_groups,
    normalise,
)
from roikernels._cuda.launching import (
    WARP,
    Constant,
    Defines,
    Divisor,
    Plan,
    c_type,
    ceil_div,
    constant,
    divisor,
    offset_type,
    planned,
)
from roikernels._cuda.replay.symbols import largest
from roikernels._cuda.tuning import runtime as runtime_tuning
from roikernels._cuda.tuning import warp as tuning

FRAME_BYTES = 96  # the largest CropFrame
NUMBERS_BYTES = 72  # of a matrix
MOST_CHANNELS = 4  # in a launch
PAIR_BYTES, WORDS_BYTES = 8, 12  # that two pixels may span, and that is then read


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class CropPrepareParams(ctypes.Structure):
    _fields_ = (
        ("given", NormaliseParams),
        *_fields(ctypes.c_void_p, "frames matrix width"),
        *_fields(ctypes.c_double, "sample_slack least_determinant"),
        *_fields(ctypes.c_int32, "rows columns keep_aspect most_samples"),
    )


class CropChannel(ctypes.Structure):
    _fields_ = (("offset", ctypes.c_int64), *_fields(Constant, "fill mean gain"))


class CropSampleParams(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_void_p, "frames picture out"),
        *_fields(ctypes.c_int64, "per_image per_row per_pixel pair_start"),
        *_fields(ctypes.c_int64, "out_per_crop out_per_channel out_per_row out_per_pixel"),
        *_fields(ctypes.c_int64, "tiles first_block"),
        *_fields(Divisor, "tiles_x tiles_y"),
        *_fields(ctypes.c_int32, "height width rows columns replicate pair_bytes"),
        *_fields(ctypes.c_uint32, "left_bytes right_bytes"),
        ("channels", CropChannel * MOST_CHANNELS),
    )


@planned
def plan_prepare(cropping: Cropping) -> Plan:
    (given,), is_matrix = level_groups(cropping), cropping.kind.is_matrix
    if is_matrix:
        given.scales[0] = 0  # so that any finite number is in range
    rule = cropping.keep_aspect, MOST_SAMPLES if cropping.antialias else 1
    limits = SAMPLE_SLACK, LEAST_DETERMINANT
    defines: Defines = {
        "REAL": c_type(FLOAT64 if is_matrix else cropping.real),
        "SUM": c_type(cropping.real),
        "NUMBERS": cropping.kind.numbers,
        "FRAME_BYTES": FRAME_BYTES,
        "THREADS": tuning.PREPARE_THREADS,
    }
    params = CropPrepareParams(given, None, None, None, *limits, *cropping.size, *rule)
    return Plan("warp/crop_prepare.cu", "crop_prepare", defines, params)


def _choose_bytes(params: CropSampleParams, offsets: list[int], per_pixel: int) -> bool:
    """Say where each channel is among the bytes of two pixels, if those are near enough."""
    start, size = min(offsets) + min(per_pixel, 0), max(offsets) - min(offsets) + abs(per_pixel) + 1
    if size <= PAIR_BYTES:
        params.pair_start, params.pair_bytes = start, size
        params.left_bytes, params.right_bytes = (
            sum((offset + step - start) << 4 * n for n, offset in enumerate(offsets))
            for step in (0, per_pixel)
        )
    return size <= PAIR_BYTES


@planned
def plan_sample(
    cropping: Cropping, first: int, source: DType, steps: Shape, has_long_rows: bool, is_wide: bool
) -> Plan:
    """For the channels from `first`. `steps` are the picture's per pixel and per channel."""
    (rows, columns), depth = cropping.size, len(cropping.channels)
    params = CropSampleParams(rows=rows, columns=columns, replicate=cropping.replicate)
    params.out_per_crop = depth * rows * columns
    params.out_per_channel = rows * columns if cropping.channels_first else 1
    params.out_per_pixel = 1 if cropping.channels_first else depth
    params.out_per_row = columns * params.out_per_pixel
    params.tiles_x = divisor(ceil_div(columns, WARP))
    params.tiles_y = divisor(ceil_div(rows, tuning.CROP_RUN))
    offsets = [channel * steps[1] for channel in cropping.channels[first : first + MOST_CHANNELS]]
    for n, offset in enumerate(offsets):
        norms = cropping.fill[first + n], cropping.mean[first + n], cropping.gain[first + n]
        params.channels[n] = CropChannel(offset, *map(constant, norms))
    in_words = source == UINT8 and has_long_rows and _choose_bytes(params, offsets, steps[0])
    resident = (
        tuning.CROP_RESIDENT_THREADS if in_words else tuning.CROP_RESIDENT_THREADS_BY_ELEMENTS
    )
    resident = resident * 4 // max(cropping.real.itemsize, source.itemsize)
    defines: Defines = {
        "SOURCE": c_type(source),
        "TARGET": c_type(cropping.dtype),
        "SUM": c_type(cropping.real),
        "OFFSET": offset_type(is_wide),
        "CHANNELS": len(offsets),
        "BYTE_PIXELS": int(in_words),
        "RUN": tuning.CROP_RUN,
        "THREADS": tuning.CROP_THREADS,
        "RESIDENT_BLOCKS": resident // tuning.CROP_THREADS,
    }
    return Plan("warp/crop_sample.cu", "crop_sample", defines, params)


class Crop:
    """The `CropEngine` protocol."""

    __slots__ = ("runtime",)

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def crop(self, cropping: Cropping, picture: DeviceArray, regions: Any, results: Any) -> None:
        runtime, (out, matrix, used), count = self.runtime, results, results[0].shape[0]
        # The frames, the numbers and the places, in that order.
        memory = runtime.empty((count * (FRAME_BYTES + NUMBERS_BYTES + PLACE_BYTES),), UINT8, (1,))
        numbers = memory.pointer + count * FRAME_BYTES
        fields = {"frames": memory.pointer, "matrix": matrix.pointer, "width": used.pointer}
        job = RoiJob(cropping, regions, None, (picture.shape,), out.shape, cropping.real, False)
        dense = Boxes(numbers, numbers + count * NUMBERS_BYTES)
        normalise(runtime, job, dense, plan_prepare(cropping), fields)

        (_, height, width, _), size = picture.shape, picture.dtype.itemsize
        per_image, per_row, *steps = [
            stride // size * (n > 1)
            for n, stride in zip(picture.shape, picture.strides, strict=True)
        ]
        depth, (rows, columns) = len(cropping.channels), cropping.size
        start, end = byte_range(picture.shape, picture.strides, size)
        most = largest((end - start) // size, count * depth * rows * columns)
        facts = tuple(steps), abs(per_row) >= WORDS_BYTES, most > runtime_tuning.NARROW_OFFSETS
        tiles = count * ceil_div(columns, WARP) * ceil_div(rows, tuning.CROP_RUN)
        fields = {"frames": memory.pointer, "picture": picture.pointer, "tiles": tiles}
        fields.update(per_image=per_image, per_row=per_row, per_pixel=steps[0])
        fields.update(height=height, width=width)
        channel_bytes = (rows * columns if cropping.channels_first else 1) * out.dtype.itemsize
        for first in range(0, depth, MOST_CHANNELS):
            plan = plan_sample(cropping, first, picture.dtype, *facts)
            fields["out"] = out.pointer + first * channel_bytes
            plan.launch_each(runtime, ceil_div(tiles * WARP, plan.block[0]), fields)
