"""Defines the op of `crop`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roikernels._inputs import options, pictures
from roikernels._ops import crops
from roikernels._ops.crops import CROP, Crops
from roikernels.torch._export import crops as composed
from roikernels.torch._export.portable import example_size, quiet_tracer
from roikernels.torch._ops.arguments import read_sizes, read_traced
from roikernels.torch._ops.array_ops import ArrayOp
from roikernels.torch._ops.calls import detached, read_boxes, require_tensor, to_tensor
from roikernels.torch._ops.memory import torch_type
from roikernels.torch._ops.private import register_result

register_result(Crops)

_ARRAYS = ["Tensor image", "Tensor? boxes", "Tensor[] box_sets"]
_ARRAYS += ["Tensor? image_index", "Tensor? boxes_per_image"]
# `kind` names the argument that held the regions. The rest are in `describe_crop`'s order.
_OPTIONS = ["str kind", "SymInt[] output_size", "bool keep_aspect", "bool antialias", "str border"]
_OPTIONS += ["float[] fill", "int[]? channels", "float[] mean", "float[] std", "str dtype"]
_OPTIONS += ["bool channels_first"]


def _named(arguments: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(_OP.names, arguments, strict=True))


def _function(*arguments: Any) -> Crops:
    named = _named(arguments)
    boxes, sets = named.pop("boxes"), named.pop("box_sets")
    named[named.pop("kind")] = sets or boxes
    size = [int(n) for n in named.pop("output_size")]
    return crops.crop(named.pop("image"), size, **named)


def _shapes(*arguments: Any) -> list[Tensor]:
    named = _named(arguments)
    image, channels, size = named["image"], named["channels"], named["output_size"]
    count = sum(part.shape[0] for part in named["box_sets"] or [named["boxes"]])
    depth = len(channels) if channels is not None else image.shape[-1] if image.dim() > 2 else 1
    shape = (count, depth, *size) if named["channels_first"] else (count, *size, depth)
    return [
        image.new_empty(shape, dtype=torch_type(pictures.output_type(named["dtype"]))),
        image.new_empty((count, 3, 3), dtype=torch.float32),
        image.new_empty((count,), dtype=torch.int64),
    ]


def _composition(*arguments: Any, for_onnx: bool) -> list[Tensor]:
    named = _named(arguments)
    image, kind = named["image"], CROP.box_kinds[named["kind"]]
    parts = [part for part in named["box_sets"] or [named["boxes"]] if part.dim() == 3]
    size, *others = arguments[-len(_OPTIONS) + 1 :]
    with quiet_tracer():
        # An empty set may have either shape.
        parts.sort(key=lambda part: -example_size(part.shape[0]))
        rows = int(parts[0].shape[1]) if parts and kind.is_matrix else 3
        depth, size = int(image.shape[-1]) if image.dim() > 2 else 1, [int(n) for n in size]
    return composed.crop(pictures.describe_crop(kind, rows, depth, size, *others), image, named)


def _save(ctx: Any, inputs: Any, outputs: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*outputs[1:])


_OP: ArrayOp = ArrayOp(
    CROP,
    "forward",
    _ARRAYS,
    _OPTIONS,
    "(Tensor, Tensor, Tensor)",
    function=_function,
    shapes=_shapes,
    composition=_composition,
    save=_save,
)


@torch.fx.wrap
def crop(image: Any, regions: Any, images: Any, output_size: Any, given: dict[str, Any]) -> Crops:
    """Convert the public function's arguments, and call the op."""
    kind, chosen = crops.chosen_regions(*regions)
    pictures.check_picture_rank(tuple(require_tensor(image, "image").shape))
    boxes, sets = read_boxes(chosen, kind.as_points, kind.name)
    if torch.compiler.is_compiling():
        output_size = read_traced(output_size, "output_size", True)
        given = {name: read_traced(value, name) for name, value in given.items()}
    else:
        output_size = options.size(output_size)
    indices = [None if value is None else to_tensor(value, name) for name, value in images.items()]
    dtype, channels = given["dtype"], given["channels"]
    if not isinstance(dtype, (str, torch.dtype)):
        dtype = pictures.output_type(dtype).name
    results = _OP(
        image,
        None if boxes is None else detached(boxes),
        [detached(part) for part in sets],
        *[None if each is None else detached(each) for each in indices],
        kind.name,
        read_sizes(output_size, "output_size", 2),
        options.flag(given["keep_aspect"], "keep_aspect"),
        options.flag(given["antialias"], "antialias"),
        options.choice(given["border"], "border", pictures.BORDERS),
        pictures.read_numbers(given["fill"], "fill"),
        None if channels is None else pictures.read_channels(channels),
        pictures.read_numbers(given["mean"], "mean"),
        pictures.read_numbers(given["std"], "std"),
        str(dtype).removeprefix("torch."),
        options.flag(given["channels_first"], "channels_first"),
    )
    return Crops(*results)
