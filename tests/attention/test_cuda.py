"""What is particular to deformable attention's CUDA kernels."""

from math import prod
from unittest.mock import patch

import pytest

from roikernels._ops.replay import forget_calls
from tests.attention.cases import example
from tests.attention.kernels import attention
from tests.backends import BACKENDS, require_emulator
from tests.cuda.nvrtc import compile_kernel
from tests.cuda.recording import Recorder
from tests.cuda.seams import emulated
from tests.emulator import RUNTIME, emulate_cuda, on_device
from tests.operators.arrays import assert_same_bits

EMULATOR = BACKENDS["emulator"]


@pytest.mark.slow
def test_small_tiles_and_short_chunks():
    require_emulator()
    with emulated("cramped") as launched:
        example(queries=70, images=1, heads=2).check(EMULATOR)
        assert {"points_scan", "points_chunks"} <= {kernel.name for kernel in launched()}


@pytest.mark.slow
def test_the_order_of_blocks_and_lanes_changes_no_bit():
    require_emulator()
    case, results = example(queries=700, images=1, heads=1), []
    for reverse in False, True:
        with emulate_cuda(reverse):
            results.append(case.results(EMULATOR))
    assert_same_bits(*results)


@pytest.mark.slow
def test_a_repeated_call_is_played_back_on_new_arrays():
    require_emulator()
    forget_calls()
    with emulate_cuda():
        for seed in range(4):
            case = example(seed=seed)
            with patch.object(RUNTIME, "launcher", wraps=RUNTIME.launcher) as launcher:
                got = case.map(on_device).results(EMULATOR)
            assert launcher.call_count == 2 * (seed == 2)
            assert_same_bits(got, case.results(EMULATOR))


def test_changing_sizes_choose_only_between_two_sorts():
    kernels = set()
    for n in range(1, 300, 7):
        forward, backward = attention("float16", False, ((n, n + 3), (n // 2 + 1, 5)), 9 * n)
        kernels |= {launch.kernel for launch in forward + backward}
    assert len(kernels) == len({kernel.name for kernel in kernels}) + 2


@pytest.mark.parametrize("channels", [1, 16, 32, 256])
@pytest.mark.parametrize("shapes", [((2, 2),), ((2, 2),) * 32, ((1000, 1000),)])
def test_scratch_is_within_the_limit(channels, shapes):
    sizes, empty = [], Recorder.empty

    def counted(recorder, shape, dtype, strides):
        sizes.append(prod(shape) * dtype.itemsize)
        return empty(recorder, shape, dtype, strides)

    with patch.object(Recorder, "empty", counted):
        attention("float32", False, shapes, 100_000, channels, "value")
    # The value, the locations, the weights, the upstream gradient, the result, and then scratch.
    assert sum(sizes[5:]) < 2 * sum(sizes[1:5]) + 32e6


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_usual_kernels_do_not_spill_and_load_vectors(dtype):
    pytest.importorskip("cupy")
    for kernel in {launch.kernel for each in attention(dtype, False) for launch in each}:
        compiled = compile_kernel(kernel)
        assert (compiled.warnings, compiled.spills, compiled.local_memory) == ([], 0, 0), kernel
        assert "UNROLL" not in dict(kernel.defines) or compiled.loads[16], kernel
