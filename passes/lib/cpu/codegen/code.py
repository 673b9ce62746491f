"""Write the LLVM IR of one function as text, which is ten times as quick as llvmlite's builder.

Each kernel's `generate` method is handed a `CodeBuilder`, and writes the function that runs one *task* (one piece of
the kernel's work). `machine.CompiledCode` then compiles the text.

An `Index` is either a Python integer or a `RuntimeInt`, which the generated function computes when it runs. Arithmetic
on indices folds whatever is known: `3 * 4` is 12 and emits nothing, while `code.task * 4` emits a `mul`. So one formula
serves both to plan a kernel and to generate its code.

Loops and branches take Python callbacks. A callback is called while the code is written, not when it runs, and emits
the body. As with `scf.for` and `scf.if`, it returns the values that it changes, and the builder adds the phi nodes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hlopass.dialect_utils.ir.dtypes import HALF_FLOATS


class Value(NamedTuple):
    """An LLVM value. It prints as a typed operand, such as `ptr %v3`."""

    type: str
    name: str
    """The name of a register, or the text of a constant."""
    storage_dtype: str = ""
    """`bf16` or `f16` for a pointer to such floats, and otherwise empty.

    `VectorBuilder` converts them to float32 when it loads through the pointer, and rounds to them when it stores.
    """

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@dataclass(frozen=True, eq=False)
class RuntimeInt:
    """A 64-bit integer that is known only when the generated function runs. Its operators emit instructions.

    Division by a positive constant rounds down, as in Python. If the divisor is a `RuntimeInt`, neither operand may be
    negative. `<` and `>` give an `i1` value for `CodeBuilder.branch` or `index_select`, never for a Python `if`. `==`
    emits nothing: it compares the Python objects, so `index == 0` means "is known to be zero".
    """

    code: CodeBuilder
    name: str

    def __str__(self) -> str:
        return self.name

    def __add__(self, other: Index) -> Index:
        return self if other == 0 else self._apply("add", other)

    def __sub__(self, other: Index) -> Index:
        return self if other == 0 else self._apply("sub", other)

    def __rsub__(self, other: int) -> Index:
        return self.code.emit_int(f"sub i64 {other}, {self}")

    def __neg__(self) -> Index:
        return 0 - self

    def __mul__(self, other: Index) -> Index:
        if other == 0:
            return 0
        return self if other == 1 else self._apply("mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, divisor: Index) -> Index:
        if isinstance(divisor, RuntimeInt):
            return self._apply("udiv", divisor)
        is_power_of_two = divisor & (divisor - 1) == 0
        if is_power_of_two:
            return self if divisor == 1 else self._apply("ashr", divisor.bit_length() - 1)
        # For a negative x, x // d == ~(~x // d), and ~x is not negative: -7 // 3 == ~(6 // 3) == -3. An xor with the
        # sign complements only negative numbers.
        sign = self._apply("ashr", 63)
        return self._apply("xor", sign)._apply("udiv", divisor)._apply("xor", sign)

    def __rfloordiv__(self, dividend: int) -> Index:
        return self.code.emit_int(f"udiv i64 {dividend}, {self}")

    def __mod__(self, divisor: Index) -> Index:
        return 0 if divisor == 1 else self - self // divisor * divisor

    def __rmod__(self, dividend: int) -> Index:
        return dividend - dividend // self * self

    def __and__(self, other: Index) -> Index:
        return self._apply("and", other)

    def bit_count(self) -> RuntimeInt:
        """Return the number of bits that are set."""
        return RuntimeInt(self.code, self.code.call("i64", "ctpop.i64", Value("i64", self.name)).name)

    def __lt__(self, other: Index) -> Value:
        return self.code.emit("i1", f"icmp slt i64 {self}, {other}")

    def __gt__(self, other: Index) -> Value:
        return self.code.emit("i1", f"icmp sgt i64 {self}, {other}")

    def _apply(self, opcode: str, other: Index) -> RuntimeInt:
        """Emit a binary instruction, with no folding."""
        return self.code.emit_int(f"{opcode} i64 {self}, {other}")


Index = int | RuntimeInt
# A bool if the condition is known while the code is written, and otherwise an `i1` value.
Condition = bool | Value
Values = list[Value]
_Result = TypeVar("_Result")
# The body of a loop. It maps the index and the carried values to those of the next trip.
_Trip = Callable[[Index, Values], tuple[Index, Values]]


@dataclass(frozen=True)
class IntArray:
    """An array of 64-bit integers in the generated function's memory. Indexing it emits a load or a store."""

    code: CodeBuilder
    start: Value

    def __getitem__(self, index: Index) -> RuntimeInt:
        return self.code.emit_int(f"load i64, {self.at(index)}")

    def __setitem__(self, index: Index, value: Index) -> None:
        self.code.emit_void(f"store i64 {value}, {self.at(index)}")

    def at(self, index: Index) -> Value:
        """Return a pointer to one element."""
        return self.code.emit("ptr", f"getelementptr i64, {self.start}, i64 {index}")


class TaskParameters(NamedTuple):
    """The memory that a task's `parameters` argument points to. It must stay alive for as long as the code may run."""

    values: np.ndarray
    """The value of each `CodeBuilder.parameter`, in order."""
    tables: list[np.ndarray]
    """The arrays of `CodeBuilder.table`, whose addresses are among the values."""
    subroutines: list[LinkedCode]
    """The functions that the task calls. `link` puts their addresses among the values."""

    @property
    def texts(self) -> list[str]:
        """The LLVM IR of each subroutine."""
        return [subroutine.text for subroutine in self.subroutines]

    def link(self, addresses: Sequence[int]) -> int:
        """Take the address of the function `task` in each of `texts`, and return the pointer to pass to the task."""
        for subroutine, address in zip(self.subroutines, addresses, strict=True):
            self.values[subroutine.slot : subroutine.slot + 2] = address, subroutine.parameters.link([])
        return self.values.ctypes.data


class LinkedCode(NamedTuple):
    """A subroutine of a task. It is compiled on its own, so that either can be shared without the other."""

    slot: int
    """The index of the caller's parameter that holds its address. The next one points to its own parameters."""
    text: str
    parameters: TaskParameters


def index_ceil_div(dividend: Index, divisor: Index) -> Index:
    """Return the quotient of two indices, rounded up."""
    return (dividend + (divisor - 1)) // divisor


def index_min(first: Index, second: Index) -> Index:
    """Return the smaller of two indices."""
    return index_select(first < second, first, second)


def index_max(first: Index, second: Index) -> Index:
    """Return the larger of two indices."""
    return index_select(first < second, second, first)


def index_select(condition: Condition, if_true: Index, if_false: Index) -> Index:
    """Return `if_true` where the condition holds, and otherwise `if_false`.

    Unless the condition is a bool or the two are equal, one of them must be a `RuntimeInt`, which supplies the builder.
    """
    if isinstance(condition, bool):
        return if_true if condition else if_false
    if isinstance(if_true, int) and if_true == if_false:
        return if_true
    code = next(index.code for index in (if_true, if_false) if isinstance(index, RuntimeInt))
    return code.emit_int(f"select {condition}, i64 {if_true}, i64 {if_false}")


def delinearize(flat: Index, sizes: Mapping[str, Index]) -> dict[str, Index]:
    """Split a flat index into one index for each axis of a row-major grid. `sizes` lists the outermost axis first.

    For example, `delinearize(7, {"row": 4, "column": 3})` is `{"row": 2, "column": 1}`. `flat` must not be negative.
    """
    indices: dict[str, Index] = dict.fromkeys(sizes, 0)
    # An axis that is known to have size 1 needs no division.
    axes = [axis for axis, size in sizes.items() if isinstance(size, RuntimeInt) or size > 1]
    # Peel the axes off from the innermost. The outermost needs no division either, as it takes what is left.
    for axis in reversed(axes[1:]):
        # A bare `udiv` saves the instructions that `//` spends on negative numbers.
        quotient = flat // sizes[axis] if isinstance(flat, int) else flat._apply("udiv", sizes[axis])
        indices[axis] = flat - quotient * sizes[axis]
        flat = quotient
    if axes:
        indices[axes[0]] = flat
    return indices


class CodeBuilder:
    """Builds the function `void @task(i64 task, ptr buffers, ptr parameters)`. `str()` gives its text.

    `task` is the index of the task to run, `buffers` points to the addresses of the operands and then the results, and
    `parameters` points to a `TaskParameters`. A subroutine has other integers in place of `task`.
    """

    def __init__(self, dtypes: Sequence[str] = (), arguments: Sequence[str] = ("task",)) -> None:
        """`dtypes` has the dtype of each buffer. It may be left out if no buffer holds 16-bit floats.

        `arguments` names the integers that the function takes.
        """
        self.dtypes = dtypes
        self._argument_names = arguments
        self._subroutines: list[LinkedCode] = []
        self._storage_dtypes = {index: dtype for index, dtype in enumerate(dtypes) if dtype in HALF_FLOATS}
        self._lines: list[str] = []
        # Allocations and loads of parameters, which go before everything else.
        self._prologue: list[str] = []
        # The intrinsics in use, as an ordered set.
        self._declarations: dict[str, None] = {}
        self._name_counter = itertools.count()
        self._current_block = "%start"
        # True from the start of a loop's body until any loop ends, so a loop can tell if it contains another.
        self._is_innermost = False
        self._parameters: list[int] = []
        self._tables: list[np.ndarray] = []
        self.task = RuntimeInt(self, "%task")
        """The index of the task that is running."""
        self.has_opaque_counters = False
        """Whether the counters of innermost loops are `opaque` too, as those of outer loops always are.

        LLVM then cannot turn indexing into pointer increments, so such loops should advance their own pointers.
        """

    def __str__(self) -> str:
        integers = "".join(f"i64 %{name}, " for name in self._argument_names)
        return self.function(f"task({integers}ptr %buffers, ptr %parameters)")

    def function(self, signature: str) -> str:
        """Return the text of the function under another signature, such as `name(ptr %argument)`."""
        # Stack probes touch each page of a large `alloca` in turn, so that it cannot jump over the stack's guard page.
        header = f'define void @{signature} nounwind "probe-stack"="inline-asm" {{\nstart:'
        return "\n".join([*self._declarations, header, *self._prologue, *self._lines, "ret void\n}\n"])

    def emit_void(self, instruction: str) -> None:
        """Emit an instruction that has no result."""
        self._lines.append(instruction)

    def emit(self, llvm_type: str, instruction: str) -> Value:
        """Emit an instruction, and return its result."""
        name = self._new_name()
        self._lines.append(f"{name} = {instruction}")
        return Value(llvm_type, name)

    def emit_int(self, instruction: str) -> RuntimeInt:
        """Emit an instruction whose result is an `i64`, and return that as an index."""
        return RuntimeInt(self, self.emit("i64", instruction).name)

    def call(self, llvm_type: str, intrinsic: str, *arguments: Value, flags: str = "") -> Value:
        """Declare and call `llvm.<intrinsic>`, which returns `llvm_type`. `flags` are fast-math flags."""
        argument_types = ", ".join(argument.type for argument in arguments)
        self._declarations[f"declare {llvm_type} @llvm.{intrinsic}({argument_types})"] = None
        call = f"call {flags} {llvm_type} @llvm.{intrinsic}({', '.join(map(str, arguments))})"
        if llvm_type != "void":
            return self.emit(llvm_type, call)
        self.emit_void(call)
        return Value(llvm_type, "")

    def opaque(self, index: Index) -> RuntimeInt:
        """Return the same index, passed through `llvm.expect` so that LLVM's analyses cannot see where it came from.

        LLVM otherwise spends two fifths of its compile time on following indices from one trip of a loop to the next.
        """
        return RuntimeInt(self, self.call("i64", "expect.i64", Value("i64", str(index)), Value("i64", "0")).name)

    def compiler_barrier(self) -> None:
        """Keep LLVM from reusing an earlier load in place of a later one. This costs no instruction."""
        self.emit_void('call void asm sideeffect "", "~{memory}"()')

    def buffer(self, index: Index) -> Value:
        """Return a pointer to one of the kernel's buffers. The operands come first, and then the results.

        If the index is known only at run time, the buffer is taken to hold no 16-bit floats.
        """
        storage_dtype = self._storage_dtypes.get(index, "") if isinstance(index, int) else ""
        return self.emit("ptr", f"load ptr, {self._buffers_from(index)}")._replace(storage_dtype=storage_dtype)

    def _buffers_from(self, index: Index) -> Value:
        """Return a pointer to the address of one buffer, which the addresses of the later ones follow."""
        return self.emit("ptr", f"getelementptr ptr, ptr %buffers, i64 {index}")

    def address_of(self, pointer: Value) -> RuntimeInt:
        """Return a pointer as an integer, which an `IntArray` can hold and a subroutine can take."""
        return self.emit_int(f"ptrtoint {pointer} to i64")

    def pointer_at(self, address: Index) -> Value:
        """Return the pointer for an integer address."""
        return self.emit("ptr", f"inttoptr i64 {address} to ptr")

    def subroutine(self, callee: CodeBuilder | None, first_buffer: int) -> Callable[[Sequence[Index]], None]:
        """Return a function that emits a call of the finished `callee`, given the integers that it takes.

        The callee numbers the buffers from `first_buffer` on. This function's text does not depend on the callee, nor
        on whether there is one. If there is none, the calls must never run.
        """
        if callee is not None:
            self._subroutines.append(LinkedCode(len(self._parameters), str(callee), callee.arguments()))
        address = self.parameter(0)
        parameters = self.parameter(0)
        first = self.parameter(first_buffer)

        def emit_call(integers: Sequence[Index]) -> None:
            listed = "".join(f"i64 {integer}, " for integer in integers)
            pointers = f"{self._buffers_from(first)}, {self.pointer_at(parameters)}"
            self.emit_void(f"call void {self.pointer_at(address).name}({listed}{pointers})")

        return emit_call

    def parameter(self, value: int) -> RuntimeInt:
        """Return `value` as an integer that the code reads when it runs, so that it does not appear in the text.

        Kernels that differ only in their parameters have the same text, and so are compiled once.
        """
        slot = self._new_name()
        name = self._new_name()
        self._prologue.append(f"{slot} = getelementptr i64, ptr %parameters, i64 {len(self._parameters)}")
        self._prologue.append(f"{name} = load i64, ptr {slot}")
        self._parameters.append(value)
        return RuntimeInt(self, name)

    def table(self, values: np.ndarray) -> IntArray:
        """Return an array of integers, flattened in row-major order, whose address the code gets as a `parameter`."""
        table = np.ascontiguousarray(values, np.int64)
        self._tables.append(table)
        return IntArray(self, self.pointer_at(self.parameter(table.ctypes.data)))

    def arguments(self) -> TaskParameters:
        """Return the parameters and tables that the finished code must be run with."""
        return TaskParameters(np.array(self._parameters, np.int64), self._tables, self._subroutines)

    def alloca(self, llvm_type: str, count: Index) -> Value:
        """Reserve `count` elements on the stack, aligned to a cache line.

        The allocation goes in the function's prologue, so `count` must be a constant or a `parameter`.
        """
        name = self._new_name()
        self._prologue.append(f"{name} = alloca {llvm_type}, i64 {count}, align 64")
        return Value("ptr", name)

    def int_array(self, count: Index) -> IntArray:
        """Reserve `count` integers on the stack, as `alloca` does."""
        return IntArray(self, self.alloca("i64", count))

    def loop(
        self,
        start: Index,
        stop: Index,
        body: Callable[[Index, Values], Values],
        values: Sequence[Value] = (),
        step: int = 1,
    ) -> Values:
        """Emit `for index in range(start, stop, step): values = body(index, values)`, and return the last values.

        If the loop is known to have one trip, only its body is emitted. If it is known to have none, nothing is.
        """
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            return body(start, list(values)) if start < stop else list(values)
        return self.while_below(start, stop, lambda index, carried: (index + step, body(index, carried)), values)

    def for_each(self, start: Index, stop: Index, body: Callable[[Index], Any], step: int = 1) -> None:
        """Emit `for index in range(start, stop, step): body(index)`, a loop that carries no values."""

        def trip(index: Index, _: Values) -> Values:
            body(index)
            return []

        self.loop(start, stop, trip, step=step)

    def while_below(self, start: Index, stop: Index, body: _Trip, values: Sequence[Value]) -> Values:
        """Emit `index = start; while index < stop: index, values = body(index, values)`, and return the last values."""
        return self.branch(start < stop, lambda: self._do_while(start, "slt", stop, body, values), lambda: list(values))

    def loop_over_set_bits(
        self, bits: RuntimeInt, body: Callable[[Index, Values], Values], values: Sequence[Value]
    ) -> Values:
        """Emit a loop over the positions of the set bits, lowest first. For `0b10110`, the body gets 1, 2 and 4."""

        def trip(remaining: Index, carried: Values) -> tuple[Index, Values]:
            # The loop's index is the bits that remain. The flag of `cttz` promises LLVM that they are not all zero.
            position = self.call("i64", "cttz.i64", Value("i64", str(remaining)), Value("i1", "true"))
            without_lowest = self.emit_int(f"and i64 {remaining}, {remaining - 1}")
            return without_lowest, body(RuntimeInt(self, position.name), carried)

        has_any = self.emit("i1", f"icmp ne i64 {bits}, 0")
        return self.branch(has_any, lambda: self._do_while(bits, "ne", 0, trip, values), lambda: list(values))

    def _do_while(self, start: Index, predicate: str, stop: Index, body: _Trip, values: Sequence[Value]) -> Values:
        """Emit a loop that runs once, and then again while `icmp <predicate> index, stop` holds."""
        preheader = self._current_block
        header = self._new_name()
        exit_block = self._new_name()
        self._start_block(header, f"br label {header}")
        phi_line = len(self._lines)
        initial = [Value("i64", str(start)), *values]
        phis = [value._replace(name=self._new_name()) for value in initial]

        self._is_innermost = True
        index, results = body(RuntimeInt(self, phis[0].name), phis[1:])
        if self.has_opaque_counters or not self._is_innermost:
            index = self.opaque(index)
        self._is_innermost = False
        again = self.emit("i1", f"icmp {predicate} i64 {index}, {stop}")

        # The phi nodes open the header, but their second inputs are known only now.
        self._lines[phi_line:phi_line] = [
            f"{phi.name} = phi {phi.type} [{first.name}, {preheader}], [{last.name}, {self._current_block}]"
            for phi, first, last in zip(phis, initial, [Value("i64", str(index)), *results], strict=True)
        ]
        self._start_block(exit_block, f"br {again}, label {header}, label {exit_block}")
        return results

    def interleaved(self, bodies: Sequence[Callable[[], _Result]]) -> list[_Result]:
        """Emit the instructions of several bodies in turns, and return what each body returns.

        The CPU can then overlap their long dependency chains. No body may branch, store, or use another's values.
        """
        outer_lines = self._lines
        lines_of_bodies = []
        results = []
        for body in bodies:
            self._lines = []
            results.append(body())
            lines_of_bodies.append(self._lines)
        self._lines = outer_lines
        for turn in itertools.zip_longest(*lines_of_bodies):
            self._lines.extend(line for line in turn if line)
        return results

    def branch(self, condition: Condition, then: Callable[[], Values], otherwise: Callable[[], Values]) -> Values:
        """Emit an if-else, and return the values of the side that runs. For a bool, only that side is emitted."""
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        labels = self._new_name(), self._new_name()
        return self._emit_cases(f"br {condition}, label {labels[0]}, label {labels[1]}", labels, (then, otherwise))

    def if_else(self, condition: Condition, then: Callable[[], Any], otherwise: Callable[[], Any]) -> None:
        """Emit an if-else that yields no values. Whatever the callbacks return is ignored."""

        def emit_side(side: Callable[[], Any]) -> Values:
            side()
            return []

        self.branch(condition, lambda: emit_side(then), lambda: emit_side(otherwise))

    def when(self, condition: Condition, then: Callable[[], Any]) -> None:
        """Emit an `if` that has no else, and yields no values."""
        self.if_else(condition, then, lambda: None)

    def switch(self, key: Index, cases: Mapping[int, Callable[[], Values]], otherwise: Callable[[], Values]) -> Values:
        """Emit a switch, and return the values of the case that runs. Keys with the same callback share its code."""
        if isinstance(key, int):
            return cases.get(key, otherwise)()
        labels = {body: self._new_name() for body in (*cases.values(), otherwise)}
        table = " ".join(f"i64 {case}, label {labels[body]}" for case, body in cases.items())
        terminator = f"switch i64 {key}, label {labels[otherwise]} [{table}]"
        return self._emit_cases(terminator, list(labels.values()), list(labels))

    def _emit_cases(self, terminator: str, labels: Sequence[str], bodies: Sequence[Callable[[], Values]]) -> Values:
        """End the current block with `terminator`, emit each body under its label, and merge the bodies' values."""
        merge_block = self._new_name()
        values_by_block = {}
        for label, body in zip(labels, bodies, strict=True):
            self._start_block(label, terminator)
            values = body()
            # A body that branches ends in another block than `label`, and the phi nodes must name that one.
            values_by_block[self._current_block] = values
            terminator = f"br label {merge_block}"
        self._start_block(merge_block, terminator)
        alternatives = zip(*values_by_block.values(), strict=True)
        return [self._phi(dict(zip(values_by_block, incoming, strict=True))) for incoming in alternatives]

    def _phi(self, incoming: Mapping[str, Value]) -> Value:
        """Merge the value that each predecessor block gives. If all give the same, no phi node is needed."""
        first, *others = incoming.values()
        if all(other == first for other in others):
            return first
        sources = ", ".join(f"[{value.name}, {block}]" for block, value in incoming.items())
        return first._replace(name=self.emit(first.type, f"phi {first.type} {sources}").name)

    def _start_block(self, label: str, terminator: str) -> None:
        """End the current basic block with `terminator`, and open the one named `label`."""
        self._lines += [terminator, f"{label.removeprefix('%')}:"]
        self._current_block = label

    def _new_name(self) -> str:
        """Return an unused name for a value or a block."""
        return f"%v{next(self._name_counter)}"
