"""This module describes a window call as the kernels see it, and bounds what its windows read."""

import math
from typing import Any, NamedTuple

from roikernels._core.device import DType, Fields, Runtime
from roikernels._core.geometry import WindowAxis
from roikernels._cuda.launching import (
    VECTOR_BYTES,
    Defines,
    Plan,
    c_type,
    ceil_div,
    divisor,
    offset_type,
    vector_width,
)
from roikernels._cuda.replay.symbols import largest, smallest
from roikernels._cuda.tuning import runtime as gpu
from roikernels._cuda.tuning import window as tuning

ABSENT = WindowAxis(1, 1, 1)  # This stands in for an axis that the arrays do not have.


class WindowProblem(NamedTuple):
    """This holds all that a plan may know of a job, which is no size that varies by step."""

    inner: int  # This is the number of channels if they are last, and otherwise 1.
    source: DType
    target: DType
    maximum: bool
    has_divisor: bool
    backward: bool
    has_indices: bool
    is_aligned: bool  # Every array is aligned to 16 bytes.

    def width(self, *counts: int) -> int:
        """Return the most elements per access that divide every count."""
        if not self.is_aligned:
            return 1
        itemsize = max(self.source.itemsize, self.target.itemsize)
        most = tuning.WIDTH_WITH_INDICES if self.has_indices else tuning.WIDTH
        return vector_width(itemsize, VECTOR_BYTES, most, *counts)

    def plan(self, file: str, name: str, is_wide: bool, defines: Defines, **constants: Any) -> Plan:
        """Return a plan with `defines` and the -D options that window/window.cuh reads."""
        shared: Defines = {
            "SOURCE": c_type(self.source),
            "TARGET": c_type(self.target),
            "OFFSET": offset_type(is_wide),
            "MAXIMUM": int(self.maximum),
            "STATED_DIVISOR": int(self.has_divisor),
            "BACKWARD": int(self.backward),
            "INDICES": int(self.has_indices and not self.backward),
        }
        return Plan(file, name, shared | defines, **constants)


class WindowJob(NamedTuple):
    """This holds one call, whose arrays are (outer, *axes, inner).

    A kernel reads the source and writes the target. Backward, the source is the output's gradient.
    """

    runtime: Runtime
    problem: WindowProblem
    arrays: tuple[float, ...]  # These are the fields of a `WindowArrays`.
    axes: tuple[WindowAxis, ...]
    outer: int
    count_padding: bool
    is_wide: bool  # Some array needs 64-bit offsets.


def sizes(axis: WindowAxis, backward: bool) -> tuple[int, int]:
    """Return the lengths of the source and the target along an axis."""
    return (axis.outputs, axis.length) if backward else (axis.length, axis.outputs)


def counted(axis: WindowAxis, count_padding: bool) -> tuple[int, int]:
    """Return the range in which a tap counts toward a mean's divisor."""
    return (-axis.before, axis.length + axis.after) if count_padding else (0, axis.length)


def ratio(numerator: int, denominator: int) -> tuple[int, int, int, int]:
    """Return the fields of a `Ratio`, which multiplies by a fraction without dividing."""
    left = numerator % denominator
    return numerator // denominator, left, denominator, (left << 64) // denominator


def geometry_fields(axis: WindowAxis, count_padding: bool) -> Fields:
    """Return the fields of the kernels' `WindowAxis` (geometry/window_axis.cuh)."""
    length, outputs, kernel, stride, before, _, dilation = axis
    fields: Fields = {"length": length, "kernel": kernel, "before": before, "outputs": outputs}
    fields["counted_begin"], fields["counted_end"] = counted(axis, count_padding)
    shared = _common_factor(axis)
    period = dilation // shared
    fields.update(stride=divisor(stride), dilation=divisor(dilation))
    fields.update(common_factor=divisor(shared), period=divisor(period))
    inverse = pow(int(stride) // shared, -1, period) if period > 1 else 0
    fields["inverse_stride"] = ratio(inverse, period)
    if kernel == 0:
        fields["cells_per_window"] = ratio(length, outputs)
        fields["windows_per_cell"] = ratio(outputs, length)
    return fields


def _common_factor(axis: WindowAxis) -> int:
    # The stride of even adaptive windows is a size, which math.gcd would tie a trace to.
    return 1 if axis.dilation == 1 else math.gcd(axis.stride, axis.dilation)


def three(axes: tuple[WindowAxis, ...]) -> tuple[WindowAxis, ...]:
    """Return the axes z, y and x."""
    return (ABSENT,) * (3 - len(axes)) + axes


def needs_wide_offsets(axis: WindowAxis, times: int = 1) -> bool:
    """Return whether `times` the padded axis's length can pass 32 bits."""
    reach = axis.length + axis.before + axis.after + axis.stride + axis.kernel * axis.dilation
    return times * reach > gpu.NARROW_OFFSETS


def most_sources(axis: WindowAxis, backward: bool) -> int:
    """Return a bound on the sources that one target has."""
    if axis.kernel == 0:
        return span(axis, backward, 1)
    if backward:
        return smallest(ceil_div(axis.kernel * _common_factor(axis), axis.stride), axis.outputs)
    return smallest(axis.kernel, ceil_div(axis.length, axis.dilation))


def _pace(axis: WindowAxis, backward: bool) -> tuple[int, int, int]:
    """Return `a, b, c` such that n consecutive targets span at most `(a * n + b) // c` sources."""
    sources, targets = sizes(axis, backward)
    if axis.kernel == 0:
        return sources, 2 * targets - 2, targets
    reach = (axis.kernel - 1) * axis.dilation
    if backward:
        return 1, reach + axis.stride - 1, axis.stride
    return axis.stride, reach + 1 - axis.stride, 1


def span(axis: WindowAxis, backward: bool, targets: int) -> int:
    """Return a bound on the range of sources that consecutive targets read."""
    a, b, c = _pace(axis, backward)
    return smallest((a * targets + b) // c, sizes(axis, backward)[0])


def targets_within(axis: WindowAxis, backward: bool, sources: int) -> int:
    """Return the most consecutive targets whose span is at most `sources`, and at least 1."""
    a, b, c = _pace(axis, backward)
    source_size, target_size = sizes(axis, backward)
    whole_axis = smallest(sources // source_size, 1) * target_size
    return smallest(largest((c * sources + c - 1 - b) // a, whole_axis, 1), target_size)
