"""The pass `norm-generate-kernel`, which turns the ops between generated convolutions into loop fusions.

A loop fusion is a generated kernel that makes one pass over memory (`passes/lib/cpu/kernels/loop_fusion.py`). For each
block with generated convolutions, the pass goes through these files, and this one estimates what the loops save:

region  chooses the elementwise ops and sums around the convolutions, and reads them as one graph
plan    decides which values to store, and divides the graph into loops
hosts   finds the loops that can run inside a convolution's kernel, which is then their *host*
merge   builds the calls of the hosts
build   makes a kernel of each other loop, and builds its call

A *region* here is such a set of ops, and not an MLIR or a manual region. A tensor is *full-size* if it has an element
for each iteration of its loop. It is *small* if the loop broadcasts it or sums into it, as with a norm's means.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.dead_code import replace_values
from hlopass.dialect_utils.ir.ops import is_op
from hlopass.dialect_utils.ir.ordering import sort_block_topologically
from hlopass.passes.cpu_passes.norm_generate_kernel.build import anchor_op, build_loop, make_kernel
from hlopass.passes.cpu_passes.norm_generate_kernel.hosts import HostFinder, Placement
from hlopass.passes.cpu_passes.norm_generate_kernel.merge import HostBuilder
from hlopass.passes.cpu_passes.norm_generate_kernel.plan import FusedLoop, plan_loops
from hlopass.passes.cpu_passes.norm_generate_kernel.region import FusionResult, read_region
from hlopass.passes.lib.cpu.codegen.expression import supported_opcodes
from hlopass.passes.lib.cpu.fusion.activations import inline_activations
from hlopass.passes.lib.cpu.kernels.convolutions import plain_conv_calls, problem_of
from hlopass.passes.lib.cpu.kernels.loop_fusion import LoopFusionKernel
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import Cost, Profitability, Proposal
from hlopass.passes.lib.cpu.storage import size_in_bytes
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run, shared_shardings
from hlopass.passes.lib.targets.cpu import op_costs

# The most seconds that the loops around a convolution can save, for each element of its input or result.
_MAX_SAVING_PER_ELEMENT = 4e-9
# XLA prepares a kernel's small operands before the call, and adds up its partial sums afterwards. So each element of
# those buffers is charged as this many memory accesses.
_SMALL_BUFFER_ACCESSES = 3


class _RegionKey(NamedTuple):
    """What the convolutions of one fusion region have in common. Its loops use the same dtype and vector width."""

    block: ir.Block
    dtype: str
    bits: int
    """The width of a SIMD vector."""


class _Rewrite(NamedTuple):
    """Where the loops of one region run, and what has been built of those that were accepted."""

    placements: dict[FusedLoop, Placement]
    """The loops that have a host."""
    hosts: HostBuilder
    replacements: dict[ir.Value, ir.Value]
    """The values of the other loops."""


@register_pass("norm-generate-kernel", needs=["stablehlo.custom_call"])
def generate_kernel(module: ir.Module, run: Run) -> None:
    """Compute the norms and activations between generated convolutions in as few passes over memory as they need.

        y = silu((x - mean(x)) * rsqrt(mean(x * x) - mean(x) ** 2))  ->  a kernel for both sums, and one for y
        its gradient                                                 ->  a kernel for all sums, and one for dx
        z = kernel(x, k), sum(z), sum(z * z)                         ->  kernel(x, k), which adds up as it stores
        kernel(relu((x - mean) * scale), k)                          ->  kernel(x, k, mean, scale)

    The pass recognises no norm by name. It takes the elementwise ops and the sums that are connected to a convolution's
    input or result. That covers batch, group, layer and instance norms, with any order of axes, and squeeze-and-excite
    blocks. All results that can be computed at the same time from the same tensors share a kernel. A gradient computes
    an activation again, so that the activation need not be stored. Small functions, such as `relu`, are inlined first.

    An implicit GEMM or a depthwise kernel takes in the ops and sums that need only its result. A pointwise or depthwise
    layer, and the gradient of its weights, also apply the ops before them as they load, if that beats storing.

    Left alone: every op without generated kernels; ops that XLA computes in as few passes; ops on a mask that another
    kind of op makes or uses; sums and broadcasts along axes that no single loop can follow; a small or sharded tensor.
    """
    profitability = Profitability(module, run)
    convolutions = defaultdict[_RegionKey, list[ir.OpView]](list)
    for op, kernel in plain_conv_calls(module):
        # These are the sizes of the buffers. The last counts all partial results, if the kernel writes several.
        input_size, *_, result_size = kernel.elements
        activation_size = max(input_size, result_size)
        is_large = not profitability.is_negligible(op, _MAX_SAVING_PER_ELEMENT * activation_size)
        # The result of a kernel gradient has the shape of the weights, so it is no activation and no norm follows it.
        if is_large and not problem_of(kernel).is_kernel_gradient:
            convolutions[_RegionKey(op.operation.block, kernel.dtype, kernel.bits)].append(op)
    for key, ops in convolutions.items():
        _fuse_region(module, key, ops, run)


def _fuse_region(module: ir.Module, key: _RegionKey, convolutions: list[ir.OpView], run: Run) -> None:
    """Plan the loops around the given calls of convolution kernels, and build those that are profitable."""
    inline_activations(module, _inputs_and_results(convolutions), run)
    # Inlining may have changed the call graph, which `Profitability` analyses, and replaced the convolutions' inputs.
    # So both are read again.
    profitability = Profitability(module, run)
    seeds = _inputs_and_results(convolutions)
    opcodes = supported_opcodes(key.dtype, Machine.for_width(key.bits))
    is_local = shared_shardings(module, run).is_local
    region = read_region(key.block, seeds, key.dtype, opcodes, profitability.constants, is_local)

    calls = plain_conv_calls(module)
    finder = HostFinder(
        region, [(op, kernel) for op, kernel in calls if (op.operation.block, kernel.dtype, kernel.bits) == key]
    )
    groups = plan_loops(region, finder.is_only_convolved)
    rewrite = _Rewrite(finder.place([loop for loops in groups for loop in loops]), HostBuilder(finder.kernels), {})
    proposals = (_propose(loops, key, rewrite, profitability, run) for loops in groups)
    # `decide` takes a list of alternatives for each op. A group of loops has only one.
    profitability.decide([[proposal] for proposal in proposals if proposal is not None])
    if replacements := rewrite.replacements | rewrite.hosts.build():
        # A new call may stand before the ops that define its operands, so the block must be sorted afterwards.
        replace_values(replacements, region.ops)
        sort_block_topologically(key.block)
        rewrite.hosts.drop_unused_results()


def _inputs_and_results(convolutions: list[ir.OpView]) -> list[ir.Value]:
    """Return the input and the result of each convolution, but not its weights."""
    return [value for op in convolutions for value in (op.operands[0], op.result)]


def _propose(
    loops: list[FusedLoop],
    key: _RegionKey,
    rewrite: _Rewrite,
    profitability: Profitability,
    run: Run,
) -> Proposal | None:
    """Return the proposal to build a group of loops, or None if it would save too little or cannot be built.

    `loops` is one group from `plan_loops`. Its loops compute some values in common, and so are built all or not at all.
    If the proposal is accepted, it adds the loops to `rewrite`.
    """
    op = anchor_op(loops[0])
    region = loops[0].region
    full_size = loops[0].full_size
    # What the loops compute twice, XLA computes twice too, or stores. So both are charged for the same operations.
    opcodes = [opcode for loop in loops for opcode in region.opcodes(loop.computed)]
    stock_seconds = sum(_stock_seconds(result, loop) for loop in loops for result in loop.results)
    stock_seconds += op_costs.arithmetic(full_size, opcodes, is_kernel=False)
    hosted = {loop: rewrite.placements[loop] for loop in loops if loop in rewrite.placements}
    our_seconds = sum(map(_memory_seconds, loops)) + sum(placement.seconds for placement in hosted.values())
    our_seconds += op_costs.arithmetic(full_size, opcodes, is_kernel=True)
    if not (opcodes or hosted) or profitability.is_negligible(op, stock_seconds - our_seconds):
        return None

    kernels: dict[FusedLoop, LoopFusionKernel] = {}
    for loop in loops:
        if loop in hosted:
            continue
        if loop.shape is None:
            run.left_alone(op, "no single loop can follow the axes of its sums and broadcasts")
            return None
        kernels[loop] = make_kernel(loop, loop.shape, key.dtype, key.bits)
        small_elements = sum(size for size in kernels[loop].elements if size < full_size)
        our_seconds += _SMALL_BUFFER_ACCESSES * op_costs.ELEMENT_SECONDS * small_elements

    def build() -> None:
        for loop, kernel in kernels.items():
            rewrite.replacements.update(build_loop(loop, kernel))
        for loop, placement in hosted.items():
            rewrite.hosts.add(loop, placement)

    sum_count = sum(result.is_sum for loop in loops for result in loop.results)
    places = [_format_count(len(kernels), "generated kernel")] if kernels else []
    if hosted:
        places.append(f"{_format_count(len(hosted), 'loop')} inside a convolution's kernel")
    message = f"{' and '.join(places)} for the elementwise ops here and {_format_count(sum_count, 'sum')}"
    stored = _values_in_buffers([loop for loop in loops if loop not in hosted or not hosted[loop].is_prologue])
    stored += [region.values[placement.node] for placement in hosted.values() if region.is_input(placement.node)]
    code = (*kernels.values(), *(tuple(region.opcodes(loop.computed)) for loop in hosted))
    stock = Cost(stock_seconds, _links_of_sliced_chain(loops))
    return Proposal(op, message, stock, Cost(our_seconds, stored), build, len(loops), code)


def _values_in_buffers(loops: list[FusedLoop]) -> list[ir.Value]:
    """Return the full-size values that a group of loops takes from other ops, or hands to them."""
    if not loops:
        return []
    region = loops[0].region
    loads = [node for loop in loops for node in loop.loads]
    results = [result for loop in loops for result in loop.results]
    # All values that one result replaces are the same tensor, so the first stands for them all. A result that replaces
    # nothing is stored only for other loops.
    return [
        *(region.values[node] for node in loads if region.is_input(node) and region.is_full_size(node)),
        *(result.replaces[0] for result in results if result.replaces and not result.is_sum),
    ]


def _links_of_sliced_chain(loops: list[FusedLoop]) -> list[ir.Value]:
    """Return the slices and the results by which a group of loops is a link of a chain, as in a DenseNet's gradient.

    There each layer adds to a slice of the next layer's result. XLA stores none of those, and computes the whole chain
    again for every layer, from tensors that it must keep until then. That costs more than storing them.
    """
    region = loops[0].region
    replaced = {value for result in region.results if not result.is_sum for value in result.replaces}
    loads = (region.values[node] for loop in loops for node in loop.loads if region.is_input(node))
    slices = [value for value in loads if is_op(value.owner, stablehlo.SliceOp) and value.owner.operand in replaced]
    results = (result.replaces for loop in loops for result in loop.results if not result.is_sum)
    sliced = [
        values[0]
        for values in results
        if any(is_op(use.owner, stablehlo.SliceOp) for value in values for use in value.uses)
    ]
    return [*slices, *sliced] if slices else []


def _stock_seconds(result: FusionResult, loop: FusedLoop) -> float:
    """Estimate XLA's time for one result of a loop, apart from arithmetic. XLA makes a separate pass for each."""
    seconds = _memory_seconds(FusedLoop(loop.region, [result], loop.stored))
    if result.sum_pattern is None:
        return seconds
    # The speed of XLA's sum depends on the length of its innermost run of axes, be they summed or kept.
    if result.sum_pattern:
        # The pattern lists the runs of kept axes, innermost first, each as (stride, stride * size). A stride above 1
        # means that summed axes lie further in. For the shape (2, 8, 5), keeping only the middle axis gives (5, 40),
        # and the innermost run is 5 summed elements. Keeping the last two gives (1, 40), and a run of 40 kept ones.
        kept_stride, kept_extent = result.sum_pattern[0]
        innermost_length = kept_stride if kept_stride > 1 else kept_extent
    else:
        # No axis is kept, so the whole tensor is one run.
        innermost_length = result.full_size
    return seconds + op_costs.stock_sum(result.full_size, innermost_length)


def _memory_seconds(loop: FusedLoop) -> float:
    """Estimate the time to load and store a loop's full-size tensors."""
    nodes = [node for node in loop.loads if loop.region.is_full_size(node)]
    nodes += [result.node for result in loop.results if not result.is_sum]
    total_bytes = math.fsum(size_in_bytes(loop.region.values[node]) for node in nodes)
    # The cost is given for an element of four bytes.
    return total_bytes / 4 * op_costs.ELEMENT_SECONDS


def _format_count(count: int, noun: str) -> str:
    """Return a phrase such as "no sum", "1 sum" or "2 sums"."""
    return f"{count} {noun}s" if count > 1 else f"{count or 'no'} {noun}"
