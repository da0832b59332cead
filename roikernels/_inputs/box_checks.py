"""These checks give errors and warnings about the values of boxes in host memory."""

import sys
import warnings

import numpy as np

from roikernels._core.device import HostArray, Shape
from roikernels._core.geometry import BoxKind
from roikernels._cuda.replay.symbols import recording
from roikernels._inputs import limits
from roikernels._inputs.box_hints import columns_hint
from roikernels._inputs.options import shown

_SMALL = bytes(range(128))
_RADIANS = "Angles are in radians: convert degrees with np.radians"


class BoxWarning(UserWarning):
    """This warns of boxes that can be used but are probably a mistake.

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


def whole_numbers(values: HostArray, name: str, what: str, stop: int, hint: str = "") -> HostArray:
    """Return `values` as int64, after checking that they are whole and in range(stop)."""
    whole = values.astype(np.int64)
    if _are_small_indices(values, stop):
        return whole
    # Comparing across types takes several times as long as converting back.
    good = (whole.astype(values.dtype) == values) & (whole.view(np.uint64) < stop)
    if not good.all():
        row = int(good.argmin())
        raise ValueError(
            f"{name} row {row}: {what} must be a whole number, at least 0 and below {stop}, "
            f"got {values[row]}{hint}"
        )
    return whole


def image_column(rows: HostArray, kind: BoxKind, images: int) -> HostArray:
    """Check the boxes' leading column of images, and return it as int64."""
    hint = (
        f". Of {kind.numbers + 1} columns the first is the image. {columns_hint(kind, kind.name)}"
    )
    return whole_numbers(rows[:, 0], kind.name, "the image index", images, hint)


def _are_small_indices(values: HostArray, stop: int) -> bool:
    """Test for whole numbers in range(stop) quickly. It also rejects -0.0 and all above 127."""
    small = values.astype(np.int8)
    are_below = not small.tobytes().translate(None, _SMALL[:stop])
    return are_below and small.astype(values.dtype).tobytes() == values.tobytes()


def box_counts(values: HostArray, total: int) -> HostArray:
    """Check `boxes_per_image` against the number of boxes, and return it as int64."""
    counts = values.tolist()  # They are so few that Python is quicker than NumPy.
    if sum(counts) != total:
        raise ValueError(
            f"boxes_per_image must sum to the number of boxes, {total}, got {shown(counts)}, "
            f"which sums to {sum(counts)}. For offsets (a LoD) pass np.diff of them"
        )
    if values.dtype.kind in "iu" and min(counts, default=0) >= 0:
        return values.astype(np.int64)
    with np.errstate(all="ignore"):
        return whole_numbers(values, "boxes_per_image", "the count", total + 1)


def scaled_in_range(
    kind: BoxKind, coordinates: HostArray, scale: HostArray, name: str
) -> HostArray:
    """Scale the boxes, by one factor or by a column of them, and refuse any that are unusable."""
    scaled: HostArray = coordinates * scale
    if kind.lengths < kind.numbers:
        scaled[:, kind.lengths :] = coordinates[:, kind.lengths :] * 0  # Any finite angle will do.
    good = np.abs(scaled) <= limits.COORDINATE
    if not good.all():
        row = int(good.all(axis=1).argmin())
        bound = "" if kind.is_matrix else " and, once scaled, within ±2**24"
        raise ValueError(f"{name} row {row} must be finite{bound}, got {coordinates[row].tolist()}")
    return scaled


def look_right(
    kind: BoxKind,
    rows: HostArray,
    scales: tuple[float, ...],
    shapes: tuple[Shape, ...],
    quiet: bool,
) -> bool:
    """Return True if a quick test shows that the boxes need no error or warning on any level.

    `rows` are dense, and may start with an image column.
    """
    numbers = rows.ravel()
    # The root of the sum of squares bounds every number, and is one call that finds any NaN too.
    bound = float(numbers.dot(numbers)) ** 0.5 + 1  # Tiny squares underflow to 0.
    if not bound * max(scales) < limits.COORDINATE / 2:
        return False
    if quiet or not len(rows):
        return True
    first = rows.shape[1] - kind.numbers
    for row in 0, -1, len(rows) // 2:
        if _is_on_every_map(rows.item(row, first), rows.item(row, first + 1), scales, shapes):
            boxes = rows[:, first:]
            return 1 not in kind.are_odd(boxes).tobytes() and not _rows_in_degrees(kind, boxes)
    return False


def _is_on_every_map(
    x: float, y: float, scales: tuple[float, ...], shapes: tuple[Shape, ...]
) -> bool:
    for level, (_, _, height, width) in enumerate(shapes):
        if not (
            -0.5 < x * scales[level] < width * 0.999 and -0.5 < y * scales[level] < height * 0.999
        ):
            return False
    return True


def _rows_in_degrees(kind: BoxKind, boxes: HostArray) -> list[int]:
    """Return the rows whose angle is too large to be in radians."""
    if not 0 < kind.lengths < kind.numbers:
        return []
    rows: list[int] = (np.abs(boxes[:, -1]) > limits.ANGLE).nonzero()[0].tolist()
    return rows


def warn_of_odd_boxes(kind: BoxKind, boxes: HostArray, name: str) -> None:
    """Warn of boxes that look like another format."""
    for rows, oddity, advice in (
        (kind.are_odd(boxes).nonzero()[0], kind.oddity, kind.advice),
        (_rows_in_degrees(kind, boxes), "have an angle beyond ±4π", _RADIANS),
    ):
        if len(rows):
            warn(
                f"{len(rows)} of {len(boxes)} {name} {oddity}, first row {rows[0]}: "
                f"{boxes[rows[0]].tolist()}. {advice}",
                BoxWarning,
            )


def warn_if_all_off(
    kind: BoxKind, scaled: HostArray, shapes: tuple[Shape, ...], level: HostArray | None
) -> None:
    """Warn if every box misses its map."""
    # The first point nearly always settles it.
    sides = shapes[0 if level is None else level[0]][:1:-1]
    if not (-1 < scaled.item(0, 0) < sides[0] and -1 < scaled.item(0, 1) < sides[1]):
        every_side = np.array(shapes)[0 if level is None else level, :1:-1]
        low, high = kind.bounds(scaled)
        if not ((low < every_side) & (high > -1)).all(axis=1).any():
            warn(kind.all_off.format(*sides), BoxWarning)


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the caller's own line, however deep the call."""
    if recording.get():  # A traced call has already run once, and warned then.
        return
    frame, depth = sys._getframe(), 1
    libraries = ("roikernels.", "torch.", "numpy.")
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(libraries):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, category, stacklevel=depth)
