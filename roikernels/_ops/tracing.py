"""Runs a call on stand-ins for its arrays, to compile its checks and its planning."""

from collections.abc import Callable, Iterator
from typing import Any

from roikernels._core.device import DeviceArray
from roikernels._cuda.replay.symbols import (
    HostStandIn,
    NotRecordable,
    Program,
    Stage,
    Symbol,
    mapped,
    recording,
)
from roikernels._cuda.replay.tracing import Owner, Recorder
from roikernels._inputs.arrays import read_array
from roikernels._ops.facts import holds_rows, role_of


def record(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    sizes: list[int],
    places: list[Any],
    steady: list[int | None],
) -> Callable[[list[int], list[Any]], Any] | None:
    """Compile a call that has succeeded, to a function of such `sizes` and `places`.

    That returns the results, or None where it does not fit. It fits only the `steady` sizes, which
    saves it work.
    """
    trace = _Trace()
    try:
        inputs = [Symbol(trace, None, [], Stage.GIVEN) for _ in range(2)]
        pairs = zip(trace.unpacked(inputs[0], sizes), steady, strict=True)
        trace.sizes = iter([size if before is None else int(size) for size, before in pairs])
        trace.places = iter(trace.unpacked(inputs[1], places))
        fakes = [trace.stand_in(value) for value in arguments]
        named = {name: trace.stand_in(value) for name, value in options.items()}
        if trace.recorder is None:
            return None
        token = recording.set(trace)
        try:
            return trace.recorder.compiled(inputs, function(*fakes, **named))
        finally:
            recording.reset(token)
    except Exception:  # the call is sound, so it only does something that stand-ins cannot
        return None
    finally:
        for symbol in trace.symbols:  # or cycles would keep the caller's arrays
            symbol.value = None


class _Trace(Program):
    sizes: Iterator[Any]
    places: Iterator[Any]
    recorder: Recorder | None = None

    def stand_in(self, value: Any, is_nested: bool = False) -> Any:
        """Puts the facts back, in the order in which `gather` took them."""
        role = role_of(type(value))
        if role == "scalar":
            return next(self.sizes) if is_nested and type(value) is int else value
        if role == "sequence" and not holds_rows(value):
            make = list if isinstance(value, list) else getattr(value, "_make", tuple)
            return make([self.stand_in(item, True) for item in value])
        array = read_array(value, "")
        if not isinstance(array, DeviceArray):
            return HostStandIn(self._sizes_like(array), array.dtype, next(self.places))
        self.recorder = self.recorder or Recorder(self, array.runtime)
        if array.runtime is not self.recorder.real:
            raise NotRecordable
        owner, pointer = Owner(next(self.places)), next(self.places)
        strides, shape = self._sizes_like(array), self._sizes_like(array)
        return DeviceArray(pointer, shape, strides, array.dtype, self.recorder, owner)

    def _sizes_like(self, array: Any) -> tuple[Any, ...]:
        return tuple([next(self.sizes) for _ in array.shape])

    def step(self, function: Callable[..., Any], arguments: tuple[Any, ...], stage: Stage) -> Any:
        given = mapped(lambda item: item.symbol if type(item) is HostStandIn else item, arguments)
        result = self.call(function, *given, stage=stage)
        host = result.value
        self.guard("{0}.dtype != {1} or {0}.ndim != {2}", result, host.dtype, host.ndim)
        shape: Any = self.unpacked(self.statement("{name} = {}.shape", result), host.shape)
        return HostStandIn(tuple(shape), host.dtype, result)
