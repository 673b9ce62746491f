"""The sums of sharded optimisers, embeddings, rollouts and probes leave their loops, and lanes wait for no other."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from space_checks import assert_right, compiled, field, placed, traffic

import hlopass
from benchmarks.programs.training_loops import ALL, cases
from benchmarks.sharding.drawn.ops import COVERED, chain
from benchmarks.sharding.space.programs import mesh_of

pytestmark = pytest.mark.usefixtures("quick_compiles")

assert_kept = functools.partial(assert_right, passes="default")


def sums(counts):
    return counts["all-reduce"] + counts["reduce-scatter"]


def stayed(fn, *args, **options):
    return [row.message for row in hlopass.explain(fn, *args, **options).rows if not row.rewritten]


def sharded_as(tree, *spec):
    return lax.with_sharding_constraint(tree, jax.NamedSharding(mesh_of(), jax.P(*spec)))


def assert_same_as_stock(fn, *args, **options):
    """Returns the counts of collectives."""
    executable = compiled(fn, *args, passes="default", **options)
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), executable(*args), jax.jit(fn)(*args))
    return traffic(executable)[1]


@pytest.mark.slow
@pytest.mark.parametrize("case", list(cases()), ids=lambda case: case.name)
def test_a_case_has_no_more_sums_than_it_needs(case):
    executable, arguments = compiled(case.plain, *case.arguments(), passes="default"), case.arguments()
    for ours, by_hand in zip(*(jax.tree.leaves(run(*arguments)) for run in (executable, case.by_hand())), strict=True):
        np.testing.assert_allclose(ours, by_hand, atol=1e-5 * np.abs(by_hand).max())
    counts = traffic(executable)[1]
    assert sums(counts) <= case.sums and not counts["all-to-all"]


def accumulated(term, spec, nested=False):
    def inner(total, batches):
        return lax.scan(lambda total, x: (sharded_as(total + term(x), *spec), None), total, batches)[0]

    def fn(batches):
        start = jnp.ones_like(jax.eval_shape(term, batches[0]))
        if not nested:
            return inner(start, batches)
        return lax.scan(
            lambda total, part: (inner(total, part), None), start, batches.reshape(2, -1, *batches.shape[1:])
        )[0]

    return fn


TERMS = {
    "product": lambda x: x.T @ (x + 1),
    "remat": jax.checkpoint(lambda x: x.T @ x),
    "sum": lambda x: (x[:, :, None] * x[:, None]).sum(0),
    "scatter": lambda x: jnp.zeros((8, 8), x.dtype).at[abs(x[:, 0]).astype(int) * 3].add(x),
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_a_sum_with_any_sharding_of_its_result(seed):
    rng = np.random.default_rng(seed)
    specs = [(), (ALL,), ("x",), ("y",), ("y", "x"), (None, ("y", "x")), (None, "x")]
    term, spec, nested = list(TERMS.values())[seed % 4], specs[seed % 7], rng.random() < 0.4
    batches = field((6, 16, 8), (None, [ALL, ALL, ("y", "x"), "x"][rng.integers(4)]), rng.choice(["f", "i"]), seed)
    assert_same_as_stock(accumulated(term, spec, nested), batches, memory_limit=[None, None, 1 << 20][rng.integers(3)])


@pytest.mark.parametrize("term", ["product", "scatter"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_sharded_gradient_is_reduce_scattered_once(term, nested):
    fn = accumulated(TERMS[term], (ALL,), nested)
    assert assert_same_as_stock(fn, field((6, 16, 8), (None, ALL), "int32")) == {"reduce-scatter": 1}


def test_only_the_sum_over_the_replicas_waits_unless_a_memory_limit_grants_more():
    fn, batches = accumulated(TERMS["product"], ("x",)), field((6, 16, 8), (None, ALL))
    assert assert_same_as_stock(fn, batches) == {"reduce-scatter": 6, "all-reduce": 1}
    assert assert_same_as_stock(fn, batches, memory_limit="1MiB") == {"reduce-scatter": 1, "all-reduce": 1}
    assert assert_same_as_stock(fn, batches, memory_limit=200) == {"reduce-scatter": 6, "all-reduce": 1}


def test_the_remark_names_the_memory_limit_that_would_do():
    fn, batches = accumulated(TERMS["product"], (ALL,)), field((6, 16, 64), (None, ALL))
    (limit,) = re.findall(r"memory_limit='(\w+)' would allow it", " ".join(stayed(fn, batches, memory_limit=100)))
    assert assert_same_as_stock(fn, batches, memory_limit=limit) == {"reduce-scatter": 1}


def test_a_scatter_into_the_carry_itself():
    def histogram(values):
        return lax.scan(lambda counts, x: (counts.at[x].add(x), None), jnp.arange(9), values)[0]

    assert assert_kept(histogram, field((5, 16), (None, ALL), "int32"))[1] == {"all-reduce": 1}


@pytest.mark.slow
def test_a_whole_optax_step_with_an_embedding_and_remat():
    optimizer = optax.adam(0.1)

    @jax.checkpoint
    def loss(weights, tokens):
        return jnp.square(jnp.tanh(weights["table"][tokens].sum(1)) @ weights["dense"]).mean()

    def step(weights, batches):
        def add(total, tokens):
            return sharded_as(jax.tree.map(jnp.add, total, jax.grad(loss)(weights, tokens)), ALL), None

        gradients = lax.scan(add, jax.tree.map(jnp.zeros_like, weights), batches)[0]
        updates, _ = optimizer.update(gradients, optimizer.init(gradients))
        return sharded_as(optax.apply_updates(weights, updates)), gradients

    weights = {"table": field((16, 8), ()) / 16, "dense": field((8, 8), (), seed=1)}
    executable = compiled(step, weights, batches := abs(field((6, 16, 3), (None, ALL), "int32")), passes="default")
    for ours, stock in zip(*(run(weights, batches)[1].values() for run in (executable, jax.jit(step))), strict=True):
        np.testing.assert_allclose(ours, stock, atol=1e-5 * np.abs(stock).max())
    assert sums(traffic(executable)[1]) <= 2


def test_a_probe_needs_no_stencil_and_may_be_in_a_nested_loop():
    def inner(u, _):
        return lax.scan(lambda u, _: (u + 1, (u[21, 5], u[9].sum())), u, length=3)

    assert sums(assert_kept(lambda u: lax.scan(inner, u, length=4), field())[1]) <= 2


def halvings(x, step=lambda x: x // 2):
    return lax.while_loop(lambda state: state[0].max() > 0, lambda state: (step(state[0]), state[1] + 1), (x, 0))


def lanes(shape=(16, 3), spec=(ALL,), seed=0):
    return placed(
        np.int32(2 ** np.random.default_rng(seed).integers(12, size=shape) * (np.indices(shape)[0] > 2)), *spec
    )


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (jax.vmap(halvings), lanes()),
        (lambda x: jax.vmap(halvings)(x[:, :3])[1].sum(0, keepdims=True) * 0 + x, lanes(seed=1)),
        (jax.vmap(jax.vmap(halvings)), lanes((8, 4, 2), ("x", "y"))),
        (
            lambda x: lax.fori_loop(0, 3, lambda _, x: 9 * jax.vmap(jax.checkpoint(halvings))(x)[1][:, None] + x, x),
            lanes(),
        ),
        (lambda x: jnp.pad(jax.vmap(halvings)(x[:13])[0] + x[:13], ((0, 3), (0, 0))), lanes()),
    ],
)
def test_each_device_ends_its_own_lanes(fn, x):
    assert assert_kept(fn, x)[1]["all-reduce"] <= 1
    assert any("its own batch elements" in row.message for row in hlopass.explain(fn, x).rows)


def masked(goes_on, mask, step):
    def fn(x):
        return lax.while_loop(lambda x: goes_on(x).any(), lambda x: jnp.where(mask(x)[:, None], step(x), x), x)

    return fn


def is_positive(x):
    return x[:, 0] > 0


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (jax.vmap(halvings), lanes((8, 4), ("x", "y"))),
        (masked(is_positive, is_positive, lambda x: jnp.minimum(jnp.roll(x, 1, 0), x) // 2), lanes()),
        (masked(is_positive, is_positive, lambda x: x // 2 - x.max() % 2), lanes()),
        (masked(is_positive, lambda x: x[:, 0] > -9, lambda x: x // 2 - 1), lanes()),
        (masked(is_positive, lambda x: x[:, 0] >= 0, lambda x: x // 2 - 1), lanes()),
        (masked(is_positive, lambda x: x[:, 1] * 0 == 0, lambda x: x // 2 - 1), lanes()),
        (lambda x: lax.while_loop(lambda x: is_positive(x).any(), lambda x: x // 2 - 1, x), lanes()),
        (lambda x: lax.while_loop(lambda x: (x > 0).any(), lambda x: jnp.where(x > 0, x // 2, x - 1), x), lanes()),
        (
            lambda x: lax.while_loop(
                lambda s: (s[0] > 0).any(), lambda s: (jnp.where(s[0] > 0, s[0] // 2, s[0]), s[0] + s[1] + 1), (x, x)
            ),
            lanes(),
        ),
        (lambda x: lax.while_loop(lambda x: (x > 0).all(), lambda x: jnp.where(x > 0, x // 2, x), x + 1), lanes()),
    ],
)
def test_lanes_that_are_not_masked_or_that_communicate_stay_in_step(fn, x):
    assert assert_kept(fn, x)[1]["all-reduce"] and any("stays in the loop" in reason for reason in stayed(fn, x))


def deep(trips):
    return f"default{{space-partition.halo-trips={trips}}}"


STENCILS = {
    "periodic": lambda u: (jnp.roll(u, 1, 0) - jnp.roll(u, -1, 1) * jnp.arange(16) + jnp.arange(32)[:, None]) % 7,
    "walls": lambda u: u.at[1:-1, 1:-1].set((u[2:, 1:-1] - u[1:-1, :-2]) % 7),
}


@pytest.mark.parametrize("name", STENCILS)
def test_a_deep_halo_is_exchanged_once_in_several_trips(name):
    def fn(u):
        return lax.fori_loop(0, 7, lambda _, u: STENCILS[name](u), u)

    assert assert_right(fn, field(), passes=deep(3))[1] == {"collective-permute": 2 * (2 + 1)}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_any_loop_with_deep_halos(seed):
    rng, shape = np.random.default_rng(seed), (1, 32, 24, 2)
    body = chain(rng, shape, 2, [name for name in COVERED if name != "control"] + ["roll", "stencil", "position"] * 4)

    def step(_, x):
        y = body(x, 1)
        return lax.pad(y, np.float32(0), [(0, old - new, 0) for old, new in zip(shape, y.shape, strict=True)])

    assert_right(lambda x: lax.fori_loop(0, 5, step, x), field(shape, (None, "x", "y")), passes=deep(2 + seed % 2))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda u: u - u.max(), "it reduces over a sharded dimension"),
        (lambda u: jnp.sort(u, 0), "must be gathered"),
        (lambda u: sharded_as(sharded_as(u, "x", "y") + 1, "y", "x"), "must be gathered or sharded anew"),
        (lambda u: u.at[1:-1].set(u[2:] + u[:-2]), "the collective-permute stays in the loop"),
        (lambda u: jnp.roll(u, 1, 0), "it reads cells of other shards"),
    ],
)
def test_explain_gives_the_cause_of_each_collective_that_stays(step, cause):
    def fn(u):
        return lax.fori_loop(0, 3, lambda _, u: step(u), u)

    assert any(cause in reason for reason in stayed(fn, field()))
    assert not stayed(lambda u: lax.fori_loop(0, 3, lambda _, u: jnp.tanh(u) * u, u), field())
