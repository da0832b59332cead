"""The CPU back end turns a job into geometry, and hands that to an engine of NumPy or Numba."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from typing import Any, Generic, TypeVar

import numpy as np

from roikernels._core import products
from roikernels._core.backend import Batch, HostBoxes, RoiEngine, RoiJob
from roikernels._core.crop import CropEngine
from roikernels._core.device import DType, HostArray, Shape
from roikernels._core.geometry import Size, Window
from roikernels._core.overlap import OverlapEngine
from roikernels._core.points import PointsEngine
from roikernels._core.types import BOOL, FLOAT64, LONG_SUM, UINT8, quietly, sum_type
from roikernels._cpu.engines import Batches, Engines, TapLoops, WarpLoops
from roikernels._geometry.crowding import Crowding, in_float64
from roikernels._geometry.deformable import Deformable, MovedBins, boxes_in_runs, frames_of, runs_of
from roikernels._geometry.taps import UprightGeometry
from roikernels._geometry.warps import WarpGeometry
from roikernels._geometry.windows import most_overlap

G = TypeVar("G", bound=UprightGeometry | WarpGeometry)
# A large box is pooled in runs of samples, and a batch of runs has at most this many elements.
_RUN_ELEMENTS = 2**17
# With fewer map elements for each box, float64 sums cost less than a search for crowding.
_ELEMENTS_PER_BOX = 32


def _comparable(x: HostArray) -> HostArray:
    """Return `x` with every True stored as the byte 1. Pillow's is 255, which would win ties."""
    if x.dtype == BOOL and x.view(UINT8).max() > 1:
        return np.not_equal(x.view(UINT8), 0)
    return x


class CpuBackend:
    """This implements `Backend` with the engines of "numpy" or "numba"."""

    def __init__(self, name: str) -> None:
        self.engines, self.reads_views = Engines(name), name == "numba"

    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> HostArray:
        return np.ndarray(shape, dtype, strides=strides if all(shape) else None)

    @quietly
    def copy(self, source: HostArray, target: HostArray) -> None:
        self.engines.copying.copy(source, target)

    def zero(self, target: HostArray) -> None:
        target.fill(0)

    @quietly
    def multiply(self, a: Any, b: HostArray, out: HostArray, addend: Any) -> None:
        products.multiply(np.matmul, np.asarray, a, b, out, addend)

    @contextmanager
    def summing(self, target: HostArray, dtype: DType) -> Iterator[HostArray]:
        """Lend an array of `dtype` to sum in, and round it into `target` once."""
        sums = target if target.dtype == dtype else np.empty_like(target, dtype)
        yield sums
        if sums is not target:
            self.copy(sums, target)

    def roi_engine(self, job: RoiJob) -> RoiEngine[HostArray]:
        return _ENGINES[job.geometry.engine()](self, job)

    def points(self) -> PointsEngine:
        return self.engines.points

    def overlap(self) -> OverlapEngine:
        return self.engines.overlap

    def crop(self) -> CropEngine:
        return self.engines.crop

    def window_forward(
        self,
        window: Window,
        x: HostArray,
        out: HostArray,
        indices: HostArray | None,
        channels_last: bool,
    ) -> None:
        self.engines.window.forward(window, _comparable(x), out, indices, channels_last)

    def window_backward(
        self,
        window: Window,
        grad: HostArray,
        indices: HostArray | None,
        grad_x: HostArray,
        channels_last: bool,
    ) -> None:
        is_long = math.prod(map(most_overlap, window.axes)) > LONG_SUM
        dtype = FLOAT64 if is_long else sum_type(grad_x.dtype)
        self.engines.window.backward(window, grad, indices, grad_x, dtype, channels_last)


class _Engine(Generic[G]):
    """This base class holds what every RoI engine needs to run one job."""

    kind: type[G]

    def __init__(self, backend: CpuBackend, job: RoiJob) -> None:
        assert isinstance(job.boxes, HostBoxes)
        assert isinstance(job.geometry, self.kind)
        self.backend, self.engines, self.job, self.boxes = backend, backend.engines, job, job.boxes
        self.geometry: G = job.geometry

    def sides(self, level: int = 0) -> Size:
        return self.job.shapes[level][2], self.job.shapes[level][3]

    def crowding(self, level: int = 0) -> Crowding:
        return Crowding(self.geometry, self.boxes, level, self.sides(level), self.job.offsets)

    def pool_parts(
        self, loops: TapLoops | WarpLoops, x: HostArray, parts: Iterable[Batch[Any]], out: HostArray
    ) -> None:
        """Pool the boxes that are too large for one batch, by adding up their parts."""
        for box, own in groupby(parts, lambda part: part.box.item()):
            crop = np.empty_like(out[:1], sum_type(out.dtype))
            # Sum in float64, unless the crop is huge.
            dtype = FLOAT64 if crop.size < 2**20 else crop.dtype
            with self.backend.summing(out[box : box + 1], dtype) as sums:
                sums.fill(0)
                for part in own:
                    loops.forward(x, [part._replace(box=np.zeros_like(part.box))], crop)
                    sums += crop

    @quietly
    def backward(self, grad: HostArray, grad_maps: list[Any], argmax: HostArray | None) -> None:
        for level, target in enumerate(grad_maps):
            with self.backend.summing(target, sum_type(target.dtype)) as sums:
                self.spread(grad, sums, level, argmax)

    def spread(self, grad: HostArray, sums: HostArray, level: int, argmax: Any) -> None:
        """Write the gradient of one level's map into `sums`."""
        raise NotImplementedError

    def geometry_gradient(self, grad: HostArray, maps: list[Any], out: HostArray) -> None:
        raise NotImplementedError


class _UprightEngine(_Engine[UprightGeometry]):
    kind = UprightGeometry

    def batches(self, level: int, with_derivatives: bool = False) -> tuple[Batches, Batches]:
        given = self.geometry, self.boxes, level, self.job.shapes[level], with_derivatives
        return self.engines.geometry.tap_batches(*given)


class _SeparableEngine(_UprightEngine):
    def loops(self) -> TapLoops:
        return self.engines.separable

    @quietly
    def forward(self, maps: list[Any], out: HostArray, extras: tuple[Any, ...]) -> None:
        for level, x in enumerate(maps):
            whole, parts = self.batches(level)
            self.loops().forward(x, whole, out)
            if parts:
                self.pool_parts(self.loops(), x, parts, out)

    def spread(self, grad: HostArray, sums: HostArray, level: int, argmax: Any) -> None:
        self.loops().backward(grad, chain(*self.batches(level)), sums, self.crowding(level))

    @quietly
    def geometry_gradient(self, grad: HostArray, maps: list[Any], out: HostArray) -> None:
        out.fill(0)
        for level, x in enumerate(maps):
            self.loops().box_gradient(grad, x, chain(*self.batches(level, True)), out[:, -4:])


class _PlanesEngine(_SeparableEngine):
    def loops(self) -> TapLoops:
        return self.engines.planes


class _BinMaxEngine(_UprightEngine):
    @quietly
    def forward(self, maps: list[Any], out: HostArray | None, extras: tuple[Any, ...]) -> None:
        self.engines.bin_max.forward(_comparable(maps[0]), self.batches(0)[0], out, *extras)

    def spread(self, grad: HostArray, sums: HostArray, level: int, argmax: Any) -> None:
        is_small = sums.size < _ELEMENTS_PER_BOX * len(grad)
        with in_float64(sums, is_small or self.crowding().crowds_pixels()) as grad_x:
            self.engines.bin_max.backward(grad, argmax, grad_x)


class _WarpEngine(_Engine[WarpGeometry]):
    kind = WarpGeometry

    def batches(self) -> tuple[Batches, Batches]:
        return self.engines.geometry.warp_batches(self.geometry, self.boxes, self.job.shapes[0])

    @quietly
    def forward(self, maps: list[Any], out: HostArray, extras: tuple[Any, ...]) -> None:
        whole, parts = self.batches()
        self.engines.warp.forward(maps[0], whole, out, *extras)
        if parts:
            self.pool_parts(self.engines.warp, maps[0], parts, out)

    def spread(self, grad: HostArray, sums: HostArray, level: int, argmax: Any) -> None:
        self.engines.warp.backward(grad, chain(*self.batches()), sums, self.crowding())


class _DeformableEngine(_Engine[Deformable]):
    kind = Deformable

    @quietly
    def __init__(self, backend: CpuBackend, job: RoiJob) -> None:
        super().__init__(backend, job)
        offsets = job.offsets
        if offsets is None:
            offsets = np.zeros((job.output_shape[0], 2, 1, 1), job.real)
        frames = frames_of(self.geometry, self.boxes.coordinates, self.sides(), offsets.shape[2:])
        self.bins = MovedBins(self.geometry, frames, offsets, self.boxes.image)
        self.large = boxes_in_runs(self.bins)

    def runs(self, box: int, crops: HostArray) -> Iterator[tuple[HostArray, MovedBins]]:
        """Yield a large box's runs of samples, each with a copy of its crop."""
        each = crops[box].size + self.bins.offsets[box].size + 32  # The last term is a run's frame.
        for runs in runs_of(self.bins, box, self.sides(), max(_RUN_ELEMENTS // each, 1)):
            yield crops[box : box + 1].repeat(len(runs.image), axis=0), runs

    @quietly
    def forward(self, maps: list[Any], out: HostArray, extras: tuple[Any, ...]) -> None:
        self.engines.deformable.forward(maps[0], self.bins, out)
        for box in self.large:
            sums = np.zeros(out.shape[1:])
            for crops, runs in self.runs(box, out):
                crops = np.empty(crops.shape, self.job.real)
                self.engines.deformable.forward(maps[0], runs, crops)
                sums += crops.sum(axis=0, dtype=FLOAT64)
            out[box] = sums

    def spread(self, grad: HostArray, sums: HostArray, level: int, argmax: Any) -> None:
        batches = chain([(grad, self.bins)], *[self.runs(box, grad) for box in self.large])
        with in_float64(sums, self.crowding().crowds_pixels()) as grad_x:
            self.engines.deformable.backward(batches, grad_x)

    @quietly
    def geometry_gradient(self, grad: HostArray, maps: list[Any], out: HostArray) -> None:
        self.engines.deformable.offset_gradient(grad, maps[0], self.bins, out)
        for box in self.large:
            sums = np.zeros(out.shape[1:])
            for grads, runs in self.runs(box, grad):
                terms = np.empty_like(runs.offsets)
                self.engines.deformable.offset_gradient(grads, maps[0], runs, terms)
                sums += terms.sum(axis=0, dtype=FLOAT64)
            out[box] = sums


_ENGINES: dict[str, Callable[[CpuBackend, RoiJob], RoiEngine[HostArray]]] = {
    "separable": _SeparableEngine,
    "planes": _PlanesEngine,
    "deformable": _DeformableEngine,
    "warp": _WarpEngine,
    "bin_max": _BinMaxEngine,
}
