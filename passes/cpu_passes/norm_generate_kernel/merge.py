"""Building the calls of the convolution kernels that host a loop, as their prologue or their epilogue.

`hosts.py` chooses those loops. A call may get both kinds, from different groups of loops. So the accepted placements
are collected first, and each call is then built anew, once.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.dead_code import replace_values
from hlopass.dialect_utils.ir.dtypes import HALF_FLOATS
from hlopass.dialect_utils.ir.ops import FRONTEND_ATTRIBUTES
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu_passes.norm_generate_kernel.build import (
    add_replacements,
    expand_operand,
    finish_sums,
    stored_type,
)
from hlopass.passes.cpu_passes.norm_generate_kernel.hosts import Placement, by_example, sums_each_example
from hlopass.passes.cpu_passes.norm_generate_kernel.plan import FusedLoop
from hlopass.passes.lib.cpu.elementwise import ElementwiseBuilder, ElementwiseGraph, Opcode
from hlopass.passes.lib.cpu.fusion.loop_shapes import LoopShape
from hlopass.passes.lib.cpu.fusion.tensor_types import dtype_of
from hlopass.passes.lib.cpu.kernels.convolutions import ConvKernel, RowKernel, with_prologue
from hlopass.passes.lib.cpu.kernels.fused_ops import Epilogue, OperandBroadcast, Prologue
from hlopass.passes.lib.cpu.kernels.loop_fusion import COLUMN_SUMS


class HostBuilder:
    """Collects the loops that are to run in convolution kernels, and rebuilds those kernels' calls."""

    def __init__(self, kernels: Mapping[ir.OpView, ConvKernel]) -> None:
        self._kernels = kernels
        self._prologues: dict[ir.OpView, tuple[FusedLoop, Placement]] = {}
        self._epilogues: dict[ir.OpView, tuple[FusedLoop, Placement]] = {}
        # The new calls that have a loop as their epilogue. Their first result is still the convolution's own.
        self._extended: list[tuple[ir.OpView, RowKernel]] = []

    def add(self, loop: FusedLoop, placement: Placement) -> None:
        """Note that a loop is to run in its hosts."""
        for call in placement.hosts:
            (self._prologues if placement.is_prologue else self._epilogues)[call] = loop, placement

    def build(self) -> dict[ir.Value, ir.Value]:
        """Build the new calls, and return the replacements for the old ones' results and for the loops' values.

        As with `build_loop`, the caller must apply the replacements, and then sort the block.
        """
        replacements: dict[ir.Value, ir.Value] = {}
        for call in dict.fromkeys([*self._prologues, *self._epilogues]):
            with ir.InsertionPoint(call), call.location:
                replacements.update(self._rebuild(call))
        return replacements

    def drop_unused_results(self) -> None:
        """Stop storing each convolution's own result that only its epilogue needs. Call this after the replacements."""
        for call, kernel in self._extended:
            first, *others = call.results
            if not any(True for _ in first.uses):
                graph = replace(kernel.epilogue.graph, outputs=kernel.epilogue.graph.outputs[1:])
                kernel = replace(kernel, epilogue=replace(kernel.epilogue, graph=graph))
                with ir.InsertionPoint(call), call.location:
                    results = _call_like(call, kernel, list(map(Tensor, call.operands)), [v.type for v in others])
                replace_values({old: new.value for old, new in zip(others, results, strict=True)})

    def _rebuild(self, call: ir.OpView) -> dict[ir.Value, ir.Value]:
        """Build one call with its prologue, its epilogue or both, and return the replacements."""
        kernel = self._kernels[call]
        # An earlier epilogue's operands follow the input and the weights.
        x, weights, *epilogue_operands = map(Tensor, list(call.operands)[: len(kernel.elements) - 1])
        prologue_operands: list[Tensor] = []
        if call in self._prologues:
            loop, placement = self._prologues[call]
            graph, prologue_operands, broadcasts = _read_loop(loop, placement, [loop.results[0].node])
            kernel = with_prologue(kernel, Prologue(graph, broadcasts)) or kernel
            x = Tensor(loop.region.values[placement.node])
        operands = [x, weights, *prologue_operands, *epilogue_operands]
        if call not in self._epilogues:
            return {call.result: _call_like(call, kernel, operands, [call.result.type])[0].value}

        assert isinstance(kernel, RowKernel)
        loop, placement = self._epilogues[call]
        shape = placement.shape
        stored = [result for result in loop.results if not result.is_sum]
        sums = [result for result in loop.results if result.is_sum]
        graph, loop_operands, broadcasts = _read_loop(loop, placement, [result.node for result in (*stored, *sums)])
        graph = _after_epilogue(kernel.epilogue, dtype_of(call.result), graph)
        if keeps_examples := sums_each_example(loop, shape):
            kernel = by_example(kernel) or kernel
        kernel = replace(kernel, epilogue=Epilogue(graph, kernel.epilogue.broadcasts + broadcasts, len(sums)))

        sums_type = ir.RankedTensorType.get(list(kernel.sums_shape), ir.Type.parse(kernel.dtype))
        types = [call.result.type, *(stored_type(loop.region, result) for result in stored), *[sums_type] * len(sums)]
        convolved, *outputs = _call_like(call, kernel, operands + loop_operands, types)
        self._extended.append((convolved.value.owner, kernel))
        replacements = {call.result: convolved.value}
        if not keeps_examples:
            shape = LoopShape(1, shape.outer * shape.rows, shape.columns)
        for result, output in zip((*stored, *sums), outputs, strict=True):
            if result.sum_pattern is not None:
                examples, parts, features = kernel.sums_shape
                partial_sums = output.reshape([shape.outer, examples * parts // shape.outer, features])
                output = finish_sums(partial_sums, COLUMN_SUMS, result.sum_pattern, shape)
            add_replacements(loop.region, result, output, replacements)
        return replacements


def _call_like(old_call: ir.OpView, kernel: ConvKernel, operands: list[Tensor], types: list[ir.Type]) -> list[Tensor]:
    """Build a call of `kernel` that has the XLA metadata of `old_call`."""
    results = kernel.call_for(operands, types)
    if FRONTEND_ATTRIBUTES in old_call.attributes:
        results[0].value.owner.attributes[FRONTEND_ATTRIBUTES] = old_call.attributes[FRONTEND_ATTRIBUTES]
    return results


def _read_loop(
    loop: FusedLoop, placement: Placement, outputs: list[int]
) -> tuple[ElementwiseGraph, list[Tensor], tuple[OperandBroadcast, ...]]:
    """Return a loop's graph with the placement's node as input 0, its other operands, and how those are broadcast."""
    region = loop.region
    shape = placement.shape
    examples, positions, features = shape
    # These are the layouts of `kernels/loop_fusion.py`, where "o" is the examples, "r" the positions, "c" the features.
    broadcast_of_layout = {
        "": OperandBroadcast(1, 1),
        "c": OperandBroadcast(1, features),
        "r": OperandBroadcast(features, positions),
        "or": OperandBroadcast(features, examples * positions),
        "o": OperandBroadcast(positions * features, examples),
        "oc": OperandBroadcast(positions * features, examples, features),
        "orc": OperandBroadcast(1, loop.full_size),
    }
    nodes = [node for node in loop.loads if node != placement.node]
    operands = []
    broadcasts = []
    for node in nodes:
        pattern = region.broadcast_patterns.get(node)
        layout = "orc" if pattern is None else shape.varying_axes(pattern)
        operands.append(expand_operand(Tensor(region.values[node]), pattern, layout, shape))
        broadcasts.append(broadcast_of_layout[layout])
    return region.graph.subgraph(outputs, [placement.node, *nodes]), operands, tuple(broadcasts)


def _after_epilogue(earlier: Epilogue, stored_dtype: str, graph: ElementwiseGraph) -> ElementwiseGraph:
    """Return the graph that applies `graph` to what a kernel has stored so far.

    Its first output is that stored value, and its operands are those of the `earlier` epilogue and then the graph's.
    """
    builder = ElementwiseBuilder()
    (stored,) = builder.inline(earlier.graph_or_identity, builder.input)
    if stored_dtype in HALF_FLOATS:
        stored = builder.apply(Opcode(stored_dtype), stored)
    outputs = builder.inline(graph, lambda index: builder.input(len(earlier.broadcasts) + index) if index else stored)
    return builder.build(stored, *outputs)
