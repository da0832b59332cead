"""Defines the ops of deformable convolution and of its gradients."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from roikernels._inputs.convolution import read_steps
from roikernels._ops.convolution import DEFORMABLE_CONV2D
from roikernels._ops.convolution_call import ConvolutionCall
from roikernels.torch._export import convolution as composition
from roikernels.torch._export.portable import outline
from roikernels.torch._ops.arguments import read_traced
from roikernels.torch._ops.array_ops import ArrayOp, floating, unwanted
from roikernels.torch._ops.calls import require_tensor, without_subclass
from roikernels.torch._ops.memory import multiply

_NAMES = DEFORMABLE_CONV2D.arrays
_ARRAYS = ["Tensor x", "Tensor offsets", "Tensor weight", "Tensor? bias", "Tensor? mask"]
_OPTIONS = ["int[2] stride", "int[2] padding", "int[2] dilation"]


def _call(arguments: Sequence[Any]) -> ConvolutionCall:
    """Check a call. On the CPU too its products are PyTorch's, whose threads are already awake."""
    x, offsets, weight, bias, mask, *steps = arguments
    product = None if hasattr(x, "runtime") else multiply
    return ConvolutionCall(x, offsets, weight, bias, mask, read_steps(*steps), product)


def _gradients(grad: Any, *arguments: Any) -> list[Any]:
    named = _call(arguments[:-1]).gradients(grad, list(compress(_NAMES, arguments[-1])))
    return [named[name] if name in named else unwanted(grad) for name in _NAMES]


def _forward_shapes(x: Tensor, offsets: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    arrays = map(outline, (x, offsets, weight, *rest[:2]), _NAMES)
    _call([*arrays, *rest[2:]])
    shape = x.shape[0], weight.shape[0], *offsets.shape[2:]
    return floating(x, shape, composition.memory_format(x))


def _gradient_shapes(grad: Tensor, x: Tensor, *arguments: Any) -> list[Tensor]:
    orders = composition.memory_format(x), *[torch.contiguous_format] * 4
    return [
        floating(like, like.shape, order) if is_wanted else grad.new_empty(0)
        for like, order, is_wanted in zip((x, *arguments[:4]), orders, arguments[-1], strict=True)
    ]


def _differentiate(ctx: Any, grads: Sequence[Tensor]) -> dict[str, Any]:
    call = ctx.call
    wanted = [bool(needs) for needs in call.group(ctx.needs_input_grad[1:])]
    arguments = *call.group(ctx.saved_tensors), *call.others, wanted
    gradients = zip(_NAMES, GRADIENTS.in_backward(grads[0], *arguments), strict=True)
    return dict(compress(gradients, wanted))


FORWARD = ArrayOp(
    DEFORMABLE_CONV2D,
    "forward",
    _ARRAYS,
    _OPTIONS,
    "Tensor",
    function=lambda *arguments: _call(arguments).forward(None),
    shapes=_forward_shapes,
    composition=composition.convolve,
    save=lambda ctx, tensors, _: ctx.save_for_backward(*tensors),
    differentiate=_differentiate,
)
GRADIENTS = ArrayOp(
    DEFORMABLE_CONV2D,
    "gradients",
    ["Tensor grad_output", *_ARRAYS],
    [*_OPTIONS, "bool[] wanted"],
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
    function=_gradients,
    shapes=_gradient_shapes,
)


@torch.fx.wrap
def convolve(x: Any, offsets: Any, weight: Any, bias: Any, mask: Any, steps: Any) -> Tensor | Any:
    """Convert the public function's arguments, and call the op."""
    if torch.compiler.is_compiling():
        steps = read_traced(steps, "stride, padding and dilation")
    tensors = [
        None
        if value is None and name in ("bias", "mask")
        else without_subclass(require_tensor(value, name))
        for name, value in zip(_NAMES, (x, offsets, weight, bias, mask), strict=True)
    ]
    return FORWARD(*tensors, *read_steps(*steps))
