"""Check the two arithmetics of the compile-time evaluator against each other and XLA, and the eraser of dead code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils import find_ops
from hlopass.dialect_utils.indexing.bounds import IntervalEvaluator
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.dead_code import erase_dead_ops, erase_with_producers
from hlopass.dialect_utils.ir.ops import nested_ops, terminator_operands


def evaluate_result(function):
    """Return the exact elements of a function's result, or None, and a callable that returns its bounds."""
    module = jax.jit(function).lower().compiler_ir()
    constants = Constants(CallGraph(module))
    (result,) = terminator_operands(constants.graph.functions["main"].entry_block)
    return constants.elements(result), lambda: IntervalEvaluator(constants).evaluate(Cursor(constants.graph, result))


def rows():
    """Return a 2x3 iota, which the evaluator keeps as a compact 2x1 array."""
    return lax.broadcasted_iota(np.int32, (2, 3), 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda: rows().reshape(3, 2),
        lambda: jnp.concatenate([rows(), lax.broadcasted_iota(np.int32, (2, 4), 1)], axis=1),
        lambda: lax.broadcast_in_dim(rows(), (3, 5, 2), (2, 0)),
        lambda: jnp.eye(3, 4),
    ],
)
def test_both_arithmetics_agree_with_xla_on_layout_ops(function):
    elements, bounds = evaluate_result(function)
    expected = jax.jit(function)()
    np.testing.assert_array_equal(elements, expected, strict=True)
    assert bounds().is_exact
    np.testing.assert_array_equal(np.broadcast_to(bounds().value, expected.shape), expected)


def test_a_compact_array_is_transposed_and_reversed():
    elements, _ = evaluate_result(lambda: lax.rev(rows().T, (0, 1)))
    np.testing.assert_array_equal(elements, [[1, 0]] * 3)


def test_float_arithmetic_has_bounds_but_no_exact_value():
    elements, bounds = evaluate_result(lambda: jnp.floor((lax.iota(np.float32, 3) + 0.5) * 4 / 3))
    assert elements is None
    # The middle quotient is 2, so rounding decides its floor.
    assert (bounds().low.tolist(), bounds().high.tolist()) == ([0, 1, 3], [0, 2, 3])


def module_with_an_unused_loop():
    """Return a module that computes a sine, uses it in a loop, and then ignores the loop's result."""

    def function(x):
        step = jnp.sin(x)
        return lax.while_loop(lambda y: y < 9, lambda y: y + step, x)

    module = jax.jit(function).lower(np.float32(1)).compiler_ir()
    (loop,) = find_ops(module, stablehlo.WhileOp)
    argument = CallGraph(module).functions["main"].arguments[0]
    for result in loop.results:
        result.replace_all_uses_with(argument)
    return module, loop


def test_a_dead_loop_is_erased_with_its_body_and_its_producers():
    module, _ = module_with_an_unused_loop()
    erase_dead_ops(module)
    assert [op.operation.name for op in nested_ops(module)] == ["func.return", "func.func", "builtin.module"]


def test_erasing_stops_at_an_op_that_is_refused():
    module, loop = module_with_an_unused_loop()
    erased = []
    erase_with_producers(
        [loop],
        can_erase=lambda op: not isinstance(op, stablehlo.SineOp),
        before_erase=lambda op: erased.append(op.operation.name),
    )
    assert erased == ["stablehlo.while"]
    assert find_ops(module, stablehlo.SineOp)
