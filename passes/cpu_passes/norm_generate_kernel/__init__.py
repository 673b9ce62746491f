from __future__ import annotations

import math
from collections import defaultdict

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.dead_code import replace_values
from hlopass.dialect_utils.ir.ordering import sort_block_topologically
from hlopass.passes.cpu_passes.norm_generate_kernel.build import anchor_of, build, kernel_of
from hlopass.passes.cpu_passes.norm_generate_kernel.graph import FusionGraph, Result
from hlopass.passes.cpu_passes.norm_generate_kernel.plan import FusedLoop, units_of
from hlopass.passes.lib.cpu.codegen.expression import words_for
from hlopass.passes.lib.cpu.fusion.activations import inline_activations
from hlopass.passes.lib.cpu.kernels.convolutions import conv_kernel_calls, problem_of
from hlopass.passes.lib.cpu.kernels.loop_fusion import LoopFusionKernel
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import Cost, Profitability, Proposal
from hlopass.passes.lib.cpu.storage import size_in_bytes
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run, shared_shardings
from hlopass.passes.lib.targets.cpu import op_costs

# The most that the sweeps around a layer save, for each element of its result.
_MOST_SECONDS = 4e-9


@register_pass("norm-generate-kernel", needs=["stablehlo.custom_call"])
def generate_kernel(module: ir.Module, run: Run) -> None:
    """Compute the norms and activations between generated convolutions in as few passes over memory as they need.

        y = silu((x - mean(x)) * rsqrt(mean(x * x) - mean(x) ** 2))  ->  a kernel for both sums, and one for y
        its gradient                                                 ->  a kernel for all sums, and one for dx

    It knows no norm by name. It takes the elementwise ops and the sums that are joined to a convolution's input or
    result, and so batch, group, layer and instance norms, with any order of axes, and squeeze-and-excite. All that can
    be computed at the same moment from the same tensors shares a kernel. A gradient computes an activation again,
    which then need not be stored. Small functions, such as `relu`, are inlined first.

    Left alone: every op without generated kernels; ops that XLA makes in as few passes; a mask that another kind of op
    makes or reads; sums and broadcasts along axes that no one pass can follow; a small or sharded tensor.
    """
    seeds, gate = defaultdict[tuple[ir.Block, str, int], list[ir.OpView]](list), Profitability(module, run)
    for op, kernel in conv_kernel_calls(module):
        is_large = not gate.is_negligible(op, _MOST_SECONDS * max(kernel.elements[0], kernel.elements[-1]))
        if is_large and not problem_of(kernel).is_kernel_gradient:
            seeds[op.operation.block, kernel.dtype, kernel.bits].append(op)
    for (block, number, bits), layers in seeds.items():
        inline_activations(module, _activations(layers), run)
        gate, words, replaced = (
            Profitability(module, run),
            words_for(number, Machine.for_width(bits)),
            dict[ir.Value, ir.Value](),
        )
        graph = FusionGraph(
            block, _activations(layers), number, words, gate.constants, shared_shardings(module, run).is_local
        )
        offers = (_offer(unit, number, bits, replaced, gate, run) for unit in units_of(graph))
        gate.decide([[offer] for offer in offers if offer])
        if replaced:
            replace_values(replaced, graph.ops)
            sort_block_topologically(block)


def _activations(layers: list[ir.OpView]) -> list[ir.Value]:
    """Inlining may replace them."""
    return [value for op in layers for value in (op.operands[0], op.result)]


def _offer(
    unit: list[FusedLoop], number: str, bits: int, replaced: dict[ir.Value, ir.Value], gate: Profitability, run: Run
) -> Proposal | None:
    op, count = anchor_of(unit[0]), unit[0].count
    # What the sweeps compute twice, XLA computes twice too, or stores.
    words = [node.word for sweep in unit for node in sweep.computed]
    passes = sum(_stock_seconds(result, sweep) for sweep in unit for result in sweep.results)
    stock = passes + op_costs.arithmetic(count, words, is_kernel=False)
    ours = sum(map(_traffic, unit)) + op_costs.arithmetic(count, words, is_kernel=True)
    if not words or gate.is_negligible(op, stock - ours):
        return None
    kernels: dict[FusedLoop, LoopFusionKernel] = {}
    for sweep in unit:
        if (cut := sweep.cut) is None:
            run.left_alone(op, "no one pass over memory can follow the axes of its sums and broadcasts")
            return None
        kernels[sweep] = kernel = kernel_of(sweep, cut, number, bits)
        # XLA writes each small operand, and reads each partial sum.
        ours += 3 * op_costs.ELEMENT_SECONDS * sum(size for size in kernel.elements if size < count)

    def build_all() -> None:
        for sweep, kernel in kernels.items():
            replaced.update(build(sweep, kernel))

    stored = [leaf.value for sweep in unit for leaf in sweep.leaves if leaf.is_whole_leaf]
    stored += [
        result.values[0] for sweep in unit for result in sweep.results if result.values and result.pattern is None
    ]
    sums = sum(result.pattern is not None for sweep in unit for result in sweep.results)
    message = f"{_counted(len(unit), 'generated kernel')} for the elementwise ops here and {_counted(sums, 'sum')}"
    return Proposal(op, message, Cost(stock), Cost(ours, stored), build_all, len(unit), tuple(kernels.values()))


def _counted(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'s' * (count > 1)}"


def _stock_seconds(result: Result, sweep: FusedLoop) -> float:
    """XLA makes a pass for each result."""
    seconds = _traffic(FusedLoop([result], sweep.stored))
    if result.pattern is None:
        return seconds
    low, high = result.pattern[0] if result.pattern else (result.count, 0)
    return seconds + op_costs.stock_sum(result.count, low if low > 1 else high)


def _traffic(sweep: FusedLoop) -> float:
    wholes = [leaf.value for leaf in sweep.leaves if leaf.pattern is None]
    wholes += [result.node.value for result in sweep.results if result.pattern is None]
    return math.fsum(map(size_in_bytes, wholes)) / 4 * op_costs.ELEMENT_SECONDS
