"""Defines the ops that programs exported by release 0.1.0 call, as aliases of the present ones.

Their names and schemas must never change. Each takes `data` (the maps; a gradient and any argmax;
or a gradient and the maps), `regions` with the name of each in `roles`, and the fields below.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from roikernels.torch._ops.arguments import names_of
from roikernels.torch._ops.autograd import OPS
from roikernels.torch._ops.library import LIBRARY

_SIZE = "int[] size, float[] scales"
_ALIGN = f"{_SIZE}, int samples, bool aligned, bool per_bin, float level_threshold"
_SLIDING = (
    "int[] kernel_size, int[] stride, int[] before, int[] after, bool same, int[] dilation, "
    "bool ceil_mode, bool count_include_pad"
)
_FIELDS = {
    "roi_align": _ALIGN,
    "psroi_align": _ALIGN,
    "multiscale_roi_align": _ALIGN,
    "prroi_pool": f"{_SIZE}, bool per_bin",
    "psroi_pool": f"{_SIZE}, bool round_after_scaling",
    "deformable_psroi_pool": f"{_SIZE}, int[] groups, int samples, float offset_scale",
    "roi_pool": _SIZE,
    "roi_align_rotated": f"{_SIZE}, int samples, bool aligned, bool clockwise",
    "roi_perspective_transform": f"{_SIZE}, bool keep_aspect",
    "max_pool": _SLIDING,
    "avg_pool": _SLIDING,
    "adaptive_max_pool": "int[] output_size",
    "adaptive_avg_pool": "int[] output_size",
}
_WITH_GEOMETRY_GRADIENT = "roi_align", "multiscale_roi_align", "prroi_pool", "deformable_psroi_pool"
_OWN = {
    "": "bool with_places, bool quiet, bool contiguous, ",
    "_backward": "SymInt[] shapes, bool channels_last, ",
    "_geometry_gradient": "",
}
# These give the present arguments that have no old field of the same name. Any other is None.
_FROM_FIELDS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "output_size": lambda old: old["size"],
    "spatial_scale": lambda old: old["scales"][0],
    "spatial_scales": lambda old: old["scales"],
    "sampling_ratio": lambda old: old["samples"],
    "sample_per_part": lambda old: old["samples"],
    "canonical_size": lambda old: old["level_threshold"] / (1 - 2**-20),
    "canonical_level": lambda old: 0,
    "position_sensitive": lambda old: old["per_bin"],
    "convention": lambda old: "torchvision" if old.get("round_after_scaling") else "paddle",
    "group_size": lambda old: old["groups"],
    "trans_std": lambda old: old["offset_scale"],
    "padding": lambda old: [n for p in zip(old["before"], old["after"], strict=True) for n in p],
    "padding_rule": lambda old: "same" if old["same"] else None,
    "channel_axis": lambda old: -1 if old["at_back"] else 1,
    "x_shapes": lambda old: old["shapes"],
}


def _alias(name: str, suffix: str, names: list[str], *arguments: Any) -> list[Tensor]:
    """Translate the arguments of an old op, and call the present one."""
    ops, old = OPS[name], dict(zip(names, arguments, strict=True))
    data, pairs = old["data"], list(zip(old["roles"].split(), old["regions"], strict=True))
    old |= dict(pairs, box_sets=[tensor for role, tensor in pairs if role == "boxes[]"])
    maps = data[1:] if suffix else data
    old |= {"x": maps if ops.forward.operator.pyramid else data[-1]}
    old |= {"grad_output": data[0], "argmax": data[-1]}
    if suffix:
        op = ops.grad_x if suffix == "_backward" else ops.grad_regions
    else:
        op = ops.with_argmax if old["with_places"] else ops.forward
    old |= {new: _FROM_FIELDS[new](old) for new in op.names if new in _FROM_FIELDS.keys() - old}
    results = op.overload(*map(old.get, op.names))
    return [results] if isinstance(results, Tensor) else list(results)


def define_aliases() -> None:
    for name, fields in _FIELDS.items():
        for suffix in list(_OWN)[: 3 if name in _WITH_GEOMETRY_GRADIENT else 2]:
            declared = f"Tensor[] data, Tensor[] regions, {_OWN[suffix]}str roles, bool at_back"
            declared += f", {fields}"
            alias = partial(_alias, name, suffix, names_of(declared.split(", ")))
            LIBRARY.define(f"{name}{suffix}({declared}) -> Tensor[]")
            LIBRARY.impl(name + suffix, alias, "CompositeImplicitAutograd")
