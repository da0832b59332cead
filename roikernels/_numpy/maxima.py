"""Of tied cells the first must win. `argmax` finds it, but `max` may give either of -0 and +0."""

from roikernels._core.device import HostArray
from roikernels._core.types import is_floating


def may_miss_a_tie(best: HostArray, x: HostArray) -> bool:
    """Whether `best` has a zero and `x` a -0, whose bits are the least signed integer."""
    if not (is_floating(x.dtype) and (best == 0).any()):
        return False
    return bool(x.view(f"i{x.itemsize}").min() == -1 << 8 * x.itemsize - 1)
