"""This kernel compiles the shared formulas for the gradient of paired rotated overlaps."""

import sys

from roikernels._core.device import HostArray
from roikernels._geometry.overlaps import (
    clip_to_strip,
    edge_inside,
    relative_pose,
    rotated_gradient,
)
from roikernels._numba.jit import inline, kernel
from roikernels._numba.overlap.records import LANES, RUN, run_at
from roikernels._numba.simd import vectors
from roikernels._numba.simd.memory import load, store
from roikernels._numba.simd.vectors import Lanes, zeros

# With these names, this module serves the formulas as their array library.
abs, where = vectors.magnitude, vectors.where
minimum, maximum = vectors.at_most, vectors.at_least
_XP = sys.modules[__name__]
for _formula in relative_pose, clip_to_strip, edge_inside, rotated_gradient:
    inline(_formula)


@kernel
def write_gradient(
    start: int,
    stop: int,
    own: HostArray,
    other: HostArray,
    overlaps: HostArray,
    grad: HostArray,
    turn: float,
    over_first: bool,
    is_first: bool,
    out: HostArray,
    lanes: Lanes,
) -> None:
    """Write the gradient of runs of the boxes in the table `own`, as five rows of whole runs."""
    zero = zeros(lanes)
    for run in range(start, stop):
        a, b, at = run_at(own, run * RUN, zero), run_at(other, run * RUN, zero), run * LANES
        slopes = rotated_gradient(_XP, a, b, load(overlaps, at, zero), over_first, is_first)
        for number in range(5):
            factor = load(grad, at, zero) * (turn if number == 4 else 1.0)
            store(out, number * len(grad) + at, slopes[number] * factor)
