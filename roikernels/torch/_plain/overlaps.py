"""Overlaps in PyTorch's own ops, and upright suppression in ONNX's."""

import torch
from torch import Tensor

from roikernels._geometry.overlaps import rotated_overlap, upright_overlap


def _records(boxes: Tensor, clockwise: bool | None) -> list[Tensor]:
    if clockwise is None:
        return list(boxes.unbind(-1))
    x, y, width, height, angle = boxes.unbind(-1)
    angle = angle if clockwise else -angle
    return [x, y, width.clip(0) * 0.5, height.clip(0) * 0.5, angle.cos(), angle.sin()]


def overlaps(
    boxes: Tensor, others: Tensor, paired: bool, over_first: bool, clockwise: bool | None
) -> Tensor:
    """Of boxes in one floating type, with any leading axes. Autograd can follow it."""
    if not paired:
        boxes, others = boxes[..., None, :], others[..., None, :, :]
    overlap = upright_overlap if clockwise is None else rotated_overlap
    result = overlap(torch, _records(boxes, clockwise), _records(others, clockwise), over_first)
    return torch.where(boxes.isfinite().all(-1) & others.isfinite().all(-1), result, torch.nan)
