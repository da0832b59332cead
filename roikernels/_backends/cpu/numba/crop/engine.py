"""Chooses how a picture is read, and runs the two kernels of a call."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from roikernels._backends.cpu.numba.crop import frames, sampling
from roikernels._backends.cpu.numba.crop.pixels import STRETCH, WORD
from roikernels._backends.cpu.numba.simd.memory import flat, origin_of, spanned
from roikernels._backends.cpu.threads import run_shared
from roikernels._core.crop import MOST_SAMPLES, Cropping
from roikernels._core.device import DType, HostArray, Shape
from roikernels._core.types import BOOL, FLOAT32, FLOAT64, INT64, UINT8, quietly
from roikernels._geometry.crops import BOXES

_MOST_WOVEN = 4  # channels that one word holds, or that are interleaved in registers
_NO_IMAGES = np.empty(0, INT64)


class _Plan(NamedTuple):
    rule: tuple[int, ...]
    kernel: Any
    constants: tuple[Any, ...]
    scratch: Any
    work_per_sample: int


def _reading(cropping: Cropping, steps: list[int], dtype: DType) -> tuple[Any, ...]:
    """Where a pixel is read, each output channel's plane, `pixel`, and a word's unused bytes."""
    _, per_row, per_pixel, per_channel = steps
    offsets = [channel * per_channel for channel in cropping.channels]
    groups = sorted(set(offsets))
    span, room, is_bytes = groups[-1] + 1 - groups[0], WORD - abs(per_pixel), dtype in (UINT8, BOOL)
    in_words = is_bytes and abs(per_row) >= WORD and room > 0
    in_quartets = not is_bytes and span >= _MOST_WOVEN - 1 and per_pixel > 0
    if span <= _MOST_WOVEN and (in_quartets or (in_words and span <= room)):
        groups, planes = groups[:1], [offset - groups[0] for offset in offsets]
    else:
        span, planes = int(in_words), np.searchsorted(groups, offsets).tolist()
    return groups, planes, (0,) * span, (max(-per_pixel, 0), room - span) if in_words else (0, 0)


@lru_cache(maxsize=256)
@quietly
def _plan(cropping: Cropping, shape: Shape, strides: Shape, dtype: DType) -> _Plan:
    kind, (rows, columns), depth = cropping.kind, cropping.size, len(cropping.channels)
    is_narrow = cropping.real == FLOAT32 and not kind.is_matrix
    most = MOST_SAMPLES if cropping.antialias else 1
    rule = kind.numbers, int(is_narrow), int(cropping.keep_aspect), most, rows, columns, *shape[:3]
    if not depth or not shape[0]:
        return _Plan(rule, None, (), None, 0)

    steps = [stride // dtype.itemsize * (n > 1) for n, stride in zip(shape, strides, strict=True)]
    groups, planes, pixel, unused = _reading(cropping, steps, dtype)
    count = len(groups) * max(len(pixel), 1)
    out_steps = (
        (rows * columns, columns, 1) if cropping.channels_first else (1, columns * depth, depth)
    )
    origin, reach = origin_of(shape, strides, dtype.itemsize), int(not cropping.replicate)
    layout = origin, *steps[:3], *shape[1:3], reach, *unused, count, rows, columns
    norms = np.array([cropping.fill, np.negative(cropping.mean), cropping.gain], cropping.real)
    woven = depth if depth <= _MOST_WOVEN and not cropping.channels_first else 1
    tables = np.array(groups, INT64), np.array(planes, INT64) * STRETCH, norms.T.ravel()
    size = sampling.scratch_size(count)
    return _Plan(
        rule,
        sampling.sample_upright if kind is BOXES else sampling.sample_warped,
        ((*layout, depth * rows * columns, *out_steps), *tables, pixel, (0,) * woven),
        lambda: (np.empty(sampling.ADDRESSES), np.empty(size, cropping.real)),
        rows * (2 + (1 if pixel else 4) * count),
    )


def _crop(
    cropping: Cropping,
    picture: HostArray,
    rows: HostArray,
    image: HostArray | None,
    results: Any,
    is_checked: bool = False,
) -> bool:
    plan, (out, *extras) = _plan(cropping, picture.shape, picture.strides, picture.dtype), results
    count = len(rows)
    tables = np.empty(frames.SCRATCH + 9 * count), np.empty(frames.GRID * count, INT64)
    image = _NO_IMAGES if image is None else image
    is_plain, samples = frames.tabulate(rows, image, plan.rule, *tables, *extras)
    if not (is_plain or is_checked):
        return False
    if plan.kernel:
        data = flat(picture) if picture.flags.c_contiguous else spanned(picture)
        arguments = (
            data.view(BOOL) if picture.dtype == BOOL else data,
            flat(out),
            *tables,
            *plan.constants,
        )
        items, work = count * cropping.size[0], samples * plan.work_per_sample
        run_shared(plan.kernel, items, work, *arguments, scratch=plan.scratch)
    return True


crop_unchecked = _crop


def crop(cropping: Cropping, picture: HostArray, regions: Any, results: Any) -> None:
    _crop(cropping, picture, regions.coordinates.astype(FLOAT64), regions.image, results, True)
