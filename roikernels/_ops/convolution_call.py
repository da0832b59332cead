"""This module runs a deformable convolution as sampling and matrix products, a tile at a time.

A *tile* is some whole images, or a run of one image's output pixels. Its *columns* have a row for
each of those pixels, with the samples of every tap and channel. `_core/points.py` has the shapes.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from roikernels._core.device import Array, DeviceArray, DType, Shape
from roikernels._core.layout import dense_strides, has_channels_last
from roikernels._core.points import ColumnsJob
from roikernels._core.products import Multiply
from roikernels._core.types import FLOAT64, mean_type, sum_type
from roikernels._inputs import arrays, convolution
from roikernels._ops.call import Call

# A tile takes this much, plus half of the input and output, since each tile has a price. On the CPU
# it wakes the threads and packs the weights, and on a GPU it passes over its images' gradient.
CPU_TILE_BYTES, GPU_TILE_BYTES = 16 * 2**20, 28 * 2**20
MOST_TILE_BYTES = 2**30  # This keeps the numbers of a tile's samples within 32 bits.
_SAMPLE_BYTES = 16  # An engine may take this much for each sample, to locate or sort it.


def _view(array: Any, offset: int, shape: Shape, strides: Shape) -> Any:
    """Return a view of a dense array. The offset and the strides are in bytes."""
    if isinstance(array, DeviceArray):
        given = shape, strides, array.dtype, array.runtime, array.owner
        return DeviceArray(array.pointer + offset, *given)
    if 0 in shape:
        return np.empty(shape, array.dtype)
    return np.ndarray(shape, array.dtype, array.ravel("K"), offset, strides)


def _images(array: Any, first: int, job: ColumnsJob) -> Any:
    """Return a tile's images of a dense array, or None for None."""
    if array is None:
        return None
    return _view(array, first * array.strides[0], (job.images, *array.shape[1:]), array.strides)


def _transposed(matrices: Any) -> Any:
    return matrices.transpose((1, 0) if len(matrices.shape) == 2 else (0, 2, 1))


class ConvolutionCall(Call):
    """This is one checked call. `multiply` replaces the back end's product, if it is given."""

    def __init__(
        self,
        x: Any,
        offsets: Any,
        weight: Any,
        bias: Any,
        mask: Any,
        steps: Any,
        multiply: Multiply | None = None,
    ) -> None:
        x = arrays.read_data(x, "x")
        Call.__init__(self, x, 1, len(x.shape) == 4 and has_channels_last(x.shape, x.strides))
        self.multiply = multiply or self.backend.multiply
        offsets, weight = self.read(offsets, "offsets"), self.read(weight, "weight")
        bias = None if bias is None else self.read(bias, "bias")
        mask = None if mask is None else self.read(mask, "mask")
        self.given = {"x": x, "offsets": offsets, "weight": weight, "bias": bias, "mask": mask}
        self.groups = convolution.count_groups(x.shape, weight.shape)
        grid = convolution.grid_of(x.shape, weight.shape, steps)
        heads = convolution.count_offset_groups(x.shape, grid, offsets.shape, mask)
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape {weight.shape[:1]}, got {bias.shape}")
        (images, channels, height, width), real = x.shape, sum_type(x.dtype)
        self.shape = images, weight.shape[0], *grid.size
        # Only a GPU multiplies half-precision matrices quickly.
        self.dtype = mean_type(x.dtype) if self.runtime else real
        together, pixels = self._tile_size(heads)
        sides = height, width
        self.job = ColumnsJob(together, pixels, 0, sides, heads, channels // heads, grid, real)
        # The pixels of several images are the rows of one matrix only if channels are last.
        self.rows_last = self.channels_last or self.job.images > 1

    def read(self, value: Any, name: str) -> Array:
        array = arrays.read_data(value, name)
        arrays.check_device(array, name, self.runtime)
        return array

    def _tile_size(self, heads: int) -> tuple[int, int]:
        """Return the most images in a tile, and the most pixels of each. Tiles are about equal."""
        x, item, (images, outputs, *size) = self.given["x"].shape, self.dtype.itemsize, self.shape
        samples = x[1] * item * min(self.groups, 2) + _SAMPLE_BYTES * heads
        row = prod(self.given["weight"].shape[2:]) * samples + outputs * item
        pixels, least = prod(size), GPU_TILE_BYTES if self.runtime else CPU_TILE_BYTES
        room = min(least + (prod(x) + prod(self.shape)) * item // 2, MOST_TILE_BYTES)
        if fitting := room // (pixels * row + prod(x[1:]) * item):
            return _evenly(images or 1, fitting), pixels
        return 1, _evenly(pixels, room // row or 1)

    def _tiles(self) -> Iterator[tuple[int, ColumnsJob]]:
        """Yield each tile's first image, and its job."""
        images, pixels, most = self.shape[0], prod(self.shape[2:]), self.job
        for image in range(0, images, most.images):
            for first in range(0, pixels, most.queries):
                own = min(most.images, images - image), min(most.queries, pixels - first)
                yield image, most._replace(images=own[0], queries=own[1], first=first)

    def _prepare(self) -> None:
        """Bring the offsets and the mask into the engine's form, and allocate a tile's columns."""
        self.moves = [
            array if array is None else self.dense(array, mean_type(array.dtype), False)
            for array in (self.given["offsets"], self.given["mask"])
        ]
        size = self.job.images * self.job.queries * prod(self.given["weight"].shape[1:])
        self.columns = self.scratch((size * self.groups,), self.dtype, False)
        self.grouped = self.columns
        if self.groups > 1:
            self.grouped = self.scratch(self.columns.shape, self.dtype, False)

    def _stack(self, array: Any, offset: int, shape: Shape, steps: Shape) -> Any:
        """Return a matrix for each group, or the only one. The offset and steps count elements."""
        item, axes = array.dtype.itemsize, slice(self.groups == 1, None)
        strides = tuple([step * item for step in steps])
        return _view(array, offset * item, (self.groups, *shape)[axes], strides[axes])

    def _matrices(self, array: Any, rows: int, columns: int) -> Any:
        """Return the start of a dense array's memory as a matrix for each group."""
        return self._stack(array, 0, (rows, columns), (rows * columns, columns, 1))

    def _weights(self, array: Any) -> Any:
        """View a channels-last weight or its gradient as (groups, O / groups, T * C / groups)."""
        return self._matrices(array, array.shape[0] // self.groups, prod(array.shape[1:]))

    def _columns(self, job: ColumnsJob) -> Any:
        """Return a tile's columns as (groups, rows, T * C / groups)."""
        width = prod(self.given["weight"].shape[1:])
        return self._matrices(self.grouped, job.images * job.queries, width)

    def _rows(self, array: Any, image: int, job: ColumnsJob) -> Any:
        """Return a tile of the result, or of its gradient, as (groups, rows, O / groups)."""
        outputs, pixels = self.shape[1], prod(self.shape[2:])
        row, column = (outputs, 1) if self.rows_last else (1, pixels)
        shape = job.images * job.queries, outputs // self.groups
        offset = image * outputs * pixels + job.first * row
        return self._stack(array, offset, shape, (shape[1] * column, row, column))

    def _regroup(self, job: ColumnsJob, for_product: bool) -> None:
        """Copy the columns between the engine's order and the product's, which has groups first."""
        if self.groups > 1:
            samples, item = job.images * job.queries * prod(job.grid.kernel), self.dtype.itemsize
            width = self.given["weight"].shape[1]
            shape, run = (self.groups, width, samples), width * item
            views = (
                _view(self.columns, 0, shape, (run, item, self.groups * run)),
                _view(self.grouped, 0, shape, dense_strides(shape, item, True)),
            )
            self.backend.copy(*views[:: 1 if for_product else -1])

    def _sample(self, job: ColumnsJob, value: Array, moves: list[Any]) -> Any:
        """Write a tile's columns, and return them as the product takes them."""
        if job.channels:
            self.backend.points().sample(job, value, moves, self.columns)
            self._regroup(job, True)
        return self._columns(job)

    def _value(self, image: int, job: ColumnsJob) -> Array:
        """Return a tile's images of `x` as the engine reads them."""
        x = self.given["x"]
        own = _images(x, image, job) if self.runtime else x[image : image + job.images]
        return self._converted(own, self.dtype, True)

    def _converted(self, array: Array, dtype: DType, channels_last: bool) -> Array:
        """Return what `dense` does. The CPU is quicker to cast first and transpose afterwards."""
        if not self.runtime and array.dtype != dtype:
            array = self.dense(array, dtype, has_channels_last(array.shape, array.strides))
        return self.dense(array, dtype, channels_last)

    def _store(self, source: Array, target: Array) -> None:
        """Copy a finished channels-first or channels-last array to its place."""
        if source is not target and 0 not in target.shape:
            if not self.runtime:  # As in `_converted`, it casts first.
                order = has_channels_last(source.shape, source.strides)
                source = self.dense(source, target.dtype, order)
            self.backend.copy(source, target)

    def forward(self, out: Any) -> Any:
        """Return the result, in `out` if that is given."""
        dtype, bias = mean_type(self.given["x"].dtype), self.given["bias"]
        if out is None:
            result, target = self.allocate(self.shape, dtype)
        else:
            result, target = self.output(self.shape, dtype, out, self.given.values())
        if 0 in self.shape:
            return arrays.native(result)
        self._prepare()
        is_direct = dtype == self.dtype and self.rows_last == self.channels_last
        sums = target if is_direct else self.scratch(self.shape, self.dtype, self.rows_last)
        weights = self._weights(self._converted(self.given["weight"], self.dtype, True))
        if bias is not None:
            bias = self.dense(bias, self.dtype, False)
            bias = self._matrices(bias, 1, self.shape[1] // self.groups)
        for image, job in self._tiles():
            if not job.first:
                value, moves = self._value(image, job), [_images(a, image, job) for a in self.moves]
            columns, rows = self._sample(job, value, moves), self._rows(sums, image, job)
            self.multiply(columns, _transposed(weights), rows, bias)
        self._store(sums, target)
        if out is not None:
            self.deliver(result, target)
        return arrays.native(result)

    def gradients(self, grad_output: Any, names: list[str]) -> dict[str, Any]:
        """Return the gradients of the named inputs."""
        grad, results = self.read(grad_output, "grad_output"), {}
        if grad.shape != self.shape:
            raise ValueError(f"grad_output must have shape {self.shape}, got {grad.shape}")
        for name in dict.fromkeys(names):
            if (like := self.given[name]) is None:
                raise ValueError(f"wrt names {name}, but no {name} was given")
            order = name == "x" and self.channels_last
            results[name] = self.scratch(like.shape, mean_type(like.dtype), order)
            if 0 in self.shape or not self.job.channels:
                self.zero(results[name])
        if results and 0 not in self.shape:
            self._backward(self._converted(grad, self.dtype, self.rows_last), **results)
        return {name: arrays.native(result) for name, result in results.items()}

    def _backward(
        self,
        grad: Array,
        x: Any = None,
        offsets: Any = None,
        weight: Any = None,
        bias: Any = None,
        mask: Any = None,
    ) -> None:
        """Write each gradient that is not None."""
        self._prepare()
        engine, real = self.backend.points(), self.job.real
        wide = real if self.runtime else FLOAT64  # The CPU's long sums are plain running ones.
        if not self.job.channels:
            x = offsets = weight = mask = None
        needs_slopes = offsets is not None or mask is not None
        if needs_columns := needs_slopes or x is not None:
            weights = self._weights(self._converted(self.given["weight"], self.dtype, True))
        if weight is not None:
            self.zero(weight_sums := self.scratch(weight.shape, real, True))
        if bias is not None:
            self.zero(bias_sums := self.scratch(bias.shape, wide, False))
        for image, job in self._tiles():
            rows = self._rows(grad, image, job)
            if not job.first:
                moves = [_images(array, image, job) for array in self.moves]
                if needs_slopes or weight is not None:
                    value = self._value(image, job)
                if x is not None:
                    sums = own = _images(x, image, job)
                    if x.dtype != wide or not self.channels_last:
                        sums = self.scratch(own.shape, wide, True)
            if bias is not None:
                total = self._matrices(bias_sums, 1, rows.shape[-1])
                self.multiply(None, rows, total, total)
            if weight is not None:
                total = self._weights(weight_sums)
                self.multiply(_transposed(rows), self._sample(job, value, moves), total, total)
            if needs_columns:
                self.multiply(rows, weights, self._columns(job), None)
                self._regroup(job, False)
            if needs_slopes:
                targets = [_images(array, image, job) for array in (offsets, mask)]
                engine.sample_gradients(job, value, moves, self.columns, targets)
            if x is not None:
                engine.spread(job, moves, self.columns, sums)
                if job.first + job.queries == prod(self.shape[2:]):
                    self._store(sums, own)
        if weight is not None:
            self._store(weight_sums, weight)
        if bias is not None:
            self.backend.copy(bias_sums, bias)


def _evenly(count: int, most: int) -> int:
    """Return the least size of a part that cuts `count` into as few parts as `most` does."""
    return -(-count // -(-count // most))
