"""Where propagation on a clone may find another sharding than XLA's own run of it will.

XLA simplifies a module before it propagates, in more ways than `simplified.py` repeats.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import ELEMENTWISE, is_op, short_name, terminator_operands
from hlopass.dialect_utils.sharding.annotations import defined_values, shape_of
from hlopass.dialect_utils.sharding.mesh import Axes, MeshSharding

Read = Callable[[ir.Value], MeshSharding | None]
# XLA:GPU's algebraic simplifier turns some of these into slices and pads, or moves them, and so keeps a sharding.
_OFTEN_SIMPLIFIED = {"dynamic_slice", "dynamic_update_slice", "reshape", "scatter"}
# Each dimension of their operands is the same dimension of their result.
_KEEPING_DIMENSIONS = {*ELEMENTWISE, "concatenate", "pad", "reduce_window", "reverse", "slice"}


def doubtful_losses(ops: Iterable[ir.OpView], read: Read, *, on_accelerator: bool) -> Iterator[ir.Value]:
    """Yields the results of the ops at which propagation loses a mesh axis that XLA may keep."""

    def axes(value: ir.Value, shape: Sequence[int]) -> set[str]:
        """Nothing is lost with a dimension of which `shape` keeps just one element."""
        pairs = zip(_dimensions(value, read), shape, strict=False)
        return {axis.name for axes, size in pairs if size > 1 for axis in axes}

    for op in ops:
        # XLA expands the ops of CHLO before Shardy sees them.
        if op.operation.name.startswith("chlo.") or (on_accelerator and short_name(op) in _OFTEN_SIMPLIFIED):
            result = op.results[0]
            shapes = (shape_of((result if is_op(op, stablehlo.DynamicSliceOp) else x).type) for x in op.operands)
            if set().union(*map(axes, op.operands, shapes)) - axes(result, shape_of(result.type)):
                yield from op.results


def conflicts(ops: Iterable[ir.OpView], read: Read) -> Iterator[ir.Value]:
    """Yields the results that their operands would shard in different ways, as in `u + u.T`.

    Which way wins depends on the order in which Shardy meets the ops, so even a dropped `x + 0` can change it.
    """
    for op in ops:
        if short_name(op) in _KEEPING_DIMENSIONS and _clash(
            [_dimensions(x, read) for x in (*op.operands, *op.results)]
        ):
            yield from op.results
        elif is_op(op, stablehlo.TransposeOp) and (before := _dimensions(op.operand, read)):
            if _clash([[before[axis] for axis in op.permutation], _dimensions(op.result, read)]):
                yield op.result
        elif is_op(op, stablehlo.WhileOp):
            for carry in zip(op.results, op.operands, terminator_operands(op.body.blocks[0]), strict=True):
                if _clash([_dimensions(value, read) for value in carry]):
                    yield carry[0]


def with_followers(values: Iterable[ir.Value]) -> set[ir.Value]:
    """Returns these values and the tensors that are computed from them, but not by way of a scalar."""
    pending, found = list(values), set[ir.Value]()
    while pending:
        if (value := pending.pop()) not in found and shape_of(value.type):
            found.add(value)
            for use in value.uses:
                is_returned = use.owner.operation.name in ("stablehlo.return", "sdy.return")
                pending += defined_values(use.owner.operation.parent.opview if is_returned else use.owner)
    return found


def _dimensions(value: ir.Value, read: Read) -> Sequence[Axes]:
    return sharding.dimensions if (sharding := read(value)) else ()


def _clash(shardings: Sequence[Sequence[Axes]]) -> bool:
    """Whether one mesh axis lies on two dimensions, or two axes lead one dimension."""
    sharded = [(place, axes) for dimensions in shardings for place, axes in enumerate(dimensions) if axes]
    places = {(place, axis.name) for place, axes in sharded for axis in axes}
    leaders = {(place, axes[0].name) for place, axes in sharded}
    return len({name for _, name in places}) < len(places) or len({place for place, _ in leaders}) < len(leaders)
