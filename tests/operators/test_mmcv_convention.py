"""Deformable pooling in mmcv's convention, where it differs from Paddle's."""

import pickle

import numpy as np
import pytest

import roikernels
from tests.cuda.nvrtc import compile_kernel
from tests.cuda.recording import launches_of

from .arrays import LAYOUTS, assert_close, both_orders
from .calls import Call
from .examples import SCALE, example

NAME = "deformable_psroi_pool-mmcv"


@pytest.mark.parametrize("samples", [0, -1, 2])
def test_without_offsets_it_is_roi_align(backend, samples):
    call = example(NAME, offsets=None, sample_per_part=samples)
    options = {"output_size": (2, 3), "spatial_scale": SCALE, "sampling_ratio": samples}
    aligned = Call("roi_align", call.x, {"boxes": call.boxes} | options)
    assert_close(call.forward(backend), aligned.expected())


@pytest.mark.parametrize("samples", [0, 5])
@pytest.mark.filterwarnings("ignore::roikernels.BoxWarning")
def test_flat_and_reversed_boxes(backend, samples):
    upright = [[0, 3.2, 2, 3.2, 8], [1, 9.1, 7.3, 2.2, 1.4], [0, 2, 900, 700, 1], [1, 4, 4, 4, 4]]
    example(NAME, upright=upright, sample_per_part=samples).check(backend)


@both_orders
def test_bins_of_many_samples_on_and_far_off_the_map(backend, layout):
    upright = [
        [0, 0.3, 1.2, 190.4, 128.1],  # 64 samples on both axes
        [1, 0.3, 1.2, 193.4, 130.1],  # 65
        [1, 3, 4, 9, 8],
        [0, -310.2, 20.1, 500.3, 27.7],
        [1, -4000.5, -3000.25, 5000.75, 2000.5],
    ]
    call = example(NAME, size=(135, 200), upright=upright).map_x(LAYOUTS[layout])
    call.check(backend)
    # The mean over so large a box is too small to be noticed beside the others.
    largest = call.only_boxes([4]).map_x(lambda x: x + np.float32(1000))
    assert largest.expected().max() > 1
    assert_close(largest.forward(backend), largest.expected())


def test_the_largest_boxes_cost_no_more_than_the_map(backend):
    call = example(NAME, upright=[[0, -(2**24), -(2**24), 2**24, 2**24]] * 8)
    output, gradients = call.results(backend, np.ones((8, 4, 2, 3), np.float32))
    assert all(np.isfinite(result).all() for result in (output, *gradients))


@pytest.mark.parametrize("samples", [0, 1])
@pytest.mark.parametrize(
    ("sample", "value", "slope"),
    [(2, 5, 5), (0, 1, 1), (4, 17, 0), (-1, 1, 0), (5, 17, 0), (-1.25, 0, 0), (np.nan, 0, 0)],
)
def test_it_differentiates_to_the_right_and_not_when_clamped(
    backend, samples, sample, value, slope
):
    x = np.tile(np.arange(5, dtype=np.float32) ** 2 + 1, (1, 1, 5, 1))
    # The box is one pixel wide, and its one sample lies at its offset.
    arguments = {"boxes": np.float32([[0, 0, 2, 1, 3]]), "output_size": 1, "trans_std": 1.0}
    arguments |= {"offsets": np.float32([sample, 0]).reshape(1, 2, 1, 1), "convention": "mmcv"}
    call = Call("deformable_psroi_pool", x, arguments | {"sample_per_part": samples})
    output, (_, gradient) = call.results(backend, np.ones((1, 1, 1, 1), np.float32))
    assert (output.item(), *gradient.ravel()) == (value, slope, 0)


def test_the_pytorch_module_keeps_its_convention_when_pickled():
    import torch

    import roikernels.torch as rkt

    call = example(NAME, offsets=None)
    options = {n: v for n, v in call.arguments.items() if n not in ("boxes", "offsets")}
    layer = pickle.loads(pickle.dumps(rkt.DeformablePSRoIPool(4, **options)))
    with roikernels.cpu_backend("numpy"), torch.no_grad():
        assert_close(layer(torch.tensor(call.x), call.boxes).numpy(), call.expected())


@pytest.mark.slow
def test_the_composition_with_groups_and_adaptive_samples():
    import torch

    import roikernels.torch as rkt
    from tests.shipping.calls import Model, assert_agrees, inputs_of

    call = example(NAME, output_size=(3, 4), group_size=(2, 3))
    program = torch.export.export(Model(call), inputs_of(call))
    with roikernels.cpu_backend("numpy"):
        results = program.run_decompositions(rkt.decompositions()).module()(*inputs_of(call))
        assert_agrees(call, results)


@pytest.mark.slow
def test_jax():
    import jax

    from roikernels.jax import deformable_psroi_pool

    call = example(NAME)
    options, grad = dict(call.arguments), call.upstream()
    offsets = options.pop("offsets")
    output, back = jax.vjp(
        lambda x, offsets: deformable_psroi_pool(x, offsets=offsets, **options), call.x, offsets
    )
    assert_close(np.asarray(output), call.expected())
    call.check_gradients(map(np.asarray, back(grad)), call.expected_gradients(grad))


@pytest.mark.slow
def test_its_kernels_compile_without_a_warning_or_a_spill():
    pytest.importorskip("cupy")
    options = {"boxes": (300, 5), "output_size": 7, "convention": "mmcv", "wrt": ("x", "offsets")}
    launches = [
        *launches_of(
            "deformable_psroi_pool",
            (2, 256, 200, 304),
            "float32",
            offsets=(300, 2, 7, 7),
            group_size=1,
            **options,
        ),
        *launches_of(
            "deformable_psroi_pool", (1, 392, 38, 63), "float32", offsets=(300, 16, 7, 7), **options
        ),
    ]
    kernels = [launch.kernel for direction in launches for launch in direction]
    kernels = {kernel.name: kernel for kernel in kernels if "AXIS" in dict(kernel.defines)}
    assert len(kernels) == 5
    for kernel in kernels.values():
        compiled = compile_kernel(kernel)
        assert (compiled.warnings, compiled.spills) == ([], 0), kernel.name
