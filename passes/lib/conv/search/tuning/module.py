"""A task as a module of its own, to time and to check."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend import backend as backends
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters.mlir import make_ir_context

from hlopass.dialect_utils.conv.op import build_convolution
from hlopass.dialect_utils.tensor.control import build_if_else
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.lowerings.base import precision_config
from hlopass.passes.lib.conv.problem.task import Problem, Task, op_axes
from hlopass.passes.lib.conv.target import Target


def operand_shapes(task: Task) -> list[list[int]]:
    return _shapes(task.problem)[:2]


def module_text(task: Task, target: Target, form: Form | None) -> str:
    """A module that computes the task by `form`, or with no form as it was written.

    If the task's kernel is reversed, the module takes it as it was before, since the op's route depends on that.
    """
    problem = task.problem
    with make_ir_context(), ir.Location.unknown():
        module = ir.Module.create()
        *shapes, result_shape = _shapes(problem)
        operand_types = [ir.RankedTensorType.get(shape, task.operand_type.to_ir()) for shape in shapes]
        result_type = ir.RankedTensorType.get(result_shape, task.result_type.to_ir())
        # A flag that is always set keeps a branch in the program, as XLA cannot know its value.
        flag_type = ir.RankedTensorType.get([], ir.IntegerType.get_signless(1))
        main = func.FuncOp("main", ([*operand_types, flag_type], [result_type]), ip=ir.InsertionPoint(module.body))
        with ir.InsertionPoint(main.add_entry_block()):
            x = NamedTensor(Tensor(main.arguments[0]), problem.shape(problem.input_order))

            def compute() -> Tensor:
                given = main.arguments[1]
                if task.reversed_kernel:
                    # As JAX writes it: XLA sees no reverse behind a reshape, nor one that skips an axis of one tap.
                    given = stablehlo.reverse(given, problem.layout().kernel[:-2])
                kernel = NamedTensor(Tensor(given), problem.shape(problem.kernel_order))
                y = _as_written(task, x, kernel) if form is None else target.build(task, form, x, kernel)
                return y.arrange(problem.result_order).source.reshape(result_shape)

            def zeros() -> Tensor:
                return Tensor.full(result_shape, 0, result_type.element_type)

            y = build_if_else(main.arguments[2], result_type, compute, zeros) if task.in_loop else compute()
            func.return_([y.value if form is None else target.finisher(module)(task, y.value, list(main.arguments))])
        return module.operation.get_asm()


def _shapes(problem: Problem) -> list[list[int]]:
    return [[problem.count(names) for names in axes] for axes in op_axes(problem.layout())]


def _as_written(task: Task, x: NamedTensor, kernel: NamedTensor) -> NamedTensor:
    """The op itself, with a pad and a slice for those that the task has taken in."""
    problem, spans, kept = task.problem, {}, {}
    for d, (window, written) in enumerate(
        zip(problem.conv.windows, (task.as_written or problem).conv.windows, strict=True)
    ):
        if window != written:
            step = window.stride // written.stride
            dense = replace(window, stride=written.stride).with_output((window.output - 1) * step + 1)
            spans[f"i{d}"], kept[f"o{d}"] = (
                (-window.low, dense.padded, window.input_dilation),
                range(0, dense.output, step),
            )
            problem = problem.with_window(d, replace(dense, size=dense.padded, low=0, high=0, input_dilation=1))
    operands = (
        operand.flatten(axes) for operand, axes in zip((x.view(spans), kernel), op_axes(problem.layout()), strict=False)
    )
    precision = precision_config(task.precision)
    y = build_convolution(
        problem.conv, problem.layout(), next(operands), next(operands), task.result_type.to_ir(), precision
    )
    return NamedTensor(y, problem.shape(problem.result_order)).slice(kept)


class Executable:
    """The module of `module_text`, compiled for one device."""

    def __init__(self, text: str, device: Any) -> None:
        options = backends.get_compile_options(1, 1, np.array([[device.id]]))
        self.compiled = device.client.compile_and_load(text, [device], options)
        self._flag = jax.device_put(np.True_, device)

    def __call__(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return self.compiled.execute([x, kernel, self._flag])[0].block_until_ready()

    def seconds(self, x: jax.Array, kernel: jax.Array, budget: float) -> float:
        """The shortest of as many runs as fit into about `budget` seconds. The first also pays for warming up."""
        times: list[float] = []
        while len(times) < 30 and (sum(times) < budget or (len(times) < 2 and times[0] < 10 * budget)):
            start = time.perf_counter()
            self(x, kernel)
            times.append(time.perf_counter() - start)
        return min(times)
