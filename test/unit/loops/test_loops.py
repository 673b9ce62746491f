"""Check collective-pipeline on loops inside `shard_map`: the benchmark's cases, and values that are easy to get
wrong.
"""

import importlib.util
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from loop_checks import PASS, assert_same, assert_stable, collectives, compiled, mesh, remarks

import hlopass

pytestmark = pytest.mark.usefixtures("quick_compiles")

ALL = ("a", "b")


def load_benchmark():
    """Import the benchmark of loops from its file."""
    spec = importlib.util.spec_from_file_location(
        "loops_benchmark", Path(__file__).parents[3] / "benchmarks/sharding/loops.py"
    )
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.slow
@pytest.mark.parametrize("workload", [*load_benchmark().workloads(16)], ids=lambda workload: workload.name)
def test_workload(workload):
    stock, arguments = workload.compile()
    with hlopass.enable(strict=True):
        rewritten, _ = workload.compile()
    np.testing.assert_allclose(rewritten(*arguments), stock(*arguments), rtol=1e-4, atol=1e-4)
    assert len(collectives(rewritten)[0]) == (workload.name in ("must_stay", "gathered_weights"))


def on_each_device(fn):
    """Return a jitted function that runs `fn` on each device. Its arguments and results have one row for each
    device.
    """

    def local(*args):
        return jax.tree.map(lambda result: result[None], fn(*(arg[0] for arg in args)))

    return jax.jit(jax.shard_map(local, mesh=mesh(), in_specs=P(ALL), out_specs=P(ALL), check_vma=False))


def summing(term):
    """Return a program of `xs` and `factor` that sums `term(x, factor)` over the trips, starting from `factor`."""
    return on_each_device(lambda xs, factor: lax.scan(lambda c, x: (c + term(x, factor), None), factor, xs)[0])


def check_moves(fn, *args, moves, **options):
    """Assert that the pass rewrites `fn` exactly if `moves` is true, and keeps its values. Return the refusals."""
    moved, stayed = remarks(fn, *args, **options)
    assert bool(moved) == moves, stayed
    assert_same(compiled(fn, *args, **options)(*args), fn(*args))
    return stayed


def integers(*shape, dtype=np.float32):
    """Return small whole numbers, whose sums are exact in any order, with an array of `shape` for each of 8 devices."""
    return np.random.default_rng(0).integers(-3, 4, (8, *shape)).astype(dtype)


PER_DEVICE = np.arange(8, dtype=np.float32)


def test_an_integer_factor_may_differ_between_devices():
    fn = summing(lambda x, factor: lax.psum(x, ALL) * factor)
    check_moves(fn, integers(5, dtype=np.int32), PER_DEVICE.astype(np.int32), moves=True)


def test_a_float_factor_moves_only_with_fast_math():
    fn = summing(lambda x, factor: lax.psum(x, ALL) * factor)
    (reason,) = check_moves(fn, integers(5), np.where(PER_DEVICE == 1, np.float32("inf"), PER_DEVICE), moves=False)
    assert "fast_math" in reason
    check_moves(fn, integers(5), PER_DEVICE, moves=True, fast_math=True)


@pytest.mark.parametrize("factor", [0.0, np.inf, np.nan, 1e-30])
def test_a_constant_factor_that_is_zero_or_not_finite_stays(factor):
    # The last one is zero only as a float16.
    fn = summing(lambda x, _: lax.psum(x, ALL) * jnp.float32(factor).astype(jnp.float16))
    check_moves(fn, integers(5, dtype=np.float16), PER_DEVICE.astype(np.float16), moves=False)


def test_a_mean_of_huge_terms_does_not_overflow():
    xs = np.zeros((8, 16), np.float32)
    xs[0] = 2.0**126
    check_moves(summing(lambda x, _: lax.psum(x, ALL) / 16), xs, np.zeros(8, np.float32), moves=True)


def test_a_nan_reaches_only_its_own_element_and_group():
    xs = integers(5, 3)
    xs[0, 2, 1], xs[5, 1, 0] = np.nan, np.inf
    check_moves(summing(lambda x, _: lax.psum(x, "b")), xs, integers(3), moves=True)


def test_a_float_maximum_moves_only_with_fast_math():
    fn = on_each_device(lambda xs: lax.scan(lambda c, x: (jnp.maximum(c, lax.pmax(x, ALL)), None), -9.0, xs)[0])
    xs = integers(5) - 5
    check_moves(fn, xs, moves=True, fast_math=True)
    xs[3, 0], xs[3, 1] = np.nan, 100
    check_moves(fn, xs, moves=False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.bool_])
@pytest.mark.parametrize("operation", [lax.min, lax.max, lax.bitwise_and, lax.bitwise_or])
def test_other_operations_start_from_their_neutral_element(operation, dtype):
    def fn(xs):
        return lax.scan(lambda c, x: (operation(c, lax.all_gather(x, "a")), None), jnp.stack([xs[0]] * 2), xs)[0]

    check_moves(on_each_device(fn), integers(2, 4).astype(np.int8).astype(dtype), moves=True)


def test_an_integer_that_wraps_before_it_is_widened_stays():
    fn = summing(lambda x, _: lax.psum(x, ALL).astype(jnp.int32))
    check_moves(fn, np.full((8, 5), 100, np.int8), np.zeros(8, np.int32), moves=False)


def test_integer_division_stays():
    check_moves(
        summing(lambda x, _: lax.div(lax.psum(x, ALL), 3)),
        integers(5, dtype=np.int32),
        integers(dtype=np.int32),
        moves=False,
    )


def test_rounding_each_term_stays():
    fn = summing(lambda x, _: lax.psum(x, ALL).astype(jnp.float8_e4m3fn).astype(jnp.float32))
    check_moves(fn, integers(5) * 7, PER_DEVICE, moves=False)


def test_16_bit_floats_are_added_in_float32():
    # Each device's sum passes 256, where adding 1 to a bfloat16 does nothing.
    fn, args = summing(lambda x, _: lax.psum(x, ALL)), (np.ones((8, 320), jnp.bfloat16), np.zeros(8, jnp.bfloat16))
    assert_same(compiled(fn, *args)(*args), np.full(8, 320 * 8, jnp.bfloat16))


def test_complex_sums_move():
    check_moves(
        summing(lambda x, _: lax.ppermute(x, "a", [(0, 1)])), integers(5) * (1 + 2j), PER_DEVICE * 1j, moves=True
    )


def test_groups_may_run_different_numbers_of_trips():
    def fn(xs, start):
        trips = 3 * lax.axis_index("a")
        return lax.fori_loop(0, trips, lambda i, c: c + lax.pmean(xs[i], "b") * lax.psum(1.0, "b"), start)

    check_moves(on_each_device(fn), integers(5), PER_DEVICE, moves=True)


def test_an_index_that_differs_between_devices_stays():
    def fn(xs):
        return lax.fori_loop(0, 4, lambda i, c: c.at[(i + lax.axis_index("b")) % 4].set(lax.psum(xs[i], "b")), xs)

    check_moves(on_each_device(fn), integers(4), moves=False)


def test_other_terms_stay_in_the_sum():
    fn = summing(lambda x, factor: (x - lax.psum(x, "a")) / 4 - (lax.psum(x * x, "b") - lax.psum(x + factor, "a")))
    xs = integers(5)
    check_moves(fn, xs, PER_DEVICE, moves=True)
    assert collectives(compiled(fn, xs, PER_DEVICE))[0] == []


def test_a_collective_of_a_collective_moves_entirely():
    def fn(xs):
        def step(total, x):
            mixed = [lax.all_gather(lax.psum_scatter(y, "b", tiled=True), "a") for y in (x, x * x)]
            return total + mixed[0], mixed[1]

        return lax.scan(step, jnp.ones((2, 2)), xs)

    fn, xs = on_each_device(fn), integers(3, 8)
    check_moves(fn, xs, moves=True)
    assert collectives(compiled(fn, xs))[0] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "collective",
    [
        lambda x: lax.psum(x, "b"),
        lambda x: lax.all_gather(x, "b", axis=x.ndim - 1, tiled=True),
        lambda x: lax.psum_scatter(x, "b", scatter_dimension=x.ndim - 1, tiled=True),
        lambda x: lax.all_to_all(x, "b", x.ndim - 1, 0, tiled=True),
        lambda x: lax.ppermute(x, "b", [(0, 2), (2, 3)]),
    ],
)
def test_collectives_of_one_kind_are_combined(collective):
    def fn(xs):
        def step(total, x):
            return total + collective(x * 2), (collective(x), collective(x[0, :4]), collective(x.T[:, :4]))

        return lax.scan(step, jnp.zeros(jax.eval_shape(collective, xs[0]).shape), xs)

    fn, xs = on_each_device(fn), integers(3, 5, 8)
    check_moves(fn, xs, moves=True)
    # By default a sum across devices has a wider type than the stacks, and so is of another kind.
    inside, outside = collectives(compiled(fn, xs, fast_math=True))
    assert (len(inside), len(outside)) == (0, 1)


def test_collectives_over_automatic_axes_are_sunk_but_not_flattened():
    def local(xs):
        return lax.scan(lambda _, x: (None, (lax.psum(x, "a"), lax.psum(x * x, "a"))), None, xs)[1]

    fn = jax.jit(jax.shard_map(local, mesh=mesh(), in_specs=P(None, "a"), out_specs=P(), axis_names={"a"}))
    xs = jax.device_put(integers(6, 8), NamedSharding(mesh(), P(None, "a", "b")))
    check_moves(fn, xs, moves=True)
    inside, outside = collectives(compiled(fn, xs))
    assert (inside, set(outside)) == ([], {"all-reduce"})


def test_the_layers_of_a_model_are_never_gathered_all_at_once():
    def fn(shards, xs):
        def step(total, x):
            for shard in shards:
                x = jnp.tanh(x @ lax.all_gather(shard, ALL, tiled=True))
            return total + x, None

        return lax.scan(step, xs[0], xs)[0]

    fn, args = on_each_device(fn), (integers(5, 2, 16), integers(3, 16))
    moved, stayed = remarks(fn, *args, memory_limit=2 * 16 * 16 * 4)
    assert (len(moved), len(stayed)) == (2, 3)
    assert_stable(fn, *args, changes=True, memory_limit=2 * 16 * 16 * 4)


def test_ops_that_opt_out_stay():
    def term(x, _):
        with hlopass.leave_alone():
            return lax.psum(x, ALL)

    (reason,) = check_moves(summing(term), integers(5), PER_DEVICE, moves=False)
    assert "leave_alone" in reason


def test_a_loop_that_prints_stays():
    def term(x, _):
        jax.debug.callback(lambda: None)
        return lax.psum(x, ALL)

    moved, (reason,) = remarks(summing(term), integers(5), PER_DEVICE, passes=f"{PASS}{{forward backward}}")
    assert not moved
    assert "side effects" in reason
