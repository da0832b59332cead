"""Chooses how a picture is read, and runs the two kernels of a call."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from roikernels._core.crop import MOST_SAMPLES, Cropping
from roikernels._core.device import DType, HostArray, Shape
from roikernels._core.types import BOOL, FLOAT32, FLOAT64, INT64, quietly
from roikernels._geometry.crops import BOXES
from roikernels._numba.crop import frames, sampling, upright
from roikernels._numba.crop.plans import plan_sampling
from roikernels._numba.grids import GRID
from roikernels._numba.simd.memory import flat, memory_of
from roikernels._numba.threads import run_shared


class _Plan(NamedTuple):
    rule: tuple[int, ...]
    kernel: Any
    constants: tuple[Any, ...]
    scratch: Any
    work_per_sample: int


@lru_cache(maxsize=256)
@quietly
def _plan(cropping: Cropping, shape: Shape, strides: Shape, dtype: DType) -> _Plan:
    kind, (rows, columns), depth = cropping.kind, cropping.size, len(cropping.channels)
    is_narrow = cropping.real == FLOAT32 and not kind.is_matrix
    most = MOST_SAMPLES if cropping.antialias else 1
    rule = kind.numbers, int(is_narrow), int(cropping.keep_aspect), most, rows, columns, *shape[:3]
    if not depth or not shape[0]:
        return _Plan(rule, None, (), None, 0)

    norms = np.array([cropping.fill, np.negative(cropping.mean), cropping.gain], cropping.real)
    wanted = cropping.channels, cropping.size, cropping.channels_first, not cropping.replicate
    constants, scratch, work = plan_sampling(shape, strides, dtype, *wanted, norms)
    kernel = upright.sample_upright if kind is BOXES else sampling.sample_warped
    return _Plan(rule, kernel, (*constants, None), scratch, rows * work)


def crop(cropping: Cropping, picture: HostArray, regions: Any, results: Any) -> None:
    plan, (out, *extras) = _plan(cropping, picture.shape, picture.strides, picture.dtype), results
    rows, count = regions.coordinates.astype(FLOAT64), len(out)
    tables = np.empty(frames.SCRATCH + 9 * count), np.empty(GRID * count, INT64)
    _, samples = frames.tabulate(rows, regions.image, plan.rule, *tables, *extras)
    if plan.kernel:
        data = memory_of(picture)
        data = data.view(BOOL) if picture.dtype == BOOL else data
        arguments = data, flat(out), *tables, *plan.constants
        items, work = count * cropping.size[0], samples * plan.work_per_sample
        run_shared(plan.kernel, items, work, *arguments, scratch=plan.scratch)
