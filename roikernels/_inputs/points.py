"""These functions check the arguments of deformable attention."""

from typing import Any

from roikernels._core.device import Array, DeviceArray, Runtime, Shape
from roikernels._core.geometry import Size
from roikernels._core.points import MOST_LEVELS
from roikernels._inputs import arrays, limits, options

_INTEGERS = {int}
_PAIRS = {list, tuple}


def _check_table(shape: Shape) -> None:
    if len(shape) != 2 or shape[1] != 2:
        raise ValueError(f"shapes must be (L, 2), each level's height and width, got shape {shape}")
    if shape[0] > MOST_LEVELS:
        raise ValueError(f"shapes must have at most {MOST_LEVELS} levels, got {shape[0]}")


def read_shapes(value: Any) -> tuple[Size, ...] | DeviceArray:
    """Return the levels' shapes as pairs of integers, or as an array if they are on a GPU."""
    if type(value) in _PAIRS and len(value) <= MOST_LEVELS:
        if all(type(row) in _PAIRS and len(row) == 2 for row in value):
            value = tuple(map(tuple, value))
            if all(_INTEGERS.issuperset(map(type, row)) for row in value):
                return value  # type: ignore[no-any-return]
        value = [options.listed(row, "shapes") for row in value]
    table = arrays.read_array(value, "shapes")
    _check_table(table.shape)
    if isinstance(table, DeviceArray):
        return table
    rows = table.tolist()
    if not all(float(n).is_integer() for row in rows for n in row) or table.dtype.kind == "b":
        raise ValueError(f"shapes must be whole numbers, got {options.shown(rows)}")
    return tuple([(int(height), int(width)) for height, width in rows])


def _check_sizes(shapes: tuple[Size, ...], pixels: int) -> None:
    if not all(1 <= n <= limits.COORDINATE for row in shapes for n in row):
        raise ValueError(f"shapes must be from 1 to 2**24 a side, got {options.shown(shapes)}")
    if (total := sum(height * width for height, width in shapes)) != pixels:
        raise ValueError(
            f"shapes must cover the {pixels} pixels of value, which has the axes (N, S, M, D), "
            f"but {options.shown(shapes)} cover {total}"
        )


def count_levels(shapes: Any, pixels: int, runtime: Runtime | None) -> int:
    """Check the levels' shapes, unless they are on a GPU, and return how many there are."""
    if isinstance(shapes, DeviceArray):
        arrays.check_device(shapes, "shapes", runtime, "value")
        return shapes.shape[0]
    _check_sizes(shapes, pixels)
    return len(shapes)


def read_point_counts(value: Any) -> tuple[int, ...] | None:
    if value is None:
        return None
    name, value = "points_per_level", options.listed(value, "points_per_level")
    if not options.is_sequence(value) or len(value) > MOST_LEVELS:
        raise TypeError(f"{name} must be one integer per level, got {options.shown(value)}")
    return tuple([options.integer(count, name, 0, limits.POINTS) for count in value])


def check_value_shape(shape: Shape) -> None:
    if len(shape) != 4:
        hint = ". Split the heads with value.reshape(N, S, M, D)" if len(shape) == 3 else ""
        raise ValueError(f"value must have the axes (N, S, M, D), got shape {shape}{hint}")
    images, pixels, heads, channels = shape
    if (
        pixels > limits.POINTS
        or images * heads * channels > limits.POINTS
        or heads * channels > limits.COORDINATE
    ):
        raise ValueError(
            f"value must have S and N * M * D at most 2**30, and M * D at most 2**24, got {shape}"
        )


def points_of(
    value: Shape, levels: int, locations: Array, weights: Array, counts: tuple[int, ...] | None
) -> tuple[int, ...]:
    """Check the shapes of `locations` and `weights`, and return each level's number of points."""
    shape, images, heads = locations.shape, value[0], value[2]
    if counts is None:
        if len(shape) != 6 or (shape[0], *shape[2:4], shape[5]) != (images, heads, levels, 2):
            hint = ". With L and P as one axis, pass points_per_level" * (len(shape) == 5)
            raise ValueError(
                f"locations must have shape (N, Q, M, L, P, 2) = ({images}, Q, {heads}, {levels}, "
                f"P, 2), got {shape}{hint}"
            )
        counts = (shape[4],) * levels
    elif len(counts) != levels:
        raise ValueError(f"points_per_level must have {levels} counts, as shapes, got {counts}")
    elif len(shape) != 5 or (shape[0], *shape[2:]) != (images, heads, sum(counts), 2):
        raise ValueError(
            f"locations must have shape (N, Q, M, sum(points_per_level), 2) = ({images}, Q, "
            f"{heads}, {sum(counts)}, 2), got {shape}"
        )
    if weights.shape != shape[:-1]:
        raise ValueError(f"weights must have shape {shape[:-1]}, as locations, got {weights.shape}")
    if shape[1] * sum(counts) > limits.POINTS:
        raise ValueError(f"locations must have at most 2**30 points a head, got shape {shape}")
    return counts
