"""Values that are equal but differ in their bits: -0 and +0, and a True of 1 or of 255."""

import numpy as np
import pytest

import roikernels
from tests.operators.arrays import LAYOUTS, assert_same_bits, both_orders, each
from tests.operators.calls import Call
from tests.operators.examples import OPERATORS, example, for_each

# One for each way of walking a window.
WINDOWS = {
    "short": ("max_pool", {"kernel_size": 3, "stride": 2, "padding": 1}),
    "long": ("max_pool", {"kernel_size": (2, 19)}),
    "adaptive": ("adaptive_max_pool", {"output_size": (3, 4)}),
    "global": ("adaptive_max_pool", {"output_size": 1}),
}


def zeros_among_negatives(dtype="float32", channels=4):
    values = np.array([-1, -1, -0.0, 0.0], dtype)
    return np.random.default_rng(0).choice(values, (3, channels, 8, 39))


def check_first_zero(backend, name, options, x):
    """The index is the first zero's, and the value may have the sign of any tied cell."""
    want, indices = Call(name, x + 0, options).expected(return_indices=True)
    call = Call(name, x, options)
    got, got_indices = call.forward(backend, return_indices=True)
    assert_same_bits(got_indices, indices)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(call.forward(backend), want)
    negative = np.where(x == 0, -np.zeros_like(x), x)
    assert np.signbit(call.but(x=negative).forward(backend)).all()


@both_orders
@pytest.mark.parametrize("window", WINDOWS)
def test_the_first_zero_of_a_window_wins(backend, window, layout):
    check_first_zero(backend, *WINDOWS[window], LAYOUTS[layout](zeros_among_negatives()))


def test_the_first_zero_wins_in_wide_pixels(backend):
    x = LAYOUTS["innermost"](zeros_among_negatives(channels=72))
    check_first_zero(backend, "max_pool", {"kernel_size": 2}, x)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("window", ["short", "global"])
def test_the_first_zero_wins_in_any_type(backend, window, dtype):
    check_first_zero(backend, *WINDOWS[window], zeros_among_negatives(dtype))


def test_the_first_zero_of_a_bin_gets_its_gradient(backend):
    x, boxes = zeros_among_negatives()[:1], [[0, 0, 38, 7]]
    assert not backend.call(roikernels.roi_pool, x, boxes, (2, 3)).any()
    grad = np.ones((1, 4, 2, 3), np.float32)
    got = backend.call(roikernels.roi_pool_backward, grad, x, boxes, (2, 3))

    def by_bin(array):
        return array.reshape(4, 2, 4, 3, 13).transpose(0, 1, 3, 2, 4).reshape(24, -1)

    np.testing.assert_array_equal(by_bin(got), np.eye(52)[(by_bin(x) == 0).argmax(axis=1)])


@for_each(OPERATORS)
def test_any_nonzero_byte_is_true(backend, name):
    call, rng = example(name, "bool"), np.random.default_rng(0)

    def with_other_bytes(x):
        return (x * rng.choice(np.array([1, 2, 255], np.uint8), x.shape)).view(bool)

    grad_output = call.upstream()
    odd = call.but(x=each(with_other_bytes, call.x))
    assert_same_bits(odd.results(backend, grad_output), call.results(backend, grad_output))
