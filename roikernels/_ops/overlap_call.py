"""An overlap or a suppression takes these steps around its engine.

`clockwise` is None for upright boxes. A `lenient` call, which is a drop-in's, raises for no value:
non-finite boxes have NaN overlaps and gradients but are all kept, and a NaN score is the highest.
"""

from itertools import product
from typing import Any

import numpy as np

from roikernels._core.device import Array
from roikernels._core.geometry import BoxKind
from roikernels._core.overlap import PairJob, SweepJob
from roikernels._core.types import INT64, is_feature_type
from roikernels._geometry.boxes import ROTATED, UPRIGHT
from roikernels._inputs import arrays, limits, options
from roikernels._inputs import overlaps as inputs
from roikernels._ops.call import Call

PAIR = "boxes", "others"


def read_threshold(value: Any) -> float:
    number = value if type(value) is float else options.finite(value, "iou_threshold")
    if not 0 <= number <= 1:
        raise ValueError(f"iou_threshold must be from 0 to 1, got {options.shown(value)}")
    return number


def read_size(value: Any) -> int | None:
    return None if value is None else options.integer(value, "size", 0, limits.BOXES)


def read_over(value: Any) -> str:
    return options.choice(value, "over", ("union", "first"))


def _start(value: Any, clockwise: bool | None) -> tuple[Call, Array, BoxKind, int | None]:
    """Read the first boxes, and return the call, the boxes, their kind and their `turn`."""
    kind = UPRIGHT if clockwise is None else ROTATED
    boxes = inputs.read_boxes(value, "boxes", kind)
    if is_feature_type(boxes.dtype):
        boxes = arrays.read_data(boxes, "boxes")
    return Call(boxes, 1, False), boxes, kind, None if clockwise is None else 1 if clockwise else -1


def _read_others(value: Any, boxes: Array, kind: BoxKind, paired: bool) -> Array:
    others = inputs.read_boxes(value, "others", kind)
    if paired and boxes.shape[0] != others.shape[0]:
        raise ValueError(
            f"others must have as many rows as boxes to be paired, {boxes.shape[0]}, "
            f"got {others.shape[0]}"
        )
    return others


def measure(
    boxes: Any,
    others: Any,
    paired: Any,
    over: Any,
    clockwise: bool | None,
    lenient: bool = False,
    out: Any = None,
) -> Any:
    """Check the arguments of `box_iou` or `box_iou_rotated`, and return the overlaps."""
    paired, over = options.flag(paired, "paired"), read_over(over)
    call, boxes, kind, turn = _start(boxes, clockwise)
    others = _read_others(others, boxes, kind, paired)
    shape, real = (boxes.shape[0], others.shape[0]), inputs.real_type(boxes, others)
    if out is None:
        result, target = call.allocate(shape[: 2 - paired], real)
    else:
        result, target = call.output(shape[: 2 - paired], real, out, (boxes, others))
    first, bad_rows = inputs.placed_boxes(boxes, "boxes", kind, real, call.runtime, lenient)
    second, bad_columns = inputs.placed_boxes(others, "others", kind, real, call.runtime, lenient)
    if 0 not in shape:
        job = PairJob(turn, real, paired, over == "first")
        call.backend.overlap().overlaps(job, first, second, target)
    if lenient and isinstance(target, np.ndarray):
        for bad, rows in (bad_rows, target), (bad_columns, target.T):
            if bad is not None:
                rows[bad] = np.nan
    if out is not None:
        call.deliver(result, target)
    return arrays.native(result)


def differentiate(
    grad_output: Any,
    boxes: Any,
    others: Any,
    over: Any,
    clockwise: bool,
    wrt: Any,
    lenient: bool = False,
) -> Any:
    """Check the arguments of `box_iou_rotated_backward`, and return the gradients of its pairs."""
    over, names = read_over(over), options.gradient_names(wrt, PAIR)
    call, boxes, kind, turn = _start(boxes, clockwise)
    given = {"boxes": boxes, "others": _read_others(others, boxes, kind, True)}
    grad = inputs.read_column(grad_output, "grad_output", boxes.shape[0])
    grad, real = inputs.placed(grad, "grad_output", call.runtime), inputs.real_type(*given.values())
    results = {name: call.allocate(given[name].shape, real)[0] for name in dict.fromkeys(names)}
    (first, bad_firsts), (second, bad_seconds) = (
        inputs.placed_boxes(given[name], name, kind, real, call.runtime, lenient) for name in PAIR
    )
    if names and boxes.shape[0]:
        job = PairJob(turn, real, True, over == "first")
        outs = results.get("boxes"), results.get("others")
        call.backend.overlap().gradients(job, grad, first, second, outs)
    for bad, result in product((bad_firsts, bad_seconds), results.values()):
        if bad is not None and isinstance(result, np.ndarray):
            result[bad] = np.nan
    gradients = tuple([arrays.native(results[name]) for name in names])
    return gradients if isinstance(wrt, tuple) else gradients[0]


def suppress(
    boxes: Any,
    scores: Any,
    iou_threshold: Any,
    groups: Any,
    size: Any,
    clockwise: bool | None,
    lenient: bool = False,
) -> Any:
    """Check the arguments of `nms` or `nms_rotated`, and return the kept indices."""
    threshold, size = read_threshold(iou_threshold), read_size(size)
    call, boxes, kind, turn = _start(boxes, clockwise)
    runtime, count, real = call.runtime, boxes.shape[0], inputs.real_type(boxes)
    scores = inputs.read_column(scores, "scores", count)
    if groups is not None:
        groups = inputs.placed_groups(inputs.read_column(groups, "groups", count), runtime, lenient)
    boxes, _ = inputs.placed_boxes(boxes, "boxes", kind, real, runtime, lenient)
    scores = inputs.placed_scores(scores, runtime, lenient)
    kept = call.backend.empty((count if size is None else size,), INT64, (INT64.itemsize,))
    if kept.shape[0]:
        job = SweepJob(turn, real, threshold, lenient)
        found = call.backend.overlap().suppress(job, boxes, scores, groups, kept)
        if size is None:
            return runtime.first_rows(kept, found) if runtime else kept[:found].copy()
    return arrays.native(kept)
