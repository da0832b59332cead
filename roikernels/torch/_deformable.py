"""Deformable pooling that learns its own offsets."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from roikernels._inputs import limits, options
from roikernels._ops.psroi import describe_deformable
from roikernels._ops.window_call import Sizes
from roikernels.torch._modules import Configured
from roikernels.torch._regions import Boxes, Indices, deformable_psroi_pool


class DeformablePSRoIPool(Configured):
    """Pool each box, predict an offset for each bin from that, and pool again with the offsets.

    It is called with `(x, boxes)`. The predictor's last layer starts at zero, so a new module
    pools exactly as `deformable_psroi_pool` does without offsets.

    Parameters
    ----------
    in_channels : int
        The channels of `x`, C_out * GH * GW.
    output_size : int or (int, int)
        The bins per box, (PH, PW).
    hidden_features : int
        The width of the predictor's hidden layer.
    spatial_scale, group_size, sample_per_part, trans_std, convention, channel_axis
        As in `roikernels.deformable_psroi_pool`. With `group_size=1` every channel is pooled.

    Attributes
    ----------
    predictor : torch.nn.Sequential
        From a box's flattened (C_out, PH, PW) values to its flattened (2, PH, PW) offsets.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> pool = rkt.DeformablePSRoIPool(8, 3, group_size=1, sample_per_part=2)
    >>> x, boxes = torch.rand(1, 8, 16, 16), torch.tensor([[2.0, 2, 12, 9]])
    >>> plain = rkt.deformable_psroi_pool(x, boxes, None, 3, group_size=1, sample_per_part=2)
    >>> torch.equal(pool(x, boxes), plain)
    True
    """

    def __init__(
        self,
        in_channels: int,
        output_size: Sizes,
        *,
        hidden_features: int = 256,
        spatial_scale: float = 1.0,
        group_size: Sizes | None = None,
        sample_per_part: int = 1,
        trans_std: float = 0.1,
        convention: str = "paddle",
        channel_axis: int = 1,
    ) -> None:
        checked = describe_deformable(
            output_size, spatial_scale, group_size, sample_per_part, trans_std, convention
        )
        super().__init__(
            output_size=checked.size,
            spatial_scale=spatial_scale,
            group_size=checked.groups,
            sample_per_part=sample_per_part,
            trans_std=trans_std,
            convention=convention,
            channel_axis=options.channel_axis(channel_axis),
        )
        self.in_channels = options.integer(in_channels, "in_channels", 1, limits.RESULT_BYTES)
        hidden = options.integer(hidden_features, "hidden_features", 1, limits.RESULT_BYTES)
        bins, groups = math.prod(checked.size), math.prod(checked.groups)
        if self.in_channels % groups:
            raise ValueError(
                f"in_channels must be a multiple of {groups} for group_size {checked.groups}, "
                f"got {in_channels}. With group_size=1 every bin reads every channel"
            )
        last = nn.Linear(hidden, 2 * bins)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self.predictor = nn.Sequential(
            nn.Linear(self.in_channels // groups * bins, hidden), nn.ReLU(), last
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "convention" not in state:  # pickled by release 0.1.0
            *names, last = state["_option_names"]
            state = state | {"convention": "paddle", "_option_names": (*names, "convention", last)}
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def forward(
        self,
        x: Tensor,
        boxes: Boxes,
        *,
        image_index: Indices = None,
        boxes_per_image: Indices = None,
    ) -> Tensor:
        """Pool `boxes` from `x`, in any of the forms that the function takes."""
        given = {"image_index": image_index, "boxes_per_image": boxes_per_image, **self._options()}
        plain = deformable_psroi_pool(x, boxes, None, **given).movedim(given["channel_axis"], 1)
        _check_channels(x, given["channel_axis"], self.in_channels)
        shape = 2, plain.shape[2], plain.shape[3]
        offsets = self.predictor(plain.flatten(1)).unflatten(1, shape)
        return deformable_psroi_pool(x, boxes, offsets, **given)


@torch.fx.wrap
def _check_channels(x: Tensor, channel_axis: int, channels: int) -> None:
    if x.shape[channel_axis] != channels:
        raise ValueError(f"x must have in_channels={channels} channels, got shape {tuple(x.shape)}")
