"""The GPU path, with CPU tensors for GPU memory and the emulator behind the launcher."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

import roikernels.torch as rkt
from roikernels.torch import vision
from roikernels.torch._ops import memory
from tests.backends import require_emulator
from tests.emulator import RUNTIME
from tests.emulator.memory import register
from tests.pytorch.cases import BY_NAME, for_cases, leaves, results_and_gradients, steps

pytestmark = pytest.mark.slow


@pytest.fixture
def gpu(monkeypatch):
    """GPU 1, once `enter()` is called. It holds every tensor but those in `host`."""
    require_emulator()
    state = SimpleNamespace(stream=70, capturing=False, host=[], launches=[], pinned=[], views=[])
    runtime = memory.TorchRuntime(1)
    runtime.place = torch.device("cpu")
    allocate, empty, set_ = torch.empty_strided, torch.empty, torch.Tensor.set_

    def reachable(tensor, writable):
        strides = tuple(step * tensor.itemsize for step in tensor.stride())
        state.views.append(np.asarray(memory._HostView(tensor, strides, f"u{tensor.itemsize}")))
        register(state.views[-1], writable)
        return tensor

    def runtime_of(tensor):
        if any(tensor.data_ptr() == other.data_ptr() for other in state.host):
            return None
        reachable(tensor, writable=False)
        return runtime

    def empty_pinned(*shape, pin_memory=False, **options):
        state.pinned.append(pin_memory)
        tensor = empty(*shape, **options)
        return reachable(tensor, writable=True) if tensor.numel() and not pin_memory else tensor

    def launcher_on_stream(launches, device, stream_of):
        def launch_all(*shapes):
            state.launches.append((device, stream_of(device)))
            RUNTIME.launcher(launches)(*shapes)

        return launch_all

    def enter():
        put = monkeypatch.setattr
        put(memory, "runtime_of", runtime_of)
        put(memory, "launcher_on_stream", launcher_on_stream)
        put(torch, "empty_strided", lambda *a, **k: reachable(allocate(*a, **k), writable=True))
        put(torch.Tensor, "set_", lambda *a: reachable(set_(*a), writable=True))
        put(torch, "empty", empty_pinned)
        put(torch.Tensor, "pin_memory", lambda t: state.pinned.append(True) or t.clone())
        put(torch._C, "_cuda_getCurrentRawStream", lambda n: state.stream + n, raising=False)
        put(torch.cuda, "device", nullcontext)
        put(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)

    state.enter = enter
    return state


def without_planning():
    return patch.object(memory, "launcher_on_stream", side_effect=AssertionError("planned afresh"))


def assert_agree(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert [steps(t) for t in leaves(got)] == [steps(t) for t in leaves(want)]


@for_cases()
def test_every_operator_launches_on_the_current_stream_and_uploads_nothing(case, gpu):
    want = results_and_gradients(case, case.tensors(torch.float32, channels_last=True))
    gpu.enter()
    gpu.capturing = True
    assert_agree(results_and_gradients(case, case.tensors(torch.float32, channels_last=True)), want)
    assert set(gpu.launches) == {(1, 71)}


@for_cases()
def test_a_repeated_call_is_played_back_on_the_stream_that_is_current_then(case, gpu):
    def run():
        return results_and_gradients(case, case.tensors(torch.float32, channels_last=True))

    want = run()
    gpu.enter()
    run(), run(), run()
    gpu.stream, gpu.launches = 90, []
    with without_planning():
        assert_agree(run(), want)
    assert set(gpu.launches) == {(1, 91)}


def test_an_empty_call_never_needs_cupy(gpu, monkeypatch):
    x, boxes = BY_NAME["roi_align"].tensors(torch.float32, channels_last=True).values()
    gpu.enter()
    monkeypatch.delattr(memory, "launcher_on_stream")
    assert [len(rkt.roi_align(x, boxes[:0], 2)) for _ in range(3)] == [0, 0, 0]


def test_backward_uses_the_stream_that_is_current_then(gpu):
    tensors = BY_NAME["roi_align"].tensors(torch.float32, channels_last=True)
    gpu.enter()
    pooled = BY_NAME["roi_align"](**{**tensors, "x": tensors["x"].requires_grad_()})
    gpu.stream, gpu.launches = 90, []
    pooled.sum().backward()  # a gradient whose strides are 0
    assert set(gpu.launches) == {(1, 91)}


def test_host_boxes_go_through_pinned_memory_and_cannot_be_captured(gpu):
    case = BY_NAME["roi_align"]
    want = results_and_gradients(case, case.tensors(torch.float32, channels_last=True))
    tensors = case.tensors(torch.float32, channels_last=True)
    gpu.enter()
    gpu.host.append(tensors["boxes"])
    assert_agree(results_and_gradients(case, tensors), want)
    assert gpu.pinned.count(True) == 3
    gpu.capturing = True
    with pytest.raises(RuntimeError, match="a CUDA graph cannot capture an upload"):
        case(**tensors)


def test_deterministic_mode_gives_the_same_results(gpu, deterministic):
    case = BY_NAME["roi_align"]
    want = results_and_gradients(case, case.tensors(torch.float32, channels_last=True))
    gpu.enter()

    def check(on_host):
        tensors = case.tensors(torch.float32, channels_last=True)
        gpu.host = [tensors["boxes"]] * on_host
        assert_agree(results_and_gradients(case, tensors), want)

    for on_host in True, False:
        check(on_host), check(on_host), check(on_host)
        with without_planning():
            check(on_host)
    assert gpu.pinned.count(True) == 4 * 3


def test_a_drop_in_with_listed_boxes_can_be_captured(gpu):
    x, boxes = BY_NAME["roi_align"].tensors(torch.float32, channels_last=True).values()
    given = x[:, :, 1:], [boxes[:1, 1:], boxes[1:, 1:]], 2, 0.5
    want = vision.roi_align(*given), vision.roi_pool(*given)
    gpu.enter()
    gpu.capturing = True
    assert_agree((vision.roi_align(*given), vision.roi_pool(*given)), want)


def test_a_bad_box_gives_nan_and_gpu_boxes_need_gpu_features(gpu):
    x, boxes = BY_NAME["roi_align"].tensors(torch.float32, channels_last=True).values()
    boxes[1, 0] = 5
    gpu.enter()
    assert rkt.roi_align(x, boxes, 2).isnan().flatten(1).all(1).tolist() == [False, True, False]
    gpu.host.append(x)
    with pytest.raises(ValueError, match="boxes is on GPU 1 but x is on the CPU"):
        rkt.roi_align(x, boxes, 2)
