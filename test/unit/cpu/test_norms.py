"""Checks `norm-generate-kernel`.

Random graphs of elementwise ops and sums, on small integers, must give exactly the values that they give without this
pass. Real norms are compared with float64, and must take few passes over memory.
"""

import functools
import os
import tracemalloc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_checks import lower, whole_numbers
from guarded import GuardedRunner

import hlopass
from benchmarks.programs.layer import Layer
from hlopass.passes.lib.cpu.elementwise import IDENTITY
from hlopass.passes.lib.cpu.fusion.broadcasts import pattern_of
from hlopass.passes.lib.cpu.fusion.loop_shapes import best_loop_shape
from hlopass.passes.lib.cpu.kernels.loop_fusion import COLUMN_SUMS, FULL_SIZE, ROW_SUMS, LoopFusionKernel
from hlopass.passes.lib.cpu.machine import host
from hlopass.passes.lib.cpu.reuse import reuse_operands
from hlopass.passes.lib.cpu.runtime.description import calls_of

pytestmark = pytest.mark.usefixtures("every_rewrite_pays")
DRAWS = int(os.environ.get("HLOPASS_DRAWS", 16))
SELECT_FORM = 'conv-select-form{form="generated"}'
FUSE_LOOPS = "norm-generate-kernel,kernel-prepare-calls"
PASSES = f"{SELECT_FORM},{FUSE_LOOPS}"
# XLA may otherwise skip a rounding to bfloat16.
AS_WRITTEN = {"xla_allow_excess_precision": False}
LAYER = Layer(2, (6, 10), (1, 1), (4, 24))


def checked_lowering(fn, *args):
    """Lower `fn` with generated kernels, and assert that fusing its loops changes no value. Return the lowering."""
    before, lowered = (lower(fn, *args, kernels=True, passes=passes) for passes in (SELECT_FORM, PASSES))
    results, expected = (jax.tree.leaves(each.compile(AS_WRITTEN)(*args)) for each in (lowered, before))
    for ours, stock in zip(results, expected, strict=True):
        assert ours.dtype == stock.dtype
        np.testing.assert_array_equal(np.float64(ours), np.float64(stock))
    return lowered


def checked_loop_fusions(fn, *args):
    """Assert that the pass changes no value of `fn`, and return the loop fusions that it makes."""
    return [kernel for _, kernel in calls_of(checked_lowering(fn, *args).compiler_ir(), LoopFusionKernel)]


def drawn_graph(rng, y, other):
    """Apply random ops to two tensors of one shape. Return all sums on the way, the last value, and another value.

    The values stay small integers, or are clipped before they are added up, so any order of summation is exact.
    """
    values = [y, other]
    results = []

    def pick():
        """Draw an earlier value, most often a recent one."""
        return values[-1 - min(int(rng.geometric(0.45)) - 1, len(values) - 1)]

    def summed(value):
        """Sum over random axes, with the features split into two groups, and broadcast the sums back."""
        parts = jnp.clip(value, -2, 2).astype(jnp.promote_types(y.dtype, "f")).reshape(*y.shape[:-1], 2, -1)
        choices = [(0, 1, 2), (1, 2), (1, 2, 4), (3, 4), (0, 2, 3, 4), (2, 3, 4), (0, 1, 2, 3, 4), (1,), (0, 3)]
        total = parts.sum(choices[rng.integers(len(choices))], keepdims=True)
        results.append(total)
        return jnp.broadcast_to(total % 5 - 2, parts.shape).reshape(y.shape).astype(y.dtype)

    def sum_in_two_steps(a, b):
        results.append(jnp.clip(b, -1, 1).astype("f").sum(0).reshape(len(b[0]), 2, -1).sum(2))
        return a

    steps = [
        lambda a, b: a + b,
        lambda a, b: jnp.clip(a, -3, 3) * jnp.clip(b, -2, 2),
        lambda a, b: jax.nn.relu(a) - jnp.abs(b),
        lambda a, b: jnp.where((a > b) | (a == 1), a, -b),
        lambda a, b: jnp.minimum(a, b[0, 0, 0, 0]),
        lambda a, b: a - summed(b),
        lambda a, b: summed(a) * summed(a * b) + b,
        lambda a, b: (a.astype("bfloat16") * 3 + b.astype("bfloat16")).astype(a.dtype),
        lambda a, b: jnp.flip(a, 1) + b,
        lambda a, b: jnp.where(jnp.roll(a > 0, 1, 2), a, b),
        lambda a, b: a + (b < a),
        # As under `vmap`, a broadcast and a sum each take two steps.
        lambda a, b: a + jnp.broadcast_to(jnp.broadcast_to(b[0, :, :1, :1], a.shape[1:])[None], a.shape),
        sum_in_two_steps,
    ]
    for _ in range(rng.integers(5, 16)):
        values.append(steps[rng.integers(len(steps))](pick(), pick()))
    return results, values[-1], pick()


@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bfloat16", "float64"))]
)
@pytest.mark.usefixtures("quick_compiles")
def test_drawn_graphs_keep_their_values(dtype):
    found = []
    for seed in range(DRAWS // (1 if dtype == "float32" else 2)):
        rng = np.random.default_rng([seed, len(dtype)])
        size, features = (int(rng.choice([3, 20])), int(rng.choice([5, 16]))), int(rng.choice([10, 32, 44]))
        layer = Layer(2, size, (1, 1), (3, features), dtype=dtype)
        with jax.enable_x64(dtype == "float64"):
            x, kernel, other = whole_numbers(*(like.shape for like in layer.shapes()), dtype=dtype, seed=seed)
            other.flat[-1] = np.nan if seed % 4 == 0 else 1

            def fn(x, kernel, other, seed=seed, layer=layer):
                return drawn_graph(np.random.default_rng(seed), layer.forward(x, kernel), other)

            found += checked_loop_fusions(fn, x, kernel, other)
    assert {kind for kernel in found for kind in kernel.results} == {FULL_SIZE, COLUMN_SUMS, ROW_SUMS}
    assert max(len(kernel.results) for kernel in found) >= 3


class NormBetweenLayers(nn.Module):
    """Two convolutions with a norm and an activation between them."""

    norm: nn.Module
    activation: object

    @nn.compact
    def __call__(self, x):
        return nn.Conv(8, (1, 1))(self.activation(self.norm(nn.Conv(32, (3, 3))(x))))


@pytest.mark.parametrize(
    ("norm", "activation", "passes"),
    [
        (nn.GroupNorm(8), nn.silu, 4),
        (nn.BatchNorm(use_running_average=False), nn.relu, 4),
        (nn.InstanceNorm(), nn.tanh, 4),
        pytest.param(nn.LayerNorm(), lambda x: nn.gelu(x, approximate=False), 4, marks=pytest.mark.slow),
        pytest.param(nn.GroupNorm(4, use_fast_variance=False), nn.gelu, 6, marks=pytest.mark.slow),
        pytest.param(nn.RMSNorm(), nn.sigmoid, 4, marks=pytest.mark.slow),
    ],
)
def test_a_norm_and_its_gradient_take_few_passes_and_are_as_accurate_as_stock(norm, activation, passes):
    rng = np.random.default_rng(0)
    model = NormBetweenLayers(norm, activation)
    x, dy = (rng.standard_normal((3, 24, 20, features), np.float32) for features in (4, 8))
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda like: rng.standard_normal(like.shape, np.float32), shapes)

    def step(variables, x, dy):
        y, back = jax.vjp(lambda variables, x: model.apply(variables, x, mutable="batch_stats")[0], variables, x)
        return y, back(dy)

    def flat(results):
        """Join all results into one vector, scaled so that each counts the same in its norm."""
        return np.concatenate([np.ravel(leaf) / leaf.size**0.5 for leaf in jax.tree.leaves(results)])

    with jax.enable_x64():
        exact = flat(jax.jit(step)(*jax.tree.map(np.float64, (variables, x, dy))))
    lowered = lower(step, variables, x, dy, kernels=True, passes=PASSES)
    ours, stock = (np.linalg.norm(flat(run(variables, x, dy)) - exact) for run in (lowered.compile(), jax.jit(step)))
    assert ours < 4 * stock
    activation_size = 3 * 24 * 20 * 32
    loop_fusions = calls_of(lowered.compiler_ir(), LoopFusionKernel)
    assert 0 < sum(activation_size in kernel.elements for _, kernel in loop_fusions) <= passes
    assert "output_operand_aliases" in lowered.as_text()


def test_long_sums_are_accurate():
    x = np.random.default_rng(0).random((256, 8192), np.float32)
    for kind, axis in ((COLUMN_SUMS, 0), (ROW_SUMS, 1)):
        found = GuardedRunner(LoopFusionKernel("f32", host().bits, 1, 256, 8192, 256, (FULL_SIZE,), IDENTITY, (kind,)))(
            x
        )
        np.testing.assert_allclose(found, x.sum(axis, np.float64), rtol=4e-7)


@pytest.mark.parametrize("skip", [[], ["norm-generate-kernel"]], ids=["a norm's kernel", "column sums"])
def test_many_partial_sums_of_one_sign_are_as_accurate_as_stocks_whole_sum(skip, every_rewrite_pays):
    def sums(x, weights, scale):
        y = Layer(32, (32, 32), (1, 1), (16, 24)).forward(x, weights)
        return y, (y * y * scale).sum((0, 1, 2))

    # Integers keep the terms exact, so that only their sum rounds.
    rng = np.random.default_rng(0)
    shapes = (32, 32, 32, 16), (1, 1, 16, 24), (32, 32, 32, 24)
    args = [np.float32(rng.integers(1, 6, shape)) for shape in shapes]
    with hlopass.enable(strict=True, skip=skip):
        y, found = jax.jit(sums)(*args)
    exact = (np.float64(y) ** 2 * args[2]).sum((0, 1, 2))
    # Rounding the exact sum just once gives 0.29.
    assert np.std((np.float64(found) - exact) / np.spacing(np.float32(exact))) < 0.45


def exempt(y):
    """Apply ops that the user has asked to be left alone."""
    with hlopass.leave_alone():
        return jnp.tanh(y) * y


def twice_broadcast(y, b):
    """Compute the same functions of one bias, and of constants alone, at two sizes. They must not be merged."""
    wide = Layer(4, (6, 10), (1, 1), (24, 24)).forward(jnp.concatenate([y, y]), jnp.ones((1, 1, 24, 24)))
    parts = [(z, jnp.square(jnp.broadcast_to(b, z.shape)), jnp.square(jnp.full(z.shape, 3.0))) for z in (y, wide)]
    return [(jnp.flip(first), jnp.flip(second), (z * first * second).sum(0)) for z, first, second in parts]


@pytest.mark.parametrize(
    "after",
    [
        twice_broadcast,
        lambda y, b: jax.lax.reduce(y * y, 1.0, jax.lax.add, (0, 1, 2)),
        lambda y, b: jax.lax.reduce(-(y * y), 0.0, jax.lax.min, (0, 1, 2)),
        lambda y, b: jax.lax.clamp(-(bound := b.reshape(1, 24)[:, :1].reshape(()) * 2) - 5, y * y, bound + 9).sum(0),
        lambda y, b: (y * y).sum(0).reshape(6, 15, 16).sum((0, 1)),
        lambda y, b: (y * y).sum((0, 2)).reshape(9, 16).sum(0),
        lambda y, b: ((part := (y * y).sum((0, 1))), part.sum(0), jnp.sin(part).max(0).round()),
        lambda y, b: y * y + jnp.broadcast_to(jnp.broadcast_to(b[:16], (9, 16)).reshape(6, 1, 24), y.shape),
        lambda y, b: (y * y > 1, jnp.where(y * y > 1, y, b)),
        lambda y, b: jax.lax.bitcast_convert_type(y * y, "int32") & -4096,
        lambda y, b: (y * 2).astype("int32") + 1,
        lambda y, b: jax.lax.clamp(b[:1].reshape(()) - 3, y * y, b[1:2].reshape(()) + 4).sum((1, 2)),
        lambda y, b: y * y * jax.lax.broadcast_in_dim(y[0, :, :, 0].T + 1, y.shape, (2, 1)),
        lambda y, b: (y * y).reshape(2, 6, 15, 16).sum((0, 1, 2)) + (y * b).reshape(2, 6, 15, 16).sum((0, 1, 2)),
        lambda y, b: jax.lax.fori_loop(0, 2, lambda _, total, z=y * y - b: total + z, y),
    ],
)
def test_near_misses_keep_their_values(after):
    arguments = whole_numbers(*(like.shape for like in LAYER.shapes()[:2]), (24,))
    checked_loop_fusions(lambda x, kernel, b: after(LAYER.forward(x, kernel), b), *arguments)


def within_a_tolerance(y):
    """Apply an exponential with an explicit tolerance, which no kernel promises to meet."""
    return y * jax.lax.exp(y, accuracy=jax.lax.Tolerance(ulps=0, atol=1e-12))


@pytest.mark.parametrize(("after", "name"), [(exempt, "stablehlo.tanh"), (within_a_tolerance, "TOLERANCE")])
def test_exempt_ops_and_ops_with_a_tolerance_stay(after, name):
    lowered = lower(lambda x, k: after(LAYER.forward(x, k)), *LAYER.shapes()[:2], kernels=True, passes=PASSES)
    assert name in lowered.as_text()


@pytest.mark.parametrize("channels_first", [False, True])
def test_sharded_ops_after_a_replicated_layer_stay(channels_first):
    layer = Layer(8, (6, 10), (1, 1), (32, 32), channels_first=channels_first)
    mesh = jax.sharding.Mesh(jax.devices(), "d")
    replicated, sharded = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("d")))

    def fn(x, kernel, other):
        y = layer.forward(x, kernel)
        return jax.lax.with_sharding_constraint(y, replicated), jnp.tanh(y * other)

    arguments = map(
        jax.device_put, whole_numbers(*(like.shape for like in layer.shapes())), (replicated, replicated, sharded)
    )
    text = lower(fn, *arguments, kernels=True, passes=f"conv-sink-transposes,{SELECT_FORM},{FUSE_LOOPS}").as_text()
    assert "hlopass.kernel" in text and "stablehlo.tanh" in text


def test_an_operand_that_may_be_read_later_is_not_written_over():
    def fn(x, kernel):
        y = LAYER.forward(x, kernel)
        return jnp.tanh(y), Layer(2, (6, 10), (1, 1), (24, 24)).forward(y, jnp.ones((1, 1, 24, 24)))

    text = lower(fn, *LAYER.shapes()[:2], kernels=True, passes=PASSES).as_text()
    # "Sweep" is the stored name of a loop fusion.
    assert "Sweep" in text and "output_operand_aliases" not in text


def test_the_loop_shape_follows_the_sums_of_a_norm():
    shape = 4, 30, 20, 8, 4
    features, groups, rows = (frozenset([pattern_of(shape, axes)]) for axes in ((3, 4), (0, 3), (0, 1, 2)))
    group_norm = best_loop_shape(76800, features, groups)
    assert group_norm.outer == 4 and group_norm.columns % 32 == 0
    layer_norm = best_loop_shape(76800, features, rows)
    assert (layer_norm.rows, layer_norm.columns) == (2400, 32)
    # Sums over the last axis alone would need rows of 4 elements, which are too short.
    assert best_loop_shape(76800, frozenset(), frozenset([pattern_of(shape, (0, 1, 2, 3))])) is None


def test_finding_dead_operands_takes_memory_in_proportion_to_a_blocks_length():
    def peak_bytes(length):
        chain = jax.jit(lambda x: functools.reduce(lambda y, _: jax.lax.sin(y), range(length), x))
        module = chain.lower(1.0).compiler_ir()
        tracemalloc.start()
        reuse_operands([module.body.operations[0].body.blocks[0]])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_bytes(4000) < 5 * peak_bytes(1000)
