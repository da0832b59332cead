"""The module that trackers import from PreciseRoIPooling."""

from torch import Tensor

from roikernels.torch._modules import Configured
from roikernels.torch._ops import calls


class PrRoIPool2D(Configured):
    """`prroi_pool` with the interface that ATOM and DiMP use, called with `(features, rois)`.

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
