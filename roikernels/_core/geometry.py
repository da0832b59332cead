"""A geometry holds an operator's checked options, and says where they put its bins.

Sizes are (height, width). The subclasses of `RoiGeometry` are in `_geometry`, one page each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from roikernels._core.device import HostArray, Shape

Size = tuple[int, int]


@dataclass(frozen=True, eq=False)
class BoxKind:
    """A kind says what the numbers of a box mean. Its functions take boxes as (K, numbers)."""

    numbers: int
    lengths: int  # A scale multiplies this many leading numbers. Any others are angles.
    meaning: str
    unit: tuple[int, ...]  # This is a small box at the map's corner.
    as_points: Shape | None  # One box may also come in this shape.
    # This returns each box's least and greatest x and y.
    bounds: Callable[[HostArray], tuple[HostArray, HostArray]]
    sizes: Callable[[HostArray], HostArray]  # (K, 2): width and height
    are_odd: Callable[[HostArray], HostArray]  # This finds boxes that are usable, but suspect.
    oddity: str  # This completes the warning "3 of 8 boxes ...".
    advice: str
    name: str = "boxes"  # Messages call the argument by this name.
    anchor: str = "x"  # This argument's device decides where the call runs.
    all_off: str = (
        "all boxes lie off the map, whose width is {} and height {}. Check spatial_scale, which "
        "takes box coordinates to the map's pixels, and channel_axis, which must be -1 for "
        "(N, H, W, C)"
    )

    @property
    def is_matrix(self) -> bool:
        """Say whether a box is a (2, 3) or (3, 3) matrix, which never has an image column."""
        return not self.lengths


class Reach(NamedTuple):
    """A box gives no weight to a pixel more than this far before or after its scaled corners."""

    before: float = 1
    after: float = 1
    least_size: float = 0  # A smaller box is stretched to this size.
    offset_scale: float = 0  # Bins move by at most their offset times this times the box's size.


@dataclass(frozen=True, slots=True)
class RoiGeometry:
    """This holds the checked options of an RoI operator."""

    size: Size  # in bins
    scales: tuple[float, ...]  # one per feature map

    boxes: ClassVar[BoxKind]
    groups_option: ClassVar[str] = "output_size"  # This option sets `channel_groups`.

    def engine(self) -> str:
        """Return the name of the engine that runs this operator."""
        raise NotImplementedError

    def channel_groups(self) -> Size:
        """Return (GH, GW). A bin in group (gi, gj) reads channel (c * GH + gi) * GW + gj."""
        return 1, 1

    def least_coarse_side(self) -> float:
        """Return the scaled side that a box needs to go to a coarser map of a pyramid."""
        return 0.0

    def reach(self) -> Reach:
        return Reach()


class WindowAxis(NamedTuple):
    """This describes the windows along one spatial axis. Each holds at least one input cell.

    Window `i` has taps `i * stride - before + t * dilation` for `t < kernel`. A `kernel` of 0
    means adaptive: `floor(i * length / outputs)` up to `ceil((i + 1) * length / outputs)`.
    Adaptive axes whose windows are all alike, global ones too, arrive as plain windows.
    """

    length: int
    outputs: int
    kernel: int
    stride: int = 1
    before: int = 0
    after: int = 0
    dilation: int = 1


class Window(NamedTuple):
    """This describes a call of max_pool, avg_pool or their adaptive forms."""

    axes: tuple[WindowAxis, ...]  # one to three
    maximum: bool
    count_padding: bool = False
    divisor: int = 0  # Unless it is 0, this divides every sum in place of its count of taps.
