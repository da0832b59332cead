"""Derives the arguments of a pooling operator's ops from its record and its public function.

They are its regions, which are the arrays other than `x`, and then its options under their public
names. Sizes can be symbols, since `torch.compile` traces `Arguments.op_options`.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

import roikernels
from roikernels._inputs import options
from roikernels._ops.record import Operator
from roikernels._ops.sliding import Padding
from roikernels._ops.window_call import Sizes

_INTEGERS = int, torch.SymInt
# An op's integers have 64 bits. Any negative `sampling_ratio` is valid, so lower ones become this.
_LEAST = -(2**62)


def read_sizes(value: Any, name: str, rank: int) -> tuple[int, ...]:
    """Return one size per axis, leaving symbols as they are."""
    if type(value) in _INTEGERS:
        return (value,) * rank
    if isinstance(value, (tuple, list)) and all(type(n) in _INTEGERS for n in value):
        return tuple(value) * (rank if len(value) == 1 else 1)
    return options.per_axis(value, name, rank, 0, math.inf)


def _padding(value: Any, name: str, rank: int) -> tuple[int, ...]:
    """Return the padding before and after the first axis, then that of the next, and so on."""
    value = 0 if isinstance(value, str) else options.unwrapped(value, name)
    if not options.is_sequence(value):
        return read_sizes(value, name, 2 * rank)
    flat = tuple([n for item in value for n in read_sizes(item, name, 2)])
    return flat * (rank if len(value) == 1 else 1)


def _lower_case(value: Any, name: str, rank: int) -> str | None:
    return value.lower() if isinstance(value, str) else None


def _integer(value: Any, name: str, rank: int) -> int:
    if type(value) is int and value > _LEAST:
        return value
    return max(options.integer(value, name, -math.inf, math.inf), _LEAST)


def _number(value: Any, name: str, rank: int) -> float:
    return float(value) if type(value) in (float, int) else options.finite(value, name)


def _numbers(value: Any, name: str, rank: int) -> tuple[float, ...]:
    listed = options.listed(value, name)
    return tuple([n if type(n) is float else _number(n, name, rank) for n in listed])


# An option's annotation gives the op's arguments for it: each one's declaration and its reader.
_KINDS: dict[Any, dict[str, Callable[[Any, str, int], Any]]] = {
    Sizes: {"SymInt[] {}": read_sizes},
    Sizes | None: {"SymInt[]? {}": read_sizes},
    Padding: {"SymInt[] {}": _padding, "str? {}_rule": _lower_case},
    int: {"int {}": _integer},
    int | None: {"int? {}": _integer},
    float: {"float {}": _number},
    Sequence[float]: {"float[] {}": _numbers},
    bool: {"bool {}": lambda value, name, rank: options.flag(value, name)},
    str: {"str {}": _lower_case},
}


class Arguments:
    """Declares and converts the arguments that all ops of one operator share.

    `given` is always the public options, in the order that the record's `describe` takes them.
    """

    def __init__(self, operator: Operator) -> None:
        self.operator, self.is_window = operator, operator.boxes is None
        # One of the first two holds the boxes: all of them, or one set per image.
        regions = ["Tensor? boxes", "Tensor[] box_sets", "Tensor? image_index"]
        regions += ["Tensor? boxes_per_image", *[f"Tensor? {name}" for name in operator.inputs]]
        self.regions = [] if self.is_window else regions

        public = inspect.signature(getattr(roikernels, operator.name)).parameters
        described = inspect.signature(operator.describe).parameters
        self._given = [n for n in described if n in public and n not in ("x", *operator.inputs)]
        self.options: list[str] = []
        self._readers = []
        for position, name in enumerate(self._given):
            for declaration, read in _KINDS[public[name].annotation].items():
                self.options.append(declaration.format(name))
                self._readers.append(
                    (position, name, read, read in (read_sizes, _padding, _lower_case))
                )
        self.geometry = lru_cache(maxsize=256)(self._geometry)

    def describe(self, given: Sequence[Any], rank: int, x: Any, inputs: Sequence[Any]) -> Any:
        """Check the options, as the top-level function does, and return the geometry."""
        if self.is_window:
            return self.operator.describe(rank, *given)
        if self.operator.pyramid:
            return self.operator.describe(x, *given, *inputs)
        return self.operator.describe(*given)

    def op_options(self, given: Sequence[Any], rank: int, is_traced: bool) -> list[Any]:
        """Return the options in the types that the ops declare."""
        values = []
        for position, name, read, can_be_symbolic in self._readers:
            value = (
                read_traced(given[position], name, can_be_symbolic)
                if is_traced
                else given[position]
            )
            values.append(None if value is None else read(value, name, rank))
        return values

    def _geometry(self, rank: int, maps: int, has_levels: bool, *values: Any) -> Any:
        """Return the geometry of an op's options, whose lists must be tuples for the cache."""
        named = dict(zip(names_of(self.options), values, strict=True))
        if "padding" in named:
            pairs = zip(named["padding"][::2], named["padding"][1::2], strict=True)
            named["padding"] = named["padding_rule"] or list(pairs)
        given = [named[name] for name in self._given]
        return self.describe(given, rank, [None] * maps, [has_levels or None])


def names_of(declarations: Sequence[str]) -> list[str]:
    return [declaration.split()[1] for declaration in declarations]


def read_traced(value: Any, name: str, can_be_symbolic: bool = False) -> Any:
    """Return an option as plain numbers while `torch.compile` or `torch.export` is tracing.

    Reading a tensor breaks the graph. A symbol is fixed to its value unless `can_be_symbolic`.
    """
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, (torch.Tensor, np.ndarray)):
        value = torch.compiler.disable(options.listed)(value, name)  # type: ignore[no-untyped-call]
    if isinstance(value, (list, tuple)):
        return tuple([read_traced(item, name, can_be_symbolic) for item in value])
    is_number = type(value) in (int, float, torch.SymInt, torch.SymFloat)
    return guard_scalar(value) if is_number and not can_be_symbolic else value
