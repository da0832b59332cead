"""What the GPU's runtime allocates, here in host memory."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from roikernels._core.types import FLOAT32
from roikernels.torch._ops import memory
from tests.pytorch.cases import with_fills

LAYOUT = (2, 3, 4, 5), FLOAT32, (240, 4, 60, 12)


@pytest.fixture
def runtime(monkeypatch):
    runtime = memory.TorchRuntime(0)
    runtime.place = torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    return runtime


def test_deterministic_mode_fills_no_result_or_workspace(runtime, deterministic):
    assert with_fills(lambda: torch.empty(3))[1] == [[3]]
    results, filled = with_fills(lambda: [runtime.empty(*LAYOUT).owner, runtime.reserve(100)[0]])
    result, workspace = results
    assert (filled, workspace.untyped_storage().nbytes()) == ([], 100)
    assert (result.shape, result.stride()) == ((2, 3, 4, 5), (60, 1, 15, 3))
    assert (result.dtype, result.untyped_storage().nbytes()) == (torch.float32, 480)
    assert torch.utils.deterministic.fill_uninitialized_memory


def test_deterministic_mode_fills_nothing_for_an_upload(runtime, deterministic):
    host = np.arange(6, dtype=np.float32).reshape(2, 3)
    uploaded, filled = with_fills(lambda: runtime.upload(host))
    assert (uploaded.owner.view(torch.float32).tolist(), filled) == ([0, 1, 2, 3, 4, 5], [])


def test_an_upload_never_reads_the_callers_pinned_memory_later(runtime, deterministic, monkeypatch):
    host, queued = np.ones(4, np.float32), []
    monkeypatch.setattr(
        torch.Tensor, "copy_", lambda _, source, non_blocking: queued.append(source)
    )
    runtime.upload(host)
    host *= 2
    assert queued[0].view(torch.float32).tolist() == [1, 1, 1, 1]
