"""The back ends as tests see them: where arrays go, and how results come back."""

import inspect
from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import roikernels
from roikernels._core.device import DeviceArray
from tests import emulator

_FEATURE_LIKE = ("x", "grad_output", "grad_grad_input", "offsets", "indices", "out")
_FEATURE_LIKE += ("value", "locations", "weights", "image", "weight", "bias", "mask")


@cache
def gpu_count():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount()
    except (ImportError, OSError, RuntimeError):
        return 0


def require_emulator():
    if not emulator.AVAILABLE:
        pytest.skip("the emulator needs g++ on x86-64 Linux")


def each_array(function, value):
    """Apply `function` to the arrays in nested lists, tuples and named tuples."""
    if isinstance(value, list | tuple):
        items = [each_array(function, item) for item in value]
        return getattr(value, "_make", type(value))(items)
    return function(value) if hasattr(value, "strides") and not np.isscalar(value) else value


class Cpu:
    is_gpu = False

    def __init__(self, name):
        self.name = name

    def activate(self):
        if self.name == "numba":
            pytest.importorskip("numba")
        return roikernels.cpu_backend(self.name)

    def place(self, array):
        """Put arrays where features live, keeping their strides."""
        return array

    def place_boxes(self, array):
        """Put arrays in GPU memory, if the back end has any."""
        return self.place(array)

    def fetch(self, array):
        """Bring arrays back as NumPy's, keeping their strides."""
        return array

    def call(self, function, *args, **kwargs):
        """Call a public function on NumPy arguments, for NumPy results. Boxes stay as they are."""
        return self.fetch(function(*args, **kwargs))


class Emulator(Cpu):
    is_gpu = True

    def activate(self):
        require_emulator()
        return emulator.emulate_cuda()

    def place_boxes(self, array):
        return each_array(lambda a: emulator.on_device(a) if _is_host(a) else a, array)

    def fetch(self, array):
        def written(result):
            result = result.owner if isinstance(result, DeviceArray) else result
            assert not emulator.holds_poison(result), "a result holds unwritten memory"
            return result

        return each_array(written, array)


class Cuda(Cpu):
    is_gpu = True

    def activate(self):
        return nullcontext()

    def place(self, array):
        return each_array(lambda a: to_cupy(a) if _is_host(a) else a, array)

    def fetch(self, array):
        return each_array(lambda a: a if _is_host(a) else from_cupy(a), array)

    def call(self, function, *args, **kwargs):
        names = inspect.signature(function).parameters
        first = next(name for name in names if name != "grad_output")  # Its device decides.
        moved = (*_FEATURE_LIKE, first)
        args = [
            self.place(value) if name in moved else value
            for name, value in zip(names, args, strict=False)
        ]
        placed = {k: self.place(v) if k in moved else v for k, v in kwargs.items()}
        results, out = function(*args, **placed), kwargs.get("out")

        def fetch_into_out(result):
            if result is not placed.get("out") or not _is_host(out):
                return self.fetch(result)
            out[...] = self.fetch(result)
            return out

        return each_array(fetch_into_out, results)


def _is_host(array):
    return isinstance(array, np.ndarray)


def _span(array):
    """The bytes that an array reaches below its first element, and in all."""
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    return -sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + array.itemsize


def to_cupy(array):
    """A CuPy copy with the same strides and the same offset from a 16-byte boundary."""
    import cupy

    if not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="))
    if not array.size:
        return cupy.empty(array.shape, array.dtype)
    below, size = _span(array)
    begin = byte_bounds(array)[0]
    memory = cupy.cuda.alloc(size + 16) + begin % 16
    memory.copy_from_host(begin, size)
    return cupy.ndarray(array.shape, array.dtype, memory + below, array.strides)


def from_cupy(array):
    """A NumPy copy with the same strides."""
    import cupy

    if not array.size:
        return np.empty(array.shape, array.dtype)
    below, size = _span(array)
    span = cupy.ndarray(size, np.uint8, array.data - below).get()
    return np.ndarray(array.shape, array.dtype, span, below, array.strides)


BACKENDS = {
    "numpy": Cpu("numpy"),
    "numba": Cpu("numba"),
    "emulator": Emulator("emulator"),
    "cuda": Cuda("cuda"),
}
