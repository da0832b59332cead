"""mmcv's own Python classes and functions, against definitions that share no code with ours."""

import sys
from itertools import product

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from roikernels.torch.mmcv._importing import SERVED
from tests.operators import arrays
from tests.operators.examples import SCALE, example
from tests.pytorch.cases import upstream
from tests.pytorch.test_emulated import gpu  # noqa: F401

pytestmark = pytest.mark.slow
ALIGNED_BINS = {"convention": "mmcv", "group_size": 1}


@pytest.fixture(params=["host", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, ops):
    """In the emulator, CPU tensors stand for GPU memory."""
    if request.param == "emulator":
        state = request.getfixturevalue("gpu")
        state.enter()
    yield "cuda" if request.param == "cuda" else "cpu"
    if request.param == "emulator":
        assert state.launches or state.played


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def check_pooler(layer, call, device, wrt):
    given = {"x": call.x} | {n: call.arguments.get(n) for n in ("boxes", "offsets")}
    tensors = {
        name: torch.tensor(array, device=device, requires_grad=name in wrt)
        for name, array in given.items()
        if array is not None
    }
    output, grad = layer(*tensors.values()), call.upstream()
    assert output.is_contiguous()
    arrays.assert_close(output.detach().cpu().numpy(), call.expected(), ignore=call.undecided())
    output.backward(torch.tensor(grad, device=device))
    for name, want in zip(wrt, call.expected_gradients(grad), strict=False):
        arrays.assert_close(tensors[name].grad.cpu().numpy(), want)


@pytest.mark.parametrize(("ratio", "aligned"), [(0, True), (2, False)])
def test_roi_align(ops, device, ratio, aligned):
    call = example("roi_align", sampling_ratio=ratio, aligned=aligned)
    check_pooler(ops.RoIAlign((2, 3), SCALE, ratio, aligned=aligned), call, device, ["x"])


@pytest.mark.parametrize("options", [(0, True, False), (2, False, True)])
def test_roi_align_rotated(ops, device, options):
    named = dict(zip(["sampling_ratio", "aligned", "clockwise"], options, strict=True))
    call = example("roi_align_rotated", **named)
    check_pooler(ops.RoIAlignRotated((2, 3), SCALE, *options), call, device, ["x"])


def test_prroi_pool(ops, device):
    check_pooler(ops.PrRoIPool((2, 3), SCALE), example("prroi_pool"), device, ["x", "boxes"])


@pytest.mark.parametrize(("ratio", "is_moved"), [(0, True), (2, True), (0, False)])
def test_deform_roi_pool(ops, device, ratio, is_moved):
    offsets = np.random.default_rng(2).normal(size=(9, 2, 2, 3)).astype(np.float32)
    call = example("deformable_psroi_pool-mmcv", sample_per_part=ratio, trans_std=0.3)
    call = call.but(offsets=offsets if is_moved else None)
    check_pooler(ops.DeformRoIPool((2, 3), SCALE, ratio, 0.3), call, device, call.wrt)


@pytest.mark.parametrize(
    ("name", "share"), [("DeformRoIPoolPack", 1), ("ModulatedDeformRoIPoolPack", 0.5)]
)
def test_a_new_deformable_pooler_is_roi_align_and_learns(ops, name, share):
    call, layer = example("roi_align"), getattr(ops, name)((2, 3), 4, 8, SCALE)
    output = layer(torch.tensor(call.x), torch.tensor(call.boxes))
    arrays.assert_close(output.detach().numpy(), share * call.expected())
    output.backward(upstream(output))
    assert layer.offset_fc[-1].weight.grad.any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["RoIAlign", "PrRoIPool", "DeformRoIPool", "RoIAlignRotated"])
@pytest.mark.parametrize("rois", [[], [[0, 5, 5, -2, 3]], [[0, 900, 900, 950, 950]]])
def test_degenerate_proposals_give_no_warning(ops, name, rois):
    x, rois = torch.ones(1, 2, 8, 8, requires_grad=True), torch.tensor(rois).view(-1, 5).float()
    if name == "RoIAlignRotated":
        rois = functional.pad(rois * torch.tensor([1, 1, 1, 1, 0.1]), (0, 1))
    offsets = [torch.ones(len(rois), 2, 2, 2)] * (name == "DeformRoIPool")
    output = getattr(ops, name)(2, 1.0)(x, rois, *offsets)
    output.sum().backward()
    assert output.shape == (len(rois), 2, 2, 2)
    assert output.isfinite().all()
    assert x.grad.isfinite().all()


@pytest.mark.filterwarnings("ignore:boxes arrived in bfloat16")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_types_and_channels_last(ops, dtype):
    x = torch.rand(1, 4, 8, 8).to(dtype, memory_format=torch.channels_last).requires_grad_()
    rois, offsets = torch.tensor([[0, 1, 2, 6.5, 7]]), torch.randn(1, 2, 2, 2).to(dtype)
    results = []
    for features in x, x.detach().double().contiguous().requires_grad_():
        moves = offsets.to(features.dtype).detach().requires_grad_()
        output = ops.DeformRoIPool(2)(features, rois.to(features.dtype), moves)
        assert output.is_contiguous()
        results.append([output, *torch.autograd.grad(output, (features, moves), upstream(output))])
    assert_close(results[0], [result.to(dtype) for result in results[1]])


def test_a_view_is_filled_in_place(ops):
    memory = torch.zeros(3, 1, 1, 1)
    given = torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 1, 1, 3, 3]]), memory[1:2], None, None
    sys.modules["mmcv._ext"].roi_align_forward(*given, 1, 1, 1.0, 0, 1, True)
    assert memory.flatten().tolist() == [0, 1, 0]


def sampled(plane, y, x):
    """Bilinear in (C, H, W), with zeros outside. The result is (C, *y.shape)."""
    grid = torch.stack([(2 * x + 1) / plane.shape[2], (2 * y + 1) / plane.shape[1]], -1) - 1
    values = functional.grid_sample(plane[None], grid.view(1, 1, -1, 2), align_corners=False)
    return values.view(-1, *y.shape)


def with_gradients(function, *tensors, device="cpu"):
    leaves = [tensor.detach().to(device).requires_grad_() for tensor in tensors]
    output = function(*leaves)
    return [t.cpu() for t in (output, *torch.autograd.grad(output, leaves, upstream(output)))]


def test_deformable_attention(ops, device):
    shapes, starts = torch.tensor([[4, 5], [2, 3]], device=device), torch.tensor([0, 20])
    given = torch.randn(3, 26, 2, 4), torch.rand(3, 5, 2, 2, 3, 2), torch.rand(3, 5, 2, 2, 3)

    def plainly(value, locations, weights):
        output = torch.zeros(3, 5, 2, 4)
        for n, head, (level, (h, w)) in product(range(3), range(2), enumerate(shapes.tolist())):
            plane = value[n, starts[level] :, head][: h * w].T.reshape(4, h, w)
            x, y = (locations[n, :, head, level] * torch.tensor([w, h]) - 0.5).unbind(-1)
            output[n, :, head] += (sampled(plane, y, x) * weights[n, :, head, level]).sum(2).T
        return output.flatten(2)

    def through_the_extension(value, *points):
        function = ops.multi_scale_deform_attn.MultiScaleDeformableAttnFunction
        return function.apply(value, shapes, starts.to(device), *points, 2)

    def off_the_gpu(value, *points):
        function = ops.multi_scale_deform_attn.multi_scale_deformable_attn_pytorch
        return function(value, shapes, *points)

    for function in through_the_extension, off_the_gpu:
        got = with_gradients(function, *given, device=device)
        assert_close(got, with_gradients(plainly, *given), atol=1e-4, rtol=1e-5)


def test_the_attention_keeps_float32_locations_beside_bfloat16_values(ops, device):
    shapes, starts = torch.tensor([[100, 160]], device=device), torch.tensor([0], device=device)
    value = torch.randn(1, 16000, 2, 4).bfloat16()
    points = torch.rand(1, 9, 2, 1, 3, 2), torch.rand(1, 9, 2, 1, 3)

    def attend(value, *points):
        function = ops.multi_scale_deform_attn.MultiScaleDeformableAttnFunction
        return function.apply(value, shapes, starts, *points, 64)

    got, want = (with_gradients(attend, v, *points, device=device) for v in (value, value.float()))
    assert_close(got, [want[0].bfloat16(), want[1].bfloat16(), *want[2:]])


def test_the_attention_layer_never_calls_grid_sample(ops, device, monkeypatch):
    monkeypatch.delattr(functional, "grid_sample")
    layer = ops.MultiScaleDeformableAttention(8, 2, 2, 3, batch_first=True).to(device)
    given = {"spatial_shapes": [[4, 5], [2, 3]], "level_start_index": [0, 20]}
    given = {name: torch.tensor(value, device=device) for name, value in given.items()}
    query, points = torch.rand(3, 26, 8, device=device), torch.rand(3, 26, 2, 2, device=device)
    layer(query, reference_points=points, **given).square().sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())


def upright_boxes(count):
    corners = torch.randint(0, 12, (count, 2))
    return torch.cat([corners, corners + torch.randint(1, 9, (count, 2))], 1).float()


def pixel_overlaps(boxes, others, offset, mode="iou"):
    """Of whole-numbered boxes, by counting."""
    pixels = torch.cartesian_prod(torch.arange(24), torch.arange(24))
    first, second = (
        ((pixels >= b[:, None, :2]) & (pixels < b[:, None, 2:] + offset)).all(2)
        for b in (boxes, others)
    )
    base = first[:, None] | second if mode == "iou" else first[:, None]
    return (first[:, None] & second).sum(2) / base.sum(2)


@pytest.mark.parametrize(("offset", "mode"), [(0, "iou"), (1, "iou"), (1, "iof")])
def test_bbox_overlaps(ops, device, offset, mode):
    boxes, others = upright_boxes(9), upright_boxes(9)
    want, given = pixel_overlaps(boxes, others, offset, mode), (boxes.to(device), others.to(device))
    assert_close(ops.bbox_overlaps(given[0], given[1][:7], mode, False, offset).cpu(), want[:, :7])
    assert_close(ops.bbox_overlaps(*given, mode, True, offset).cpu(), want.diagonal())


def test_bbox_overlaps_keeps_its_gradient_on_the_cpu(ops):
    boxes = torch.tensor([[0.0, 0, 2, 2]], requires_grad=True)
    ops.bbox_overlaps(boxes, torch.tensor([[-1.0, -1, 3, 3]])).sum().backward()
    assert boxes.grad.tolist() == [[-1 / 8, -1 / 8, 1 / 8, 1 / 8]]


@pytest.mark.parametrize("offset", [0, 1])
def test_nms(ops, device, offset):
    boxes, scores = upright_boxes(60), torch.rand(60)
    overlaps, want = pixel_overlaps(boxes, boxes, offset), []
    for index in scores.argsort(descending=True).tolist():
        want += [index] * bool((overlaps[index, want] <= 0.25).all())
    detections, kept = ops.nms(boxes.to(device), scores.to(device), 0.25, offset)
    assert kept.tolist() == want
    assert_close(detections.cpu(), torch.cat([boxes, scores[:, None]], 1)[want])


def test_nms_compares_in_float32_and_takes_arrays_and_classes(ops):
    boxes, scores = torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1]]), torch.tensor([0.9, 0.8])
    assert ops.nms(boxes.numpy(), scores.numpy(), 0.3)[1].tolist() == [0, 1]
    assert ops.nms(boxes, scores, 0.3, score_threshold=0.95)[1].tolist() == []
    for classes, want in ([0, 0], [0]), ([0, 1], [0, 1]):
        kept = ops.batched_nms(boxes, scores, torch.tensor(classes), {"iou_threshold": 0.2})[1]
        assert kept.tolist() == want


# The small square lies on the bar if that turns clockwise on a picture, from +x towards +y.
BAR_AND_SQUARE = [[0, 0, 10, 2, np.pi / 4], [2, 2, 1, 1, 0]]


@pytest.mark.parametrize("clockwise", [True, False])
def test_box_iou_rotated(ops, device, clockwise):
    boxes = torch.tensor(BAR_AND_SQUARE, device=device, requires_grad=True)
    got = ops.box_iou_rotated(boxes, boxes[1:], clockwise=clockwise)
    assert not got.requires_grad
    assert_close(got.cpu(), torch.tensor([[clockwise / 20], [1]]))
    got = ops.box_iou_rotated(boxes, boxes.flip(0), "iof", True, clockwise)
    assert_close(got.cpu(), torch.tensor([1 / 20, 1]) * clockwise)
    assert ops.box_iou_rotated(boxes[:0], boxes).shape == (0, 2)


@pytest.mark.parametrize(("clockwise", "want"), [(True, [1]), (False, [1, 0])])
def test_nms_rotated(ops, device, clockwise, want):
    boxes, scores = (torch.tensor(values, device=device) for values in (BAR_AND_SQUARE, [0.1, 0.2]))
    assert ops.nms_rotated(boxes, scores, 0.01, clockwise=clockwise)[1].tolist() == want


@pytest.mark.filterwarnings("error")
def test_nms_rotated_ignores_labels_and_further_columns(ops, device):
    boxes, scores, labels = (
        torch.tensor(values, device=device) for values in (BAR_AND_SQUARE, [0.1, 0.2], [7, 3])
    )
    assert ops.nms_rotated(boxes, scores, 0.01, labels)[1].tolist() == [1]
    assert ops.nms_rotated(torch.cat([boxes, scores[:, None]], 1), scores, 0.01)[1].tolist() == [1]


@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 2, 0.5])])
@pytest.mark.parametrize(("gamma", "alpha"), [(2.0, 0.25), (0.5, 0.7)])
def test_sigmoid_focal_loss(ops, gamma, alpha, weight):
    from torchvision.ops import sigmoid_focal_loss

    logits, target = 3 * torch.randn(20, 3).double(), torch.arange(20) % (3 + (weight is None))

    def plainly(x):
        losses = sigmoid_focal_loss(x, functional.one_hot(target, 4)[:, :3].double(), alpha, gamma)
        return losses if weight is None else losses * weight[target, None]

    layer = ops.SigmoidFocalLoss(gamma, alpha, weight, "none")
    assert_close(
        with_gradients(lambda x: layer(x, target), logits), with_gradients(plainly, logits)
    )
    with pytest.raises(ValueError, match=f"at most {target.max()}, got {target.max() + 1}"):
        layer(logits, target + 1)


def test_saturated_logits_give_a_finite_loss(ops):
    layer, logits = ops.SigmoidFocalLoss(2, 0.25), torch.tensor([[-200.0, 200]])
    loss, gradient = with_gradients(lambda x: layer(x, torch.tensor([0])), logits)
    assert loss.item() == pytest.approx(126 * np.log(2))
    assert gradient.isfinite().all()


GEOMETRY = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}


def convolved(x, offset, weight, mask, bias):
    """Two groups of offsets, and GEOMETRY."""
    outputs, (height, width) = [], offset.shape[2:]
    offset, mask = offset.unflatten(1, (2, 3, 2, 2)), mask.unflatten(1, (2, 3, 2))
    rows = torch.arange(3).view(3, 1, 1, 1) - 1 + 2 * torch.arange(height)[:, None]
    columns = 2 * torch.arange(2).view(2, 1, 1) - 2 + torch.arange(width)
    for n, group in product(range(len(x)), range(2)):
        dy, dx = offset[n, group].unbind(2)
        taps = sampled(x[n].chunk(2)[group], rows + dy, columns + dx) * mask[n, group]
        outputs.append(torch.einsum("ocij,cijyx->oyx", weight.chunk(2)[group], taps))
    return torch.cat(outputs).unflatten(0, (len(x), -1)) + bias[:, None, None]


def convolution_inputs():
    shapes = (2, 4, 5, 6), (2, 24, 3, 8), (6, 2, 3, 2), (2, 12, 3, 8), (6,)
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def test_deform_conv(ops):
    *given, mask, bias = convolution_inputs()
    want = with_gradients(lambda *a: convolved(*a, mask * 0 + 1, bias * 0), *given)
    assert_close(
        with_gradients(lambda *a: ops.deform_conv2d(*a, *GEOMETRY.values(), 2), *given), want
    )
    # Here mmcv asks for the gradient of the weight alone.
    layer = ops.DeformConv2d(4, 6, (3, 2), deform_groups=2, **GEOMETRY)
    layer.weight.data = given[2]
    layer(*given[:2]).backward(upstream(want[0]))
    assert_close(layer.weight.grad, want[3])


def modulated(ops):
    return lambda x, offset, weight, mask, bias: ops.modulated_deform_conv2d(
        x, offset, mask, weight, bias, *GEOMETRY.values(), 2
    )


def test_modulated_deform_conv(ops):
    given = convolution_inputs()
    assert_close(with_gradients(modulated(ops), *given), with_gradients(convolved, *given))


def test_larger_offsets_are_read_from_their_start_as_dyhead_expects(ops):
    x, offset, weight, mask, bias = convolution_inputs()
    given = x, torch.randn(2, 24, 6, 9).double(), weight, torch.rand(2, 12, 6, 9).double(), bias

    def plainly(x, moves, weight, shares, bias):
        moves, shares = (
            a.flatten(1)[:, : like[0].numel()].view_as(like)
            for a, like in ((moves, offset), (shares, mask))
        )
        return convolved(x, moves, weight, shares, bias)

    assert_close(with_gradients(modulated(ops), *given), with_gradients(plainly, *given))
    with pytest.raises(ValueError, match=r"offset must have shape \(2, 24, 3, 8\)"):
        modulated(ops)(x, offset[..., :4], weight, mask, bias)


def test_a_tap_on_the_padding_has_no_offset_gradient(ops):
    x, offset, weight = torch.ones(1, 1, 3, 4), torch.zeros(1, 18, 3, 4), torch.ones(1, 1, 3, 3)
    gradient = with_gradients(lambda *a: ops.deform_conv2d(*a, 1, 1), x, offset, weight)[2]
    gradient = gradient.view(3, 3, 2, 3, 4)
    assert not gradient[0, :, :, 0].any()
    assert not gradient[:, 0, :, :, 0].any()
    assert gradient[1, 1, 0, 2].any()  # from the last row towards the padding


@pytest.mark.parametrize("name", ["DeformConv2dPack", "ModulatedDeformConv2dPack"])
def test_a_new_deformable_convolution_is_a_plain_one_under_autocast(ops, name):
    layer, x = getattr(ops, name)(4, 4, 3, padding=1, bias=False), torch.rand(2, 4, 5, 5)
    with torch.autocast("cpu"):
        output = layer(x)
    output.sum().backward()
    want = functional.conv2d(x, layer.weight, padding=1) / (1 + name.startswith("Modulated"))
    assert_close(output, want.bfloat16(), atol=0.02, rtol=0.02)
    assert all(parameter.grad.any() for parameter in layer.parameters())


def test_deformable_convolution_needs_no_torchvision_and_survives_nan(ops, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    layer, x = ops.ModulatedDeformConv2dPack(4, 4, 3, padding=1), torch.ones(2, 4, 8, 8)
    x[1, 0, 3, 3] = torch.nan  # This makes NaN offsets, as in a run that diverges.
    output = layer(x.requires_grad_())
    output.sum().backward()
    assert output[1].isnan().any()
    assert output[0].isfinite().all()
    assert x.grad[0].isfinite().all()


def test_whatever_is_not_served_names_itself(ops):
    x, rois = torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 2, 2]])
    with pytest.raises(NotImplementedError, match="roi_align with pool_mode='max'"):
        ops.RoIAlign(2, pool_mode="max")(x, rois)
    with pytest.raises(NotImplementedError, match=r"mmcv\._ext\.roi_pool_forward"):
        ops.RoIPool(2)(x, rois)
    with pytest.raises(NotImplementedError, match=r"mmcv\._ext\.convex_iou"):
        ops.convex_iou(torch.ones(1, 18), torch.ones(1, 8))
    with pytest.raises(ValueError, match=r"offset must have shape \(K, 2, 2, 2\)"):
        ops.DeformRoIPool(2)(x, rois, torch.ones(1, 2, 1, 1))


def test_mmcv_finds_its_extension_and_asks_for_all_that_is_served(ops):
    from inspect import getsource, ismodule

    from mmcv.utils import collect_env
    from mmengine.utils.dl_utils import mmcv_full_available

    assert mmcv_full_available()
    assert "roikernels" in collect_env()["MMCV Compiler"]
    modules = [m for name, m in sys.modules.items() if name.startswith("mmcv.ops.") and ismodule(m)]
    sources = "".join(map(getsource, modules))
    assert [name for name in SERVED if f"ext_module.{name}(" not in sources] == []
