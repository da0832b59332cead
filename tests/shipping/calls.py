"""This module turns the operators' generic examples into calls on tensors."""

import numpy as np
import torch

import roikernels.torch as rkt
from tests.operators.arrays import each
from tests.operators.examples import example
from tests.pytorch.cases import leaves

# These take the floor or the ceiling of a quotient.
ON_EDGES = [
    "psroi_pool",
    "psroi_pool-torchvision",
    "roi_pool",
    "psroi_align",
    "deformable_psroi_pool-mmcv",
]


def on_edges(name):
    """Return a call whose bins often end on a pixel's edge, where the last bit decides."""
    rng = np.random.default_rng(0)
    call = example(name, size=(60, 70), channels=1, count=400, output_size=(7, 6))
    corners = rng.integers(0, 14, (400, 2)) * 10
    boxes = np.column_stack(
        [call.boxes[:, 0], corners, corners + rng.integers(1, 15, (400, 2)) * 10]
    )
    boxes[::2, 3:] -= 1
    return call.but(boxes=boxes.astype(np.float32), spatial_scale=0.3)


def with_infinities(call, *where):
    """Return the call with that part of each map infinite."""

    def spoil(x):
        x = x.copy()
        x[where] = np.inf
        return x

    return call.map_x(spoil)


def arrays_of(call):
    """Return the arguments that are arrays, by name."""
    return {"x": call.x} | {n: v for n, v in call.arguments.items() if isinstance(v, np.ndarray)}


def tensors_of(call):
    return {name: each(torch.tensor, value) for name, value in arrays_of(call).items()}


class Model(torch.nn.Module):
    """This takes a call's tensors in one flat list, and gives its results in another."""

    def __init__(self, call):
        super().__init__()
        self.function, self.counts = getattr(rkt, call.name), {}
        self.options = {n: v for n, v in call.arguments.items() if n not in arrays_of(call)}
        for name, value in arrays_of(call).items():
            self.counts[name] = len(value) if isinstance(value, list) else None

    def forward(self, *tensors):
        named, rest = {}, list(tensors)
        for name, count in self.counts.items():
            named[name] = [rest.pop(0) for _ in range(count)] if count else rest.pop(0)
        results = self.function(**named, **self.options)
        return tuple(results) if isinstance(results, tuple) else (results,)


def inputs_of(call):
    return tuple(leaves(list(tensors_of(call).values())))


def dynamic_axes(call):
    """Return each input's free axes: a map's images and sizes, or else the number of boxes."""
    spatial = range(1, call.first_map.ndim - 1) if "channel_axis" in call.arguments else None
    maps = [0, *(spatial or range(2, call.first_map.ndim))]
    return [maps] * len(leaves(call.x)) + [[0]] * (len(arrays_of(call)) - 1)


def dynamic_shapes(call):
    return (tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic_axes(call)),)


def assert_agrees(call, results, tolerance=1e-4):
    """Compare results with our kernels', but for the samples that lie on a limit."""
    wanted = Model(call)(*inputs_of(call))
    undecided = np.broadcast_to(call.undecided(), wanted[0].shape)
    for number, (got, want) in enumerate(zip(results, wanted, strict=True)):
        got, want = np.asarray(got), want.numpy()
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        decided = ~undecided[:, : got.shape[1]] if number < 2 else ...
        scale = np.abs(want.astype(float)).max(initial=1)
        difference = np.abs(got.astype(float) - want)[decided]
        assert difference.max(initial=0) <= tolerance * scale, number
