"""These functions read feature maps, or the shapes that stand for them in a backward call.

What is returned here has the axes (N, C, *spatial), whatever `channel_axis` was.
"""

from typing import Any, NamedTuple

from roikernels._core.device import Array, DType, Shape
from roikernels._core.layout import as_given, channels_to_front, has_channels_last
from roikernels._core.types import UINT8
from roikernels._cuda.replay.symbols import largest
from roikernels._inputs import arrays, limits, options
from roikernels._inputs.box_checks import warn

MAP_RANKS, WINDOW_RANKS = (4,), (3, 4, 5)
_COLOURS, _LEAST_SIDE = (3, 4), 8  # A picture has that many channels, and longer sides than that.


class FeatureSpec(NamedTuple):
    """This stands for features whose values a call does not need."""

    shape: Shape
    dtype: DType
    channels_last: bool


Features = Array | FeatureSpec


def order_of(features: Features) -> bool:
    """Say whether the channels are innermost in memory."""
    if isinstance(features, FeatureSpec):
        return features.channels_last
    return has_channels_last(features.shape, features.strides)


def values_of(features: Features, purpose: str) -> Array:
    """Return the features, or raise if only their shape was given."""
    if isinstance(features, FeatureSpec):
        raise TypeError(f"x must be an array, not its shape: {purpose} needs its values")
    return features


def check_rank(shape: Shape, name: str, channel_axis: int, ranks: Shape) -> None:
    if len(shape) in ranks:
        return
    spatial = "H, W" if ranks == MAP_RANKS else "1 to 3 spatial axes"
    axes = f"(N, {spatial}, C)" if channel_axis == -1 else f"(N, C, {spatial})"
    hint = ""
    if len(shape) == 2:
        index = "None, :, :, None" if channel_axis == -1 else "None, None"
        hint = f". For one (H, W) image add the batch and channel axes with {name}[{index}]"
    elif len(shape) < ranks[0]:
        hint = (
            f". For one image add the batch axis with {name}[None], and for one channel that "
            "axis too; for channels last pass channel_axis=-1"
        )
    raise ValueError(f"{name} must have the axes {axes}, got shape {options.shown(shape)}{hint}")


def _check_shape(shape: Shape, name: str, channel_axis: int, ranks: Shape) -> None:
    check_rank(shape, name, channel_axis, ranks)
    sides = shape[1:-1] if channel_axis == -1 else shape[2:]
    if 0 in sides:
        raise ValueError(f"{name} must have no empty spatial axis, got shape {shape}")
    if ranks == MAP_RANKS and largest(*sides) > limits.COORDINATE:
        raise ValueError(f"{name} must have at most 2**24 pixels a side, got shape {shape}")


def read_features(value: Any, name: str, channel_axis: int, ranks: Shape) -> Array:
    """Read an array with one of `ranks` axes, and move its channels to axis 1."""
    array = arrays.read_data(value, name)
    shape = array.shape
    if len(shape) not in ranks or 0 in shape or largest(*shape) > limits.COORDINATE:
        _check_shape(shape, name, channel_axis, ranks)
    return array.transpose(channels_to_front(len(shape))) if channel_axis == -1 else array


def warn_if_picture(x: Array, channel_axis: int, category: type[Warning]) -> bool:
    """Warn, and return True, if bytes are shaped as a picture that the call would misread."""
    if x.dtype != UINT8 or len(x.shape) > 4:
        return False
    shape = as_given(x.shape, channel_axis)
    is_batch = len(shape) == 4
    if shape[-1] in _COLOURS and min(shape[-3:-1]) > _LEAST_SIDE:
        fix = "channel_axis=-1" if is_batch else "x[None] with channel_axis=-1"
        is_misread = channel_axis == 1 or not is_batch
    else:
        fix, is_misread = "x[None]", not is_batch and shape[0] == 3 and min(shape[1:]) > _LEAST_SIDE
    if is_misread:
        axes = "(N, C, H, W)" if is_batch else "(N, C, L)" if channel_axis == 1 else "(N, L, C)"
        message = f"x looks like a picture, but its shape {shape} is read as {axes}: pass {fix}"
        warn(message, category)
    return is_misread


def read_features_or_shape(
    value: Any, name: str, channel_axis: int, ranks: Shape, gradient: Array
) -> Features:
    """Read the `x` of a backward call. A shape takes its type and order from `gradient`."""
    if not isinstance(value, tuple):
        return read_features(value, name, channel_axis, ranks)
    if isinstance(value, FeatureSpec):
        return value
    check_rank(value, name, channel_axis, ranks)
    shape = tuple([options.extent(n, f"the shape of {name}") for n in value])
    _check_shape(shape, name, channel_axis, ranks)
    if channel_axis == -1:
        shape = (shape[0], shape[-1], *shape[1:-1])
    return FeatureSpec(shape, gradient.dtype, shape[1] > 1 and order_of(gradient))


def check_result_shape(given: Array, name: str, shape: Shape, channel_axis: int) -> None:
    if given.shape != shape:
        raise ValueError(
            f"{name} must have shape {as_given(shape, channel_axis)}, "
            f"got {as_given(given.shape, channel_axis)}"
        )
