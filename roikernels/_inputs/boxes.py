"""From the caller's form of the boxes to the one that a back end takes."""

from math import prod
from typing import Any

import numpy as np

from roikernels._core.backend import DeviceBoxes, HostBoxes
from roikernels._core.device import Array, DeviceArray, DType, HostArray, Runtime, Shape
from roikernels._core.geometry import RoiGeometry
from roikernels._core.types import FLOAT64
from roikernels._geometry.levels import choose_levels
from roikernels._inputs import box_checks, limits
from roikernels._inputs.box_forms import BoxForm


def read_rows(form: BoxForm, images: int, name: str = "boxes") -> tuple[HostArray, Any] | None:
    """Host boxes and their images as a `BoxTest` takes them, if they are of the usual forms."""
    parts: list[Any] = form.parts
    if form.levels is not None or not form.total or (form.has_image_column and parts[1:]):
        return None
    if any(part.dtype.itemsize > 8 for part in parts):  # float64 may not hold them
        return None
    with np.errstate(all="ignore"):
        image = None if form.has_image_column else _images(form, images, name)
        return joined_rows(parts, FLOAT64), image


def read_boxes(
    form: BoxForm,
    geometry: RoiGeometry,
    shapes: tuple[Shape, ...],
    real: DType,
    runtime: Runtime | None,
    quiet: bool,
) -> HostBoxes | DeviceBoxes:
    """Check whatever is in host memory. If the features are on a GPU, it joins them there."""
    if np.ndarray not in map(type, (*form.parts, *form[4:])):
        return DeviceBoxes(form.parts, form.has_image_column, *form[4:])  # type: ignore[arg-type]
    # Casts of NaN and of huge values are about to be reported as errors.
    with np.errstate(all="ignore"):
        kind, level, images = geometry.boxes, form.levels, shapes[0][0]
        image = _images(form, images, kind.name)
        if isinstance(level, np.ndarray):
            level = box_checks.whole_numbers(level, "levels", "the level", len(shapes))
            level = level if len(shapes) > 1 else None
        hosted = [part for part in form.parts if isinstance(part, np.ndarray)]
        if len(hosted) < len(form.parts):
            parts = [_checked_part(form, i, geometry, real) for i in range(len(form.parts))]
            return _on_device(runtime, parts, form.has_image_column, image, form, level)

        rows = joined_rows(hosted, real)
        coordinates = rows[:, -kind.numbers :]
        if isinstance(level, DeviceArray):
            box_checks.scaled_in_range(
                kind, coordinates, real.type(min(geometry.scales)), kind.name
            )
        elif not (runtime and box_checks.look_right(kind, rows, geometry.scales, shapes)):
            coordinates, scales = np.ascontiguousarray(coordinates), np.array(geometry.scales, real)
            if level is None and len(shapes) > 1:
                level = choose_levels(coordinates, scales, geometry.least_coarse_side())
            scale = scales if level is None else scales[level, None]
            scaled = box_checks.scaled_in_range(kind, coordinates, scale, kind.name)
            if form.total and not quiet:
                box_checks.warn_of_slips(kind, coordinates, scaled, shapes, level)
            if runtime is None:
                assert isinstance(image, np.ndarray)
                return HostBoxes(coordinates, image, level)
    # An upload costs as much as the checks, so one is spared. `real` holds these images exactly.
    rows_tell_image = images == 1 or (form.has_image_column and images <= limits.COORDINATE)
    if rows_tell_image and isinstance(image, np.ndarray):
        return _on_device(runtime, [rows], form.has_image_column, None, form, level)
    return _on_device(runtime, [np.ascontiguousarray(coordinates)], False, image, form, level)


def _images(form: BoxForm, images: int, name: str) -> Array | None:
    """Each box's image, or None if only the GPU can tell."""
    if isinstance(form.image_index, np.ndarray):
        return box_checks.whole_numbers(form.image_index, "image_index", "the image", images)
    if isinstance(form.boxes_per_image, np.ndarray):
        return np.arange(images).repeat(box_checks.box_counts(form.boxes_per_image, form.total))
    if form.image_index is not None or form.boxes_per_image is not None:
        return form.image_index
    if form.has_image_column:
        first = form.parts[0]
        if len(form.parts) > 1 or isinstance(first, DeviceArray):
            return None
        return box_checks.whole_numbers(first[:, 0], name, "the image index", images)
    if form.is_per_image:
        return np.arange(images).repeat([part.shape[0] for part in form.parts])
    return np.zeros(form.total, np.int64)


def joined_rows(parts: list[HostArray], real: DType) -> HostArray:
    """A copy of all boxes, with any image column."""
    if len(parts) == 1:
        rows = parts[0].astype(real, "C")
    else:
        flattened = [part.reshape(len(part), prod(part.shape[1:])) for part in parts]
        rows = np.concatenate([part.astype(real, "C") for part in flattened])
    return rows if rows.ndim == 2 else rows.reshape(-1, prod(rows.shape[1:]))


def _checked_part(form: BoxForm, number: int, geometry: RoiGeometry, real: DType) -> Array:
    part, kind = form.parts[number], geometry.boxes
    if isinstance(part, DeviceArray):
        return part
    coordinates, scale = (
        joined_rows([part], real)[:, -kind.numbers :],
        real.type(min(geometry.scales)),
    )
    box_checks.scaled_in_range(kind, coordinates, scale, f"{kind.name}[{number}]")
    return part.astype(np.float64, order="C")


def _on_device(
    runtime: Runtime | None,
    parts: list[Array],
    has_image_column: bool,
    image: Array | None,
    form: BoxForm,
    level: Array | None,
) -> DeviceBoxes:
    def upload(array: Array) -> DeviceArray:
        assert runtime is not None  # something is on the GPU, so the features are
        return runtime.upload(array) if isinstance(array, np.ndarray) else array

    counts = form.boxes_per_image
    return DeviceBoxes(
        [upload(part) for part in parts],
        has_image_column,
        None if image is None else upload(image),
        counts if isinstance(counts, DeviceArray) else None,
        None if level is None else upload(level),
    )
