"""These functions pool boxes with ONNX's own RoI operators, in either exporter.

ONNX has nothing like `embedding_bag`. But its RoiAlign averages a region of any size without
holding the pixels, so each bin whose cost grows with its box becomes a few such regions.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from roikernels._geometry.align import Align, samples_near_map
from roikernels._geometry.deformable import Deformable
from roikernels._geometry.precise import Precise
from roikernels._geometry.whole_pixels import BinMax, BinMean
from roikernels.torch._export import tables, upright
from roikernels.torch._export.axes import (
    Regions,
    TensorMath,
    bins_of,
    broadcast,
    numbers,
    precise_bins,
)
from roikernels.torch._ops.library import is_jit_tracing

_SUFFIXES = {int: "i", float: "f", str: "s", list: "i"}
_ONE_BIN = Align((1, 1), (1.0,), samples=0, aligned=False)


class _Traced(torch.autograd.Function):
    """This writes a node for `dynamo=False`, which also runs the model and so needs its results."""

    @staticmethod
    def forward(ctx: Any, node: Any, *inputs: Tensor) -> Any:
        return node[2](*inputs)

    @staticmethod
    def symbolic(graph: Any, node: Any, *inputs: Any) -> Any:
        name, attributes, _, size = node
        if name == "RoiAlign" and graph.opset < 16:  # Earlier opsets never align.
            attributes = dict(attributes)
            if attributes.pop("coordinate_transformation_mode") == "half_pixel":
                raise NotImplementedError("an aligned roi_align needs opset_version=16 or later")
        if name == "DeformConv" and graph.opset < 19:
            raise NotImplementedError("deformable_conv2d needs opset_version=19 or later")
        named = {f"{key}_{_SUFFIXES[type(value)]}": value for key, value in attributes.items()}
        kind = inputs[0].type()
        return graph.op(name, *inputs, **named).setType(kind.with_sizes([None, None, *size]))


def _node(
    name: str, attributes: dict[str, Any], run: Any, size: Any, *inputs: Tensor, shape: Any = None
) -> Tensor:
    """Write an ONNX node that pools to `size`, or else whose result has `shape`.

    `run` computes its result for the tracer.
    """
    if is_jit_tracing():
        traced: Tensor = _Traced.apply((name, attributes, run, size), *inputs)
        return traced
    shape = shape or (inputs[1].shape[0], inputs[0].shape[1], *size)
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=inputs[0].dtype, shape=shape)


def deform_conv(counts: dict[str, Any], steps: Any, *inputs: Tensor) -> Tensor:
    """Write a DeformConv of x, weight, offsets, bias and any mask, with the attributes `counts`."""

    def run(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor, mask: Any = None) -> Any:
        return torch.ops.roikernels.deformable_conv2d_forward(
            x, offsets, weight, bias, mask, *steps
        )

    attributes = counts | {"strides": steps[0], "pads": 2 * steps[1], "dilations": steps[2]}
    shape = inputs[0].shape[0], inputs[1].shape[0], *inputs[2].shape[2:]
    return _node("DeformConv", attributes, run, (None, None), *inputs, shape=shape)


def _roi_align(geometry: Align, x: Tensor, scale: float, boxes: Tensor, image: Tensor) -> Tensor:
    attributes = {
        "coordinate_transformation_mode": "half_pixel" if geometry.aligned else "output_half_pixel",
        "output_height": geometry.size[0],
        "output_width": geometry.size[1],
        "sampling_ratio": geometry.samples,
        "spatial_scale": scale,
    }

    def run(x: Tensor, boxes: Tensor, image: Tensor) -> Any:
        options = geometry.size, scale, geometry.samples, geometry.aligned, 1, True, True
        return torch.ops.roikernels.roi_align_forward(x, boxes, [], image, None, *options)

    return _node("RoiAlign", attributes, run, geometry.size, x, boxes, image)


class _Spans(NamedTuple):
    """Along one axis, a bin is a weighted sum of the means of some spans, which add a last axis.

    A span has RoIAlign's adaptive samples: `ceil(size)` of them, or one, evenly spread.
    """

    low: Tensor
    size: Tensor
    weight: Tensor


def _edges(spans: _Spans) -> tuple[Tensor, Tensor]:
    """Return the edges between which an unaligned RoiAlign places the spans' samples."""
    size = spans.size.clamp(min=1)  # It would stretch a smaller span at one end.
    low = spans.low - (size - spans.size) * 0.5
    high = low + size
    # Rounding must not change the number of samples.
    return low, high + (size.ceil() - (high - low).ceil()) * high.abs() * torch.finfo(low.dtype).eps


def _sum_spans(geometry: Any, x: Tensor, regions: Regions, both: list[_Spans], count: int) -> Any:
    """Pool bins that have `count` spans along each axis."""
    planes, plane = tables.split_planes(geometry, x, regions)

    def read(index: Tensor, weight: Tensor, *edges: Tensor) -> Tensor:
        boxes = torch.stack([edge.flatten() for edge in edges], 1)
        means = _roi_align(_ONE_BIN, planes, 1.0, boxes, index.flatten())
        means = means.reshape(*index.shape, planes.shape[1])
        return torch.where(weight[..., None] > 0, means, 0.0)  # It may have read an infinity.

    down = _Spans(*[a[..., None] for a in both[0]])
    across = _Spans(*[a[..., None, :] for a in both[1]])
    (top, bottom), (left, right), weights = (
        _edges(down),
        _edges(across),
        down.weight * across.weight,
    )
    sources = plane[..., None, None], weights, left, top, right, bottom
    return tables.weighted_sums(read, weights, sources, geometry.size, count**2)


def _sampled(geometry: Any, x: Tensor, regions: Regions, bins: list[upright.Bins]) -> list[Tensor]:
    """Pool RoIAlign's adaptive samples, but for those far off the map."""
    both = []
    for origin, width, side in bins:
        count = width.ceil().clamp(min=0)
        step = width / count.clamp(min=1)
        spacing = torch.where(count > 1, step, 1.0)
        first, stop = samples_near_map(TensorMath, origin, spacing, count, side)
        size = torch.where(stop - first == count, width, (stop - first) * step)
        spans = origin + first * step, size, (stop - first) / count.clamp(min=1)
        both.append(_Spans(*[torch.where(stop > first, a, 0.0)[..., None] for a in spans]))
    return [_sum_spans(geometry, x, regions, both, 1)]


def deformable(geometry: Deformable, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    if geometry.samples:
        return upright.deformable(geometry, maps, regions)
    return _sampled(geometry, maps[0], regions, upright.moved_bins(geometry, maps, regions))


def bin_mean(geometry: BinMean, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    """A span over whole pixels has a sample at the centre of each."""
    both = [
        _Spans(*[a[..., None] for a in (first - 0.5, count, count.clamp(max=1))])
        for first, count in upright.whole_pixels(geometry, maps, regions)
    ]
    return [_sum_spans(geometry, maps[0], regions, both, 1)]


def precise(geometry: Precise, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    """Integrate by the midpoint rule, which is exact between two pixels.

    A bin's spans are the whole steps between pixels that it covers, and what is left at each end.
    """
    both = []
    for axis, number in (bins_of(geometry, maps, regions, n) for n in (0, 1)):
        low, ahead, width = precise_bins(axis, number)
        start = low + ahead + 1  # The map gets a border of zeros.
        end = start + torch.maximum(width, (start.abs() + 1) * 2.0**-22)  # It must not vanish.
        a, b = (torch.minimum(edge.clamp(min=0), axis.side + 1) for edge in (start, end))
        first = torch.minimum(a.ceil(), b)
        last = torch.maximum(b.floor(), first)
        sizes = torch.stack([first - a, last - first, b - last], 4)
        share = torch.where(width > 0, 1 / (end - start), 0.0)[..., None]
        both.append(_Spans(torch.stack([a, first, last], 4), sizes, sizes * share))
    return [_sum_spans(geometry, torch.constant_pad_nd(maps[0], [1] * 4), regions, both, 3)]


def align(geometry: Align, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    boxes, image, level, _ = regions
    if geometry.per_bin and geometry.samples:
        return upright.align(geometry, maps, regions)
    if geometry.per_bin:
        return _sampled(geometry, maps[0], regions, upright.aligned_bins(geometry, maps, regions))
    if geometry.aligned and not geometry.samples:  # Runtimes fail on a negative sample count.
        boxes = torch.cat([boxes[:, :2], torch.maximum(boxes[:, :2], boxes[:, 2:])], 1)
    if len(maps) == 1:
        return [_roi_align(geometry, maps[0], geometry.scales[0], boxes, image)]
    chosen = [(level == number).nonzero()[:, 0] for number in range(len(maps))]
    pooled = [
        _roi_align(geometry, x, scale, boxes[own], image[own])
        for x, scale, own in zip(maps, geometry.scales, chosen, strict=True)
    ]
    places = torch.zeros_like(level).scatter(
        0, torch.cat(chosen), torch.ones_like(level).cumsum(0) - 1
    )
    return [torch.cat(pooled)[places]]


def _max_roi_pool(x: Tensor, rows: Tensor) -> Tensor:
    """Return the maximum of each region, whose corners are whole pixels that belong to it."""

    def run(x: Tensor, rows: Tensor) -> Any:
        options = [1, 1], 1.0, 1, True, True
        return torch.ops.roikernels.roi_pool_forward(x, rows, [], None, None, *options)

    attributes = {"pooled_shape": [1, 1], "spatial_scale": 1.0}
    return _node("MaxRoiPool", attributes, run, (1, 1), x, rows)


def bin_max(geometry: BinMax, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    """Each bin is a region of its own, since runtimes differ in how they divide one."""
    x, image = maps[0], regions.image[:, None, None, None]
    (top, tall), (left, wide) = upright.whole_pixels(geometry, maps, regions)
    top, left = torch.where(tall > 0, top, -2.0), torch.where(wide > 0, left, -2.0)  # It gives 0.
    columns = broadcast(image.to(top), left, top, left + wide - 1, top + tall - 1)
    rows = torch.stack([column.flatten() for column in columns], 1).float()
    shape = image.shape[0], 1, geometry.size[0] * geometry.size[1], x.shape[1]
    if x.dtype == torch.float32:
        return [tables.as_results(_max_roi_pool(x, rows).reshape(shape), geometry.size)]
    # Runtimes have the operator for no other type, so it pools each value's rank in its plane.
    values, order = x.flatten(2).sort(2)
    ranks = torch.zeros_like(order).scatter(2, order, torch.ones_like(order).cumsum(2))
    best = _max_roi_pool(ranks.float().reshape(x.shape), rows).reshape(shape).long()
    values = torch.constant_pad_nd(values, [1, 0])  # An empty bin gives rank 0.
    first = (image * x.shape[1] + numbers(x.shape[1], image)) * values.shape[2]
    return [tables.as_results(values.flatten()[first + best], geometry.size)]
