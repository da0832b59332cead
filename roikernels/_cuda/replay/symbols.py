"""Integers that write down what is computed from them, so that planning can be compiled.

A `Symbol` stands for a size or an address. Arithmetic on it adds a line to its `Program`. Anything
that could steer the code, such as a comparison or a use as an index, adds a guard, under which the
program gives up. It is no `int` and has no hash, so its value cannot escape in any other way.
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

_NAME = re.compile(r"\bv\d+\b")  # of a symbol


class NotRecordable(Exception):
    """The call launches nothing, or depends on more than the sizes and places of its arrays."""


class Stage(IntEnum):
    """What a symbol waits for. Guards come in this order, so that giving up changes nothing."""

    GIVEN = 0
    CHECKED = 1  # host values have been read, and warned of
    ALLOCATED = 2  # no guard waits for this


def _arithmetic(pattern: str, function: Callable[..., int], neutral: int | None = None) -> Any:
    """A binary method, whose result is its own symbol if the other operand is `neutral`."""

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
    def method(self: "Symbol", other: Any) -> Any:
        if not _is_operand(other):
            return NotImplemented
        return self.program.test(pattern, function, self, other)

    return method


def _is_operand(value: Any) -> bool:
    if isinstance(value, Symbol | int):
        return True
    if isinstance(value, numbers.Number):  # or Python would call the two unequal
        raise NotRecordable
    return False


class Symbol:
    """A variable of a program, which `line` assigns from those that it `needs`."""

    __slots__ = ("equal", "judged", "line", "name", "needs", "program", "stage", "value")

    def __init__(self, program: "Program", value: Any, needs: list["Symbol"], stage: Stage) -> None:
        self.program, self.value, self.needs = program, value, needs
        self.name, self.line = f"v{len(program.symbols)}", ""
        self.stage: Stage = max([stage, *[need.stage for need in needs]])
        self.equal: Symbol | int | None = None  # as a guard has found
        # What guards test in its place. Of new memory they may know only that it is aligned.
        self.judged: Symbol | int = value if stage is Stage.ALLOCATED else self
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
        """Ties the program to this value."""
        self.__eq__(self.value)
        return int(self.value)

    def __neg__(self) -> Any:
        return self.program.compute("-{}", operator.neg, self)

    def __abs__(self) -> Any:
        return self.program.compute("abs({})", abs, self)

    def bit_length(self) -> Any:
        return self.program.compute("{}.bit_length()", int.bit_length, self)


class HostStandIn:
    """An array in host memory while a call is traced. Only an `opaque` function gets its values."""

    __slots__ = ("dtype", "shape", "symbol")

    def __init__(self, shape: Shape, dtype: DType, symbol: Symbol) -> None:
        self.shape, self.dtype, self.symbol = shape, dtype, symbol

    def __getattr__(self, *_: Any) -> NoReturn:
        raise NotRecordable

    __bool__ = __eq__ = __getattr__


def _resolved(value: Any) -> Any:
    while type(value) is Symbol and value.equal is not None:
        value = value.equal
    return value


def _judged(value: Any) -> Any:
    return value.judged if type(value := _resolved(value)) is Symbol else value


def value_of(value: Any) -> Any:
    """What it is in the call under way. This adds no guard."""
    return value.value if type(value) is Symbol else value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to all that is nested in lists and tuples."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([mapped(function, item) for item in value])
    return (
        [mapped(function, item) for item in value] if isinstance(value, list) else function(value)
    )


class Program:
    """The lines of a function without branches, other than its guards."""

    def __init__(self) -> None:
        self.symbols: list[Symbol] = []
        self.guards: list[Symbol] = []
        self.constants: dict[str, Any] = {"__name__": __name__}
        self._seen: dict[str, Symbol] = {}

    def source(self, value: Any, needs: list[Symbol]) -> str:
        """An expression for any value, whose symbols are appended to `needs`."""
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
        symbol = Symbol(self, None, [], stage)
        self.define(symbol, pattern, *operands)
        symbol.stage = max([stage, *[need.stage for need in symbol.needs]])
        return symbol

    def define(self, symbol: Symbol, pattern: str, *operands: Any) -> None:
        """Give a symbol its line, in which `{name}` is its own."""
        sources = [self.source(operand, symbol.needs) for operand in operands]
        symbol.line = pattern.format(*sources, name=symbol.name)

    def call(self, function: Callable[..., Any], *operands: Any, stage: Stage) -> Symbol:
        pattern = "{name} = {}(" + "{}, " * len(operands) + ")"
        symbol = self.statement(pattern, function, *operands, stage=stage)
        symbol.value = function(*mapped(value_of, operands))
        return symbol

    def unpacked(self, whole: Symbol, values: Iterable[Any]) -> list[Symbol]:
        """A symbol for each item of a list, whose items are now `values`."""
        unpacking = Symbol(self, None, [whole], whole.stage)
        items = [Symbol(self, value, [unpacking], whole.stage) for value in values]
        unpacking.line = f"[{', '.join([item.name for item in items])}] = {whole.name}"
        return items

    def guard(self, pattern: str, *operands: Any) -> Symbol:
        """Give up when a condition holds."""
        self.guards.append(self.statement(f"if {pattern}: return None", *operands))
        return self.guards[-1]

    def compute(self, pattern: str, function: Callable[..., int], *operands: Any) -> Any:
        value, needs = function(*map(value_of, operands)), []  # type: ignore[var-annotated]
        text = pattern.format(*[self.source(operand, needs) for operand in operands])
        if needs and text not in self._seen:
            symbol = self._seen[text] = Symbol(self, value, needs, Stage.GIVEN)
            symbol.line = f"{symbol.name} = {text}"
            if symbol.stage is Stage.ALLOCATED:
                symbol.judged = self.compute(pattern, function, *map(_judged, operands))
        return self._seen[text] if needs else value

    def test(self, pattern: str, function: Callable[..., bool], *operands: Any) -> bool:
        operands = tuple(map(_judged, operands))
        holds, needs = function(*map(value_of, operands)), []  # type: ignore[var-annotated]
        text = pattern.format(*[self.source(operand, needs) for operand in operands])
        if needs and text not in self._seen:
            self._seen[text] = self.guard(f"not {pattern}" if holds else pattern, *operands)
        return holds

    def step(self, function: Callable[..., Any], arguments: tuple[Any, ...], stage: Stage) -> Any:
        """Note a call of an `opaque` function, and return what stands for its result."""
        raise NotImplementedError

    def lines(self, wanted: Iterable[Symbol]) -> list[str]:
        """The guards, and then whatever else the `wanted` symbols need. Nothing comes early."""
        lines: dict[str, str] = {}

        def add(symbols: Iterable[Symbol]) -> None:
            for symbol in symbols:
                if symbol.name not in lines:
                    add(symbol.needs)
                    lines[symbol.name] = symbol.line

        add([*sorted(self.guards, key=lambda guard: guard.stage), *wanted])
        return self._inlined({name: line for name, line in lines.items() if line})

    def _inlined(self, lines: dict[str, str]) -> list[str]:
        """The lines, with each result of arithmetic that is used once written where it is used."""
        mentions = Counter(_NAME.findall(" ".join(lines.values())))
        once = {s.name for s in self._seen.values() if mentions[s.name] == 2}
        kept: list[str] = []
        waiting: dict[str, str] = {}
        for name, line in lines.items():
            line = _NAME.sub(lambda match: waiting.get(match[0], match[0]), line)
            if name in once:
                waiting[name] = f"({line.removeprefix(f'{name} = ')})"
            else:
                kept.append(line)
        return kept


recording: ContextVar[Program | None] = ContextVar("recording", default=None)


def smallest(first: int, *others: int) -> int:
    """`min` without a guard, for sizes of which any may be the least."""
    return _extreme("<", min, first, others)


def largest(first: int, *others: int) -> int:
    return _extreme(">", max, first, others)


def _extreme(sign: str, choose: Callable[..., int], best: int, others: tuple[int, ...]) -> int:
    if (program := recording.get()) is None:
        return choose(best, *others)
    for other in others:
        best = program.compute(f"{{0}} if {{0}} {sign} {{1}} else {{1}}", choose, best, other)
    return best


def specialised(values: tuple[Any, ...]) -> Any:
    """The values with an `int` for each symbol, to which the program is then tied."""
    if recording.get() is None:
        return values
    return mapped(lambda value: int(value) if type(value) is Symbol else value, values)


def opaque(stage: Stage) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """For a function from values in host memory to a host array. A program calls it as it is."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def call(*arguments: Any) -> Any:
            if (program := recording.get()) is None:
                return function(*arguments)  # type: ignore[call-arg]
            return program.step(function, arguments, stage)

        return call  # type: ignore[return-value]

    return decorate
