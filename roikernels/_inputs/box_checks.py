"""Errors and warnings about the values of boxes in host memory."""

import sys
import warnings

import numpy as np

from roikernels._device import HostArray, Shape
from roikernels._geometry.quads import is_strictly_convex
from roikernels._inputs import limits
from roikernels._inputs.box_forms import QUAD, ROTATED, UPRIGHT


class BoxWarning(UserWarning):
    """Boxes that can be pooled but are probably a mistake.

    Only boxes in host memory are inspected: those on a GPU are never read back.

    Examples
    --------
    >>> import warnings, roikernels
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", roikernels.BoxWarning)
    ...     warnings.warn("x2 < x1", roikernels.BoxWarning)
    Traceback (most recent call last):
    roikernels.BoxWarning: x2 < x1
    """

    __module__ = "roikernels"


def whole_numbers(values: HostArray, name: str, what: str, stop: int) -> HostArray:
    """Convert to int64 values that must be whole and in range(stop)."""
    whole = values.astype(np.int64)
    good = (whole == values) & (whole.view(np.uint64) < stop)
    if not good.all():
        row = int(good.argmin())
        raise ValueError(
            f"{name} row {row}: {what} must be a whole number, at least 0 and below {stop}, "
            f"got {values[row]}"
        )
    return whole


def box_counts(values: HostArray, total: int) -> HostArray:
    if values.astype(np.float64).sum() != total:
        raise ValueError(
            f"boxes_per_image must sum to the number of boxes, {total}, got {values.tolist()}, "
            f"which sums to {sum(values.tolist())}. For offsets (a LoD) pass np.diff of them"
        )
    return whole_numbers(values, "boxes_per_image", "the count", total + 1)


def scaled_in_range(coordinates: HostArray, scale: HostArray, name: str) -> HostArray:
    """Scale the boxes, by one factor or by a column of them, and refuse any that are unusable."""
    scaled: HostArray = coordinates * scale
    if coordinates.shape[1] == ROTATED:
        scaled[:, 4] = coordinates[:, 4] * 0  # any finite angle will do
    good = np.abs(scaled) <= limits.COORDINATE
    if not good.all():
        row = int(good.all(axis=1).argmin())
        raise ValueError(
            f"{name} row {row} must be finite and, once scaled, within ±2**24, "
            f"got {coordinates[row].tolist()}"
        )
    return scaled


def warn_of_slips(
    coordinates: HostArray, scaled: HostArray, shapes: tuple[Shape, ...], level: HostArray | None
) -> None:
    numbers = coordinates.shape[1]
    if numbers == UPRIGHT:
        odd = coordinates[:, 2:] < coordinates[:, :2]
        fault = "have x2 < x1 or y2 < y1"
        advice = "Boxes are x1, y1, x2, y2; convert x, y, w, h with x2 = x + w and y2 = y + h"
    elif numbers == ROTATED:
        odd = coordinates[:, 2:4] < 0
        fault, advice = "have a negative size", "Boxes are cx, cy, width, height, angle"
    else:
        odd = ~is_strictly_convex(scaled)[:, None]
        fault = "are not strictly convex and give zeros"
        advice = "The corner order is top-left, top-right, bottom-right, bottom-left, each as x, y"
    if odd.any():
        rows = np.flatnonzero(odd.any(axis=1))
        _warn(
            f"{len(rows)} of {len(odd)} boxes {fault}, first row {rows[0]}: "
            f"{coordinates[rows[0]].tolist()}. {advice}"
        )

    # The first point nearly always settles it.
    sides = shapes[0 if level is None else level[0]][:1:-1]
    if not (-1 < scaled.item(0, 0) < sides[0] and -1 < scaled.item(0, 1) < sides[1]):
        every_side = np.array(shapes)[0 if level is None else level, :1:-1]
        if _lie_off_map(scaled, every_side):
            _warn(
                f"all boxes lie off the map, whose width is {sides[0]} and height {sides[1]}. "
                "Check spatial_scale, which takes box coordinates to the map's pixels, "
                "and channel_axis, which must be -1 for (N, H, W, C)"
            )


def _lie_off_map(scaled: HostArray, sides: Shape | HostArray) -> bool:
    if scaled.shape[1] == UPRIGHT:
        low = np.minimum(scaled[:, :2], scaled[:, 2:])
        high = np.maximum(scaled[:, :2], scaled[:, 2:])
    elif scaled.shape[1] == QUAD:
        corners = scaled.reshape(-1, 4, 2)
        low, high = corners.min(axis=1), corners.max(axis=1)
    else:
        radius = np.hypot(scaled[:, 2:3], scaled[:, 3:4]) / 2
        low, high = scaled[:, :2] - radius, scaled[:, :2] + radius
    return not ((low < sides) & (high > -1)).all(axis=1).any()


def _warn(message: str) -> None:
    """Warn at the caller's own line, however deep the call."""
    frame, depth = sys._getframe(), 1
    libraries = ("roikernels.", "torch.")
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(libraries):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, BoxWarning, stacklevel=depth)
