"""Chooses how the kernels that sample a picture read it, and how they write its crops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from roikernels._core.device import DType, HostArray, Shape
from roikernels._core.geometry import Size
from roikernels._core.types import BOOL, INT64, UINT8
from roikernels._numba.crop.pixels import STRETCH, WORD
from roikernels._numba.crop.sampling import ADDRESSES, scratch_size
from roikernels._numba.simd.memory import origin_of

_MOST_WOVEN = 4  # channels that one word holds, or that are interleaved in registers


def _reading(channels: Sequence[int], steps: list[int], dtype: DType) -> tuple[Any, ...]:
    """Where a pixel is read, each output channel's plane, `pixel`, and a word's unused bytes."""
    _, per_row, per_pixel, per_channel = steps
    offsets = [channel * per_channel for channel in channels]
    groups = sorted(set(offsets))
    if not groups:  # only a mask is wanted
        return [], [], (), (0, 0)
    span, room, is_bytes = groups[-1] + 1 - groups[0], WORD - abs(per_pixel), dtype in (UINT8, BOOL)
    in_words = is_bytes and abs(per_row) >= WORD and room > 0
    in_quartets = not is_bytes and span >= _MOST_WOVEN - 1 and per_pixel > 0
    if span <= _MOST_WOVEN and (in_quartets or (in_words and span <= room)):
        groups, planes = groups[:1], [offset - groups[0] for offset in offsets]
    else:
        span, planes = int(in_words), np.searchsorted(groups, offsets).tolist()
    return groups, planes, (0,) * span, (max(-per_pixel, 0), room - span) if in_words else (0, 0)


def plan_sampling(
    shape: Shape,
    strides: Shape,
    dtype: DType,
    channels: Sequence[int],
    size: Size,
    channels_first: bool,
    has_border: bool,
    norms: HostArray,
) -> tuple[tuple[Any, ...], Callable[[], tuple[Any, ...]], int]:
    """A kernel's arguments from `layout` to `woven`, its scratch, and the work of one sample.

    The picture is (N, H, W, C). `norms` has rows for the fill, the negated mean and the gain.
    """
    (rows, columns), depth = size, len(channels)
    steps = [stride // dtype.itemsize * (n > 1) for n, stride in zip(shape, strides, strict=True)]
    groups, planes, pixel, unused = _reading(channels, steps, dtype)
    count = len(groups) * max(len(pixel), 1)
    out_steps = (rows * columns, columns, 1) if channels_first else (1, columns * depth, depth)
    origin = origin_of(shape, strides, dtype.itemsize)
    layout = origin, *steps[:3], *shape[1:3], int(has_border), *unused, count, rows, columns
    woven = depth if depth <= _MOST_WOVEN and not channels_first else 1
    tables = np.array(groups, INT64), np.array(planes, INT64) * STRETCH, norms.T.ravel()
    room = scratch_size(count)
    return (
        ((*layout, depth * rows * columns, *out_steps), *tables, pixel, (0,) * woven),
        lambda: (np.empty(ADDRESSES), np.empty(room, norms.dtype)),
        2 + (1 if pixel else 4) * count,
    )
