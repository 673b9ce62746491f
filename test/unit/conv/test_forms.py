"""Checks each transform and each base lowering against NumPy, on convolutions drawn over all attributes.

It also checks that a form's `work` counts the products that its `build` emits.
"""

import collections
import dataclasses
import math

import jax
import numpy as np
import pytest
import reference
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

from hlopass.dialect_utils import find_ops, read_convolution
from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.passes.lib.conv.forms.candidates import FormPrefix
from hlopass.passes.lib.conv.forms.form import needs_guard
from hlopass.passes.lib.conv.forms.lowerings.products import LibraryConvolution, Matmul
from hlopass.passes.lib.conv.forms.transforms.drop import is_all_zeros
from hlopass.passes.lib.conv.forms.transforms.swap import SwapOperands
from hlopass.passes.lib.conv.forms.transforms.tile_loop import TileLoop, best_tile_size
from hlopass.passes.lib.conv.problem.task import Problem, Task
from hlopass.passes.lib.conv.problem.work import ConvWork, DotWork
from hlopass.passes.lib.conv.search.tuning.module import Executable, module_text
from hlopass.passes.lib.targets import target_for

pytestmark = pytest.mark.usefixtures("quick_compiles")

CPU = target_for("cpu")


def run(task, form, x, kernel):
    """Return the result of computing the task by this form on the CPU."""
    return np.asarray(Executable(module_text(task, CPU, form), jax.devices()[0])(*map(jax.device_put, (x, kernel))))


def with_loops(rng, task, form):
    """Return the form with up to two random tile loops added."""
    for _ in range(rng.integers(1, 3)):
        problem = form.last_problem(task.problem)
        axis = str(rng.choice([name for name in problem.sizes if name[0] != "i"]))
        if size := best_tile_size(problem, axis, int(rng.integers(1, problem.sizes[axis] + 1))):
            form = form.then(TileLoop(axis, size))
    return form


def parts(form):
    """Return labels for what a form uses, by which the test checks its own coverage.

    A label is a class's name and the kind of axis that it acts on, such as "Matmulo", or a product's strategy.
    """
    lowering = form.lowering
    found = {type(part).__name__ + getattr(part, "into", getattr(part, "axis", ""))[:1] for part in form.transforms}
    found.add(type(lowering).__name__ + getattr(lowering, "minor", ""))
    found.update(getattr(lowering, "strategies", ""))
    if any(getattr(lowering, "block_sizes", ())):
        found.add("Toeplitz blocks")
    return found


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_forms_equal_the_reference_and_spread_no_nan(seed):
    rng, used = np.random.default_rng(seed), collections.Counter()
    offered, drawn = [], set()
    draws = [reference.draw(rng, rank) for rank in [0, 1, 1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4, 5, 6] * 3]
    # The kernel gradient of a grouped layer is a rare draw.
    draws.append(
        (Convolution((Window(7, 6, low=1, high=1),), 2, 4, 3, 1), Layout((2, 1, 0), (1, 0, 2), (1, 0, 2), True))
    )
    for conv, layout in draws:
        task, target = Task(Problem.from_layout(conv, layout)), target_for(str(rng.choice(["cpu", "cuda"])))
        if is_all_zeros(task.problem):
            continue
        x, kernel = reference.operands(rng, conv, layout)
        poisoned = x.copy()
        poisoned.flat[rng.integers(x.size)] = rng.choice([np.nan, np.inf])
        forms = target.forms(task)
        offered += forms
        unguarded = next(form for form in forms if not needs_guard(form, task))
        for looped in (False, True):
            # The least tried parts come first, so that every one is met.
            form = min(rng.permutation(forms), key=lambda form: min(used[part] for part in parts(form)))
            form = with_loops(rng, task, form) if looped else form
            used.update(parts(form))
            drawn.update(map(type, (*form.transforms, form.lowering)))
            if needs_guard(form, task):
                form = dataclasses.replace(form, fallback=unguarded)
            compiled = Executable(module_text(task, target, form), jax.devices()[0])
            for data in (x, poisoned):
                y = compiled(jax.device_put(data), jax.device_put(kernel))
                np.testing.assert_array_equal(y, reference.convolve(conv, layout, data, kernel), f"{form}\n{task}")
    lowerings = {"LibraryConvolutionc", "Matmulc", "Matmulo", "Matmulw", "ShiftedSumo", "MultiplyReducew"}
    transforms = {"ReverseKernel", "BlockDiagonal", "BlockDiagonalGradient", "SplitPhases"}
    transforms |= {"DropDimensionc", "DropDimensionn", "DropDimensiong"}
    strategies = {"Toeplitz blocks", "k", "i", "o"}
    assert lowerings | transforms | strategies <= set(used)
    # A new kind of transform or base lowering must be drawn too. `SwapOperands` is seldom offered, and has a test of
    # its own below.
    assert {type(part) for form in offered for part in (*form.transforms, form.lowering)} <= {*drawn, SwapOperands}


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_work_counts_the_products_that_build_emits(platform):
    rng, target, total = np.random.default_rng(0), target_for(platform), 0

    def multiply_adds(op):
        if isinstance(op, stablehlo.ConvolutionOp):
            return of_convolution(read_convolution(op)[0])
        axes = stablehlo.DotDimensionNumbers(op.dot_dimension_numbers).lhs_contracting_dimensions
        return math.prod([*op.result.type.shape, *(op.lhs.type.shape[axis] for axis in axes)])

    def of_convolution(conv):
        return math.prod([*conv.result_shape, conv.inputs, *(window.taps for window in conv.windows)])

    for rank in [1, 2, 2, 3, 4] * 4:
        task = Task(Problem.from_layout(*reference.draw(rng, rank)))
        for form in [] if is_all_zeros(task.problem) else rng.permutation(target.forms(task))[:6]:
            module = ir.Module.parse(module_text(task, target, form), make_ir_context())
            built = sum(map(multiply_adds, find_ops(module, stablehlo.ConvolutionOp, stablehlo.DotGeneralOp)))
            work = [item for stage in form.stages(task) for item in stage.work]
            counted = sum(of_convolution(item.conv) for item in work if isinstance(item, ConvWork))
            assert built == counted + sum(math.prod(item[:4]) for item in work if isinstance(item, DotWork)), form
            total += built
    assert total


@pytest.mark.slow
@pytest.mark.parametrize("batch_grouped", [False, True])
@pytest.mark.parametrize("transforms", [(), (SwapOperands(),)], ids=["plain", "swapped"])
def test_a_library_convolution_with_either_kind_of_groups_and_either_operand_first(transforms, batch_grouped):
    rng, guarded = np.random.default_rng([len(transforms), batch_grouped]), 0
    for rank in [1, 2, 3] * 5:
        conv, layout = reference.draw(rng, rank)
        task = Task(Problem.from_layout(conv, layout))
        if is_all_zeros(task.problem):
            continue
        prefix = FormPrefix.unreversed(task.problem)
        no_blocks = (0,) * rank
        form = prefix.with_lowering(LibraryConvolution("k" * rank, no_blocks, batch_grouped=batch_grouped), *transforms)
        if needs_guard(form, task):
            form, guarded = dataclasses.replace(form, fallback=prefix.with_lowering(Matmul("i" * rank, no_blocks))), 1
        x, kernel = reference.operands(rng, conv, layout)
        compiled = Executable(module_text(task, target_for("cuda"), form), jax.devices()[0])
        for poison in (0, np.nan):
            x.flat[rng.integers(x.size)] = poison
            y = compiled(jax.device_put(x), jax.device_put(kernel))
            np.testing.assert_array_equal(y, reference.convolve(conv, layout, x, kernel), str(task))
    assert guarded == len(transforms)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_fft_is_close_to_the_reference(rank):
    rng, tried = np.random.default_rng(rank), 0
    for _ in range(8):
        conv, layout = reference.draw(rng, rank)
        task = Task(Problem.from_layout(conv, layout), fast_math=True)
        x, kernel = reference.operands(rng, conv, layout)
        for form in [] if is_all_zeros(task.problem) else CPU.forms(task):
            if str(form).endswith("FFT"):
                tried += 1
                y = run(task, with_loops(rng, task, form), x, kernel)
                np.testing.assert_allclose(y, reference.convolve(conv, layout, x, kernel), atol=1e-3)
    assert tried >= 3


def test_a_window_is_parallel_when_each_output_has_one_input_and_one_tap_of_its_own():
    found = 0
    for n, stride, left, right, backwards in np.ndindex(4, 6, 6, 6, 2):
        n += 2
        for low in range(-2, (n - 1) ** 2 + 2):
            window = Window(n, n, stride + 1, low, 0, left + 1, right + 1, bool(backwards)).with_output(n)
            table = reference.reads(window)[1]
            met = sorted((o, i, tap) for tap, pairs in enumerate(table) for o, i in zip(*pairs, strict=True))
            flags = [
                (x, k)
                for x in (False, True)
                for k in (False, True)
                if met == [(o, n - 1 - o if x else o, n - 1 - o if k else o) for o in range(n)]
            ]
            assert window.parallel() == next(iter(flags), None), window
            found += bool(flags)
    assert found > 100
