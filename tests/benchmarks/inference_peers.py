"""OpenCV, ONNX Runtime and OpenVINO as peers, forward and on the CPU only.

Each function takes `Data` and returns the call, or fills the ONNX graph that both runtimes run.
"""

import numpy as np
import pytest

import roikernels as rk
from tests.benchmarks.homographies import output_corners
from tests.benchmarks.runtimes import openvino_call
from tests.shipping.runtimes import import_openvino

_WINDOW_OPTIONS = "kernel_size", "stride", "padding"


def opencv(data):
    cv2 = pytest.importorskip("cv2")
    cv2.setNumThreads(rk.get_num_threads())
    page, (height, width) = data.x[0], data.options["output_size"]
    corners, flags = output_corners((height, width)), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP

    def forward():
        batch = np.empty((len(data.boxes), height, width, page.shape[-1]), np.float32)
        for crop, quad in zip(batch, data.boxes[:, 1:].reshape(-1, 4, 2), strict=True):
            matrix = cv2.getPerspectiveTransform(corners, quad)
            crop[...] = cv2.warpPerspective(page, matrix, (width, height), flags=flags)
        return batch

    return forward


def window(graph, data):
    """The result has the memory order of `x`, as ours does."""
    x, rank = graph.input(data.x), data.x.ndim - 2
    kind = "MaxPool" if "max" in data.operator else "AveragePool"
    if "adaptive" in data.operator:
        pooled = graph.add(f"Global{kind}", x)
    else:
        kernel, stride, padding = ([data.options.get(n, 0)] * rank for n in _WINDOW_OPTIONS)
        pooled = graph.add(kind, x, kernel_shape=kernel, strides=stride, pads=2 * padding)
    if x in graph.inputs:
        return np.asarray
    graph.add("Transpose", pooled, perm=[0, *range(2, rank + 2), 1])
    return lambda result: np.moveaxis(result, -1, 1)


def _roi_align(graph, x, boxes, scale, options):
    is_aligned = options.get("aligned", True)
    return graph.add(
        "RoiAlign",
        *map(graph.input, (x, boxes[:, 1:].copy(), boxes[:, 0].astype(np.int64))),
        output_height=options["output_size"],
        output_width=options["output_size"],
        sampling_ratio=options.get("sampling_ratio", 0),
        spatial_scale=float(scale),
        coordinate_transformation_mode="half_pixel" if is_aligned else "output_half_pixel",
    )


def roi_align(graph, data):
    _roi_align(graph, data.x, data.boxes, data.options.get("spatial_scale", 1), data.options)
    return np.asarray


def multiscale_roi_align(graph, data):
    """This is the export of torchvision's MultiScaleRoIAlign, but with the levels found untimed."""
    sides = np.sqrt((data.boxes[:, 3:] - data.boxes[:, 1:3]).prod(axis=1))
    levels = np.floor(np.log2(sides / 224) + 2 + 1e-6).clip(0, len(data.x) - 1)
    parts = [
        _roi_align(graph, x, data.boxes[levels == level], scale, data.options)
        for level, (x, scale) in enumerate(zip(data.x, data.options["spatial_scales"], strict=True))
    ]
    rows = graph.input(levels.argsort(kind="stable").argsort())
    graph.add("Gather", graph.add("Concat", *parts, axis=0), rows)
    return np.asarray


def _openvino(inputs, build):
    openvino = import_openvino()
    parameters = [openvino.opset9.parameter(a.shape, a.dtype.type) for a in inputs]
    return openvino_call(openvino.Model([build(openvino.opset9, *parameters)], parameters), inputs)


def openvino_psroi_pool(data):
    size, scale = data.options["output_size"], data.options["spatial_scale"]
    return _openvino(
        [data.x, data.boxes],
        lambda ops, *inputs: ops.psroi_pooling(
            *inputs, data.grad.shape[1], size, scale, 1, 1, "average"
        ),
    )


def openvino_deformable(data):
    size, samples = data.options["output_size"], data.options["sample_per_part"]
    options = {
        "output_dim": data.grad.shape[1],
        "spatial_scale": data.options["spatial_scale"],
        "group_size": size,
        "part_size": size,
        "spatial_bins_x": samples,
        "spatial_bins_y": samples,
        "trans_std": data.options["trans_std"],
    }
    return _openvino(
        data.arguments,
        lambda ops, x, boxes, offsets: ops.deformable_psroi_pooling(
            x, boxes, offsets=offsets, **options
        ),
    )
