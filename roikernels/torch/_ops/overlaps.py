"""Overlaps and suppression on tensors. One op serves upright and rotated boxes."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from roikernels._inputs import options
from roikernels._ops import overlap_call
from roikernels._ops.overlaps import BOX_IOU, NMS
from roikernels._ops.replay import replayed
from roikernels.torch._export import overlaps as plain
from roikernels.torch._export import portable
from roikernels.torch._ops.arguments import traced
from roikernels.torch._ops.array_ops import ArrayOp, run
from roikernels.torch._ops.calls import bare, require_tensor, to_tensor
from roikernels.torch._ops.library import is_jit_tracing, is_transformed
from roikernels.torch._ops.memory import as_tensor, view

_measure, _suppress = replayed(overlap_call.measure), replayed(overlap_call.suppress)
_HAS_CUDA = not torch.version.hip  # ROCm's devices are called "cuda" too
_compiler_hook = torch._C._dynamo.eval_frame.get_eval_frame_callback


def _real(boxes: Tensor) -> torch.dtype:
    return torch.float64 if boxes.dtype == torch.float64 else torch.float32


def _overlap_shape(boxes: Tensor, others: Tensor, paired: bool, *_: Any) -> Tensor:
    shape = (boxes.shape[0],) if paired else (boxes.shape[0], others.shape[0])
    return boxes.new_empty(shape, dtype=_real(boxes))


def _composed_overlaps(
    boxes: Tensor, others: Tensor, paired: bool, over: str, clockwise: Any, *_: Any, for_onnx: bool
) -> Tensor:
    pair = [t.to(boxes.device, _real(boxes)) for t in (boxes, others)]
    pair = [t if t.dim() == 2 else t.reshape(0, 4 if clockwise is None else 5) for t in pair]
    return plain.overlaps(pair[0], pair[1], paired, over == "first", clockwise)


_OVERLAPS = ArrayOp(
    BOX_IOU,
    "forward",
    ["Tensor boxes", "Tensor others"],
    ["bool paired", "str over", "bool? clockwise", "bool drop_in"],
    "Tensor",
    function=_measure,
    shapes=_overlap_shape,
    composition=_composed_overlaps,
)


@lru_cache(maxsize=64)
def _rounded_down(number: float) -> float:
    narrow = np.float32(number)
    return float(np.nextafter(narrow, 0)) if float(narrow) > number else number


def _kept(
    boxes: Any, scores: Any, groups: Any, threshold: float, size: Any, clockwise: Any, drop_in: bool
) -> Any:
    if drop_in and isinstance(boxes, np.ndarray) and boxes.dtype == np.float32:
        # On the CPU alone, torchvision compares a float32 overlap with a float64 threshold.
        threshold = _rounded_down(threshold)
    elif size is None and not isinstance(boxes, np.ndarray) and _is_capturing(boxes.owner):
        raise RuntimeError("a CUDA graph cannot wait for the number of kept boxes: pass size")
    return _suppress(boxes, scores, threshold, groups, size, clockwise, drop_in)


def _is_capturing(tensor: Any) -> bool:
    is_cuda = isinstance(tensor, Tensor) and tensor.is_cuda
    return is_cuda and torch.cuda.is_current_stream_capturing()


def _kept_shape(boxes: Tensor, scores: Any, groups: Any, threshold: Any, size: Any, *_: Any) -> Any:
    count = torch.library.get_ctx().new_dynamic_size() if size is None else size
    return boxes.new_empty(count, dtype=torch.int64)


_SUPPRESSION = ArrayOp(
    NMS,
    "forward",
    ["Tensor boxes", "Tensor scores", "Tensor? groups"],
    ["float iou_threshold", "SymInt? size", "bool? clockwise", "bool drop_in"],
    "Tensor",
    function=_kept,
    shapes=_kept_shape,
)


def _composed_suppression(*arguments: Any, for_onnx: bool = False) -> Any:
    """PyTorch has no op to build it of, so only ONNX gets anything but our own."""
    if not for_onnx:
        return NotImplemented
    boxes, scores, groups, threshold, size, clockwise, _ = arguments
    if clockwise is not None:
        raise NotImplementedError(
            "ONNX has no rotated suppression: run nms_rotated after the model"
        )
    with portable.quiet_tracer():
        first, second, third = map(portable.outline, arguments, NMS.arrays)
        overlap_call.suppress(first, second, threshold, third, None, None)  # for its errors
        return plain.onnx_suppression(boxes, scores, groups, threshold, size)


def _suppression_on_host(boxes: Tensor, scores: Tensor, groups: Any, *others: Any) -> Any:
    """For a device without kernels of ours."""
    moved = [None if t is None else t.cpu() for t in (boxes, scores, groups)]
    return _SUPPRESSION.overload(*moved, *others).to(boxes.device)


portable.register(_SUPPRESSION, _composed_suppression, _suppression_on_host)


def is_direct(*tensors: Any) -> bool:
    """Whether nothing could tell if the dispatcher is skipped, which is half of a small call."""
    if torch.compiler.is_compiling() or is_jit_tracing() or is_transformed():
        return False
    for tensor in tensors:
        if type(tensor) is not Tensor or not (tensor.is_cpu or (tensor.is_cuda and _HAS_CUDA)):
            return False
        if tensor.layout is not torch.strided or tensor.is_neg() or tensor.is_nested:
            return False
    is_watched = torch._C._len_torch_dispatch_stack() or _compiler_hook() is not None
    return not (is_watched or has_torch_function(tensors))


def needs_derivative(boxes: Tensor, others: Tensor) -> bool:
    is_recorded = (boxes.requires_grad or others.requires_grad) and torch.is_grad_enabled()
    return is_recorded or forward_ad._current_level >= 0


@torch.fx.wrap
def measure(
    boxes: Any, others: Any, paired: Any, over: Any, clockwise: Any, drop_in: bool = False
) -> Tensor:
    """`clockwise` is None for upright boxes. A `drop_in` call raises for no value."""
    given = options.flag(paired, "paired"), overlap_call.read_over(over), clockwise, drop_in
    if is_direct(boxes, others) and not needs_derivative(boxes, others):
        return as_tensor(_measure(view(boxes, "boxes"), view(others, "others"), *given))
    boxes, others = bare(require_tensor(boxes, "boxes")), to_tensor(others, "others")
    result: Tensor = run(_OVERLAPS, boxes, others, *given)
    return result


@torch.fx.wrap
def suppress(
    boxes: Any,
    scores: Any,
    threshold: Any,
    groups: Any,
    size: Any,
    clockwise: Any,
    drop_in: bool = False,
) -> Tensor:
    """As for `measure`."""
    is_compiling = torch.compiler.is_compiling()
    if is_compiling:
        threshold, size = traced(threshold, "iou_threshold"), traced(size, "size", True)
    if not (is_compiling and type(size) in (int, torch.SymInt)):  # the op checks a symbol
        size = overlap_call.read_size(size)
    given = overlap_call.read_threshold(threshold), size, clockwise, drop_in
    if is_direct(boxes, scores) if groups is None else is_direct(boxes, scores, groups):
        groups = None if groups is None else view(groups, "groups")
        return as_tensor(_kept(view(boxes, "boxes"), view(scores, "scores"), groups, *given))
    boxes, scores = bare(require_tensor(boxes, "boxes")), to_tensor(scores, "scores")
    groups = None if groups is None else to_tensor(groups, "groups").detach()
    result: Tensor = run(_SUPPRESSION, boxes.detach(), scores.detach(), groups, *given)
    return result
