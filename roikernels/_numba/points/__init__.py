"""This engine shares the kernels of deformable attention and convolution among the threads."""

from itertools import accumulate, pairwise
from math import prod
from typing import Any, cast

import numpy as np

from roikernels._core.device import DType, HostArray
from roikernels._core.points import ColumnsJob, PointGradients, PointsJob
from roikernels._core.types import FLOAT32, FLOAT64, INT32, UINT8
from roikernels._numba import threads
from roikernels._numba.points.backward import Scratch, spread_heads
from roikernels._numba.points.columns import RUN, Sizes, visit_samples
from roikernels._numba.points.forward import sum_queries
from roikernels._numba.points.taps import LANES, NUMBERS, PIXELS, Levels, levels_of
from roikernels._numba.simd.memory import flat, workspace
from roikernels._numba.simd.vectors import Lanes, lanes_of

_SPARSE = 5  # With this many pixels for each point, staging all of them would be most of the work.
_SPARE_BYTES = 2**24  # Scratch may exceed the size of the heads themselves by this much.


def _lanes(real: DType, channels: int) -> Lanes:
    """Return the vector type for a head's channels. A wide one must divide them."""
    widths = (32, 16) if real == FLOAT32 else ()
    return lanes_of(real, next((n for n in widths if channels % n == 0), LANES))


def _constants(job: PointsJob) -> tuple[tuple[int, ...], Levels, Lanes, Lanes]:
    """Return the kernels' sizes, levels and vector types."""
    shape = job.pixels, job.heads, job.channels, job.queries, sum(job.points)
    levels = levels_of(job)
    return shape, levels, lanes_of(job.real, LANES), _lanes(job.real, job.channels)


def _work(job: PointsJob) -> int:
    return job.images * job.queries * job.heads * sum(job.points) * 4 * max(job.channels, 16)


def forward(
    job: PointsJob, value: HostArray, locations: HostArray, weights: HostArray, out: HostArray
) -> None:
    groups = job.heads * -(-sum(job.points) // LANES)

    def scratch() -> tuple[Any, ...]:
        return np.empty(groups * PIXELS, INT32), np.empty(groups * NUMBERS, job.real)

    arguments = *map(flat, (value, locations, weights, out)), *_constants(job)
    threads.run_shared(
        sum_queries, job.images * job.queries, _work(job), *arguments, scratch=scratch
    )


def _bands(job: PointsJob, by_level: bool) -> HostArray:
    """Return (bands, 4): each band's first point and first pixel, and where both end."""
    areas = np.prod(np.array(job.shapes), axis=1).tolist()
    edges = list(zip(accumulate(job.points, initial=0), accumulate(areas, initial=0), strict=True))
    return np.array([a + b for a, b in pairwise(edges if by_level else [edges[0], edges[-1]])])


def backward(
    job: PointsJob,
    grad: HostArray,
    value: HostArray | None,
    locations: HostArray,
    weights: HostArray,
    gradients: PointGradients,
) -> None:
    heads, work = job.images * job.heads, 2 * _work(job) + job.pixels * grad[:, 0].size
    # A pixel's terms come in the same order, whether or not the levels are apart.
    bands = _bands(job, 2 * threads.threads_for(work) > heads + 2)
    pixels, row = int((bands[:, 3] - bands[:, 1]).max()), job.channels
    kept, summed = (pixels * (given is not None) for given in (value, gradients.value))
    is_sparse = job.queries * sum(job.points) * _SPARSE < job.pixels
    if is_sparse and gradients.value is not None:
        gradients.value.fill(0)
    arrays = [grad, value, locations, weights, *gradients]
    # What is absent is empty, and not None, so that one compiled kernel serves every `wrt`.
    likes = [grad, gradients.value if value is None else value, locations, weights]
    likes += likes[1:]
    arguments = [
        flat(like[:0] if array is None else array)
        for array, like in zip(arrays, cast(list[HostArray], likes), strict=True)
    ]

    def scratch() -> tuple[Any, ...]:
        sizes = row, kept * row, summed * row, summed * row, 4 * LANES * LANES, NUMBERS
        slabs: list[Any] = [workspace(size + LANES, job.real) for size in sizes]
        return (Scratch._make([*slabs, np.empty(PIXELS, INT32), *np.empty((3, pixels), UINT8)]),)

    spare = _SPARE_BYTES // ((kept + 2 * summed) * row * job.real.itemsize)
    threads.run_shared(
        spread_heads,
        heads * len(bands),
        work,
        *arguments,
        bands,
        is_sparse,
        *_constants(job),
        scratch=scratch,
        most_threads=heads + spare,
    )


def _visit(
    job: ColumnsJob,
    value: HostArray,
    moves: list[Any],
    columns: HostArray,
    gradients: Any,
    adds: bool | None,
) -> None:
    """Run `visit_samples` on a tile."""
    row, lanes = job.heads * job.channels, _lanes(job.real, job.channels)
    work = job.images * job.queries * prod(job.grid.kernel) * job.heads * 4 * max(job.channels, 16)
    run, slices = RUN, 1
    if adds:  # Every slice locates its samples again, so there is only one for each thread.
        lanes = lanes_of(FLOAT64, min(len(lanes), 16))
        run, slices = (
            job.queries,
            min(-(-threads.threads_for(work) // job.images), -(-row // len(lanes))),
        )
    items = job.images * -(-job.queries // run) * slices
    sizes = Sizes(
        *job.sides,
        job.heads,
        job.channels,
        job.queries,
        job.first,
        prod(job.grid.size),
        run,
        slices,
    )
    positions = map(tuple, job.grid.positions(job.first, job.queries + LANES, job.real))

    def scratch() -> tuple[Any, ...]:
        return (
            np.empty(PIXELS, INT32),
            np.empty(NUMBERS, job.real),
            np.zeros(PIXELS * LANES, job.real),
        )

    arguments = flat(value), *_flat_pair(moves, moves), flat(columns), gradients, adds, *positions
    constants = sizes, lanes_of(job.real, LANES), lanes, (0,) * (job.channels == len(lanes))
    threads.run_shared(visit_samples, items, work, *arguments, *constants, scratch=scratch)


def _flat_pair(pair: list[Any], moves: list[Any]) -> tuple[HostArray, ...]:
    """Flatten the offsets and the mask, or their gradients. An absent one becomes empty."""
    likes = moves[0], moves[0] if moves[1] is None else moves[1]
    return tuple([flat(like[:0] if a is None else a) for a, like in zip(pair, likes, strict=True)])


def sample(job: ColumnsJob, value: HostArray, moves: list[Any], columns: HostArray) -> None:
    _visit(job, value, moves, columns, None, None)


def sample_gradients(
    job: ColumnsJob, value: HostArray, moves: list[Any], grad: HostArray, gradients: list[Any]
) -> None:
    _visit(job, value, moves, grad, _flat_pair(gradients, moves), None)


def spread(job: ColumnsJob, moves: list[Any], grad: HostArray, sums: HostArray) -> None:
    if not job.first:
        sums.fill(0)
    _visit(job, sums, moves, grad, None, True)
