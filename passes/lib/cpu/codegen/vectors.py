"""Emit operations on SIMD vectors of floats. Every kernel does its arithmetic and its memory accesses through these.

No load or store touches an element outside the lanes that its mask selects, so a kernel can run right up to the end of
a buffer. Offsets and counts are in elements, never in bytes.

16-bit floats exist only in memory. A pointer's `storage_dtype` says that it points to them: a load then converts them
to float32, and a store rounds to them.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Index, Value, index_max, index_min
from hlopass.passes.lib.cpu.machine import pair_intrinsic, register_constraint

_CACHE_LINE_BYTES = 64
# The name in LLVM, and the size in bytes, of each dtype that kernels compute in.
_SCALAR_TYPES = {"f32": ("float", 4), "f64": ("double", 8)}
# The arguments of `llvm.prefetch` after the address: for reading, into the L2 cache, as data.
_PREFETCH_ARGUMENTS = Value("i32", "0"), Value("i32", "2"), Value("i32", "1")
# A bfloat16 is the high half of a float32. This mask selects that half.
_BF16_MASK = -(1 << 16)
_QUIET_NAN_BITS = 0x7FC00000


class _MemoryType(NamedTuple):
    """How a vector is stored behind some pointer."""

    llvm_type: str
    suffix: str
    """The type as it appears in the name of an intrinsic, such as `v8f32`."""
    element_bytes: int


class VectorBuilder:
    """Emits instructions into `code` on vectors of `lanes` floats of one dtype, `f32` or `f64`.

    Wherever a method takes a mask, None means all lanes.
    """

    def __init__(self, code: CodeBuilder, dtype: str, lanes: int, parts: int = 1) -> None:
        """If a vector is wider than a register, `parts` may say into how many LLVM splits it. That is a power of 2."""
        self.code = code
        self._parts = parts
        self.lanes = lanes
        self.scalar, self.element_bytes = _SCALAR_TYPES[dtype]
        self.type = f"<{lanes} x {self.scalar}>"
        self.mask_type = f"<{lanes} x i1>"
        self.zero = Value(self.type, "zeroinitializer")
        self._suffix = f"v{lanes}{dtype}"
        self._bits_type = f"<{lanes} x i{8 * self.element_bytes}>"
        # Pairs of a vector and a 16-bit dtype that represents it exactly, so that rounding it can be skipped.
        self._exact: set[tuple[Value, str]] = set()

    def at(self, pointer: Value, offset: Index) -> Value:
        """Return the pointer that is `offset` elements after `pointer`."""
        if offset == 0:
            return pointer
        address = f"getelementptr {'i16' if pointer.storage_dtype else self.scalar}, {pointer}, i64 {offset}"
        return pointer._replace(name=self.code.emit("ptr", address).name)

    def load(self, pointer: Value, mask: Value | None = None) -> Value:
        """Load a vector of consecutive elements. The lanes outside the mask are zero."""
        llvm_type, suffix, alignment = self._memory_type(pointer)
        if mask is None:
            value = self.code.emit(llvm_type, f"load {llvm_type}, {pointer}, align {alignment}")
        else:
            arguments = pointer, Value("i32", str(alignment)), mask, Value(llvm_type, "zeroinitializer")
            value = self.code.call(llvm_type, f"masked.load.{suffix}.p0", *arguments)
        return self._from_16_bit(value, pointer.storage_dtype) if pointer.storage_dtype else value

    def store(self, value: Value, pointer: Value, mask: Value | None = None) -> None:
        """Store the masked lanes of a vector to consecutive elements.

        With no mask, `value` may also be a scalar, unless the pointer is to 16-bit floats.
        """
        _, suffix, alignment = self._memory_type(pointer)
        if pointer.storage_dtype:
            value = self._to_16_bit(value, pointer.storage_dtype)
        if mask is None:
            self.code.emit_void(f"store {value}, {pointer}, align {alignment}")
        else:
            self.code.call("void", f"masked.store.{suffix}.p0", value, pointer, Value("i32", str(alignment)), mask)

    def load_scalar(self, pointer: Value) -> Value:
        """Load one element, which must not be a 16-bit float."""
        return self.code.emit(self.scalar, f"load {self.scalar}, {pointer}")

    def broadcast(self, pointer: Value) -> Value:
        """Load one element into every lane."""
        if pointer.storage_dtype:
            bits = self.code.emit("i16", f"load i16, {pointer}")
            return self._from_16_bit(self.splat(bits), pointer.storage_dtype)
        return self.splat(self.load_scalar(pointer))

    def bits_of(self, vector: Value) -> Value:
        """Reinterpret a vector of floats as integers of the same width."""
        return self.code.emit(self._bits_type, f"bitcast {vector} to {self._bits_type}")

    def int_constant(self, value: int) -> Value:
        """Return a vector with `value` in every lane, as integers of the same width as the floats."""
        return self._literal(f"i{8 * self.element_bytes}", [value] * self.lanes)

    def from_bits(self, bits: Value) -> Value:
        """Reinterpret a vector of integers as floats. This is the inverse of `bits_of`."""
        return self.code.emit(self.type, f"bitcast {bits} to {self.type}")

    def prefetch(self, pointer: Value, count: Index) -> None:
        """Prefetch `count` elements into the L2 cache. A prefetch never faults, so they may be outside any buffer."""
        per_line = _CACHE_LINE_BYTES // self._memory_type(pointer).element_bytes
        # If the count is known, each trip takes up to four cache lines.
        per_trip = min(count, 4 * per_line) if isinstance(count, int) else per_line

        def prefetch_lines(first: Index) -> None:
            for offset in range(0, per_trip, per_line):
                self.code.call("void", "prefetch.p0", self.at(pointer, first + offset), *_PREFETCH_ARGUMENTS)

        self.code.for_each(0, count, prefetch_lines, per_trip)

    def prefetch_line(self, pointer: Value) -> None:
        """Prefetch the one cache line at `pointer` into the L2 cache."""
        self.prefetch(pointer, 1)

    def mask(self, start: Index, stop: Index) -> Value | None:
        """Return the mask of the lanes in `range(start, stop)`, or None if that is known to be all of them.

        The bounds may be outside the vector: with 4 lanes, `mask(-1, 3)` selects lanes 0 to 2.
        """
        if isinstance(start, int) and isinstance(stop, int):
            flags = [start <= lane < stop for lane in range(self.lanes)]
            return None if all(flags) else self._literal("i1", map(int, flags))

        def compare_lanes(predicate: str, bound: Index) -> Value:
            clamped = self.code.emit("i32", f"trunc i64 {index_min(index_max(bound, 0), self.lanes)} to i32")
            lane_indices = self._literal("i32", range(self.lanes))
            return self.code.emit(self.mask_type, f"icmp {predicate} {lane_indices}, {self.splat(clamped).name}")

        if start == 0:
            return compare_lanes("slt", stop)
        return self.apply("and", compare_lanes("sge", start), compare_lanes("slt", stop))

    def from_index(self, index: Index) -> Value:
        """Convert an index to a float, in every lane."""
        return self.splat(self.code.emit(self.scalar, f"sitofp i64 {index} to {self.scalar}"))

    def convert(self, vector: Value) -> Value:
        """Convert a vector of float32 or float64 to this builder's dtype, unless it already has that."""
        if vector.type == self.type:
            return vector
        opcode = "fpext" if self.scalar == "double" else "fptrunc"
        return self.code.emit(self.type, f"{opcode} {vector} to {self.type}")

    def splat(self, value: Value) -> Value:
        """Return a vector that has a scalar of any type in every lane."""
        llvm_type = f"<{self.lanes} x {value.type}>"
        in_lane_zero = self.code.emit(llvm_type, f"insertelement {llvm_type} poison, {value}, i32 0")
        return self.shuffle([in_lane_zero], [0] * self.lanes)

    def shuffle(self, vectors: Sequence[Value], picks: Sequence[int]) -> Value:
        """Return the vector whose lane `i` is element `picks[i]` of the concatenated `vectors`.

        If there are fewer picks than lanes, the last pick is repeated.
        """
        picks = [*picks, *[picks[-1]] * (self.lanes - len(picks))]
        if len(vectors) > 2:
            # LLVM shuffles two vectors at a time. Gather from all but the last, and then blend the last one in.
            last_start = (len(vectors) - 1) * self.lanes
            gathered = self.shuffle(vectors[:-1], [min(pick, last_start - 1) for pick in picks])
            blend = [lane if pick < last_start else pick - last_start + self.lanes for lane, pick in enumerate(picks)]
            return self.shuffle([gathered, vectors[-1]], blend)
        instruction = f"shufflevector {vectors[0]}, {vectors[-1]}, {self._literal('i32', picks)}"
        return self.code.emit(vectors[0].type, instruction)

    def transpose(self, rows: list[Value]) -> list[Value]:
        """Transpose a square matrix of `lanes` vectors, in log2(lanes) rounds that shuffle pairs of rows.

        The first rounds transpose each block of 4 by 4, and the others exchange whole blocks. On x86 each of those
        shuffles is one instruction, while interleaving across 128 bits takes two.
        """
        lanes = self.lanes
        rows = list(rows)
        block = min(lanes, 4)
        half = block // 2
        # With 4 lanes these are [0, 4, 1, 5] and [2, 6, 3, 7].
        low_halves = [lane - lane % block + lane % block // 2 + lane % 2 * lanes for lane in range(lanes)]
        high_halves = [half + pick for pick in low_halves]
        for _ in range(block.bit_length() - 1):
            pairs = [(rows[row], rows[row + half]) for row in range(lanes) if row % block < half]
            rows = [self.shuffle(pair, picks) for pair in pairs for picks in (low_halves, high_halves)]
        while block < lanes:
            first_blocks = [lanes + lane - block if lane & block else lane for lane in range(lanes)]
            second_blocks = [pick + block for pick in first_blocks]
            for row in (row for row in range(lanes) if not row & block):
                pair = rows[row], rows[row + block]
                rows[row] = self.shuffle(pair, first_blocks)
                rows[row + block] = self.shuffle(pair, second_blocks)
            block *= 2
        return rows

    def strided_masks(self, step: int, count: int, start: Index, stop: Index) -> list[Value | None]:
        """Return the masks with which `load_strided` fills only the lanes in `range(start, stop)`, out of `count`.

        There is one mask for each consecutive vector that it loads. Together they select everything from the first
        wanted element to the last, with the gaps. With 4 lanes and a step of 2, `range(1, 4)` wants the elements 2, 4
        and 6, so the masks select elements 2 and 3 of the first vector, and 0 to 2 of the second.
        """
        first = start * step
        end = (index_min(stop, count) - 1) * step + 1
        return [self.mask(first - offset, end - offset) for offset in range(0, (count - 1) * step + 1, self.lanes)]

    def load_strided(self, pointer: Value, step: int, count: int, masks: Sequence[Value | None]) -> Value:
        """Load `count` elements that are `step` apart. `masks` come from `strided_masks`.

        The lanes that the masks leave out are zero, and so are those from `count` on.
        """
        parts = [self.load(self.at(pointer, part * self.lanes), mask) for part, mask in enumerate(masks)]
        if step == 1:
            return parts[0]
        picks = [lane * step for lane in range(count)]
        if count < self.lanes:
            # Pick a zero from one more vector. `shuffle` repeats this last pick in all the remaining lanes.
            picks.append(len(parts) * self.lanes)
            parts.append(self.zero)
        return self.shuffle(parts, picks)

    def apply(self, opcode: str, first: Value, second: Value) -> Value:
        """Emit a binary instruction, such as `fadd` or `and`, on two values of one type."""
        return self.code.emit(first.type, f"{opcode} {first}, {second.name}")

    def intrinsic(self, name: str, *operands: Value) -> Value:
        """Call an elementwise LLVM intrinsic, such as `fabs`."""
        return self.code.call(self.type, f"{name}.{self._suffix}", *operands)

    def compare(self, predicate: str, first: Value, second: Value) -> Value:
        """Return the mask of the lanes in which an `fcmp` predicate, such as `olt`, holds."""
        return self.code.emit(self.mask_type, f"fcmp {predicate} {first}, {second.name}")

    def constant(self, value: float) -> Value:
        """Return a vector with `value`, rounded to this builder's dtype, in every lane."""
        struct_format = "f" if self.element_bytes == 4 else "d"
        packed = struct.pack(struct_format, value)
        (rounded,) = struct.unpack(struct_format, packed)
        # LLVM takes every float constant as the hexadecimal digits of a double.
        vector = self.splat(Value(self.scalar, f"0x{struct.pack('>d', rounded).hex()}"))
        # A float32 is exactly a bfloat16 if its low two bytes, which come first in memory, are zero. The mark means
        # nothing for a float64, since `rounded` is only for float32.
        has_low_bits = any(packed[:2])
        return vector if has_low_bits else self.mark_exact(vector, "bf16")

    def select(self, condition: Value, first: Value, second: Value) -> Value:
        """Return `first` where the condition holds, and otherwise `second`. The condition is a mask or one `i1`."""
        return self.code.emit(first.type, f"select {condition}, {first}, {second}")

    def multiply_add(self, first: Value, second: Value, total: Value) -> Value:
        """Return `first * second + total`, as one fused instruction if the CPU has it."""
        return self.intrinsic("fmuladd", first, second, total)

    def pin_to_register(self, vector: Value) -> Value:
        """Return the same vector, and make LLVM compute it into a register before any later load.

        In an unrolled loop, LLVM would otherwise do the later loads early, run out of registers, and spill. This does
        nothing if the vector is wider than this CPU's registers.
        """
        constraint = register_constraint(8 * self.element_bytes * self.lanes)
        if constraint is None:
            return vector
        # The result is tied to the operand's register (`0`), and no load may move across the clobber of `memory`.
        empty_assembly = f'call {self.type} asm sideeffect "", "={constraint},0,~{{memory}}"({vector})'
        return self.code.emit(self.type, empty_assembly)

    def in_step(self, vector: Value) -> Value:
        """Return the same vector, and make LLVM compute all its parts before it goes on with any of them.

        LLVM would otherwise finish a polynomial for one part after another, and the CPU could not overlap their long
        chains of multiply-adds. This makes a GELU a fifth faster.
        """
        code = self.code
        lanes = self.lanes // self._parts
        constraint = register_constraint(8 * self.element_bytes * lanes)
        if self._parts == 1 or constraint is None:
            return vector

        def pick(first: Value, second: Value, picks: range) -> Value:
            mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {each}' for each in picks)}>"
            return code.emit(f"<{len(picks)} x {self.scalar}>", f"shufflevector {first}, {second}, {mask}")

        # The shuffles only rename registers. The empty assembly takes all parts, and ties each result to its operand.
        parts = [pick(vector, vector, range(start, start + lanes)) for start in range(0, self.lanes, lanes)]
        struct_type = f"{{{', '.join(part.type for part in parts)}}}"
        constraints = ",".join([f"={constraint}"] * len(parts) + list(map(str, range(len(parts)))))
        assembly = f'call {struct_type} asm sideeffect "", "{constraints}"({", ".join(map(str, parts))})'
        tied = code.emit(struct_type, assembly)
        parts = [code.emit(part.type, f"extractvalue {tied}, {index}") for index, part in enumerate(parts)]
        while len(parts) > 1:
            lanes *= 2
            parts = [pick(low, high, range(lanes)) for low, high in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def rounded(self, vector: Value, dtype: str, has_short_nans: bool = False) -> Value:
        """Round a float32 vector to `bf16` or `f16`, with ties to even, but keep it in float32.

        An empty `dtype` means no rounding. `has_short_nans` promises that any NaN in the vector has zeros in its low 16
        bits, as it does if it was computed from bfloat16 operands. That saves the test for NaN.
        """
        if not dtype or self.is_exact(vector, dtype):
            return vector
        if dtype == "f16":
            return self._from_16_bit(self._to_16_bit(vector, dtype), dtype)
        # Add just under half of the last kept bit, or exactly half if that bit is odd, and then truncate.
        bits = self.bits_of(vector)
        is_odd = self.apply("and", self.apply("lshr", bits, self.int_constant(16)), self.int_constant(1))
        nearest = self.apply("add", self.apply("add", bits, is_odd), self.int_constant(0x7FFF))
        if not has_short_nans:
            # The carry could turn a NaN into an infinity or a zero.
            nearest = self.select(self.compare("uno", vector, vector), self.int_constant(_QUIET_NAN_BITS), nearest)
        return self.mark_exact(self.from_bits(self.apply("and", nearest, self.int_constant(_BF16_MASK))), dtype)

    def mark_exact(self, vector: Value, dtype: str) -> Value:
        """Record that a 16-bit dtype represents `vector` exactly, so that `rounded` skips it. Return the vector."""
        self._exact.add((vector, dtype))
        return vector

    def is_exact(self, vector: Value, dtype: str) -> bool:
        """Return whether a 16-bit dtype is known to represent `vector` exactly."""
        return vector == self.zero or (vector, dtype) in self._exact

    def pack_pairs(self, first: Value, second: Value) -> Value:
        """Round two vectors to bfloat16, and pack them into one: `first` in each lane's low half, `second` above it."""
        low = self.bits_of(self.rounded(first, "bf16"))
        high = self.bits_of(self.rounded(second, "bf16"))
        return self.from_bits(self.apply("or", self.apply("lshr", low, self.int_constant(16)), high))

    def multiply_add_pairs(self, first: Value, second: Value, total: Value) -> Value:
        """Add to each lane of `total` the dot product of that lane's bfloat16 pairs, as `pack_pairs` lays them out.

        The instruction is emulated if this CPU lacks it, because a stored kernel may have been planned on another CPU.
        """
        if intrinsic := pair_intrinsic(32 * self.lanes):
            pairs_type = f"<{2 * self.lanes} x bfloat>"
            pairs = [self.code.emit(pairs_type, f"bitcast {vector} to {pairs_type}") for vector in (first, second)]
            return self.code.call(self.type, intrinsic, total, *pairs)
        # A mask turns the high halves into float32, and a shift the low halves.
        for opcode, operand in (("and", _BF16_MASK), ("shl", 16)):
            left = self.apply(opcode, self.bits_of(first), self.int_constant(operand))
            right = self.apply(opcode, self.bits_of(second), self.int_constant(operand))
            total = self.multiply_add(self.from_bits(left), self.from_bits(right), total)
        return total

    def sum_lanes(self, vector: Value) -> Value:
        """Return the sum of a vector's lanes as a scalar. LLVM chooses the order of the additions."""
        start = Value(self.scalar, "-0.0")
        return self.code.call(self.scalar, f"vector.reduce.fadd.{self._suffix}", start, vector, flags="reassoc")

    def sum_lanes_of_each(self, vectors: Sequence[Value]) -> Value:
        """Return the vector whose lane `i` is the sum of the lanes of `vectors[i]`, for at most `lanes` vectors.

        This takes a third of the shuffles that a `sum_lanes` of each would. Every round merges the vectors two by two,
        and halves the number of partial sums that each total has. With 4 lanes:

            aaaa bbbb cccc dddd  ->  aabb ccdd  ->  abcd
        """
        remaining = list(vectors)
        partial_sums = self.lanes
        while partial_sums > 1:
            half = partial_sums // 2
            first_halves = [start + lane for start in range(0, 2 * self.lanes, partial_sums) for lane in range(half)]
            second_halves = [pick + half for pick in first_halves]
            if len(remaining) % 2:
                remaining.append(self.zero)
            remaining = [
                self.apply("fadd", self.shuffle(pair, first_halves), self.shuffle(pair, second_halves))
                for pair in zip(remaining[::2], remaining[1::2], strict=True)
            ]
            partial_sums = half
        return remaining[0]

    def _memory_type(self, pointer: Value) -> _MemoryType:
        """Return the type of a vector as it is stored behind `pointer`."""
        if pointer.storage_dtype:
            return _MemoryType(f"<{self.lanes} x i16>", f"v{self.lanes}i16", 2)
        return _MemoryType(self.type, self._suffix, self.element_bytes)

    def _from_16_bit(self, stored: Value, dtype: str) -> Value:
        """Convert a vector of `i16`, which holds the bits of `bf16` or `f16` floats, to float32."""
        if dtype == "f16":
            halves = self.code.emit(f"<{self.lanes} x half>", f"bitcast {stored} to <{self.lanes} x half>")
            return self.mark_exact(self.code.emit(self.type, f"fpext {halves} to {self.type}"), dtype)
        bits = self.code.emit(self._bits_type, f"zext {stored} to {self._bits_type}")
        return self.mark_exact(self.from_bits(self.apply("shl", bits, self.int_constant(16))), dtype)

    def _to_16_bit(self, vector: Value, dtype: str) -> Value:
        """Round a float32 vector to `bf16` or `f16`, and return the bits as a vector of `i16`."""
        stored_type = f"<{self.lanes} x i16>"
        if dtype == "f16":
            halves = self.code.emit(f"<{self.lanes} x half>", f"fptrunc {vector} to <{self.lanes} x half>")
            return self.code.emit(stored_type, f"bitcast {halves} to {stored_type}")
        high = self.apply("lshr", self.bits_of(self.rounded(vector, dtype)), self.int_constant(16))
        return self.code.emit(stored_type, f"trunc {high} to {stored_type}")

    def _literal(self, element_type: str, elements: Iterable[int]) -> Value:
        """Return a constant vector of integers. This emits no instruction."""
        text = ", ".join(f"{element_type} {element}" for element in elements)
        return Value(f"<{self.lanes} x {element_type}>", f"<{text}>")


class LoadCache:
    """Gathers vectors from constant offsets of a pointer, and emits each load and shuffle only once.

    One cache serves one piece of straight-line code. `first` and `last` are the lowest and the highest offset that this
    code needs. Everything between those two is in the buffer too, so only a load that goes past `last` needs a mask.
    """

    def __init__(self, vectors: VectorBuilder, pointer: Value, first: int, last: int) -> None:
        self._vectors = vectors
        self._pointer = pointer
        self._first = first
        self._last = last
        self._gathered: dict[tuple[int, ...], Value] = {}
        self._loaded: dict[int, Value] = {}

    def get(self, offsets: tuple[int, ...]) -> Value:
        """Return a vector with the elements at `offsets` in its first lanes. The other lanes may hold anything."""
        if offsets not in self._gathered:
            self._gathered[offsets] = self._gather(offsets)
        return self._gathered[offsets]

    def _gather(self, offsets: tuple[int, ...]) -> Value:
        """Emit a broadcast, a single load, or a shuffle of several loads. The first offset must be the lowest."""
        vectors = self._vectors
        start = offsets[0]
        if len(set(offsets)) == 1:
            return vectors.broadcast(vectors.at(self._pointer, start))
        if offsets == tuple(range(start, start + len(offsets))):
            return self._load(start)
        # Load at multiples of `lanes` from `first`, so that neighbouring gathers share their loads, unless this gather
        # would then need one load more.
        aligned = start - (start - self._first) % vectors.lanes
        if (max(offsets) - aligned) // vectors.lanes == (max(offsets) - start) // vectors.lanes:
            start = aligned
        parts = [self._load(offset) for offset in range(start, max(offsets) + 1, vectors.lanes)]
        return vectors.shuffle(parts, [offset - start for offset in offsets])

    def _load(self, start: int) -> Value:
        """Return the vector of consecutive elements from `start` on, which is zero past `last`."""
        if start not in self._loaded:
            pointer = self._vectors.at(self._pointer, start)
            self._loaded[start] = self._vectors.load(pointer, self._vectors.mask(0, self._last + 1 - start))
        return self._loaded[start]
