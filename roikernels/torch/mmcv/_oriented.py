"""Serves the extension's layers for rotated detectors: those of R3Det, S2ANet and ReDet."""

import math
from typing import Any

import torch
from torch import Tensor

from roikernels.torch.mmcv._pooling import fill_grad_x, fill_output
from roikernels.torch.mmcv._tensors import fill, warn_if_rounded, widened

__all__ = [
    "active_rotated_filter_backward",
    "active_rotated_filter_forward",
    "riroi_align_rotated_backward",
    "riroi_align_rotated_forward",
    "rotated_feature_align_backward",
    "rotated_feature_align_forward",
]

# With these options, RoIAlign of a box without size is one bilinear sample, by mmcv's border rule.
_ONE_SAMPLE = (1, 1), 1.0, 1, True


def _sample_boxes(like: Tensor, boxes: Tensor, spatial_scale: float, points: int) -> Tensor:
    """Return a box without size for each sample, in the order of image, pixel and point.

    The extension reads the first number of a box as the row, and trained weights depend on that.
    """
    images, _, height, width = map(
        int, like.shape
    )  # ONNX's exporter fails on a traced size times 1.
    if boxes.numel() != images * height * width * 5:
        raise ValueError(
            f"best_rbboxes must hold a box for each pixel, as ({images}, {height}, {width}, 5), "
            f"got {tuple(boxes.shape)}"
        )
    warn_if_rounded(boxes)
    boxes = widened(boxes.detach()).reshape(-1, 5)
    y, x, w, h = (boxes[:, :4] * spatial_scale).unbind(1)
    cos, sin = boxes[:, 4].cos() / 2, boxes[:, 4].sin() / 2
    corners = [(u, v) for u in (w, -w) for v in (h, -h) if points > 1]
    xs = torch.stack([x, *[x + cos * u - sin * v for u, v in corners]], 1).flatten()
    ys = torch.stack([y, *[y + sin * u + cos * v for u, v in corners]], 1).flatten()
    xs, ys = xs.clamp(-2, width + 1) + 0.5, ys.clamp(-2, height + 1) + 0.5
    image = torch.arange(images, device=xs.device).repeat_interleave(height * width * points)
    return torch.stack([image.to(xs.dtype), xs, ys, xs, ys], 1)


def rotated_feature_align_forward(
    features: Tensor, best_rbboxes: Tensor, output: Tensor, spatial_scale: float, points: int
) -> None:
    """Add to each pixel the samples at its own box's centre, and with 5 points at its corners."""
    boxes = _sample_boxes(features, best_rbboxes, spatial_scale, points)
    images, channels, height, width = features.shape
    samples = features.new_zeros(len(boxes), channels, 1, 1)
    fill_output(samples, "roi_align", features, boxes, _ONE_SAMPLE)
    sums = samples.reshape(images, height, width, points, channels).sum(3)
    fill(output, features + sums.permute(0, 3, 1, 2))


def rotated_feature_align_backward(
    top_grad: Tensor, best_rbboxes: Tensor, bottom_grad: Tensor, spatial_scale: float, points: int
) -> None:
    boxes = _sample_boxes(top_grad, best_rbboxes, spatial_scale, points)
    by_sample = top_grad.permute(0, 2, 3, 1).flatten(0, 2).repeat_interleave(points, 0)
    fill_grad_x("roi_align", by_sample[..., None, None], boxes, _ONE_SAMPLE, bottom_grad)
    bottom_grad.add_(top_grad)


def _places(weight: Tensor, indices: Tensor) -> Tensor:
    """Return where each weight goes in each turned filter, as (filters, turns, inputs, weights)."""
    by_turn = indices.flatten(0, 2).T.long() - 1  # The table counts from 1.
    return by_turn[None, :, None].expand(weight.shape[0], -1, weight.shape[1], -1)


def active_rotated_filter_forward(input: Tensor, indices: Tensor, output: Tensor) -> None:
    """Write a copy of each filter for each turn, with its weights moved as `indices` says."""
    places = _places(input, indices)
    weights = input.flatten(2)[:, None].expand_as(places)
    fill(output, torch.zeros_like(weights).scatter(3, places, weights).reshape(output.shape))


def active_rotated_filter_backward(grad_out: Tensor, indices: Tensor, grad_in: Tensor) -> None:
    places = _places(grad_in, indices)
    fill(grad_in, grad_out.reshape(places.shape).gather(3, places).sum(1).view(grad_in.shape))


def _rolled(pooled: Tensor, rois: Tensor, orientations: int, direction: int) -> Tensor:
    """Roll each group of channels by its box's angle, blending two whole rolls.

    A `direction` of -1 gives the transpose. The angle's sign here ignores `clockwise`, as in mmcv.
    """
    if orientations < 1 or pooled.shape[1] % orientations:
        raise ValueError(
            f"num_orientations must divide the {pooled.shape[1]} channels, got {orientations}"
        )
    steps = widened(rois.detach())[:, 5, None, None, None, None] * orientations / (2 * math.pi)
    whole, groups = steps.floor(), torch.unflatten(widened(pooled), 1, (-1, orientations))
    own = torch.arange(orientations, device=pooled.device)[:, None, None]
    near, far = (
        groups.gather(2, ((own - direction * roll) % orientations).expand_as(groups))
        for roll in (whole.long(), whole.long() - 1)
    )
    return (near * (1 - (steps - whole)) + far * (steps - whole)).flatten(1, 2)


def _riroi_options(
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    num_samples: int,
    num_orientations: int,
    clockwise: bool,
) -> tuple[tuple[Any, ...], int]:
    """Return the options of `roi_align_rotated`, and the number of orientations."""
    size = pooled_height, pooled_width
    return (size, spatial_scale, num_samples, False, bool(clockwise)), num_orientations


def riroi_align_rotated_forward(
    features: Tensor, rois: Tensor, output: Tensor, *options: Any, **named: Any
) -> None:
    given, orientations = _riroi_options(*options, **named)
    pooled = torch.zeros_like(output)
    fill_output(pooled, "roi_align_rotated", features, rois, given)
    fill(output, _rolled(pooled, rois, orientations, 1))


def riroi_align_rotated_backward(
    top_grad: Tensor, rois: Tensor, bottom_grad: Tensor, *options: Any, **named: Any
) -> None:
    given, orientations = _riroi_options(*options, **named)
    grad = _rolled(top_grad, rois, orientations, -1)
    fill_grad_x("roi_align_rotated", grad, rois, given, bottom_grad)
