"""Writing the LLVM IR of one function as text, which is ten times as quick as llvmlite's builder.

An `Index` is a Python integer or a value of the function. Arithmetic on indices folds what is known, so one formula
serves both to plan and to generate code.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hlopass.dialect_utils.ir.dtypes import HALF_FLOATS


class Value(NamedTuple):
    type: str
    name: str
    narrow: str = ""
    """`bf16` or `f16` if it points to such numbers, which are widened as they are loaded and rounded as stored."""

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@dataclass(frozen=True, eq=False)
class Int:
    """A 64-bit integer of the generated function. Divided by a positive constant, it rounds as Python.

    If the divisor is not a constant, neither may be negative.
    """

    code: Code
    name: str

    def __str__(self) -> str:
        return self.name

    def __add__(self, other: Index) -> Index:
        return self if other == 0 else self._apply("add", other)

    def __sub__(self, other: Index) -> Index:
        return self if other == 0 else self._apply("sub", other)

    def __rsub__(self, other: int) -> Index:
        return self.code.integer(f"sub i64 {other}, {self}")

    def __neg__(self) -> Index:
        return 0 - self

    def __mul__(self, other: Index) -> Index:
        return 0 if other == 0 else self if other == 1 else self._apply("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, divisor: Index) -> Index:
        if isinstance(divisor, Int):
            return self._apply("udiv", divisor)
        if divisor & (divisor - 1) == 0:
            return self if divisor == 1 else self._apply("ashr", divisor.bit_length() - 1)
        # For a negative number, the quotient is the complement of its complement's.
        sign = self._apply("ashr", 63)
        return self._apply("xor", sign)._apply("udiv", divisor)._apply("xor", sign)

    def __rfloordiv__(self, number: int) -> Index:
        return self.code.integer(f"udiv i64 {number}, {self}")

    def __mod__(self, divisor: Index) -> Index:
        return 0 if divisor == 1 else self - self // divisor * divisor

    def __rmod__(self, number: int) -> Index:
        return number - number // self * self

    def __and__(self, other: Index) -> Index:
        return self._apply("and", other)

    def bit_count(self) -> Int:
        return Int(self.code, self.code.call("i64", "ctpop.i64", Value("i64", self.name)).name)

    def __lt__(self, other: Index) -> Value:
        return self.code.emit("i1", f"icmp slt i64 {self}, {other}")

    def __gt__(self, other: Index) -> Value:
        return self.code.emit("i1", f"icmp sgt i64 {self}, {other}")

    def _apply(self, operation: str, other: Index) -> Int:
        return self.code.integer(f"{operation} i64 {self}, {other}")


Index = int | Int
Condition = bool | Value
Values = list[Value]
_Result = TypeVar("_Result")
_Trip = Callable[[Index, Values], tuple[Index, Values]]


@dataclass(frozen=True)
class Integers:
    """An array of 64-bit integers in memory."""

    code: Code
    start: Value

    def __getitem__(self, index: Index) -> Int:
        return self.code.integer(f"load i64, {self.at(index)}")

    def __setitem__(self, index: Index, number: Index) -> None:
        self.code.do(f"store i64 {number}, {self.at(index)}")

    def at(self, index: Index) -> Value:
        return self.code.emit("ptr", f"getelementptr i64, {self.start}, i64 {index}")


class Arguments(NamedTuple):
    """What a task's `parameters` point to. It must live as long as the code runs."""

    numbers: np.ndarray
    tables: list[np.ndarray]

    @property
    def address(self) -> int:
        return self.numbers.ctypes.data


def ceiling(number: Index, divisor: Index) -> Index:
    return (number + (divisor - 1)) // divisor


def least(first: Index, second: Index) -> Index:
    return choose(first < second, first, second)


def most(first: Index, second: Index) -> Index:
    return choose(first < second, second, first)


def choose(condition: Condition, first: Index, second: Index) -> Index:
    """One of the two must belong to the function, unless the condition is known."""
    if isinstance(condition, bool):
        return first if condition else second
    if isinstance(first, int) and first == second:
        return first
    code = next(index.code for index in (first, second) if isinstance(index, Int))
    return code.integer(f"select {condition}, i64 {first}, i64 {second}")


def digits(number: Index, sizes: Mapping[str, Index]) -> dict[str, Index]:
    """The indices, outermost first, of element `number` of an array of these sizes."""
    found: dict[str, Index] = dict.fromkeys(sizes, 0)
    names = [name for name, size in sizes.items() if isinstance(size, Int) or size > 1]
    for name in reversed(names[1:]):
        rest = number // sizes[name] if isinstance(number, int) else number._apply("udiv", sizes[name])
        found[name], number = number - rest * sizes[name], rest
    return found | dict.fromkeys(names[:1], number)


class Code:
    """The function `void @task(i64 task, ptr buffers, ptr parameters)`. Loops and branches give what they change."""

    def __init__(self, numbers: Sequence[str] = ()) -> None:
        """`numbers` are the types of the buffers, if any is narrow."""
        self._narrow = {index: number for index, number in enumerate(numbers) if number in HALF_FLOATS}
        self._lines: list[str] = []
        self._stack: list[str] = []
        self._declarations: dict[str, None] = {}
        self._numbers = itertools.count()
        self._block, self._is_innermost = "%start", False
        self.task = Int(self, "%task")
        self._parameters: list[int] = []
        self._tables: list[np.ndarray] = []
        self.hides_counters = False
        """Whether innermost loops count in `hidden` steps too. They should then move their own pointers."""

    def __str__(self) -> str:
        return self.function("task(i64 %task, ptr %buffers, ptr %parameters)")

    def function(self, signature: str) -> str:
        header = f'define void @{signature} nounwind "probe-stack"="inline-asm" {{\nstart:'
        return "\n".join([*self._declarations, header, *self._stack, *self._lines, "ret void\n}\n"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit(self, kind: str, instruction: str) -> Value:
        self._lines.append(f"{(name := self._name())} = {instruction}")
        return Value(kind, name)

    def integer(self, instruction: str) -> Int:
        return Int(self, self.emit("i64", instruction).name)

    def call(self, kind: str, intrinsic: str, *arguments: Value, flags: str = "") -> Value:
        self._declarations[
            f"declare {kind} @llvm.{intrinsic}({', '.join(argument.type for argument in arguments)})"
        ] = None
        call = f"call {flags} {kind} @llvm.{intrinsic}({', '.join(map(str, arguments))})"
        if kind != "void":
            return self.emit(kind, call)
        self.do(call)
        return Value(kind, "")

    def hidden(self, index: Index) -> Int:
        """The same number, which LLVM cannot follow from trip to trip. It spends two fifths of its time on that."""
        return Int(self, self.call("i64", "expect.i64", Value("i64", str(index)), Value("i64", "0")).name)

    def forget_memory(self) -> None:
        """What is loaded after this is loaded anew."""
        self.do('call void asm sideeffect "", "~{memory}"()')

    def buffer(self, number: int) -> Value:
        slot = self.emit("ptr", f"getelementptr ptr, ptr %buffers, i64 {number}")
        return self.emit("ptr", f"load ptr, {slot}")._replace(narrow=self._narrow.get(number, ""))

    def parameter(self, number: int) -> Int:
        """A number that the code reads when it runs. Kernels that differ only in these are compiled once."""
        slot, name = self._name(), self._name()
        self._stack.append(f"{slot} = getelementptr i64, ptr %parameters, i64 {len(self._parameters)}")
        self._stack.append(f"{name} = load i64, ptr {slot}")
        self._parameters.append(number)
        return Int(self, name)

    def table(self, numbers: np.ndarray) -> Integers:
        self._tables.append(table := np.ascontiguousarray(numbers, np.int64))
        return Integers(self, self.emit("ptr", f"inttoptr i64 {self.parameter(table.ctypes.data)} to ptr"))

    def arguments(self) -> Arguments:
        return Arguments(np.array(self._parameters, np.int64), self._tables)

    def scratch(self, kind: str, count: Index) -> Value:
        """`count` is a constant or a `parameter`."""
        self._stack.append(f"{(name := self._name())} = alloca {kind}, i64 {count}, align 64")
        return Value("ptr", name)

    def loop(
        self,
        start: Index,
        stop: Index,
        body: Callable[[Index, Values], Values],
        values: Sequence[Value] = (),
        step: int = 1,
    ) -> Values:
        """`for index in range(start, stop, step): values = body(index, values)`."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            return body(start, list(values)) if start < stop else list(values)
        return self.advance(start, stop, lambda index, carried: (index + step, body(index, carried)), values)

    def each(self, start: Index, stop: Index, body: Callable[[Index], Any], step: int = 1) -> None:
        self.loop(start, stop, lambda index, _: (body(index), [])[1], step=step)

    def advance(self, start: Index, stop: Index, body: _Trip, values: Sequence[Value]) -> Values:
        """A loop whose body gives the next index."""
        return self.branch(start < stop, lambda: self._repeat(start, "slt", stop, body, values), lambda: list(values))

    def each_bit(self, bits: Int, body: Callable[[Index, Values], Values], values: Sequence[Value]) -> Values:
        """A loop over the places of the bits that are set, lowest first."""

        def trip(rest: Index, carried: Values) -> tuple[Index, Values]:
            place = self.call("i64", "cttz.i64", Value("i64", str(rest)), Value("i1", "true"))
            return self.integer(f"and i64 {rest}, {rest - 1}"), body(Int(self, place.name), carried)

        has_any = self.emit("i1", f"icmp ne i64 {bits}, 0")
        return self.branch(has_any, lambda: self._repeat(bits, "ne", 0, trip, values), lambda: list(values))

    def _repeat(self, start: Index, test: str, stop: Index, body: _Trip, values: Sequence[Value]) -> Values:
        """At least once."""
        before, head, done = self._block, self._name(), self._name()
        self._enter(head, f"br label {head}")
        place, firsts = len(self._lines), [Value("i64", str(start)), *values]
        carried = [value._replace(name=self._name()) for value in firsts]
        self._is_innermost = True
        index, results = body(Int(self, carried[0].name), carried[1:])
        index = index if self._is_innermost and not self.hides_counters else self.hidden(index)
        self._is_innermost = False
        again = self.emit("i1", f"icmp {test} i64 {index}, {stop}")
        self._lines[place:place] = [
            f"{phi.name} = phi {phi.type} [{first.name}, {before}], [{last.name}, {self._block}]"
            for phi, first, last in zip(carried, firsts, [Value("i64", str(index)), *results], strict=True)
        ]
        self._enter(done, f"br {again}, label {head}, label {done}")
        return results

    def interleaved(self, bodies: Sequence[Callable[[], _Result]]) -> list[_Result]:
        """They take turns, op by op, so that their long chains overlap. None may branch, store or read another's."""
        lines, parts, results = self._lines, [], []
        for body in bodies:
            self._lines = []
            results.append(body())
            parts.append(self._lines)
        self._lines = lines
        lines += filter(None, itertools.chain(*itertools.zip_longest(*parts)))
        return results

    def branch(self, condition: Condition, then: Callable[[], Values], otherwise: Callable[[], Values]) -> Values:
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        labels = self._name(), self._name()
        return self._join(f"br {condition}, label {labels[0]}, label {labels[1]}", labels, (then, otherwise))

    def when(self, condition: Condition, then: Callable[[], Any]) -> None:
        self.branch(condition, lambda: (then(), [])[1], list)

    def switch(self, key: Index, cases: Mapping[int, Callable[[], Values]], otherwise: Callable[[], Values]) -> Values:
        if isinstance(key, int):
            return cases.get(key, otherwise)()
        labels = {body: self._name() for body in (*cases.values(), otherwise)}
        table = " ".join(f"i64 {number}, label {labels[body]}" for number, body in cases.items())
        return self._join(f"switch i64 {key}, label {labels[otherwise]} [{table}]", list(labels.values()), list(labels))

    def _join(self, jump: str, labels: Sequence[str], bodies: Sequence[Callable[[], Values]]) -> Values:
        done, ends = self._name(), {}
        for label, body in zip(labels, bodies, strict=True):
            self._enter(label, jump)
            values, jump = body(), f"br label {done}"
            ends[self._block] = values
        self._enter(done, jump)
        return [self._phi(dict(zip(ends, choices, strict=True))) for choices in zip(*ends.values(), strict=True)]

    def _phi(self, choices: Mapping[str, Value]) -> Value:
        first, *others = choices.values()
        if all(other == first for other in others):
            return first
        sources = ", ".join(f"[{value.name}, {block}]" for block, value in choices.items())
        return first._replace(name=self.emit(first.type, f"phi {first.type} {sources}").name)

    def _enter(self, label: str, jump: str) -> None:
        self._lines += [jump, f"{label[1:]}:"]
        self._block = label

    def _name(self) -> str:
        return f"%v{next(self._numbers)}"
