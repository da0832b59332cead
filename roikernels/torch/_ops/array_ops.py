"""Defines the ops of the operators that pool no map, which run array functions on tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roikernels._core.device import DeviceArray
from roikernels._core.types import mean_type
from roikernels._ops.record import ArrayOperator
from roikernels.torch._export import portable
from roikernels.torch._ops.library import Op, Rules
from roikernels.torch._ops.memory import as_tensor, numpy_type, torch_type, view


def _refuse_gradient(ctx: Any, grads: Any) -> dict[str, Any]:
    name = ctx.call.op.name
    raise NotImplementedError(f"{name} cannot be differentiated: detach its inputs or its result")


class ArrayOp(Op):
    """Registers an op from functions that take its arguments and return one result or several.

    `function` gets arrays in place of tensors. `shapes` returns empty results for tracing, where
    sizes can be symbols. `composition`, which also takes `for_onnx`, computes the results with
    PyTorch's own ops.
    """

    def __init__(
        self,
        operator: ArrayOperator,
        suffix: str,
        arrays: list[str],
        options: list[str],
        returns: str,
        *,
        function: Callable[..., Any],
        shapes: Callable[..., Any],
        composition: Callable[..., Any] | None = None,
        save: Callable[..., None] = lambda *_: None,
        differentiate: Callable[..., dict[str, Any]] = _refuse_gradient,
    ) -> None:
        def kernel(op: Op, arguments: Sequence[Any]) -> list[Tensor]:
            return [as_tensor(a) for a in _listed(function(*self._read(view, arguments)))]

        def fake(op: Op, arguments: Sequence[Any]) -> list[Tensor]:
            return _listed(shapes(*arguments))

        rules = Rules(kernel, fake, save, differentiate)
        super().__init__(operator, suffix, rules, arrays, options, returns, can_upload=True)
        if composition:
            composed = partial(self._composed, function, composition)
            portable.register(self, composed, composed)

    def __call__(self, *arguments: Any) -> Any:
        """Call an op that has a composition, eagerly or in whatever is tracing."""
        return portable.implementation(self, arguments[0])(*arguments)

    def _read(self, read: Callable[[Any, str], Any], arguments: Sequence[Any]) -> list[Any]:
        """Return the arguments with `read` applied to each tensor."""
        given = list(arguments)
        for position, name in enumerate(self.arrays):
            if isinstance(value := given[position], (list, tuple)):
                given[position] = [read(part, name) for part in value]
            elif value is not None:
                given[position] = read(value, name)
        return given

    def _composed(
        self, function: Any, composition: Any, *arguments: Any, for_onnx: bool = False
    ) -> Any:
        """Run the composition, after the checks that our kernels would make."""
        with portable.quiet_tracer():
            function(*self._read(portable.outline, arguments))
        with portable.without_autocast(arguments[0]):
            return self.pack(_listed(composition(*arguments, for_onnx=for_onnx)))


def unwanted(like: Any) -> Any:
    """Return an empty gradient to fill a place in the result. PyTorch cannot batch a list."""
    return like.owner.new_empty(0) if isinstance(like, DeviceArray) else np.empty(0, like.dtype)


def floating(like: Tensor, shape: Sequence[int], order: Any = torch.contiguous_format) -> Tensor:
    """Return an empty result in the floating type of `like`, for tracing."""
    dtype = torch_type(mean_type(numpy_type(like.dtype, "each tensor")))
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=order)


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, (list, tuple)) else [results]
