"""Operators that read bilinear samples off the axes: rotated boxes and quads.

Back ends may differ within rounding of a range limit, so each operator also has an `undecided`
function. It marks the outputs that the geometry's precision does not settle.
"""

import itertools
from typing import NamedTuple

import numpy as np

from .basics import each_box, geometry_type, per_axis, round_half_away
from .linear import Bin, forward_of
from .upright import EVERY, bin_samples

ROUNDINGS = 8  # A generous count of the roundings between a box and a sample's position.


def point_weights(xs, ys, height, width):
    """The total weight of each pixel in samples at `(xs, ys)`, clamped to the map."""
    weights = np.zeros((height + 1, width + 1))
    xs, ys = np.clip(xs, 0, width - 1), np.clip(ys, 0, height - 1)
    for down, right in np.ndindex(2, 2):
        rows, columns = ys.astype(int) + down, xs.astype(int) + right
        np.add.at(weights, (rows, columns), (1 - abs(ys - rows)) * (1 - abs(xs - columns)))
    return weights[:-1, :-1]


def within(xs, ys, height, width, margin):
    """Whether points lie at most `margin` beyond the outermost pixel centres."""
    across = (xs >= -margin) & (xs <= width - 1 + margin)
    return across & (ys >= -margin) & (ys <= height - 1 + margin)


def unsettled(xs, ys, x, margin, magnitude):
    """Points that rounding can take across the limit, or move visibly on the map."""
    eps = float(np.finfo(geometry_type(x)).eps)
    slack = ROUNDINGS * eps * magnitude
    surely_in = within(xs, ys, *x.shape[2:], margin - slack) & (magnitude < 500 or eps < 1e-10)
    return within(xs, ys, *x.shape[2:], margin + slack) & ~surely_in


def rotated_samples(
    x, boxes, output_size, *, spatial_scale=1.0, sampling_ratio=0, aligned=True, clockwise=False
):
    """Yield each bin's samples near the map, its count of all samples, and its box's magnitude."""
    real, (height, width) = geometry_type(x), per_axis(output_size)
    for k, image, box in each_box(boxes, real):
        cx, cy, w, h = box[:4] * real(spatial_scale)
        if aligned:
            cx, cy = cx - 0.5, cy - 0.5
        else:
            w, h = np.maximum([w, h], 1)
        angle = float(-box[4] if clockwise else box[4])
        cos, sin, cx, cy = np.cos(angle), np.sin(angle), float(cx), float(cy)
        magnitude = abs(cx) + abs(cy) + abs(float(w)) + abs(float(h)) + 1
        # Rotation keeps distances, so samples far from the map's origin on either axis miss it.
        origin_u, origin_v = -cx * cos + cy * sin, -cx * sin - cy * cos
        reach = sum(x.shape[2:]) + 4 + magnitude * 1e-5
        all_v = [bin_samples(-h / 2, h, height, i, sampling_ratio) for i in range(height)]
        all_u = [bin_samples(-w / 2, w, width, j, sampling_ratio) for j in range(width)]
        near_v = [v[abs(v - origin_v) <= reach].astype(np.float64) for v in all_v]
        near_u = [u[abs(u - origin_u) <= reach].astype(np.float64) for u in all_u]
        for i, j in np.ndindex(height, width):
            u, v = np.meshgrid(near_u[j], near_v[i])
            xs, ys = cx + u * cos + v * sin, cy - u * sin + v * cos
            yield (k, EVERY, i, j), image, xs, ys, len(all_v[i]) * len(all_u[j]), magnitude


def rotated_bins(x, boxes, output_size, **options):
    def bins():
        for target, image, xs, ys, count, _ in rotated_samples(x, boxes, output_size, **options):
            kept = within(xs, ys, *x.shape[2:], 1)
            weights = point_weights(xs[kept], ys[kept], *x.shape[2:]) / max(count, 1)
            yield Bin(target, image, EVERY, weights)

    return (len(boxes), x.shape[1], *per_axis(output_size)), bins()


def rotated_undecided(x, boxes, output_size, **options):
    undecided = np.zeros((len(boxes), 1, *per_axis(output_size)), bool)
    for target, _, xs, ys, _, magnitude in rotated_samples(x, boxes, output_size, **options):
        undecided[target] = unsettled(xs, ys, x, 1, magnitude).any()
    return undecided


class Quad(NamedTuple):
    """A strictly convex quad, and where it takes every used output cell."""

    k: int
    image: int
    matrix: np.ndarray
    xs: np.ndarray  # (h, used)
    ys: np.ndarray


def scaled_corners(x, boxes, spatial_scale):
    real = geometry_type(x)
    for k, image, box in each_box(boxes, real):
        yield k, image, (box * real(spatial_scale)).reshape(4, 2).astype(np.float64)


def sides_of(corners):
    return np.roll(corners, -1, axis=0) - corners


def turns_of(corners):
    sides = sides_of(corners)
    return np.array([a[0] * b[1] - a[1] * b[0] for a, b in itertools.pairwise([*sides, sides[0]])])


def is_convex(corners):
    return abs(np.sign(turns_of(corners)).sum()) == 4


def columns_for_aspect(corners, height):
    top, right, bottom, left = np.hypot(*sides_of(corners).T)
    return (top + bottom) * (height - 1) / (left + right)


def homography(corners, used, height):
    """Solve for the map from the unit square, about the first corner, then scale and shift it."""
    equations, values = [], []
    for (u, v), (px, py) in zip(
        [(0, 0), (1, 0), (1, 1), (0, 1)], corners - corners[0], strict=True
    ):
        equations += [[u, v, 1, 0, 0, 0, -u * px, -v * px], [0, 0, 0, u, v, 1, -u * py, -v * py]]
        values += [px, py]
    unit = np.append(np.linalg.solve(equations, values), 1).reshape(3, 3)
    shift = np.array([[1, 0, corners[0, 0]], [0, 1, corners[0, 1]], [0, 0, 1]])
    return shift @ unit / [used - 1, height - 1, 1]


def convex_quads(x, boxes, output_size, *, spatial_scale=1.0, keep_aspect=True):
    height, width = per_axis(output_size)
    for k, image, corners in scaled_corners(x, boxes, spatial_scale):
        if is_convex(corners):
            natural = round_half_away(columns_for_aspect(corners, height)) + 1
            used = int(np.clip(natural, 2, width)) if keep_aspect else width
            matrix = homography(corners, used, height)
            rows, columns = np.indices((height, used))
            px, py, pw = np.tensordot(matrix, [columns, rows, np.ones_like(rows)], 1)
            with np.errstate(divide="ignore", invalid="ignore"):
                xs, ys = px / pw, py / pw
            yield Quad(k, image, matrix, xs, ys)


def mask_margin(x):
    return 0.5 + 2**-20 * max(x.shape[2:])


def perspective_bins(x, boxes, output_size, **options):
    def bins():
        for quad in convex_quads(x, boxes, output_size, **options):
            for i, j in np.argwhere(within(quad.xs, quad.ys, *x.shape[2:], mask_margin(x))):
                weights = point_weights(quad.xs[i, j], quad.ys[i, j], *x.shape[2:])
                yield Bin((quad.k, EVERY, i, j), quad.image, EVERY, weights)

    return (len(boxes), x.shape[1], *per_axis(output_size)), bins()


def rectify(x, boxes, output_size, **options):
    """Return the output, mask, matrix and width."""
    mask = np.zeros((len(boxes), 1, *per_axis(output_size)), bool)
    matrix, width = np.zeros((len(boxes), 3, 3)), np.zeros(len(boxes), np.int64)
    for quad in convex_quads(x, boxes, output_size, **options):
        matrix[quad.k], width[quad.k] = quad.matrix, quad.xs.shape[1]
        mask[quad.k, 0, :, : width[quad.k]] = within(quad.xs, quad.ys, *x.shape[2:], mask_margin(x))
    return forward_of(perspective_bins)(x, boxes, output_size, **options), mask, matrix, width


def perspective_undecided(x, boxes, output_size, *, spatial_scale=1.0, keep_aspect=True):
    """A whole quad is undecided if it is nearly flat, or its used width is nearly a tie."""
    height, width = per_axis(output_size)
    undecided = np.zeros((len(boxes), 1, height, width), bool)
    magnitudes = {}
    for k, _, corners in scaled_corners(x, boxes, spatial_scale):
        turns, longest = abs(turns_of(corners)), np.hypot(*sides_of(corners).T).max()
        exact = (corners * 4 % 1 == 0).all() and abs(corners).max() < 256
        if turns.min() <= 1e-3 * longest**2 + 1e-12 and not (exact and turns.min() == 0):
            undecided[k] = True
        elif is_convex(corners):
            magnitudes[k] = (abs(corners).max() + 1) * turns.max() / turns.min()
            undecided[k] = keep_aspect and abs(columns_for_aspect(corners, height) % 1 - 0.5) < 1e-4
    options = {"spatial_scale": spatial_scale, "keep_aspect": keep_aspect}
    decided = np.flatnonzero(~undecided.all(axis=(1, 2, 3)))
    for quad in convex_quads(x, np.asarray(boxes)[decided], output_size, **options):
        k, used = decided[quad.k], quad.xs.shape[1]
        undecided[k, 0, :, :used] = unsettled(quad.xs, quad.ys, x, mask_margin(x), magnitudes[k])
    return undecided
