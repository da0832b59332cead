"""mmcv's layers under the TorchScript exporter to ONNX, which mmdeploy uses."""

import io

import numpy as np
import pytest
import torch

from tests.openmmlab.test_operators import BAR_AND_SQUARE
from tests.operators.processes import run_python

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
UPRIGHT, ROTATED = [[0, 1, 1, 5, 6.0]], [[0, 4, 4, 3, 2, 0.3]]


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(model, *inputs):
    torch.onnx.export(model, inputs, file := io.BytesIO(), dynamo=False, opset_version=17)
    return file.getvalue()


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize(
    ("name", "options", "rois", "node"),
    [
        ("RoIAlign", (2, 1.0), UPRIGHT, "RoiAlign"),
        ("RoIAlignRotated", (2, 1.0), ROTATED, "MMCVRoIAlignRotated"),
        ("DeformRoIPoolPack", (2, 4, 8, 1.0), UPRIGHT, "MMCVDeformRoIPool"),
        ("ModulatedDeformRoIPoolPack", (2, 4, 8, 1.0), UPRIGHT, "MMCVDeformRoIPool"),
    ],
)
def test_a_pooler_becomes_mmcv_s_own_node(ops, name, options, rois, node, ratio):
    onnx = pytest.importorskip("onnx")
    model = exported(
        getattr(ops, name)(*options, ratio), torch.rand(1, 4, 8, 8), torch.tensor(rois)
    )
    graph = onnx.load_from_string(model).graph
    assert {each.op_type for each in graph.node if each.domain or "Roi" in each.op_type} == {node}


def test_a_convolution_becomes_mmcvs_own_node(ops):
    code = (
        "import io, sys, torch, roikernels.torch.mmcv; roikernels.torch.mmcv.install()\n"
        "from mmcv.ops import DeformConv2dPack\n"
        "layer, x, file = DeformConv2dPack(2, 2, 3), torch.rand(1, 2, 4, 4), io.BytesIO()\n"
        "torch.onnx.export(layer, (x,), file, dynamo=False)\n"
        "print(b'MMCVDeformConv2d' in file.getvalue())"
    )
    assert run_python("-c", code, seconds=200).split()[-1] == "True"


def test_the_rest_become_standard_nodes_that_follow_their_inputs(ops):
    onnxruntime = pytest.importorskip("onnxruntime")

    def results(boxes, rotated, scores):
        overlaps = ops.bbox_overlaps(boxes, boxes + 1), ops.box_iou_rotated(rotated, rotated + 0.1)
        loss = ops.sigmoid_focal_loss(boxes, torch.arange(2))
        attend = ops.multi_scale_deform_attn.MultiScaleDeformableAttnFunction.apply
        levels, points = (
            (torch.tensor([[2, 2]]), torch.tensor([0])),
            boxes.view(1, 2, 1, 1, 2, 2) / 8,
        )
        attended = attend(boxes.view(1, 4, 1, 2), *levels, points, points[..., 0], 64)
        return *overlaps, *ops.nms(boxes, scores, 0.5), loss, attended

    def inputs(shift):
        boxes = torch.tensor([[0, 0, 4, 4.0], [shift, 0, 4 + shift, 5]])
        return boxes, torch.tensor(BAR_AND_SQUARE) + shift, torch.tensor([1, shift])

    session = onnxruntime.InferenceSession(exported(Call(results), *inputs(0.25)))
    feed = {each.name: t.numpy() for each, t in zip(session.get_inputs(), inputs(3.0), strict=True)}
    for got, want in zip(session.run(None, feed), results(*inputs(3.0)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("scale", "points"), [(0.5, 1), (1.0, 5)])
def test_feature_alignment_and_carafe_become_mmcv_s_own_nodes(ops, scale, points):
    def layers(x, boxes, masks):
        return ops.CARAFE(3, 1, 2)(ops.rotated_feature_align(x, boxes, scale, points), masks)

    model = exported(Call(layers), torch.rand(1, 2, 3, 3), torch.rand(9, 5), torch.rand(1, 9, 6, 6))
    assert b"MMCVRotatedFeatureAlign" in model
    assert b"MMCVCARAFE" in model


def test_turned_filters_follow_their_weights(ops):
    onnxruntime = pytest.importorskip("onnxruntime")
    indices, weight = torch.tensor([[[[1, 2]]], [[[2, 1]]]]).int(), torch.rand(3, 2, 2, 1, 1)
    turned = Call(lambda weight: ops.active_rotated_filter(weight, indices))
    session = onnxruntime.InferenceSession(exported(turned, weight + 1))
    (got,) = session.run(None, {session.get_inputs()[0].name: weight.numpy()})
    np.testing.assert_array_equal(got, turned(weight))
