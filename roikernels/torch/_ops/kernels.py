"""Runs the pooling ops on real tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from roikernels._core.device import Array
from roikernels._core.layout import has_channels_last
from roikernels._core.types import INT64
from roikernels._inputs.arrays import native
from roikernels._inputs.box_forms import BoxArguments
from roikernels._inputs.features import FeatureSpec, read_features
from roikernels._ops import roi_call, window_call
from roikernels._ops.replay import replayed
from roikernels._ops.roi_call import RoiCall
from roikernels.torch._ops.memory import as_tensor, view
from roikernels.torch._ops.pooling_op import PoolingOp

# A setup lists the operator, its geometry, `channel_axis`, and then the name and the array of each
# region other than the boxes. It is flat and omits absent regions, because replaying a GPU call
# inspects every item.
Setup = list[Any]


def forward(op: PoolingOp, arguments: Sequence[Any], with_argmax: bool = False) -> list[Tensor]:
    """Return the pooled result, followed by its argmax or by the operator's other results."""
    x, drop_in = _view(arguments[0], "x"), arguments[op.options.stop + 1 :]
    results = _forward(x, *_split_arguments(op, arguments), with_argmax, *drop_in)
    return [as_tensor(result) for result in results]


def grad_x(op: PoolingOp, arguments: Sequence[Any]) -> list[Tensor]:
    """Return the gradient of each map."""
    grad = view(arguments[0], "grad_output")
    argmax = view(arguments[1], "indices") if op.operator.maximum else None
    results = _grad_x(grad, *_split_arguments(op, arguments), argmax, *arguments[-2:])
    return [as_tensor(result) for result in results]


def grad_regions(op: PoolingOp, arguments: Sequence[Any]) -> list[Tensor]:
    """Return the gradient of the offsets, or of all boxes as one tensor."""
    grad, x = view(arguments[0], "grad_output"), _view(arguments[1], "x")
    return [as_tensor(_grad_regions(grad, x, *_split_arguments(op, arguments)))]


def _view(value: Any, name: str) -> Any:
    return [view(part, name) for part in value] if type(value) is list else view(value, name)


def _split_arguments(op: PoolingOp, arguments: Sequence[Any]) -> tuple[Any, Setup]:
    """Split an op's arguments into the boxes and the setup that forward and backward share."""
    setup = [op.operator, op.geometry(arguments), arguments[op.options.stop]]
    if op.shared.is_window:
        return None, setup
    start = op.regions.start
    for position in range(start + 2, op.regions.stop):
        if arguments[position] is not None:
            setup += op.names[position], view(arguments[position], op.names[position])
    return _view(arguments[start + 1 if arguments[start] is None else start], "boxes"), setup


def _regions(boxes: Any, setup: Setup, quiet: bool = True) -> BoxArguments:
    named = dict(zip(setup[3::2], setup[4::2], strict=True))
    return BoxArguments(
        boxes, **{"image_index": None, "boxes_per_image": None, **named}, quiet=quiet
    )


@replayed
def _forward(
    x: Any,
    boxes: Any,
    setup: Setup,
    with_argmax: bool,
    quiet: bool = True,
    contiguous: bool = False,
) -> Any:
    operator, geometry, channel_axis = setup[:3]
    if boxes is None:
        results = window_call.pool(operator, geometry, x, channel_axis, None, with_argmax)
        return results if with_argmax else [results]
    regions, first = _regions(boxes, setup, quiet), x[0] if operator.pyramid else x
    if not (
        with_argmax
        or (contiguous and len(first.shape) == 4 and has_channels_last(first.shape, first.strides))
    ):
        results = roi_call.pool(operator, geometry, x, regions, channel_axis)
        return results if operator.extras else [results]
    call = RoiCall(operator, geometry, x, regions, channel_axis)
    out = None
    if contiguous and call.channels_last:
        out = call.scratch(call.shape, call.result_type, False)
    if not with_argmax:
        return [call.forward(out)]
    argmax, target = call.allocate(call.shape, INT64)
    return [call.forward(out, (target,)), native(argmax)]


@replayed
def _grad_x(
    grad: Array, boxes: Any, setup: Setup, argmax: Any, shapes: list[int], channels_last: bool
) -> Any:
    (operator, geometry, channel_axis), rank = setup[:3], len(grad.shape)
    maps = [
        FeatureSpec(tuple(shapes[start : start + rank]), grad.dtype, channels_last)
        for start in range(0, len(shapes), rank)
    ]
    x = maps if operator.pyramid else maps[0]
    if boxes is None:
        return [window_call.pool_backward(operator, geometry, grad, x, channel_axis, "x", argmax)]
    call = RoiCall(operator, geometry, x, _regions(boxes, setup), channel_axis, grad)
    if argmax is not None:
        argmax = read_features(argmax, "indices", channel_axis, (rank,))
        argmax = call.dense(argmax, INT64, channels_last)
    return call.gradients(["x"], argmax)["x"]


@replayed
def _grad_regions(grad: Array, x: Any, boxes: Any, setup: Setup) -> Any:
    operator, geometry, channel_axis = setup[:3]
    call = RoiCall(operator, geometry, x, _regions(boxes, setup), channel_axis, grad)
    return call.gradients([operator.gradients[1]])[operator.gradients[1]]
