"""ONNX Runtime and OpenVINO as peers, forward and on the CPU only. Both run the same ONNX graph."""

from functools import partial

import numpy as np

from tests.benchmarks.peer import Peer
from tests.shipping.runtimes import compile_for_openvino, import_openvino, onnxruntime_session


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
    session = onnxruntime_session(graph.serialised())
    return lambda: session.run(None, graph.inputs)[0]


def openvino_call(model, inputs):
    request = compile_for_openvino(model).create_infer_request()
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
