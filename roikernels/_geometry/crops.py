"""The regions of `crop`, and from each one a matrix and a number of samples."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from roikernels._core.crop import LEAST_DETERMINANT, MOST_SAMPLES, SAMPLE_SLACK, Cropping
from roikernels._core.device import HostArray
from roikernels._core.geometry import BoxKind, Size
from roikernels._geometry.boxes import QUAD, UPRIGHT
from roikernels._geometry.quads import are_not_convex, from_unit_square, side_lengths
from roikernels._geometry.rounding import round_half_away

FARTHEST = 2.0**24  # an outline beyond this comes from a matrix that as good as has no inverse
BOX_CORNERS = (0, 1, 2, 1, 2, 3, 0, 3)  # which of x1, y1, x2, y2 each number of its quad is
_ALL_OFF = (
    " lie off the picture, whose width is {} and height {}. Check that they are in its pixels, "
    "x before y, and that image has the axes (H, W, C)"
)

BOXES = replace(
    UPRIGHT,
    are_odd=lambda boxes: (boxes[:, 2] <= boxes[:, 0]) | (boxes[:, 3] <= boxes[:, 1]),
    oddity="have x2 <= x1 or y2 <= y1, and are mirrored or without area give zeros",
    anchor="image",
    all_off="all boxes" + _ALL_OFF,
)
QUADS = replace(QUAD, name="quads", anchor="image", all_off="all quads" + _ALL_OFF)


@lru_cache(maxsize=64)
def matrix_kind(rows: int, size: Size) -> BoxKind:
    """Whether a matrix is sound depends on the crop's size. One that misses the picture is."""
    return replace(
        QUADS,
        name="matrices",
        numbers=3 * rows,
        lengths=0,
        meaning="the rows of a matrix",
        unit=(1, 0, 0, 0, 1, 0, 0, 0, 1)[: 3 * rows],
        as_points=(rows, 3),
        bounds=lambda matrices: (np.zeros((1, 2)), np.zeros((1, 2))),
        are_odd=lambda matrices: ~_inverted(matrices, size)[2],
        oddity="have no inverse, or a horizon that meets the crop, and give zeros",
        advice="A matrix takes the picture's pixels to the crop's, as in cv2.warpAffine",
    )


MATRICES = matrix_kind(3, (1, 1))  # for telling their form


class Frames(NamedTuple):
    """A region that gives no crop has zeros for its matrix and width."""

    matrix: HostArray  # (K, 3, 3) float64, from a crop's (column, row, 1) to the picture
    width: HostArray  # (K,)
    samples: HostArray  # (K, 2) per pixel, down and across


def _inverted(given: HostArray, size: Size) -> tuple[HostArray, HostArray, HostArray]:
    """The inverses, the outlines (K, 8), and which of those are sound."""
    forward = np.tile(np.eye(3), (len(given), 1, 1))
    forward.reshape(-1, 9)[:, : given.shape[1]] = given
    after, last = forward[:, [1, 2, 0]], forward[:, [2, 0, 1]]
    plus = after[..., [1, 2, 0]] * last[..., [2, 0, 1]]
    minus = after[..., [2, 0, 1]] * last[..., [1, 2, 0]]
    determinant = (forward[:, 0] * (plus - minus)[:, 0]).sum(axis=1)
    terms = (abs(forward[:, 0]) * (abs(plus) + abs(minus))[:, 0]).sum(axis=1)
    inverse = (plus - minus).transpose(0, 2, 1)
    inverse = inverse / inverse[:, 2:, 2:]
    u, v = np.array([[0, 1, 1, 0], [0, 0, 1, 1]]) * np.array(size)[::-1, None] - 0.5
    points = inverse[..., :1] * u + inverse[..., 1:2] * v + inverse[..., 2:]
    outline = (points[:, :2] / points[:, 2:]).transpose(0, 2, 1).reshape(-1, 8)
    is_sound = (abs(determinant) > LEAST_DETERMINANT * terms) & (points[:, 2] > 0).all(axis=1)
    return inverse, outline, is_sound & (abs(outline) <= FARTHEST).all(axis=1)


def frames_of(cropping: Cropping, regions: HostArray) -> Frames:
    (height, width), regions = cropping.size, regions.astype(np.float64)
    if cropping.kind.is_matrix:
        matrix, outline, is_sound = _inverted(regions, cropping.size)
    else:
        outline = regions.take(BOX_CORNERS, axis=1) if cropping.kind is BOXES else regions
        is_sound = ~are_not_convex(outline)
    top, right, bottom, left = side_lengths(outline)
    across, down = (top + bottom) / 2, (left + right) / 2
    used = np.full(len(regions), float(width))
    if cropping.keep_aspect:
        used = np.maximum(np.fmin(round_half_away(height * across / down), width), 1)
    if not cropping.kind.is_matrix:
        matrix = _stretched(outline, used, height)
    samples = np.ceil(np.stack([down / height, across / used], axis=1) - SAMPLE_SLACK)
    samples = np.fmin(np.fmax(samples, 1), MOST_SAMPLES if cropping.antialias else 1)
    matrix[~is_sound], used[~is_sound], samples[~is_sound] = 0, 0, 1
    return Frames(matrix, used.astype(np.int64), samples.astype(np.int64))


def _stretched(outline: HostArray, used: HostArray, height: int) -> HostArray:
    """The matrices that take the outer edges of the used columns to the outlines."""
    matrix = from_unit_square(outline - np.tile(outline[:, :2], 4))
    matrix[:, 0] /= used
    matrix[:, 1] /= height
    matrix[:, 2] += (matrix[:, 0] + matrix[:, 1]) / 2
    matrix[:2] += (outline[:, :2].T[:, None] - 0.5) * matrix[2]
    normalised: HostArray = (matrix / matrix[2, 2]).transpose(2, 0, 1)
    return normalised
