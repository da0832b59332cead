"""Puts the examples' arrays on the GPU if there is one, and says what ran."""

import os
from importlib.util import find_spec

import numpy as np

import roikernels as rk

try:
    import cupy

    HAS_GPU = cupy.cuda.is_available()
except (ImportError, OSError):
    HAS_GPU = False

xp = cupy if HAS_GPU else np


def to_host(array):
    """On the GPU this also waits for the result."""
    return array.get() if HAS_GPU else array


def description():
    if HAS_GPU:
        return f"CUDA on {cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()}"
    if os.environ.get("ROIKERNELS_CPU_BACKEND") == "numpy" or not find_spec("numba"):
        return "NumPy on the CPU"
    return f"Numba on {rk.get_num_threads()} CPU threads"
