"""Calls of deformable attention, and their comparison with the reference."""

from dataclasses import dataclass, replace

import numpy as np

import roikernels
from tests import reference
from tests.backends import BACKENDS
from tests.operators.arrays import assert_close, named_type

WRT = ("value", "locations", "weights")


@dataclass(frozen=True)
class Case:
    value: np.ndarray
    shapes: object
    locations: np.ndarray
    weights: np.ndarray
    grad: np.ndarray
    points_per_level: object = None

    @property
    def arguments(self):
        return self.value, self.shapes, self.locations, self.weights

    def but(self, **changes):
        return replace(self, **changes)

    def map(self, function):
        return self.but(**{name: function(getattr(self, name)) for name in (*WRT, "grad")})

    def forward(self, backend, **options):
        options["points_per_level"] = self.points_per_level
        return backend.call(roikernels.deformable_attention, *self.arguments, **options)

    def backward(self, backend, wrt=WRT):
        options = {"points_per_level": self.points_per_level, "wrt": wrt}
        function = roikernels.deformable_attention_backward
        return backend.call(function, self.grad, *self.arguments, **options)

    def results(self, backend):
        return [self.forward(backend), *self.backward(backend)]

    def expected(self):
        options = {"points_per_level": self.points_per_level}
        backward = reference.deformable_attention_backward
        gradients = backward(self.grad, *self.arguments, **options, wrt=WRT)
        return [reference.deformable_attention(*self.arguments, **options), *gradients]

    def check(self, backend):
        got = self.results(backend)
        likes = self.value, self.value, self.locations, self.weights
        assert [a.dtype for a in got] == [a.dtype for a in likes]
        assert_close(got, self.expected())


def on_numpy(case):
    """The reference is too slow for large cases, and is held against NumPy on the small ones."""
    with BACKENDS["numpy"].activate():
        return case.results(BACKENDS["numpy"])


def example(
    dtype="float32",
    shapes=((7, 9), (4, 5), (1, 3)),
    images=2,
    queries=9,
    heads=3,
    channels=32,
    points=3,
    seed=0,
):
    """About a third of the points are partly or wholly off their level. `points` can be a list."""
    rng, dtype = np.random.default_rng(seed), named_type(dtype)
    counts = list(points) if isinstance(points, list) else None
    shape = images, queries, heads, *([sum(counts)] if counts else [len(shapes), points])
    pixels = sum(height * width for height, width in shapes)
    return Case(
        rng.standard_normal((images, pixels, heads, channels)).astype(dtype),
        shapes,
        rng.uniform(-0.2, 1.2, (*shape, 2)).astype(dtype),
        rng.standard_normal(shape).astype(dtype),
        rng.standard_normal((images, queries, heads * channels)).astype(dtype),
        counts,
    )
