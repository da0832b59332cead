"""Every operator through both exporters, run by ONNX Runtime on other sizes and box counts."""

import os

import numpy as np
import pytest
import torch

import roikernels.torch as rkt
from roikernels.torch import vision
from tests.operators.arrays import channels_to_end
from tests.operators.examples import OPERATORS, VARIANTS, example, for_each
from tests.shipping.calls import Model, assert_agrees, dynamic_axes, dynamic_shapes, inputs_of

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, as it loads
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["default", "traced"])


def exported(model, inputs, axes, shapes, dynamo, folder):
    """The names of the file's operators, and a function that runs it."""
    onnx, runtime, _ = map(pytest.importorskip, ("onnx", "onnxruntime", "onnxscript"))
    path, names = folder / "model.onnx", [f"input_{n}" for n in range(len(inputs))]
    dynamic = (
        {"dynamic_shapes": shapes}
        if dynamo
        else {"dynamic_axes": dict(zip(names, axes, strict=True))}
    )
    torch.onnx.export(model.eval(), inputs, path, input_names=names, dynamo=dynamo, **dynamic)
    onnx.checker.check_model(path)
    nodes = onnx.load(path).graph.node
    assert {node.domain for node in nodes} == {""}
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*tensors):
        given = dict(zip(names, tensors, strict=True))
        return session.run(None, {n.name: given[n.name].numpy() for n in session.get_inputs()})

    return {node.op_type for node in nodes}, run


def check(make, dynamo, folder):
    call = make()
    given = Model(call), inputs_of(call), dynamic_axes(call), dynamic_shapes(call)
    operators, run = exported(*given, dynamo, folder)
    for sizes in {}, {"images": 3, "size": (24, 19), "count": 31}, {"images": 1, "count": 1}:
        assert_agrees(other := make(**sizes), run(*inputs_of(other)))
    if "boxes" in call.arguments:
        assert_agrees(none := call.only_boxes(slice(0)), run(*inputs_of(none)))
    return operators


def stated(name):
    is_adaptive = not example(name).arguments.get("sampling_ratio")
    return {"sampling_ratio": 3} if "rotated" in name and is_adaptive else {}


# The default exporter takes ten times as long, so it gets each operator once.
@pytest.mark.parametrize(
    ("name", "dynamo"),
    [*[(name, True) for name in OPERATORS], *[(name, False) for name in VARIANTS]],
)
def test_every_operator(name, dynamo, tmp_path):
    operators = check(lambda **sizes: example(name, **sizes, **stated(name)), dynamo, tmp_path)
    native = {"roi_align": "RoiAlign", "multiscale_roi_align": "RoiAlign", "roi_pool": "MaxRoiPool"}
    native |= {"max_pool": "MaxPool", "avg_pool": "AveragePool"}
    assert name not in native or native[name] in operators


@both_exporters
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("max_pool", {"return_indices": True}),
        ("max_pool", {"padding": "same", "kernel_size": (2, 3), "stride": (3, 2)}),
        ("avg_pool", {"padding": "same", "kernel_size": (2, 3), "stride": (3, 2)}),
        ("avg_pool", {"divisor_override": 5, "ceil_mode": True}),
        ("adaptive_max_pool", {"output_size": 1, "return_indices": True}),
        ("adaptive_avg_pool", {"output_size": 1}),
    ],
    ids=str,
)
def test_window_options(name, options, dynamo, tmp_path):
    check(lambda **sizes: example(name, **sizes, **options), dynamo, tmp_path)


@both_exporters
@for_each(["roi_align", "max_pool"])
def test_channels_as_the_last_axis(name, dynamo, tmp_path):
    def make(**sizes):
        return example(name, **sizes).map_x(channels_to_end).but(channel_axis=-1)

    check(make, dynamo, tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8"])
@for_each(["roi_align", "roi_pool", "prroi_pool", "max_pool", "avg_pool"])
def test_other_types(name, dtype, tmp_path):
    call = example(name, dtype)
    _, run = exported(Model(call), inputs_of(call), dynamic_axes(call), None, False, tmp_path)
    other = example(name, dtype, size=(7, 29), count=14)
    assert_agrees(other, run(*inputs_of(other)), 1e-3 if dtype == "float16" else 1e-4)


@both_exporters
def test_adaptive_rotated_sampling_names_the_option(dynamo, tmp_path):
    with pytest.raises(Exception, match="set sampling_ratio"):
        check(lambda: example("roi_align_rotated", sampling_ratio=0), dynamo, tmp_path)


@both_exporters
def test_boxes_that_name_no_image_are_refused(dynamo, tmp_path):
    with pytest.raises(Exception, match="which of the 2 images"):
        check(lambda: (c := example("prroi_pool")).but(boxes=c.boxes[:, 1:]), dynamo, tmp_path)


@both_exporters
def test_a_signal_of_any_length(dynamo, tmp_path):
    def make(size=(11,), **others):
        return example("max_pool", size=size[:1], **others)

    check(make, dynamo, tmp_path)


@pytest.mark.filterwarnings("ignore::roikernels.BoxWarning")
@for_each(["roi_align", "roi_align-legacy", "roi_pool"])
def test_inverted_boxes(name, tmp_path):
    call = example(name, upright=[[0, 8, 2, 2, 6], [1, 2, 8, 6, 2], [0, 9, 9, 1, 1]])
    _, run = exported(Model(call), inputs_of(call), dynamic_axes(call), None, False, tmp_path)
    assert_agrees(call, run(*inputs_of(call)))


def test_an_early_opset(tmp_path):
    runtime = pytest.importorskip("onnxruntime")

    def export(call):
        torch.onnx.export(Model(call), inputs_of(call), path, dynamo=False, opset_version=11)

    path, call = tmp_path / "model.onnx", example("roi_align-legacy")
    export(call)
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    pairs = zip(session.get_inputs(), inputs_of(call), strict=True)
    assert_agrees(call, session.run(None, {given.name: a.numpy() for given, a in pairs}))
    with pytest.raises(NotImplementedError, match="opset_version=16"):
        export(example("roi_align"))


class Heads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pyramid = vision.MultiScaleRoIAlign(["fine", "coarse"], 3, 2, canonical_scale=40)
        self.poolers = torch.nn.ModuleList(
            [
                vision.RoIAlign(2, 0.25, -1),
                vision.RoIPool((2, 3), 0.25),
                vision.PSRoIAlign(2, 0.25, 2),
                vision.PSRoIPool(2, 0.25),
                rkt.PrRoIPool2D(3, 2, 0.25),
                rkt.DeformablePSRoIPool(4, 2, spatial_scale=0.25, hidden_features=3),
            ]
        )

    def forward(self, x, first, second):
        maps, sets = {"fine": x, "coarse": x[:, :, ::2, ::2]}, [first, second]
        rows = torch.cat([torch.cat([part[:, :1] * 0 + n, part], 1) for n, part in enumerate(sets)])
        pooled = [pooler(x, rows) for pooler in self.poolers]
        return self.pyramid(maps, sets, [(64, 80)] * 2), self.poolers[0](x, sets), *pooled


@both_exporters
def test_the_modules(dynamo, tmp_path):
    def inputs(height, *counts):
        corners = [torch.rand(count, 2, 2) * 90 - 8 for count in counts]
        return torch.randn(2, 4, height, 20), *[c.sort(1)[0].flatten(1) for c in corners]

    torch.manual_seed(0)
    model, axes = Heads(), [[2], [0], [0]]
    if dynamo:  # it is slow over long compositions, and has had each of these as a function
        del model.poolers[5], model.poolers[2:4]
    shapes = [dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes]
    _, run = exported(model, inputs(16, 5, 4), axes, shapes, dynamo, tmp_path)
    other = inputs(18, 2, 11)
    for got, want in zip(run(*other), model(*other), strict=True):
        np.testing.assert_allclose(got, want.detach(), atol=1e-4)
