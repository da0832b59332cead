"""Holds what `torch.jit.script` compiles in place of the torchvision drop-in's functions.

Saved programs name the ops that these call, so their schemas must never change.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.jit.annotations import BroadcastingList2

F = TypeVar("F", bound=Callable[..., Any])


def scripted_as(replacement: Callable[..., Any]) -> Callable[[F], F]:
    """Return a decorator that makes `torch.jit.script` compile `replacement` for a function."""

    def decorate(function: F) -> F:
        vars(function)["__prepare_scriptable__"] = lambda: replacement
        return function

    return decorate


def _regions(input: Tensor, boxes: Tensor | list[Tensor]) -> tuple[Tensor | None, list[Tensor]]:
    """Return the op's `boxes` and `box_sets`, with any missing or extra sets taken as empty."""
    sets: list[Tensor] = []
    if isinstance(boxes, Tensor):
        return boxes.detach(), sets
    for number in range(max(input.shape[0], len(boxes))):
        part = boxes[number] if number < len(boxes) else input.new_zeros(0, 4)
        if number < max(input.shape[0], 1) or len(part) > 0:
            sets.append(part.detach())
    return None, sets


def _real(number: int | float) -> float:
    return float(number) if isinstance(number, int) else number


def roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: int | float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    rows, sets = _regions(input, boxes)
    pooled: Tensor = torch.ops.roikernels.roi_align_forward(
        input,
        rows,
        sets,
        None,
        None,
        output_size,
        _real(spatial_scale),
        sampling_ratio,
        aligned,
        1,
        True,
        True,
    )
    return pooled


def roi_pool(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: int | float = 1.0,
) -> Tensor:
    rows, sets = _regions(input, boxes)
    pooled: Tensor = torch.ops.roikernels.roi_pool_forward(
        input, rows, sets, None, None, output_size, _real(spatial_scale), 1, True, True
    )
    return pooled


def ps_roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: int | float = 1.0,
    sampling_ratio: int = -1,
) -> Tensor:
    rows, sets = _regions(input, boxes)
    pooled: Tensor = torch.ops.roikernels.psroi_align_forward(
        input,
        rows,
        sets,
        None,
        None,
        output_size,
        _real(spatial_scale),
        sampling_ratio,
        1,
        True,
        True,
    )
    return pooled


def ps_roi_pool(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: int | float = 1.0,
) -> Tensor:
    rows, sets = _regions(input, boxes)
    pooled: Tensor = torch.ops.roikernels.psroi_pool_forward(
        input,
        rows,
        sets,
        None,
        None,
        output_size,
        _real(spatial_scale),
        "torchvision",
        1,
        True,
        True,
    )
    return pooled


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: int | float
) -> Tensor:
    groups, threshold = None if idxs is None else idxs.detach(), min(_real(iou_threshold), 1.0)
    kept: Tensor = torch.ops.roikernels.nms_forward(
        boxes.detach(), scores.detach(), groups, threshold, None, None, True
    )
    return kept


def nms(boxes: Tensor, scores: Tensor, iou_threshold: int | float) -> Tensor:
    return batched_nms(boxes, scores, None, iou_threshold)
