"""The guards of collective-pipeline that the lit tests of its refusals do not reach. Each case compares values."""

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


def total(x):
    return lax.psum(x, ALL)


def accumulated(step, start=0.0):
    return lambda xs: lax.scan(lambda carry, x: (step(carry, x), None), jnp.full_like(xs[0], start), xs)[0]


def scaled_by_a_carry(xs):
    def step(carry, x):
        return (carry[0] + total(x) * carry[1], carry[1] * 2), None

    return lax.scan(step, (xs[0], np.float32(1)), xs)[0]


def swapped_sums(xs):
    return lax.scan(lambda carry, x: ((carry[1], carry[0] + total(x)), None), (xs[0], xs[1]), xs)[0]


def sum_in_the_condition(xs):
    def trip(carry):
        return carry[0] + 1, carry[1] + total(abs(xs[carry[0]])).sum()

    return lax.while_loop(lambda carry: (carry[0] < 6) & (carry[1] < 100), trip, (0, 0.0))


def written_every_other_slice(xs):
    return lax.fori_loop(0, 6, lambda i, ys: lax.dynamic_update_slice(ys, total(xs[i])[None], (2 * i, 0)), xs)


def read_in_a_branch(xs):
    def step(_, x):
        y = total(x)
        return None, lax.cond(x[0] > 0, lambda: -y, lambda: x)

    return lax.scan(step, None, xs)[1]


def greatest(x):
    return lax.pmax(x.astype(int), ALL)


ON_EACH_DEVICE = {
    "a factor that a carry holds": scaled_by_a_carry,
    "a factor for each element": accumulated(lambda carry, x: carry + total(x) * np.float32([1, 2, 3, 4])),
    "a factor that is computed": accumulated(lambda carry, x: carry + total(x) * jnp.abs(jnp.full(4, -2.0))),
    "a maximum of negatives": lambda xs: accumulated(lambda carry, x: jnp.maximum(carry, -greatest(x)), -9)(
        xs.astype(int)
    ),
    "a maximum of multiples": lambda xs: accumulated(lambda carry, x: jnp.maximum(carry, -2 * greatest(x)), -9)(
        xs.astype(int)
    ),
    "a maximum of sums": lambda xs: accumulated(lambda carry, x: jnp.maximum(carry, greatest(x).sum()), -99)(
        xs.astype(int)
    ),
    "a maximum from zero in each term": accumulated(lambda carry, x: carry + lax.reduce(total(x), 0.0, lax.max, (0,))),
    "a pad with the term": accumulated(lambda carry, x: carry + lax.pad(jnp.ones(2), total(x[0]), [(1, 1, 0)])),
    "a pad with a value of the trip": accumulated(lambda carry, x: carry + lax.pad(total(x[:2]), x[0], [(1, 1, 0)])),
    "a sum of a sum": accumulated(lambda carry, x: carry + lax.psum(lax.psum(x, "a"), "b")),
    "a sum that is clipped": accumulated(lambda carry, x: jnp.maximum(carry, 0) + total(x)),
    "a sorted term": accumulated(lambda carry, x: carry + lax.sort(total(x))),
    "a stack of sorted results": lambda xs: lax.map(lambda x: lax.sort(total(x)), xs),
    "a result and a sorted input": lambda xs: lax.map(lambda x: total(x) + lax.sort(total(2 * x)), xs),
    "a write at two indices": lambda xs: lax.fori_loop(0, 6, lambda i, ys: ys.at[i, 0].set(total(xs[i, 0])), xs),
    "an operand from the last result": accumulated(lambda carry, x: total(jnp.sign(carry) + x)),
    "trips that are not known": lambda xs: lax.fori_loop(
        0, total(xs[0, 0]).astype(int) % 5, lambda i, y: y * total(xs[i]), xs[0]
    ),
    "sums that swap places": swapped_sums,
    "a sum that ends the loop": sum_in_the_condition,
    "a write of every other slice": written_every_other_slice,
    "a result that a branch reads": read_in_a_branch,
    "a stack padded with the result": lambda xs: lax.map(lambda x: lax.pad(jnp.ones(2), total(x[0]), [(1, 1, 0)]), xs),
}


@pytest.mark.slow
@pytest.mark.parametrize("passes", ["collective-pipeline", "collective-pipeline{forward=true backward=true}"])
@pytest.mark.parametrize("name", ON_EACH_DEVICE)
def test_under_shard_map(name, passes):
    fn = on_each_device(ON_EACH_DEVICE[name])
    assert_same(compiled(fn, XS, passes=passes)(XS), fn(XS))


def mapped(body, out_specs=None, **options):
    specs = P("a") if options else P(ALL)
    return jax.shard_map(
        body, mesh=mesh(), in_specs=specs, out_specs=out_specs or P(), **({"check_vma": False} | options)
    )


UNDER_JIT = {
    "a maximum from zero": lambda x: lax.reduce(x, 0.0, lax.max, (0,)),
    "a sum from one": lambda x: lax.reduce(x, 1.0, lax.add, (0,)),
    "booleans": lambda x: lax.dot_general(x > 0, x > 0, (((0,), (0,)), ((), ())))[0].astype(np.float32),
    "a shard_map of a maximum": mapped(lambda x: lax.pmax(x[0], ALL)),
    "a shard_map with an absolute value": mapped(lambda x: abs(total(x[0]))),
    "a shard_map that reads its sum twice": mapped(lambda x: (y := total(x[0])) * y),
    "a shard_map with two uses": lambda x: sum(mapped(lambda x: (y := total(x[0]), abs(y)), (P(), P()))(x)),
    "a shard_map with a factor of its own": mapped(lambda x: total(x[0]) * total(x[0, 0])),
    "a shard_map with an infinite factor": mapped(lambda x: total(x[0]) * np.inf),
    "a shard_map that cuts its sum": mapped(lambda x: total(x[0, :2]), P("a")),
    "a shard_map of one axis": mapped(lambda x: lax.psum(x[0], "a"), axis_names={"a"}, check_vma=True),
}


@pytest.mark.parametrize("name", UNDER_JIT)
def test_under_jit(name):
    fn = jax.jit(lambda xs: lax.scan(lambda carry, x: (carry + UNDER_JIT[name](x), None), jnp.zeros(4), xs)[0])
    xs = jax.device_put(XS.swapaxes(0, 1), NamedSharding(mesh(), P(None, ALL)))
    assert_same(compiled(fn, xs)(xs), fn(xs))
