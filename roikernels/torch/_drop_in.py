"""What every function of `vision` does to torchvision's arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roikernels.torch._ops import calls

Rois = Tensor | Sequence[Tensor]


@torch.fx.wrap
def pool(name: str, x: Any, boxes: Any, given: tuple[Any, ...], *inputs: Any) -> Tensor:
    """Run an operator with no box gradient, no `BoxWarning` and a contiguous result."""
    if isinstance(boxes, (list, tuple)):
        boxes = [_detached(part) for part in boxes]
        first = x[0] if isinstance(x, list) and x else x
        if boxes and isinstance(boxes[0], Tensor) and isinstance(first, Tensor) and first.ndim == 4:
            # torchvision lets the list stop short of the last image.
            boxes += [boxes[0][:0] for _ in range(first.shape[0] - len(boxes))]
    return calls.pool(name, x, _detached(boxes), given, 1, None, None, *inputs, drop_in=True)


def _detached(boxes: Any) -> Any:
    return calls.bare(boxes).detach() if isinstance(boxes, Tensor) else boxes
