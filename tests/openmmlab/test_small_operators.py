"""The operators that are a few lines of PyTorch, through mmcv's classes, against plain loops."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.overlaps.boxes import ROTATED, UPRIGHT
from tests.pytorch.cases import upstream
from tests.reference import overlaps as reference

pytestmark = pytest.mark.slow


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, ops):
    torch.manual_seed(0)
    return request.param


def check(function, definition, device, *inputs):
    """Compare a result and its gradients with those of a definition in float64."""
    results = []
    for call, place in (function, {"device": device}), (definition, {"dtype": torch.float64}):
        leaves = [tensor.to(**place).detach().requires_grad_() for tensor in inputs]
        output = call(*leaves)
        gradients = torch.autograd.grad(output, leaves, upstream(output.cpu().float()).to(output))
        results.append([tensor.detach().cpu().float() for tensor in (output, *gradients)])
    assert_close(*results, atol=2e-5, rtol=2e-5)


def sample(image, y, x):
    """Return a bilinear sample, which is clamped up to a pixel off the map, and 0 beyond."""
    hats = [
        (1 - (torch.arange(side) - np.clip(at, 0, side - 1)).abs()).clamp(0) * (-1 <= at <= side)
        for at, side in zip((y, x), image.shape[1:], strict=True)
    ]
    return (image * hats[0][:, None] * hats[1]).sum((1, 2))


@pytest.mark.parametrize("points", [1, 5])
def test_rotated_feature_align(ops, device, points):
    boxes = torch.rand(2, 4, 6, 5) * torch.tensor([28, 36, 20, 12, 6]) - 6
    boxes[0, 0, :3, :2] = torch.tensor([[-4, 24], [16, -4], [1e30, 0]])

    def definition(x):
        output = x.clone()
        for n, i, j in np.ndindex(2, 4, 6):
            row, column, w, h, angle = boxes[n, i, j].tolist()
            for u, v in [(0, 0), *product([-0.5, 0.5], repeat=2)][:points]:
                point = (complex(column, row) + complex(u * w, v * h) * np.exp(1j * angle)) / 4
                output[n, :, i, j] += sample(x[n], point.imag, point.real)
        return output

    flat, x = boxes.view(-1, 5).to(device), torch.randn(2, 3, 4, 6)  # R3Det passes them so.
    for given in x, x.contiguous(memory_format=torch.channels_last):
        check(lambda x: ops.rotated_feature_align(x, flat, 0.25, points), definition, device, given)
    with pytest.raises(ValueError, match="a box for each pixel"):
        ops.rotated_feature_align(x.to(device), flat[1:], 0.25, points)


def test_active_rotated_filter(ops, device):
    indices = torch.stack([torch.randperm(18) + 1 for _ in range(4)], 1).int()

    def definition(weight):
        turned = weight.new_zeros(3, 4, 5, 18)
        for entry, turn in np.ndindex(18, 4):
            turned[:, turn, :, indices[entry, turn] - 1] = weight.flatten(2)[:, :, entry]
        return turned.view(12, 10, 3, 3)

    table, weight = indices.view(2, 3, 3, 4).to(device), torch.randn(3, 5, 2, 3, 3)
    check(lambda weight: ops.active_rotated_filter(weight, table), definition, device, weight)


@pytest.mark.parametrize(("samples", "clockwise"), [(2, True), (0, False)])
def test_riroi_align_rotated(ops, device, samples, clockwise):
    rois = [[0, 9, 7, 9, 5, 0.3], [1, 3, 10, 13, 1, -2.0], [1, 8, 8, 6, 7, 0], [0, 7, 6, 5, 8, -9]]

    def definition(x):
        output = x.new_zeros(4, 2, 4, 2, 3)
        for k, (image, cx, cy, w, h, angle) in enumerate(rois):
            w, h, turn = max(w / 2, 1), max(h / 2, 1), np.exp(1j * angle * (1 if clockwise else -1))
            rows, columns = samples or math.ceil(h / 2), samples or math.ceil(w / 3)
            whole, part = divmod(angle * 4 / (2 * math.pi), 1)
            for i, j in np.ndindex(2 * rows, 3 * columns):
                u, v = (j + 0.5) / (3 * columns) - 0.5, (i + 0.5) / (2 * rows) - 0.5
                point = complex(cx, cy) / 2 + complex(u * w, v * h) * turn
                value = sample(x[image], point.imag, point.real).view(2, 4) / (rows * columns)
                value = (1 - part) * value + part * value.roll(-1, 1)
                output[k, :, :, i // rows, j // columns] += value.roll(int(whole), 1)
        return output.flatten(1, 2)

    layer, x = ops.RiRoIAlignRotated((2, 3), 0.5, samples, 4, clockwise), torch.randn(2, 8, 7, 9)
    boxes = torch.tensor(rois, device=device)
    check(lambda x: layer(x, boxes), definition, device, x)
    assert layer(x.to(device), boxes[:0]).shape == (0, 8, 2, 3)
    with pytest.raises(ValueError, match="num_orientations must divide the 6 channels"):
        layer(x[:, :6].to(device), boxes)


@pytest.mark.filterwarnings("ignore:This overload of addmm")
@pytest.mark.parametrize("kernel", [(1, 1), (3, 3), (5, 3)])
def test_masked_conv2d(ops, device, kernel):
    layer = ops.MaskedConv2d(3, 4, kernel, padding=[n // 2 for n in kernel]).to(device)
    x, mask = torch.randn(1, 3, 6, 7, device=device), torch.randn(1, 6, 7, device=device)
    assert_close(layer(x, mask), layer(x) * (mask > 0), atol=2e-3, rtol=0)  # cuDNN may use TF32.
    with pytest.raises(ValueError, match="the mask is set outside the 4 x 5 result"):
        ops.MaskedConv2d(3, 4, 3).to(device)(x, mask.abs())


@pytest.mark.parametrize(("size", "groups", "scale"), [(5, 1, 2), (3, 2, 3), (1, 4, 1)])
def test_carafe(ops, device, size, groups, scale):
    def definition(x, masks):
        output, padded = x.new_zeros(2, 4, *masks.shape[2:]), functional.pad(x, [size // 2] * 4)
        for c, i, j in np.ndindex(output.shape[1:]):
            window = padded[:, c, i // scale :, j // scale :][:, :size, :size]
            weights = masks[:, :, i, j].view(2, groups, size, size)[:, c // (4 // groups)]
            output[:, c, i, j] = (window * weights).sum((1, 2))
        return output

    inputs = torch.randn(2, 4, 3, 4), torch.randn(2, groups * size**2, 3 * scale, 4 * scale)
    check(ops.CARAFE(size, groups, scale), definition, device, *inputs)
    naive = ops.CARAFENaive(size, groups, scale)(*[tensor.to(device) for tensor in inputs])
    assert_close(naive.cpu(), definition(*inputs))


def soft_suppression(boxes, scores, threshold, method, least):
    """Return the kept indices and their scores, from a list that is reordered as mmcv's is."""
    overlaps, left, kept = reference.box_iou(boxes, boxes), [*map(list, enumerate(scores))], []
    while left:
        best = max(range(len(left)), key=lambda place: left[place][1])
        left[0], left[best] = left[best], left[0]
        kept.append(left.pop(0))
        place = 0
        while place < len(left):
            overlap = overlaps[kept[-1][0], left[place][0]]
            if method == "gaussian" or overlap >= threshold:
                factors = {"naive": 0, "linear": 1 - overlap, "gaussian": np.exp(-2 * overlap**2)}
                left[place][1] *= factors[method]
            if left[place][1] < least:
                left[place] = left[-1]
                left.pop()
            else:
                place += 1
    return zip(*kept, strict=True)


@pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])
@pytest.mark.parametrize("offset", [0, 1])
def test_soft_nms(ops, device, method, offset):
    boxes, scores = torch.tensor(UPRIGHT.crowd(90)), torch.randint(8, (90,)) / 8  # Many are equal.
    enlarged = boxes + torch.tensor([0, 0, offset, offset])
    want, lowered = soft_suppression(enlarged, scores.tolist(), 0.3, method, 0.1)
    given = boxes.to(device), scores.to(device)
    dets, kept = ops.soft_nms(*given, 0.3, 0.5, 0.1, method, offset)
    assert (kept.tolist(), len(want) < 80) == (list(want), True)
    assert_close(dets.cpu(), torch.column_stack([boxes[kept.cpu()], torch.tensor(lowered).float()]))
    assert ops.soft_nms(given[0][:0], given[1][:0])[0].shape == (0, 5)


def test_an_overlap_at_the_threshold_counts_in_soft_nms_and_nms_match(ops):
    dets = np.float32([[0, 0, 4, 2, 0.5], [0, 0, 4, 4, 0.9], [0, 2, 4, 4, 0.6], [9, 9, 10, 10, 1]])
    assert ops.soft_nms(dets[:, :4], dets[:, 4], 0.5, method="naive")[1].tolist() == [3, 1]
    assert [group.tolist() for group in ops.nms_match(dets, 0.5)] == [[3], [1, 2, 0]]


def test_nms_match(ops, device):
    boxes, scores = UPRIGHT.crowd(90), torch.rand(90)
    overlaps = reference.box_iou(boxes, boxes)
    want = {int(box): [] for box in reference.nms(boxes, scores, 0.4)}
    for box in scores.argsort(descending=True).tolist():
        want[next(kept for kept in want if overlaps[kept, box] > 0.4)].append(box)
    groups = ops.nms_match(torch.column_stack([torch.tensor(boxes), scores]).to(device), 0.4)
    assert [group.tolist() for group in groups] == list(want.values())


def test_diff_iou_rotated_2d(ops, device):
    pair = ROTATED.crowd(24, objects=1).reshape(2, 12, 5)
    options = {"paired": True, "clockwise": True}
    leaves = [torch.tensor(a.reshape(3, 4, 5), device=device, requires_grad=True) for a in pair]
    overlaps = ops.diff_iou_rotated_2d(*leaves)
    want = reference.box_iou_rotated(*pair, **options).reshape(3, 4)
    np.testing.assert_allclose(overlaps.detach().cpu(), want, atol=1e-6)
    gradients = torch.autograd.grad(overlaps.sum(), leaves)
    for got, name in zip(gradients, ["boxes", "others"], strict=True):
        want = reference.box_iou_rotated_backward(np.ones(12), *pair, **options, wrt=name)
        np.testing.assert_allclose(got.cpu().view(12, 5), want, atol=1e-6)
    assert ops.diff_iou_rotated_2d(leaves[0][:, :0], leaves[1][:, :0]).shape == (3, 0)


def test_diff_iou_rotated_2d_of_odd_boxes(ops):
    """A head without an exponential predicts negative sides, whose sign mmcv keeps in the area."""
    rows = [[0, 0, -2, -1, 0.3], [0, 0, -2, 1, 0.3], [0, 0, 0, 0, 0], [0, 0, torch.nan, 1, 0]]
    boxes = torch.tensor([rows], requires_grad=True)
    others = torch.tensor([[[0, 0, size, size, 0.0] for size in (4, 4, 0, 4)]])
    overlaps = ops.diff_iou_rotated_2d(boxes, others)
    assert_close(overlaps, torch.tensor([[2 / 16, 2 / 12, 0, torch.nan]]), equal_nan=True)
    overlaps.sum().backward()
    assert_close(boxes.grad[0, [0, 2]], torch.tensor([[0, 0, -1 / 16, -2 / 16, 0], [0] * 5]))
    assert boxes.grad[0, 3].isnan().all()  # A gradient scaler must see it.


def test_diff_iou_rotated_3d(ops, device):
    # They share a 2 x 2 square, for a depth of 1.5.
    a, b = [0, 0, 0, 4, 2, 2, 0.4], [0, 0, 1, 6, 2, 3, 0.4 + math.pi / 2]
    pair = torch.tensor([[a, a], [b, [0, 0, 9, *b[3:]]]], dtype=torch.float64, device=device)
    assert ops.diff_iou_rotated_3d(*pair[:, None])[0].tolist() == pytest.approx([6 / 46, 0])
    moved = (pair[:, None] + 0.1 * torch.randn_like(pair[:, None])).requires_grad_()
    assert torch.autograd.gradcheck(lambda both: ops.diff_iou_rotated_3d(*both), moved)


@pytest.mark.parametrize(("name", "numbers"), [("2d", 5), ("3d", 7)])
def test_equal_boxes_overlap_by_one_and_stay(ops, device, name, numbers):
    boxes = (1 + 50 * torch.rand(1, 200, numbers, device=device)).requires_grad_()
    overlaps = getattr(ops, f"diff_iou_rotated_{name}")(boxes, boxes.detach())
    overlaps.sum().backward()
    assert (overlaps == 1).all()
    assert boxes.grad.abs().max() < 1e-6
