"""Deformable attention and convolution ask a back end for bilinear samples at given positions.

A *head* is D channels of one image, and a *point* is one of the T samples that a query takes of a
head. Every array is C-contiguous, floating and not empty, though `value` can have no pixels:

    value, grad_value            (N, S, M, D)
    locations, grad_locations    (N, Q, M, T, 2)
    weights, grad_weights        (N, Q, M, T)
    out, grad                    (N, Q, M, D)

A convolution has one level. Its heads are its offset groups, its queries are a run of output pixels
and its points are its kernel's taps. Positions are in pixels, and samples are not summed:

    value, sums                  (N, M * D, H, W), with the channels innermost
    offsets, and their gradient  (N, M * T * 2, OH, OW), with y before x
    mask, and its gradient       (N, M * T, OH, OW)
    columns, grad                flat, beginning with (N, Q, T, M, D), in the type of `value`
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from roikernels._core.device import DeviceArray, DType, HostArray
from roikernels._core.geometry import Size

MOST_LEVELS = 32


class PointsJob(NamedTuple):
    """This holds the sizes of one call."""

    images: int
    pixels: int
    heads: int
    channels: int
    queries: int
    points: tuple[int, ...]  # Each level has this many points, and they sum to T.
    # These are checked, unless they are on the GPU, as (L, 2) of any type and strides.
    shapes: tuple[Size, ...] | DeviceArray
    real: DType  # Positions and sums have this type.


class PointGradients(NamedTuple):
    """Each gradient has its input's type, or is None if it is not wanted."""

    value: Any = None
    locations: Any = None
    weights: Any = None


class Grid(NamedTuple):
    """This says where a convolution's taps lie before they are moved. Each pair is y, then x."""

    size: Size  # This is the output's.
    kernel: Size
    stride: Size
    padding: Size
    dilation: Size

    def positions(self, first: int, count: int, real: DType) -> tuple[HostArray, HostArray]:
        """Return the first taps of some output pixels, (2, count), and the steps to all, (2, T)."""
        stride, padding, dilation = np.array(self[2:])[..., None]
        corners = np.divmod(np.arange(first, first + count), self.size[1]) * stride - padding
        taps = np.divmod(np.arange(self.kernel[0] * self.kernel[1]), self.kernel[1]) * dilation
        return corners.astype(real), taps.astype(real)


class ColumnsJob(NamedTuple):
    """This holds the sizes of one tile of a convolution."""

    images: int
    queries: int
    first: int  # Its queries begin at this output pixel of each image.
    sides: Size
    heads: int
    channels: int
    grid: Grid
    real: DType


class PointsEngine(Protocol):
    def forward(self, job: PointsJob, value: Any, locations: Any, weights: Any, out: Any) -> None:
        """Write every element of `out`."""

    def backward(
        self,
        job: PointsJob,
        grad: Any,
        value: Any,
        locations: Any,
        weights: Any,
        gradients: PointGradients,
    ) -> None:
        """Write the gradients that are wanted.

        `value` is None if only its own gradient is. `grad` has the type of `value`, or `real`.
        """

    def sample(self, job: ColumnsJob, value: Any, moves: list[Any], columns: Any) -> None:
        """Write a tile's columns. `moves` are the offsets, and the mask or None."""

    def sample_gradients(
        self, job: ColumnsJob, value: Any, moves: list[Any], grad: Any, gradients: list[Any]
    ) -> None:
        """Write a tile's part of the gradients of `moves`. One that is not wanted is None."""

    def spread(self, job: ColumnsJob, moves: list[Any], grad: Any, sums: Any) -> None:
        """Add a tile's terms to the gradient of the value, which an image's first tile starts.

        `sums` is float64 on the CPU, and `real` on a GPU.
        """
