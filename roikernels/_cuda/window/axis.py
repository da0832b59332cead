"""The Python side of geometry/window_axis.cuh, and bounds on what its windows read."""

import ctypes
import math

from roikernels._core.device import Fields
from roikernels._core.geometry import WindowAxis
from roikernels._cuda.launching import Divisor, ceil_div, divisor
from roikernels._cuda.replay.symbols import largest, smallest
from roikernels._cuda.tuning import runtime as gpu
from roikernels._cuda.window.job import counted, sizes

ABSENT = WindowAxis(1, 1, 1)


class Ratio(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64) for name in ("whole", "numerator", "denominator", "scaled")
    )


class AxisGeometry(ctypes.Structure):
    _fields_ = (
        *[
            (name, ctypes.c_int64)
            for name in ("length", "kernel", "before", "counted_begin", "counted_end", "outputs")
        ],
        ("stride", Divisor),
        ("dilation", Divisor),
        ("cells_per_window", Ratio),
        ("windows_per_cell", Ratio),
        ("common_factor", Divisor),
        ("period", Divisor),
        ("inverse_stride", Ratio),
    )


def ratio(numerator: int, denominator: int) -> tuple[int, int, int, int]:
    """Return the values of a `Ratio`."""
    left = numerator % denominator
    return numerator // denominator, left, denominator, (left << 64) // denominator


def geometry_fields(axis: WindowAxis, count_padding: bool) -> Fields:
    """Return the fields of an `AxisGeometry`."""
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
