"""Checks `conv-partition-parallel-dims`, alone and in the default pipeline, on sharded JAX programs.

The values must equal those of the unsharded program, and the compiled program may have only the expected collectives.
"""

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
WORKLOADS = _workloads["WORKLOADS"]
layer = _workloads["layer"]
rows = _workloads["rows"]
ONLY_THIS_PASS = "conv-partition-parallel-dims"
# The passes to run, where None is the default pipeline, and the platform to lower for.
PIPELINES = [(ONLY_THIS_PASS, "cpu"), (None, "cpu"), (None, "cuda")]
GATHERS = {"all-gather", "all-to-all"}


def lower(jitted, *arguments, passes=None, platform="cpu"):
    """Lower a jitted function with hlopass enabled."""
    with hlopass.enable(passes=passes, strict=True):
        return jitted.trace(*arguments).lower(lowering_platforms=(platform,))


def assert_local(lowered, exceptions=0):
    """Assert that there is a manual region, in the partitioner's own notation, and that at most `exceptions`
    convolutions are still sharded.
    """
    text = lowered.as_text()
    module = lowered.compiler_ir()
    assert ("sdy.manual_computation" in text) == jax.config.jax_use_shardy_partitioner
    assert ("mhlo.sharding" in text) == ("@SPMDFullToShardShape" in text) != ("sdy." in text)
    assert (
        list(map(ModuleShardings(module).is_local, find_ops(module, stablehlo.ConvolutionOp))).count(False)
        <= exceptions
    )


def assert_same(actual, expected):
    """Assert that two pytrees of arrays are exactly equal."""
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def integers(*shapes, dtype=np.float32):
    """Return an array of small integers for each shape. Their sums are exact in any order."""
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, shape).astype(dtype) for shape in shapes]


def named_shardings(mesh, *specs):
    """Return a sharding on `mesh` for each spec."""
    return tuple(NamedSharding(mesh, spec) for spec in specs)


def mesh_1d():
    """Return a mesh of all 8 devices along the axis "d"."""
    return Mesh(jax.devices(), "d")


def mesh_2d():
    """Return a 2 x 4 mesh with the axes "m" and "d"."""
    return Mesh(np.reshape(jax.devices(), (2, 4)), ("m", "d"))


def run_sharded(function, arguments, shardings, results=None, unsharded=None):
    """Run `function` sharded, through the default pipeline, compare it with an unsharded run, and return its
    collectives.

    `results` gives the shardings of the results. `unsharded` replaces `function` in the run to compare with.
    """
    options = {} if results is None else {"out_shardings": results}
    lowered = lower(jax.jit(function, in_shardings=shardings, **options), *arguments)
    assert_local(lowered)
    compiled = lowered.compile()
    assert_same(compiled(*arguments), jax.jit(unsharded or function)(*arguments))
    return count_collectives(compiled)


def gradients(function):
    """Return a function that computes the input gradient and the kernel gradient of `function`."""
    return jax.grad(lambda x, kernel: jnp.square(function(x, kernel)).sum(), (0, 1))


@functools.cache
def unsharded_result(name):
    """Return what a workload computes on one device."""
    return WORKLOADS[name].unsharded()(*WORKLOADS[name].arguments())


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_benchmark_workload_keeps_its_values_and_gathers_nothing(name, partitioner):
    workload = WORKLOADS[name]
    arguments = workload.arguments()
    seen = set()
    for passes, platform in PIPELINES[1:] if partitioner == "gspmd" else PIPELINES:
        lowered = lower(workload.sharded(), *arguments, passes=passes, platform=platform)
        if (text := lowered.as_text()) in seen:
            continue
        seen.add(text)
        # The forward pass of this workload is ungrouped and data-parallel, so it may stay with XLA.
        assert_local(lowered, exceptions=1 if name == "per_example_gradient" else 0)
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
    passes, platform = PIPELINES[seed % 3]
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
    shardings = named_shardings(mesh_2d(), P("m", "d"), P())
    collectives = run_sharded(gradients(function), integers((2, 24, 3), (5, 3, 2)), shardings, shardings)
    assert collectives.keys() == {"collective-permute", "all-reduce"}


def test_a_constant_kernel(partitioner):
    def stencil(x):
        return layer(x, jnp.flip(np.arange(9, dtype=np.float32).reshape(3, 3, 1, 1) % 3, 0))

    collectives = run_sharded(stencil, integers((2, 8, 16, 1)), named_shardings(mesh_2d(), P(None, "m", "d")))
    assert collectives.keys() == {"collective-permute"}


def test_two_parallel_dimensions_on_two_axes(partitioner):
    def locally_connected(x, kernel):
        return lax.conv_general_dilated(x, kernel, (3, 1), [(0, 0)] * 2, (4, 8), (1, 7), ("NHWC", "HWIO", "NHWC"))

    shardings = named_shardings(mesh_2d(), P(None, "m", "d"), P("m", "d"))
    assert not run_sharded(gradients(locally_connected), integers((3, 4, 8, 2), (4, 8, 2, 5)), shardings, shardings)


def test_a_sharded_kernel_carries_on_to_the_next_layer(partitioner):
    def two_layers(x, kernel):
        return rows(rows(x, kernel, encoding="a"), jnp.flip(kernel, 1), encoding="c")

    x, kernel, result = named_shardings(mesh_1d(), P(), P("d"), P(None, "d"))
    assert not run_sharded(two_layers, integers((2, 8, 5, 3), (8, 3, 3, 3)), (x, kernel), result)


def test_in_loops_and_branches(partitioner):
    def recurrent(x, kernel):
        def step(x, flag):
            return lax.cond(flag, lambda x: jnp.clip(rows(x, kernel, encoding="b"), -2, 2), jnp.negative, x), None

        return lax.scan(step, x, jnp.array([True, False, True]))[0]

    shardings = named_shardings(mesh_1d(), P(None, "d"), P("d"))
    assert not run_sharded(gradients(recurrent), integers((2, 8, 5, 3), (8, 3, 3, 3)), shardings, shardings)


def test_a_function_called_with_different_shardings(partitioner):
    inner = jax.jit(layer)
    outer = jax.jit(lambda x, kernel: inner(x, kernel) + inner(-x, 2 * kernel))
    by_batch, replicated, by_group = named_shardings(mesh_1d(), P("d"), P(), P(None, None, "d"))
    arguments = integers((8, 5, 16), (3, 2, 16), (8, 5, 16), (3, 2, 16))
    shardings, results = (by_batch, replicated, by_group, by_group), (by_batch, by_group)
    assert not run_sharded(lambda x, k, y, m: (outer(x, k), outer(y, m)), arguments, shardings, results)


def test_in_a_partly_manual_region():
    def convolve(x, kernel):
        return rows(x, kernel, encoding="a")

    mapped = jax.shard_map(convolve, mesh=mesh_2d(), in_specs=(P("m"), P()), out_specs=P("m"), axis_names={"m"})
    shardings = named_shardings(mesh_2d(), P("m", "d"), P("d"))
    collectives = run_sharded(
        gradients(mapped), integers((4, 8, 5, 3), (8, 3, 3, 2)), shardings, shardings, gradients(convolve)
    )
    assert collectives.keys() == {"all-reduce"}


def test_halos_in_a_partly_manual_region():
    def convolve(x, kernel):
        return lax.conv_general_dilated(x, kernel, [1], "VALID", dimension_numbers=("NWC", "WIO", "NWC"))

    mapped = jax.shard_map(convolve, mesh=mesh_2d(), in_specs=(P("m"), P()), out_specs=P("m"), axis_names={"m"})
    shardings = named_shardings(mesh_2d(), P("m", "d"), P())
    collectives = run_sharded(
        gradients(mapped), integers((2, 24, 3), (5, 3, 2)), shardings, shardings, gradients(convolve)
    )
    assert collectives.keys() == {"collective-permute", "all-reduce"}


def test_operands_on_two_meshes(partitioner):
    x, kernel = NamedSharding(mesh_1d(), P(None, "d")), NamedSharding(mesh_2d(), P(("m", "d")))
    function = gradients(functools.partial(rows, encoding="c"))
    assert not run_sharded(function, integers((2, 8, 5, 3), (8, 3, 3, 2)), (x, kernel), (x, kernel))


def test_resharding_onto_axes_of_two_and_three(partitioner):
    mesh = Mesh(np.reshape(jax.devices()[:6], (3, 2)), ("three", "two"))
    x, kernel, result = named_shardings(mesh, P(), P("two"), P(None, None, ("two", "three")))
    run_sharded(layer, integers((4, 64, 6), (2, 1, 6)), (x, kernel), result)


def test_a_fully_manual_region_is_left_as_it_is(partitioner):
    mapped = jax.jit(jax.shard_map(layer, mesh=mesh_1d(), in_specs=(P("d"), P()), out_specs=P("d")))
    arguments = integers((8, 5, 4), (3, 2, 4))
    assert lower(mapped, *arguments, passes=ONLY_THIS_PASS).as_text() == mapped.lower(*arguments).as_text()


def test_an_abstract_mesh_of_more_devices_than_there_are():
    x, kernel = named_shardings(AbstractMesh((16, 4), ("d", "b"), (AxisType.Auto,) * 2), P("b", "d"), P("d"))
    shapes = [
        jax.ShapeDtypeStruct(s, np.float32, sharding=at) for s, at in [((8, 32, 5, 3), x), ((32, 3, 3, 7), kernel)]
    ]
    lowered = lower(jax.jit(functools.partial(rows, encoding="b")), *shapes, passes=ONLY_THIS_PASS, platform="tpu")
    (op,) = find_ops(lowered.compiler_ir(), stablehlo.ConvolutionOp)
    assert (op.lhs.type.shape, op.rhs.type.shape, op.feature_group_count.value) == ([2, 5, 6], [3, 3, 14], 2)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int32, np.complex64])
def test_element_types(dtype, partitioner):
    shardings = named_shardings(mesh_2d(), P("m", "d"), P())
    arguments = integers((2, 8, 4), (3, 2, 4), dtype=dtype)

    def step(x, kernel):
        return jax.linear_transpose(lambda kernel: layer(x, kernel), kernel)(layer(x, kernel) * 0 + x)

    assert not run_sharded(step, arguments, shardings).keys() & GATHERS


def test_a_diverged_member_of_an_ensemble_poisons_no_other(partitioner):
    x, kernel = integers((16, 2, 6, 3), (16, 3, 3, 4))
    x[5], kernel[10] = np.nan, np.inf
    shardings = named_shardings(mesh_1d(), P("d"), P("d"))
    compiled = lower(jax.jit(gradients(jax.vmap(layer)), in_shardings=shardings), x, kernel).compile()
    for gradient in compiled(x, kernel):
        assert np.flatnonzero(~np.isfinite(gradient).reshape(16, -1).all(axis=1)).tolist() == [5, 10]


def test_a_dense_data_parallel_layer_stays_as_it_is_without_kernels(partitioner):
    step = jax.jit(layer, in_shardings=named_shardings(mesh_1d(), P("d"), P()))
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
    weights, data = named_shardings(mesh_1d(), kernel_spec, P("d"))
    step = jax.jit(jax.grad(loss), in_shardings=(weights, data), out_shardings=weights)
    lowered = lower(step, kernels, x)
    stock = step.lower(kernels, x)
    assert lowered.as_text() != stock.as_text()
    compiled = lowered.compile()
    assert_same(compiled(kernels, x), jax.jit(jax.grad(loss))(kernels, x))
    if kernel_spec == P():
        assert count_collectives(compiled) == count_collectives(stock.compile()) == {"all-reduce": 1}
    else:
        gathered = re.findall(r"f32\[([\d,]+)\]\S* all-gather\(", compiled.as_text())
        assert max(math.prod(map(int, shape.split(","))) for shape in gathered) <= max(k.size for k in kernels)


def test_leave_alone(partitioner):
    def opted_out(x, kernel):
        with hlopass.leave_alone():
            return layer(x, kernel)

    step, arguments = (
        jax.jit(opted_out, in_shardings=named_shardings(mesh_1d(), P("d"), P())),
        integers((8, 5, 4), (3, 2, 4)),
    )
    assert lower(step, *arguments).as_text() == step.lower(*arguments).as_text()


def test_a_halos_permutes_keep_the_ops_frontend_attributes():
    workload = WORKLOADS["halo_4d_gradient"]
    with hlopass.enable(strict=True), set_xla_metadata(group="7"):
        module = workload.sharded().lower(*workload.arguments()).compiler_ir()
    collectives = find_ops(module, stablehlo.CollectivePermuteOp, stablehlo.AllReduceOp)
    assert collectives and all('group = "7"' in str(op.attributes["mhlo.frontend_attributes"]) for op in collectives)
