"""Deformable convolution in PyTorch and JAX."""

import pickle
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch

import roikernels.torch as rkt
from roikernels.torch import vision
from tests.backends import BACKENDS
from tests.convolution.cases import example
from tests.operators.arrays import assert_close, channels_innermost
from tests.pytorch.test_docs import GUIDE, python_blocks
from tests.pytorch.test_emulated import gpu  # noqa: F401
from tests.shipping.test_other_devices import elsewhere

CASE = example(groups=2, heads=3)
LAST = CASE.but(x=channels_innermost(CASE.arrays["x"]), bias=None, mask=None)
both_cases = pytest.mark.parametrize("case", [CASE, LAST], ids=["v2", "v1, channels last"])


@pytest.fixture(autouse=True)
def _on_numpy():
    with BACKENDS["numpy"].activate():
        yield


def tensors_of(case):
    return {name: torch.from_numpy(array).requires_grad_() for name, array in case.arrays.items()}


def results(case, function=rkt.deformable_conv2d):
    tensors = tensors_of(case)
    out = function(**tensors, **case.options)
    assert (out.stride(1) == 1) == (tensors["x"].stride(1) == 1)
    gradients = torch.autograd.grad(out, list(tensors.values()), torch.tensor(case.grad))
    return [tensor.detach().numpy() for tensor in (out, *gradients)]


class Layer(torch.nn.Module):
    def forward(self, x, offsets, weight, bias=None, mask=None):
        return rkt.deformable_conv2d(x, offsets, weight, bias, mask=mask, **CASE.options)


@both_cases
@pytest.mark.parametrize("context", [nullcontext, elsewhere, lambda: torch.autocast("cpu")])
def test_autograd_here_on_other_devices_and_under_autocast(case, context):
    with context(), patch("roikernels._cpu.backend.CpuBackend.multiply", None):
        assert_close(results(case), case.expected())


def test_the_composition_takes_whole_and_far_offsets():
    offsets = CASE.arrays["offsets"].round()
    offsets[:, 2], offsets[:, 5] = np.inf, -1e30
    case = CASE.but(offsets=offsets)
    with elsewhere():
        assert_close(results(case), case.expected())


def test_features_and_offsets_from_autocast_meet_float32_parameters():
    layer = vision.DeformConv2d(4, 6, 3, padding=1)
    with torch.autocast("cpu"):
        x = torch.nn.Conv2d(3, 4, 1)(torch.rand(2, 3, 5, 5))
        out = layer(x, torch.zeros(2, 18, 5, 5, dtype=torch.bfloat16))
        want = torch.nn.functional.conv2d(x, layer.weight, layer.bias, padding=1)
    torch.testing.assert_close(out, want, atol=0.02, rtol=0.02)
    gradients = [torch.autograd.grad(a.sum(), layer.weight)[0] for a in (out, want)]
    torch.testing.assert_close(*gradients, atol=0.02, rtol=0.02)


@pytest.mark.slow
@both_cases
def test_on_an_emulated_gpu_it_uses_the_current_stream_and_uploads_nothing(case, gpu):  # noqa: F811
    want = case.expected()
    gpu.enter()
    gpu.capturing = True
    assert_close(results(case), want)
    assert set(gpu.launches) == {(1, 71)}


@pytest.mark.slow
@both_cases
def test_the_ops_and_their_compilation(case):
    from tests.pytorch.test_cuda_graphs import uncapturable

    tensors = tensors_of(case)
    given = *map(tensors.get, CASE.arrays), *case.options.values()
    torch.library.opcheck(torch.ops.roikernels.deformable_conv2d_forward.default, given)
    compiled = torch.compile(rkt.deformable_conv2d, fullgraph=True, dynamic=True)
    assert_close(results(case, compiled), case.expected())
    assert uncapturable(lambda named: Layer()(**named), tensors) == [False, False]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:No names were found")
@pytest.mark.parametrize("absent", [{}, {"bias": None, "mask": None}], ids=["v2", "v1"])
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_has_one_node_that_takes_other_sizes(dynamo, absent, tmp_path):
    from tests.shipping.test_onnx import exported

    inputs = tuple(map(torch.from_numpy, CASE.but(**absent).arrays.values()))
    axes = [[0, 2, 3], [0, 2, 3], [], [], [0, 2, 3]][: len(inputs)]
    shapes = tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes)
    nodes, run = exported(Layer(), inputs, axes, shapes, dynamo, tmp_path)
    assert "DeformConv" in nodes
    other = example((3, 6, 8, 4), groups=2, heads=3).but(**absent)
    assert_close(run(*map(torch.from_numpy, other.arrays.values()))[0], other.expected()[0])


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_the_module_is_torchvisions():
    from torchvision.ops import DeformConv2d

    layers = []
    for kind in DeformConv2d, vision.DeformConv2d:
        torch.manual_seed(0)
        layers.append(kind(6, 4, (3, 2), groups=2, **CASE.options))
    theirs, ours = layers
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    theirs.reset_parameters()
    ours.load_state_dict(theirs.state_dict())
    given = [
        torch.from_numpy(a) for a in (*map(LAST.arrays.get, ["x", "offsets"]), CASE.arrays["mask"])
    ]
    for layer in ours, pickle.loads(pickle.dumps(ours)), torch.jit.script(ours):
        for count in 2, 3:
            torch.testing.assert_close(
                layer(*given[:count]), theirs(*given[:count]), check_stride=True
            )
    torch.testing.assert_close(torch.fx.symbolic_trace(ours)(*given), theirs(*given))
    with pytest.raises(ValueError, match="divisible by groups"):
        vision.DeformConv2d(6, 4, 3, groups=3)


def test_jax():
    import jax

    import roikernels.jax as rkj

    out, pull_back = jax.vjp(
        jax.jit(lambda named: rkj.deformable_conv2d(**named, **CASE.options)), CASE.arrays
    )
    gradients = map(pull_back(CASE.grad)[0].get, CASE.arrays)
    assert_close([np.asarray(a) for a in (out, *gradients)], CASE.expected())


@pytest.mark.parametrize(("kernel", "stride", "padding", "dilation"), [(3, 1, 1, 1), (5, 2, 3, 2)])
def test_the_manual_runs_and_its_dcnv3_is_a_convolution_of_each_channel(
    kernel, stride, padding, dilation
):
    """DCNv3 lists its taps column by column, has x before y, and scales them about the centre."""
    exec("".join(python_blocks(GUIDE / "convolution.md")), names := {})
    steps = {"stride": (stride,) * 2, "padding": (padding,) * 2, "dilation": (dilation,) * 2}
    case = example((2, 6, 7, 9), 6, (kernel, kernel), 6, 2, "float64", **steps)
    case = case.but(weight=np.ones_like(case.arrays["weight"]), bias=None)
    x, offsets, _, mask = tensors_of(case).values()
    size, scale = offsets.shape[2:], 2.0
    from_centre = (
        torch.tensor(np.indices((kernel, kernel))).movedim(0, 2) - kernel // 2
    ) * dilation
    moves = offsets.view(2, 2, kernel, kernel, 2, *size) + from_centre[..., None, None]
    moves = (moves / scale - from_centre[..., None, None]).flip(4).permute(0, 5, 6, 1, 3, 2, 4)
    shares = mask.view(2, 2, kernel, kernel, *size).permute(0, 4, 5, 1, 3, 2)
    options = kernel, kernel, *sum(steps.values(), ()), 2, 3, scale
    out = names["dcnv3"](x.movedim(1, 3), moves.flatten(3), shares.flatten(3), *options).movedim(
        3, 1
    )
    gradients = torch.autograd.grad(out, (x, offsets, mask), torch.tensor(case.grad))
    want = case.expected()
    assert_close([a.detach().numpy() for a in (out, *gradients)], [*want[:3], want[4]])
