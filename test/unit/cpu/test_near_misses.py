"""Checks the guards of the passes that fuse a generated kernel with the ops around it.

Each program is almost one that such a pass rewrites, and would get wrong values if one of the guards were missing.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_checks import lower, whole_numbers
from jax import lax
from jax.extend.mlir.dialects import stablehlo
from near_misses import assert_values_kept

import hlopass
from benchmarks.programs.layer import Layer
from hlopass.dialect_utils import constant_of, find_ops
from hlopass.dialect_utils.indexing import data_movement
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.reshapes import only_changes_unit_axes
from hlopass.passes.cpu_passes import conv_fuse_elementwise
from hlopass.passes.lib.cpu.kernels.direct.epilogue import can_load_operand
from hlopass.passes.lib.cpu.kernels.direct.kernel import DirectConvKernel
from hlopass.passes.lib.cpu.kernels.fused_ops import OperandBroadcast
from hlopass.passes.lib.cpu.runtime.description import calls_of

pytestmark = pytest.mark.usefixtures("every_rewrite_pays")
PASSES = 'conv-select-form{form="along the output features"},conv-fuse-padding,conv-fuse-elementwise'
DIMENSION_NUMBERS = "NHWC", "HWIO", "NHWC"
X, KERNEL, OTHER = whole_numbers((2, 16, 16, 16), (3, 3, 16, 16), (2, 16, 16, 16))
SIGNED_ZEROS = np.array([0.0, -0.0] * 8, np.float32)


def conv(x, kernel, padding="SAME"):
    """Convolve with unit strides, and the features last."""
    return lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=DIMENSION_NUMBERS)


def constant(number, *dtypes):
    """Return a constant that ops of the module convert to each of `dtypes` in turn, and then back to float32."""
    value = jnp.full(16, number, np.float32)
    for dtype in (*dtypes, np.float32):
        value = value.astype(dtype)
    return value


def broadcast(value, *dimensions):
    """Broadcast a value to the shape of a convolution's result."""
    return lax.broadcast_in_dim(value, X.shape, dimensions)


def over_one_element(y, start, reducer):
    """Reduce over a new axis of size 1, which looks like a reshape."""
    return lax.reduce(y[..., None], np.float32(start), reducer, (4,))


def kernel_from(other):
    """Take the weights of a second convolution from a tensor."""
    return other.reshape(2, 1, 16, 16, 16)[:, 0, :1]


def twice_with_other_constants(y, other):
    """Call one function twice, with constants that differ only in the sign of zero."""
    divide = jax.jit(lambda x, kernel, by: conv(x, kernel) / by)
    return [divide(y, kernel_from(other), jnp.full(16, zero)) for zero in (0.0, -0.0)]


def with_a_carry_that_changes(y, other):
    """Scale a convolution in a loop by a carry that is a constant only in the first trip."""

    def trip(_, carry):
        return jnp.sign(carry[0]), conv(jnp.sign(carry[0]), kernel_from(other)) * carry[2], carry[2] + 1

    return lax.fori_loop(0, 3, trip, (y, y, np.float32(1)))


OPS_AFTER_A_CONVOLUTION = {
    "zeros of two signs": lambda y, other: y / SIGNED_ZEROS,
    "zeros of two signs from two callers": twice_with_other_constants,
    "a constant that a loop changes": with_a_carry_that_changes,
    "a constant that saturates": lambda y, other: y * constant(3e9, np.int32),
    "a constant that bfloat16 rounds": lambda y, other: y * constant(1.001, jnp.bfloat16),
    "a constant in a type that NumPy lacks": lambda y, other: y * constant(1.06, jnp.float8_e4m3fn),
    "an op that kernels lack": lambda y, other: jax.jit(lambda y: lax.rem(y, 3.0) + 1)(y),
    "a call that rounds": lambda y, other: jax.jit(lambda y: (y * 301).astype(np.int8).astype(np.float32) + 1)(y),
    "integers": lambda y, other: jnp.where(other.astype(int) // 2 * 2 > 0, y, 1),
    "a comparison of another type": lambda y, other: jnp.where(lax.bitcast_convert_type(other, np.int32) > 0, y, 1),
    "a choice between masks": lambda y, other: jnp.where(jnp.where(y > 0, y > 3, other > 0), y, 7),
    "a comparison of masks": lambda y, other: jnp.where(lax.gt(y > 0, other > 0), y, 7),
    "a mask for each feature": lambda y, other: jnp.where(broadcast(other[0, 0, 0] > 0, 3), y, 7),
    "a broadcast that transposes": lambda y, other: y + broadcast(other[0, 0], 3, 2),
    "a broadcast that skips an axis": lambda y, other: y + broadcast(other[0, 0], 1, 3),
    "a broadcast of what a call computes": lambda y, other: jax.jit(lambda y, b: y + b * b)(y, other[0, 0, 0]),
    "a transposing broadcast of the result": lambda y, other: broadcast(y, 0, 2, 1, 3) + 1,
    "a transposing broadcast of another tensor": lambda y, other: y + broadcast(other, 0, 2, 1, 3),
    "a product of one element and 0": lambda y, other: over_one_element(y, 0, lax.mul) + 1,
    "a maximum of one element and 0": lambda y, other: over_one_element(y, 0, lax.max) + 1,
    "a call with two results": lambda y, other: jax.jit(lambda y: (y + 1, y * 2))(y),
    "a use in a branch": lambda y, other: lax.cond(other[0, 0, 0, 0] > 0, lambda: y + 1, lambda: y * 2),
    "a comparison with a tensor": lambda y, other: (jax.nn.relu(y + 1), y + 1 > other),
    "a comparison before the activation": lambda y, other: ((z := y + 1) > 0, jax.nn.relu(z)),
    "a comparison of another shape": lambda y, other: (jax.nn.relu(z := y + 1)[None], z > 0),
    "a bound that is no constant": lambda y, other: (jnp.maximum(z := y + 1, other), z > 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS_AFTER_A_CONVOLUTION)
def test_what_follows_a_convolution(name):
    assert_values_kept(
        lambda x, kernel, other: OPS_AFTER_A_CONVOLUTION[name](conv(x, kernel), other), X, KERNEL, OTHER, passes=PASSES
    )


@pytest.mark.parametrize("extreme", [jnp.maximum, jnp.minimum])
@pytest.mark.parametrize("bound", [0.0, -0.0, None])
def test_a_maximum_and_a_minimum_order_the_two_zeros(extreme, bound):
    def fn(x, kernel, zeros):
        y = conv(x, kernel) * zeros
        return extreme(y, zeros if bound is None else bound)

    zeros = np.copysign(0, OTHER)
    assert "applies" in assert_values_kept(fn, X, KERNEL, zeros, signs=True, passes=PASSES)[-1]


@pytest.mark.parametrize(
    "epilogue", [lambda z: jnp.where(z > 0, z, 7), lambda z: (jax.nn.relu(z), z > 0)], ids=["fused", "after clipping"]
)
def test_a_comparison_in_the_total_order(epilogue):
    def fn(x, kernel, other):
        return epilogue(conv(x, kernel) * other)

    # A NaN is above 0 in that order, unless it is negative.
    other = np.where(OTHER > 1, np.nan, np.where(OTHER < -1, -np.nan, OTHER)).astype(np.float32)
    text = jax.jit(fn).lower(X, KERNEL, other).as_text()
    line = next(line for line in text.splitlines() if "stablehlo.compare" in line)
    total = line.replace(", FLOAT", "").replace(" : (", ", TOTALORDER : (")
    rewrites = assert_values_kept(fn, X, KERNEL, other, edit=lambda text: text.replace(line, total), passes=PASSES)
    assert not any("select" in message or "activation" in message for message in rewrites)


def test_a_sum_in_several_blocks_gets_its_epilogue_after_the_last(monkeypatch):
    monkeypatch.setattr(conv_fuse_elementwise, "_MAX_SUM_TERMS", 10**9)

    def fn(x, kernel, bias):
        return jax.nn.relu(conv(x, kernel) + bias)

    args = whole_numbers((8, 32, 32, 256), (3, 3, 256, 64), (64,))
    assert_values_kept(fn, *args, passes=PASSES)
    ((_, kernel),) = calls_of(lower(fn, *args, kernels=True, passes=PASSES).compiler_ir(), DirectConvKernel)
    assert not kernel.epilogue.is_empty and np.prod(list(kernel.schedule.block_grid.values())) > 1


def test_a_kernel_that_gives_partial_sums_gets_no_epilogue(monkeypatch):
    monkeypatch.setattr(conv_fuse_elementwise, "_MAX_SUM_TERMS", 10**9)
    layer = Layer(16, (64, 64), (3, 3), (16, 16))
    args = whole_numbers(*(like.shape for like in layer.shapes()))
    module = lower(lambda *args: layer.step(*args)[2], *args, kernels=True, passes=PASSES).compiler_ir()
    ((_, kernel),) = calls_of(module, DirectConvKernel)
    assert kernel.schedule.parts > 1 and not conv_fuse_elementwise.takes_epilogue(kernel.schedule)


@pytest.mark.parametrize(("repeats", "count"), [(4, 12), (1, 4), (1, 24), (96, 4), (48, 2)])
def test_an_operand_must_have_whole_axes_and_whole_vectors(repeats, count):
    layer = Layer(2, (6, 8), (3, 3), (24, 48), groups=24)
    passes = 'conv-select-form{form="along the groups"}'
    ((_, kernel),) = calls_of(
        lower(layer.forward, *layer.shapes()[:2], kernels=True, passes=passes).compiler_ir(), DirectConvKernel
    )
    assert can_load_operand(kernel.schedule, OperandBroadcast(1, 48))
    assert not can_load_operand(kernel.schedule, OperandBroadcast(repeats, count))


def test_a_value_for_each_position_of_a_kernel_with_positions_in_its_lanes():
    layer = Layer(2, (20, 24), (3, 3), (3, 5), channels_first=True)
    args = whole_numbers(*(like.shape for like in layer.shapes()[:2]))
    for shape in [(24,), (20, 1), (5, 1, 1)]:
        operand = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        passes = 'conv-select-form{form="along the outputs"},conv-fuse-elementwise'
        assert_values_kept(lambda x, kernel, by: layer.forward(x, kernel) * by, *args, operand, passes=passes)


def wrapped(x):
    """Pad both spatial axes periodically."""
    return jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "wrap")


def shifted(y, value, *widths):
    """Add up two pads of the rows with `value`. Each of `widths` is the low, high and interior padding of one."""
    first, second = (lax.pad(y, np.float32(value), [(0, 0, 0), each, (0, 0, 0), (0, 0, 0)]) for each in widths)
    return first + second


OPS_BEFORE_A_CONVOLUTION = {
    "a pad with ones": lambda x: shifted(wrapped(x), 1, (1, 0, 0), (0, 1, 0)),
    "a pad with holes": lambda x: shifted(wrapped(x), 0, (0, 0, 1), (17, 0, 0)),
    "a slice with a stride": lambda x: wrapped(lax.slice(x, (0,) * 4, x.shape, (1, 2, 1, 1))),
    "elements that have no source": lambda x: lax.pad(
        wrapped(x), np.float32(0), [(0, 0, 0), (1, 1, 0), *[(0, 0, 0)] * 2]
    ),
    "a tensor added to itself": lambda x: (y := wrapped(x)) + y,
    "shifts along two axes": lambda x: (y := wrapped(x))[:, 1:, :-1] + y[:, :-1, 1:],
    "two sources": lambda x: wrapped(jnp.concatenate([x, -x], 1)),
    "a source inside a call": lambda x: jax.jit(lambda x: wrapped(-x))(x),
}


@pytest.mark.parametrize("name", OPS_BEFORE_A_CONVOLUTION)
def test_what_comes_before_a_convolution(name):
    assert_values_kept(
        lambda x, kernel: conv(OPS_BEFORE_A_CONVOLUTION[name](x), kernel, "VALID"), X, KERNEL, passes=PASSES
    )


@pytest.mark.parametrize(
    "change",
    [
        ("applies stablehlo.add", "applies stablehlo.maximum"),
        ("dense<0.000000e+00> : tensor<f32>", "dense<1.000000e+00> : tensor<f32>"),
    ],
    ids=["a maximum", "from 1"],
)
def test_what_is_almost_the_gradient_of_a_pad_with_the_edge(change):
    def fn(x, kernel):
        return jax.grad(
            lambda x: jnp.square(conv(jnp.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)], "edge"), kernel, "VALID")).sum()
        )(x)

    assert sum("moves each" in message for message in assert_values_kept(fn, X, KERNEL, passes=PASSES)) == 2
    assert_values_kept(fn, X, KERNEL, edit=lambda text: text.replace(*change), passes=PASSES)


def test_each_value_of_a_deep_padded_network_is_read_once(monkeypatch):
    def loss(kernels, x):
        for kernel in kernels:
            x += jnp.tanh(conv(wrapped(x), kernel, "VALID"))
        return x.sum()

    counts, operands = [], data_movement.MovementReader._operands
    monkeypatch.setattr(data_movement.MovementReader, "_operands", lambda *args: counts.append(1) or operands(*args))
    totals = []
    for depth in (5, 50):
        counts.clear()
        assert "Repad" in lower(jax.grad(loss), [KERNEL] * depth, X, kernels=True, passes=PASSES).as_text()
        totals.append(len(counts))
    assert totals[1] < 13 * totals[0]


def exempt(fn, *args):
    """Call a function whose ops the user has asked to be left alone."""
    with hlopass.leave_alone():
        return fn(*args)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: lax.dot_general(x, w.reshape(64, 2, 32), (((1,), (0,)), ((), ()))),
        lambda x, w: lax.dot_general(x, x.reshape(-1, 2, 32), (((0,), (0,)), ((), ()))),
        lambda x, w: lax.dot_general(x, x, (((1,), (1,)), ((0,), (0,)))),
        lambda x, w: lax.dot_general(x.reshape(64, 64, 64), w, (((2,), (1,)), ((0,), (0,)))),
        lambda x, w: lax.dot_general(x.reshape(64, 64, 64), w, (((1,), (0,)), ((), ()))),
        lambda x, w: lax.reduce(x * x, 0.0, lax.max, (0,)),
        lambda x, w: exempt(lambda terms: terms.sum(0), x * x),
        lambda x, w: lax.reduce((x * x, x), (0.0, 0.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,)),
        lambda x, w: (jnp.broadcast_to(w[0], x.shape) * 2).sum(0),
        lambda x, w: exempt(lax.reduce_sum, x.astype(jnp.bfloat16), (0,)),
        lambda x, w: lax.reduce_prod(jnp.sign(x + 3).astype(jnp.bfloat16), (0,)),
    ],
)
def test_products_and_sums_that_stay(fn):
    assert not assert_values_kept(fn, *whole_numbers((4096, 64), (64, 64)))


@pytest.mark.parametrize(("visibility", "is_known"), [("private", True), ("public", False)])
def test_others_may_call_a_public_function_with_other_constants(visibility, is_known):
    text = f"""
      func.func {visibility} @callee(%x: tensor<f32>) -> tensor<f32> {{ return %x : tensor<f32> }}
      func.func @main() -> tensor<f32> {{
        %two = stablehlo.constant dense<2.0> : tensor<f32>
        %y = call @callee(%two) : (tensor<f32>) -> tensor<f32>
        return %y : tensor<f32>
      }}"""
    module = hlopass.optimize(text, platform="cpu", passes="")
    assert (constant_of(module.body.operations[0].arguments[0]) == 2) == is_known


@pytest.mark.parametrize(("start", "reducer", "is_kept"), [(0, "add", True), (1, "add", False), (0, "maximum", False)])
def test_only_a_sum_of_one_element_from_zero_is_that_element(start, reducer, is_kept):
    """XLA happens to drop the initial value there, so no comparison of values shows this."""
    text = f"""func.func @main(%x: tensor<3x1xf32>) -> tensor<3xf32> {{
      %start = stablehlo.constant dense<{start}.0> : tensor<f32>
      %y = stablehlo.reduce(%x init: %start) applies stablehlo.{reducer} across dimensions = [1]
        : (tensor<3x1xf32>, tensor<f32>) -> tensor<3xf32>
      return %y : tensor<3xf32>
    }}"""
    (op,) = find_ops(module := hlopass.optimize(text, platform="cpu", passes=""), stablehlo.ReduceOp)
    assert only_changes_unit_axes(op, Constants(CallGraph(module))) == is_kept
