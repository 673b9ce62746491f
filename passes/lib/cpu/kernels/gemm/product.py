"""What the two dense kernels share: their fields, and the code of a tile."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.codegen.code import Code, Condition, Index, Value, Values, least
from hlopass.passes.lib.cpu.codegen.vectors import Vectors

ROWS = 6


@dataclass(frozen=True)
class GemmBlocking:
    """A convolution without groups, cut up. Its result has the output features innermost."""

    problem: Problem
    lanes: int
    vectors: int
    """Across a tile, and so across a panel."""
    tiles: int
    """In a chunk."""
    panels: int
    """In a group."""
    depth: int
    """About how many terms a block of the sum has."""
    narrow: str = ""
    """`bf16` or `f16` if it multiplies such numbers. An operand that holds float32 is then rounded as it is packed."""
    has_pairs: bool = False
    """Whether each lane of a panel holds two terms."""
    skips_zeros: bool = False
    """Whether a tile leaves out the terms whose input is zero, if they are many. See `skipping.py`."""

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def all_panels(self) -> int:
        return ceil_div(self.problem.conv.outputs, self.width)

    @property
    def groups(self) -> int:
        return ceil_div(self.all_panels, self.panels)

    @property
    def terms_each(self) -> int:
        """In a lane."""
        return 1 + self.has_pairs


class TileEmitter:
    """Writes the code that all tiles of a task share. Sizes are parameters, so that most layers share one code."""

    def __init__(self, code: Code, blocks: GemmBlocking, has_several_blocks: bool) -> None:
        self.vectors, self._blocks = Vectors(code, "f32", blocks.lanes), blocks
        self.rows = Vectors(code, "f32", blocks.width)
        """Each holds a row of a tile. LLVM splits it, and the ops of the parts then overlap."""
        self.all_panels, self.groups = code.parameter(blocks.all_panels), code.parameter(blocks.groups)
        self._last_column = code.parameter(blocks.problem.conv.outputs - blocks.width)
        # With one block, no sums wait, and all tiles take the same slot.
        slot = ROWS * blocks.width
        self._steps = [code.parameter(step * has_several_blocks) for step in (blocks.tiles * slot, slot)]
        self._sums = code.scratch("float", code.parameter(slot * (blocks.tiles * blocks.panels) ** has_several_blocks))

    def panels_of(self, group: Index) -> tuple[Index, Index]:
        return group * self.all_panels // self.groups, (group + 1) * self.all_panels // self.groups

    def column(self, panel: Index) -> Index:
        """A panel's first output feature."""
        return least(panel * self._blocks.width, self._last_column)

    def word(self, terms: Values, vectors: Vectors | None = None) -> Value:
        """A vector of a panel, from as many vectors as a lane holds terms. Those that are missing are zero."""
        vectors = vectors or self.vectors
        first, second, *_ = *terms, vectors.zero, vectors.zero
        if self._blocks.has_pairs:
            return vectors.paired(first, second)
        return vectors.rounded(first, self._blocks.narrow)

    def multiply(
        self,
        rows: Values,
        step: int,
        panel: Value,
        count: Index,
        unroll: int,
        sums: Values,
        fetch: Callable[[Index], object] = lambda _: None,
    ) -> Values:
        """Adds `count` products, a multiple of `unroll`, to the sums of the `rows`, whose lanes lie `step` apart.

        The sums may span only a panel's first columns. Each trip hands its first index to `fetch`.
        """
        vectors, blocks, across = self.vectors, self._blocks, len(sums) // len(rows)
        multiply_add = vectors.multiply_add_pairs if blocks.has_pairs else vectors.multiply_add

        def trip(index: Index, sums: Values) -> Values:
            starts, start = [vectors.at(row, index * step) for row in rows], vectors.at(panel, index * blocks.width)
            fetch(index)
            for term in range(unroll):
                offsets = (term * blocks.width + number * blocks.lanes for number in range(across))
                right = [vectors.load(vectors.at(start, offset)) for offset in offsets]
                left = (vectors.broadcast(vectors.at(row, term * step)) for row in starts)
                factors = ((one, other) for one in left for other in right)
                # LLVM would load the later terms early, and spill them.
                sums = [vectors.pinned(multiply_add(*pair, total)) for pair, total in zip(factors, sums, strict=True)]
            return sums

        return vectors.code.loop(0, count, trip, sums, unroll)

    def slot(self, panel: Index, tile: Index) -> Value:
        """Where a tile's sums wait. Both count from the task's first."""
        return self.vectors.at(self._sums, panel * self._steps[0] + tile * self._steps[1])

    def keep(self, sums: Values, rows: int, slot: Value, is_first: Condition) -> None:
        vectors, columns = self.vectors, range(0, len(sums) // rows * self._blocks.lanes, self._blocks.lanes)
        places = [vectors.at(slot, row * self._blocks.width + column) for row in range(rows) for column in columns]

        def added() -> Values:
            return [vectors.apply("fadd", total, vectors.load(at)) for total, at in zip(sums, places, strict=True)]

        for total, place in zip(vectors.code.branch(is_first, lambda: sums, added), places, strict=True):
            vectors.store(total, place)

    def sums_of(self, slot: Value, row: Index) -> Value:
        """As one of `rows`."""
        return self.rows.load(self.rows.at(slot, row * self._blocks.width))
