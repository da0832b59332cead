"""Holds the RoI operators as modules."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from roikernels._inputs import limits, options
from roikernels._ops.psroi import describe_deformable
from roikernels._ops.window_call import Sizes
from roikernels.torch import _functions
from roikernels.torch._functions import Boxes, Indices
from roikernels.torch._ops import calls


class Configured(nn.Module):
    """Keeps a module's options as attributes, which can be changed between calls."""

    _function: Any

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, **others: Any) -> None:
        super().__init_subclass__(**others)
        if function:
            cls._function = staticmethod(function)

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._option_names = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())


class _Pooler(Configured):
    """Runs the function that its subclass names, with the options that it was built with."""

    def __init__(self, *options: Any) -> None:
        """Keep `options`, which are in the order of the function's parameters."""
        parameters = inspect.signature(self._function).parameters.values()
        names = [each.name for each in list(parameters)[2:] if each.annotation != Indices]
        super().__init__(**dict(zip(names, options, strict=True)))

    # No parameter of a `forward` is keyword-only, since the TorchScript exporter to ONNX passes the
    # defaults by position.
    def forward(
        self, x: Any, boxes: Boxes, image_index: Indices = None, boxes_per_image: Indices = None
    ) -> Any:
        """Pool `boxes` from `x`, in any of the forms that the function takes."""
        images = {"image_index": image_index, "boxes_per_image": boxes_per_image}
        return self._function(x, boxes, **images, **self._options())


class RoIAlign(_Pooler, function=_functions.roi_align):
    """Runs `roikernels.roi_align` when called with `(x, boxes)`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> pool = rkt.RoIAlign(7, spatial_scale=1 / 4, sampling_ratio=2)
    >>> pool(torch.ones(1, 8, 16, 16), torch.tensor([[4.0, 4, 40, 30]])).shape
    torch.Size([1, 8, 7, 7])
    """

    def __init__(
        self,
        output_size: Sizes,
        *,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        aligned: bool = True,
        channel_axis: int = 1,
    ) -> None:
        super().__init__(output_size, spatial_scale, sampling_ratio, aligned, channel_axis)


class PSRoIAlign(_Pooler, function=_functions.psroi_align):
    """Runs `roikernels.psroi_align` when called with `(x, boxes)`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> rkt.PSRoIAlign(3)(torch.ones(1, 18, 16, 16), [[2, 2, 12, 9]]).shape
    torch.Size([1, 2, 3, 3])
    """

    def __init__(
        self,
        output_size: Sizes,
        *,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        channel_axis: int = 1,
    ) -> None:
        super().__init__(output_size, spatial_scale, sampling_ratio, channel_axis)


class MultiScaleRoIAlign(_Pooler, function=_functions.multiscale_roi_align):
    """Runs `roikernels.multiscale_roi_align` when called with `(x, boxes)` and any `levels=`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> pool = rkt.MultiScaleRoIAlign(7, spatial_scales=(1 / 4, 1 / 8))
    >>> x = [torch.ones(1, 8, 16, 16), torch.ones(1, 8, 8, 8)]
    >>> pool(x, [[4, 4, 40, 30]], levels=[1]).shape
    torch.Size([1, 8, 7, 7])
    """

    def __init__(
        self,
        output_size: Sizes,
        *,
        spatial_scales: Sequence[float],
        sampling_ratio: int = 0,
        aligned: bool = True,
        canonical_size: float = 224,
        canonical_level: int = 4,
        channel_axis: int = 1,
    ) -> None:
        super().__init__(
            output_size,
            spatial_scales,
            sampling_ratio,
            aligned,
            canonical_size,
            canonical_level,
            channel_axis,
        )

    def forward(
        self,
        x: Sequence[Tensor],
        boxes: Boxes,
        image_index: Indices = None,
        boxes_per_image: Indices = None,
        levels: Indices = None,
    ) -> Any:
        """Pool `boxes` from `x`, in any of the forms that the function takes."""
        images = {"image_index": image_index, "boxes_per_image": boxes_per_image}
        return self._function(x, boxes, levels=levels, **images, **self._options())


class RoIAlignRotated(_Pooler, function=_functions.roi_align_rotated):
    """Runs `roikernels.roi_align_rotated` when called with `(x, boxes)`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> rkt.RoIAlignRotated((2, 6))(torch.ones(1, 8, 16, 16), [[8, 8, 9, 3, 0.5]]).shape
    torch.Size([1, 8, 2, 6])
    """

    def __init__(
        self,
        output_size: Sizes,
        *,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        aligned: bool = True,
        clockwise: bool = False,
        channel_axis: int = 1,
    ) -> None:
        super().__init__(
            output_size, spatial_scale, sampling_ratio, aligned, clockwise, channel_axis
        )


class RoIPool(_Pooler, function=_functions.roi_pool):
    """Runs `roikernels.roi_pool` when called with `(x, boxes)`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> rkt.RoIPool(3)(torch.ones(2, 8, 16, 16), [[2, 2, 12, 9]], image_index=[1]).shape
    torch.Size([1, 8, 3, 3])
    """

    def __init__(
        self, output_size: Sizes, *, spatial_scale: float = 1.0, channel_axis: int = 1
    ) -> None:
        super().__init__(output_size, spatial_scale, channel_axis)


class PSRoIPool(_Pooler, function=_functions.psroi_pool):
    """Runs `roikernels.psroi_pool` when called with `(x, boxes)`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> rkt.PSRoIPool(3)(torch.ones(1, 18, 16, 16), [[2, 2, 12, 9]]).shape
    torch.Size([1, 2, 3, 3])
    """

    def __init__(
        self,
        output_size: Sizes,
        *,
        spatial_scale: float = 1.0,
        convention: str = "paddle",
        channel_axis: int = 1,
    ) -> None:
        super().__init__(output_size, spatial_scale, convention, channel_axis)


class PrRoIPool(_Pooler, function=_functions.prroi_pool):
    """Runs `roikernels.prroi_pool` when called with `(x, boxes)`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> rkt.PrRoIPool(5)(torch.ones(1, 8, 16, 16), [[2, 2, 12, 9]]).shape
    torch.Size([1, 8, 5, 5])
    """

    def __init__(
        self,
        output_size: Sizes,
        *,
        spatial_scale: float = 1.0,
        position_sensitive: bool = False,
        channel_axis: int = 1,
    ) -> None:
        super().__init__(output_size, spatial_scale, position_sensitive, channel_axis)


class RoIPerspectiveTransform(_Pooler, function=_functions.roi_perspective_transform):
    """Runs `roikernels.roi_perspective_transform` when called with `(x, boxes)`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> quad = [[0, 0], [6, 0], [6, 2], [0, 2]]
    >>> rkt.RoIPerspectiveTransform((3, 10))(torch.ones(1, 1, 8, 8), [quad]).width
    tensor([7])
    """

    def __init__(
        self,
        output_size: Sizes,
        *,
        spatial_scale: float = 1.0,
        keep_aspect: bool = True,
        channel_axis: int = 1,
    ) -> None:
        super().__init__(output_size, spatial_scale, keep_aspect, channel_axis)


class PrRoIPool2D(Configured):
    """Runs `prroi_pool` with the interface that ATOM and DiMP import from PreciseRoIPooling.

    The result is contiguous, so that `.view` works on it. A tracker's boxes can leave the map or
    turn inside out while they are refined, so there is no `BoxWarning`.

    Parameters
    ----------
    pooled_height, pooled_width : int
        The bins per box.
    spatial_scale : float
        Multiplies box coordinates to give map pixels, such as 1/16.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> rois = torch.tensor([[0.0, 0, 0, 4, 4]], requires_grad=True)
    >>> rkt.PrRoIPool2D(1, 1, 0.5)(torch.arange(16.0).reshape(1, 1, 4, 4), rois).sum().backward()
    >>> rois.grad
    tensor([[0.0000, 0.2500, 1.0000, 0.2500, 1.0000]])
    """

    def __init__(self, pooled_height: int, pooled_width: int, spatial_scale: float) -> None:
        super().__init__(
            pooled_height=int(pooled_height),
            pooled_width=int(pooled_width),
            spatial_scale=float(spatial_scale),
        )

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        """Pool (K, 5) rows of image, x1, y1, x2, y2 from (N, C, H, W) features."""
        height, width, scale = self._options().values()
        given = (height, width), scale, False
        return calls.pool("prroi_pool", features, rois, given, drop_in=True)


class DeformablePSRoIPool(Configured):
    """Pools each box, predicts an offset for each bin from that, and pools again with the offsets.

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
        Maps a box's flattened (C_out, PH, PW) values to its flattened (2, PH, PW) offsets.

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
        if "convention" not in state:  # Release 0.1.0 pickled it.
            *names, last = state["_option_names"]
            state = state | {"convention": "paddle", "_option_names": (*names, "convention", last)}
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def forward(
        self,
        x: Tensor,
        boxes: Boxes,
        image_index: Indices = None,
        boxes_per_image: Indices = None,
    ) -> Tensor:
        """Pool `boxes` from `x`, in any of the forms that the function takes."""
        given = {"image_index": image_index, "boxes_per_image": boxes_per_image, **self._options()}
        rigid = _functions.deformable_psroi_pool(x, boxes, None, **given)
        _check_channels(x, self.channel_axis, self.in_channels)
        rigid = rigid.movedim(self.channel_axis, 1)
        shape = 2, rigid.shape[2], rigid.shape[3]
        offsets = self.predictor(rigid.flatten(1)).unflatten(1, shape)
        return _functions.deformable_psroi_pool(x, boxes, offsets, **given)


@torch.fx.wrap
def _check_channels(x: Tensor, channel_axis: int, channels: int) -> None:
    if x.shape[channel_axis] != channels:
        raise ValueError(f"x must have in_channels={channels} channels, got shape {tuple(x.shape)}")
