"""The kernel that resizes one axis: each output is a weighted sum of a few inputs side by side."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hlopass.dialect_utils.indexing.band import Band
from hlopass.passes.lib.cpu.codegen.code import Code, Index, digits, least, most
from hlopass.passes.lib.cpu.codegen.vectors import Vectors
from hlopass.passes.lib.cpu.kernels import lanes
from hlopass.passes.lib.cpu.runtime.description import Kernel


@dataclass(frozen=True)
class ResizeKernel(Kernel):
    """From (outer, size, inner) to (outer, length, inner). Its second operand has the weights of each output's taps."""

    outer: int
    size: int
    length: int
    inner: int
    taps: int
    shift: int
    """Output `j` reads from `(j * size + shift) // length` on, or as near as the input's ends allow."""

    accepts_16_bit = True

    @property
    def elements(self) -> list[int]:
        return [self.outer * self.size * self.inner, self.length * self.taps, self.outer * self.length * self.inner]

    @property
    def tasks(self) -> int:
        return lanes.task_count(self.taps * self.elements[-1], self.outer * self.length)

    def weights(self, band: Band) -> np.ndarray:
        firsts = ((band.outputs * self.size + self.shift) // self.length).clip(0, self.size - self.taps)
        weights = np.zeros((self.length, self.taps), f"float{self.dtype[1:]}")
        weights[band.outputs, band.inputs - firsts] = band.weights
        return weights

    def generate(self, code: Code) -> None:
        width = min(self.bits // int(self.dtype[1:]), 1 << self.inner.bit_length() - 1)
        vectors, (x, weights, y) = Vectors(code, self.dtype, width), map(code.buffer, range(3))

        def row(number: Index) -> None:
            outer, output = digits(number, {"outer": self.outer, "output": self.length}).values()
            first = least(most((output * self.size + self.shift) // self.length, 0), self.size - self.taps)
            source, target = vectors.at(x, (outer * self.size + first) * self.inner), vectors.at(y, number * self.inner)
            factors = [vectors.broadcast(vectors.at(weights, output * self.taps + tap)) for tap in range(self.taps)]

            def vector(at: Index) -> None:
                # The last may overlap the one before.
                at, total = least(at, self.inner - width) if self.inner % width else at, vectors.zero
                for tap, factor in enumerate(factors):
                    total = vectors.multiply_add(factor, vectors.load(vectors.at(source, at + tap * self.inner)), total)
                vectors.store(total, vectors.at(target, at))

            code.each(0, self.inner, vector, width)

        first, end = ((code.task + edge) * (self.outer * self.length) // self.tasks for edge in (0, 1))
        code.each(first, end, row)


def reach_of(band: Band) -> tuple[int, int]:
    """The fewest taps, and the shift for them."""
    size, length = band.sizes
    shift = int((band.inputs * length + length - 1 - band.outputs * size).min(initial=length))
    return min(int((band.inputs - (band.outputs * size + shift) // length).max(initial=0)) + 1, size), shift
