"""This module runs a call on symbols, and compiles its allocations and launches to a function."""

import ctypes
import struct
import threading
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

from roikernels._core.device import (
    Array,
    DeviceArray,
    DType,
    Fields,
    Launch,
    Runtime,
    Shape,
    aligned,
    filled,
)
from roikernels._core.layout import dense_strides
from roikernels._cuda.replay import Replay
from roikernels._cuda.replay.symbols import (
    HostStandIn,
    NotRecordable,
    Program,
    Stage,
    Symbol,
    mapped,
    recording,
    value_of,
)

_ALIGNED_ADDRESS = 2**40
_INTEGER_CODES: dict[type, str] = {ctypes.c_int32: "i", ctypes.c_uint32: "I", ctypes.c_int64: "q"}
_INTEGER_CODES |= {ctypes.c_uint64: "Q", ctypes.c_void_p: "Q"}


class Trace(Program):
    """This is one attempt to compile a call that has just succeeded.

    `sizes` and `pointers` yield symbols for the call's sizes and pointers, in order. A size that
    has never changed stays a number, which spares the replay its arithmetic.
    """

    def __init__(
        self, sizes: list[int], pointers: list[Any], constant_sizes: list[int | None]
    ) -> None:
        super().__init__()
        self._inputs = [Symbol(self, None, [], Stage.GIVEN) for _ in range(2)]
        pairs = zip(self.unpacked(self._inputs[0], sizes), constant_sizes, strict=True)
        self.sizes = iter([size if constant is None else int(size) for size, constant in pairs])
        self.pointers: Iterator[Any] = iter(self.unpacked(self._inputs[1], pointers))
        self._recorder: Recorder | None = None

    def compile(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        stand_in: Callable[["Trace", Any], Any],
    ) -> Replay | None:
        """Call a function on each argument's `stand_in`, and return its replay if it has one."""
        try:
            positional = [stand_in(self, value) for value in arguments]
            named = {name: stand_in(self, value) for name, value in options.items()}
            if self._recorder is None:
                return None
            token = recording.set(self)
            try:
                return self._recorder.compiled(self._inputs, function(*positional, **named))
            finally:
                recording.reset(token)
        except Exception:  # The call is sound, so it only did something that symbols cannot.
            return None
        finally:
            for symbol in self.symbols:  # Cycles would otherwise keep the caller's arrays alive.
                symbol.value = None

    def array_like(self, array: Array) -> DeviceArray | HostStandIn:
        """Return a stand-in for an array, made of the next sizes and pointers."""
        if not isinstance(array, DeviceArray):
            return HostStandIn(self._sizes_like(array), array.dtype, next(self.pointers))
        self._recorder = self._recorder or Recorder(self, array.runtime)
        if array.runtime is not self._recorder.real:
            raise NotRecordable
        owner, pointer = Owner(next(self.pointers)), next(self.pointers)
        strides, shape = self._sizes_like(array), self._sizes_like(array)
        return DeviceArray(pointer, shape, strides, array.dtype, self._recorder, owner)

    def _sizes_like(self, array: Array) -> tuple[Any, ...]:
        return tuple([next(self.sizes) for _ in array.shape])


class Owner:
    """This stands in for the framework's own array of an input or a result."""

    def __init__(self, symbol: Symbol) -> None:
        self.symbol = symbol

    def __getitem__(self, rows: slice) -> Symbol:
        ends = rows.start, rows.stop
        return self.symbol.program.statement("{name} = {}[{}:{}]", self.symbol, *ends)


class Recorder(Runtime):
    """This `Runtime` records what a traced call asks for, so that a replay can ask `real`."""

    def __init__(self, program: Program, real: Runtime) -> None:
        self.device, self.real, self._program = real.device, real, program
        self._new: list[Any] = []
        self._launches: list[tuple[Launch, ctypes.Structure]] = []
        self._writes: list[tuple[Any, ...]] = []  # Each is a function and its arguments.

    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> DeviceArray:
        # `_allocate` generates the code for these symbols, once the results are known.
        pointer: Any = Symbol(self._program, _ALIGNED_ADDRESS, [], Stage.ALLOCATED)
        owner = Owner(Symbol(self._program, None, [], Stage.ALLOCATED))
        self._new.append(array := DeviceArray(pointer, shape, strides, dtype, self, owner))
        return array

    def upload(self, host: Any) -> DeviceArray:
        if type(host) is not HostStandIn:
            raise NotRecordable
        program, shape, dtype = self._program, host.shape, host.dtype
        pointer: Any = Symbol(program, _ALIGNED_ADDRESS, [], Stage.ALLOCATED)
        pattern = "{name}_held = {}({}); {name} = {name}_held.pointer"
        program.define(pointer, pattern, self.real.upload, host.symbol)
        strides = dense_strides(shape, dtype.itemsize, False)
        return DeviceArray(pointer, shape, strides, dtype, self, None)

    def launch(self, launch: Launch, parameters: ctypes.Structure) -> None:
        raise NotRecordable

    def launch_with(self, launch: Launch, template: ctypes.Structure, fields: Fields) -> None:
        parameters = filled(template, _values(fields))
        self._launches.append((launch, parameters))
        if varying := sorted(_symbols_in(type(template), 0, fields), key=lambda item: item[0]):
            # One call writes them all, and the constant bytes between them.
            start = end = varying[0][0]
            layout, values = "=", list[Any]()
            for offset, code, symbol in varying:
                if offset > end:
                    layout += f"{offset - end}s"
                    values.append(bytes(parameters)[end:offset])
                layout, end = layout + code, offset + struct.calcsize(f"={code}")
                values.append(symbol)
            self._writes.append((struct.Struct(layout).pack_into, parameters, start, *values))

    def first_rows(self, array: DeviceArray, count: DeviceArray) -> Symbol:
        owners = array.owner.symbol, count.owner.symbol
        return self._program.statement("{name} = {}[:{}.item()]", *owners)

    def compiled(self, inputs: list[Symbol], returned: Any) -> Replay:
        """Return a function of the `inputs` that repeats the call, or gives None if it cannot."""
        if not self._launches:
            raise NotRecordable  # A launcher would load CuPy, which an empty call does not need.
        program = self._program
        results = mapped(lambda item: item.symbol if type(item) is Owner else item, returned)
        ending = program.statement("return {}", results)
        self._allocate({s.name for need in ending.needs for s in (need, *need.needs)})
        shapes = [(launch.grid[0], launch.shared_bytes) for launch, _ in self._launches]
        launch_all = self.real.launcher(mapped(value_of, self._launches))
        calls = [*self._writes, (launch_all, *shapes)]
        pattern = "; ".join(["{}(" + "{}, " * (len(call) - 1) + ")" for call in calls])
        given = [item for call in calls for item in call]
        # The lock is needed because all threads share these parameter structs.
        launching = program.statement("with {}: " + pattern, threading.Lock(), *given)
        # `struct` refuses a number that overflows its field, so such a call is planned instead.
        lines = ["try:", *[f"  {line}" for line in program.lines([launching, ending])]]
        lines.append(f"except {program.source(struct.error, [])}: return None")
        header = f"def replay({', '.join([symbol.name for symbol in inputs])}):"
        exec(compile("\n  ".join([header, *lines]), "<replay>", "exec"), program.constants)
        replay: Replay = program.constants.pop("replay")
        return replay

    def _allocate(self, results: set[str]) -> None:
        """Give each result memory of its own, and all other arrays one shared workspace."""
        program, workspace = self._program, Symbol(self._program, None, [], Stage.ALLOCATED)
        end: Any = 0
        for array in self._new:
            size, owner = prod(array.shape) * array.dtype.itemsize, array.owner.symbol
            if owner.name in results:
                shape, dtype, strides = array.shape, array.dtype, array.strides
                is_c_order = size and strides == dense_strides(shape, dtype.itemsize, False)
                given = self.real.allocate, size, shape, dtype, None if is_c_order else strides
                pattern = f"{owner.name}, {{name}} = {{}}({{}}, {{}}, {{}}, {{}})"
                program.define(array.pointer, pattern, *given)
                owner.needs.append(array.pointer)
            else:
                program.define(array.pointer, "{name} = {} + {}", workspace, end)
                end += aligned(size or 1)
        program.define(workspace, "held, {name} = {}({})", self.real.reserve, end)


def _values(fields: Fields) -> Fields:
    """Return the fields with each symbol replaced by its value in the traced call."""
    return {
        name: _values(value) if type(value) is dict else mapped(value_of, value)
        for name, value in fields.items()
    }


def _symbols_in(kind: Any, offset: int, value: Any) -> Iterator[tuple[int, str, Symbol]]:
    """Yield the offset, `struct` code and symbol of each field of a ctypes type that has one."""
    if type(value) is Symbol:
        yield offset, _INTEGER_CODES[kind], value
    elif isinstance(value, tuple) and issubclass(kind, ctypes.Array):
        item: Any = kind._type_
        for number, each in enumerate(value):
            yield from _symbols_in(item, offset + number * ctypes.sizeof(item), each)
    elif isinstance(value, tuple | dict):
        members = dict(kind._fields_)
        for name, each in (
            value.items() if type(value) is dict else zip(members, value, strict=False)
        ):
            yield from _symbols_in(members[name], offset + getattr(kind, name).offset, each)
