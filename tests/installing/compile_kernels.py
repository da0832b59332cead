"""Compiles every operator's kernels through real CuPy on the stubbed driver. See check.sh."""

import re
import sys
from pathlib import Path

import numpy as np

import roikernels
from roikernels._cuda.compiler import require_cublas
from roikernels._self_check import sample_calls
from tests.cuda import stub_driver


def header_in_use(cupy):
    """Return the path of the float16 header, which NVRTC names when its type is redeclared."""
    try:
        cupy.RawModule(code="union __half {};\n#include <cuda_fp16.h>").compile()
    except cupy.cuda.compiler.CompileException as error:
        return re.search(r"/\S+/cuda_fp16\.h", str(error))[0]
    raise AssertionError("the clash compiled")


def main():
    driver = stub_driver.install(drop_launches=True)
    import cupy

    def on_gpu(value, dtype):
        if isinstance(value, list):
            return [on_gpu(item, dtype) for item in value]
        if not isinstance(value, np.ndarray):
            return value
        return cupy.empty(value.shape, dtype if value.dtype.kind == "f" else value.dtype)

    for name, (arguments, options, wrt) in sample_calls().items():
        placed = on_gpu(arguments, np.float16)  # half precision needs CUDA's headers
        options = {key: on_gpu(value, np.float16) for key, value in options.items()}
        result = getattr(roikernels, name)(*placed, **options)
        grad = result[0] if isinstance(result, tuple) else result
        if wrt:
            getattr(roikernels, f"{name}_backward")(grad, *placed, **options, wrt=wrt)

    require_cublas()
    mapped = [line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    compilers = {path for path in mapped if "libnvrtc" in path}
    products = {path for path in mapped if "libcublas" in path}
    assert compilers
    assert products
    assert driver.modules
    for path in [roikernels.__file__, *compilers, *products, header_in_use(cupy)]:
        assert path.startswith(sys.prefix), f"{path} is not from this environment"
    print(f"compiled {len(driver.modules)} modules with NVRTC {cupy.cuda.nvrtc.getVersion()}")


if __name__ == "__main__":
    main()
