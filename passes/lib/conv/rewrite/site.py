"""A convolution op in its module: the task that it poses, and how to replace it.

`read.py` makes the sites, and `search/choice.py` decides what becomes of each. A *task* is the convolution as the
planner sees it, with no IR. It may have *absorbed* a pad before the op as an input dilation, or a slice after it as a
stride (`neighbours.py`).
"""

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
from hlopass.passes.lib.conv.target import Postprocessor, ProfitabilityCheck, Target

_SHARDING_ATTRIBUTES = ("sdy.sharding", "mhlo.sharding")


@dataclass(frozen=True)
class ConvSite:
    """One convolution op, with the neighbours that its task has absorbed."""

    task: Task
    target: Target
    ops: list[ir.OpView]
    """The convolution, and then the absorbed ops after it. The last one's result is what gets replaced."""
    before: list[ir.OpView]
    """The absorbed ops before the convolution, nearest first."""
    kernel: np.ndarray | None
    """The kernel's elements, if they are constant."""
    postprocess: Postprocessor
    """The target's adjustment of each form that is built in this module."""
    why_unprofitable: ProfitabilityCheck
    """The target's final check of whether a form pays in this module."""

    @property
    def op(self) -> stablehlo.ConvolutionOp:
        """The convolution itself."""
        return self.ops[0]

    def rewrite(self, form: Form) -> None:
        """Replace the op by a form."""
        self.replace(lambda x, kernel: self.target.build(self.task, form, x, kernel), is_form=True)

    def replace(self, build: Callable[[NamedTensor, NamedTensor], NamedTensor], *, is_form: bool = False) -> None:
        """Replace the op by what `build` makes of its input and kernel, and erase the ops that this leaves unused.

        With `is_form`, the target postprocesses the new ops.
        """
        op = self.op
        last = self.ops[-1]
        problem = self.task.problem
        # The task's input is that of the farthest absorbed op, which is the pad.
        source = self.before[-1].operands[0] if self.before else op.lhs
        with ir.InsertionPoint(op), op.location:
            x = NamedTensor(Tensor(source), problem.shape(problem.input_order))
            kernel = NamedTensor(Tensor(op.rhs), problem.shape(problem.kernel_order))
            y = build(x, kernel).arrange(problem.result_order).source.reshape(last.result.type.shape)
            copy_frontend_attributes(op, y.value, (source, op.rhs))
            if is_form:
                y = Tensor(self.postprocess(self.task, y.value, (source, op.rhs)))
            # A reshape that changes nothing carries the old result's sharding, whichever op made the new one.
            for name in _SHARDING_ATTRIBUTES:
                if name in last.attributes:
                    y = Tensor(stablehlo.reshape(y.value.type, y.value))
                    y.value.owner.attributes[name] = last.attributes[name]
        weights = op.rhs.owner
        replace_op(last, y.value)
        # Each of these ops uses the next, so once one is still in use, all the rest are too.
        for dead in [*reversed(self.ops[:-1]), *self.before]:
            if not is_unused(dead):
                break
            dead.erase()
        # A form may have made its own copy of a constant kernel, in another order.
        if isinstance(weights, stablehlo.ConstantOp) and is_unused(weights):
            weights.erase()
