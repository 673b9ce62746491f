"""Decomposing an op whose sharding rule does not cover a sharded dimension into simpler ops whose rules do.

| Along a sharded dimension | It becomes |
|---|---|
| `concatenate` of different tensors | pads and selects |
| `pad` with interior padding | a pad along a new dimension, a reshape and an edge pad |
| `dynamic_slice` at constant indices | a slice |
| `dynamic_update_slice` at constant indices | a pad and a select |
| `gather` or `scatter` at constant, regular indices | slices, repeats, pads and selects |
| `dot_general` with a constant banded matrix, as in a linear resize | a stencil |
| `chlo.scan` that is a cumulative sum, product, maximum or minimum | a `reduce_window` |

The new ops are temporary. `GraphReader._try_decomposing` reads them in place of the op, and they reach the module only
as the tiles that their rules build.

The widths of a pad are `(low, high, interior)`. A *box* has a range of elements for each of some dimensions. The
operands of a scatter are the tensor, the indices and the updates, and those of a gather are the first two of these.
"""

from __future__ import annotations

from collections.abc import Callable

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.indexing.band import BandedProductMatcher
from hlopass.dialect_utils.indexing.bounds import IntervalEvaluator
from hlopass.dialect_utils.indexing.constant_indices import ConstantIndexing, build_range_mask
from hlopass.dialect_utils.indexing.dimension_numbers import GatherScatterDims
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.ir.evaluator import UnknownValueError
from hlopass.dialect_utils.ir.ops import match_reducer, short_name
from hlopass.dialect_utils.tensor.control import select
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.windows.cumulative import CumulativeReduction
from hlopass.dialect_utils.windows.reducers import REDUCERS, apply_reducer, reducer_identity
from hlopass.passes.lib.sharding_rules.rule import NoRuleError, RuleContext

_IRREGULAR_INDICES = "its indices along a sharded dimension are not constants of a regular pattern"
# A function that tells whether stock JAX shards the op's result along a dimension.
_StockShards = Callable[[int], bool]


class OpDecomposer:
    """Builds the decompositions for the ops of one block."""

    # The names of the ops that may have a decomposition.
    OPS = frozenset(
        {"chlo.scan", "concatenate", "dot_general", "dynamic_slice", "dynamic_update_slice", "gather", "pad", "scatter"}
    )

    def __init__(self, context: RuleContext, evaluator: IntervalEvaluator, bands: BandedProductMatcher) -> None:
        self._context = context
        self._evaluator = evaluator
        self._bands = bands
        self.updated_boxes: dict[ir.OpView, dict[int, range]] = {}
        """For each update that was decomposed, the box outside which its result equals its first operand."""

    def decompose(self, op: ir.OpView, stock_shards: _StockShards) -> Tensor | None:
        """Build the first result of `op` from simpler ops, or return None if the op's own rule is to be used.

        `stock_shards(dim)` tells whether stock JAX shards the result along `dim`. Such a dimension may call for a
        decomposition even if no operand is sharded. If the op needs one and has none, this may raise `NoRuleError`.
        """
        match short_name(op):
            case "concatenate":
                return self._decompose_concatenate(op, stock_shards)
            case "pad":
                return self._decompose_interior_pad(op, stock_shards)
            case "dynamic_slice":
                return self._decompose_dynamic_slice(op)
            case "dynamic_update_slice":
                return self._decompose_dynamic_update_slice(op, stock_shards)
            case "gather":
                return self._decompose_gather(op)
            case "scatter" if len(op.results) == 1:
                return self._decompose_scatter(op, stock_shards)
            case "dot_general":
                return self._decompose_banded_product(op)
            case "chlo.scan":
                return self._decompose_scan(op)
        return None

    def _decompose_concatenate(self, op: ir.OpView, stock_shards: _StockShards) -> Tensor | None:
        """Pad the first operand to the result's size, and select each other operand into its place."""
        dim = op.dimension.value
        if not stock_shards(dim) and not any(self._context.is_sharded(operand, dim) for operand in op.operands):
            return None
        # Empty operands are left out.
        first, *others = (Tensor(operand) for operand in op.operands if all(operand.type.shape))
        start = first.shape[dim]
        x = first.pad({dim: (0, op.result.type.shape[dim] - start, 0)})
        for part in others:
            x = _overlay(x, part, {dim: range(start, start + part.shape[dim])})
            start += part.shape[dim]
        return x

    def _decompose_interior_pad(self, op: ir.OpView, stock_shards: _StockShards) -> Tensor | None:
        """Make the holes along each sharded dimension by padding a new dimension after it, and merging the two.

        With one hole, `[a, b]` becomes `[[a, 0], [b, 0]]` and then `[a, 0, b, 0]`. The edge pad drops the last hole.
        """
        x, padding_value = map(Tensor, op.operands)
        widths = dict(enumerate(zip(op.edge_padding_low, op.edge_padding_high, op.interior_padding, strict=True)))
        dims = [
            dim
            for dim, (_, _, holes) in widths.items()
            if holes and (self._context.is_sharded(x.value, dim) or stock_shards(dim))
        ]
        if not dims:
            return None
        for dim in dims:
            low, high, holes = widths[dim]
            shape = list(x.shape)
            shape[dim] *= holes + 1
            x = x.with_axis(dim + 1).pad({dim + 1: (0, holes, 0)}, padding_value).reshape(shape)
            widths[dim] = (low, high - holes, 0)
        return x.pad(widths, padding_value)

    def _decompose_dynamic_slice(self, op: ir.OpView) -> Tensor | None:
        """Slice the sharded dimensions statically. The others keep their dynamic start indices."""
        x = Tensor(op.operand)
        shape = op.result.type.shape
        dims = [dim for dim in range(x.rank) if shape[dim] < x.shape[dim] and self._context.is_sharded(x.value, dim)]
        if not dims:
            return None
        x = x.slice({dim: self._constant_range(op, dim, shape[dim]) for dim in dims})
        if list(x.shape) == shape:
            return x
        # Along the dimensions that now have their final size, the start indices are clamped to 0.
        starts = list(op.start_indices)
        return Tensor(stablehlo.dynamic_slice(x.value, starts, shape))

    def _decompose_dynamic_update_slice(self, op: ir.OpView, stock_shards: _StockShards) -> Tensor | None:
        """Select the padded update into the operand. Each dimension that it does not span needs a constant start."""
        x = Tensor(op.operand)
        update = Tensor(op.update)

        def is_sharded(dim: int) -> bool:
            if self._context.is_sharded(x.value, dim):
                return True
            # A loop's stack of outputs gets one row in each trip, and stays unsharded along that dimension.
            return update.shape[dim] > 1 and (self._context.is_sharded(update.value, dim) or stock_shards(dim))

        dims = [dim for dim in range(x.rank) if update.shape[dim] < x.shape[dim]]
        sharded_dims = [dim for dim in dims if is_sharded(dim)]
        if not sharded_dims:
            return None
        box = {dim: self._constant_range(op, dim, update.shape[dim]) for dim in dims}
        self.updated_boxes[op] = box
        return _overlay(x, update, box)

    def _constant_range(self, op: ir.OpView, dim: int, size: int) -> range:
        """Return the `size` elements along `dim` that a dynamic slice or update touches, or raise `NoRuleError`."""
        start = self._evaluator.integer(Cursor(self._context.constants.graph, op.start_indices[dim]))
        if start is None:
            raise NoRuleError(_IRREGULAR_INDICES)
        # StableHLO clamps the start, so that the slice lies inside the operand.
        start = min(max(start, 0), op.operand.type.shape[dim] - size)
        return range(start, start + size)

    def _decompose_gather(self, op: ir.OpView) -> Tensor | None:
        """Build a `gather` that indexes a sharded dimension from slices and repeats."""
        x = Tensor(op.operands[0])
        if not any(self._context.is_sharded(x.value, dim) for dim in _dims_without_factor(op)):
            return None
        try:
            return self._constant_indices(op).gather(x, op.result.type.shape)
        except UnknownValueError:
            raise NoRuleError(_IRREGULAR_INDICES) from None

    def _decompose_scatter(self, op: ir.OpView, stock_shards: _StockShards) -> Tensor | None:
        """Build a `scatter` by padding the updates to the operand's shape, and combining the two elementwise."""
        x = Tensor(op.operands[0])
        updates = Tensor(op.operands[2])
        indexes_sharded_dim = any(
            self._context.is_sharded(x.value, dim) or stock_shards(dim) for dim in _dims_without_factor(op)
        )
        if not indexes_sharded_dim and not self._has_updates_without_factor(op):
            return None
        try:
            indices = self._constant_indices(op)
            combiner = _scatter_combiner(op)
            self.updated_boxes[op] = indices.box
            if combiner == "add":
                # The padding is zeros, so a sum needs no mask.
                scattered = indices.scatter(updates)
                return scattered if self._context.is_zero(x.value) else x + scattered
            is_written = indices.written_mask()
        except UnknownValueError:
            raise NoRuleError(_IRREGULAR_INDICES) from None
        scattered = indices.scatter(updates)
        return select(is_written, scattered if combiner == "set" else apply_reducer(combiner, x, scattered), x)

    def _has_updates_without_factor(self, op: ir.OpView) -> bool:
        """Return whether an unbatched scatter has its updates sharded along a dimension that its rule cannot shard."""
        indexing = GatherScatterDims.from_op(op)
        # These dimensions of the updates count windows, or run within one that is not a whole axis of the operand.
        dims = (*indexing.batch, *(dim for dim in indexing.windows if dim not in indexing.whole_windows))
        # `paired` holds the batching dimensions, as `vmap` makes them.
        return not indexing.paired and any(self._context.is_sharded(op.operands[2], dim) for dim in dims)

    def _constant_indices(self, op: ir.OpView) -> ConstantIndexing:
        """Evaluate the indices of a gather or a scatter at compile time. It raises if they are not constants."""
        return ConstantIndexing.from_op(op, self._evaluator, Cursor(self._context.constants.graph, op.operands[1]))

    def _decompose_banded_product(self, op: ir.OpView) -> Tensor | None:
        """Build the stencil that equals a product with a constant banded matrix along a sharded dimension."""
        if not any(map(self._context.is_sharded, op.operands)):
            return None
        product = self._bands.product(op)
        if product and self._context.is_sharded(product.source, product.axis):
            return product.band.apply(Tensor(product.source), product.axis).transpose(product.order)
        return None

    def _decompose_scan(self, op: ir.OpView) -> Tensor | None:
        """Build a cumulative `chlo.scan` as the `reduce_window` that JAX emits for a CPU.

        The scan must have one input, start from its reducer's identity, and have no use of its final carry.
        """
        if len(op.operands) != 2 or len(op.results) != 2 or any(True for _ in op.results[1].uses):
            return None
        x, initial = op.operands
        block = op.regions[0].blocks[0]
        # The body must apply one op to the element and the carry, and return that as both the output and the new carry.
        reducer, *_, terminator = block.operations
        is_one_op = set(reducer.operands) == set(block.arguments) and set(terminator.operands) == set(reducer.results)
        name = short_name(reducer)
        dtype = x.type.element_type
        if (
            not self._context.is_sharded(x)
            or not is_one_op
            or name not in REDUCERS
            or isinstance(dtype, ir.ComplexType)
        ):
            return None
        if self._context.constants.uniform(initial) != reducer_identity(name, DType.from_ir(dtype)):
            return None
        is_backwards = "is_reverse" in op.attributes and bool(op.attributes["is_reverse"])
        return CumulativeReduction(op.attributes["dimension"].value, is_backwards).build_unplanned(Tensor(x), name)


def _dims_without_factor(op: ir.OpView) -> list[int]:
    """Return the dimensions of the operand of a gather or a scatter that the op's own rule cannot shard."""
    indexing = GatherScatterDims.from_op(op)
    # The rule can shard a dimension that is taken whole, like `:` in `x[rows, :]`, and a batching dimension.
    shardable_dims = {*indexing.whole_windows.values(), *indexing.paired.values()}
    return [dim for dim in range(op.operands[0].type.rank) if dim not in shardable_dims]


def _scatter_combiner(op: ir.OpView) -> str:
    """Return how a scatter combines an update with the old value: "set", or a reducer's name. Else raise."""
    block = op.regions[0].blocks[0]
    if op.operands[0].type != op.results[0].type:
        raise NoRuleError("it combines its updates in another dtype than its operand's")
    # A body that only returns its second argument, the update, overwrites the old value.
    if len(block.operations) == 1 and block.operations[0].operands[0] == block.arguments[1]:
        return "set"
    name = (match_reducer(op) or "").removeprefix("stablehlo.")
    if name not in REDUCERS:
        raise NoRuleError("it does not set, add, multiply, or take a maximum or a minimum")
    return name


def _overlay(x: Tensor, part: Tensor, box: dict[int, range]) -> Tensor:
    """Build `x` with `part` in place of its elements in `box`, as a select between `x` and the padded `part`."""
    widths = {dim: (elements.start, x.shape[dim] - elements.stop, 0) for dim, elements in box.items()}
    return select(build_range_mask(x.shape, {dim: [elements] for dim, elements in box.items()}), part.pad(widths), x)
