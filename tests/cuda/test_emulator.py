"""The emulator finds planted bugs, and its built-in functions do what a GPU's do."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

import roikernels
from roikernels._core.device import Kernel, Launch
from tests.backends import BACKENDS, from_cupy, require_emulator, to_cupy
from tests.emulator import EmulatedRuntime, KernelError, emulate_cuda, holds_poison

pytestmark = pytest.mark.slow

PLANTED = str(Path(__file__).with_name("planted.cu"))
FIELDS = {
    "x": ctypes.c_void_p,
    "out": ctypes.c_void_p,
    "bug": ctypes.c_int,
    "scale": ctypes.c_float,
}
X = np.arange(1, 65, dtype=np.float32)


def twin(fields):
    return type("Params", (ctypes.Structure,), {"_fields_": list(fields.items())})


Params = twin(FIELDS)


def launch_of(name, grid=(1, 1, 1), block=(64, 1, 1), shared_bytes=256):
    return Launch(Kernel(PLANTED, name), grid, block, shared_bytes)


def emulate(launch, bug=0, x=X, size=64, reverse=False, params=Params):
    require_emulator()
    runtime = EmulatedRuntime()
    runtime.reverse = reverse
    x, out = runtime.wrap(x), runtime.empty((size,), np.float32)
    runtime.launch(launch, params(x=x.pointer, out=out.pointer, bug=bug, scale=2))
    return out.owner


def on_gpu(launch, x, size):
    from roikernels._cuda.cupy_runtime import wrap_cupy

    x, out = (wrap_cupy(to_cupy(array)) for array in (x, np.zeros(size, np.float32)))
    x.runtime.launch(launch, Params(x=x.pointer, out=out.pointer, scale=2))
    return from_cupy(out.owner)


either_order = pytest.mark.parametrize("reverse", [False, True])
either_device = pytest.mark.parametrize(
    "run", [emulate, pytest.param(on_gpu, marks=pytest.mark.gpu)]
)


@either_order
@pytest.mark.parametrize("name", ["accesses", "vectors", "barriers", "warps", "arithmetic"])
def test_kernels_are_right_without_their_bugs(name, reverse):
    np.testing.assert_array_equal(emulate(launch_of(name), reverse=reverse), 2 * X)


@either_order
@pytest.mark.parametrize(
    ("name", "bug", "cause"),
    [
        ("accesses", 2, "read out of bounds: 4 bytes at offset 256"),
        ("accesses", 3, "read out of bounds: 4 bytes at offset -4"),
        ("accesses", 4, "write out of bounds"),
        ("accesses", 5, "write to a read-only input"),
        ("accesses", 6, "read out of bounds"),
        ("vectors", 1, "misaligned access"),
        ("vectors", 2, "misaligned access"),
        ("barriers", 1, "divergent barrier: 63 of 64 threads"),
        ("barriers", 3, "index out of bounds"),
        ("barriers", 4, "divergent barrier: other threads wait at cuda/planted.cu"),
        ("barriers", 5, "race in shared memory"),
        ("barriers", 6, "race in shared memory"),
        ("barriers", 8, "write out of bounds.* dynamic shared memory"),
        ("barriers", 9, "race in shared memory"),
        ("warps", 1, "the mask .* names exited or absent lanes 0x20"),
        ("warps", 2, "the mask 0xffff leaves out the caller"),
        ("warps", 3, "divergent warp"),
        ("warps", 4, "a shuffle reads lane .* outside the mask"),
        ("warps", 5, "race in shared memory"),
        ("arithmetic", 1, "integer division by zero"),
        ("arithmetic", 2, "signed overflow"),
        ("arithmetic", 3, "cast of NaN or a huge value"),
        ("arithmetic", 4, "shift by"),
        ("arithmetic", 5, "Illegal instruction"),
    ],
)
def test_a_bug_raises_and_leaves_the_emulator_usable(name, bug, cause, reverse, monkeypatch):
    monkeypatch.setattr("tests.emulator.runtime.source_lines", lambda *_: [])  # a second build
    with pytest.raises(KernelError, match=f"^{name}: {cause}"):
        emulate(launch_of(name), bug, reverse=reverse)
    np.testing.assert_array_equal(emulate(launch_of(name)), 2 * X)


def test_a_fault_names_its_thread_and_line():
    lines = Path(PLANTED).read_text().splitlines()
    line = 1 + next(number for number, text in enumerate(lines) if "p.out[to]" in text)
    with pytest.raises(KernelError, match=rf"thread \(63, 0, 0\) .*\n  at planted.cu:{line}\n"):
        emulate(launch_of("accesses"), bug=4)


def test_a_view_is_bounded_by_itself_and_keeps_its_alignment():
    view = np.arange(80, dtype=np.float32)[1:65]
    with pytest.raises(KernelError, match="out of bounds"):
        emulate(launch_of("accesses"), bug=3, x=view)
    with pytest.raises(KernelError, match="misaligned"):
        emulate(launch_of("vectors"), x=view)


def test_a_freed_array_is_out_of_bounds():
    require_emulator()
    runtime = EmulatedRuntime()
    x, freed = runtime.wrap(X), runtime.empty((64,), np.float32).pointer
    with pytest.raises(KernelError, match="write out of bounds"):
        runtime.launch(launch_of("accesses"), Params(x.pointer, freed))


def test_an_unwritten_output_is_poison():
    out = emulate(launch_of("accesses"), bug=1)
    assert np.flatnonzero(np.isnan(out)).tolist() == [17]
    with pytest.raises(AssertionError, match="unwritten"):
        BACKENDS["emulator"].fetch(out)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64", "bool"])
def test_poison_differs_from_what_kernels_write(dtype):
    array = EmulatedRuntime().empty((3,), dtype).owner
    assert holds_poison(array)
    array[:] = np.nan if array.dtype.kind == "f" else -1
    assert not holds_poison(array)


@pytest.mark.parametrize("bug", [2, 7], ids=["static", "dynamic"])
def test_unwritten_shared_memory_is_poison(bug):
    emulate(launch_of("barriers"))  # leaves the right values behind
    assert np.isnan(emulate(launch_of("barriers"), bug)).all()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (FIELDS | {"scale": ctypes.c_double}, "wrong argument type.* p.scale has 8 bytes"),
        (FIELDS | {"scale": ctypes.c_int}, "wrong argument type.* p.scale is a c_int"),
        (FIELDS | {"bug": ctypes.c_uint}, "wrong argument type.* p.bug is a c_uint"),
        ({"out": ctypes.c_void_p} | FIELDS, "wrong argument type.* p.out is at byte 0"),
        (FIELDS | {"extra": ctypes.c_int}, "no member named .extra"),
        (dict(list(FIELDS.items())[:3]), "only 3 names"),  # the padding hides it from sizeof
    ],
)
def test_parameters_must_match_their_twin(fields, message):
    with pytest.raises(KernelError, match=message):
        emulate(launch_of("order"), params=twin(fields))


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (launch_of("accesses", grid=(0, 1, 1)), "the grid"),
        (launch_of("accesses", grid=(2**31, 1, 1)), "the grid"),
        (launch_of("accesses", grid=(1, 65536, 1)), "the grid"),
        (launch_of("accesses", block=(1, 1, 65)), "the block"),
        (launch_of("accesses", block=(64, 32, 1)), "2048 threads"),
        (launch_of("accesses", block=(64, 2, 1)), "__launch_bounds__"),
        (launch_of("barriers", shared_bytes=64 << 10), "bytes of shared memory"),
        (launch_of("warps", block=(48, 1, 1)), "absent lanes 0xffff0000"),
    ],
)
def test_impossible_launches_raise(launch, message):
    with pytest.raises(KernelError, match=message):
        emulate(launch)


@pytest.mark.parametrize(("reverse", "last"), [(False, 191), (True, 0)])
def test_the_order_of_threads_and_blocks_reverses(reverse, last):
    assert emulate(launch_of("order", grid=(3, 1, 1)), size=1, reverse=reverse) == last


@either_device
def test_rounding(run):
    near_one, halfway_half, halfway_brain = 1 + 2**-12, 1 + 3 * 2**-11, 1 + 2**-8
    x = np.float32([near_one, -1, near_one, 1e-40, np.nan, 1e30, halfway_half, halfway_brain])
    fused, unfused = 2**-11 + 2**-24, 2**-11
    expected = [fused, unfused, 0, 0, 2**31, -1, 1 + 2**-9, 1]
    assert run(launch_of("rounding", block=(1, 1, 1)), x=x, size=8).tolist() == expected
    assert x[3] * 2 > 0, "the caller's subnormals are flushed too"


@either_device
def test_collectives(run):
    t = np.arange(64)
    expected = [
        t // 8 * 8 + 3,
        np.where(t % 16 >= 3, t - 3, t),
        np.where(t % 16 < 13, t + 3, t),
        t ^ 5,
        11,
        np.where(t < 32, 2, 1),
        t % 32 % 5 + 1,
        41,
        1,
        [32 - int(n).bit_length() for n in t],
        t.sum(),
    ]
    results = run(launch_of("collectives"), x=X, size=11 * 64).reshape(11, 64)
    np.testing.assert_array_equal(results, np.broadcast_arrays(*expected))


@pytest.mark.parametrize("arch", [75, 90])
def test_half_precision_maxima_on_old_and_new_cards(arch):
    """They are the kernels that branch on `__CUDA_ARCH__`."""
    require_emulator()
    x = np.float16([[[1, np.nan, np.nan, 2, -np.inf, -np.inf, 3, 4, 6, 5]]])
    with emulate_cuda(arch=arch):
        np.testing.assert_array_equal(
            roikernels.max_pool(x, 2), [[[np.nan, np.nan, -np.inf, 4, 6]]]
        )
