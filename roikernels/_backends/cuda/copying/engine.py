"""Launches copying/copy.cu: casts, odd strides, transpositions and zero fills."""

import ctypes
import math
import struct
from typing import NamedTuple

from roikernels._backends.cuda.copying import tuning
from roikernels._backends.cuda.runtime import tuning as gpu
from roikernels._backends.cuda.runtime.launching import (
    VECTOR_BYTES,
    Defines,
    Divisor,
    Plan,
    alignment,
    c_type,
    ceil_div,
    divisor,
    offset_type,
    planned,
    vector_width,
)
from roikernels._core.device import DeviceArray, DType, Runtime, Shape
from roikernels._core.layout import dense_strides

MAX_AXES = 6


class CopyParams(ctypes.Structure):
    _fields_ = (
        ("source", ctypes.c_void_p),
        ("target", ctypes.c_void_p),
        ("count", ctypes.c_int64),
        ("columns", ctypes.c_int64),
        ("rows", ctypes.c_int64),
        ("source_strides", ctypes.c_int64 * MAX_AXES),
        ("target_strides", ctypes.c_int64 * MAX_AXES),
        ("sizes", Divisor * MAX_AXES),
    )


_write_copy = struct.Struct(f"PP{3 + 2 * MAX_AXES}q").pack_into  # all but the sizes


class ZeroParams(ctypes.Structure):
    _fields_ = (("target", ctypes.c_void_p), ("bytes", ctypes.c_int64))


class Axis(NamedTuple):
    target_stride: int  # in elements
    source_stride: int  # in bytes
    size: int


def merged_axes(shape: Shape, source: Shape, target: Shape, target_itemsize: int) -> list[Axis]:
    """The fewest axes that describe a copy, the target's innermost first."""
    axes: list[Axis] = []
    for to, step, size in sorted(zip(target, source, shape, strict=True)):
        if size == 1:
            continue
        if axes and step == axes[-1].source_stride * axes[-1].size:
            axes[-1] = axes[-1]._replace(size=axes[-1].size * size)
        else:
            axes.append(Axis(to // target_itemsize, step, size))
    return axes or [Axis(1, 0, 1)]


@planned
def plan_copy(
    shape: Shape,
    strides: tuple[Shape, Shape],
    types: tuple[DType, DType],
    aligned_to: tuple[int, int],
) -> tuple[Plan, int]:
    """The plan and its blocks. Each pair is (source, target)."""
    source, target = types
    axes = merged_axes(shape, *strides, target.itemsize)
    inner = axes[0]
    is_aligned = all(n % source.itemsize == 0 for n in (aligned_to[0], *[a[1] for a in axes]))
    across = [a for a in axes[1:] if a.source_stride == source.itemsize]
    params = CopyParams()
    width = 1
    tile = tuning.TILE
    if across and min(inner.size, across[0].size) >= tuning.LEAST_TILED_AXIS:
        name = "transpose"
        axes.remove(across[0])
        params.columns, params.rows = inner.size, across[0].size
        axes[:1] = [a._replace(size=ceil_div(a.size, tile)) for a in (inner, across[0])]
        blocks = params.count = math.prod(a.size for a in axes)
    else:
        name = "copy"
        if is_aligned and inner.source_stride == source.itemsize:
            outer = [a.source_stride // source.itemsize for a in axes[1:]]
            width = min(
                vector_width(source.itemsize, aligned_to[0], inner.size, *outer),
                vector_width(target.itemsize, aligned_to[1]),
            )
        elif inner.source_stride == 0:
            width = vector_width(target.itemsize, aligned_to[1], inner.size)
        axes[0] = Axis(width, inner.source_stride * width, inner.size // width)
        params.count = math.prod(a.size for a in axes)
        blocks = ceil_div(params.count, tuning.THREADS)
    for i, axis in enumerate(axes):
        params.sizes[i] = divisor(axis.size)
        params.source_strides[i], params.target_strides[i] = axis.source_stride, axis.target_stride
    is_wide = max(math.prod(shape), abs(inner.source_stride) * tile) > gpu.NARROW_OFFSETS
    defines = _defines(source, target, is_wide) | {
        "AXES": len(axes),
        "WIDTH": width,
        "BROADCAST": int(inner.source_stride == 0),
        "ALIGNED": int(is_aligned),
    }
    return Plan("copying/copy.cu", name, defines, params), blocks


def _defines(source: DType, target: DType, is_wide: bool) -> Defines:
    # A plain copy moves bits, so types of one size share a kernel.
    bits = f"uint{8 * source.itemsize}"
    names = (bits, bits) if source == target else (c_type(source), c_type(target))
    return {
        "SOURCE": names[0],
        "TARGET": names[1],
        "OFFSET": offset_type(is_wide),
        "SWAP_BYTES": int(source != target and not source.isnative),
        "TILE": tuning.TILE,
        "THREADS": tuning.THREADS,
    }


def copy(runtime: Runtime, source: DeviceArray, target: DeviceArray) -> None:
    """Copy and cast into a dense array."""
    if 0 in source.shape:
        return
    plan, blocks = plan_copy(
        source.shape,
        (source.strides, target.strides),
        (source.dtype, target.dtype),
        (alignment(source.pointer), alignment(target.pointer)),
    )
    params = plan.parameters()
    params.source, params.target = source.pointer, target.pointer
    plan.launch(runtime, blocks, params)


@planned
def plan_transpose(dtype: DType, is_wide: bool) -> Plan:
    """For a batch of dense matrices."""
    defines = _defines(dtype, dtype, is_wide)
    defines |= {"AXES": 3, "WIDTH": 1, "BROADCAST": 0, "ALIGNED": 1}
    return Plan("copying/copy.cu", "transpose", defines, CopyParams())


def transpose(runtime: Runtime, source: DeviceArray, target: DeviceArray, to_last: bool) -> None:
    """`copy` between the two dense orders of a map, with a plan that serves every size."""
    images, channels, height, width = source.shape
    columns, rows = (channels, height * width) if to_last else (height * width, channels)
    if columns < tuning.LEAST_TILED_AXIS or rows < tuning.LEAST_TILED_AXIS:
        return copy(runtime, source, target)
    item, size = source.dtype.itemsize, rows * columns
    is_wide = max(images * size, rows * item * tuning.TILE) > gpu.NARROW_OFFSETS
    plan, tile = plan_transpose(source.dtype, is_wide), tuning.TILE
    across, down = (columns - 1) // tile + 1, (rows - 1) // tile + 1
    params, count = plan.parameters(), images * across * down
    strides = rows * item, item, size * item, 0, 0, 0, 1, columns, size, 0, 0, 0
    _write_copy(params, 0, source.pointer, target.pointer, count, columns, rows, *strides)
    params.sizes[0], params.sizes[1] = divisor(across), divisor(down)
    plan.launch(runtime, count, params)


def reordered(runtime: Runtime, source: DeviceArray, channels_last: bool) -> DeviceArray:
    """A copy of a dense map in the other order, which is `channels_last`."""
    shape, dtype = source.shape, source.dtype
    target = runtime.empty(shape, dtype, dense_strides(shape, dtype.itemsize, channels_last))
    transpose(runtime, source, target, channels_last)
    return target


@planned
def plan_zero() -> Plan:
    return Plan("copying/zero.cu", "zero", {"THREADS": tuning.THREADS}, ZeroParams())


def zero(runtime: Runtime, target: DeviceArray) -> None:
    """Fill a dense array with zeros."""
    if size := math.prod(target.shape) * target.dtype.itemsize:
        blocks = ceil_div(size, tuning.THREADS * VECTOR_BYTES)
        plan_zero().launch(runtime, blocks, ZeroParams(target.pointer, size))
