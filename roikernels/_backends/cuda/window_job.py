"""A window call as the kernels see it, and what their launch plans share."""

import ctypes
import math
from typing import Any, NamedTuple

from roikernels._backends.cuda import tuning_window as tuning
from roikernels._backends.cuda.launching import VECTOR_BYTES, c_type, offset_type, vector_width
from roikernels._backends.cuda.limits import Limits
from roikernels._device import DType, Launch
from roikernels._operators import WindowAxis

Defines = tuple[tuple[str, str | int], ...]


class WindowArrays(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_void_p) for name in ("source", "target", "source_indices", "target_indices")
    )


class Step(NamedTuple):
    """One launch. `parameters` lacks only the pointers."""

    launch: Launch
    parameters: Any


class WindowPlan(NamedTuple):
    steps: tuple[Step, ...]
    scratch_bytes: int = 0


class WindowJob(NamedTuple):
    """Arrays are (outer, *axes, inner). Backward, the source is the output's gradient."""

    axes: tuple[WindowAxis, ...]
    outer: int
    inner: int
    source: DType
    target: DType
    maximum: bool
    count_padding: bool
    backward: bool
    has_indices: bool
    is_aligned: bool  # every array, to 16 bytes
    limits: Limits

    @property
    def three_axes(self) -> tuple[WindowAxis, ...]:
        return (WindowAxis(1, 1, 1),) * (3 - len(self.axes)) + self.axes

    def sizes(self, axis: WindowAxis) -> tuple[int, int]:
        """Those of the source and the target."""
        return (axis.outputs, axis.length) if self.backward else (axis.length, axis.outputs)

    def counted(self, axis: WindowAxis) -> tuple[int, int]:
        """The range in which a tap counts toward a mean's divisor."""
        return (-axis.before, axis.length + axis.after) if self.count_padding else (0, axis.length)

    def width(self, *counts: int) -> int:
        """The most elements per access that divides every count."""
        if not self.is_aligned:
            return 1
        itemsize = max(self.source.itemsize, self.target.itemsize)
        most = tuning.WIDTH_WITH_INDICES if self.has_indices else tuning.WIDTH
        return vector_width(itemsize, VECTOR_BYTES, most, *counts)

    def defines(self, largest_position: int = 0) -> Defines:
        """The options that window.cuh reads."""
        cells = max(math.prod(a.length for a in self.axes), math.prod(a.outputs for a in self.axes))
        extent = max(self.outer * cells * self.inner, largest_position)
        return (
            ("SOURCE", c_type(self.source)),
            ("TARGET", c_type(self.target)),
            ("OFFSET", offset_type(extent, self.limits)),
            ("MAXIMUM", int(self.maximum)),
            ("BACKWARD", int(self.backward)),
            ("INDICES", int(self.has_indices and not self.backward)),
        )
