"""Registers an op with PyTorch, and lets autograd and `torch.func` record its calls.

`register_autograd` cannot serve: it gives forward mode a derivative of 0, and `torch.func` refuses
it.
"""

import sys
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from roikernels.torch._ops.arguments import names_of

LIBRARY: Any = torch.library.Library("roikernels", "DEF")  # type: ignore[no-untyped-call]
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)  # results follow the strides
_PACKINGS: dict[str, Any] = {"Tensor": itemgetter(0), "Tensor[]": list}
is_jit_tracing: Callable[[], bool] = vars(torch.jit)["is_tracing"]  # which PyTorch leaves untyped
is_transformed = torch._C._are_functorch_transforms_active
_requires_grad = attrgetter("requires_grad")
_unpack_dual: Any = torch.autograd.forward_ad.unpack_dual


class Direction(NamedTuple):
    """What an op computes. The first two take the op and its arguments, and return a list."""

    kernel: Callable[..., list[Tensor]]
    shapes: Callable[..., list[Tensor]]
    save: Callable[[Any, list[Tensor], Sequence[Tensor]], None]  # from the inputs and the outputs
    differentiate: Callable[[Any, Any], dict[str, Any]]  # the gradients, by argument


class Op:
    """One direction of one operator. `arrays` and `options` are declarations, as in a schema."""

    def __init__(
        self,
        operator: Any,
        suffix: str,
        direction: Direction,
        arrays: list[str],
        options: list[str],
        returns: str,
        can_upload: bool = False,  # an array can be in host memory while the first is on a GPU
    ) -> None:
        self.operator, self.direction = operator, direction
        self.pack = _PACKINGS.get(returns, tuple)
        self.result_count = returns.count("Tensor")
        # Gives the results on a device that has no kernels of ours, and else None.
        self.detour: Callable[[Sequence[Any]], Any] = lambda arguments: None
        self.recorded_as = self  # or an op with the same arguments, whose first result is ours
        self.names, self.arrays = names_of(arrays + options), names_of(arrays)

        self.name, parameters = f"{operator.name}_{suffix}", ", ".join(arrays + options)
        self.overload = self._define("default", f"({parameters}) -> {returns}")
        self._dispatch, self.overloads = self.overload.op, [self.overload]
        if not can_upload:
            return
        # For `jacobian(vectorize=True)` PyTorch loops over the batch, unless an op has a Tensor[].
        # So the second overload declares its sets otherwise, and can take those calls too.
        self.parameters = parameters.replace("[] box_sets", "?[] box_sets")
        schema = f".uploading({self.parameters}) -> {returns}"
        self.uploading = self._define("uploading", schema, torch.Tag.cudagraph_unsafe)
        self.overloads.append(self.uploading)
        torch.library.register_torch_dispatch(
            self.overload, FunctionalTensorMode, self._trace, lib=LIBRARY
        )

    def _define(self, overload_name: str, schema: str, *tags: Any) -> Any:
        LIBRARY.define(self.name + schema, tags=(*_TAGS, *tags))
        overload = getattr(getattr(torch.ops.roikernels, self.name), overload_name)
        LIBRARY.impl(overload, _untraced(self), "CompositeExplicitAutograd")
        LIBRARY.impl(overload, self._autograd, "Autograd")
        torch.library.register_fake(overload, self._fake, lib=LIBRARY)
        return overload

    def _fake(self, *arguments: Any) -> Any:
        return self.pack(self.direction.shapes(self, arguments))

    def _trace(self, mode: Any, op: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        """Put a call that uploads into the compiler's graph as the overload that says so.

        Inductor judges an op by its tags and its first tensor's device, and would capture it.
        """
        tensors, _ = _flatten(arguments[: len(self.arrays)])
        if not tensors[0].is_cpu and any(tensor.is_cpu for tensor in tensors):
            op = self.uploading
        return mode.__torch_dispatch__(op, types, arguments, keywords)

    def _autograd(self, *arguments: Any) -> Any:
        if is_transformed():
            raise NotImplementedError(
                f"torch.func cannot transform {self.operator.name} in a compiled or exported "
                "graph: transform the eager function, and in reverse mode"
            )
        results = self.detour(arguments)
        return self.record(*arguments) if results is None else results

    def record(self, *arguments: Any) -> Any:
        """Run the op under autograd. Eager calls come straight here, where `torch.func` works."""
        count = len(self.arrays)
        tensors, slots = _flatten(arguments[:count])
        needs_grad = torch.is_grad_enabled() and any(map(_requires_grad, tensors))
        if is_transformed():
            function: Any = _Transformable
        elif needs_grad or _unpack_dual(tensors[0]).primal is not tensors[0]:  # in forward mode
            function = _Recorded
        else:
            with torch._C._AutoDispatchBelowAutograd():
                return self._dispatch(*arguments)
        return self.pack(function.apply(Node(self.recorded_as, slots, arguments[count:]), *tensors))

    def in_backward(self, *arguments: Any) -> Any:
        """A vectorised Jacobian's gradients are batches, which must part before any recording."""
        if torch.is_grad_enabled() and not is_transformed():
            return self._dispatch(*arguments)
        return self.record(*arguments)


def _untraced(op: Op) -> Callable[..., Any]:
    """Keep `torch.compile` out of NumPy code, without the seconds that importing it takes."""
    kernel, hidden = op.direction.kernel, None

    def run(*arguments: Any) -> Any:
        nonlocal hidden
        if (results := op.detour(arguments)) is not None:
            return results
        if hidden is None and "torch._dynamo" in sys.modules:
            hidden = torch.compiler.disable(kernel)  # type: ignore[no-untyped-call]
        return op.pack((hidden or kernel)(op, arguments))

    return run


def _flatten(arrays: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
    """The tensors in some arguments, and each argument's index or slice among them, or None."""
    tensors: list[Tensor] = []
    slots: list[Any] = []
    for value in arrays:
        if value is None:
            slots.append(None)
        elif isinstance(value, list):
            slots.append(slice(len(tensors), len(tensors) + len(value)))
            tensors += value
        else:
            slots.append(len(tensors))
            tensors.append(value)
    return tensors, slots


class Node:
    """A recorded call, less its tensors, which autograd takes as one flat list."""

    __slots__ = ("op", "others", "slots")

    def __init__(self, op: Any, slots: list[Any], others: tuple[Any, ...]) -> None:
        self.op, self.slots, self.others = op, slots, others

    @property
    def options(self) -> tuple[Any, ...]:
        """Those that every direction of a pooling operator takes. The last is `channel_axis`."""
        return self.others[: len(self.op.shared.options) + 1]

    def group(self, flat: Sequence[Any]) -> list[Any]:
        """From one value per tensor to one per argument."""
        flat = list(flat)
        return [None if slot is None else flat[slot] for slot in self.slots]

    def run(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            results = self.op._dispatch(*self.group(tensors), *self.others)
        return (results,) if isinstance(results, Tensor) else tuple(results)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: Node, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.node, outputs = node, node.run(*tensors)
        node.op.direction.save(ctx, list(tensors), outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        op, flat = ctx.node.op, [None] * (len(ctx.needs_input_grad) - 1)
        for name, gradient in op.direction.differentiate(ctx, grads).items():
            flat[ctx.node.slots[op.arrays.index(name)]] = gradient
        return (None, *flat)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(
            f"{ctx.node.op.operator.name} has no forward-mode derivative: use reverse mode, such "
            "as backward(), torch.func.vjp or torch.func.jacrev"
        )


class _Transformable(_Recorded):
    """The form that `torch.func` needs. Each call of it inspects a signature, which is slow."""

    @staticmethod
    def forward(node: Node, *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return node.run(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.node = inputs[0]
        ctx.node.op.direction.save(ctx, list(inputs[1:]), output)

    @staticmethod
    def vmap(info: Any, in_dims: Any, node: Node, *tensors: Tensor) -> Any:
        if not info.batch_size:
            raise NotImplementedError(f"vmap of {node.op.operator.name} needs at least one item")
        pairs, function = list(zip(tensors, in_dims[1:], strict=True)), _Transformable.apply
        each = [
            function(node, *[t if axis is None else t.select(axis, item) for t, axis in pairs])
            for item in range(info.batch_size)
        ]
        outputs = tuple([torch.stack(column) for column in zip(*each, strict=True)])
        return outputs, (0,) * len(outputs)
