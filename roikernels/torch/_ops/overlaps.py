"""Defines the ops of overlaps and suppression.

One op serves upright and rotated boxes: `clockwise` is None for upright ones. A `drop_in` call
raises for no box or score, as torchvision's and mmcv's do not.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roikernels._inputs import options
from roikernels._ops import overlap_call
from roikernels._ops.overlaps import BOX_IOU, BOX_IOU_ROTATED, NMS
from roikernels._ops.replay import replayed
from roikernels.torch._export import overlaps as composed
from roikernels.torch._export import portable
from roikernels.torch._ops.arguments import read_traced
from roikernels.torch._ops.array_ops import ArrayOp
from roikernels.torch._ops.calls import detached, require_tensor, to_tensor, without_subclass

_suppress = replayed(overlap_call.suppress)


def _real(boxes: Tensor, others: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in (boxes.dtype, others.dtype) else torch.float32


def _overlap_shape(boxes: Tensor, others: Tensor, paired: bool, *_: Any) -> Tensor:
    shape = (boxes.shape[0],) if paired else (boxes.shape[0], others.shape[0])
    return boxes.new_empty(shape, dtype=_real(boxes, others))


def _composed_overlaps(
    boxes: Tensor, others: Tensor, paired: bool, over: str, clockwise: Any, *_: Any, for_onnx: bool
) -> Tensor:
    pair = [t.to(boxes.device, _real(boxes, others)) for t in (boxes, others)]
    pair = [t if t.dim() == 2 else t.reshape(0, 4 if clockwise is None else 5) for t in pair]
    return composed.overlaps(pair[0], pair[1], paired, over == "first", clockwise)


def _gradient_shape(grad: Tensor, boxes: Tensor, others: Tensor, *rest: Any) -> Tensor:
    return boxes.new_empty(
        (boxes if rest[2] == "boxes" else others).shape, dtype=_real(boxes, others)
    )


def _save(ctx: Any, tensors: list[Tensor], outputs: Any) -> None:
    paired, _, clockwise, _ = ctx.call.others
    if paired and clockwise is not None:
        ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grads: Sequence[Tensor]) -> dict[str, Any]:
    pair, (_, over, clockwise, drop_in) = ctx.saved_tensors, ctx.call.others
    if not pair:
        raise NotImplementedError(
            "these overlaps cannot be differentiated: detach their inputs or their result, or use "
            "box_iou_rotated with paired=True, or vision.box_iou for upright boxes"
        )
    return {
        name: _GRADIENT.in_backward(grads[0], *pair, over, clockwise, name, drop_in).to(own.device)
        for name, own, is_wanted in zip(BOX_IOU.arrays, pair, ctx.needs_input_grad[1:], strict=True)
        if is_wanted
    }


_GRADIENT = ArrayOp(
    BOX_IOU_ROTATED,
    "gradient",
    ["Tensor grad_output", "Tensor boxes", "Tensor others"],
    ["str over", "bool clockwise", "str wrt", "bool drop_in"],
    "Tensor",
    function=replayed(overlap_call.differentiate),
    shapes=_gradient_shape,
)
_OVERLAPS = ArrayOp(
    BOX_IOU,
    "forward",
    ["Tensor boxes", "Tensor others"],
    ["bool paired", "str over", "bool? clockwise", "bool drop_in"],
    "Tensor",
    function=replayed(overlap_call.measure),
    shapes=_overlap_shape,
    composition=_composed_overlaps,
    save=_save,
    differentiate=_differentiate,
)


def _rounded_down(number: float) -> float:
    """Return the greatest float32 that is not above a non-negative number."""
    narrow = np.float32(number)
    return float(np.nextafter(narrow, 0)) if float(narrow) > number else number


def _suppress_arrays(
    boxes: Any, scores: Any, groups: Any, threshold: float, size: Any, clockwise: Any, drop_in: bool
) -> Any:
    if drop_in and 0 in boxes.shape:  # The originals check no other shape then.
        is_host = isinstance(boxes, np.ndarray)
        return np.empty(0, np.int64) if is_host else boxes.owner.new_empty(0, dtype=torch.int64)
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
    function=_suppress_arrays,
    shapes=_kept_shape,
)


def _composed_suppression(*arguments: Any, for_onnx: bool = False) -> Any:
    """Compose suppression for ONNX. PyTorch has no op to build it from, so elsewhere ours stays."""
    if not for_onnx:
        return NotImplemented
    boxes, scores, groups, threshold, size, clockwise, _ = arguments
    if clockwise is not None:
        raise NotImplementedError(
            "ONNX has no rotated suppression: run nms_rotated after the model"
        )
    with portable.quiet_tracer():
        first, second, third = map(portable.outline, arguments, NMS.arrays)
        overlap_call.suppress(
            first, second, threshold, third, None, None
        )  # This checks the shapes.
        return composed.onnx_suppression(boxes, scores, groups, threshold, size)


def _suppression_on_host(boxes: Tensor, scores: Tensor, groups: Any, *others: Any) -> Any:
    """Suppress on the CPU, for a device that has no kernels of ours."""
    moved = [None if t is None else t.cpu() for t in (boxes, scores, groups)]
    return _SUPPRESSION.overload(*moved, *others).to(boxes.device)


portable.register(_SUPPRESSION, _composed_suppression, _suppression_on_host)


@torch.fx.wrap
def measure(
    boxes: Any, others: Any, paired: Any, over: Any, clockwise: Any, drop_in: bool = False
) -> Tensor:
    """Return the overlaps of two sets of boxes."""
    given = options.flag(paired, "paired"), overlap_call.read_over(over), clockwise, drop_in
    boxes, others = without_subclass(require_tensor(boxes, "boxes")), to_tensor(others, "others")
    result: Tensor = _OVERLAPS(boxes, others, *given)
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
    """Return the indices of the boxes that suppression keeps."""
    is_compiling = torch.compiler.is_compiling()
    if is_compiling:
        threshold, size = read_traced(threshold, "iou_threshold"), read_traced(size, "size", True)
    if not (is_compiling and type(size) in (int, torch.SymInt)):  # The op checks a symbol.
        size = overlap_call.read_size(size)
    if drop_in:  # Any threshold from 1 up keeps every box.
        threshold = options.unwrapped(threshold, "iou_threshold")
        threshold = min(threshold, 1.0) if isinstance(threshold, (int, float)) else threshold
    given = overlap_call.read_threshold(threshold), size, clockwise, drop_in
    boxes, scores = without_subclass(require_tensor(boxes, "boxes")), to_tensor(scores, "scores")
    groups = None if groups is None else detached(to_tensor(groups, "groups"))
    result: Tensor = _SUPPRESSION(detached(boxes), detached(scores), groups, *given)
    return result
