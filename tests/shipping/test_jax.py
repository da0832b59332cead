"""`roikernels.jax`, on the CPU."""

import inspect

import numpy as np
import pytest

import roikernels
from tests.operators.arrays import assert_close, assert_same_bits, channels_to_end
from tests.operators.calls import output_of
from tests.operators.examples import OPERATORS, ROI_OPERATORS, example, for_each
from tests.operators.processes import run_on_stubbed_driver

jax, rkj = pytest.importorskip("jax"), pytest.importorskip("roikernels.jax")
leaves = jax.tree.leaves


@pytest.fixture(autouse=True)
def _on_numpy_in_every_thread(monkeypatch):
    monkeypatch.setenv("ROIKERNELS_CPU_BACKEND", "numpy")


def split(call):
    """The function of a call's arrays, and those by name."""
    arrays = {"x": call.x} | {n: v for n, v in call.arguments.items() if isinstance(v, np.ndarray)}
    return (lambda given: getattr(rkj, call.name)(**call.arguments | given)), arrays


def gradients(call, grad_output):
    function, arrays = split(call)

    def loss(wanted):
        return (output_of(function(arrays | wanted)) * grad_output).sum()

    found = jax.jit(jax.grad(loss))({name: arrays[name] for name in call.wrt})
    return jax.tree.map(np.asarray, tuple(found[name] for name in call.wrt))


def check_results(got, want):
    assert isinstance(got, roikernels.Rectified) == isinstance(want, roikernels.Rectified)
    for a, b in zip(leaves(got), leaves(want), strict=True):
        assert a.dtype == jax.dtypes.canonicalize_dtype(b.dtype)
        np.testing.assert_array_equal(a, b.astype(a.dtype), strict=True)


def top_level(call, **extra):
    return getattr(roikernels, call.name)(call.x, **call.arguments | extra)


@for_each(OPERATORS)
def test_jit_grad_and_vmap(name):
    call = example(name)
    (function, arrays), grad_output = split(call), call.upstream()
    check_results(jax.jit(function)(arrays), top_level(call))
    call.check_gradients(gradients(call, grad_output), call.expected_gradients(grad_output))

    others = call.map_x(np.negative)
    both = jax.tree.map(lambda *pair: np.stack(pair), arrays, split(others)[1])
    check_results(jax.tree.map(lambda a: a[1], jax.vmap(function)(both)), top_level(others))


def test_every_option_reaches_the_backward():
    call = example("roi_align_rotated", sampling_ratio=1, aligned=False, clockwise=True)
    grad_output = call.upstream()
    call.check_gradients(gradients(call, grad_output), call.expected_gradients(grad_output))


@for_each(OPERATORS)
def test_signatures(name):
    twin = list(inspect.signature(getattr(roikernels, name)).parameters.values())
    assert list(inspect.signature(getattr(rkj, name)).parameters.values()) == twin[:-1]


@pytest.mark.slow
@for_each(ROI_OPERATORS)
def test_padding(name):
    call, rows = example(name), np.array([0, 2, 3, 7])
    boxes = np.full_like(call.boxes, np.nan)
    boxes[:, 0], boxes[rows] = -1, call.boxes[rows]
    padded, real, grad_output = call.but(boxes=boxes), call.only_boxes(rows), call.upstream()
    for form in padded, padded.but(boxes=boxes[:, 1:], image_index=boxes[:, 0].astype(np.int32)):
        function, arrays = split(form)
        for got, want in zip(leaves(function(arrays)), leaves(top_level(real)), strict=True):
            assert not np.delete(np.asarray(got), rows, 0).any()
            np.testing.assert_allclose(got[rows], want, 1e-5, 1e-6)
    (grad_x, *others), wanted = (
        gradients(padded, grad_output),
        real.expected_gradients(grad_output[rows]),
    )
    assert_close(grad_x, wanted[0])
    for got, want in zip(others, wanted[1:], strict=True):
        assert not np.delete(got, rows, 0).any()
        assert_close(got[rows], want)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "uint8", "int32"])
@for_each(["roi_align", "max_pool"])
def test_types_with_channels_as_the_last_axis(name, dtype):
    call = example(name, dtype).map_x(channels_to_end).but(channel_axis=-1)
    function, arrays = split(call.but(return_indices=True) if name == "max_pool" else call)
    check_results(
        function(arrays), top_level(call, **{"return_indices": True} if name == "max_pool" else {})
    )


def test_float64():
    call = example("prroi_pool", "float64")
    with jax.enable_x64():
        assert_same_bits(np.asarray(rkj.prroi_pool(call.x, **call.arguments)), top_level(call))


def test_listed_boxes_and_their_gradients():
    call = example("roi_align")
    x, sets = call.x, [call.boxes[:4, 1:], call.boxes[4:, 1:]]
    check_results(
        rkj.roi_align(x, call.boxes.tolist(), [2, 3]), roikernels.roi_align(x, call.boxes, (2, 3))
    )
    got = jax.grad(lambda sets: rkj.roi_align(x, sets, 2).sum())(sets)
    want = roikernels.roi_align_backward(np.ones((9, 4, 2, 2), "f"), x, sets, 2, wrt="boxes")
    check_results(got, want)


def test_no_boxes():
    call = example("roi_align").only_boxes(slice(0))
    assert rkj.roi_align(call.x, **call.arguments).shape == (0, 4, 2, 3)
    assert not any(gradient.any() for gradient in gradients(call, 1.0))


def test_mistakes():
    call = example("roi_pool")
    x, boxes = call.x, call.boxes
    with pytest.raises(ValueError, match="which of the 2 images"):
        jax.jit(lambda x: rkj.roi_pool(x, boxes[:, 1:], 2))(x)
    rkj.roi_pool(x, boxes, 1)
    with pytest.raises(TypeError, match="output_size"):
        rkj.roi_pool(x, boxes, True)
    with pytest.raises(NotImplementedError, match="stop_gradient"):
        jax.grad(lambda boxes: rkj.roi_pool(x, boxes, 2).sum())(boxes)
    with pytest.raises(Exception, match="row 0: the image index"):
        rkj.roi_pool(x, boxes + 7, 2).block_until_ready()


@pytest.mark.parametrize("name", ["x", "boxes"])
def test_a_tracer_in_a_top_level_function_points_here(name):
    call = example("roi_align")
    with pytest.raises(TypeError, match=rf"{name} is being traced.*roikernels\.jax"):
        jax.jit(lambda a: top_level(call.but(**{name: a})))(split(call)[1][name])


@pytest.mark.slow
def test_buffers_on_a_gpu():
    assert "2 passed" in run_on_stubbed_driver("tests/shipping/stubbed_checks.py")


def test_a_tracer_in_a_list_points_here_too():
    with pytest.raises(TypeError, match=r"is being traced.*roikernels\.jax"):
        jax.jit(lambda left: roikernels.roi_align(np.ones((1, 1, 8, 8)), [[left, 1, 5, 5]], 2))(1.0)
