"""Hypothesis strategies for hostile calls."""

import numpy as np
from hypothesis import strategies as st

from .arrays import LAYOUTS
from .bad_options import BAD_OPTIONS
from .calls import Call
from .examples import as_kind, channel_groups, features

one_of = st.sampled_from
layouts = one_of(list(LAYOUTS.values()))
generators = st.integers(0, 2**32).map(np.random.default_rng)

# Quarters hit every rounding tie and range limit exactly.
near = st.integers(-12, 48).map(lambda n: n / 4) | st.floats(-4, 14, width=32)
far = one_of([1e-30, -1e-7, 300, -300, 40_000.5, -1e5, 2**24, -(2**24), 2**24 - 1])
wild = one_of([np.nan, np.inf, -np.inf, 2**24 + 2, 2**31, -(2**31), 2**63, 3e38, -1e300])
bad_positions = one_of([-1, 3, 0.5, np.nan, np.inf, 2**31, 2**32])


@st.composite
def mostly(draw, usual, rare, odds):
    """Hypothesis favours a few values of any range, so a generator rolls the die."""
    return draw(rare if draw(generators).integers(odds + 1) == 0 else usual)


def sizes(values, rank=2):
    return values | st.tuples(*[values] * rank)


@st.composite
def maps(draw, shape, dtype):
    x = features(draw(generators), shape, dtype)
    return draw(layouts)(x % 4 if dtype == "uint8" else x)


def counts(usual):
    return mostly(usual, st.just(0), 20)


def batch_and_channels():
    return st.tuples(counts(one_of([2, 1, 3])), counts(one_of([4, 1, 3])))


@st.composite
def edited(draw, array, values, most):
    """`array` with up to `most` of its elements replaced."""
    array = array.astype(float)
    if array.size:
        places = st.integers(0, array.size - 1)
        for place, value in draw(st.lists(st.tuples(places, values), max_size=most)):
            array.flat[place] = value
    return array


@st.composite
def positions(draw, count, limit):
    """Image indices or levels."""
    valid = draw(generators).integers(max(limit, 1), size=count)
    return draw(mostly(st.just(valid), edited(valid, bad_positions, 2), 7))


@st.composite
def box_numbers(draw, name, count, size):
    """Boxes in map pixels. They start around the map, and then some numbers go anywhere."""
    rng = draw(generators)
    corners = np.sort(rng.uniform(-0.3, 1.3, (count, 2, 2)), axis=1) * size[::-1]
    if draw(st.booleans()):
        corners = np.round(corners * 2) / 2
    upright = draw(edited(corners.reshape(count, 4), near | far, 4))
    angles = rng.choice([0, np.pi / 2, -np.pi, np.pi / 4, *rng.uniform(-7, 7, 4)], count)
    jitter = rng.uniform(-1, 1, (count, 4, 2)) * draw(one_of([0.3, 0, 0.9]))
    numbers = as_kind(name, upright, angles, jitter)
    return draw(mostly(st.just(numbers), edited(numbers, wild | far, 2), 3))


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
    scale, count = draw(one_of([1.0, 0.25, 0.3, 2.0, 2.0**-20])), draw(counts(one_of([4, 1, 6])))
    channels_of_x = channels * channel_groups(name, options)

    def draw_map():
        size = draw(st.tuples(*[one_of([7, 1, 2, 10])] * 2))
        return draw(maps((images, channels_of_x, *size), dtype))

    x = draw_map()
    numbers = draw(box_numbers(name, count, x.shape[2:]))
    numbers[:, : 4 if name == "roi_align_rotated" else None] /= scale
    options["boxes"] = draw(layouts)(np.column_stack([draw(positions(count, images)), numbers]))
    if name == "multiscale_roi_align":
        x = [x, *(draw_map() for _ in range(draw(one_of([2, 0, 1]))))]
        options["spatial_scales"] = [scale / 2**level for level in range(len(x))]
        options["levels"] = draw(st.none() | positions(count, len(x)))
        return Call(name, x, options)
    if name == "deformable_psroi_pool":
        options["offsets"] = draw(mostly(offsets(count, channels), st.none(), 5))
        if draw(st.booleans()):
            options |= {"convention": "mmcv", "sample_per_part": draw(one_of([0, -1, 1, 2, 5]))}
    return Call(name, x, options | {"spatial_scale": scale})


@st.composite
def window_calls(draw, name, dtype):
    rank = draw(st.integers(1, 3))
    size = draw(st.tuples(*[one_of([5, 1, 2, 8, 17][: 6 - rank])] * rank))
    x = draw(maps((*draw(batch_and_channels()), *size), dtype))
    if dtype != "uint8":
        rng, share = draw(generators), draw(one_of([0, 0.05, 0.9]))
        x = np.where(rng.random(x.shape) < share, draw(one_of([np.nan, -np.inf, np.inf, 0.5])), x)
        x = draw(layouts)(x)
    if name.startswith("adaptive"):
        return Call(name, x, {"output_size": draw(sizes(one_of([1, 2, 3, 7]), rank))})
    step = mostly(st.integers(1, 3), one_of([9, 1000]), 12)
    kernel = tuple(draw(mostly(st.integers(1, min(n, 4)), one_of([5, 9]), 12)) for n in size)
    pads = [mostly(st.integers(0, k - 1), one_of([2, 8]), 20) for k in kernel]
    pairs = [st.tuples(pad, pad) for pad in pads]
    options = {
        "kernel_size": kernel,
        "stride": draw(sizes(step, rank) | st.none()),
        "padding": draw(st.tuples(*pairs) | st.tuples(*pads) | one_of(["same", "VALID", 0])),
        "dilation": draw(mostly(st.just(1), sizes(step, rank), 3)),
        "ceil_mode": draw(st.booleans()),
    }
    if name == "avg_pool":
        options["count_include_pad"] = draw(st.booleans())
    return Call(name, x, options)


def bad_options(name):
    """One option with a value that is wrong whatever the rest of the call is.

    mmcv's convention would take a `sample_per_part` below 1 to be adaptive.
    """
    return one_of(
        [
            {option: value} | ({"convention": "paddle"} if option == "sample_per_part" else {})
            for option, names, values in BAD_OPTIONS
            for value in values
            if name in names and not isinstance(value, tuple)
        ]
    )
