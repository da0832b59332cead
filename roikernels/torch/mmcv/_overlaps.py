"""Serves the extension's overlaps and suppression. Its angles turn clockwise."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roikernels.torch._export import overlaps as composed
from roikernels.torch._ops.overlaps import measure, suppress
from roikernels.torch.mmcv._results import fill, widened

__all__ = ["bbox_overlaps", "box_iou_rotated", "nms", "nms_rotated"]

_OVER = "union", "first"  # These are the modes "iou" and "iof".


def _enlarged(boxes: Tensor, offset: int) -> Tensor:
    """Return boxes that include the pixel at x2, y2 if `offset` is 1."""
    if not offset:
        return boxes
    boxes = widened(boxes)
    return torch.cat([boxes[:, :2], boxes[:, 2:] + offset], 1)


def _suppress(
    boxes: Tensor, scores: Tensor, threshold: float, groups: Any, clockwise: Any
) -> Tensor:
    threshold = float(np.float32(threshold))  # The extension takes a C float.
    kept: Tensor = suppress(boxes, scores, threshold, groups, None, clockwise, drop_in=True)
    return kept


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    return _suppress(_enlarged(boxes, offset), scores, iou_threshold, None, None)


def nms_rotated(
    dets: Tensor, scores: Tensor, order: Tensor, dets_sorted: Tensor, *rest: Any
) -> Tensor:
    """Suppress rotated boxes. `rest` is any labels, the threshold, and whether to use labels."""
    *labels, iou_threshold, multi_label = rest
    groups = None
    if multi_label:
        warnings.warn(
            "nms_rotated suppresses only boxes of the same label here, but a compiled mmcv ignores "
            "the labels on the CPU and on CUDA: pass labels=None for its result",
            stacklevel=2,
        )
        dets, groups = dets[:, :5], labels[0] if labels else dets[:, 5]
    return _suppress(dets, scores, iou_threshold, groups, True)


def bbox_overlaps(
    bboxes1: Tensor, bboxes2: Tensor, ious: Tensor, mode: int, aligned: bool, offset: int
) -> None:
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
        given = bool(aligned), _OVER[mode_flag], True, True
        fill(ious, measure(boxes1.detach(), boxes2.detach(), *given).reshape(ious.shape))
