"""The kernel of a running sum, product, maximum or minimum, such as `jnp.cumsum` or `lax.cummax`.

JAX lowers those to a `reduce_window` as long as the axis, which `window-select-form` replaces by this kernel. A
*task* is the part of the work that one of XLA's threads runs in one call.
"""

from __future__ import annotations

from dataclasses import dataclass

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Index, Value, Values, delinearize
from hlopass.passes.lib.cpu.codegen.expression import combine, combine_ranks, flip_negatives, ranks_of
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels import common
from hlopass.passes.lib.cpu.runtime.description import Kernel

# The inner dimension is split into strips of this many columns, whose running totals are kept on the stack.
_STRIP_WIDTH = 512


@dataclass(frozen=True)
class CumulativeKernel(Kernel):
    """Scans a tensor of the shape `(outer, length, inner)` along its middle dimension.

    A sum is accumulated in float64, because adding in order loses more accuracy than adding in a tree.
    """

    reducer: str
    """`add`, `multiply`, `maximum` or `minimum`."""
    outer: int
    length: int
    inner: int
    is_backwards: bool
    """Whether the scan starts from the last element."""

    accepts_16_bit = True

    @property
    def elements(self) -> list[int]:
        """Return the sizes of the input and the result, which are equal."""
        return [self.outer * self.length * self.inner] * 2

    @property
    def flops(self) -> int:
        """Return about what XLA would count, which splits a long scan into windows of 16."""
        return self.elements[0] * min(self.length, 16)

    @property
    def tasks(self) -> int:
        """Return the number of tasks, each of which scans whole strips."""
        # Each element is read once and written once.
        return common.task_count(loads=2 * self.elements[0], pieces=self.outer * ceil_div(self.inner, _STRIP_WIDTH))

    def generate(self, code: CodeBuilder) -> None:
        """Emit a loop over the task's strips. Vectors run along `inner`, or along the scanned axis if that is last."""
        lanes = common.choose_lanes(self.dtype, self.bits, self.inner if self.inner > 1 else self.length)
        vectors = VectorBuilder(code, self.dtype, lanes)
        accumulators = VectorBuilder(code, "f64" if self.reducer == "add" else self.dtype, lanes)
        source, result = code.buffer(0), code.buffer(1)
        grid = {"outer": self.outer, "strip": ceil_div(self.inner, _STRIP_WIDTH)}

        def emit_strip(flat_index: Index) -> None:
            outer, strip = delinearize(flat_index, grid).values()
            x, y = (
                vectors.at(buffer, outer * self.length * self.inner + strip * _STRIP_WIDTH)
                for buffer in (source, result)
            )
            if self.inner == 1:
                self._scan_along_lanes(vectors, accumulators, x, y)
                return
            # Only the last strip can be narrower. If it is not, this is a Python bool, and no test is emitted.
            is_full_width = self.inner % _STRIP_WIDTH == 0 or strip < self.inner // _STRIP_WIDTH
            code.if_else(
                is_full_width,
                lambda: self._scan_columns(vectors, accumulators, x, y, _STRIP_WIDTH),
                lambda: self._scan_columns(vectors, accumulators, x, y, self.inner % _STRIP_WIDTH),
            )

        code.for_each(*common.task_range(code, self.outer * grid["strip"], self.tasks), emit_strip)

    def _scan_columns(
        self, vectors: VectorBuilder, accumulators: VectorBuilder, x: Value, y: Value, width: int
    ) -> None:
        """Scan a strip of `width` columns from `x` into `y`, row by row. Each lane has a column of its own."""
        code = vectors.code
        totals = code.alloca(accumulators.scalar, _STRIP_WIDTH)
        unmasked_width = width - width % vectors.lanes

        def reset(column: Index) -> None:
            accumulators.store(common.reducer_identity(accumulators, self.reducer), accumulators.at(totals, column))

        def emit_row(index: Index) -> None:
            row_start = (self.length - 1 - index if self.is_backwards else index) * self.inner

            def emit_vector(column: Index, mask: Value | None = None) -> None:
                value = accumulators.convert(vectors.load(vectors.at(x, row_start + column), mask))
                slot = accumulators.at(totals, column)
                total = combine(accumulators, self.reducer, accumulators.load(slot), value)
                accumulators.store(total, slot)
                vectors.store(vectors.convert(total), vectors.at(y, row_start + column), mask)

            code.for_each(0, unmasked_width, emit_vector, vectors.lanes)
            if width > unmasked_width:
                emit_vector(unmasked_width, vectors.mask(0, width - unmasked_width))

        code.for_each(0, width, reset, vectors.lanes)
        code.for_each(0, self.length, emit_row)

    def _scan_along_lanes(self, vectors: VectorBuilder, accumulators: VectorBuilder, x: Value, y: Value) -> None:
        """Scan one contiguous row from `x` into `y`, carrying the total from each vector to the next.

        Within a vector, each step combines it with a copy that is shifted twice as far as in the step before:

            a b c d  ->  a ab bc cd  ->  a ab abc abcd

        Maxima and minima are taken of *ranks*, integers that are ordered like the floats, which takes one instruction.
        """
        lanes = vectors.lanes
        full_vectors, remainder = divmod(self.length, lanes)
        # The way from a lane to those that come before it in the scan.
        direction = 1 if self.is_backwards else -1
        last_lane = 0 if self.is_backwards else lanes - 1
        uses_ranks = self.reducer in ("maximum", "minimum")
        join = combine_ranks if uses_ranks else combine

        def ranked(value: Value) -> Value:
            return ranks_of(vectors, self.reducer, value) if uses_ranks else value

        identity = ranked(common.reducer_identity(vectors, self.reducer))

        def scan_vector(offset: Index, carry: Values, mask: Value | None = None) -> Values:
            value = ranked(vectors.load(vectors.at(x, offset), mask))
            # There are log2(lanes) steps.
            for level in range(lanes.bit_length() - 1):
                sources = [lane + direction * 2**level for lane in range(lanes)]
                # A lane whose source is outside the vector gets the identity: index `lanes` is the first lane of that.
                picks = [source if 0 <= source < lanes else lanes for source in sources]
                value = join(vectors, self.reducer, vectors.shuffle([value, identity], picks), value)
            value = accumulators.convert(value)
            totals = vectors.convert(join(accumulators, self.reducer, carry[0], value))
            # `flip_negatives` turns ranks back into floats.
            vectors.store(flip_negatives(vectors, totals) if uses_ranks else totals, vectors.at(y, offset), mask)
            vector_total = accumulators.shuffle([value], [last_lane] * lanes)
            return [join(accumulators, self.reducer, carry[0], vector_total)]

        def scan_full_vector(index: Index, carry: Values) -> Values:
            return scan_vector(self.length - (index + 1) * lanes if self.is_backwards else index * lanes, carry)

        initial = identity if uses_ranks else common.reducer_identity(accumulators, self.reducer)
        carry = vectors.code.loop(0, full_vectors, scan_full_vector, [initial])
        # The masked lanes come last in the order of the scan, so their zeros affect no lane that is stored.
        if remainder and self.is_backwards:
            # This vector starts before the row, so that its highest lanes hold the row's first elements.
            scan_vector(remainder - lanes, carry, vectors.mask(lanes - remainder, lanes))
        elif remainder:
            scan_vector(full_vectors * lanes, carry, vectors.mask(0, remainder))
