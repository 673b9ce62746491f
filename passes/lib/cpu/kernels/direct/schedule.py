"""The schedule of a direct convolution: its loop nest, as a frozen value.

    for each task:                          a part of the reduction, some chunks, and some strips
      for each chunk of tiles:              small enough for a cache
        for each block of the reduction:    likewise, and short enough to be added up accurately
          for each strip of columns:        here the weights of the block may be packed into a panel
            for each tile:                  rows x columns accumulators, in registers
              for each input feature and tap that reads the input:
                accumulators += input * weights

Axes have the names that `Problem` gives them: `n` batch, `g` groups, `c` input features, `f` output features, and for
spatial dimension 0, `i0` input positions, `w0` taps and `o0` output positions. So `axis[0]` is the kind of an axis, and
`axis[1:]` its dimension. The *reduction* runs over `c` and the taps. The convolution's kernel is called the *weights*
here, because "kernel" also means the generated code.

A *tile* is a small 2-D piece of the result. Its rows run along `row_axis`, and its columns along `column_axis`. A
*strip* is the set of all tiles that have the same columns. For example, a 3x3 channels-last layer with 64 output
features might have vectors of 8 lanes along `f`, and tiles of 6 rows along `o1` by 2 vectors. A tile then holds 6
positions x 16 features in 12 registers, and the result has 4 strips.

The same loop nest serves a layer's output and both gradients, in any layout. They differ in which axis runs along the
lanes of a vector, and which axes make up a tile. An operand that lacks the vector's axis is broadcast. If the result
lacks it, the lanes are added up at the end.

A *panel* is a copy, on the stack, of the weights of one block and one strip (`panel.py`). A window's *footprint* says
which taps and inputs each output uses (`codegen/footprint.py`). With an input dilation, only outputs that are a
`period` apart use the same taps. Such outputs form a *phase*, and a tile holds only one phase. Without an input
dilation there is just one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.codegen.footprint import TilePatterns, WindowFootprint, row_ranges, tile_patterns

# The *role* of a tensor, which is its index in `Problem.orders` and `Problem.strides`. `KERNEL` is the weights.
INPUT, KERNEL, RESULT = range(3)
# An innermost loop over at most this many input features is unrolled.
_MAX_UNROLLED_FEATURES = 4
# The independent accumulators that keep a core busy: two units each start a multiply-add per cycle, which takes four.
SUMS_IN_FLIGHT = 8

_cached_footprint = lru_cache(maxsize=4096)(WindowFootprint)


def vector_axis_length(problem: Problem, vector_axis: str) -> int:
    """Return how many lanes an axis could fill. Along the groups, each group takes a lane for each output feature."""
    return problem.count(["g", "f"] if vector_axis == "g" else [vector_axis])


@dataclass(frozen=True)
class Schedule:
    """How a direct convolution is vectorised, tiled, blocked and split into tasks. The module's docstring draws it."""

    problem: Problem
    lanes: int
    vector_axis: str
    """The axis along the lanes. If it is `g`, the lanes hold all the output features of a few groups."""
    row_axis: str
    """The axis of the result along which a tile's rows run."""
    row_count: int
    column_count: int
    """The number of registers in each row of a tile."""
    is_packed: bool = False
    """Whether the weights are copied into a panel on the stack, with the output features innermost."""
    is_unrolled: bool = False
    """Whether the loop over `row_tap_axis` is fully unrolled, so that neighbouring rows share their loads."""
    block_sizes: tuple[int, ...] = ()
    """The size of a block of the reduction along each of `reduction_axes`."""
    parts: int = 1
    """Into how many parts the reduction is split for separate tasks.

    Each part writes a partial result of its own. These follow each other in the buffer, and the caller adds them up.
    """
    tiles_per_chunk: int = 1
    chunks_per_task: int = 1
    strips_per_task: int = 1
    jam_factor: int = 1
    """The unroll-and-jam factor of the loop over `row_tap_axis`, for windows that are too long to unroll fully.

    It applies only where no row of a tile reads padding.
    """

    @cached_property
    def footprints(self) -> list[WindowFootprint]:
        """Return the footprint of each spatial dimension's window."""
        return list(map(_cached_footprint, self.problem.conv.windows))

    @property
    def strides(self) -> list[dict[str, int]]:
        """Return, for each role, the stride of every axis in that tensor. An axis that it lacks has the stride 0."""
        return self.problem.strides

    @property
    def reduces_lanes(self) -> bool:
        """Return whether the vectors run along an axis of the reduction, so that their lanes are finally added up."""
        return self.vector_axis[0] in "cw"

    @property
    def column_axis(self) -> str:
        """Return the axis of the result along which a tile's columns run."""
        return "f" if self.reduces_lanes else self.vector_axis

    @cached_property
    def columns_per_register(self) -> int:
        """Return how many indices of `column_axis` one accumulator holds."""
        if self.reduces_lanes:
            return 1
        return self.lanes // self.problem.conv.outputs if self.vector_axis == "g" else self.lanes

    @property
    def tile_width(self) -> int:
        """Return how many indices of `column_axis` a full tile has."""
        return self.column_count * self.columns_per_register

    @cached_property
    def reduction_axes(self) -> list[str]:
        """Return the axes of the reduction, in the order of their loops, outermost first.

        They follow the input's layout, except that the vector's axis is innermost. With vectors along output positions,
        the input features are innermost instead, unless this is a kernel gradient.
        """
        input_axes = (axis for axis in self.problem.input_order if axis[0] in "ci")
        axes = [f"w{axis[1:]}" if axis[0] == "i" else axis for axis in input_axes]
        features_go_last = self.vector_axis[0] == "o" and not self.problem.is_kernel_gradient
        # The sort is stable, and False comes before True, so it only moves those axes to the end.
        return sorted(axes, key=lambda axis: (axis == self.vector_axis, axis == "c" and features_go_last))

    @cached_property
    def loop_axes(self) -> list[str]:
        """Return those `reduction_axes` that remain loops, which is all but an unrolled `row_tap_axis`."""
        return [axis for axis in self.reduction_axes if not (self.is_unrolled and axis == self.row_tap_axis)]

    @property
    def row_tap_axis(self) -> str:
        """Return the taps of the rows' dimension, such as `w1` for rows along `o1`. For other rows, this is no axis."""
        return f"w{self.row_axis[1:]}"

    @property
    def accumulator_copies(self) -> int:
        """Return how many sets of accumulators the jammed taps take turns on.

        A tile of fewer than `SUMS_IN_FLIGHT` registers needs several, or each multiply-add would wait for the last.
        """
        return min(self.jam_factor, ceil_div(SUMS_IN_FLIGHT, self.row_count * self.column_count))

    @property
    def jammed_ranges(self) -> list[tuple[int, int]]:
        """Return those `row_ranges` that get a jammed loop, which are the ones with all of a tile's rows."""
        if self.jam_factor == 1:
            return []
        full_ranges = [(0, count) for count in self._tile_sizes(self.row_axis, self.row_count)]
        return [bounds for bounds in full_ranges if bounds in self.row_ranges]

    @property
    def patterns(self) -> TilePatterns:
        """Return the (step, row) pairs that each kind of tile computes if the taps are unrolled.

        A step is one iteration of the loop over taps. Tiles differ in kind by their phase and by the padding they meet.
        """
        return tile_patterns(self.footprint(self.row_axis).window, self.row_count)

    @property
    def unrolls_features(self) -> bool:
        """Return whether the innermost loop runs over a few input features, and is therefore unrolled."""
        if self.loop_axes[-1] != "c" or self.vector_axis == "c":
            return False
        return self.problem.conv.inputs == self.block_shape["c"] <= _MAX_UNROLLED_FEATURES

    @cached_property
    def block_shape(self) -> dict[str, int]:
        """Return `block_sizes` by axis."""
        return dict(zip(self.reduction_axes, self.block_sizes, strict=True))

    @cached_property
    def block_grid(self) -> dict[str, int]:
        """Return the number of blocks along each axis of the reduction."""
        return {axis: ceil_div(self.problem.sizes[axis], size) for axis, size in self.block_shape.items()}

    @cached_property
    def strip_grid(self) -> dict[str, int]:
        """Return the grid of the strips. A panel holds one group, so with packing each group has strips of its own."""
        groups = {"g": self.problem.conv.groups} if self.is_packed else {}
        return groups | self._grid_along(self.column_axis, self.tile_width)

    @cached_property
    def tile_grid(self) -> dict[str, int]:
        """Return the grid of the tiles of one strip, in the result's order. It spans the result's other axes."""
        grid = {}
        for axis in self.problem.result_order:
            is_in_lanes = axis == "f" and self.vector_axis == "g"
            if axis in self.strip_grid or is_in_lanes:
                continue
            if axis == self.row_axis:
                grid.update(self._grid_along(axis, self.row_count))
            else:
                grid[axis] = self.problem.sizes[axis]
        return grid

    @cached_property
    def task_grid(self) -> dict[str, int]:
        """Return the grid of the tasks: by part of the reduction, by range of chunks, and by range of strips."""
        return {
            "part": self.parts,
            "chunks": ceil_div(self.chunk_count, self.chunks_per_task),
            "strips": ceil_div(self.strip_count, self.strips_per_task),
        }

    @property
    def block_count(self) -> int:
        """Return the number of blocks in the whole reduction."""
        return math.prod(self.block_grid.values())

    @property
    def strip_count(self) -> int:
        """Return the number of strips in the result."""
        return math.prod(self.strip_grid.values())

    @property
    def tile_count(self) -> int:
        """Return the number of tiles in one strip."""
        return math.prod(self.tile_grid.values())

    @property
    def chunk_count(self) -> int:
        """Return the number of chunks that the tiles of a strip are split into."""
        return ceil_div(self.tile_count, self.tiles_per_chunk)

    @cached_property
    def row_ranges(self) -> list[tuple[int, int]]:
        """Return each range of a tile's rows that is ever computed together. Each gets code of its own.

        A range is a half-open pair (first row, end row). It lacks some rows if the tile is the last and is short, or if
        those rows read padding at some taps.
        """
        if self.row_axis[0] == "o":
            return sorted(row_ranges(self.footprint(self.row_axis).window, self.row_count))
        return [(0, count) for count in self._tile_sizes(self.row_axis, self.row_count)]

    @property
    def strip_widths(self) -> list[int]:
        """Return the distinct widths of the strips, the last strip's last. Each width gets code of its own."""
        return self._tile_sizes(self.column_axis, self.tile_width)

    def footprint(self, axis: str) -> WindowFootprint:
        """Return the footprint of the dimension that a spatial axis, such as `o1` or `w1`, belongs to."""
        return self.footprints[int(axis[1:])]

    def length(self, axis: str) -> int:
        """Return the size of an axis. For output positions, that is the size of their longest phase."""
        return self.footprint(axis).phase_length if axis[0] == "o" else self.problem.sizes[axis]

    def step(self, role: int, axis: str) -> int:
        """Return how many elements a tensor advances for one step along an axis of a tile or of the reduction.

        Unlike a stride, this also moves the input for a step along taps or output positions. With a window stride of 2
        on a channels-last input of 16 features, `step(INPUT, "o1")` is 32.
        """
        strides = self.strides[role]
        is_spatial = len(axis) > 1
        if not is_spatial:
            return strides[axis]
        footprint = self.footprint(axis)
        input_stride = strides[f"i{axis[1:]}"]
        # A tensor has either this axis or the input positions, or neither, so at most one term of each sum is not 0.
        if axis[0] == "o":
            return footprint.period * strides[axis] + footprint.row_step * input_stride
        return footprint.tap_step * strides[axis] + footprint.input_step * input_stride

    def lane_offsets(self, role: int, count: int) -> tuple[int, ...]:
        """Return the offset in a tensor of each lane of a vector that holds `count` indices of `vector_axis`.

        `(0, 1, 2, 3)` is a contiguous load, `(0, 0, 0, 0)` a broadcast, and anything else needs a shuffle. Two groups
        with one input and two output features each read a channels-last input at `(0, 0, 1, 1)`.
        """
        step = self.step(role, self.vector_axis)
        features = self.problem.conv.outputs if self.vector_axis == "g" else 1
        feature_stride = self.strides[role]["f"]
        return tuple(index * step + feature * feature_stride for index in range(count) for feature in range(features))

    def has_whole_vectors(self, role: int) -> bool:
        """Return whether a tensor is accessed with no mask, shuffle or broadcast, which are slow for 16-bit floats."""
        if self.vector_axis not in "fg" or self.problem.sizes[self.vector_axis] % self.columns_per_register:
            return False
        return self.lane_offsets(role, self.columns_per_register) == tuple(range(self.lanes))

    def _grid_along(self, axis: str, size: int) -> dict[str, int]:
        """Return the grid of the tiles of `size` along an axis. Output positions get a second axis, for their phase."""
        phases = {f"{axis} phase": self.footprint(axis).phases} if axis[0] == "o" else {}
        return {axis: ceil_div(self.length(axis), size)} | phases

    def _tile_sizes(self, axis: str, size: int) -> list[int]:
        """Return the distinct sizes of the tiles along an axis. A length of 20 in tiles of 6 gives `[6, 2]`."""
        full_tiles, remainder = divmod(self.length(axis), size)
        sizes = [size] if full_tiles else []
        return [*sizes, remainder] if remainder else sizes
