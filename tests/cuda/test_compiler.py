"""Sources and options for NVRTC, and what a user is told when part of the toolchain is missing."""

import re
import sys
import tomllib
from types import SimpleNamespace

import pytest

import roikernels
from roikernels._core.device import Kernel
from roikernels._cuda import compiler
from tests.cuda.nvrtc import compile_kernel
from tests.operators.processes import ROOT, run_python

INSTALL = r"pip install 'roikernels\[cuda12\]'"


class GpuArray:
    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **options):
        pytest.fail("CuPy was taken to be usable")


def no_driver():
    raise RuntimeError("cudaErrorInsufficientDriver")


def cupy_like(version):
    runtime = SimpleNamespace(getDeviceCount=no_driver)
    return SimpleNamespace(__version__=version, cuda=SimpleNamespace(runtime=runtime))


@pytest.mark.parametrize(
    ("cupy", "error", "message"),
    [
        (None, ImportError, f"need CuPy 14.1 or later, which could not be imported.*{INSTALL}"),
        *[
            (cupy_like(old), ImportError, f"14.1 or later, but {old} is .*Uninstall.*{INSTALL}")
            for old in ("13.6.0", "14.0.0rc1", "14.0.1", "14.1.0a1", "14.1rc1", "14.1.0.dev0")
        ],
        *[
            (cupy_like(new), RuntimeError, "cudaErrorInsufficientDriver.*NVIDIA driver")
            for new in ("14.1.0", "14.1.0+local", "14.1.1rc1", "14.10.0", "15.0.0a1")
        ],
    ],
    ids=lambda value: getattr(value, "__version__", ""),
)
def test_an_unusable_cupy_says_what_to_do(monkeypatch, cupy, error, message):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    compiler.load_cupy.cache_clear()
    with pytest.raises(error, match=message):
        roikernels.max_pool(GpuArray(), 2)


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_the_extras_ask_for_a_cupy_that_is_accepted(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    oldest = re.search(r">=([\d.]+)", project["optional-dependencies"][extra][0])[1]
    assert oldest == "14.1"
    assert not compiler._is_too_old(oldest)


_WITHOUT = """
from cuda import pathfinder

def refuse(name, load=pathfinder.load_nvidia_dynamic_lib):
    if name == "nvrtc":
        raise pathfinder.DynamicLibNotFoundError(name)
    return load(name)

{removal}
from tests.cuda import stub_driver
stub_driver.install(drop_launches=True)
import cupy, roikernels
try:
    roikernels.max_pool(cupy.empty((1, 1, 4, 4)), 2)
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("removal", "message"),
    [
        ("pathfinder.load_nvidia_dynamic_lib = refuse", "NVRTC, which CuPy could not load"),
        ("pathfinder.find_nvidia_header_directory = lambda *_: None", "cannot find CUDA's headers"),
    ],
    ids=["no NVRTC", "no headers"],
)
@pytest.mark.slow
def test_a_missing_part_of_cuda_says_what_to_install(removal, message):
    pytest.importorskip("cupy")
    script = _WITHOUT.format(removal=removal)
    printed = run_python("-c", script, seconds=120, CUPY_CACHE_IN_MEMORY="1")
    assert message in printed
    assert "pip install 'roikernels[cuda12]'" in printed


_ON_CARDS = """
import os, sys
from tests.cuda import stub_driver
from roikernels._cuda.compiler import load_cupy
import roikernels

def attribute(driver, which, device):
    return dict(zip((75, 76), divmod(int(sys.argv[1 + device]), 10))).get(which, 0)

stub_driver.Driver.deviceGetAttribute = attribute
stub_driver.install(drop_launches=True)
for device in 0, 1:
    try:
        cupy = load_cupy()
        if "REMOVE_CACHE" in os.environ and not device:
            os.rmdir(os.environ["CUPY_CACHE_DIR"])  # permissions would not stop root
        with cupy.cuda.Device(device):
            x = cupy.empty((1, 1, 4, 4))
        roikernels.max_pool(x, 2)
        print("launched")
    except RuntimeError as error:
        print(error)
"""


def pool_on_cards(*archs, **environment):
    """What a first call on each of two GPUs ends in."""
    pytest.importorskip("cupy")
    return run_python("-c", _ON_CARDS, *archs, seconds=120, **environment).splitlines()


@pytest.mark.slow
def test_an_old_card_is_named_though_another_has_the_kernel():
    new, old = pool_on_cards("75", "61")
    assert new == "launched"
    assert "GPU 1 is sm_61, but the kernels need sm_70" in old


@pytest.mark.slow
def test_a_card_that_only_cuda_12_compiles_for():
    is_cuda_13 = pytest.importorskip("cupy").cuda.nvrtc.getVersion() >= (13, 0)
    advice = rf"GPU \d is sm_7[02], but NVRTC 13 .* sm_75 and later.*{INSTALL}"
    first, second = pool_on_cards("70", "72")
    assert all(re.match(advice if is_cuda_13 else "launched", line) for line in (first, second))


@pytest.mark.parametrize("when", ["importing", "compiling"])
@pytest.mark.slow
def test_an_unwritable_cache_is_named_at_every_call(tmp_path, when):
    (tmp_path / "file").touch()
    folder = tmp_path / ("file/cache" if when == "importing" else "cache")
    settings = {"CUPY_CACHE_DIR": str(folder), "CUPY_CACHE_IN_MEMORY": "0", "REMOVE_CACHE": "1"}
    first, second = pool_on_cards("90", "90", **settings)
    for message in first, second:
        assert f"cannot keep compiled kernels in '{folder}'" in message
        assert "Set CUPY_CACHE_DIR" in message
        assert "pip install" not in message


def test_the_cuda_back_end_loads_without_cupy():
    script = "import sys, roikernels._cuda.cupy_runtime; print('cupy' in sys.modules)"
    assert run_python("-c", script, seconds=60).strip() == "False"


@pytest.fixture
def kernel_in(tmp_path):
    pytest.importorskip("cupy")

    def write(**files):
        for name, text in files.items():
            (tmp_path / name.replace("_", ".")).write_text(text)
        return Kernel(str(tmp_path / "k.cu"), "k", (("FLAG", True), ("VALUE", "unsigned char")))

    return write


@pytest.mark.slow
def test_headers_are_pasted_once_even_from_a_dead_branch(kernel_in):
    kernel = kernel_in(
        a_cuh='#pragma once\n#include "b.cuh"\nstruct A { B b; };',
        b_cuh="#pragma once\nstruct B { VALUE value; };",
        k_cu='#if !FLAG\n#include "a.cuh"\n#endif\n#include "a.cuh"\n#include "b.cuh"\n'
        'extern "C" __global__ void k(A* a) { a->b.value = 1; }',
    )
    assert "#include" not in compiler.source_of(kernel.file)
    assert "STG.E.U8" in compile_kernel(kernel).sass()


@pytest.mark.slow
def test_warnings_name_their_own_file_and_line(tmp_path, kernel_in):
    kernel = kernel_in(
        a_cuh="#pragma once\n\n__device__ void f() { int unused; }",
        k_cu='\n#include "a.cuh"\n\nextern "C" __global__ void k() { int idle; }',
    )
    places = [warning.split(":")[0] for warning in compile_kernel(kernel).warnings]
    assert places == [f"{tmp_path.name}/{place}" for place in ("a.cuh(3)", "k.cu(4)")]


@pytest.mark.parametrize(
    ("word", "size", "instruction"), [("float", 4, "LDG.E R"), ("float4", 16, "LDG.E.128 R")]
)
@pytest.mark.slow
def test_the_loads_counted_are_those_of_the_machine_code(kernel_in, word, size, instruction):
    kernel = kernel_in(k_cu=f'extern "C" __global__ void k({word}* x) {{ x[0] = x[1]; }}')
    compiled = compile_kernel(kernel)
    assert compiled.loads == {size: 1}
    assert instruction in compiled.sass()


@pytest.mark.slow
def test_spills_and_local_memory_are_reported(kernel_in):
    kernel = kernel_in(
        k_cu="""
        extern "C" __global__ void __launch_bounds__(1024, 2) k(volatile float* x) {
          float held[64];
          #pragma unroll
          for (int i = 0; i < 64; ++i) held[i] = x[i];
          #pragma unroll
          for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
        }"""
    )
    compiled = compile_kernel(kernel)
    assert compiled.registers == 32
    assert compiled.spills > 0
    assert compiled.local_memory > 0
