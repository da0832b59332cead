"""These operators measure how boxes overlap, and suppress those that overlap too much."""

from functools import partial
from typing import Any

import numpy as np

from roikernels._inputs import options
from roikernels._ops.overlap_call import PAIR, differentiate, measure, suppress
from roikernels._ops.record import ArrayOperator
from roikernels._ops.replay import replayed


def _sample_boxes(random: Any, count: int, numbers: int) -> Any:
    boxes = random.uniform(1, 20, (count, numbers)).astype(np.float32)
    boxes[:, 2:4] += boxes[:, :2] * (numbers == 4)
    boxes[:, 4:] /= 4  # This makes any angle less than a turn.
    return boxes


def _sample_table(random: Any) -> dict[str, Any]:
    return {"boxes": _sample_boxes(random, 7, 4), "others": _sample_boxes(random, 5, 4)}


def _sample_pairs(random: Any) -> dict[str, Any]:
    return {**{name: _sample_boxes(random, 20, 5) for name in PAIR}, "paired": True}


def _sample_candidates(numbers: int, random: Any) -> dict[str, Any]:
    return {
        "boxes": _sample_boxes(random, 40, numbers),
        "scores": random.random(40, np.float32),
        "iou_threshold": 0.3,
        "groups": random.integers(0, 2, 40),
        "size": 36,
    }


_CANDIDATES = "boxes", "scores", "groups"
BOX_IOU = ArrayOperator("box_iou", PAIR, _sample_table)
BOX_IOU_ROTATED = ArrayOperator(
    "box_iou_rotated", PAIR, _sample_pairs, PAIR, gradient_flag="paired"
)
NMS = ArrayOperator("nms", _CANDIDATES, partial(_sample_candidates, 4))
NMS_ROTATED = ArrayOperator("nms_rotated", _CANDIDATES, partial(_sample_candidates, 5))
RECORDS = (BOX_IOU, BOX_IOU_ROTATED, NMS, NMS_ROTATED)


@replayed
def box_iou(
    boxes: Any, others: Any, *, paired: bool = False, over: str = "union", out: Any = None
) -> Any:
    """Divide the area that two upright boxes share by that of their union.

    A box without positive sides overlaps nothing. In host memory a reversed box warns and a
    non-finite one raises. On a GPU that has NaN overlaps. There is no backward.

    Parameters
    ----------
    boxes : array or list
        (K, 4) as x1, y1, x2, y2. Its device decides where the call runs.
    others : array or list
        (K2, 4), on that device or in host memory.
    paired : bool
        Compare each box only with the same row of `others`.
    over : {"union", "first"}
        With "first" the divisor is the area of the box from `boxes`.
    out : array, optional
        A dense array of the result's shape, type and device, to write into.

    Returns
    -------
    array
        (K, K2), or (K,) if `paired`, from 0 to 1. It is float64 if either set is, else float32.

    Examples
    --------
    >>> import roikernels as rk
    >>> rk.box_iou([[0, 0, 4, 4]], [[0, 0, 4, 2], [2, 2, 4, 4], [4, 0, 6, 4]])
    array([[0.5 , 0.25, 0.  ]], dtype=float32)
    """
    return measure(boxes, others, paired, over, None, False, out)


@replayed
def box_iou_rotated(
    boxes: Any,
    others: Any,
    *,
    paired: bool = False,
    over: str = "union",
    clockwise: bool = False,
    out: Any = None,
) -> Any:
    """Divide the area that two rotated boxes share by that of their union.

    Parameters
    ----------
    boxes, others : array or list
        (K, 5) and (K2, 5) as cx, cy, width, height and an angle in radians.
    clockwise : bool
        Whether a positive angle turns a box clockwise on the screen, where y points down.
    paired, over, out
        As in `box_iou`.

    Returns
    -------
    array
        As in `box_iou`.

    Examples
    --------
    >>> import numpy as np, roikernels as rk
    >>> rk.box_iou_rotated([[0, 0, 4, 2, 0.0]], [[0, 0, 4, 2, np.pi / 2]]).round(6)
    array([[0.333333]])
    """
    return measure(boxes, others, paired, over, options.flag(clockwise, "clockwise"), False, out)


@replayed
def box_iou_rotated_backward(
    grad_output: Any,
    boxes: Any,
    others: Any,
    *,
    paired: bool = False,
    over: str = "union",
    clockwise: bool = False,
    wrt: str | tuple[str, ...] = "boxes",
) -> Any:
    """Compute the gradients of `boxes` and `others` in `box_iou_rotated`, which must be `paired`.

    `grad_output` is the (K,) gradient of the overlaps. `wrt` is "boxes", "others" or a tuple of
    them, and each gradient is (K, 5) in the overlaps' type. It is 0 for boxes that share no area,
    and for equal boxes over their union. Where edges coincide, each entry is between the two
    one-sided derivatives. The other parameters are those of `box_iou_rotated`.

    Examples
    --------
    >>> import roikernels as rk
    >>> box, target = [[0, 0, 4, 2, 0.0]], [[1, 0, 4, 4, 0.0]]
    >>> rk.box_iou_rotated_backward([81], box, target, paired=True, clockwise=True).round(6)
    array([[12.,  0.,  3., 12.,  0.]])
    """
    if not options.flag(paired, "paired"):
        raise ValueError(
            "paired must be True, since a table of overlaps has no backward: pick the pairs that "
            "the loss needs, as boxes[i] and others[j]"
        )
    clockwise = options.flag(clockwise, "clockwise")
    return differentiate(grad_output, boxes, others, over, clockwise, wrt)


@replayed
def nms(
    boxes: Any, scores: Any, iou_threshold: float, *, groups: Any = None, size: int | None = None
) -> Any:
    """Keep each upright box that no better box that is kept overlaps too much.

    Boxes are visited by falling score, the lower index first among equals. A non-finite box or a
    NaN score raises in host memory, and on a GPU that box is dropped.

    Parameters
    ----------
    boxes : array or list
        (K, 4) as x1, y1, x2, y2. Its device decides, and the other arrays may be in host memory.
    scores : array or list
        (K,), of any real type.
    iou_threshold : float
        From 0 to 1. A box is dropped if its `box_iou` with a kept one is above this.
    groups : array or list, optional
        (K,) integers of any value, such as classes. Only boxes of one group drop each other.
    size : int, optional
        Return exactly this many indices, cut short or padded with -1. Without it a call on a GPU
        waits once, for their number.

    Returns
    -------
    array
        The int64 indices of the kept boxes, in the order of their visits.

    Examples
    --------
    >>> import roikernels as rk
    >>> boxes, scores = [[0, 0, 10, 10], [1, 0, 11, 10], [20, 0, 30, 10]], [0.8, 0.9, 0.7]
    >>> rk.nms(boxes, scores, 0.5)
    array([1, 2])
    >>> rk.nms(boxes, scores, 0.5, groups=[3, 7, 7], size=4)
    array([ 1,  0,  2, -1])
    """
    return suppress(boxes, scores, iou_threshold, groups, size, None)


@replayed
def nms_rotated(
    boxes: Any,
    scores: Any,
    iou_threshold: float,
    *,
    groups: Any = None,
    size: int | None = None,
    clockwise: bool = False,
) -> Any:
    """Keep each rotated box that no better box that is kept overlaps too much.

    Parameters
    ----------
    boxes : array or list
        (K, 5) as cx, cy, width, height and an angle in radians.
    clockwise : bool
        As in `box_iou_rotated`.
    scores, iou_threshold, groups, size
        As in `nms`.

    Returns
    -------
    array
        As in `nms`.

    Examples
    --------
    >>> import roikernels as rk
    >>> boxes = [[0, 0, 10, 2, 0.0], [0, 0, 10, 2, 0.1], [0, 0, 10, 2, 1.5]]
    >>> rk.nms_rotated(boxes, [0.9, 0.8, 0.7], 0.5)
    array([0, 2])
    """
    return suppress(
        boxes, scores, iou_threshold, groups, size, options.flag(clockwise, "clockwise")
    )
