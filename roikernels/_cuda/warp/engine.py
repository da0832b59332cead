"""The warp engine: bilinear samples through a rotation or a homography."""

from roikernels._core.backend import RoiJob
from roikernels._core.device import DeviceArray, Fields, Runtime
from roikernels._core.types import FLOAT32, UINT8
from roikernels._cuda.boxes.normalise import PLACE_BYTES, Boxes, normalise
from roikernels._cuda.boxes.problem import problem_of
from roikernels._cuda.boxes.tiling import has_long_sums
from roikernels._cuda.copying import engine as copying
from roikernels._cuda.launching import alignment, ceil_div, divisor
from roikernels._cuda.tuning import warp as tuning
from roikernels._cuda.warp.plans import (
    BOUNDS_BYTES,
    FRAME_BYTES,
    batches_per_box,
    plan_backward,
    plan_forward,
    plan_prepare,
    samples_per_bin,
)

NUMBERS_BYTES = 64  # of the largest box


class WarpEngine:
    """The `RoiEngine` protocol for rotated boxes and quads."""

    __slots__ = ("bins", "boxes", "job", "memory", "problem", "runtime")

    def __init__(self, runtime: Runtime, job: RoiJob) -> None:
        self.runtime, self.job = runtime, job
        count, _, rows, columns = job.output_shape
        self.problem, self.bins = problem_of(job), count * rows * columns
        # The bounds, the frames, the numbers and the places, in that order.
        size = count * (BOUNDS_BYTES + FRAME_BYTES + NUMBERS_BYTES + PLACE_BYTES)
        self.memory = runtime.empty((size,), UINT8, (1,))
        numbers = self.memory.pointer + count * (BOUNDS_BYTES + FRAME_BYTES)
        self.boxes = Boxes(numbers, numbers + count * NUMBERS_BYTES, count)

    def _prepare(self, extras: tuple[DeviceArray, ...] = ()) -> Fields:
        """Make the frames, and any matrices and widths. Returns the fields that tell of them."""
        (_, _, height, width), bounds = self.job.shapes[0], self.memory.pointer
        frames = bounds + self.job.output_shape[0] * BOUNDS_BYTES
        warp = {"boxes": self.boxes, "frames": frames, "height": height, "width": width}
        fields: Fields = {"warp": warp, "frames": frames, "bounds": bounds}
        if extras:
            fields["extras"] = extras[1].pointer, extras[2].pointer
        normalise(self.runtime, self.job, self.boxes, plan_prepare(self.problem), fields)
        return {"warp": warp}

    def forward(
        self, maps: list[DeviceArray], out: DeviceArray, extras: tuple[DeviceArray, ...]
    ) -> None:
        source, problem, bins = maps[0], self.problem, self.bins
        images, channels, height, width = source.shape
        pixels, aligned_to = images * height * width, alignment(source.pointer)
        taps = 4 * samples_per_bin(problem.geometry) ** 2 * bins
        transposed = (
            not problem.channels_last
            and channels >= tuning.CHANNELS_TO_TRANSPOSE
            and taps >= tuning.TAPS_PER_PIXEL_TO_TRANSPOSE * pixels > 0
        )
        # Whole words must not reach past either end of the map.
        in_words = (
            source.dtype == UINT8 and aligned_to >= 8 and pixels * channels % 8 == 0 and width > 1
        )
        plan, block_bins, chunks = plan_forward(
            problem,
            source.dtype,
            out.dtype,
            aligned_to,
            alignment(out.pointer),
            transposed,
            in_words,
        )
        fields, blocks = self._prepare(extras), ceil_div(bins, block_bins)
        if transposed:
            source = copying.reordered(self.runtime, source, True)
        fields.update(map=source.pointer, out=out.pointer, mask=extras[0].pointer if extras else 0)
        fields.update(blocks_per_chunk=divisor(blocks), bins=bins, blocks=blocks * chunks)
        plan.launch(self.runtime, blocks * chunks, fields)

    def backward(
        self, grad: DeviceArray, grad_maps: list[DeviceArray], argmax: DeviceArray | None
    ) -> None:
        target, job, problem = grad_maps[0], self.job, self.problem
        aligned_to, terms = alignment(grad.pointer | target.pointer), batches_per_box(problem[0])
        long_sums = job.real == FLOAT32 and has_long_sums(target.shape, job.output_shape[0], terms)
        plan, tiling = plan_backward(problem, grad.dtype, target.dtype, aligned_to, long_sums)
        fields = self._prepare() | {"grad": grad.pointer, "grad_map": target.pointer}
        tiling.launch(self.runtime, plan, fields, self.boxes, job.shapes, self.memory.pointer)

    def geometry_gradient(
        self, grad: DeviceArray, maps: list[DeviceArray], out: DeviceArray
    ) -> None:
        raise TypeError("rotated boxes and quads have no gradient")
