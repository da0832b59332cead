"""This module defines symbolic integers, which write down what is computed from them.

A `Symbol` stands for a size or an address. Arithmetic on it adds a line to its `Program`. Anything
that could steer the code, such as a comparison or a use as an index, adds a guard, which makes the
program return None if the outcome differs. A symbol is no `int` and has no hash, so its value
cannot escape in any other way.
"""

import numbers
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from enum import IntEnum
from functools import wraps
from typing import Any, NoReturn, ParamSpec, TypeVar

from roikernels._core.device import DType, Shape

P = ParamSpec("P")
R = TypeVar("R")

_SYMBOL_NAME = re.compile(r"\bv\d+\b")


class NotRecordable(Exception):
    """The call launches nothing, or depends on more than the sizes and addresses of its arrays."""


class Stage(IntEnum):
    """This says when a value is known. Guards run in this order, so a failed one has no effect."""

    GIVEN = 0
    CHECKED = 1  # Values in host memory have been checked, which can warn.
    ALLOCATED = 2  # No guard waits for this.


def _arithmetic(pattern: str, function: Callable[..., int], neutral: int | None = None) -> Any:
    """Make a binary method, which returns its own symbol if the other operand is `neutral`."""

    def method(self: "Symbol", other: Any) -> Any:
        if not _is_operand(other):
            return NotImplemented
        if type(other := _resolved(other)) is int and other == neutral:
            return self
        return self.program.compute(pattern, function, self, other)

    return method


def _reflected(pattern: str, function: Callable[..., int]) -> Any:
    return _arithmetic(pattern.format("{1}", "{0}"), lambda right, left: function(left, right))


def _comparison(pattern: str, function: Callable[..., bool]) -> Any:
    """Make a method that compares the traced values, and adds a guard on the outcome."""

    def method(self: "Symbol", other: Any) -> Any:
        if not _is_operand(other):
            return NotImplemented
        return self.program.test(pattern, function, self, other)

    return method


def _is_operand(value: Any) -> bool:
    if isinstance(value, Symbol | int):
        return True
    if isinstance(value, numbers.Number):  # NotImplemented would make the two compare unequal.
        raise NotRecordable
    return False


class Symbol:
    """This is a variable of a program, which `line` assigns from the symbols that it `needs`."""

    __slots__ = ("equal", "guard_value", "line", "name", "needs", "program", "stage", "value")

    def __init__(self, program: "Program", value: Any, needs: list["Symbol"], stage: Stage) -> None:
        self.program, self.value, self.needs = program, value, needs
        self.name, self.line = f"v{len(program.symbols)}", ""
        self.stage: Stage = max([stage, *[need.stage for need in needs]])
        self.equal: Symbol | int | None = None  # A guard may find it equal to another.
        # Guards run before allocation, so a new pointer is tested as a fixed, aligned address.
        self.guard_value: Symbol | int = value if stage is Stage.ALLOCATED else self
        program.symbols.append(self)

    __add__ = __radd__ = _arithmetic("{} + {}", operator.add, 0)
    __mul__ = __rmul__ = _arithmetic("{} * {}", operator.mul, 1)
    __or__ = __ror__ = _arithmetic("{} | {}", operator.or_, 0)
    __and__ = __rand__ = _arithmetic("{} & {}", operator.and_)
    __sub__ = _arithmetic("{} - {}", operator.sub, 0)
    __floordiv__ = _arithmetic("{} // {}", operator.floordiv, 1)
    __mod__ = _arithmetic("{} % {}", operator.mod)
    __lshift__ = _arithmetic("{} << {}", operator.lshift, 0)
    __rshift__ = _arithmetic("{} >> {}", operator.rshift, 0)
    __rsub__ = _reflected("{} - {}", operator.sub)
    __rfloordiv__ = _reflected("{} // {}", operator.floordiv)
    __rmod__ = _reflected("{} % {}", operator.mod)
    __rlshift__ = _reflected("{} << {}", operator.lshift)
    __rrshift__ = _reflected("{} >> {}", operator.rshift)
    __lt__ = _comparison("{} < {}", operator.lt)
    __le__ = _comparison("{} <= {}", operator.le)
    __gt__ = _comparison("{} > {}", operator.gt)
    __ge__ = _comparison("{} >= {}", operator.ge)
    __hash__ = None  # type: ignore[assignment]

    def __eq__(self, other: Any) -> Any:
        if not _is_operand(other):
            return NotImplemented
        pair = _resolved(self), _resolved(other)
        if pair[0] is pair[1]:
            return True
        if not self.program.test("{} == {}", operator.eq, *pair):
            return False
        # From here on one stands for both, which spares most checks of strides.
        first, last = sorted(pair, key=lambda n: n.stage if type(n) is Symbol else -1)
        if type(last) is Symbol:
            last.equal = first
        return True

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        """Return the traced value, and add a guard that requires it."""
        self.__eq__(self.value)
        return int(self.value)

    def __neg__(self) -> Any:
        return self.program.compute("-{}", operator.neg, self)

    def __abs__(self) -> Any:
        return self.program.compute("abs({})", abs, self)

    def bit_length(self) -> Any:
        return self.program.compute("{}.bit_length()", int.bit_length, self)


class HostStandIn:
    """This stands in for a host array in a trace. Only an `opaque` function gets its values."""

    __slots__ = ("dtype", "shape", "symbol")

    def __init__(self, shape: Shape, dtype: DType, symbol: Symbol) -> None:
        self.shape, self.dtype, self.symbol = shape, dtype, symbol

    def __getattr__(self, *_: Any) -> NoReturn:
        raise NotRecordable

    __bool__ = __eq__ = __getattr__


def _resolved(value: Any) -> Any:
    """Return the earliest symbol or number that guards have shown to equal a value."""
    while type(value) is Symbol and value.equal is not None:
        value = value.equal
    return value


def _guard_value(value: Any) -> Any:
    return value.guard_value if type(value := _resolved(value)) is Symbol else value


def value_of(value: Any) -> Any:
    """Return a symbol's value in the traced call, without adding a guard."""
    return value.value if type(value) is Symbol else value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to all that is nested in lists and tuples."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([mapped(function, item) for item in value])
    return (
        [mapped(function, item) for item in value] if isinstance(value, list) else function(value)
    )


class Program:
    """This holds the lines of a function that has no branches other than its guards."""

    def __init__(self) -> None:
        self.symbols: list[Symbol] = []
        self.guards: list[Symbol] = []
        self.constants: dict[str, Any] = {"__name__": __name__}
        self._seen: dict[str, Symbol] = {}

    def source(self, value: Any, needs: list[Symbol]) -> str:
        """Return an expression for any value, and append the symbols in it to `needs`."""
        if type(value := _resolved(value)) is Symbol:
            needs.append(value)
            return value.name
        if type(value) in (int, bool):
            return repr(value)
        if not isinstance(value, list | tuple):
            self.constants[name := f"c{len(self.constants)}"] = value
            return name
        items = "".join([f"{self.source(item, needs)}, " for item in value])
        if type(value) in (list, tuple):
            return f"[{items}]" if type(value) is list else f"({items})"
        return f"tuple.__new__({self.source(type(value), needs)}, ({items}))"

    def statement(self, pattern: str, *operands: Any, stage: Stage = Stage.GIVEN) -> Symbol:
        """Return a new symbol whose line is `pattern` filled with the operands."""
        symbol = Symbol(self, None, [], stage)
        self.define(symbol, pattern, *operands)
        symbol.stage = max([stage, *[need.stage for need in symbol.needs]])
        return symbol

    def define(self, symbol: Symbol, pattern: str, *operands: Any) -> None:
        """Give a symbol its line, in which `{name}` is its own."""
        sources = [self.source(operand, symbol.needs) for operand in operands]
        symbol.line = pattern.format(*sources, name=symbol.name)

    def unpacked(self, whole: Symbol, values: Iterable[Any]) -> list[Symbol]:
        """Return a symbol for each item of a list, whose items are `values` in the traced call."""
        unpacking = Symbol(self, None, [whole], whole.stage)
        items = [Symbol(self, value, [unpacking], whole.stage) for value in values]
        unpacking.line = f"[{', '.join([item.name for item in items])}] = {whole.name}"
        return items

    def guard(self, pattern: str, *operands: Any) -> Symbol:
        """Add a line that returns None when a condition holds."""
        self.guards.append(self.statement(f"if {pattern}: return None", *operands))
        return self.guards[-1]

    def compute(self, pattern: str, function: Callable[..., int], *operands: Any) -> Any:
        """Return the symbol for an expression, or its value if no operand is a symbol."""
        value, needs = function(*map(value_of, operands)), []  # type: ignore[var-annotated]
        text = pattern.format(*[self.source(operand, needs) for operand in operands])
        if needs and text not in self._seen:
            symbol = self._seen[text] = Symbol(self, value, needs, Stage.GIVEN)
            symbol.line = f"{symbol.name} = {text}"
            if symbol.stage is Stage.ALLOCATED:
                symbol.guard_value = self.compute(pattern, function, *map(_guard_value, operands))
        return self._seen[text] if needs else value

    def test(self, pattern: str, function: Callable[..., bool], *operands: Any) -> bool:
        """Return whether a condition holds in the traced call, and guard that outcome."""
        operands = tuple(map(_guard_value, operands))
        holds, needs = function(*map(value_of, operands)), []  # type: ignore[var-annotated]
        text = pattern.format(*[self.source(operand, needs) for operand in operands])
        if needs and text not in self._seen:
            self._seen[text] = self.guard(f"not {pattern}" if holds else pattern, *operands)
        return holds

    def call_on_host(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], stage: Stage
    ) -> HostStandIn:
        """Call an `opaque` function, add that call as a line, and return its result's stand-in."""
        given = mapped(lambda item: item.symbol if type(item) is HostStandIn else item, arguments)
        pattern = "{name} = {}(" + "{}, " * len(given) + ")"
        result = self.statement(pattern, function, *given, stage=stage)
        host = result.value = function(*mapped(value_of, given))
        self.guard("{0}.dtype != {1} or {0}.ndim != {2}", result, host.dtype, host.ndim)
        shape: Any = self.unpacked(self.statement("{name} = {}.shape", result), host.shape)
        return HostStandIn(tuple(shape), host.dtype, result)

    def lines(self, wanted: Iterable[Symbol]) -> list[str]:
        """Return the guards and then the lines that the `wanted` symbols need, none early."""
        lines: dict[str, str] = {}

        def add(symbols: Iterable[Symbol]) -> None:
            for symbol in symbols:
                if symbol.name not in lines:
                    add(symbol.needs)
                    lines[symbol.name] = symbol.line

        add([*sorted(self.guards, key=lambda guard: guard.stage), *wanted])
        return self._inlined({name: line for name, line in lines.items() if line})

    def _inlined(self, lines: dict[str, str]) -> list[str]:
        """Return the lines, with each value that is used once computed where it is used."""
        mentions = Counter(_SYMBOL_NAME.findall(" ".join(lines.values())))
        once = {s.name for s in self._seen.values() if mentions[s.name] == 2}
        kept: list[str] = []
        waiting: dict[str, str] = {}
        for name, line in lines.items():
            line = _SYMBOL_NAME.sub(lambda match: waiting.get(match[0], match[0]), line)
            if name in once:
                waiting[name] = f"({line.removeprefix(f'{name} = ')})"
            else:
                kept.append(line)
        return kept


recording: ContextVar[Program | None] = ContextVar("recording", default=None)


def smallest(first: int, *others: int) -> int:
    """Return the minimum without adding a guard, for sizes of which any may be the least."""
    return _extreme("<", min, first, others)


def largest(first: int, *others: int) -> int:
    """Return the maximum without adding a guard."""
    return _extreme(">", max, first, others)


def _extreme(sign: str, choose: Callable[..., int], best: int, others: tuple[int, ...]) -> int:
    if (program := recording.get()) is None:
        return choose(best, *others)
    for other in others:
        best = program.compute(f"{{0}} if {{0}} {sign} {{1}} else {{1}}", choose, best, other)
    return best


def specialised(values: tuple[Any, ...]) -> Any:
    """Replace each symbol in `values` by its traced value, which guards then require."""
    if recording.get() is None:
        return values
    return mapped(lambda value: int(value) if type(value) is Symbol else value, values)


def opaque(stage: Stage) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Mark a function from host values to a host array, which a replay calls instead of tracing."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def call(*arguments: Any) -> Any:
            if (program := recording.get()) is None:
                return function(*arguments)  # type: ignore[call-arg]
            return program.call_on_host(function, arguments, stage)

        return call  # type: ignore[return-value]

    return decorate
