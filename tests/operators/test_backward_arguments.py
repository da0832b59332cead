"""What only backward takes: `wrt`, a shape in place of `x`, saved indices and `grad_output`."""

import numpy as np
import pytest

import roikernels

from .arrays import LAYOUTS, assert_close, assert_same_bits, channels_to_end, each, leaves
from .calls import BOX_GRADIENTS, MAXIMA
from .examples import OPERATORS, example, for_each

TWO_GRADIENTS = [*BOX_GRADIENTS, "deformable_psroi_pool"]
LINEAR = [name for name in OPERATORS if name not in MAXIMA]
INDEXED = ["max_pool", "max_pool-dilated", "adaptive_max_pool", "adaptive_max_pool-global"]


@for_each(TWO_GRADIENTS)
def test_wrt_sets_which_gradients_come_and_their_order(backend, name):
    call = example(name)
    grad_output, other = call.upstream(), call.wrt[1]
    want = dict(zip(call.wrt, call.expected_gradients(grad_output), strict=True))
    for wrt in (other, "x"), ("x",), (other,):
        got = call.backward(backend, grad_output, wrt=wrt)
        assert type(got) is tuple
        assert_close(got, [want[key] for key in wrt])
    assert_close(call.backward(backend, grad_output, wrt=other), want[other])
    assert_close(call.backward(backend, grad_output), want["x"])


@for_each([*OPERATORS, "deformable_psroi_pool-rigid"])
def test_a_gradient_that_does_not_exist_is_refused(backend, name):
    call = example(name)
    grad_output = call.upstream()
    for missing in sorted({"boxes", "offsets", "features"} - set(call.wrt)):
        for wrt in missing, ("x", missing):
            with pytest.raises(ValueError, match=missing):
                call.backward(backend, grad_output, wrt=wrt)


@for_each(LINEAR)
def test_a_shape_stands_in_for_x(backend, name):
    call = example(name)
    grad_output = call.upstream()
    want = call.expected_gradients(grad_output)[0]
    for layout, dtype in ("dense", np.float64), ("innermost", np.float32):
        upstream = LAYOUTS[layout](grad_output.astype(dtype))
        got = call.map_x(np.shape).backward(backend, upstream)
        assert_close(got, want, tolerance=1e-4)
        for gradient in leaves(got):
            assert gradient.dtype == dtype
            assert (channels_to_end(gradient) if layout != "dense" else gradient).flags.c_contiguous

    last = call.map_x(channels_to_end).map_x(np.shape)
    got = last.backward(backend, channels_to_end(grad_output), channel_axis=-1)
    assert_close(got, each(channels_to_end, want))


@for_each([*TWO_GRADIENTS, *MAXIMA])
def test_a_shape_is_refused_where_values_are_needed(backend, name):
    call = example(name)
    with pytest.raises((ValueError, TypeError), match=r"(?s)\bx\b.*shape|shape.*\bx\b"):
        call.map_x(np.shape).backward(backend, call.upstream(), wrt=call.wrt[-1])


def test_double_backward_takes_a_shape(backend):
    call = example("avg_pool-inclusive")
    got = backend.call(roikernels.avg_pool_double_backward, call.x, call.x.shape, **call.arguments)
    assert_close(got, call.expected())


@pytest.mark.parametrize("layout", ["dense", "innermost"])
@for_each(INDEXED)
def test_saved_indices_replace_the_search(backend, name, layout):
    call = example(name).map_x(np.round).map_x(LAYOUTS[layout])
    output, indices = call.forward(backend, return_indices=True)
    assert indices.dtype == np.int64
    assert_close([output, indices], call.expected(return_indices=True), tolerance=0)

    grad_output = call.upstream()
    (want,) = call.expected_gradients(grad_output)
    for stand_in in call.x.shape, -call.x:
        assert_close(call.but(x=stand_in).backward(backend, grad_output, indices=indices), want)
    for saved in indices.astype(np.int32), LAYOUTS["sliced"](indices), indices.copy():
        assert_close(call.backward(backend, grad_output, indices=saved), want)


@for_each(["roi_align", "psroi_pool", "roi_perspective_transform", "max_pool", "avg_pool"])
def test_grad_output_may_be_any_real_type(backend, name):
    call = example(name)
    whole = abs(call.upstream()).round()
    want = call.expected_gradients(whole)
    for dtype in "float64", "float16", "int64", "uint8", "bool":
        call.check_gradients(call.backward(backend, whole.astype(dtype), wrt=call.wrt), want)


@for_each(OPERATORS)
def test_backward_keeps_no_state_from_forward(backend, name):
    call = example(name)
    grad_output = call.upstream()
    first = call.backward(backend, grad_output, wrt=call.wrt)
    example(name, images=3, count=5).map_x(np.negative).forward(backend)
    assert_same_bits(call.backward(backend, grad_output, wrt=call.wrt), first)


@pytest.mark.parametrize("keyword", ["out", "return_indices"])
def test_backward_has_no_forward_only_keywords(keyword):
    x = np.ones((1, 1, 2, 2), np.float32)
    with pytest.raises(TypeError, match=keyword):
        roikernels.max_pool_backward(x, x, 1, **{keyword: None})
