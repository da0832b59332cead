"""The extension's functions, called as mmcv calls them, so that these tests need no mmcv."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision import ops

import roikernels.torch as rkt
from roikernels import BoxWarning
from roikernels.torch.mmcv._importing import SERVED
from tests.openmmlab.test_operators import BAR_AND_SQUARE, convolution_inputs, with_gradients
from tests.operators import arrays
from tests.operators.examples import SCALE, example
from tests.pytorch.cases import upstream

ext, UNUSED = SimpleNamespace(**SERVED), torch.empty(0)
BINS = {"pooled_height": 2, "pooled_width": 3, "spatial_scale": SCALE}


def pooling_tensors(call):
    """Return the features, the boxes, an output, its gradient, and a gradient of the features."""
    x, rois, grad = map(torch.tensor, (call.x, call.boxes, call.upstream()))
    return x, rois, torch.zeros_like(grad), grad, torch.zeros_like(x)


def check_pooling(call, output, *gradients):
    arrays.assert_close(output.numpy(), call.expected(), ignore=call.undecided())
    for got, want in zip(gradients, call.expected_gradients(call.upstream()), strict=False):
        arrays.assert_close(got.numpy(), want)


@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align(aligned):
    call = example("roi_align", sampling_ratio=2, aligned=aligned)
    x, rois, output, grad, grad_x = pooling_tensors(call)
    options = {"aligned_height": 2, "aligned_width": 3, "spatial_scale": SCALE, "pool_mode": 1}
    options |= {"sampling_ratio": 2, "aligned": aligned}
    ext.roi_align_forward(x, rois, output, UNUSED, UNUSED, **options)
    ext.roi_align_backward(grad, rois, UNUSED, UNUSED, grad_x, **options)
    check_pooling(call, output, grad_x)


@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align_rotated(aligned):
    options = {"sampling_ratio": 2, "aligned": aligned, "clockwise": not aligned}
    call = example("roi_align_rotated", **options)
    x, rois, output, grad, grad_x = pooling_tensors(call)
    ext.roi_align_rotated_forward(x, rois, output, **BINS, **options)
    ext.roi_align_rotated_backward(grad, rois, grad_x, **BINS, **options)
    check_pooling(call, output, grad_x)


def test_prroi_pool():
    call = example("prroi_pool")
    x, rois, output, grad, grad_x = pooling_tensors(call)
    ext.prroi_pool_forward(x, rois, output, **BINS)
    ext.prroi_pool_backward(grad, rois, grad_x, **BINS)
    ext.prroi_pool_coor_backward(output, grad, x, rois, grad_rois := torch.zeros_like(rois), **BINS)
    check_pooling(call, output, grad_x, grad_rois)


def test_deform_roi_pool():
    offsets = np.random.default_rng(2).normal(size=(9, 2, 2, 3)).astype(np.float32)
    call = example("deformable_psroi_pool-mmcv", sample_per_part=2, trans_std=0.3)
    call, offsets = call.but(offsets=offsets), torch.tensor(offsets)
    x, rois, output, grad, grad_x = pooling_tensors(call)
    options, grad_offsets = BINS | {"sampling_ratio": 2, "gamma": 0.3}, torch.zeros_like(offsets)
    ext.deform_roi_pool_forward(x, rois, offsets, output, **options)
    ext.deform_roi_pool_backward(grad, x, rois, offsets, grad_x, grad_offsets, **options)
    check_pooling(call, output, grad_x, grad_offsets)


@pytest.mark.parametrize(("mode", "want"), [(0, 6 / 19), (1, 6 / 9)])
def test_upright_boxes_with_an_offset(mode, want):
    boxes, ious = torch.tensor([[0.0, 0, 2, 2], [1, 0, 4, 3]]), torch.zeros(1, 1)
    ext.bbox_overlaps(boxes[:1], boxes[1:], ious, mode=mode, aligned=False, offset=1)
    assert ious.item() == pytest.approx(want)
    kept = ext.nms(boxes, torch.tensor([0.1, 0.2]), iou_threshold=0.3, offset=mode)
    assert kept.tolist() == [1, 0][: 2 - mode]


def test_rotated_boxes_turn_clockwise():
    boxes, ious = torch.tensor(BAR_AND_SQUARE), torch.zeros(2)
    ext.box_iou_rotated(boxes, boxes.flip(0), ious, mode_flag=1, aligned=True)
    assert_close(ious, torch.tensor([1 / 20, 1]))
    scores, order = torch.tensor([0.1, 0.2]), torch.tensor([1, 0])
    assert ext.nms_rotated(boxes, scores, order, boxes[order], UNUSED, 0.01, False).tolist() == [1]


def test_a_score_or_a_label_can_follow_a_rotated_box():
    boxes, ious = torch.tensor(BAR_AND_SQUARE), torch.zeros(4)
    scores, order, labels = torch.tensor([0.1, 0.2]), torch.tensor([1, 0]), torch.tensor([7, 3])
    wide = torch.cat([boxes, labels[:, None]], 1)
    for pair in (wide, boxes), (boxes, wide):
        ext.box_iou_rotated(*pair, ious.zero_(), mode_flag=0, aligned=False)
        assert_close(ious, torch.tensor([1, 1 / 20, 1 / 20, 1]))
    given = wide, scores, order, wide[order]
    assert ext.nms_rotated(*given, labels, 0.01, True).tolist() == [1]
    assert ext.nms_rotated(*given, 0.01, True).tolist() == [1]  # mmcv 1 passes no labels.
    assert ext.nms_rotated(*given, labels, 1.5, False).tolist() == [1, 0]


@pytest.mark.parametrize(
    "call",
    [
        lambda b: ext.prroi_pool_forward(torch.ones(1, 1, 4, 4), b, torch.ones(1, 1, 2, 3), **BINS),
        lambda b: ext.nms(b[:, 1:], b[:, 0], iou_threshold=0.5, offset=1),
        lambda b: ext.nms_rotated(b, b[:, 0], UNUSED, b, UNUSED, 0.5, False),
        lambda b: ext.bbox_overlaps(b[:, 1:].float(), b[:, 1:], torch.ones(1), 0, True, 0),
        lambda b: ext.box_iou_rotated(b.float(), b, torch.ones(1), 0, True),
    ],
)
def test_boxes_in_bfloat16_give_a_warning(call):
    boxes = torch.tensor([[0.0, 1, 1, 3, 3]])
    call(boxes.half())
    with pytest.warns(BoxWarning, match="boxes arrived in bfloat16"):
        call(boxes.bfloat16())


def test_attention():
    shapes, starts = torch.tensor([[4, 5], [2, 3]]), torch.tensor([0, 20])
    given = torch.randn(3, 26, 2, 4), torch.rand(3, 5, 2, 2, 3, 2), torch.rand(3, 5, 2, 2, 3)
    want = with_gradients(lambda value, *at: rkt.deformable_attention(value, shapes, *at), *given)
    inputs, gradients = (given[0], shapes, starts, *given[1:]), [t * 0 for t in given]
    output = ext.ms_deform_attn_forward(*inputs, im2col_step=2)
    ext.ms_deform_attn_backward(*inputs, upstream(output), *gradients, im2col_step=2)
    assert_close([output, *gradients], want)


def test_sigmoid_focal_loss():
    logits, target = torch.linspace(-4, 4, 12).view(4, 3), torch.arange(4)
    loss, slope = torch.zeros(2, 4, 3)
    ext.sigmoid_focal_loss_forward(logits, target, UNUSED, loss, gamma=1.5, alpha=0.3)
    ext.sigmoid_focal_loss_backward(logits, target, UNUSED, slope, gamma=1.5, alpha=0.3)
    want = with_gradients(lambda x: ops.sigmoid_focal_loss(x, torch.eye(4, 3), 0.3, 1.5), logits)
    assert_close([loss, slope * upstream(loss)], want)


def test_deform_conv():
    x, offset, weight, _, _ = convolution_inputs()
    geometry = (2, 1), (1, 2), (1, 2)
    want = with_gradients(lambda *a: ops.deform_conv2d(*a, None, *geometry), x, offset, weight)
    options = {"kH": 3, "kW": 2, "dH": 2, "dW": 1, "padH": 1, "padW": 2, "dilationH": 1}
    options |= {"dilationW": 2, "group": 2, "deformable_group": 2, "im2col_step": 2}
    output, grad_x, grad_offset, grad_weight = got = [torch.zeros_like(t) for t in want]
    grad, columns = upstream(output), torch.empty(0)
    ext.deform_conv_forward(x, weight, offset, output, columns, UNUSED, **options)
    ext.deform_conv_backward_input(x, offset, grad, grad_x, grad_offset, weight, columns, **options)
    ext.deform_conv_backward_parameters(
        x, offset, grad, grad_weight, columns, UNUSED, scale=1, **options
    )
    assert_close(got, want)


def test_rotated_feature_align_reads_the_row_first():
    x, output = torch.arange(6.0).view(1, 1, 2, 3), torch.zeros(1, 1, 2, 3)
    boxes = torch.tensor([2.0, 3, 0, 0, 0]).expand(6, 5)
    ext.rotated_feature_align_forward(x, boxes, output, spatial_scale=0.5, points=1)
    assert_close(output, x + 4.5)


def test_riroi_align_rotated_rolls_by_the_angle():
    x, output = torch.eye(4)[0].view(1, 4, 1, 1).expand(1, 4, 5, 5), torch.zeros(1, 4, 1, 1)
    rois = torch.tensor([[0, 2, 2, 1, 1, 1.25 * torch.pi / 2]])
    ext.riroi_align_rotated_forward(x, rois, output, 1, 1, 1.0, 1, 4, True)
    assert_close(output.flatten(), torch.tensor([0.25, 0.75, 0, 0]))


def test_soft_nms_lowers_a_score_by_the_overlap():
    boxes, dets = torch.tensor([[0.0, 0, 4, 3], [0, 0, 4, 4], [9, 9, 10, 10]]), torch.empty(3, 5)
    kept = ext.softnms(boxes, torch.tensor([0.8, 0.9, 0.5]), dets, 0.3, 0.5, 0.1, 1, 0)
    assert kept.tolist() == [1, 2, 0]
    assert_close(dets, torch.column_stack([boxes[kept], torch.tensor([0.9, 0.5, 0.2])]))
