"""These hints end an error about boxes with its likely cause, which is often another format."""

from typing import Any

from roikernels._core.device import Shape
from roikernels._core.geometry import BoxKind

_CORNERS = (8,), (4, 2), (4, 1, 2)  # The last is how OpenCV's contours come.


def shape_hint(shape: Shape, kind: BoxKind, name: str, takes_sets: bool) -> str:
    """Return a sentence on what an array of the wrong shape probably holds, or nothing."""
    if shape == (kind.numbers,) or shape == kind.as_points:
        return f". Put a single box in a list, or pass {name}[None]"
    if shape[1:] in _CORNERS and not kind.as_points:
        return (
            ". These look like four corners each. Only roi_perspective_transform and "
            "crop(quads=...) take corners: see 'Boxes from corners' in the manual to convert them"
        )
    if shape[1:] in _CORNERS or (shape[1:] == (2, 2) and kind.numbers == 4):
        return f". For points as x, y pass {name}.reshape(-1, {kind.numbers})"
    if len(shape) == 2 and shape[1] > kind.numbers:
        return f". {columns_hint(kind, name)}"
    if len(shape) > 2 and takes_sets:
        return f". For one set per image pass list({name})"
    return ""


def columns_hint(kind: BoxKind, name: str) -> str:
    """Return a sentence for boxes that have more columns than their kind has numbers."""
    return f"Leave out any column of scores or classes, as in {name}[:, :{kind.numbers}]"


def holds_opencv_rectangles(value: Any) -> bool:
    """Say whether nested lists start with ((cx, cy), (width, height), angle)."""
    while isinstance(value, list | tuple) and value:
        lengths = [len(item) if isinstance(item, list | tuple) else None for item in value[:4]]
        if lengths == [2, 2, None]:
            return True
        value = value[0]
    return False
