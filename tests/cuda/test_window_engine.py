"""The seams of the CUDA window kernels, in the emulator."""

import numpy as np
import pytest

import roikernels
from roikernels._core.geometry import Window, WindowAxis
from roikernels._core.types import FLOAT32
from roikernels._cuda.window import pool
from roikernels._cuda.window.job import ratio
from tests import reference
from tests.cuda.recording import Recorder, launches_of
from tests.cuda.seams import emulated
from tests.emulator import emulate_cuda
from tests.emulator.runtime import broken_limit
from tests.operators.arrays import LAYOUTS, assert_close, assert_same_bits

pytestmark = pytest.mark.slow


def with_ties_and_nans(shape, dtype):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 5, shape).astype(dtype)
    if x.dtype.kind == "f":
        x[rng.random(shape) < 0.02] = np.nan
        x[rng.random(shape) < 0.1] = -np.inf
        x[0, 0] = -np.inf
    return x


def check(name, shape, *args, layout="dense", dtype="float32", setting="usual", **options):
    """Compare both directions with the reference, and return the kernels that ran."""
    rng, place = np.random.default_rng(1), LAYOUTS[layout]
    is_maximum = "max" in name
    x = with_ties_and_nans(shape, dtype) if is_maximum else (9 * rng.random(shape)).astype(dtype)
    forward, backward = getattr(roikernels, name), getattr(roikernels, f"{name}_backward")
    want = getattr(reference, name)(x, *args, **options)
    grad = rng.standard_normal(want.shape).astype(np.result_type(dtype, np.float16))
    with emulated(setting) as kernels:
        assert_close(forward(place(x), *args, **options), want)
        if is_maximum:
            got = forward(place(x), *args, return_indices=True, **options)
            assert_close(got, getattr(reference, name)(x, *args, return_indices=True, **options))
        got = backward(place(grad), place(x), *args, **options)
        assert_close(got, getattr(reference, f"{name}_backward")(grad, x, *args, **options))
        return [kernel for kernel in kernels() if kernel.file.startswith("window")]


def names(kernels):
    return {kernel.name for kernel in kernels}


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize(
    ("shape", "window", "options", "vectors"),
    [
        ((2, 3, 14, 16), (3, 2, 1), {}, (1, 1)),
        ((2, 3, 9, 16), (3, 2, 0), {"dtype": "float16"}, (1, 0)),
        ((2, 3, 11, 7), (3, 1, 1), {}, (0, 0)),
        ((1, 2, 6, 8), (2, 2, 1), {}, (0, 0)),
        ((1, 2, 13, 12), (2, 1, "same"), {}, (1, 1)),
        ((1, 2, 5, 7), (2, 1, 1), {}, (0, 0)),
        ((1, 2, 5, 6, 8), (3, 2, 1), {"ceil_mode": True}, (0, 0)),
        ((2, 3, 8, 8), (2, 2, 0), {"layout": "offset"}, (0, 0)),
        ((2, 8, 7, 9), (3, 2, 1), {"layout": "innermost", "dtype": "float16"}, (0, 0)),
        ((3, 5, 13, 9), (3, 1, 1), {"layout": "innermost", "setting": "cramped"}, (0, 0)),
        ((2, 3, 24), (3, 1, "same"), {"dtype": "uint8"}, (1, 1)),
    ],
)
def test_common_windows(name, shape, window, options, vectors):
    kernels = check(name, shape, *window, **options)
    assert names(kernels) == {"window_patch"}
    defines = dict(kernels[0].defines)
    assert (defines["SOURCE_VECTOR"], defines["TARGET_VECTOR"]) == vectors


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("setting", ["usual", "cramped", "split"])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 3), (4, 6), (6, 4), (5, 1), (3, 3)])
def test_strides_and_dilations_with_and_without_common_factors(name, setting, stride, dilation):
    options = {"dilation": dilation, "ceil_mode": True, "setting": setting}
    if name == "avg_pool":
        options["count_include_pad"] = True
    kernels = check(name, (1, 2, 19, 26), (4, 5), stride, [(2, 1), (3, 0)], **options)
    assert ("window_any" if setting == "split" else "window_tile") in names(kernels)


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("setting", ["usual", "cramped"])
@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        ((2, 4, 10, 41), (5, 1, 2), {}),
        ((1, 7, 11, 19), (13, 1, 6), {"dtype": "float16"}),
        ((1, 8, 9, 30), ((4, 9), 1, [(3, 0), (0, 8)]), {"layout": "innermost"}),
        ((1, 35, 6, 2), (9, 1, 4), {"layout": "innermost"}),
        ((3, 3, 9, 11), ((2, 6), (2, 1), 0), {"layout": "innermost", "dtype": "float64"}),
        ((1, 2, 6, 7, 9), (4, 1, 1), {}),
        ((1, 5, 7, 9, 8), (2, 3, 0), {}),
        ((1, 13, 150), (8, 8, 0), {"dtype": "uint8"}),
        ((1, 3, 100, 1), ((45, 1), 1, [(20, 20), (0, 0)]), {}),
    ],
    ids=str,
)
def test_runs_lines_and_the_edges_of_tiles(name, setting, shape, window, options):
    assert names(check(name, shape, *window, setting=setting, **options)) == {"window_tile"}


@pytest.mark.parametrize("name", ["adaptive_max_pool", "adaptive_avg_pool"])
@pytest.mark.parametrize("size", [(3, 7), (20, 50), (1, 40)])
def test_adaptive_windows_across_tiles(name, size):
    assert names(check(name, (1, 3, 13, 47), size, setting="cramped")) == {"window_tile"}


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("length", [500, 501])
def test_long_windows_on_a_signal(kind, length):
    sliding = check(f"{kind}_pool", (2, 2, length), 101, 49, 50, ceil_mode=True)
    adaptive = check(f"adaptive_{kind}_pool", (2, 2, length), 7)
    assert sliding[0].name == adaptive[0].name == "global_forward"


def test_every_tiling_fits_the_smallest_card():
    rng = np.random.default_rng(0)

    def between(low, high):
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    for _ in range(2000):
        sides = [between(1, 3000 // n**2) for n in range(1, rng.integers(2, 5))][::-1]
        kernel = [between(1, 2 * side + 8) for side in sides]
        options = {"kernel_size": kernel, "stride": rng.choice([1, 1, 2, 7]), "padding": "same"}
        name = rng.choice(["max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"])
        options = {"output_size": kernel} if "adaptive" in name else options
        shape = between(1, 9), between(1, 700), *sides
        dtype = rng.choice(["uint8", "float16", "float32", "float64"])
        forward, backward = launches_of(name, shape, dtype, rng.random() < 0.5, **options)
        for launch in forward + backward:
            defines = dict(launch.kernel.defines)
            if launch.kernel.name == "window_tile":
                offset = 4 if defines["OFFSET"] == "int32" else 8
                tables = defines["THREADS"] * (9 * offset // defines["RUN_Y"] + 16)
                assert broken_limit(launch, tables, 0) is None, (name, shape, dtype, options)


@pytest.mark.parametrize("name", ["adaptive_max_pool", "adaptive_avg_pool"])
@pytest.mark.parametrize(("channels", "layout"), [(3, "dense"), (12, "innermost")])
def test_large_windows_are_split_among_blocks(name, channels, layout):
    for shape, size in [((5, 9, 13), (2, 2, 3)), ((1, 2, 3), (3, 7, 8))]:
        kernels = check(name, (1, channels, *shape), size, layout=layout, setting="split")
        assert names(kernels) == {"window_any", "window_finish"}


@pytest.mark.parametrize("name", ["adaptive_max_pool", "adaptive_avg_pool"])
@pytest.mark.parametrize("shape", [(2, 4, 7, 7), (4, 75, 3, 3), (1, 4, 33, 31), (1, 3, 7, 7)])
def test_planes_that_straddle_vectors(name, shape):
    assert names(check(name, shape, 1)) == {"global_forward", "global_backward"}


@pytest.mark.parametrize("name", ["adaptive_max_pool", "adaptive_avg_pool"])
def test_global_pooling_with_channels_last(name):
    kernels = check(name, (3, 12, 7, 7), 1, layout="innermost", setting="cramped")
    assert "global_backward" in names(kernels)


@pytest.mark.parametrize(
    ("kernel", "names_run"),
    [((4, 5), {"window_tile"}), ((9, 8), {"global_forward", "global_backward"})],
)
def test_a_stated_divisor(kernel, names_run):
    assert names(check("avg_pool", (2, 3, 9, 8), kernel, 2, divisor_override=7)) == names_run


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("max_pool", {"kernel_size": 3, "stride": 2, "padding": 1}),
        ("avg_pool", {"kernel_size": 3, "stride": 1, "padding": 1}),
        ("avg_pool", {"kernel_size": 2, "ceil_mode": True}),
        ("max_pool", {"kernel_size": 5, "stride": 1, "padding": "same"}),
        ("adaptive_avg_pool", {"output_size": 7}),
    ],
)
def test_changing_sizes_compile_a_few_modules(name, options, channels_last):
    sides = np.random.default_rng(0).integers(50, 700, (200, 2)).tolist()
    calls = [launches_of(name, (2, 64, *two), "float32", channels_last, **options) for two in sides]
    for direction in zip(*calls, strict=True):
        kernels = {launch.kernel for launches in direction for launch in launches}
        # A maximum's backward also runs a forward kernel.
        for backward in 0, 1:
            own = {k.defines for k in kernels if dict(k.defines)["BACKWARD"] == backward}
            assert len(own) <= 5


def test_a_long_sum_stays_accurate():
    x = np.full((1, 1, 1200, 1200), 0.1, np.float32)
    with emulated():
        assert roikernels.adaptive_avg_pool(x, 1).item() == pytest.approx(0.1, rel=1e-6)


def test_wide_windows_sum_accurately():
    x = np.full((1, 1, 2, 3000), 0.1, np.float32)
    with emulated() as kernels:
        assert_close(roikernels.avg_pool(x, (1, 2001), (1, 3)), np.full((1, 1, 2, 334), 0.1))
        assert names(kernels()) == {"window_tile"}


def test_a_huge_kernel_costs_only_its_taps_on_the_input():
    x, kernel = np.arange(6, dtype=np.float32).reshape(1, 1, 2, 3), 2**20
    with emulated():
        got = roikernels.avg_pool(x, kernel, 1, "same")
        grad = roikernels.avg_pool_backward(np.ones_like(x), x, kernel, 1, "same")
    assert_close(got, np.full(x.shape, 2.5))
    assert_close(grad, np.ones(x.shape))


@pytest.mark.parametrize("window", [(3, 2, 1), ((4, 5), 3, 1), ((14, 16), 1, 0)])
def test_wrong_indices_only_lose_their_gradient(window):
    x = np.random.default_rng(2).random((2, 3, 14, 16), np.float32)
    with emulated():
        out, indices = roikernels.max_pool(x, *window, return_indices=True)
        for error in (2**32, -(2**32), -(2**63), 14 * 16, 2**31):
            wrong = indices.copy()
            wrong[0] += error
            got = roikernels.max_pool_backward(out, x, *window, indices=wrong)
            want = roikernels.max_pool_backward(out, x, *window, indices=indices)
            want[0] = 0
            assert_same_bits(got, want)


@pytest.mark.parametrize("layout", ["dense", "innermost"])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 2)])
def test_indices_that_no_maximum_gives(stride, dilation, layout):
    """Each names any cell near its window, and counts only if that is one of the window's taps."""
    rng, options = np.random.default_rng(3), {"stride": stride, "padding": 2, "dilation": dilation}
    want = np.zeros((1, 4, 13, 18))
    grad = rng.standard_normal(reference.max_pool(want, 5, **options).shape)
    *planes, down, across = np.indices(grad.shape)
    starts = np.array([down, across]) * stride - 2
    last = np.reshape([12, 17], (2, 1, 1, 1, 1))
    cells = np.clip(starts + rng.integers(-2, 5 * dilation + 2, starts.shape), 0, last)
    is_tap = np.isin(cells - starts, np.arange(5) * dilation).all(0)
    np.add.at(want, (*planes, *cells), grad * is_tap)
    grad, indices = map(LAYOUTS[layout], (grad.astype(np.float32), cells[0] * 18 + cells[1]))
    with emulated():
        got = roikernels.max_pool_backward(grad, want.shape, 5, indices=indices, **options)
    assert_close(got, want)


def test_a_line_that_two_threads_carry_is_written_by_one():
    """Odd indices in image 0 make its threads sum in another order than image 1's others do."""
    rng, shape, results = np.random.default_rng(1), (3, 1, 44, 44), []
    out, indices = reference.max_pool(rng.normal(size=shape), 5, 1, return_indices=True)
    indices[0, 0] = np.tensordot([44, 1], np.indices((40, 40)) + rng.integers(0, 5, (2, 40, 40)), 1)
    grad = rng.normal(size=out.shape).astype(np.float32)
    for reverse in False, True:
        with emulate_cuda(reverse):
            results.append(roikernels.max_pool_backward(grad, shape, 5, 1, indices=indices))
    assert_same_bits(*results)


def test_64_bit_integers_are_not_rounded():
    x = (2**62 + np.array([0, 1, 3, 2])).reshape(1, 1, 4)
    with emulated():
        assert (roikernels.max_pool(x, 2) - 2**62).tolist() == [[[1, 3]]]


@pytest.mark.parametrize(
    "axis",
    [
        WindowAxis(2**31 + 2, 2**30 + 1, 2, 2),
        WindowAxis(2**31 + 2, 1, 2**31 + 2),
        WindowAxis(2**31 + 2, 7, 0),
        WindowAxis(4, 4, 2**20, before=2**32, after=2**32, dilation=2**13),
    ],
)
def test_positions_past_32_bits_get_wide_offsets(axis):
    recorder = Recorder()
    x, out = (recorder.array((1, 1, n), FLOAT32) for n in axis[:2])
    pool(recorder, Window((axis,), False), x, out, None, False, False)
    assert {dict(launch.kernel.defines)["OFFSET"] for launch in recorder.launches} == {"int64"}


def test_a_ratio_estimates_a_product_past_64_bits_to_within_one():
    numerator, denominator, n = 2**40 + 12345, 2**37 - 1, 2**36 + 7
    whole, _, _, scaled = ratio(numerator, denominator)
    estimate = n * whole + (n * scaled >> 64)
    assert n * numerator // denominator - estimate in (0, 1)
