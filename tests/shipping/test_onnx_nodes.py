"""torchvision computes the nodes that we write for ONNX, from their inputs and attributes."""

from unittest.mock import patch

import pytest
import torch
from torchvision import ops

import roikernels.torch as rkt
from roikernels.torch._export import attention, compose, overlaps
from tests.operators.examples import example, for_each
from tests.overlaps.test_torch import candidates
from tests.shipping.calls import ON_EDGES, Model, assert_agrees, inputs_of
from tests.shipping.test_other_devices import elsewhere


def roi_align(x, boxes, image, *, coordinate_transformation_mode, **given):
    aligned = {"half_pixel": True, "output_half_pixel": False}[coordinate_transformation_mode]
    rows, size = (
        torch.cat([image[:, None], boxes], 1),
        (given["output_height"], given["output_width"]),
    )
    return ops.roi_align(x, rows, size, given["spatial_scale"], given["sampling_ratio"], aligned)


def max_roi_pool(x, rows, *, pooled_shape, spatial_scale):
    return ops.roi_pool(x, rows, pooled_shape, spatial_scale)


def suppression(boxes, scores, most, threshold, least_score):
    boxes = boxes[0].view(-1, 2, 2).sort(1)[0].flatten(1)  # Either diagonal names a box.
    selected = []
    for label, own in enumerate(scores[0]):
        kept = ops.nms(boxes, own, float(threshold))
        selected += [(0, label, row) for row in kept[own[kept] > least_score].tolist()]
    return torch.tensor(selected)


@pytest.fixture
def written():
    """Run each node as it is written, and list their names."""
    nodes = {"RoiAlign": roi_align, "MaxRoiPool": max_roi_pool, "NonMaxSuppression": suppression}
    names = []

    def run(name, inputs, attributes=None, **_):
        names.append(name)
        return nodes[name](*inputs, **attributes or {})

    with patch("torch.onnx.ops.symbolic", run), patch.dict(compose._COMPOSITIONS, compose._IN_ONNX):
        yield names


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@for_each(["roi_align", "roi_align-legacy", "multiscale_roi_align", "prroi_pool", *ON_EDGES])
def test_pooling(name, dtype, written):
    call = example(name, dtype, count=30)
    with elsewhere():
        results = Model(call)(*inputs_of(call))
    assert written
    assert_agrees(call, results)


@pytest.mark.filterwarnings("ignore::roikernels.BoxWarning")
@pytest.mark.parametrize("size", [None, 3000])
def test_suppression(size, written):
    (boxes, _, groups), scores = candidates(2500), torch.arange(2500.0) * 77 % 20 - 9
    boxes[::7] = boxes[::7].roll(2, 1)
    got = overlaps.onnx_suppression(boxes, scores, groups - 1, 0.3, size)
    assert got.tolist() == rkt.nms(boxes, scores, 0.3, groups=groups, size=size).tolist()
    assert written == ["NonMaxSuppression"]


def test_attention():
    torch.manual_seed(0)
    value, shapes = torch.randn(2, 26, 2, 4), torch.tensor([[4, 5], [2, 3]])
    points = torch.rand(2, 9, 2, 2, 3, 2) * 1.4 - 0.2, torch.rand(2, 9, 2, 2, 3)
    got = attention.attend(value, shapes, *points, [], None, for_onnx=True)
    torch.testing.assert_close(got, rkt.deformable_attention(value, shapes, *points))
