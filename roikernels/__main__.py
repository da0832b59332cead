"""`python -m roikernels` prints what is installed and whether it works, for a bug report."""

import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import numpy as np

import roikernels
from roikernels._self_check import disagreements

_PACKAGES = ("numpy", "numba", "llvmlite", "cupy", "nvidia-cuda-nvrtc", "ml-dtypes", "torch")
Place = Callable[[Any], Any]


@contextmanager
def _cpu(name: str) -> Iterator[tuple[str, Place]]:
    with roikernels.cpu_backend(name):
        yield f"{roikernels.get_num_threads()} threads" if name == "numba" else "", np.asarray


@contextmanager
def _cuda(name: str) -> Iterator[tuple[str, Place]]:
    from roikernels._cuda.compiler import load_cupy

    cupy = load_cupy()
    card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    yield card, cupy.asarray


def _versions() -> Iterator[str]:
    yield f"roikernels {roikernels.__version__}"
    yield f"Python {platform.python_version()} on {platform.platform()}"
    names = {(d.name or "").lower().replace("_", "-"): d.version for d in metadata.distributions()}
    for name in sorted(names):
        if name.partition("-cu1")[0].partition("-cuda1")[0] in _PACKAGES:
            yield f"{name} {names[name]}"


def main() -> int:
    """Return 1 if a back end runs but gives wrong numbers or fails midway."""
    print(*_versions(), "", sep="\n")
    status = 0
    for name, use in (("numpy", _cpu), ("numba", _cpu), ("cuda", _cuda)):
        print(f"{name}: ", end="", flush=True)  # The first run compiles every kernel.
        is_usable = False
        try:
            with use(name) as (detail, place):
                is_usable = True
                checked, faults = disagreements(place)
        except Exception as error:
            print(f"{'FAILED' if is_usable else 'not usable'}: {error}")
            status |= is_usable
            continue
        if faults:
            print("WRONG results", *faults, sep="\n  ")
            status = 1
        else:
            verdict = "run" if name == "numpy" else "agree with NumPy"
            print(f"usable{detail and f' ({detail})'}; {checked} operators {verdict}, both ways")
    return status


if __name__ == "__main__":
    sys.exit(main())
