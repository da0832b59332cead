"""A window call as the kernels see it, and what their launch plans share."""

import ctypes
from typing import Any, NamedTuple

from roikernels._core.device import DType, Runtime
from roikernels._core.geometry import WindowAxis
from roikernels._cuda.launching import (
    VECTOR_BYTES,
    Defines,
    Plan,
    c_type,
    offset_type,
    vector_width,
)
from roikernels._cuda.tuning import window as tuning


class WindowArrays(ctypes.Structure):
    _fields_ = (
        *[
            (name, ctypes.c_void_p)
            for name in ("source", "target", "source_indices", "target_indices")
        ],
        ("stated_share", ctypes.c_double),
    )


class WindowProblem(NamedTuple):
    """All that a plan may know of a job. It leaves out the sizes that vary from step to step."""

    inner: int
    source: DType
    target: DType
    maximum: bool
    has_divisor: bool
    backward: bool
    has_indices: bool
    is_aligned: bool  # every array, to 16 bytes

    def width(self, *counts: int) -> int:
        """The most elements per access that divides every count."""
        if not self.is_aligned:
            return 1
        itemsize = max(self.source.itemsize, self.target.itemsize)
        most = tuning.WIDTH_WITH_INDICES if self.has_indices else tuning.WIDTH
        return vector_width(itemsize, VECTOR_BYTES, most, *counts)

    def plan(self, file: str, name: str, params: Any, is_wide: bool, defines: Defines) -> Plan:
        """A plan with the options that window/window.cuh reads, and `defines`."""
        shared: Defines = {
            "SOURCE": c_type(self.source),
            "TARGET": c_type(self.target),
            "OFFSET": offset_type(is_wide),
            "MAXIMUM": int(self.maximum),
            "STATED_DIVISOR": int(self.has_divisor),
            "BACKWARD": int(self.backward),
            "INDICES": int(self.has_indices and not self.backward),
        }
        return Plan(file, name, shared | defines, params)


class WindowJob(NamedTuple):
    """Arrays are (outer, *axes, inner). Backward, the source is the output's gradient."""

    runtime: Runtime
    problem: WindowProblem
    arrays: tuple[float, ...]  # the values of a `WindowArrays`
    axes: tuple[WindowAxis, ...]
    outer: int
    count_padding: bool
    is_wide: bool  # an array needs 64-bit offsets


def sizes(axis: WindowAxis, backward: bool) -> tuple[int, int]:
    """Those of the source and the target."""
    return (axis.outputs, axis.length) if backward else (axis.length, axis.outputs)


def counted(axis: WindowAxis, count_padding: bool) -> tuple[int, int]:
    """The range in which a tap counts toward a mean's divisor."""
    return (-axis.before, axis.length + axis.after) if count_padding else (0, axis.length)
