"""These functions place a box's samples along one axis, or find and weigh the pixels of its bins.

Whatever describes the bins broadcasts to (K, classes, PH, PW). Axis 0 is y, and axis 1 is x.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roikernels._core.geometry import RoiGeometry
from roikernels._geometry.precise import pixels_under
from roikernels._geometry.taps import Axis
from roikernels.torch._ops.library import is_jit_tracing

# Adaptive samples are over half a pixel apart, so no more than this many are near any one pixel.
_NEAR_SAMPLES = 6


class TensorMath:
    """This gives the formulas of `_geometry` NumPy's functions for tensors, as ONNX has them.

    A `floor` often follows, so results must round as NumPy's do in whatever compiles the graph.
    """

    floor, ceil, sqrt = torch.floor, torch.ceil, torch.sqrt

    @staticmethod
    def fmin(values: Tensor, bound: Any) -> Tensor:
        return torch.where(values <= bound, values, bound)

    @staticmethod
    def fmax(values: Tensor, bound: Any) -> Tensor:
        return torch.where(values >= bound, values, bound)

    @staticmethod
    def trunc(values: Tensor) -> Tensor:
        return values.sign() * values.abs().floor()

    @staticmethod
    def multiply(values: Tensor, factor: Any) -> Tensor:
        """Multiply between two selections, which stop a compiler from merging it with a sum."""
        return TensorMath.fmin(TensorMath.fmin(values, 2.0**100) * factor, 2.0**100)

    @staticmethod
    def divide(values: Tensor, count: int) -> Tensor:
        """Divide by a small whole number, even where `/` is a product with the reciprocal.

        Two steps of long division are exact, and leave too little for that product to spoil.
        """
        quotient: Any = 0
        for unit in (1.0, 2.0**-12) if count & (count - 1) else ():
            digits = (values.detach() * (1 / (unit * count))).round() * unit
            quotient, values = quotient + digits, values - digits * count
        exact: Tensor = quotient + values / count
        return exact


class Regions(NamedTuple):
    """These boxes are all valid, and have the type in which sums are taken."""

    boxes: Tensor
    image: Tensor
    level: Tensor
    offsets: Tensor | None


class Samples(NamedTuple):
    """A position is held as the pixels on either side, the upper's share, and whether it counts."""

    lower: Tensor
    upper: Tensor
    share: Tensor
    kept: Tensor


class PixelRange(NamedTuple):
    """Each bin reads `count` pixels from `first` on, whose `weights` lie from `start` on."""

    first: Tensor
    count: Tensor  # type: ignore[assignment]
    start: Tensor
    weights: Tensor | None


def numbers(count: Any, like: Tensor) -> Tensor:
    """Return 0 up to `count`, with the type and device of `like`."""
    return torch.arange(count, device=like.device).to(like.dtype)


def constants(values: Sequence[float], like: Tensor) -> Tensor:
    """Return the values as a tensor without `torch.tensor`, which a decomposition may not call."""
    return torch.stack([like.new_full((), value) for value in values])


def broadcast(*tensors: Tensor) -> tuple[Tensor, ...]:
    return torch.broadcast_tensors(*tensors)  # type: ignore[no-any-return, no-untyped-call]


def as_size(count: Tensor, least: int = 0) -> Any:
    """Return a number as a size. This waits for the device, and a graph keeps it free."""
    if is_jit_tracing():
        return count
    size = count.item()
    torch._check(size >= least)
    return size


def enumerated(counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """List the items of groups of these sizes.

    Return each item's group and its number within that, and where each group starts.
    """
    ends, total = counts.cumsum(0), as_size(counts.sum())
    # repeat_interleave would do, but its form in ONNX compares every item with every group.
    passed = counts.new_zeros(total + 1).scatter_add(0, ends, torch.ones_like(ends))
    group, starts = passed.cumsum(0)[:total], ends - counts
    return group, numbers(total, counts) - starts[group], starts


def side_of(maps: list[Tensor], axis: int, level: Tensor) -> Tensor:
    """Return the height or width of each box's map."""
    sides = torch.stack([numbers(x.shape[2 + axis], level)[-1] + 1 for x in maps])
    return sides[level][:, None, None, None]


def bins_of(
    geometry: RoiGeometry, maps: list[Tensor], regions: Regions, axis: int
) -> tuple[Axis, Tensor]:
    """Return one axis of the boxes, and the numbers of the bins along it."""
    boxes, bins, scale = regions.boxes[..., None, None, None], geometry.size[axis], geometry.scales
    own = constants(scale, boxes)[regions.level][:, None, None, None] if maps[1:] else scale[0]
    side, edges = side_of(maps, axis, regions.level), (boxes[:, 1 - axis], boxes[:, 3 - axis])
    return Axis(*edges, own, bins, side.to(boxes.dtype)), numbers_along(bins, axis, boxes)


def numbers_along(count: int, axis: int, like: Tensor) -> Tensor:
    """Return 0 up to `count` along the last axis for x, or along the one before for y."""
    return numbers(count, like) if axis else numbers(count, like)[:, None]


def _clamped(position: Tensor, last: Tensor) -> Tensor:
    """Clamp to the pixels, a NaN to the first. The derivative there is to the right."""
    return torch.where(position >= 0, torch.where(position < last, position, last), 0.0)


def locate(position: Tensor, last: Tensor, margin: Any) -> Samples:
    """Clamp positions to the pixels, and keep those that were within `margin` of them."""
    clamped = _clamped(position, last)
    lower = clamped.detach().floor()
    kept = (position >= -margin) & (position <= last + margin)
    return Samples(lower.long(), torch.minimum(lower + 1, last).long(), clamped - lower, kept)


def stated_samples(origin: Tensor, width: Tensor, side: Tensor, count: int, axis: int) -> Samples:
    """Place RoIAlign's samples in bins that each have `count` along the axis."""
    origin, width, side = (a[..., None, None] for a in (origin, width, side))
    ahead = TensorMath.divide((numbers_along(count, axis, origin) + 0.5) * width, count)
    return locate(origin + ahead, side - 1, 1)


def weighed(first: Tensor, count: Tensor, weigh: Callable[..., Tensor], *per_bin: Tensor) -> Any:
    """Return a `PixelRange`. `weigh` takes each bin's pixels, and the bin's values in `per_bin`."""
    first, count, *values = broadcast(first.detach(), count.detach(), *per_bin)
    own, number, start = enumerated(count.long().flatten())
    weights = weigh(first.flatten()[own] + number, *[a.flatten()[own] for a in values])
    return PixelRange(first.long(), count.long(), start.reshape(count.shape), weights)


def _sampled_weight(pixel: Tensor, *of_bins: Tensor) -> Tensor:
    """Return the weight that the adaptive samples of a bin give to a pixel."""
    pixel, origin, width, count, last = (a[:, None] for a in (pixel, *of_bins))
    step = torch.where(count > 1, width.detach() / count, 1.0)
    first = ((pixel - 1 - origin.detach()) / step - 0.5).floor().clamp(min=0)
    near = first + numbers(_NEAR_SAMPLES, first)
    position = origin + (near + 0.5) * width / count
    beyond = _clamped(position, last) - pixel
    is_read = (near < count) & (position >= -1) & (position <= last + 1)
    is_read = is_read & (beyond >= -1) & (beyond < 1)
    return (torch.where(is_read, torch.where(beyond < 0, 1 + beyond, 1 - beyond), 0.0) / count).sum(
        1
    )


def sampled_pixels(origin: Tensor, width: Tensor, side: Tensor) -> Any:
    """Return the pixels under RoIAlign's adaptive samples, and their weights."""
    count, last = width.detach().ceil(), side - 1
    low, high = (origin + centre * width / count for centre in (0.5, count - 0.5))
    first, stop = _clamped(low, last).floor(), torch.minimum(_clamped(high, last).floor() + 2, side)
    pixels = torch.where((count > 0) & (high >= -1) & (low <= side), stop - first, 0.0)
    return weighed(first, pixels, _sampled_weight, origin, width, count, last)


def _integrated_weight(pixel: Tensor, low: Tensor, ahead: Tensor, width: Tensor) -> Tensor:
    """Return the mean of a pixel's hat function over a bin that starts `ahead` of `low`."""
    start = (low - pixel) + ahead
    # Dividing by the rounded ends' own distance keeps a bin far smaller than a pixel accurate.
    end = start + width.clamp(min=2.0**-20)
    under = start.clamp(-1, 1), end.clamp(-1, 1)
    falling = under[0].clamp(min=0), under[1].clamp(min=0)
    rising = under[0] - falling[0], under[1] - falling[1]
    area = (falling[1] - falling[0]) * (1 - (falling[0] + falling[1]) / 2)
    area = area + (rising[1] - rising[0]) * (1 + (rising[0] + rising[1]) / 2)
    return area / (end - start).clamp(min=2.0**-24)


def precise_bins(axis: Axis, number: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the box's scaled low edge, how far ahead of it each bin starts, and their width."""
    low = axis.low * axis.scale
    width = (axis.high * axis.scale - low) / axis.bins
    return low, number * width, width


def integrated_pixels(axis: Axis, number: Tensor) -> Any:
    """Return the pixels whose hat functions a bin covers, and the mean of each over it."""
    low, ahead, width = precise_bins(axis, number)
    pixels = pixels_under(TensorMath, low + ahead, width, axis.side)
    return weighed(*pixels, _integrated_weight, low, ahead, width)
