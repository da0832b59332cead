"""Values that are equal but differ in their bits: -0 and +0, and a True of 1 or of 255."""

import numpy as np
import pytest

import roikernels
from tests.operators.arrays import LAYOUTS, assert_same_bits, both_orders, each
from tests.operators.calls import Call, on_cpu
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
    # With every zero made +0, the first one's index is not in doubt.
    _, indices = Call(name, x + 0, options).expected(return_indices=True)
    planes = x.reshape(*x.shape[:2], -1)
    want = np.take_along_axis(planes, indices.reshape(*x.shape[:2], -1), 2).reshape(indices.shape)
    call = Call(name, x, options)
    assert_same_bits(call.forward(backend, return_indices=True), [want, indices])
    if not backend.is_gpu:
        return assert_same_bits(call.forward(backend), want)
    # Without indices, a GPU's zero has the sign of any tied cell.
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


@on_cpu
@both_orders
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("sides", [(1, 32), (256, 4)])
def test_one_negative_zero_wins_among_many_positive_ones(backend, sides, step, layout):
    x = LAYOUTS[layout](np.zeros((1, 2, *sides), np.float32))[:, :, ::step]
    x[..., 0, 0] = -0.0
    assert np.signbit(roikernels.adaptive_max_pool(x, 1)).all()


def test_the_first_zero_of_a_bin_wins(backend):
    x = zeros_among_negatives()[:1]
    bins = x.reshape(4, 2, 4, 3, 13).transpose(0, 1, 3, 2, 4).reshape(1, 4, 2, 3, -1)
    want = np.take_along_axis(bins, (bins == 0).argmax(axis=4)[..., None], 4)[..., 0]
    assert_same_bits(backend.call(roikernels.roi_pool, x, [[0, 0, 38, 7]], (2, 3)), want)


@for_each(OPERATORS)
def test_any_nonzero_byte_is_true(backend, name):
    call, rng = example(name, "bool"), np.random.default_rng(0)

    def with_other_bytes(x):
        return (x * rng.choice(np.array([1, 2, 255], np.uint8), x.shape)).view(bool)

    grad_output = call.upstream()
    odd = call.but(x=each(with_other_bytes, call.x))
    assert_same_bits(odd.results(backend, grad_output), call.results(backend, grad_output))
