"""Deformable attention from `grid_sample`, as models compute it, and from a C++ extension."""

import torch
from torch.nn import functional


def attend(value, shapes, locations, weights):
    """One image of D channels for each head and level, sampled at a grid of Q by P points."""
    images, queries, heads = weights.shape[:3]
    planes = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in shapes], 2)
    grids = (2 * locations - 1).to(value.dtype).transpose(1, 2).flatten(0, 1).unbind(2)
    samples = [
        functional.grid_sample(level.unflatten(2, shape), grid, align_corners=False)
        for level, shape, grid in zip(planes, shapes, grids, strict=True)
    ]
    factors = weights.to(value.dtype).transpose(1, 2).reshape(images * heads, 1, queries, -1)
    sums = (torch.cat(samples, 3) * factors).sum(3)
    return sums.view(images, -1, queries).transpose(1, 2).contiguous()


def grid_sample(data):
    return lambda: attend(**data.arrays, **data.options)


def extension(data):
    from torch_ms_deform_attn import ms_deform_attn

    value, locations, weights = data.arrays.values()
    shapes = torch.tensor(data.options["shapes"])
    starts = shapes.prod(1).cumsum(0) - shapes.prod(1)
    return lambda: ms_deform_attn(value, shapes, starts, locations, weights)
