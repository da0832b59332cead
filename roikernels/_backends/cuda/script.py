"""The allocations and launches of one call, recorded on stand-in arrays and played on real ones."""

import ctypes
import struct
from collections.abc import Callable, Iterator
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn

from roikernels._device import DeviceArray, DType, HostArray, Launch, Runtime, Shape
from roikernels._types import UINT8

_ARRAY_BITS = 48  # a stand-in's address is its number, and then an offset of this many bits
_MIDDLE = 1 << (_ARRAY_BITS - 1)  # where it starts, since strides can be negative
_WORKSPACE_ALIGNMENT = 256
_POINTER = struct.Struct("P")


class NotRecordable(Exception):
    """The call depends on more than the shapes and places of its arrays."""


class _StandIn(DeviceArray):
    __slots__ = ()

    def __getitem__(self, index: Any) -> NoReturn:
        raise NotRecordable


class _Step(NamedTuple):
    launch: Launch
    parameters: ctypes.Structure
    pointers: list[tuple[int, int, int]]  # a field's offset, the array in it, and bytes into that


class Script(NamedTuple):
    """Its arrays are numbered: the inputs, the results, and then one workspace."""

    runtime: Runtime
    results: list[tuple[Shape, DType, Shape]]
    workspace_bytes: int
    steps: list[_Step]
    arrange: Callable[[list[Any]], Any]

    def play(self, addresses: list[int]) -> Any:
        runtime, results, workspace_bytes, steps, arrange = self
        owners, write = [], _POINTER.pack_into
        for shape, dtype, strides in results:
            result = runtime.empty(shape, dtype, strides)
            addresses.append(result.pointer)
            owners.append(result.owner)
        if workspace_bytes:
            workspace = runtime.empty((workspace_bytes,), UINT8, (1,))
            addresses.append(workspace.pointer)
        for launch, template, pointers in steps:
            parameters = template.__class__.from_buffer_copy(template)
            for field, array, offset in pointers:
                write(parameters, field, addresses[array] + offset)
            runtime.launch(launch, parameters)
        return arrange(owners)


class Recorder:
    """A `Runtime` that only takes notes. Every input gets its stand-in before the call."""

    def __init__(self, runtime: Runtime) -> None:
        self.device, self._runtime = runtime.device, runtime
        self._arrays: list[DeviceArray] = []
        self._input_count = 0
        self._launches: list[tuple[Launch, ctypes.Structure]] = []

    def stand_in(self, array: DeviceArray) -> DeviceArray:
        self._input_count += 1
        fake = self.empty(array.shape, array.dtype, array.strides)
        fake.pointer += array.pointer % 16  # plans depend on the alignment
        return fake

    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> DeviceArray:
        pointer = (len(self._arrays) << _ARRAY_BITS) + _MIDDLE
        array = _StandIn(pointer, shape, strides, dtype, self, None)
        array.owner = array
        self._arrays.append(array)
        return array

    def upload(self, host: HostArray) -> NoReturn:
        raise NotRecordable

    def launch(self, launch: Launch, parameters: ctypes.Structure) -> None:
        self._launches.append((launch, type(parameters).from_buffer_copy(parameters)))

    def script(self, returned: Any) -> Script:
        """What the call did, given what it returned."""
        results: list[DeviceArray] = []
        arrange = _arrangement(returned, results)
        kept = [*self._arrays[: self._input_count], *results]
        homes = {array: (number, 0) for number, array in enumerate(kept)}
        workspace_bytes = 0
        for array in self._arrays:
            if array not in homes:
                homes[array] = len(kept), workspace_bytes
                size = prod(array.shape) * array.dtype.itemsize
                workspace_bytes += (size + _WORKSPACE_ALIGNMENT) & -_WORKSPACE_ALIGNMENT

        steps = []
        for launch, parameters in self._launches:
            pointers = []
            for field in _pointer_fields(type(parameters)):
                if address := _POINTER.unpack_from(parameters, field)[0]:
                    array = self._arrays[address >> _ARRAY_BITS]
                    number, start = homes[array]
                    pointers.append((field, number, start + address - array.pointer))
            steps.append(_Step(launch, parameters, pointers))
        layouts = [(array.shape, array.dtype, array.strides) for array in results]
        return Script(self._runtime, layouts, workspace_bytes, steps, arrange)


def _arrangement(returned: Any, results: list[DeviceArray]) -> Callable[[list[Any]], Any]:
    """List the arrays in `returned`, and give the function that nests others in the same way."""
    if isinstance(returned, DeviceArray):
        if returned not in results:
            results.append(returned)
        return itemgetter(results.index(returned))
    make = getattr(type(returned), "_make", type(returned))
    items = [_arrangement(item, results) for item in returned]
    return lambda owners: make([item(owners) for item in items])


def _pointer_fields(kind: Any, start: int = 0) -> Iterator[int]:
    if kind is ctypes.c_void_p:
        yield start
    elif issubclass(kind, ctypes.Array):
        item: Any = kind._type_
        for offset in range(0, ctypes.sizeof(kind), ctypes.sizeof(item)):
            yield from _pointer_fields(item, start + offset)
    elif issubclass(kind, ctypes.Structure):
        for base in kind.__mro__:
            for name, member in vars(base).get("_fields_", ()):
                yield from _pointer_fields(member, start + getattr(kind, name).offset)
