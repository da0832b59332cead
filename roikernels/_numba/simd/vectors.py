"""This module teaches Numba a vector type, with arithmetic lane by lane.

LLVM splits a vector over the registers that the CPU has, so sums stay in registers where a loop
over channels would keep them in memory. A number beside a vector is converted to its type and
repeated. Only `fma` may fuse. Comparisons give masks, and are false for NaN.
"""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from roikernels._core.device import DType
from roikernels._numba.private import cgutils

I32 = ir.IntType(32)
REGISTER = 64  # This many bytes fill one AVX-512 register, or two of AVX.
Vector = Any  # Inside compiled code this is a value of VectorType.
Lanes = tuple[Any, ...]


@cache
def lanes_of(dtype: DType, count: int) -> Lanes:
    """Return the argument whose type tells a kernel the element type and width of its vectors."""
    return (dtype.type(0),) * count


def lanes_for(dtype: DType, channels: int) -> Lanes:
    """Choose the vector for a number of channels.

    Four AVX registers' worth hides the cost of walking the taps. Every width is a kernel to
    compile, so the rare 64-bit types have only one.
    """
    if dtype.itemsize == 8:
        return lanes_of(dtype, 8)
    return lanes_of(dtype, 4 if channels <= 4 else 8 if channels <= 16 else 32)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


def shuffle(builder: Any, a: Any, b: Any, order: Any) -> Any:
    order = list(order)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(order)), order))


def constant(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [value] * like.type.count)


def convert(context: Any, builder: Any, value: Any, source: Any, target: VectorType) -> Any:
    """Emit a conversion of a vector or number to `target`. A float must fit an integer target."""
    result = context.get_value_type(target)
    if not isinstance(source, VectorType):
        value = context.cast(builder, value, source, target.dtype)
        first = builder.insert_element(ir.Constant(result, None), value, I32(0))
        return shuffle(builder, first, first, [0] * target.lanes)
    old, new = source.dtype, target.dtype
    if value.type == result:
        return value
    is_signed = getattr(old, "signed", False)
    if isinstance(new, types.Float) and isinstance(old, types.Float):
        step = builder.fpext if new.bitwidth > old.bitwidth else builder.fptrunc
    elif isinstance(new, types.Float):
        step = builder.sitofp if is_signed else builder.uitofp
    elif isinstance(old, types.Float):
        step = builder.fptosi
    elif result.element.width < value.type.element.width:
        step = builder.trunc
    else:
        step = builder.sext if is_signed else builder.zext
    return step(value, result)


def call_llvm(builder: Any, name: str, *values: Any) -> Any:
    kind = values[0].type
    suffix = f"v{kind.count}{kind.element.intrinsic_name}"
    signature = ir.FunctionType(kind, [kind] * len(values))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, values)


def _lanewise(functions: Any, arity: int, emit: Callable[..., Any], is_test: bool) -> None:
    """Teach Numba a function whose first vector argument sets the type of the others."""

    def vector_among(kinds: Any) -> Any:
        return next((kind for kind in kinds if isinstance(kind, VectorType)), None)

    def result_type(a: Any, b: Any = None, c: Any = None) -> Any:
        kind = vector_among((a, b, c))
        return VectorType(types.boolean, kind.lanes) if kind and is_test else kind

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = vector_among(signature.args)
        pairs = zip(values, signature.args, strict=True)
        return emit(
            builder, kind.dtype, *[convert(context, builder, *pair, kind) for pair in pairs]
        )

    for function in functions:
        type_callable(function)(lambda context: result_type)
        lower_builtin(function, VectorType, *[types.Any] * (arity - 1))(lower)
        if arity == 2:
            lower_builtin(function, types.Number, VectorType)(lower)


def _arithmetic(on_floats: str, on_integers: str) -> Callable[..., Any]:
    return lambda builder, dtype, a, b: getattr(
        builder, on_floats if isinstance(dtype, types.Float) else on_integers
    )(a, b)


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, dtype: Any, a: Any, b: Any) -> Any:
        if isinstance(dtype, types.Float):
            return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(
                symbol, a, b
            )
        return (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(symbol, a, b)

    return emit


def _choice(symbol: str) -> Callable[..., Any]:
    return lambda builder, dtype, a, b: builder.select(
        _comparison(symbol)(builder, dtype, a, b), a, b
    )


def _llvm(name: str) -> Callable[..., Any]:
    return lambda builder, dtype, *values: call_llvm(builder, name, *values)


def fma(a: Vector, b: Any, c: Any) -> Vector:
    """Return a * b + c, fused if the CPU can."""


def floor(a: Vector) -> Vector:
    """Round down."""


def ceil(a: Vector) -> Vector:
    """Round up."""


def magnitude(a: Vector) -> Vector:
    """Return the absolute value."""


def at_least(a: Vector, bound: Any) -> Vector:
    """Return the greater one, or the bound if either is NaN."""


def at_most(a: Vector, bound: Any) -> Vector:
    """Return the lesser one, or the bound if either is NaN."""


for _functions, _arity, _emit in [
    ([operator.add, operator.iadd], 2, _arithmetic("fadd", "add")),
    ([operator.sub], 2, _arithmetic("fsub", "sub")),
    ([operator.mul], 2, _arithmetic("fmul", "mul")),
    ([operator.truediv], 2, _arithmetic("fdiv", "")),
    ([operator.and_], 2, _arithmetic("", "and_")),
    ([operator.or_], 2, _arithmetic("", "or_")),
    ([operator.invert], 1, lambda builder, dtype, a: builder.xor(a, constant(a, -1))),
    ([fma], 3, _llvm("fmuladd")),
    ([floor], 1, _llvm("floor")),
    ([ceil], 1, _llvm("ceil")),
    ([magnitude], 1, _llvm("fabs")),
    ([at_least], 2, _choice(">")),
    ([at_most], 2, _choice("<")),
]:
    _lanewise(_functions, _arity, _emit, False)
for _name, _symbol in {
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}.items():
    _lanewise([getattr(operator, _name)], 2, _comparison(_symbol), True)


def primitive(define: Callable[..., Any]) -> Callable[..., Any]:
    """Make an intrinsic from a function that maps argument types to (result type, emitter).

    The emitter takes the context, the builder and the arguments' values.
    """

    def typer(typing_context: Any, *kinds: Any) -> Any:
        result, emit = define(*kinds)

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            # Most loops here make a few trips. Unrolling them is no quicker, and slow to compile.
            if "inlinehint" not in builder.function.attributes:
                builder.function.attributes.add("optsize")
            value = emit(context, builder, *cgutils.unpack_tuple(builder, values[0]))
            return context.get_dummy_value() if result == types.none else value

        return result(types.StarArgTuple.from_types(kinds)), lower

    typer.__name__ = define.__name__
    compiled: Callable[..., Any] = intrinsic(typer)
    return compiled


@primitive
def unroll_loops() -> Any:
    """Let LLVM unroll the loops of the calling function."""

    def emit(context: Any, builder: Any) -> None:
        builder.function.attributes.discard("optsize")
        builder.function.attributes.add("inlinehint")  # This is only a mark for `primitive`.

    return types.none, emit


@primitive
def zeros(lanes: Any) -> Any:
    """Return zeros in the vector type that `lanes_of` describes."""
    kind = VectorType(lanes.dtype, lanes.count)
    return kind, lambda context, builder, _: ir.Constant(context.get_value_type(kind), None)


@primitive
def filled(number: Any) -> Any:
    """Return a vector of REGISTER bytes with that number in every lane."""
    kind = VectorType(number, 8 * REGISTER // number.bitwidth)
    return kind, lambda context, builder, a: convert(context, builder, a, number, kind)


@primitive
def width(vector: Any) -> Any:
    """Return the number of lanes."""
    return types.intp, lambda context, builder, _: context.get_constant(types.intp, vector.lanes)


@primitive
def lane_numbers(vector: Any, dtype: Any) -> Any:
    """Return 0, 1, 2 ... as wide as `vector`, in a NumPy type or in that of an array or lanes."""
    kind = VectorType(getattr(dtype, "instance_type", None) or dtype.dtype, vector.lanes)
    numbers = list(range(kind.lanes))
    return kind, lambda context, builder, *_: ir.Constant(context.get_value_type(kind), numbers)


@primitive
def cast(value: Any, like: Any) -> Any:
    """Convert a vector or a number to the type of the vector `like`."""
    return like, lambda context, builder, a, _: convert(context, builder, a, value, like)


@primitive
def where(mask: Any, chosen: Any, other: Any) -> Any:
    kind = chosen if isinstance(chosen, VectorType) else other

    def emit(context: Any, builder: Any, test: Any, a: Any, b: Any) -> Any:
        a, b = convert(context, builder, a, chosen, kind), convert(context, builder, b, other, kind)
        return builder.select(test, a, b)

    return kind, emit


def fold(builder: Any, value: Any, lanes: int, combine: Callable[..., Any] | None = None) -> Any:
    """Combine a vector's halves, by default into their sum, until it has `lanes`."""
    while (half := value.type.count // 2) >= lanes:
        low, high = (shuffle(builder, value, value, range(n, n + half)) for n in (0, half))
        value = (combine or builder.fadd)(low, high)
    return value


@primitive
def folded(vector: Any) -> Any:
    """Add a vector's halves until it fits one AVX register."""
    kind = VectorType(vector.dtype, min(vector.lanes, 256 // vector.dtype.bitwidth))
    return kind, lambda context, builder, a: fold(builder, a, kind.lanes)


@primitive
def total(vector: Any) -> Any:
    """Sum the lanes, in a fixed order."""
    return vector.dtype, lambda _, builder, a: builder.extract_element(fold(builder, a, 1), I32(0))


@primitive
def evens(low: Any, high: Any) -> Any:
    """Return every other lane of two vectors laid end to end."""
    return low, lambda context, builder, a, b: shuffle(builder, a, b, range(0, 2 * low.lanes, 2))


@primitive
def odds(low: Any, high: Any) -> Any:
    """Return the lanes that `evens` leaves."""
    return low, lambda context, builder, a, b: shuffle(builder, a, b, range(1, 2 * low.lanes, 2))


@primitive
def interleaved(first: Any, second: Any) -> Any:
    """Return the two vectors whose `evens` and `odds` these are."""
    lanes = first.lanes
    order = [n // 2 + n % 2 * lanes for n in range(2 * lanes)]

    def emit(context: Any, builder: Any, a: Any, b: Any) -> Any:
        halves = [shuffle(builder, a, b, order[n : n + lanes]) for n in (0, lanes)]
        return cgutils.pack_array(builder, halves)

    return types.UniTuple(first, 2), emit
