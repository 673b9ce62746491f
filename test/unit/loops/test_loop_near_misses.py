"""Check the guards of collective-pipeline that the lit tests of its refusals do not cover.

Each program nearly matches a rewrite, and would get a wrong value if a guard were missing. Its results are compared
with those of stock JAX.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from loop_checks import assert_same, compiled, mesh
from test_loops import ALL, on_each_device

pytestmark = pytest.mark.usefixtures("quick_compiles")

XS = np.random.default_rng(0).integers(-3, 4, (8, 6, 4)).astype(np.float32)


def psum_all(x):
    """Sum `x` over all devices."""
    return lax.psum(x, ALL)


def accumulated(step, start=0.0):
    """Return a function that folds its argument into a carry by `step(carry, x)`, starting from `start`."""
    return lambda xs: lax.scan(lambda carry, x: (step(carry, x), None), jnp.full_like(xs[0], start), xs)[0]


def scaled_by_a_carry(xs):
    """Sum terms whose factor doubles in every trip."""

    def step(carry, x):
        return (carry[0] + psum_all(x) * carry[1], carry[1] * 2), None

    return lax.scan(step, (xs[0], np.float32(1)), xs)[0]


def swapped_sums(xs):
    """Add each term to one of two sums, which swap carries in every trip."""
    return lax.scan(lambda carry, x: ((carry[1], carry[0] + psum_all(x)), None), (xs[0], xs[1]), xs)[0]


def sum_in_the_condition(xs):
    """Sum terms until the sum itself ends the loop."""

    def trip(carry):
        return carry[0] + 1, carry[1] + psum_all(abs(xs[carry[0]])).sum()

    return lax.while_loop(lambda carry: (carry[0] < 6) & (carry[1] < 100), trip, (0, 0.0))


def written_every_other_slice(xs):
    """Write results at twice the trip number, so that some slices keep their initial value."""
    return lax.fori_loop(0, 6, lambda i, ys: lax.dynamic_update_slice(ys, psum_all(xs[i])[None], (2 * i, 0)), xs)


def read_in_a_branch(xs):
    """Stack a result that only a conditional reads."""

    def step(_, x):
        y = psum_all(x)
        return None, lax.cond(x[0] > 0, lambda: -y, lambda: x)

    return lax.scan(step, None, xs)[1]


def pmax_all(x):
    """Return the maximum of `x` over all devices, as integers."""
    return lax.pmax(x.astype(int), ALL)


# Loops that run inside a `shard_map`.
ON_EACH_DEVICE = {
    "a factor that a carry holds": scaled_by_a_carry,
    "a factor for each element": accumulated(lambda carry, x: carry + psum_all(x) * np.float32([1, 2, 3, 4])),
    "a factor that is computed": accumulated(lambda carry, x: carry + psum_all(x) * jnp.abs(jnp.full(4, -2.0))),
    "a maximum of negatives": lambda xs: accumulated(lambda carry, x: jnp.maximum(carry, -pmax_all(x)), -9)(
        xs.astype(int)
    ),
    "a maximum of multiples": lambda xs: accumulated(lambda carry, x: jnp.maximum(carry, -2 * pmax_all(x)), -9)(
        xs.astype(int)
    ),
    "a maximum of sums": lambda xs: accumulated(lambda carry, x: jnp.maximum(carry, pmax_all(x).sum()), -99)(
        xs.astype(int)
    ),
    "a maximum from zero in each term": accumulated(
        lambda carry, x: carry + lax.reduce(psum_all(x), 0.0, lax.max, (0,))
    ),
    "a pad with the term": accumulated(lambda carry, x: carry + lax.pad(jnp.ones(2), psum_all(x[0]), [(1, 1, 0)])),
    "a pad with a value of the trip": accumulated(lambda carry, x: carry + lax.pad(psum_all(x[:2]), x[0], [(1, 1, 0)])),
    "a sum of a sum": accumulated(lambda carry, x: carry + lax.psum(lax.psum(x, "a"), "b")),
    "a sum that is clipped": accumulated(lambda carry, x: jnp.maximum(carry, 0) + psum_all(x)),
    "a sorted term": accumulated(lambda carry, x: carry + lax.sort(psum_all(x))),
    "a stack of sorted results": lambda xs: lax.map(lambda x: lax.sort(psum_all(x)), xs),
    "a result and a sorted input": lambda xs: lax.map(lambda x: psum_all(x) + lax.sort(psum_all(2 * x)), xs),
    "a write at two indices": lambda xs: lax.fori_loop(0, 6, lambda i, ys: ys.at[i, 0].set(psum_all(xs[i, 0])), xs),
    "an operand from the last result": accumulated(lambda carry, x: psum_all(jnp.sign(carry) + x)),
    "trips that are not known": lambda xs: lax.fori_loop(
        0, psum_all(xs[0, 0]).astype(int) % 5, lambda i, y: y * psum_all(xs[i]), xs[0]
    ),
    "sums that swap places": swapped_sums,
    "a sum that ends the loop": sum_in_the_condition,
    "a write of every other slice": written_every_other_slice,
    "a result that a branch reads": read_in_a_branch,
    "a stack padded with the result": lambda xs: lax.map(
        lambda x: lax.pad(jnp.ones(2), psum_all(x[0]), [(1, 1, 0)]), xs
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("passes", ["collective-pipeline", "collective-pipeline{forward=true backward=true}"])
@pytest.mark.parametrize("name", ON_EACH_DEVICE)
def test_under_shard_map(name, passes):
    fn = on_each_device(ON_EACH_DEVICE[name])
    assert_same(compiled(fn, XS, passes=passes)(XS), fn(XS))


def mapped(body, out_specs=None, **options):
    """Return `body` under a `shard_map` over all devices, or over the axis `a` alone if there are `options`."""
    specs = P("a") if options else P(ALL)
    return jax.shard_map(
        body, mesh=mesh(), in_specs=specs, out_specs=out_specs or P(), **({"check_vma": False} | options)
    )


# Terms of a running sum, in a loop that is left to XLA's partitioner.
UNDER_JIT = {
    "a maximum from zero": lambda x: lax.reduce(x, 0.0, lax.max, (0,)),
    "a sum from one": lambda x: lax.reduce(x, 1.0, lax.add, (0,)),
    "booleans": lambda x: lax.dot_general(x > 0, x > 0, (((0,), (0,)), ((), ())))[0].astype(np.float32),
    "a shard_map of a maximum": mapped(lambda x: lax.pmax(x[0], ALL)),
    "a shard_map with an absolute value": mapped(lambda x: abs(psum_all(x[0]))),
    "a shard_map that reads its sum twice": mapped(lambda x: (y := psum_all(x[0])) * y),
    "a shard_map with two uses": lambda x: sum(mapped(lambda x: (y := psum_all(x[0]), abs(y)), (P(), P()))(x)),
    "a shard_map with a factor of its own": mapped(lambda x: psum_all(x[0]) * psum_all(x[0, 0])),
    "a shard_map with an infinite factor": mapped(lambda x: psum_all(x[0]) * np.inf),
    "a shard_map that shards its sum": mapped(lambda x: psum_all(x[0, :2]), P("a")),
    "a shard_map of one axis": mapped(lambda x: lax.psum(x[0], "a"), axis_names={"a"}, check_vma=True),
}


@pytest.mark.parametrize("name", UNDER_JIT)
def test_under_jit(name):
    fn = jax.jit(lambda xs: lax.scan(lambda carry, x: (carry + UNDER_JIT[name](x), None), jnp.zeros(4), xs)[0])
    xs = jax.device_put(XS.swapaxes(0, 1), NamedSharding(mesh(), P(None, ALL)))
    assert_same(compiled(fn, xs)(xs), fn(xs))
