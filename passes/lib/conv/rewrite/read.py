"""Reading the convolutions of a module as tasks for the planner.

Each convolution pass loops over `find_conv_sites`. For every op, this module gathers what the planner may not look up
itself: the neighbouring pads and slices, the shardings, a constant kernel, and how often the op runs.

A *task* is all that the planner knows of one convolution, with no IR. A *site* (`site.py`) is a task together with the
ops that its form will replace. A *call site*, by contrast, is a place from which the op's function is called.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Convolution
from hlopass.dialect_utils.conv.op import Layout, read_convolution, why_untouchable
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.ir.ops import find_ops
from hlopass.dialect_utils.loops.run_counts import RunCounter
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.passes.lib.conv.problem.factors import parallel_rule
from hlopass.passes.lib.conv.problem.sparsity import sparsity_of
from hlopass.passes.lib.conv.problem.task import Problem, Task, op_axes
from hlopass.passes.lib.conv.rewrite.neighbours import absorb_pad, absorb_slice
from hlopass.passes.lib.conv.rewrite.site import ConvSite
from hlopass.passes.lib.conv.target import Target
from hlopass.passes.lib.manager.run import Run, shared_shardings


def spatial_rank(op: stablehlo.ConvolutionOp) -> int:
    """Return the op's number of spatial dimensions."""
    return len(stablehlo.ConvDimensionNumbers(op.dimension_numbers).input_spatial_dimensions)


def convolution_shardings(module: ir.Module, run: Run) -> ModuleShardings:
    """Return the module's shardings.

    They are the run's shared analysis, unless some op has a parallel dimension. Then propagation needs `parallel_rule`.
    """
    shardings = shared_shardings(module, run)
    if shardings.is_partitioned and any(map(parallel_rule, find_ops(module, stablehlo.ConvolutionOp))):
        return shared_shardings(module, run, parallel_rule)
    return shardings


def find_conv_sites(
    module: ir.Module,
    run: Run,
    target: Target,
    wanted: Callable[[stablehlo.ConvolutionOp], bool],
    *,
    absorb: bool = True,
) -> Iterator[ConvSite]:
    """Yield a site for each convolution that `wanted` accepts.

    With `absorb`, a convolution that is local to a device takes in a pad before it and a slice after it.

    Each op is read just before it is yielded, so the caller may rewrite it before asking for the next. An op that may
    not be rewritten is not yielded, and gets a remark.
    """
    ops = [op for op in find_ops(module, stablehlo.ConvolutionOp) if wanted(op)]
    shardings = convolution_shardings(module, run)
    reader = SiteReader(module, run, target)
    # Shardings are known only for the module as it came, so they are all read before the first rewrite.
    shard_counts = [_shard_counts(op, shardings) for op in ops]
    for op, counts in zip(ops, shard_counts, strict=True):
        if reason := why_untouchable(op) or why_types_differ(op):
            run.left_alone(op, reason)
            continue
        conv, layout = read_convolution(op)
        before: list[ir.OpView] = []
        after: list[ir.OpView] = []
        is_local = counts is None
        is_empty = 0 in (*conv.input_shape, *conv.kernel_shape, *conv.result_shape)
        if absorb and is_local and not is_empty:
            conv, before = absorb_pad(op, conv, layout, reader.constants)
            conv, after = absorb_slice(op, conv, layout, reader.constants)
        sharded = _sharded_axes(conv, layout, counts) if counts else frozenset()
        yield reader.site(op, conv, layout, before, after, sharded)


class SiteReader:
    """Makes the sites of one module, and holds the analyses that they share."""

    def __init__(self, module: ir.Module, run: Run, target: Target) -> None:
        self._run = run
        self._target = target
        self._calls = CallGraph(module)
        self._postprocess = target.make_postprocessor(module)
        self._trips = RunCounter(self._calls)
        self._check = target.make_profitability_check(module, run)
        self.constants = Constants(self._calls)

    def site(
        self,
        op: stablehlo.ConvolutionOp,
        conv: Convolution,
        layout: Layout,
        before: Sequence[ir.OpView] = (),
        after: Sequence[ir.OpView] = (),
        sharded: frozenset[str] = frozenset(),
    ) -> ConvSite:
        """Return the site for computing `conv` in the place of `op`. `conv` may be just one device's shard of the op.

        `before` and `after` are the ops that `conv` has absorbed, and `sharded` are the axes that XLA will shard.
        """
        task = task_for(conv, layout, op, self._run)
        written, written_layout = read_convolution(op)
        # A constant's elements are of no use for a shard or a rearrangement of the kernel.
        has_same_kernel = (conv.kernel_shape, layout.kernel) == (written.kernel_shape, written_layout.kernel)
        kernel = self.constants.elements(op.rhs) if has_same_kernel else None
        task = replace(
            task,
            in_loop=self._calls.is_in_loop_or_branch(op),
            as_written=Problem.from_layout(written, written_layout) if before or after else None,
            sharded=sharded,
            runs=self._run._context.runs * self._trips.count_runs(op),
            sparsity=sparsity_of(kernel, conv, layout),
        )
        task = self._target.with_neighbours(task, op, self._calls)
        return ConvSite(task, self._target, [op, *after], list(before), kernel, self._postprocess, self._check)


def task_for(conv: Convolution, layout: Layout, op: stablehlo.ConvolutionOp, run: Run) -> Task:
    """Return the task of computing `conv` with the dtypes and the precision of `op`, and the options of the run.

    It holds nothing of the op's surroundings. `SiteReader.site` adds those.
    """
    operand = DType.from_ir(op.lhs.type.element_type)
    result = DType.from_ir(op.result.type.element_type)
    operands = math.prod(conv.input_shape) + math.prod(conv.kernel_shape)
    budget = run.options.memory_budget(operands * operand.bytes + math.prod(conv.result_shape) * result.bytes)
    config = op.precision_config
    precision = None if config is None else tuple(stablehlo.PrecisionAttr(level).value for level in config)
    return Task(Problem.from_layout(conv, layout), operand, result, budget, run.options.fast_math, precision=precision)


def why_types_differ(op: stablehlo.ConvolutionOp) -> str | None:
    """Return why the op's mix of dtypes is one that no form reproduces, or None if forms can."""
    x, kernel, y = (DType.from_ir(value.type.element_type) for value in (op.lhs, op.rhs, op.result))
    if x != kernel and not (x.kind == kernel.kind == "float" and x.bits == kernel.bits):
        return f"its operands have different types, {x.name} and {kernel.name}"
    # Each kind is more general than the one before, and the result's must be at least as general as the operands'.
    kinds = "integer", "float", "complex"
    if kinds.index(y.kind) < kinds.index(x.kind):
        return f"it turns {x.name} into {y.name}"
    if y.name == "i1" and x.name != "i1":
        return f"it turns {x.name} into booleans"
    return None


def _shard_counts(op: stablehlo.ConvolutionOp, shardings: ModuleShardings) -> list[tuple[int, ...]] | None:
    """Return, for each dimension of the input, the kernel and the result, its most shards at any call site.

    Return None if the op is local to a device, or will not be rewritten anyway.
    """
    if why_untouchable(op) or shardings.is_local(op):
        return None
    values = (op.lhs, op.rhs, op.result)
    known = [site.operands + site.results for site in shardings.at_call_sites(op)]
    if not known and shardings.is_known:
        return None  # The op is in a function that is never called.
    if not known or any(sharding is None for site in known for sharding in site):
        # Nothing is known, so assume data parallelism. It shards the batch, which is a kernel gradient's features.
        _, layout = read_convolution(op)
        input_batch, *_, input_features = layout.input
        *_, kernel_inputs, kernel_outputs = layout.kernel
        result_batch, *_, result_features = layout.result
        assumed = (input_batch, input_features), (kernel_inputs, kernel_outputs), (result_batch, result_features)
        return [
            tuple(2 if dimension in dimensions else 1 for dimension in range(value.type.rank))
            for value, dimensions in zip(values, assumed, strict=True)
        ]
    counts = []
    for of_tensor in zip(*known, strict=True):
        per_call_site = [sharding.shard_counts for sharding in of_tensor if sharding is not None]
        counts.append(tuple(map(max, zip(*per_call_site, strict=True))))
    return counts


def _sharded_axes(conv: Convolution, layout: Layout, counts: list[tuple[int, ...]]) -> frozenset[str]:
    """Return the named axes that are sharded in any of the three tensors, given their `_shard_counts`."""
    sharded = set()
    for dimensions, tensor_counts in zip(op_axes(layout), counts, strict=True):
        for names, count in zip(dimensions, tensor_counts, strict=True):
            if count > 1:
                # A dimension is sharded along its outermost axis, and a single group is no axis to speak of.
                sharded.add(names[1] if names[0] == "g" and conv.groups <= 1 else names[0])
    return frozenset(sharded)
