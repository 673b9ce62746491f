"""What the profitability check refuses, and why. Nothing here is timed: `benchmarks.cpu.ordinary` does that."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_checks import lower
from jax import lax
from jax.extend.mlir.dialects import stablehlo

import hlopass
from benchmarks.programs.layer import Layer
from hlopass.dialect_utils import find_ops
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.passes.lib.cpu.storage import Storage

native = functools.partial(lower, kernels=True)


def like(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def messages(fn, *args, **options):
    return [(row.rewritten, row.message) for row in hlopass.explain(fn, *args, **options).rows]


def is_unchanged(fn, *args, **options):
    return native(fn, *args, **options).as_text() == jax.jit(fn).lower(*args).as_text()


def temporaries(lowered):
    return lowered.compile().memory_analysis().temp_size_in_bytes


def pool(x, taps=2):
    window = (1, taps, taps, 1)
    return lax.reduce_window(x, np.array(-np.inf, x.dtype), lax.max, window, window, "VALID")


def pairs(x, y):
    return jnp.exp(-jnp.square(x[:, None] - y))


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda x, y, w: (w[:, None] * pairs(x, y)).sum(0), [like(100_000)] * 3),
        (lambda x, y: (y * pairs(x, y)).sum(0), [like(1_000_000), like(8)]),
        (lambda x, y: (y * jax.jit(pairs)(x, y)).sum(0), [like(1_000_000), like(8)]),
        (lambda x, y: pool(pairs(x, y)[None, ..., None], 4), [like(4000)] * 2),
        (lambda x, w: (x @ w).sum(1), [like(131072, 16), like(16, 128)]),
        (lambda x, w: jax.nn.relu(x @ w).max(1), [like(32, 4096, 16), like(16, 128)]),
        (lambda x, w: lax.conv(x, w, (1,), "VALID").sum(1), [like(4, 3, 65536), like(64, 3, 1)]),
    ],
)
def test_a_large_tensor_that_xla_only_computes_is_never_stored(fn, args):
    assert is_unchanged(fn, *args)


def test_the_remark_names_the_tensor_that_would_be_stored():
    ((_, message),) = messages(lambda x, y: (y * pairs(x, y)).sum(0), like(1_000_000), like(8))
    assert message == "XLA would have to store a tensor of 32000000 bytes that it now only computes"


def test_lost_fusion_counts_only_for_a_tensor_that_is_not_stored_anyway():
    def fn(x, y, keeps):
        terms = jnp.tanh(x)
        return (terms * y).sum(0), terms if keeps else None

    args = like(20_000, 96), like(20_000, 96)
    ((rewritten, message),) = messages(functools.partial(fn, keeps=False), *args)
    assert not rewritten and "XLA fuses it with the ops around it" in message
    assert messages(functools.partial(fn, keeps=True), *args)[0][0]


@pytest.mark.parametrize(
    ("size", "body"),
    [
        (4, lambda x, m: jnp.cumsum(x)),
        (40, lambda x, m: jnp.cumprod(x)),
        (16, lambda x, m: lax.reduce_window(x, 0.0, lax.add, (3,), (1,), "SAME")),
        (8, lambda x, m: (m * x).sum(0)),
        (8, lambda x, m: (jnp.tile(m, (7, 1)) * x).sum(0)),
    ],
)
def test_no_number_of_trips_pays_for_a_call_that_costs_more_than_the_op(size, body):
    assert is_unchanged(lambda x, m: lax.fori_loop(0, 10**8, lambda _, x: body(x, m), x), like(size), like(64, size))


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: jnp.cumsum(x, 1), like(1 << 20, 2)),
        (lambda x: jnp.cumsum(x, 0), like(3, 1 << 20)),
        (lambda x: lax.reduce_sum(x, (1,)), like(1 << 20, 2, dtype="bfloat16")),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 3), (1, 1), "SAME"), like(1 << 18, 6)),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 3), (1, 1), "VALID"), like(64, 1 << 14)),
    ],
)
def test_what_xla_does_as_fast_stays(fn, x):
    assert is_unchanged(fn, x)


@pytest.mark.parametrize("batch", [16, 32, 256])
def test_a_pool_keeps_the_arithmetic_on_both_sides_of_it(batch):
    def fn(x):
        return lax.reduce_window(2 * x + 1, -jnp.inf, lax.max, (1, 2, 1), (1, 2, 1), "VALID") * 0.5

    assert is_unchanged(fn, like(batch, 2048, 128))


def classifier(x, kernels, keeps=False, padding="VALID"):
    activations = []
    for kernel in kernels:
        x = lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))
        activations.append(x)
        x = pool(jax.nn.relu(x + 1))
    return x, activations if keeps else None


@pytest.mark.parametrize(
    ("batch", "side", "features"), [(2048, 28, (1, 32, 64)), (300, 40, (3, 24)), (4, 512, (3, 32, 64))]
)
def test_convolutions_and_pools_that_xla_runs_as_one_fusion_stay_so(batch, side, features):
    args = like(batch, side, side, features[0]), [like(3, 3, *pair) for pair in itertools.pairwise(features)]
    assert is_unchanged(classifier, *args) and temporaries(jax.jit(classifier).lower(*args)) < 1 << 20
    # Results that are stored anyway break no fusion.
    assert messages(functools.partial(classifier, keeps=True), *args)[0][0]


@pytest.mark.parametrize("batch", [16, 128])
def test_a_small_last_layer_does_not_break_the_fusion_of_the_layers_before_it(batch):
    kernels = [like(3, 3, *pair) for pair in itertools.pairwise((3, 32, 64, 64))]
    args = like(batch, 32, 32, 3), kernels
    assert is_unchanged(functools.partial(classifier, padding="SAME"), *args)
    # Beside a far larger tensor, the layer's buffers do not matter.
    assert not is_unchanged(lambda large, *args: (large, classifier(*args, padding="SAME")), like(1 << 22), *args)


def test_the_model_follows_a_library_fusion_through_layers_and_pools():
    def network(x, first, second, third):
        numbers = "NHWC", "HWIO", "NHWC"
        layer = functools.partial(lax.conv_general_dilated, window_strides=(1, 1), padding="SAME")
        x = pool(jax.nn.relu(layer(x, first, dimension_numbers=numbers)))
        x = jax.nn.relu(layer(x, second, dimension_numbers=numbers))
        return pool(layer(x, third, dimension_numbers=numbers))

    module = jax.jit(network).lower(like(2, 16, 16, 32), *[like(3, 3, 32, 32)] * 3).compiler_ir()
    storage = Storage(module, CallGraph(module))
    layers = find_ops(module, stablehlo.ConvolutionOp)
    assert all(storage.is_fused_into_reduction(op.result) for op in layers)
    assert [storage.feeds_fused_convolution(op.result) for op in layers] == [False, True, False]
    assert [len(storage.fused_convolutions_before(op.lhs)) for op in layers] == [0, 1, 2]


def test_a_bfloat16_pool_is_not_converted_around_its_kernel():
    lowered = native(pool, x := like(32, 64, 64, 3, dtype="bfloat16"))
    assert "hlopass.kernel" in lowered.as_text() and temporaries(lowered) <= temporaries(jax.jit(pool).lower(x)) + 1024


def test_a_kernel_that_saves_little_of_a_program_is_not_compiled():
    def fn(x, w, products):
        for _ in range(products):
            w = w @ w
        return jnp.cumsum(x, 0), w

    args = like(1000, 100), like(1000, 1000)
    assert messages(functools.partial(fn, products=0), *args) == [(True, "generated kernel for a running total")]
    ((rewritten, message),) = messages(functools.partial(fn, products=9), *args)
    assert not rewritten and "too little of the program's time" in message


def test_kernels_that_together_save_much_are_all_compiled():
    sizes = range(1000, 1030)
    found = messages(lambda *xs: [jnp.cumsum(x, 0) for x in xs], *(like(size, 100) for size in sizes))
    assert [rewritten for rewritten, _ in found] == [True] * len(sizes)


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (11, 11), (1, 1), "SAME"), like(512, 512)),
        (lambda x: jax.vjp(pool, x)[1](x[:, ::2, ::2])[0], like(8, 64, 64, 32)),
        (lambda x: lax.reduce_sum(jnp.where(x > 0, x, 1), (1, 2)), like(999, 16, 16, dtype="bfloat16")),
        (Layer(4, (40, 40), (7, 7), (18, 18), groups=18, dtype="bfloat16").forward, None),
    ],
)
def test_the_memory_limit_binds_every_pass(fn, x, kernels):
    args = [x] if x else fn.__self__.shapes()[:2]
    assert messages(fn, *args, kernels=kernels)[-1][0]
    rewritten, message = messages(fn, *args, kernels=kernels, memory_limit=1)[-1]
    assert not rewritten and "memory limit" in message


def test_a_program_that_gets_no_kernel_never_loads_llvm(command):
    script = """
import sys, jax, jax.numpy as jnp, hlopass
hlopass.enable(strict=True)
jax.jit(lambda x, w: (jnp.cumsum(x, 1), (x * x).sum(0), w @ w)).lower(jnp.ones((3000, 40)), jnp.ones((2000, 2000)))
print("llvmlite" in sys.modules)
"""
    assert command("python", "-c", script).text == "False\n"


@pytest.mark.parametrize(("side", "features"), [(16, 256), (8, 512)])
def test_large_weights_are_not_read_again_for_each_few_outputs(side, features, monkeypatch):
    monkeypatch.setenv("HLOPASS_VECTOR_BITS", "256")
    layer = Layer(8, (side, side), (3, 3), (features, features))
    assert messages(layer.forward, *layer.shapes()[:2]) == [(True, "generated kernel, implicit GEMM")]
