"""The Python side of upright.cuh, which the separable and planes engines share."""

import ctypes
from typing import NamedTuple

from roikernels._backends.cuda.launching import c_type
from roikernels._backends.interface import RoiJob
from roikernels._device import DType, Shape
from roikernels._operators import Align, BinMean, Deformable, Precise, RoiOperator

Defines = tuple[tuple[str, str | int], ...]

AXES = {
    Align: "SampledAxis",
    Precise: "PreciseAxis",
    BinMean: "MeanAxis",
    Deformable: "DeformedAxis",
}


class Constant(ctypes.Structure):
    _fields_ = (("wide", ctypes.c_double), ("narrow", ctypes.c_float))


class Whole(ctypes.Structure):
    _fields_ = (("value", Constant), ("inverse", Constant))


class AxisRule(ctypes.Structure):
    _fields_ = (
        ("offset_scale", Constant),
        ("divisor", Whole),
        ("samples", ctypes.c_int32),
        ("variant", ctypes.c_int32),
    )


class Problem(NamedTuple):
    """All that a plan may know of a job. It leaves out the number of boxes, which often varies."""

    axis: str  # which also tells apart operators that are equal as tuples
    operator: RoiOperator
    shapes: tuple[Shape, ...]
    geometry: DType
    channels_last: bool

    def defines(self, offset: str, **more: str | int) -> Defines:
        return (
            ("AXIS", self.axis),
            ("REAL", c_type(self.geometry)),
            ("CHANNELS_LAST", int(self.channels_last)),
            ("OFFSET", offset),
            *more.items(),
        )


def problem_of(job: RoiJob) -> Problem:
    return Problem(
        AXES[type(job.operator)], job.operator, job.shapes, job.geometry, job.channels_last
    )


def constant(value: float) -> Constant:
    return Constant(value, value)


def whole(count: int) -> Whole:
    return Whole(constant(count), constant(1 / count))


def axis_rule(operator: RoiOperator) -> AxisRule:
    if isinstance(operator, Align):
        return AxisRule(samples=operator.samples, variant=operator.aligned)
    if isinstance(operator, BinMean):
        return AxisRule(variant=operator.round_after_scaling)
    if isinstance(operator, Deformable):
        return AxisRule(constant(operator.offset_scale), whole(operator.samples), operator.samples)
    return AxisRule()


def power_of_two_at_most(value: int) -> int:
    """Never less than 1."""
    return 1 << max(value, 1).bit_length() - 1
