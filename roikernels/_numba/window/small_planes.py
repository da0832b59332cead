"""Many small planes leave most lanes idle, so they are pooled with their channels last."""

import math
from collections.abc import Callable

from roikernels._core.device import HostArray, Shape
from roikernels._core.geometry import Window
from roikernels._geometry.windows import is_whole
from roikernels._numba.copying import copy, empty_in_order, in_order

# A small plane has this many cells, or eight times as many if its rows are short.
_SMALL_PLANE, _SHORT_ROW = 64, 8
_LEAST_PLANES = 512  # Fewer planes do not repay the copies.
_LEAST_CHANNELS = 16  # With fewer channels, all images are taken as one.
_PIECE_ELEMENTS, _MOST_PIECES = 2**20, 8  # These keep the copies within the scratch limit.


def suit(window: Window, shape: Shape) -> bool:
    most = _SMALL_PLANE * (_SHORT_ROW if shape[-1] <= _SHORT_ROW else 1)
    are_many_small = math.prod(shape[2:]) <= most and shape[0] * shape[1] >= _LEAST_PLANES
    return are_many_small and not all(map(is_whole, window.axes))


def transposed(
    step: Callable[..., None], source: HostArray, target: HostArray, indices: HostArray | None
) -> None:
    """Run a channels-last `step` on copies of channels-first arrays, and copy its results back."""
    arrays = [source, target] if indices is None else [source, target, indices]
    if source.shape[1] < _LEAST_CHANNELS:
        arrays = [array.reshape(1, -1, *array.shape[2:]) for array in arrays]
    count = min(max(source.size, target.size) // _PIECE_ELEMENTS + 1, _MOST_PIECES)
    axis = int(len(arrays[0]) < count)
    ends = [arrays[0].shape[axis] * n // count for n in range(count + 1)]
    for piece in map(slice, ends, ends[1:]):
        read, *written = (array[:, piece] if axis else array[piece] for array in arrays)
        lent = [empty_in_order(array.shape, array.dtype, True) for array in written]
        step(in_order(read, True), lent[0], None if indices is None else lent[1])
        for pair in zip(lent, written, strict=True):
            copy(*pair)
