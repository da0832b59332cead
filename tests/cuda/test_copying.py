"""The seams of the copy, transposition and zero kernels, in the emulator."""

import numpy as np
import pytest

from roikernels._cuda.backend import CudaBackend
from tests.cuda.seams import emulated
from tests.cuda.traffic import traffic_of
from tests.emulator import RUNTIME, on_device
from tests.operators.arrays import LAYOUTS, assert_same_bits

pytestmark = pytest.mark.slow


def copied(source, target, setting="usual"):
    with emulated(setting) as kernels:
        CudaBackend(RUNTIME).copy(on_device(source), RUNTIME.wrap(target, writable=True))
        assert_same_bits(target, source.astype(target.dtype))
        return kernels()[0]


def numbers(shape, dtype="float32"):
    return np.random.default_rng(0).uniform(0, 100, shape).astype(dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_in_five_axes(layout):
    source = numbers((2, 9, 2, 3, 4))
    copied(LAYOUTS[layout](source), np.empty_like(source))


@pytest.mark.parametrize("setting", ["usual", "cramped"])
@pytest.mark.parametrize("orders", [("dense", "innermost"), ("innermost", "dense")])
@pytest.mark.parametrize("shape", [(2, 65, 7, 9), (3, 8, 8, 16)])
def test_transposition_with_partial_tiles(setting, orders, shape):
    source = LAYOUTS[orders[0]](numbers(shape))
    target = LAYOUTS[orders[1]](np.empty(shape, np.float16))
    assert copied(source, target, setting).name == "transpose"


@pytest.mark.parametrize(
    "types", [("bool", "float32"), ("int64", "float64"), ("float64", "float16"), (">f4", "<f4")]
)
def test_casts(types):
    copied(numbers((3, 8), types[0]), np.empty((3, 8), types[1]))


def test_a_broadcast_is_written_in_vectors():
    source = np.broadcast_to(numbers((3, 1)), (3, 8))
    assert dict(copied(source, np.empty((3, 8), np.float32)).defines)["WIDTH"] == 4


def test_elements_at_odd_addresses():
    records = np.zeros(5, [("flag", "u1"), ("value", "f4")])
    records["value"] = numbers(5)
    copied(records["value"], np.empty(5, np.float32))


@pytest.mark.parametrize("start", [0, 1, 15])
@pytest.mark.parametrize("size", [1, 15, 16, 17, 20000])
def test_zero_keeps_to_its_array(start, size):
    memory = np.ones(start + size + 16, np.uint8)
    with emulated("cramped"):
        CudaBackend(RUNTIME).zero(RUNTIME.wrap(memory[start : start + size], writable=True))
    assert np.flatnonzero(memory == 0).tolist() == list(range(start, start + size))


@pytest.mark.parametrize("order", ["dense", "innermost"])
def test_each_byte_is_read_once_and_written_once(order):
    source = numbers((2, 64, 8, 16))  # a ragged square repeats its last elements
    target = LAYOUTS[order](np.empty_like(source, np.float16))
    ((_, requested),) = traffic_of(lambda: copied(source, target))
    assert requested == source.nbytes + target.nbytes
