"""A convolution op in its module: the task that it poses, and how to replace it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import copy_frontend_attributes, is_unused, replace_op
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.problem.task import Task
from hlopass.passes.lib.conv.target import Finish, Target, Veto

_SHARDING_ATTRIBUTES = ("sdy.sharding", "mhlo.sharding")


@dataclass(frozen=True)
class ConvSite:
    task: Task
    target: Target
    ops: list[ir.OpView]
    """The convolution, then the ops after it that the task takes in."""
    before: list[ir.OpView]
    """The ops before it that the task takes in, nearest first."""
    kernel: np.ndarray | None
    """The kernel's elements, if they are constant."""
    finish: Finish
    veto: Veto

    @property
    def op(self) -> stablehlo.ConvolutionOp:
        return self.ops[0]

    def rewrite(self, form: Form) -> None:
        self.replace(lambda x, kernel: self.target.build(self.task, form, x, kernel), is_form=True)

    def replace(self, build: Callable[[NamedTensor, NamedTensor], NamedTensor], is_form: bool = False) -> None:
        op, last, problem = self.op, self.ops[-1], self.task.problem
        source = self.before[-1].operands[0] if self.before else op.lhs
        with ir.InsertionPoint(op), op.location:
            x = NamedTensor(Tensor(source), problem.shape(problem.input_order))
            kernel = NamedTensor(Tensor(op.rhs), problem.shape(problem.kernel_order))
            y = build(x, kernel).arrange(problem.result_order).source.reshape(last.result.type.shape)
            copy_frontend_attributes(op, y.value, (source, op.rhs))
            if is_form:
                y = Tensor(self.finish(self.task, y.value, (source, op.rhs)))
            for name in _SHARDING_ATTRIBUTES:
                if name in last.attributes:
                    y = Tensor(stablehlo.reshape(y.value.type, y.value))
                    y.value.owner.attributes[name] = last.attributes[name]
        weights = op.rhs.owner
        replace_op(last, y.value)
        for dead in [*reversed(self.ops[:-1]), *self.before]:
            if not is_unused(dead):
                break
            dead.erase()
        # A form may hold them in another order.
        if isinstance(weights, stablehlo.ConstantOp) and is_unused(weights):
            weights.erase()
