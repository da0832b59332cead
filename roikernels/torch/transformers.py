"""Makes a `transformers` model use our deformable attention. It imports nothing of theirs."""

import inspect
from collections.abc import Callable
from functools import cache, update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from roikernels.torch._functions import deformable_attention

__all__ = ["swap_attention"]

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
}


def _takes_the_same(theirs: Any, ours: Any) -> bool:
    return list(inspect.signature(theirs).parameters) == list(inspect.signature(ours).parameters)


def _stand_in(function: Any) -> Callable[..., Tensor] | None:
    """Ours for one of their functions, which is known by its name and its parameters."""
    if not isinstance(function, FunctionType) or function in _FUNCTIONS.values():
        return function if isinstance(function, FunctionType) else None
    ours = _FUNCTIONS.get(function.__name__)
    return ours if ours and _takes_the_same(function, ours) else None


def _rebound(function: Any) -> Any:
    """A copy that calls ours in place of its module's function, or None if it calls none.

    Patching the module would change every other model of that kind in the process.
    """
    if not isinstance(function, FunctionType):
        return None
    names, cells = function.__globals__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):  # a decorator holds it in a cell
        if not (inner := _rebound(wrapped)) or not any(
            c.cell_contents is wrapped for c in cells or ()
        ):
            return None
        cells = tuple([CellType(inner) if c.cell_contents is wrapped else c for c in cells or ()])
    else:
        found = {name: _stand_in(names.get(name)) for name in function.__code__.co_names}
        if not (found := {name: ours for name, ours in found.items() if ours}):
            return None
        # With the module's name, `torch.compile` would look the function up in the module.
        names = {name: item for name, item in (names | found).items() if name != "__name__"}
    copy = FunctionType(function.__code__.replace(), names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


@cache
def _swapped_class(kind: Any) -> Any:
    """The subclass whose `forward` uses ours, or None. Unlike a method on one layer, it copies."""
    if "_unswapped" in vars(kind):
        return kind
    is_submodule = kind.__name__ == _SUBMODULE and _takes_the_same(kind.forward, _submodule_forward)
    if not (forward := _submodule_forward if is_submodule else _rebound(kind.forward)):
        return None

    def reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_layer, (kind,), layer.__getstate__()  # type: ignore[no-untyped-call]

    members = {"forward": forward, "__reduce_ex__": reduce, "_unswapped": kind}
    return type(kind.__name__, (kind,), {**members, "__module__": __name__})


def _new_layer(kind: Any) -> Any:
    """Pickles name this function."""
    return object.__new__(_swapped_class(kind))


def _is_discrete(layer: nn.Module) -> bool:
    return any(type(item) is str and item == "discrete" for item in vars(layer).values())


def _own_forward(layer: nn.Module, kind: Any) -> str | None:
    """The name of any `forward` that is bound to this layer alone, and must follow its class.

    Hooks that place a model on devices bind one, and so do kernels from the hub.
    """
    name = next((name for name in ("_old_forward", "forward") if name in vars(layer)), None)
    bound = getattr(vars(layer).get(name or ""), "__func__", None)
    is_known = bound in (kind.forward, kind._unswapped.forward)
    if name and not (is_known or (bound and kind.__name__ == _SUBMODULE)):
        raise ValueError(
            f"a {kind.__name__} has its forward wrapped, so it cannot be swapped: call "
            "swap_attention before compiling or wrapping it"
        )
    return name


def _changes(layer: Any) -> dict[str, Any]:
    """The attributes that a layer must get to use ours."""
    changes: dict[str, Any] = {
        n: ours for n, item in vars(layer).items() if (ours := _stand_in(item))
    }
    if not isinstance(layer, ScriptModule) and (kind := _swapped_class(layer.__class__)):
        changes["__class__"] = kind
        if name := _own_forward(layer, kind):
            changes[name] = MethodType(kind.forward, layer)
    return changes


def swap_attention(model: nn.Module) -> int:
    """Make every deformable attention layer of a built model use `deformable_attention`.

    A layer is found by what it calls: a `MultiScaleDeformableAttention` submodule, or a function
    `multi_scale_deformable_attention` or its `_v2`, kept on the layer or in the layer's module.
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
