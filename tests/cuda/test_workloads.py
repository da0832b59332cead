"""What can be known of the benchmarked kernels' speed without running them on an H100."""

from math import prod

import numpy as np
import pytest

from roikernels._cuda.tuning import runtime
from tests.benchmarks.workloads import LAYOUTS, ROWS
from tests.cuda.nvrtc import compile_kernel
from tests.cuda.workloads import launches_of_row
from tests.emulator.runtime import broken_limit

pytestmark = pytest.mark.slow


# These do a few operations for each box, each tile or each result of a long sum.
SMALL_KERNELS = (
    *("normalise_boxes", "warp_prepare", "tile_lists", "largest_offsets"),
    *("add_shares", "window_finish"),
)
# CUDA's sincos keeps a table on the stack, which it touches only for a huge angle.
SINCOS_STACK = {"warp_prepare": 32}
# A position-sensitive bin reads one channel, and a page has three.
WITHOUT_CHANNEL_VECTORS = ("rfcn", "deformable", "ocr")
# Forward reads whole planes, or rows whose length is a multiple of a vector.
WITH_ROW_VECTORS = ("deformable", "stem", "transition", "video", "global")


@pytest.fixture(autouse=True)
def _needs_nvrtc():
    pytest.importorskip("cupy")


def each_type_of(names):
    types = {
        name: [ROWS[name].dtype] if ROWS[name].dtype else ["float32", "float16"] for name in names
    }
    return pytest.mark.parametrize(("name", "dtype"), [(n, t) for n in names for t in types[n]])


both_layouts = pytest.mark.parametrize("layout", LAYOUTS)


def launches(name, dtype, layout):
    forward, backward = launches_of_row(ROWS[name], dtype, layout == "nhwc")
    return forward + backward


def main_kernels(launches):
    kernels = [launch.kernel for launch in launches if launch.kernel.name not in SMALL_KERNELS]
    assert kernels
    return kernels


def assert_mostly_vectors(kernel, dtype):
    """A box is a 16-byte load too, so one such instruction would prove nothing."""
    loads = compile_kernel(kernel).loads
    # Beside the 64-bit indices of a maximum, a thread has registers for four elements.
    vector = 4 * np.dtype(dtype).itemsize if dict(kernel.defines).get("INDICES") else 16
    wide = sum(size * count for size, count in loads.items() if size >= vector)
    assert 2 * wide > sum(size * count for size, count in loads.items()), (loads, kernel)


@both_layouts
@each_type_of(ROWS)
def test_no_warning_spill_or_local_memory(name, dtype, layout):
    for launch in launches(name, dtype, layout):
        compiled = compile_kernel(launch.kernel)
        assert (compiled.warnings, compiled.spills) == ([], 0), launch.kernel
        assert compiled.local_memory <= SINCOS_STACK.get(launch.kernel.name, 0), launch.kernel


@both_layouts
@each_type_of(ROWS)
def test_launches_fill_a_large_card_and_fit_a_small_one(name, dtype, layout):
    for launch in launches(name, dtype, layout):
        assert broken_limit(launch, compile_kernel(launch.kernel).static_shared, 0) is None
        if launch.kernel.name not in SMALL_KERNELS:
            assert prod(launch.grid) >= runtime.MULTIPROCESSORS, launch


@each_type_of([name for name in ROWS if name not in WITHOUT_CHANNEL_VECTORS])
def test_innermost_channels_are_loaded_as_vectors(name, dtype):
    for kernel in main_kernels(launches(name, dtype, "nhwc")):
        # Boxes and their lists are read four bytes at a time.
        assert dtype == "float32" or 2 not in compile_kernel(kernel).loads, kernel
        assert dict(kernel.defines)["WIDTH"] >= 4, kernel
        assert_mostly_vectors(kernel, dtype)


@each_type_of(WITH_ROW_VECTORS)
def test_rows_are_loaded_as_vectors(name, dtype):
    forward, _ = launches_of_row(ROWS[name], dtype, False)
    for kernel in main_kernels(forward):
        assert_mostly_vectors(kernel, dtype)
