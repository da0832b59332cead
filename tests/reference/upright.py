"""Operators on upright boxes. Each rule is written for one axis, then crossed with the other.

Python numbers take the type of the NumPy scalar that they meet, so every expression below that
involves a coordinate is evaluated in the geometry's type, in the order written.
"""

import math
from fractions import Fraction

import numpy as np

from .basics import add_up, bilinear_weights, each_box, geometry_type, per_axis, round_half_away
from .linear import Bin
from .maxima import Window

EVERY = slice(None)


def separable_bins(x, boxes, output_size, position_sensitive, axis_rule):
    """`axis_rule(a, b, n, P, i)` gives one bin's weights, and their derivatives in `a` and `b`."""
    height, width = per_axis(output_size)
    groups = height * width if position_sensitive else 1
    bins = (
        piece
        for k, image, box in each_box(boxes, geometry_type(x))
        for piece in box_bins(x, k, image, box, (height, width), groups, axis_rule)
    )
    return (len(boxes), x.shape[1] // groups, height, width), bins


def box_bins(x, k, image, box, size, groups, axis_rule):
    x1, y1, x2, y2 = box
    rows = [axis_rule(y1, y2, x.shape[2], size[0], i) for i in range(size[0])]
    columns = [axis_rule(x1, x2, x.shape[3], size[1], j) for j in range(size[1])]
    for i, j in np.ndindex(size):
        (wy, dy1, dy2), (wx, dx1, dx2) = rows[i], columns[j]
        factors = (wy, dx1), (dy1, wx), (wy, dx2), (dy2, wx)
        slopes = (("boxes", (k, m), np.outer(*pair)) for m, pair in enumerate(factors, 1))
        channels = slice((i * size[1] + j) % groups, None, groups)
        yield Bin((k, EVERY, i, j), image, channels, np.outer(wy, wx), slopes)


def psroi_pool_bins(x, boxes, output_size, *, spatial_scale=1.0, convention="paddle"):
    s = geometry_type(x)(spatial_scale)

    def axis_rule(a, b, n, count, i):
        if convention == "paddle":
            start, end = round_half_away(a) * s, (round_half_away(b) + 1) * s
            step = np.maximum(end - start, 0.1) / count
            edges = np.floor(step * i + start), np.ceil(step * (i + 1) + start)
            lo, hi = np.clip(edges, 0, n)
        else:
            start, end = round_half_away(a * s), round_half_away(b * s)
            step = np.maximum(end - start, 1) / count
            edges = np.floor(step * i) + start, np.ceil(step * (i + 1)) + start
            lo, hi = np.clip(edges, 0, n - 1)
        inside = (np.arange(n) >= lo) & (np.arange(n) < hi)
        return inside / max(inside.sum(), 1), np.zeros(n), np.zeros(n)

    return separable_bins(x, boxes, output_size, True, axis_rule)


def hat(u):
    return max(1 - abs(u), Fraction(0))


def hat_integral(u):
    u = min(max(u, Fraction(-1)), Fraction(1))
    return u - u * abs(u) / 2


def prroi_bins(x, boxes, output_size, *, spatial_scale=1.0, position_sensitive=False):
    s = geometry_type(x)(spatial_scale)

    def axis_rule(a, b, n, count, i):
        # Rational arithmetic stays exact however small the bin is.
        start = Fraction(float(a * s))
        step = (Fraction(float(b * s)) - start) / count
        weights, by_lo, by_hi = np.zeros((3, n))
        lo, hi = start + i * step, start + (i + 1) * step
        for p in range(max(math.floor(lo), 0), min(math.ceil(hi) + 1, n)) if step > 0 else ():
            weights[p] = weight = (hat_integral(hi - p) - hat_integral(lo - p)) / step
            by_lo[p] = (weight - hat(lo - p)) / step
            by_hi[p] = (hat(hi - p) - weight) / step
        by_b = by_lo * i / count + by_hi * (i + 1) / count
        return weights, (by_lo + by_hi - by_b) * float(s), by_b * float(s)

    return separable_bins(x, boxes, output_size, position_sensitive, axis_rule)


def bin_samples(start, size, count, i, sampling_ratio):
    """The positions of bin `i`'s samples in the RoIAlign family."""
    step = size / count
    samples = sampling_ratio if sampling_ratio > 0 else max(math.ceil(step), 0)
    t = np.arange(samples).astype(step.dtype)
    return (start + i * step) + (t + 0.5) * step / max(samples, 1)


def align_rule(s, sampling_ratio, aligned):
    def axis_rule(a, b, n, count, i):
        shift = 0.5 if aligned else 0
        start = a * s - shift
        size = (b * s - shift) - start
        held = not aligned and size < 1
        positions = bin_samples(start, s.dtype.type(1) if held else size, count, i, sampling_ratio)
        samples = max(len(positions), 1)
        weights = bilinear_weights(positions[(positions >= -1) & (positions <= n)], n)

        # A sample moves with `b` by its share of the way along the box, and with `a` by the rest.
        (moving,) = np.nonzero((positions >= 0) & (positions < n - 1))
        share = (i + (moving + 0.5) / samples) / count * (not held)
        left = np.floor(positions[moving])
        by_a, by_b = (add_up(left + 1, v, n) - add_up(left, v, n) for v in (1 - share, share))
        return weights / samples, by_a * float(s) / samples, by_b * float(s) / samples

    return axis_rule


def roi_align_bins(x, boxes, output_size, *, spatial_scale=1.0, sampling_ratio=0, aligned=True):
    rule = align_rule(geometry_type(x)(spatial_scale), sampling_ratio, aligned)
    return separable_bins(x, boxes, output_size, False, rule)


def psroi_align_bins(x, boxes, output_size, *, spatial_scale=1.0, sampling_ratio=0):
    rule = align_rule(geometry_type(x)(spatial_scale), sampling_ratio, True)
    return separable_bins(x, boxes, output_size, True, rule)


def choose_level(box, scales, canonical_size=224, canonical_level=4):
    x1, y1, x2, y2 = box
    area = (x2 - x1) * (y2 - y1)
    threshold = (1 - 2**-20) * canonical_size / 2**canonical_level
    if area < 0:
        return 0
    return max((m for m, s in enumerate(scales) if np.sqrt(area) * s >= threshold), default=0)


def multiscale_bins(
    x, boxes, output_size, *, spatial_scales, sampling_ratio=0, aligned=True, levels=None, **rule
):
    real, size = geometry_type(x[0]), per_axis(output_size)
    scales = [real(scale) for scale in spatial_scales]

    def bins():
        for k, image, box in each_box(boxes, real):
            level = choose_level(box, scales, **rule) if levels is None else int(levels[k])
            axis_rule = align_rule(scales[level], sampling_ratio, aligned)
            for piece in box_bins(x[level], k, image, box, size, 1, axis_rule):
                yield piece._replace(level=level)

    return (len(boxes), x[0].shape[1], *size), bins()


def deformable_bins(
    x,
    boxes,
    offsets,
    output_size,
    *,
    spatial_scale=1.0,
    group_size=None,
    sample_per_part=1,
    trans_std=0.1,
    convention="paddle",
):
    real, (height, width) = geometry_type(x), per_axis(output_size)
    s, std = real(spatial_scale), real(trans_std)
    group_h, group_w = per_axis(output_size if group_size is None else group_size)
    groups = group_h * group_w
    with np.errstate(over="ignore"):
        offsets = np.zeros((len(boxes), 2, 1, 1), real) if offsets is None else offsets.astype(real)
    classes, (part_h, part_w) = offsets.shape[1] // 2, offsets.shape[2:]
    per_class = x.shape[1] // groups // classes

    def paddle_rule(a, b, n, count, i, offset):
        start, end = round_half_away(a) * s - 0.5, (round_half_away(b) + 1) * s - 0.5
        size = np.maximum(end - start, 0.1)
        step, t = size / count, np.arange(sample_per_part).astype(real)
        with np.errstate(over="ignore", invalid="ignore"):
            positions = ((i * step + start) + (offset * std) * size) + t * (step / sample_per_part)
        kept = np.clip(positions[(positions >= -0.5) & (positions <= n - 0.5)], 0, n - 1)
        slope = add_up(np.ceil(kept), 1, n) - add_up(np.floor(kept), 1, n)
        samples = max(len(kept), 1)
        return bilinear_weights(kept, n) / samples, slope * float(std) * float(size) / samples

    def mmcv_rule(a, b, n, count, i, offset):
        start = a * s - 0.5
        size = (b * s - 0.5) - start
        with np.errstate(over="ignore", invalid="ignore"):
            positions = bin_samples(start + (std * size) * offset, size, count, i, sample_per_part)
        samples = max(len(positions), 1)
        weights = bilinear_weights(positions[(positions >= -1) & (positions <= n)], n)
        left = np.floor(positions[(positions >= 0) & (positions < n - 1)])
        slope = add_up(left + 1, 1, n) - add_up(left, 1, n)
        return weights / samples, slope * float(std) * float(size) / samples

    axis_rule = {"paddle": paddle_rule, "mmcv": mmcv_rule}[convention]

    def bins():
        for k, image, (x1, y1, x2, y2) in each_box(boxes, real):
            for m, i, j in np.ndindex(classes, height, width):
                part = i * part_h // height, j * part_w // width
                at_x, at_y = (k, 2 * m, *part), (k, 2 * m + 1, *part)
                wy, dy = axis_rule(y1, y2, x.shape[2], height, i, offsets[at_y])
                wx, dx = axis_rule(x1, x2, x.shape[3], width, j, offsets[at_x])
                first, last = m * per_class, (m + 1) * per_class
                group = (i * group_h // height) * group_w + j * group_w // width
                channels = slice(first * groups + group, last * groups, groups)
                slopes = ("offsets", at_x, np.outer(wy, dx)), ("offsets", at_y, np.outer(dy, wx))
                yield Bin((k, slice(first, last), i, j), image, channels, np.outer(wy, wx), slopes)

    return (len(boxes), x.shape[1] // groups, height, width), bins()


def roi_pool_windows(x, boxes, output_size, *, spatial_scale=1.0):
    # A maximum keeps the type of `x`, so no integer type makes the result float64.
    real = geometry_type(x) if x.dtype.kind == "f" else np.float32
    s, size = real(spatial_scale), per_axis(output_size)

    def cells(a, b, n, count, i):
        start = round_half_away(a * s)
        step = np.maximum(round_half_away(b * s) - start + 1, 1) / count
        lo, hi = np.clip([np.floor(step * i) + start, np.ceil(step * (i + 1)) + start], 0, n)
        return np.arange(int(lo), int(hi))

    windows = []
    for k, image, (x1, y1, x2, y2) in each_box(boxes, real):
        for i, j in np.ndindex(size):
            rows = cells(y1, y2, x.shape[2], size[0], i)
            columns = cells(x1, x2, x.shape[3], size[1], j)
            if len(rows) and len(columns):
                windows.append(Window(k, image, (i, j), [rows, columns]))
    return (len(boxes), x.shape[1], *size), windows
