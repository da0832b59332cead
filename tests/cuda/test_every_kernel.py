"""NVRTC compiles every entry point, in every element type, for the oldest card and a recent one."""

import re
from functools import cache, partial

import pytest

from roikernels._cuda.backend import CudaBackend
from roikernels._cuda.compiler import KERNEL_FOLDER
from roikernels._cuda.launching import TYPE_NAMES
from tests.attention import kernels as attention
from tests.convolution import kernels as convolution
from tests.crops import kernels as crops
from tests.cuda.nvrtc import compile_kernel
from tests.cuda.recording import Recorder, launches_of
from tests.cuda.workloads import WORKLOADS
from tests.emulator import assuming
from tests.operators.arrays import named_type
from tests.overlaps import kernels as overlaps

pytestmark = pytest.mark.slow

ENTRY_POINTS = sorted(
    name
    for path in KERNEL_FOLDER.rglob("*.cu*")
    for name in re.findall(r"__global__[^{;]*?(\w+)\(const \w+ p\)", path.read_text())
)


def copies(dtype, channels_last):
    recorder = Recorder()
    target = recorder.array((2, 32, 9, 9), "float32", channels_last)
    for order in False, True:
        CudaBackend(recorder).copy(recorder.array(target.shape, dtype, order), target)
    CudaBackend(recorder).zero(target)
    return recorder.launches, []


MAXIMA = [
    partial(launches_of, "max_pool", (2, 16, 32, 32), kernel_size=2),
    partial(launches_of, "max_pool", (2, 16, 32, 32), kernel_size=5, return_indices=True),
    partial(launches_of, "roi_pool", (2, 16, 32, 32), boxes=(10, 5), output_size=7),
]
# With the workloads, these reach every entry point.
CALLS = [
    copies,
    *MAXIMA,
    *attention.CALLS,
    *convolution.CALLS,
    *overlaps.CALLS,
    *crops.CALLS,
    *WORKLOADS.values(),
    partial(launches_of, "psroi_align", (1, 49, 600, 800), boxes=(10, 5), output_size=7),
    partial(
        launches_of,
        "deformable_psroi_pool",
        (1, 49, 600, 800),
        boxes=(10, 5),
        offsets=(10, 2, 7, 7),
        output_size=7,
    ),
    partial(launches_of, "avg_pool", (2, 16, 32, 32), kernel_size=5, stride=1),
    partial(launches_of, "adaptive_avg_pool", (1, 2, 3000, 3000), output_size=1),
]


@cache
def kernels_of(dtype, channels_last, wide):
    """The first kernel that the calls launch for each entry point."""
    with assuming({"runtime": {"NARROW_OFFSETS": 0}} if wide else {}):
        launches = [
            call(named_type(dtype), order)
            for order in (channels_last, not channels_last)
            for call in CALLS
        ]
    ordered = [launch.kernel for pair in launches for direction in pair for launch in direction]
    return {kernel.name: kernel for kernel in reversed(ordered)}


@pytest.fixture(autouse=True)
def _needs_nvrtc():
    pytest.importorskip("cupy")


def test_no_entry_point_is_missed():
    declared = sum(path.read_text().count("__global__") for path in KERNEL_FOLDER.rglob("*.cu*"))
    assert len(ENTRY_POINTS) == declared
    assert sorted(kernels_of("float32", False, False)) == ENTRY_POINTS


# The workloads' tests compile float32 and float16 for sm_90, in both orders.
@pytest.mark.parametrize(
    ("dtype", "channels_last", "wide", "arch"),
    [
        ("bfloat16", True, False, 75),
        ("float64", False, True, 75),
        ("uint8", True, True, 90),
    ],
)
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_compiles_without_a_warning(name, dtype, channels_last, wide, arch):
    kernel = kernels_of(dtype, channels_last, wide).get(name)
    if kernel is None:  # this type is served by another entry point
        kernel = kernels_of("float32", channels_last, wide)[name]
    assert not compile_kernel(kernel, arch).warnings


@pytest.mark.parametrize("dtype", TYPE_NAMES)
def test_maxima_compile_in_every_type(dtype):
    """They alone keep every integer type, and have code of their own for newer cards."""
    turn = TYPE_NAMES.index(dtype)
    forward, _ = MAXIMA[turn % len(MAXIMA)](named_type(dtype), turn % 2 == 1, wrt=())
    for arch in 75, 90:
        assert not compile_kernel(forward[-1].kernel, arch).warnings
