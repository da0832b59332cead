"""Operators that are linear in `x`: each output is a dense map of weights times one plane.

An operator is a function of its public arguments that returns the output's shape and its bins.
"""

from typing import NamedTuple

import numpy as np

from .basics import answer


class Bin(NamedTuple):
    """`output[target] = sum(x[level][image, channels] * weights)` over the spatial axes."""

    target: tuple
    image: int
    channels: slice
    weights: np.ndarray
    slopes: tuple = ()  # (input name, index in that input, derivative of the weights)
    level: int = 0


def as_levels(x):
    maps = x if isinstance(x, list | tuple) else [x]
    return [level.astype(np.float64) for level in maps]


def weigh(maps, piece, weights):
    return (maps[piece.level][piece.image, piece.channels] * weights).sum(axis=(1, 2))


def forward_of(describe):
    def forward(x, *args, **options):
        shape, bins = describe(x, *args, **options)
        maps, output = as_levels(x), np.zeros(shape)
        for piece in bins:
            output[piece.target] = weigh(maps, piece, piece.weights)
        return output

    return forward


def backward_of(describe):
    def backward(grad_output, x, boxes, *args, wrt="x", **options):
        _, bins = describe(x, boxes, *args, **options)
        maps, grad_output = as_levels(x), grad_output.astype(np.float64)
        grad_maps = [np.zeros(level.shape) for level in maps]
        gradients = {
            "x": grad_maps if isinstance(x, list | tuple) else grad_maps[0],
            "boxes": np.zeros(np.shape(boxes)),
        }
        if "offsets" in wrt:
            gradients["offsets"] = np.zeros(np.shape(args[0] if args else options["offsets"]))
        for piece in bins:
            upstream = grad_output[piece.target]
            spread = upstream[:, None, None] * piece.weights
            grad_maps[piece.level][piece.image, piece.channels] += spread
            for name, index, slope in piece.slopes:
                if name in wrt:
                    gradients[name][index] += upstream @ weigh(maps, piece, slope)
        return answer(gradients, wrt)

    return backward
