"""A pytest plugin that runs GPU tests and benchmarks without a GPU. Its times mean nothing.

Rows are shrunk, and PyTorch runs on the CPU under pretend graphs.

    pytest -p tests.cuda.stub_driver -p tests.benchmarks.rehearsal -m gpu tests/benchmarks
"""

from contextlib import nullcontext
from unittest.mock import create_autospec, patch

import pytest


@pytest.fixture(autouse=True)
def _torch_on_the_cpu(request):
    if "benchmark" not in request.fixturenames:
        yield
        return
    import torch

    from tests.benchmarks import gpu_timing, torch_peers

    # Each stand-in still checks its arguments against the real signature.
    names = ("Stream", "CUDAGraph", "synchronize")
    fakes = {name: create_autospec(getattr(torch.cuda, name)) for name in names}
    for name in ("stream", "graph"):
        fakes[name] = create_autospec(getattr(torch.cuda, name), return_value=nullcontext())
    with (
        patch.multiple(torch.cuda, **fakes),
        patch.object(gpu_timing.TorchSide, "device", "cpu"),
        patch.object(torch_peers, "_pooler", torch_peers._presorted_pooler),
    ):
        yield
