"""Defines each pooling operator's ops, and the derivative of each in terms of the others.

Every operator is linear in `x` once its regions are fixed and its maxima are found. So the forward
op, its transpose, and the gradient of the boxes or offsets give every derivative that we have.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from roikernels._ops.operators import OPERATORS
from roikernels._ops.record import Operator
from roikernels.torch._ops import kernels, shapes
from roikernels.torch._ops.arguments import Arguments
from roikernels.torch._ops.library import Rules
from roikernels.torch._ops.pooling_op import PoolingOp

Gradients = dict[str, Any]


class Ops:
    """Holds an operator's ops: `forward`, `grad_x`, and any `with_argmax` or `grad_regions`."""

    def __init__(self, operator: Operator) -> None:
        self.shared = shared = Arguments(operator)
        maps = "Tensor[]" if operator.pyramid else "Tensor"
        x, grad = [f"{maps} x"], ["Tensor grad_output"]
        drop_in = [] if shared.is_window else ["bool quiet", "bool contiguous"]
        results = f"(Tensor{', Tensor' * len(operator.extras)})" if operator.extras else "Tensor"
        self.forward: PoolingOp = PoolingOp(shared, "forward", _FORWARD, x, drop_in, results)
        if operator.maximum:
            self.with_argmax = PoolingOp(
                shared, "with_argmax", _ARGMAX, x, drop_in, "(Tensor, Tensor)"
            )
            self.forward.recorded_as = self.with_argmax
        # `x_shapes` is each map's (N, C, *spatial), one after another.
        layout = ["SymInt[] x_shapes", "bool channels_last"]
        argmax = ["Tensor argmax"] * operator.maximum
        self.grad_x = PoolingOp(shared, "grad_x", _GRAD_X, grad + argmax, layout, maps)
        for name in operator.gradients[1:]:
            self.grad_regions = PoolingOp(
                shared, f"grad_{name}", _GRAD_REGIONS, grad + x, [], "Tensor"
            )


def refuse_gradient(operator: Operator, name: str) -> None:
    """Raise because the argument `name` requires a gradient that the operator lacks."""
    raise NotImplementedError(
        f"{operator.name} has no gradient for its {name}, but they require one: pass "
        f"{name}.detach(), or use prroi_pool, roi_align or multiscale_roi_align, which have one "
        "for boxes"
    )


def _grad_regions(ctx: Any, grad: Tensor | None, x: Any, arrays: list[Any]) -> Gradients:
    """Return the gradient of the boxes or offsets among a call's `arrays`, if one is needed."""
    call, gradients = ctx.call, dict[str, Any]()
    op, needs = call.op, call.group(ctx.needs_input_grad[1:])
    for position in range(op.regions.start, op.regions.stop):
        name, need, given = op.arrays[position], needs[position], arrays[position]
        is_list = isinstance(need, list)
        if not (any(need) if is_list else need):
            continue
        public = "boxes" if is_list else name
        if public not in op.operator.gradients:
            refuse_gradient(op.operator, public)
        if grad is None:
            continue
        grad_regions = OPS[op.operator.name].grad_regions
        whole = grad_regions.in_backward(grad, x, *arrays[op.regions], *call.options)
        if is_list:
            pieces = zip(whole.split([part.shape[0] for part in given]), given, need, strict=True)
            gradients[name] = [_shaped_as(*pair) if wanted else None for *pair, wanted in pieces]
        else:
            gradients[name] = _shaped_as(whole, given)
    return gradients


def _shaped_as(gradient: Tensor, given: Tensor) -> Tensor:
    return gradient.reshape(given.shape).to(given.device)


def _save_forward(ctx: Any, tensors: list[Any], outputs: Sequence[Tensor]) -> None:
    """Save the regions and any argmax. Keep the maps only if the regions need a gradient."""
    ctx.set_materialize_grads(False)
    call, operator = ctx.call, ctx.call.op.operator
    maps = call.slots[0].stop if operator.pyramid else 1
    layouts = [shapes.layout_of(level, call.options[-1]) for level in tensors[:maps]]
    ctx.layout = [n for shape, _ in layouts for n in shape], layouts[0][1]
    ctx.regions_need_grad = any(part.requires_grad for part in tensors[maps:])
    if not (ctx.regions_need_grad and len(operator.gradients) > 1):
        tensors[:maps] = [None] * maps
    if operator.extras and not ctx.regions_need_grad:  # The extras depend only on the regions.
        ctx.mark_non_differentiable(*outputs[1:])
    ctx.save_for_backward(*tensors, outputs[1] if operator.maximum else None)


def _differentiate_forward(ctx: Any, grads: Sequence[Tensor | None]) -> Gradients:
    call, grad, saved = ctx.call, grads[0], ctx.saved_tensors
    operator, arrays = call.op.operator, call.group(saved)
    gradients = _grad_regions(ctx, grad, arrays[0], arrays) if ctx.regions_need_grad else {}
    maps = len(arrays[0]) if operator.pyramid else 1
    if grad is not None and any(ctx.needs_input_grad[1 : 1 + maps]):
        data = (grad, saved[-1]) if operator.maximum else (grad,)
        grad_x = OPS[operator.name].grad_x
        gradients["x"] = grad_x.in_backward(*data, *arrays[1:], *call.options, *ctx.layout)
    return gradients


def _save_grad_x(ctx: Any, tensors: list[Tensor], outputs: Sequence[Tensor]) -> None:
    regions_need_grad = any(part.requires_grad for part in tensors[1:])
    ctx.save_for_backward(tensors[0] if regions_need_grad else None, *tensors[1:])


def _differentiate_grad_x(ctx: Any, grads: Sequence[Tensor]) -> Gradients:
    """Differentiate `grad_x` through the forward op: <grads, grad_x(g)> = <forward(grads), g>."""
    call, op = ctx.call, ctx.call.op
    arrays, x = call.group(ctx.saved_tensors), list(grads) if op.operator.pyramid else grads[0]
    gradients, regions = _grad_regions(ctx, arrays[0], x, arrays), arrays[op.regions]
    if op.operator.maximum:
        gradients["grad_output"] = _read_maxima(
            grads[0], arrays[1], call.options[-1], bool(regions)
        )
    elif ctx.needs_input_grad[1]:
        drop_in = (True, False) if regions else ()  # The forward call has given any warning.
        pooled = OPS[op.operator.name].forward.in_backward(x, *regions, *call.options, *drop_in)
        gradients["grad_output"] = pooled[0] if op.operator.extras else pooled
    return gradients


def _read_maxima(x: Tensor, argmax: Tensor, channel_axis: int, across_images: bool) -> Tensor:
    """Return the values of `x` at `argmax`. An empty bin's argmax is -1, and gives 0."""
    target = 0 if across_images else 1
    cells, argmax = x.movedim(channel_axis, target), argmax.movedim(channel_axis, target)
    cells = cells.reshape(*cells.shape[: target + 1], math.prod(cells.shape[target + 1 :]))
    picked = torch.nn.functional.pad(cells, (1, 0)).gather(-1, argmax.flatten(target + 1) + 1)
    return picked.view(argmax.shape).movedim(target, channel_axis)


def _refuse_second_order(ctx: Any, grads: Any) -> Gradients:
    operator = ctx.call.op.operator
    regions = operator.gradients[1]
    raise NotImplementedError(
        f"the gradient of {operator.name} for its {regions} cannot be differentiated again: detach "
        f"that gradient, pass {regions}.detach(), or take finite differences of it"
    )


_FORWARD = Rules(kernels.forward, shapes.forward, _save_forward, _differentiate_forward)
_ARGMAX = _FORWARD._replace(
    kernel=partial(kernels.forward, with_argmax=True),
    shapes=partial(shapes.forward, with_argmax=True),
)
_GRAD_X = Rules(kernels.grad_x, shapes.grad_x, _save_grad_x, _differentiate_grad_x)
_GRAD_REGIONS = Rules(
    kernels.grad_regions, shapes.grad_regions, lambda *_: None, _refuse_second_order
)
OPS = {name: Ops(operator) for name, operator in OPERATORS.items()}
