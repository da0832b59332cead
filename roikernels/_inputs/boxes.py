"""These functions turn the caller's form of the boxes into the one that a back end takes."""

from math import prod
from typing import Any

import numpy as np

from roikernels._core.backend import DeviceBoxes, HostBoxes
from roikernels._core.device import (
    DeviceArray,
    DType,
    HostArray,
    Runtime,
    Shape,
)
from roikernels._core.geometry import BoxKind, RoiGeometry
from roikernels._core.types import FLOAT64, quietly
from roikernels._cuda.replay.symbols import HostStandIn, Stage, opaque
from roikernels._geometry.align import choose_levels
from roikernels._inputs import box_checks, limits
from roikernels._inputs.box_forms import BoxForm

_CHOSEN_ON_GPU = "levels that the host cannot read"


def read_boxes(
    form: BoxForm,
    geometry: RoiGeometry,
    shapes: tuple[Shape, ...],
    real: DType,
    runtime: Runtime | None,
    quiet: bool,
) -> HostBoxes | DeviceBoxes:
    """Check whatever is in host memory, and upload it if the features are on a GPU."""
    if runtime is None:
        return _for_cpu(form, geometry, shapes, real, quiet)
    images = shapes[0][0]
    image, counts, level = form.per_box_arrays()
    if _is_on_host(image):
        image = runtime.upload(_whole_numbers(image, "image_index", "the image", images))
    if _is_on_host(counts):
        counts = runtime.upload(_box_counts(counts, form.total))
    if _is_on_host(level):
        level = _whole_numbers(level, "levels", "the level", len(shapes))
        level = level if len(shapes) > 1 else None
    parts: list[Any] = form.parts
    if all(map(_is_on_host, parts)):
        # Upload the parts as one array, in a type that holds every image index exactly.
        exact = real if images <= limits.COORDINATE else FLOAT64
        chosen = _CHOSEN_ON_GPU if isinstance(level, DeviceArray) else level
        given = parts, form.has_image_column, chosen, geometry, shapes, exact, quiet
        parts = _pieces(runtime.upload(_checked_rows(*given)), parts)
    else:
        parts = [
            runtime.upload(_checked_part(part, n, geometry, real)) if _is_on_host(part) else part
            for n, part in enumerate(parts)
        ]
    level = runtime.upload(level) if _is_on_host(level) else level
    return DeviceBoxes(parts, form.has_image_column, image, counts, level)


def _is_on_host(array: Any) -> bool:
    return isinstance(array, (np.ndarray, HostStandIn))


# Casts of NaN and of huge values are about to be reported as errors, so all checks run `quietly`.
@quietly
def _for_cpu(
    form: BoxForm, geometry: RoiGeometry, shapes: tuple[Shape, ...], real: DType, quiet: bool
) -> HostBoxes:
    parts: list[Any] = form.parts
    level: Any = form.levels
    image = _images(form, shapes[0][0], geometry.boxes)
    if level is not None:
        level = box_checks.whole_numbers(level, "levels", "the level", len(shapes))
        level = level if len(shapes) > 1 else None
    rows, kind = joined_rows(parts, real), geometry.boxes
    coordinates = _coordinates(rows, kind)
    if len(shapes) > 1 or not box_checks.look_right(kind, rows, geometry.scales, shapes, quiet):
        level = _inspect(coordinates, level, geometry, shapes, quiet)
    return HostBoxes(coordinates, image, level)


def _coordinates(rows: HostArray, kind: BoxKind) -> HostArray:
    """Return a dense copy of the boxes without any image column, which no caller can change."""
    # NumPy is several times quicker at copying a box as one item than as a short row.
    whole_boxes = rows[:, -kind.numbers :].view(f"V{kind.numbers * rows.itemsize}")
    return whole_boxes.copy().view(rows.dtype)


def _inspect(
    coordinates: HostArray,
    level: HostArray | None,
    geometry: RoiGeometry,
    shapes: tuple[Shape, ...],
    quiet: bool,
) -> HostArray | None:
    """Refuse unusable boxes and warn of odd ones. Return their levels, or None for one map."""
    kind, scales = geometry.boxes, np.array(geometry.scales, coordinates.dtype)
    if level is None and len(shapes) > 1:
        level = choose_levels(np, coordinates, scales, geometry.least_coarse_side())
    scale = scales if level is None else scales[level, None]
    scaled = box_checks.scaled_in_range(kind, coordinates, scale, kind.name)
    if len(coordinates) and not quiet:
        box_checks.warn_of_odd_boxes(kind, coordinates, kind.name)
        box_checks.warn_if_all_off(kind, scaled, shapes, level)
    return level


def _images(form: BoxForm, images: int, kind: BoxKind) -> HostArray:
    """Return each box's image, when all the arrays are in host memory."""
    given: Any = form
    if form.image_index is not None:
        return box_checks.whole_numbers(given.image_index, "image_index", "the image", images)
    if form.boxes_per_image is not None:
        return np.arange(images).repeat(box_checks.box_counts(given.boxes_per_image, form.total))
    if form.has_image_column:
        return box_checks.image_column(given.parts[0], kind, images)
    if form.is_per_image:
        return np.arange(images).repeat([part.shape[0] for part in form.parts])
    return np.zeros(form.total, np.int64)


def joined_rows(parts: list[HostArray], real: DType) -> HostArray:
    """Return all boxes as one dense array, with any image column."""
    if len(parts) == 1:
        rows = parts[0].astype(real, "C", copy=False)
    else:
        flat = [p if p.ndim == 2 else p.reshape(len(p), prod(p.shape[1:])) for p in parts]
        rows = np.ascontiguousarray(np.concatenate(flat, dtype=real, casting="unsafe"))
    return rows if rows.ndim == 2 else rows.reshape(-1, prod(rows.shape[1:]))


_whole_numbers = opaque(Stage.CHECKED)(quietly(box_checks.whole_numbers))
_box_counts = opaque(Stage.CHECKED)(box_checks.box_counts)


@opaque(Stage.CHECKED)
@quietly
def _checked_rows(
    parts: list[HostArray],
    has_image_column: bool,
    level: Any,
    geometry: RoiGeometry,
    shapes: tuple[Shape, ...],
    real: DType,
    quiet: bool,
) -> HostArray:
    """Join and check host boxes that are bound for a GPU."""
    kind, rows = geometry.boxes, joined_rows(parts, real)
    if has_image_column:
        box_checks.image_column(parts[0], kind, shapes[0][0])
    if level is _CHOSEN_ON_GPU:
        _check_range(rows, geometry, kind.name)
    elif not box_checks.look_right(kind, rows, geometry.scales, shapes, quiet):
        _inspect(_coordinates(rows, kind), level, geometry, shapes, quiet)
    return rows


@opaque(Stage.CHECKED)
@quietly
def _checked_part(part: HostArray, number: int, geometry: RoiGeometry, real: DType) -> HostArray:
    """Check one image's host boxes, when other images have theirs on the GPU."""
    _check_range(joined_rows([part], real), geometry, f"{geometry.boxes.name}[{number}]")
    return part.astype(np.float64, order="C")


def _check_range(rows: HostArray, geometry: RoiGeometry, name: str) -> None:
    """Refuse what is unusable on every level."""
    kind, scale = geometry.boxes, rows.dtype.type(min(geometry.scales))
    box_checks.scaled_in_range(kind, rows[:, -kind.numbers :], scale, name)


def _pieces(rows: DeviceArray, parts: list[Any]) -> list[DeviceArray]:
    """Return a view of the joined rows for each part."""
    pieces, pointer, step = [], rows.pointer, rows.dtype.itemsize
    # Use the parts' shapes, so that a replay cannot give up after a warning and then warn again.
    columns = prod(parts[0].shape[1:])
    for part in parts:
        shape, strides = (part.shape[0], columns), (columns * step, step)
        pieces.append(DeviceArray(pointer, shape, strides, rows.dtype, rows.runtime, rows.owner))
        pointer += shape[0] * strides[0]
    return pieces
