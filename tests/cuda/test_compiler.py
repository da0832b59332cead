"""Sources and options for NVRTC, and what a user is told when part of the toolchain is missing."""

import sys
from types import SimpleNamespace

import pytest

import roikernels
from roikernels._backends.cuda import compiler
from roikernels._device import Kernel
from tests.cuda.nvrtc import compile_kernel
from tests.operators.processes import run_python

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
        (None, ImportError, f"need CuPy 14, which could not be imported.*{INSTALL}"),
        (cupy_like("13.6.0"), ImportError, f"13.6.0 is installed. Uninstall.*{INSTALL}"),
        (cupy_like("14.0.0"), RuntimeError, "cudaErrorInsufficientDriver.*NVIDIA driver"),
    ],
    ids=["no CuPy", "CuPy 13", "no driver"],
)
def test_an_unusable_cupy_says_what_to_do(monkeypatch, cupy, error, message):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    compiler.load_cupy.cache_clear()
    with pytest.raises(error, match=message):
        roikernels.max_pool(GpuArray(), 2)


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
def test_a_missing_part_of_cuda_says_what_to_install(removal, message):
    pytest.importorskip("cupy")
    script = _WITHOUT.format(removal=removal)
    printed = run_python("-c", script, seconds=120, CUPY_CACHE_IN_MEMORY="1")
    assert message in printed
    assert "pip install 'roikernels[cuda12]'" in printed


def test_the_cuda_back_end_loads_without_cupy():
    script = "import sys, roikernels._backends.cuda.runtime; print('cupy' in sys.modules)"
    assert run_python("-c", script, seconds=60).strip() == "False"


@pytest.fixture
def kernel_in(tmp_path):
    pytest.importorskip("cupy")

    def write(**files):
        for name, text in files.items():
            (tmp_path / name.replace("_", ".")).write_text(text)
        return Kernel(str(tmp_path / "k.cu"), "k", (("FLAG", True), ("VALUE", "unsigned char")))

    return write


def test_headers_are_pasted_once_even_from_a_dead_branch(kernel_in):
    kernel = kernel_in(
        a_cuh='#pragma once\n#include "b.cuh"\nstruct A { B b; };',
        b_cuh="#pragma once\nstruct B { VALUE value; };",
        k_cu='#if !FLAG\n#include "a.cuh"\n#endif\n#include "a.cuh"\n#include "b.cuh"\n'
        'extern "C" __global__ void k(A* a) { a->b.value = 1; }',
    )
    assert "#include" not in compiler.source_of(kernel.file)
    assert "STG.E.U8" in compile_kernel(kernel).sass()


def test_warnings_name_their_own_file_and_line(kernel_in):
    kernel = kernel_in(
        a_cuh="#pragma once\n\n__device__ void f() { int unused; }",
        k_cu='\n#include "a.cuh"\n\nextern "C" __global__ void k() { int idle; }',
    )
    places = [warning.split(":")[0] for warning in compile_kernel(kernel).warnings]
    assert places == ["a.cuh(3)", "k.cu(4)"]


@pytest.mark.parametrize(
    ("word", "size", "instruction"), [("float", 4, "LDG.E R"), ("float4", 16, "LDG.E.128 R")]
)
def test_the_loads_counted_are_those_of_the_machine_code(kernel_in, word, size, instruction):
    kernel = kernel_in(k_cu=f'extern "C" __global__ void k({word}* x) {{ x[0] = x[1]; }}')
    compiled = compile_kernel(kernel)
    assert compiled.loads == {size: 1}
    assert instruction in compiled.sass()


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
