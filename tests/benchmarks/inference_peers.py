"""OpenCV, ONNX Runtime and OpenVINO as peers, forward and on the CPU only.

Each function takes `Data`, builds its model, and returns the call.
"""

import os
import sys
from functools import partial

import numpy as np
import pytest

import roikernels as rk
from tests.benchmarks.homographies import output_corners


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


def _onnx_inputs(data):
    boxes = data.boxes
    return {"x": data.x, "boxes": boxes[:, 1:].copy(), "images": boxes[:, 0].astype(np.int64)}


def onnxruntime_roi_align(data):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, as it loads
    runtime, helper = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx.helper")
    inputs, size = _onnx_inputs(data), data.options["output_size"]

    def described(name, array):
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, kind, array.shape)

    options = {"output_height": size, "output_width": size, "sampling_ratio": 0}
    node = helper.make_node(
        "RoiAlign", list(inputs), ["y"], spatial_scale=data.options["spatial_scale"], **options
    )
    sources = [described(*item) for item in inputs.items()]
    graph = helper.make_graph([node], "roi_align", sources, [described("y", data.grad)])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 16)])
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = rk.get_num_threads()
    session = runtime.InferenceSession(
        model.SerializeToString(), settings, ["CPUExecutionProvider"]
    )
    return partial(session.run, None, inputs)


def _openvino(inputs, build):
    # Importing its model converter sends telemetry, and the runtime loads without it.
    sys.modules["openvino.tools.ovc"] = None
    openvino = pytest.importorskip("openvino")
    parameters = [openvino.opset9.parameter(a.shape, a.dtype.type) for a in inputs]
    model = openvino.Model([build(openvino.opset9, *parameters)], parameters)
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": rk.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # it could leave this thread on one core
    }
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def openvino_roi_align(data):
    size, scale = data.options["output_size"], data.options["spatial_scale"]
    return _openvino(
        list(_onnx_inputs(data).values()),
        lambda ops, *inputs: ops.roi_align(
            *inputs, size, size, 0, scale, "avg", aligned_mode="half_pixel_for_nn"
        ),
    )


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
