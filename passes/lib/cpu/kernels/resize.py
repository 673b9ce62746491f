"""The kernel that resizes one axis: each output is a weighted sum of a few neighbouring inputs.

`resize-select-form` uses it in place of a product with a constant banded matrix, which is how `jax.image.resize`
lowers. Vectors run along the axes after the resized one.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hlopass.dialect_utils.indexing.band import BandedMatrix
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Index, delinearize, index_max, index_min
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels import common
from hlopass.passes.lib.cpu.runtime.description import Kernel


@dataclass(frozen=True)
class ResizeKernel(Kernel):
    """Resizes `(outer, input_size, inner)` to `(outer, output_size, inner)`.

    The second operand has the weights, in the shape `(output_size, taps)`.
    """

    outer: int
    input_size: int
    output_size: int
    inner: int
    taps: int
    """How many consecutive inputs each output reads."""
    shift: int
    """Output `j` reads from input `(j * input_size + shift) // output_size` on, clamped so that all taps are inside.

    From 4 to 8 elements, with 2 taps and a shift of -1, the outputs start at inputs 0, 0, 0, 1, 1, 2, 2 and 2.
    """

    accepts_16_bit = True

    @property
    def elements(self) -> list[int]:
        """Return the sizes of the input, the weights and the result."""
        per_index = self.outer * self.inner
        return [self.input_size * per_index, self.output_size * self.taps, self.output_size * per_index]

    @property
    def tasks(self) -> int:
        """Return the number of tasks, each of which writes whole rows of `inner` elements."""
        rows = self.outer * self.output_size
        return common.task_count(loads=self.taps * rows * self.inner, pieces=rows)

    def weights(self, band: BandedMatrix) -> np.ndarray:
        """Return the second operand, from the non-zero entries of the banded matrix."""
        first_inputs = (band.outputs * self.input_size + self.shift) // self.output_size
        first_inputs = first_inputs.clip(0, self.input_size - self.taps)
        element_bits = int(self.dtype.removeprefix("f"))
        weights = np.zeros((self.output_size, self.taps), f"float{element_bits}")
        weights[band.outputs, band.inputs - first_inputs] = band.weights
        return weights

    def generate(self, code: CodeBuilder) -> None:
        """Emit a loop over the task's rows of the result."""
        element_bits = int(self.dtype.removeprefix("f"))
        # A vector is no longer than a row, so that no access needs a mask.
        largest_power_of_two = 1 << (self.inner.bit_length() - 1)
        lanes = min(self.bits // element_bits, largest_power_of_two)
        vectors = VectorBuilder(code, self.dtype, lanes)
        x, weights, y = map(code.buffer, range(3))

        def emit_row(row: Index) -> None:
            outer, output = delinearize(row, {"outer": self.outer, "output": self.output_size}).values()
            first_input = (output * self.input_size + self.shift) // self.output_size
            first_input = index_min(index_max(first_input, 0), self.input_size - self.taps)
            source = vectors.at(x, (outer * self.input_size + first_input) * self.inner)
            target = vectors.at(y, row * self.inner)
            factors = [vectors.broadcast(vectors.at(weights, output * self.taps + tap)) for tap in range(self.taps)]

            def emit_vector(column: Index) -> None:
                if self.inner % lanes:
                    # The last vector moves back to end with the row, and so overlaps the one before.
                    column = index_min(column, self.inner - lanes)
                total = vectors.zero
                for tap, factor in enumerate(factors):
                    value = vectors.load(vectors.at(source, column + tap * self.inner))
                    total = vectors.multiply_add(factor, value, total)
                vectors.store(total, vectors.at(target, column))

            code.for_each(0, self.inner, emit_vector, step=lanes)

        code.for_each(*common.task_range(code, self.outer * self.output_size, self.tasks), emit_row)


def band_footprint(band: BandedMatrix) -> tuple[int, int]:
    """Return the fewest `taps` with which a `ResizeKernel` covers a banded matrix, and the `shift` for them."""
    input_size, output_size = band.sizes
    # Take the largest shift with which no output starts after an input that it needs. If output `j` needs input `i`,
    # then `(j * input_size + shift) // output_size <= i`, and so `j * input_size + shift < (i + 1) * output_size`.
    allowed_shifts = band.inputs * output_size + output_size - 1 - band.outputs * input_size
    shift = int(allowed_shifts.min(initial=output_size))
    first_inputs = (band.outputs * input_size + shift) // output_size
    taps = int((band.inputs - first_inputs).max(initial=0)) + 1
    # `first_inputs` is not clamped here, so it may be negative, and `taps` may exceed the whole input.
    return min(taps, input_size), shift
