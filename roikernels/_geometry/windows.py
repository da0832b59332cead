"""These functions say where windows lie along one axis.

They take one index or an array of them, so that Numba can compile `sliding_taps` as it is.
"""

from typing import Any

import numpy as np

from roikernels._core.geometry import WindowAxis


def taps_on_input(axis: WindowAxis, window: Any) -> tuple[Any, Any]:
    """Return a window's first input cell and its number of cells, which are `dilation` apart."""
    if axis.kernel == 0:
        first = window * axis.length // axis.outputs
        return first, ((window + 1) * axis.length + axis.outputs - 1) // axis.outputs - first
    return sliding_taps(axis, window)


def sliding_taps(axis: WindowAxis, window: Any) -> tuple[Any, Any]:
    """Return what `taps_on_input` does, for windows that are not adaptive."""
    first = window * axis.stride - axis.before
    stop = np.minimum(first + axis.kernel * axis.dilation, axis.length)
    if axis.dilation == 1:
        first = np.maximum(first, 0)
        return first, stop - first
    first = np.maximum(first, first % axis.dilation)
    return first, (stop - first + axis.dilation - 1) // axis.dilation


def windows_over(axis: WindowAxis, cell: Any) -> tuple[Any, Any]:
    """Return the first window whose extent covers an input cell, and how many do."""
    if axis.kernel == 0:
        first = cell * axis.outputs // axis.length
        return first, ((cell + 1) * axis.outputs + axis.length - 1) // axis.length - first
    reach = cell + axis.before
    first = np.maximum((reach - (axis.kernel - 1) * axis.dilation - 1) // axis.stride + 1, 0)
    return first, np.maximum(np.minimum(reach // axis.stride + 1, axis.outputs) - first, 0)


def divisors(axis: WindowAxis, count_padding: bool, window: Any) -> Any:
    """Return this axis's factor of the number that a window's sum is divided by."""
    if count_padding and axis.kernel:
        axis = axis._replace(length=axis.length + axis.before + axis.after, before=0)
    return taps_on_input(axis, window)[1]


def is_whole(axis: WindowAxis) -> bool:
    """Say whether one window covers exactly the whole axis."""
    return (axis.kernel, axis.before, axis.after) == (axis.length, 0, 0) and axis.dilation == 1


def most_taps(axis: WindowAxis) -> int:
    """Return a bound on the input cells in one window."""
    return min(axis.kernel or axis.length // axis.outputs + 2, axis.length)


def most_overlap(axis: WindowAxis) -> int:
    """Return a bound on the windows that share one cell."""
    if axis.kernel == 0:
        return axis.outputs // axis.length + 2
    return min(axis.kernel if axis.dilation > 1 else -(-axis.kernel // axis.stride), axis.outputs)
