"""What `torch.jit.script` compiles in place of the drop-in's functions.

Saved programs name the ops that these call, so their schemas must never change.
"""

import torch
from torch import Tensor
from torch.jit.annotations import BroadcastingList2


def _regions(input: Tensor, boxes: Tensor | list[Tensor]) -> tuple[Tensor | None, list[Tensor]]:
    """The ops' `boxes` and `box_sets`."""
    sets: list[Tensor] = []
    if isinstance(boxes, Tensor):
        return boxes.detach(), sets
    for number in range(max(input.shape[0], len(boxes))):
        sets.append(
            boxes[number].detach() if number < len(boxes) else input.new_zeros(0, 4).detach()
        )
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
