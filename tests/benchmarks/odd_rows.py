"""Seeded calls of many shapes for the GPU, where a cliff between the rows would otherwise hide."""

import math

import numpy as np

from tests.benchmarks.boxes import Boxes
from tests.benchmarks.rows import attention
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


def windows(rng, small):
    rank = pick(rng, 1, 2, 2, 2, 2, 3)
    side = between(rng, *_SIDES[rank])
    sides = [round(side * rng.uniform(0.8, 1.3)) for _ in range(rank)]
    shape, name = batch_of(rng, sides, 2e6, 2e7), pick(rng, "avg_pool", "max_pool")
    if rng.random() < 0.25:
        name, options = f"adaptive_{name}", {"output_size": pick(rng, 1, 2, 3, 6, 7, 14)}
    else:
        choices = [w for w in _WINDOWS + _LONG_WINDOWS * (rank == 1) if 2 * w[0] <= min(sides)]
        choices = [w for w in choices if rank < 3 or w[0] <= 5]
        options = dict(zip(("kernel_size", "stride", "padding"), pick(rng, *choices), strict=True))
    shape = (1, 1, *sides) if small else shape
    return Row(f"{name} {list(options.values())} of {shape}", name, shape, options)


def boxes(rng, small):
    images, side = pick(rng, 1, 2, 4, 8), between(rng, 14, 200)
    shape = images, pick(rng, 3, 16, 48, 64, 100, 256), side, round(side * rng.uniform(0.7, 1.6))
    drawn = Boxes(images * between(rng, 4, 512), between(rng, 4, 24), 0.6)
    options = {"output_size": pick(rng, 3, 5, 7, 7, 14), "sampling_ratio": pick(rng, 0, 2)}
    title = f"roi_align {list(options.values())}, {drawn.count} boxes on {shape}"
    row = Row(title, "roi_align", shape, options, drawn)
    return row.shrunk() if small else row


def points(rng, small):
    """The flat baseline takes heads of 32 channels, and up to four levels."""
    height, width = between(rng, 24, 128), between(rng, 24, 200)
    shapes = [(-(-height >> n), -(-width >> n)) for n in range(pick(rng, 1, 3, 3, 4, 4))]
    shapes = [(max(h, 12), max(w, 12)) for h, w in shapes] if small else shapes
    images, queries = pick(rng, 1, 2, 4), pick(rng, 0, 100, 300, 900, 2500, 10_000)
    title = f"deformable_attention, {images} of {queries or 'all'} queries on {shapes}"
    row = attention.row(title, shapes, images if queries else 1, queries, pick(rng, 1, 2.5, 6))
    return row.shrunk() if small else row


FAMILIES = {windows: 100, boxes: 20, points: 20}


def draw(family, seed, number, small=False):
    """Return a row, and the direction, layout and type in which to run it."""
    rng = np.random.default_rng([seed, number])
    row = family(rng, small)
    direction, layout = pick(rng, "forward", "backward"), pick(rng, *LAYOUTS)
    return row, direction, layout, pick(rng, "float32", "float16")
