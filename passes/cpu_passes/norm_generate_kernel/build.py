"""Turning a planned loop into a `LoopFusionKernel`, and building its call with the small ops around it.

This is the last step for a loop that has no host. A *loop* is one pass over memory (`plan.py`), which computes some
*nodes* of the region's graph of elementwise ops (`region.py`). Its `LoopShape` views each full-size tensor as three
axes: outer ("o"), rows ("r") and columns ("c"). The kernel divides the rows into *strips* ("s"), and a buffer's
*layout* is the string of its axes (`kernels/loop_fusion.py`).

A *small* tensor is the source of a broadcast or the result of a sum. Its *pattern* says along which parts of the
full-size tensor it varies (`fusion/broadcasts.py`), and so splits the three axes into *factors* that it either keeps or
lacks. A kernel's small operands and partial sums have whole axes, so XLA expands the former before the call, and
finishes the latter after it.
"""

from __future__ import annotations

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.ops import copy_frontend_attributes
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu_passes.norm_generate_kernel.plan import FusedLoop
from hlopass.passes.cpu_passes.norm_generate_kernel.region import FusionRegion, FusionResult
from hlopass.passes.lib.cpu.fusion.broadcasts import Pattern
from hlopass.passes.lib.cpu.fusion.loop_shapes import AxisFactor, LoopShape
from hlopass.passes.lib.cpu.fusion.partial_sums import add_partial_sums
from hlopass.passes.lib.cpu.kernels.loop_fusion import (
    COLUMN_SUMS,
    FULL_SIZE,
    ROW_SUMS,
    LoopFusionKernel,
    choose_strip_rows,
)


def make_kernel(loop: FusedLoop, shape: LoopShape, dtype: str, bits: int) -> LoopFusionKernel:
    """Return the kernel that runs a loop over `shape`, computing in `dtype` on vectors of at most `bits` bits."""
    graph = loop.region.graph.subgraph([result.node for result in loop.results], loop.loads)
    patterns = loop.region.broadcast_patterns
    operand_layouts = tuple(
        shape.varying_axes(patterns[node]) if node in patterns else FULL_SIZE for node in loop.loads
    )
    result_layouts = tuple(_result_layout(result, shape) for result in loop.results)
    strip_rows = choose_strip_rows(shape.outer * shape.rows, shape.columns, graph)
    return LoopFusionKernel(
        dtype, bits, shape.outer, shape.rows, shape.columns, strip_rows, operand_layouts, graph, result_layouts
    )


def anchor_op(loop: FusedLoop) -> ir.OpView:
    """Return the op that makes a loop's first result. The call is put before it, and gets its source location."""
    return _representative(loop.region, loop.results[0]).owner


def build_loop(loop: FusedLoop, kernel: LoopFusionKernel) -> dict[ir.Value, ir.Value]:
    """Build the call of a loop's kernel, and return the replacement for each value that it produces.

    The call uses the module's original values, and some of them may be defined after it. The caller must apply the
    replacements of all loops, and then sort the block.
    """
    region = loop.region
    shape = LoopShape(kernel.outer, kernel.rows, kernel.columns)
    anchor = anchor_op(loop)
    replacements: dict[ir.Value, ir.Value] = {}
    with ir.InsertionPoint(anchor), anchor.location:
        operands = [
            expand_operand(Tensor(region.values[node]), region.broadcast_patterns.get(node), axes, shape)
            for node, axes in zip(loop.loads, kernel.operands, strict=True)
        ]
        result_types = [
            _result_type(region, result, layout, kernel)
            for result, layout in zip(loop.results, kernel.results, strict=True)
        ]
        outputs = kernel.call_for(operands, result_types)
        for result, layout, output in zip(loop.results, kernel.results, outputs, strict=True):
            if result.sum_pattern is not None:
                output = finish_sums(output, layout, result.sum_pattern, shape)
            add_replacements(region, result, output, replacements)
        # `output` is the last result, so this covers the ops from the operands, through the call, to that result.
        copy_frontend_attributes(anchor, output.value, [region.values[node] for node in loop.loads])
    return replacements


def add_replacements(
    region: FusionRegion, result: FusionResult, output: Tensor, replacements: dict[ir.Value, ir.Value]
) -> None:
    """Add to `replacements` the values that a result stands for, given the tensor that a kernel has computed for it."""
    # Other loops load a stored node through the node's value, so that is replaced too.
    values = result.replaces if result.is_sum else [*result.replaces, region.values[result.node]]
    for value in dict.fromkeys(values):
        # A node may be stored in several dtypes. The one that needs no conversion is preferred.
        if value.type.element_type == output.element_type or value not in replacements:
            replacements[value] = output.reshape(value.type.shape).convert(value.type.element_type).value


def stored_type(region: FusionRegion, result: FusionResult) -> ir.Type:
    """Return the type of a full-size result, which keeps its shape."""
    return ir.RankedTensorType.get(_representative(region, result).type.shape, ir.Type.parse(result.dtype))


def _representative(region: FusionRegion, result: FusionResult) -> ir.Value:
    """Return the first value that a result replaces. For a node that only other loops use, that is the node's value."""
    return result.replaces[0] if result.replaces else region.values[result.node]


def _result_layout(result: FusionResult, shape: LoopShape) -> str:
    """Return the layout in which a kernel of this shape writes a result."""
    if result.sum_pattern is None:
        return FULL_SIZE
    return ROW_SUMS if "r" in shape.varying_axes(result.sum_pattern) else COLUMN_SUMS


def _result_type(region: FusionRegion, result: FusionResult, layout: str, kernel: LoopFusionKernel) -> ir.Type:
    """Return the type of a result of the call. A full-size one keeps its shape, and sums have the kernel's axes."""
    if layout == FULL_SIZE:
        return stored_type(region, result)
    return ir.RankedTensorType.get([kernel.axis_sizes[axis] for axis in layout], ir.Type.parse(result.dtype))


def expand_operand(source: Tensor, pattern: Pattern | None, axes: str, shape: LoopShape) -> Tensor:
    """Broadcast a small operand to the whole of `axes`, the axes of the loop along which it varies.

    If 32 columns are 8 groups of 4 features, a group norm's 8 means are repeated to 32. A full-size operand, whose
    `pattern` is None, is returned as it is.
    """
    if pattern is None:
        return source
    factors = [factor for factor in shape.factors(pattern) or () if factor.axis in axes]
    if all(factor.is_kept for factor in factors):
        return source
    kept = [index for index, factor in enumerate(factors) if factor.is_kept]
    return source.reshape([factors[index].size for index in kept]).broadcast([factor.size for factor in factors], kept)


def finish_sums(partial_sums: Tensor, layout: str, pattern: Pattern, shape: LoopShape) -> Tensor:
    """Have XLA add up a kernel's partial sums, which are small, over the strips and all factors that `pattern` lacks.

    For a group norm of 8 groups of 4 features, column sums of shape (outer, strips, 32) are reshaped to
    (outer, strips, 8, 4), and summed over dimensions 1 and 3.
    """
    all_factors = shape.factors(pattern) or []
    factors: list[AxisFactor] = []
    for axis, size in zip(layout, partial_sums.shape, strict=True):
        if axis == "s":
            factors.append(AxisFactor(axis, size, is_kept=False))
        else:
            factors += [factor for factor in all_factors if factor.axis == axis]
    summed = [index for index, factor in enumerate(factors) if not factor.is_kept]
    return add_partial_sums(partial_sums.reshape([factor.size for factor in factors]), summed)
