"""A record says what an operator is. The checks, the frameworks and the tests all read it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from roikernels._core.device import DType, Shape
from roikernels._core.geometry import BoxKind


@dataclass(frozen=True)
class Extra:
    """This describes a result that follows the pooled one, and has no gradient."""

    # This takes the pooled result's shape. Both have channels first.
    shape: Callable[[Shape], Shape]
    dtype: Callable[[DType], DType]  # This takes the type of the sums.
    has_channel_axis: bool = False  # If set, it follows `channel_axis` and the memory order.


@dataclass(frozen=True, eq=False)
class Operator:
    """This describes a pooling operator, which is one public function and its `_backward`."""

    name: str
    # This is the frozen dataclass of its checked options, which names the engine and kind of box.
    geometry: Any
    # This checks the public options, under their own names, and returns a `geometry`. For windows
    # it first takes the number of spatial axes, and for a pyramid also `x` and `levels`.
    describe: Callable[..., Any]
    sample: dict[str, Any]  # These are the options of a small call.
    gradients: tuple[str, ...] = ("x",)  # `wrt` may name these.
    inputs: tuple[str, ...] = ()  # It takes these arrays beside `x`, the boxes and their images.
    pyramid: bool = False  # If set, `x` is a list of maps.
    maximum: bool = False  # If set, it keeps the type of `x`, and its gradient follows an argmax.
    extras: tuple[Extra, ...] = ()
    results: Any = None  # This is the named tuple of the pooled result and the extras.

    @property
    def boxes(self) -> BoxKind | None:
        """Return the kind of box, or None for a window operator."""
        kind: BoxKind | None = self.geometry.boxes
        return kind

    @property
    def arrays(self) -> tuple[str, ...]:
        regions = ("boxes", "image_index", "boxes_per_image", *self.inputs)
        return ("x", *regions) if self.boxes else ("x",)

    @property
    def box_kinds(self) -> dict[str, BoxKind]:
        return {"boxes": self.boxes} if self.boxes else {}

    @property
    def is_linear(self) -> bool:
        return not self.maximum


@dataclass(frozen=True, eq=False)
class ArrayOperator:
    """This describes an operator that pools no map, and so reads its own arguments."""

    name: str
    arrays: tuple[str, ...]  # These arguments are arrays, and the first one's device decides.
    # This draws a small call's arguments from a NumPy Generator.
    sample: Callable[[Any], dict[str, Any]]
    gradients: tuple[str, ...] = ()  # `wrt` may name these. With none, there is no `_backward`.
    # If it is linear in the first array, that array's gradient needs only its shape.
    is_linear: bool = False
    # These arrays may come in any of the forms that a pooling operator's boxes can.
    box_kinds: dict[str, BoxKind] = field(default_factory=dict)
    results: Any = None  # This is the named tuple of its results, if there are several.
    gradient_flag: str | None = None  # Only a call that sets this option, if any, has gradients.


Record = Operator | ArrayOperator
