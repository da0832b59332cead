"""PyTorch and torchvision as peers, on either device.

Each function takes `Data` that holds tensors, does what need not be timed, and returns the
forward call.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch._functorch.config
import torchvision
from torch.nn import functional

from tests.benchmarks.homographies import quad_matrices, rotated_matrices

# A backward that is timed again must not free what the forward saved.
torch._functorch.config.donated_buffer = False


def call_of(peer, data, direction):
    """Backward reuses one recorded forward call, so that only the backward is timed."""
    if direction == "forward":
        return peer(data)
    data, inputs = data.with_inputs(lambda x: x.detach().requires_grad_())
    return partial(torch.autograd.grad, peer(data)(), inputs, data.grad, retain_graph=True)


def pytorch(data):
    name = f"{data.operator}{data.x.ndim - 2}d"
    exclusive = {"count_include_pad": False} if data.operator == "avg_pool" else {}
    return partial(getattr(functional, name), data.x, **data.options, **exclusive)


def inductor(data):
    torch.compiler.reset()  # Each case gets code for its own shapes.
    eager = pytorch(data)
    return partial(torch.compile(lambda x: eager.func(x, **eager.keywords), dynamic=False), data.x)


def ps_roi_pool(data):
    size, scale = data.options["output_size"], data.options["spatial_scale"]
    return partial(torchvision.ops.ps_roi_pool, data.x, data.boxes.to(data.x.dtype), size, scale)


def roi_align(data):
    options = {"aligned": True, **data.options}
    return partial(torchvision.ops.roi_align, data.x, data.boxes.to(data.x.dtype), **options)


def _pooler(data):
    images, _, height, width = data.x[0].shape
    names = [str(level) for level in range(len(data.x))]
    options, finest = data.options, data.options["spatial_scales"][0]
    pooler = torchvision.ops.MultiScaleRoIAlign(
        names, options["output_size"], options["sampling_ratio"]
    )
    boxes = list(data.boxes[:, 1:].to(data.x[0].dtype).chunk(images))
    sizes = [(round(height / finest), round(width / finest))] * images
    return partial(pooler, dict(zip(names, data.x, strict=True)), boxes, sizes)


def _presorted_pooler(data):
    """MultiScaleRoIAlign waits for the GPU to sort boxes into levels, which no graph can hold."""
    options = dict(data.options)
    scales = options.pop("spatial_scales")
    levels = torchvision.ops.poolers.LevelMapper(2, 5)([data.boxes[:, 1:]])
    chosen = [torch.where(levels == level)[0] for level in range(len(scales))]
    calls = [
        roi_align(replace(data, x=x, boxes=data.boxes[k], options={**options, "spatial_scale": s}))
        for x, k, s in zip(data.x, chosen, scales, strict=True)
    ]

    def forward():
        output = data.x[0].new_empty(data.grad.shape)
        for indices, call in zip(chosen, calls, strict=True):
            output[indices] = call()
        return output

    return forward


def multiscale_roi_align(data):
    return (_presorted_pooler if data.boxes.is_cuda else _pooler)(data)


def _sampler(x, matrices, size, projective):
    """Samples `x` through matrices that take (column, row, 1) to its pixels."""
    images, channels, height, width = x.shape
    to_unit = np.array([[2 / (width - 1), 0, -1], [0, 2 / (height - 1), -1], [0, 0, 1]])
    matrices = (to_unit @ matrices)[:, : 3 if projective else 2].transpose(0, 2, 1)
    rows, columns = np.indices(size).reshape(2, -1)
    points = np.stack([columns, rows, np.ones_like(rows)], -1)
    matrices, points = (
        torch.tensor(a.copy(), dtype=torch.float32, device=x.device) for a in (matrices, points)
    )

    def sample():
        grid = points @ matrices
        grid = grid[..., :2] / grid[..., 2:] if projective else grid
        source = x if x.is_floating_point() else x.float()
        if images == 1 and x.is_cpu and not x.requires_grad:  # threads share out only the batch
            source = source.expand(len(matrices), channels, height, width)
        grid = grid.view(len(source), -1, size[1], 2).to(source.dtype)
        return functional.grid_sample(source, grid, align_corners=True)

    return sample


def _by_box(stacked, height):
    """From each image's crops, one below another, to a batch of crops."""
    return stacked.unflatten(2, (-1, height)).transpose(1, 2).flatten(0, 1)


def perspective_grid_sample(data):
    size, last = data.options["output_size"], data.options.get("channel_axis") == -1
    matrices = quad_matrices(data.boxes.cpu().numpy(), size, data.options["spatial_scale"])
    sample = _sampler(data.x.movedim(-1, 1) if last else data.x, matrices, size, projective=True)
    return lambda: _by_box(sample(), size[0]).movedim(1, -1 if last else 1)


def rotated_grid_sample(data):
    size, ratio = data.options["output_size"], data.options["sampling_ratio"]
    side = size * ratio
    matrices = rotated_matrices(data.boxes.cpu().numpy(), side, data.options["spatial_scale"])
    sample = _sampler(data.x, matrices, (side, side), projective=False)
    return lambda: _by_box(functional.avg_pool2d(sample(), ratio), size)
