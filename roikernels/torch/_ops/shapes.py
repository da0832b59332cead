"""Returns empty results for the pooling ops while they are traced, when sizes can be symbols.

Every comparison of a symbol becomes a guard, so sizes are checked only when the op really runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roikernels._core.device import Shape
from roikernels._core.layout import as_given, channels_to_back, channels_to_front, has_channels_last
from roikernels._core.types import mean_type, sum_type
from roikernels._inputs.features import MAP_RANKS, check_rank
from roikernels.torch._ops.memory import numpy_type, torch_type
from roikernels.torch._ops.pooling_op import PoolingOp

# This replaces a symbol while the options are checked. It is valid for every size.
_ANY_SIZE = 2


def layout_of(x: Tensor, channel_axis: int) -> tuple[Shape, bool]:
    """Return the shape as (N, C, *spatial), and whether the channels are innermost in memory."""
    shape, strides = tuple(x.shape), x.stride()
    if channel_axis == -1:
        axes = channels_to_front(len(shape))
        shape, strides = tuple([shape[i] for i in axes]), tuple([strides[i] for i in axes])
    return shape, bool(has_channels_last(shape, strides))


def _empty(like: Tensor, shape: Shape, dtype: Any, channels_last: bool, axis: int) -> Tensor:
    """Return a new tensor with its channels at `axis`, given its shape as (N, C, *spatial)."""
    rank = len(shape)
    order = tuple(range(rank))
    if channels_last != (axis == -1):
        order = channels_to_back(rank) if channels_last else channels_to_front(rank)
    return torch.empty_permuted(as_given(shape, axis), order, dtype=dtype, device=like.device)


def _count_windows(named: dict[str, Any], sides: Shape) -> Shape:
    """Return the output's size on each axis, without comparing any size."""
    if "output_size" in named:
        return tuple(named["output_size"])
    counts, rule = [], named["padding_rule"]
    for axis, n in enumerate(sides):
        stride = (named["stride"] or named["kernel_size"])[axis]
        before, after = named["padding"][2 * axis : 2 * axis + 2]
        span = (named["kernel_size"][axis] - 1) * named["dilation"][axis] + 1
        last = n - 1 if rule == "same" else n + before + after - span  # No window starts later.
        if named["ceil_mode"] and not rule:
            last = n + torch.sym_min(before + after - span + stride - 1, before - 1)
        counts.append(last // stride + 1)
    return tuple(counts)


def _box_sets(named: dict[str, Any]) -> list[Tensor]:
    return named["box_sets"] or [named["boxes"]]


def _pooled_shape(op: PoolingOp, named: dict[str, Any], shape: Shape) -> Shape:
    """Return the result's shape from that of `x`, both with channels first."""
    arguments = list(named.values())
    given = arguments[op.options]
    symbols = [n for v in given if type(v) is list for n in v if isinstance(n, torch.SymInt)]
    arguments[op.options] = [
        [_ANY_SIZE if isinstance(n, torch.SymInt) else n for n in v] if type(v) is list else v
        for v in given
    ]
    geometry, sides = op.geometry(arguments), shape[2:]
    if op.shared.is_window:
        if symbols or not all(type(n) is int and n for n in sides):
            return (*shape[:2], *_count_windows(named, sides))
        return (*shape[:2], *[axis.outputs for axis in geometry.window(sides, False).axes])
    groups = geometry.channel_groups()
    if groups != (1, 1):
        groups = named[geometry.groups_option] or named["output_size"]
    count = sum(part.shape[0] for part in _box_sets(named))
    return (count, shape[1] // (groups[0] * groups[1]), *named["output_size"])


def forward(op: PoolingOp, arguments: Sequence[Any], with_argmax: bool = False) -> list[Tensor]:
    named, operator = dict(zip(op.names, arguments, strict=True)), op.operator
    first, axis = named["x"][0] if operator.pyramid else named["x"], named["channel_axis"]
    if operator.boxes:
        check_rank(tuple(first.shape), "x", axis, MAP_RANKS)
    shape, channels_last = layout_of(first, axis)
    shape, given = _pooled_shape(op, named, shape), numpy_type(first.dtype)
    dtype = first.dtype if operator.maximum else torch_type(mean_type(given))
    results = [_empty(first, shape, dtype, channels_last and not named.get("contiguous"), axis)]
    if with_argmax:
        results.append(_empty(first, shape, torch.int64, channels_last, axis))
    for extra in operator.extras:
        own, kind = extra.shape(shape), torch_type(extra.dtype(sum_type(given)))
        if extra.has_channel_axis:
            results.append(_empty(first, own, kind, channels_last, axis))
        else:
            results.append(first.new_empty(own, dtype=kind))
    return results


def grad_x(op: PoolingOp, arguments: Sequence[Any]) -> list[Tensor]:
    grad, rank, (axis, shapes, channels_last) = arguments[0], arguments[0].dim(), arguments[-3:]
    return [
        _empty(grad, tuple(shapes[start : start + rank]), grad.dtype, channels_last, axis)
        for start in range(0, len(shapes), rank)
    ]


def grad_regions(op: PoolingOp, arguments: Sequence[Any]) -> list[Tensor]:
    named, name = dict(zip(op.names, arguments, strict=True)), op.operator.gradients[1]
    grad, x = named["grad_output"], named["x"][0] if op.operator.pyramid else named["x"]
    first = _box_sets(named)[0] if name == "boxes" else named[name]
    shape = (grad.shape[0], *(first.shape[1:] or (op.operator.geometry.boxes.numbers,)))
    return [grad.new_empty(shape, dtype=torch_type(sum_type(numpy_type(x.dtype))))]
