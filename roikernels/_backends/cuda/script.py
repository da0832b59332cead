"""The allocations and launches of one call, recorded on stand-in arrays and played on real ones."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn

from roikernels._device import DeviceArray, DType, HostArray, Launch, Runtime, Shape
from roikernels._types import UINT8

_ARRAY_BITS = 48  # a stand-in's address is its number, and then an offset of this many bits
_MIDDLE = 1 << (_ARRAY_BITS - 1)  # where it starts, since strides can be negative
_WORKSPACE_ALIGNMENT = 256


class NotRecordable(Exception):
    """The call depends on more than the shapes and places of its arrays."""


class _StandIn(DeviceArray):
    __slots__ = ()

    def __getitem__(self, index: Any) -> NoReturn:
        raise NotRecordable


class _Pointer(NamedTuple):
    words: memoryview  # of a kernel's parameters
    word: int
    array: int
    offset: int  # bytes into that array


class Script(NamedTuple):
    """Its arrays are numbered: the inputs, the results, and then one workspace."""

    runtime: Runtime
    allocators: list[Callable[[], tuple[Any, int]]]
    workspace_bytes: int
    pointers: list[_Pointer]
    launchers: list[Callable[[], None]]
    arrange: Callable[[list[Any]], Any]
    lock: threading.Lock  # of the parameters

    def play(self, addresses: list[int]) -> Any:
        runtime, allocators, workspace_bytes, pointers, launchers, arrange, lock = self
        results = []
        for allocate in allocators:
            result, address = allocate()
            results.append(result)
            addresses.append(address)
        if workspace_bytes:
            workspace = runtime.empty((workspace_bytes,), UINT8, (1,))
            addresses.append(workspace.pointer)
        with lock:
            for words, word, array, offset in pointers:
                words[word] = addresses[array] + offset
            for launch in launchers:
                launch()
        return arrange(results)


class Recorder(Runtime):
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

        runtime, pointers = self._runtime, []
        for _, parameters in self._launches:
            words = memoryview(parameters).cast("B").cast("Q")
            for word in (field // words.itemsize for field in _pointer_fields(type(parameters))):
                if address := words[word]:
                    array = self._arrays[address >> _ARRAY_BITS]
                    number, start = homes[array]
                    pointers.append(_Pointer(words, word, number, start + address - array.pointer))
        allocators = [runtime.allocator(a.shape, a.dtype, a.strides) for a in results]
        launchers = [runtime.launcher(*pair) for pair in self._launches]
        return Script(
            runtime, allocators, workspace_bytes, pointers, launchers, arrange, threading.Lock()
        )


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
