"""Converts a public function's arguments to those of its op, and calls that.

`torch.compile` traces all of this, and `torch.fx` records each call as one node. `given` is the
public options, in the order that the operator's `describe` takes them.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import has_torch_function

from roikernels._inputs import options
from roikernels._inputs.arrays import read_array
from roikernels._inputs.features import WINDOW_RANKS, check_rank
from roikernels.torch._export.portable import implementation
from roikernels.torch._ops.arguments import read_traced
from roikernels.torch._ops.autograd import OPS


@torch.fx.wrap
def pool(
    name: str,
    x: Any,
    boxes: Any,
    given: tuple[Any, ...],
    channel_axis: Any = 1,
    image_index: Any = None,
    boxes_per_image: Any = None,
    *inputs: Any,
    drop_in: bool = False,
) -> Tensor | Any:
    """Run an RoI operator. A drop-in call gives no `BoxWarning` and has a contiguous result."""
    op, is_traced = OPS[name].forward, torch.compiler.is_compiling()
    operator = op.operator
    if not is_traced:  # Checking would fix a graph's symbols, so there the op does it.
        op.shared.describe(given, 2, x, inputs)
    axis = options.channel_axis(
        read_traced(channel_axis, "channel_axis") if is_traced else channel_axis
    )
    x = _read_pyramid(x) if operator.pyramid else require_tensor(x, "x")
    regions = read_boxes(boxes, operator.geometry.boxes.as_points)
    for value, role in zip((image_index, boxes_per_image, *inputs), op.arrays[3:], strict=True):
        if value is not None and role in operator.gradients:
            value = to_tensor(require_tensor(value, role), role)
        elif value is not None:
            value = detached(to_tensor(value, role))
        regions.append(value)
    run = implementation(op, x[0] if operator.pyramid else x)
    results = run(x, *regions, *op.shared.op_options(given, 2, is_traced), axis, drop_in, drop_in)
    return operator.results(*results) if operator.extras else results


@torch.fx.wrap
def pool_as_drop_in(name: str, x: Any, boxes: Any, given: tuple[Any, ...], *inputs: Any) -> Tensor:
    """Run an RoI operator as torchvision and mmcv do, with no gradient for the boxes."""
    if isinstance(boxes, (list, tuple)):
        boxes = [_without_gradient(part) for part in boxes]
        first = x[0] if isinstance(x, list) and x else x
        if boxes and isinstance(boxes[0], Tensor) and isinstance(first, Tensor) and first.ndim == 4:
            # torchvision lets the list stop short of the last image, or go on with empty sets.
            while len(boxes) > max(first.shape[0], 1) and len(boxes[-1]) == 0:
                boxes.pop()
            boxes += [boxes[0][:0] for _ in range(first.shape[0] - len(boxes))]
    return pool(name, x, _without_gradient(boxes), given, 1, None, None, *inputs, drop_in=True)


def _without_gradient(boxes: Any) -> Any:
    return detached(without_subclass(boxes)) if isinstance(boxes, Tensor) else boxes


@torch.fx.wrap
def pool_windows(
    name: str, x: Any, given: tuple[Any, ...], channel_axis: Any, return_indices: Any = False
) -> Tensor | Any:
    """Run a window operator."""
    ops, is_traced = OPS[name], torch.compiler.is_compiling()
    axis = options.channel_axis(
        read_traced(channel_axis, "channel_axis") if is_traced else channel_axis
    )
    check_rank(tuple(require_tensor(x, "x").shape), "x", axis, WINDOW_RANKS)
    rank = x.dim() - 2
    if not is_traced:
        ops.shared.describe(given, rank, x, ())
    op = ops.with_argmax if options.flag(return_indices, "return_indices") else ops.forward
    return implementation(op, x)(x, *ops.shared.op_options(given, rank, is_traced), axis)


def require_tensor(value: Any, name: str) -> Tensor:
    """Return `value` if it is a strided tensor, and otherwise raise."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a torch.Tensor, got {type(value).__name__}. "
            "The functions of roikernels itself take other arrays"
        )
    if value.layout != torch.strided or value.is_quantized or value.is_nested:
        raise TypeError(f"{name} must be a plain tensor, got a sparse, quantized or nested one")
    return value


def without_subclass(tensor: Tensor) -> Tensor:
    """Strip a subclass that only labels a tensor, since PyTorch refuses a call that mixes two."""
    kind = type(tensor)
    if kind is Tensor or not has_torch_function((tensor,)):
        return tensor
    only_labels = kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    return tensor.as_subclass(Tensor) if only_labels else tensor


def detached(tensor: Tensor) -> Tensor:
    """Return a tensor that requires no gradient. Most already are, and are spared an op."""
    return tensor.detach() if tensor.requires_grad else tensor


def to_tensor(value: Any, name: str) -> Tensor:
    """Return a tensor as it is, and convert nested lists or a host array to a CPU tensor."""
    if isinstance(value, Tensor):
        return without_subclass(require_tensor(value, name))
    if torch.compiler.is_compiling():
        if isinstance(value, np.ndarray):
            return torch.as_tensor(value, dtype=torch.float64, device="cpu")
        return torch.tensor(value, dtype=torch.float64, device="cpu")  # This fixes no symbols.
    host = read_array(value, name)
    if not isinstance(host, np.ndarray):
        return require_tensor(value, name)
    return torch.from_numpy(host.astype(np.int64 if host.dtype.kind == "i" else np.float64, "C"))


def read_boxes(boxes: Any, as_points: Any, name: str = "boxes") -> list[Any]:
    """Return the op's `boxes` and `box_sets` for the caller's argument `name`.

    `as_points` is the shape of one box where that is a table, as a quad's corners are.
    """
    is_list = isinstance(boxes, (list, tuple)) and len(boxes) > 0
    if not is_list or isinstance(boxes[0], (int, float, np.generic)):
        return [to_tensor(boxes, name), []]
    first = to_tensor(boxes[0], f"{name}[0]")
    is_one_box = first.dim() == 2 and as_points and first.shape[1] == as_points[1]
    is_per_image = (first.dim() > 1 and not is_one_box) or 0 in first.shape
    if not is_per_image and not any(isinstance(row, Tensor) for row in boxes):
        return [to_tensor(boxes, name), []]
    parts = [first, *[to_tensor(boxes[i], f"{name}[{i}]") for i in range(1, len(boxes))]]
    if is_per_image:
        return [None, parts]
    if any(row.shape != first.shape for row in parts):
        raise ValueError(f"{name} must have rows of one length")
    return [torch.stack(parts), []]


def _read_pyramid(x: Any) -> list[Tensor]:
    if not isinstance(x, (list, tuple)) or not x:
        raise TypeError(f"x must be a list of maps, finest first, got {type(x).__name__}")
    maps = [require_tensor(level, f"x[{number}]") for number, level in enumerate(x)]
    maps[1:] = [level if type(level) is Tensor else without_subclass(level) for level in maps[1:]]
    is_autocast = torch.is_autocast_enabled("cuda" if maps[0].is_cuda else "cpu")
    return in_widest_type(maps) if is_autocast else maps


def in_widest_type(maps: list[Tensor]) -> list[Tensor]:
    """Return a pyramid's maps in the widest of their types, which autocast can leave mixed."""
    dtype = maps[0].dtype
    for level in maps[1:]:
        dtype = torch.promote_types(dtype, level.dtype)
    return [level if level.dtype == dtype else level.to(dtype) for level in maps]
