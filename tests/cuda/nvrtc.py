"""Compiles a Kernel as `cupy.RawModule` would, but with no GPU, and reads what came out.

python -m tests.cuda.nvrtc FILE.cu ENTRY [NAME=VALUE ...] [--arch 75] [--sass]
"""

import argparse
import os
import re
import shutil
import site
import subprocess
import tempfile
from collections import Counter
from functools import cache
from typing import NamedTuple

from roikernels._core.device import Kernel
from roikernels._cuda.compiler import options_of, source_of


class Compiled(NamedTuple):
    """This describes one entry point for one architecture. Sizes are in bytes."""

    registers: int
    spills: int
    local_memory: int
    static_shared: int
    loads: Counter  # how many instructions load each size from global memory
    warnings: list[str]
    name: str
    cubin: bytes

    def sass(self):
        """Return the instructions, one a line."""
        wheels = [f"{folder}/nvidia/cu13/bin" for folder in site.getsitepackages()]
        path = os.pathsep.join([*wheels, os.environ["PATH"]])
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            command = [shutil.which("cuobjdump", path=path), "-sass", "-fun", self.name, file.name]
            listing = subprocess.check_output(command, text=True, env={**os.environ, "PATH": path})
        return "\n".join(map(" ".join, re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", listing)))


@cache
def _compile(file, options, arch):
    """Return the cubin, the PTX and the compiler's log."""
    from cuda.bindings import nvrtc
    from cuda.pathfinder import find_nvidia_header_directory

    # CuPy adds all of these but the last.
    options += (f"-I{find_nvidia_header_directory('cudart')}", "-ftz=true", f"-arch=sm_{arch}")
    options += ("--device-as-default-execution-space", "--ptxas-options=-v")
    _, program = nvrtc.nvrtcCreateProgram(source_of(file).encode(), file.encode(), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])

    def read(part):
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return bytes(buffer)

    cubin, ptx, log = read("CUBIN"), read("PTX").decode(), read("ProgramLog").decode()
    nvrtc.nvrtcDestroyProgram(program)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log
    return cubin, ptx, log


def compile_kernel(kernel, arch=90):
    cubin, ptx, log = _compile(kernel.file, options_of(kernel), arch)
    report = log.split(f"Compiling entry function '{kernel.name}'")[1].split("Compiling entry")[0]
    # The PTX comes free, whereas the disassembler takes longer than the compiler.
    body = ptx.split(f".entry {kernel.name}(")[1].split(".entry ")[0]
    loads = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", body)

    def total(pattern):
        return sum(map(int, re.findall(pattern, report)))

    return Compiled(
        registers=total(r"Used (\d+) registers"),
        spills=total(r"(\d+) bytes spill"),
        local_memory=total(r"(\d+) bytes stack frame"),
        static_shared=total(r"(\d+) bytes smem"),
        loads=Counter(int(count or 1) * int(bits) // 8 for count, bits in loads),
        warnings=[
            line for line in log.splitlines() if re.search(r"(?<![-\w])warning\b(?!-)", line)
        ],
        name=kernel.name,
        cubin=cubin,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("entry")
    parser.add_argument("defines", nargs="*", metavar="NAME=VALUE")
    parser.add_argument("--arch", type=int, default=90)
    parser.add_argument("--sass", action="store_true")
    args = parser.parse_args()
    defines = tuple(tuple(define.split("=", 1)) for define in args.defines)
    compiled = compile_kernel(Kernel(args.file, args.entry, defines), args.arch)
    if args.sass:
        print(compiled.sass())
    print(*[f"{name}={value}" for name, value in zip(Compiled._fields[:6], compiled, strict=False)])


if __name__ == "__main__":
    main()
