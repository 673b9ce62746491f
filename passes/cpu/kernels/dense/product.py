"""What the two dense kernels share: their fields, and the code of a tile."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.conv.problem.task import Problem
from hlopass.passes.cpu.codegen.code import Code, Condition, Index, Value, Values, least
from hlopass.passes.cpu.codegen.vectors import Vectors

ROWS = 6


@dataclass(frozen=True)
class Blocks:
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

    def panels_of(self, group: Index) -> tuple[Index, Index]:
        return group * self.all_panels // self.groups, (group + 1) * self.all_panels // self.groups

    def column(self, panel: Index) -> Index:
        """A panel's first output feature."""
        outputs = self.problem.conv.outputs
        return least(panel * self.width, outputs - self.width) if outputs % self.width else panel * self.width


class Product:
    """Writes the code that all tiles of a task share."""

    def __init__(self, code: Code, blocks: Blocks, has_several_blocks: bool) -> None:
        self.vectors, self._blocks, self._waits = Vectors(code, "f32", blocks.lanes), blocks, has_several_blocks
        self.rows = Vectors(code, "f32", blocks.width)
        """Each holds a row of a tile. LLVM splits it, and the ops of the parts then overlap."""
        slots = blocks.tiles * blocks.panels if has_several_blocks else 1
        self._sums = code.scratch("float", slots * ROWS * blocks.width)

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

        Each trip hands its first index to `fetch`.
        """
        vectors, blocks = self.vectors, self._blocks
        multiply_add = vectors.multiply_add_pairs if blocks.has_pairs else vectors.multiply_add

        def trip(index: Index, sums: Values) -> Values:
            starts, start = [vectors.at(row, index * step) for row in rows], vectors.at(panel, index * blocks.width)
            fetch(index)
            for term in range(unroll):
                offsets = range(term * blocks.width, (term + 1) * blocks.width, blocks.lanes)
                right = [vectors.load(vectors.at(start, offset)) for offset in offsets]
                left = (vectors.broadcast(vectors.at(row, term * step)) for row in starts)
                factors = ((one, other) for one in left for other in right)
                sums = [multiply_add(*pair, total) for pair, total in zip(factors, sums, strict=True)]
            return sums

        return vectors.code.loop(0, count, trip, sums, unroll)

    def slot(self, panel: Index, tile: Index) -> Value:
        """Where a tile's sums wait. Both count from the task's first."""
        number = panel * self._blocks.tiles + tile if self._waits else 0
        return self.vectors.at(self._sums, number * (ROWS * self._blocks.width))

    def keep(self, sums: Values, slot: Value, is_first: Condition) -> None:
        vectors = self.vectors
        places = [vectors.at(slot, index * vectors.lanes) for index in range(len(sums))]

        def added() -> Values:
            return [vectors.apply("fadd", total, vectors.load(at)) for total, at in zip(sums, places, strict=True)]

        for total, place in zip(vectors.code.branch(is_first, lambda: sums, added), places, strict=True):
            vectors.store(total, place)

    def sums_of(self, slot: Value, row: Index) -> Value:
        """As one of `rows`."""
        return self.rows.load(self.rows.at(slot, row * self._blocks.width))

    def each_vector(self, count: Index, length: int, body: Callable[[Index], object]) -> None:
        """For pieces of `length` that cover `count`, which is no less. The last may overlap the one before."""
        self.vectors.code.each(0, count, lambda first: body(least(first, count - length)), length)
