"""Overlaps are composed of PyTorch's own ops, and upright suppression of ONNX's."""

from typing import Any

import torch
from torch import Tensor

from roikernels._geometry.overlaps import rotated_gradient, rotated_overlap, upright_overlap
from roikernels.torch._ops.library import is_jit_tracing

_DIGIT = 1024


def _records(boxes: Tensor, clockwise: bool | None) -> list[Tensor]:
    """Split boxes into the arrays that the formulas take. `clockwise` is None if upright."""
    if clockwise is None:
        return list(boxes.unbind(-1))
    x, y, width, height, angle = boxes.unbind(-1)
    angle = angle if clockwise else -angle
    return [x, y, width.clip(0) * 0.5, height.clip(0) * 0.5, angle.cos(), angle.sin()]


class _RotatedOverlap(torch.autograd.Function):
    """This gives rotated overlaps their closed-form gradient.

    Autograd's own would multiply rounding errors by the slopes of edges that are almost parallel.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(boxes: Tensor, others: Tensor, over_first: bool, clockwise: bool) -> Any:
        a, b = _records(boxes, clockwise), _records(others, clockwise)
        return rotated_overlap(torch, a, b, over_first)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2], output)
        ctx.over_first, ctx.clockwise = inputs[2:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        boxes, others, overlap = ctx.saved_tensors
        a, b = _records(boxes, ctx.clockwise), _records(others, ctx.clockwise)
        gradients: list[Any] = [None] * 4
        for side, pair in enumerate([(a, b), (b, a)]):
            if ctx.needs_input_grad[side]:
                *slopes, turning = rotated_gradient(torch, *pair, overlap, ctx.over_first, not side)
                slopes.append(turning if ctx.clockwise else -turning)
                gradients[side] = torch.stack(slopes, -1) * grad[..., None]
        return tuple(gradients)


def overlaps(
    boxes: Tensor, others: Tensor, paired: bool, over_first: bool, clockwise: bool | None
) -> Tensor:
    """Return the differentiable overlaps of boxes of one floating type, with any leading axes."""
    if not paired:
        boxes, others = boxes[..., None, :], others[..., None, :, :]
    needs_grad = torch.is_grad_enabled() and (boxes.requires_grad or others.requires_grad)
    if clockwise is not None and needs_grad and not is_jit_tracing():
        # The view keeps the two distinct, which the compiler requires.
        result = _RotatedOverlap.apply(boxes, others.view_as(others), over_first, clockwise)
    else:
        overlap = upright_overlap if clockwise is None else rotated_overlap
        result = overlap(torch, _records(boxes, clockwise), _records(others, clockwise), over_first)
    return torch.where(boxes.isfinite().all(-1) & others.isfinite().all(-1), result, torch.nan)


class _TracedNode(torch.autograd.Function):
    """This writes the node for `dynamo=False`, which also runs the model and needs its result."""

    @staticmethod
    def forward(
        ctx: Any, boxes: Tensor, scores: Tensor, most: Tensor, threshold: Tensor, _: Any
    ) -> Any:
        groups = scores[0].argmax(0) if scores.numel() else None
        given = boxes[0], scores[0].sum(0), groups, float(threshold), None, None, False
        return torch.ops.roikernels.nms_forward(*given)[:, None].repeat(1, 3)

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        kind = inputs[2].type().with_sizes([None, 3])
        return graph.op("NonMaxSuppression", *inputs).setType(kind)


def _selected(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Return the boxes that ONNX's operator keeps, among those that score 1 or more in a class."""
    limits = [torch.tensor([n], device=boxes.device) for n in (2**31 - 1, threshold, 0.5)]
    inputs = boxes[None], scores[None], *limits
    if is_jit_tracing():
        rows: Tensor = _TracedNode.apply(*inputs)
    else:
        shape = scores.sum(0).nonzero().shape[0], 3  # This only names an unknown size.
        rows = torch.onnx.ops.symbolic("NonMaxSuppression", inputs, dtype=torch.int64, shape=shape)
    return rows[:, 2]


def _by_falling_score(scores: Tensor) -> Tensor:
    """Return the order of the scores with the first of equals first, however a runtime sorts.

    Equal scores are sorted again by their index, one part at a time, for a key must fit 32 bits.
    """
    keys, order = scores.sort(descending=True)
    for base, is_last in (order.shape[0] // _DIGIT + 1, False), (_DIGIT, True):
        ties = (keys != torch.cat([keys[:1], keys[:-1]])).long().cumsum(0)
        keys, moves = (ties * base + (order % _DIGIT if is_last else order // _DIGIT)).sort()
        order = order[moves]
    return order


def onnx_suppression(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, threshold: float, size: Any
) -> Tensor:
    """Return the kept indices. ONNX's operator gets sorted boxes, and each group as a class.

    So ties need no rule of the runtime's, and groups no shift that would round the coordinates.
    """
    is_sound = boxes.float().isfinite().all(1) & (scores == scores)
    sound = is_sound.nonzero()[:, 0]
    scores = (scores if scores.dtype == torch.float32 else scores.double())[sound]
    order = sound[_by_falling_score(scores)]
    boxes = boxes.float()[order]
    # The operator would flip a reversed box, which must overlap nothing.
    boxes = torch.cat([boxes[:, :2], torch.maximum(boxes[:, :2], boxes[:, 2:])], 1)
    ranks = torch.ones_like(order).cumsum(0)
    falling = (order.shape[0] + 1 - ranks).float()[None]
    if groups is not None:
        groups = groups.long()[order]
        labels = groups.sort()[0]
        is_first = (labels != torch.cat([labels[:1], labels[:-1]])) | (ranks == 1)
        falling = falling * (labels[is_first.nonzero()] == groups)
    # OpenVINO also drops a box whose overlap equals the threshold, so it gets the next float.
    kept, threshold = order, max(threshold * (1 + 2.0**-23), 2.0**-126)
    if threshold <= 1:
        selected = _selected(boxes, falling, threshold)
        kept = order[torch.zeros_like(order).scatter(0, selected, selected + 1).nonzero()[:, 0]]
    if size is None:
        return kept
    return torch.cat([kept, kept.new_full((size,), -1)])[torch.arange(size, device=kept.device)]
