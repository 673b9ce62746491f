"""The rules of convolutions, pools and running sums."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from jax.extend.mlir import ir

from hlopass.dialect_utils.conv.convolution import Window, is_trivial
from hlopass.dialect_utils.conv.op import build_convolution, read_convolution, why_untouchable
from hlopass.dialect_utils.conv.words import keep_role
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.ranges import IndexMap, RequiredRange, TileRange
from hlopass.dialect_utils.tiling.windows import TiledTaps, convolve_tiled_taps, input_footprint, local_window
from hlopass.dialect_utils.windows.cumulative import Cumulative
from hlopass.dialect_utils.windows.read import Windowed, read, windows_of
from hlopass.dialect_utils.windows.reducers import computed_in
from hlopass.passes.lib.sharding_rules.layout import alike
from hlopass.passes.lib.sharding_rules.rule import Factor, Kind, LocalOp, NoRuleError, RuleContext, ShardingRule, plain

# With the taps cut, each device holds all outputs. There may be as many as taps, or this many.
_FEW_OUTPUTS = 32


def _local(window: Window, factor: Factor, loop: TileRange) -> Window:
    if factor.kind is Kind.SPREAD:
        return replace(window, size=loop.size, low=window.span - 1, high=window.span - 1)
    return local_window(window, loop, factor.kind is Kind.SUMMED)


def convolution(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    if reason := why_untouchable(op):
        raise NoRuleError(reason)
    conv, layout = read_convolution(op)
    (x_batch, *x_space, x_features), (y_batch, *y_space, y_features) = layout.input, layout.result
    *taps, inputs, outputs = layout.kernel
    factors: dict[Hashable, Factor] = {
        "batch": plain(conv.batch, {0: x_batch}, y_batch),
        "inputs": plain(conv.inputs, {0: x_features, 1: inputs}, None),
        "outputs": plain(conv.outputs, {1: outputs}, y_features),
    }
    if conv.groups > 1:
        grouped, made = factors.pop("batch" if layout.batch_grouped else "inputs"), IndexMap.blocks(conv.outputs)
        read = {0: (grouped.operands[0][0], IndexMap.blocks(grouped.length)), 1: (outputs, made)}
        factors["groups"] = Factor(conv.groups, read, (y_features, made))
        del factors["outputs"]
    for index, (w, x, tap, y) in enumerate(zip(conv.windows, x_space, taps, y_space, strict=True)):
        is_cut = facts.is_cut(op.lhs, x)
        if w.parallel():
            continue
        if facts.is_cut(op.rhs, tap) or (is_cut and w.taps > w.output):
            if not w.reversed and w.output <= max(w.taps, _FEW_OUTPUTS):
                factors[index] = Factor(
                    w.taps, {0: (x, input_footprint(w, of_taps=True)), 1: (tap, IndexMap())}, None, Kind.SUMMED
                )
        elif is_cut and w.stride == 1 and w.output > w.size * w.input_dilation:
            # The gradient of a layer on a padded input. Its overlaps travel with the gradient of the padding.
            link = IndexMap(w.input_dilation, w.low - w.span + 1, w.low)
            factors[index] = Factor(w.size, {0: (x, IndexMap())}, (y, link), Kind.SPREAD)
        else:
            factors[index] = Factor(w.output, {0: (x, input_footprint(w))}, (y, IndexMap()))

    def build(site: LocalOp) -> list[Tensor]:
        if not site.loops:
            return site.copy()
        windows = [_local(w, factors[i], site.loops[i]) if i in site.loops else w for i, w in enumerate(conv.windows)]
        counts = {name: loop.size for name, loop in site.loops.items() if isinstance(name, str)}

        def convolve(x: Tensor, kernel: Tensor, changed: dict[int, Window]) -> Tensor:
            local = replace(conv, windows=tuple(changed.get(i, w) for i, w in enumerate(windows)), **counts)
            y = build_convolution(local, layout, x, kernel, op.result.type.element_type, op.precision_config)
            keep_role(op, y.value.owner)
            return y

        cut = {
            index: TiledTaps(
                w, RequiredRange(site.loops[index], range(w.taps), is_once=True), x_space[index], taps[index]
            )
            for index, w in enumerate(conv.windows)
            if index in site.loops and factors[index].kind is Kind.SUMMED
        }
        return [convolve_tiled_taps(site.operands[0], site.operands[1], cut, convolve, site.shards)]

    return ShardingRule(
        list(op.operands), factors, build, {0: None, 1: None}, is_heavy=True, is_product=True, has_windows=True
    )


def sliding(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    operands, count = list(op.operands), len(op.results)
    found = read(op, facts.constants, absorb=True)
    if isinstance(found, Windowed):
        operands[0], windows = found.source, found.windows
        if running := Cumulative.of(windows):
            return _running(operands, running, found.reducer)
    else:
        windows = windows_of(op)
    factors: dict[Hashable, Factor] = {
        axis: Factor(w.output, dict.fromkeys(range(count), (axis, input_footprint(w))), (axis, IndexMap()))
        for axis, w in enumerate(windows)
        # Only an identity can stand for padding.
        if isinstance(found, Windowed) or (max(w.low, w.high) <= 0 and w.input_dilation == 1)
    }

    def build(site: LocalOp) -> list[Tensor]:
        local = [_local(w, factors[a], site.loops[a]) if a in site.loops else w for a, w in enumerate(windows)]
        if isinstance(found, Windowed) and found.pad:
            widths = {axis: (w.low, w.high, w.input_dilation - 1) for axis, w in enumerate(local)}
            site.operands[0] = site.operands[0].pad(widths, site.operands[1])
            return site.copy()
        return site.copy(padding=_padding(local))

    fills = {0: None if facts.is_zero(operands[-1]) else 1} if isinstance(found, Windowed) else {}
    return ShardingRule(operands, factors, build, fills, is_heavy=True, has_windows=True)


def _running(operands: list[ir.Value], running: Cumulative, reducer: str) -> ShardingRule:
    factors = alike(operands, range(operands[0].type.rank))
    factors[running.axis] = factors[running.axis]._replace(kind=Kind.RUNNING)

    def build(site: LocalOp) -> list[Tensor]:
        x, shards, loop = site.operands[0], site.shards, site.loops.get(running.axis)
        if loop is None:
            return [running.as_cumsum(x, reducer)]
        y = running.as_cumsum(x.convert(computed_in(x.element_type).to_ir()), reducer)
        return [running.across(y, reducer, shards.devices, loop.axes, shards.index(loop.axes)).convert(x.element_type)]

    return ShardingRule(operands, factors, build, {0: 1}, is_heavy=True, has_windows=True)


def routed(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    """Of the gradient of a pool. Each shard routes the gradients of its own windows."""
    windows, is_sum = windows_of(op), isinstance(read(op, facts.constants, absorb=False), Windowed)
    factors: dict[Hashable, Factor] = {}
    for axis, w in enumerate(windows):
        if is_trivial(w):
            factors[axis] = plain(w.size, {0: axis, 1: axis}, axis)
        elif is_sum:
            link = input_footprint(w)
            factors[axis] = Factor(w.output, {0: (axis, link), 1: (axis, IndexMap())}, (axis, link), Kind.SPREAD)
    return ShardingRule(list(op.operands), factors, fills={1: None}, is_heavy=True, has_windows=True)


def _padding(windows: Sequence[Window]) -> ir.Attribute:
    return ir.DenseIntElementsAttr.get(np.array([(w.low, w.high) for w in windows], np.int64).reshape(-1, 2))
