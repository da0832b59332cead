"""What launch plans assume of the GPU. Tests swap `current` so that tiny inputs reach seams."""

from typing import NamedTuple


class Limits(NamedTuple):
    """An argument of every launch plan."""

    # Blocks per launch. Kernels stride over any more work.
    max_grid: int = 2**20
    # The largest element count that 32-bit offsets serve. Half their range leaves room for an
    # offset to step past the end by a whole grid.
    narrow_offsets: int = 2**30
    small_tiles: bool = False
    # An H100's. Plans fix the order of sums, so they do not ask the device.
    multiprocessors: int = 132


current = Limits()
