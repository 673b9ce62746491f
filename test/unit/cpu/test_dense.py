"""The kernels of packed panels against NumPy, with unreadable pages around each buffer, and as JAX calls them."""

import collections
import dataclasses
import functools
import os
import platform
import re

import jax
import numpy as np
import pytest
import reference
from conv_checks import lower, whole_numbers
from guarded import DTYPES, Runner

from benchmarks.programs.layer import Layer
from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu import machine as this_machine
from hlopass.passes.lib.cpu.codegen.code import Code
from hlopass.passes.lib.cpu.kernels.direct.epilogue import OperandBroadcast
from hlopass.passes.lib.cpu.kernels.gemm.blocking import dense_kernel
from hlopass.passes.lib.cpu.kernels.gemm.gradient import GemmGradientKernel
from hlopass.passes.lib.cpu.kernels.gemm.layer import GemmConvKernel
from hlopass.passes.lib.cpu.kernels.layers import layer_calls
from hlopass.passes.lib.cpu.machine import Machine, host, pair_intrinsic
from hlopass.passes.lib.cpu.runtime.description import Call, description_of

DRAWS = int(os.environ.get("HLOPASS_DRAWS", 20))
PANELS = 'conv-select-form{form="packed panels"}'


def draw(rng, machine, narrow, is_gradient, skips_zeros=False):
    """Any attributes and layout, cut into blocks far smaller than usual."""
    lanes, rank = machine.bits // 32, int(rng.choice([0, 1, 1, 2, 2, 2, 3]))
    conv, layout = reference.draw(rng, rank)
    outputs, inner = int(rng.integers(2 * lanes, 6 * lanes)), int(rng.choice([2 * lanes, 4 * lanes + 2, 37]))
    if skips_zeros:
        outputs, inner = outputs + 6 * lanes, lanes * int(rng.choice([1, 3, 8, 19]))
    counts = {"batch": int(rng.integers(8, 27))} if is_gradient else {"inputs": inner}
    conv = dataclasses.replace(conv, groups=1, outputs=outputs, **counts)
    axes = [axis for axis in layout.input if axis != rank + 1]
    layout = Layout((rank + 1, *axes) if is_gradient else (*axes, rank + 1), layout.kernel, layout.result)
    kernel = dense_kernel(Problem.of(conv, layout), machine, narrow, skips_zeros)
    if kernel is None:
        return draw(rng, machine, narrow, is_gradient, skips_zeros)
    sizes = {"tiles": rng.integers(2, 6), "panels": rng.integers(1, 4), "depth": rng.choice([2, 5, 16]) * lanes}
    sizes["depth"] = kernel.blocks.depth if skips_zeros else sizes["depth"]
    kernel = dataclasses.replace(
        kernel, blocks=dataclasses.replace(kernel.blocks, **{k: int(n) for k, n in sizes.items()})
    )
    if isinstance(kernel, GemmGradientKernel):
        return conv, layout, dataclasses.replace(kernel, parts=int(rng.integers(1, 4)))
    is_packed = not narrow and bool(rng.random() < 0.3)
    return conv, layout, dataclasses.replace(kernel, examples=int(rng.choice([1, conv.batch])), is_packed=is_packed)


@pytest.mark.parametrize("narrow", ["", "bf16", "f16", "pairs"])
@pytest.mark.parametrize("bits", [128, *(pytest.param(bits, marks=pytest.mark.slow) for bits in (256, 512))])
def test_panels_equal_the_reference_and_spread_no_nan(bits, narrow):
    """LLVM splits vectors that this CPU lacks, and pairs are emulated where it has no instruction for them."""
    rng, used = np.random.default_rng([bits, len(narrow), DRAWS]), collections.Counter()
    machine, number = (
        dataclasses.replace(Machine.of(bits), has_pairs=narrow == "pairs"),
        narrow.replace("pairs", "bf16"),
    )
    if number == "f16" and not (machine.loads(number) and Machine.widest().loads(number)):
        pytest.skip("this CPU does not convert float16 with these vectors")
    for index in range(DRAWS // (2 if narrow else 1)):
        conv, layout, kernel = draw(rng, machine, number, index % 2, narrow != "pairs" and index % 4 > 1)
        problem, parts = Problem.of(conv, layout), getattr(kernel, "parts", 1)
        # A layer's weights may be float32, and a result may be narrow unless it is a partial one.
        numbers = [number or "f32", *(str(rng.choice([number or "f32", "f32"])) for _ in range(2))]
        numbers[2] = "f32" if parts > 1 else numbers[2]
        x, weights = reference.operands(rng, conv, layout)
        x *= rng.random(x.shape) < rng.choice([0.1, 0.8, 1])
        x.flat[rng.integers(x.size)] = np.nan
        arrays = (
            x,
            weights * (1 + 2**-13 * bool(number and numbers[1] == "f32")),
            reference.convolve(conv, layout, x, weights),
        )
        x, weights, y = (
            array.reshape(list(problem.shape(before).values()))
            .transpose(list(map(before.index, after)))
            .astype(DTYPES[kind])
            for array, before, after, kind in zip(
                arrays, problem.orders, kernel.blocks.problem.orders, numbers, strict=True
            )
        )
        weights = kernel.packed(weights) if getattr(kernel, "is_packed", False) else weights
        found = Runner(kernel, y.dtype, numbers)(x, weights).reshape(parts, *y.shape)
        np.testing.assert_array_equal(np.float32(found).sum(0), np.float32(y), str(kernel))
        used.update([(type(kernel), kernel.blocks.skips_zeros), kernel.blocks.has_pairs])
    assert all(
        used[kind, skips] for kind in (GemmConvKernel, GemmGradientKernel) for skips in (False, narrow != "pairs")
    )
    assert bool(used[True]) == (narrow == "pairs")


@pytest.mark.skipif("HLOPASS_EXPECT_PAIRS" not in os.environ, reason="only an emulator's CPU is known")
def test_the_instruction_for_pairs_is_found_where_it_exists():
    assert host().has_pairs == bool(pair_intrinsic(host().bits)) == (os.environ["HLOPASS_EXPECT_PAIRS"] == "1")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs LLVM's back end for x86")
@pytest.mark.parametrize("is_gradient", [False, True])
def test_pairs_compile_to_the_instruction_of_avx_512_and_spill_no_sum(is_gradient, monkeypatch):
    """The code is only read, as this CPU may lack the instruction."""
    from llvmlite import binding

    assert host()
    monkeypatch.setattr(this_machine, "_widest", lambda: 512)
    monkeypatch.setattr(this_machine, "_features", lambda: {"avx512bf16": True})
    conv = Convolution((Window(196, 196 if is_gradient else 3),), 128, 1, 128, 128)
    layout = Layout((2, 1, 0), (1, 0, 2), (1, 0, 2)) if is_gradient else Layout.channels_last(1)
    dense_kernel(Problem.of(conv, layout), Machine(512, 32, True), "bf16").generate(code := Code(["bf16"] * 3))
    target = binding.Target.from_default_triple().create_target_machine("znver4", opt=2)
    loops = re.findall(
        r"^(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1$", target.emit_assembly(binding.parse_assembly(str(code))), re.M
    )
    bodies = [body for _, body in loops if "vdpbf16ps" in body]
    assert max(body.count("vdpbf16ps") for body in bodies) == 4 * 24
    assert not any(re.search(r"%zmm\d+, -?\d*\(", body) for body in bodies)


def kernels_of(fn, *args, **options):
    """Once its values are seen to be stock's."""
    lowered = lower(fn, *args, kernels=True, **options)
    for ours, stock in zip(*(jax.tree.leaves(run(*args)) for run in (lowered.compile(), jax.jit(fn))), strict=True):
        assert ours.dtype == stock.dtype
        np.testing.assert_array_equal(np.float32(ours), np.float32(stock))
    return [(Call.read(description_of(op)), kernel) for op, kernel in layer_calls(lowered.compiler_ir())]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("groups", [1, 64])
def test_a_step_with_float32_weights_converts_no_activation(dtype, groups):
    if not host().loads({"bfloat16": "bf16", "float16": "f16"}[dtype]):
        pytest.skip("this CPU does not convert float16 with these vectors")
    layer = Layer(2, (12, 14), (3, 3), (64, 64), groups=groups)
    x, weights, dy = whole_numbers(*(like.shape for like in layer.shapes()))

    def step(x, weights, dy):
        y, back = jax.vjp(lambda x, weights: layer.forward(x, weights.astype(dtype)), x, weights)
        return y, *back(dy)

    calls = kernels_of(step, x.astype(dtype), weights * np.float32(1 + 2**-13), dy.astype(dtype))
    numbers = [buffer.dtype for call, _ in calls for buffer in call.buffers if buffer.shape[1:3] == (12, 14)]
    assert len(numbers) == 6 and "f32" not in numbers


def test_a_nests_sum_in_several_blocks_is_rounded_once():
    layer = Layer(1, (300,), (9,), (256, 128), dtype="bfloat16")
    arguments = whole_numbers(*(like.shape for like in layer.shapes()[:2]), dtype="bfloat16")
    passes = 'conv-select-form{form="along the output features"},conv-fuse-elementwise'
    ((call, kernel),) = kernels_of(layer.forward, *(abs(argument) for argument in arguments), passes=passes)
    assert max(kernel.schedule.block_grid.values()) > 1 and call.results[0].dtype == "f32"


@pytest.fixture
def embedded_constants():
    before = jax.config.jax_embedded_constants_max_bytes
    jax.config.update("jax_embedded_constants_max_bytes", 1 << 30)
    yield
    jax.config.update("jax_embedded_constants_max_bytes", before)


@pytest.mark.usefixtures("embedded_constants")
@pytest.mark.parametrize("channels_first", [False, True])
def test_constant_weights_are_packed_while_compiling_and_held_once(channels_first):
    layer = Layer(1, (9, 8), (3, 3), (20, 72), channels_first=channels_first)
    x, weights = whole_numbers(*(like.shape for like in layer.shapes()[:2]))
    forward = functools.partial(layer.forward, kernel=weights)
    ((_, kernel),) = kernels_of(forward, x, passes=PANELS)
    assert (
        kernel.is_packed and lower(forward, x, kernels=True, passes=PANELS).as_text().count("stablehlo.constant") == 1
    )
    assert not any(
        kernel.is_packed for _, kernel in kernels_of(lambda x: (forward(x), forward(-x)), x, passes=PANELS)[:1]
    )


@pytest.mark.usefixtures("every_rewrite_pays")
def test_an_epilogue_reads_operands_of_any_spread():
    layer = Layer(3, (9, 7), (3, 3), (24, 70))
    shapes = [like.shape for like in layer.shapes()]

    def fn(x, weights, residual, bias, of_rows, of_examples, image):
        return jax.nn.relu((layer.forward(x, weights) + bias) * of_rows - of_examples + residual * image)

    arguments = whole_numbers(*shapes, (70,), (9, 1, 1), (3, 1, 1, 1), shapes[2][1:])
    ((_, kernel),) = kernels_of(fn, *arguments, passes=f"{PANELS},conv-fuse-elementwise")
    assert len(kernel.epilogue.broadcasts) == 5


@pytest.mark.usefixtures("every_rewrite_pays")
def test_an_operand_that_cuts_across_the_features_stays_out_of_the_epilogue():
    layer = Layer(3, (9, 7), (3, 3), (24, 72))
    arguments = whole_numbers(*(like.shape for like in layer.shapes()[:2]))
    ((_, kernel),) = kernels_of(layer.forward, *arguments, passes=PANELS)
    assert (
        kernel.suits(OperandBroadcast(1, 72))
        and not kernel.suits(OperandBroadcast(1, 8))
        and not kernel.suits(OperandBroadcast(8, 9))
    )
