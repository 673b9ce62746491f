"""Reading the convolutions of a module as tasks."""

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
from hlopass.dialect_utils.loops.trips import Trips
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.passes.lib.conv.problem.factors import parallel_rule
from hlopass.passes.lib.conv.problem.sparsity import sparsity_of
from hlopass.passes.lib.conv.problem.task import Problem, Task, op_axes
from hlopass.passes.lib.conv.rewrite.neighbours import absorb_pad, absorb_slice
from hlopass.passes.lib.conv.rewrite.site import ConvSite
from hlopass.passes.lib.conv.target import Target
from hlopass.passes.lib.manager.run import Run, shared_shardings


def spatial_rank(op: stablehlo.ConvolutionOp) -> int:
    return len(stablehlo.ConvDimensionNumbers(op.dimension_numbers).input_spatial_dimensions)


def convolution_shardings(module: ir.Module, run: Run) -> ModuleShardings:
    """The run's analysis. Only a module with a parallel dimension needs another, with a rule of its own."""
    shardings = shared_shardings(module, run)
    if shardings.is_partitioned and any(map(parallel_rule, find_ops(module, stablehlo.ConvolutionOp))):
        return shared_shardings(module, run, parallel_rule)
    return shardings


def sites(
    module: ir.Module,
    run: Run,
    target: Target,
    wanted: Callable[[stablehlo.ConvolutionOp], bool],
    absorb: bool = True,
) -> Iterator[ConvSite]:
    """The wanted convolutions, each read just before it is handed out, with its neighbours if `absorb`.

    One that may not be rewritten is not handed out. It gets a remark.
    """
    ops = [op for op in find_ops(module, stablehlo.ConvolutionOp) if wanted(op)]
    shardings, reader = convolution_shardings(module, run), SiteReader(module, run, target)
    # Shardings are known only for the module as it came.
    cuts = [_shard_counts(op, shardings) for op in ops]
    for op, counts in zip(ops, cuts, strict=True):
        if reason := why_untouchable(op) or why_types_differ(op):
            run.left_alone(op, reason)
            continue
        conv, layout = read_convolution(op)
        before, after = list[ir.OpView](), list[ir.OpView]()
        if absorb and counts is None and all(conv.input_shape + conv.kernel_shape + conv.result_shape):
            conv, before = absorb_pad(op, conv, layout, reader.constants)
            conv, after = absorb_slice(op, conv, layout, reader.constants)
        sharded = frozenset(
            names[0] if names[0] != "g" or conv.groups > 1 else names[1]
            for axes, of_tensor in zip(op_axes(layout), counts or [], strict=False)
            for names, count in zip(axes, of_tensor, strict=True)
            if count > 1
        )
        yield reader.site(op, conv, layout, before, after, sharded)


class SiteReader:
    def __init__(self, module: ir.Module, run: Run, target: Target) -> None:
        self._run, self._calls, self._target = run, CallGraph(module), target
        self._finish, self._trips = self._target.finisher(module), Trips(self._calls)
        self._veto, self.constants = target.gatekeeper(module, run), Constants(self._calls)

    def site(
        self,
        op: stablehlo.ConvolutionOp,
        conv: Convolution,
        layout: Layout,
        before: Sequence[ir.OpView] = (),
        after: Sequence[ir.OpView] = (),
        sharded: frozenset[str] = frozenset(),
    ) -> ConvSite:
        """For computing `conv` in the place of `op`. That may be just one shard of it."""
        task = task_for(conv, layout, op, self._run)
        written, written_layout = read_convolution(op)
        is_whole = (conv.kernel_shape, layout.kernel) == (written.kernel_shape, written_layout.kernel)
        kernel = self.constants.elements(op.rhs) if is_whole else None
        task = replace(
            task,
            in_loop=self._calls.is_in_loop_or_branch(op),
            as_written=Problem.of(written, written_layout) if before or after else None,
            sharded=sharded,
            runs=self._run._context.runs * self._trips.of(op),
            sparsity=sparsity_of(kernel, conv, layout),
        )
        task = self._target.with_neighbours(task, op, self._calls)
        return ConvSite(task, self._target, [op, *after], list(before), kernel, self._finish, self._veto)


def task_for(conv: Convolution, layout: Layout, op: stablehlo.ConvolutionOp, run: Run) -> Task:
    """The task of computing `conv` with the element types of `op`."""
    operand, result = DType.from_ir(op.lhs.type.element_type), DType.from_ir(op.result.type.element_type)
    operands = math.prod(conv.input_shape) + math.prod(conv.kernel_shape)
    budget = run.options.memory_budget(operands * operand.bytes + math.prod(conv.result_shape) * result.bytes)
    config = op.precision_config
    precision = None if config is None else tuple(stablehlo.PrecisionAttr(level).value for level in config)
    return Task(Problem.of(conv, layout), operand, result, budget, run.options.fast_math, precision=precision)


def why_types_differ(op: stablehlo.ConvolutionOp) -> str | None:
    x, kernel, y = (DType.from_ir(value.type.element_type) for value in (op.lhs, op.rhs, op.result))
    if x != kernel and not (x.kind == kernel.kind == "float" and x.bits == kernel.bits):
        return f"its operands have different types, {x.name} and {kernel.name}"
    if ("integer", "float", "complex").index(y.kind) < ("integer", "float", "complex").index(x.kind):
        return f"it turns {x.name} into {y.name}"
    if y.name == "i1" and x.name != "i1":
        return f"it turns {x.name} into booleans"
    return None


def _shard_counts(op: stablehlo.ConvolutionOp, shardings: ModuleShardings) -> list[tuple[int, ...]] | None:
    """None if the op is local. Otherwise, for each tensor and dimension, the most shards that it is cut into."""
    if why_untouchable(op) or shardings.is_local(op):
        return None
    values = (op.lhs, op.rhs, op.result)
    known = [site.operands + site.results for site in shardings.at_call_sites(op)]
    if not known and shardings.is_known:
        return None  # It is dead.
    if not known or any(sharding is None for site in known for sharding in site):
        # Nothing is known, so assume the usual: the batch, which is the features of a kernel gradient.
        _, layout = read_convolution(op)
        roles = (layout.input[0], layout.input[-1]), layout.kernel[-2:], (layout.result[0], layout.result[-1])
        return [
            tuple(1 + (a in cut_axes) for a in range(v.type.rank)) for v, cut_axes in zip(values, roles, strict=True)
        ]
    counts = (
        [sharding.shard_counts for sharding in of_tensor if sharding is not None]
        for of_tensor in zip(*known, strict=True)
    )
    return [tuple(map(max, zip(*of_sites, strict=True))) for of_sites in counts]
