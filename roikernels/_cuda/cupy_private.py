"""This module holds every use of CuPy that its documentation does not promise, with the reason."""

from collections.abc import Callable
from typing import Any


class BorrowedStream:
    """This passes another framework's stream to a launch, which reads nothing but its `ptr`.

    `cupy.cuda.Stream.from_external` would do, but would build a whole stream at every call.
    """

    __slots__ = ("ptr",)

    def __init__(self, pointer: int) -> None:
        self.ptr = pointer


def linear_launch(raw_kernel: Any) -> Callable[[int, tuple[Any, ...], int, int, Any], None]:
    """Return a launcher that takes all threads, arguments, shared bytes, block size and stream.

    It takes a quarter less time than calling the `cupy.RawKernel` with a grid.
    """
    return raw_kernel.kernel.linear_launch  # type: ignore[no-any-return]


def nvrtc_of(cupy: Any) -> tuple[int, int]:
    """Load NVRTC, and return its major version and the oldest architecture that it compiles for.

    CuPy has no public way to ask, and its own errors do not say what to install.
    """
    return cupy.cuda.nvrtc.getVersion()[0], min(cupy.cuda.nvrtc.getSupportedArchs())


def compile_error(cupy: Any) -> type[Exception]:
    """Return the exception of a failed compilation, whose text tells of missing headers."""
    return cupy.cuda.compiler.CompileException  # type: ignore[no-any-return]
