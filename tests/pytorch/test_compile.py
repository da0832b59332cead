"""Tracing: the ops' registrations, `torch.compile` and `torch.export`."""

import io
import itertools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import roikernels.torch as rkt
from roikernels.torch import vision
from tests.pytorch.cases import (
    BY_NAME,
    assert_identical,
    for_cases,
    results_and_gradients,
    steps,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Calls(TorchDispatchMode):
    """Collects the calls of our ops."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        if op.namespace == "roikernels":
            self.found.append((op, args, results))
        return results


def calls_of(case, tensors, **options):
    with Calls() as calls:
        results_and_gradients(case, tensors, **options)
    assert len(calls.found) == 1 + len(case.differentiable)
    return calls.found


def with_boxes(case, count):
    tensors = case.tensors(torch.float32)
    rows = torch.arange(count) % 3
    return {name: t if name == "x" else t[rows] for name, t in tensors.items()}


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return self.function(**tensors)


@for_cases()
def test_opcheck(case):
    for op, args, _ in calls_of(case, case.tensors(channels_last=True)):
        if op.name().endswith("_geometry_gradient"):  # which has no derivative
            args = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        elif op.name().endswith("_backward"):
            args[0][0].requires_grad_()
        torch.library.opcheck(op, args)


@for_cases()
def test_traced_results_have_the_real_strides(case):
    for channels_last, at_back in itertools.product([False, True], repeat=2):
        tensors = case.tensors(torch.float16, "cpu", channels_last, at_back)
        for op, args, real in calls_of(case, tensors, channel_axis=-1 if at_back else 1):
            with FakeTensorMode() as mode, torch.no_grad():
                fake = op(*tree_map_only(torch.Tensor, mode.from_tensor, args))
            for a, b in zip(fake, real, strict=True):
                assert (a.shape, a.dtype, steps(a)) == (b.shape, b.dtype, steps(b))


@for_cases(lambda case: case.boxes)
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_any_number_of_boxes(case):
    compiled = torch.compile(Wrapped(case), fullgraph=True, dynamic=True, backend="aot_eager")
    for count in 7, 11, 30:
        got = results_and_gradients(case, with_boxes(case, count), lambda **t: compiled(t))
        assert_identical(got, results_and_gradients(case, with_boxes(case, count)))


@for_cases(lambda case: not case.boxes)
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_any_size_of_input(case):
    compiled = torch.compile(Wrapped(case), fullgraph=True, dynamic=True, backend="aot_eager")
    for extra in 8, 9, 12:
        x = torch.randn(2, 3, *[extra + axis for axis in range(len(case.shapes[0]) - 2)])
        got = results_and_gradients(case, {"x": x}, lambda **t: compiled(t))
        assert_identical(got, results_and_gradients(case, {"x": x}))


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_symbolic_window_counts(ceil_mode):
    paddings = 0, 1, [(0, 1)], [(2, 0)], "same", "valid"

    def pool_all(x):
        each = itertools.product(paddings, (1, 2, 5), (1, 2))
        return [rkt.avg_pool(x, 3, s, p, dilation=d, ceil_mode=ceil_mode) for p, s, d in each]

    shapes = {"tensors": {"x": {2: Dim.DYNAMIC}}}
    program = torch.export.export(
        Wrapped(pool_all), ({"x": torch.ones(1, 1, 20)},), None, dynamic_shapes=shapes
    )
    traced = [node.meta["val"].shape[2].node.expr for node in program.graph.output_node().args[0]]
    for n in range(12, 23):
        want = [result.shape[2] for result in pool_all(torch.ones(1, 1, n))]
        assert [size.subs(dict.fromkeys(size.free_symbols, n)) for size in traced] == want


def test_options_may_change_between_calls_and_follow_a_shape():
    def pool(x, boxes, size, scale):
        pooled = rkt.roi_align(x, boxes, size, spatial_scale=scale)
        return pooled, rkt.avg_pool(x, x.shape[2:]), rkt.roi_pool(x, [[0, 1, 1, 3, 3]], size)

    compiled = torch.compile(pool, fullgraph=True, backend="aot_eager")
    boxes = with_boxes(BY_NAME["roi_align"], 3)["boxes"]
    for size, scale in (2, 0.5), (3, 0.25), (4, 0.125):
        x = torch.randn(2, 2, size + 3, 6)
        assert_identical(compiled(x, boxes, size, scale), pool(x, boxes, size, scale))


class Head(torch.nn.Module):
    """Filters its boxes, so that their number depends on the data."""

    def __init__(self):
        super().__init__()
        self.pyramid = vision.MultiScaleRoIAlign(["fine", "coarse"], 2, 2, canonical_scale=24)
        self.deformable = rkt.DeformablePSRoIPool(4, 2, group_size=1, hidden_features=4)
        self.precise = rkt.PrRoIPool2D(2, 2, 0.5)

    def forward(self, x, boxes):
        maps = {"fine": x * 2, "coarse": rkt.max_pool(x, 2, ceil_mode=True)}
        kept = boxes[boxes[:, 1] > 0]
        pooled = self.pyramid(maps, [kept[:, 1:], kept[:0, 1:]], [(10, 12)])
        return pooled + self.precise(x, kept) + self.deformable(x, kept.detach())


def test_boxes_that_depend_on_the_data():
    case, head = BY_NAME["prroi_pool"], Head()
    compiled = torch.compile(head, fullgraph=True, backend="aot_eager")
    for left in -1.7, 1.7:
        tensors = with_boxes(case, 3)
        tensors["boxes"][1, 1] = left
        tensors["x"] = tensors["x"].contiguous(memory_format=torch.channels_last)
        got = results_and_gradients(case, tensors, compiled)
        torch.testing.assert_close(got, results_and_gradients(case, tensors, head))


def test_inductor():
    """It checks each result's strides. A graph of our ops alone needs no C++ compiler."""
    case = BY_NAME["roi_align"]

    def pool(x, boxes):
        return case(x=rkt.max_pool(x, 2, 1), boxes=boxes)

    compiled = torch.compile(pool, fullgraph=True, dynamic=True)
    for count in 7, 11:
        tensors = with_boxes(case, count)
        tensors["x"] = tensors["x"].contiguous(memory_format=torch.channels_last)
        got = results_and_gradients(case, tensors, compiled)
        assert_identical(got, results_and_gradients(case, tensors, pool))


def test_backward_inside_a_compiled_step():
    """Autograd runs outside the graph there, and our NumPy code must not be traced."""
    case, counter = BY_NAME["roi_align"], CompileCounterWithBackend("eager")

    def step(tensors):
        case(**tensors).square().sum().backward()
        return tensors["x"].grad

    first, second = ({**t, "x": t["x"].requires_grad_()} for t in (case.tensors(), case.tensors()))
    assert_identical(torch.compile(step, backend=counter)(first), step(second))
    assert counter.op_count < 20


def test_forward_mode_raises_when_compiled_and_when_exported():
    def pool(x):
        return rkt.avg_pool(x, 2)

    x = torch.ones(1, 1, 4)
    exported = torch.export.export(Wrapped(pool), ({"x": x},)).module()
    compiled = torch.compile(
        lambda x: torch.func.jvp(pool, (x,), (x,)), fullgraph=True, backend="aot_eager"
    )
    with pytest.raises(RuntimeError, match="reverse mode"):
        compiled(x)
    with pytest.raises(RuntimeError, match="reverse mode"):
        torch.func.jvp(lambda x: exported({"x": x}), (x,), (x,))


@for_cases()
def test_export(case):
    """A program traced without gradients still trains, on any number of boxes or images."""
    if case.boxes:
        tensors, other = with_boxes(case, 3), with_boxes(case, 8)
        count = {0: Dim("boxes")}
        shapes = dict.fromkeys(tensors, count)
        shapes["x"] = [None] * len(case.shapes) if len(case.shapes) > 1 else None
    else:
        tensors, shapes = case.tensors(), {"x": {0: Dim("images")}}
        other = {"x": torch.cat([tensors["x"], tensors["x"] * 2])}
    program = torch.export.export(Wrapped(case), (tensors,), dynamic_shapes={"tensors": shapes})
    torch.export.save(program, saved := io.BytesIO())
    loaded = torch.export.load(saved).module()
    got = results_and_gradients(case, other, lambda **t: loaded(t))
    assert_identical(got, results_and_gradients(case, other))
