"""The allocations and launches of one call, recorded on stand-in arrays and played on real ones."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn

from roikernels._backends.cuda.runtime.launching import aligned
from roikernels._core.device import (
    DeviceArray,
    DType,
    HostArray,
    Launch,
    Player,
    Runtime,
    Script,
    Shape,
)
from roikernels._core.layout import byte_range

_ARRAY_BITS = 48  # a stand-in's address is its number, and then an offset of this many bits
_MIDDLE = 1 << (_ARRAY_BITS - 1)  # where it starts, since strides can be negative


class NotRecordable(Exception):
    """The call launches nothing, or depends on more than the shapes and places of its arrays."""


class _StandIn(DeviceArray):
    __slots__ = ()

    def __getitem__(self, index: slice) -> "_Piece":
        return _Piece(self, index)


class _Piece(NamedTuple):
    """Some rows of a result, or as many of the first as another array says."""

    whole: DeviceArray
    rows: slice | DeviceArray


class Playback:
    """A recorded call. Its result is `arrange` of what `play` returns, followed by any `out`."""

    __slots__ = ("_clashes", "_out_number", "arrange", "play")

    def __init__(
        self,
        play: Player,
        arrange: Callable[[list[Any]], Any],
        inputs: list[DeviceArray],
        out: DeviceArray | None,
    ) -> None:
        self.play, self.arrange = play, arrange
        # Each input, with the two distances from `out` between which they share memory.
        self._clashes: list[tuple[int, int, int]] = []
        if out is not None:
            self._out_number = inputs.index(out)
            ranges = [byte_range(a.shape, a.strides, a.dtype.itemsize) for a in inputs]
            out_start, out_end = ranges[self._out_number]
            self._clashes = [
                (number, out_start - end, out_end - start)
                for number, (start, end) in enumerate(ranges)
                if number != self._out_number
            ]

    def out_overlaps(self, addresses: list[int]) -> bool:
        out = addresses[self._out_number]
        for number, low, high in self._clashes:  # noqa: SIM110 - spares a generator
            if low < addresses[number] - out < high:
                return True
        return False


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

    def first_rows(self, array: DeviceArray, count: DeviceArray) -> _Piece:
        return _Piece(array, count)

    def playback(self, returned: Any, out: DeviceArray | None) -> Playback:
        """The call, given what it returned and the stand-in for any `out`."""
        if not self._launches:
            raise NotRecordable  # a player would load CuPy, which an empty call does not need
        if type(self._runtime).player is Runtime.player:
            raise NotRecordable  # it runs no kernels
        inputs = self._arrays[: self._input_count]
        results: list[DeviceArray] = []
        arrange = _arrangement(returned, out, results)
        kept = [*inputs, *results]
        homes = {array: (number, 0) for number, array in enumerate(kept)}
        workspace_bytes = 0
        for array in self._arrays:
            if array not in homes:
                homes[array] = len(kept), workspace_bytes
                workspace_bytes += aligned(prod(array.shape) * array.dtype.itemsize or 1)

        pointers = []
        for _, parameters in self._launches:
            words = memoryview(parameters).cast("B").cast("Q")
            for word in [offset // words.itemsize for offset in _pointer_offsets(type(parameters))]:
                if address := words[word]:
                    array = self._arrays[address >> _ARRAY_BITS]
                    number, start = homes[array]
                    pointers.append((words, word, number, start + address - array.pointer))
        layouts = [(array.shape, array.dtype, array.strides) for array in results]
        script = Script(len(inputs), layouts, workspace_bytes, self._launches, pointers)
        return Playback(self._runtime.player(script), arrange, inputs, out)


def _arrangement(
    returned: Any, out: DeviceArray | None, results: list[DeviceArray]
) -> Callable[[list[Any]], Any]:
    """List the new arrays in `returned`, and give a function that nests others likewise."""
    if returned is out:
        return itemgetter(-1)
    if isinstance(returned, _Piece):
        whole, rows = _arrangement(returned.whole, out, results), returned.rows
        if isinstance(rows, slice):
            return lambda owners: whole(owners)[rows]
        count = _arrangement(rows, out, results)
        return lambda owners: whole(owners)[: count(owners).item()]
    if isinstance(returned, DeviceArray):
        if returned not in results:
            results.append(returned)
        return itemgetter(results.index(returned))
    kind, first = type(returned), len(results)
    items = [_arrangement(item, out, results) for item in returned]
    own = slice(first, len(results))

    def gather_each(owners: list[Any]) -> list[Any]:
        return [item(owners) for item in items]

    gather: Callable[[list[Any]], Any]
    gather = itemgetter(own) if list(returned) == results[own] else gather_each
    if kind is list:
        return gather
    make = partial(tuple.__new__, kind)  # a named tuple's _make, without its Python frame
    return lambda owners: make(gather(owners))


@cache
def _pointer_offsets(kind: Any) -> list[int]:
    if kind is ctypes.c_void_p:
        return [0]
    if issubclass(kind, ctypes.Array):
        item: Any = kind._type_
        members = [(at, item) for at in range(0, ctypes.sizeof(kind), ctypes.sizeof(item))]
    else:
        fields = [field for base in kind.__mro__ for field in vars(base).get("_fields_", ())]
        members = [(getattr(kind, name).offset, member) for name, member in fields]
    return [start + offset for start, member in members for offset in _pointer_offsets(member)]
