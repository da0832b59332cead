"""One axis of upright boxes: where its samples lie, or what its bins weigh each pixel.

A box's edges are (K, 1, 1), bins run along the middle axis, and samples or pixels along the last.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roikernels._geometry.align import Align
from roikernels._geometry.whole_pixels import BinMean

# Adaptive samples are over half a pixel apart, so no more than this many are near any one pixel.
_NEAR_SAMPLES = 6


class Samples(NamedTuple):
    """Positions as the pixels on either side, the upper one's share, and whether they count."""

    lower: Tensor
    upper: Tensor
    share: Tensor
    kept: Tensor


def numbers(count: Any, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device).to(like.dtype)


def constants(values: Sequence[float], like: Tensor) -> Tensor:
    """A decomposition may not call `torch.tensor`."""
    return torch.stack([like.new_full((), value) for value in values])


def round_half_away(values: Tensor) -> Tensor:
    whole = values.abs().floor()
    return values.sign() * (whole + (2 * (values.abs() - whole)).floor())


def within(values: Tensor, last: Tensor) -> Tensor:
    """Clamped to the pixels. A NaN becomes the first."""
    return torch.where(values >= 0, torch.minimum(values, last), 0.0)


def locate(position: Tensor, last: Tensor, margin: Any) -> Samples:
    """At a whole coordinate the derivative is to the right."""
    clamped = within(position, last)
    lower = clamped.detach().floor()
    kept = (position >= -margin) & (position <= last + margin)
    return Samples(lower.long(), torch.minimum(lower + 1, last).long(), clamped - lower, kept)


def aligned_bins(
    geometry: Align, low: Tensor, high: Tensor, scale: Any, bins: int
) -> tuple[Tensor, Tensor]:
    """Their origins and their width."""
    shift = 0.5 if geometry.aligned else 0.0
    start = low * scale - shift
    size = (high * scale - shift) - start
    width = (size if geometry.aligned else torch.where(size < 1, 1.0, size)) / bins
    return start + numbers(bins, low)[:, None] * width, width


def stated_samples(origin: Tensor, width: Tensor, samples: int, last: Tensor) -> Samples:
    return locate(origin + (numbers(samples, origin) + 0.5) * width / samples, last, 1)


def _weight(samples: Samples, pixels: Tensor) -> Tensor:
    lower = torch.where(samples.lower == pixels.long(), 1 - samples.share, 0.0)
    upper = torch.where(samples.upper == pixels.long(), samples.share, 0.0)
    return torch.where(samples.kept, lower + upper, 0.0)


def sampled_weights(samples: int, origin: Tensor, width: Tensor, pixels: Tensor) -> Tensor:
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


def integrated_weights(low: Tensor, high: Tensor, bins: int, pixels: Tensor) -> Tensor:
    """Each pixel's hat function, averaged over each bin. The edges are already scaled."""
    width = (high - low) / bins
    start = (low - pixels) + numbers(bins, low)[:, None] * width
    # Dividing by the rounded ends' own distance keeps a bin far smaller than a pixel accurate.
    end = start + width.clamp(min=2.0**-20)
    under = start.clamp(-1, 1), end.clamp(-1, 1)
    falling = under[0].clamp(min=0), under[1].clamp(min=0)
    rising = under[0] - falling[0], under[1] - falling[1]
    area = (falling[1] - falling[0]) * (1 - (falling[0] + falling[1]) / 2)
    area = area + (rising[1] - rising[0]) * (1 + (rising[0] + rising[1]) / 2)
    return torch.where(width > 0, area / (end - start).clamp(min=2.0**-24), 0.0)


def rounded_ranges(low: Tensor, high: Tensor, bins: int, added: int) -> tuple[Tensor, Tensor]:
    """The whole pixels of each bin, between edges that are scaled and then rounded."""
    start, number = round_half_away(low), numbers(bins, low)[:, None]
    width = (round_half_away(high) - start + added).clamp(min=1) / bins
    return (width * number).floor() + start, (width * (number + 1)).ceil() + start


def whole_pixel_weights(
    geometry: BinMean, low: Tensor, high: Tensor, bins: int, pixels: Tensor
) -> Tensor:
    scale, number = geometry.scales[0], numbers(bins, low)[:, None]
    if geometry.round_after_scaling:
        first, stop = rounded_ranges(low * scale, high * scale, bins, 0)
        stop = torch.minimum(stop, pixels[-1])
    else:
        start = round_half_away(low) * scale
        width = ((round_half_away(high) + 1) * scale - start).clamp(min=0.1) / bins
        first, stop = (width * number + start).floor(), (width * (number + 1) + start).ceil()
    taken = ((pixels >= first) & (pixels < stop)).to(low.dtype)
    return taken / taken.sum(2, keepdim=True).clamp(min=1)
