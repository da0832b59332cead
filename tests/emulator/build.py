"""Compiles the scheduler and the kernels with g++, into a cache on disk."""

import ctypes
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from roikernels._cuda.compiler import options_of, source_of
from tests.emulator.signature import epilogue

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "emulator"
AVAILABLE = (platform.system(), platform.machine()) == ("Linux", "x86_64") and bool(
    shutil.which("g++")
)

_SHARED_FLAGS = ("-shared", "-fPIC", "-pipe", "-fno-exceptions", "-fcf-protection=none")
_SCHEDULER_FLAGS = (
    *("-O2", "-std=c++17", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition"),
    *("-Wl,-Bsymbolic,-soname,libemulator.so,--no-as-needed", "-lm"),
)
_KERNEL_FLAGS = (
    # The least optimisation that fuses multiplications and additions, as NVRTC does.
    *("-O1", "-fexpensive-optimizations", "-ffp-contract=fast", "-mfma", "-mf16c"),
    "-fno-tree-loop-im",  # a load hoisted out of its branch would look like a race
    "--param=ggc-min-heapsize=1000000",  # g++ otherwise spends a fifth of its time collecting
    "-fwhole-program",  # skips the file's other entry points
    *("-fno-strict-aliasing", "-fno-math-errno", "-fno-threadsafe-statics", "-fno-plt", "-w"),
    *("-fno-stack-protector", "-fno-asynchronous-unwind-tables", "-nostdlib", "-nostdinc"),
    # checks.cpp answers these.
    "-fsanitize=thread,alignment,bounds-strict,float-cast-overflow",
    "-fsanitize=signed-integer-overflow,integer-divide-by-zero,shift-exponent",
    *("-fno-sanitize-recover=all", "--param=tsan-instrument-func-entry-exit=0"),
    *("-include", "cuda_functions.h", "-include", "signature.h", "-Wl,-T,layout.ld"),
)

# The constructs that no macro can express.
_REWRITES = (
    (r"#\s*include\s*<cuda_(fp|bf)16\.h>", ""),
    (
        r"extern\s+(?:__align__\(\w+\)\s+)?__shared__\s+(?:(?:__align__|alignas)\(\w+\)\s+)?"
        r"([\w :<>]+?)\s+(\w+)\[\]",
        r"\1* const \2 = (\1*)emulator::dynamic_shared",
    ),
    (
        r"(?<=[;{\n])( *)__shared__ +(?!__align__|alignas)([\w :<>]+?) +(\w+)((?:\[[^];]+\])+);",
        r"\1static emulator::LeastAligned<\2\4> \3_; static constexpr auto& \3 = \3_.value;",
    ),
    (
        r"__launch_bounds__(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))([^{;]*\{)",
        r"\2 emulator::check_launch_bounds\1;",
    ),
)


class KernelError(Exception):
    """A kernel did, or was asked to do, something that a GPU may not survive."""


@cache
def _toolchain_digest():
    version = subprocess.run(["g++", "--version"], capture_output=True, check=True).stdout
    files = sorted(path for path in HERE.iterdir() if path.suffix in (".h", ".cpp", ".ld"))
    return hashlib.sha256(version + b"".join(path.read_bytes() for path in files)).hexdigest()


def _build(name, arguments, source=""):
    key = hashlib.sha256(repr((_toolchain_digest(), arguments, source)).encode()).hexdigest()
    library = CACHE / f"{name}-{key[:24]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            command = ["g++", *_SHARED_FLAGS, *arguments, "-o", f"{folder}/new.so"]
            done = subprocess.run(command, input=source, cwd=HERE, text=True, capture_output=True)
            if done.returncode:
                raise KernelError(f"{name} does not compile:\n{done.stderr[:6000]}")
            os.replace(f"{folder}/new.so", library)  # other processes see all of it or none
    return library


@cache
def scheduler():
    return ctypes.CDLL(_build("scheduler", ("scheduler.cpp", "checks.cpp", *_SCHEDULER_FLAGS)))


def build_kernel(kernel, twin, arch, *flags):
    source = source_of(kernel.file)
    if "__CUDA_ARCH__" in source:
        flags += (f"-D__CUDA_ARCH__={arch}0",)
    for pattern, replacement in _REWRITES:
        source = re.sub(pattern, replacement, source)
    inputs = ("-xc++", "-", "-xnone", str(scheduler()._name))
    arguments = (*_KERNEL_FLAGS, *options_of(kernel), *flags, *inputs)
    return _build(kernel.name, arguments, source + epilogue(kernel.name, twin))


def source_lines(kernel, twin, arch, offset):
    """Return an instruction's source lines, innermost first, by rebuilding with debug data."""
    command = ["addr2line", "-i", "-s", "-e", build_kernel(kernel, twin, arch, "-g1"), hex(offset)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return re.findall(r"^\S+\.cuh?:\d+", lines, re.MULTILINE)
