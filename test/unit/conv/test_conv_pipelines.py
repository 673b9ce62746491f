"""Checks the CPU and GPU pipelines, and each pass alone, against NumPy on convolutions drawn over all attributes."""

import dataclasses

import jax
import numpy as np
import pytest
import reference
from conv_checks import as_function, convolutions, execute, highest_rank, lower, module_text, rewrite

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout, read_convolution
from hlopass.passes.lib.conv.search import choice
from hlopass.passes.lib.conv.target import Target
from hlopass.passes.lib.targets.cpu.target import NativeCpu
from hlopass.passes.lib.targets.gpu.target import Cuda

pytestmark = pytest.mark.usefixtures("quick_compiles")

RANKS = range(7)


@pytest.fixture
def every_op_is_rewritten(monkeypatch):
    """Turn off every test of whether a form pays, since ops that are small enough for NumPy are too small to gain."""
    monkeypatch.setattr(choice, "_why_not_worth_planning", lambda task, target: None)
    monkeypatch.setattr(Target, "min_gain", 0)
    monkeypatch.setattr(NativeCpu, "is_clear_gain", Target.is_clear_gain)
    monkeypatch.setattr(Cuda, "why_never_rewritten", Target.why_never_rewritten)
    monkeypatch.setattr(Cuda, "trusts", Target.trusts)
    monkeypatch.setattr(choice.CompileContext, "is_worth_planning", staticmethod(lambda seconds, runs: True))
    choice.choose_by_model.cache_clear()
    choice.best_plans.cache_clear()
    yield
    choice.choose_by_model.cache_clear()
    choice.best_plans.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "cuda", "rocm"])
@pytest.mark.parametrize("rank", RANKS)
def test_pipeline_equals_the_reference(platform, rank, every_op_is_rewritten):
    rng = np.random.default_rng([rank, len(platform)])
    for case in range(6):
        conv, layout = reference.draw(rng, rank, empty=case < 2)
        x, kernel = reference.operands(rng, conv, layout)
        limit = [None, 2000][case % 2]
        module, messages = rewrite(module_text(conv, layout), platform, memory_limit=limit)
        assert messages or (limit and rank <= 3)
        assert highest_rank(module) <= 3
        np.testing.assert_array_equal(
            execute(module, x, kernel), reference.convolve(conv, layout, x, kernel), str(conv)
        )
        again, messages = rewrite(str(module), platform, memory_limit=limit)
        assert (str(again), messages) == (str(module), [])


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "kernels"), [("cpu", False), ("cpu", True), ("cuda", False)])
@pytest.mark.parametrize("rank", RANKS)
def test_gradients_equal_the_reference(platform, kernels, rank, every_op_is_rewritten):
    rng = np.random.default_rng([rank, len(platform), 1])
    for _ in range(4):
        conv, layout = reference.draw(rng, rank, differentiable=True)
        x, kernel = reference.operands(rng, conv, layout)
        dy = rng.integers(-3, 4, reference.shapes(conv, layout)[2]).astype(np.float32)

        def step(x, kernel, dy, conv=conv, layout=layout):
            y, gradients = jax.vjp(as_function(conv, layout), x, kernel)
            return y, *gradients(dy)

        lowered = lower(step, x, kernel, dy, platform=platform, kernels=kernels)
        assert all("hlopass.planned" in op.attributes for op in convolutions(lowered.compiler_ir()))
        assert highest_rank(lowered.compiler_ir()) <= 3
        expected = reference.convolve(conv, layout, x, kernel), *reference.gradients(conv, layout, x, kernel, dy)
        for got, wanted in zip(lowered.compile()(x, kernel, dy), expected, strict=True):
            np.testing.assert_array_equal(got, wanted, str(conv))


@pytest.mark.parametrize("rank", [4, 5, 6])
def test_reduce_rank_alone(rank):
    rng = np.random.default_rng([rank, 2])
    for case in range(5):
        conv, layout = reference.draw(rng, rank, empty=case == 0)
        x, kernel = reference.operands(rng, conv, layout)
        module, messages = rewrite(module_text(conv, layout), "cuda", passes="conv-reduce-rank")
        assert len(messages) == 1 and highest_rank(module) <= 3
        np.testing.assert_array_equal(
            execute(module, x, kernel), reference.convolve(conv, layout, x, kernel), str(conv)
        )


@pytest.mark.slow
@pytest.mark.parametrize("rank", RANKS[1:])
def test_remove_trivial_dims_alone(rank):
    rng = np.random.default_rng([rank, 3])
    trivial = [Window(1, 1), Window(1, 4, 2, 3, 4, 1, 1, True), Window(5, 1, 2, 1, 2, 3), Window(5, 2, 3, -1, -1, 1, 2)]
    trivial += [Window(3, 3, 2, input_dilation=3), Window(3, 3, 3, 2, 2, 2, reversed=True), Window(1, 3, 1, 1, 1)]
    for window in trivial:
        conv, layout = reference.draw(rng, rank)
        windows = list(conv.windows)
        windows[rng.integers(rank)] = window
        conv = dataclasses.replace(conv, windows=tuple(windows))
        x, kernel = reference.operands(rng, conv, layout)
        module, messages = rewrite(module_text(conv, layout), "cpu", passes="conv-remove-trivial-dims")
        assert len(messages) == 1 and highest_rank(module) < rank
        for op in convolutions(module):
            assert all(min(w.size, w.taps, w.output) > 1 and not w.parallel() for w in read_convolution(op)[0].windows)
        np.testing.assert_array_equal(
            execute(module, x, kernel), reference.convolve(conv, layout, x, kernel), str(conv)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "result_dtype"),
    [(name, name) for name in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "bool")]
    + [("int8", "int32"), ("uint8", "int32"), ("int16", "int64")],
)
@pytest.mark.parametrize(("platform", "passes"), [("cuda", "conv-legalize-types"), ("cpu", None)])
def test_integers_are_exact_and_wrap(dtype, result_dtype, platform, passes, every_op_is_rewritten):
    rng = np.random.default_rng([len(dtype), len(result_dtype), len(platform)])
    for rank in (1, 2, 4):
        conv, layout = reference.draw(rng, rank)
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        x, kernel = (rng.integers(low, high, s, dtype, endpoint=True) for s in reference.shapes(conv, layout)[:2])
        module, messages = rewrite(module_text(conv, layout, dtype, result_dtype), platform, passes=passes)
        assert messages and (platform == "cpu" or not convolutions(module))
        wide = reference.convolve(conv, layout, x.astype(np.int64), kernel.astype(np.int64))
        np.testing.assert_array_equal(execute(module, x, kernel), wide.astype(result_dtype), str(conv))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "result_dtype"),
    [(name, name) for name in ("float64", "complex64", "complex128", "bfloat16", "float16")]
    + [("bfloat16", "float32"), ("float8_e4m3fn", "float32"), ("int8", "float32"), ("float32", "float64")],
)
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_other_types(dtype, result_dtype, platform, every_op_is_rewritten):
    rng = np.random.default_rng([len(dtype), len(result_dtype), len(platform)])
    for rank in (1, 2, 4):
        conv, layout = reference.draw(rng, rank)
        x, kernel = reference.operands(rng, conv, layout, np.float64)
        if dtype.startswith("complex"):
            x, kernel = (
                real + 1j * imag for real, imag in zip((x, kernel), reference.operands(rng, conv, layout), strict=True)
            )
        module, messages = rewrite(module_text(conv, layout, dtype, result_dtype), platform)
        assert messages
        y = execute(module, x.astype(dtype), kernel.astype(dtype))
        np.testing.assert_array_equal(y, reference.convolve(conv, layout, x, kernel).astype(result_dtype), str(conv))


def test_negative_padding_reads_nothing_outside_the_input():
    """Given this window as it is, XLA:CPU of JAX 0.10 returns garbage."""
    conv, layout = reference.draw(np.random.default_rng(0), 2)
    conv = dataclasses.replace(conv, windows=(Window(1, 1), Window(19, 3, 2, -1, 1)), groups=1, inputs=20)
    layout = layout.channels_last(2)
    x, kernel = reference.operands(np.random.default_rng(0), conv, layout)
    module, _ = rewrite(module_text(conv, layout), "cpu", passes="conv-remove-trivial-dims")
    assert [read_convolution(op)[0].windows for op in convolutions(module)] == [(Window(18, 3, 2, 0, 1),)]
    np.testing.assert_array_equal(execute(module, x, kernel), reference.convolve(conv, layout, x, kernel))


@pytest.mark.parametrize("passes", ["default", "conv-crop-input"])
def test_a_small_op_with_negative_padding_is_right_on_every_version_of_jax(passes):
    """These are too small to get a form, and XLA:CPU of JAX 0.10 returns garbage for most of them."""
    rng = np.random.default_rng(0)
    for _ in range(8):
        size, taps, stride, crop, high = (
            int(rng.integers(*ends)) for ends in ((7, 20), (1, 4), (1, 3), (1, 6), (1, 4))
        )
        conv, layout = Convolution((Window(size, taps, stride, -crop, high),), 2, 1, 8, 3), Layout.channels_last(1)
        x, kernel = reference.operands(rng, conv, layout)
        module, remarks = rewrite(module_text(conv, layout), "cpu", passes=passes)
        assert passes == "default" or "would read past its end" in remarks[0]
        np.testing.assert_array_equal(execute(module, x, kernel), reference.convolve(conv, layout, x, kernel))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_an_empty_input_with_padding_gives_zeros(platform):
    conv, layout = (
        Convolution((Window(4, 2),) * 3 + (Window(0, 2, low=2, high=3),), 2, 1, 3, 5),
        Layout.channels_last(4),
    )
    module, _ = rewrite(module_text(conv, layout), platform)
    y = execute(module, *reference.operands(np.random.default_rng(0), conv, layout))
    assert not convolutions(module) and y.shape == (2, 3, 3, 3, 4, 5) and not y.any()
