"""Feature maps, and the shapes that stand in for them in a backward call."""

from functools import lru_cache
from typing import Any, NamedTuple

from roikernels._device import Array, DType, Shape
from roikernels._inputs import arrays, limits, options
from roikernels._layout import channels_to_front, has_channels_last

MAP_RANKS, WINDOW_RANKS = (4,), (3, 4, 5)


class Features(NamedTuple):
    """An array with the axes (N, C, *spatial), or only its description."""

    array: Array | None
    shape: Shape
    dtype: DType
    channels_last: bool

    def values(self, purpose: str) -> Array:
        if self.array is None:
            raise TypeError(f"x must be an array, not its shape: {purpose} needs its values")
        return self.array


def as_given(shape: Shape, at_back: bool) -> Shape:
    """A shape or strides in the caller's order of axes."""
    return (shape[0], *shape[2:], shape[1]) if at_back else shape


def check_rank(shape: Shape, name: str, at_back: bool, ranks: Shape) -> None:
    if len(shape) not in ranks:
        spatial = "H, W" if ranks == MAP_RANKS else "1 to 3 spatial axes"
        axes = f"(N, {spatial}, C)" if at_back else f"(N, C, {spatial})"
        hint = ""
        if len(shape) < ranks[0]:
            hint = (
                f". For one image add the batch axis with {name}[None], and for one channel that "
                "axis too; for channels last pass channel_axis=-1"
            )
        raise ValueError(f"{name} must have the axes {axes}, got shape {shape}{hint}")


@lru_cache(maxsize=256)
def _check_shape(shape: Shape, name: str, at_back: bool, ranks: Shape) -> None:
    check_rank(shape, name, at_back, ranks)
    sides = shape[1:-1] if at_back else shape[2:]
    if 0 in sides:
        raise ValueError(f"{name} must have no empty spatial axis, got shape {shape}")
    if ranks == MAP_RANKS and max(sides) > limits.COORDINATE:
        raise ValueError(f"{name} must have at most 2**24 pixels a side, got shape {shape}")


def read_features(value: Any, name: str, at_back: bool, ranks: Shape) -> Features:
    array = arrays.read_data(value, name)
    _check_shape(array.shape, name, at_back, ranks)
    if at_back:
        array = array.transpose(channels_to_front(len(array.shape)))
    return Features(array, array.shape, array.dtype, has_channels_last(array.shape, array.strides))


def read_features_or_shape(
    value: Any, name: str, at_back: bool, ranks: Shape, gradient: Features
) -> Features:
    """Read the `x` of a backward call. A shape takes its type and order from `gradient`."""
    if isinstance(value, Features):
        return value
    if not isinstance(value, tuple):
        return read_features(value, name, at_back, ranks)
    shape = tuple([options.integer(n, f"the shape of {name}", 0, 2**62) for n in value])
    _check_shape(shape, name, at_back, ranks)
    if at_back:
        shape = (shape[0], shape[-1], *shape[1:-1])
    return Features(None, shape, gradient.dtype, gradient.channels_last and shape[1] > 1)


def check_result_shape(given: Features, name: str, shape: Shape, at_back: bool) -> None:
    if given.shape != shape:
        raise ValueError(
            f"{name} must have shape {as_given(shape, at_back)}, "
            f"got {as_given(given.shape, at_back)}"
        )
