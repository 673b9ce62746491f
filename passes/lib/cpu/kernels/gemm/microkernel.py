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

# The usual rows of a tile. 6 rows of 2 vectors leave 4 of 16 registers for the operands, and 6 rows of 4 leave 8 of 32.
TILE_ROWS = 6
WORDS_PER_CACHE_LINE = 16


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
    tile_rows: int = TILE_ROWS
    """The rows of a tile. Only a layer's kernel that skips no zeros may have another number than the usual."""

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

    @property
    def features_per_vector(self) -> int:
        """Return how many input features one vector of words holds."""
        return self.lanes * self.terms_per_word


class Microkernel:
    """Emits the multiply-add loop of a tile, and manages the stack *slots* in which tiles' sums wait between blocks.

    A slot holds a tile's rows of `panel_width` sums. With several blocks, a task has one for each tile and panel.
    """

    def __init__(
        self, code: CodeBuilder, blocking: GemmBlocking, *, has_several_blocks: bool, is_gradient: bool = False
    ) -> None:
        self._blocking = blocking
        self.vectors = VectorBuilder(code, "f32", blocking.lanes)
        self.row_vectors = VectorBuilder(code, "f32", blocking.panel_width)
        """A builder whose vectors hold a whole row of a tile. LLVM splits them, and the parts' ops then overlap."""
        self.panel_count = code.parameter(blocking.panel_count)
        self._group_count = code.parameter(blocking.group_count)
        self._last_panel_column = code.parameter(blocking.problem.conv.outputs - blocking.panel_width)

        # With only one block, no sums have to wait, so all tiles use the same slot.
        slot_size = blocking.tile_rows * blocking.panel_width
        slot_stride = slot_size if has_several_blocks else 0
        slot_count = blocking.tiles_per_chunk * blocking.panels_per_group if has_several_blocks else 1
        # The slots are in the order of their visits.
        is_tile_outermost = not (is_gradient or blocking.skips_zeros)
        self._panel_stride = code.parameter(slot_stride * (1 if is_tile_outermost else blocking.tiles_per_chunk))
        self._tile_stride = code.parameter(slot_stride * (blocking.panels_per_group if is_tile_outermost else 1))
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

    def load_words(self, start: Value) -> Value:
        """Load consecutive input features from a layer's input or weights, and return them as one vector of words."""
        vectors = self.vectors
        lanes = vectors.lanes
        if not self._blocking.has_pairs:
            return self.pack_words([vectors.load(start)])
        if start.storage_dtype:
            # Two neighbouring bfloat16 already are a word.
            return vectors.load(start._replace(storage_dtype=""))
        loaded = [vectors.load(vectors.at(start, offset)) for offset in (0, lanes)]
        even = vectors.shuffle(loaded, range(0, 2 * lanes, 2))
        odd = vectors.shuffle(loaded, range(1, 2 * lanes, 2))
        return self.pack_words([even, odd])

    def for_each_feature_vector(self, count: Index, body: Callable[[Index], object], unroll: int = 1) -> None:
        """Emit a loop over `count` features, `unroll` vectors of words at a time. The last may overlap the others."""
        step = unroll * self._blocking.features_per_vector
        is_ragged = self._blocking.problem.conv.inputs % step != 0
        self.vectors.code.for_each(0, count, lambda at: body(index_min(at, count - step) if is_ragged else at), step)

    def multiply(
        self,
        rows: Values,
        word_stride: int,
        panel: Value,
        words: Index,
        unroll: int,
        sums: Values,
    ) -> Values:
        """Emit the loop that adds the product of some rows and a panel to `sums`, and return the new sums.

        `rows` point to the first word of each row, and a row's words are `word_stride` apart. The loop takes `words`
        of them, `unroll` in each trip, which must divide evenly. `sums` are listed row by row, and may cover only the
        first vectors of the panel.
        """
        vectors = self.vectors
        width = self._blocking.panel_width
        vectors_per_row = len(sums) // len(rows)
        multiply_add = vectors.multiply_add_pairs if self._blocking.has_pairs else vectors.multiply_add

        def trip(first_word: Index, sums: Values) -> Values:
            row_starts = [vectors.at(row, first_word * word_stride) for row in rows]
            panel_start = vectors.at(panel, first_word * width)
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

    def slot_rows(self, slot: Value, rows: int) -> Values:
        """Return a pointer to each of the first rows of a slot."""
        return [self.vectors.at(slot, row * self._blocking.panel_width) for row in range(rows)]

    def add_earlier_blocks(self, sums: Values, rows: int, slot: Value, is_first: Condition) -> Values:
        """Return the sums of `rows` rows, plus those in the slot unless this `is_first` of the blocks."""
        vectors = self.vectors

        def with_earlier_blocks() -> Values:
            pointers = self._vector_pointers(self.slot_rows(slot, rows), len(sums))
            return [vectors.apply("fadd", total, vectors.load(at)) for total, at in zip(sums, pointers, strict=True)]

        return vectors.code.branch(is_first, lambda: sums, with_earlier_blocks)

    def store_rows(self, sums: Values, rows: Values) -> None:
        """Store sums, which are listed row by row, given a pointer to each row."""
        for total, pointer in zip(sums, self._vector_pointers(rows, len(sums)), strict=True):
            self.vectors.store(total, pointer)

    def add_to_slot(self, sums: Values, rows: int, slot: Value, is_first: Condition) -> None:
        """Add the sums of `rows` rows to a slot, or overwrite the slot if `is_first`, in the first block."""
        self.store_rows(self.add_earlier_blocks(sums, rows, slot, is_first), self.slot_rows(slot, rows))

    def _vector_pointers(self, rows: Values, count: int) -> Values:
        """Return a pointer to each of `count` vectors, which the rows share evenly."""
        vectors = self.vectors
        return [vectors.at(row, column * vectors.lanes) for row in rows for column in range(count // len(rows))]

    def load_slot_row(self, slot: Value, row: Index) -> Value:
        """Load one row of a slot, as a vector of `row_vectors`."""
        return self.row_vectors.load(self.row_vectors.at(slot, row * self._blocking.panel_width))
