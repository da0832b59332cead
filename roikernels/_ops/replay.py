"""Spares a repeated GPU call its checks and its planning, which take longer than its kernels.

With every array on the GPU, a call depends only on its options and on the arrays' shapes, strides,
types and alignments. The second call that is alike in those is recorded, and later ones are played
back. Shapes that never come again pay for no recording.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from roikernels._device import DeviceArray
from roikernels._inputs import arrays

P = ParamSpec("P")
R = TypeVar("R")

_SCALARS = {int, float, bool, str, type(None), np.int32, np.int64, np.float32, np.float64}
_SCALARS |= {type, FunctionType}  # in the descriptions of the PyTorch layer
_LONGEST = 128  # a longer list costs more to describe than it could save


class _History:
    """What is known of the calls that are alike."""

    __slots__ = ("play", "successes")

    def __init__(self) -> None:
        self.play: Callable[[list[int]], Any] | None = None
        self.successes = 0


class _Indescribable(Exception):
    """An argument is neither an option nor an array on the GPU."""


@lru_cache(maxsize=2048)
def history_of(function: Any, names: tuple[str, ...], description: Any) -> _History:
    return _History()


def replayed(function: Callable[P, R]) -> Callable[P, R]:
    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        addresses: list[int] = []
        # Whether `out` overlaps an input depends on more than alignments.
        if not (arguments and type(arguments[0]) is np.ndarray) and options.get("out") is None:
            try:
                description = _describe((*arguments, *options.values()), addresses)
            except _Indescribable:
                addresses.clear()
        if not addresses:
            return function(*arguments, **options)
        history = history_of(function, tuple(options), description)
        if history.play is None and history.successes == 1:
            history.play = _record(function, arguments, options)
        result: R = history.play(addresses) if history.play else function(*arguments, **options)
        history.successes += 1
        return result

    return call


def _describe(values: Sequence[Any], addresses: list[int]) -> Any:
    """A hashable form of some values, without the addresses of their arrays."""
    if len(values) > _LONGEST:
        raise _Indescribable
    kinds = tuple(map(type, values))  # 1, 1.0 and True are equal, but not all are accepted
    description = [*values, kinds]
    for at, is_cupy in _non_scalars(kinds):
        value = values[at]
        if is_cupy:
            memory = value.data
            address, place = memory.ptr, memory.device_id
        elif type(value) is DeviceArray:
            address, place = value.pointer, value.runtime
        else:
            description[at] = _describe(value, addresses)
            continue
        description[at] = place, value.shape, value.strides, value.dtype, address % 16
        addresses.append(address)
    return tuple(description)


@lru_cache(maxsize=1024)
def _non_scalars(kinds: tuple[Any, ...]) -> list[tuple[int, bool]]:
    """Where the arrays and sequences are, and whether each is CuPy's."""
    found = [(at, arrays.is_cupy(kind)) for at, kind in enumerate(kinds) if kind not in _SCALARS]
    for at, is_cupy in found:
        if not (is_cupy or kinds[at] is DeviceArray or issubclass(kinds[at], list | tuple)):
            raise _Indescribable
    return found


def _record(
    function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Callable[[list[int]], Any] | None:
    from roikernels._backends.cuda.script import NotRecordable, Recorder

    on_gpu: list[int] = []
    boxes = inspect.signature(function).bind(*arguments, **options).arguments.get("boxes")
    _describe([boxes], on_gpu)
    if boxes is not None and not on_gpu:
        return None  # recording would repeat their warnings

    recorders: list[Recorder] = []

    def stand_in(value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, list | tuple):
            return getattr(value, "_make", type(value))([stand_in(item) for item in value])
        array = arrays.read_array(value, "")
        assert isinstance(array, DeviceArray)
        recorders[:] = recorders or [Recorder(array.runtime)]
        return recorders[0].stand_in(array)

    fakes, named = stand_in(arguments), {name: stand_in(item) for name, item in options.items()}
    try:
        return recorders[0].playback(function(*fakes, **named))
    except NotRecordable:
        return None
