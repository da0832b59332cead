"""Operators that take the maximum of a window. `np.argmax` picks the first NaN, or first tie."""

from typing import NamedTuple

import numpy as np

from .basics import answer


class Window(NamedTuple):
    """`output[row, :, *position]` reduces `x[image]` over the product of `cells`."""

    row: int
    image: int
    position: tuple
    cells: list  # one ascending sequence per spatial axis
    divisor: int = 0  # of a mean

    @property
    def target(self):
        return (self.row, slice(None), *self.position)

    def flat_cells(self, spatial):
        return np.ravel_multi_index(np.ix_(*self.cells), spatial).ravel()


def flat_planes(x):
    return x.reshape(*x.shape[:2], np.prod(x.shape[2:]))


def winners(x, windows):
    """Yield each window with the flat index and the value of every channel's maximum."""
    planes = flat_planes(x if x.dtype.kind in "iub" else x.astype(np.float64))
    for window in windows:
        cells = window.flat_cells(x.shape[2:])
        values = planes[window.image][:, cells]
        best = values.argmax(axis=1)
        yield window, cells[best], values[np.arange(len(best)), best]


def maximum_of(describe):
    def forward(x, *args, return_indices=False, **options):
        shape, windows = describe(x, *args, **options)
        output, indices = np.zeros(shape), np.zeros(shape, np.int64)
        for window, cells, values in winners(x, windows):
            output[window.target], indices[window.target] = values, cells
        return (output, indices) if return_indices else output

    return forward


def maximum_backward_of(describe):
    def backward(grad_output, x, *args, wrt="x", **options):
        _, windows = describe(x, *args, **options)
        gradient, grad_output = flat_planes(np.zeros(x.shape)), grad_output.astype(np.float64)
        for window, cells, _ in winners(x, windows):
            gradient[window.image, np.arange(len(cells)), cells] += grad_output[window.target]
        return answer({"x": gradient.reshape(x.shape)}, wrt)

    return backward
