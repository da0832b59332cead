"""These functions write ONNX's own RoI operators, which give our numbers, in either exporter."""

from typing import Any

import torch
from torch import Tensor

from roikernels._geometry.align import Align
from roikernels._geometry.whole_pixels import BinMax
from roikernels.torch._export import upright
from roikernels.torch._export.upright import Regions
from roikernels.torch._ops.library import is_jit_tracing

_SUFFIXES = {int: "i", float: "f", str: "s", list: "i"}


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


def align(geometry: Align, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    boxes, image, level, _ = regions
    if geometry.per_bin:
        return upright.align(geometry, maps, regions)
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


def bin_max(geometry: BinMax, maps: list[Tensor], regions: Regions) -> list[Tensor]:
    def run(x: Tensor, rows: Tensor) -> Any:
        options = geometry.size, geometry.scales[0], 1, True, True
        return torch.ops.roikernels.roi_pool_forward(x, rows, [], None, None, *options)

    if maps[0].dtype != torch.float32:  # Runtimes have the operator for no other type.
        return upright.bin_max(geometry, maps, regions)
    rows = torch.cat([regions.image[:, None].float(), regions.boxes], 1)
    attributes = {"pooled_shape": list(geometry.size), "spatial_scale": geometry.scales[0]}
    return [_node("MaxRoiPool", attributes, run, geometry.size, maps[0], rows)]
