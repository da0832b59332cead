"""Small calls of deformable convolution."""

from dataclasses import dataclass, replace

import numpy as np

import roikernels
from tests import reference
from tests.operators.arrays import named_type

WRT = ("x", "offsets", "weight", "bias", "mask")


@dataclass(frozen=True)
class Case:
    arrays: dict
    options: dict
    grad: np.ndarray

    def but(self, **arrays):
        """The same call with other arrays, and without those that are None."""
        return replace(
            self, arrays={n: a for n, a in (self.arrays | arrays).items() if a is not None}
        )

    def map(self, function):
        arrays = {name: function(array) for name, array in self.arrays.items()}
        return replace(self, arrays=arrays, grad=function(self.grad))

    def forward(self, backend, **more):
        return backend.call(roikernels.deformable_conv2d, **self.arrays, **self.options | more)

    def backward(self, backend, wrt=None):
        given = self.arrays | self.options | {"wrt": wrt or tuple(self.arrays)}
        return backend.call(roikernels.deformable_conv2d_backward, self.grad, **given)

    def results(self, backend):
        return [self.forward(backend), *self.backward(backend)]

    def expected(self):
        given = self.arrays | self.options
        gradients = reference.deformable_conv2d_backward(self.grad, **given, wrt=tuple(self.arrays))
        return [reference.deformable_conv2d(**given), *gradients]


def example(
    shape=(2, 6, 5, 7),
    outputs=4,
    kernel=(3, 2),
    groups=1,
    heads=2,
    dtype="float32",
    stride=(2, 1),
    padding=(1, 2),
    dilation=(1, 2),
):
    """`heads` is the number of offset groups. Some samples cross each border."""
    rng, taps = np.random.default_rng(0), heads * kernel[0] * kernel[1]
    axes = zip(shape[2:], kernel, stride, padding, dilation, strict=True)
    size = [(n + 2 * pad - (k - 1) * gap - 1) // step + 1 for n, k, step, pad, gap in axes]
    arrays = {
        "x": rng.standard_normal(shape),
        "offsets": 1.5 * rng.standard_normal((shape[0], 2 * taps, *size)),
        "weight": rng.standard_normal((outputs, shape[1] // groups, *kernel)),
        "bias": rng.standard_normal(outputs),
        "mask": rng.standard_normal((shape[0], taps, *size)),
    }
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    case = Case(arrays, options, rng.standard_normal((shape[0], outputs, *size)))
    return case.map(lambda array: array.astype(named_type(dtype)))
