"""Runs a call on stand-ins for its arrays, to compile its checks and its planning."""

from collections.abc import Callable, Iterator
from typing import Any

from roikernels._backends.cuda.runtime.script import Owner, Recorder
from roikernels._core.device import DeviceArray, HostStandIn
from roikernels._core.symbols import NotRecordable, Program, Stage, Symbol, mapped, recording
from roikernels._inputs.arrays import read_array
from roikernels._ops.facts import gather, role_of

# Takes the sizes and the places of a call. Returns its results, or None if it does not fit.
Play = Callable[[list[int], list[Any]], Any]


def record(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    steady: list[int | None],
) -> Play | None:
    """Compile a call that has succeeded. It is tied to the `steady` sizes, which saves it work."""
    trace = _Trace()
    token = recording.set(trace)
    try:
        return trace.run(function, arguments, options, steady)
    except Exception:  # the call is sound, so it only does something that stand-ins cannot
        return None
    finally:
        recording.reset(token)
        for symbol in trace.symbols:  # or cycles would keep the caller's arrays
            symbol.value = None


class _Trace(Program):
    def __init__(self) -> None:
        super().__init__()
        self._recorder: Recorder | None = None

    def run(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        steady: list[int | None],
    ) -> Play:
        values, sizes, places = (*arguments, *options.values()), list[Any](), list[Any]()
        gather(values, [], sizes, places, False)
        inputs = [Symbol(self, None, [], Stage.GIVEN) for _ in range(2)]
        pairs = zip(self.unpacked(inputs[0], sizes), steady, strict=True)
        facts = iter([size if before is None else int(size) for size, before in pairs])
        arrays = iter(self.unpacked(inputs[1], places))
        fakes = [self._stand_in(value, facts, arrays, False) for value in values]
        if self._recorder is None:
            raise NotRecordable
        named = dict(zip(options, fakes[len(arguments) :], strict=True))
        return self._recorder.compiled(inputs, function(*fakes[: len(arguments)], **named))

    def _stand_in(
        self, value: Any, sizes: Iterator[Any], places: Iterator[Any], is_nested: bool
    ) -> Any:
        """Puts the facts back, in the order in which `gather` took them."""
        role = role_of(type(value))
        if role == "scalar":
            return next(sizes) if is_nested and type(value) is int else value
        if role == "sequence":
            make = list if isinstance(value, list) else getattr(value, "_make", tuple)
            return make([self._stand_in(item, sizes, places, True) for item in value])
        if role == "host":
            return HostStandIn(tuple([next(sizes) for _ in value.shape]), value.dtype, next(places))
        array = read_array(value, "")
        assert isinstance(array, DeviceArray)
        self._recorder = self._recorder or Recorder(self, array.runtime)
        if array.runtime is not self._recorder.real:
            raise NotRecordable
        owner, pointer = Owner(next(places)), next(places)
        strides, shape = [tuple([next(sizes) for _ in array.shape]) for _ in range(2)]
        return DeviceArray(pointer, shape, strides, array.dtype, self._recorder, owner)

    def step(self, function: Callable[..., Any], arguments: tuple[Any, ...], stage: Stage) -> Any:
        given = mapped(lambda item: item.symbol if type(item) is HostStandIn else item, arguments)
        result = self.call(function, *given, stage=stage)
        host = result.value
        self.guard("{0}.dtype != {1} or {0}.ndim != {2}", result, host.dtype, host.ndim)
        shape: Any = self.unpacked(self.statement("{name} = {}.shape", result), host.shape)
        return HostStandIn(tuple(shape), host.dtype, result)
