"""Memory layouts and comparisons that the tests share."""

import numpy as np
import pytest

# The error allowed in a result, relative to its largest expected magnitude (at least 1).
TOLERANCE = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 1e-4, "float64": 1e-9}


def each(function, value):
    """Apply `function` to an array, or to every array of a list or tuple."""
    if isinstance(value, list | tuple):
        return [each(function, item) for item in value]
    return function(value)


def leaves(value):
    """Every array in a nest of lists, tuples and dictionaries."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value] if isinstance(value, np.ndarray) else []


def named_type(name):
    if name == "bfloat16":
        return np.dtype(pytest.importorskip("ml_dtypes").bfloat16)
    return np.dtype(name)


def channels_to_end(x):
    return np.moveaxis(x, 1, -1)


def channels_to_front(x):
    return np.moveaxis(x, -1, 1)


def channels_innermost(x):
    """The same channels-first array, stored as PyTorch's `channels_last`."""
    return channels_to_front(channels_to_end(x).copy())


def every_other(x):
    wide = np.full([2 * n + 1 for n in x.shape], 77, x.dtype)
    view = wide[(slice(1, None, 2),) * x.ndim]
    view[...] = x
    return view


def reversed_steps(x):
    return np.flip(np.flip(x).copy())


def offset_start(x):
    """Dense, but one element past an aligned address."""
    view = np.empty(x.size + 1, x.dtype)[1:].reshape(x.shape)
    view[...] = x
    return view


def read_only(x):
    frozen = x.copy()
    frozen.flags.writeable = False
    return frozen


def with_innermost_channels(layout):
    return lambda x: channels_to_front(layout(channels_to_end(x)))


LAYOUTS = {
    "dense": np.copy,
    "innermost": channels_innermost,
    "sliced": every_other,
    "sliced-innermost": with_innermost_channels(every_other),
    "reversed": reversed_steps,
    "reversed-innermost": with_innermost_channels(reversed_steps),
    "offset": offset_start,
    "offset-innermost": with_innermost_channels(offset_start),
    "fortran": np.asfortranarray,
    "read-only": read_only,
}
both_orders = pytest.mark.parametrize("layout", ["dense", "innermost"])


def assert_close(got, want, *, ignore=False, tolerance=None):
    """Compare within the tolerance of `got`'s type. Integers and non-finite values are exact."""
    if isinstance(want, list | tuple):
        for got_item, want_item in zip(got, want, strict=True):
            assert_close(got_item, want_item, ignore=ignore, tolerance=tolerance)
        return
    assert got.shape == want.shape
    tolerance = TOLERANCE.get(got.dtype.name, 0) if tolerance is None else tolerance
    got, want = (np.where(ignore, 0, array.astype(np.float64)) for array in (got, want))
    scale = np.abs(want[np.isfinite(want)]).max(initial=1)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)


def assert_same_bits(got, want):
    for a, b in zip(leaves(got), leaves(want), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a.tobytes() == b.tobytes()
