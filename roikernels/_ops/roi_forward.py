"""The forward call of an RoI operator. On the CPU a small one that recurs is played from a tape."""

from collections.abc import Callable
from typing import Any

import numpy as np

from roikernels._core.device import HostArray
from roikernels._core.geometry import RoiGeometry
from roikernels._core.layout import channels_to_front
from roikernels._core.types import FLOAT64
from roikernels._inputs.arrays import read_array
from roikernels._inputs.box_forms import Regions
from roikernels._inputs.boxes import joined_rows
from roikernels._ops.backends import cpu
from roikernels._ops.record import Operator
from roikernels._ops.replay import host_history, layout_of_new
from roikernels._ops.roi_call import RoiCall

_PLAIN_TYPES = {np.dtype(code) for code in "efdbBhHiIlLqQ"}
_SMALL_BYTES = 2**22  # of a result. A larger call takes far longer than its planning


def pool(
    operator: Operator,
    geometry: RoiGeometry,
    x: Any,
    regions: Regions,
    channel_axis: Any,
    out: Any = None,
) -> Any:
    is_plain = type(x) is np.ndarray and out is None and type(channel_axis) is int
    parts, history = _plain_parts(regions) if is_plain else None, None
    if parts:
        form = parts is regions.boxes, *[part.shape for part in parts]
        history = host_history(x, operator, geometry, channel_axis, regions.quiet, *form)
    if history and history.repeat and (results := history.repeat(x, parts)) is not None:
        return results
    # Recording takes ten calls' time, so it is tried ever more rarely.
    is_due = history and (misses := next(history.misses)) > 1 and not misses & (misses - 1)
    backend: Any = is_due and cpu()
    if not (history and backend and (tape := backend.tape(geometry, x.dtype, history.tape))):
        return RoiCall(operator, geometry, x, regions, channel_axis).results(out)
    with tape.recording():
        call = RoiCall(operator, geometry, x, regions, channel_axis)
        results = call.results(None)
    output, *extras = results if operator.extras else [results]
    if call.rows is None or not 0 < output.nbytes <= _SMALL_BYTES:
        return results
    # Copied first, since any thread that plays the tape writes over the extras.
    own = operator.results(output, *map(_copy, extras)) if extras else output
    if play := tape.player(call.maps[0], call.rows, call.target):
        history.tape, history.repeat = tape, _repeater(operator, call.channel_axis, play, results)
    return own


def _copy(array: HostArray) -> HostArray:
    """With the same strides, even along an axis of one element."""
    copy: HostArray = np.ndarray(*layout_of_new(array))
    copy[...] = array
    return copy


def _plain_parts(regions: Regions) -> list[HostArray] | None:
    """The boxes, if they are all the regions, and in a form that their shapes alone tell."""
    boxes, image_index, boxes_per_image, offsets, levels, _ = regions
    if not (image_index is boxes_per_image is offsets is levels is None):
        return None
    parts = boxes if type(boxes) is list else [boxes]
    if parts and type(parts[0]) is list and parts[0] and type(parts[0][0]) in (int, float):
        parts = [read_array(boxes, "boxes")]
    elif parts is boxes and parts and getattr(parts[0], "shape", ())[1:] == (2,):
        return None  # single quads
    for part in parts:
        if type(part) is not np.ndarray or part.ndim < 2 or part.dtype not in _PLAIN_TYPES:
            return None
    return parts


def _repeater(
    operator: Operator, channel_axis: int, play: Callable[..., bool], results: Any
) -> Callable[[HostArray, list[HostArray]], Any]:
    """The tape goes on writing the extras of `results`."""
    output, *extras = results if operator.extras else [results]
    layout = layout_of_new(output)
    idle, front = [play], channel_axis == -1 and channels_to_front(4)

    def repeat(x: HostArray, parts: list[HostArray]) -> Any:
        try:
            play = idle.pop()
        except IndexError:  # another thread has it
            return None
        result: Any = np.ndarray(*layout)
        rows = joined_rows(parts, FLOAT64)
        if not (
            play(x.transpose(front), rows, result.transpose(front))
            if front
            else play(x, rows, result)
        ):
            result = None
        elif extras:
            result = operator.results(result, *map(_copy, extras))
        idle.append(play)
        return result

    return repeat
