"""Serves the extension's overlaps and suppression.

Its angles turn clockwise. It reads the first five numbers of a rotated box, so a score or a label
can follow them.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from roikernels.torch._export import overlaps as composed
from roikernels.torch._ops.overlaps import measure, suppress
from roikernels.torch.mmcv._tensors import fill, warn_if_rounded, widened

__all__ = ["bbox_overlaps", "box_iou_rotated", "nms", "nms_rotated"]

_OVER = "union", "first"  # These are the modes "iou" and "iof".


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
