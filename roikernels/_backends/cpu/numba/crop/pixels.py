"""Moves the pixels of eight samples between a picture, planes of sums, and the output.

A plane holds one channel of a stretch of a crop's row. A tuple `pixel` says how a picture is read:
as 8-byte words that hold two pixels of as many bytes as it is long, or if it is empty by elements.
"""

import struct
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from roikernels._backends.cpu.numba.jit import inline
from roikernels._backends.cpu.numba.simd.memory import I64, _keep_rolled, _Memory, get, load
from roikernels._backends.cpu.numba.simd.vectors import (
    I32,
    Lanes,
    Vector,
    VectorType,
    call_llvm,
    constant,
    convert,
    fma,
    primitive,
    shuffle,
)
from roikernels._core.device import HostArray

LANES = 8
STRETCH = 256  # columns that are located before any is read, and so the length of a plane
WORD = 8  # bytes
# Added to a whole float64, this leaves it in the low bits: a 64-bit address with no conversion.
BIAS = 1.5 * 2**52
_BIAS_BITS = struct.unpack("q", struct.pack("d", BIAS))[0]
_BYTE = ir.IntType(8)


def _picture(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    stored = kind.copy(dtype=types.uint8) if kind.dtype == types.boolean else kind
    return _Memory(context, builder, stored, value)


def _addresses(context: Any, builder: Any, kind: Any, table: Any, at: Any, lanes: Any) -> list[Any]:
    memory = _Memory(context, builder, kind, table)
    return [builder.bitcast(memory.read(builder.add(at, I64(n))), I64) for n in lanes]


def _pointers(memory: Any, start: Any, addresses: list[Any], count: int) -> list[Any]:
    """The bias comes off the start, so that an address needs no arithmetic of its own."""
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
    """For each skip, the `count` bytes that far into each word, as vectors of int32."""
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


@primitive
def add_pairs(
    data: Any, table: Any, at: Any, reading: Any, pixel: Any, left: Any, right: Any, sums: Any
) -> Any:
    """`sums`, plus the two weighted pixels at each of the addresses from `table[at]`.

    `reading` is where to start from an address, and then how far on each of the two pixels is.
    """

    def emit(context: Any, builder: Any, a: Any, b: Any, n: Any, how: Any, *rest: Any) -> Any:
        memory, totals = _picture(context, builder, data, a), cgutils.unpack_tuple(builder, rest[3])
        addresses = _addresses(context, builder, table, b, n, range(LANES))
        start, *skips = cgutils.unpack_tuple(builder, how)

        def elements(skip: Any, weight: Any) -> list[Any]:
            pointers = _pointers(memory, builder.add(start, skip), addresses, 1)
            value = memory.decode(_vector(builder, [*map(builder.load, pointers)]), left)
            if memory.half or isinstance(data.dtype, types.Float):  # keep out a weightless NaN
                nothing = constant(value, 0)
                value = builder.select(builder.fcmp_ordered(">", weight, nothing), value, nothing)
            return [value]

        def converted(value: Any) -> Any:
            return convert(context, builder, value, VectorType(types.int32, LANES), left)

        if len(pixel):
            pair = [
                [*map(converted, p)] for p in _bytes(memory, start, addresses, skips, len(pixel))
            ]
        else:
            pair = [*map(elements, skips, rest[1:3])]
        for values, weight in zip(pair, rest[1:3], strict=True):
            if data.dtype == types.boolean:  # Pillow's True is 255
                values = [call_llvm(builder, "minnum", each, constant(each, 1)) for each in values]
            terms = zip(values, totals, strict=True)
            totals = [call_llvm(builder, "fmuladd", value, weight, total) for value, total in terms]
        return cgutils.pack_array(builder, totals)

    return sums, emit


@primitive
def foresee(data: Any, table: Any, at: Any, start: Any) -> Any:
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
    kind = types.UniTuple(VectorType(planes.dtype, LANES), max(len(pixel), 1))

    def emit(context: Any, builder: Any, a: Any, start: Any, _: Any) -> Any:
        memory = _Memory(context, builder, planes, a)
        starts = [builder.add(start, I64(n * STRETCH)) for n in range(len(kind))]
        return cgutils.pack_array(builder, [memory.read(first, LANES) for first in starts])

    return kind, emit


@primitive
def store_planes(planes: Any, at: Any, sums: Any) -> Any:
    def emit(context: Any, builder: Any, a: Any, start: Any, values: Any) -> None:
        memory = _Memory(context, builder, planes, a)
        for n, value in enumerate(cgutils.unpack_tuple(builder, values)):
            memory.write(builder.add(start, I64(n * STRETCH)), value)

    return types.none, emit


def _packed(builder: Any, values: list[Any]) -> Any:
    """Rounded, saturated and interleaved as bytes. NaN gives 0."""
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


@primitive
def _write_pixels(out: Any, at: Any, step: Any, count: Any, channels: Any, woven: Any) -> Any:
    """Up to `count` pixels, `step` apart, of as many of the four `channels` as `woven` is long."""
    depth = len(woven)

    def emit(
        context: Any, builder: Any, a: Any, start: Any, apart: Any, most: Any, *rest: Any
    ) -> None:
        memory, values = _Memory(context, builder, out, a), cgutils.unpack_tuple(builder, rest[0])
        if out.dtype == types.uint8:
            raw = _packed(builder, values[:depth])
        else:
            low, high = (shuffle(builder, *values[n : n + 2], range(2 * LANES)) for n in (0, 2))
            order = [n % depth * LANES + n // depth for n in range(depth * LANES)]
            kind = VectorType(channels.dtype.dtype, depth * LANES)
            raw = memory.encode(shuffle(builder, low, high, order), kind)
        is_short = builder.icmp_signed("<", most, I64(LANES))
        is_apart = builder.icmp_signed("!=", apart, I64(depth))
        with builder.if_else(builder.or_(is_short, is_apart), likely=False) as (singly, at_once):
            with at_once:
                memory.write(start, raw)
            with singly:
                whole, elements = memory.buffer(depth * LANES)
                builder.store(raw, whole)
                with cgutils.for_range(builder, builder.select(is_short, most, I64(LANES))) as loop:
                    to = builder.add(start, builder.mul(loop.index, apart))
                    for c in range(depth):
                        own = builder.add(builder.mul(loop.index, I64(depth)), I64(c))
                        element = builder.load(builder.gep(elements, [own]))
                        memory.write(builder.add(to, I64(c)), element)
                _keep_rolled(builder, LANES)

    return types.none, emit


@inline
def _channel(planes: HostArray, norms: HostArray, c: int, sums: int) -> tuple[Any, ...]:
    """Where the sums of an output channel are, and its fill, negated mean and gain."""
    return sums + get(planes, c), get(norms, 3 * c), get(norms, 3 * c + 1), get(norms, 3 * c + 2)


@inline
def _value(scratch: HostArray, n: int, channel: tuple[Any, ...], off: Vector, share: float) -> Any:
    at, fill, shift, gain = channel
    return fma(fma(off, fill, load(scratch, at + n, off)), share, shift) * gain


@inline
def write_stretch(
    out: HostArray,
    place: tuple[int, ...],
    planes: HostArray,
    norms: HostArray,
    woven: Lanes,
    scratch: HostArray,
    sources: tuple[int, int],
    share: float,
    zero: Vector,
) -> None:
    """Normalise `count` columns, and follow them with zeros up to `length`.

    `sources` are the sums' first plane, and the plane of the weights that fell off the picture.
    """
    (at, per_channel, per_pixel, count, length), (sums, off), last = place, sources, len(woven) - 1
    step = len(woven) if last else per_pixel
    for c in range(0, len(planes), len(woven)):
        first, second = (
            _channel(planes, norms, c, sums),
            _channel(planes, norms, c + min(1, last), sums),
        )
        third = _channel(planes, norms, c + min(2, last), sums)
        fourth = _channel(planes, norms, c + last, sums)
        n, to = 0, at + c * per_channel
        while n < count:
            rest = load(scratch, off + n, zero)
            values = (
                _value(scratch, n, first, rest, share),
                _value(scratch, n, second, rest, share),
                _value(scratch, n, third, rest, share),
                _value(scratch, n, fourth, rest, share),
            )
            _write_pixels(out, to + n * step, step, count - n, values, woven)
            n += LANES
        n = count
        while n < length:
            _write_pixels(out, to + n * step, step, length - n, (zero, zero, zero, zero), woven)
            n += LANES
