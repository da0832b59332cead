"""Both exporters write every operator, which two runtimes run on other sizes and box counts."""

import numpy as np
import pytest
import torch

import roikernels.torch as rkt
from roikernels.torch import vision
from roikernels.torch._export import tables
from tests.operators.arrays import channels_to_end
from tests.operators.examples import OPERATORS, VARIANTS, example, for_each
from tests.shipping import runtimes
from tests.shipping.calls import (
    ON_EDGES,
    Model,
    assert_agrees,
    dynamic_axes,
    dynamic_shapes,
    inputs_of,
    on_edges,
    with_infinities,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["default", "traced"])


def exported(model, inputs, axes, shapes, dynamo, folder):
    """Return the names of the file's operators, and a function that runs it in ONNX Runtime."""
    onnx, _ = map(pytest.importorskip, ("onnx", "onnxscript"))
    path, names = folder / "model.onnx", runtimes.input_names(len(inputs))
    dynamic = (
        {"dynamic_shapes": shapes}
        if dynamo
        else {"dynamic_axes": dict(zip(names, axes, strict=True))}
    )
    torch.onnx.export(model.eval(), inputs, path, input_names=names, dynamo=dynamo, **dynamic)
    onnx.checker.check_model(path)
    nodes = onnx.load(path).graph.node
    assert {node.domain for node in nodes} == {""}
    return {node.op_type for node in nodes}, runtimes.onnxruntime(path)


def check(make, dynamo, folder):
    call = make()
    given = Model(call), inputs_of(call), dynamic_axes(call), dynamic_shapes(call)
    operators, run = exported(*given, dynamo, folder)
    in_openvino = runtimes.openvino(folder / "model.onnx")
    for sizes in {}, {"images": 3, "size": (24, 19), "count": 31}, {"images": 1, "count": 1}:
        assert_agrees(other := make(**sizes), run(*inputs_of(other)))
        assert_agrees(other, in_openvino(*inputs_of(other)))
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


@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8", "int32"])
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


@pytest.mark.filterwarnings("ignore::roikernels.BoxWarning")
@pytest.mark.parametrize("is_dynamic", [True, False])
@for_each(ON_EDGES)
def test_each_runtime_picks_our_pixels(name, is_dynamic, tmp_path):
    """OpenVINO divides by multiplying, and where sizes are fixed it merges products with sums."""
    inputs = inputs_of(call := on_edges(name))
    axes = dynamic_axes(call) if is_dynamic else [[]] * len(inputs)
    _, run = exported(Model(call), inputs, axes, None, False, tmp_path)
    assert_agrees(call, run(*inputs))
    assert_agrees(call, runtimes.openvino(tmp_path / "model.onnx")(*inputs))


@for_each(["prroi_pool", "psroi_pool", "psroi_align", "deformable_psroi_pool-mmcv"])
def test_an_infinity_reaches_no_other_image(name, tmp_path):
    call = example(name, count=30)
    _, run = exported(Model(call), inputs_of(call), dynamic_axes(call), None, False, tmp_path)
    is_clear = call.boxes[:, 0] == 1
    for each in run, runtimes.openvino(tmp_path / "model.onnx"):
        (got,) = each(*inputs_of(with_infinities(call, 0)))
        assert_agrees(call.only_boxes(is_clear), [got[is_clear]])


@for_each(["psroi_align", "deformable_psroi_pool-mmcv", "prroi_pool", "psroi_pool", "roi_pool"])
def test_huge_and_tiny_boxes(name, tmp_path):
    upright = [[0, -4e4, -3e4, 5e4, 6e4], [1, -90, 2.3, 200, 7], [0, 3.2, 4.3, 3.200001, 4.300001]]
    call = example(name, upright=[*upright, [1, 5, 5, 5, 5], [0, 1e6, 1e6, 3e6, 3e6]])
    _, run = exported(Model(call), inputs_of(call), dynamic_axes(call), None, False, tmp_path)
    assert_agrees(call, run(*inputs_of(call)))


def export_at_opset_11(call, path):
    options = {"input_names": runtimes.input_names(len(inputs_of(call))), "opset_version": 11}
    torch.onnx.export(Model(call), inputs_of(call), path, dynamo=False, **options)
    return runtimes.onnxruntime(path)


@for_each(["roi_align-legacy", "prroi_pool", "psroi_pool", "roi_pool", "roi_align_rotated-legacy"])
def test_an_early_opset(name, tmp_path):
    call = example(name)
    assert_agrees(call, export_at_opset_11(call, tmp_path / "model.onnx")(*inputs_of(call)))


def test_an_early_opset_cannot_align(tmp_path):
    with pytest.raises(NotImplementedError, match="opset_version=16"):
        export_at_opset_11(example("roi_align"), tmp_path / "model.onnx")


def test_a_program_that_was_decomposed_first(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_PARTS_IN_A_GRAPH", 2)  # Each takes seconds to export.
    call = example("roi_pool")
    program = torch.export.export(Model(call), inputs_of(call))
    program, path = program.run_decompositions(rkt.decompositions()), tmp_path / "model.onnx"
    torch.onnx.export(program, f=path, input_names=runtimes.input_names(2))
    assert_agrees(call, runtimes.onnxruntime(path)(*inputs_of(call)))


class Suppression(torch.nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.threshold = threshold

    def forward(self, boxes, scores, groups):
        return rkt.nms(boxes, scores, self.threshold, groups=groups)


@pytest.mark.parametrize("threshold", [0, 0.5, 1])
def test_each_runtime_breaks_ties_as_we_do(threshold, tmp_path):
    """Scores are often equal, and so are overlaps and the threshold."""
    torch.manual_seed(0)
    corners, sides = torch.randint(30, (3000, 2)).float(), torch.randint(1, 5, (3000, 2))
    inputs = (
        torch.cat([corners, corners + sides], 1),
        sides[:, 0].flip(0) / 4,
        torch.arange(3000) % 2,
    )
    model = Suppression(threshold)
    _, run = exported(model, inputs, [[0]] * 3, None, False, tmp_path)
    for each in run, runtimes.openvino(tmp_path / "model.onnx"):
        assert each(*inputs)[0].tolist() == model(*inputs).tolist()


class Attention(torch.nn.Module):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def forward(self, value, shapes, *points):
        return rkt.deformable_attention(value, shapes, *points, points_per_level=self.counts)


@pytest.mark.parametrize(
    ("dynamo", "counts", "dtype"),
    [(True, None, torch.float32), (False, [1, 5], torch.float32), (False, None, torch.float64)],
)
def test_attention_on_shapes_that_are_data(dynamo, counts, dtype, tmp_path):
    torch.manual_seed(0)
    points = (2, 9, 2, 6) if counts else (2, 9, 2, 2, 3)
    value, weights = torch.randn(2, 26, 2, 4, dtype=dtype), torch.rand(points, dtype=dtype)
    locations = torch.rand(*points, 2, dtype=dtype) * 1.4 - 0.2
    locations[0, 1], locations[0, 2], locations[1, 3] = torch.inf, -1e30, torch.nan
    model, given = Attention(counts), (value, torch.tensor([[4, 5], [2, 3]]), locations, weights)
    operators, run = exported(model, given, [[]] * 4, None, dynamo, tmp_path)
    assert "GridSample" in operators
    given = value, torch.tensor([[2, 7], [4, 3]]), locations, weights
    for each in run, runtimes.openvino(tmp_path / "model.onnx"):
        np.testing.assert_allclose(each(*given)[0], model(*given), atol=1e-5)
        assert np.isnan(each(value, given[1] + 1, locations, weights)[0]).all()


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
