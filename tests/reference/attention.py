"""Deformable attention, point by point. Positions are found in the geometry's type."""

import math

import numpy as np


def _taps(value_type, shapes, locations, weights, points_per_level):
    """Each point's index, and each tap's pixel, weight, and that weight's derivatives in x, y."""
    real = np.float64 if np.result_type(value_type, np.float32) == np.float64 else np.float32
    shapes = np.asarray(shapes).astype(int).tolist()
    starts = np.cumsum([0] + [height * width for height, width in shapes])
    levels = np.repeat(range(len(shapes)), points_per_level or 1)
    for index in np.ndindex(weights.shape):
        level = levels[index[3]]
        height, width = shapes[level]
        x, y = (
            float(real(location) * real(side) - real(0.5))
            for location, side in zip(locations[index], (width, height), strict=True)
        )
        if not (-1 <= x < width and -1 <= y < height):
            continue
        for row, sign_y in (math.floor(y), -1), (math.floor(y) + 1, 1):
            for column, sign_x in (math.floor(x), -1), (math.floor(x) + 1, 1):
                if 0 <= row < height and 0 <= column < width:
                    along_x, along_y = 1 - abs(x - column), 1 - abs(y - row)
                    slopes = np.array([sign_x * along_y * width, sign_y * along_x * height])
                    yield index, starts[level] + row * width + column, along_x * along_y, slopes


def deformable_attention(value, shapes, locations, weights, *, points_per_level=None):
    images, _, heads, channels = value.shape
    out = np.zeros((images, weights.shape[1], heads, channels))
    for index, pixel, weight, _ in _taps(value.dtype, shapes, locations, weights, points_per_level):
        n, q, m = index[:3]
        out[n, q, m] += float(weights[index]) * weight * value[n, pixel, m].astype(float)
    return out.reshape(images, weights.shape[1], heads * channels)


def deformable_attention_backward(
    grad_output, value, shapes, locations, weights, *, points_per_level=None, wrt="value"
):
    given = {"value": value, "locations": locations, "weights": weights}
    gradients = {name: np.zeros(array.shape) for name, array in given.items()}
    grad = grad_output.astype(float).reshape(*grad_output.shape[:2], *value.shape[2:])
    taps = _taps(value.dtype, shapes, locations, weights, points_per_level)
    for index, pixel, weight, slopes in taps:
        n, q, m = index[:3]
        dot = grad[n, q, m] @ value[n, pixel, m].astype(float)
        gradients["value"][n, pixel, m] += float(weights[index]) * weight * grad[n, q, m]
        gradients["locations"][index] += float(weights[index]) * slopes * dot
        gradients["weights"][index] += weight * dot
    return tuple(gradients[name] for name in wrt) if isinstance(wrt, tuple) else gradients[wrt]
