"""The warp forward for a few channels, by the kernel of `crop`, whose lanes hold a row's bins."""

from functools import lru_cache
from typing import Any

import numpy as np

from roikernels._core.device import DType, HostArray, Shape
from roikernels._core.geometry import Size
from roikernels._core.layout import as_given
from roikernels._core.types import LONG_SUM, sum_type
from roikernels._numba.boxes.slabs import Summary
from roikernels._numba.crop.sampling import Bins, plan_sampling, sample_warped
from roikernels._numba.grids import Grids
from roikernels._numba.simd.memory import flat, memory_of
from roikernels._numba.threads import run_shared

_MOST_CHANNELS, _LEAST_COLUMNS = 4, 3


def suits(out: HostArray, summary: Summary) -> bool:
    _, channels, _, columns = out.shape
    is_full = channels <= _MOST_CHANNELS and columns >= _LEAST_COLUMNS
    return not channels or (is_full and summary.longest <= LONG_SUM)


@lru_cache(maxsize=64)
def _plan(shape: Shape, strides: Shape, dtype: DType, size: Size, channels_first: bool) -> Any:
    picture = as_given(shape, -1), as_given(strides, -1), dtype
    norms = np.repeat([[0], [0], [1]], shape[1], axis=1).astype(sum_type(dtype))
    return plan_sampling(*picture, range(shape[1]), size, channels_first, False, norms)


def forward(x: HostArray, grids: Grids, out: HostArray, summary: Summary) -> None:
    size = out.shape[2:]
    constants, scratch, work = _plan(x.shape, x.strides, x.dtype, size, out.flags.c_contiguous)
    given = memory_of(x), flat(out), grids.matrix, grids.grid, grids.margin, *constants
    bins, rows = Bins(grids.box, grids.mask), len(grids.box) * size[0]
    run_shared(sample_warped, rows, summary.reads / 4 * work, *given, bins, scratch=scratch)
