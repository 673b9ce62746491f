"""Layers under XLA's real GPU compiler, stock beside hlopass."""

import dataclasses
import functools
import math
import runpy

import jax
import numpy as np
import pytest
import reference
from compilers import compiled, job, needs, stock_and_ours
from conv_checks import module_text, rewrite, rewrites
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context

from benchmarks.cpu import windows
from benchmarks.programs.draws import draw_layer, tasks_of
from benchmarks.programs.layer import GPU_LAYERS, OPS, Layer
from hlopass._check.execute import CompileJob
from hlopass._check.hlo_stats import LONG_WINDOW, LOOP_NEST
from hlopass.passes.lib.conv.search.tuning import module as timed_module
from hlopass.passes.lib.manager.options import Options
from hlopass.passes.lib.targets import target_for
from hlopass.passes.lib.targets.gpu.cudnn_routines import cudnn_routine, stock_routine

pytestmark = [needs("h100"), pytest.mark.slow]
TYPES = "float32", "bfloat16", "float16", "float64", "complex64", "float8_e4m3fn", "int8", "uint8", "int32"


def op_of(layer, op):
    """Integers have no gradients, but a quantized network's backward pass has the same two convolutions."""
    shapes = layer.shapes()
    floats = dataclasses.replace(layer, dtype="float32")
    closed = jax.make_jaxpr(lambda *args: floats.step(*args)[op])(*floats.shapes())

    def compute(*args):
        values = dict(zip(closed.jaxpr.invars, args, strict=True))
        for eqn in closed.jaxpr.eqns:
            values[eqn.outvars[0]] = eqn.primitive.bind(*(values[var] for var in eqn.invars), **eqn.params)
        return values[closed.jaxpr.outvars[0]]

    return compute, *shapes


def limit_of(layer, options):
    with jax.enable_x64():
        return options.memory_budget(sum(math.prod(like.shape) * like.dtype.itemsize for like in layer.shapes()))


def drawn(rng, rank, dtype):
    layer = draw_layer(rng, rank=rank)
    return dataclasses.replace(layer, batch=8 * layer.batch, dtype=dtype)


@pytest.mark.parametrize("rank", range(1, 7))
def test_random_layers_compile_onto_no_slower_route_and_within_the_limit(rank):
    rng = np.random.default_rng([rank, 9])
    layers = [drawn(rng, rank, dtype) for dtype in (*TYPES, "float32", "bfloat16")]
    with jax.enable_x64():
        programs = {(layer, op): op_of(layer, op) for layer in layers for op in range(3)}
    ours = compiled("h100", {name: job("h100", *program, strict=True) for name, program in programs.items()})
    # Above three dimensions stock has no long window to compare with, and each abort costs a new process.
    stock = compiled("h100", {name: job("h100", *program) for name, program in programs.items() if rank <= 3})
    for (layer, op), census in ours.items():
        assert hasattr(census, "routines"), (layer, op, census)
        assert not census.routines[LOOP_NEST], (layer, op)
        before = getattr(stock.get((layer, op)), "routines", {})
        assert census.routines[LONG_WINDOW] <= before.get(LONG_WINDOW, 0), (layer, op)
        assert census.memory <= limit_of(layer, Options()), (layer, op)


def test_ops_with_any_attributes_compile_and_leave_no_loop_nest():
    rng, jobs = np.random.default_rng(9), {}
    for number in range(28):
        conv, layout = reference.draw(rng, number % 7)
        text = module_text(conv, layout, TYPES[number % len(TYPES)])
        jobs[text] = CompileJob.from_module(rewrite(text, "cuda")[0], "cuda")
    for text, census in compiled("h100", jobs).items():
        assert hasattr(census, "routines") and not census.routines[LOOP_NEST], (text, census)


def test_the_routes_are_those_that_the_target_expects():
    rng, jobs, expected = np.random.default_rng(3), {}, {}
    for number in range(30):
        conv, layout = reference.draw(rng, 1 + number % 3)
        jobs[conv] = CompileJob.from_module(ir.Module.parse(module_text(conv, layout), make_ir_context()), "cuda")
        expected[conv] = cudnn_routine(conv, layout.batch_grouped)
    for name, layer in GPU_LAYERS.items():
        for op, task in enumerate(tasks_of(layer, "cuda") if layer.rank <= 3 else ()):
            jobs[name, op], expected[name, op] = job("h100", *op_of(layer, op)), stock_routine(task)
    found = {name: list(census.routines) for name, census in compiled("h100", jobs).items()}
    assert found == {name: [field.value] for name, field in expected.items()}
    assert len(set(expected.values())) == 5


def test_the_benchmarks_layers_end_on_the_routes_that_were_measured():
    programs = {(name, OPS[op]): op_of(layer, op) for name, layer in GPU_LAYERS.items() for op in range(3)}
    ours = compiled("h100", {name: job("h100", *program, strict=True) for name, program in programs.items()})
    for (name, op), census in ours.items():
        fast = {"convBackwardFilter"} if op == "kernel gradient" else {"convForward", "convBackwardInput"}
        assert set(census.routines) <= {"matmul", *fast}, (name, op)
        assert census.memory <= limit_of(GPU_LAYERS[name], Options()), (name, op)
    # Crossed groups beat a plain reduction only with TF32.
    gradient = op_of(GPU_LAYERS["convnext_depthwise"], 2)
    (crossed,) = compiled("h100", {0: job("h100", *gradient, strict=True, fast_math=True)}).values()
    assert crossed.routines == {"convBackwardFilter": 1} and not ours["convnext_depthwise", "kernel gradient"].routines


@pytest.mark.parametrize("taps", [2, 4])
def test_the_input_gradient_of_a_strided_layer_keeps_its_routine(taps):
    layer = Layer(256, (32, 32), (taps, taps), (64, 128), stride=2)
    ((stock, ours),) = stock_and_ours("h100", {"step": (layer.step, *layer.shapes())}).values()
    assert ours == stock and ours.routines["convBackwardInput"] == 1


def test_the_kernel_gradient_of_a_parallel_dimension_is_a_backward_filter():
    def loss(kernel, x):
        return jax.lax.conv_general_dilated(x, kernel, (15, 1), [(0, 0), (1, 1)], (16, 1)).sum() ** 2

    shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(32, 32, 16, 3), (8, 32, 16, 200)])
    ((_, ours),) = stock_and_ours("h100", {"gradient": (jax.grad(loss), *shapes)}).values()
    assert ours.routines["convBackwardFilter"] == 1 and not ours.routines[LONG_WINDOW]


def test_8_bit_layers_are_kept_wherever_stock_compiles_them_to_one_call():
    def convolve(x, kernel, dtype="int32", **window):
        numbers = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(
            x, kernel, (1, 1), [(1, 1)] * 2, dimension_numbers=numbers, preferred_element_type=dtype, **window
        )

    def programs(dtype, *functions):
        shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(4, 12, 13, 32), (3, 3, 32, 64)]]
        return {(dtype, number): (function, *shapes) for number, function in enumerate(functions)}

    kept = programs(
        "int8",
        lambda x, k: convolve(x, k).astype("float32"),
        lambda x, k: jax.nn.relu(jax.jit(convolve)(x, k) * 0.1 + 1),
        lambda x, k: jax.numpy.clip(convolve(x, k), -128, 127).astype("int8"),
        lambda x, k: jax.lax.clamp(-128, convolve(x.astype("int32"), k.astype("int32")), 127).astype("int8"),
        lambda x, k: convolve(x, k, lhs_dilation=(2, 2)).astype("float32"),
        lambda x, k: convolve(x, k, "float32"),
    )
    kept |= programs(
        "float8_e4m3fn", *(functools.partial(convolve, dtype=dtype) for dtype in (None, "bfloat16", "float32"))
    )
    for name, (stock, ours) in stock_and_ours("h100", kept).items():
        assert ours == stock and ours.routines.total() == 1 and not rewrites(*kept[name], platform="cuda"), name
    refused = programs(
        "int8",
        convolve,
        lambda x, k: convolve(x, k).astype("bfloat16"),
        lambda x, k: jax.numpy.clip(convolve(x, k), -127, 127).astype("int8"),
        lambda x, k: (y := convolve(x, k), y.astype("float32")),
    )
    refused |= programs("uint8", lambda x, k: convolve(x, k).astype("float32"))
    assert {stock for stock, _ in stock_and_ours("h100", refused).values()} == {None}


def test_the_examples_step_has_every_convolution_on_a_cudnn_routine(pytestconfig):
    example = runpy.run_path(str(pytestconfig.rootpath / "examples" / "neighbourhood_consensus.py"))
    scores, truth = example["matches"](np.random.default_rng(0))
    parameters = jax.eval_shape(example["model"].init, jax.random.key(0), scores)
    state = jax.eval_shape(example["optimizer"].init, parameters)
    step = example["train"], parameters, state, scores, truth.astype(np.int32)
    ((stock, ours),) = stock_and_ours("h100", {"step": step}).values()
    assert stock is None
    # Three outputs, three kernel gradients, and the input gradients of all layers but the first.
    assert all(name.startswith("conv") for name in ours.routines), ours.routines
    assert ours.routines["convBackwardFilter"] >= 3 and ours.routines.total() >= 8


def test_windowed_ops_compile_as_they_are():
    """This is why `window-select-form` leaves them to XLA on a GPU."""
    programs = {name: (fn, jax.ShapeDtypeStruct(shape, dtype)) for name, (fn, shape, dtype) in windows.CASES.items()}
    assert all(stock == ours for stock, ours in stock_and_ours("h100", programs).values())


@pytest.mark.parametrize(
    "layer",
    [
        Layer(8, (32, 32), (4, 4), (1, 16), stride=2),
        Layer(8, (32, 32), (4, 4), (16, 1), stride=2),
        Layer(8, (32, 32), (1, 4), (8, 8), stride=2, channels_first=True),
        Layer(8, (32, 32), (3, 3), (16, 16), stride=2, groups=16),
    ],
    ids=["one input", "one output", "one tap", "depthwise"],
)
def test_the_original_that_is_timed_takes_stocks_routine(layer):
    cuda, tasks = target_for("cuda"), tasks_of(layer, "cuda")
    modules = [ir.Module.parse(timed_module.module_text(task, cuda, None), make_ir_context()) for task in tasks]
    timed = compiled("h100", {op: CompileJob.from_module(module, "cuda") for op, module in enumerate(modules)})
    stock = compiled("h100", {op: job("h100", *op_of(layer, op)) for op in range(3)})
    assert [outcome.routines for outcome in timed.values()] == [outcome.routines for outcome in stock.values()]
