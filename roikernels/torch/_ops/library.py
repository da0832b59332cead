"""Registers an op with PyTorch, and lets autograd and `torch.func` record its calls."""

import sys
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roikernels.torch._ops.arguments import names_of
from roikernels.torch._ops.private import below_autograd, is_transformed, register_graph_rule

LIBRARY: Any = torch.library.Library("roikernels", "DEF")  # type: ignore[no-untyped-call]
# A result's memory order follows its input's, so compilers must keep the strides.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_PACKINGS: dict[str, Any] = {"Tensor": itemgetter(0), "Tensor[]": list}
_requires_grad = attrgetter("requires_grad")
# PyTorch leaves these two untyped.
is_jit_tracing: Callable[[], bool] = vars(torch.jit)["is_tracing"]
_unpack_dual: Any = torch.autograd.forward_ad.unpack_dual


class Rules(NamedTuple):
    """Holds the functions that implement an op.

    `kernel` takes the op and its arguments and returns a list of results, and `shapes` does the
    same without data. `save` takes an autograd context, the input tensors and the results.
    `differentiate` takes that context and the results' gradients, and returns the inputs' gradients
    by name.
    """

    kernel: Callable[..., list[Tensor]]
    shapes: Callable[..., list[Tensor]]
    save: Callable[[Any, list[Tensor], Sequence[Tensor]], None]
    differentiate: Callable[[Any, Any], dict[str, Any]]


class Op:
    """Registers `torch.ops.roikernels.<operator>_<suffix>`.

    `arrays`, `options` and `returns` are declarations, as in a schema. `can_upload` means that an
    array may be in host memory while the first is on a GPU. Such an op gets a second overload,
    `uploading`, whose tag keeps it out of CUDA graphs.
    """

    def __init__(
        self,
        operator: Any,
        suffix: str,
        rules: Rules,
        arrays: list[str],
        options: list[str],
        returns: str,
        can_upload: bool = False,
    ) -> None:
        self.operator, self.rules = operator, rules
        self.pack = _PACKINGS.get(returns, tuple)
        self.result_count = returns.count("Tensor")
        # This returns the results on a device that has no kernels of ours, and otherwise None.
        self.fallback: Callable[[Sequence[Any]], Any] = lambda arguments: None
        # Autograd records this op, unless another replaces it here.
        self.recorded_as = self
        self.names, self.arrays = names_of(arrays + options), names_of(arrays)

        self.name, parameters = f"{operator.name}_{suffix}", ", ".join(arrays + options)
        self.overload = self._define("default", f"({parameters}) -> {returns}")
        self._dispatch, self.overloads = self.overload.op, [self.overload]
        if not can_upload:
            return
        # For `jacobian(vectorize=True)` PyTorch loops over the batch, unless an op takes a
        # Tensor[]. This overload takes a Tensor?[] instead, so that it can serve those calls too.
        self.parameters = parameters.replace("[] box_sets", "?[] box_sets")
        schema = f".uploading({self.parameters}) -> {returns}"
        self.uploading = self._define("uploading", schema, torch.Tag.cudagraph_unsafe)
        self.overloads.append(self.uploading)
        register_graph_rule(self.overload, self._trace, LIBRARY)

    def _define(self, overload_name: str, schema: str, *tags: Any) -> Any:
        LIBRARY.define(self.name + schema, tags=(*_TAGS, *tags))
        overload = getattr(getattr(torch.ops.roikernels, self.name), overload_name)
        LIBRARY.impl(overload, _untraced(self), "CompositeExplicitAutograd")
        LIBRARY.impl(overload, self._autograd, "Autograd")
        torch.library.register_fake(overload, self._fake, lib=LIBRARY)
        return overload

    def _fake(self, *arguments: Any) -> Any:
        return self.pack(self.rules.shapes(self, arguments))

    def _trace(self, mode: Any, op: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        """Put a call into the compiler's graph, as the `uploading` overload if it uploads.

        Inductor looks only at an op's tags and its first tensor's device, and would capture it.
        """
        tensors, _ = _flatten(arguments[: len(self.arrays)])
        if not tensors[0].is_cpu and any(tensor.is_cpu for tensor in tensors):
            op = self.uploading
        return mode.__torch_dispatch__(op, types, arguments, keywords)

    def _autograd(self, *arguments: Any) -> Any:
        """Serve a call that came through the dispatcher, as those of saved programs do."""
        if is_transformed():
            raise NotImplementedError(
                f"torch.func cannot transform {self.operator.name} in a compiled or exported "
                "graph: transform the eager function, and in reverse mode"
            )
        results = self.fallback(arguments)
        return self.record(*arguments) if results is None else results

    def record(self, *arguments: Any) -> Any:
        """Run the op under autograd. Eager calls start here, where `torch.func` can see them."""
        count = len(self.arrays)
        tensors, slots = _flatten(arguments[:count])
        needs_grad = torch.is_grad_enabled() and any(map(_requires_grad, tensors))
        if is_transformed():
            function: Any = _Transformable
        elif needs_grad or is_forward_mode(tensors[0]):
            function = _Recorded
        else:
            with below_autograd():
                return self._dispatch(*arguments)
        return self.pack(
            function.apply(RecordedCall(self.recorded_as, slots, arguments[count:]), *tensors)
        )

    def in_backward(self, *arguments: Any) -> Any:
        """Run the op within another op's backward.

        The gradients of a vectorised Jacobian are batches, which the dispatcher must split before
        autograd records anything.
        """
        if torch.is_grad_enabled() and not is_transformed():
            return self._dispatch(*arguments)
        return self.record(*arguments)


def is_forward_mode(tensor: Tensor) -> bool:
    """Return whether a forward-mode derivative is being taken, of this tensor or any other."""
    return _unpack_dual(tensor).primal is not tensor


def _untraced(op: Op) -> Callable[..., Any]:
    """Return the op's kernel, wrapped so that `torch.compile` never traces its NumPy code.

    Importing the compiler takes seconds, so this wraps only once it has been imported.
    """
    kernel, disabled = op.rules.kernel, None

    def run(*arguments: Any) -> Any:
        nonlocal disabled
        if (results := op.fallback(arguments)) is not None:
            return results
        if disabled is None and "torch._dynamo" in sys.modules:
            disabled = torch.compiler.disable(kernel)  # type: ignore[no-untyped-call]
        return op.pack((disabled or kernel)(op, arguments))

    return run


def _flatten(arrays: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
    """Return the tensors in `arrays`, and each argument's index or slice among them, or None."""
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


class RecordedCall:
    """Holds a call's op and options. Autograd takes its tensors separately, as one flat list."""

    __slots__ = ("op", "others", "slots")

    def __init__(self, op: Any, slots: list[Any], others: tuple[Any, ...]) -> None:
        self.op, self.slots, self.others = op, slots, others

    @property
    def options(self) -> tuple[Any, ...]:
        """Return the options that all ops of a pooling operator share, `channel_axis` last."""
        return self.others[: len(self.op.shared.options) + 1]

    def group(self, flat: Sequence[Any]) -> list[Any]:
        """Regroup one value per tensor into one per argument."""
        flat = list(flat)
        return [None if slot is None else flat[slot] for slot in self.slots]

    def run(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with below_autograd():
            results = self.op._dispatch(*self.group(tensors), *self.others)
        return (results,) if isinstance(results, Tensor) else tuple(results)


class _Recorded(torch.autograd.Function):
    """Records a call of any op for reverse mode."""

    @staticmethod
    def forward(ctx: Any, call: RecordedCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call, outputs = call, call.run(*tensors)
        call.op.rules.save(ctx, list(tensors), outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        op, flat = ctx.call.op, [None] * (len(ctx.needs_input_grad) - 1)
        for name, gradient in op.rules.differentiate(ctx, grads).items():
            flat[ctx.call.slots[op.arrays.index(name)]] = gradient
        return (None, *flat)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(
            f"{ctx.call.op.operator.name} has no forward-mode derivative: use reverse mode, such "
            "as backward(), torch.func.vjp or torch.func.jacrev"
        )


class _Transformable(_Recorded):
    """Records a call as `torch.func` requires. PyTorch is slower to apply this form."""

    @staticmethod
    def forward(call: RecordedCall, *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return call.run(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call = inputs[0]
        ctx.call.op.rules.save(ctx, list(inputs[1:]), output)

    @staticmethod
    def vmap(info: Any, in_dims: Any, call: RecordedCall, *tensors: Tensor) -> Any:
        if not info.batch_size:
            raise NotImplementedError(f"vmap of {call.op.operator.name} needs at least one item")
        pairs, function = list(zip(tensors, in_dims[1:], strict=True)), _Transformable.apply
        each = [
            function(call, *[t if axis is None else t.select(axis, item) for t, axis in pairs])
            for item in range(info.batch_size)
        ]
        outputs = tuple([torch.stack(column) for column in zip(*each, strict=True)])
        return outputs, (0,) * len(outputs)
