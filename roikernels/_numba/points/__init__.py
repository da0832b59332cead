"""This engine shares the two kernels of deformable attention among the threads."""

from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.points import PointGradients, PointsJob
from roikernels._core.types import FLOAT32, INT32, UINT8
from roikernels._numba import threads
from roikernels._numba.points.backward import Scratch, spread_heads
from roikernels._numba.points.forward import sum_queries
from roikernels._numba.points.taps import LANES, NUMBERS, PIXELS, Levels, levels_of
from roikernels._numba.simd.memory import flat, workspace
from roikernels._numba.simd.vectors import Lanes, lanes_of

_SPARE_BYTES = 2**24  # Scratch may exceed the size of the heads themselves by this much.


def _constants(job: PointsJob) -> tuple[tuple[int, ...], Levels, Lanes, Lanes]:
    """Return the kernels' sizes, levels and vector types. Wide vectors must divide the channels."""
    widths = (32, 16) if job.real == FLOAT32 else ()
    lanes = next((n for n in widths if job.channels % n == 0), LANES)
    shape = job.pixels, job.heads, job.channels, job.queries, sum(job.points)
    levels = levels_of(job)
    return shape, levels, lanes_of(job.real, LANES), lanes_of(job.real, lanes)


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
        return (Scratch._make([*slabs, np.empty(PIXELS, INT32), *np.empty((2, summed), UINT8)]),)

    spare = _SPARE_BYTES // ((kept + 2 * summed) * row * job.real.itemsize)
    threads.run_shared(
        spread_heads,
        heads * len(bands),
        work,
        *arguments,
        bands,
        *_constants(job),
        scratch=scratch,
        most_threads=heads + spare,
    )
