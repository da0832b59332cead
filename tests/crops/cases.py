"""Pictures and regions that the tests of `crop` share."""

import numpy as np

from tests.operators.arrays import assert_close
from tests.reference import crops as reference

KINDS = "boxes", "quads", "matrices"
NORMALISED = {"channels": [2, 1, 0], "fill": [114, 0, 255], "mean": [120, 110, 100], "std": 58.0}


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def regions(kind, height=40, width=52, size=(9, 13)):
    """Inside, over each corner, far larger than the picture, tiny, and off the picture."""
    shares = [[0.2, 0.3, 0.7, 0.8], [-0.2, -0.1, 0.3, 0.4], [0.6, 0.5, 1.1, 1.2], [0, 0, 1, 1]]
    shares += [[-3, -3, 4, 4], [0.5, 0.5, 0.53, 0.56], [1.5, 0.2, 1.9, 0.6]]
    boxes = np.array(shares) * [width, height, width, height]
    if kind == "boxes":
        return {kind: boxes.astype(np.float32)}
    quads, sides = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2), boxes[:, 2:] - boxes[:, :2]
    if kind == "quads":
        shifts = np.random.default_rng(1).uniform(-0.15, 0.15, quads.shape)
        return {kind: (quads + shifts * sides[:, None]).astype(np.float32)}
    matrices = []
    for angle, (across, down), centre in zip(range(7), sides, quads.mean(axis=1), strict=True):
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        linear = np.diag([size[1] / across, size[0] / down]) @ turn
        matrices.append(np.column_stack([linear, np.array(size[::-1]) / 2 - linear @ centre]))
    return {kind: np.array(matrices)}


def whole_picture(kind, height, width, size):
    """The region that takes all of a picture to all of a crop."""
    x, y = size[1] / width, size[0] / height
    return {
        "boxes": [0, 0, width, height],
        "quads": [0, 0, width, 0, width, height, 0, height],
        "matrices": [[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2]],
    }[kind]


def assert_matches_reference(got, image, size, **options):
    output, matrix, width = reference.crop(image, size, **options)
    assert_close(got.output, output)
    assert got.matrix.dtype == np.float32
    np.testing.assert_allclose(got.matrix, matrix, rtol=1e-5, atol=1e-5)
    assert (got.width.dtype, got.width.tolist()) == (np.int64, width.tolist())
