"""A kernel with a prologue and an epilogue gives what NumPy gives around the same kernel without them."""

import dataclasses
import os

import numpy as np
import pytest
from guarded import GuardedRunner

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.kernels.convolutions import RowKernel, problem_of, with_prologue
from hlopass.passes.lib.cpu.kernels.depthwise.kernel import DepthwiseGradientKernel, DepthwiseKernel
from hlopass.passes.lib.cpu.kernels.depthwise.tiling import plan_tiling
from hlopass.passes.lib.cpu.kernels.fused_ops import Epilogue, OperandBroadcast, Prologue
from hlopass.passes.lib.cpu.kernels.gemm.blocking import plan_gemm_kernel
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.runtime.stored_graphs import decode_graph

DRAWS = int(os.environ.get("HLOPASS_DRAWS", 2))
# With the operands a and b, these are `x * a + b`, which does not map 0 to 0, and `y, y * a + b, y, y * b`.
PROLOGUE = decode_graph(["0", "1", "multiply", "2", "add"])
EPILOGUE = decode_graph(["0", "0", "1", "multiply", "2", "add", "0", "0", "2", "multiply"])


def draw_kernel(rng, kind, machine, examples, features):
    """Draw a kernel for a 2-D layer, with far smaller blocks than usual. Return it, and its input's spatial shape."""
    size = int(rng.integers(3, 9)), int(rng.integers(8, 20))
    stride = int(rng.choice([1, 1, 2]))
    taps = 3 if "depthwise" in kind else 1
    windows = [Window(length, taps, stride, taps // 2, taps // 2) for length in size]
    outputs = int(rng.integers(130, 170) if "skipping" in kind else rng.integers(32, 90))
    groups, inputs, outputs = (features, 1, 1) if "depthwise" in kind else (1, features, outputs)
    problem = Problem.from_layout(
        Convolution(tuple(windows), examples, groups, inputs, outputs), Layout.channels_last(2)
    )
    if "gradient" in kind:
        highs = [(w.output - 1) * stride + taps - w.size - w.low for w in windows]
        windows = [Window(w.size, w.output, 1, w.low, high, 1, stride) for w, high in zip(windows, highs, strict=True)]
        orders = ("c", "i0", "i1", "g", "n"), ("c", "w0", "w1", "g", "f"), ("o0", "o1", "n", "g", "f")
        problem = Problem(Convolution(tuple(windows), inputs, groups, examples, outputs), *orders)
    if "depthwise" in kind:
        tiling = plan_tiling(problem, machine, 4)
        tiling = dataclasses.replace(tiling, block_channels=3 * tiling.lanes, bands=2)
        return (DepthwiseGradientKernel if "gradient" in kind else DepthwiseKernel)("f32", machine.bits, tiling), size
    kernel = plan_gemm_kernel(problem, machine, "", skips_zeros="skipping" in kind)
    sizes = {"tiles_per_chunk": int(rng.integers(2, 6)), "panels_per_group": int(rng.integers(1, 4))}
    kernel = dataclasses.replace(kernel, blocking=dataclasses.replace(kernel.blocking, depth=64, **sizes))
    return (kernel if "gradient" in kind else dataclasses.replace(kernel, examples=1)), size


def draw_operands(rng, shape):
    """Draw two operands that are broadcast in any way to a tensor of (examples, positions, features)."""
    examples, positions, features = shape
    broadcasts = {
        (1, 1, 1): OperandBroadcast(1, 1),
        (1, 1, features): OperandBroadcast(1, features),
        (1, positions, 1): OperandBroadcast(features, positions),
        (1, positions, features): OperandBroadcast(1, positions * features),
        (examples, 1, 1): OperandBroadcast(positions * features, examples),
        (examples, 1, features): OperandBroadcast(positions * features, examples, features),
        shape: OperandBroadcast(1, examples * positions * features),
    }
    shapes = [list(broadcasts)[index] for index in rng.integers(len(broadcasts), size=2)]
    return tuple(map(broadcasts.get, shapes)), [np.float32(rng.integers(-2, 3, each)) for each in shapes]


@pytest.mark.parametrize("bits", [256, *(pytest.param(bits, marks=pytest.mark.slow) for bits in (128, 512))])
@pytest.mark.parametrize(
    "kind", ["dense", "skipping", "gradient", "skipping gradient", "depthwise", "depthwise gradient"]
)
def test_drawn_prologues_and_epilogues(kind, bits):
    for seed in range(DRAWS if bits == 256 else DRAWS // 2):
        rng = np.random.default_rng([seed, bits, len(kind)])
        examples = int(rng.integers(2, 4))
        features = int(rng.choice([16, 48, 112] if kind == "skipping" or "depthwise" in kind else [19, 37, 64, 150]))
        plain, size = draw_kernel(rng, kind, Machine.for_width(bits), examples, features)
        shape = examples, size[0] * size[1], features
        x = np.float32(rng.integers(-2, 3, shape))
        second = np.float32(rng.integers(-2, 3, plain.elements[1]))
        broadcasts, (a, b) = draw_operands(rng, shape)
        kernel = with_prologue(plain, Prologue(PROLOGUE, broadcasts))
        operands = [x, second, a, b]
        y = GuardedRunner(plain)(x * a + b, second)
        if not isinstance(kernel, RowKernel):
            np.testing.assert_array_equal(GuardedRunner(kernel)(*operands), y, str(kernel))
            continue

        conv = problem_of(kernel).conv
        y = y.reshape(examples, -1, conv.groups * conv.outputs)
        broadcasts, (a, b) = draw_operands(rng, y.shape)
        kernel = dataclasses.replace(kernel, epilogue=Epilogue(EPILOGUE, broadcasts, sums=2))
        first, second, *sums = GuardedRunner(kernel).results(*operands, a, b)
        found = [first, second, *(partial.reshape(kernel.sums_shape).sum(1) for partial in sums)]
        for ours, expected in zip(found, [y, y * a + b, y.sum(1), (y * b).sum(1)], strict=True):
            np.testing.assert_array_equal(ours.reshape(expected.shape), expected, str(kernel))
