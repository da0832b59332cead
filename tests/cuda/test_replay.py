"""A GPU call that is played back gives what a call that is planned afresh does."""

import math
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest

import roikernels as rk
from roikernels._cuda.replay import forget_calls
from roikernels._inputs.arrays import native
from roikernels._ops.call import Call
from tests.emulator import RUNTIME
from tests.operators.arrays import LAYOUTS, assert_same_bits, each, leaves
from tests.operators.calls import on_gpu
from tests.operators.examples import OPERATORS, example, for_each

pytestmark = on_gpu


@pytest.fixture(autouse=True)
def _no_history():
    forget_calls()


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
    for _ in range(2):
        both_ways(backend, call, grad)
    with without_planning():
        got = both_ways(backend, other, -grad)
    assert_same_bits(got, want)
    assert [type(item) for item in got] == [type(item) for item in want]
    assert [a.strides for a in leaves(got)] == [a.strides for a in leaves(want)]


@pytest.mark.parametrize("in_host_memory", [(), ("boxes",)])
@for_each(OPERATORS)
def test_sizes_that_were_never_seen(backend, name, in_host_memory):
    def results(step):
        call = example(name, size=(13 + 12 * step, 16 + 48 * step), count=9 + step, channels=1)
        grad, x = backend.place_boxes((call.upstream(), call.x))
        options = {
            key: value if key in in_host_memory else backend.place_boxes(value)
            for key, value in call.arguments.items()
        }
        forward, backward = getattr(rk, name), getattr(rk, f"{name}_backward")
        return backend.fetch([forward(x, **options), backward(grad, x, **options, wrt=call.wrt)])

    want = results(2)
    forget_calls()
    results(1), results(3), results(3), results(1)
    with without_planning():
        assert_same_bits(results(2), want)


def test_first_calls_that_overlap_in_time_still_lead_to_a_recording(backend):
    x, barrier, plan = np.ones((1, 1, 4, 4), np.float32), threading.Barrier(2), Call.__init__

    def plan_together(*arguments):
        barrier.wait(timeout=60)
        plan(*arguments)

    with patch.object(Call, "__init__", plan_together), ThreadPoolExecutor(2) as threads:
        first = list(threads.map(lambda _: run(backend, rk.avg_pool, x, 2), range(2)))
    for _ in range(2):
        run(backend, rk.avg_pool, x, 2)
    with without_planning():
        assert_same_bits([run(backend, rk.avg_pool, x, 2)] * 2, first)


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
    for _ in range(2):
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


def test_counts_in_host_memory_keep_working(backend):
    call = example("prroi_pool", count=4)
    options = call.arguments | {"boxes": call.boxes[:, 1:], "boxes_per_image": [1, 3]}
    first, *later = [run(backend, rk.prroi_pool, call.x, **options) for _ in range(3)]
    assert_same_bits(later, [first, first])
    backward = rk.prroi_pool_backward, call.upstream(), call.x
    first, *later = [run(backend, *backward, **options, wrt="boxes") for _ in range(3)]
    assert_same_bits(later, [first, first])


@pytest.mark.parametrize("wrt", ["boxes", ("boxes", "x"), ("x", "boxes")])
def test_the_gradients_of_a_list_of_boxes(backend, wrt):
    call = example("prroi_pool", count=4)
    grad, boxes = call.upstream(), call.boxes[:, 1:]
    options = call.arguments | {"boxes": [boxes[:1], boxes[1:]], "wrt": wrt}
    want = run(backend, rk.prroi_pool_backward, grad, call.x, **options)
    for _ in range(2):
        run(backend, rk.prroi_pool_backward, -grad, call.x, **options)
    with without_planning():
        got = run(backend, rk.prroi_pool_backward, grad, call.x, **options)
    assert_same_bits(got, want)
    assert each(np.shape, got) == each(np.shape, want)


def writable(backend, array):
    is_emulated = backend.name == "emulator"
    return RUNTIME.wrap(array, writable=True) if is_emulated else backend.place(array)


@pytest.mark.parametrize("layout", ["dense", "innermost"])
@for_each(["roi_align", "roi_perspective_transform", "avg_pool"])
def test_each_call_fills_and_returns_its_own_out(backend, name, layout):
    call, function = example(name), getattr(rk, name)
    want = leaves(run(backend, function, call.x, **call.arguments))
    x, options = backend.place_boxes(call.x), dict(call.arguments)
    if "boxes" in options:
        options["boxes"] = backend.place_boxes(call.boxes)
    outs = [writable(backend, LAYOUTS[layout](np.zeros_like(want[0]))) for _ in range(4)]
    results = [function(x, **options, out=out) for out in outs[:3]]
    with without_planning():
        results.append(function(x, **options, out=outs[3]))
    assert len({type(result) for result in results}) == 1
    for result, out in zip(results, outs, strict=True):
        assert (result[0] if isinstance(result, tuple) else result) is native(out)
        assert_same_bits(leaves(backend.fetch(result)), want)


@pytest.mark.parametrize("step", [1, -1])
def test_out_may_touch_an_input_but_never_overlap_it(backend, step):
    values = np.arange(128, dtype=np.float32)
    pool = writable(backend, values.copy())

    def view(start, *shape):
        part = native(pool)[start : start + math.prod(shape)].reshape(1, 1, *shape)
        return part[:, :, ::step] if shape == (4, 4) else part

    def pool_into(start):
        x, out = (writable(backend, a) for a in (view(32, 4, 4), view(start, 2, 4)))
        return backend.fetch(rk.max_pool(x, (2, 1), out=out))

    want = pool_into(64).copy()
    pool_into(64), pool_into(64)
    for start in 28, 32, 44:
        with pytest.raises(ValueError, match="out must not overlap an input"):
            pool_into(start)
    with without_planning():
        assert_same_bits([pool_into(24), pool_into(48)], [want, want])
    assert_same_bits(backend.fetch(pool)[32:48], values[32:48])


@for_each(["multiscale_roi_align", "roi_perspective_transform", "prroi_pool"])
def test_played_results_share_no_allocation(backend, name):
    call = example(name)
    grad = call.upstream()
    for _ in range(3):
        both_ways(backend, call, grad)
    with without_planning(), patch.object(backend, "fetch", lambda results: results):
        results = leaves(both_ways(backend, call, grad))
    if backend.name == "cuda":
        owners = [result.data.mem for result in results]
    else:
        owners = [result if result.base is None else result.base for result in results]
    assert len(set(map(id, owners))) == len(results) > 1


def test_strides_tell_calls_apart(backend):
    x = np.random.default_rng(0).random((2, 4, 6, 6), np.float32)
    for _ in range(3):
        run(backend, rk.max_pool, x, 2)
    turned = x.transpose(0, 1, 3, 2)
    want = run(backend, rk.max_pool, turned.copy(), 2)
    assert_same_bits([run(backend, rk.max_pool, turned, 2) for _ in range(3)], [want] * 3)


def test_ragged_rows_are_named_by_a_replay_too(backend):
    x, row = backend.place_boxes(np.ones((1, 1, 8, 8), np.float32)), np.array([0.0, 1, 1, 4, 4])
    for start in 0, 1, 0, 1, 0, 1:
        rk.roi_align(x, [row[start:]] * 2, 2)
    with pytest.raises(ValueError, match="boxes must have rows of one length"):
        rk.roi_align(x, [row, row[1:]], 2)


def test_tiny_host_boxes_are_refused_at_a_huge_scale(backend):
    x = backend.place_boxes(np.ones((1, 1, 8, 8), np.float32))
    with pytest.raises(ValueError, match="once scaled"):
        rk.roi_align(x, np.float32([[0, 0, 1e-24, 1e-24]]), 2, spatial_scale=1e33)


def test_an_array_of_one_element_is_a_scalar_option_of_a_crop(backend):
    image = backend.place_boxes(np.arange(192, dtype=np.uint8).reshape(8, 8, 3))
    options = {"output_size": 4, "keep_aspect": True, "antialias": False, "mean": 2.0}
    arrays = {name: np.array([[value]]) for name, value in options.items()}
    want, got = (rk.crop(image, boxes=[[1, 1, 4, 7]], **each) for each in (options, arrays))
    assert_same_bits(backend.fetch(got), backend.fetch(want))
