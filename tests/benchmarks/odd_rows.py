"""Seeded calls of many shapes for the GPU, where a cliff between the rows would otherwise hide."""

import math

import numpy as np

from tests.benchmarks.workloads import LAYOUTS, Row

# Kernel, stride and padding.
_WINDOWS = (
    *[(k, k, 0) for k in (2, 3, 4, 5, 7, 8, 16)],
    *[(k, 1, k // 2) for k in (3, 5, 7, 9, 13, 21)],
    *[(2, 1, 0), (3, 2, 0), (3, 2, 1), (4, 2, 1), (5, 2, 2), (5, 3, 0), (7, 4, 3)],
)
_LONG_WINDOWS = ((25, 10, 0), (25, 1, 12), (64, 64, 0), (100, 50, 0), (401, 160, 0))
_SIDES = {1: (500, 50_000), 2: (10, 400), 3: (16, 64)}


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def between(rng, low, high):
    """Return a log-uniform integer."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def batch_of(rng, sides, least, most):
    """Return a shape with about that many elements."""
    planes = max(between(rng, least, most) // math.prod(sides), 1)
    channels = min(pick(rng, 3, 16, 24, 32, 64, 96, 128, 256, 512, 1024), planes)
    return planes // channels, channels, *sides


def window_row(rng):
    rank = pick(rng, 1, 2, 2, 2, 2, 3)
    side = between(rng, *_SIDES[rank])
    sides = [round(side * rng.uniform(0.8, 1.3)) for _ in range(rank)]
    shape, name = batch_of(rng, sides, 2e6, 2e7), pick(rng, "avg_pool", "max_pool")
    if rng.random() < 0.25:
        name, options = f"adaptive_{name}", {"output_size": pick(rng, 1, 2, 3, 6, 7, 14)}
    else:
        windows = [w for w in _WINDOWS + _LONG_WINDOWS * (rank == 1) if 2 * w[0] <= min(sides)]
        windows = [w for w in windows if rank < 3 or w[0] <= 5]
        options = dict(zip(("kernel_size", "stride", "padding"), pick(rng, *windows), strict=True))
    return Row(f"{name} {list(options.values())} of {shape}", name, shape, options)


def windows(seed, count):
    for number in range(count):
        rng = np.random.default_rng([seed, number])
        yield (
            window_row(rng),
            pick(rng, "forward", "backward"),
            pick(rng, *LAYOUTS),
            pick(rng, "float32", "float16"),
        )
