"""Deformable convolution in a backbone and in a video aligner."""

from functools import partial

import numpy as np

from tests.benchmarks import runtimes
from tests.benchmarks.peer import Peer
from tests.benchmarks.rows.row import ArrayData, ArrayRow

WRT = ("x", "offsets", "weight", "bias", "mask")
_PILES = 4


def torchvision(data):
    from torchvision.ops import deform_conv2d

    x, offsets, weight, bias, mask = map(data.arrays.get, WRT)
    return partial(deform_conv2d, x, offsets, weight, bias, mask=mask, **data.options)


def _deform_conv(graph, data):
    x, offsets, weight, bias, mask = map(data.arrays.get, WRT)
    inputs = graph.input(x), graph.constant(weight), graph.input(offsets), graph.constant(bias)
    graph.add(
        "DeformConv",
        *inputs,
        graph.input(mask),
        kernel_shape=weight.shape[2:],
        strides=[data.options["stride"]] * 2,
        pads=[data.options["padding"]] * 4,
        group=x.shape[1] // weight.shape[1],
        offset_group=mask.shape[1] // weight[0, 0].size,
    )
    return lambda result: result


_TORCHVISION = Peer("torchvision", "rows.convolution.torchvision")
_RUNTIMES = runtimes.peers(_deform_conv)


def draw(shape, outputs, heads, dtype, piled, small, side=3, stride=1, groups=1):
    """`heads` is the number of offset groups. Offsets have a deviation of 2 pixels."""
    rng = np.random.default_rng(0)
    if small:
        shape, outputs, heads = (1, shape[1] // 8, shape[2] // 8, shape[3] // 8), 8, min(heads, 2)
    (images, channels, *sides), taps = shape, side * side
    size = [(n - 1) // stride + 1 for n in sides]
    offsets = 2 * rng.standard_normal((images, heads * taps, 2, *size), np.float32)
    if piled:  # A quarter of the outputs look at a few objects.
        objects = (rng.random((_PILES, 2)) * sides)[rng.integers(_PILES, size=size)]
        offsets[..., ::4] += (np.moveaxis(objects, 2, 0) - stride * np.indices(size))[..., ::4]
    weight = rng.standard_normal((outputs, channels // groups, side, side), np.float32)
    x = rng.standard_normal(shape, np.float32)
    arrays = {
        "x": x * (x > 0),
        "offsets": offsets.reshape(images, -1, *size),
        "weight": weight * weight[0].size ** -0.5,
        "bias": rng.standard_normal(outputs, np.float32),
        "mask": rng.random((images, heads * taps, *size), np.float32),
    }
    grad = rng.standard_normal((images, outputs, *size), np.float32)
    options = {"stride": stride, "padding": side // 2}
    return ArrayData("deformable_conv2d", arrays, options, grad, WRT).map(lambda a: a.astype(dtype))


def row(title, *workload, **targets):
    """Its calls are timed without a CUDA graph, in which CuPy refuses a matrix product."""
    drawn, peers = partial(draw, *workload), (_TORCHVISION, *_RUNTIMES)
    return ArrayRow(title, "deformable_conv2d", drawn, peers, wrt=WRT, waits=True, **targets)


# On a GPU both sides spend most of their time in the same products, so the target is to be level.
ROWS = {
    "dcn_backbone": row(
        "DCN backbone", (1, 256, 50, 84), 256, 1, cpu_targets=(1.1, 8), gpu_targets=(1, 1)
    ),
    "dcn_video": row(
        "DCN video", (1, 128, 64, 64), 64, 16, cpu_targets=(2, 20), gpu_targets=(1, 1)
    ),
}


def odd_calls(rng):
    import torch

    while True:
        channels, outputs = (int(rng.choice([4, 16, 48, 64, 128, 256])) for _ in range(2))
        shape = int(rng.choice([1, 1, 2, 8])), channels, *rng.integers(5, 48, 2).tolist()
        heads, groups = int(rng.choice([1, 1, 2, 4])), int(rng.choice([1, 1, 1, 4]))
        side, stride = int(rng.choice([1, 3, 3, 3, 5])), int(rng.choice([1, 1, 2]))
        data = draw(shape, outputs, heads, "float32", False, False, side, stride, groups)
        direction = rng.choice(["forward", "backward"])
        title = (
            f"{'backward of ' * (direction == 'backward')}deformable_conv2d of {shape} by "
            f"{data.arrays['weight'].shape}, stride {stride}, {heads} offset groups"
        )
        peers = {"torchvision": _TORCHVISION.call(data.map(torch.from_numpy), direction)}
        if direction == "forward":
            peers |= {peer.name: peer.call(data, direction) for peer in _RUNTIMES}
        yield title, data.call(direction), peers
