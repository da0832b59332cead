"""What is particular to deformable attention's CUDA kernels."""

from math import prod
from unittest.mock import patch

import numpy as np
import pytest

from roikernels._cuda.replay import forget_calls
from tests.attention.cases import example, on_numpy
from tests.attention.kernels import CALLS, SMALL, attention
from tests.backends import BACKENDS, require_emulator
from tests.cuda.nvrtc import compile_kernel
from tests.cuda.recording import Recorder
from tests.emulator import RUNTIME, assuming, emulate_cuda, on_device
from tests.operators.arrays import assert_close, assert_same_bits

EMULATOR = BACKENDS["emulator"]


SORTED = {"points": SMALL["points"] | {"FEW_POINTS": 0}}
each_way = pytest.mark.parametrize("tuning", [SMALL, SORTED], ids=["few", "many"])


@pytest.fixture(
    params=[
        pytest.param("emulator", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def gpu(request):
    """Unlike `backend` it is not yet active, since the emulator would take NumPy's calls too."""
    return BACKENDS[request.param]


@each_way
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"queries": 150, "shapes": ((17, 35), (8, 16), (7, 15), (1, 1))}),
        ("float16", {"queries": 200, "channels": 72, "shapes": ((9, 20), (2, 2))}),
        ("float64", {"queries": 100, "channels": 3, "shapes": ((1, 150), (70, 1))}),
        ("float32", {"queries": 40, "channels": 8, "shapes": ((130, 260),), "points": 9}),
        ("float32", {"queries": 300, "channels": 100, "shapes": ((2, 3),), "points": 40}),
    ],
    ids=str,
)
def test_several_tiles_batches_pieces_and_slices(gpu, tuning, dtype, options):
    case = example(dtype, images=1, heads=2, **options)
    want = on_numpy(case)
    with gpu.activate(), assuming(tuning):
        got = case.results(gpu)
        assert_close(got, want)
        assert_same_bits(case.but(shapes=gpu.place_boxes(np.array(case.shapes))).results(gpu), got)


@each_way
def test_wrong_shapes_on_the_gpu_give_nan(gpu, tuning):
    case = example()
    with gpu.activate(), assuming(tuning):
        for result in case.but(shapes=gpu.place_boxes(np.array(case.shapes) + 1)).results(gpu):
            assert np.isnan(result).all()


@each_way
def test_points_that_are_not_finite(gpu, tuning):
    case = example(queries=60)
    case.locations[0, :9, 0], case.locations[1, :9, 1] = np.nan, np.inf
    case.grad[0, 20, 3] = np.nan
    want = on_numpy(case)
    with gpu.activate(), assuming(tuning):
        assert_close(case.backward(gpu, "value"), want[1])


@pytest.mark.slow
@each_way
def test_the_order_of_blocks_and_lanes_changes_no_bit(tuning):
    require_emulator()
    case, results = example(queries=700, images=1, heads=1), []
    for reverse in False, True:
        with emulate_cuda(reverse, tuning):
            results.append(case.results(EMULATOR))
    assert_same_bits(*results)


def test_a_decoder_takes_two_launches_backward():
    _, backward = attention("float32", False, queries=1100)
    assert [launch.kernel.name for launch in backward] == ["point_gradients", "points_gather"]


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


def test_changing_sizes_choose_only_between_few_queries_and_many():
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
    launches = [each for call in CALLS for each in call(dtype, False)]
    for kernel in {launch.kernel for each in launches for launch in each}:
        compiled = compile_kernel(kernel)
        assert (compiled.warnings, compiled.spills, compiled.local_memory) == ([], 0, 0), kernel
        assert (
            dict(kernel.defines).get("WIDTH", 1) == 1 or compiled.loads[16] + compiled.loads[8] > 1
        ), kernel
