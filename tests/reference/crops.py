"""`crop` in float64, one region at a time. Regions are taken to be sound."""

import math

import numpy as np


def _homography(sources, targets):
    equations = []
    for (u, v), (x, y) in zip(sources, targets, strict=True):
        equations += [[u, v, 1, 0, 0, 0, -u * x, -v * x], [0, 0, 0, u, v, 1, -u * y, -v * y]]
    return np.append(np.linalg.solve(equations, np.ravel(targets)), 1).reshape(3, 3)


def _through(matrix, u, v):
    x, y, depth = (row[0] * u + row[1] * v + row[2] for row in matrix)
    return x / depth, y / depth


def _edges(height, width):
    return np.array([[0, 0], [width, 0], [width, height], [0, height]]) - 0.5


def _bilinear(picture, x, y, border, fill):
    total = 0
    for row in np.floor(y), np.floor(y) + 1:
        for column in np.floor(x), np.floor(x) + 1:
            near_row = np.clip(row, 0, picture.shape[0] - 1).astype(int)
            near_column = np.clip(column, 0, picture.shape[1] - 1).astype(int)
            is_read = (border == "replicate") | ((near_row == row) & (near_column == column))
            pixels = np.where(is_read[..., None], picture[near_row, near_column], fill)
            total = total + pixels * ((1 - abs(y - row)) * (1 - abs(x - column)))[..., None]
    return total


def _sample(picture, x, y, border, fill, is_matrix):
    if is_matrix or border == "replicate":
        return _bilinear(picture, x, y, border, fill)
    height, width = picture.shape[:2]
    reach = 0.5 + 2**-20 * max(height, width)
    is_on = (x >= -reach) & (x <= width - 1 + reach) & (y >= -reach) & (y <= height - 1 + reach)
    return np.where(is_on[..., None], _bilinear(picture, x, y, "replicate", fill), fill)


def crop(
    image,
    output_size,
    *,
    boxes=None,
    quads=None,
    matrices=None,
    keep_aspect=False,
    antialias=True,
    border="constant",
    fill=0,
    channels=None,
    mean=0.0,
    std=1.0,
    image_index=None,
):
    """The output (K, C, h, w), the matrices and the widths."""
    pictures = np.asarray(image if image.ndim == 4 else np.atleast_3d(image)[None], np.float64)
    pictures = pictures if channels is None else pictures[..., list(channels)]
    height, width = np.broadcast_to(output_size, 2)
    if boxes is not None:
        quads = [[[x1, y1], [x2, y1], [x2, y2], [x1, y2]] for x1, y1, x2, y2 in boxes]
    results = []
    for k, region in enumerate(np.array(quads if matrices is None else matrices, np.float64)):
        if matrices is None:
            outline = region.reshape(4, 2) - 0.5
        else:
            matrix = np.linalg.inv(np.vstack([region, [0, 0, 1]])[:3])
            outline = np.transpose(_through(matrix, *_edges(height, width).T))
        top, right, bottom, left = map(math.dist, outline, np.roll(outline, -1, axis=0))
        across, down, used = (top + bottom) / 2, (left + right) / 2, width
        if keep_aspect:
            used = min(max(math.floor(height * across / down + 0.5), 1), width)
        if matrices is None:
            matrix = _homography(_edges(height, used), outline)
        picture, tall, wide = pictures[0 if image_index is None else image_index[k]], 1, 1
        if antialias:
            sides = sum(picture.shape[:2])
            tall, wide = (
                min(max(math.ceil(length / n - 2**-10), 1), max(16, math.ceil(sides / n)))
                for length, n in ((down, height), (across, used))
            )
        rows, columns, s = np.indices((height, used, wide))
        total = 0
        for t in range(tall):
            u, v = columns + (s + 0.5) / wide - 0.5, rows + (t + 0.5) / tall - 0.5
            samples = _sample(picture, *_through(matrix, u, v), border, fill, matrices is not None)
            total = total + samples.sum(axis=2)
        output = np.zeros((height, width, picture.shape[2]))
        output[:, :used] = (total / (tall * wide) - np.array(mean)) / np.array(std)
        results.append((output.transpose(2, 0, 1), matrix / matrix[2, 2], used))
    return tuple(map(np.array, zip(*results, strict=True)))
