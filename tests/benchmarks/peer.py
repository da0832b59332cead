"""Another library's way to compute a row."""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple


class Peer(NamedTuple):
    name: str
    # A name is of a function in torch_peers, or in another module as "rows.module.function".
    # Those use PyTorch, which is slow to import.
    build: str | Callable
    devices: tuple = ("cpu", "gpu")
    # For a peer that computes a related operator: turns the data into a call that it does match.
    matching: Callable | None = None
    tolerance: float = 0
    compiles: bool = False  # That takes so long that a run which times nothing leaves it out.

    @property
    def uses_torch(self):
        return isinstance(self.build, str)

    def call(self, data, direction):
        """The call to time. A peer that uses PyTorch takes tensors."""
        if not self.uses_torch:
            return self.build(data)
        path, _, name = self.build.rpartition(".")
        torch_peers = import_module("tests.benchmarks.torch_peers")
        module = import_module(f"tests.benchmarks.{path}") if path else torch_peers
        return torch_peers.call_of(getattr(module, name), data, direction)
