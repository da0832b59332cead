"""Spares a repeated GPU call its checks and its planning, which take longer than its kernels.

With every array on the GPU, a call depends only on its options and on the arrays' shapes, strides,
types and alignments. The second call that is alike in those is recorded, and later ones are played
back. Shapes that never come again pay for no recording.
"""

import inspect
from collections.abc import Callable, Iterable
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


@lru_cache(maxsize=2048)
def history_of(*description: Any) -> _History:
    return _History()


def replayed(function: Callable[P, R]) -> Callable[P, R]:
    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        # Whether `out` overlaps an input depends on more than alignments.
        if (arguments and type(arguments[0]) is np.ndarray) or options.get("out") is not None:
            return function(*arguments, **options)
        description: list[Any] = [function, *options]
        addresses: list[int] = []
        if not (_describe((*arguments, *options.values()), description, addresses) and addresses):
            return function(*arguments, **options)
        history = history_of(*description)
        if history.play is None and history.successes == 1:
            history.play = _record(function, arguments, options)
        result: R = history.play(addresses) if history.play else function(*arguments, **options)
        history.successes += 1
        return result

    return call


def _describe(values: Iterable[Any], description: list[Any], addresses: list[int]) -> bool:
    """Extend both lists, and return whether every value could be described."""
    for value in values:
        kind: Any = type(value)
        if kind in _SCALARS:
            description += kind, value  # 1, 1.0 and True are equal, but not all are accepted
        elif kind is DeviceArray:
            description += value.runtime, value.shape, value.strides, value.dtype
            description.append(value.pointer % 16)
            addresses.append(value.pointer)
        elif arrays.is_cupy(kind):
            memory = value.data
            address = memory.ptr
            description += memory.device_id, value.shape, value.strides, value.dtype, address % 16
            addresses.append(address)
        elif issubclass(kind, list | tuple) and len(value) <= _LONGEST:
            description += kind, len(value)
            if not _describe(value, description, addresses):
                return False
        else:
            return False
    return True


def _record(
    function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Callable[[list[int]], Any] | None:
    from roikernels._backends.cuda.script import NotRecordable, Recorder

    on_gpu: list[int] = []
    boxes = inspect.signature(function).bind(*arguments, **options).arguments.get("boxes")
    if boxes is not None and _describe([boxes], [], on_gpu) and not on_gpu:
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
        return recorders[0].script(function(*fakes, **named)).play
    except NotRecordable:
        return None
