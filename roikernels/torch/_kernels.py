"""What each op does with real tensors.

Every operator is linear in `x` once its geometry is fixed and its maxima are found, so three ops
give every derivative that we have: `forward`, its transpose `backward`, and `geometry_gradient`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from roikernels._device import Array
from roikernels._inputs.arrays import native
from roikernels._inputs.features import Features, read_features
from roikernels._operators import Perspective
from roikernels._ops import window_call
from roikernels._ops.perspective import rectify
from roikernels._ops.roi_call import Regions, RoiCall, find_gradients
from roikernels._types import INT64, mean_type, native_type
from roikernels.torch._memory import as_tensor, view
from roikernels.torch._table import PER_IMAGE, Setup, window_of


def _regions(setup: Setup, tensors: Sequence[Tensor], quiet: bool = True) -> Regions:
    found: dict[str, Any] = {"boxes": [], "image_index": None, "boxes_per_image": None}
    for role, tensor in zip(setup.roles, tensors, strict=True):
        if role == PER_IMAGE:
            found["boxes"].append(view(tensor, "boxes"))
        else:
            found[role] = view(tensor, role)
    return Regions(**found, quiet=quiet)


def _describe(setup: Setup) -> window_call.Describe:
    return partial(window_of, setup.operator, setup.row.maximum)


def forward(
    setup: Setup,
    x: Sequence[Tensor],
    regions: Sequence[Tensor],
    with_places: bool,
    quiet: bool,
    contiguous: bool,
) -> list[Tensor]:
    """Pool `x`, and `with_places` also tell where each maximum is."""
    maps = [view(level, "x") for level in x]
    if setup.is_window:
        results = window_call.pool(_describe(setup), maps[0], setup.channel_axis, None, with_places)
        return [as_tensor(result) for result in (results if with_places else [results])]
    call = RoiCall(setup.operator, maps, _regions(setup, regions, quiet), setup.channel_axis)
    if setup.row.kind is Perspective:
        return [as_tensor(result) for result in rectify(call, None)]
    out = None
    if contiguous and call.channels_last:
        dtype = (native_type if setup.row.maximum else mean_type)(maps[0].dtype)
        out = call.scratch(call.shape, dtype, False)
    if not with_places:
        return [as_tensor(call.forward(out))]
    places, target = call.allocate(call.shape, INT64)
    return [as_tensor(call.forward(out, (target,))), as_tensor(native(places))]


def backward(
    setup: Setup,
    data: Sequence[Tensor],
    regions: Sequence[Tensor],
    shapes: Sequence[int],
    channels_last: bool,
) -> list[Tensor]:
    """Spread `data`, a gradient and any places, over maps whose (N, C, *spatial) are `shapes`."""
    grad = view(data[0], "grad_output")
    places: Array | None = view(data[1], "indices") if len(data) > 1 else None
    rank = len(grad.shape)
    maps = [
        Features(None, tuple(shapes[start : start + rank]), grad.dtype, channels_last)
        for start in range(0, len(shapes), rank)
    ]
    if setup.is_window:
        given = _describe(setup), grad, maps[0], setup.channel_axis, "x", places
        return [as_tensor(window_call.pool_backward(*given))]
    call = RoiCall(setup.operator, maps, _regions(setup, regions), setup.channel_axis, (grad,))
    if places is not None:
        places = read_features(places, "indices", setup.at_back, (rank,)).values("")
        places = call.dense(places, INT64, channels_last)
    return [as_tensor(level) for level in find_gradients(call, ["x"], places)["x"]]


def geometry_gradient(
    setup: Setup, data: Sequence[Tensor], regions: Sequence[Tensor]
) -> list[Tensor]:
    """The gradient of the offsets or of all boxes. `data` is a gradient and then the maps."""
    grad, maps = view(data[0], "grad_output"), [view(level, "x") for level in data[1:]]
    call = RoiCall(setup.operator, maps, _regions(setup, regions), setup.channel_axis, (grad,))
    name = setup.row.geometry
    return [as_tensor(find_gradients(call, [name])[name])]
