"""These primitives move the pixels of eight samples from a picture to sums and on to the output.

A plane holds one channel of up to STRETCH columns of a crop's row.
A tuple `pixel` is as long as the adjacent
elements of a pixel that are read together, or empty if each is read alone. Bytes come as 8-byte
words that hold two pixels, and other types four elements at a time.
"""

import struct
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types

from roikernels._core.device import HostArray
from roikernels._numba.jit import inline
from roikernels._numba.private import cgutils
from roikernels._numba.simd.memory import I64, Memory, get, keep_rolled
from roikernels._numba.simd.vectors import (
    I32,
    Lanes,
    VectorType,
    call_llvm,
    constant,
    convert,
    primitive,
    shuffle,
)

LANES = 8
STRETCH = 256  # This many columns are located before any is read.
WORD = 8  # bytes
MOST_TOGETHER = 4  # One word holds this many channels, and registers interleave as many.
# Added to a whole float64, this leaves it in the low bits: a 64-bit address with no conversion.
BIAS = 1.5 * 2**52
_BIAS_BITS = struct.unpack("q", struct.pack("d", BIAS))[0]
_BYTE = ir.IntType(8)


def _picture(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    stored = kind.copy(dtype=types.uint8) if kind.dtype == types.boolean else kind
    return Memory(context, builder, stored, value)


def _addresses(context: Any, builder: Any, kind: Any, table: Any, at: Any, lanes: Any) -> list[Any]:
    memory = Memory(context, builder, kind, table)
    return [builder.bitcast(memory.read(builder.add(at, I64(n))), I64) for n in lanes]


def _pointers(memory: Any, start: Any, addresses: list[Any], count: int) -> list[Any]:
    """Return a pointer for each biased address. The bias is taken off the start, just once."""
    builder, start = memory.builder, memory.builder.sub(start, I64(_BIAS_BITS))
    if count and memory.context.enable_boundscheck:
        for address in addresses:
            memory.pointer(builder.add(start, address), count)
    base = builder.gep(memory.data, [start])
    return [builder.gep(base, [address]) for address in addresses]


def _vector(builder: Any, values: list[Any]) -> Any:
    vector = ir.Constant(ir.VectorType(values[0].type, len(values)), None)
    for n, value in enumerate(values):
        vector = builder.insert_element(vector, value, I32(n))
    return vector


def _bytes(memory: Any, start: Any, addresses: list[Any], skips: list[Any], count: int) -> Any:
    """Yield, for each skip, the `count` bytes that far into each word, as vectors of int32."""
    builder = memory.builder
    pointers = _pointers(memory, start, addresses, WORD)
    words = [builder.load(builder.bitcast(at, I64.as_pointer()), align=1) for at in pointers]
    # In this order the shuffle below does not cross a register's halves.
    halves = [_vector(builder, [words[n + first] for n in (0, 1, 4, 5)]) for first in (0, 2)]
    for skip in skips:
        bits = _vector(builder, [builder.shl(skip, I64(3))] * 4)
        low, high = (builder.bitcast(builder.lshr(h, bits), ir.VectorType(I32, 8)) for h in halves)
        pixels = shuffle(builder, low, high, [0, 2, 8, 10, 4, 6, 12, 14])
        shifted = [builder.lshr(pixels, constant(pixels, 8 * n)) for n in range(count)]
        yield [builder.and_(each, constant(each, 255)) for each in shifted]


def _quartets(memory: Any, start: Any, addresses: list[Any], like: Any) -> list[Any]:
    """Return the four elements from each address, as four vectors."""
    builder, kind = memory.builder, ir.VectorType(memory.element, 4).as_pointer()
    pointers = _pointers(memory, start, addresses, 4)
    raw = [builder.load(builder.bitcast(at, kind), align=1) for at in pointers]
    # Samples n and n + 4 share a register, so no shuffle crosses its halves.
    rows = [memory.decode(shuffle(builder, raw[n], raw[n + 4], range(8)), like) for n in range(4)]

    def mix(low: Any, high: Any, order: list[int]) -> Any:
        return shuffle(builder, low, high, order + [n + 4 for n in order])

    return [
        mix(mix(rows[0], rows[1], pairs), mix(rows[2], rows[3], pairs), picks)
        for pairs in ([0, 8, 1, 9], [2, 10, 3, 11])
        for picks in ([0, 1, 8, 9], [2, 3, 10, 11])
    ]


def _pair(memory: Any, reading: Any, addresses: list[Any], count: int, like: Any) -> list[Any]:
    """Return the channels of the left pixels and those of the right ones."""
    builder, kind = memory.builder, VectorType(types.int32, LANES)
    start, *skips = cgutils.unpack_tuple(builder, reading)
    left, right = (builder.add(start, skip) for skip in skips)
    if not count:
        pointers = [_pointers(memory, first, addresses, 1) for first in (left, right)]
        return [[memory.decode(_vector(builder, [*map(builder.load, p)]), like)] for p in pointers]
    if memory.dtype == types.uint8:
        pixels = _bytes(memory, start, addresses, skips, count)
        return [[convert(memory.context, builder, c, kind, like) for c in p] for p in pixels]
    # What is read beyond a pixel lies towards the other, and so inside the picture.
    early = builder.sub(right, I64(4 - count))
    low, high = (_quartets(memory, first, addresses, like) for first in (left, early))
    return [low[:count], high[-count:]]


@primitive
def add_pairs(
    data: Any, table: Any, at: Any, reading: Any, pixel: Any, left: Any, right: Any, sums: Any
) -> Any:
    """Return `sums` plus the two weighted pixels at each of the addresses from `table[at]`.

    `reading` is where to start from an address, and then how far on each of the two pixels is.
    """

    def emit(context: Any, builder: Any, a: Any, b: Any, n: Any, how: Any, *rest: Any) -> Any:
        memory, totals = _picture(context, builder, data, a), cgutils.unpack_tuple(builder, rest[3])
        addresses = _addresses(context, builder, table, b, n, range(LANES))
        pair = _pair(memory, how, addresses, len(pixel), left)
        for values, weight in zip(pair, rest[1:3], strict=True):
            if data.dtype == types.boolean:  # Any byte but 0 is True.
                values = [call_llvm(builder, "minnum", each, constant(each, 1)) for each in values]
            elif not isinstance(data.dtype, types.Integer):  # Keep out a NaN without weight.
                counts = builder.fcmp_ordered(">", weight, constant(weight, 0))
                values = [builder.select(counts, each, constant(each, 0)) for each in values]
            terms = zip(values, totals, strict=True)
            totals = [call_llvm(builder, "fmuladd", value, weight, total) for value, total in terms]
        return cgutils.pack_array(builder, totals)

    return sums, emit


@primitive
def prefetch_rows(data: Any, table: Any, at: Any, start: Any) -> Any:
    """Prefetch from two of the addresses: over some rows, their tracks cross every cache line."""

    def emit(context: Any, builder: Any, a: Any, b: Any, n: Any, first: Any) -> None:
        addresses = _addresses(context, builder, table, b, n, (0, LANES // 2))
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        for pointer in _pointers(_picture(context, builder, data, a), first, addresses, 0):
            where = builder.bitcast(pointer, cgutils.voidptr_t)
            builder.call(function, [where, I32(0), I32(3), I32(1)])

    return types.none, emit


@primitive
def load_planes(planes: Any, at: Any, pixel: Any) -> Any:
    """Load a vector from as many planes as `pixel` is long, and from at least one."""
    kind = types.UniTuple(VectorType(planes.dtype, LANES), max(len(pixel), 1))

    def emit(context: Any, builder: Any, a: Any, start: Any, _: Any) -> Any:
        memory = Memory(context, builder, planes, a)
        starts = [builder.add(start, I64(n * STRETCH)) for n in range(len(kind))]
        return cgutils.pack_array(builder, [memory.read(first, LANES) for first in starts])

    return kind, emit


@primitive
def plus_planes(planes: Any, at: Any, sums: Any) -> Any:
    """Return `sums` plus the vectors at `at` in successive planes."""

    def emit(context: Any, builder: Any, a: Any, start: Any, values: Any) -> Any:
        memory, totals = Memory(context, builder, planes, a), []
        for n, value in enumerate(cgutils.unpack_tuple(builder, values)):
            earlier = memory.read(builder.add(start, I64(n * STRETCH)), LANES)
            totals.append(builder.fadd(earlier, value))
        return cgutils.pack_array(builder, totals)

    return sums, emit


@primitive
def store_planes(planes: Any, at: Any, sums: Any) -> Any:
    """Store the vectors of `sums` at `at` in successive planes."""

    def emit(context: Any, builder: Any, a: Any, start: Any, values: Any) -> None:
        memory = Memory(context, builder, planes, a)
        for n, value in enumerate(cgutils.unpack_tuple(builder, values)):
            memory.write(builder.add(start, I64(n * STRETCH)), value)

    return types.none, emit


def _packed(builder: Any, values: list[Any]) -> Any:
    """Round, saturate and interleave the channels as bytes. NaN gives 0."""
    words = ir.Constant(ir.VectorType(I32, LANES), None)
    for n, value in enumerate(values):
        value = builder.fadd(value, constant(value, 0.5))
        for symbol, bound in (">", constant(value, 0)), ("<", constant(value, 255)):
            value = builder.select(builder.fcmp_ordered(symbol, value, bound), value, bound)
        words = builder.or_(
            words, builder.shl(builder.fptosi(value, words.type), constant(words, 8 * n))
        )
    raw = builder.bitcast(words, ir.VectorType(_BYTE, 4 * LANES))
    return shuffle(builder, raw, raw, [n for n in range(4 * LANES) if n % 4 < len(values)])


def _interleaved(memory: Any, values: list[Any], like: Any) -> Any:
    if memory.dtype == types.uint8:
        return _packed(memory.builder, values)
    builder, depth = memory.builder, len(values)
    low, high = (
        shuffle(builder, values[n % depth], values[(n + 1) % depth], range(2 * LANES))
        for n in (0, 2)
    )
    order = [n % depth * LANES + n // depth for n in range(depth * LANES)]
    return memory.encode(shuffle(builder, low, high, order), VectorType(like.dtype, len(order)))


def _write_singly(memory: Any, start: Any, step: Any, count: Any, raw: Any) -> None:
    """Write the first `count` of eight pixels, `step` apart."""
    builder, depth = memory.builder, raw.type.count // LANES
    whole, elements = memory.buffer(raw.type.count)
    builder.store(raw, whole)
    with cgutils.for_range(builder, count) as loop:
        to, own = (
            builder.add(start, builder.mul(loop.index, step)),
            builder.mul(loop.index, I64(depth)),
        )
        for c in map(I64, range(depth)):
            element = builder.load(builder.gep(elements, [builder.add(own, c)]))
            memory.write(builder.add(to, c), element)
    keep_rolled(builder, LANES)


@primitive
def _write_channels(
    out: Any,
    place: Any,
    interleaved: Any,
    scratch: Any,
    sources: Any,
    norms: Any,
    at: Any,
    share: Any,
) -> Any:
    """Write as many channels as `interleaved` is long.

    Their fill, negated mean and gain are at `at` in `norms`.
    `place` is where the first pixel goes, the step to the next, how many have sums, and how many
    there are. `sources` are the planes of the weights off the picture, and of four channels.
    """
    depth, like = len(interleaved), VectorType(scratch.dtype, LANES)

    def emit(context: Any, builder: Any, *given: Any) -> None:
        target, planes = (
            Memory(context, builder, out, given[0]),
            Memory(context, builder, scratch, given[3]),
        )
        start, step, count, length = cgutils.unpack_tuple(builder, given[1])
        off, *sums = cgutils.unpack_tuple(builder, given[4])
        table, mean = (
            Memory(context, builder, norms, given[5]),
            convert(context, builder, given[7], share, like),
        )
        numbers = [table.read(builder.add(given[6], I64(n))) for n in range(3 * depth)]
        numbers = [convert(context, builder, number, norms.dtype, like) for number in numbers]

        def values(n: Any) -> Iterator[Any]:
            rest = planes.read(builder.add(off, n), LANES)
            for c in range(depth):
                fill, shift, gain = numbers[3 * c : 3 * c + 3]
                total = planes.read(builder.add(sums[c], n), LANES)
                total = call_llvm(builder, "fmuladd", rest, fill, total)
                yield builder.fmul(call_llvm(builder, "fmuladd", total, mean, shift), gain)

        is_dense = builder.icmp_signed("==", step, I64(depth))
        whole = builder.select(is_dense, builder.and_(count, I64(-LANES)), I64(0))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(LANES)) as (n, _):
            to = builder.add(start, builder.mul(n, I64(depth)))
            target.write(to, _interleaved(target, [*values(n)], like))
        with cgutils.for_range_slice(builder, whole, length, I64(LANES)) as (n, _):
            lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
            used = _vector(builder, [builder.trunc(builder.sub(count, n), I32)] * LANES)
            is_used = builder.icmp_signed("<", lanes, used)
            kept = [builder.select(is_used, each, constant(each, 0)) for each in values(n)]
            raw, to = _interleaved(target, kept, like), builder.add(start, builder.mul(n, step))
            left = builder.sub(length, n)
            is_full = builder.icmp_signed(">=", left, I64(LANES))
            with builder.if_else(builder.and_(is_dense, is_full)) as (at_once, singly):
                with at_once:
                    target.write(to, raw)
                with singly:
                    _write_singly(target, to, step, builder.select(is_full, I64(LANES), left), raw)

    return types.none, emit


@inline
def write_stretch(
    out: HostArray,
    place: tuple[int, ...],
    planes: HostArray,
    norms: HostArray,
    interleaved: Lanes,
    scratch: HostArray,
    sums: int,
    off: int,
    share: float,
) -> None:
    """Normalise `count` columns, and follow them with zeros up to `length`."""
    (at, per_channel, per_pixel, count, length), last, c = place, len(interleaved) - 1, 0
    while c < len(planes):
        low = sums + get(planes, c), sums + get(planes, c + (last > 0))
        high = sums + get(planes, c + 2 * (last > 1)), sums + get(planes, c + last)
        own = at + c * per_channel, per_pixel, count, length
        _write_channels(out, own, interleaved, scratch, (off, *low, *high), norms, 3 * c, share)
        c += len(interleaved)
