"""Deformable attention in PyTorch and JAX."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest

from tests.attention.cases import WRT, example
from tests.backends import BACKENDS
from tests.operators.arrays import assert_close, assert_same_bits

torch = pytest.importorskip("torch")
rkt = pytest.importorskip("roikernels.torch")
NUMPY, CASE = BACKENDS["numpy"], example(channels=4)
both_forms = pytest.mark.parametrize(
    "case", [CASE, example(channels=4, points=[1, 0, 4])], ids=["even", "counts"]
)


@pytest.fixture(autouse=True)
def _on_numpy():
    with NUMPY.activate():
        yield


def tensors_of(case):
    return [torch.tensor(getattr(case, name), requires_grad=True) for name in WRT]


def results(case, function=rkt.deformable_attention, shapes=None):
    value, *points = tensors = tensors_of(case)
    shapes = case.shapes if shapes is None else shapes
    out = function(value, shapes, *points, points_per_level=case.points_per_level)
    gradients = torch.autograd.grad(out, tensors, torch.tensor(case.grad))
    return [tensor.detach().numpy() for tensor in (out, *gradients)]


@both_forms
@pytest.mark.parametrize(
    "form", [tuple, torch.tensor, np.array, lambda rows: [tuple(row) for row in torch.tensor(rows)]]
)
def test_autograd_gives_the_kernels_bits(case, form):
    assert_same_bits(results(case, shapes=form(case.shapes)), case.results(NUMPY))


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(wanted):
    tensors = [tensor.requires_grad_(n == wanted) for n, tensor in enumerate(tensors_of(CASE))]
    out = rkt.deformable_attention(tensors[0], CASE.shapes, *tensors[1:])
    assert (out.grad_fn.saved_tensors[0] is None) == (wanted == 0)
    out.backward(torch.tensor(CASE.grad))
    assert_same_bits(tensors[wanted].grad.numpy(), CASE.backward(NUMPY, WRT[wanted]))


def test_gradcheck_transforms_and_no_second_derivative():
    case = example("float64", images=1, queries=2, heads=1, channels=2, points=1)
    tensors = tensors_of(case)

    def attend(value, *points):
        return rkt.deformable_attention(value, case.shapes, *points)

    assert torch.autograd.gradcheck(attend, tensors)
    want = torch.autograd.functional.jacobian(attend, tuple(tensors))
    torch.testing.assert_close(torch.func.jacrev(attend, (0, 1, 2))(*tensors), want)
    torch.testing.assert_close(
        torch.autograd.functional.jacobian(attend, tuple(tensors), vectorize=True), want
    )
    (gradient,) = torch.autograd.grad(attend(*tensors).sum(), tensors[1], create_graph=True)
    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        gradient.sum().backward()


def test_autocast_keeps_positions_in_float32():
    value, *points = tensors_of(CASE)
    with torch.autocast("cpu"):
        out = rkt.deformable_attention(value.bfloat16(), CASE.shapes, *points)
    want = rkt.deformable_attention(value.bfloat16().float(), CASE.shapes, *points)
    assert torch.equal(out, want.bfloat16())
    assert [g.dtype for g in torch.autograd.grad(out.sum(), points)] == [torch.float32] * 2


@pytest.mark.parametrize("is_served", [True, False])
def test_the_stand_in_for_the_extension_takes_any_batch_and_device(is_served):
    from roikernels.torch import ms_deform_attn
    from tests.shipping.test_other_devices import elsewhere

    case = example(images=3, channels=4)
    value, *points = tensors_of(case)
    given = value, torch.tensor(case.shapes), torch.tensor([0, 63, 83]), *points
    with torch.no_grad(), nullcontext() if is_served else elsewhere():
        out = ms_deform_attn.ms_deform_attn_forward(*given, 2)
        gradients = ms_deform_attn.ms_deform_attn_backward(*given, torch.tensor(case.grad), 2)
    assert_close([tensor.numpy() for tensor in (out, *gradients)], case.expected())


@pytest.mark.parametrize("form", [torch.tensor, list, np.array])
def test_the_stand_in_reads_each_level_from_its_start(form):
    from roikernels.torch import ms_deform_attn

    value, *points = tensors_of(CASE)
    first, second, third = value.split([height * width for height, width in CASE.shapes], 1)
    gap = torch.full_like(value[:, :2], torch.nan)
    moved, n = torch.cat([third, gap, second, first, gap], 1), third.shape[1] + 2
    given = moved, torch.tensor(CASE.shapes), form([n + second.shape[1], n, 0]), *points
    with torch.no_grad():
        out = ms_deform_attn.ms_deform_attn_forward(*given, 2)
        gradients = ms_deform_attn.ms_deform_attn_backward(*given, torch.tensor(CASE.grad), 2)
    assert not gradients[0][moved.isnan()].any()
    (gradients[0],) = torch.autograd.grad(moved, value, gradients[0])
    assert_close([tensor.numpy() for tensor in (out, *gradients)], CASE.expected())
    for starts in [0, 63], [0, 63, moved.shape[1]], [0, -1, 63]:
        with pytest.raises(ValueError, match="level_start_index must"):
            ms_deform_attn.ms_deform_attn_forward(*given[:2], form(starts), *points, 2)


@pytest.mark.parametrize("form", ["levels apart", "ultralytics", "rfdetr", "rfdetr's export"])
def test_the_grid_sample_functions_take_each_library_s_axes(form):
    from roikernels.torch import ms_deform_attn

    value, locations, weights = tensors_of(CASE)
    function, shapes = ms_deform_attn.ms_deform_attn_core_pytorch, torch.tensor(CASE.shapes)
    want = rkt.deformable_attention(value, shapes, locations, weights)
    if form != "levels apart":
        weights = weights.flatten(3)
        locations = locations if form == "rfdetr" else locations.flatten(3, 4)
    if form == "ultralytics":
        function = ms_deform_attn.multi_scale_deformable_attn_pytorch
    elif form.startswith("rfdetr"):
        value = value.permute(0, 2, 3, 1).contiguous()
    assert torch.equal(function(value, shapes, locations, weights), want)


class MSDeformAttnFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, shapes, starts, locations, weights, im2col_step):
        raise NameError("the extension was not built")


class ExtensionLayer(torch.nn.Module):
    """Calls the extension, as Deformable DETR does, and GroundingDINO on a GPU."""

    def forward(self, value, shapes, locations, weights, points_per_level):
        return MSDeformAttnFunction.apply(value, shapes, [0, 63, 83], locations, weights, 64)


def test_a_swapped_layer_needs_no_extension():
    from roikernels.torch.transformers import swap_attention

    layer = ExtensionLayer()
    assert swap_attention(layer) == swap_attention(layer) == 1
    assert_same_bits(results(CASE, copy.deepcopy(layer)), CASE.results(NUMPY))


@both_forms
def test_on_another_device(case):
    from tests.shipping.test_other_devices import elsewhere

    case = case.map(np.copy)
    case.locations[0, 0] = np.inf
    with elsewhere():
        got = results(case)
        wrong = results(case, shapes=torch.tensor(case.shapes) + 1)[0]
        with pytest.raises(ValueError, match="shapes must cover"):
            results(case, shapes=((1, 1),) * 3)
    assert_close(got, case.expected())
    assert np.isnan(wrong).all()


class OnMaps(torch.nn.Module):
    """As a detector's neck does, it takes the levels' shapes from their maps."""

    def forward(self, fine, coarse, locations, weights):
        value = torch.cat([level.flatten(1, 2) for level in (fine, coarse)], 1)
        shapes = [(level.shape[1], level.shape[2]) for level in (fine, coarse)]
        return rkt.deformable_attention(value, shapes, locations, weights)


def on_maps(n):
    case = example(shapes=((5 + n, 11 + n), (8 + n, 6 + n)), queries=20 + n, channels=4)
    value, *points = tensors_of(case)
    levels = value.detach().split([height * width for height, width in case.shapes], 1)
    maps = [
        level.unflatten(1, shape).clone().requires_grad_()
        for level, shape in zip(levels, case.shapes, strict=True)
    ]
    return case, (*maps, *points)


@pytest.mark.slow
def test_changing_sizes_compile_one_graph():
    torch.compiler.reset()
    compiled = torch.compile(OnMaps(), fullgraph=True, dynamic=True, backend="aot_eager")
    for n in range(3):
        case, tensors = on_maps(n)
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            out = compiled(*tensors)
        gradients = torch.autograd.grad(out, tensors, torch.tensor(case.grad))
        want = case.results(NUMPY)
        assert_same_bits([t.detach().numpy() for t in (out, *gradients[2:])], [want[0], *want[2:]])


@pytest.mark.slow
@both_forms
def test_the_ops_pass_opcheck(case):
    value, *points = tensors_of(case)
    arguments = value, torch.tensor(case.shapes), *points, [], case.points_per_level
    torch.library.opcheck(torch.ops.roikernels.deformable_attention_forward.default, arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("shapes_on", "uploads"), [(None, False), ("meta", False), ("cpu", True)])
def test_a_cuda_graph_may_hold_all_but_shapes_in_a_host_tensor(shapes_on, uploads):
    from tests.pytorch.test_cuda_graphs import uncapturable

    tensors = [tensor.detach().to("meta").requires_grad_() for tensor in tensors_of(CASE)]
    tensors.insert(1, torch.tensor(CASE.shapes, device=shapes_on) if shapes_on else CASE.shapes)
    assert uncapturable(lambda given: rkt.deformable_attention(*given), tensors) == [uploads] * 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dynamo", [True, False], ids=["default", "traced"])
def test_onnx_on_other_sizes(dynamo, tmp_path):
    from tests.shipping.test_onnx import exported

    axes = [[1, 2], [1, 2], [1], [1]]
    shapes = tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes)
    inputs = tuple(tensor.detach() for tensor in on_maps(0)[1])
    _, run = exported(OnMaps(), inputs, axes, shapes, dynamo, tmp_path)
    assert run(*inputs[:2], inputs[2][:, :0], inputs[3][:, :0])[0].shape == (2, 0, 12)
    for case, tensors in map(on_maps, (0, 3)):
        assert_close(run(*[tensor.detach() for tensor in tensors])[0], case.expected()[0])


@both_forms
def test_jax(case):
    jax, rkj = pytest.importorskip("jax"), pytest.importorskip("roikernels.jax")

    def attend(value, *points):
        return rkj.deformable_attention(
            value, case.shapes, *points, points_per_level=case.points_per_level
        )

    arrays = [getattr(case, name) for name in WRT]
    out, pull_back = jax.vjp(jax.jit(attend), *arrays)
    of_value = jax.vjp(lambda value: attend(value, *arrays[1:]), arrays[0])[1](case.grad)
    want = case.expected()
    assert_close([np.asarray(a) for a in (out, *pull_back(case.grad), *of_value)], [*want, want[1]])
    with pytest.raises(ValueError, match="shapes must cover"):
        attend(arrays[0][:, 1:], *arrays[1:])


@pytest.mark.gpu
def test_on_a_gpu_and_in_a_cuda_graph():
    tensors = [tensor.detach().cuda().requires_grad_() for tensor in tensors_of(CASE)]
    shapes, grad = torch.tensor(CASE.shapes).cuda(), torch.tensor(CASE.grad).cuda()

    def attend(value, locations, weights):
        return rkt.deformable_attention(value, shapes, locations, weights)

    for function in attend, torch.cuda.make_graphed_callables(attend, tuple(tensors)):
        out = function(*tensors)
        got = [t.detach().cpu().numpy() for t in (out, *torch.autograd.grad(out, tensors, grad))]
        assert_close(got, CASE.expected())
