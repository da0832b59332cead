"""The same call gives the same bits: again, on any number of threads, in any order of blocks."""

import numpy as np
import pytest

import roikernels
from tests.emulator import emulate_cuda

from .arrays import assert_close, assert_same_bits, both_orders
from .examples import OPERATORS, busy_example, example, for_each, prepared

NAMES = [*OPERATORS, "adaptive_avg_pool-global"]


@pytest.fixture
def _restore_threads():
    count = roikernels.get_num_threads()
    yield
    roikernels.set_num_threads(count)


@both_orders
@for_each(NAMES)
def test_same_bits_on_repeat(backend, name, layout):
    call, grad_output = prepared(backend, example(name, size=(20, 24), count=70), layout)
    assert_same_bits(call.results(backend, grad_output), call.results(backend, grad_output))


@pytest.mark.usefixtures("_restore_threads")
@pytest.mark.parametrize("backend", ["numba"], indirect=True)
@pytest.mark.parametrize("images", [1, 3])
@both_orders
@for_each(NAMES)
def test_same_bits_on_any_number_of_threads(backend, name, layout, images):
    roikernels.set_num_threads(1)
    call, grad_output = prepared(backend, busy_example(name, images), layout)
    alone = call.results(backend, grad_output)
    for count in 2, 7:
        roikernels.set_num_threads(count)
        assert roikernels.get_num_threads() == count
        assert_same_bits(call.results(backend, grad_output), alone)


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
@both_orders
@for_each(NAMES)
def test_threaded_results_agree_with_numpy(backend, name, layout):
    """The reference is too slow for inputs that reach the threads and NumPy's chunks."""
    call, grad_output = prepared(backend, busy_example(name), layout)
    undecided = call.undecided()
    grad_output = np.where(undecided, 0, grad_output)
    output, gradients = call.output(backend), call.backward(backend, grad_output, wrt=call.wrt)
    with roikernels.cpu_backend("numpy"):
        assert_close(output, call.output(backend), ignore=undecided)
        assert_close(gradients, call.backward(backend, grad_output, wrt=call.wrt))


@pytest.mark.parametrize("backend", ["emulator"], indirect=True)
@both_orders
@for_each(NAMES)
def test_same_bits_when_gpu_threads_run_in_reverse(backend, name, layout):
    call, grad_output = prepared(backend, example(name, size=(20, 24), count=70), layout)
    in_order = call.results(backend, grad_output)
    with emulate_cuda(reverse=True):
        assert_same_bits(call.results(backend, grad_output), in_order)
