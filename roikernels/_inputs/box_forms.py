"""Boxes arrive in five forms, which their shapes alone tell apart."""

from typing import Any, NamedTuple

import numpy as np

from roikernels._core.device import Array, DeviceArray, Runtime, Shape
from roikernels._core.geometry import BoxKind
from roikernels._inputs import limits
from roikernels._inputs.arrays import check_device, read_array
from roikernels._inputs.box_hints import columns_hint, shape_hint


class BoxArguments(NamedTuple):
    """These are the arguments that say where to pool, as the caller passed them."""

    boxes: Any
    image_index: Any
    boxes_per_image: Any
    offsets: Any = None
    levels: Any = None
    quiet: bool = False  # If set, no BoxWarning is given.


class BoxForm(NamedTuple):
    """These are the caller's arrays. Each part is (k, numbers), (k, 1 + numbers) or (k, 4, 2)."""

    parts: list[Array]
    total: int
    has_image_column: bool
    is_per_image: bool
    image_index: Array | None
    boxes_per_image: Array | None
    levels: Array | None

    def per_box_arrays(self) -> tuple[Any, Any, Any]:
        """Return the arrays that place each box on an image and a level."""
        return self.image_index, self.boxes_per_image, self.levels


def read_form(
    regions: BoxArguments, kind: BoxKind, images: int, runtime: Runtime | None
) -> BoxForm:
    """Find the form of the boxes and check their shapes, without looking at any value."""
    boxes, image_index, boxes_per_image, _, levels, _ = regions
    is_per_image, name = False, kind.name
    if isinstance(boxes, (list, tuple)) and boxes:
        is_per_image = is_set_of_boxes(boxes[0], kind)
        if is_per_image:
            parts = [_read_part(p, f"{name}[{i}]", kind, runtime) for i, p in enumerate(boxes)]
        else:
            parts = [_read_part(p, name, kind, runtime) for p in _join_rows(boxes, name)]
        has_image_column = any(part.shape[1] > kind.numbers for part in parts)
        total = sum([part.shape[0] for part in parts])
    else:
        parts = [_read_part(boxes, name, kind, runtime)]
        total, has_image_column = parts[0].shape[0], parts[0].shape[1] > kind.numbers

    if total > limits.BOXES:
        raise ValueError(f"{name} must number at most {limits.BOXES}, got {total}")
    given = (has_image_column, is_per_image, image_index is not None, boxes_per_image is not None)
    if sum(given) > 1:
        names = ("an image column", "a list per image", "image_index", "boxes_per_image")
        both = " and ".join(name for name, used in zip(names, given, strict=True) if used)
        hint = f". {columns_hint(kind, name)}" if has_image_column else ""
        raise ValueError(f"{name} must name their images in one way, got {both}{hint}")
    if is_per_image and len(parts) != images:
        raise ValueError(f"{name} must list one set per image, {images} in all, got {len(parts)}")
    if total and True not in given:
        if images != 1:
            column = "" if kind.is_matrix else "add a leading image column, "
            raise ValueError(
                f"{name} do not say which of the {images} images they are on: {column}"
                "pass image_index or boxes_per_image, or pass a list with one set per image"
            )
        if len(parts) > 1:
            boxes_per_image = [total]
    if image_index is not None:
        image_index = _read_vector(image_index, "image_index", total, "box", kind, runtime)
    if boxes_per_image is not None:
        boxes_per_image = _read_vector(
            boxes_per_image, "boxes_per_image", images, "image", kind, runtime
        )
    if levels is not None:
        levels = _read_vector(levels, "levels", total, "box", kind, runtime)
    return BoxForm(
        parts, total, has_image_column, is_per_image, image_index, boxes_per_image, levels
    )


def is_set_of_boxes(item: Any, kind: BoxKind) -> bool:
    """Say whether a list's item is one image's boxes, and not a single box."""
    if np.isscalar(item):
        return False
    shape = read_array(item, f"{kind.name}[0]").shape
    return 0 in shape or (len(shape) > 1 + kind.is_matrix and shape != kind.as_points)


def _join_rows(rows: list[Any] | tuple[Any, ...], name: str) -> list[Any]:
    """Return a list of single boxes as one part, or as one part each if they are on the GPU."""
    if isinstance(rows[0], list | tuple) or np.isscalar(rows[0]):
        return [rows]
    read = [read_array(row, f"{name}[{i}]") for i, row in enumerate(rows)]
    if not any(isinstance(row, DeviceArray) for row in read):
        return [read]
    if len({row.shape for row in read}) > 1:
        raise ValueError(f"{name} must have rows of one length")
    return [_reshaped(row, (1, *row.shape), (0, *row.strides)) for row in read]


def _reshaped(array: Array, shape: Shape, strides: Shape) -> Array:
    if isinstance(array, DeviceArray):
        return DeviceArray(array.pointer, shape, strides, array.dtype, array.runtime, array.owner)
    return array.reshape(shape)


def _read_part(value: Any, name: str, kind: BoxKind, runtime: Runtime | None) -> Array:
    part = _read_beside(value, name, kind, runtime)
    shape, numbers = part.shape, kind.numbers
    if kind.is_matrix:
        return _as_matrices(part, name)
    if len(shape) == 2 and numbers <= shape[1] <= numbers + 1:
        return part
    if shape[1:] == kind.as_points:
        return part
    if shape == (0,):
        return _reshaped(part, (0, numbers), (0, 0))
    expected = f"(K, {numbers}) for {kind.meaning}"
    if kind.as_points:
        expected += ", (K, {}, {})".format(*kind.as_points)
    raise ValueError(
        f"{name} must have shape {expected}, or (K, {numbers + 1}) with the image first, "
        f"got {shape}{shape_hint(shape, kind, kind.name, True)}"
    )


def _as_matrices(part: Array, name: str) -> Array:
    if part.shape[1:] in ((2, 3), (3, 3)):
        return part
    if part.shape == (0,):
        return _reshaped(part, (0, 3, 3), (0, 0, 0))
    hint = ". Put a single matrix in a list" if len(part.shape) == 2 else ""
    raise ValueError(f"{name} must have shape (K, 2, 3) or (K, 3, 3), got {part.shape}{hint}")


def matrices_alike(form: BoxForm) -> tuple[BoxForm, int]:
    """Give empty sets the shape of the others, and also return how many rows a matrix has."""
    counts = {part.shape[1] for part in form.parts if part.shape[0]}
    if len(counts) > 1:
        raise ValueError("matrices must be all (2, 3) or all (3, 3), got some of each")
    rows = max(counts, default=3)
    parts = [p if p.shape[0] else _reshaped(p, (0, rows, 3), (0, 0, 0)) for p in form.parts]
    return form._replace(parts=parts), rows


def _read_vector(
    value: Any, name: str, length: int, per: str, kind: BoxKind, runtime: Runtime | None
) -> Array:
    vector = _read_beside(value, name, kind, runtime)
    if vector.shape != (length,):
        raise ValueError(f"{name} must have shape ({length},), one per {per}, got {vector.shape}")
    return vector


def _read_beside(value: Any, name: str, kind: BoxKind, runtime: Runtime | None) -> Array:
    """Read an array that is in host memory or on the device of the features."""
    array = read_array(value, name)
    if isinstance(array, DeviceArray) and array.runtime is not runtime:
        check_device(array, name, runtime, kind.anchor)
    return array


def gradient_in_form(gradient: Any, form: BoxForm) -> Any:
    """Split the gradient of all boxes into the parts in which they were passed."""
    if not form.is_per_image:
        return gradient
    pieces, start = [], 0
    for part in form.parts:
        pieces.append(gradient[start : start + part.shape[0]])
        start += part.shape[0]
    return pieces
