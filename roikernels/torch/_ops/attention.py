"""Defines the ops of deformable attention and of its gradients."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from roikernels._core.device import DeviceArray
from roikernels._inputs import points
from roikernels._ops import attention
from roikernels._ops.attention import DEFORMABLE_ATTENTION
from roikernels.torch._export.attention import attend as composition
from roikernels.torch._ops.arguments import read_traced
from roikernels.torch._ops.array_ops import ArrayOp, floating, unwanted
from roikernels.torch._ops.calls import detached, require_tensor, to_tensor, without_subclass
from roikernels.torch._ops.library import is_jit_tracing

_GRADIENTS = DEFORMABLE_ATTENTION.gradients
_SAMPLES = ["Tensor? shapes", "Tensor locations", "Tensor weights"]
# Without `shapes`, `sizes` lists the first level's height and width, then the next's, and so on.
_OPTIONS = ["SymInt[] sizes", "int[]? points_per_level"]
_INTEGERS = int, torch.SymInt


def _shapes_of(shapes: Any, sizes: list[Any], value: Any = None) -> Any:
    """Return the levels' shapes from either argument that can hold them.

    Symbolic sizes cannot be checked, so they become an array on the device of `value`, whose values
    are never read.
    """
    if shapes is not None:
        return shapes
    if isinstance(value, DeviceArray) and any(type(n) is not int for n in sizes):
        return value.runtime.empty((len(sizes) // 2, 2), value.dtype, (0, 0))
    return tuple(zip(sizes[::2], sizes[1::2], strict=True))


def _forward(value: Any, shapes: Any, locations: Any, weights: Any, sizes: Any, counts: Any) -> Any:
    return attention.deformable_attention(
        value, _shapes_of(shapes, sizes, value), locations, weights, points_per_level=counts
    )


def _gradients(grad: Any, value: Any, shapes: Any, locations: Any, weights: Any, *rest: Any) -> Any:
    sizes, counts, value_shape, wanted = rest
    wrt = tuple(compress(_GRADIENTS, wanted))
    gradients = attention.deformable_attention_backward(
        grad,
        tuple(value_shape) if value is None else value,
        _shapes_of(shapes, sizes),
        locations,
        weights,
        points_per_level=counts,
        wrt=wrt,
    )
    named = dict(zip(wrt, gradients, strict=True))
    return [named[name] if name in named else unwanted(grad) for name in _GRADIENTS]


def _forward_shapes(value: Tensor, shapes: Any, locations: Tensor, *_: Any) -> Tensor:
    if value.dim() != 4 or locations.dim() < 2:
        raise ValueError(
            "value must have the axes (N, S, M, D) and locations (N, Q, M, L, P, 2), got shapes "
            f"{tuple(value.shape)} and {tuple(locations.shape)}"
        )
    return floating(value, (value.shape[0], locations.shape[1], value.shape[2] * value.shape[3]))


def _gradient_shapes(
    grad: Tensor, value: Any, _: Any, locations: Any, weights: Any, *rest: Any
) -> Any:
    likes = [
        (grad if value is None else value, rest[2]),
        *[(a, a.shape) for a in (locations, weights)],
    ]
    pairs = zip(likes, rest[3], strict=True)
    return [floating(*like) if is_wanted else grad.new_empty(0) for like, is_wanted in pairs]


def _save(ctx: Any, tensors: list[Tensor], outputs: Any) -> None:
    """Save the inputs. Keep `value` only if the locations or weights need a gradient."""
    needs_value = any(tensor.requires_grad for tensor in tensors[-2:])
    ctx.value_shape = tensors[0].shape
    ctx.save_for_backward(tensors[0] if needs_value else None, *tensors[1:])


def _differentiate(ctx: Any, grads: Sequence[Tensor]) -> dict[str, Any]:
    call, needs = ctx.call, ctx.needs_input_grad
    wanted = [needs[1], needs[-2], needs[-1]]
    arguments = *call.group(ctx.saved_tensors), *call.others, ctx.value_shape, wanted
    gradients = zip(_GRADIENTS, GRADIENTS.in_backward(grads[0], *arguments), strict=True)
    return dict(compress(gradients, wanted))


FORWARD = ArrayOp(
    DEFORMABLE_ATTENTION,
    "forward",
    ["Tensor value", *_SAMPLES],
    _OPTIONS,
    "Tensor",
    function=_forward,
    shapes=_forward_shapes,
    composition=composition,
    save=_save,
    differentiate=_differentiate,
)
GRADIENTS = ArrayOp(
    DEFORMABLE_ATTENTION,
    "gradients",
    ["Tensor grad_output", "Tensor? value", *_SAMPLES],
    [*_OPTIONS, "SymInt[] value_shape", "bool[] wanted"],
    "(Tensor, Tensor, Tensor)",
    function=_gradients,
    shapes=_gradient_shapes,
)


def read_shapes(shapes: Any) -> tuple[Tensor | None, list[Any]]:
    """Return the op's `shapes` and `sizes` for the caller's `shapes`."""
    if isinstance(shapes, Tensor):
        return without_subclass(detached(shapes)), []
    if isinstance(shapes, (list, tuple)) and all(isinstance(r, (list, tuple)) for r in shapes):
        sizes = [n for row in shapes for n in row]
        if all(len(row) == 2 for row in shapes):
            if all(type(n) in _INTEGERS for n in sizes):
                return None, sizes
            if any(isinstance(n, Tensor) for n in sizes):  # `torch.jit.trace` makes sizes tensors.
                each = [n if isinstance(n, Tensor) else torch.tensor(n) for n in sizes]
                return torch.stack(each).reshape(-1, 2), []
    if torch.compiler.is_compiling() or is_jit_tracing():
        return to_tensor(shapes, "shapes"), []
    table = points.read_shapes(shapes)
    if isinstance(table, DeviceArray):
        return require_tensor(shapes, "shapes"), []
    return None, [n for row in table for n in row]


@torch.fx.wrap
def attend(value: Any, shapes: Any, locations: Any, weights: Any, counts: Any) -> Tensor | Any:
    """Convert the public function's arguments, and call the op."""
    if torch.compiler.is_compiling():
        counts = read_traced(counts, "points_per_level")
    table, sizes = read_shapes(shapes)
    return FORWARD(
        require_tensor(value, "value"),
        table,
        without_subclass(require_tensor(locations, "locations")),
        without_subclass(require_tensor(weights, "weights")),
        sizes,
        points.read_point_counts(counts),
    )
