"""From the caller's form of the boxes to the one that a back end takes."""

import numpy as np

from roikernels._backends.interface import DeviceBoxes, HostBoxes
from roikernels._device import Array, DeviceArray, DType, HostArray, Runtime, Shape
from roikernels._geometry.levels import choose_levels
from roikernels._inputs import box_checks
from roikernels._inputs.box_forms import BoxForm
from roikernels._operators import Align, RoiOperator


def read_boxes(
    form: BoxForm,
    operator: RoiOperator,
    shapes: tuple[Shape, ...],
    geometry: DType,
    runtime: Runtime | None,
    quiet: bool = False,
) -> HostBoxes | DeviceBoxes:
    """Check whatever is in host memory. If anything is on the GPU, the rest joins it there."""
    if np.ndarray not in map(type, (*form.parts, *form[4:])):
        return DeviceBoxes(form.parts, form.has_image_column, *form[4:])  # type: ignore[arg-type]
    # Casts of NaN and of huge values are about to be reported as errors.
    with np.errstate(all="ignore"):
        image = _images(form, shapes[0][0])
        level = form.levels
        if isinstance(level, np.ndarray):
            level = box_checks.whole_numbers(level, "levels", "the level", len(shapes))
        scales = np.array(operator.scales, geometry)
        hosted = [part for part in form.parts if isinstance(part, np.ndarray)]
        if len(hosted) < len(form.parts):
            parts = [_checked_part(form, i, scales, geometry) for i in range(len(form.parts))]
            return _on_device(runtime, parts, form.has_image_column, image, form, level)

        coordinates = _coordinates(hosted, form.has_image_column, geometry)
        if isinstance(level, DeviceArray):
            box_checks.scaled_in_range(coordinates, scales.min(), "boxes")
            return _on_device(runtime, [coordinates], False, image, form, level)
        if len(shapes) == 1:
            level = None
        elif level is None and isinstance(operator, Align):
            level = choose_levels(coordinates, scales, operator.level_threshold)
        scale = scales if level is None else scales[level, None]
        scaled = box_checks.scaled_in_range(coordinates, scale, "boxes")
    if form.total and not quiet:
        box_checks.warn_of_slips(coordinates, scaled, shapes, level)
    if isinstance(image, np.ndarray):
        return HostBoxes(coordinates, image, level)
    return _on_device(runtime, [coordinates], False, image, form, level)


def _images(form: BoxForm, images: int) -> Array | None:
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
        return box_checks.whole_numbers(first[:, 0], "boxes", "the image index", images)
    if form.is_per_image:
        return np.arange(images).repeat([part.shape[0] for part in form.parts])
    return np.zeros(form.total, np.int64)


def _coordinates(parts: list[HostArray], has_image_column: bool, geometry: DType) -> HostArray:
    rows = [part.reshape(-1, 8) if part.ndim == 3 else part for part in parts]
    rows = [part[:, int(has_image_column) :].astype(geometry, order="C") for part in rows]
    return rows[0] if len(rows) == 1 else np.concatenate(rows)


def _checked_part(form: BoxForm, number: int, scales: HostArray, geometry: DType) -> Array:
    part = form.parts[number]
    if isinstance(part, DeviceArray):
        return part
    coordinates = _coordinates([part], form.has_image_column, geometry)
    box_checks.scaled_in_range(coordinates, scales.min(), f"boxes[{number}]")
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
