"""Hypothesis strategies for hostile calls."""

import numpy as np
from hypothesis import strategies as st

from .arrays import LAYOUTS
from .bad_options import BAD_OPTIONS
from .calls import Call
from .examples import as_kind, channel_groups, features

one_of = st.sampled_from
layouts = one_of(list(LAYOUTS.values()))
generators = st.integers(0, 2**16).map(np.random.default_rng)

# Quarters hit every rounding tie and range limit exactly.
near = st.integers(-12, 48).map(lambda n: n / 4) | st.floats(-4, 14, width=32)
far = one_of([1e-30, -1e-7, 300, -300, 40_000.5, -1e5, 2**24, -(2**24), 2**24 - 1])
wild = one_of([np.nan, np.inf, -np.inf, 2**24 + 2, 2**31, -(2**31), 2**63, 3e38, -1e300])
bad_positions = one_of([-1, 3, 0.5, np.nan, np.inf, 2**31, 2**32])


def mostly(usual, rare, odds):
    return st.integers(0, odds).flatmap(lambda n: rare if n == odds // 2 + 1 else usual)


def sizes(values, rank=2):
    return values | st.tuples(*[values] * rank)


@st.composite
def maps(draw, shape, dtype):
    x = features(draw(generators), shape, dtype)
    return draw(layouts)(x % 4 if dtype == "uint8" else x)


@st.composite
def batch_and_channels(draw):
    empty = st.just(0)
    return draw(mostly(st.integers(1, 3), empty, 15)), draw(mostly(one_of([1, 3, 4]), empty, 15))


@st.composite
def box_numbers(draw, name):
    """One box in map pixels: sane, or with a far or wild number, or with its corners anywhere."""
    corners = np.array([draw(mostly(near, far, 12)) for _ in range(4)], float).reshape(2, 2)
    upright = (
        np.sort(corners, axis=0) if draw(mostly(st.just(True), st.just(False), 5)) else corners
    )
    angle = draw(one_of([0, np.pi / 2, -np.pi, np.pi / 4]) | st.floats(-7, 7))
    jitter = draw(generators).uniform(-1, 1, (4, 2)) * draw(one_of([0, 0.3, 0.9]))
    numbers = as_kind(name, upright.reshape(1, 4), angle, jitter)[0]
    if draw(mostly(st.just(False), st.just(True), 12)):
        numbers[draw(st.integers(0, len(numbers) - 1))] = draw(wild | far)
    return numbers


def roi_options(name):
    ratio, flag = one_of([0, -1, 1, 2, 5]), st.booleans()
    own = {
        "psroi_pool": {"convention": one_of(["paddle", "torchvision"])},
        "deformable_psroi_pool": {
            "group_size": st.none() | sizes(st.integers(1, 4)),
            "sample_per_part": one_of([1, 2, 5]),
            "trans_std": one_of([0.1, 1.0, 0.0, -0.5]),
        },
        "prroi_pool": {"position_sensitive": flag},
        "roi_perspective_transform": {
            "keep_aspect": flag,
            "output_size": sizes(st.integers(2, 10)),
        },
        "roi_align": {"sampling_ratio": ratio, "aligned": flag},
        "psroi_align": {"sampling_ratio": ratio},
        "roi_pool": {},
        "roi_align_rotated": {"sampling_ratio": ratio, "aligned": flag, "clockwise": flag},
        "multiscale_roi_align": {
            "sampling_ratio": ratio,
            "aligned": flag,
            "canonical_size": one_of([224, 32, 1]),
        },
    }
    return st.fixed_dictionaries({"output_size": sizes(st.integers(1, 4))} | own[name])


@st.composite
def offsets(draw, count, channels):
    classes = draw(one_of([1, channels or 1]))
    shape = (count, 2 * classes, draw(st.integers(1, 5)), draw(st.integers(1, 5)))
    rng = draw(generators)
    values = rng.integers(-8, 9, shape) / draw(one_of([8, 7.3]))
    values[rng.random(shape) < 0.2] = draw(st.just(0) | far | wild)
    return draw(layouts)(values)


@st.composite
def roi_calls(draw, name, dtype):
    options, (images, channels) = draw(roi_options(name)), draw(batch_and_channels())
    scale, count = draw(one_of([1.0, 0.25, 0.3, 2.0, 2.0**-20])), draw(st.integers(0, 5))

    def draw_map():
        size = draw(st.tuples(*[one_of([7, 1, 2, 10])] * 2))
        return draw(maps((images, channels * channel_groups(name, options), *size), dtype))

    def draw_positions(limit):
        return [
            draw(mostly(st.integers(0, max(limit - 1, 0)), bad_positions, 20)) for _ in range(count)
        ]

    length = as_kind(name, np.zeros((1, 4))).shape[1]
    numbers = np.reshape([draw(box_numbers(name)) for _ in range(count)], (count, length))
    numbers[:, : 4 if length == 5 else length] /= scale
    options["boxes"] = draw(layouts)(np.column_stack([draw_positions(images), numbers]))
    if name == "multiscale_roi_align":
        x = [draw_map() for _ in range(draw(st.integers(1, 3)))]
        options["spatial_scales"] = [scale / 2**level for level in range(len(x))]
        options["levels"] = np.array(draw_positions(len(x))) if draw(st.booleans()) else None
        return Call(name, x, options)
    if name == "deformable_psroi_pool":
        options["offsets"] = draw(mostly(offsets(count, channels), st.none(), 5))
    return Call(name, draw_map(), options | {"spatial_scale": scale})


@st.composite
def window_calls(draw, name, dtype):
    rank = draw(st.integers(1, 3))
    size = draw(st.tuples(*[one_of([5, 1, 2, 8, 17][: 7 - rank * 2 + (rank > 1)])] * rank))
    x = draw(maps((*draw(batch_and_channels()), *size), dtype))
    if dtype != "uint8":
        rng, share = draw(generators), draw(one_of([0, 0.05, 0.9]))
        x = np.where(rng.random(x.shape) < share, draw(one_of([np.nan, -np.inf, np.inf, 0.5])), x)
        x = draw(layouts)(x)
    if name.startswith("adaptive"):
        return Call(name, x, {"output_size": draw(sizes(one_of([1, 2, 3, 7]), rank))})
    step = mostly(st.integers(1, 3), one_of([9, 1000]), 12)
    pad = mostly(st.integers(0, 1), one_of([2, 8]), 8)
    options = {
        "kernel_size": draw(sizes(mostly(st.integers(1, 3), one_of([5, 9]), 5), rank)),
        "stride": draw(st.none() | sizes(step, rank)),
        "padding": draw(
            one_of(["same", "VALID"]) | sizes(pad, rank) | st.tuples(*[st.tuples(pad, pad)] * rank)
        ),
        "dilation": draw(mostly(st.just(1), sizes(step, rank), 2)),
        "ceil_mode": draw(st.booleans()),
    }
    if name == "avg_pool":
        options["count_include_pad"] = draw(st.booleans())
    return Call(name, x, options)


def bad_options(name):
    """One option with a value that is wrong whatever the rest of the call is."""
    return one_of(
        [
            {option: value}
            for option, names, values in BAD_OPTIONS
            for value in values
            if name in names and not isinstance(value, tuple)
        ]
    )
