"""torchvision's pooler for feature pyramids."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from roikernels.torch._calls import of_one_type
from roikernels.torch._drop_in import pool
from roikernels.torch._modules import Configured

_EPS = 1e-6


class _LevelMapper:
    """Equation 1 of the FPN paper, counted from `k_min`. The names are those of torchvision."""

    def __init__(self, k_min: int, k_max: int, s0: float, lvl0: int) -> None:
        self.k_min, self.k_max, self.s0, self.lvl0, self.eps = k_min, k_max, s0, lvl0, _EPS

    def __call__(self, boxlists: Sequence[Tensor]) -> Tensor:
        boxes = torch.cat(list(boxlists)).detach()
        boxes = boxes.to(torch.promote_types(boxes.dtype, torch.float32))
        side = (boxes[:, 2:] - boxes[:, :2]).prod(1).clamp(min=0).sqrt()
        level = (self.lvl0 + torch.log2(side / self.s0) + self.eps).floor()
        return level.clamp(self.k_min, self.k_max).long() - self.k_min

    def is_built_in(self, scales: Sequence[float]) -> bool:
        """Whether `multiscale_roi_align` makes the same choice, so that none need be passed."""
        halvings = [2.0**-level for level in range(self.k_min, self.k_max + 1)]
        return list(scales) == halvings and self.eps == _EPS and isinstance(self.lvl0, int)


def _level_of(rows: int, image_rows: int) -> int:
    """The k for which 2**-k is nearest to rows / image_rows, on a log scale."""
    level = -8
    while level < 64 and 2 * rows * rows * 4 ** (level + 8) < image_rows * image_rows * 4**8:
        level += 1
    return level


class MultiScaleRoIAlign(Configured):
    """`torchvision.ops.MultiScaleRoIAlign`, with all levels pooled in one call.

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
        From the list of boxes to their positions in the pyramid. The first call sets both
        attributes unless both are set already.

    Examples
    --------
    >>> import torch
    >>> from roikernels.torch.vision import MultiScaleRoIAlign
    >>> pool = MultiScaleRoIAlign(["p2", "p3"], 7, 2)
    >>> x = {"p2": torch.ones(1, 8, 16, 16), "p3": torch.ones(1, 8, 8, 8)}
    >>> pool(x, [torch.tensor([[4.0, 4, 40, 30]])], [(64, 64)]).shape, pool.scales
    (torch.Size([1, 8, 7, 7]), [0.25, 0.125])
    """

    featmap_names: list[str]
    output_size: tuple[int, ...]
    sampling_ratio: int

    def __init__(
        self,
        featmap_names: list[str],
        output_size: int | Sequence[int],
        sampling_ratio: int,
        *,
        canonical_scale: int = 224,
        canonical_level: int = 4,
    ) -> None:
        size = tuple(output_size) if isinstance(output_size, Sequence) else (output_size,) * 2
        super().__init__(
            featmap_names=featmap_names, output_size=size, sampling_ratio=sampling_ratio
        )
        self.canonical_scale, self.canonical_level = canonical_scale, canonical_level
        self.scales: list[float] | None = None
        self.map_levels: Callable[[Sequence[Tensor]], Tensor] | None = None

    def forward(
        self,
        x: Mapping[str, Tensor],
        boxes: Sequence[Tensor],
        image_shapes: Sequence[tuple[int, int]],
    ) -> Tensor:
        """Pool one (k, 4) set of boxes per image, given each image's (height, width)."""
        maps = [level for name, level in x.items() if name in self.featmap_names]
        if not maps:
            raise ValueError(f"x must hold one of {self.featmap_names}, got {list(x)}")
        if self.scales is None or self.map_levels is None:
            if not image_shapes:
                raise ValueError("image_shapes must hold each image's (height, width), got none")
            height = max([shape[0] for shape in image_shapes])
            found = [_level_of(level.shape[-2], height) for level in maps]
            self.scales = [2.0**-level for level in found]
            self.map_levels = _LevelMapper(
                found[0], found[-1], self.canonical_scale, self.canonical_level
            )

        dtype, mapper = maps[0].dtype, self.map_levels
        maps, scales = of_one_type(maps), self.scales[: len(maps)]
        given = maps, self.output_size, scales, self.sampling_ratio, False
        if len(maps) == 1:
            return pool("roi_align", maps[0], boxes, (given[1], scales[0], *given[3:]))
        if type(mapper) is _LevelMapper and mapper.is_built_in(scales):
            given_all = (*given, mapper.s0, mapper.lvl0, None)
            return pool("multiscale_roi_align", maps, boxes, given_all).to(dtype)

        # Where the pyramid has gaps, torchvision still counts one map per level from the finest,
        # and gives zeros for a box whose count runs past the last map. Trained models expect that.
        wanted = mapper(boxes)
        levels = wanted.clamp(0, len(maps) - 1)
        rule = self.canonical_scale, 0, levels
        pooled = pool("multiscale_roi_align", maps, boxes, (*given, *rule), levels)
        missing = (levels != wanted).to(pooled.device, non_blocking=True)
        return pooled.masked_fill(missing[:, None, None, None], 0).to(dtype)
