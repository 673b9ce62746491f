"""Implicit GEMM kernels give the same values as NumPy, and stay inside their buffers.

The later tests call them through JAX, with 16-bit floats, constant weights and epilogues.
"""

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
from guarded import DTYPES, GuardedRunner

from benchmarks.programs.layer import Layer
from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu import machine as this_machine
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder
from hlopass.passes.lib.cpu.kernels.convolutions import conv_kernel_calls
from hlopass.passes.lib.cpu.kernels.fused_ops import OperandBroadcast
from hlopass.passes.lib.cpu.kernels.gemm.blocking import plan_gemm_kernel
from hlopass.passes.lib.cpu.kernels.gemm.gradient import GemmGradientKernel
from hlopass.passes.lib.cpu.kernels.gemm.layer import GemmConvKernel
from hlopass.passes.lib.cpu.kernels.gemm.reduction import axis_outside_taps
from hlopass.passes.lib.cpu.machine import Machine, host, pair_intrinsic
from hlopass.passes.lib.cpu.runtime.description import Call, description_of

DRAWS = int(os.environ.get("HLOPASS_DRAWS", 20))
FORCE_GEMM = 'conv-select-form{form="implicit GEMM"}'


def draw(rng, machine, operand_dtype, *, is_gradient, skips_zeros):
    """Draw a convolution with any attributes and layout, and a kernel for it with far smaller blocks than usual."""
    lanes = machine.bits // 32
    rank = int(rng.choice([0, 1, 1, 2, 2, 2, 3]))
    conv, layout = reference.draw(rng, rank)
    outputs = int(rng.integers(2 * lanes, 6 * lanes))
    inputs = int(rng.choice([2 * lanes, 4 * lanes + 2, 37]))
    if skips_zeros:
        outputs += 6 * lanes
        inputs = lanes * int(rng.choice([1, 3, 8, 19]))
    counts = {"batch": int(rng.integers(8, 27))} if is_gradient else {"inputs": inputs}
    conv = dataclasses.replace(conv, groups=1, outputs=outputs, **counts)
    # The input's innermost axis decides which kernel is planned: the batch for a gradient, or else the features.
    axes = [axis for axis in layout.input if axis != rank + 1]
    layout = Layout((rank + 1, *axes) if is_gradient else (*axes, rank + 1), layout.kernel, layout.result)
    kernel = plan_gemm_kernel(Problem.from_layout(conv, layout), machine, operand_dtype, skips_zeros)
    if kernel is None:
        return draw(rng, machine, operand_dtype, is_gradient=is_gradient, skips_zeros=skips_zeros)

    tiles = int(rng.integers(2, 6))
    panels = int(rng.integers(1, 4))
    depth = int(rng.choice([2, 5, 16])) * lanes
    blocking = dataclasses.replace(
        kernel.blocking,
        tiles_per_chunk=tiles,
        panels_per_group=panels,
        depth=kernel.blocking.depth if skips_zeros else depth,
    )
    if isinstance(kernel, GemmGradientKernel):
        return conv, layout, dataclasses.replace(kernel, blocking=blocking, parts=int(rng.integers(1, 4)))
    is_packed = not operand_dtype and bool(rng.random() < 0.3)
    examples = int(rng.choice([1, conv.batch]))
    return conv, layout, dataclasses.replace(kernel, blocking=blocking, examples=examples, is_packed=is_packed)


def as_buffers(arrays, dtypes, problem, kernel):
    """Return the input, the weights and the result of `problem` in the kernel's layout, and in these dtypes."""
    buffers = []
    for array, dtype, before, after in zip(arrays, dtypes, problem.orders, kernel.blocking.problem.orders, strict=True):
        with_named_axes = array.reshape(list(problem.shape(before).values()))
        buffers.append(with_named_axes.transpose([before.index(axis) for axis in after]).astype(DTYPES[dtype]))
    return buffers


@pytest.mark.parametrize("precision", ["", "bf16", "f16", "pairs"])
@pytest.mark.parametrize("bits", [128, *(pytest.param(bits, marks=pytest.mark.slow) for bits in (256, 512))])
def test_drawn_gemm_kernels_equal_the_reference_and_spread_no_nan(bits, precision):
    """Any CPU can run every case: LLVM splits vectors that are too wide, and bfloat16 pairs are emulated."""
    rng = np.random.default_rng([bits, len(precision), DRAWS])
    used = collections.Counter()
    has_pairs = precision == "pairs"
    machine = dataclasses.replace(Machine.for_width(bits), has_pairs=has_pairs)
    operand_dtype = "bf16" if has_pairs else precision
    if operand_dtype == "f16" and not (machine.can_load("f16") and Machine.widest().can_load("f16")):
        pytest.skip("this CPU does not convert float16 with these vectors")
    for index in range(DRAWS // (2 if precision else 1)):
        skips_zeros = not has_pairs and index % 4 > 1
        conv, layout, kernel = draw(rng, machine, operand_dtype, is_gradient=index % 2 == 1, skips_zeros=skips_zeros)
        parts = getattr(kernel, "parts", 1)
        # The weights and the result may be float32 anyway. Partial results always are.
        input_dtype = operand_dtype or "f32"
        weight_dtype = str(rng.choice([input_dtype, "f32"]))
        result_dtype = str(rng.choice([input_dtype, "f32"]))
        dtypes = [input_dtype, weight_dtype, "f32" if parts > 1 else result_dtype]

        # Zero a share of the input, so that some tiles skip and others do not, and plant one NaN.
        x, weights = reference.operands(rng, conv, layout)
        x *= rng.random(x.shape) < rng.choice([0.1, 0.8, 1])
        x.flat[rng.integers(x.size)] = np.nan
        y = reference.convolve(conv, layout, x, weights)
        if operand_dtype and weight_dtype == "f32":
            # The kernel must round this away as it packs.
            weights = weights * (1 + 2**-13)
        x, weights, y = as_buffers((x, weights, y), dtypes, Problem.from_layout(conv, layout), kernel)
        if getattr(kernel, "is_packed", False):
            weights = kernel.pack_weights(weights)

        found = GuardedRunner(kernel, y.dtype, dtypes)(x, weights).reshape(parts, *y.shape)
        np.testing.assert_array_equal(np.float32(found).sum(0), np.float32(y), str(kernel))
        used[type(kernel), kernel.blocking.skips_zeros] += 1
        used["pairs"] += kernel.blocking.has_pairs
    assert all(used[kind, skips] for kind in (GemmConvKernel, GemmGradientKernel) for skips in (False, not has_pairs))
    assert bool(used["pairs"]) == has_pairs


@pytest.mark.skipif("HLOPASS_EXPECT_PAIRS" not in os.environ, reason="only an emulator's CPU is known")
def test_the_instruction_for_pairs_is_found_where_it_exists():
    assert host().has_pairs == bool(pair_intrinsic(host().bits)) == (os.environ["HLOPASS_EXPECT_PAIRS"] == "1")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs LLVM's back end for x86")
@pytest.mark.parametrize("is_gradient", [False, True])
def test_pairs_compile_to_the_instruction_of_avx_512_and_spill_no_sum(is_gradient, monkeypatch):
    """The assembly is only inspected, never run, because this CPU may lack the instruction."""
    from llvmlite import binding

    assert host()
    monkeypatch.setattr(this_machine, "_widest", lambda: 512)
    monkeypatch.setattr(this_machine, "_features", lambda: {"avx512bf16": True})
    conv = Convolution((Window(196, 196 if is_gradient else 3),), 128, 1, 128, 128)
    layout = Layout((2, 1, 0), (1, 0, 2), (1, 0, 2)) if is_gradient else Layout.channels_last(1)
    code = CodeBuilder(["bf16"] * 3)
    plan_gemm_kernel(Problem.from_layout(conv, layout), Machine(512, 32, has_pairs=True), "bf16").generate(code)
    target = binding.Target.from_default_triple().create_target_machine("znver4", opt=2)
    assembly = target.emit_assembly(binding.parse_assembly(str(code)))
    # An innermost loop is a label, some instructions, and a jump back to that label.
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1$", assembly, re.M)
    bodies = [body for _, body in loops if "vdpbf16ps" in body]
    # A trip takes 4 words for each of 24 accumulators, and stores no register.
    assert max(body.count("vdpbf16ps") for body in bodies) == 4 * 24
    assert not any(re.search(r"%zmm\d+, -?\d*\(", body) for body in bodies)


def checked_kernels(fn, *args, **options):
    """Assert that `fn` gives exactly stock JAX's values, and return the call and the kernel of each convolution
    in it.
    """
    lowered = lower(fn, *args, kernels=True, **options)
    for ours, stock in zip(*(jax.tree.leaves(run(*args)) for run in (lowered.compile(), jax.jit(fn))), strict=True):
        assert ours.dtype == stock.dtype
        np.testing.assert_array_equal(np.float32(ours), np.float32(stock))
    return [(Call.read(description_of(op)), kernel) for op, kernel in conv_kernel_calls(lowered.compiler_ir())]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("groups", [1, 64])
def test_a_step_with_float32_weights_converts_no_activation(dtype, groups):
    if not host().can_load({"bfloat16": "bf16", "float16": "f16"}[dtype]):
        pytest.skip("this CPU does not convert float16 with these vectors")
    layer = Layer(2, (12, 14), (3, 3), (64, 64), groups=groups)
    x, weights, dy = whole_numbers(*(like.shape for like in layer.shapes()))

    def step(x, weights, dy):
        y, back = jax.vjp(lambda x, weights: layer.forward(x, weights.astype(dtype)), x, weights)
        return y, *back(dy)

    calls = checked_kernels(step, x.astype(dtype), weights * np.float32(1 + 2**-13), dy.astype(dtype))
    dtypes = [buffer.dtype for call, _ in calls for buffer in call.buffers if buffer.shape[1:3] == (12, 14)]
    assert len(dtypes) == 6 and "f32" not in dtypes


def test_a_direct_convolutions_sum_in_several_blocks_is_rounded_once():
    layer = Layer(1, (300,), (9,), (256, 128), dtype="bfloat16")
    arguments = whole_numbers(*(like.shape for like in layer.shapes()[:2]), dtype="bfloat16")
    passes = 'conv-select-form{form="along the output features"},conv-fuse-elementwise'
    ((call, kernel),) = checked_kernels(layer.forward, *(abs(argument) for argument in arguments), passes=passes)
    assert max(kernel.schedule.block_grid.values()) > 1 and call.results[0].dtype == "f32"


@pytest.fixture
def embedded_constants():
    """Make JAX embed closed-over arrays as constants, where it would pass them as arguments."""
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
    ((_, kernel),) = checked_kernels(forward, x, passes=FORCE_GEMM)
    assert kernel.is_packed
    assert lower(forward, x, kernels=True, passes=FORCE_GEMM).as_text().count("stablehlo.constant") == 1
    # Weights that two layers read stay unpacked, or the program would hold them twice.
    sharing = checked_kernels(lambda x: (forward(x), forward(-x)), x, passes=FORCE_GEMM)
    assert not any(kernel.is_packed for _, kernel in sharing[:1])


@pytest.mark.usefixtures("every_rewrite_pays")
def test_an_epilogue_reads_operands_with_any_broadcast():
    layer = Layer(3, (9, 7), (3, 3), (24, 70))
    shapes = [like.shape for like in layer.shapes()]

    def fn(x, weights, residual, bias, per_row, per_example, image):
        return jax.nn.relu((layer.forward(x, weights) + bias) * per_row - per_example + residual * image)

    arguments = whole_numbers(*shapes, (70,), (9, 1, 1), (3, 1, 1, 1), shapes[2][1:])
    ((_, kernel),) = checked_kernels(fn, *arguments, passes=f"{FORCE_GEMM},conv-fuse-elementwise")
    assert len(kernel.epilogue.broadcasts) == 5


def test_an_operand_that_splits_the_features_stays_out_of_the_epilogue():
    assert OperandBroadcast(1, 72).follows_rows(72) and OperandBroadcast(144, 3, 72).follows_rows(72)
    assert not any(OperandBroadcast(*fields).follows_rows(72) for fields in [(1, 8), (8, 9), (144, 3, 8)])


@pytest.mark.parametrize("window", [(3,), (3, 3), (2, 7)])
def test_weights_with_their_taps_innermost_are_read_in_place(window):
    """These are PyTorch's weights. The input's gradient reads them with the two kinds of features exchanged."""
    spatial = "HW"[: len(window)]
    numbers = f"N{spatial}C", f"OI{spatial}", f"N{spatial}C"
    x, weights = whole_numbers((2, *(9, 8)[: len(window)], 77), (43, 77, *window))

    def step(x, weights):
        y, back = jax.vjp(
            lambda x: jax.lax.conv_general_dilated(x, weights, (1,) * len(window), "SAME", None, None, numbers), x
        )
        return y, *back(jax.numpy.clip(y, -2, 2))

    kernels = [kernel for _, kernel in checked_kernels(step, x, weights, passes=FORCE_GEMM)]
    assert [axis_outside_taps(kernel.blocking.problem) for kernel in kernels] == ["c", "f"]
    assert "stablehlo.transpose" not in lower(step, x, weights, kernels=True, passes=FORCE_GEMM).as_text()
