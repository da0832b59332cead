"""A GPU call that is played back gives what a call that is planned afresh does."""

import warnings
from unittest.mock import patch

import numpy as np
import pytest

import roikernels as rk
from roikernels._ops.call import Call
from roikernels._ops.replay import history_of
from tests.operators.arrays import LAYOUTS, assert_same_bits, each, leaves
from tests.operators.calls import on_gpu
from tests.operators.examples import OPERATORS, example, for_each

pytestmark = on_gpu


@pytest.fixture(autouse=True)
def _no_history():
    history_of.cache_clear()


def run(backend, function, *arguments, **options):
    """Call with every array on the GPU."""
    placed = {name: backend.place_boxes(value) for name, value in options.items()}
    return backend.fetch(function(*backend.place_boxes(arguments), **placed))


def both_ways(backend, call, grad):
    forward, backward = getattr(rk, call.name), getattr(rk, f"{call.name}_backward")
    return [
        run(backend, forward, call.x, **call.arguments),
        run(backend, backward, grad, call.x, **call.arguments, wrt=call.wrt),
    ]


def without_planning():
    return patch.object(Call, "__init__", side_effect=AssertionError("planned afresh"))


@pytest.mark.parametrize("layout", ["dense", "innermost", "reversed"])
@for_each(OPERATORS)
def test_other_values_at_other_addresses(backend, name, layout):
    call = example(name)
    other = call.map_x(lambda x: LAYOUTS[layout](x[::-1] * 2))
    if "boxes" in call.arguments:
        other = other.but(boxes=call.boxes[::-1].copy())
    call, grad = call.map_x(LAYOUTS[layout]), call.upstream()
    want = both_ways(backend, other, -grad)
    both_ways(backend, call, grad)
    with without_planning():
        got = both_ways(backend, other, -grad)
    assert_same_bits(got, want)
    assert [type(item) for item in got] == [type(item) for item in want]
    assert [a.strides for a in leaves(got)] == [a.strides for a in leaves(want)]


def test_another_alignment_is_planned_afresh(backend):
    call = example("roi_align").map_x(LAYOUTS["innermost"])
    grad = call.upstream()
    for _ in range(3):
        both_ways(backend, call, grad)
    shifted = call.map_x(LAYOUTS["offset-innermost"])
    call.check_result(both_ways(backend, shifted, grad)[0], call.expected(), False)


def test_one_array_in_two_roles_does_not_tie_them(backend):
    x, grad = np.random.default_rng(0).random((2, 1, 4, 5, 5), np.float32)
    want = run(backend, rk.max_pool_backward, grad, x, 3, 1, 1)
    same = backend.place_boxes(x)
    rk.max_pool_backward(same, same, 3, 1, 1)
    with without_planning():
        assert_same_bits(run(backend, rk.max_pool_backward, grad, x, 3, 1, 1), want)


@pytest.mark.parametrize("size", [2.0, (2, 2.0), True])
def test_an_equal_option_of_a_wrong_type_is_refused_every_time(backend, size):
    x = np.ones((1, 1, 4, 4), np.float32)
    for _ in range(3):
        run(backend, rk.adaptive_avg_pool, x, each(int, size))
    for _ in range(3):
        with pytest.raises(TypeError, match="output_size"):
            run(backend, rk.adaptive_avg_pool, x, size)


def test_host_boxes_are_checked_and_warned_of_once_a_call(backend):
    x = np.ones((1, 1, 8, 8), np.float32)
    for _ in range(4):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run(backend, rk.roi_align, x, [[5, 5, 1, 1]], 2)
        assert len(caught) == 1


def test_calls_that_cannot_be_recorded_keep_working(backend):
    call = example("prroi_pool", count=4)
    grad, boxes = call.upstream(), call.boxes[:, 1:]
    for regions in {"boxes": [boxes[:1], boxes[1:]]}, {"boxes": boxes, "boxes_per_image": [1, 3]}:
        options = call.arguments | regions | {"wrt": "boxes"}
        first, *later = [
            run(backend, rk.prroi_pool_backward, grad, call.x, **options) for _ in range(3)
        ]
        assert_same_bits(later, [first, first])
