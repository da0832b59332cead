"""An op of a pooling operator.

It takes its data, the operator's regions and options, `channel_axis`, and then options of its own.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roikernels._ops.record import Operator
from roikernels.torch._ops.arguments import Arguments
from roikernels.torch._ops.library import LIBRARY, Direction, Op


class PoolingOp(Op):
    """`data` and `own` are declarations, as in a schema."""

    operator: Operator
    recorded_as: "PoolingOp"

    def __init__(
        self,
        shared: Arguments,
        suffix: str,
        direction: Direction,
        data: list[str],
        own: list[str],
        returns: str,
    ) -> None:
        arrays, options = [*data, *shared.regions], [*shared.options, "int channel_axis", *own]
        has_boxes = not shared.is_window
        super().__init__(shared.operator, suffix, direction, arrays, options, returns, has_boxes)
        self.shared, self.regions = shared, slice(len(data), len(arrays))
        self.options = slice(len(arrays), len(arrays) + len(shared.options))
        if not has_boxes:
            return
        batched = self._refuse_batch if "Tensor[] x" in data else self.uploading
        if returns == "Tensor[]":
            LIBRARY.define(f"{self.name}_of_level({self.parameters}, int level) -> Tensor")
            LIBRARY.impl(f"{self.name}_of_level", self._one_level, "CompositeImplicitAutograd")
            batched = self._level_by_level
        LIBRARY.impl(self.name, batched, "Batched")

    def geometry(self, arguments: Sequence[Any]) -> Any:
        shared, regions = self.shared, self.regions
        plain = [tuple(v) if type(v) is list else v for v in arguments[self.options]]
        if shared.is_window:
            return shared.geometry(arguments[0].dim() - 2, 1, False, *plain)
        if not self.operator.pyramid:
            return shared.geometry(2, 1, False, *plain)
        maps = len(arguments[regions.start - 1]) if "x" in self.arrays else len(arguments[-2]) // 4
        return shared.geometry(2, maps, arguments[regions.stop - 1] is not None, *plain)

    def _one_level(self, *arguments: Any) -> Any:
        return self.overload(*arguments[:-1])[arguments[-1]]

    def _level_by_level(self, *arguments: Any) -> list[Tensor]:
        one_level = getattr(torch.ops.roikernels, f"{self.operator.name}_grad_x_of_level")
        return [one_level(*arguments, level) for level in range(len(arguments[-2]) // 4)]

    def _refuse_batch(self, *arguments: Any) -> None:
        raise NotImplementedError(
            f"{self.operator.name} has only the first derivative of x with vectorize=True or "
            "is_grads_batched: leave that out, or use torch.func.jacrev"
        )
