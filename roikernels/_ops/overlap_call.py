"""An overlap or a suppression takes these steps around its engine.

`clockwise` is None for upright boxes. A `lenient` call, which is a drop-in's, raises for no value:
non-finite boxes have NaN overlaps but are all kept, and a NaN score is the highest.
"""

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
    others = inputs.read_boxes(others, "others", kind)
    shape, real = (boxes.shape[0], others.shape[0]), inputs.real_type(boxes, others)
    if paired and shape[0] != shape[1]:
        raise ValueError(
            f"others must have as many rows as boxes to be paired, {shape[0]}, got {shape[1]}"
        )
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
