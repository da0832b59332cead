"""This module reads and checks the picture and the options of `crop`."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np

from roikernels._core.crop import Cropping
from roikernels._core.device import Array, DeviceArray, DType, HostArray
from roikernels._core.geometry import BoxKind
from roikernels._core.types import FLOAT32, FLOAT64, UINT8, is_floating, native_type
from roikernels._geometry.crops import matrix_kind
from roikernels._inputs import arrays, limits, options
from roikernels._inputs.dlpack import bfloat16

BORDERS = "constant", "replicate"
_MOST_CHANNELS = 2**16
_MOST_PLANES = 4  # A picture with no more rows, and more channels than this, is taken for planar.
# These Pillow modes do not store the grey levels or the RGB colours that they show.
_SHOWN_AS = {"1": "L", "La": "LA", "PA": "RGBA", "RGBa": "RGBA", "P": None}
_SHOWN_AS |= dict.fromkeys(("CMYK", "HSV", "LAB", "RGBX", "YCbCr"), "RGB")
_LARGEST = 1e38  # float32 must hold every option.


def read_picture(value: Any) -> Array:
    """Return the picture as a view with the axes (N, H, W, C)."""
    if type(value) is not np.ndarray and _is_pillow(value):
        value = _pillow_pixels(value)
    picture = arrays.read_data(value, "image")
    given = picture.shape
    check_picture_rank(given)
    batch, channel = (1,) * (len(given) < 4), (1,) * (len(given) < 3)
    shape = (*batch, *given, *channel)
    if not (0 < shape[1] <= limits.COORDINATE and 0 < shape[2] <= limits.COORDINATE):
        raise ValueError(f"image must have 1 to 2**24 pixels a side, got shape {given}")
    if shape[1] <= _MOST_PLANES < shape[3]:
        raise ValueError(
            f"image must have its channels last, but shape {given} looks planar. Pass "
            "np.moveaxis(image, -3, -1), or image.movedim(-3, -1) for a tensor, which copy nothing"
        )
    if shape[3] > _MOST_CHANNELS:
        raise ValueError(f"image must have at most {_MOST_CHANNELS} channels, got shape {given}")
    if isinstance(picture, DeviceArray):
        strides = (*[0] * len(batch), *picture.strides, *[0] * len(channel))
        return DeviceArray(
            picture.pointer, shape, strides, picture.dtype, picture.runtime, picture.owner
        )
    if not (picture.dtype.isnative and picture.flags.aligned):
        picture = picture.astype(native_type(picture.dtype))
    return picture.reshape(shape)


def check_picture_rank(shape: Any) -> None:
    """Refuse a picture with too few or too many axes."""
    if not 2 <= len(shape) <= 4:
        raise ValueError(
            f"image must have the axes (H, W), (H, W, C) or (N, H, W, C), got shape {shape}"
        )


def _is_pillow(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _pillow_pixels(picture: Any) -> HostArray:
    """Return the colours that a Pillow image shows. A palette gives RGB or RGBA."""
    is_raw = picture.mode not in _SHOWN_AS
    return np.asarray(picture if is_raw else picture.convert(_SHOWN_AS[picture.mode]))


def describe_crop(
    kind: BoxKind,
    matrix_rows: int,
    picture_channels: int,
    output_size: Any,
    keep_aspect: Any,
    antialias: Any,
    border: Any,
    fill: Any,
    channels: Any,
    mean: Any,
    std: Any,
    dtype: Any,
    channels_first: Any,
) -> Cropping:
    """Check the options of `crop`, and return them as its engines take them."""
    size, keep_aspect = options.size(output_size), options.flag(keep_aspect, "keep_aspect")
    if keep_aspect and kind.is_matrix:
        raise ValueError("keep_aspect must be False with matrices, which set the whole crop")
    chosen = tuple(range(picture_channels)) if channels is None else read_channels(channels)
    if max(chosen, default=-1) >= picture_channels:
        raise ValueError(
            f"channels must be below {picture_channels}, the number that image has, "
            f"got {options.shown(chosen)}"
        )
    fill, mean, std = (
        _per_channel(value, name, len(chosen))
        for value, name in ((fill, "fill"), (mean, "mean"), (std, "std"))
    )
    if any(abs(each) < 1 / _LARGEST for each in std):
        raise ValueError(f"std must not be 0, nor within 1e-38 of it, got {options.shown(std)}")
    replicate = options.choice(border, "border", BORDERS) == "replicate"
    dtype = output_type(dtype)
    return Cropping(
        size=size,
        scales=(1.0,),
        kind=matrix_kind(matrix_rows, size) if kind.is_matrix else kind,
        keep_aspect=keep_aspect,
        antialias=options.flag(antialias, "antialias"),
        replicate=replicate,
        channels=chosen,
        fill=(0.0,) * len(chosen) if replicate else fill,
        mean=mean,
        gain=tuple([1 / each for each in std]),
        dtype=dtype,
        real=FLOAT64 if dtype == FLOAT64 else FLOAT32,
        channels_first=options.flag(channels_first, "channels_first"),
    )


def _items(value: Any, name: str) -> list[Any]:
    """Return an option's numbers as a list. They may be shaped for broadcasting, as (3, 1, 1)."""
    value = options.listed(value, name)
    if not options.is_sequence(value):
        return [value]
    if value[_MOST_CHANNELS:]:
        raise ValueError(f"{name} must be a few numbers, got {options.shown(value)}")
    for _ in range(limits.LIST_DEPTH):
        if len(value) == 1 and options.is_sequence(value[0]):
            value = value[0]
        elif value and all(options.is_sequence(item) and len(item) == 1 for item in value):
            value = [item[0] for item in value]
        else:
            break
    return list(value)


def read_channels(value: Any) -> tuple[int, ...]:
    """Return the option `channels` as a tuple of indices."""
    items = _items(value, "channels")
    return tuple([options.integer(item, "channels", 0, _MOST_CHANNELS) for item in items])


def read_numbers(value: Any, name: str) -> tuple[float, ...]:
    """Return `fill`, `mean` or `std` as a tuple of floats."""
    return tuple([n if type(n) is float else options.finite(n, name) for n in _items(value, name)])


def _per_channel(value: Any, name: str, count: int) -> tuple[float, ...]:
    numbers = read_numbers(value, name)
    if len(numbers) not in (1, count):
        raise ValueError(
            f"{name} must be a number or {count} of them, one per output channel, "
            f"got {options.shown(numbers)}"
        )
    if not all(abs(number) <= _LARGEST for number in numbers):
        raise ValueError(f"{name} must be finite and within ±1e38, got {options.shown(numbers)}")
    return numbers * count if len(numbers) == 1 else numbers


def output_type(value: Any) -> DType:
    """Return the option `dtype` as a NumPy type."""
    with suppress(TypeError, ValueError):
        dtype: DType = (
            bfloat16() if isinstance(value, str) and value == "bfloat16" else np.dtype(value)
        )
        if value is not None and dtype.isnative and (is_floating(dtype) or dtype == UINT8):
            return dtype
    raise TypeError(
        f"dtype must be float16, bfloat16, float32, float64 or uint8, got {options.shown(value)}"
    )
