"""Checks that the forms of `window-select-form` give the values of stock XLA, on one device and sharded.

Windows are drawn over all of their attributes, and the data has ties, NaNs and infinities.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from conv_checks import execute, lower, rewrites
from guarded import DTYPES, GuardedRunner
from jax import lax
from jax.extend.mlir.dialects import stablehlo
from sharded_draws import partitioner  # noqa: F401

import hlopass
from hlopass.dialect_utils import find_ops
from hlopass.dialect_utils.conv.convolution import Window
from hlopass.passes.lib.cpu.machine import VECTOR_BITS_VARIABLE
from hlopass.passes.lib.cpu.runtime.description import Call
from hlopass.passes.lib.manager.options import Options
from hlopass.passes.lib.manager.run import CompileContext, Run
from hlopass.passes.lib.manager.runner import Pipeline

# Each reducer, with its identity.
REDUCERS = {lax.add: 0.0, lax.max: -np.inf, lax.min: np.inf}
pytestmark = pytest.mark.usefixtures("every_rewrite_pays", "quick_compiles")


@pytest.fixture(params=[None, 128, 256, 512], ids=lambda bits: f"{bits} bits" if bits else "portable")
def kernels(request, monkeypatch):
    """Run the test without generated kernels, and with them at each vector width. Return whether they are on."""
    monkeypatch.setenv(VECTOR_BITS_VARIABLE, str(request.param or ""))
    return bool(request.param)


def draw_values(rng, shape, dtype=np.float32, specials=(np.nan, np.inf, -np.inf)):
    """Draw an array of few distinct integers, so that there are ties, with a random share of each of the `specials`."""
    x = rng.integers(-2, 3, shape).astype(dtype)
    for special in specials:
        x[rng.random(shape) < rng.choice([0, 0.002, 0.2])] = special
    return x


def draw_windows(rng, *, dilated):
    """Draw the windows of a pooling, with some dimensions that have none. Unless `dilated`, they are small and not
    dilated.
    """
    windows = [reference.draw_window(rng, 12, differentiable=True) for _ in range(rng.integers(1, 4))]
    if rng.random() < 0.35:
        windows[-1] = Window(
            int(rng.integers(70, 300)), int(rng.choice([2, 3, 9, 37, 64])), int(rng.choice([1, 1, 2, 3])), 5, 6
        )
    windows = [dataclasses.replace(w, low=max(w.low, 0), high=max(w.high, 0)) for w in windows]
    if not dilated:
        windows = [Window(w.size + 2, min(w.taps, 3), w.stride, min(w.low, 2), min(w.high, 2)) for w in windows]
    for _ in range(rng.integers(3)):
        windows.insert(rng.choice([0, len(windows), len(windows)]), Window(int(rng.choice([1, 3, 5, 16, 70])), 1))
    return windows if np.prod([w.size for w in windows]) < 300_000 else draw_windows(rng, dilated=dilated)


def pool(reducer, windows, x):
    """Trace a `reduce_window` of `x` with these windows."""
    columns = ([getattr(w, name) for w in windows] for name in ("taps", "stride", "input_dilation", "kernel_dilation"))
    taps, strides, *dilations = columns
    padding = [(w.low, w.high) for w in windows]
    return lax.reduce_window(x, np.array(REDUCERS[reducer], x.dtype), reducer, taps, strides, padding, *dilations)


def same_as_stock(fn, *args, kernels):
    """Assert that `fn` gives exactly the values of stock JAX, and return whether it was rewritten.

    Each generated kernel also runs with unreadable pages around its buffers, to catch an access out of bounds.
    """
    lowered = lower(fn, *args, kernels=kernels)
    np.testing.assert_array_equal(lowered.compile()(*args), jax.jit(fn)(*args), str(fn))
    for op in find_ops(lowered.compiler_ir(), stablehlo.CustomCallOp):
        call = Call.read(op.backend_config["kernel"].value_bytes)
        GuardedRunner.for_call(call)(*(np.ones(buffer.shape, DTYPES[buffer.dtype]) for buffer in call.operands))
    return lowered.as_text() != jax.jit(fn).lower(*args).as_text()


@pytest.mark.slow
def test_pools_and_sliding_windows(kernels, request):
    rng = np.random.default_rng(list(request.node.name.encode()))
    rewritten = 0
    for index in range(24):
        windows = draw_windows(rng, dilated=True)
        reducer = list(REDUCERS)[index % 3]
        x = draw_values(rng, [w.size for w in windows], np.float64 if index % 8 == 7 else np.float32)
        with jax.enable_x64(x.dtype == np.float64):
            rewritten += same_as_stock(functools.partial(pool, reducer, windows), x, kernels=kernels)
    assert rewritten >= (12 if kernels else 3)


@pytest.mark.slow
def test_gradients_of_pools(kernels, request):
    def gradient(reducer, windows, x, dy):
        return jax.vjp(functools.partial(pool, reducer, windows), x)[1](dy)[0]

    rng = np.random.default_rng(list(request.node.name.encode()))
    rewritten = 0
    for index in range(15):
        windows = draw_windows(rng, dilated=False)
        reducer = list(REDUCERS)[index % 3]
        x = draw_values(rng, [w.size for w in windows])
        dy = draw_values(rng, [w.output for w in windows], specials=[np.nan])
        rewritten += same_as_stock(functools.partial(gradient, reducer, windows), x, dy, kernels=kernels)
    assert rewritten >= (6 if kernels else 4)


@pytest.mark.parametrize("is_native", [True, False])
def test_a_scatter_with_a_padding_attribute_stays(is_native):
    x, dy = (draw_values(np.random.default_rng(0), shape, specials=[-np.inf] * 9) for shape in [(9, 8, 20), (5, 4, 20)])
    dy = np.nan_to_num(dy, neginf=7)
    text = """func.func @main(%x: tensor<9x8x20xf32>, %dy: tensor<5x4x20xf32>) -> tensor<9x8x20xf32> {
      %zero = stablehlo.constant dense<0.0> : tensor<f32>
      %y = "stablehlo.select_and_scatter"(%x, %dy, %zero) <{window_dimensions = array<i64: 2, 2, 1>,
          window_strides = array<i64: 2, 2, 1>, padding = dense<[[1, 0], [1, 0], [0, 0]]> : tensor<3x2xi64>}> ({
        ^bb0(%a: tensor<f32>, %b: tensor<f32>):
          %c = stablehlo.compare GE, %a, %b : (tensor<f32>, tensor<f32>) -> tensor<i1>
          stablehlo.return %c : tensor<i1>
      }, {
        ^bb0(%a: tensor<f32>, %b: tensor<f32>):
          %c = stablehlo.add %a, %b : tensor<f32>
          stablehlo.return %c : tensor<f32>
      }) : (tensor<9x8x20xf32>, tensor<5x4x20xf32>, tensor<f32>) -> tensor<9x8x20xf32>
      return %y : tensor<9x8x20xf32>
    }"""
    module = hlopass.optimize(text, platform="cpu", passes="")
    Pipeline.from_options(Options()).run(module, Run("cpu", _context=CompileContext(is_native)))
    assert "select_and_scatter" in str(module)
    np.testing.assert_array_equal(execute(module, x, dy), execute(text, x, dy))


@pytest.mark.slow
@pytest.mark.parametrize("running", [lax.cumsum, lax.cumprod, lax.cummax, lax.cummin])
@pytest.mark.parametrize("kernels", [128, 512], indirect=True)
def test_running_totals(running, kernels):
    rng = np.random.default_rng(len(running.__name__))
    for shape, axis in [((3, 75), 1), ((7,), 0), ((2, 19, 531), 1), ((40, 3), 0)]:
        x = draw_values(rng, shape)
        x = np.where(abs(x) == 2, x / 2, x) if running is lax.cumprod else x
        for reverse in (False, True):
            assert same_as_stock(functools.partial(running, axis=axis, reverse=reverse), x, kernels=kernels)


def test_a_long_running_sum_is_as_accurate_as_stocks():
    for shape in [(1_000_000,), (250_000, 4)]:
        x = np.random.default_rng(0).random(shape, np.float32)
        ours, stock = lower(lax.cumsum, x, kernels=True).compile()(x), jax.jit(lax.cumsum)(x)
        ours_error, stock_error = (
            np.linalg.norm(y - np.cumsum(x, 0, np.float64)) for y in jax.device_get([ours, stock])
        )
        assert ours_error <= 4 * stock_error


def test_a_running_sum_that_is_written_as_a_pad_and_a_window(kernels):
    def fn(x):
        return lax.reduce_window(lax.pad(x, 0.0, [(0, 0, 0), (299, 0, 0)]), 0.0, lax.add, (1, 300), (1, 1), "VALID")

    x = draw_values(np.random.default_rng(0), (3, 300), specials=())
    assert same_as_stock(fn, x, kernels=kernels) and rewrites(fn, x) == ["a running total"]


def test_a_huge_value_spoils_no_window_that_does_not_hold_it(kernels):
    x = np.ones((2, 1000), np.float32)
    x[0, 300] = 1e30
    fn = functools.partial(pool, lax.add, [Window(2, 1), Window(1000, 125)])
    y = lower(fn, x, kernels=kernels).compile()(x)
    assert rewrites(fn, x) and (y == 125).sum() == y.size - 125


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_the_divisor_of_a_mean(dtype):
    def fn(x):
        windows = [Window(3, 1), Window(9, 4, 2, 1, 2), Window(8, 3, 1, 2, 1, 2, 3), Window(6, 2, 2)]
        return x * pool(lax.add, windows, jnp.ones((3, 9, 8, 6), dtype))

    assert same_as_stock(fn, np.ones((), dtype), kernels=False)
    assert rewrites(fn, np.ones((), dtype)) == ["a product of counts"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_floats_are_added_in_float32(dtype, kernels):
    x = np.ones((5000, 3), dtype)
    bias = lower(lambda x: jax.vjp(lambda b: x + b, x[0])[1](x)[0], x, kernels=kernels).compile()(x)
    window = lower(functools.partial(pool, lax.add, [Window(5000, 4096), Window(3, 1)]), x, kernels=kernels).compile()(
        x
    )
    assert (bias == np.array(5000, dtype)).all() and (window == 4096).all()


def run_sharded(fn, spec, x, **options):
    """Run `fn` with its argument and result sharded by `spec`, and compare it with an unsharded run.

    Return the text of the StableHLO module, and that of the compiled HLO.
    """
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b")), spec)
    with hlopass.enable(strict=True, **options):
        lowered = jax.jit(fn, in_shardings=sharding, out_shardings=sharding).lower(x)
    np.testing.assert_array_equal(lowered.compile()(x), jax.jit(fn)(x))
    return lowered.as_text(), lowered.compile().as_text()


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize(
    ("running", "reverse", "dtype"),
    [(lax.cumsum, False, "float32"), (lax.cummax, True, "float32"), (lax.cummin, False, "int32")],
)
def test_a_running_total_along_a_sharded_axis_gathers_nothing(running, reverse, dtype, kernels):
    x = draw_values(np.random.default_rng(1), (6, 64, 5), dtype, specials=[np.nan] if dtype == "float32" else [])
    _, text = run_sharded(functools.partial(running, axis=1, reverse=reverse), jax.P("a", "b"), x, kernels=kernels)
    assert "all-gather" not in text and "all-reduce" in text


@pytest.mark.parametrize(("spec", "is_batch"), [(jax.P(("a", "b")), True), (jax.P("a", "b"), False)])
def test_a_sharded_pool_gathers_nothing(spec, is_batch, partitioner):  # noqa: F811
    windows = [Window(8, 1), Window(16, 2, 2), Window(10, 3, 2, 0, 1), Window(6, 1)]
    x = draw_values(np.random.default_rng(2), (8, 16, 10, 6), specials=())
    module, text = run_sharded(jax.grad(lambda x: jnp.square(pool(lax.max, windows, x)).sum()), spec, x)
    assert "all-gather" not in text and ("select_and_scatter" not in module) == (is_batch or partitioner == "shardy")
