"""Defines the form that the ops of all pooling operators share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roikernels._ops.record import Operator
from roikernels.torch._ops.arguments import Arguments
from roikernels.torch._ops.library import LIBRARY, Op, Rules


class PoolingOp(Op):
    """Registers one op of a pooling operator.

    The op takes `data`, the operator's regions and options, `channel_axis`, and then options of its
    `own`. `data` and `own` are declarations, as in a schema. `regions` and `options` are slices of
    its arguments.
    """

    operator: Operator
    recorded_as: "PoolingOp"

    def __init__(
        self,
        shared: Arguments,
        suffix: str,
        rules: Rules,
        data: list[str],
        own: list[str],
        returns: str,
    ) -> None:
        arrays, options = [*data, *shared.regions], [*shared.options, "int channel_axis", *own]
        has_boxes = not shared.is_window
        super().__init__(shared.operator, suffix, rules, arrays, options, returns, has_boxes)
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
        """Check the options among the op's arguments, and return their geometry."""
        shared, regions = self.shared, self.regions
        values = [tuple(v) if type(v) is list else v for v in arguments[self.options]]
        if shared.is_window:
            return shared.geometry(arguments[0].dim() - 2, 1, False, *values)
        if not self.operator.pyramid:
            return shared.geometry(2, 1, False, *values)
        maps = len(arguments[regions.start - 1]) if "x" in self.arrays else len(arguments[-2]) // 4
        return shared.geometry(2, maps, arguments[regions.stop - 1] is not None, *values)

    def _one_level(self, *arguments: Any) -> Any:
        return self.overload(*arguments[:-1])[arguments[-1]]

    def _level_by_level(self, *arguments: Any) -> list[Tensor]:
        """Return a pyramid's gradients one at a time, since PyTorch cannot batch a list result."""
        one_level = getattr(torch.ops.roikernels, f"{self.operator.name}_grad_x_of_level")
        return [one_level(*arguments, level) for level in range(len(arguments[-2]) // 4)]

    def _refuse_batch(self, *arguments: Any) -> None:
        raise NotImplementedError(
            f"{self.operator.name} has only the first derivative of x with vectorize=True or "
            "is_grads_batched: leave that out, or use torch.func.jacrev"
        )
