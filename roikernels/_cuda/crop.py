"""This engine runs `crop` with the kernels in kernels_cu/warp/crop_*.cu.

One launch computes each region's frame, which maps the crop's pixels to the picture. Then one
launch for every four channels samples the picture, with a separable kernel for antialiased boxes.
"""

from typing import Any

from roikernels._core.backend import RoiJob
from roikernels._core.crop import ALLOWED_SAMPLES, LEAST_DETERMINANT, SAMPLE_SLACK, Cropping
from roikernels._core.device import DeviceArray, DType, Fields, Runtime, Shape
from roikernels._core.layout import byte_range
from roikernels._core.types import FLOAT64, UINT8
from roikernels._cuda.boxes import MAP_INDEX_BYTES, Boxes, level_groups, normalise
from roikernels._cuda.launching import (
    WARP,
    Defines,
    Plan,
    alignment,
    c_type,
    ceil_div,
    constant,
    divisor,
    offset_type,
    planned,
)
from roikernels._cuda.replay.symbols import largest
from roikernels._cuda.tuning import crop as tuning
from roikernels._cuda.tuning import runtime as gpu
from roikernels._geometry.crops import BOXES, edge_rule

# The workspace holds each region's largest `CropFrame`, and the numbers of a matrix.
FRAME_BYTES, NUMBERS_BYTES = 112, 72
MOST_CHANNELS = 4  # One launch samples this many.
# Two uint8 pixels that span at most 8 bytes are read together, as three aligned 4-byte words.
PAIR_BYTES, WORDS_BYTES = 8, 12


@planned
def plan_prepare(cropping: Cropping) -> Plan:
    """Plan the kernel that turns each region into its frame."""
    (given,), is_matrix = level_groups(cropping), cropping.kind.is_matrix
    if is_matrix:
        given["scales"] = (0,)  # Any finite number is then in range.
    constants: Fields = {"given": given, "keep_aspect": cropping.keep_aspect}
    constants.update(sample_slack=SAMPLE_SLACK, least_determinant=LEAST_DETERMINANT)
    constants.update(antialias=cropping.antialias, allowed_samples=ALLOWED_SAMPLES)
    constants["rows"], constants["columns"] = cropping.size
    defines: Defines = {
        "REAL": c_type(FLOAT64 if is_matrix else cropping.real),
        "SUM": c_type(cropping.real),
        "NUMBERS": cropping.kind.numbers,
        "FRAME_BYTES": FRAME_BYTES,
        "THREADS": tuning.PREPARE_THREADS,
    }
    return Plan("warp/crop_prepare.cu", "crop_prepare", defines, **constants)


def _pair_fields(offsets: list[int], per_pixel: int) -> Fields:
    """Locate each channel among the bytes of two neighbouring pixels, if those lie close enough."""
    start, size = min(offsets) + min(per_pixel, 0), max(offsets) - min(offsets) + abs(per_pixel) + 1
    if size > PAIR_BYTES:
        return {}
    left, right = (
        sum((offset + step - start) << 4 * n for n, offset in enumerate(offsets))
        for step in (0, per_pixel)
    )
    return {"pair_start": start, "pair_bytes": size, "left_bytes": left, "right_bytes": right}


@planned
def plan_sample(
    cropping: Cropping,
    first: int,
    source: DType,
    steps: Shape,
    in_words: bool,
    is_wide: bool,
    team_bits: int,
) -> Plan:
    """Plan the channels from `first` on. `steps` are the picture's pixel and channel strides."""
    (rows, columns), depth = cropping.size, len(cropping.channels)
    per_channel, per_pixel = (rows * columns, 1) if cropping.channels_first else (1, depth)
    constants: Fields = {"rows": rows, "columns": columns, "replicate": cropping.replicate}
    constants["fades"] = edge_rule(cropping, 0)[0]
    constants.update(out_per_crop=depth * rows * columns, out_per_channel=per_channel)
    constants.update(out_per_row=columns * per_pixel, out_per_pixel=per_pixel)
    constants["tiles_x"] = divisor(ceil_div(columns, WARP >> team_bits))
    constants["tiles_y"] = divisor(ceil_div(rows, tuning.RUN))
    own = slice(first, first + MOST_CHANNELS)
    offsets = [channel * steps[1] for channel in cropping.channels[own]]
    norms = [map(constant, each[own]) for each in (cropping.fill, cropping.mean, cropping.gain)]
    constants["channels"] = tuple(zip(offsets, *norms, strict=True))
    defines: Defines = {
        "SOURCE": c_type(source),
        "TARGET": c_type(cropping.dtype),
        "SUM": c_type(cropping.real),
        "OFFSET": offset_type(is_wide),
        "CHANNELS": len(offsets),
        "RUN": tuning.RUN,
        "THREADS": tuning.THREADS,
    }
    if _is_separable(cropping):
        name, resident = "crop_upright", tuning.RESIDENT_THREADS[1]
        constants["team_bits"] = team_bits
        defines["PIXEL_BYTES"] = steps[0] if in_words else 0
        defines["BATCH"] = tuning.BATCH if in_words else tuning.BATCH_BY_ELEMENTS
        defines.update(WINDOW=tuning.WINDOW, TAPS=tuning.TAPS)
    else:
        pair = _pair_fields(offsets, steps[0]) if in_words else {}
        name, resident = "crop_sample", tuning.RESIDENT_THREADS[cropping.antialias + (not pair)]
        constants.update(pair)
        defines.update(BYTE_PIXELS=int(bool(pair)), ANTIALIAS=int(cropping.antialias))
    resident = resident * 4 // max(cropping.real.itemsize, source.itemsize)
    defines["RESIDENT_BLOCKS"] = resident // tuning.THREADS
    return Plan(f"warp/{name}.cu", name, defines, **constants)


def _is_separable(cropping: Cropping) -> bool:
    return cropping.kind is BOXES and cropping.antialias


def _has_words(cropping: Cropping, picture: DeviceArray, *strides: int) -> bool:
    """Return whether the picture is bytes that its kernel can read as aligned words."""
    (per_image, per_row, per_pixel, per_channel), (_, _, width, depth) = strides, picture.shape
    if picture.dtype != UINT8:
        return False
    if not _is_separable(cropping):
        return abs(per_row) >= WORDS_BYTES
    is_dense = per_pixel == depth <= MOST_CHANNELS and per_channel == int(depth > 1)
    return is_dense and alignment(picture.pointer | per_image | per_row | width * depth) >= 4


def _team_bits(cropping: Cropping, bands: int, width: int) -> int:
    """Return the log2 of the lanes that share a column, so that a few large boxes fill the GPU."""
    bits, columns = 0, cropping.size[1]
    while _is_separable(cropping) and 1 << bits < WARP and columns << bits + 1 <= width:
        if bands * ceil_div(columns, WARP >> bits) >= tuning.BUSY_WARPS:
            break
        bits += 1
    return bits


class CropEngine:
    """This crops pictures on one runtime."""

    __slots__ = ("runtime",)

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def crop(self, cropping: Cropping, picture: DeviceArray, regions: Any, results: Any) -> None:
        runtime, (out, matrix, used), count = self.runtime, results, results[0].shape[0]
        # The workspace has the frames, the numbers and the map indices, in that order.
        region_bytes = FRAME_BYTES + NUMBERS_BYTES + MAP_INDEX_BYTES
        memory = runtime.empty((count * region_bytes,), UINT8, (1,))
        numbers = memory.pointer + count * FRAME_BYTES
        fields = {"frames": memory.pointer, "matrix": matrix.pointer, "width": used.pointer}
        fields["sides"] = picture.shape[1] + picture.shape[2]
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
        layout = (
            tuple(steps),
            _has_words(cropping, picture, per_image, per_row, *steps),
            most > gpu.NARROW_OFFSETS,
        )
        bands = count * ceil_div(rows, tuning.RUN)
        team_bits = _team_bits(cropping, bands, width)
        tiles = bands * ceil_div(columns, WARP >> team_bits)
        fields = {"frames": memory.pointer, "picture": picture.pointer, "tiles": tiles}
        fields.update(per_image=per_image, per_row=per_row, per_pixel=steps[0])
        fields.update(height=height, width=width)
        channel_bytes = (rows * columns if cropping.channels_first else 1) * out.dtype.itemsize
        for first in range(0, depth, MOST_CHANNELS):
            plan = plan_sample(cropping, first, picture.dtype, *layout, team_bits)
            fields["out"] = out.pointer + first * channel_bytes
            plan.launch_each(runtime, ceil_div(tiles * WARP, plan.block[0]), fields)
