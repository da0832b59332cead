"""Makes a built model use our deformable attention. It imports none of the models' libraries."""

import inspect
from collections.abc import Callable
from functools import cache, update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.autograd import Function
from torch.jit import ScriptModule

from roikernels.torch import ms_deform_attn
from roikernels.torch._functions import deformable_attention

__all__ = ["swap_attention"]

# Pickles of swapped models name `_attend`, `_attend_by_level`, `_submodule_forward` and
# `_new_layer`, so those names must never change.
_SUBMODULE = "MultiScaleDeformableAttention"


def _attend(
    value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    return deformable_attention(value, value_spatial_shapes, sampling_locations, attention_weights)


def _attend_by_level(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: list[int],
    method: str = "default",
) -> Tensor:
    if method != "default":
        raise ValueError(f"a swapped layer must keep the method 'default', got {method!r}")
    given = value, value_spatial_shapes, sampling_locations, attention_weights
    return deformable_attention(*given, points_per_level=num_points_list)


def _submodule_forward(
    self: nn.Module,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: Any,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    shapes = (
        value_spatial_shapes if value_spatial_shapes_list is None else value_spatial_shapes_list
    )
    return deformable_attention(value, shapes, sampling_locations, attention_weights)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "multi_scale_deformable_attention": _attend,
    "multi_scale_deformable_attention_v2": _attend_by_level,
    "multi_scale_deformable_attn_pytorch": ms_deform_attn.multi_scale_deformable_attn_pytorch,
    "ms_deform_attn_core_pytorch": ms_deform_attn.ms_deform_attn_core_pytorch,
}
_EXTENSION_CALLERS = "MSDeformAttnFunction", "MultiScaleDeformableAttnFunction"


class _ExtensionCaller:
    """Replaces the autograd function through which a layer calls the CUDA extension."""

    apply = staticmethod(ms_deform_attn.ms_deform_attn_forward)


def _same_parameters(theirs: Any, ours: Any) -> bool:
    """Return whether their parameters are ours, but for any optional ones at the end."""
    names, own = list(inspect.signature(theirs).parameters), inspect.signature(ours).parameters
    required = sum(parameter.default is parameter.empty for parameter in own.values())
    return len(names) >= required and names == list(own)[: len(names)]


def _replacement(function: Any) -> Any:
    """Return our version of a function of theirs, known by its name and parameters, or None."""
    if isinstance(function, type) and issubclass(function, Function):
        is_known = function.__name__ in _EXTENSION_CALLERS
        takes_the_same = is_known and len(inspect.signature(function.forward).parameters) == 7
        return _ExtensionCaller if takes_the_same else None
    if not isinstance(function, FunctionType) or function in _FUNCTIONS.values():
        return function if isinstance(function, FunctionType) else None
    ours = _FUNCTIONS.get(function.__name__)
    return ours if ours and _same_parameters(function, ours) else None


def _rebound(function: Any) -> Any:
    """Return a copy of `function` that calls our attention, or None if it calls no attention.

    Patching its module instead would change every other model of that class in the process.
    """
    if not isinstance(function, FunctionType):
        return None
    names, cells = function.__globals__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):  # A decorator holds it in a cell.
        if not (inner := _rebound(wrapped)) or not any(
            c.cell_contents is wrapped for c in cells or ()
        ):
            return None
        cells = tuple([CellType(inner) if c.cell_contents is wrapped else c for c in cells or ()])
    else:
        found = {name: _replacement(names.get(name)) for name in function.__code__.co_names}
        if not (found := {name: ours for name, ours in found.items() if ours}):
            return None
        # With the module's name, `torch.compile` would look the function up in the module.
        names = {name: item for name, item in (names | found).items() if name != "__name__"}
    copy = FunctionType(function.__code__.replace(), names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


@cache
def _swapped_class(cls: Any) -> Any:
    """Return a subclass whose `forward` uses our attention, or None if `cls` has none to swap.

    Unlike a method that is set on one layer, a subclass survives copying and pickling.
    """
    if "_unswapped" in vars(cls):
        return cls
    is_submodule = cls.__name__ == _SUBMODULE and _same_parameters(cls.forward, _submodule_forward)
    if not (forward := _submodule_forward if is_submodule else _rebound(cls.forward)):
        return None

    def reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_layer, (cls,), layer.__getstate__()  # type: ignore[no-untyped-call]

    members = {"forward": forward, "__reduce_ex__": reduce, "_unswapped": cls}
    return type(cls.__name__, (cls,), {**members, "__module__": __name__})


def _new_layer(cls: Any) -> Any:
    """Return an empty swapped layer, for unpickling or copying to fill."""
    return object.__new__(_swapped_class(cls))


def _is_discrete(layer: nn.Module) -> bool:
    return any(type(item) is str and item == "discrete" for item in vars(layer).values())


def _own_forward(layer: nn.Module, cls: Any) -> str | None:
    """Return the name of any `forward` that is bound to this layer alone, and must be replaced.

    Hooks that place a model on devices bind one, and so do kernels from the hub.
    """
    name = next((name for name in ("_old_forward", "forward") if name in vars(layer)), None)
    bound = getattr(vars(layer).get(name or ""), "__func__", None)
    is_known = bound in (cls.forward, cls._unswapped.forward)
    if name and not (is_known or (bound and cls.__name__ == _SUBMODULE)):
        raise ValueError(
            f"a {cls.__name__} has its forward wrapped, so it cannot be swapped: call "
            "swap_attention before compiling or wrapping it"
        )
    return name


def _changes(layer: Any) -> dict[str, Any]:
    """Return the attributes that a layer needs in order to use our attention."""
    changes: dict[str, Any] = {
        n: ours for n, item in vars(layer).items() if (ours := _replacement(item))
    }
    if not isinstance(layer, ScriptModule) and (cls := _swapped_class(layer.__class__)):
        changes["__class__"] = cls
        if name := _own_forward(layer, cls):
            changes[name] = MethodType(cls.forward, layer)
    return changes


def swap_attention(model: nn.Module) -> int:
    """Make every deformable attention layer of a built model use `deformable_attention`.

    It serves `transformers`, GroundingDINO, ultralytics, `rfdetr` and Deformable DETR's heirs. A
    layer is found by what it calls: a `MultiScaleDeformableAttention` submodule, the extension's
    autograd function, or a known `grid_sample` function on the layer or in the layer's module.
    Weights, state dicts and other models do not change. A layer that samples discretely stays.

    Parameters
    ----------
    model : torch.nn.Module
        Changed in place. Its copies and pickles stay swapped.

    Returns
    -------
    int
        The number of layers that now use ours.

    Raises
    ------
    ValueError
        If there is none, or if one's `forward` has been wrapped. Nothing is changed then.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    layers = list(model.modules())
    swaps = [
        (layer, new) for layer in layers if not _is_discrete(layer) and (new := _changes(layer))
    ]
    for layer, changes in swaps:
        for name, item in changes.items():
            setattr(layer, name, item)
    if swaps:
        return len(swaps)
    reason = " but those that sample discretely" * any(map(_is_discrete, layers))
    raise ValueError(f"{type(model).__name__} has no deformable attention layer to swap{reason}")
