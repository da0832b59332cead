"""What a family's file states of each of its rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import roikernels as rk


@dataclass(frozen=True)
class ArrayData:
    """The arguments of one row's calls. `arrays` are moved to the device, and `options` are not."""

    operator: str
    arrays: dict
    options: dict = field(default_factory=dict)
    grad: Any = None
    wrt: Any = None

    def call(self, direction, library=rk):
        """The public call, ready to run."""
        if direction == "forward":
            return partial(getattr(library, self.operator), **self.arrays, **self.options)
        backward = getattr(library, f"{self.operator}_backward")
        return partial(backward, self.grad, **self.arrays, **self.options, wrt=self.wrt)

    def map(self, function):
        """The same call on converted arrays."""
        arrays = {name: function(array) for name, array in self.arrays.items()}
        return replace(self, arrays=arrays, grad=None if self.grad is None else function(self.grad))

    def with_inputs(self, function):
        """The same call with the arrays of `wrt` converted, and those arrays."""
        inputs = {name: function(self.arrays[name]) for name in self.wrt}
        return replace(self, arrays={**self.arrays, **inputs}), list(inputs.values())


@dataclass(frozen=True, eq=False)
class ArrayRow:
    """A workload. Its targets are the fastest peer's time over ours, forward and then backward."""

    title: str
    operator: str
    draw: Callable  # from `dtype`, `piled` and `small`, which suits the emulator, to ArrayData
    peers: tuple
    cpu_targets: tuple = ()
    gpu_targets: tuple = ()
    wrt: Any = None  # if the row has a backward
    dtype: str | None = None  # if it is fixed
    small: bool = False
    waits: bool = False  # for the GPU, which no graph can hold
    least_bytes: Callable | None = None  # from the data and a direction, if not all is read

    def data(self, layout=None, dtype="float32", piled=False):
        return self.draw(self.dtype or dtype, piled, self.small)

    def shrunk(self):
        return replace(self, small=True)

    thinned = shrunk

    @property
    def variants(self):
        return ["forward", "backward", "backward_piled"] if self.wrt else ["forward"]

    @cache  # noqa: B019 - the rows last as long as the process
    def bytes_moved(self, variant, dtype):
        """Each input read once and each output written once."""
        data = self.data(dtype=dtype, piled=variant.endswith("piled"))
        direction = variant.removesuffix("_piled")
        if self.least_bytes:
            return self.least_bytes(data, direction)
        return bytes_of(data, direction)

    def scratch_bound(self):
        """Twice input plus output, and 32 MB."""
        return 2 * bytes_of(self.data(), "forward") + 32_000_000


def bytes_of(data, direction):
    with rk.cpu_backend("numpy"):
        results = data.call(direction)()
    results = results if isinstance(results, tuple) else [results]
    grad = [data.grad] if direction == "backward" else []
    return sum(array.nbytes for array in [*data.arrays.values(), *grad, *results])
