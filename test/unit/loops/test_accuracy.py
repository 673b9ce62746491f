"""Check that a sum that leaves its loop is as accurate as in stock JAX, also where its terms cancel.

The last test checks that sinking does not build a large stack of which the loop keeps little.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import Mesh, NamedSharding
from loop_checks import collectives, compiled

from hlopass.passes.lib import targets

pytestmark = pytest.mark.usefixtures("quick_compiles")

DEVICES, WIDTH = 3, 48
# The means of the devices' terms. The first two cancel, and the third is too small to show in a sum of the first's.
OFFSETS = np.array([100, -100, 0])[:, None]


def on_shards(fn, result=P()):  # noqa: B008
    """Return `fn` under a `shard_map` that shards dimension 1 of its argument. `result` is its `out_specs`."""
    mesh = Mesh(jax.devices()[:DEVICES], ("d",))
    return jax.shard_map(fn, mesh=mesh, in_specs=P(None, "d"), out_specs=result, check_vma=False)


def summed(term, xs):
    """Return the sum of `term(x)` over `xs`, by a `scan`."""
    return lax.scan(lambda total, x: (total + term(x), None), jnp.zeros_like(jax.eval_shape(term, xs[0])), xs)[0]


def of_unknown_length(xs):
    """Sum `xs` by a loop whose trip count depends on the data."""

    def step(state):
        return state[0] + 1, state[1] + xs[state[0]].sum(0)

    trips = len(xs) + jnp.isnan(xs[0, 0, 0])
    return lax.while_loop(lambda state: state[0] < trips, step, (0, jnp.zeros(WIDTH, xs.dtype)))[1]


def nested(xs):
    """Sum `xs` by two nested loops, of which the inner has four trips."""

    def outer(total, part):
        return lax.scan(lambda total, x: (total + x.sum(0), None), total, part)[0], None

    return lax.scan(outer, jnp.zeros(WIDTH, xs.dtype), xs.reshape(-1, 4, DEVICES, WIDTH))[0]


# Each adds up `xs`, of (trips, devices, width), over its first two axes.
SUMS = {
    "reduce": functools.partial(summed, lambda x: x.sum(0)),
    "unknown length": of_unknown_length,
    "nested": nested,
    "psum": on_shards(functools.partial(summed, lambda x: lax.psum(x[0], "d"))),
    "psum_scatter": on_shards(functools.partial(summed, lambda x: lax.psum_scatter(x[0], "d", tiled=True)), P("d")),
    "gather and sum": on_shards(functools.partial(summed, lambda x: lax.all_gather(x[0], "d").sum(0))),
}


def assert_as_accurate(fn, trips, dtype="float32", offsets=OFFSETS, exact=lambda xs: xs.sum((0, 1)), rows=1):
    """Assert that a collective leaves the loop of `fn`, and that the error is at most 4 times that of stock JAX.

    The input has `rows` rows on each device, which are `offsets` plus a little noise. `exact` computes the true result
    in extended precision. Return the executable.
    """
    xs = (offsets + np.random.default_rng(0).uniform(0, 0.02, (trips, rows * DEVICES, WIDTH))).astype(dtype)
    fn, expected = jax.jit(fn), exact(xs.astype(np.longdouble))
    xs = jax.device_put(xs, NamedSharding(Mesh(jax.devices()[:DEVICES], ("d",)), P(None, "d")))
    rewritten, stock = compiled(fn, xs), fn.lower(xs).compile()
    assert len(collectives(rewritten)[0]) < len(collectives(stock)[0])
    error, stock_error = (np.linalg.norm(np.asarray(run(xs)) - expected) for run in (rewritten, stock))
    assert error <= 4 * stock_error
    return rewritten


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("trips", [16, pytest.param(1000, marks=pytest.mark.slow)])
def test_shards_that_cancel(name, trips):
    assert_as_accurate(SUMS[name], trips)


@pytest.mark.parametrize("trips", [2, 4])
def test_a_few_trips(trips):
    assert_as_accurate(SUMS["reduce"], trips)


@pytest.mark.parametrize(("trips", "rows", "is_wide"), [(8, 8, False), (12, 8, True), (8, 2, True)])
@pytest.mark.parametrize("name", ["reduce", "psum"])
def test_a_few_terms_that_are_sums_themselves_need_no_wider_type(name, trips, rows, is_wide):
    fn = SUMS["reduce"] if name == "reduce" else on_shards(functools.partial(summed, lambda x: lax.psum(x.sum(0), "d")))
    executable = assert_as_accurate(lambda xs: fn(xs), trips, offsets=OFFSETS.repeat(rows, 0), rows=rows)
    assert ("f64[" in executable.as_text()) == is_wide


def test_a_large_sum_of_a_few_trips_stays_unless_it_may_lose_digits():
    fn, rows = jax.jit(SUMS["reduce"]), NamedSharding(Mesh(jax.devices()[:DEVICES], ("d",)), P(None, "d"))
    xs = jax.ShapeDtypeStruct((12, DEVICES, 1 << 20), "f", sharding=rows)
    assert collectives(compiled(fn, xs))[0] and not collectives(compiled(fn, xs, fast_math=True))[0]


@pytest.mark.parametrize("name", ["reduce", "psum", "psum_scatter"])
def test_float64_is_compensated(name):
    with jax.enable_x64():
        assert_as_accurate(SUMS[name], 500, "float64")


@pytest.fixture
def without_float64(monkeypatch):
    """Make the CPU target claim that it has no float64, as a TPU does."""
    monkeypatch.setitem(targets._TARGETS, "cpu", dataclasses.replace(targets.target_for("cpu"), has_float64=False))


@pytest.mark.usefixtures("without_float64")
@pytest.mark.parametrize("name", ["reduce", "psum"])
def test_float32_is_compensated_where_nothing_is_wider(name):
    assert_as_accurate(lambda xs: SUMS[name](xs), 500)


@pytest.mark.usefixtures("without_float64")
def test_a_compensated_sum_keeps_infinities_and_nans_to_their_elements():
    xs = np.ones((6, DEVICES, WIDTH), "f")
    xs[2, 1, :3] = np.inf, np.nan, 3e38
    fn = jax.jit(lambda xs: SUMS["psum"](xs))
    np.testing.assert_array_equal(compiled(fn, xs)(xs), xs.sum((0, 1)))


def test_a_collective_that_cancels_against_another_term():
    fn = on_shards(functools.partial(summed, lambda x: lax.psum(x[0], "d") - 299.7))
    reference = np.longdouble(np.float32(299.7))
    assert_as_accurate(fn, 500, offsets=99.9, exact=lambda xs: xs.sum((0, 1)) - len(xs) * reference)


@pytest.mark.parametrize(("record", "is_sunk"), [(jnp.max, False), (lambda profile: 2 * profile, True)])
def test_a_profile_is_stacked_only_if_the_loop_records_it(record, is_sunk):
    rows = NamedSharding(Mesh(jax.devices()[:4], ("d",)), P("d"))
    fn = jax.jit(lambda u: lax.scan(lambda u, _: (u + 1, record(u.sum(0))), u, length=100))
    u = jax.ShapeDtypeStruct((16, 1024), "f", sharding=rows)
    assert bool(collectives(compiled(fn, u))[0]) != is_sunk
    assert not collectives(compiled(fn, u, memory_limit="4MiB"))[0]
