"""A convolution op in its module: the task that it poses, and how to replace it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils._call_graph import CallGraph
from hlopass.dialect_utils._constants import Constants
from hlopass.dialect_utils._convolution import Convolution
from hlopass.dialect_utils._convolution_op import Layout, read_convolution, why_untouchable
from hlopass.dialect_utils._module_shardings import ModuleShardings
from hlopass.dialect_utils._named import Named
from hlopass.dialect_utils._numbers import NumberType
from hlopass.dialect_utils._ops import FRONTEND_ATTRIBUTES, find_ops, is_unused, ops_between, replace_op
from hlopass.dialect_utils._tensor import Tensor
from hlopass.passes.forms.fences import Fences, needs_fences
from hlopass.passes.forms.form import Form
from hlopass.passes.forms.neighbours import absorb_pad, absorb_slice
from hlopass.passes.forms.problem import Problem, Task, op_axes
from hlopass.passes.forms.sparsity import sparsity_of
from hlopass.passes.partition.factors import parallel_rule
from hlopass.passes.run import Run

_SHARDING_ATTRIBUTES = ("sdy.sharding", "mhlo.sharding")


@dataclass(frozen=True)
class Site:
    task: Task
    ops: list[ir.OpView]
    """The convolution, then the ops after it that the task takes in."""
    before: list[ir.OpView]
    """The ops before it that the task takes in, nearest first."""
    kernel: np.ndarray | None
    """The kernel's elements, if they are constant."""
    fences: Fences

    @property
    def op(self) -> stablehlo.ConvolutionOp:
        return self.ops[0]

    def rewrite(self, form: Form) -> None:
        task, precision = self.task, self.op.precision_config
        self.replace(lambda x, kernel: form.build(task, x, kernel, precision), needs_fences(task))

    def replace(self, build: Callable[[Named, Named], Named], fenced: bool = False) -> None:
        op, last, problem = self.op, self.ops[-1], self.task.problem
        source = self.before[-1].operands[0] if self.before else op.lhs
        with ir.InsertionPoint(op), op.location:
            x = Named(Tensor(source), problem.shape(problem.input_order))
            kernel = Named(Tensor(op.rhs), problem.shape(problem.kernel_order))
            y = build(x, kernel).arrange(problem.result_order).source.reshape(last.result.type.shape)
            if FRONTEND_ATTRIBUTES in op.attributes:
                # JAX would have put the user's XLA metadata on each of these ops.
                for new in ops_between(y.value, (source, op.rhs)):
                    new.attributes[FRONTEND_ATTRIBUTES] = op.attributes[FRONTEND_ATTRIBUTES]
            if fenced:
                y = Tensor(self.fences.add(y.value, (source, op.rhs)))
            for name in _SHARDING_ATTRIBUTES:
                if name in last.attributes:
                    y = Tensor(stablehlo.reshape(y.value.type, y.value))
                    y.value.owner.attributes[name] = last.attributes[name]
        replace_op(last, y.value)
        for dead in [*reversed(self.ops[:-1]), *self.before]:
            if not is_unused(dead):
                break
            dead.erase()


def spatial_rank(op: stablehlo.ConvolutionOp) -> int:
    return len(stablehlo.ConvDimensionNumbers(op.dimension_numbers).input_spatial_dimensions)


def sites(
    module: ir.Module,
    run: Run,
    wanted: Callable[[stablehlo.ConvolutionOp], bool],
    absorb: bool = True,
) -> Iterator[Site]:
    """The wanted convolutions, each read just before it is handed out, with its neighbours if `absorb`.

    One that may not be rewritten is not handed out. It gets a remark.
    """
    ops = [op for op in find_ops(module, stablehlo.ConvolutionOp) if wanted(op)]
    shardings, calls = ModuleShardings(module, parallel_rule), CallGraph(module)
    constants, fences = Constants(calls), Fences(module)
    # Shardings are known only for the module as it came.
    cuts = [_shard_counts(op, shardings) for op in ops]
    for op, counts in zip(ops, cuts, strict=True):
        if reason := why_untouchable(op) or _why_types_differ(op):
            run.left_alone(op, reason)
            continue
        conv, layout = read_convolution(op)
        before, after = list[ir.OpView](), list[ir.OpView]()
        if absorb and counts is None and all(conv.input_shape + conv.kernel_shape + conv.result_shape):
            conv, before = absorb_pad(op, conv, layout, constants)
            conv, after = absorb_slice(op, conv, layout, constants)
        sharded = frozenset(
            names[0] if names[0] != "g" or conv.groups > 1 else names[1]
            for axes, own in zip(op_axes(layout), counts or [], strict=False)
            for names, count in zip(axes, own, strict=True)
            if count > 1
        )
        task = replace(
            task_for(conv, layout, op, run),
            in_loop=calls.is_in_loop_or_branch(op),
            as_written=Problem.of(*read_convolution(op)) if before or after else None,
            sharded=sharded,
            sparsity=sparsity_of(kernel := constants.of(op.rhs), conv, layout),
        )
        yield Site(task, [op, *after], before, kernel, fences)


def task_for(conv: Convolution, layout: Layout, op: stablehlo.ConvolutionOp, run: Run) -> Task:
    """The task of computing `conv` with the element types of `op`."""
    operand, result = NumberType.of(op.lhs.type.element_type), NumberType.of(op.result.type.element_type)
    operands = math.prod(conv.input_shape) + math.prod(conv.kernel_shape)
    budget = run.options.memory_budget(operands * operand.bytes + math.prod(conv.result_shape) * result.bytes)
    return Task(Problem.of(conv, layout), run.platform, operand, result, budget, run.options.fast_math)


def _why_types_differ(op: stablehlo.ConvolutionOp) -> str | None:
    x, kernel, y = (NumberType.of(value.type.element_type) for value in (op.lhs, op.rhs, op.result))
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
        return [tuple(1 + (a in own) for a in range(v.type.rank)) for v, own in zip(values, roles, strict=True)]
    return [tuple(np.max([site[index].shard_counts for site in known], 0)) for index in range(3)]  # type: ignore[union-attr]
