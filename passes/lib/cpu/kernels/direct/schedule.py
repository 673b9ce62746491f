"""A convolution's loop nest, as a value.

    for each task:                          a part of the sum, some chunks, and some blocks of columns
      for each chunk of tiles:              small enough for a cache
        for each block of the sum:          likewise, and short enough to be added up accurately
          for each block of columns:        here the kernel's block may be packed into a panel
            for each tile:                  rows x columns sums, in registers
              for each input feature and tap that meets the input:
                sums += input * kernel

The same nest serves an output and both gradients, in any layout. They differ in which axis runs along the lanes of a
vector, and which ones make up a tile. A tensor that lacks the vector's axis is broadcast, and if the result lacks it,
the lanes are added up at the end.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.codegen.reach import Patterns, Reach, patterns, row_ranges

INPUT, KERNEL, RESULT = range(3)
# A loop over this many input features is written out.
_MOST_UNROLLED = 4
# Two units each take a multiply-add in a cycle, and give its result after four.
SUMS_IN_FLIGHT = 8

_reach = lru_cache(maxsize=4096)(Reach)


@dataclass(frozen=True)
class Schedule:
    problem: Problem
    lanes: int
    vector: str
    """The axis along the lanes. If it is `g`, the lanes hold all the output features of some groups."""
    rows: str
    row_count: int
    column_count: int
    """In vectors along `vector` if the result has that axis, and otherwise in output features."""
    packed: bool = False
    unrolled: bool = False
    """Whether the taps of the rows' dimension are written out, so that neighbouring rows share their loads."""
    blocks: tuple[int, ...] = ()
    """The size of a block along each of `summed`."""
    parts: int = 1
    """How many partial results there are, one after the other."""
    tiles_each: int = 1
    """In a chunk."""
    chunks_each: int = 1
    columns_each: int = 1
    """How many chunks, and how many blocks of columns, a task has."""
    jam: int = 1
    """How many of the rows' taps are taken at a time, away from the edges, if they are too many to be `unrolled`."""

    @cached_property
    def reaches(self) -> list[Reach]:
        return list(map(_reach, self.problem.conv.windows))

    @property
    def strides(self) -> list[dict[str, int]]:
        return self.problem.strides

    @property
    def adds_lanes(self) -> bool:
        return self.vector[0] in "cw"

    @property
    def columns(self) -> str:
        return "f" if self.adds_lanes else self.vector

    @cached_property
    def per_column(self) -> int:
        """How many indices of `columns` one register holds."""
        return 1 if self.adds_lanes else self.lanes // self.problem.conv.outputs if self.vector == "g" else self.lanes

    @property
    def width(self) -> int:
        return self.column_count * self.per_column

    @cached_property
    def summed(self) -> list[str]:
        """The axes of the sum, outermost first."""
        order = [f"w{name[1:]}" if name[0] == "i" else name for name in self.problem.input_order if name[0] in "ci"]
        is_inner = self.vector[0] == "o" and not self.problem.is_kernel_gradient
        return sorted(order, key=lambda name: (name == self.vector, name == "c" and is_inner))

    @cached_property
    def loops(self) -> list[str]:
        return [name for name in self.summed if not (self.unrolled and name == self.row_taps)]

    @property
    def row_taps(self) -> str:
        return f"w{self.rows[1:]}"

    @property
    def copies(self) -> int:
        """Of the sums. A small tile's jammed taps take turns among them, so that no multiply-add waits."""
        return min(self.jam, ceil_div(SUMS_IN_FLIGHT, self.row_count * self.column_count))

    @property
    def jammed_ranges(self) -> list[tuple[int, int]]:
        """Those of `row_ranges` that have all of a tile's rows."""
        whole = [(0, count) for count in self._pieces(self.rows, self.row_count)] if self.jam > 1 else []
        return [bounds for bounds in whole if bounds in self.row_ranges]

    @property
    def patterns(self) -> Patterns:
        return patterns(self.reach(self.rows).window, self.row_count)

    @property
    def unrolls_features(self) -> bool:
        inputs, block = self.problem.conv.inputs, self.block["c"]
        return self.loops[-1] == "c" != self.vector and inputs == block <= _MOST_UNROLLED

    @cached_property
    def block(self) -> dict[str, int]:
        return dict(zip(self.summed, self.blocks, strict=True))

    @cached_property
    def block_grid(self) -> dict[str, int]:
        return {name: ceil_div(self.problem.sizes[name], size) for name, size in self.block.items()}

    @cached_property
    def column_grid(self) -> dict[str, int]:
        """A panel holds one group, so then the groups are outside the tiles."""
        groups = {"g": self.problem.conv.groups} if self.packed else {}
        return groups | self._steps(self.columns, self.width)

    @cached_property
    def tile_grid(self) -> dict[str, int]:
        outside = {*self.column_grid, *["f"] * (self.vector == "g")}
        grids = (
            self._steps(name, self.row_count) if name == self.rows else {name: self.problem.sizes[name]}
            for name in self.problem.result_order
            if name not in outside
        )
        return {name: count for grid in grids for name, count in grid.items()}

    @cached_property
    def task_grid(self) -> dict[str, int]:
        columns = ceil_div(math.prod(self.column_grid.values()), self.columns_each)
        return {"part": self.parts, "chunks": ceil_div(self.chunks, self.chunks_each), "columns": columns}

    @property
    def chunks(self) -> int:
        return ceil_div(math.prod(self.tile_grid.values()), self.tiles_each)

    @cached_property
    def row_ranges(self) -> list[tuple[int, int]]:
        """The ranges of a tile's rows that are computed together. Each has code of its own."""
        if self.rows[0] == "o":
            return sorted(row_ranges(self.reach(self.rows).window, self.row_count))
        return [(0, count) for count in self._pieces(self.rows, self.row_count)]

    @property
    def widths(self) -> list[int]:
        """Of the blocks of columns. Each width has code of its own."""
        return self._pieces(self.columns, self.width)

    def reach(self, axis: str) -> Reach:
        return self.reaches[int(axis[1:])]

    def length(self, axis: str) -> int:
        """Of an axis of the result, or of its longest phase."""
        return self.reach(axis).length if axis[0] == "o" else self.problem.sizes[axis]

    def step(self, role: int, axis: str) -> int:
        """How far apart in a tensor two neighbours along an axis of a tile or of the sum lie."""
        strides = self.strides[role]
        if len(axis) == 1:
            return strides[axis]
        reach = self.reach(axis)
        apart, inputs = (reach.period, reach.row_step) if axis[0] == "o" else (reach.tap_step, reach.input_step)
        return apart * strides[axis] + inputs * strides[f"i{axis[1:]}"]

    def lane_offsets(self, role: int, count: int) -> tuple[int, ...]:
        """Of the lanes of a register that holds `count` indices of `vector`."""
        step, features = self.step(role, self.vector), self.problem.conv.outputs if self.vector == "g" else 1
        return tuple(i * step + f * self.strides[role]["f"] for i in range(count) for f in range(features))

    def has_whole_vectors(self, role: int) -> bool:
        """Whether a tensor is read or written with no mask, shuffle or broadcast, which are slow for narrow types."""
        is_even = self.vector in "fg" and self.problem.sizes[self.vector] % self.per_column == 0
        return is_even and self.lane_offsets(role, self.per_column) == tuple(range(self.lanes))

    def _steps(self, axis: str, size: int) -> dict[str, int]:
        phases = {f"{axis} phase": self.reach(axis).phases} if axis[0] == "o" else {}
        return {axis: ceil_div(self.length(axis), size)} | phases

    def _pieces(self, axis: str, size: int) -> list[int]:
        whole, rest = divmod(self.length(axis), size)
        return [size] * bool(whole) + [rest] * bool(rest)
