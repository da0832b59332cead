"""These functions load an ONNX file in each runtime, and return a function of input tensors.

The file's inputs are named by `input_names`. Neither runtime sends telemetry.
"""

import os
import sys

import pytest

import roikernels


def input_names(count):
    return [f"input_{n}" for n in range(count)]


def _feed(wanted, tensors):
    given = dict(zip(input_names(len(tensors)), tensors, strict=True))
    return {name: given[name].numpy() for name in wanted}


def onnxruntime_session(model):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It reads this once, as it loads.
    runtime = pytest.importorskip("onnxruntime")
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = roikernels.get_num_threads()
    return runtime.InferenceSession(model, settings, ["CPUExecutionProvider"])


def import_openvino():
    # Importing its model converter sends telemetry, and the runtime loads without it.
    sys.modules["openvino.tools.ovc"] = None
    openvino = pytest.importorskip("openvino")
    assert "openvino_telemetry" not in sys.modules
    return openvino


def compile_for_openvino(model):
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": roikernels.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # It could leave this thread on one core.
    }
    return import_openvino().Core().compile_model(model, "CPU", settings)


def onnxruntime(path):
    session = onnxruntime_session(path)
    names = [given.name for given in session.get_inputs()]
    return lambda *tensors: session.run(None, _feed(names, tensors))


def openvino(path):
    model = compile_for_openvino(path)
    names = [name for given in model.inputs for name in given.names if name.startswith("input_")]
    return lambda *tensors: list(model(_feed(names, tensors)).values())
