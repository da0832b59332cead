"""Derivatives are right, or they raise."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import roikernels.torch as rkt
from tests.pytorch.cases import (
    BY_NAME,
    assert_identical,
    for_cases,
    leaves,
    require_gradients,
    results_and_gradients,
    upstream,
)


def as_function(case, tensors, names, **options):
    """The pooled output as a function of the tensors under `names`, and those tensors."""
    levels = len(case.shapes)

    def function(*inputs):
        given = {"x": list(inputs[:levels]) if levels > 1 else inputs[0]}
        if "offsets" in names:
            given["offsets"] = inputs[-1]
        elif "boxes" in names:  # a step in the image column would be an error
            given["boxes"] = torch.cat([tensors["boxes"][:, :1], inputs[-1]], 1)
        return case.pooled(**{**tensors, **given}, **options)

    inputs = leaves([tensors[n][:, 1:] if n == "boxes" else tensors[n] for n in names])
    return function, [tensor.clone().requires_grad_() for tensor in inputs]


@for_cases()
@pytest.mark.parametrize("at_back", [False, True])
def test_gradcheck_and_gradgradcheck(case, at_back):
    tensors = case.tensors(channels_last=at_back, at_back=at_back)
    options = {"channel_axis": -1 if at_back else 1}
    torch.manual_seed(0)
    assert gradcheck(*as_function(case, tensors, case.differentiable, **options), fast_mode=at_back)
    assert gradgradcheck(*as_function(case, tensors, ["x"], **options), fast_mode=True)


@for_cases(lambda case: case.geometry)
def test_the_gradient_of_x_is_differentiable_in_the_geometry(case):
    """A gradient penalty on the features reaches learned boxes and offsets."""
    function, inputs = as_function(case, case.tensors(), case.differentiable)

    def gradient_of_x(*inputs):
        return torch.autograd.grad(function(*inputs).square().sum(), inputs[:-1], create_graph=True)

    torch.manual_seed(0)
    assert gradcheck(gradient_of_x, inputs, fast_mode=True)


@for_cases(lambda case: case.geometry)
def test_second_order_in_the_geometry_raises(case):
    function, inputs = as_function(case, case.tensors(), case.differentiable)
    (slopes,) = torch.autograd.grad(function(*inputs).sum(), inputs[-1], create_graph=True)
    for wrt in inputs[0], inputs[-1]:
        with pytest.raises(NotImplementedError, match=rf"{case.geometry}\.detach\(\)"):
            torch.autograd.grad(slopes.square().sum(), wrt, retain_graph=True)


@for_cases(lambda case: case.boxes and case.geometry != "boxes")
@pytest.mark.parametrize("names", [["boxes"], ["x", "boxes"]])
def test_a_missing_box_gradient_raises(case, names):
    tensors = case.tensors()
    require_gradients(tensors, names)
    with pytest.raises(NotImplementedError, match=rf"{case.name} has no .*boxes\.detach\(\)"):
        case.pooled(**tensors).sum().backward()


def test_the_matrix_of_a_quad_is_not_silently_constant():
    case = BY_NAME["roi_perspective_transform"]
    tensors = case.tensors()
    require_gradients(tensors, ["x"])
    assert not case(**tensors).matrix.requires_grad
    require_gradients(tensors, ["boxes"])
    with pytest.raises(NotImplementedError, match="no gradient for its boxes"):
        case(**tensors).matrix.sum().backward()


@for_cases()
def test_forward_mode_raises(case):
    function, inputs = as_function(case, case.tensors(), case.differentiable)
    inputs = tuple(tensor.detach() for tensor in inputs)
    with pytest.raises(NotImplementedError, match="use reverse mode"):
        torch.func.jvp(function, inputs, inputs)
    with forward_ad.dual_level():
        function(*inputs)
        with pytest.raises(NotImplementedError, match="use reverse mode"):
            function(*inputs[:-1], forward_ad.make_dual(inputs[-1], inputs[-1]))


@for_cases()
def test_reverse_mode_transforms(case):
    function, inputs = as_function(case, case.tensors(), case.differentiable)
    every = tuple(range(len(inputs)))
    want = torch.autograd.functional.jacobian(function, tuple(inputs))
    torch.testing.assert_close(torch.func.jacrev(function, every)(*inputs), want)

    def loss(*inputs):
        return function(*inputs).square().sum()

    batch = [torch.stack([t, t + 0.125]).detach() for t in inputs]
    per_sample = torch.func.vmap(torch.func.grad(loss, every))(*batch)
    second = [t[1].requires_grad_() for t in batch]
    torch.testing.assert_close(
        [g[1] for g in per_sample], torch.autograd.grad(loss(*second), second)
    )


def test_an_empty_bin_has_no_second_derivative():
    x = torch.rand(1, 2, 4, 4, dtype=torch.float64, requires_grad=True)
    assert gradgradcheck(lambda x: rkt.roi_pool(x, [[2, 2, 9, 9]], 3), [x])


@for_cases()
def test_features_are_kept_only_for_a_gradient_of_the_geometry(case):
    def keeps_features(names):
        tensors, saved = case.tensors(), []
        require_gradients(tensors, names)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), id):
            case(**tensors)
        return any(level.data_ptr() in saved for level in leaves(tensors["x"]))

    assert not keeps_features(["x"])
    assert keeps_features(case.differentiable) == bool(case.geometry)


def test_boxes_changed_before_backward_are_noticed():
    tensors = BY_NAME["roi_align"].tensors()
    require_gradients(tensors, ["x"])
    pooled = BY_NAME["roi_align"](**tensors)
    tensors["boxes"][:, 1:] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pooled.sum().backward()


@for_cases()
def test_deterministic_mode(case):
    want = results_and_gradients(case, case.tensors())
    torch.use_deterministic_algorithms(True)
    try:
        assert_identical(results_and_gradients(case, case.tensors()), want)
    finally:
        torch.use_deterministic_algorithms(False)


@for_cases()
def test_autocast_leaves_boxes_and_features_as_they_are(case):
    pytest.importorskip("ml_dtypes")
    want = results_and_gradients(case, case.tensors(torch.bfloat16))
    with torch.autocast("cpu"):
        assert_identical(results_and_gradients(case, case.tensors(torch.bfloat16)), want)


def test_autocast_may_mix_the_types_of_a_pyramid():
    case = BY_NAME["multiscale_roi_align"]
    tensors = case.tensors(torch.float32)
    fine, coarse = tensors["x"][0].half().requires_grad_(), tensors["x"][1]
    with torch.autocast("cpu", torch.float16):
        pooled = case(x=[fine, coarse], boxes=tensors["boxes"])
    assert_identical(pooled, case(x=[fine.float(), coarse], boxes=tensors["boxes"]))
    assert torch.autograd.grad(pooled, fine, upstream(pooled))[0].dtype == torch.float16
