"""Check the public tools for authors of passes: `register_pass`, `Tensor`, patterns, constants, inlining and
options.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

import hlopass
from hlopass.dialect_utils import Tensor, apply_patterns, constant_of, find_ops

X = np.arange(1, 10, dtype=np.float32).reshape(3, 3)


def run_with_pattern(kind, pattern, function):
    """Return `function(X)`, compiled with a pass that applies `pattern` to the ops of the class `kind`."""
    hlopass.register_pass("one-pattern")(lambda module, run: apply_patterns(module, {kind: pattern}))
    with hlopass.enable(passes="one-pattern", strict=True):
        return jax.jit(function)(X)


def test_tensor_arithmetic():
    def pattern(op):
        x = Tensor(op.operand)
        return ((x.dot(x) - x) / x.rsqrt()).value

    np.testing.assert_allclose(
        run_with_pattern(stablehlo.SineOp, pattern, lax.sin), (X @ X - X) * np.sqrt(X), rtol=1e-6
    )


def test_patterns_reach_a_fixed_point_through_calls_and_skip_opted_out_ops():
    # The pattern cancels two sines. That is wrong on purpose, so that the values show where it was applied.
    def pattern(op):
        return op.operand.owner.operand if isinstance(op.operand.owner, stablehlo.SineOp) else None

    def function(x):
        y = jax.jit(lax.sin)(jax.jit(lambda x: lax.sin(jax.jit(lax.sin)(x)))(lax.sin(x)))
        with hlopass.leave_alone():
            return y, lax.sin(lax.sin(x))

    cancelled, opted_out = run_with_pattern(stablehlo.SineOp, pattern, function)
    np.testing.assert_array_equal(cancelled, X)
    np.testing.assert_allclose(opted_out, np.sin(np.sin(X)), rtol=1e-5)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [(lambda op: 1 / 0, "ZeroDivisionError"), (lambda op: Tensor(op.operand).sum([0]).value, "in place of")],
)
def test_a_faulty_pattern_is_reported(pattern, cause):
    with pytest.raises(Exception, match=cause):
        run_with_pattern(stablehlo.SineOp, pattern, lambda x: lax.sin(x))


def test_constants_are_read_through_broadcasts_and_calls():
    scaled = jax.jit(lambda x, scale: x * scale)
    module = jax.jit(lambda x: scaled(x, np.float32([1, 2, 3]))).lower(X).compiler_ir()
    (multiply,) = find_ops(module, stablehlo.MulOp)
    assert constant_of(multiply.lhs) is None
    np.testing.assert_array_equal(constant_of(multiply.rhs), [[1, 2, 3]] * 3)


@pytest.mark.parametrize("seed", range(5))
def test_inlining_changes_no_value(seed):
    # Each new function calls two earlier ones, directly or from inside a loop.
    rng = np.random.default_rng(seed)
    functions = [jax.jit(lambda x: x.T + 1)]
    for _ in range(6):
        f, g = rng.choice(functions, 2)
        bodies = [
            lambda x, f=f, g=g: f(x) - 2 * g(x),
            lambda x, f=f, g=g: lax.fori_loop(0, 2, lambda _, y: f(y), g(x)),
        ]
        functions.append(jax.jit(rng.choice(bodies)))
    x = X.astype(np.int32)
    with hlopass.enable(passes="inline", strict=True):
        lowered = functions[-1].lower(x)
    assert "call @" not in lowered.as_text()
    np.testing.assert_array_equal(lowered.compile()(x), functions[-1](x))


@pytest.mark.parametrize("name", ["inline", "window-select-form", "conv-fuse-padding"])
def test_the_name_of_a_built_in_pass_is_refused(name):
    with pytest.raises(ValueError, match=f"'{name}' is taken by hlopass"):
        hlopass.register_pass(name)


def test_dead_ops_are_erased_after_a_pass_but_side_effects_stay():
    def bypass_sine(module, run):
        (op,) = find_ops(module, stablehlo.SineOp)
        op.result.replace_all_uses_with(op.operand)

    def function(x):
        jax.debug.print("seen")
        return jnp.sin(x)

    hlopass.register_pass("bypass-sine")(bypass_sine)
    text = str(hlopass.optimize(jax.jit(function).lower(X).as_text(), platform="cpu", passes="bypass-sine"))
    assert "stablehlo.sine" not in text and "callback" in text


def test_default_takes_the_options_of_one_pass():
    x = np.ones((2, 4, 9), np.float32)
    kernel = np.ones((3, 4, 5), np.float32)
    passes = 'default{conv-select-form.form="matrix product"}'
    (row,) = hlopass.explain(lambda x, k: lax.conv(x, k, (1,), "SAME"), x, kernel, passes=passes).rows
    assert row.rewritten and "matmul" in row.message
    with pytest.raises(ValueError, match="conv-select-form"):
        hlopass.enable(passes="default{conv-selct-form.form=x}")


@pytest.mark.parametrize("elements", [np.array(2, np.float32), np.arange(6, dtype=np.float32).reshape(2, 3).T])
def test_a_constant_has_the_shape_and_the_elements_of_its_array(elements):
    with make_ir_context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            constant = Tensor.constant(elements)
        assert constant.shape == elements.shape
        np.testing.assert_array_equal(constant_of(constant.value), elements)
