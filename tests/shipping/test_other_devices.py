"""The compositions run in plain PyTorch, on a CPU that passes for a device without our kernels."""

import warnings
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch

import roikernels
import roikernels.torch as rkt
from roikernels.torch import vision
from roikernels.torch._export import portable, tables
from roikernels.torch._ops import kernels
from tests.operators.arrays import assert_close
from tests.operators.examples import ROI_OPERATORS, VARIANTS, WINDOW_OPERATORS, example, for_each
from tests.operators.test_random_windows import random_options, random_x
from tests.pytorch.cases import BY_NAME, for_cases, leaves, results_and_gradients, steps
from tests.shipping.calls import (
    ON_EDGES,
    Model,
    assert_agrees,
    dynamic_shapes,
    inputs_of,
    on_edges,
    tensors_of,
    with_infinities,
)


@contextmanager
def elsewhere(**options):
    with (
        patch.object(portable, "_SERVED", set()),
        torch.autograd.profiler.profile(**options) as profile,
    ):
        yield profile
    assert not [event for event in profile.function_events if event.name.startswith("roikernels::")]


@pytest.mark.parametrize(
    "dtype", ["float32", *[pytest.param(t, marks=pytest.mark.slow) for t in ("float64", "uint8")]]
)
@for_each(VARIANTS)
def test_results(name, dtype):
    call = example(name, dtype, count=30)
    with elsewhere():
        results = Model(call)(*inputs_of(call))
    assert_agrees(call, results, 1e-9 if dtype == "float64" else 1e-4)


@for_each(VARIANTS)
def test_gradients(name):
    call = example(name, "float64")
    tensors, grad_output = tensors_of(call), call.upstream()
    wanted = [tensor.requires_grad_() for name in call.wrt for tensor in leaves(tensors[name])]
    with elsewhere():
        output = Model(call)(*leaves(list(tensors.values())))[0]
        gradients = torch.autograd.grad(output, wanted, torch.tensor(grad_output))
    assert_close([g.numpy() for g in gradients], leaves(call.expected_gradients(grad_output)))


@for_each(["roi_align", "prroi_pool"])
def test_box_gradients_at_whole_and_tiny_coordinates(name):
    upright = [[0, 1, 2, 7, 6], [1, 0.5, 0.5, 12.5, 10.5], [0, 3.2, 4.3, 3.2001, 4.3001]]
    call = example(name, "float64", upright=upright)
    x, boxes = inputs_of(call)
    with elsewhere():
        output = Model(call)(x, boxes.requires_grad_())[0]
        output.backward(torch.tensor(call.upstream()))
    np.testing.assert_allclose(boxes.grad, call.expected_gradients(call.upstream())[1], atol=1e-6)


@for_each(["roi_pool", "max_pool", "adaptive_max_pool"])
def test_the_first_of_equal_maxima_gets_the_gradient(name):
    options = {} if name == "roi_pool" else {"return_indices": True}
    call = example(name, **options).map_x(np.round)
    x, *others = inputs_of(call)

    def gradient():
        return torch.autograd.grad(Model(call)(x.requires_grad_(), *others)[0].sum(), x)

    with elsewhere():
        got = gradient()
    torch.testing.assert_close(got, gradient())


@pytest.mark.parametrize("channel_axis", [pytest.param(1, marks=pytest.mark.slow), -1])
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
@for_cases()
def test_types_and_memory_order(case, dtype, channel_axis):
    def run():
        tensors = case.tensors(dtype, channels_last=True, channel_axis=channel_axis)
        return results_and_gradients(case, tensors, channel_axis=channel_axis)

    with elsewhere():
        got = run()
    tolerance = 1e-4 if dtype == torch.float32 else 2**-6
    torch.testing.assert_close(got, run(), atol=tolerance, rtol=tolerance)
    assert steps(got[0]) == steps(run()[0])


@pytest.mark.slow
@pytest.mark.parametrize("rank", [1, 2, 3])
@for_each(WINDOW_OPERATORS)
def test_random_windows(name, rank):
    rng, checked = np.random.default_rng(rank), 0
    while checked < 40:
        x = np.ascontiguousarray(random_x(rng, rank, [np.nan, -np.inf]))
        options = random_options(rng, name, rank)
        options |= {"return_indices": checked % 2 == 1} if "max" in name else {}
        try:
            want = getattr(roikernels, name)(x, **options)
        except ValueError:
            continue
        with patch.object(portable, "_SERVED", set()):
            got = getattr(rkt, name)(torch.tensor(x), **options)
        for a, b in zip(leaves(got), leaves(want), strict=True):
            np.testing.assert_allclose(a, b, 1e-5, 1e-6, err_msg=str((x.shape, options)))
        checked += 1


@for_each(ROI_OPERATORS)
def test_no_boxes(name):
    call = example(name).only_boxes(slice(0))
    with elsewhere():
        results = Model(call)(*inputs_of(call))
    assert_agrees(call, results)


@for_each(ROI_OPERATORS)
def test_no_channels(name):
    call = example(name, channels=0)
    with elsewhere():
        results = Model(call)(*inputs_of(call))
    assert_agrees(call, results)


@for_each(ROI_OPERATORS)
def test_an_infinity_reaches_only_the_boxes_near_it(name):
    upright = [[1, 1, 2, 9, 8], [0, 22, 20, 27, 29], [0, -40, -40, -30, -30], [0, 1, 2, 9, 8]]
    call = example(name, size=(32, 32), upright=upright)
    with elsewhere():
        got = Model(call)(*inputs_of(with_infinities(call, 0, ..., slice(3), slice(3))))[0]
    torch.testing.assert_close(got[:3], Model(call)(*inputs_of(call))[0][:3], atol=1e-4, rtol=0)
    assert not got[3].isfinite().all()


@for_each(ON_EDGES)
def test_division_by_a_product_with_the_reciprocal(name):
    """PyTorch divides by a number in this way on a GPU."""
    call, divide = on_edges(name), torch.div

    def by_reciprocal(a, b):
        return divide(a, b) if isinstance(b, torch.Tensor) else a * (1 / b)

    with elsewhere(), patch.object(torch.Tensor, "__truediv__", by_reciprocal):
        results = Model(call)(*inputs_of(call))
    assert_agrees(call, results)


@for_each(["roi_align", "roi_pool", "roi_align_rotated"])
def test_many_pixels_go_in_parts(name):
    call = example(name, count=30)
    with elsewhere(), patch.object(tables, "_TAPS_AT_ONCE", 300):
        results = Model(call)(*inputs_of(call))
    assert_agrees(call, results)


@for_each([name for name in VARIANTS if name.partition("-")[0] in ROI_OPERATORS])
def test_no_step_holds_more_than_the_maps_or_a_few_results(name):
    upright = [[n % 2, n, 3, n + 12.5, 14] for n in range(40)]
    call = example(name, size=(20, 60), channels=64, upright=upright, output_size=(4, 4))
    inputs = inputs_of(call)
    with elsewhere(profile_memory=True) as profile:
        result = Model(call)(*inputs)[0]
    largest = max(event.self_cpu_memory_usage for event in profile.function_events)
    assert result.nbytes <= largest <= max(1.1 * sum(t.nbytes for t in inputs), 3 * result.nbytes)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int32", "int64"])
@for_each(["roi_pool", "max_pool-dilated", "adaptive_max_pool"])
def test_maxima_of_integers(name, dtype):
    call = example(name, dtype)
    call = call if dtype in ("bool", "int8") else call.map_x(lambda x: x + 2**30)
    with elsewhere():
        results = Model(call)(*inputs_of(call))
    assert_agrees(call, results, 0)


def test_every_form_of_boxes():
    x, rows = BY_NAME["roi_align"].tensors().values()
    boxes, want = rows[:, 1:], rkt.roi_align(x, rows[[1, 0, 2]], 2)
    with elsewhere():
        forms = [
            rkt.roi_align(x, [boxes[1:2], boxes[[0, 2]]], 2),
            rkt.roi_align(x, boxes[[1, 0, 2]].tolist(), 2, image_index=[0, 1, 1]),
            rkt.roi_align(x, boxes[[1, 0, 2]], 2, boxes_per_image=[1, 2]),
            vision.roi_align(x, rows[[1, 0, 2]], 2, aligned=True),
        ]
    torch.testing.assert_close(forms, [want] * 4)


def test_errors_and_warnings_are_the_usual_ones():
    x, rows = BY_NAME["roi_align"].tensors().values()
    with elsewhere():
        with pytest.raises(ValueError, match="which of the 2 images"):
            rkt.roi_align(x, rows[:, 1:], 2)
        with pytest.raises(ValueError, match="must fit the padded input"):
            rkt.max_pool(x, 9)
        with pytest.warns(roikernels.BoxWarning):
            rkt.roi_align(x, rows[:, [0, 3, 2, 1, 4]], 2)


@pytest.mark.slow
def test_autocast_vmap_and_programs():
    x, rows = BY_NAME["prroi_pool"].tensors(torch.float32).values()
    pool, both = vision.RoIAlign(2, 0.5, 0), torch.stack([x, -x])
    want = pool(x, rows)
    with patch.object(portable, "_SERVED", set()), patch.object(kernels, "_forward", None):
        with torch.autocast("cpu"):
            got = [pool(x, rows)]
        got.append(-torch.func.vmap(pool, (0, None))(both, rows)[1])
        with warnings.catch_warnings(action="ignore"), torch.inference_mode():
            got += [torch.jit.script(pool)(x, rows), torch.jit.trace(pool, (x, rows))(x, rows)]
        got.append(torch.compile(pool, fullgraph=True, backend="aot_eager")(x, rows))
    torch.testing.assert_close(got, [want] * 5)


@for_cases(lambda case: case.boxes and case.geometry != "boxes")
def test_a_gradient_that_the_operator_lacks(case):
    tensors = case.tensors()
    tensors["x"].requires_grad_(), tensors["boxes"].requires_grad_()
    with elsewhere(), pytest.raises(NotImplementedError, match=r"boxes\.detach"):
        case.pooled(**tensors).sum().backward()


def decomposed(call):
    program = torch.export.export(Model(call), inputs_of(call), dynamic_shapes=dynamic_shapes(call))
    program = program.run_decompositions(rkt.decompositions())
    assert "roikernels" not in program.graph_module.code
    return program


@pytest.mark.slow
@for_cases()
def test_a_decomposed_program_on_other_sizes(case):
    options = {"sampling_ratio": 2} if "rotated" in case.name else {}
    program, other = decomposed(example(case.name, **options)).module(), {"images": 3, "count": 17}
    call = example(case.name, size=(23, 18), **other, **options)
    assert_agrees(call, program(*inputs_of(call)))


@pytest.mark.parametrize(("column", "value"), [(0, 2), (0, 0.5), (2, np.nan), (3, 1e30)])
def test_a_bad_box_on_the_device_spoils_only_itself(column, value):
    x, boxes = inputs_of(example("prroi_pool"))
    boxes[3, column] = value
    pool = rkt.decompositions()[torch.ops.roikernels.prroi_pool_forward.default]
    got = pool(x.requires_grad_(), boxes, [], None, None, [2, 3], 0.5, False, 1, True, True)
    assert got.isnan().flatten(1).all(1).tolist() == [k == 3 for k in range(len(boxes))]
    assert torch.autograd.grad(got, x, torch.ones_like(got))[0].isfinite().all()


@pytest.mark.slow
def test_an_ahead_of_time_package(tmp_path):
    call, path = example("roi_align", sampling_ratio=2), str(tmp_path / "pool.pt2")
    torch._inductor.aoti_compile_and_package(decomposed(call), package_path=path)
    call = example("roi_align", sampling_ratio=2, size=(9, 20), count=4)
    assert_agrees(call, torch._inductor.aoti_load_package(path)(*inputs_of(call)))
