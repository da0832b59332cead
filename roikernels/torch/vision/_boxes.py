"""Holds the drop-in's overlaps and suppression, which raise for no box or score."""

import math
from typing import Any

import torch
from torch import Tensor

from roikernels.torch._export import script
from roikernels.torch._export.portable import has_kernels
from roikernels.torch._ops.calls import require_tensor, without_subclass
from roikernels.torch._ops.library import is_forward_mode, is_jit_tracing
from roikernels.torch._ops.overlaps import measure, suppress
from roikernels.torch._ops.private import is_transformed


@script.scripted_as(script.nms)
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Run `roikernels.nms` with torchvision's arguments.

    Examples
    --------
    >>> import torch, roikernels.torch.vision as vision
    >>> boxes = torch.tensor([[0.0, 0, 10, 10], [1, 0, 11, 10], [20, 0, 30, 10]])
    >>> vision.nms(boxes, torch.tensor([0.8, 0.9, 0.7]), 0.5)
    tensor([1, 2])
    """
    return suppress(boxes, scores, iou_threshold, None, None, None, True)


@script.scripted_as(script.batched_nms)
def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Run `roikernels.nms` with torchvision's arguments, and `idxs` as its `groups`.

    Examples
    --------
    >>> import torch, roikernels.torch.vision as vision
    >>> boxes = torch.tensor([[0.0, 0, 10, 10], [1, 0, 11, 10], [1, 0, 11, 11]])
    >>> vision.batched_nms(boxes, torch.tensor([0.8, 0.9, 0.7]), torch.tensor([3, 7, 7]), 0.5)
    tensor([1, 0])
    """
    return suppress(boxes, scores, iou_threshold, idxs, None, None, True)


def _converted(boxes: Tensor, fmt: str, name: str) -> Tensor:
    """Return upright boxes as x1, y1, x2, y2, and rotated ones as cx, cy, w, h and radians."""
    numbers = {"xyxy": 4, "xywh": 4, "cxcywh": 4, "cxcywhr": 5, "xywhr": 5, "xyxyxyxy": 8}
    if fmt not in numbers:
        raise ValueError(f"fmt must be one of {', '.join(numbers.keys())}, got {fmt}")
    if not is_jit_tracing() and (boxes.dim() < 2 or boxes.shape[-1] != numbers[fmt]):
        raise ValueError(
            f"{name} must have shape (..., K, {numbers[fmt]}) as {fmt}, got {list(boxes.shape)}"
        )
    if fmt == "xyxy":
        return boxes
    point, sides = boxes[..., :2], boxes[..., 2:4]
    if fmt == "xywh":
        return torch.cat([point, point + sides], -1)
    if fmt == "cxcywh":
        return torch.cat([point - sides / 2, point + sides / 2], -1)
    if fmt == "xyxyxyxy":
        top, right = boxes[..., 2:4] - point, boxes[..., 4:6] - boxes[..., 2:4]
        sides = torch.stack([top.square().sum(-1).sqrt(), right.square().sum(-1).sqrt()], -1)
        angle = torch.atan2(-top[..., 1:], top[..., :1])
    else:
        angle = boxes[..., 4:] * (math.pi / 180)
    if fmt != "cxcywhr":  # The point is the first corner, and must become the centre.
        cos, sin = angle.cos(), angle.sin()
        across, down = torch.cat([cos, -sin], -1), torch.cat([sin, cos], -1)
        point = point + (across * sides[..., :1] + down * sides[..., 1:]) / 2
    return torch.cat([point, sides, angle], -1)


def _converted_pair(boxes1: Tensor, boxes2: Tensor, fmt: str) -> tuple[Tensor, Tensor]:
    boxes1 = boxes1 if boxes1.dim() != 1 else boxes1[None]  # torchvision takes one box here.
    is_wide = boxes1.dtype == torch.float64 or boxes2.dtype == torch.float64
    real = torch.float64 if is_wide else torch.float32
    return _converted(boxes1.to(real), fmt, "boxes1"), _converted(boxes2.to(real), fmt, "boxes2")


def _is_rotated(fmt: str) -> bool:
    return fmt not in ["xyxy", "xywh", "cxcywh"]


def _differentiable_iou(boxes: Tensor, others: Tensor) -> Tensor:
    """Return overlaps over any leading axes, with torchvision's derivatives where edges meet."""
    a, b = boxes.unsqueeze(-2).unbind(-1), others.unsqueeze(-3).unbind(-1)
    width = (torch.minimum(a[2], b[2]) - torch.maximum(a[0], b[0])).clamp(min=0)
    shared = width * (torch.minimum(a[3], b[3]) - torch.maximum(a[1], b[1])).clamp(min=0)
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    return shared / union.masked_fill(union <= 0, 1.0)


def _scripted_box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    boxes, others = _converted_pair(boxes1, boxes2, fmt)
    if not _is_rotated(fmt):
        return _differentiable_iou(boxes, others)
    result: Tensor = torch.ops.roikernels.box_iou_forward(
        boxes, others, False, "union", False, True
    )
    return result


def _can_use_kernel(boxes: Tensor) -> bool:
    """Return whether a call is eager and needs no derivative or batch, which our op lacks."""
    if torch.compiler.is_compiling() or is_jit_tracing() or is_transformed():
        return False
    if (boxes.requires_grad and torch.is_grad_enabled()) or is_forward_mode(boxes):
        return False
    return type(boxes) is Tensor and boxes.dim() == 2 and has_kernels([boxes])


@torch.fx.wrap
def _iou(boxes1: Any, boxes2: Any, fmt: str) -> Tensor:
    given = (
        without_subclass(require_tensor(boxes1, "boxes1")),
        without_subclass(require_tensor(boxes2, "boxes2")),
    )
    boxes, others = _converted_pair(*given, fmt)
    if _is_rotated(fmt):
        return measure(boxes, others, False, "union", False, True)
    if _can_use_kernel(boxes) and _can_use_kernel(others):
        return measure(boxes, others, False, "union", None, True)
    return _differentiable_iou(boxes, others)


@script.scripted_as(_scripted_box_iou)
def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """Run `roikernels.box_iou` or `box_iou_rotated` with torchvision's arguments and formats.

    Upright boxes can have leading axes, and get gradients. Such calls run in PyTorch's own ops.

    Examples
    --------
    >>> import torch, roikernels.torch.vision as vision
    >>> vision.box_iou(torch.tensor([[0.0, 0, 4, 4]]), torch.tensor([[2.0, 2, 2, 2]]), "xywh")
    tensor([[0.2500]])
    """
    return _iou(boxes1, boxes2, fmt)
