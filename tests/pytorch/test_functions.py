"""The functions on tensors give what those on arrays give, and refuse what they refuse."""

import inspect
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx

import roikernels
import roikernels.torch as rkt
from tests.operators.arrays import named_type
from tests.pytorch.cases import (
    BY_NAME,
    UPRIGHT,
    assert_identical,
    first,
    for_cases,
    leaves,
    results_and_gradients,
    upstream,
)

X = torch.arange(120.0).reshape(2, 2, 5, 6)
ROIS = torch.tensor(UPRIGHT)


def to_tensor(array):
    if array.dtype.name == "bfloat16":
        return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_dlpack(array)


@pytest.mark.slow
def test_the_package_imports_neither_torch_nor_torchvision_unasked():
    code = (
        "import sys, roikernels; assert 'torch' not in sys.modules\n"
        "import torch, roikernels.torch.vision as v\n"
        "x = torch.ones(1, 1, 4, 4, requires_grad=True)\n"
        "with roikernels.cpu_backend('numpy'):\n"
        "    v.roi_align(x, torch.tensor([[0., 0, 0, 2, 2]]), 2).sum().backward()\n"
        "assert not {'torchvision', 'torch._dynamo', 'ml_dtypes', 'cupy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_the_import_needs_none_of_the_private_names():
    code = (
        "import torch, torch._subclasses.functional_tensor as functional\n"
        "del functional.FunctionalTensorMode, torch.utils._pytree._register_namedtuple\n"
        "del torch._C._are_functorch_transforms_active, torch._C._AutoDispatchBelowAutograd\n"
        "import roikernels.torch.mmcv"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("device", "overload"), [("cpu", "uploading"), ("meta", "default")])
def test_a_graph_marks_the_calls_that_upload_their_boxes(device, overload):
    trace = make_fx(dispatch_functionalize(lambda x, boxes: rkt.roi_align(x, boxes, 2)))
    assert f"roi_align_forward.{overload}" in trace(X.to("meta"), ROIS.to(device)).code


@for_cases()
def test_signature_is_that_of_the_top_level_without_out(case):
    def parameters(module):
        found = inspect.signature(getattr(module, case.name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in found]

    assert parameters(rkt) == [p for p in parameters(roikernels) if p[0] != "out"]


@for_cases()
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("channel_axis", [1, -1])
def test_values_types_and_memory_order(case, dtype, channels_last, channel_axis):
    named_type(dtype)
    tensors = case.tensors(getattr(torch, dtype), "cpu", channels_last, channel_axis)
    want = case.top_level(**tensors, channel_axis=channel_axis)
    grad = upstream(to_tensor(first(want)))
    gradients = case.top_level(
        "_backward", grad_output=grad, **tensors, channel_axis=channel_axis, wrt=case.differentiable
    )
    got = results_and_gradients(case, tensors, channel_axis=channel_axis)
    assert_identical(got, [to_tensor(array) for array in leaves([want, gradients])])


@for_cases()
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bool])
def test_integer_features_and_meta_tensors(case, dtype):
    tensors = case.tensors(torch.float32)
    maps = [(level.abs() * 2).to(dtype) for level in leaves(tensors["x"])]
    tensors["x"] = maps if len(maps) > 1 else maps[0]
    got = leaves(case(**tensors))
    assert_identical(got, [to_tensor(array) for array in leaves(case.top_level(**tensors))])
    meta = leaves(case(**torch.utils._pytree.tree_map(lambda t: t.to("meta"), tensors)))
    assert [(t.shape, t.dtype) for t in meta] == [(t.shape, t.dtype) for t in got]


@for_cases(lambda case: case.boxes)
def test_no_boxes_give_zero_gradients(case):
    tensors = {name: t if name == "x" else t[:0] for name, t in case.tensors().items()}
    found = results_and_gradients(case, tensors)
    assert len(found[0]) == 0
    assert not any(tensor.any() for tensor in found)


@for_cases(lambda case: not case.boxes)
def test_no_images(case):
    x = case.tensors()["x"][:0]
    assert results_and_gradients(case, {"x": x})[-1].shape == x.shape


def box_forms(rois):
    bare, image = rois[:, 1:], rois[:, 0]
    return {
        "image_index": {"boxes": bare, "image_index": image},
        "listed image_index": {"boxes": bare, "image_index": [0, 1, 1]},
        "boxes_per_image": {"boxes": bare, "boxes_per_image": torch.tensor([1, 2])},
        "NumPy boxes_per_image": {"boxes": bare, "boxes_per_image": np.array([1, 2], np.uint8)},
        "per image": {"boxes": [bare[:1], bare[1:]]},
        "rows": {"boxes": list(rois)},
    }


@pytest.mark.parametrize("form", box_forms(ROIS))
def test_every_form_of_boxes_has_the_same_gradient(form):
    rois = ROIS[[1, 0, 2]].requires_grad_()
    outputs = rkt.prroi_pool(X, rois, 2), rkt.prroi_pool(X, output_size=2, **box_forms(rois)[form])
    assert_identical(*outputs)
    assert_identical(*[torch.autograd.grad(out, rois, upstream(out)) for out in outputs])


def test_boxes_that_are_not_tensors():
    want = rkt.roi_align(X, ROIS, 2)
    for boxes in UPRIGHT, np.array(UPRIGHT), np.array(UPRIGHT[::-1], ">f4")[::-1]:
        assert_identical(rkt.roi_align(X, boxes, 2), want)
    mine = ROIS[::2, 1:].clone().requires_grad_()
    pooled = rkt.roi_align(X, [[], mine], 2)
    assert_identical(pooled, want[::2].contiguous())
    assert torch.autograd.grad(pooled.sum(), mine)[0].any()
    assert rkt.roi_align(X, [], 2).shape == (0, 2, 2, 2)


def test_quads_as_corners():
    quads = BY_NAME["roi_perspective_transform"].tensors()["boxes"][:2, 1:]
    corners = quads.reshape(2, 4, 2)
    want = rkt.roi_perspective_transform(X[:1], quads, 3)
    assert type(want) is roikernels.Rectified
    for boxes in corners, list(corners), [corners], corners.tolist():
        assert_identical(rkt.roi_perspective_transform(X[:1], boxes, 3), want)


@pytest.mark.parametrize("first", [torch.channels_last, torch.contiguous_format])
def test_a_pyramids_gradients_have_the_memory_order_of_its_first_map(first):
    other = torch.contiguous_format if first == torch.channels_last else torch.channels_last
    maps = [X.clone(memory_format=order).requires_grad_() for order in (first, other)]
    pooled = rkt.multiscale_roi_align(maps, ROIS, 2, spatial_scales=[1, 1], levels=[0, 1, 1])
    for result in pooled, *torch.autograd.grad(pooled.sum(), maps):
        assert result.is_contiguous(memory_format=first)


def test_views_of_every_kind():
    negated = torch.complex(X, X).conj().imag
    assert negated.is_neg()
    for view in negated, X[:, :, 1:, ::2], X[:1].expand(2, -1, -1, -1), X.transpose(2, 3):
        assert torch.equal(rkt.roi_align(view, ROIS, 2), rkt.roi_align(view.clone(), ROIS, 2))


def test_inputs_stay_resizable():
    x = X.clone()
    rkt.max_pool(x, 2)
    assert x.untyped_storage().resizable()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_result_can_be_changed_in_place(dtype):
    named_type(dtype)
    x = X.to(getattr(torch, dtype), copy=True).requires_grad_()
    rkt.max_pool(x, 1).mul_(3).sum().backward()
    assert (x.grad == 3).all()


NAN = torch.tensor([[0, 1, 1, 2, 2], [0, torch.nan, 1, 2, 2]])
BAD_CALLS = [
    lambda m: m.roi_align(X[0], ROIS, 2),
    lambda m: m.roi_align(X, ROIS[0], 2),
    lambda m: m.roi_align(X, [1, 2, 3, 4], 2),
    lambda m: m.roi_align(X, ROIS[:, :3], 2),
    lambda m: m.roi_align(X, ROIS[:, 1:], 2),
    lambda m: m.roi_align(X, [ROIS[:, 1:]], 2),
    lambda m: m.roi_align(X, [[0, 1, 2, 3, 4], [0, 1]], 2),
    lambda m: m.roi_align(X, NAN, 2),
    lambda m: m.roi_align(X[:1], ROIS, 2),
    lambda m: m.roi_align(X, ROIS, 2, image_index=[0, 0, 0]),
    lambda m: m.roi_align(X, ROIS[:, 1:], 2, boxes_per_image=[1, 1]),
    lambda m: m.roi_align(X, ROIS, 2.5),
    lambda m: m.roi_align(X, ROIS, (1, 2, 3)),
    lambda m: m.roi_align(X, ROIS, 2, spatial_scale=0),
    lambda m: m.roi_align(X, ROIS, 2, aligned="yes"),
    lambda m: m.roi_align(X, ROIS, 2, channel_axis=2),
    lambda m: m.psroi_pool(X, ROIS, 2),
    lambda m: m.psroi_pool(X, ROIS, 1, convention="caffe"),
    lambda m: m.deformable_psroi_pool(X, ROIS, torch.zeros(2, 2, 1, 1), 1),
    lambda m: m.multiscale_roi_align(X, ROIS, 2, spatial_scales=[1]),
    lambda m: m.multiscale_roi_align([], ROIS, 2, spatial_scales=[]),
    lambda m: m.multiscale_roi_align([X, X.double()], ROIS, 2, spatial_scales=[1, 1]),
    lambda m: m.multiscale_roi_align([X, X], ROIS, 2, spatial_scales=[1, 1], levels=[0, 1, 2]),
    lambda m: m.max_pool(X[0, 0], 2),
    lambda m: m.max_pool(X, 9),
    lambda m: m.max_pool(X, 10**30),
    lambda m: m.max_pool(X, 2, padding="full"),
    lambda m: m.max_pool(X, 2, return_indices=None),
    lambda m: m.avg_pool(X, 2, padding=2),
    lambda m: m.adaptive_avg_pool(X, (None, 2)),
    lambda m: m.adaptive_avg_pool(X, 10**6),
]


@pytest.mark.parametrize("call", BAD_CALLS)
def test_errors_are_those_of_the_top_level(call):
    with pytest.raises((TypeError, ValueError)) as want:
        call(roikernels)
    with pytest.raises(want.type) as got:
        call(rkt)
    assert str(got.value) == str(want.value)


@pytest.mark.parametrize(
    "x", [X.numpy(), X.to_sparse(), X.to(torch.complex64), X.to(torch.float8_e5m2)]
)
def test_features_that_are_not_plain_real_tensors(x):
    with pytest.raises(TypeError, match=r"^x must be"):
        rkt.roi_align(x, ROIS, 2)


def test_a_warning_comes_once_and_names_the_callers_line():
    x = X.clone().requires_grad_()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pooled = rkt.RoIAlign(2)(x, [[0, 4, 1, 2, 3]])
        (grad,) = torch.autograd.grad(pooled.square().sum(), x, create_graph=True)
        grad.sum().backward()
    assert [(w.category, w.filename) for w in caught] == [(roikernels.BoxWarning, __file__)]
