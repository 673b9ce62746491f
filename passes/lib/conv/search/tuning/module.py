"""A task as a module of its own, which can be compiled, run and timed apart from its program.

A *task* is all that the planner knows of one convolution (`problem/task.py`). It may have *absorbed* a pad before the
op or a slice after it, which its windows then express as padding, dilation and stride.

Tuning uses it, and so do the tests of forms and the commands that measure times for the cost models.
"""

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

# The most runs in which one executable is timed.
_MAX_RUNS = 30


def operand_shapes(task: Task) -> list[list[int]]:
    """Return the shapes of the input and the kernel that the module takes."""
    input_shape, kernel_shape, _ = _shapes(task.problem)
    return [input_shape, kernel_shape]


def module_text(task: Task, target: Target, form: Form | None) -> str:
    """Return a module that computes the task by `form`, or as it was written if `form` is None.

    Its arguments are the input, the kernel, and a flag that must be true. If `task.reversed_kernel`, the module takes
    the kernel unreversed and reverses it, since XLA's choice of routine depends on seeing that reverse.
    """
    problem = task.problem
    with make_ir_context(), ir.Location.unknown():
        module = ir.Module.create()
        *shapes, result_shape = _shapes(problem)
        operand_types = [ir.RankedTensorType.get(shape, task.operand_type.to_ir()) for shape in shapes]
        result_type = ir.RankedTensorType.get(result_shape, task.result_type.to_ir())
        # XLA treats an op in a loop or a branch differently. Such an op is put into a branch on a flag that is always
        # set, which XLA cannot remove, since it does not know the flag's value.
        flag_type = ir.RankedTensorType.get([], ir.IntegerType.get_signless(1))
        main = func.FuncOp("main", ([*operand_types, flag_type], [result_type]), ip=ir.InsertionPoint(module.body))
        with ir.InsertionPoint(main.add_entry_block()):
            x = NamedTensor(Tensor(main.arguments[0]), problem.shape(problem.input_order))

            def compute() -> Tensor:
                given = main.arguments[1]
                if task.reversed_kernel:
                    # As JAX writes it: XLA sees no reverse behind a reshape, nor one that skips an axis of one tap.
                    *spatial_axes, _input_features, _output_features = problem.layout().kernel
                    given = stablehlo.reverse(given, tuple(spatial_axes))
                kernel = NamedTensor(Tensor(given), problem.shape(problem.kernel_order))
                y = _as_written(task, x, kernel) if form is None else target.build(task, form, x, kernel)
                return y.arrange(problem.result_order).source.reshape(result_shape)

            def zeros() -> Tensor:
                return Tensor.full(result_shape, 0, result_type.element_type)

            y = build_if_else(main.arguments[2], result_type, compute, zeros) if task.in_loop else compute()
            result = y.value
            if form is not None:
                # The target adjusts each new form here as it does in a program. On CPU, that adds fusion fences.
                result = target.make_postprocessor(module)(task, result, list(main.arguments))
            func.return_([result])
        return module.operation.get_asm()


def _shapes(problem: Problem) -> list[list[int]]:
    """Return the shapes of the op's input, kernel and result."""
    return [[problem.count(names) for names in axes] for axes in op_axes(problem.layout())]


def _as_written(task: Task, x: NamedTensor, kernel: NamedTensor) -> NamedTensor:
    """Build the op itself, with a pad and a slice in place of those that the task has absorbed."""
    problem = task.problem
    written_windows = (task.as_written or problem).conv.windows
    # For each dimension that absorbed a pad or a slice: the start, length and dilation of the padded input, as
    # `NamedTensor.view` takes them, and the outputs that the slice keeps.
    input_ranges = {}
    kept_outputs = {}
    for d, (window, written) in enumerate(zip(problem.conv.windows, written_windows, strict=True)):
        if window != written:
            # Absorbing a strided slice multiplied the window's stride by that of the slice.
            slice_stride = window.stride // written.stride
            unsliced = replace(window, stride=written.stride).with_output((window.output - 1) * slice_stride + 1)
            input_ranges[f"i{d}"] = -window.low, unsliced.padded, window.input_dilation
            kept_outputs[f"o{d}"] = range(0, unsliced.output, slice_stride)
            problem = problem.with_window(d, replace(unsliced, size=unsliced.padded, low=0, high=0, input_dilation=1))
    x_axes, kernel_axes, _ = op_axes(problem.layout())
    lhs = x.view(input_ranges).flatten(x_axes)
    rhs = kernel.flatten(kernel_axes)
    precision = precision_config(task.precision)
    y = build_convolution(problem.conv, problem.layout(), lhs, rhs, task.result_type.to_ir(), precision)
    return NamedTensor(y, problem.shape(problem.result_order)).slice(kept_outputs)


class Executable:
    """A module from `module_text`, compiled for one device. Calling it runs it, and waits for the result."""

    def __init__(self, text: str, device: Any) -> None:
        options = backends.get_compile_options(
            num_replicas=1, num_partitions=1, device_assignment=np.array([[device.id]])
        )
        self.compiled = device.client.compile_and_load(text, [device], options)
        self._flag = jax.device_put(np.True_, device)

    def __call__(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return self.compiled.execute([x, kernel, self._flag])[0].block_until_ready()

    def seconds(self, x: jax.Array, kernel: jax.Array, budget: float) -> float:
        """Return the shortest time of as many runs as fit into about `budget` seconds, up to `_MAX_RUNS`."""
        times: list[float] = []
        while len(times) < _MAX_RUNS:
            # The first run also pays for warming up, so a second follows unless the first was very long.
            needs_second_run = len(times) == 1 and times[0] < 10 * budget
            if sum(times) >= budget and not needs_second_run:
                break
            start = time.perf_counter()
            self(x, kernel)
            times.append(time.perf_counter() - start)
        return min(times)
