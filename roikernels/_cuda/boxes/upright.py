"""The Python side of geometry/upright.cuh, which the separable and planes engines share."""

import ctypes

from roikernels._cuda.launching import (
    Constant,
    constant,
)
from roikernels._geometry.taps import UprightGeometry


class Whole(ctypes.Structure):
    _fields_ = (("value", Constant), ("inverse", Constant))


class AxisRule(ctypes.Structure):
    _fields_ = (
        ("offset_scale", Constant),
        ("divisor", Whole),
        ("samples", ctypes.c_int32),
        ("variant", ctypes.c_int32),
    )


def whole(count: int) -> Whole:
    return Whole(constant(count), constant(1 / count))


def axis_rule(geometry: UprightGeometry) -> AxisRule:
    samples, variant, offset_scale = geometry.axis_rule()
    return AxisRule(constant(offset_scale), whole(samples or 1), samples, variant)
