"""The bytes that one device receives in a run: with XLA's partitioner, by estimate, and in a region, by count.

The estimate follows what JAX 0.10.2 and 0.12.2 compile for one op at a time.
`python -m benchmarks.sharding.drawn` tries it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.op import read_convolution, why_untouchable
from hlopass.dialect_utils.indexing.numbers import Indexing
from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.ir.ops import is_numeric, is_op, short_name
from hlopass.dialect_utils.loops.collective import COLLECTIVES
from hlopass.dialect_utils.loops.loop import Loop
from hlopass.dialect_utils.loops.trips import UNKNOWN_TRIPS
from hlopass.dialect_utils.sharding.manual_region import Dimensions
from hlopass.dialect_utils.sharding.mesh import count_shards
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.dialect_utils.windows.read import windows_of
from hlopass.passes.space_partition.context import ModuleContext
from hlopass.passes.space_partition.graph import View
from hlopass.passes.space_partition.survey import near_axes

# Where one of these loses a mesh axis, each device fills in its part of the result, and an all-reduce adds them up.
_SUMMING = {"convolution", "dot_general", "dynamic_slice", "gather", "reduce", "slice"}


def shard_bytes(value: ir.Value, dimensions: Dimensions) -> int:
    """Returns the size of one device's part of `value`, if it is sharded like this."""
    sizes = (ceil_div(size, count_shards(axes)) for size, axes in zip(value.type.shape, dimensions, strict=True))
    return math.prod(sizes) * DType.of(value.type.element_type).bytes


def exit_bytes(value: ir.Value, view: View, program: ModuleContext) -> int:
    """Returns what it takes to bring a value from its shards in a region to where stock JAX has it."""
    wanted = program.exit_dimensions(value)
    if wanted is None:
        return 0
    pairs = zip(view.held.cuts, wanted, view.shape, strict=True)
    is_there = all(not cut or size == 1 or axes[: len(cut.axes)] == cut.axes for cut, axes, size in pairs)
    return 0 if is_there else shard_bytes(value, wanted)


class Communication(NamedTuple):
    """What one device receives."""

    bytes: int = 0
    collectives: int = 0

    def plus(self, other: Communication, times: int = 1) -> Communication:
        return Communication(self.bytes + times * other.bytes, self.collectives + times * other.collectives)


def region_traffic(ops: Iterable[ir.OpView]) -> Communication:
    """Counts the collectives among `ops` and inside them, and their results."""

    def of_op(op: ir.OpView) -> Communication:
        if op.operation.name in COLLECTIVES:
            return Communication(shard_bytes(op.results[0], [()] * op.results[0].type.rank), 1)
        return _over_regions(op, [region_traffic(region.blocks[0].operations) for region in op.regions])

    return _total(map(of_op, ops))


def stock_traffic(ops: Iterable[ir.OpView], program: ModuleContext) -> Communication:
    """Estimates what XLA's partitioner moves for these ops, with all that is inside them."""

    def of_op(op: ir.OpView) -> Communication:
        if is_op(op, stablehlo.WhileOp, stablehlo.CaseOp, stablehlo.IfOp):
            return _over_regions(op, [stock_traffic(region.blocks[0].operations, program) for region in op.regions])
        values = [*op.operands, *op.results]
        if not len(op.results) or is_op(op, stablehlo.OptimizationBarrierOp) or not all(map(is_numeric, values)):
            return Communication()
        gathered, reached = _losing_axes(op, program), _reaching(op, program)
        # A gather or a sum is one collective, and a halo is a permute to each side.
        return Communication(gathered + reached, bool(gathered) + 2 * bool(reached))

    return _total(map(of_op, ops))


def _total(parts: Iterable[Communication]) -> Communication:
    return functools.reduce(Communication.plus, parts, Communication())


def may_abort(op: ir.OpView, program: ModuleContext) -> bool:
    """Tells whether an op is a pad that crops and makes holes along a sharded dimension, which XLA cannot partition."""
    if not is_op(op, stablehlo.PadOp):
        return False
    widths = zip(op.edge_padding_low, op.interior_padding, strict=True)
    layouts = zip(_layout(op.operand, program), _layout(op.result, program), strict=True)
    return any(low < 0 < holes and any(axes) for (low, holes), axes in zip(widths, layouts, strict=True))


def runs_of_regions(op: ir.OpView) -> int:
    """Returns how often an op runs the blocks inside it."""
    trips = Loop(op).trips if is_op(op, stablehlo.WhileOp) else 1
    return UNKNOWN_TRIPS if trips is None else trips


def _over_regions(op: ir.OpView, parts: list[Communication]) -> Communication:
    """A loop runs both of its regions in each trip, and a conditional just one of them."""
    if is_op(op, stablehlo.WhileOp):
        return Communication().plus(_total(parts), runs_of_regions(op))
    return max(parts, default=Communication())


def gathered_bytes(op: ir.OpView, program: ModuleContext, number: int = 0) -> tuple[int, Dimensions]:
    """Returns what it takes to free an operand of the mesh axes that the result lacks, and its sharding then."""
    operand = op.operands[number]
    kept = {axis for axes in _layout(op.results[0], program) for axis in axes}
    dimensions = tuple(axes if kept.issuperset(axes) else () for axes in _layout(operand, program))
    return (0 if dimensions == _layout(operand, program) else shard_bytes(operand, dimensions)), dimensions


def _layout(value: ir.Value, program: ModuleContext) -> Dimensions:
    # Shardy copies a constant for each reader, so it has no one sharding, and costs nothing.
    return program.stock_dimensions(value) or ((),) * value.type.rank


def _losing_axes(op: ir.OpView, program: ModuleContext) -> int:
    """Prices the mesh axes that shard an operand and not the result."""
    gathered = sum(gathered_bytes(op, program, number)[0] for number in range(len(op.operands)))
    if gathered and short_name(op) in _SUMMING:
        return shard_bytes(op.results[0], _layout(op.results[0], program))
    return gathered


def _reaching(op: ir.OpView, program: ModuleContext) -> int:
    """Prices the sharded dimensions along which an op reads other cells than the one that it writes."""
    name, result = short_name(op), op.results[0]
    number, axes = near_axes(op, program.bands, with_far=True)
    if name in ("dot_general", "gather"):
        # Propagation carries no sharding along the dimension that they index. If the result has the same mesh axes
        # from elsewhere, such as `out_shardings`, the operand is gathered along them.
        kept = {axis for cut in _layout(result, program) for axis in cut}
        before = _layout(source := op.operands[number], program)
        after = tuple(() if axis in axes and kept.issuperset(cut) else cut for axis, cut in enumerate(before))
        return 0 if after == before else shard_bytes(source, after)
    if not axes or not all((source := result if name == "concatenate" else op.operands[0]).type.shape):
        return 0
    layout = _layout(source if name == "convolution" else result, program)
    shard, total = shard_bytes(source, layout), 0
    for axis in (axis for axis in axes if layout[axis]):
        shards = count_shards(layout[axis])
        total += shard * _rows(op, axis, shards, program) // ceil_div(source.type.shape[axis], shards)
    return total


def _rows(op: ir.OpView, axis: int, shards: int, program: ModuleContext) -> int:
    """Returns how many rows along a sharded axis a device receives."""
    before, after = op.operands[0].type.shape[axis], op.results[0].type.shape[axis]
    match short_name(op):
        case "slice":
            return _shifted(before, after * op.strides[axis], op.start_indices[axis], shards)
        case "dynamic_slice":
            return _shifted(before, after, (before - after) // 2, shards)
        case "pad":
            holes = op.interior_padding[axis] + 1
            return _shifted(before, ceil_div(after, holes), -op.edge_padding_low[axis] // holes, shards)
        case "reverse":
            return ceil_div(before, shards)
        case "concatenate":
            # It knows a roll and a periodic pad, and leaves the cost to their slices. Any other takes all-to-alls.
            return 0 if _is_roll_or_wrap(op) else 2 * ceil_div(after, shards)
        case "convolution" if not why_untouchable(op):
            conv, layout = read_convolution(op)
            window = conv.windows[layout.input.index(axis) - 1]
            return min(window.span, window.output * window.stride) - 1 + _drift(window.size, after, shards)
        case "reduce_window" | "select_and_scatter":
            return min(windows_of(op)[axis].span, before)
        case "dynamic_update_slice":
            is_small = op.update.type.shape[axis] == 1 or not any(_layout(op.update, program))
            return 0 if is_small else 2 * before
        case "scatter":
            # One index costs nothing. For more, it gathers the operand or the updates, or runs a slow loop.
            found = Indexing.of(op)
            is_one_row = found.sizes[axis] == 1 and math.prod(op.operands[1].type.shape) <= len(found.indexed)
            return 0 if is_one_row else before
    return before


def _shifted(before: int, after: int, start: int, shards: int) -> int:
    """Returns the widest halos, to both sides, if `after` cells from `start` on get even shards of their own.

    For `x[4:]` of 64 rows on 4 shards, shard 0 takes the rows 4 to 18, and lacks 3. No shard lacks a lower row.
    """
    old, new = ceil_div(before, shards), ceil_div(after, shards)
    offsets = [start + shard * (new - old) for shard in (0, shards - 1)]
    return min(max(-min(offsets), 0), new) + min(max(max(offsets) + new - old, 0), new)


def _drift(size: int, outputs: int, shards: int) -> int:
    """Even shards of a layer's input and of its output drift apart, unless one size is a multiple of the other."""
    return 0 if not size % shards and not outputs % shards else shards // 2


def _is_roll_or_wrap(op: ir.OpView) -> bool:
    sources = {value.owner.operand if is_op(value.owner, stablehlo.SliceOp) else value for value in op.operands}
    return len(sources) == 1
