"""The self-check compares a small call of every operator with the NumPy back end."""

from collections.abc import Callable
from typing import Any

import numpy as np

import roikernels
from roikernels._geometry.boxes import QUAD, ROTATED, UPRIGHT
from roikernels._ops.operators import ARRAY_OPERATORS, OPERATORS

_TOLERANCE = 1e-4


_BOXES = {
    UPRIGHT: [[1, 1.3, 2.1, 9.6, 8.2], [0, -1.7, 6.4, 3.1, 13.3]],
    ROTATED: [[1, 6.3, 5.1, 7.6, 4.2, 0.5]],
    QUAD: [[1, 1.2, 2.3, 11.4, 1.1, 12.2, 7.3, 2.1, 9.2]],
}


def sample_calls() -> dict[str, tuple[list[Any], dict[str, Any], tuple[str, ...]]]:
    """Return each operator's leading arrays, its other arguments and its gradients' names."""
    random = np.random.default_rng(0)
    x, coarse, offsets = (
        random.standard_normal(shape, np.float32)
        for shape in ((2, 8, 12, 15), (2, 8, 6, 8), (2, 2, 2, 2))
    )
    calls = {}
    for name, operator in OPERATORS.items():
        arguments: list[Any] = [[x, coarse] if operator.pyramid else x]
        if operator.boxes:
            arguments.append(np.array(_BOXES[operator.boxes], np.float32))
        if "offsets" in operator.inputs:
            arguments.append(offsets)
        calls[name] = arguments, operator.sample, operator.gradients
    for name, record in ARRAY_OPERATORS.items():
        named = record.sample(random)
        calls[name] = [named.pop(record.arrays[0])], named, record.gradients
    return calls


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value.get() if hasattr(value, "get") else value]


def _placed(value: Any, place: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [_placed(item, place) for item in value]
    return place(value) if isinstance(value, np.ndarray) else value


def disagreements(place: Callable[[Any], Any]) -> tuple[int, list[str]]:
    """Run every operator on arrays moved by `place`, and return their count and any faults."""
    calls, faults = sample_calls(), []
    for name, (arguments, options, wrt) in calls.items():
        directions = {name: options}
        if wrt:
            directions[f"{name}_backward"] = {**options, "wrt": wrt}
        for direction, named in directions.items():
            function = getattr(roikernels, direction)
            with roikernels.cpu_backend("numpy"):
                want = _leaves(function(*arguments, **named))
            placed = {key: _placed(value, place) for key, value in named.items()}
            error = _error(_leaves(function(*_placed(arguments, place), **placed)), want)
            if not error <= _TOLERANCE:
                faults.append(f"{direction} is off by {error:.2g}")
            arguments = [want[0], *arguments]  # The output serves as its own gradient.
    return len(calls), faults


def _error(got: list[Any], want: list[Any]) -> Any:
    pairs = list(zip(got, want, strict=True))
    if any(a.shape != b.shape for a, b in pairs):
        return np.inf
    return np.max([np.abs(a.astype(float) - b).max() / (1 + abs(b).max()) for a, b in pairs])
