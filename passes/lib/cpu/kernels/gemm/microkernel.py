"""What both implicit GEMM kernels share: their block sizes, and the microkernel that multiplies one tile by a panel.

The convolution is a matrix product whose columns are the output features, and whose *terms* are summed one *block* at a
time. A *panel* is a few vectors of columns, and a *tile* is the rows whose sums for one panel are held in registers. A
task computes a *chunk* of tiles for a *group* of panels. The package's docstring has the rest.

A *word* is one 32-bit lane of a packed operand. It holds one term as a float32, or two terms as bfloat16 on a CPU that
multiplies such pairs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Condition, Index, Value, Values, index_min
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder

# The rows of a tile. 6 rows of 2 vectors leave 4 of 16 registers for the operands, and 6 rows of 4 leave 8 of 32.
TILE_ROWS = 6


@dataclass(frozen=True)
class GemmBlocking:
    """How a convolution without groups is split into tiles, panels, blocks and tasks."""

    problem: Problem
    """The convolution, whose result must have the output features innermost."""
    lanes: int
    vectors_per_row: int
    """The width of a tile, and so of a panel, in vectors."""
    tiles_per_chunk: int
    panels_per_group: int
    depth: int
    """About how many terms a block has."""
    operand_dtype: str = ""
    """`bf16` or `f16` if the kernel multiplies such floats, and empty for float32.

    An operand whose buffer holds float32 is then rounded to this dtype as it is packed.
    """
    has_pairs: bool = False
    """Whether each word holds two bfloat16 terms."""
    skips_zeros: bool = False
    """Whether a tile leaves out the terms whose input is zero, if they are many. See `skipping.py`."""

    @property
    def panel_width(self) -> int:
        """Return the number of columns in a panel."""
        return self.vectors_per_row * self.lanes

    @property
    def panel_count(self) -> int:
        """Return the number of panels that cover all the columns."""
        return ceil_div(self.problem.conv.outputs, self.panel_width)

    @property
    def group_count(self) -> int:
        """Return the number of groups of panels."""
        return ceil_div(self.panel_count, self.panels_per_group)

    @property
    def terms_per_word(self) -> int:
        """Return how many terms one lane of a packed operand holds."""
        return 2 if self.has_pairs else 1


class Microkernel:
    """Emits the multiply-add loop of a tile, and manages the stack *slots* in which tiles' sums wait between blocks.

    A slot holds `TILE_ROWS` rows of `panel_width` sums. With several blocks, a task has one for each tile and panel.
    """

    def __init__(self, code: CodeBuilder, blocking: GemmBlocking, *, has_several_blocks: bool) -> None:
        self._blocking = blocking
        self.vectors = VectorBuilder(code, "f32", blocking.lanes)
        self.row_vectors = VectorBuilder(code, "f32", blocking.panel_width)
        """A builder whose vectors hold a whole row of a tile. LLVM splits them, and the parts' ops then overlap."""
        self.panel_count = code.parameter(blocking.panel_count)
        self._group_count = code.parameter(blocking.group_count)
        self._last_panel_column = code.parameter(blocking.problem.conv.outputs - blocking.panel_width)

        # With only one block, no sums have to wait, so all tiles use the same slot.
        slot_size = TILE_ROWS * blocking.panel_width
        slot_stride = slot_size if has_several_blocks else 0
        slot_count = blocking.tiles_per_chunk * blocking.panels_per_group if has_several_blocks else 1
        self._panel_stride = code.parameter(blocking.tiles_per_chunk * slot_stride)
        self._tile_stride = code.parameter(slot_stride)
        self._slots = code.alloca("float", code.parameter(slot_count * slot_size))

    def panel_range(self, group: Index) -> tuple[Index, Index]:
        """Return a group's first panel, and the one after its last. The panels are spread evenly over the groups."""
        return group * self.panel_count // self._group_count, (group + 1) * self.panel_count // self._group_count

    def first_column(self, panel: Index) -> Index:
        """Return a panel's first output feature. With 40 features, panels of 16 start at 0, 16 and 24.

        The last panel overlaps the one before, so that no load or store needs a mask.
        """
        return index_min(panel * self._blocking.panel_width, self._last_panel_column)

    def pack_words(self, terms: Values, vectors: VectorBuilder | None = None) -> Value:
        """Round and pack up to `terms_per_word` float32 vectors into one vector of words. Missing terms are zero.

        `vectors` is the builder for the terms' width, if that is not the usual one.
        """
        vectors = vectors or self.vectors
        first, second, *_ = [*terms, vectors.zero, vectors.zero]
        if self._blocking.has_pairs:
            return vectors.pack_pairs(first, second)
        return vectors.rounded(first, self._blocking.operand_dtype)

    def multiply(
        self,
        rows: Values,
        word_stride: int,
        panel: Value,
        words: Index,
        unroll: int,
        sums: Values,
        prefetch: Callable[[Index], object] = lambda _: None,
    ) -> Values:
        """Emit the loop that adds the product of some rows and a panel to `sums`, and return the new sums.

        `rows` point to the first word of each row, and a row's words are `word_stride` apart. The loop takes `words`
        of them, `unroll` in each trip, which must divide evenly. `sums` are listed row by row, and may cover only the
        first vectors of the panel. Each trip calls `prefetch` with the index of its first word.
        """
        vectors = self.vectors
        width = self._blocking.panel_width
        vectors_per_row = len(sums) // len(rows)
        multiply_add = vectors.multiply_add_pairs if self._blocking.has_pairs else vectors.multiply_add

        def trip(first_word: Index, sums: Values) -> Values:
            row_starts = [vectors.at(row, first_word * word_stride) for row in rows]
            panel_start = vectors.at(panel, first_word * width)
            prefetch(first_word)
            sums = list(sums)
            for word in range(unroll):
                weights = [
                    vectors.load(vectors.at(panel_start, word * width + column * vectors.lanes))
                    for column in range(vectors_per_row)
                ]
                for row, row_start in enumerate(row_starts):
                    factor = vectors.broadcast(vectors.at(row_start, word * word_stride))
                    for index, weight in enumerate(weights, row * vectors_per_row):
                        # Without the pin, LLVM would load the later words early, and spill them.
                        sums[index] = vectors.pin_to_register(multiply_add(factor, weight, sums[index]))
            return sums

        return vectors.code.loop(0, words, trip, sums, step=unroll)

    def slot(self, panel: Index, tile: Index) -> Value:
        """Return the slot of a tile and a panel, which are both counted from the task's first."""
        return self.vectors.at(self._slots, panel * self._panel_stride + tile * self._tile_stride)

    def add_to_slot(self, sums: Values, rows: int, slot: Value, is_first: Condition) -> None:
        """Add the sums of `rows` rows to a slot, or overwrite the slot if `is_first`, in the first block."""
        vectors = self.vectors
        pointers = [
            vectors.at(slot, row * self._blocking.panel_width + column * vectors.lanes)
            for row in range(rows)
            for column in range(len(sums) // rows)
        ]

        def with_earlier_blocks() -> Values:
            return [vectors.apply("fadd", total, vectors.load(at)) for total, at in zip(sums, pointers, strict=True)]

        totals = vectors.code.branch(is_first, lambda: sums, with_earlier_blocks)
        for total, pointer in zip(totals, pointers, strict=True):
            vectors.store(total, pointer)

    def load_slot_row(self, slot: Value, row: Index) -> Value:
        """Load one row of a slot, as a vector of `row_vectors`."""
        return self.row_vectors.load(self.row_vectors.at(slot, row * self._blocking.panel_width))
