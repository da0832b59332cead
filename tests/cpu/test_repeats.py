"""A small call that recurs skips its checks and its planning, and must act as a fresh one."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import roikernels as rk
from roikernels._numba import threads
from roikernels._ops import roi_forward
from roikernels._ops.replay import forget_calls
from tests.operators.arrays import LAYOUTS, assert_same_bits, both_orders, channels_to_end, leaves
from tests.operators.examples import OPERATORS, example, for_each

pytestmark = pytest.mark.parametrize("backend", ["numba"], indirect=True)
ALIGN = example("roi_align")


def variations(call, count=24):
    """The same shapes with other values, and boxes that grow, shrink and change images."""
    rng = np.random.default_rng(0)
    for step in range(count):
        varied = call.map_x(lambda x, step=step: np.add(x, step, out=np.empty_like(x)))
        if "boxes" in call.arguments:
            boxes = rng.permutation(call.boxes)
            boxes[:, 1:] *= np.float32(rng.choice([0.02, 0.1] if step < 6 else [0.1, 0.5, 1]))
            varied = varied.but(boxes=boxes)
        yield varied


def check_against_fresh_calls(backend, calls):
    repeated = [call.forward(backend) for call in calls]
    for call, got in zip(calls, repeated, strict=True):
        forget_calls()
        want = call.forward(backend)
        assert_same_bits(got, want)
        assert [a.strides for a in leaves(got)] == [a.strides for a in leaves(want)]


@pytest.fixture
def planned(monkeypatch):
    """Gains an item for each RoI call that is planned afresh."""
    calls, plan = [], roi_forward.RoiCall
    monkeypatch.setattr(roi_forward, "RoiCall", lambda *given: calls.append(0) or plan(*given))
    forget_calls()
    return calls


@both_orders
@pytest.mark.parametrize("channels", [4, 9])
@for_each(OPERATORS)
def test_other_values(backend, name, channels, layout):
    call = example(name, channels=channels, size=(40, 45)).map_x(LAYOUTS[layout])
    check_against_fresh_calls(backend, list(variations(call)))


@both_orders
@pytest.mark.parametrize("channel_axis", [1, -1])
@for_each(["max_pool", "avg_pool"])
def test_window_gradients(backend, name, channel_axis, layout):
    rng, results = np.random.default_rng(0), []
    for forget in lambda: None, forget_calls:
        for x in map(LAYOUTS[layout], np.random.default_rng(1).random((3, 2, 5, 8, 9), np.float32)):
            forget()
            x, options = (
                x if channel_axis == 1 else channels_to_end(x),
                {"channel_axis": channel_axis},
            )
            grad = getattr(rk, name)(x, 3, 2, **options)
            if name == "max_pool":
                options["indices"] = rk.max_pool(x, 3, 2, return_indices=True, **options)[1]
            backward = partial(getattr(rk, f"{name}_backward"), grad, x, 3, 2, **options)
            results.append(backward())
            assert backward(wrt=("x",))[0].strides == results[-1].strides
    assert_same_bits(results[:3], results[3:])
    if name == "max_pool":
        options["indices"][...] = rng.integers(72, 99, grad.shape)
        with pytest.raises(ValueError, match="indices must be flat"):
            backward()


@pytest.mark.parametrize("layout", ["dense", "innermost"])
def test_few_half_precision_maxima_are_summed_before_they_are_rounded(backend, layout):
    x = LAYOUTS[layout](np.zeros((2, 3, 15, 15), np.float16))
    x[..., 7, 7] = 1  # in all four windows
    grad = np.resize(np.float16([2048, 1, 1, 0]), (2, 3, 2, 2))
    assert_same_bits(rk.adaptive_max_pool_backward(grad, x, 2), 2050 * x)


@pytest.mark.quick
@for_each(["roi_align", "max_pool"])
def test_channels_as_the_last_axis(backend, name):
    call = example(name).map_x(channels_to_end).but(channel_axis=-1)
    check_against_fresh_calls(backend, list(variations(call)))


@pytest.mark.parametrize("form", [np.ndarray.tolist, lambda b: [b[:4, 1:], b[4:, 1:]]])
def test_listed_boxes(backend, planned, form):
    calls = [call.but(boxes=form(call.boxes)) for call in variations(ALIGN)]
    check_against_fresh_calls(backend, calls)
    assert len(planned) < 2 * len(calls) - 10


def test_a_view_of_a_picture(backend):
    calls = [call.map_x(lambda x: x[::-1, ::-1, 1:]) for call in variations(ALIGN)]
    check_against_fresh_calls(backend, calls)


@pytest.mark.quick
def test_bad_boxes_are_still_reported(backend, planned):
    for _ in range(6):
        want = ALIGN.forward(backend)
    assert len(planned) == 3
    for column, value in (0, 2), (0, 0.5), (2, np.nan), (3, 1e30):
        boxes = ALIGN.boxes.copy()
        boxes[3, column] = value
        with pytest.raises(ValueError, match="row 3"):
            ALIGN.forward(backend, boxes=boxes)
    with pytest.warns(rk.BoxWarning, match="x2 < x1"):
        ALIGN.forward(backend, boxes=ALIGN.boxes[:, [0, 3, 2, 1, 4]])
    assert_same_bits(ALIGN.forward(backend), want)


@pytest.mark.parametrize("bad", [(2, True), (2.0, 2), True, 2.0])
def test_an_equal_option_of_another_type_is_still_refused(backend, bad):
    for good in [(2, 1), (2, 2), 1, 2] * 3:
        rk.max_pool(ALIGN.x, good)
    with pytest.raises(TypeError, match="kernel_size"):
        rk.max_pool(ALIGN.x, bad)


@pytest.mark.parametrize("size", [3, 200], ids=["inline", "threaded"])
@for_each(["roi_align", "roi_perspective_transform", "roi_pool"])
def test_no_array_of_the_callers_is_kept(backend, name, size):
    call, watched = example(name, output_size=size, count=3), []
    for _ in range(5):
        x, boxes = call.x.copy(), call.boxes.copy()
        results = leaves(call.but(x=x, boxes=boxes).forward(backend))
        watched += map(weakref.ref, [x, boxes, *results])
    del x, boxes, results
    threads._close_pool()  # a task that came too late may still be queued
    assert not [array for array in watched if array() is not None]


def test_threads_that_repeat_one_call(backend):
    calls = list(variations(example("roi_perspective_transform", output_size=40), 200))

    def forward(call):
        with backend.activate():
            return call.forward(backend)

    with ThreadPoolExecutor(4) as callers:
        assert_same_bits(list(callers.map(forward, calls)), list(map(forward, calls)))


def test_a_tape_that_is_played_at_once_spoils_no_result(backend, monkeypatch):
    calls, repeater = list(variations(example("roi_perspective_transform"))), roi_forward._repeater

    def as_another_thread(*given):
        repeat = repeater(*given)
        repeat(calls[0].x, [calls[0].boxes])
        return repeat

    forget_calls()
    monkeypatch.setattr(roi_forward, "_repeater", as_another_thread)
    check_against_fresh_calls(backend, calls)


def test_another_form_of_the_same_shape_is_still_refused(backend):
    for _ in range(6):
        rk.roi_align(ALIGN.x[:1], [[0, 1, 1, 9, 9]], 7)
    with pytest.raises(ValueError, match="in one way"):
        rk.roi_align(ALIGN.x[:1], [np.array([[0, 1, 1, 9, 9]])], 7)
