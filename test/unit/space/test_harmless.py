"""With the default pipeline, a sharded program is no worse than in stock: in shardings, bytes, memory and flops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.mlir.dialects import sdy, stablehlo
from space_checks import assert_right, compiled, field, has_region, lowered, placed, temporaries, traffic

import hlopass
from benchmarks.sharding.space.grids import convolve
from benchmarks.sharding.space.programs import mesh_of
from benchmarks.sharding.space.routine import ROUTINES
from hlopass.dialect_utils import find_ops

pytestmark = pytest.mark.usefixtures("quick_compiles")


def abstract_field(shape, *spec):
    """Return a sharded float32 argument with no data, for programs that are only lowered or compiled."""
    return jax.ShapeDtypeStruct(shape, "f", sharding=jax.NamedSharding(mesh_of(), P(*spec)))


def stock_and_ours(fn, *args, **options):
    """Return `fn` compiled without hlopass, and with the default pipeline."""
    return [compiled(fn, *args, passes=passes, **options) for passes in ("", "default")]


def remarks(fn, *args):
    """Return all remarks of the default pipeline, in one string."""
    return " | ".join(row.message for row in hlopass.explain(fn, *args).rows)


def heat(u):
    """Apply a periodic five-point stencil."""
    return u + sum(jnp.roll(u, by, axis) for by in (1, -1) for axis in (0, 1))


def doubled(u):
    """Double the size of dimensions 1 and 2. Stock JAX loses their sharding here."""
    return jax.image.resize(u, (*u.shape[:1], *(2 * size for size in u.shape[1:3]), *u.shape[3:]), "nearest")


@pytest.mark.parametrize(
    "fn",
    [
        lambda u: jax.image.resize(u, (8, 8), "linear"),
        lambda u: jax.image.resize(u, (64, 64), "nearest"),
        lambda u: (v := jnp.roll(u, 1, 0)) + v.T,
        lambda u: (u[2:] + u[:-2], heat(u)[3], heat(u).sum(0)),
        lambda u: jnp.pad(u, 2, "reflect")[::-1],
        lambda u: u[jnp.arange(32) // 2],
    ],
)
def test_a_result_has_the_sharding_that_stock_gives_it(fn):
    u = field((32, 32))
    stock, ours = (jax.tree.leaves(executable(u)) for executable in stock_and_ours(fn, u))
    for wanted, found in zip(stock, ours, strict=True):
        assert found.sharding.is_equivalent_to(wanted.sharding, wanted.ndim)
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_explain_says_how_to_keep_a_result_sharded_and_that_works():
    fn, u = lambda u: doubled(u + jnp.roll(u, 1, 1)), field((1, 64, 32, 2), (None, "x", "y"))
    assert "result 0 is gathered, as in stock JAX" in remarks(fn, u) and "state out_shardings" in remarks(fn, u)
    assert "gathered" not in remarks(jax.jit(fn, out_shardings=u.sharding), u)
    assert set(assert_right(fn, u, passes="default", results=u.sharding)[1]) == {"collective-permute"}


@pytest.mark.parametrize("method", ["nearest", "linear"])
@pytest.mark.parametrize("shape", [(1024, 512), (512, 1024), (256, 256)])
def test_a_resize_with_a_stated_result_exchanges_only_halos(shape, method):
    u = abstract_field((512, 512), "x", "y")
    executable = compiled(lambda u: jax.image.resize(u, shape, method), u, passes="default", results=u.sharding)
    assert set(traffic(executable)[1]) <= {"collective-permute"}


@pytest.mark.parametrize(("features", "max_ratio"), [((4, 32), 1), ((32, 1), 0.2)])
def test_a_replicated_result_is_gathered_where_it_is_narrowest(features, max_ratio):
    args = field((1, 64, 64, features[0]), (None, "x", "y")), field((3, 3, *features), ())
    stock, ours = stock_and_ours(lambda x, kernel: convolve(doubled(x), kernel), *args)
    assert traffic(ours)[0] <= max_ratio * traffic(stock)[0]
    np.testing.assert_array_equal(ours(*args), stock(*args))


def test_nothing_is_gathered_twice_for_the_empty_parts_of_a_pad():
    def fn(x, kernel):
        return convolve(jnp.pad(doubled(x + jnp.roll(x, 1, 1)), [(0, 0), (1, 1), (1, 1), (0, 0)], "edge"), kernel)

    x, kernel = field((1, 64, 64, 4), (None, "x", "y")), field((3, 3, 4, 32), ())
    # The doubled field alone has four times the bytes of `x`.
    assert assert_right(fn, x, kernel)[0] < 3 * x.nbytes


def test_dead_ops_without_a_rule_get_nothing_gathered():
    """`jnp.pad` leaves such ops behind, and stock has their operand replicated after the resize."""

    def fn(x, kernel):
        return convolve(
            doubled(jnp.pad(doubled(x), [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")[:, 1:-1, 1:-1]), kernel, "SAME"
        )

    x, kernel = field((1, 16, 16, 2), (None, "x", "y")), field((3, 3, 2, 16), ())
    assert set(assert_right(fn, x, kernel, passes="default", results=x.sharding)[1]) == {"collective-permute"}


@pytest.mark.parametrize(
    ("fn", "shape", "reason"),
    [
        (lambda u: jnp.roll(u, 1, 0), (64, 64), "XLA is expected to move 128 bytes, and a region would move 128"),
        (ROUTINES["tiny_multigrid"].function, (64, 64), "a region would take 200 collectives for XLA's"),
        (lambda u: (v := u.at[1:-1].set(u[2:] + u[:-2])) + v.T, (64, 64), "shardings conflict on the way to result 0"),
    ],
)
def test_a_region_that_would_not_pay_is_not_made(fn, shape, reason):
    u = abstract_field(shape, "x", "y")
    assert has_region(fn, u) and not has_region(fn, u, passes="default")
    assert reason in remarks(fn, u)


def test_many_small_halos_pay_on_a_larger_grid():
    assert has_region(ROUTINES["tiny_multigrid"].function, abstract_field((1024, 1024), "x", "y"), passes="default")


@pytest.mark.parametrize("rest", [lambda y: y, jnp.sum])
def test_a_pad_on_which_xla_aborts_gets_a_region_whatever_it_moves(rest):
    def fn(u):
        return rest(lax.pad(u, 0.0, [(-1, 1, 1), (0, 0, 0)]))

    assert has_region(fn, field(), passes="default")
    assert_right(fn, field(), passes="default")


@pytest.mark.slow
@pytest.mark.parametrize("name", ROUTINES)
def test_a_routine_program_moves_holds_and_writes_no_more_than_stock(name):
    routine = ROUTINES[name]
    stock, ours = stock_and_ours(routine.function, abstract_field(routine.shape, *routine.spec), donates=True)
    assert traffic(ours)[0] <= 1.01 * traffic(stock)[0]
    assert temporaries(ours) <= 1.05 * temporaries(stock) + 4096


@pytest.mark.parametrize(
    "fn",
    [
        lambda u: (v := u.at[0].set(u[1])).at[:, -1].set(v[:, -2]),
        lambda u: u.at[254:258, 5:7].add(1),
        lambda u: lax.fori_loop(0, 5, lambda i, u: u.at[-1].set(u[-2] + i), u),
    ],
)
def test_a_small_update_stays_in_place(fn):
    u = field((1024, 512))
    executable = compiled(fn, u, donates=True)
    # A select over the whole shard would read and write all of its 256 KiB.
    assert has_region(fn, u) and executable.cost_analysis()["flops"] < 256 * 256 / 4
    assert temporaries(executable) < 16 << 10 and "dynamic-update-slice" in executable.as_text()
    assert_right(fn, u)


def test_a_field_of_iotas_is_not_computed_again_for_each_consumer():
    def fn(u):
        made = (lax.broadcasted_iota(int, u.shape, 0) * lax.broadcasted_iota(int, u.shape, 1) % 5).astype(u.dtype)
        for _ in range(5):
            wide = jnp.pad(made, 1)
            made = wide[2:, 1:-1] + wide[:-2, 1:-1] - wide[1:-1, 2:] - wide[1:-1, :-2]
        return made * heat(u)

    u = field((128, 128))
    stock, ours = (compiled(fn, u, passes=passes) for passes in ("", "space-partition"))
    assert has_region(fn, u) and ours.cost_analysis()["flops"] <= 1.5 * stock.cost_analysis()["flops"]
    np.testing.assert_array_equal(ours(u), stock(u))


@pytest.mark.parametrize(
    "fn",
    [
        lambda u: u.at[1:-1].set(u[2:] + u[:-2]),
        lambda u: u.at[1::2].add(u[:-1:2]),
        lambda u: jnp.pad(u[3:], (1, 2), constant_values=1) * u,
    ],
)
def test_no_constant_is_as_long_as_the_grid(fn):
    module = lowered(fn, abstract_field((1 << 22,), ("x", "y"))).as_text()
    assert "sdy.manual_computation" in module and len(module) < 20_000


@pytest.mark.parametrize("rows", [512, 509])
@pytest.mark.parametrize("rest", [lambda noisy, u: noisy + heat(u), lambda noisy, _: heat(noisy)])
def test_noise_is_never_stored_whole(rest, rows):
    def fn(u, key):
        return rest(u[:rows] + jax.random.uniform(key, (rows, 512)), u[:rows]).sum(0)

    args = abstract_field((512, 512), "x", "y"), jax.random.key(0, impl="rbg")
    assert has_region(fn, *args) and temporaries(compiled(fn, *args)) < 4 * rows * 512


def test_a_wide_pad_that_is_cropped_again_is_not_stored():
    fn, u = lambda u: heat(jnp.pad(u, 64))[64:-64, 64:-64], field((512, 512))
    stock, ours = stock_and_ours(fn, u)
    assert temporaries(ours) <= 0.75 * temporaries(stock)
    assert_right(fn, u)


def test_an_array_on_the_host_stays_out_of_regions():
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[], names_which_can_be_offloaded=["u"], offload_src="device", offload_dst="pinned_host"
    )

    @functools.partial(jax.checkpoint, policy=policy)
    def layer(u):
        return jnp.sin(checkpoint_name(u[2:] + u[:-2], "u"))

    with hlopass.enable(passes="space-partition", strict=True):
        module = (
            jax.jit(jax.grad(lambda u: layer(layer(u)).sum()))
            .trace(abstract_field((64, 8), "x"))
            .lower(lowering_platforms=("cuda",))
            .compiler_ir()
        )
    placements = [
        op
        for op in find_ops(module, stablehlo.CustomCallOp)
        if "pinned_host" in str(op.attributes["mhlo.frontend_attributes"])
    ]
    users = {use.owner.name for op in placements for use in op.result.uses}
    assert len(placements) == 2 and find_ops(module, sdy.ManualComputationOp)
    assert users <= {"stablehlo.optimization_barrier", "stablehlo.custom_call"}


@pytest.mark.parametrize("passes", ["space-partition", "conv-partition-parallel-dims"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(("length", "taps", "dilation"), [(16, 9, 1), (30, 3, 1), (29, 4, 3), (43, 38, 1)])
def test_a_nan_or_an_infinity_reaches_only_the_results_that_read_it(length, taps, dilation, poison, passes):
    """The devices do not divide the taps that are summed over, in a long filter or in a short filter's gradient."""
    time = placed(np.zeros((1, 1, 8)), None, None, ("x", "y")).sharding

    def fn(kernel, x, constrain):
        def layer(kernel):
            return lax.conv_general_dilated(constrain(x), kernel, (1,), "VALID", rhs_dilation=(dilation,))

        y, pull = jax.vjp(layer, kernel)
        return y, pull(jnp.ones_like(y))

    kernel, x = np.ones((1, 1, taps), "f"), np.ones((1, 1, length), "f")
    x[..., -1] = poison
    sharded = functools.partial(fn, constrain=lambda x: lax.with_sharding_constraint(x, time))
    assert has_region(sharded, kernel, x, passes=passes)
    results = compiled(sharded, kernel, x, passes=passes)(kernel, x), fn(kernel, x, lambda x: x)
    for ours, unsharded in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_array_equal(ours, unsharded)
