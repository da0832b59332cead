"""For the `grid_sample` peers: matrices that take an output's (column, row, 1) to the map."""

import numpy as np


def output_corners(size):
    height, width = size
    return np.array([[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]], np.float32)


def quad_matrices(boxes, size, scale):
    corners = boxes[:, 1:].reshape(-1, 4, 2).astype(np.float64) * scale
    points = output_corners(size)
    # Eight equations, one for each coordinate of each corner, in eight unknowns.
    system = np.zeros((len(boxes), 4, 2, 8))
    system[:, :, 0, 0:3] = system[:, :, 1, 3:6] = np.column_stack([points, np.ones(4)])
    system[..., 6:] = -corners[..., None] * points[:, None]
    solution = np.linalg.solve(system.reshape(-1, 8, 8), corners.reshape(-1, 8, 1))[..., 0]
    return np.column_stack([solution, np.ones(len(boxes))]).reshape(-1, 3, 3)


def rotated_matrices(boxes, samples, scale):
    x, y, width, height = boxes[:, 1:5].T.astype(np.float64) * scale
    cos, sin, zero = np.cos(boxes[:, 5]), np.sin(boxes[:, 5]), np.zeros(len(boxes))
    from_unit_square = [
        [width * cos, height * sin, x - 0.5],
        [-width * sin, height * cos, y - 0.5],
        [zero, zero, zero + 1],
    ]
    step, first = 1 / samples, 0.5 / samples - 0.5
    return np.moveaxis(from_unit_square, -1, 0) @ [[step, 0, first], [0, step, first], [0, 0, 1]]
