"""Holds the drop-in's pooler for feature pyramids."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from roikernels._inputs import options
from roikernels.torch._modules import Configured
from roikernels.torch._ops.calls import in_widest_type, pool_as_drop_in, without_subclass
from roikernels.torch._ops.library import LIBRARY

_EPS = 1e-6


@dataclass(eq=False)  # `torch.fx` can pass a dataclass as an argument.
class _LevelMapper:
    """Chooses levels by equation 1 of the FPN paper, counted from `k_min`.

    Its fields have torchvision's names, which users read and pickles hold.
    """

    k_min: int
    k_max: int
    s0: float
    lvl0: int
    eps: float = _EPS

    def __call__(self, boxlists: Sequence[Tensor]) -> Tensor:
        boxes = torch.cat([without_subclass(part) for part in boxlists]).detach()
        boxes = boxes.to(torch.promote_types(boxes.dtype, torch.float32))
        side = (boxes[:, 2:] - boxes[:, :2]).prod(1).clamp(min=0).sqrt()
        level = (self.lvl0 + torch.log2(side / self.s0) + self.eps).floor()
        return level.clamp(self.k_min, self.k_max).long() - self.k_min

    def is_built_in(self, scales: Sequence[float]) -> bool:
        """Return whether `multiscale_roi_align` would choose the same levels by itself."""
        halvings = [2.0**-level for level in range(self.k_min, self.k_max + 1)]
        return list(scales) == halvings and self.eps == _EPS and isinstance(self.lvl0, int)


def _level_of(rows: int, image_rows: int) -> int:
    """Return the k for which 2**-k is nearest to rows / image_rows, on a log scale."""
    level = -8
    while level < 64 and 2 * rows * rows * 4 ** (level + 8) < image_rows * image_rows * 4**8:
        level += 1
    return level


class MultiScaleRoIAlign(Configured):
    """Replaces `torchvision.ops.MultiScaleRoIAlign`, and pools all levels in one call.

    Parameters
    ----------
    featmap_names : list of str
        The maps to pool from. They are taken in the order of `x`, which is finest first.
    output_size : int or (int, int)
        The bins per box, (PH, PW).
    sampling_ratio : int
        Samples per bin and axis. With 0 or less there is about one per pixel.
    canonical_scale : int
        The side of the smallest box that goes to `canonical_level`.
    canonical_level : int
        The level whose scale is 1 / 2**canonical_level.

    Attributes
    ----------
    scales : list of float or None
        Each map's scale: the power of two that its height suggests in the first call.
    map_levels : callable or None
        Takes the list of boxes, and returns the index of each one's map. The first call sets both
        attributes unless both are set already.

    Examples
    --------
    >>> import torch, roikernels.torch.vision as vision
    >>> pool = vision.MultiScaleRoIAlign(["p2", "p3"], 7, 2)
    >>> x = {"p2": torch.ones(1, 8, 16, 16), "p3": torch.ones(1, 8, 8, 8)}
    >>> pool(x, [torch.tensor([[4.0, 4, 40, 30]])], [(64, 64)]).shape, pool.scales
    (torch.Size([1, 8, 7, 7]), [0.25, 0.125])
    """

    featmap_names: list[str]
    output_size: tuple[int, int]
    sampling_ratio: int
    scales: list[float] | None

    def __init__(
        self,
        featmap_names: list[str],
        output_size: int | Sequence[int],
        sampling_ratio: int,
        *,
        canonical_scale: int = 224,
        canonical_level: int = 4,
    ) -> None:
        size = options.size(output_size)
        super().__init__(
            featmap_names=featmap_names, output_size=size, sampling_ratio=sampling_ratio
        )
        self.canonical_scale, self.canonical_level = canonical_scale, canonical_level
        self.scales = None
        self.map_levels: Callable[[Sequence[Tensor]], Tensor] | None = None

    def forward(
        self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]
    ) -> Tensor:
        """Pool one (k, 4) set of boxes per image, given each image's (height, width)."""
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._pool(x, boxes, image_shapes)
        maps: list[Tensor] = []
        for name, level in x.items():
            if name in self.featmap_names:
                maps.append(level)
        if len(maps) == 0:
            raise ValueError(f"x must hold one of {self.featmap_names}")
        scales = self.scales
        if scales is None:
            scales = torch.ops.roikernels.vision_scales(maps, [shape[0] for shape in image_shapes])
            self.scales = scales
        rule = float(self.canonical_scale), self.canonical_level
        pooled: Tensor = torch.ops.roikernels.vision_pyramid(
            maps, boxes, self.output_size, self.sampling_ratio, scales, rule[0], rule[1]
        )
        return pooled

    def __prepare_scriptable__(self) -> "MultiScaleRoIAlign":
        if self.scales:
            usual = _usual_mapper(self.scales, self.canonical_scale, self.canonical_level)
            if type(self.map_levels) is not _LevelMapper or vars(self.map_levels) != vars(usual):
                raise NotImplementedError(
                    "a pooler whose scales or map_levels were replaced cannot be scripted"
                )
        return self

    @torch.jit.unused
    def _pool(
        self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]
    ) -> Tensor:
        maps, scales, mapper = _select(x, self.featmap_names), self.scales, self.map_levels
        if scales is None or mapper is None:
            found = _infer_levels(maps, image_shapes, self.canonical_scale, self.canonical_level)
            scales, mapper = found[0], found[1]
            if not isinstance(found, torch.fx.Proxy):
                self.scales, self.map_levels = found
        return _pool_levels(maps, boxes, self.output_size, self.sampling_ratio, scales, mapper)


@torch.fx.wrap
def _select(x: Mapping[str, Tensor], names: list[str]) -> list[Tensor]:
    maps = [level for name, level in x.items() if name in names]
    if not maps:
        raise ValueError(f"x must hold one of {names}, got {list(x)}")
    return maps


@torch.fx.wrap
def _infer_levels(maps: list[Tensor], image_shapes: Any, s0: float, lvl0: int) -> Any:
    """Return each map's scale, judged by its height, and the level mapper for those scales."""
    if not image_shapes:
        raise ValueError("image_shapes must hold each image's (height, width), got none")
    height = max([shape[0] for shape in image_shapes])
    if not isinstance(height, torch.SymInt):
        height = int(height)  # A NumPy or PyTorch integer of 32 bits would overflow below.
    found = [_level_of(level.shape[-2], height) for level in maps]
    return [2.0**-level for level in found], _LevelMapper(found[0], found[-1], s0, lvl0)


@torch.fx.wrap
def _pool_levels(
    maps: list[Tensor], boxes: Any, size: Any, samples: int, scales: list[float], mapper: Any
) -> Tensor:
    dtype, maps, scales = maps[0].dtype, in_widest_type(maps), scales[: len(maps)]
    if len(maps) == 1:
        return pool_as_drop_in("roi_align", maps[0], boxes, (size, scales[0], samples, False))
    given = size, scales, samples, False
    if type(mapper) is _LevelMapper and mapper.is_built_in(scales):
        rule = mapper.s0, mapper.lvl0
        return pool_as_drop_in("multiscale_roi_align", maps, boxes, (*given, *rule), None).to(dtype)

    # Where the pyramid has gaps, torchvision still counts one map per level from the finest, and
    # gives zeros for a box whose count runs past the last map. Trained models expect that.
    wanted = mapper(boxes)
    levels = wanted.clamp(0, len(maps) - 1)
    pooled = pool_as_drop_in("multiscale_roi_align", maps, boxes, (*given, 1.0, 0), levels)
    missing = (levels != wanted).to(pooled.device, non_blocking=True)
    return pooled.masked_fill(missing[:, None, None, None], 0).to(dtype)


def _usual_mapper(scales: list[float], s0: float, lvl0: int) -> _LevelMapper:
    """Return the level mapper that a first call would have made for these scales."""
    return _LevelMapper(-round(math.log2(scales[0])), -round(math.log2(scales[-1])), s0, lvl0)


def _scripted_scales(maps: list[Tensor], heights: list[int]) -> Any:
    return _infer_levels(maps, [[height] for height in heights], 1, 0)[0]


def _scripted_pyramid(maps: list[Tensor], *arguments: Any) -> Tensor:
    boxes, size, samples, scales, s0, lvl0 = arguments
    return _pool_levels(maps, boxes, size, samples, scales, _usual_mapper(scales, s0, lvl0))


# Saved TorchScript names these, so they must never change.
LIBRARY.define("vision_scales(Tensor[] maps, int[] heights) -> float[]")
LIBRARY.define(
    "vision_pyramid(Tensor[] maps, Tensor[] boxes, int[] output_size, int sampling_ratio, "
    "float[] scales, float canonical_scale, int canonical_level) -> Tensor"
)
LIBRARY.impl("vision_scales", _scripted_scales, "CompositeImplicitAutograd")
LIBRARY.impl("vision_pyramid", _scripted_pyramid, "CompositeImplicitAutograd")
