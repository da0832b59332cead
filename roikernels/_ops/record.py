"""What an operator is. The checks, the self-check, the frameworks and the tests all read this."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from roikernels._core.device import DType, Shape
from roikernels._core.geometry import BoxKind


@dataclass(frozen=True)
class Extra:
    """A result after the pooled one. It has no gradient."""

    shape: Callable[[Shape], Shape]  # from the pooled result's, both with channels first
    dtype: Callable[[DType], DType]  # from the type of the sums
    has_channel_axis: bool = False  # and so follows `channel_axis` and the memory order


@dataclass(frozen=True, eq=False)
class Operator:
    """A pooling operator: one public function and its `_backward`."""

    name: str
    # The frozen dataclass of its checked options. It states the engine and the kind of box.
    geometry: Any
    # Checks the public options, which it names as the function does, and returns a `geometry`.
    # A window operator's first takes the rank. A pyramid's also takes `x` and `levels`.
    describe: Callable[..., Any]
    sample: dict[str, Any]  # the options of a small call
    gradients: tuple[str, ...] = ("x",)  # what `wrt` may name
    inputs: tuple[str, ...] = ()  # arrays beside `x`, the boxes and their images
    pyramid: bool = False  # `x` is a list of maps
    maximum: bool = False  # keeps the type of `x`, and its gradient follows an argmax
    extras: tuple[Extra, ...] = ()
    results: Any = None  # the named tuple of the pooled result and the extras

    @property
    def boxes(self) -> BoxKind | None:
        """None for a window operator."""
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
    """An operator that pools no map, and so reads its own arguments."""

    name: str
    arrays: tuple[str, ...]  # those of its arguments. The device of the first decides
    sample: Callable[[Any], dict[str, Any]]  # a small call's arguments, from a NumPy Generator
    gradients: tuple[str, ...] = ()  # what `wrt` may name. With none, it has no `_backward`
    is_linear: bool = False  # in the first array, whose own gradient then needs only its shape
    # The arrays that come in any form that a pooling operator's boxes can.
    box_kinds: dict[str, BoxKind] = field(default_factory=dict)
    results: Any = None  # the named tuple, if there are several


Record = Operator | ArrayOperator
