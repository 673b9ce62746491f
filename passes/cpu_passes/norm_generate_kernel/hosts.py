"""Choosing the loops that run inside a convolution's kernel, their *host*, and so need no pass over memory.

This step of `norm-generate-kernel` comes between `plan.py`, which has its terms, and `merge.py`. It changes no IR.

- A loop that loads a convolution's result becomes that kernel's *epilogue*. It takes a norm's sums as the layer before
  it stores, and likewise the activation's gradient and its sums as the next layer's input gradient is stored.
- A loop whose one result is only convolved becomes the *prologue* of each of those kernels, so that the result is never
  stored. Each of them then evaluates it again, so this is done only where that costs less than storing it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from jax.extend.mlir import ir

from hlopass.passes.cpu_passes.norm_generate_kernel.plan import FusedLoop
from hlopass.passes.cpu_passes.norm_generate_kernel.region import FusionRegion, FusionResult
from hlopass.passes.lib.cpu.elementwise import IDENTITY, Opcode
from hlopass.passes.lib.cpu.fusion.loop_shapes import LoopShape
from hlopass.passes.lib.cpu.fusion.tensor_types import dtype_of
from hlopass.passes.lib.cpu.kernels.convolutions import (
    ConvKernel,
    GradientKernel,
    RowKernel,
    as_host,
    estimated_seconds,
    problem_of,
    with_prologue,
)
from hlopass.passes.lib.cpu.kernels.fused_ops import Prologue
from hlopass.passes.lib.cpu.kernels.gemm.gradient import GemmGradientKernel
from hlopass.passes.lib.cpu.kernels.gemm.layer import GemmConvKernel
from hlopass.passes.lib.targets.cpu import op_costs

# The most buffers that a prologue and an epilogue may add. With both, a call stays under the runtime's limit.
_MAX_PROLOGUE_BUFFERS = 6
_MAX_EPILOGUE_BUFFERS = 15
# For sums of each example, an implicit GEMM packs its weights for each one. That takes an example of so many positions.
_MIN_EXAMPLE_POSITIONS = 150
# Storing a tensor costs as much as this many accesses of each element, if it stays in a cache. A large one also goes to
# memory and needs fresh pages, which Linux clears. In MobileNet's training step that took 0.9 ns for an element.
_STORING_ACCESSES = 4
_LARGE_STORING_ACCESSES = 11
_LARGE_ELEMENTS = 1 << 17
# An epilogue saves this many accesses.
_EPILOGUE_ACCESSES = 1.5
# The time to copy an element to the stack for an implicit GEMM, which would otherwise read it in place.
_STAGING_SECONDS = 4e-11
# A depthwise kernel stages the lines at the edge of a band twice.
_DEPTHWISE_EVALUATIONS = 1.15


class Placement(NamedTuple):
    """Where a loop runs."""

    hosts: list[ir.OpView]
    """The calls of the kernels. An epilogue has only one."""
    node: int
    """The load of the loop that becomes input 0 of its graph: the host's result, or its new input."""
    shape: LoopShape
    """The view of the loop's tensors whose columns are the host's features."""
    is_prologue: bool
    seconds: float
    """How much longer it takes there than in a kernel of its own. That is negative."""


class HostFinder:
    """Finds the hosts for the loops of one region, among the calls of convolution kernels in its block."""

    def __init__(self, region: FusionRegion, calls: Iterable[tuple[ir.OpView, ConvKernel]]) -> None:
        self._region = region
        self.kernels: dict[ir.OpView, RowKernel | GradientKernel] = {}
        """The kernel that each call would have as a host. A direct convolution is then exchanged for another kind."""
        # What that exchange adds to the call's time.
        self._exchange_seconds: dict[ir.OpView, float] = {}
        for call, kernel in calls:
            # A direct convolution reads 16-bit floats that an implicit GEMM in float32 cannot.
            has_one_dtype = all(dtype_of(value) == kernel.dtype for value in list(call.operands)[:2])
            if (host := as_host(kernel)) is not None and (host is kernel or has_one_dtype):
                self.kernels[call] = host
                self._exchange_seconds[call] = (
                    0 if host is kernel else max(estimated_seconds(host) - estimated_seconds(kernel), 0)
                )
        self._region_ops = set(region.ops)
        # The calls that can take no epilogue any more, as they have one, or as another call's epilogue waits for them.
        self._closed: set[ir.OpView] = set()

    def is_only_convolved(self, result: FusionResult) -> bool:
        """Tell whether all that use a result are kernels that would compute it in a prologue, if it took one op."""
        calls = self._convolving_calls(result)
        once = op_costs.arithmetic(result.full_size, [Opcode.MULTIPLY], is_kernel=True)
        return bool(calls) and self._prologue_seconds(calls, result.full_size, once) < _storing_seconds(
            result.full_size
        )

    def place(self, loops: list[FusedLoop]) -> dict[FusedLoop, Placement]:
        """Return the placement of each of the region's loops that has a host."""
        loaded = {node for loop in loops for node in loop.loads}
        placements = {loop: self._as_epilogue(loop) or self._as_prologue(loop, loaded) for loop in loops}
        return {loop: placement for loop, placement in placements.items() if placement is not None}

    def _as_epilogue(self, loop: FusedLoop) -> Placement | None:
        """Place a loop in the kernel whose result it loads, if it needs nothing that depends on that result.

        Whatever depends on the result through an op outside the region has a higher level. So the loop must have the
        result's level, and load no node that another loop stores at that level.
        """
        region = self._region
        level = max(region.levels[result.node] for result in loop.results)
        latest = [node for node in loop.loads if region.levels[node] == level]
        if not all(map(region.is_input, latest)) or len(loop.loads) + len(loop.results) > _MAX_EPILOGUE_BUFFERS:
            return None
        producers = {node: region.values[node].owner for node in latest}
        for node in sorted(latest, reverse=True):
            kernel = self.kernels.get(producers[node])
            if not isinstance(kernel, RowKernel) or producers[node] in self._closed or not region.is_full_size(node):
                continue
            # The epilogue saves reading the result again, and the loop's other accesses overlap with the products.
            saved_seconds = _EPILOGUE_ACCESSES * op_costs.ELEMENT_SECONDS * loop.full_size
            seconds = self._exchange_seconds[producers[node]] - saved_seconds
            shape = self._shape_for(loop, kernel, is_prologue=False) if seconds < 0 else None
            if shape is not None and (not sums_each_example(loop, shape) or by_example(kernel)):
                # If one of the other producers later took an epilogue that waits for this call, that would be a cycle.
                self._closed.update(producers.values())
                return Placement([producers[node]], node, shape, is_prologue=False, seconds=seconds)
        return None

    def _as_prologue(self, loop: FusedLoop, loaded: set[int]) -> Placement | None:
        """Place a loop in the kernels that use its one result, if that pays. `loaded` has the loads of all loops."""
        region = self._region
        result, *others = loop.results
        sources = list(filter(region.is_full_size, loop.loads))
        if others or result.node in loaded or len(sources) != 1 or len(loop.loads) - 1 > _MAX_PROLOGUE_BUFFERS:
            return None
        calls = self._convolving_calls(result)
        shapes = {self._shape_for(loop, self.kernels[call], is_prologue=True) for call in calls}
        if len(shapes) != 1 or (shape := shapes.pop()) is None or dtype_of(region.values[sources[0]]) != result.dtype:
            return None
        once = op_costs.arithmetic(loop.full_size, region.opcodes(loop.computed), is_kernel=True)
        seconds = self._prologue_seconds(calls, loop.full_size, once) - _storing_seconds(loop.full_size)
        return Placement(calls, sources[0], shape, is_prologue=True, seconds=seconds) if seconds < 0 else None

    def _prologue_seconds(self, calls: list[ir.OpView], elements: int, once: float) -> float:
        """Estimate what a prologue adds to the calls' time, beyond the `once` that one evaluation of it takes."""
        added = (self._exchange_seconds[call] + _loading_seconds(self.kernels[call], elements, once) for call in calls)
        return sum(added) - once

    def _convolving_calls(self, result: FusionResult) -> list[ir.OpView]:
        """Return the users of a result if each is a kernel that takes it as its input, and can have a prologue."""
        uses = [use for value in result.replaces for use in value.uses if use.owner not in self._region_ops]
        for use in uses:
            kernel = self.kernels.get(use.owner)
            if result.is_sum or kernel is None or use.operand_number or kernel.dtype != result.dtype:
                return []
            if with_prologue(kernel, Prologue(IDENTITY)) is None:
                return []
        return [use.owner for use in uses]

    def _shape_for(self, loop: FusedLoop, kernel: ConvKernel, *, is_prologue: bool) -> LoopShape | None:
        """Return the loop's tensors as (examples, positions, features) of a kernel's input or result.

        Return None if an operand varies with both the positions and the features, or a sum with the positions.
        """
        problem = problem_of(kernel)
        conv = problem.conv
        input_strides, _, result_strides = problem.strides
        # In the gradient of the weights, the layer's examples are the input features, and its features are the batch.
        examples_axis, features_axis = "cn" if isinstance(kernel, GradientKernel) else "nc"
        features = conv.groups * problem.sizes[features_axis if is_prologue else "f"]
        examples = problem.sizes[examples_axis]
        if (input_strides if is_prologue else result_strides)[examples_axis] * examples != loop.full_size:
            examples = 1
        shape = LoopShape(examples, loop.full_size // examples // features, features)

        patterns = self._region.broadcast_patterns
        operands = [patterns[node] for node in loop.loads if node in patterns]
        sums = [result.sum_pattern for result in loop.results if result.sum_pattern is not None]
        if any(not shape.factors(pattern) or "rc" in shape.varying_axes(pattern) for pattern in (*operands, *sums)):
            return None
        return None if any("r" in shape.varying_axes(pattern) for pattern in sums) else shape


def sums_each_example(loop: FusedLoop, shape: LoopShape) -> bool:
    """Tell whether any sum of a loop keeps the examples apart, as those of a group norm do."""
    patterns = (result.sum_pattern for result in loop.results if result.sum_pattern is not None)
    return any("o" in shape.varying_axes(pattern) for pattern in patterns)


def by_example(kernel: RowKernel) -> RowKernel | None:
    """Return the kernel with tasks that each keep to one example, or None if that would slow it down."""
    if not isinstance(kernel, GemmConvKernel) or kernel.examples == 1:
        return kernel
    problem = kernel.blocking.problem
    positions = problem.count(problem.result_order) // problem.conv.batch // problem.conv.outputs
    return replace(kernel, examples=1) if positions >= _MIN_EXAMPLE_POSITIONS else None


def _storing_seconds(elements: int) -> float:
    """Estimate the memory accesses that a prologue saves."""
    accesses = _LARGE_STORING_ACCESSES if elements >= _LARGE_ELEMENTS else _STORING_ACCESSES
    return accesses * op_costs.ELEMENT_SECONDS * elements


def _loading_seconds(kernel: ConvKernel, elements: int, evaluation_seconds: float) -> float:
    """Estimate what a prologue adds to a kernel's time, if one evaluation on all its elements takes so long."""
    if isinstance(kernel, GemmConvKernel | GemmGradientKernel):
        # Each group of output features loads the input anew. A layer that skips zeros stages it in any case.
        is_staged = isinstance(kernel, GemmConvKernel) and kernel.blocking.skips_zeros
        return kernel.blocking.group_count * (evaluation_seconds + (0 if is_staged else _STAGING_SECONDS * elements))
    fused = with_prologue(kernel, Prologue(IDENTITY))
    assert fused is not None
    return estimated_seconds(fused) - estimated_seconds(kernel) + _DEPTHWISE_EVALUATIONS * evaluation_seconds
