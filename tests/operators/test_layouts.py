"""Axis orders, strides and byte orders of the inputs, and the memory order of results."""

import numpy as np
import pytest

from .arrays import (
    LAYOUTS,
    assert_close,
    channels_innermost,
    channels_to_end,
    each,
    leaves,
)
from .calls import on_cpu, output_of
from .examples import ENGINES, OPERATORS, WINDOW_OPERATORS, example, for_each


def assert_order(arrays, innermost):
    for array in leaves(arrays):
        assert (channels_to_end(array) if innermost else array).flags.c_contiguous


@pytest.mark.parametrize("layout", ["dense", "innermost"])
@for_each(OPERATORS)
def test_channels_as_the_last_axis(backend, name, layout):
    call = example(name)
    grad_output = call.upstream()
    last = call.map_x(LAYOUTS[layout]).map_x(channels_to_end).but(channel_axis=-1)
    result, (grad_x, *others) = last.results(backend, channels_to_end(grad_output))
    want, (want_x, *want_others) = call.expected(), call.expected_gradients(grad_output)

    output, grad_x = (
        np.moveaxis(output_of(result), -1, 1),
        each(lambda g: np.moveaxis(g, -1, 1), grad_x),
    )
    assert_close(output, output_of(want), ignore=call.undecided())
    assert_close([grad_x, *others], [want_x, *want_others])
    assert_order([output, grad_x], layout == "innermost")
    if isinstance(result, tuple):
        assert_close(np.moveaxis(result.mask, -1, 1), want[1], ignore=call.undecided())


@for_each(["max_pool", "adaptive_max_pool"])
def test_indices_follow_the_axis_order(backend, name):
    call = example(name)
    last = call.map_x(lambda x: channels_to_end(x).copy()).but(channel_axis=-1)
    _, indices = last.forward(backend, return_indices=True)
    assert_close(indices, channels_to_end(call.expected(return_indices=True)[1]))
    grad_output = call.upstream()
    got = last.backward(backend, channels_to_end(grad_output), indices=indices)
    assert_close(got, channels_to_end(call.expected_gradients(grad_output)[0]))


@for_each(OPERATORS)
def test_any_strides(backend, name):
    call = example(name)
    grad_output = call.upstream()
    want, want_gradients = call.expected(), call.expected_gradients(grad_output)
    # Each layout of x meets the next one in grad_output and the offsets, so orders get mixed.
    for layout, other in zip(LAYOUTS, np.roll(list(LAYOUTS), -1), strict=True):
        view = call.map_x(LAYOUTS[layout])
        if "offsets" in call.wrt:
            view = view.but(offsets=LAYOUTS[other](call.arguments["offsets"]))
        result, gradients = view.results(backend, LAYOUTS[other](grad_output))
        call.check_result(result, want, call.undecided())
        call.check_gradients(gradients, want_gradients)
        assert_order([output_of(result), gradients[0]], layout.endswith(("innermost", "fortran")))


@pytest.mark.parametrize("axis", [0, 1, 2, 3])
@for_each(ENGINES)
def test_broadcast_x(backend, name, axis):
    call = example(name)
    repeated = np.broadcast_to(call.x.take([0], axis), call.x.shape)
    call.but(x=repeated).check(backend)
    # A stride of zero on the channels, or on a spatial axis, never puts channels innermost.
    assert_order(call.but(x=repeated).output(backend), innermost=False)


@for_each(OPERATORS)
def test_broadcast_grad_output(backend, name):
    """The gradient of a sum comes as one broadcast number."""
    call = example(name)
    ones = np.broadcast_to(np.float32(1), call.upstream().shape)
    call.check_gradients(call.backward(backend, ones, wrt=call.wrt), call.expected_gradients(ones))


@on_cpu
@for_each(OPERATORS)
def test_swapped_bytes(backend, name):
    call = example(name)
    swapped = call.map_x(lambda x: x.astype(x.dtype.newbyteorder()))
    if "offsets" in call.wrt:
        swapped = swapped.but(offsets=call.arguments["offsets"].astype(">f4"))
    swapped.check(backend)
    grad_output = call.upstream()
    gradients = call.backward(backend, grad_output.astype(">f4"), wrt=call.wrt)
    call.check_gradients(gradients, call.expected_gradients(grad_output))


@on_cpu
@for_each(ENGINES)
def test_elements_off_their_alignment(backend, name):
    call = example(name)
    x = np.empty(call.x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(call.x.shape)
    x[...] = call.x
    call.but(x=x).check(backend)


@pytest.mark.parametrize("first_innermost", [False, True])
def test_multiscale_follows_its_first_map(backend, first_innermost):
    call = example("multiscale_roi_align")
    x = [
        channels_innermost(level) if (n == 0) == first_innermost else level
        for n, level in enumerate(call.x)
    ]
    call.but(x=x).check(backend)
    assert_order(call.but(x=x).forward(backend), first_innermost)


def test_a_spatial_axis_of_length_one_has_no_say_in_the_order(backend):
    call = example("roi_align", size=(11, 1), upright=[[0, 0, 1, 1, 9]])
    column = channels_innermost(call.x[..., 0])
    for stride in 0, 4, 4000:
        x = np.lib.stride_tricks.as_strided(column, call.x.shape, (*column.strides, stride))
        output = call.but(x=x).forward(backend)
        assert_close(output, call.expected())
        assert_order(output, innermost=True)


@pytest.mark.parametrize("size", [(17,), (5, 6, 7)])
@for_each(WINDOW_OPERATORS)
def test_order_in_other_ranks(backend, name, size):
    options = {"output_size": 3} if name.startswith("adaptive") else {}
    call = example(name, size=size, **options).map_x(channels_innermost)
    call.check(backend)
    assert_order(call.results(backend, call.upstream()), innermost=True)
