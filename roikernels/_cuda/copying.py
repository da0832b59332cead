"""This engine casts, restrides, transposes and zeroes arrays with kernels_cu/copying/."""

import math
from typing import NamedTuple

from roikernels._core.device import DeviceArray, DType, Fields, Runtime, Shape
from roikernels._core.layout import dense_strides
from roikernels._cuda.launching import (
    VECTOR_BYTES,
    Defines,
    Plan,
    alignment,
    c_type,
    ceil_div,
    divisor,
    offset_type,
    planned,
    vector_width,
)
from roikernels._cuda.replay.symbols import largest, smallest
from roikernels._cuda.tuning import copying as tuning
from roikernels._cuda.tuning import runtime as gpu


class Axis(NamedTuple):
    """This is one axis of a copy. The target's stride is in elements and the source's in bytes."""

    target_stride: int
    source_stride: int
    size: int


def merged_axes(shape: Shape, source: Shape, target: Shape, target_itemsize: int) -> list[Axis]:
    """Return the fewest axes that describe a copy, with the target's innermost first."""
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
    name: str,
    types: tuple[DType, DType],
    is_wide: bool,
    axes: int,
    width: int,
    is_broadcast: bool,
    is_aligned: bool,
) -> Plan:
    """Plan the kernel `name`. `types` are those of the source and the target."""
    source, target = types
    # A copy without a cast moves bits, so types of one size share a kernel.
    bits = f"uint{8 * source.itemsize}"
    defines: Defines = {
        "SOURCE": bits if source == target else c_type(source),
        "TARGET": bits if source == target else c_type(target),
        "OFFSET": offset_type(is_wide),
        "SWAP_BYTES": int(source != target and not source.isnative),
        "TILE": tuning.TILE,
        "THREADS": tuning.THREADS,
        "AXES": axes,
        "WIDTH": width,
        "BROADCAST": int(is_broadcast),
        "ALIGNED": int(is_aligned),
    }
    return Plan("copying/copy.cu", name, defines)


def copy(runtime: Runtime, source: DeviceArray, target: DeviceArray) -> None:
    """Copy and cast into a dense array."""
    if 0 in source.shape:
        return
    item, tile, width = source.dtype.itemsize, tuning.TILE, 1
    axes = merged_axes(source.shape, source.strides, target.strides, target.dtype.itemsize)
    inner, fields = axes[0], Fields(source=source.pointer, target=target.pointer)
    is_aligned = all(n % item == 0 for n in (source.pointer, *[a.source_stride for a in axes]))
    across = next((n for n in range(1, len(axes)) if axes[n].source_stride == item), 0)
    if across and smallest(inner.size, axes[across].size) >= tuning.LEAST_TILED_AXIS:
        name, tiled = "transpose", (inner, axes.pop(across))
        fields["columns"], fields["rows"] = inner.size, tiled[1].size
        axes[:1] = [axis._replace(size=ceil_div(axis.size, tile)) for axis in tiled]
        axes += [Axis(0, 0, 1)] * (3 - len(axes))  # One image then needs no kernel of its own.
    else:
        name, most = "copy", vector_width(target.dtype.itemsize, alignment(target.pointer))
        if is_aligned and inner.source_stride == item:
            outer = [axis.source_stride // item for axis in axes[1:]]
            width = vector_width(item, alignment(source.pointer), most, inner.size, *outer)
        elif inner.source_stride == 0:
            width = vector_width(1, most, inner.size)
        axes[0] = Axis(width, inner.source_stride * width, inner.size // width)
    fields["target_strides"], fields["source_strides"], sizes = zip(*axes, strict=True)
    fields["sizes"], fields["count"] = tuple(map(divisor, sizes)), (count := math.prod(sizes))
    is_wide = largest(math.prod(source.shape), abs(inner.source_stride) * tile) > gpu.NARROW_OFFSETS
    kind = len(axes), width, inner.source_stride == 0, is_aligned
    plan = plan_copy(name, (source.dtype, target.dtype), is_wide, *kind)
    plan.launch(runtime, count if name == "transpose" else ceil_div(count, tuning.THREADS), fields)


def reordered(runtime: Runtime, source: DeviceArray, channels_last: bool) -> DeviceArray:
    """Return a copy of a map with its channels last or first in memory."""
    shape, dtype = source.shape, source.dtype
    target = runtime.empty(shape, dtype, dense_strides(shape, dtype.itemsize, channels_last))
    copy(runtime, source, target)
    return target


@planned
def plan_zero() -> Plan:
    return Plan("copying/zero.cu", "zero", {"THREADS": tuning.THREADS})


def zero(runtime: Runtime, target: DeviceArray) -> None:
    """Fill a dense array with zeros."""
    if size := math.prod(target.shape) * target.dtype.itemsize:
        blocks = ceil_div(size, tuning.THREADS * VECTOR_BYTES)
        plan_zero().launch(runtime, blocks, {"target": target.pointer, "bytes": size})
