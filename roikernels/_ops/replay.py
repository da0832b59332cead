"""Spares a repeated call its checks and its planning, which can take longer than its kernels.

With every array on the GPU, a call depends only on its options and on the arrays' shapes, strides,
types and alignments. The third call that is alike in those is recorded, and later ones are played
back. Shapes that never come again, as a detector's, pay only for a glance at the first arguments.

A small call on the CPU also costs more to check than to run. It leaves a function in `host_history`
for the next that is alike.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

from roikernels._core.device import DeviceArray
from roikernels._core.geometry import RoiGeometry
from roikernels._inputs.arrays import is_cupy, native, read_array
from roikernels._inputs.windows import Adaptive, Sliding
from roikernels._ops.backends import cpu
from roikernels._ops.outlines import OUTLINES
from roikernels._ops.record import Operator

if TYPE_CHECKING:
    from roikernels._backends.cuda.runtime.script import Playback

P = ParamSpec("P")
R = TypeVar("R")

_SCALARS = {int, float, bool, str, type(None), np.int32, np.int64, np.float32, np.float64}
_LONGEST = 128  # a longer list costs more to describe than it could save, or holds itself


class _Roles(dict[Any, str]):
    """What a value of each type is to us. A dict spares every value a function call."""

    def __missing__(self, kind: Any) -> str:
        # The first four come from a framework's layer.
        if issubclass(kind, (Operator, RoiGeometry, Sliding, Adaptive, np.dtype, type)):
            self[kind] = "scalar"
        elif issubclass(kind, (list, tuple)):
            self[kind] = "sequence"
        else:
            self[kind] = "cupy" if is_cupy(kind) else "other"
        return self[kind]


_ROLES = _Roles({**dict.fromkeys(_SCALARS, "scalar"), DeviceArray: "view"})


class _History:
    """What is known of the calls that are alike."""

    __slots__ = ("playback", "succeeded", "was_tried")

    def __init__(self) -> None:
        self.playback: Playback | None = None
        self.succeeded = False
        self.was_tried = False  # to be recorded, which some calls cannot be


@lru_cache(maxsize=2048)
def history_of(*description: Any) -> _History:
    return _History()


class _HostHistory:
    __slots__ = ("misses", "repeat", "tape")

    def __init__(self) -> None:
        self.repeat: Callable[..., Any] | None = None
        self.misses = itertools.count()  # of calls that were not repeated
        self.tape: Any = None


@lru_cache(maxsize=128, typed=True)
def _host_history(*description: Any) -> _HostHistory:
    return _HostHistory()


def host_history(x: Any, *facts: Any) -> _HostHistory | None:
    """None unless `x` is a plain host array. Equal `facts` of one type must mean the same."""
    if type(x) is not np.ndarray or not x.flags.aligned:
        return None
    backend: Any = cpu()
    return _host_history(backend, x.shape, x.strides, x.dtype, *facts)


def layout_of_new(like: Any) -> tuple[Any, ...]:
    """What `np.ndarray` takes to make another such result."""
    return like.shape, like.dtype, None, 0, like.strides


@lru_cache(maxsize=2048)
def _sightings(*shapes: Any) -> Iterator[int]:
    """Counts the calls whose first arguments have these shapes."""
    return itertools.count()


def forget_calls() -> None:
    _sightings.cache_clear()
    history_of.cache_clear()
    _host_history.cache_clear()


def replayed(function: Callable[P, R]) -> Callable[P, R]:
    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> Any:
        if arguments and type(arguments[0]) is np.ndarray:
            return function(*arguments, **options)
        shapes = []
        for value in arguments[:3]:
            first: Any = value[0] if type(value) is list and value else value
            if _ROLES[type(first)] in ("cupy", "view"):
                shapes.append(first.shape)
        if shapes and not next(_sightings(function, *shapes)):
            return function(*arguments, **options)
        description: list[Any] = [function, *options]
        addresses: list[int] = []
        if not (_describe((*arguments, *options.values()), description, addresses) and addresses):
            return function(*arguments, **options)
        history = history_of(*description)
        if not history.was_tried and history.succeeded:
            history.was_tried = True
            history.playback = _record(function, arguments, options)
        if playback := history.playback:
            out: Any = options.get("out")
            if out is None:
                return playback.arrange(playback.play(addresses))
            if not playback.out_overlaps(addresses):
                return playback.arrange([*playback.play(addresses), native(out)])
        result = function(*arguments, **options)
        history.succeeded = True
        return result

    return call


def _describe(values: Sequence[Any], description: list[Any], addresses: list[int]) -> bool:
    """Append hashable facts about some values, and apart from those the addresses of their arrays.

    It gives up, with False, at anything that is neither an option nor an array on the GPU.
    """
    # Single appends are quicker than extending by a tuple.
    for value in values:
        kind = type(value)
        role = _ROLES[kind]
        if role == "scalar":
            description.append(kind)  # 1, 1.0 and True are equal, but not all are accepted
            description.append(value)
            continue
        if role == "cupy":
            memory = value.data
            address, place = memory.ptr, memory.device_id
        elif role == "view":
            address, place = value.pointer, value.runtime
        elif role == "sequence" and len(value) <= _LONGEST and len(description) < 6 * _LONGEST:
            description.append(kind)
            description.append(len(value))
            if _describe(value, description, addresses):
                continue
            return False
        else:
            return False
        description.append(place)
        description.append(value.shape)
        description.append(value.strides)
        description.append(value.dtype)
        description.append(address & 15)  # plans depend on the alignment
        addresses.append(address)
    return True


_signature = cache(inspect.signature)


def _record(
    function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> "Playback | None":
    from roikernels._backends.cuda.runtime.script import NotRecordable, Recorder

    on_gpu: list[int] = []
    given = _signature(function).bind(*arguments, **options).arguments
    regions = [
        given[name] for name in ("boxes", "quads", "matrices") if given.get(name) is not None
    ]
    _describe(regions, [], on_gpu)
    if regions and not on_gpu:
        return None  # recording would repeat their warnings

    recorders: list[Recorder] = []

    def stand_in(value: Any) -> Any:
        if _ROLES[type(value)] == "scalar":
            return value
        if isinstance(value, list | tuple):
            return getattr(value, "_make", type(value))([stand_in(item) for item in value])
        array = read_array(value, "")
        assert isinstance(array, DeviceArray)
        if array.runtime is OUTLINES:
            raise NotRecordable
        recorders[:] = recorders or [Recorder(array.runtime)]
        return recorders[0].stand_in(array)

    try:
        fakes, named = stand_in(arguments), {name: stand_in(item) for name, item in options.items()}
        return recorders[0].playback(function(*fakes, **named), named.get("out"))
    except NotRecordable:
        return None
