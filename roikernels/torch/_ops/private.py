"""Holds every use of PyTorch's private API, each with the reason that nothing public serves.

No name is looked up when this file is imported. The two registrations have to run when
`roikernels.torch` is, so a PyTorch that lacks their names loses only the feature that they add.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor


def is_transformed() -> bool:
    """Return whether a `torch.func` transform is running, which nothing public tells."""
    return torch._C._are_functorch_transforms_active()


def below_autograd() -> AbstractContextManager[Any]:
    """Return a context in which ops skip their autograd kernels.

    The public `register_autograd` does this itself, but gives forward mode a derivative of 0, and
    `torch.func` refuses it.
    """
    return torch._C._AutoDispatchBelowAutograd()


def current_stream(device: int) -> int:
    """Return the handle of a GPU's current stream.

    The public `torch.cuda.current_stream` builds an object, which takes as long as a launch.
    """
    return torch._C._cuda_getCurrentRawStream(device)


def example_value(size: torch.SymInt) -> int | None:
    """Return a symbol's value in the traced example, or None if it depends on the data.

    The public `int(size)` would fix the graph to that value.
    """
    hint = size.node.hint
    return None if hint is None else int(hint)


def forget_inner_sizes(like: Tensor) -> None:
    """Tell a compiler that the sizes which an op has just read from data are not in its results.

    While it only infers shapes it would take them for a mistake, and nothing public excuses them.
    """
    if shapes := getattr(getattr(like, "fake_mode", None), "shape_env", None):
        shapes.pending_fresh_unbacked_symbols.clear()


def embedding_bag(
    table: Tensor,
    rows: Tensor,
    starts: Tensor,
    weights: Tensor | None = None,
    maximum: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the weighted sum or the maximum of each bag of rows, and which row has a maximum.

    Unless `table` needs a gradient, the public function calls an op that finds no rows, has no
    derivative and is not among the core ops that every compiler takes.
    """
    if not table.shape[1]:  # The op refuses to sum rows that have no channels.
        empty = table[:1].expand(starts.shape[0], 0)
        return empty, empty.long()
    results = torch.ops.aten._embedding_bag(
        table, rows, starts, False, 2 if maximum else 0, False, weights
    )
    return results[0], results[3]


def is_view(tensor: Tensor) -> bool:
    """Return whether a tensor is a view of another, which its storage alone does not tell."""
    return tensor._base is not None


def while_loop(
    goes_on: Callable[..., Tensor], body: Callable[..., Any], carried: Any, constant: Any
) -> list[Tensor]:
    """Record a loop in the graph that is being traced. Both functions take `*carried, *constant`.

    The public `torch.while_loop` traces them again with Dynamo, which turns even sizes of 1 into
    symbols, so that they no longer broadcast.
    """
    return list(torch.ops.higher_order.while_loop(goes_on, body, carried, constant))


def register_result(result: type) -> None:
    """Let `torch.export` save and load programs that return a named tuple of ours.

    The public `register_dataclass` takes no tuples. Saved programs hold the name given here.
    """
    with suppress(ImportError):
        from torch.utils._pytree import _register_namedtuple

        _register_namedtuple(result, serialized_type_name=f"roikernels.{result.__name__}")


def register_graph_rule(overload: Any, rule: Callable[..., Any], library: Any) -> None:
    """Let `rule` take each call of `overload` that enters a compiler's graph.

    No public hook sees them all: an exported program bypasses our functions, and inference mode
    bypasses our autograd kernels.
    """
    with suppress(ImportError):
        from torch._subclasses.functional_tensor import FunctionalTensorMode

        torch.library.register_torch_dispatch(overload, FunctionalTensorMode, rule, lib=library)
