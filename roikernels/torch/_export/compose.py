"""This module reads a pooling op's arguments, and calls the composition of its geometry."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from roikernels._core.layout import channels_to_back, channels_to_front
from roikernels._core.types import mean_type, sum_type
from roikernels._geometry.align import Align, choose_levels
from roikernels._geometry.deformable import AlignedDeformable, Deformable
from roikernels._geometry.precise import Precise
from roikernels._geometry.warps import Perspective, Rotated
from roikernels._geometry.whole_pixels import BinMax, BinMean
from roikernels._inputs import limits
from roikernels.torch._export import onnx, upright, warps, windows
from roikernels.torch._export.axes import Regions, TensorMath, constants
from roikernels.torch._ops.memory import numpy_type, torch_type
from roikernels.torch._ops.pooling_op import PoolingOp

Composition = Callable[[Any, list[Tensor], Regions], list[Tensor]]

_COMPOSITIONS: dict[type, Composition] = {
    Align: upright.align,
    Precise: upright.precise,
    BinMean: upright.bin_mean,
    BinMax: upright.bin_max,
    Deformable: upright.deformable,
    AlignedDeformable: upright.deformable,
    Rotated: warps.rotated,
    Perspective: warps.perspective,
}
_IN_ONNX: dict[type, Composition] = {
    **_COMPOSITIONS,
    Align: onnx.align,
    Precise: onnx.precise,
    BinMean: onnx.bin_mean,
    BinMax: onnx.bin_max,
    AlignedDeformable: onnx.deformable,
}


def _moved(tensor: Tensor, x: Tensor, real: torch.dtype) -> Tensor:
    return tensor.to(real).to(x.device)  # The type goes first, as some devices lack float64.


def _boxes_and_images(named: dict[str, Any], numbers: int, x: Tensor, real: Any) -> list[Tensor]:
    """Return the boxes as (K, numbers), and their image indices, which are not yet checked."""
    parts = [_moved(part, x, real) for part in named["box_sets"] or [named["boxes"]]]
    parts = [part if part.dim() == 2 else part.reshape(-1, numbers) for part in parts]
    boxes = torch.cat(parts) if len(parts) > 1 else parts[0]
    if named["image_index"] is not None:
        return [boxes, _moved(named["image_index"], x, real)]
    if named["boxes_per_image"] is not None:
        ends = _moved(named["boxes_per_image"], x, torch.int64).cumsum(0)
        order = torch.arange(boxes.shape[0], device=x.device)
        return [boxes, (order[:, None] >= ends).to(real).sum(1)]
    if int(boxes.shape[1]) > numbers:
        return [boxes[:, 1:], boxes[:, 0].detach()]
    if not named["box_sets"]:  # If a graph is given several images, bare boxes are on none of them.
        return [boxes, torch.zeros_like(boxes[:, 0]) + (1 - x.shape[0])]
    return [boxes, torch.cat([torch.full_like(part[:, 0], n) for n, part in enumerate(parts)])]


def read_regions(
    geometry: Any, named: dict[str, Any], x: Tensor, real: Any
) -> tuple[Regions, Tensor]:
    """Return the regions and a (K,) mask of the valid boxes. The others become empty boxes."""
    kind, scales = geometry.boxes, geometry.scales
    boxes, image = _boxes_and_images(named, kind.numbers, x, real)
    level = torch.zeros_like(image)
    if named.get("levels") is not None:
        level = _moved(named["levels"], x, real)
    elif len(scales) > 1:
        given = boxes.detach(), constants(scales, boxes), geometry.least_coarse_side()
        level = choose_levels(TensorMath, *given).to(real)
    lengths = boxes.detach().abs()
    lengths = torch.cat(
        [lengths[:, : kind.lengths] * min(scales), lengths[:, kind.lengths :] * 0], 1
    )
    is_usable = (lengths <= limits.COORDINATE).to(real).sum(1) == kind.numbers
    for index, count in (image, x.shape[0]), (level, len(scales)):
        is_usable = is_usable & (index >= 0) & (index < count) & (index == index.floor())
    image, level = (torch.where(is_usable, index, 0.0).long() for index in (image, level))
    offsets = None if named.get("offsets") is None else _moved(named["offsets"], x, real)
    return Regions(torch.where(is_usable[:, None], boxes, 0.0), image, level, offsets), is_usable


def geometry_of(op: PoolingOp, arguments: Sequence[Any]) -> Any:
    """Return the call's geometry, with any symbol among its options fixed to its value."""
    fixed = list(arguments)
    fixed[op.options] = [
        [n if type(n) is float else int(n) for n in v] if isinstance(v, (list, tuple)) else v
        for v in arguments[op.options]
    ]
    return op.geometry(fixed)


def compose(op: PoolingOp, geometry: Any, named: dict[str, Any], for_onnx: bool) -> Any:
    """Compute a forward op's results from its `named` arguments, in any memory order."""
    operator = op.operator
    maps, is_last = named["x"] if operator.pyramid else [named["x"]], named["channel_axis"] == -1
    given, rank = maps[0].dtype, maps[0].dim()
    real = torch_type(sum_type(numpy_type(given)))
    dtype = given if operator.maximum else torch_type(mean_type(numpy_type(given)))
    compared = real
    if operator.maximum and not given.is_floating_point:
        real = torch.float32
        # PyTorch's pooling takes only floats. Gathered windows can keep wide integers exact.
        compared = compared if operator.boxes or given.itemsize < 4 else given
    maps = [x.to(compared) for x in maps]  # This comes first, as TensorRT can only cast uint8.
    maps = [x.permute(channels_to_front(rank)) if is_last else x for x in maps]

    if not operator.boxes:
        results = (
            windows.maximum(geometry, maps[0], op.result_count > 1, for_onnx)
            if operator.maximum
            else windows.mean(geometry, maps[0])
        )
    else:
        regions, is_usable = read_regions(geometry, named, maps[0], real)
        table = _IN_ONNX if for_onnx else _COMPOSITIONS
        results = table[type(geometry)](geometry, maps, regions)[: op.result_count]
        results = [spoiled(result, is_usable) for result in results]
    results = [results[0].to(dtype), *results[1 : op.result_count]]
    has_channels = [True, *([extra.has_channel_axis for extra in operator.extras] or [True])]
    pairs = zip(results, has_channels, strict=False)
    return op.pack(
        [a.permute(channels_to_back(rank)) if is_last and has else a for a, has in pairs]
    )


def spoiled(result: Tensor, is_usable: Tensor) -> Tensor:
    """Fill the results of invalid boxes with NaN, or with 0 if their type has no NaN."""
    is_usable = is_usable[(slice(None), *[None] * (result.dim() - 1))]
    if result.dtype == torch.bool:
        return result & is_usable
    return result.masked_fill(~is_usable, torch.nan if result.is_floating_point() else 0)
