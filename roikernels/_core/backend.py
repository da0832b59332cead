"""This protocol says what the operators ask of a back end.

Every feature array here, input or output, has the axes (N, C, *spatial) and is dense, aligned to
its element and in native byte order. All those of one call share one memory order: channels
innermost if `channels_last`, else C order. The caller allocates every result, the back end writes
each of its elements, and nothing is empty unless a docstring says so. A back end that `reads_views`
takes features with any strides, and for an RoI operator of any integer type.

Types. Features are float16, bfloat16, float32, float64 or uint8, and for a maximum also any
other integer type or bool. Sums and positions are float64 when the result is, else float32. An
upstream gradient has the type of the features' gradient, or that of the sums.
"""

from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from roikernels._core.crop import CropEngine
from roikernels._core.device import DeviceArray, DType, HostArray, Shape
from roikernels._core.geometry import RoiGeometry, Window
from roikernels._core.overlap import OverlapEngine
from roikernels._core.points import PointsEngine

A_contra = TypeVar("A_contra", contravariant=True)
A = TypeVar("A")


class HostBoxes(NamedTuple):
    """These boxes came from host memory. They are checked and dense, but not yet scaled."""

    coordinates: HostArray  # (K, 4, 5 or 8), in the job's `real`
    image: HostArray  # (K,) int64
    level: HostArray | None  # (K,) int64; None when there is one map


class Batch(NamedTuple, Generic[A]):
    """A CPU engine takes boxes in batches, sorted by image and then downwards for the caches."""

    box: HostArray  # This is each one's row in the caller's boxes.
    image: HostArray
    geometry: A


class DeviceBoxes(NamedTuple):
    """These boxes are on the GPU, where only their shapes can be checked.

    The arrays have any strides and any real type. A box's image is the first that applies: its
    leading column, `image_index`, `boxes_per_image`, the position of its part in `parts`.
    """

    parts: list[DeviceArray]  # each (k, numbers), (k, 1 + numbers) or (k, 4, 2); or empty
    has_image_column: bool
    image_index: DeviceArray | None  # (K,)
    boxes_per_image: DeviceArray | None  # (N,)
    levels: DeviceArray | None  # (K,); None lets each box's size choose


class RoiJob(NamedTuple):
    """A job holds everything about one RoI call except the features and the results."""

    geometry: RoiGeometry
    boxes: HostBoxes | DeviceBoxes
    offsets: Any  # None, or C-contiguous (K, 2 * classes, h, w) in `real`
    shapes: tuple[Shape, ...]  # (N, C, H, W) of each map; N can be 0 with DeviceBoxes
    output_shape: Shape  # (K, channels, PH, PW)
    real: DType  # Positions, weights and sums have this type.
    channels_last: bool


class RoiEngine(Protocol[A_contra]):
    """An engine runs one job, forward or backward."""

    def forward(self, maps: list[Any], out: Any, extras: tuple[Any, ...]) -> None:
        """Pool `maps` into `out`, and write the extra results of the operator's record.

        If there are extras, C can be 0. A maximum's extra is its argmax, and `out` can then be
        None. The argmax is int32 or int64, flat over (N, H, W), and -1 for an empty bin or bad box.
        """

    def backward(self, grad: A_contra, grad_maps: list[Any], argmax: A_contra | None) -> None:
        """Write the gradient of every map. A maximum gets the `argmax` that forward found."""

    def geometry_gradient(self, grad: A_contra, maps: list[Any], out: A_contra) -> None:
        """Write the C-contiguous gradient of any offsets, or else of the boxes.

        That of the boxes is (K, 4), or (K, 5) with zeros first. A bad box gets zeros.
        """


class Backend(Protocol[A]):
    """A back end is NumPy, Numba, or CUDA on one framework's allocator and stream."""

    reads_views: bool

    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> A:
        """Allocate a dense array, possibly without elements. Strides are in bytes."""

    def copy(self, source: A, target: A) -> None:
        """Copy and cast from any strides and real type to a dense array in any axis order."""

    def zero(self, target: A) -> None:
        """Fill a dense array with zeros."""

    def multiply(self, a: A | None, b: A, out: A, addend: A | None) -> None:
        """Set `out` to `a @ b + addend`, as `_core/products.py` describes."""

    def roi_engine(self, job: RoiJob) -> RoiEngine[A]:
        """Prepare the boxes, once for all directions."""

    def points(self) -> PointsEngine: ...
    def overlap(self) -> OverlapEngine: ...
    def crop(self) -> CropEngine: ...

    def window_forward(
        self, window: Window, x: A, out: A, indices: A | None, channels_last: bool
    ) -> None:
        """Pool `x` into `out`. `indices` is int64, flat over the spatial axes of `x`."""

    def window_backward(
        self, window: Window, grad: A, indices: A | None, grad_x: A, channels_last: bool
    ) -> None:
        """Write the gradient of `x`. On the CPU, `indices` out of range raise an IndexError."""
