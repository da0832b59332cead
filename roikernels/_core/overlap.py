"""This protocol says what overlaps and suppression ask of a back end.

Boxes are (K, 4) upright or (K, 5) rotated. On the CPU they are finite, C-contiguous and in `real`,
and no score is NaN. On a GPU every input has any strides, type and values.
"""

from typing import Any, NamedTuple, Protocol

from roikernels._core.device import DType
from roikernels._core.types import FLOAT64

# Bounds are widened, and the area that must be shared is lessened, by this share. So rounding never
# makes a test of bounds reject a pair that the overlap itself would accept.
SLACK = 2**-7


class PairJob(NamedTuple):
    """This holds the options of a table of overlaps."""

    turn: int | None  # This is None for upright boxes, 1 for clockwise angles, and else -1.
    real: DType
    paired: bool
    over_first: bool

    @property
    def working(self) -> DType:
        """Return the type to compute in, once the boxes are in `real`.

        The rounding error of a rotated edge grows with its box. In float32 that is small beside
        the union's area, but not beside the area of a far smaller first box.
        """
        return FLOAT64 if self.turn and self.over_first else self.real


class SweepJob(NamedTuple):
    """This holds the options of a suppression."""

    turn: int | None
    real: DType
    threshold: float
    keeps_bad: bool  # If set, a non-finite box overlaps nothing, and a NaN score is the highest.

    @property
    def margin(self) -> float:
        """Return the share of a box's upright bounds that its *core* leaves out at each end.

        If two boxes overlap by more than the threshold, their cores meet. Along one axis, upright
        boxes then share over t / (1 + t) of their summed sides. A rotated box has at most the
        share s of its area in the last s of its bounds, for s up to a half.
        """
        t = self.threshold
        return (1 - SLACK) * (t / (1 + t) if self.turn is None else min(t, 0.5) / 2)


class OverlapEngine(Protocol):
    def overlaps(self, job: PairJob, boxes: Any, others: Any, out: Any) -> None:
        """Write the C-contiguous (K, K2) overlaps, or the (K,) paired ones."""

    def gradients(
        self, job: PairJob, grad: Any, boxes: Any, others: Any, outs: tuple[Any, Any]
    ) -> None:
        """Write the C-contiguous gradients of paired rotated `boxes` and `others`, unless None.

        They are computed in float64. In float32, two edges that almost coincide could cross
        anywhere. `grad` is (K,), with any strides and type.
        """

    def suppress(self, job: SweepJob, boxes: Any, scores: Any, groups: Any, kept: Any) -> Any:
        """Write as many kept indices as fit in `kept`, then -1, and return how many they are.

        `groups` can be None and K can be 0. A GPU returns the count as an int64 array of its own.
        """
