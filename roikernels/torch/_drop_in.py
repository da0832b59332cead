"""What every function of `vision` does to torchvision's arguments."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from roikernels.torch._calls import pool_regions

Rois = Tensor | Sequence[Tensor]


def pool(name: str, x: Any, boxes: Rois, given: tuple[Any, ...], levels: Any = None) -> Tensor:
    """Run an operator with no box gradient, no `BoxWarning` and a contiguous result."""
    if isinstance(boxes, (list, tuple)):
        parts: list[Any] = [_detached(part) for part in boxes]
        first = x[0] if name == "multiscale_roi_align" else x
        if (
            parts
            and isinstance(parts[0], Tensor)
            and isinstance(first, Tensor)
            and first.dim() == 4
        ):
            # torchvision lets the list stop short of the last image.
            parts += [parts[0][:0] for _ in range(first.shape[0] - len(parts))]
        boxes = parts
    return pool_regions(name, x, _detached(boxes), given, levels=levels, drop_in=True)[0]


def _detached(boxes: Any) -> Any:
    return boxes.detach() if isinstance(boxes, Tensor) else boxes
