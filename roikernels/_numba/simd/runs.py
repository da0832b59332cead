"""Vectors over a run of elements: how wide to make them, and filling the run."""

from roikernels._core.device import DType, HostArray
from roikernels._numba.jit import inline
from roikernels._numba.simd.memory import store
from roikernels._numba.simd.vectors import Lanes, Vector, lanes_of, width


def lanes_for(dtype: DType, channels: int) -> Lanes:
    """Four AVX registers' worth hides the cost of walking the taps; fewer channels take less.

    Every width is a kernel to compile, so the rare 64-bit types have only one.
    """
    if dtype.itemsize == 8:
        return lanes_of(dtype, 8)
    return lanes_of(dtype, 4 if channels <= 4 else 8 if channels <= 16 else 32)


@inline
def clear(data: HostArray, start: int, stop: int, zero: Vector) -> None:
    for at in range(start, stop, width(zero)):
        store(data, at, zero, stop - at)
