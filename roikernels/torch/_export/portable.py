"""Decides when a call runs as a composition of PyTorch's own ops instead of our kernels."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from roikernels._inputs.box_forms import BoxArguments
from roikernels._ops import window_call
from roikernels._ops.roi_call import RoiCall
from roikernels._ops.shape_only import SHAPE_ONLY
from roikernels.torch._export.compose import compose, geometry_of
from roikernels.torch._ops import shapes
from roikernels.torch._ops.autograd import OPS, refuse_gradient
from roikernels.torch._ops.library import Op, is_jit_tracing
from roikernels.torch._ops.memory import numpy_type, view
from roikernels.torch._ops.pooling_op import PoolingOp
from roikernels.torch._ops.private import example_value, forget_inner_sizes, is_transformed

# These devices have our kernels. ROCm's do not, though they are called "cuda" too.
_SERVED = {"cpu", "meta"} if torch.version.hip else {"cpu", "meta", "cuda"}
# Each forward op has a composition for export, which takes its arguments and `for_onnx`, and a
# function that replaces it on any other device.
_COMPOSITIONS: dict[Op, tuple[Callable[..., Any], Callable[..., Any]]] = {}
_UNKNOWN_SIZE = 2  # This replaces a size that depends on the data.


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Return a table that rewrites our forward ops in PyTorch's own.

    A program that has been through it needs no Python, so AOTInductor can package it.

    Returns
    -------
    dict
        For `torch.export.ExportedProgram.run_decompositions`.

    Examples
    --------
    >>> import torch, roikernels.torch as rkt
    >>> inputs = torch.rand(1, 4, 8, 8), torch.tensor([[1.0, 1, 6, 5]])
    >>> program = torch.export.export(rkt.PrRoIPool(2), inputs)
    >>> "roikernels" in program.run_decompositions(rkt.decompositions()).graph_module.code
    False
    """
    return {overload: pair[0] for op, pair in _COMPOSITIONS.items() for overload in op.overloads}


def register(op: Op, composed: Callable[..., Any], elsewhere: Callable[..., Any]) -> None:
    """Give an op its composition, and the function that replaces it on other devices.

    Compiled, exported and scripted programs call the op itself, so it gets the latter as a
    fallback.
    """
    _COMPOSITIONS[op] = composed, elsewhere

    def fallback(arguments: Sequence[Any]) -> Any:
        if has_kernels(arguments):
            return None
        results = elsewhere(*arguments)
        forget_inner_sizes(_first_map(arguments))
        return results

    op.fallback = fallback


def implementation(op: Op, x: Tensor) -> Callable[..., Any]:
    """Return what computes a forward op here and now, for a first argument like `x`."""
    if torch.compiler.is_compiling():
        from roikernels.torch._export.exporting import is_in_onnx_export

        for_onnx = is_in_onnx_export()
    elif is_jit_tracing():
        for_onnx = torch.onnx.is_in_onnx_export()
    else:
        return op.record if x.device.type in _SERVED else _COMPOSITIONS[op][1]
    return partial(_COMPOSITIONS[op][0], for_onnx=True) if for_onnx else op.overload


def example_size(size: Any) -> int:
    """Return a size's value in the example that is being traced, without fixing it to that."""
    value = example_value(size) if isinstance(size, torch.SymInt) else int(size)
    return _UNKNOWN_SIZE if value is None else value


def outline(value: Any, name: str, has_values: bool = False) -> Any:
    """Return an array that has a tensor's shape and type but no memory, for the checks.

    With `has_values`, regions in host memory keep their values, so that those are checked too.
    """
    if isinstance(value, (list, tuple)):
        return [outline(part, name, has_values) for part in value]
    if value is None or (has_values and value.is_cpu and name not in ("x", "offsets")):
        return None if value is None else view(value, name)
    return SHAPE_ONLY.array(tuple(map(example_size, value.shape)), numpy_type(value.dtype, name))


def quiet_tracer() -> AbstractContextManager[Any]:
    """Return a context in which `torch.jit.trace` does not warn that sizes are being read."""
    return warnings.catch_warnings(action="ignore") if is_jit_tracing() else nullcontext()


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    device = x.device.type
    is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_autocast else nullcontext()


def _composed(
    op: PoolingOp, *arguments: Any, for_onnx: bool = False, has_values: bool = False
) -> Any:
    """Run a pooling op's composition, after the checks that our kernels would make."""
    named, geometry = dict(zip(op.names, arguments, strict=True)), geometry_of(op, arguments)
    with quiet_tracer():
        x, *arrays = [outline(named[name], name, has_values) for name in op.arrays]
    if op.shared.is_window:
        window_call.pool(op.operator, geometry, x, named["channel_axis"], None)
    else:
        boxes, box_sets, *others = arrays
        given = dict(zip(op.arrays[3:], others, strict=True))
        regions = BoxArguments(box_sets or boxes, **given, quiet=named["quiet"])
        RoiCall(op.operator, geometry, x, regions, named["channel_axis"])
    with without_autocast(_first_map(arguments)):
        return compose(op, geometry, named, for_onnx)


def _first_map(arguments: Sequence[Any]) -> Tensor:
    x: Tensor = arguments[0] if isinstance(arguments[0], Tensor) else arguments[0][0]
    return x


def _on_another_device(op: PoolingOp, *arguments: Any) -> Any:
    """Run the composition, with the memory order and the gradients that our kernels have."""
    named = dict(zip(op.names, arguments, strict=True))
    boxes = [] if op.shared.is_window else named["box_sets"] or [named["boxes"]]
    has_values = all(type(part) is Tensor for part in boxes) and not is_transformed()
    results = _composed(op, *arguments, has_values=has_values)
    results = [results] if isinstance(results, Tensor) else results
    ordered = []
    likes = shapes.forward(op, arguments, op.operator.maximum and op.result_count > 1)
    for like, result in zip(likes, results, strict=True):
        order = sorted(range(like.dim()), key=lambda axis: -example_size(like.stride(axis)))
        ordered.append(result.permute(order).contiguous().movedim(list(range(like.dim())), order))
    lacks_gradient = "boxes" not in op.operator.gradients and any(b.requires_grad for b in boxes)
    if lacks_gradient and ordered[0].requires_grad:
        ordered[0].register_hook(lambda _: refuse_gradient(op.operator, "boxes"))
    return op.pack(ordered)


def has_kernels(arguments: Sequence[Any]) -> bool:
    """Return whether our kernels run on the device of an op's first argument."""
    return _first_map(arguments).device.type in _SERVED


for _ops in OPS.values():
    for _op in {_ops.forward, _ops.forward.recorded_as}:
        register(_op, partial(_composed, _op), partial(_on_another_device, _op))
