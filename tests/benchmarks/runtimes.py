"""ONNX Runtime and OpenVINO as peers, forward and on the CPU only. Both run the same ONNX graph."""

import os
import sys
from functools import partial

import numpy as np

import roikernels as rk
from tests.benchmarks.peer import Peer


class Graph:
    """An ONNX graph under construction. Its last node gives the result."""

    def __init__(self):
        self.inputs, self.constants, self.nodes = {}, {}, []

    def input(self, array):
        """A channels-last array enters as it lies in memory, and the graph transposes it."""
        name, stored = f"input{len(self.inputs)}", np.moveaxis(array, min(array.ndim - 1, 1), -1)
        if array.flags.c_contiguous or not stored.flags.c_contiguous:
            self.inputs[name] = np.ascontiguousarray(array)
            return name
        self.inputs[name] = stored
        return self.add("Transpose", name, perm=[0, array.ndim - 1, *range(1, array.ndim - 1)])

    def constant(self, array):
        self.constants[name := f"constant{len(self.constants)}"] = array
        return name

    def add(self, operator, *inputs, **attributes):
        self.nodes.append((operator, inputs, [name := f"node{len(self.nodes)}"], attributes))
        return name

    def serialised(self):
        from onnx import helper, numpy_helper

        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in self.inputs.items()
        ]
        graph = helper.make_graph(
            [helper.make_node(*node, **attributes) for *node, attributes in self.nodes],
            "peer",
            inputs,
            [helper.make_empty_tensor_value_info(self.nodes[-1][2][0])],
            [numpy_helper.from_array(array, name) for name, array in self.constants.items()],
        )
        opsets = [helper.make_opsetid("", 19)]
        return helper.make_model(graph, ir_version=9, opset_imports=opsets).SerializeToString()


def in_onnxruntime(graph):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read once, as the runtime loads.
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = rk.get_num_threads()
    session = onnxruntime.InferenceSession(graph.serialised(), settings, ["CPUExecutionProvider"])
    return lambda: session.run(None, graph.inputs)[0]


def import_openvino():
    # Importing its model converter sends telemetry, and the runtime loads without it.
    sys.modules["openvino.tools.ovc"] = None
    import openvino

    return openvino


def openvino_call(model, inputs):
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": rk.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # It could leave this thread on one core.
    }
    request = import_openvino().Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def in_openvino(graph):
    return openvino_call(import_openvino().Core().read_model(graph.serialised()), graph.inputs)


RUNTIMES = {"onnxruntime": in_onnxruntime, "openvino": in_openvino}


def peers(build, **options):
    """Return both peers. `build` fills a Graph from some data, and returns the result's reader."""

    def call(run, data):
        read = build(graph := Graph(), data)
        infer = run(graph)
        return lambda: read(infer())

    return [Peer(name, partial(call, run), ("cpu",), **options) for name, run in RUNTIMES.items()]
