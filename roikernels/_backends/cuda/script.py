"""The allocations and launches of one call, recorded on stand-in arrays and played on real ones."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from math import prod
from operator import itemgetter
from typing import Any, NoReturn

from roikernels._backends.cuda.launching import aligned
from roikernels._device import DeviceArray, DType, HostArray, Launch, Runtime, Script, Shape

_ARRAY_BITS = 48  # a stand-in's address is its number, and then an offset of this many bits
_MIDDLE = 1 << (_ARRAY_BITS - 1)  # where it starts, since strides can be negative


class NotRecordable(Exception):
    """The call depends on more than the shapes and places of its arrays."""


class _StandIn(DeviceArray):
    __slots__ = ()

    def __getitem__(self, index: Any) -> NoReturn:
        raise NotRecordable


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

    def playback(self, returned: Any) -> Callable[[list[int]], Any]:
        """The call, given what it returned, as a function of its inputs' addresses."""
        results: list[DeviceArray] = []
        blocks: list[list[DeviceArray]] = []
        arrange = _arrangement(returned, results, blocks, False)
        kept = [*self._arrays[: self._input_count], *results]
        homes = {array: (number, 0) for number, array in enumerate(kept)}
        workspace_bytes = 0
        for array in self._arrays:
            if array not in homes:
                homes[array] = len(kept), workspace_bytes
                workspace_bytes += aligned(prod(array.shape) * array.dtype.itemsize or 1)

        pointers = []
        for _, parameters in self._launches:
            words = memoryview(parameters).cast("B").cast("Q")
            for word in (field // words.itemsize for field in _pointer_fields(type(parameters))):
                if address := words[word]:
                    array = self._arrays[address >> _ARRAY_BITS]
                    number, start = homes[array]
                    pointers.append((words, word, number, start + address - array.pointer))
        layouts = [[(a.shape, a.dtype, a.strides) for a in block] for block in blocks]
        script = Script(layouts, workspace_bytes, self._launches, pointers, threading.Lock())
        play = self._runtime.player(script)
        return lambda addresses: arrange(play(addresses))


def _arrangement(
    returned: Any, results: list[DeviceArray], blocks: list[list[DeviceArray]], joins: bool
) -> Callable[[list[Any]], Any]:
    """List the arrays in `returned`, and give the function that nests others in the same way.

    The arrays of a list, such as a pyramid's gradients, live and die together, so share a block.
    """
    if isinstance(returned, DeviceArray):
        if returned not in results:
            results.append(returned)
            blocks.append([*blocks.pop(), returned] if joins else [returned])
        return itemgetter(results.index(returned))
    kind, first = type(returned), len(results)
    items = [
        _arrangement(item, results, blocks, kind is list and len(results) > first)
        for item in returned
    ]
    make = getattr(kind, "_make", kind)
    if list(returned) == results[first:]:
        own = slice(first, len(results))
        return lambda owners: make(owners[own])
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
