"""This module holds the checked options of `crop`, and the protocol of its engine."""

from dataclasses import dataclass
from typing import Any, Protocol

from roikernels._core.device import DType
from roikernels._core.geometry import BoxKind, RoiGeometry

# Along each axis a pixel may always take this many samples, and more if the picture is large.
ALLOWED_SAMPLES = 16
SAMPLE_SLACK = 2.0**-10  # A whole scale that was rounded up by less takes no further sample.
# A matrix has no inverse if its determinant is below this share of the terms that it sums.
LEAST_DETERMINANT = 2.0**-48


@dataclass(frozen=True)
class Cropping(RoiGeometry):
    """This holds the checked options. Each tuple has a number for each output channel."""

    kind: BoxKind
    keep_aspect: bool
    antialias: bool
    replicate: bool
    channels: tuple[int, ...]
    fill: tuple[float, ...]
    mean: tuple[float, ...]
    gain: tuple[float, ...]  # 1 / std
    dtype: DType
    real: DType  # Weights and sums have this type.
    channels_first: bool

    @property
    def boxes(self) -> BoxKind:  # type: ignore[override]
        return self.kind


class CropEngine(Protocol):
    """A back end implements `crop` with this one method."""

    def crop(self, cropping: Cropping, picture: Any, regions: Any, results: Any) -> None:
        """Fill `results`, which are the output, the matrices and the widths, all in C order.

        `picture` is (N, H, W, C) in native byte order, with any strides and real type. `regions`
        are `HostBoxes` or `DeviceBoxes`. There is at least one, but there may be no output channel.
        """
