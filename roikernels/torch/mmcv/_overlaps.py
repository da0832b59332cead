"""Serves the extension's overlaps and suppression.

Its angles turn clockwise. It reads the first five numbers of a rotated box, so a score or a label
can follow them.
"""

from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roikernels._core.device import HostArray
from roikernels._core.types import quietly
from roikernels._geometry.overlaps import upright_overlap
from roikernels.torch._export import overlaps as composed
from roikernels.torch._ops.overlaps import measure, suppress
from roikernels.torch.mmcv._tensors import fill, warn_if_rounded, widened

__all__ = ["bbox_overlaps", "box_iou_rotated", "nms", "nms_match", "nms_rotated", "softnms"]

_OVER = "union", "first"  # These are the modes "iou" and "iof".
_NAIVE, _GAUSSIAN = 0, 2  # These are methods of Soft-NMS. The third is linear.


def _enlarged(boxes: Tensor, offset: int) -> Tensor:
    """Return boxes that include the pixel at x2, y2 if `offset` is 1."""
    if not offset:
        return boxes
    boxes = widened(boxes)
    return torch.cat([boxes[:, :2], boxes[:, 2:] + offset], 1)


def _suppress(boxes: Tensor, scores: Tensor, threshold: float, clockwise: bool | None) -> Tensor:
    threshold = float(np.float32(threshold))  # The extension takes a C float.
    kept: Tensor = suppress(boxes, scores, threshold, None, None, clockwise, drop_in=True)
    return kept


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    warn_if_rounded(boxes)
    return _suppress(_enlarged(boxes, offset), scores, iou_threshold, None)


def nms_rotated(
    dets: Tensor, scores: Tensor, order: Tensor, dets_sorted: Tensor, *rest: Any
) -> Tensor:
    """Suppress rotated boxes, whatever their labels, as the extension does on the CPU and on CUDA.

    `rest` is the labels, except in mmcv 1, then the threshold and whether there are labels.
    """
    warn_if_rounded(dets)
    return _suppress(dets[:, :5], scores, rest[-2], True)


def _overlaps_with(box: HostArray, others: HostArray) -> HostArray:
    """Return the overlaps of one upright box with others, whose first four rows are the edges."""
    overlaps: HostArray = upright_overlap(np, list(box), list(others), False)
    return overlaps


@quietly
def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Keep the best box, lower the scores of those that overlap it, drop the low ones, and repeat.

    Boxes change places as they do in the extension, so that the same one wins among equal scores.
    """
    warn_if_rounded(boxes)
    table = torch.vstack([_enlarged(widened(boxes), offset).T, widened(scores)]).numpy(force=True)
    order, count, stop = np.arange(len(boxes)), 0, len(boxes)
    while count < stop:
        pair = [count, count + int(table[4, count:stop].argmax())]
        table[:, pair], order[pair] = table[:, pair[::-1]], order[pair[::-1]]
        overlaps = _overlaps_with(table[:, count], table[:, count + 1 : stop])
        count += 1
        if method == _GAUSSIAN:
            table[4, count:stop] *= np.exp(-(overlaps * overlaps) / sigma)
        else:
            lowered = 0 if method == _NAIVE else 1 - overlaps
            table[4, count:stop] *= np.where(overlaps >= iou_threshold, lowered, np.float32(1))
        is_low = table[4, count:stop] < min_score
        if dropped := int(np.count_nonzero(is_low)):  # The last boxes that stay fill the gaps.
            stop -= dropped
            gaps = count + np.flatnonzero(is_low[:-dropped])
            last = stop + np.flatnonzero(~is_low[-dropped:])[::-1]
            table[:, gaps], order[gaps] = table[:, last], order[last]
    kept = torch.from_numpy(order[:count])
    dets[:count, :4], dets[:count, 4] = boxes[kept], torch.from_numpy(table[4, :count])
    return kept


@quietly
def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    """Return a list for each box that suppression keeps: that box, then those that it drops."""
    warn_if_rounded(dets)
    table, groups = widened(dets).numpy(force=True).T, []
    left = np.argsort(-table[4], kind="stable")
    while len(left):
        best, left = left[0], left[1:]
        is_dropped = _overlaps_with(table[:, best], table[:, left]) >= iou_threshold
        groups.append([int(best), *left[is_dropped].tolist()])
        left = left[~is_dropped]
    return groups


def bbox_overlaps(
    bboxes1: Tensor, bboxes2: Tensor, ious: Tensor, mode: int, aligned: bool, offset: int
) -> None:
    warn_if_rounded(bboxes1, bboxes2)
    boxes, others = _enlarged(bboxes1, offset), _enlarged(bboxes2, offset)
    if boxes.is_cpu and torch.is_grad_enabled() and (boxes.requires_grad or others.requires_grad):
        # The extension computes this with PyTorch's ops on the CPU, so there it has a gradient.
        result = composed.overlaps(widened(boxes), widened(others), aligned, mode == 1, None)
    else:
        result = measure(boxes.detach(), others.detach(), bool(aligned), _OVER[mode], None, True)
    fill(ious, result)


def box_iou_rotated(
    boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool
) -> None:
    if ious.numel():  # An empty set of boxes may come with any number of columns.
        warn_if_rounded(boxes1, boxes2)
        boxes, others = boxes1[:, :5].detach(), boxes2[:, :5].detach()
        result = measure(boxes, others, bool(aligned), _OVER[mode_flag], True, True)
        fill(ious, result.reshape(ious.shape))


def _shared_area(boxes: Tensor, others: Tensor) -> Tensor:
    """Return the areas that (..., 5) pairs share. In mmcv a negative side only mirrors its box."""
    if boxes.shape != others.shape or boxes.shape[-1] != 5:
        raise ValueError(
            f"both sets of boxes must have one shape (B, N, 5), got {tuple(boxes.shape)} and "
            f"{tuple(others.shape)}"
        )
    a, b = (
        torch.cat([t[..., :2], t[..., 2:4].abs(), t[..., 4:]], -1).flatten(0, -2)
        for t in (boxes, others)
    )
    overlaps = measure(a, b, True, "union", True, True)
    areas: Tensor = overlaps / (1 + overlaps) * (a[:, 2] * a[:, 3] + b[:, 2] * b[:, 3])
    return areas.view(boxes.shape[:-1])


def _over_union(shared: Tensor, total: Tensor) -> Tensor:
    union = total - shared
    return shared / union.masked_fill(union == 0, 1)


def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    """Return the differentiable overlaps of (B, N, 5) pairs, as x, y, w, h and angle."""
    warn_if_rounded(box1, box2)
    a, b = widened(box1), widened(box2)
    return _over_union(_shared_area(a, b), a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3])


def diff_iou_rotated_3d(box3d1: Tensor, box3d2: Tensor) -> Tensor:
    """Return the differentiable overlaps of (B, N, 7) pairs, as x, y, z, w, h, depth and angle."""
    warn_if_rounded(box3d1, box3d2)
    a, b, plan = widened(box3d1), widened(box3d2), [0, 1, 3, 4, 6]
    # Heights are measured from the first centre, so that equal boxes share exactly their depth.
    rise, reach, other_reach = b[..., 2] - a[..., 2], a[..., 5] / 2, b[..., 5] / 2
    depth = torch.minimum(reach, rise + other_reach) - torch.maximum(-reach, rise - other_reach)
    shared = _shared_area(a[..., plan], b[..., plan]) * depth.clamp(min=0)
    volume, other_volume = (t[..., 3] * t[..., 4] * t[..., 5] for t in (a, b))
    return _over_union(shared, volume + other_volume)


def patch(module: ModuleType) -> None:
    """Replace mmcv's differentiable overlaps, which are Python around the extension's sort."""
    vars(module).update(
        diff_iou_rotated_2d=diff_iou_rotated_2d, diff_iou_rotated_3d=diff_iou_rotated_3d
    )
