"""The planes engine: position-sensitive and deformable pooling."""

from typing import Any

from roikernels._core.backend import RoiJob
from roikernels._core.device import DeviceArray, Fields, Runtime
from roikernels._core.layout import dense_strides
from roikernels._core.types import FLOAT32
from roikernels._cuda.boxes.normalise import upright_boxes
from roikernels._cuda.boxes.problem import problem_of
from roikernels._cuda.boxes.tiling import has_long_sums
from roikernels._cuda.copying import engine as copying
from roikernels._cuda.launching import (
    VECTOR_BYTES,
    ceil_div,
    power_of_two_at_most,
)
from roikernels._cuda.planes import plans
from roikernels._cuda.planes.plans import NO_OFFSETS, counts_of
from roikernels._cuda.replay.symbols import largest, smallest
from roikernels._cuda.tuning import planes as tuning
from roikernels._cuda.tuning import runtime as gpu


class PlanesEngine:
    """The `RoiEngine` protocol for operators whose bins each read their own plane."""

    __slots__ = ("boxes", "counts", "job", "memory", "offsets", "planned", "runtime")

    def __init__(self, runtime: Runtime, job: RoiJob) -> None:
        self.runtime, self.job = runtime, job
        self.offsets: DeviceArray | None = job.offsets
        problem = problem_of(job)
        offsets = NO_OFFSETS if job.offsets is None else job.offsets.shape[1:]
        self.counts = counts_of(problem, offsets)
        self.planned = problem, offsets  # the first arguments of every plan
        self.boxes, self.memory = upright_boxes(runtime, job)

    def forward(self, maps: list[DeviceArray], out: DeviceArray, extras: tuple[Any, ...]) -> None:
        x = maps[0]
        images, _, height, width = x.shape
        plane_bytes = height * width * x.dtype.itemsize
        bins = self.job.output_shape[0] * self.counts.bins_per_plane
        is_dense = 0 < images * plane_bytes <= bins * tuning.STAGED_BYTES_PER_BIN
        if is_dense and plane_bytes <= tuning.PLANES_STAGE_BYTES:
            return self._pool_staged(x, out, plane_bytes, bins)
        plan = plans.plan_direct(*self.planned, x.dtype, out.dtype)
        count = self.job.output_shape[0] * self.counts.outputs_per_box
        shift = self._team_shift(count, height // (tuning.ROWS_PER_MEMBER * out.shape[2]))
        fields = self._fields(x=x.pointer, out=out.pointer, count=count, shift=shift)
        plan.launch(self.runtime, ceil_div(count << shift, plan.block[0]), fields)

    def _pool_staged(self, x: DeviceArray, out: DeviceArray, plane_bytes: int, bins: int) -> None:
        runtime, problem, images = self.runtime, self.planned[0], x.shape[0]
        fitting = smallest(tuning.PLANES_STAGE_BYTES // plane_bytes, tuning.MOST_STAGED_PLANES)
        sizes = map(
            power_of_two_at_most, (fitting, bins // (images * tuning.BINS_PER_TURN), images)
        )
        plan, tiling, planes = plans.plan_staged(*self.planned, x.dtype, out.dtype, *sizes)
        if problem.channels_last:  # a block would use an eighth of each sector
            x = copying.reordered(runtime, x, False)
        fields = self._fields(x=x.pointer, out=out.pointer)
        shared_bytes = planes * plane_bytes + VECTOR_BYTES
        if tiling.needs_lists(self.boxes, images):
            tiling.launch(
                runtime, plan, fields, self.boxes, (x.shape,), 0, 0, x.shape[2:], shared_bytes
            )
        else:
            tiling.launch_unlisted(runtime, plan, fields, self.boxes, images, shared_bytes)

    def backward(
        self, grad: DeviceArray, grad_maps: list[DeviceArray], argmax: DeviceArray | None
    ) -> None:
        (self._gather if self.counts.gathers else self._scatter)(grad, grad_maps[0])

    def _gather(self, grad: DeviceArray, grad_x: DeviceArray) -> None:
        runtime, job, target, shape = self.runtime, self.job, grad_x, grad_x.shape
        terms = self.counts.bins_per_plane
        long_sums = job.real == FLOAT32 and has_long_sums(shape, job.output_shape[0], terms)
        plan, tiling = plans.plan_gather(*self.planned, grad.dtype, grad_x.dtype, long_sums)
        if job.channels_last:
            strides = dense_strides(shape, grad_x.dtype.itemsize, False)
            target = runtime.empty(shape, grad_x.dtype, strides)
        fields = self._fields(grad=grad.pointer, grad_x=target.pointer)
        reach = self._largest_offsets()
        tiling.launch(runtime, plan, fields, self.boxes, (shape,), 0, reach.pointer if reach else 0)
        if job.channels_last:
            copying.copy(runtime, target, grad_x)

    def _scatter(self, grad: DeviceArray, grad_x: DeviceArray) -> None:
        images, _, height, width = shape = grad_x.shape
        terms = self.job.output_shape[0] * self.counts.bins_per_plane
        compensated = terms > tuning.PLAIN_SUM_TERMS
        plan, tiling, pixels, shared_per_pixel = plans.plan_scatter(
            *self.planned, grad.dtype, grad_x.dtype, compensated
        )
        widest = largest(tuning.WIDEST_SCATTER_TILE, pixels // height)
        tile_width = ceil_div(width, ceil_div(width, widest))
        tile = ceil_div(height, ceil_div(height, pixels // tile_width)), tile_width
        spare = VECTOR_BYTES // grad_x.dtype.itemsize
        pitch = (ceil_div(tile[0] * tile_width, spare) + 1) * spare
        fields = self._fields(grad=grad.pointer, grad_x=grad_x.pointer, pitch=pitch)
        fields["tile_height"], fields["tile_width"] = tile
        given, shared_bytes = (self.runtime, plan, fields, self.boxes), pitch * shared_per_pixel
        if tile == (height, width) and not tiling.needs_lists(self.boxes, images):
            return tiling.launch_unlisted(*given, images, shared_bytes)
        reach = self._largest_offsets()
        tiling.launch(*given, (shape,), 0, reach.pointer if reach else 0, tile, shared_bytes)

    def geometry_gradient(
        self, grad: DeviceArray, maps: list[DeviceArray], out: DeviceArray
    ) -> None:
        plan, parts = plans.plan_geometry(*self.planned, maps[0].dtype, grad.dtype)
        count = self.job.output_shape[0] * parts
        shift = self._team_shift(count, self.counts.outputs_per_box // parts)
        arrays = {"x": maps[0].pointer, "grad": grad.pointer, "out": out.pointer}
        fields = self._fields(**arrays, count=count, shift=shift, columns=out.shape[1])
        plan.launch(self.runtime, ceil_div(count << shift, plan.block[0]), fields)

    def _fields(self, **more: int) -> Fields:
        _, _, height, width = self.job.shapes[0]
        offsets = self.offsets.pointer if self.offsets else 0
        planes = {"boxes": self.boxes, "offsets": offsets, "height": height, "width": width}
        return {"planes": planes, **more}

    def _team_shift(self, items: int, most: int) -> int:
        """log2 of the threads that share an item, of which `most` could have work."""
        threads = tuning.TEAM_THREADS_PER_MULTIPROCESSOR * gpu.MULTIPROCESSORS
        return (smallest(threads // items, most, tuning.PLANES_THREADS) | 1).bit_length() - 1

    def _largest_offsets(self) -> DeviceArray | None:
        """Each box's, which bounds the tiles that its bins can move to."""
        if self.offsets is None:
            return None
        (count, pairs, rows, columns), dtype = self.offsets.shape, self.offsets.dtype
        found = self.runtime.empty((count,), dtype, (dtype.itemsize,))
        fields = {"offsets": self.offsets.pointer, "largest": found.pointer}
        fields.update(per_box=pairs * rows * columns, box_count=count)
        plans.plan_largest(dtype).launch(self.runtime, count, fields)
        return found
