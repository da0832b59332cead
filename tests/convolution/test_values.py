"""Deformable convolution gives the reference's numbers on every back end."""

import tracemalloc
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

import roikernels as rk
from roikernels._core.types import mean_type
from roikernels._ops import convolution_call
from tests.backends import BACKENDS, require_emulator
from tests.convolution import kernels
from tests.convolution.cases import WRT, example
from tests.emulator import emulate_cuda
from tests.operators import arrays
from tests.operators.arrays import TOLERANCE, assert_close, assert_same_bits, channels_innermost

PLAIN = {"stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "kernel": (3, 3)}
CASES = {
    "usual": example(),
    "groups within offset groups": example(outputs=6, groups=6),
    "groups across offset groups": example(groups=2, heads=3),
    "one pixel": example((3, 2, 1, 1), outputs=1, **PLAIN),
    "one tap": example((1, 3, 9, 4), kernel=(1, 1), heads=3, padding=(0, 0)),
    "whole vectors": example((1, 64, 3, 4), **PLAIN),
    "several slices": example((1, 134, 2, 3), **PLAIN),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def tiles_of(size):
    return patch.object(convolution_call, "MOST_TILE_BYTES", size)


@each_case
def test_results_and_gradients(backend, case):
    assert_close(case.results(backend), case.expected())


@pytest.mark.quick
@pytest.mark.parametrize("backend", ["numba", "emulator"], indirect=True)
def test_forward_on_the_compiled_back_ends(backend):
    assert_close(CASES["usual"].forward(backend), CASES["usual"].expected()[0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_floating_types(backend, dtype):
    case = example(dtype=dtype)
    results = case.results(backend)
    assert {result.dtype.name for result in results} == {dtype}
    assert_close(results, case.expected())


def test_each_gradient_has_the_floating_type_of_its_input(backend):
    types = dict(zip(WRT, ["uint8", "float64", "float16", "int32", "float16"], strict=True))
    case = example()
    case = case.but(**{name: abs(a).astype(types[name]) for name, a in case.arrays.items()})
    results = case.results(backend)
    assert [a.dtype for a in results] == [
        mean_type(np.dtype(t)) for t in ("uint8", *types.values())
    ]
    assert_close(results, case.expected(), tolerance=TOLERANCE["float16"])


def test_without_a_mask_or_a_bias_and_with_each_gradient_alone(backend):
    case = example()
    bare = case.but(mask=None, bias=None)
    assert_close(bare.results(backend), bare.expected())
    assert_same_bits([case.backward(backend, name) for name in WRT], list(case.backward(backend)))


def test_zero_offsets_give_a_plain_convolution_and_slopes_to_the_right(backend):
    case = example(**PLAIN).but(mask=None)
    case = case.but(offsets=case.arrays["offsets"] * 0)
    x, _, weight, bias = case.arrays.values()
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    results = case.results(backend)
    assert_close(results[0], np.einsum("ncvuij,ocij->novu", windows, weight) + bias[:, None, None])
    assert_close(results, case.expected())
    assert results[2][:, 0, 0, 1:].all()  # These taps lie at exactly -1.


def test_gradients_are_adjoints_and_match_finite_differences(backend):
    case, rng = example(dtype="float64", groups=2), np.random.default_rng(1)
    for name, gradient in zip(WRT, case.backward(backend), strict=True):
        # The result is linear in all but the offsets, so any step is exact.
        step = rng.standard_normal(gradient.shape) * (1e-7 if name == "offsets" else 1)
        ends = [case.but(**{name: case.arrays[name] + s}).forward(backend) for s in (step, -step)]
        change = np.vdot(ends[0] - ends[1], case.grad) / 2
        assert change == pytest.approx(np.vdot(gradient, step), 1e-6 if name == "offsets" else 1e-9)


@pytest.mark.parametrize("size", [1, 4000, 35_000], ids=["pixel", "run", "images"])
@pytest.mark.parametrize("layout", [np.asarray, channels_innermost])
def test_tiles(backend, size, layout):
    case = example((5 if size > 4000 else 2, 6, 5, 7), groups=2)
    with tiles_of(size):
        assert_close(case.but(x=layout(case.arrays["x"])).results(backend), case.expected())


@pytest.mark.parametrize(
    "layout", [channels_innermost, arrays.every_other, arrays.reversed_steps, arrays.offset_start]
)
def test_layouts(backend, layout):
    case = example((2, 8, 5, 7))
    moved = case.map(lambda a: layout(a) if a.ndim == 4 or layout is not channels_innermost else a)
    results = moved.results(backend)
    assert_close(results, case.expected())
    for result in results[:2]:
        assert (
            arrays.channels_to_end(result) if layout is channels_innermost else result
        ).flags.c_contiguous


@pytest.mark.parametrize("layout", [np.asarray, channels_innermost])
def test_out(backend, layout):
    case = example()
    out = layout(np.full_like(case.grad, np.nan))
    assert case.forward(backend, out=out) is out
    assert_close(out, case.expected()[0])


@pytest.mark.parametrize(("images", "channels", "outputs"), [(0, 6, 4), (2, 0, 4), (2, 6, 0)])
def test_empty_axes(backend, images, channels, outputs):
    case = example((images, channels, 5, 7), outputs)
    want = {name: np.zeros_like(array) for name, array in case.arrays.items()}
    want["bias"] = case.grad.sum((0, 2, 3))
    out = np.broadcast_to(case.arrays["bias"][:, None, None], case.grad.shape)
    assert_close(case.results(backend), [out, *want.values()])


def test_far_offsets_add_nothing(backend):
    case = example()
    far = [np.inf, -np.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 2.0**63, 1e9]
    case.arrays["offsets"].reshape(-1)[::5] = np.resize(far, case.arrays["offsets"].size // 5 + 1)
    assert_close(case.results(backend), case.expected())


@pytest.mark.parametrize(
    ("name", "value"), [("offsets", np.nan), ("mask", np.nan), ("mask", np.inf)]
)
def test_a_bad_offset_or_mask_spoils_only_its_own_pixel(backend, name, value):
    case = example()
    want = case.expected()
    case.arrays[name][1, 3, 1, 4] = value
    results = case.results(backend)
    spoilt = np.zeros(case.grad.shape, bool)
    spoilt[1, :, 1, 4] = True
    assert (~np.isfinite(results[0]) == spoilt).all()
    assert_close(np.where(spoilt, 0, results[0]), np.where(spoilt, 0, want[0]))
    for number in 1, 2, 5:
        assert_close(results[number][0], want[number][0])


def test_a_nan_pixel_reaches_no_other_group_or_image(backend):
    case = example(groups=2)
    want = case.expected()
    case.arrays["x"][1, 3:] = np.nan
    results = case.results(backend)
    assert np.isnan(results[0][1, 2:]).any()
    assert_close([results[0][0], results[0][1, :2]], [want[0][0], want[0][1, :2]])
    assert_close([results[1], results[2][1, :12]], [want[1], want[2][1, :12]])


@pytest.mark.parametrize("backend", ["numpy", "numba"], indirect=True)
def test_a_pile_on_one_pixel_keeps_its_accuracy(backend):
    offsets = np.float32(3 - np.indices((500, 500))[None])
    x, weight = np.ones((1, 1, 500, 500), np.float32), np.full((1, 1, 1, 1), 0.1, np.float32)
    grad_x = rk.deformable_conv2d_backward(x, x, offsets, weight)
    assert grad_x[0, 0, 3, 3] == pytest.approx(25_000, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "heads"), [(64, 1), (39, 3)])
def test_threads_share_one_image_and_change_no_bit(channels, heads):
    from roikernels._numba import threads

    case, results = example((1, channels, 40, 41), heads=heads, **PLAIN), []
    with (
        BACKENDS["numba"].activate(),
        patch.object(threads, "_run_on", wraps=threads._run_on) as run,
    ):
        for count in 1, 3:
            with patch.object(threads, "chosen", count):
                results.append(case.results(BACKENDS["numba"]))
    assert_same_bits(*results)
    assert [c.args[0] for c in run.mock_calls if c.args[2].__name__ == "visit_samples"] == [3] * 4


@pytest.mark.slow
def test_the_order_of_blocks_changes_no_bit_even_on_a_pile():
    require_emulator()
    case, results = example((1, 2, 17, 33), 1, heads=1, **PLAIN), []
    case.arrays["offsets"][:, :12] = np.tile(9.5 - np.indices((17, 33)), (6, 1, 1))
    for reverse in False, True:
        with emulate_cuda(reverse), tiles_of(80_000):
            results.append(case.results(BACKENDS["emulator"]))
    assert_same_bits(*results)
    assert_close(results[0], case.expected())


@pytest.mark.slow
def test_a_large_kernel_never_holds_its_columns():
    """They would take 822 MB."""
    case = example(
        (1, 64, 8, 8), 256, (7, 7), heads=1, stride=(1, 1), padding=(3, 3), dilation=(1, 1)
    )
    grown = {n: np.tile(case.arrays[n], (32, 32)) for n in ("x", "offsets", "mask")}
    large = replace(case.but(**grown), grad=np.tile(case.grad, (32, 32)))
    with BACKENDS["numba"].activate():
        case.results(BACKENDS["numba"])
        tracemalloc.start()
        results = large.backward(BACKENDS["numba"])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak - sum(result.nbytes for result in results) < 150e6


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("call", kernels.CALLS)
def test_the_benchmarked_kernels_do_not_spill(call, dtype):
    from tests.cuda.nvrtc import compile_kernel

    for kernel in {launch.kernel for launches in call(dtype, True) for launch in launches}:
        compiled = compile_kernel(kernel)
        assert (compiled.warnings, compiled.spills) == ([], 0), kernel
