"""Runs the files of kernels_cu on the CPU, more strictly than a GPU would.

A kernel raises `KernelError` for an access outside its arrays, a write to an input, a misaligned
access, a race in shared memory, a divergent barrier or warp function, signed overflow, a cast of
NaN or a huge value to an integer, a launch that sm_75 would refuse, or parameters that differ
from their ctypes twin. New arrays and shared memory start as poison. It needs g++ on x86-64 Linux.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np

from roikernels._core.device import DeviceArray
from roikernels._cuda import tuning as namespaces
from roikernels._cuda.launching import forget_plans
from roikernels._cuda.replay import forget_calls
from tests.emulator.build import AVAILABLE, KernelError
from tests.emulator.memory import holds_poison
from tests.emulator.runtime import RUNTIME, EmulatedRuntime

__all__ = [
    "AVAILABLE",
    "RUNTIME",
    "EmulatedRuntime",
    "KernelError",
    "assuming",
    "emulate_cuda",
    "holds_poison",
    "on_device",
]


def on_device(array):
    """Mark an array as GPU memory. Kernels read it in place and may not write to it."""
    return RUNTIME.wrap(np.asarray(array))


@contextmanager
def assuming(tuning):
    """Plan launches, real or emulated, with other constants: {"runtime": {"MAX_GRID": 2}}."""
    with ExitStack() as patches:
        for forget in forget_calls, forget_plans:
            forget()
            patches.callback(forget)
        for engine, constants in tuning.items():
            patches.enter_context(patch.multiple(getattr(namespaces, engine), **constants))
        yield


@contextmanager
def emulate_cuda(reverse=False, tuning=None, arch=90):
    """Send NumPy features through the CUDA back end and into the emulator.

    `reverse` runs blocks, warps and lanes last to first. `tuning` goes to `assuming`.
    `arch` sets `__CUDA_ARCH__`; the launch limits are always those of sm_75.
    """
    from roikernels._inputs import arrays

    read_data = arrays.read_data

    def read_as_device_data(value, name):
        array = read_data(value, name)
        if isinstance(array, DeviceArray):
            return array
        return RUNTIME.wrap(array, writable=name == "out")

    with ExitStack() as patches:
        patches.enter_context(patch.object(arrays, "read_data", read_as_device_data))
        patches.enter_context(patch.multiple(RUNTIME, reverse=reverse, arch=arch))
        if tuning is not None:
            patches.enter_context(assuming(tuning))
        yield RUNTIME
