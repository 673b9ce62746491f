"""The kernel of a running sum and its relatives."""

from __future__ import annotations

from dataclasses import dataclass

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.codegen.code import Code, Index, Value, Values, digits
from hlopass.passes.lib.cpu.codegen.expression import combine, combine_ranks, flip_negatives, ranks_of
from hlopass.passes.lib.cpu.codegen.vectors import Vectors
from hlopass.passes.lib.cpu.kernels import lanes
from hlopass.passes.lib.cpu.runtime.description import Kernel

# The totals of this many columns are kept on the stack.
_WIDTH = 512


@dataclass(frozen=True)
class CumulativeKernel(Kernel):
    """Along the middle one of three dimensions. A sum is kept in float64, since it is added up in order."""

    reducer: str
    outer: int
    length: int
    inner: int
    is_backwards: bool

    accepts_16_bit = True

    @property
    def elements(self) -> list[int]:
        return [self.outer * self.length * self.inner] * 2

    @property
    def flops(self) -> int:
        return self.elements[0] * min(self.length, 16)

    @property
    def tasks(self) -> int:
        return lanes.task_count(2 * self.elements[0], self.outer * ceil_div(self.inner, _WIDTH))

    def generate(self, code: Code) -> None:
        count = lanes.lanes_of(self.dtype, self.bits, self.inner if self.inner > 1 else self.length)
        stored, wide = (
            Vectors(code, kind, count) for kind in (self.dtype, "f64" if self.reducer == "add" else self.dtype)
        )
        buffers, grid = list(map(code.buffer, range(2))), {"outer": self.outer, "strip": ceil_div(self.inner, _WIDTH)}

        def strip(number: Index) -> None:
            outer, strip = digits(number, grid).values()
            x, y = (stored.at(buffer, outer * self.length * self.inner + strip * _WIDTH) for buffer in buffers)
            if self.inner == 1:
                return self._along_lanes(stored, wide, x, y)

            def down(width: int) -> Values:
                self._down_columns(stored, wide, x, y, width)
                return []

            is_whole = self.inner % _WIDTH == 0 or strip < self.inner // _WIDTH
            code.branch(is_whole, lambda: down(_WIDTH), lambda: down(self.inner % _WIDTH))

        total = self.outer * grid["strip"]
        code.each(code.task * total // self.tasks, (code.task + 1) * total // self.tasks, strip)

    def _down_columns(self, stored: Vectors, wide: Vectors, x: Value, y: Value, width: int) -> None:
        code, step = stored.code, stored.lanes
        totals, whole = code.scratch(wide.scalar, _WIDTH), width - width % step
        code.each(0, width, lambda first: wide.store(lanes.identity(wide, self.reducer), wide.at(totals, first)), step)

        def row(index: Index) -> None:
            start = (self.length - 1 - index if self.is_backwards else index) * self.inner

            def advance(first: Index, mask: Value | None = None) -> None:
                value = wide.convert(stored.load(stored.at(x, start + first), mask))
                total = combine(wide, self.reducer, wide.load(place := wide.at(totals, first)), value)
                wide.store(total, place)
                stored.store(stored.convert(total), stored.at(y, start + first), mask)

            code.each(0, whole, advance, step)
            if width > whole:
                advance(whole, stored.mask(0, width - whole))

        code.each(0, self.length, row)

    def _along_lanes(self, stored: Vectors, wide: Vectors, x: Value, y: Value) -> None:
        """Within a vector, each step reaches twice as far back."""
        count, sign = stored.lanes, 1 if self.is_backwards else -1
        vectors, rest = divmod(self.length, count)
        is_extreme = self.reducer in ("maximum", "minimum")
        join = combine_ranks if is_extreme else combine

        def ranked(value: Value) -> Value:
            return ranks_of(stored, self.reducer, value) if is_extreme else value

        def advance(first: Index, carry: Values, mask: Value | None = None) -> Values:
            value = ranked(stored.load(stored.at(x, first), mask))
            for level in range(count.bit_length() - 1):
                picks = [pick if 0 <= (pick := lane + sign * 2**level) < count else count for lane in range(count)]
                value = join(stored, self.reducer, stored.shuffle([value, start], picks), value)
            value = wide.convert(value)
            totals = stored.convert(join(wide, self.reducer, carry[0], value))
            stored.store(flip_negatives(stored, totals) if is_extreme else totals, stored.at(y, first), mask)
            total = wide.shuffle([value], [0 if self.is_backwards else count - 1] * count)
            return [join(wide, self.reducer, carry[0], total)]

        def whole(index: Index, carry: Values) -> Values:
            return advance(self.length - (index + 1) * count if self.is_backwards else index * count, carry)

        start = ranked(lanes.identity(stored, self.reducer))
        carry = stored.code.loop(0, vectors, whole, [start if is_extreme else lanes.identity(wide, self.reducer)])
        # The lanes that do not exist come last, and so reach none that do.
        if rest and self.is_backwards:
            advance(rest - count, carry, stored.mask(count - rest, count))
        elif rest:
            advance(vectors * count, carry, stored.mask(0, rest))
