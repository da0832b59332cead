"""These functions place the samples along one axis of upright boxes, or weigh its pixels.

A box's edges are (K, 1, 1), bins run along the middle axis, and samples or pixels along the last.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roikernels._geometry.taps import Axis

# Adaptive samples are over half a pixel apart, so no more than this many are near any one pixel.
_NEAR_SAMPLES = 6


class TensorMath:
    """This gives the formulas of `_geometry` NumPy's functions for tensors, as ONNX has them."""

    floor, ceil, sqrt, divide = torch.floor, torch.ceil, torch.sqrt, torch.div

    @staticmethod
    def fmin(values: Tensor, bound: Any) -> Tensor:
        return torch.where(values <= bound, values, bound)

    @staticmethod
    def fmax(values: Tensor, bound: Any) -> Tensor:
        return torch.where(values >= bound, values, bound)

    @staticmethod
    def trunc(values: Tensor) -> Tensor:
        return values.sign() * values.abs().floor()


class Samples(NamedTuple):
    """A position is held as the pixels on either side, the upper's share, and whether it counts."""

    lower: Tensor
    upper: Tensor
    share: Tensor
    kept: Tensor


def numbers(count: Any, like: Tensor) -> Tensor:
    """Return 0 up to `count`, with the type and device of `like`."""
    return torch.arange(count, device=like.device).to(like.dtype)


def constants(values: Sequence[float], like: Tensor) -> Tensor:
    """Return the values as a tensor without `torch.tensor`, which a decomposition may not call."""
    return torch.stack([like.new_full((), value) for value in values])


def locate(position: Tensor, last: Tensor, margin: Any) -> Samples:
    """Clamp positions to the pixels, and keep those that were within `margin` of them.

    A NaN goes to the first pixel. At a whole coordinate the derivative is to the right.
    """
    clamped = torch.where(position >= 0, torch.minimum(position, last), 0.0)
    lower = clamped.detach().floor()
    kept = (position >= -margin) & (position <= last + margin)
    return Samples(lower.long(), torch.minimum(lower + 1, last).long(), clamped - lower, kept)


def stated_samples(origin: Tensor, width: Tensor, samples: int, last: Tensor) -> Samples:
    """Place RoIAlign's samples in bins that each have the same number."""
    return locate(origin + (numbers(samples, origin) + 0.5) * width / samples, last, 1)


def _weight(samples: Samples, pixels: Tensor) -> Tensor:
    lower = torch.where(samples.lower == pixels.long(), 1 - samples.share, 0.0)
    upper = torch.where(samples.upper == pixels.long(), samples.share, 0.0)
    return torch.where(samples.kept, lower + upper, 0.0)


def sampled_weights(samples: int, origin: Tensor, width: Tensor, pixels: Tensor) -> Tensor:
    """Return each pixel's weight in RoIAlign's bins, whose samples are adaptive if 0."""
    last = pixels[-1]
    if samples:
        stated = stated_samples(origin, width, samples, last)
        return _weight(Samples(*[part[..., None] for part in stated]), pixels).mean(2)
    count = width.detach().ceil()
    divisor = count.clamp(min=1)
    step = torch.where(count > 1, width.detach() / divisor, 1.0)
    first = ((pixels - 1 - origin.detach()) / step - 0.5).floor().clamp(min=0)
    near = first[..., None] + numbers(_NEAR_SAMPLES, first)
    position = origin[..., None] + (near + 0.5) * width[..., None] / divisor[..., None]
    weights = _weight(locate(position, last, 1), pixels[:, None])
    return torch.where(near < count[..., None], weights, 0.0).sum(first.dim()) / divisor


def integrated_weights(axis: Axis, number: Tensor, pixels: Tensor) -> Tensor:
    """Return the mean of each pixel's hat function over each bin."""
    low, high = axis.low * axis.scale, axis.high * axis.scale
    width = (high - low) / axis.bins
    start = (low - pixels) + number * width
    # Dividing by the rounded ends' own distance keeps a bin far smaller than a pixel accurate.
    end = start + width.clamp(min=2.0**-20)
    under = start.clamp(-1, 1), end.clamp(-1, 1)
    falling = under[0].clamp(min=0), under[1].clamp(min=0)
    rising = under[0] - falling[0], under[1] - falling[1]
    area = (falling[1] - falling[0]) * (1 - (falling[0] + falling[1]) / 2)
    area = area + (rising[1] - rising[0]) * (1 + (rising[0] + rising[1]) / 2)
    return torch.where(width > 0, area / (end - start).clamp(min=2.0**-24), 0.0)
