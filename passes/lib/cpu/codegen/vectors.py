"""Vectors of floats in generated code. No load or store touches an element outside those that it is given."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence

from hlopass.passes.lib.cpu.codegen.code import Code, Index, Value, least, most
from hlopass.passes.lib.cpu.machine import pair_intrinsic, register_kind

_LINE_BYTES = 64
_TYPES = {"f32": ("float", 4), "f64": ("double", 8)}


class Vectors:
    def __init__(self, code: Code, number: str, lanes: int) -> None:
        self.code, self.lanes = code, lanes
        self.scalar, self.size = _TYPES[number]
        self.type, self.mask_type = f"<{lanes} x {self.scalar}>", f"<{lanes} x i1>"
        self._suffix, self._bits_type = f"v{lanes}{number}", f"<{lanes} x i{8 * self.size}>"
        self.zero = Value(self.type, "zeroinitializer")
        self._exact: set[tuple[Value, str]] = set()

    def at(self, pointer: Value, offset: Index) -> Value:
        if offset == 0:
            return pointer
        address = f"getelementptr {'i16' if pointer.narrow else self.scalar}, {pointer}, i64 {offset}"
        return pointer._replace(name=self.code.emit("ptr", address).name)

    def load(self, pointer: Value, mask: Value | None = None) -> Value:
        """Lanes outside the mask are zero."""
        kind, suffix, size = self._stored(pointer)
        if mask is None:
            value = self.code.emit(kind, f"load {kind}, {pointer}, align {size}")
        else:
            arguments = pointer, Value("i32", str(size)), mask, Value(kind, "zeroinitializer")
            value = self.code.call(kind, f"masked.load.{suffix}.p0", *arguments)
        return self._widened(value, pointer.narrow) if pointer.narrow else value

    def store(self, value: Value, pointer: Value, mask: Value | None = None) -> None:
        _, suffix, size = self._stored(pointer)
        value = self._narrowed(value, pointer.narrow) if pointer.narrow else value
        if mask is None:
            self.code.do(f"store {value}, {pointer}, align {size}")
        else:
            self.code.call("void", f"masked.store.{suffix}.p0", value, pointer, Value("i32", str(size)), mask)

    def load_scalar(self, pointer: Value) -> Value:
        return self.code.emit(self.scalar, f"load {self.scalar}, {pointer}")

    def broadcast(self, pointer: Value) -> Value:
        if pointer.narrow:
            return self._widened(self.splat(self.code.emit("i16", f"load i16, {pointer}")), pointer.narrow)
        return self.splat(self.load_scalar(pointer))

    def bits_of(self, vector: Value) -> Value:
        return self.code.emit(self._bits_type, f"bitcast {vector} to {self._bits_type}")

    def integers(self, number: int) -> Value:
        """As wide as the floats."""
        return self._constant(f"i{8 * self.size}", [number] * self.lanes)

    def from_bits(self, bits: Value) -> Value:
        return self.code.emit(self.type, f"bitcast {bits} to {self.type}")

    def prefetch(self, pointer: Value, count: Index) -> None:
        """Asks for `count` elements to be brought into the second cache. That never faults."""
        line, arguments = _LINE_BYTES // self._stored(pointer)[2], [Value("i32", digit) for digit in "021"]
        each = min(count, 4 * line) if isinstance(count, int) else line

        def fetch(first: Index) -> None:
            for offset in range(0, each, line):
                self.code.call("void", "prefetch.p0", self.at(pointer, first + offset), *arguments)

        self.code.each(0, count, fetch, each)

    def mask(self, start: Index, stop: Index) -> Value | None:
        """The lanes in this range. None if that is known to be all."""
        if isinstance(start, int) and isinstance(stop, int):
            flags = [start <= lane < stop for lane in range(self.lanes)]
            return None if all(flags) else self._constant("i1", map(int, flags))
        bounds = []
        for bound, comparison in ((start, "sge"), (stop, "slt")):
            if bound != 0 or comparison == "slt":
                narrow = self.code.emit("i32", f"trunc i64 {least(most(bound, 0), self.lanes)} to i32")
                lanes = self._constant("i32", range(self.lanes))
                bounds.append(self.code.emit(self.mask_type, f"icmp {comparison} {lanes}, {self.splat(narrow).name}"))
        return bounds[0] if len(bounds) == 1 else self.apply("and", *bounds)

    def from_index(self, index: Index) -> Value:
        return self.splat(self.code.emit(self.scalar, f"sitofp i64 {index} to {self.scalar}"))

    def convert(self, vector: Value) -> Value:
        """From the other type of float, or from this one."""
        how = "fpext" if self.scalar == "double" else "fptrunc"
        return vector if vector.type == self.type else self.code.emit(self.type, f"{how} {vector} to {self.type}")

    def splat(self, value: Value) -> Value:
        kind = f"<{self.lanes} x {value.type}>"
        return self.shuffle([self.code.emit(kind, f"insertelement {kind} poison, {value}, i32 0")], [0] * self.lanes)

    def shuffle(self, vectors: Sequence[Value], picks: Sequence[int]) -> Value:
        """Lane `i` is element `picks[i]` of the vectors, laid end to end. Lanes past the picks are any of them."""
        lanes, picks = self.lanes, [*picks, *[picks[-1]] * (self.lanes - len(picks))]
        if len(vectors) > 2:
            first = self.shuffle(vectors[:-1], [min(pick, (len(vectors) - 1) * lanes - 1) for pick in picks])
            last = (len(vectors) - 1) * lanes
            return self.shuffle(
                [first, vectors[-1]], [i if p < last else p - last + lanes for i, p in enumerate(picks)]
            )
        kind = vectors[0].type
        return self.code.emit(kind, f"shufflevector {vectors[0]}, {vectors[-1]}, {self._constant('i32', picks)}")

    def transpose(self, rows: list[Value]) -> list[Value]:
        """Of as many vectors as there are lanes."""
        half = self.lanes // 2
        low, high = ([start + lane // 2 + lane % 2 * self.lanes for lane in range(self.lanes)] for start in (0, half))
        for _ in range(self.lanes.bit_length() - 1):
            rows = [self.shuffle(rows[row::half], picks) for row in range(half) for picks in (low, high)]
        return rows

    def strided_masks(self, step: int, count: int, start: Index, stop: Index) -> list[Value | None]:
        """For `strided` to read only the elements from `start` to `stop`."""
        first, end = start * step, (least(stop, count) - 1) * step + 1
        return [self.mask(first - offset, end - offset) for offset in range(0, (count - 1) * step + 1, self.lanes)]

    def strided(self, pointer: Value, step: int, count: int, masks: Sequence[Value | None]) -> Value:
        """`count` elements that lie `step` apart. Those that are not read, and all other lanes, are zero."""
        parts = [self.load(self.at(pointer, part * self.lanes), mask) for part, mask in enumerate(masks)]
        if step == 1:
            return parts[0]
        zero = len(parts) * self.lanes
        picks = [lane * step if lane < count else zero for lane in range(self.lanes)]
        return self.shuffle([*parts, *[self.zero] * (count < self.lanes)], picks)

    def apply(self, operation: str, first: Value, second: Value) -> Value:
        return self.code.emit(first.type, f"{operation} {first}, {second.name}")

    def intrinsic(self, name: str, *operands: Value) -> Value:
        return self.code.call(self.type, f"{name}.{self._suffix}", *operands)

    def compare(self, how: str, first: Value, second: Value) -> Value:
        return self.code.emit(self.mask_type, f"fcmp {how} {first}, {second.name}")

    def constant(self, number: float) -> Value:
        """`number` is rounded to the vectors' type."""
        form = "f" if self.size == 4 else "d"
        (rounded,) = struct.unpack(form, bits := struct.pack(form, number))
        vector = self.splat(Value(self.scalar, f"0x{struct.pack('>d', rounded).hex()}"))
        return vector if any(bits[:2]) else self.holding(vector, "bf16")

    def select(self, condition: Value, first: Value, second: Value) -> Value:
        return self.code.emit(first.type, f"select {condition}, {first}, {second}")

    def multiply_add(self, first: Value, second: Value, total: Value) -> Value:
        return self.intrinsic("fmuladd", first, second, total)

    def pinned(self, vector: Value) -> Value:
        """The same, in a register before anything after this is loaded."""
        if (kind := register_kind(8 * self.size * self.lanes)) is None:
            return vector
        return self.code.emit(self.type, f'call {self.type} asm sideeffect "", "={kind},0,~{{memory}}"({vector})')

    def rounded(self, vector: Value, narrow: str, is_of_narrow: bool = False) -> Value:
        """To the nearest number of that type, or the even one. A NaN that `is_of_narrow` operands has no low bits."""
        if not narrow or self.holds(vector, narrow):
            return vector
        if narrow == "f16":
            return self._widened(self._narrowed(vector, narrow), narrow)
        bits = self.bits_of(vector)
        is_odd = self.apply("and", self.apply("lshr", bits, self.integers(16)), self.integers(1))
        nearest = self.apply("add", self.apply("add", bits, is_odd), self.integers(0x7FFF))
        if not is_of_narrow:
            # The carry could turn a NaN into an infinity or a zero.
            nearest = self.select(self.compare("uno", vector, vector), self.integers(0x7FC00000), nearest)
        return self.holding(self.from_bits(self.apply("and", nearest, self.integers(-(1 << 16)))), narrow)

    def holding(self, vector: Value, narrow: str) -> Value:
        """Notes that it need not be rounded to that type."""
        self._exact.add((vector, narrow))
        return vector

    def holds(self, vector: Value, narrow: str) -> bool:
        return vector == self.zero or (vector, narrow) in self._exact

    def paired(self, first: Value, second: Value) -> Value:
        """Each lane has the bits of two bfloat16, to which the operands are rounded."""
        low, high = (self.bits_of(self.rounded(vector, "bf16")) for vector in (first, second))
        return self.from_bits(self.apply("or", self.apply("lshr", low, self.integers(16)), high))

    def multiply_add_pairs(self, first: Value, second: Value, total: Value) -> Value:
        """Of `paired` vectors. A stored kernel may be loaded on a CPU that lacks the instruction."""
        if intrinsic := pair_intrinsic(32 * self.lanes):
            kind = f"<{2 * self.lanes} x bfloat>"
            pairs = (self.code.emit(kind, f"bitcast {vector} to {kind}") for vector in (first, second))
            return self.code.call(self.type, intrinsic, total, *pairs)
        for how, number in (("and", -(1 << 16)), ("shl", 16)):
            one, other = (self.apply(how, self.bits_of(vector), self.integers(number)) for vector in (first, second))
            total = self.multiply_add(self.from_bits(one), self.from_bits(other), total)
        return total

    def total(self, vector: Value) -> Value:
        start = Value(self.scalar, "-0.0")
        return self.code.call(self.scalar, f"vector.reduce.fadd.{self._suffix}", start, vector, flags="reassoc")

    def totals(self, vectors: Sequence[Value]) -> Value:
        """Lane `i` is the sum of the lanes of `vectors[i]`. That takes a third of the shuffles of each `total`."""
        lanes, found = self.lanes, list(vectors)
        # Each vector holds `width` partial sums of each of some totals. A round halves that, and joins two vectors.
        for width in (lanes >> shift for shift in range(lanes.bit_length() - 1)):
            low = [start + lane for start in range(0, 2 * lanes, width) for lane in range(width // 2)]
            pairs = [[first, *found[index + 1 : index + 2], self.zero][:2] for index, first in enumerate(found)][::2]
            halves = (
                [self.shuffle(pair, [lane + shift for lane in low]) for shift in (0, width // 2)] for pair in pairs
            )
            found = [self.apply("fadd", *pair) for pair in halves]
        return found[0]

    def _stored(self, pointer: Value) -> tuple[str, str, int]:
        """The type of a vector in memory, its name in an intrinsic's, and the size of an element."""
        if pointer.narrow:
            return f"<{self.lanes} x i16>", f"v{self.lanes}i16", 2
        return self.type, self._suffix, self.size

    def _widened(self, words: Value, narrow: str) -> Value:
        if narrow == "f16":
            halves = self.code.emit(f"<{self.lanes} x half>", f"bitcast {words} to <{self.lanes} x half>")
            return self.holding(self.code.emit(self.type, f"fpext {halves} to {self.type}"), narrow)
        bits = self.code.emit(self._bits_type, f"zext {words} to {self._bits_type}")
        return self.holding(self.from_bits(self.apply("shl", bits, self.integers(16))), narrow)

    def _narrowed(self, vector: Value, narrow: str) -> Value:
        words = f"<{self.lanes} x i16>"
        if narrow == "f16":
            halves = self.code.emit(f"<{self.lanes} x half>", f"fptrunc {vector} to <{self.lanes} x half>")
            return self.code.emit(words, f"bitcast {halves} to {words}")
        high = self.apply("lshr", self.bits_of(self.rounded(vector, narrow)), self.integers(16))
        return self.code.emit(words, f"trunc {high} to {words}")

    def _constant(self, kind: str, elements: Iterable[int]) -> Value:
        return Value(f"<{self.lanes} x {kind}>", f"<{', '.join(f'{kind} {element}' for element in elements)}>")


class LoadCache:
    """Loads for one stretch of straight code, each made once. `first` and `last` are the ends of all that it reads.

    What lies between two elements of a buffer is in the buffer too, so only a load past `last` needs a mask.
    """

    def __init__(self, vectors: Vectors, pointer: Value, first: int, last: int) -> None:
        self._vectors, self._pointer, self._first, self._last = vectors, pointer, first, last
        self._loaded: dict[object, Value] = {}

    def get(self, offsets: tuple[int, ...]) -> Value:
        """The vector with these elements in its first lanes. The other lanes hold anything."""
        if offsets not in self._loaded:
            self._loaded[offsets] = self._gather(offsets)
        return self._loaded[offsets]

    def _gather(self, offsets: tuple[int, ...]) -> Value:
        vectors, start = self._vectors, offsets[0]
        if len(set(offsets)) == 1:
            return vectors.broadcast(vectors.at(self._pointer, start))
        if offsets == tuple(range(start, start + len(offsets))):
            return self._whole(start)
        # Neighbouring patterns then share their loads, unless that takes one more.
        aligned = start - (start - self._first) % vectors.lanes
        if (max(offsets) - aligned) // vectors.lanes == (max(offsets) - start) // vectors.lanes:
            start = aligned
        parts = [self._whole(offset) for offset in range(start, max(offsets) + 1, vectors.lanes)]
        return vectors.shuffle(parts, [offset - start for offset in offsets])

    def _whole(self, start: int) -> Value:
        if start not in self._loaded:
            vectors = self._vectors
            self._loaded[start] = vectors.load(
                vectors.at(self._pointer, start), vectors.mask(0, self._last + 1 - start)
            )
        return self._loaded[start]
