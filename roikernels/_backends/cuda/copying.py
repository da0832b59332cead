"""Launches copy.cu: casts, odd strides, transpositions and zero fills."""

import ctypes
import math
from functools import lru_cache
from typing import NamedTuple

from roikernels._backends.cuda import limits
from roikernels._backends.cuda.launching import (
    VECTOR_BYTES,
    Divisor,
    alignment,
    c_type,
    ceil_div,
    divisor,
    grid_for,
    offset_type,
    vector_width,
)
from roikernels._backends.cuda.limits import Limits
from roikernels._device import DeviceArray, DType, Kernel, Launch, Runtime, Shape

MAX_AXES = 5
THREADS = 256
# 16 loads in flight for each thread, and whole 128-byte lines of a 16-bit type.
TILE = 64
# With a shorter axis most of a tile is idle, and strided reads still share their cache lines.
LEAST_TILED_AXIS = 8


class CopyParams(ctypes.Structure):
    _fields_ = (
        ("source", ctypes.c_void_p),
        ("target", ctypes.c_void_p),
        ("sizes", Divisor * MAX_AXES),
        ("source_strides", ctypes.c_int64 * MAX_AXES),
        ("target_strides", ctypes.c_int64 * MAX_AXES),
        ("count", ctypes.c_int64),
        ("columns", ctypes.c_int64),
        ("rows", ctypes.c_int64),
    )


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


@lru_cache(maxsize=512)
def plan_copy(
    shape: Shape,
    strides: tuple[Shape, Shape],
    types: tuple[DType, DType],
    aligned_to: tuple[int, int],
    limits: Limits,
) -> tuple[Launch, CopyParams]:
    """Each pair is (source, target)."""
    source, target = types
    axes = merged_axes(shape, *strides, target.itemsize)
    inner = axes[0]
    is_aligned = all(n % source.itemsize == 0 for n in (aligned_to[0], *[a[1] for a in axes]))
    across = [a for a in axes[1:] if a.source_stride == source.itemsize]
    params = CopyParams()
    width = 1
    tile = 32 if limits.small_tiles else TILE
    if across and min(inner.size, across[0].size) >= LEAST_TILED_AXIS:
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
        blocks = ceil_div(params.count, THREADS)
    for i, axis in enumerate(axes):
        params.sizes[i] = divisor(axis.size)
        params.source_strides[i], params.target_strides[i] = axis.source_stride, axis.target_stride
    # A plain copy moves bits, so types of one size share a kernel.
    names = [f"uint{8 * source.itemsize}"] * 2 if source == target else [c_type(t) for t in types]
    defines = (
        ("SOURCE", names[0]),
        ("TARGET", names[1]),
        ("OFFSET", offset_type(max(math.prod(shape), abs(inner.source_stride) * tile), limits)),
        ("AXES", len(axes)),
        ("WIDTH", width),
        ("BROADCAST", int(inner.source_stride == 0)),
        ("ALIGNED", int(is_aligned)),
        ("SWAP_BYTES", int(source != target and not source.isnative)),
        ("TILE", tile),
        ("THREADS", THREADS),
    )
    return Launch(
        Kernel("copy.cu", name, defines), grid_for(blocks, limits), (THREADS, 1, 1)
    ), params


def copy(runtime: Runtime, source: DeviceArray, target: DeviceArray) -> None:
    """Copy and cast into a dense array."""
    if 0 in source.shape:
        return
    launch, template = plan_copy(
        source.shape,
        (source.strides, target.strides),
        (source.dtype, target.dtype),
        (alignment(source.pointer), alignment(target.pointer)),
        limits.current,
    )
    params = CopyParams.from_buffer_copy(template)
    params.source, params.target = source.pointer, target.pointer
    runtime.launch(launch, params)


def zero(runtime: Runtime, target: DeviceArray) -> None:
    """Fill a dense array with zeros."""
    size = math.prod(target.shape) * target.dtype.itemsize
    if size:
        grid = grid_for(ceil_div(size, THREADS * VECTOR_BYTES), limits.current)
        launch = Launch(Kernel("zero.cu", "zero"), grid, (THREADS, 1, 1))
        runtime.launch(launch, ZeroParams(target.pointer, size))
