"""Checks what docs/numerics.md promises of convolutions: accuracy, precision, NaNs, memory and determinism."""

import dataclasses
import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from conv_checks import convolutions, lower, rewrites, rewritten, whole_numbers
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

import hlopass
from benchmarks.programs.draws import tasks_of
from benchmarks.programs.layer import Layer
from hlopass.dialect_utils import find_ops
from hlopass.dialect_utils.ir.ops import nested_ops
from hlopass.passes.lib.conv.search.choice import forms_to_time
from hlopass.passes.lib.conv.search.tuning.module import module_text
from hlopass.passes.lib.targets import target_for

LAYERS = {
    "depthwise": Layer(4, (24, 20), (7, 7), (16, 16), groups=16),
    "strided grouped": Layer(4, (20, 22), (3, 3), (32, 32), stride=2, groups=8),
    "transposed": Layer(2, (10, 12), (3, 3), (16, 8), stride=2, transposed=True),
    "filter": Layer(1, (4000,), (101,), (1, 1)),
    "4-D": Layer(1, (6, 7, 5, 8), (3,) * 4, (8, 1)),
}


def exact_step(layer, x, kernel, dy):
    """Return the layer's output and both its gradients, computed by the reference in float64."""
    problem = tasks_of(layer)[0].problem
    conv, layout = problem.conv, problem.layout()
    x, kernel, dy = (np.asarray(a, np.float64) for a in (x, kernel, dy))
    with np.errstate(invalid="ignore"):
        return reference.convolve(conv, layout, x, kernel), *reference.gradients(conv, layout, x, kernel, dy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "platform", "kernels"),
    [*itertools.product(["depthwise", "filter", "4-D"], ["cpu"], [False, True]), ("4-D", "cuda", False)],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_error_is_within_four_times_stocks(name, dtype, platform, kernels):
    layer = LAYERS[name]
    args = [a.astype(dtype) for a in layer.arguments()]
    ours = rewritten(layer.step, *args, platform=platform, kernels=kernels)
    results = ours, jax.jit(layer.step)(*args), exact_step(layer, *args)
    for ours, stock, exact in zip(*results, strict=True):
        ours_error, stock_error = (np.linalg.norm(np.asarray(y, np.float64) - exact) for y in (ours, stock))
        assert ours_error <= 4 * stock_error


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_partial_sums_of_16_bit_floats_are_float32(platform):
    layer = Layer(2, (8,) * 4, (3,) * 4, (32, 32), dtype="bfloat16")
    module = lower(layer.step, *layer.shapes(), platform=platform, memory_limit=4 << 20).compiler_ir()
    sums = [op for op in find_ops(module, stablehlo.AddOp) if not str(op.result.type.element_type).startswith("i")]
    assert sums and {str(op.result.type.element_type) for op in sums} == {"f32"}
    # cuDNN rounds to the operands' type, whatever the result's.
    assert all(op.lhs.type.element_type == op.result.type.element_type for op in convolutions(module))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_precision_and_location_are_kept(platform):
    def my_own_layer(x, kernel):
        return lax.conv(x, kernel, (1,) * 4, "SAME", precision="highest")

    x, kernel = whole_numbers((2, 8, 5, 6, 7, 8), (8, 8, 3, 3, 3, 3))
    module = lower(my_own_layer, x, kernel, platform=platform).compiler_ir()
    products = find_ops(module, stablehlo.ConvolutionOp, stablehlo.DotGeneralOp)
    assert products and all(str(op.precision_config).count("HIGHEST") == 2 for op in products)
    *new, _, _ = nested_ops(module.body.operations[0])
    assert len(new) > 3 and all("my_own_layer" in str(op.location) for op in new)


def precisions(module):
    """Return the set of answers to whether each of the module's products asks for full precision."""
    products = find_ops(module, stablehlo.ConvolutionOp, stablehlo.DotGeneralOp)
    return {str(op.precision_config).count("HIGHEST") == 2 for op in products}


# Stock runs none of these as an ordinary layer on the matrix unit.
OFF_THE_MATRIX_UNIT = {
    "rank 4": Layer(2, (8, 9, 10, 11), (3, 3, 3, 3), (32, 32)),
    "one feature": Layer(32, (256, 256), (15, 15), (1, 1)),
    "few features on one side": Layer(32, (48, 48), (5, 5), (3, 64)),
    "depthwise": Layer(64, (512,), (31,), (128, 128), groups=128),
}


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
@pytest.mark.parametrize("name", OFF_THE_MATRIX_UNIT)
def test_any_form_on_an_accelerator_multiplies_in_full_float32(name, platform):
    """This covers every form that the cost model or tuning may pick, for the output and for both gradients."""
    target = target_for(platform)
    for task in tasks_of(OFF_THE_MATRIX_UNIT[name], platform):
        fast = dataclasses.replace(task, fast_math=True)
        for form in forms_to_time(task, target):
            assert precisions(ir.Module.parse(module_text(task, target, form), make_ir_context())) <= {True}
            assert target.form_cost(task, form).seconds >= target.form_cost(fast, form).seconds - 1e-12
        found = [
            ir.Module.parse(module_text(fast, target, form), make_ir_context()) for form in forms_to_time(fast, target)
        ]
        assert set().union(*map(precisions, found)) == {False}


def test_a_dense_layer_keeps_its_precision_and_so_do_16_bit_floats():
    for layer in (
        Layer(256, (16, 16), (4, 4), (128, 64), stride=2, transposed=True),
        dataclasses.replace(OFF_THE_MATRIX_UNIT["rank 4"], dtype="bfloat16"),
    ):
        lowered = lower(layer.step, *layer.shapes(), platform="cuda")
        assert "hlopass.planned" in lowered.as_text() and precisions(lowered.compiler_ir()) == {False}


@pytest.mark.parametrize(("size", "taps", "is_raised"), [(1, 1, False), (6, 1, True), (3, 3, True)])
def test_removing_a_dimension_raises_the_precision_unless_xla_would_remove_it_too(size, taps, is_raised):
    x, kernel = whole_numbers((2, 16, size, 6, 7, 8), (16, 16, taps, 3, 3, 3))
    lowered = lower(lambda x, k: lax.conv(x, k, (1,) * 4, "VALID"), x, kernel, platform="cuda")
    assert precisions(lowered.compiler_ir()) == {is_raised}


@pytest.mark.slow
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("kernels", [False, True])
def test_a_nan_affects_only_the_outputs_that_read_it(name, poison, kernels):
    layer = LAYERS[name]
    x, kernel, dy = whole_numbers(*(like.shape for like in layer.shapes()))
    lowered = lower(layer.step, x, kernel, dy, kernels=kernels)
    assert "hlopass.kernel" in lowered.as_text() if kernels else rewrites(layer.step, x, kernel, dy)
    step = lowered.compile()
    # At a corner, some taps of the kernel's gradient do not read it.
    bad_x, bad_dy = x.copy(), dy.copy()
    bad_x.flat[0] = bad_dy.flat[-1] = poison
    for got, wanted in zip(step(bad_x, kernel, dy), exact_step(layer, bad_x, kernel, dy), strict=True):
        np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(step(x, kernel, bad_dy)[1], exact_step(layer, x, kernel, bad_dy)[1])


def test_a_diverged_member_does_not_poison_its_ensemble():
    layer = Layer(2, (12, 10), (3, 3), (4, 4))
    healthy = whole_numbers(*((8, *like.shape) for like in layer.shapes()))
    diverged = [np.concatenate([a[:3], np.full_like(a[:1], np.nan), a[4:]]) for a in healthy]
    for got, wanted in zip(rewritten(jax.vmap(layer.step), *diverged), jax.vmap(layer.step)(*healthy), strict=True):
        np.testing.assert_array_equal(np.delete(got, 3, 0), np.delete(wanted, 3, 0))
        assert np.isnan(got[3]).all()


def test_only_fast_math_drops_the_guard():
    layer = Layer(1, (20_000,), (101,), (1, 1))
    assert "stablehlo.is_finite" in lower(layer.step, *layer.shapes()).as_text()
    assert "stablehlo.is_finite" not in lower(layer.step, *layer.shapes(), fast_math=True).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, 8 << 20, 2 << 20])
@pytest.mark.parametrize(
    "layer",
    [
        Layer(4, (12,) * 4, (5,) * 4, (2, 2)),
        Layer(2, (24,) * 3, (3,) * 3, (4, 4), stride=2, transposed=True),
        Layer(1, (500, 400), (21, 21), (1, 1)),
    ],
    ids=["4-D", "transposed", "filter"],
)
@pytest.mark.usefixtures("quick_compiles")
def test_temporary_memory_stays_under_the_limit(layer, limit):
    op_bytes = sum(like.size * 4 for like in layer.shapes())
    for op in range(3):
        fn = lambda *args, op=op: layer.step(*args)[op]  # noqa: E731
        (message,) = rewrites(fn, *layer.shapes(), memory_limit=limit) or ["left alone"]
        used = lower(fn, *layer.shapes(), memory_limit=limit).compile().memory_analysis().temp_size_in_bytes
        # Only the tightest limit may be too tight.
        if limit == 2 << 20 and (message == "left alone" or "memory limit" in message):
            assert "memory limit" in " ".join(
                str(hlopass.explain(fn, *layer.shapes(), memory_limit=limit, kernels=False)).split()
            )
        else:
            assert message != "left alone" and used <= (limit or max(8 * op_bytes, 64 << 20))


def test_a_fence_survives_in_the_compiled_program():
    layer = LAYERS["depthwise"]
    lowered = lower(layer.step, *layer.shapes())
    assert "call @hlopass.flatten" in lowered.as_text()
    assert "to_apply=%hlopass.flatten" in lowered.compile().as_text()


def test_tile_loops_change_no_value():
    layer = Layer(3, (7, 9, 8, 10), (3,) * 4, (4, 4))
    args = whole_numbers(*(like.shape for like in layer.shapes()))
    assert all("over the" in message for message in rewrites(layer.step, *args, memory_limit=1 << 20))
    for got, wanted in zip(rewritten(layer.step, *args, memory_limit=1 << 20), exact_step(layer, *args), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.slow
def test_every_process_makes_the_same_module(monkeypatch, pytestconfig):
    script = """
import hashlib, jax, hlopass
from benchmarks.programs.layer import LAYERS
with hlopass.enable(strict=True):
    texts = [jax.jit(layer.step).lower(*layer.shapes()).as_text() for layer in list(LAYERS.values())[3::2]]
print(hashlib.sha256("".join(texts).encode()).hexdigest(), sum("hlopass.kernel" in text for text in texts))
"""
    outputs = set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        outputs.add(subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath, text=True))
    assert len(outputs) == 1 and int(outputs.pop().split()[1]) > 0


def test_int8_sums_beyond_float32_are_exact():
    x, kernel = np.full((1, 300, 9, 9), -128, np.int8), np.full((2, 300, 3, 3), -128, np.int8)
    x[0, 0], kernel[0, 0] = 1, 1

    def fn(x, kernel):
        return lax.conv(x, kernel, (1, 1), "VALID", preferred_element_type=jnp.int32)

    y = rewritten(fn, x, kernel, platform="cuda")
    assert y[0, :, 0, 0].tolist() == [9 * (299 * 128 * 128 + 1), 9 * (299 * 128 * 128 - 128)]
