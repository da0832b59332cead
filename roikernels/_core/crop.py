"""What `crop` asks of a back end."""

from dataclasses import dataclass
from typing import Any, Protocol

from roikernels._core.device import DType
from roikernels._core.geometry import BoxKind, RoiGeometry

MOST_SAMPLES = 16  # per pixel and axis
SAMPLE_SLACK = 2.0**-10  # so that a whole scale, once rounded, takes no further sample
# A matrix has no inverse if its determinant is below this share of the terms that it sums.
LEAST_DETERMINANT = 2.0**-48


@dataclass(frozen=True, eq=False)
class Cropping(RoiGeometry):
    """The checked options. The tuples have a number for each output channel."""

    kind: BoxKind
    keep_aspect: bool
    antialias: bool
    replicate: bool
    channels: tuple[int, ...]
    fill: tuple[float, ...]
    mean: tuple[float, ...]
    gain: tuple[float, ...]  # 1 / std
    dtype: DType
    real: DType  # of weights and sums
    channels_first: bool

    # Calls with equal options share one of these, so its address is a quick key for their plans.
    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def boxes(self) -> BoxKind:  # type: ignore[override]
        return self.kind


class CropEngine(Protocol):
    """`picture` is (N, H, W, C) in native byte order, with any strides and real type.

    `results` are the output, the matrices and the widths, in C order. There is at least one region,
    but can be no output channel.
    """

    def crop(self, cropping: Cropping, picture: Any, regions: Any, results: Any) -> None:
        """`regions` are `HostBoxes` or `DeviceBoxes`."""
