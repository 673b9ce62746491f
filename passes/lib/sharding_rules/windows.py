"""The sharding rules of ops with a sliding window: `convolution`, `reduce_window` and `select_and_scatter`.

A tile of such an op reads a *halo*: elements beyond its own tile of the input, as far as the window extends. Where the
halo lies outside the tensor, it stands for the op's padding. The *driver*, which is the pass that uses the rule, fills
that part with the neutral value that the rule's `fills` names.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jax.extend.mlir import ir

from hlopass.dialect_utils.conv.convolution import Window, is_trivial
from hlopass.dialect_utils.conv.op import build_convolution, read_convolution, why_untouchable
from hlopass.dialect_utils.conv.roles import keep_role
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.ranges import IndexMap, RequiredRange, TileRange
from hlopass.dialect_utils.tiling.windows import TiledTaps, convolve_tiled_taps, input_footprint, local_window
from hlopass.dialect_utils.windows.cumulative import CumulativeReduction
from hlopass.dialect_utils.windows.read import WindowedOp, read_windowed_op, read_windows
from hlopass.dialect_utils.windows.reducers import accumulation_dtype
from hlopass.passes.lib.sharding_rules.rule import (
    ZERO_FILL,
    DimAccess,
    Factor,
    FactorKind,
    FactorName,
    NoRuleError,
    RuleContext,
    ShardingRule,
    TileOp,
    elementwise_factors,
    parallel_factor,
    reduction_factor,
)

# If a convolution's taps are tiled, each tile holds partial sums for all outputs. So the taps are not tiled if the
# outputs outnumber both the taps and this limit.
_MAX_OUTPUTS_WITH_TILED_TAPS = 32
# The index of the initial value among the operands of a `reduce_window` of one tensor.
_INITIAL_VALUE_OPERAND = 1


def convolution_rule(op: ir.OpView, context: RuleContext) -> ShardingRule:
    """Return the rule of `convolution`.

    The factors "batch", "inputs", "outputs" and "groups" are named after the fields of `Convolution` that they tile.
    The factor of a spatial dimension is named by its index, and `_spatial_factor` chooses what it iterates over.
    """
    if reason := why_untouchable(op):
        raise NoRuleError(reason)
    conv, layout = read_convolution(op)
    x_batch, *x_spatial, x_features = layout.input
    y_batch, *y_spatial, y_features = layout.result
    *kernel_spatial, kernel_inputs, kernel_outputs = layout.kernel
    factors: dict[FactorName, Factor] = {
        "batch": parallel_factor(conv.batch, {0: x_batch}, y_batch),
        "inputs": reduction_factor(conv.inputs, {0: x_features, 1: kernel_inputs}),
        "outputs": parallel_factor(conv.outputs, {1: kernel_outputs}, y_features),
    }
    if conv.groups > 1:
        # The groups lie end to end in the input's batch or features, and in the output features of the kernel and the
        # result. Those dimensions can be tiled only by whole groups, so "groups" replaces the factors that they had.
        grouped = factors.pop("batch" if layout.batch_grouped else "inputs")
        del factors["outputs"]
        group_outputs = IndexMap.blocks(conv.outputs)
        x_access = DimAccess(grouped.operands[0].dim, IndexMap.blocks(grouped.length))
        kernel_access = DimAccess(kernel_outputs, group_outputs)
        factors["groups"] = Factor(conv.groups, {0: x_access, 1: kernel_access}, DimAccess(y_features, group_outputs))
    for index, window in enumerate(conv.windows):
        if factor := _spatial_factor(op, context, window, x_spatial[index], kernel_spatial[index], y_spatial[index]):
            factors[index] = factor

    def build(tile: TileOp) -> list[Tensor]:
        if not tile.factor_tiles:
            return tile.clone()
        tiled_fields = {name: tiles.size for name, tiles in tile.factor_tiles.items() if isinstance(name, str)}
        windows = list(conv.windows)
        tiled_taps = {}
        for index, window in enumerate(conv.windows):
            if tiles := tile.factor_tiles.get(index):
                windows[index] = _tile_window(window, factors[index], tiles)
                if factors[index].kind is FactorKind.REDUCTION:
                    # A tap that lies in several tiles must be summed in only one of them.
                    taps = RequiredRange(tiles, range(window.taps), owner_only=True)
                    tiled_taps[index] = TiledTaps(window, taps, x_spatial[index], kernel_spatial[index])

        def convolve(x: Tensor, kernel: Tensor, segment_windows: dict[int, Window]) -> Tensor:
            """Build the tile's convolution or, if taps are tiled, its term for one *segment*: a range of those taps.

            `segment_windows` has the segment's window for each spatial dimension whose taps are tiled.
            """
            local_windows = tuple(segment_windows.get(index, window) for index, window in enumerate(windows))
            local = replace(conv, windows=local_windows, **tiled_fields)
            y = build_convolution(local, layout, x, kernel, op.result.type.element_type, op.precision_config)
            # If the op is a layer's gradient, remarks should still call it that.
            keep_role(op, y.value.owner)
            return y

        return [convolve_tiled_taps(tile.operands[0], tile.operands[1], tiled_taps, convolve, tile.current)]

    fills = {0: ZERO_FILL, 1: ZERO_FILL}
    return ShardingRule(list(op.operands), factors, build, fills, is_expensive=True, is_product=True, has_windows=True)


def _spatial_factor(
    op: ir.OpView, context: RuleContext, window: Window, x_dim: int, kernel_dim: int, y_dim: int
) -> Factor | None:
    """Return the factor of one spatial dimension of a convolution, or None if that dimension cannot be tiled.

    The three `_dim` arguments number that dimension in the input, the convolution's kernel and the result. The factor
    usually iterates over the outputs. In two cases, which are typical of gradients, it iterates over the taps or the
    inputs instead, so that less data moves between tiles.
    """
    input_is_sharded = context.is_sharded(op.lhs, x_dim)
    if window.parallel():
        # This is a batch dimension that is encoded as a window. The pass `conv-partition-parallel-dims` handles it.
        return None
    if context.is_sharded(op.rhs, kernel_dim) or (input_is_sharded and window.taps > window.output):
        # A long kernel and few outputs, as in a kernel's gradient. Each tile sums over some taps, for all outputs.
        # A reversed kernel moves backwards over the input, which the index map below does not describe.
        if window.reversed or window.output > max(window.taps, _MAX_OUTPUTS_WITH_TILED_TAPS):
            return None
        operands = {0: DimAccess(x_dim, input_footprint(window, of_taps=True)), 1: DimAccess(kernel_dim)}
        return Factor(window.taps, operands, None, FactorKind.REDUCTION)
    if input_is_sharded and window.stride == 1 and window.output > window.size * window.input_dilation:
        # There are more outputs than inputs, as in the input gradient of a layer whose input was padded by another op.
        # Each tile computes all outputs that its own inputs affect, so the tiles of the result overlap. The gradient of
        # that padding op needs a halo exchange anyway, and the same exchange adds up the overlaps.
        # Input `i` lies at `i * input_dilation + low` after dilation and padding. With a stride of 1, it affects the
        # output of that index and at most the `span - 1` outputs before it.
        affected_outputs = IndexMap(window.input_dilation, window.low - window.span + 1, window.low)
        return Factor(window.size, {0: DimAccess(x_dim)}, DimAccess(y_dim, affected_outputs), FactorKind.OVERLAPPING)
    # The usual case: each tile computes some outputs, from a tile of the input with its halo.
    return Factor(window.output, {0: DimAccess(x_dim, input_footprint(window))}, DimAccess(y_dim))


def _tile_window(window: Window, factor: Factor, tiles: TileRange) -> Window:
    """Return the window of one tile, when `factor` is the factor of `window` and is split into `tiles`."""
    if factor.kind is FactorKind.OVERLAPPING:
        # With full padding, the tile gives every output that any of its inputs affects.
        return replace(window, size=tiles.size, low=window.span - 1, high=window.span - 1)
    return local_window(window, tiles, of_taps=factor.kind is FactorKind.REDUCTION)


def reduce_window_rule(op: ir.OpView, context: RuleContext) -> ShardingRule:
    """Return the rule of `reduce_window`: a pool, a sliding sum or a cumulative op. Each factor tiles the outputs.

    A padded or dilated dimension can be tiled only if the initial value is the identity of a known reducer, because the
    halo stands in for the padding. In that case, a `pad` of the identity before the op is taken as part of it.
    """
    operands = list(op.operands)
    input_count = len(op.results)
    parsed = read_windowed_op(op, context.constants, absorb=True)
    has_identity = isinstance(parsed, WindowedOp)
    absorbs_pad = False
    if isinstance(parsed, WindowedOp):
        operands[0] = parsed.source
        windows = parsed.windows
        absorbs_pad = bool(parsed.pad)
        if cumulative := CumulativeReduction.match(windows):
            return _cumulative_rule(operands, cumulative, parsed.reducer)
    else:
        windows = read_windows(op)
    factors: dict[FactorName, Factor] = {}
    for dim, window in enumerate(windows):
        reads_padding = max(window.low, window.high) > 0 or window.input_dilation != 1
        if has_identity or not reads_padding:
            inputs = dict.fromkeys(range(input_count), DimAccess(dim, input_footprint(window)))
            factors[dim] = Factor(window.output, inputs, DimAccess(dim))

    def build(tile: TileOp) -> list[Tensor]:
        local_windows = [
            local_window(window, tile.factor_tiles[dim]) if dim in tile.factor_tiles else window
            for dim, window in enumerate(windows)
        ]
        if not absorbs_pad:
            return tile.clone(padding=_padding_attribute(local_windows))
        # The op itself has no padding, so the tile gets a `pad` of its own for what the halo does not replace.
        widths = {dim: (each.low, each.high, each.input_dilation - 1) for dim, each in enumerate(local_windows)}
        x, initial = tile.operands
        return replace(tile, operands=[x.pad(widths, initial), initial]).clone()

    fills: dict[int, int | None] = {}
    if has_identity:
        # A zero is named as such, because the halo exchange can supply zeros itself.
        fills[0] = ZERO_FILL if context.is_zero(operands[-1]) else _INITIAL_VALUE_OPERAND
    return ShardingRule(operands, factors, build, fills, is_expensive=True, has_windows=True)


def _cumulative_rule(operands: list[ir.Value], cumulative: CumulativeReduction, reducer: str) -> ShardingRule:
    """Return the rule of a `reduce_window` that is a cumulative sum, product, maximum or minimum.

    Its window is as long as the tensor, so a halo would be everything. Instead, each tile accumulates only its own
    elements, and the driver adds in the totals of the earlier tiles: see `ShardingRule.cumulative`.
    """
    factors = elementwise_factors(operands, range(operands[0].type.rank))
    factors[cumulative.axis] = factors[cumulative.axis]._replace(kind=FactorKind.CUMULATIVE)

    def build(tile: TileOp) -> list[Tensor]:
        x = tile.operands[0]
        if cumulative.axis in tile.factor_tiles:
            # The driver converts back once it has added the earlier totals, so the result is rounded only once.
            x = x.convert(accumulation_dtype(x.element_type).to_ir())
        # The op is built as *unplanned*, so that `window-select-form` can still choose a form for it.
        return [cumulative.build_unplanned(x, reducer)]

    fills = {0: _INITIAL_VALUE_OPERAND}
    return ShardingRule(
        operands, factors, build, fills, reducer=reducer, cumulative=cumulative, is_expensive=True, has_windows=True
    )


def select_and_scatter_rule(op: ir.OpView, context: RuleContext) -> ShardingRule:
    """Return the rule of `select_and_scatter`, which is the gradient of a maximum or minimum pool.

    Operand 0 is the pool's input, and operand 1 has one gradient for each window. A factor iterates over the windows.
    Each tile sends the gradients of its own windows to the inputs that they chose, which may lie in its halo. So the
    tiles of the result overlap, and must be added. That is right only if the op adds too, starting from zero. Any other
    `select_and_scatter` can be tiled only along the dimensions that have no window.
    """
    is_pool_gradient = isinstance(read_windowed_op(op, context.constants, absorb=False), WindowedOp)
    factors: dict[FactorName, Factor] = {}
    for dim, window in enumerate(read_windows(op)):
        if is_trivial(window):
            factors[dim] = parallel_factor(window.size, {0: dim, 1: dim}, dim)
        elif is_pool_gradient:
            inputs = DimAccess(dim, input_footprint(window))
            factors[dim] = Factor(window.output, {0: inputs, 1: DimAccess(dim)}, inputs, FactorKind.OVERLAPPING)
    # A pool's gradient has no `padding` of its own, since JAX pads the operand instead. So a plain copy of the op is
    # right for a tile. Only the gradients need a fill: a window past the end then adds zero, whatever it selects.
    return ShardingRule(list(op.operands), factors, fills={1: ZERO_FILL}, is_expensive=True, has_windows=True)


def _padding_attribute(windows: Sequence[Window]) -> ir.Attribute:
    """Return the `padding` attribute of a `reduce_window` with these windows."""
    padding = np.array([(window.low, window.high) for window in windows], np.int64)
    return ir.DenseIntElementsAttr.get(padding.reshape(-1, 2))
