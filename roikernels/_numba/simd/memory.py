"""These primitives move vectors to and from flat arrays, and convert their type on the way.

With NUMBA_BOUNDSCHECK=1 these check their bounds, as Numba's own indexing does.
"""

import sys
from ctypes import addressof, c_char
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from roikernels._core.device import DType, HostArray, Shape
from roikernels._core.layout import byte_range
from roikernels._core.types import BOOL, FLOAT32, UINT8
from roikernels._numba.jit import inline
from roikernels._numba.private import cgutils
from roikernels._numba.simd import halves
from roikernels._numba.simd.vectors import (
    I32,
    Vector,
    VectorType,
    convert,
    primitive,
    shuffle,
    width,
)

I64 = ir.IntType(64)
LINE = 16  # A cache line holds this many float32 elements.
BLOCK = 8  # `transpose_block` moves a square of this side.
_AnyLength = c_char * sys.maxsize


@cache
def _storage_type(dtype: DType) -> DType:
    if dtype.names:  # It is already a record.
        return dtype
    return UINT8 if dtype == BOOL else halves.RECORDS.get(dtype.name, np.dtype(dtype.str))


@cache
def compared_type(dtype: DType) -> DType:
    """Return the type of the vectors in which values of `dtype` are compared."""
    return FLOAT32 if (stored := _storage_type(dtype)).names else stored


def flat(array: HostArray) -> HostArray:
    """Return a dense array in memory order, as kernels take it.

    It is marked read-only so that one compiled kernel serves every caller; `store` ignores that.
    """
    view, stored = array.ravel("K"), _storage_type(array.dtype)
    if stored is not view.dtype:
        view = view.view(stored)
    view.setflags(write=False)
    return view


def spanned(array: HostArray) -> HostArray:
    """Return what `flat` does for any strides: all memory from the first byte to the last."""
    start, end = byte_range(array.shape, array.strides, array.itemsize)
    memory: Any = _AnyLength.from_address(array.ctypes.data + start)
    memory.owner = array
    view: HostArray = np.frombuffer(
        memory, _storage_type(array.dtype), (end - start) // array.itemsize
    )
    view.setflags(write=False)
    return view


def memory_of(array: HostArray) -> HostArray:
    """Return what `spanned` does, more quickly for an array in C order."""
    return flat(array) if array.flags.c_contiguous else spanned(array)


def origin_of(shape: Shape, strides: Shape, itemsize: int) -> int:
    """Return where an array's first element is in what `spanned` returns."""
    return -byte_range(shape, strides, itemsize)[0] // itemsize if min(strides) < 0 else 0


def workspace(size: int, dtype: DType) -> HostArray | None:
    """Allocate scratch that starts a cache line. Size 0 gives None, so its uses compile away."""
    if not size:
        return None
    block = np.empty(size + 64, dtype)
    start = -addressof(c_char.from_buffer(block.data)) % 64 // block.itemsize
    block = block[start : start + size]
    block.setflags(write=False)
    return block


class Memory:
    """This emits the LLVM instructions that access one array."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self.context, self.builder = context, builder
        array = context.make_array(kind)(context, builder, value)
        self.half = next(iter(kind.dtype.fields)) if isinstance(kind.dtype, types.Record) else None
        self.dtype = types.uint16 if self.half else kind.dtype
        self.element = context.get_value_type(self.dtype)
        self.data, self.size = builder.bitcast(array.data, self.element.as_pointer()), array.nitems

    def pointer(self, at: Any, lanes: int = 0) -> Any:
        if self.context.enable_boundscheck:
            for address in (at, self.builder.add(at, I64(max(lanes - 1, 0)))):
                cgutils.do_boundscheck(self.context, self.builder, address, self.size)
        pointer = self.builder.gep(self.data, [at], inbounds=True)
        kind = ir.VectorType(self.element, lanes) if lanes else self.element
        return self.builder.bitcast(pointer, kind.as_pointer())

    def read(self, at: Any, lanes: int = 0) -> Any:
        return self.builder.load(self.pointer(at, lanes), align=1)

    def write(self, at: Any, raw: Any) -> None:
        self.builder.store(raw, self.pointer(at, getattr(raw.type, "count", 0)), align=1)

    def buffer(self, lanes: int) -> tuple[Any, Any]:
        """Reserve a vector on the stack, and return pointers to it and to its elements."""
        whole = cgutils.alloca_once(self.builder, ir.VectorType(self.element, lanes))
        return whole, self.builder.bitcast(whole, self.element.as_pointer())

    def decode(self, raw: Any, kind: VectorType) -> Any:
        if self.half:
            raw = halves.widen(self.context, self.builder, self.half, raw)
        source = VectorType(types.float32 if self.half else self.dtype, kind.lanes)
        return convert(self.context, self.builder, raw, source, kind)

    def encode(self, value: Any, kind: VectorType) -> Any:
        target = VectorType(types.float32 if self.half else self.dtype, kind.lanes)
        value = convert(self.context, self.builder, value, kind, target)
        return halves.narrow(self.context, self.builder, self.half, value) if self.half else value


@primitive
def line_start(array: Any) -> Any:
    """Return the index of the first element that starts a cache line."""

    def emit(context: Any, builder: Any, a: Any) -> Any:
        address = builder.ptrtoint(Memory(context, builder, array, a).data, I64)
        size = context.get_abi_sizeof(context.get_data_type(array.dtype))
        return builder.udiv(builder.and_(builder.neg(address), I64(63)), I64(size))

    return types.intp, emit


@primitive
def get(array: Any, at: Any) -> Any:
    """Return array.flat[at], without the test for a negative index."""
    return array.dtype, lambda context, builder, a, n: Memory(context, builder, array, a).read(n)


@primitive
def assign(array: Any, at: Any, number: Any) -> Any:
    """Set array.flat[at] = number, without the test for a negative index."""

    def emit(context: Any, builder: Any, a: Any, address: Any, value: Any) -> None:
        memory = Memory(context, builder, array, a)
        if memory.half:
            kind = VectorType(types.float32, 1)
            value = memory.encode(convert(context, builder, value, number, kind), kind)
        else:
            value = context.cast(builder, value, number, array.dtype)
        memory.write(address, value)

    return types.none, emit


@primitive
def scalar(array: Any, at: Any) -> Any:
    """Return what `get` does, but as float32 for a half-precision array."""
    kind = VectorType(types.float32 if isinstance(array.dtype, types.Record) else array.dtype, 1)

    def emit(context: Any, builder: Any, a: Any, address: Any) -> Any:
        memory = Memory(context, builder, array, a)
        return builder.extract_element(memory.decode(memory.read(address, 1), kind), I32(0))

    return kind.dtype, emit


@primitive
def load(array: Any, at: Any, like: Any) -> Any:
    """Load the vector that starts at `at`, all of which must be inside the array."""

    def emit(context: Any, builder: Any, a: Any, start: Any, _: Any) -> Any:
        memory = Memory(context, builder, array, a)
        return memory.decode(memory.read(start, like.lanes), like)

    return like, emit


@primitive
def load_every(array: Any, at: Any, step: Any, like: Any) -> Any:
    """Load elements `len(step)` apart. That many whole vectors must be inside the array."""
    lanes = max(len(step), 1) * like.lanes

    def emit(context: Any, builder: Any, a: Any, start: Any, *_: Any) -> Any:
        memory = Memory(context, builder, array, a)
        raw = memory.read(start, lanes)
        return memory.decode(shuffle(builder, raw, raw, range(0, lanes, lanes // like.lanes)), like)

    return like, emit


@primitive
def fetch(array: Any, at: Any, step: Any, like: Any) -> Any:
    """Load the elements `step` apart from `at`. Lanes outside the array get its last element.

    So a kernel may overreach by some lanes anywhere, provided that it discards them.
    """

    def emit(context: Any, builder: Any, a: Any, start: Any, stride: Any, _: Any) -> Any:
        memory = Memory(context, builder, array, a)
        if like.lanes == 1:
            return memory.decode(memory.read(start, 1), like)
        room, last = builder.sub(memory.size, I64(like.lanes - 1)), builder.sub(memory.size, I64(1))
        is_plain = builder.and_(
            builder.icmp_signed("==", stride, I64(1)), builder.icmp_signed(">", room, I64(0))
        )
        is_whole = builder.icmp_unsigned("<", start, builder.select(is_plain, room, I64(0)))
        with builder.if_else(is_whole, likely=True) as (at_once, lane_by_lane):
            with at_once:
                quick = memory.read(start, like.lanes), builder.block
            with lane_by_lane:
                whole, elements = memory.buffer(like.lanes)
                with cgutils.for_range(builder, I64(like.lanes)) as loop:
                    address = builder.add(start, builder.mul(loop.index, stride))
                    address = builder.select(
                        builder.icmp_unsigned("<", address, last), address, last
                    )
                    builder.store(memory.read(address), builder.gep(elements, [loop.index]))
                keep_rolled(builder, like.lanes)
                slow = builder.load(whole), builder.block
        raw = builder.phi(quick[0].type)
        raw.add_incoming(*quick)
        raw.add_incoming(*slow)
        return memory.decode(raw, like)

    return like, emit


def keep_rolled(builder: Any, lanes: int) -> None:
    """Stop LLVM from unrolling the rare loop that has just ended: that doubles compile time."""
    if lanes > 4:
        module = builder.module
        latch = [block for block in builder.function.blocks if block.name.startswith("for.body")]
        options = [module.add_metadata(["llvm.loop.unroll.disable"])]
        options += [module.add_metadata(["llvm.loop.isvectorized", I32(1)])]
        loop = module.add_metadata([f"rolled {len(module.metadata)}"])
        loop.operands = (loop, *options)
        latch[-1].terminator.set_metadata("llvm.loop", loop)


@primitive
def gather(array: Any, addresses: Any, like: Any) -> Any:
    """Load the elements at a vector of int64 addresses."""

    def emit(context: Any, builder: Any, a: Any, where: Any, _: Any) -> Any:
        memory = Memory(context, builder, array, a)
        raw = ir.Constant(ir.VectorType(memory.element, like.lanes), None)
        for n in range(like.lanes):
            value = memory.read(builder.extract_element(where, I32(n)))
            raw = builder.insert_element(raw, value, I32(n))
        return memory.decode(raw, like)

    return like, emit


@primitive
def scatter_add(array: Any, addresses: Any, vector: Any) -> Any:
    """Add each lane at its address, in order."""

    def emit(context: Any, builder: Any, a: Any, where: Any, value: Any) -> None:
        memory = Memory(context, builder, array, a)
        raw = memory.encode(value, vector)
        for n in range(vector.lanes):
            at, term = (builder.extract_element(each, I32(n)) for each in (where, raw))
            memory.write(at, builder.fadd(memory.read(at), term))

    return types.none, emit


@primitive
def store(array: Any, at: Any, vector: Any, count: Any = None) -> Any:
    """Write a vector, or at most its first `count` lanes."""

    def emit(context: Any, builder: Any, a: Any, start: Any, value: Any, most: Any = None) -> None:
        memory = Memory(context, builder, array, a)
        raw = memory.encode(value, vector)
        if most is None or vector.lanes == 1:
            memory.write(start, raw)
            return
        fits = builder.icmp_signed(">=", most, I64(vector.lanes))
        with builder.if_else(fits, likely=True) as (at_once, in_halves):
            with at_once:
                memory.write(start, raw)
            with in_halves:  # one store for each bit of the count
                whole, elements = memory.buffer(vector.lanes)
                builder.store(raw, whole)
                for lanes in (1 << n for n in reversed(range((vector.lanes - 1).bit_length()))):
                    done = builder.and_(most, I64(-2 * lanes))
                    with builder.if_then(cgutils.is_true(builder, builder.and_(most, I64(lanes)))):
                        kind = ir.VectorType(memory.element, lanes).as_pointer()
                        part = builder.bitcast(builder.gep(elements, [done]), kind)
                        memory.write(builder.add(start, done), builder.load(part, align=1))

    return types.none, emit


@inline
def clear(data: HostArray, start: int, stop: int, zero: Vector) -> None:
    """Fill range(start, stop) with the vector `zero`."""
    for at in range(start, stop, width(zero)):
        store(data, at, zero, stop - at)


@primitive
def copy_element(source: Any, source_at: Any, target: Any, target_at: Any) -> Any:
    def emit(context: Any, builder: Any, a: Any, start: Any, b: Any, end: Any) -> None:
        value = Memory(context, builder, source, a).read(start)
        Memory(context, builder, target, b).write(end, value)

    return types.none, emit


@primitive
def transpose_block(source: Any, at: Any, step: Any, target: Any, to: Any, to_step: Any) -> Any:
    """Write the columns of an 8 x 8 block as rows, in an array of the same type."""

    def emit(context: Any, builder: Any, *values: Any) -> None:
        (a, start, stride), (b, end, end_stride) = values[:3], values[3:]
        reader, writer = Memory(context, builder, source, a), Memory(context, builder, target, b)

        def half_row(row: int, column: int) -> Any:
            first = builder.add(start, builder.mul(stride, I64(row)))
            return reader.read(builder.add(first, I64(column)), 4)

        def mix(low: Any, high: Any, order: list[int]) -> Any:
            return shuffle(builder, low, high, order + [n + 4 for n in order])

        # Rows n and n + 4 share a register, so no shuffle crosses its halves.
        for column in (0, 4):
            r = [
                shuffle(builder, half_row(n, column), half_row(n + 4, column), range(8))
                for n in range(4)
            ]
            for pair, order in enumerate(([0, 8, 1, 9], [2, 10, 3, 11])):
                upper, lower = mix(r[0], r[1], order), mix(r[2], r[3], order)
                for single, picks in enumerate(([0, 1, 8, 9], [2, 3, 10, 11])):
                    row = builder.mul(end_stride, I64(column + 2 * pair + single))
                    writer.write(builder.add(end, row), mix(upper, lower, picks))

    return types.none, emit


@primitive
def prefetch(array: Any, at: Any) -> Any:
    """Ask for a cache line. Any address is harmless."""

    def emit(context: Any, builder: Any, a: Any, address: Any) -> None:
        pointer = builder.gep(Memory(context, builder, array, a).data, [address])
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(
            function, [builder.bitcast(pointer, cgutils.voidptr_t), I32(0), I32(3), I32(1)]
        )

    return types.none, emit
