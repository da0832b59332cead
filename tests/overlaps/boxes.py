"""Boxes for the tests, and the functions of each kind."""

from typing import NamedTuple

import numpy as np
import pytest

import roikernels
from tests.reference import overlaps as reference


class Kind(NamedTuple):
    suffix: str
    numbers: int

    def functions(self, library=roikernels):
        return getattr(library, f"box_iou{self.suffix}"), getattr(library, f"nms{self.suffix}")

    iou = property(lambda self: self.functions()[0])
    nms = property(lambda self: self.functions()[1])
    true_iou = property(lambda self: self.functions(reference)[0])
    true_nms = property(lambda self: self.functions(reference)[1])

    def of(self, rows, dtype="float32"):
        """From rows of cx, cy, width, height and an angle, which upright boxes do without."""
        rows = np.array(rows, float)
        if self.numbers == 4:
            rows = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
        return rows.astype(dtype)

    def crowd(self, count, dtype="float32", objects=None, seed=0):
        """Boxes around some objects, which are spread out more if there are more of them."""
        rng, objects = np.random.default_rng(seed), objects or count // 8 + 1
        places = rng.uniform(-30, 30, (objects, 2)) * objects**0.5
        rows = np.hstack(
            [places, rng.uniform(8, 60, (objects, 2)), rng.uniform(-4, 4, (objects, 1))]
        )
        rows = rows[rng.integers(objects, size=count)]
        return self.of(rows + rng.uniform(-1, 1, (count, 5)) * [7, 7, 6, 6, 0.3], dtype)


UPRIGHT, ROTATED = Kind("", 4), Kind("_rotated", 5)
both_kinds = pytest.mark.parametrize("kind", [UPRIGHT, ROTATED], ids=["upright", "rotated"])


def scores_of(count, levels=None):
    rng = np.random.default_rng(count)
    return (rng.integers(levels, size=count) if levels else rng.random(count)).astype("float32")


def on_numpy(function, *arguments, **options):
    with roikernels.cpu_backend("numpy"):
        return function(*arguments, **options)


def assert_same(got, want):
    np.testing.assert_array_equal(got, want, strict=True)
