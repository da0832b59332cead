"""The conventions that all definitions share."""

import numpy as np


def geometry_type(x):
    """float64 if averaging `x` gives float64, else float32."""
    wide = x.dtype.itemsize == 8 or (x.dtype.kind in "iu" and x.dtype.itemsize == 4)
    return np.float64 if wide else np.float32


def per_axis(size, rank=2):
    return (int(size),) * rank if np.ndim(size) == 0 else tuple(int(n) for n in size)


def round_half_away(value):
    whole = np.trunc(value)
    return whole + np.sign(value) if abs(value - whole) >= 0.5 else whole


def each_box(boxes, real):
    """Yield the row number, the image and the coordinates in the geometry's type."""
    for k, row in enumerate(np.asarray(boxes, np.float64)):
        yield k, int(row[0]), row[1:].astype(real)


def bilinear_weights(positions, n):
    """The total weight of each of `n` pixels in samples at `positions`, clamped to the map."""
    clamped = np.clip(np.asarray(positions, np.float64), 0, n - 1)
    below = np.floor(clamped)
    share = clamped - below
    return add_up(below, 1 - share, n) + add_up(np.ceil(clamped), share, n)


def add_up(pixels, amounts, n):
    totals = np.zeros(n)
    np.add.at(totals, pixels.astype(int), amounts)
    return totals


def answer(gradients, wrt):
    return gradients[wrt] if isinstance(wrt, str) else tuple(gradients[name] for name in wrt)
