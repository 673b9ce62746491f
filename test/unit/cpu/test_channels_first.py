"""Checks that `conv-sink-transposes` changes no value, wherever its borders fall, and that it leaves few transposes.

All values are small whole numbers, so that sums are exact in any order.
"""

import itertools
import json
import math
import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_checks import lower, whole_numbers
from jax import lax
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils import find_ops
from hlopass.dialect_utils.ir.min_cut import SINK, SOURCE, FlowEdge, sink_side
from hlopass.passes.cpu_passes import conv_sink_transposes
from hlopass.passes.cpu_passes.conv_sink_transposes import placement
from hlopass.passes.cpu_passes.conv_sink_transposes.views import FeatureSpan, view_of
from hlopass.passes.lib.cpu.runtime.description import description_of, kernel_ops
from hlopass.passes.lib.manager.options import Options
from hlopass.passes.lib.manager.pipeline import resolve_pipeline

pytestmark = pytest.mark.usefixtures("quick_compiles")
PASS = "conv-sink-transposes"
FEATURES = 16
DRAWS = int(os.environ.get("HLOPASS_DRAWS", 3))


@pytest.fixture(autouse=True)
def every_layer_gets_a_kernel(monkeypatch):
    monkeypatch.setattr(conv_sink_transposes, "_is_worth_a_kernel", lambda *_: True)


def cut_at_random(monkeypatch, staying_share):
    """Replace the minimum cut by one that leaves this share of the nodes as they are. Any cut must keep the values."""
    rng = np.random.default_rng(0)
    monkeypatch.setattr(placement, "sink_side", lambda _, count: set(np.flatnonzero(rng.random(count) < staying_share)))


@jax.custom_vjp
def small(x):
    """Keep a tensor small, and its cotangent too."""
    return x % 5 - 2


small.defvjp(lambda x: (x % 5 - 2, None), lambda _, cotangent: (cotangent % 3 - 1,))


def layer(x, kernel):
    """Apply a channels-first convolution of any rank."""
    return small(lax.conv(x, kernel, (1,) * (x.ndim - 2), "SAME"))


def layouts_of_layers(lowered):
    """Return, for each convolution but the kernel gradients, whether its input has its features last."""
    ops = find_ops(lowered.compiler_ir(), stablehlo.ConvolutionOp)
    numbers = [stablehlo.ConvDimensionNumbers(op.dimension_numbers) for op in ops]
    return [each.input_feature_dimension > 1 for each in numbers if each.input_batch_dimension == 0]


def checked_lowering(fn, *args):
    """Assert that the pass rewrites `fn` and changes no value or sharding, and return the lowering."""
    lowered = lower(fn, *args, kernels=True, passes=PASS)
    assert any(layouts_of_layers(lowered))
    results, expected = (jax.tree.leaves(run(*args)) for run in (lowered.compile(), jax.jit(fn)))
    for ours, stock in zip(results, expected, strict=True):
        np.testing.assert_array_equal(ours, stock, strict=True)
        assert ours.sharding.is_equivalent_to(stock.sharding, stock.ndim)
    return lowered


def drawn_steps(rng, shape, kernel):
    """Return functions from two tensors of `shape` to a third, with random parameters. Each has other kinds of op."""
    batch, _, *sizes = shape
    rank = len(shape)
    axis = int(rng.integers(1, rank))
    matrix = kernel.reshape(FEATURES, FEATURES, -1)[..., 0]
    window = (1, 1, *rng.integers(2, 4, len(sizes)).tolist())
    starts = jnp.int32(matrix[0, :rank] + 2)

    def fitted(x):
        """Slice and pad a tensor to `shape`."""
        x = x[tuple(map(slice, shape))]
        return jnp.pad(x, [(0, wanted - size) for wanted, size in zip(shape, x.shape, strict=True)])

    def group_norm(a, b):
        groups = a.reshape(batch, 4, -1)
        return jnp.flip(groups - small(groups.sum(2, keepdims=True)), 2).reshape(shape)

    def attention(a, b):
        a, b = (x.reshape(batch, FEATURES, -1) for x in (a, b))
        return jnp.einsum("nij,ncj->nci", small(jnp.einsum("nci,ncj->nij", a, b)), b).reshape(shape)

    def loop(a, b):
        last, stacked = lax.scan(lambda x, y: (layer(x + y, kernel), x), a, jnp.stack([a, b]))
        return last + stacked[1]

    return [
        group_norm,
        attention,
        loop,
        lambda a, b: jax.checkpoint(lambda a: jax.nn.relu(layer(a, kernel)))(a) + jax.nn.relu(b),
        lambda a, b: lax.cond(starts[0] > 1, jnp.add, lambda a, b: layer(b, kernel), a, b),
        lambda a, b: a * b.max(axis, keepdims=True) + lax.broadcasted_iota(a.dtype, shape, axis),
        lambda a, b: fitted(jnp.concatenate([lax.slice_in_dim(a, 0, None, 2, axis), b], axis)),
        lambda a, b: fitted(lax.reduce_window(a, -np.inf, lax.max, window, (1, 1, *[2] * len(sizes)), "SAME")),
        lambda a, b: fitted(lax.reduce_window(a, 0.0, lax.add, window, window, "SAME")),
        lambda a, b: fitted(jax.image.resize(a, (*shape[:-1], 2 * shape[-1]), "nearest")),
        lambda a, b: lax.dynamic_update_slice(b, lax.dynamic_slice(a, starts, (1, 12, *window[2:])), starts[::-1]),
        lambda a, b: jnp.einsum("oc,nc...->no...", matrix, a),
        lambda a, b: jnp.moveaxis(small(jnp.moveaxis(a, 1, -1) @ matrix), -1, 1),
        lambda a, b: a.reshape(batch, 2, -1, *sizes).swapaxes(1, 2).reshape(shape),
        lambda a, b: a + jnp.argmax(b, 1, keepdims=True),
    ]


@pytest.mark.parametrize("seed", range(DRAWS))
def test_drawn_networks_and_their_gradients_keep_their_values(seed, monkeypatch):
    """Three seeds in a row use each kind of step once. Their sizes are often equal, so that a swap would verify."""
    sizes = [(FEATURES,), (4, 4), (3, 4, 3)][(seed + seed // 3) % 3]
    shape = (1 + seed % 2, FEATURES, *sizes)
    if seed % 3:
        cut_at_random(monkeypatch, staying_share=0.1 * (seed % 3 - 1))

    def network(x, kernel):
        rng = np.random.default_rng(seed)
        steps = drawn_steps(rng, shape, kernel)[seed % 3 :: 3]
        values = [layer(x, kernel)]
        for index in rng.permutation(len(steps)):
            values.append(small(steps[index](values[-1], values[rng.integers(len(values))])))
        return layer(values[-1], kernel)

    def step(x, kernel):
        y, back = jax.vjp(network, x, kernel)
        return y, back(y)

    checked_lowering(step, *whole_numbers(shape, (FEATURES, FEATURES, *[3] * len(sizes)), seed=seed))


def test_near_misses_keep_their_values_even_if_all_else_moves(monkeypatch):
    cut_at_random(monkeypatch, staying_share=0)
    shape = 2, FEATURES, 4, 4

    def pool_over_channels_and_rows(y):
        pooled, back = jax.vjp(lambda y: lax.reduce_window(y, -np.inf, lax.max, (1, 2, 2, 1), (1,) * 4, "VALID"), y)
        return back(jnp.ones_like(pooled))

    def last_channel_with_a_one(y):
        channels = lax.broadcasted_iota("int32", shape, 1) * (y == 1)
        return lax.reduce(channels, 0, lambda a, b: lax.select(b > 0, b, a), (1, 2))

    def gathered_into_features(y):
        """Make features from an axis that counts windows, which another such axis follows."""
        rows = np.arange(6).reshape(2, 3, 1) % 4
        numbers = lax.GatherDimensionNumbers((0, 2), (2,), (2,))
        return lax.gather(y[:, :8, 0], rows, numbers, (2, 8, 1)).reshape(2, FEATURES, 3, 1)

    near_misses = [
        pool_over_channels_and_rows,
        lambda y: layer(gathered_into_features(y), jnp.ones((8, FEATURES, 1, 1))),
        last_channel_with_a_one,
        # These act along an axis that holds both features and positions.
        lambda y: y.reshape(2, -1)[:, 3:131],
        lambda y: jnp.pad(y.reshape(2, 4, -1), ((0, 0), (0, 0), (1, 0))),
        lambda y: lax.reduce_window(y.reshape(32, -1), 0.0, lax.add, (2, 1), (1, 1), "VALID"),
        lambda y: jnp.concatenate([y.reshape(2, -1)] * 2, 1),
        lambda y: lax.dynamic_slice(y.reshape(2, -1), (0, jnp.int32(y[0, 0, 0, 0] + 3)), (2, 128)),
        lambda y: y.reshape(2, 4, -1).swapaxes(0, 2),
        # A new axis comes between two that hold features.
        lambda y: jnp.concatenate([y.reshape(2, 4, 1, 4, 16), -y.reshape(2, 4, 1, 4, 16)], 2) + 1,
        # Two layers disagree about where the features are.
        lambda y: layer(y.reshape(1, 32, 4, 4) * 2, jnp.ones((8, 32, 1, 1))),
        lambda y: lax.bitcast_convert_type(y, "int16"),
        lambda y: y[:, np.array([3, 1, 1, 0, 9, 8, 7, 7])],
    ]

    def fn(x, kernel):
        # Each gets a layer of its own, and they share no function, so that none can keep another from moving.
        return [near_miss(lax.clamp(-2.0, lax.conv(x, kernel, (1, 1), "SAME"), 2.0)) for near_miss in near_misses]

    checked_lowering(fn, *whole_numbers(shape, (FEATURES, FEATURES, 1, 1)))


def test_only_the_shards_of_a_manual_region_move():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "d")
    x, kernel = whole_numbers((4, 32, 3, 5), (32, 32, 1, 1))

    def network(x, kernel):
        return layer(jax.nn.relu(layer(x, kernel)), kernel)

    def fn(x, kernel):
        manual = jax.shard_map(network, mesh=mesh, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d"))
        return network(x, kernel), manual(x, kernel)

    lowered = checked_lowering(fn, jax.device_put(x, jax.NamedSharding(mesh, jax.P("d"))), kernel)
    assert layouts_of_layers(lowered) == [False, False, True, True]


def test_a_step_of_equinox_layers_transposes_no_activation():
    def at_each_pixel(function):
        return jax.vmap(jax.vmap(function, 1, 1), 1, 1)

    def loss(x):
        keys = iter(jax.random.split(jax.random.key(0), 4))
        h = eqx.nn.GroupNorm(4, 32)(eqx.nn.Conv2d(3, 32, 3, key=next(keys))(x))
        h = eqx.nn.MaxPool2d(2, 2)(jax.nn.relu(h))
        h = h + at_each_pixel(eqx.nn.Linear(32, 32, key=next(keys)))(at_each_pixel(eqx.nn.LayerNorm(32))(h))
        h = jnp.concatenate([h, eqx.nn.Conv2d(32, 32, 3, padding=1, padding_mode="CIRCULAR", key=next(keys))(h)])
        return eqx.nn.Conv2d(64, 32, 1, key=next(keys))(h).max()

    x = jax.ShapeDtypeStruct((5, 3, 16, 20), "float32")
    lowered = lower(jax.grad(lambda x: jax.vmap(loss)(x).sum()), x, kernels=True, passes=PASS)
    assert layouts_of_layers(lowered) == [False, *[True] * 5]
    transposes = find_ops(lowered.compiler_ir(), stablehlo.TransposeOp)
    assert [op for op in transposes if math.prod(op.result.type.shape) > 32 * 32] == []


@pytest.mark.usefixtures("every_rewrite_pays")
def test_a_network_gets_the_kernels_that_it_gets_channels_last():
    def step(x, kernel, layout):
        def network(x, kernel):
            axes = tuple(axis for axis, name in enumerate(layout) if name != "C")
            for _ in range(2):
                y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, (layout, "HWIO", layout))
                x = jax.nn.relu(x + y - y.max(axes, keepdims=True) + 30)
            return x.sum()

        return jax.grad(network, 1)(x, kernel)

    x, kernel = whole_numbers((4, 32, 20, 24), (3, 3, 32, 32))
    first = lower(lambda x, kernel: step(x, kernel, "NCHW"), x, kernel, kernels=True)
    last = lower(lambda x, kernel: step(x, kernel, "NHWC"), np.moveaxis(x, 1, -1), kernel, kernels=True)
    first_kernels, last_kernels = (
        [str(json.loads(description_of(op))["kernel"]) for op in kernel_ops(each.compiler_ir())]
        for each in (first, last)
    )
    assert len(first_kernels) >= 5
    assert sorted(first_kernels) == sorted(last_kernels)


def test_the_pass_runs_before_the_forms_wherever_it_is_listed():
    steps = resolve_pipeline(Options(passes=f"cse,conv-select-form,conv-fuse-padding,{PASS}"))
    assert [step.name for step in steps] == ["cse", PASS, "conv-select-form", "conv-fuse-padding"]


def test_a_view_is_the_tensor_with_its_features_last():
    span = FeatureSpan(2, 12, 35)
    assert view_of((2, 12, 5, 7), span).shape == [2, 5, 7, 12]
    assert view_of((2, 3, 140), span).shape == [2, 35, 3, 4]
    assert view_of((24, 1, 35), span).shape == [2, 1, 35, 12]
    assert view_of((24, 1, 35), span).span == span
    assert view_of((2, 35, 12), span) is None


def test_the_minimum_cut_is_the_cheapest_with_the_smallest_sink_side():
    rng = np.random.default_rng(0)
    for _ in range(50):
        edges = [FlowEdge(*rng.choice(6, 2, replace=False).tolist(), int(rng.integers(4))) for _ in range(14)]
        edges.append(FlowEdge(2, 3, None))

        def cost(side, edges=edges):
            cut = [edge.bytes for edge in edges if edge.head in side and edge.tail not in side]
            return math.inf if None in cut else sum(cut)

        sides = [{SINK, *others} for count in range(5) for others in itertools.combinations(range(2, 6), count)]
        assert SOURCE not in (found := sink_side(edges, 6))
        assert found == min(sides, key=cost)
