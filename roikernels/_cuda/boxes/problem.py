"""All that the plan of an RoI kernel may know of a job."""

from typing import Any, NamedTuple

from roikernels._core.backend import RoiJob
from roikernels._core.device import DType
from roikernels._cuda.launching import Defines, c_type, offset_type
from roikernels._cuda.tuning import runtime as tuning


class Problem(NamedTuple):
    """A job without the sizes that vary from step to step."""

    geometry: Any  # a `RoiGeometry` of the engine's kind
    channels: int
    real: DType
    channels_last: bool
    is_wide: bool  # needs 64-bit offsets

    def defines(self, **more: str | int) -> Defines:
        return {
            "REAL": c_type(self.real),
            "CHANNELS_LAST": int(self.channels_last),
            "OFFSET": offset_type(self.is_wide),
            **more,
        }

    def resident_blocks(self, blocks: int) -> int:
        """Those to compile for, given those for float32. Doubles take twice the registers."""
        return max(blocks * 4 // self.real.itemsize, 1)


def problem_of(job: RoiJob) -> Problem:
    geometry, _, offsets, shapes, (count, pooled, rows, columns), real, channels_last = job
    images, channels, _, _ = shapes[0]
    pixels, most = sum([height * width for _, _, height, width in shapes]), tuning.NARROW_OFFSETS
    is_wide = (
        (images or 1) * (channels or 1) * pixels > most
        or count * (pooled or 1) * rows * columns > most
        or (offsets is not None and count * offsets.strides[0] > most * real.itemsize)
    )
    return Problem(geometry, channels, real, channels_last, is_wide)
