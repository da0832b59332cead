"""The RoI operators as modules without parameters."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from roikernels._ops.window_call import Sizes
from roikernels.torch import _regions
from roikernels.torch._regions import Boxes, Indices


class Configured(nn.Module):
    """A module whose options are plain attributes, which can be changed between calls."""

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
    _function: Callable[..., Any]

    def forward(
        self,
        x: Tensor | Sequence[Tensor],
        boxes: Boxes,
        *,
        image_index: Indices = None,
        boxes_per_image: Indices = None,
        **arrays: Indices,
    ) -> Any:
        """Pool `boxes` from `x`, in any of the forms that the function takes."""
        return self._function(
            x,
            boxes,
            image_index=image_index,
            boxes_per_image=boxes_per_image,
            **arrays,
            **self._options(),
        )


class RoIAlign(_Pooler):
    """`roi_align` as a module, called with `(x, boxes)`.

    Parameters
    ----------
    output_size : int or (int, int)
        The bins per box, (PH, PW).
    spatial_scale, sampling_ratio, aligned, channel_axis
        As in `roikernels.roi_align`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> pool = rkt.RoIAlign(7, spatial_scale=1 / 4, sampling_ratio=2)
    >>> pool(torch.ones(1, 8, 16, 16), torch.tensor([[4.0, 4, 40, 30]])).shape
    torch.Size([1, 8, 7, 7])
    """

    _function = staticmethod(_regions.roi_align)

    def __init__(
        self,
        output_size: Sizes,
        *,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        aligned: bool = True,
        channel_axis: int = 1,
    ) -> None:
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
            channel_axis=channel_axis,
        )


class PSRoIAlign(_Pooler):
    """`psroi_align` as a module, called with `(x, boxes)`.

    Parameters
    ----------
    output_size : int or (int, int)
        The bins per box, (PH, PW).
    spatial_scale, sampling_ratio, channel_axis
        As in `roikernels.psroi_align`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> rkt.PSRoIAlign(3)(torch.ones(1, 18, 16, 16), [[2, 2, 12, 9]]).shape
    torch.Size([1, 2, 3, 3])
    """

    _function = staticmethod(_regions.psroi_align)

    def __init__(
        self,
        output_size: Sizes,
        *,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        channel_axis: int = 1,
    ) -> None:
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            channel_axis=channel_axis,
        )


class MultiScaleRoIAlign(_Pooler):
    """`multiscale_roi_align` as a module, called with `(x, boxes)` and optionally `levels=`.

    Parameters
    ----------
    output_size : int or (int, int)
        The bins per box, (PH, PW).
    spatial_scales, sampling_ratio, aligned, canonical_size, canonical_level, channel_axis
        As in `roikernels.multiscale_roi_align`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> pool = rkt.MultiScaleRoIAlign(7, spatial_scales=(1 / 4, 1 / 8))
    >>> x = [torch.ones(1, 8, 16, 16), torch.ones(1, 8, 8, 8)]
    >>> pool(x, [[4, 4, 40, 30]], levels=[1]).shape
    torch.Size([1, 8, 7, 7])
    """

    _function = staticmethod(_regions.multiscale_roi_align)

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
            output_size=output_size,
            spatial_scales=spatial_scales,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
            canonical_size=canonical_size,
            canonical_level=canonical_level,
            channel_axis=channel_axis,
        )


class RoIAlignRotated(_Pooler):
    """`roi_align_rotated` as a module, called with `(x, boxes)`.

    Parameters
    ----------
    output_size : int or (int, int)
        The bins per box, (PH, PW).
    spatial_scale, sampling_ratio, aligned, clockwise, channel_axis
        As in `roikernels.roi_align_rotated`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> rkt.RoIAlignRotated((2, 6))(torch.ones(1, 8, 16, 16), [[8, 8, 9, 3, 0.5]]).shape
    torch.Size([1, 8, 2, 6])
    """

    _function = staticmethod(_regions.roi_align_rotated)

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
            output_size=output_size,
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
            clockwise=clockwise,
            channel_axis=channel_axis,
        )


class RoIPool(_Pooler):
    """`roi_pool` as a module, called with `(x, boxes)`.

    Parameters
    ----------
    output_size : int or (int, int)
        The bins per box, (PH, PW).
    spatial_scale, channel_axis
        As in `roikernels.roi_pool`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> rkt.RoIPool(3)(torch.ones(2, 8, 16, 16), [[2, 2, 12, 9]], image_index=[1]).shape
    torch.Size([1, 8, 3, 3])
    """

    _function = staticmethod(_regions.roi_pool)

    def __init__(
        self, output_size: Sizes, *, spatial_scale: float = 1.0, channel_axis: int = 1
    ) -> None:
        super().__init__(
            output_size=output_size, spatial_scale=spatial_scale, channel_axis=channel_axis
        )


class PSRoIPool(_Pooler):
    """`psroi_pool` as a module, called with `(x, boxes)`.

    Parameters
    ----------
    output_size : int or (int, int)
        The bins per box, (PH, PW).
    spatial_scale, convention, channel_axis
        As in `roikernels.psroi_pool`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> rkt.PSRoIPool(3)(torch.ones(1, 18, 16, 16), [[2, 2, 12, 9]]).shape
    torch.Size([1, 2, 3, 3])
    """

    _function = staticmethod(_regions.psroi_pool)

    def __init__(
        self,
        output_size: Sizes,
        *,
        spatial_scale: float = 1.0,
        convention: str = "paddle",
        channel_axis: int = 1,
    ) -> None:
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            convention=convention,
            channel_axis=channel_axis,
        )


class PrRoIPool(_Pooler):
    """`prroi_pool` as a module, called with `(x, boxes)`.

    Parameters
    ----------
    output_size : int or (int, int)
        The bins per box, (PH, PW).
    spatial_scale, position_sensitive, channel_axis
        As in `roikernels.prroi_pool`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> rkt.PrRoIPool(5)(torch.ones(1, 8, 16, 16), [[2, 2, 12, 9]]).shape
    torch.Size([1, 8, 5, 5])
    """

    _function = staticmethod(_regions.prroi_pool)

    def __init__(
        self,
        output_size: Sizes,
        *,
        spatial_scale: float = 1.0,
        position_sensitive: bool = False,
        channel_axis: int = 1,
    ) -> None:
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            position_sensitive=position_sensitive,
            channel_axis=channel_axis,
        )


class RoIPerspectiveTransform(_Pooler):
    """`roi_perspective_transform` as a module, called with `(x, boxes)`.

    Parameters
    ----------
    output_size : int or (int, int)
        (h, w), at least 2 each.
    spatial_scale, keep_aspect, channel_axis
        As in `roikernels.roi_perspective_transform`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> quad = [[0, 0], [6, 0], [6, 2], [0, 2]]
    >>> rkt.RoIPerspectiveTransform((3, 10))(torch.ones(1, 1, 8, 8), [quad]).width
    tensor([7])
    """

    _function = staticmethod(_regions.roi_perspective_transform)

    def __init__(
        self,
        output_size: Sizes,
        *,
        spatial_scale: float = 1.0,
        keep_aspect: bool = True,
        channel_axis: int = 1,
    ) -> None:
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            keep_aspect=keep_aspect,
            channel_axis=channel_axis,
        )
