"""`out` receives the whole result, and an `out` that cannot is refused."""

import numpy as np
import pytest

import roikernels

from .arrays import LAYOUTS, assert_close, channels_to_end, leaves
from .calls import output_of
from .examples import ENGINES, OPERATORS, example, for_each


def call_with_out(backend, call, out, **extra):
    """Make the call on arrays that are placed already, so that their identity survives."""
    x = [backend.place(level) for level in leaves(call.x)]
    arguments = call.arguments | extra
    if "offsets" in arguments:
        arguments["offsets"] = backend.place(arguments["offsets"])
    function = getattr(roikernels, call.name)
    return function(x if isinstance(call.x, list) else x[0], **arguments, out=out)


@for_each(OPERATORS)
def test_out_is_filled_and_returned(backend, name):
    call = example(name)
    want = output_of(call.expected())
    for x_layout in "dense", "innermost":
        for out_layout in "dense", "innermost", "offset", "offset-innermost":
            out = backend.place(LAYOUTS[out_layout](np.full(want.shape, np.nan, np.float32)))
            result = call_with_out(backend, call.map_x(LAYOUTS[x_layout]), out)
            assert output_of(result) is out
            assert_close(backend.fetch(out), want, ignore=call.undecided())


@for_each(ENGINES)
def test_out_with_channels_as_the_last_axis(backend, name):
    call = example(name)
    want = output_of(call.expected())
    out = backend.place(np.full(channels_to_end(want).shape, np.nan, np.float32))
    call_with_out(backend, call.map_x(channels_to_end), out, channel_axis=-1)
    assert_close(np.moveaxis(backend.fetch(out), -1, 1), want, ignore=call.undecided())


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
@for_each(["max_pool", "roi_align"])
def test_out_of_other_types(backend, name, dtype):
    call = example(name, dtype)
    out = backend.place(np.full_like(call.forward(backend), 99))
    assert call_with_out(backend, call, out) is out
    assert_close(backend.fetch(out), call.expected())


def test_out_with_indices(backend):
    call = example("max_pool")
    want = call.expected(return_indices=True)
    out = backend.place(LAYOUTS["innermost"](np.zeros(want[0].shape, np.float32)))
    output, indices = call_with_out(backend, call, out, return_indices=True)
    assert output is out
    assert_close([backend.fetch(out), backend.fetch(indices)], want)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda out: out[..., :-1].copy(), "shape"),
        (lambda out: out[None], "shape"),
        (lambda out: out.astype(np.float64), "float64"),
        (LAYOUTS["sliced"], "dense"),
        (LAYOUTS["reversed"], "dense"),
    ],
)
@for_each(OPERATORS)
def test_an_unfit_out_is_refused_and_left_alone(backend, name, spoil, message):
    call = example(name)
    out = backend.place(spoil(np.full_like(call.upstream(), 5)))
    with pytest.raises((ValueError, TypeError), match=rf"(?s)\bout\b.*{message}"):
        call_with_out(backend, call, out)
    assert (backend.fetch(out) == 5).all()


@pytest.mark.parametrize(
    "spoil", [LAYOUTS["read-only"], np.ndarray.tolist, lambda a: a.astype(">f4")]
)
def test_an_out_that_cannot_be_written_is_refused(spoil):
    x = np.ones((1, 1, 2, 2), np.float32)
    with pytest.raises((ValueError, TypeError), match=r"\bout\b"):
        roikernels.avg_pool(x, 1, out=spoil(x.copy()))


def test_out_may_touch_x_but_not_overlap_it(backend):
    memory = backend.place(np.arange(32, dtype=np.float32))
    x = memory[:16].reshape(1, 1, 4, 4)
    for start in 0, 15:
        with pytest.raises(ValueError, match=r"(?s)\bout\b.*overlap"):
            roikernels.max_pool(x, 1, out=memory[start : start + 16].reshape(x.shape))
    roikernels.max_pool(x, 1, out=memory[16:].reshape(x.shape))
    assert backend.fetch(memory).tolist() == [*range(16), *range(16)]


def test_out_may_not_overlap_the_other_inputs(backend):
    x, memory = backend.place(np.ones((1, 4, 4, 4), np.float32)), backend.place(np.ones(4, "f4"))
    out, box = memory.reshape(1, 4, 1, 1), [[0, 0, 2, 2]]
    overlap = pytest.raises(ValueError, match=r"(?s)\bout\b.*overlap")
    with overlap:
        roikernels.roi_align(x, memory.reshape(1, 4), 1, out=out)
    with overlap:
        roikernels.deformable_psroi_pool(x, box, memory.reshape(1, 4, 1, 1), 1, out=out)
    with overlap:
        roikernels.multiscale_roi_align([x, out], box, 1, spatial_scales=[1, 0.25], out=out)
