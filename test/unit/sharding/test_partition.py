"""conv-partition-parallel-dims, alone and in the default pipeline, against unsharded results."""

# ruff: noqa: F811  (tests name the imported fixture)
import functools
import math
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.mlir.dialects import stablehlo
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from sharded_draws import count_collectives, draw_agreeing, draw_any, draw_mesh, lower_draws, partitioner, reference  # noqa: F401

import hlopass
from hlopass.dialect_utils import ModuleShardings, find_ops

pytestmark = pytest.mark.usefixtures("quick_compiles")

_workloads = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/programs/sharded_convolutions.py"))
WORKLOADS, layer, rows = _workloads["WORKLOADS"], _workloads["layer"], _workloads["rows"]
ALONE = "conv-partition-parallel-dims"
GATHERS = {"all-gather", "all-to-all"}


def lower(jitted, *arguments, passes=None, platform="cpu"):
    with hlopass.enable(passes=passes, strict=True):
        return jitted.trace(*arguments).lower(lowering_platforms=(platform,))


def assert_local(lowered, but=0):
    """The rewrite fired, in the dialect that came in, and on all convolutions but so many."""
    text, module = lowered.as_text(), lowered.compiler_ir()
    assert ("sdy.manual_computation" in text) == jax.config.jax_use_shardy_partitioner
    assert ("mhlo.sharding" in text) == ("@SPMDFullToShardShape" in text) != ("sdy." in text)
    assert list(map(ModuleShardings(module).is_local, find_ops(module, stablehlo.ConvolutionOp))).count(False) <= but


def assert_same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def integers(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, shape).astype(dtype) for shape in shapes]


def on(mesh, *specs):
    return tuple(NamedSharding(mesh, spec) for spec in specs)


def line():
    return Mesh(jax.devices(), "d")


def grid():
    return Mesh(np.reshape(jax.devices(), (2, 4)), ("m", "d"))


def run(function, arguments, shardings, results=None, plain=None):
    """Compares the default pipeline with the unsharded run, and returns the collectives."""
    options = {} if results is None else {"out_shardings": results}
    lowered = lower(jax.jit(function, in_shardings=shardings, **options), *arguments)
    assert_local(lowered)
    compiled = lowered.compile()
    assert_same(compiled(*arguments), jax.jit(plain or function)(*arguments))
    return count_collectives(compiled)


def gradients(function):
    return jax.grad(lambda x, kernel: jnp.square(function(x, kernel)).sum(), (0, 1))


@functools.cache
def unsharded_result(name):
    return WORKLOADS[name].unsharded()(*WORKLOADS[name].arguments())


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name, partitioner):
    workload = WORKLOADS[name]
    arguments, seen = workload.arguments(), set()
    for passes, platform in [(ALONE, "cpu"), (None, "cpu"), (None, "cuda")][partitioner == "gspmd" :]:
        lowered = lower(workload.sharded(), *arguments, passes=passes, platform=platform)
        if (text := lowered.as_text()) in seen:
            continue
        seen.add(text)
        assert_local(lowered, but=name == "per_example_gradient")  # Its forward pass is dense and data-parallel.
        compiled = lowered.compile()
        assert_same(compiled(*arguments), unsharded_result(name))
        collectives = count_collectives(compiled)
        assert workload.may_gather or not collectives.keys() & GATHERS
        assert ("collective-permute" in collectives) == (name == "halo_4d_gradient") or workload.may_gather


@pytest.mark.parametrize("name", ["c_gradient", "uneven_gradient", "few_groups_feature_gradient", "halo_4d_gradient"])
def test_a_second_run_changes_nothing(name, partitioner):
    workload = WORKLOADS[name]
    once = hlopass.optimize(workload.sharded().lower(*workload.arguments()).as_text(), platform="cpu")
    assert str(hlopass.optimize(once, platform="cpu")) == str(once)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("draw", [draw_agreeing, draw_any])
def test_random_convolutions(draw, seed, partitioner):
    rng = np.random.default_rng([seed, partitioner == "gspmd"])
    mesh = draw_mesh(rng)
    draws = [draw(rng, mesh) for _ in range(4)]
    arguments = [each.arguments(rng) for each in draws]
    passes, platform = [(ALONE, "cpu"), (None, "cpu"), (None, "cuda")][seed % 3]
    with hlopass.enable(passes=passes, strict=True):
        lowered = lower_draws(draws, mesh, arguments, sharded_borders=draw is draw_agreeing, platform=platform)
    assert "sdy.manual_computation" in lowered.as_text() or "@SPMDFullToShardShape" in lowered.as_text()
    compiled = lowered.compile()
    for each, operands, result in zip(draws, arguments, compiled(arguments), strict=True):
        np.testing.assert_array_equal(result, reference(each.conv, each.layout, *operands), str(each))
    assert draw is draw_any or not count_collectives(compiled).keys() & GATHERS


@pytest.mark.parametrize(
    "window",
    [
        {"window_strides": [1], "padding": "VALID"},
        {"window_strides": [2], "padding": "SAME"},
        {"window_strides": [1], "padding": [(2, 3)], "lhs_dilation": [2]},
        {"window_strides": [1], "padding": [(16, 0)], "rhs_dilation": [4]},
    ],
    ids=["shards drift", "odd shards of a stride", "transposed", "halo of three shards"],
)
def test_halos(window, partitioner):
    function = functools.partial(lax.conv_general_dilated, dimension_numbers=("NWC", "WIO", "NWC"), **window)
    shardings = on(grid(), P("m", "d"), P())
    collectives = run(gradients(function), integers((2, 24, 3), (5, 3, 2)), shardings, shardings)
    assert collectives.keys() == {"collective-permute", "all-reduce"}


def test_a_constant_kernel(partitioner):
    def stencil(x):
        return layer(x, jnp.flip(np.arange(9, dtype=np.float32).reshape(3, 3, 1, 1) % 3, 0))

    collectives = run(stencil, integers((2, 8, 16, 1)), on(grid(), P(None, "m", "d")))
    assert collectives.keys() == {"collective-permute"}


def test_two_parallel_dimensions_on_two_axes(partitioner):
    def locally_connected(x, kernel):
        return lax.conv_general_dilated(x, kernel, (3, 1), [(0, 0)] * 2, (4, 8), (1, 7), ("NHWC", "HWIO", "NHWC"))

    shardings = on(grid(), P(None, "m", "d"), P("m", "d"))
    assert not run(gradients(locally_connected), integers((3, 4, 8, 2), (4, 8, 2, 5)), shardings, shardings)


def test_a_sharded_kernel_carries_on_to_the_next_layer(partitioner):
    def two_layers(x, kernel):
        return rows(rows(x, kernel, encoding="a"), jnp.flip(kernel, 1), encoding="c")

    x, kernel, result = on(line(), P(), P("d"), P(None, "d"))
    assert not run(two_layers, integers((2, 8, 5, 3), (8, 3, 3, 3)), (x, kernel), result)


def test_in_loops_and_branches(partitioner):
    def recurrent(x, kernel):
        def step(x, flag):
            return lax.cond(flag, lambda x: jnp.clip(rows(x, kernel, encoding="b"), -2, 2), jnp.negative, x), None

        return lax.scan(step, x, jnp.array([True, False, True]))[0]

    shardings = on(line(), P(None, "d"), P("d"))
    assert not run(gradients(recurrent), integers((2, 8, 5, 3), (8, 3, 3, 3)), shardings, shardings)


def test_a_function_called_with_different_shardings(partitioner):
    inner = jax.jit(layer)
    outer = jax.jit(lambda x, kernel: inner(x, kernel) + inner(-x, 2 * kernel))
    by_batch, whole, by_group = on(line(), P("d"), P(), P(None, None, "d"))
    arguments = integers((8, 5, 16), (3, 2, 16), (8, 5, 16), (3, 2, 16))
    shardings, results = (by_batch, whole, by_group, by_group), (by_batch, by_group)
    assert not run(lambda x, k, y, m: (outer(x, k), outer(y, m)), arguments, shardings, results)


def test_in_a_partly_manual_region():
    def plain(x, kernel):
        return rows(x, kernel, encoding="a")

    mapped = jax.shard_map(plain, mesh=grid(), in_specs=(P("m"), P()), out_specs=P("m"), axis_names={"m"})
    shardings = on(grid(), P("m", "d"), P("d"))
    collectives = run(gradients(mapped), integers((4, 8, 5, 3), (8, 3, 3, 2)), shardings, shardings, gradients(plain))
    assert collectives.keys() == {"all-reduce"}


def test_halos_in_a_partly_manual_region():
    def plain(x, kernel):
        return lax.conv_general_dilated(x, kernel, [1], "VALID", dimension_numbers=("NWC", "WIO", "NWC"))

    mapped = jax.shard_map(plain, mesh=grid(), in_specs=(P("m"), P()), out_specs=P("m"), axis_names={"m"})
    shardings = on(grid(), P("m", "d"), P())
    collectives = run(gradients(mapped), integers((2, 24, 3), (5, 3, 2)), shardings, shardings, gradients(plain))
    assert collectives.keys() == {"collective-permute", "all-reduce"}


def test_operands_on_two_meshes(partitioner):
    x, kernel = NamedSharding(line(), P(None, "d")), NamedSharding(grid(), P(("m", "d")))
    function = gradients(functools.partial(rows, encoding="c"))
    assert not run(function, integers((2, 8, 5, 3), (8, 3, 3, 2)), (x, kernel), (x, kernel))


def test_resharding_onto_axes_of_two_and_three(partitioner):
    mesh = Mesh(np.reshape(jax.devices()[:6], (3, 2)), ("three", "two"))
    x, kernel, result = on(mesh, P(), P("two"), P(None, None, ("two", "three")))
    run(layer, integers((4, 64, 6), (2, 1, 6)), (x, kernel), result)


def test_a_fully_manual_region_is_left_as_it_is(partitioner):
    mapped = jax.jit(jax.shard_map(layer, mesh=line(), in_specs=(P("d"), P()), out_specs=P("d")))
    arguments = integers((8, 5, 4), (3, 2, 4))
    assert lower(mapped, *arguments, passes=ALONE).as_text() == mapped.lower(*arguments).as_text()


def test_an_abstract_mesh_of_more_devices_than_there_are():
    x, kernel = on(AbstractMesh((16, 4), ("d", "b"), (AxisType.Auto,) * 2), P("b", "d"), P("d"))
    shapes = [
        jax.ShapeDtypeStruct(s, np.float32, sharding=at) for s, at in [((8, 32, 5, 3), x), ((32, 3, 3, 7), kernel)]
    ]
    lowered = lower(jax.jit(functools.partial(rows, encoding="b")), *shapes, passes=ALONE, platform="tpu")
    (op,) = find_ops(lowered.compiler_ir(), stablehlo.ConvolutionOp)
    assert (op.lhs.type.shape, op.rhs.type.shape, op.feature_group_count.value) == ([2, 5, 6], [3, 3, 14], 2)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int32, np.complex64])
def test_element_types(dtype, partitioner):
    shardings = on(grid(), P("m", "d"), P())
    arguments = integers((2, 8, 4), (3, 2, 4), dtype=dtype)

    def step(x, kernel):
        return jax.linear_transpose(lambda kernel: layer(x, kernel), kernel)(layer(x, kernel) * 0 + x)

    assert not run(step, arguments, shardings).keys() & GATHERS


def test_a_diverged_member_of_an_ensemble_poisons_no_other(partitioner):
    x, kernel = integers((16, 2, 6, 3), (16, 3, 3, 4))
    x[5], kernel[10] = np.nan, np.inf
    shardings = on(line(), P("d"), P("d"))
    compiled = lower(jax.jit(gradients(jax.vmap(layer)), in_shardings=shardings), x, kernel).compile()
    for gradient in compiled(x, kernel):
        assert np.flatnonzero(~np.isfinite(gradient).reshape(16, -1).all(axis=1)).tolist() == [5, 10]


def test_a_dense_data_parallel_layer_stays_as_it_is_without_kernels(partitioner):
    step = jax.jit(layer, in_shardings=on(line(), P("d"), P()))
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(64, 16, 16, 64), (3, 3, 64, 64)]]
    with hlopass.enable(strict=True, kernels=False):
        text = step.lower(*shapes).as_text()
    assert text == step.lower(*shapes).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("kernel_spec", [P(), P(None, None, None, "d")], ids=["data parallel", "sharded weights"])
def test_a_model_communicates_only_weights(kernel_spec, partitioner):
    def loss(kernels, x):
        return functools.reduce(lambda x, kernel: jnp.clip(layer(x, kernel), -1, 1), kernels, x).sum()

    *kernels, x = integers((3, 3, 2, 8), (3, 3, 1, 8), (1, 1, 8, 16), (3, 3, 1, 16), (16, 8, 8, 2))
    weights, data = on(line(), kernel_spec, P("d"))
    step = jax.jit(jax.grad(loss), in_shardings=(weights, data), out_shardings=weights)
    lowered, plain = lower(step, kernels, x), step.lower(kernels, x)
    assert lowered.as_text() != plain.as_text()
    compiled = lowered.compile()
    assert_same(compiled(kernels, x), jax.jit(jax.grad(loss))(kernels, x))
    if kernel_spec == P():
        assert count_collectives(compiled) == count_collectives(plain.compile()) == {"all-reduce": 1}
    else:
        gathered = re.findall(r"f32\[([\d,]+)\]\S* all-gather\(", compiled.as_text())
        assert max(math.prod(map(int, shape.split(","))) for shape in gathered) <= max(k.size for k in kernels)


def test_leave_alone(partitioner):
    def opted_out(x, kernel):
        with hlopass.leave_alone():
            return layer(x, kernel)

    step, arguments = jax.jit(opted_out, in_shardings=on(line(), P("d"), P())), integers((8, 5, 4), (3, 2, 4))
    assert lower(step, *arguments).as_text() == step.lower(*arguments).as_text()


def test_a_halos_permutes_keep_the_ops_frontend_attributes():
    workload = WORKLOADS["halo_4d_gradient"]
    with hlopass.enable(strict=True), set_xla_metadata(group="7"):
        module = workload.sharded().lower(*workload.arguments()).compiler_ir()
    collectives = find_ops(module, stablehlo.CollectivePermuteOp, stablehlo.AllReduceOp)
    assert collectives and all('group = "7"' in str(op.attributes["mhlo.frontend_attributes"]) for op in collectives)
