"""This module compiles a `Kernel` with CuPy, and explains what is missing when it cannot."""

import os
import re
import threading
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from roikernels._core.device import Kernel
from roikernels._cuda.cupy_private import compile_error, nvrtc_of

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the folder inside the package, and a checkout beside it.
KERNEL_FOLDER = (_PACKAGE if (_PACKAGE / "kernels_cu").is_dir() else _PACKAGE.parent) / "kernels_cu"

_LOCAL_INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')
_VERSION = re.compile(r"(\d+)\.(\d+)(?:\.(\d+))?\.?(a|b|rc|dev)?")
_OLDEST_ARCH = 70
_INSTALL = (
    "Run `pip install 'roikernels[cuda12]'`, or 'roikernels[cuda13]' for CUDA 13 "
    "(beside PyTorch, match torch.version.cuda, which is 13 for PyPI's)."
)

_lock = threading.Lock()  # CuPy has no lock around its compiler.
_modules: dict[Kernel, Any] = {}


@cache
def source_of(file: str) -> str:
    """Return the text of a file in kernels_cu, with its own headers pasted in.

    CuPy's disk cache ignores the contents of included files, so it would load stale binaries.
    """
    return _pasted(KERNEL_FOLDER / file, ())


def _pasted(path: Path, includers: tuple[Path, ...]) -> str:
    # An #include can sit in a branch of an #if, so include guards must decide what is repeated.
    name = f"{path.parent.name}/{path.name}"
    guard = "PASTED_" + re.sub(r"\W", "_", name)
    lines = [f"#ifndef {guard}", f"#define {guard}", f'#line 1 "{name}"']
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        if include := _LOCAL_INCLUDE.match(line):
            header = (path.parent / include[1]).resolve()
            if header not in includers:
                lines.append(_pasted(header, (*includers, path)))
            lines.append(f'#line {number + 1} "{name}"')
        else:
            lines.append("" if line.strip() == "#pragma once" else line)
    return "\n".join([*lines, "#endif", ""])


def options_of(kernel: Kernel) -> tuple[str, ...]:
    """Return the compiler's options. A bool is written as 0 or 1, which `#if` and C++ both read."""
    values = [(name, v if isinstance(v, str) else int(v)) for name, v in kernel.defines]
    return ("--std=c++17", *[f"-D{name}={value}" for name, value in values])


@cache
def load_cupy() -> Any:
    """Import CuPy, or raise an error that says why this process cannot use a GPU."""
    try:
        import cupy
    except (ImportError, OSError) as error:
        if find_spec("cupy"):
            _require_cache_folder()
        raise ImportError(
            f"GPU arrays need CuPy 14.1 or later, which could not be imported ({error}). {_INSTALL}"
        ) from error
    if _is_too_old(cupy.__version__):
        raise ImportError(
            f"GPU arrays need CuPy 14.1 or later, but {cupy.__version__} is installed. "
            f"Uninstall it first. {_INSTALL}"
        )
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise RuntimeError(
            f"CuPy cannot reach a GPU ({error}). Check that `nvidia-smi` lists one and shows a "
            "CUDA version no older than CuPy's, and install or update the NVIDIA driver if not."
        ) from error
    return cupy


@cache
def require_cublas() -> None:
    """Raise an error that says what to install, unless CuPy can load its matrix product."""
    try:
        load_cupy().cuda.cublas  # noqa: B018 - CuPy loads the library at this first use.
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(
            f"deformable_conv2d multiplies with cuBLAS, which CuPy could not load ({error}). "
            f"{_INSTALL}"
        ) from error


def _is_too_old(version: str) -> bool:
    """Return whether a version precedes 14.1, the first that can pass a struct to a kernel.

    As in pip, 14.1.0rc1 precedes 14.1.
    """
    *numbers, pre_release = _VERSION.findall(version)[0]
    return (*[int(n or 0) for n in numbers], not pre_release) < (14, 1, 0, True)


def _require_cache_folder() -> None:
    """Raise an error if CuPy's cache folder cannot be made, since its import then fails."""
    try:
        os.makedirs(_cache_folder(), exist_ok=True)
    except OSError as error:
        raise _unusable_cache(error) from error


def _cache_folder() -> str:
    return os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))


def _unusable_cache(error: OSError) -> RuntimeError:
    return RuntimeError(
        f"CuPy cannot keep compiled kernels in {_cache_folder()!r} ({error}). Set CUPY_CACHE_DIR "
        "to a folder that this user can write to, before Python starts."
    )


def load_function(kernel: Kernel) -> Any:
    """Return the current device's `cupy.RawKernel`, compiled or read from CuPy's disk cache."""
    cupy, source = load_cupy(), source_of(kernel.file)
    with _lock:
        _require_supported_card(cupy)
        if kernel not in _modules:
            _modules[kernel] = cupy.RawModule(code=source, options=options_of(kernel))
        try:
            return _modules[kernel].get_function(kernel.name)
        except (compile_error(cupy), RuntimeError) as error:
            if re.search("cannot open source file|could not open source|CUDA headers", str(error)):
                raise RuntimeError(
                    f"NVRTC cannot find CUDA's headers, which CuPy does not bring. {_INSTALL}"
                ) from error
            raise
        except OSError as error:
            raise _unusable_cache(error) from error


def _require_supported_card(cupy: Any) -> None:
    nvrtc_version, oldest_of_nvrtc = _load_nvrtc()
    device = cupy.cuda.Device()
    arch = int(device.compute_capability)
    if arch < _OLDEST_ARCH:
        raise RuntimeError(
            f"GPU {device.id} is sm_{arch}, but the kernels need sm_{_OLDEST_ARCH} (Volta) or "
            "later. Use a newer card, or move the arrays to the CPU."
        )
    if arch < oldest_of_nvrtc:
        raise RuntimeError(
            f"GPU {device.id} is sm_{arch}, but NVRTC {nvrtc_version} compiles "
            f"only for sm_{oldest_of_nvrtc} and later. Use CUDA 12: run `pip install "
            "'roikernels[cuda12]'` in an environment without CUDA 13's CuPy, NVRTC or PyTorch."
        )


@cache
def _load_nvrtc() -> tuple[int, int]:
    try:
        return nvrtc_of(load_cupy())
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(
            f"The kernels are compiled by NVRTC, which CuPy could not load ({error}). {_INSTALL}"
        ) from error
