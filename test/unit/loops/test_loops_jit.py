"""Check collective-pipeline under `jit` without `shard_map`, where the partitioner has yet to add the all-reduces.

Each device should keep its own partial sum through the loop, so that the compiled program communicates only after it.
"""

import contextlib
import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from loop_checks import PASS, assert_same, assert_stable, collectives, compiled, mesh, remarks

pytestmark = pytest.mark.usefixtures("quick_compiles")

ALL = ("a", "b")
HAS_GSPMD = jax.__version_info__ < (0, 12)


def put(array, *spec, kind=AxisType.Auto):
    """Place `array` on the test mesh with the partition spec `spec`."""
    return jax.device_put(array, NamedSharding(mesh(kind), P(*spec)))


def integers(*shape, dtype=np.float32, seed=0):
    """Return small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


@contextlib.contextmanager
def partitioner(name):
    """Lower for "shardy" or "gspmd" within the block. Skip the test if this JAX cannot."""
    if name == "gspmd" and not HAS_GSPMD:
        pytest.skip("this JAX always lowers to Shardy")
    jax.config.update("jax_use_shardy_partitioner", name != "gspmd")
    try:
        yield
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_sum_over_sharded_dimensions(seed):
    rng = random.Random(seed)
    # A trip's input has the dimensions (batch, sequence, feature).
    spec = rng.choice([(ALL, None, None), ("a", "b", None), (None, "b", None), ("b", None, "a"), ("b", "a", None)])
    product = rng.choice(
        [
            lambda x, y: jnp.einsum("bsf,bsg->fg", x, y),
            lambda x, y: jnp.einsum("bsf,sgb->gf", x, y.transpose(1, 2, 0)),
            lambda x, y: jnp.einsum("bsf,bsf->f", x, x + y[..., :1]),
            lambda x, y: (x * y[..., :1]).sum((0, 1)),
            lambda x, y: x.sum() + y.sum(),
        ]
    )
    scale = rng.choice([lambda term: term, lambda term: -2 * term])
    stacks = rng.random() < 0.4
    reverse = rng.random() < 0.5
    dtype = rng.choice([np.float32, np.int32, np.float16])

    def fn(xs, ys):
        def step(total, inputs):
            term = scale(product(*inputs))
            return (total, term) if stacks else (total + term, None)

        return lax.scan(step, jnp.full_like(product(xs[0], ys[0]), 3), (xs, ys), reverse=reverse)

    xs, ys = integers(3, 8, 4, 6, dtype=dtype, seed=seed), integers(3, 8, 4, 5, dtype=dtype, seed=seed + 100)
    fn, args = jax.jit(fn), (put(xs, None, *spec), put(ys, None, *spec[:2]))
    executable = compiled(fn, *args)
    assert_same(executable(*args), fn(xs, ys))
    assert collectives(executable)[0] == []
    assert_stable(fn, *args, changes=True)


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(nn.tanh(nn.LayerNorm()(nn.Dense(7)(x))))


class Cnn(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Conv(4, (3,), strides=2)(x))
        return nn.Conv(4, (3,), feature_group_count=4)(x).mean(1)


def accumulate_gradients(model):
    """Return a jitted function that averages the loss of `model` and its gradients over microbatches."""

    def loss(parameters, x):
        return jnp.mean(jnp.square(model.apply(parameters, x) - 1))

    def fn(parameters, xs):
        def step(sums, x):
            terms = jax.value_and_grad(loss)(parameters, x)
            return jax.tree.map(lambda total, term: total + term / len(xs), sums, terms), None

        return lax.scan(step, (0.0, jax.tree.map(jnp.zeros_like, parameters)), xs)[0]

    return jax.jit(fn)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kind", "name"),
    [
        (Mlp(), AxisType.Auto, "shardy"),
        (Mlp(), AxisType.Explicit, "shardy"),
        (Mlp(), AxisType.Auto, "gspmd"),
        (Cnn(), AxisType.Auto, "shardy"),
        (Cnn(), AxisType.Auto, "gspmd"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else str(value),
)
def test_gradients_and_mean_loss_of_a_model(model, kind, name):
    rng = np.random.default_rng(0)
    xs = rng.standard_normal((3, 16, 6, 5), np.float32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), xs[0])
    parameters = jax.tree.map(lambda shape: rng.standard_normal(shape.shape, np.float32) / 2, shapes)
    fn = accumulate_gradients(model)
    expected = fn(parameters, xs)
    with partitioner(name):
        args = put(parameters, kind=kind), put(xs, None, ALL, kind=kind)
        executable = compiled(fn, *args, passes=None)
        inside, outside = collectives(executable)
        assert (inside, set(outside)) == ([], {"all-reduce"})
        for got, wanted in zip(jax.tree.leaves(executable(*args)), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
        assert_stable(fn, *args, changes=True, passes=None)


def test_layers_inside_microbatches_need_one_all_reduce():
    def loss(weights, x):
        return (x * lax.scan(lambda x, weight: (x @ weight, None), x, weights)[0]).sum()

    @jax.jit
    def fn(weights, xs):
        return lax.scan(lambda total, x: (total + jax.grad(loss)(weights, x), None), weights, xs)[0]

    weights, xs = integers(2, 5, 5), integers(3, 8, 5)
    args = put(weights), put(xs, None, ALL)
    executable = compiled(fn, *args)
    assert collectives(executable) == ([], ["all-reduce"])
    assert_same(executable(*args), fn(weights, xs))


def gram_sum(xs, finish=lambda gram: gram):
    """Return the sum of `finish(x.T @ x)` over `xs`. With the rows of `x` sharded, each product needs an all-reduce."""
    return lax.scan(lambda total, x: (total + finish(x.T @ x), None), jnp.zeros((xs.shape[-1],) * 2, xs.dtype), xs)[0]


def test_a_clipped_term_stays_with_a_remark():
    fn, xs = jax.jit(lambda xs: gram_sum(xs, jnp.tanh)), put(integers(3, 8, 5), None, ALL)
    moved, (stayed,) = remarks(fn, xs)
    assert not moved
    assert "partitioning adds here stays in the loop: `tanh`" in stayed
    assert_stable(fn, xs, changes=False)


def test_an_unsharded_sum_gets_no_remark():
    assert remarks(jax.jit(gram_sum), put(integers(3, 8, 5))) == ([], [])


def test_partial_sums_can_be_turned_off():
    xs = put(integers(3, 8, 5), None, ALL)
    assert not remarks(jax.jit(gram_sum), xs, passes=f"{PASS}{{partial-sums=false}}")[0]


def test_16_bit_partial_sums_are_added_in_float32():
    # Each device's sum passes 256, where adding 1 to a bfloat16 does nothing.
    xs = put(np.ones((320, 8, 1), jnp.bfloat16), None, ALL)
    assert compiled(jax.jit(gram_sum), xs)(xs).item() == 320 * 8


def test_sums_that_are_declared_unreduced_are_left_to_jax():
    def gram(x):
        return jnp.einsum("bi,bj->ij", x, x, out_sharding=P(unreduced={"b"}))

    @jax.jit
    def fn(xs):
        return jax.reshard(lax.scan(lambda total, x: (total + gram(x), None), gram(xs[0]), xs)[0], P())

    with jax.set_mesh(mesh(AxisType.Explicit)):
        assert remarks(fn, put(integers(3, 8, 5), None, "b", kind=AxisType.Explicit)) == ([], [])


def test_complex_sums_in_nested_loops():
    fn = jax.jit(lambda xs: lax.scan(lambda total, x: (total + gram_sum(x), None), jnp.zeros((5, 5), xs.dtype), xs)[0])
    xs = put(integers(2, 3, 8, 5, dtype=np.complex64) * (1 + 2j), None, None, ALL)
    assert remarks(fn, xs)[0]
    assert_same(compiled(fn, xs)(xs), fn(xs))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("axes", "kept"), [(ALL, None), ("a", "b"), ("b", "a")])
def test_sums_that_a_shard_map_inside_the_loop_returns(axes, kept, kind):
    def local(x):
        return lax.pmean(x.T @ x, axes).T, -lax.psum(x, axes), lax.psum(x.sum(0), axes)

    @jax.jit
    def fn(xs):
        def step(sums, x):
            specs = {"in_specs": P(ALL), "out_specs": P(kept), "check_vma": False}
            gram, stacked, non_linear = jax.shard_map(local, mesh=mesh(kind), **specs)(x)
            return (sums[0] + gram, sums[1] + abs(non_linear)), stacked

        rows = 5 * mesh().shape.get(kept, 1)
        start = jnp.ones((rows, 5)), jnp.ones(rows)
        if kind == AxisType.Explicit:
            start = jax.reshard(start, NamedSharding(mesh(kind), P(kept)))
        return lax.scan(step, start, xs)

    xs = put(integers(3, 16, 5), None, ALL, kind=kind)
    moved, (stayed,) = remarks(fn, xs)
    assert len(moved) == 2
    assert "`abs`" in stayed
    executable = compiled(fn, xs)
    assert_same(executable(xs), fn(xs))
    assert collectives(executable)[0] == ["all-reduce"]
    assert_stable(fn, xs, changes=True)


def test_a_shard_map_that_sums_over_part_of_an_axis_stays():
    def local(x):
        return lax.psum(x, "b", axis_index_groups=[[0, 1], [2, 3]])

    pairs = jax.shard_map(local, mesh=mesh(), in_specs=P("b"), out_specs=P("b"), check_vma=False)
    fn = jax.jit(lambda xs: lax.scan(lambda total, x: (total + pairs(x), None), xs[0], xs)[0])
    assert_stable(fn, put(integers(3, 8, 5), None, "b"), changes=False)
