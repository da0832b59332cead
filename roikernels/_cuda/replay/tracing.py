"""The allocations and launches of one call, recorded on symbols and compiled to one function."""

import ctypes
import struct
import threading
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

from roikernels._core.device import (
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
from roikernels._cuda.replay.symbols import (
    HostStandIn,
    NotRecordable,
    Program,
    Stage,
    Symbol,
    mapped,
    value_of,
)

_ALIGNED_ADDRESS = 2**40
_INTEGER_CODES: dict[type, str] = {ctypes.c_int32: "i", ctypes.c_uint32: "I", ctypes.c_int64: "q"}
_INTEGER_CODES |= {ctypes.c_uint64: "Q", ctypes.c_void_p: "Q"}


class Owner:
    """Stands for the framework's array of an input or a result."""

    def __init__(self, symbol: Symbol) -> None:
        self.symbol = symbol

    def __getitem__(self, rows: slice) -> Symbol:
        ends = rows.start, rows.stop
        return self.symbol.program.statement("{name} = {}[{}:{}]", self.symbol, *ends)


class Recorder(Runtime):
    """A `Runtime` that only takes notes, on behalf of `real`."""

    def __init__(self, program: Program, real: Runtime) -> None:
        self.device, self.real, self._program = real.device, real, program
        self._new: list[Any] = []
        self._launches: list[tuple[Launch, ctypes.Structure]] = []
        self._writes: list[tuple[Any, ...]] = []  # each a function and its arguments

    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> DeviceArray:
        # These get their lines once it is known which arrays are results.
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

    def compiled(self, inputs: list[Symbol], returned: Any) -> Callable[..., Any]:
        """A function of the `inputs` that repeats the call, or else returns None."""
        if not self._launches:
            raise NotRecordable  # a launcher would load CuPy, which an empty call does not need
        program = self._program
        results = mapped(lambda item: item.symbol if type(item) is Owner else item, returned)
        ending = program.statement("return {}", results)
        self._allocate({s.name for need in ending.needs for s in (need, *need.needs)})
        shapes = [(launch.grid[0], launch.shared_bytes) for launch, _ in self._launches]
        launch_all = self.real.launcher(mapped(value_of, self._launches))
        calls = [*self._writes, (launch_all, *shapes)]
        pattern = "; ".join(["{}(" + "{}, " * (len(call) - 1) + ")" for call in calls])
        given = [item for call in calls for item in call]
        # Threads share the parameters.
        launching = program.statement("with {}: " + pattern, threading.Lock(), *given)
        # Only ctypes cuts a number down to its field, so the planned call takes such a size.
        lines = ["try:", *[f"  {line}" for line in program.lines([launching, ending])]]
        lines.append(f"except {program.source(struct.error, [])}: return None")
        header = f"def play({', '.join([symbol.name for symbol in inputs])}):"
        exec(compile("\n  ".join([header, *lines]), "<replay>", "exec"), program.constants)
        play: Callable[..., Any] = program.constants.pop("play")
        return play

    def _allocate(self, results: set[str]) -> None:
        """Each result gets memory of its own, and all other arrays share one workspace."""
        program, workspace = self._program, Symbol(self._program, None, [], Stage.ALLOCATED)
        end: Any = 0
        for array in self._new:
            size, owner = prod(array.shape) * array.dtype.itemsize, array.owner.symbol
            if owner.name in results:
                shape, dtype, strides = array.shape, array.dtype, array.strides
                is_plain = size and strides == dense_strides(shape, dtype.itemsize, False)
                given = self.real.allocate, size, shape, dtype, None if is_plain else strides
                pattern = f"{owner.name}, {{name}} = {{}}({{}}, {{}}, {{}}, {{}})"
                program.define(array.pointer, pattern, *given)
                owner.needs.append(array.pointer)
            else:
                program.define(array.pointer, "{name} = {} + {}", workspace, end)
                end += aligned(size or 1)
        program.define(workspace, "held, {name} = {}({})", self.real.reserve, end)


def _values(fields: Fields) -> Fields:
    return {
        name: _values(value) if type(value) is dict else mapped(value_of, value)
        for name, value in fields.items()
    }


def _symbols_in(kind: Any, offset: int, value: Any) -> Iterator[tuple[int, str, Symbol]]:
    """Those that a ctypes type is filled with, each after its place and its code in `struct`."""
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
