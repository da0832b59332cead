"""The window engine."""

from roikernels._backends.numba.window_backward import backward
from roikernels._backends.numba.window_forward import forward

__all__ = ["backward", "forward"]
