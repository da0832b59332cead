"""Deformable attention asks a back end for weighted bilinear samples at given positions.

A *head* is D channels of one image, and a *point* is one of the T samples that a query takes of a
head. Every array is C-contiguous, floating and not empty, though `value` can have no pixels:

    value, grad_value            (N, S, M, D)
    locations, grad_locations    (N, Q, M, T, 2)
    weights, grad_weights        (N, Q, M, T)
    out, grad                    (N, Q, M, D)
"""

from typing import Any, NamedTuple, Protocol

from roikernels._core.device import DeviceArray, DType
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
