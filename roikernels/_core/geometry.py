"""What a back end learns of an operator: its checked options, and where they put its bins.

Sizes are (height, width). The subclasses of `RoiGeometry` are in `_geometry`, one page each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from roikernels._core.device import HostArray, Shape

Size = tuple[int, int]


@dataclass(frozen=True, eq=False)
class BoxKind:
    """What the numbers of a box mean. The functions take (K, numbers)."""

    numbers: int
    lengths: int  # the leading numbers that a scale multiplies; any others are angles
    meaning: str
    unit: tuple[int, ...]  # a small box at the map's corner
    as_points: Shape | None  # another shape in which one box may come
    bounds: Callable[[HostArray], tuple[HostArray, HostArray]]  # the least and greatest x, y
    sizes: Callable[[HostArray], HostArray]  # (K, 2): width and height
    are_odd: Callable[[HostArray], HostArray]  # usable, but probably a mistake
    oddity: str  # completes "3 of 8 boxes ..."
    advice: str
    name: str = "boxes"  # of the argument
    anchor: str = "x"  # the argument whose device decides
    all_off: str = (
        "all boxes lie off the map, whose width is {} and height {}. Check spatial_scale, which "
        "takes box coordinates to the map's pixels, and channel_axis, which must be -1 for "
        "(N, H, W, C)"
    )

    @property
    def is_matrix(self) -> bool:
        """Then it comes as (2, 3) or (3, 3), and never with an image column."""
        return not self.lengths


class Reach(NamedTuple):
    """A box gives no weight to a pixel more than this far before or after its scaled corners."""

    before: float = 1
    after: float = 1
    least_size: float = 0  # a smaller box is stretched to this
    offset_scale: float = 0  # bins move by at most their offset times this times the box's size


@dataclass(frozen=True, slots=True)
class RoiGeometry:
    """The checked options of an RoI operator."""

    size: Size  # in bins
    scales: tuple[float, ...]  # one per feature map

    boxes: ClassVar[BoxKind]
    groups_option: ClassVar[str] = "output_size"  # the option that sets `channel_groups`

    def engine(self) -> str:
        raise NotImplementedError

    def channel_groups(self) -> Size:
        """Output (c, i, j) reads channel (c * GH + gi) * GW + gj, if its bin's group is gi, gj."""
        return 1, 1

    def least_coarse_side(self) -> float:
        """In a pyramid, the least scaled box side that a coarser map takes."""
        return 0.0

    def reach(self) -> Reach:
        return Reach()


class WindowAxis(NamedTuple):
    """The windows along one spatial axis. Each holds at least one input cell.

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
    """max_pool, avg_pool and their adaptive forms."""

    axes: tuple[WindowAxis, ...]  # one to three
    maximum: bool
    count_padding: bool = False
    divisor: int = 0  # of every sum, in place of its taps; 0 is none
