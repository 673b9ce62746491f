"""Generated kernels work as XLA calls them: on any threads, through caches and serialization, and with clear errors.

Modules that may leave this process, such as exports, must contain no kernels.
"""

import ctypes
import functools
import gc
import hashlib
import json
import os
import shlex
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_checks import execute, lower, whole_numbers
from jax import lax
from jax.scipy.signal import convolve2d

import hlopass
from benchmarks.programs.layer import Layer
from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.dialect_utils.ir.dtypes import F32
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.conv.search import choice
from hlopass.passes.lib.cpu.machine import Machine, host
from hlopass.passes.lib.cpu.runtime import abi, loading
from hlopass.passes.lib.cpu.runtime.description import TARGET
from hlopass.passes.lib.targets.cpu.direct_lowering import direct_lowerings

LAYER = Layer(1, (40, 36), (3, 3), (24, 40))
ARGS = whole_numbers(*(like.shape for like in LAYER.shapes()))
lower_with_kernels = functools.partial(lower, kernels=True)


def assert_matches_stock(fn, *args, calls=1):
    """Assert that `fn` lowers to at least so many kernel calls, and gives exactly the values of stock JAX."""
    lowered = lower_with_kernels(fn, *args)
    assert lowered.as_text().count(f"@{TARGET}") >= calls
    jax.tree.map(np.testing.assert_array_equal, lowered.compile()(*args), jax.jit(fn)(*args))


@pytest.fixture
def python(command, pytestconfig):
    """Give a function that runs a script in a new process, with `layer` defined, and returns the finished command."""

    def run(script, *before, **environment):
        start = f"import sys, jax, hlopass\nfrom benchmarks.programs.layer import Layer\nlayer = {LAYER}\n"
        done = command(
            *before, sys.executable, "-c", start + script, PYTHONPATH=str(pytestconfig.rootpath), **environment
        )
        assert done.status == 0, done.errors
        return done

    return run


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
@pytest.mark.parametrize("channels_first", [False, True])
def test_a_step_is_three_kernels(dtype, channels_first):
    layer = Layer(2, (20, 18), (3, 3), (12, 20), groups=2, dtype=dtype, channels_first=channels_first)
    with jax.enable_x64():
        arguments = [np.sign(array).astype(dtype) for array in whole_numbers(*(like.shape for like in layer.shapes()))]
        assert_matches_stock(layer.step, *arguments, calls=3)


def test_other_dtypes_get_stablehlo_forms():
    layer = Layer(2, (20, 18), (5, 5), (32, 32), groups=32, dtype="int32")
    text = lower_with_kernels(layer.forward, *layer.shapes()[:2]).as_text()
    assert TARGET not in text and "stablehlo.convolution" not in text


def test_transposes_around_a_kernel_are_not_taken_for_layouts():
    assert_matches_stock(lambda x, kernel: LAYER.forward(x.T, kernel.T).transpose(0, 3, 1, 2) + 1, ARGS[0].T, ARGS[1].T)


def test_in_a_loop_a_branch_and_a_manual_region():
    layer = Layer(8, (20, 18), (3, 3), (16, 16))
    mesh, (x, kernel) = jax.sharding.Mesh(jax.devices(), "d"), whole_numbers((8, 20, 18, 16), (3, 3, 16, 16))

    def advance(h, flag):
        return lax.cond(flag, lambda: jnp.sign(layer.forward(h, kernel)), lambda: -h), None

    def recur(x):
        return lax.scan(advance, x, np.array([True, False, True]))[0]

    assert_matches_stock(jax.shard_map(recur, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d")), x)


def test_a_long_sum_is_accurate():
    layer = Layer(16, (500, 500), (3, 3), (2, 2))
    x, dy = (np.random.default_rng(seed).random(layer.shapes()[0].shape, np.float32) for seed in (0, 1))
    kernel = np.zeros((3, 3, 2, 2), np.float32)
    lowered = lower_with_kernels(lambda *args: layer.step(*args)[2], x, kernel, dy)
    exact = np.tensordot(x.astype(np.float64), dy.astype(np.float64), [(0, 1, 2)] * 2)
    assert TARGET in lowered.as_text()
    np.testing.assert_allclose(lowered.compile()(x, kernel, dy)[1, 1], exact, rtol=2e-6)


@pytest.mark.slow
def test_the_result_is_the_same_for_any_number_of_threads(python):
    script = """
import hashlib, numpy as np
with hlopass.enable(strict=True):
    step, arguments = jax.jit(layer.step), layer.arguments()
    print({hashlib.sha256(b"".join(np.asarray(y).tobytes() for y in step(*arguments))).hexdigest() for _ in range(50)})
"""
    compiled = lower_with_kernels(LAYER.step, *LAYER.arguments()).compile()
    digest = hashlib.sha256(b"".join(np.asarray(y).tobytes() for y in compiled(*LAYER.arguments()))).hexdigest()
    assert python(script, "taskset", "-c", "0").text == python(script).text == f"{ {digest} }\n"


def test_one_example_is_split_into_tasks():
    problem = Problem.from_layout(
        Convolution((Window(56, 3, low=1, high=1),) * 2, 1, 1, 64, 64), Layout.channels_last(2)
    )
    grid = next(direct_lowerings(problem, host(), F32)).schedule(problem).task_grid
    assert np.prod(list(grid.values())) >= 8


def test_threads_compile_and_run_at_once():
    def run(size):
        layer = Layer(1, (size, 30), (3, 3), (16, 24))
        arguments = whole_numbers(*(like.shape for like in layer.shapes()))
        assert_matches_stock(layer.step, *arguments)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, [20, 21, 22, 23] * 2))


def record_compiling_threads(monkeypatch):
    """Return a list to which each compilation of a kernel, from now on, appends the name of its thread."""
    assert loading.ensure_registered()
    threads = []
    compile_code = loading.CompiledCode

    def recording(*arguments):
        threads.append(threading.current_thread().name)
        return compile_code(*arguments)

    monkeypatch.setattr(loading, "CompiledCode", recording)
    return threads


def test_gemm_layers_of_different_sizes_share_their_code(monkeypatch):
    threads = record_compiling_threads(monkeypatch)
    layers = [Layer(1, (24, 2 * n), (3, 3), (8 * n, 192)) for n in (9, 12, 15)]
    arguments = [whole_numbers(*(like.shape for like in layer.shapes()[:2])) for layer in layers]
    assert_matches_stock(
        lambda operands: [layer.forward(*each) for layer, each in zip(layers, operands, strict=True)],
        arguments,
        calls=3,
    )
    assert len(threads) <= 1


def test_the_kernels_of_a_module_are_compiled_together_and_once(monkeypatch):
    threads = record_compiling_threads(monkeypatch)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    layers = [Layer(1, (size, 29), (3, 3), (7, 12)) for size in range(150, 156)]
    arguments = [whole_numbers(*(like.shape for like in layer.shapes())) for layer in layers]
    assert_matches_stock(
        lambda operands: [layer.step(*given) for layer, given in zip(layers, operands, strict=True)],
        arguments,
        calls=18,
    )
    assert 12 <= len(threads) <= 18 and len(set(threads)) in (2, 3)


def test_a_thread_that_outlives_the_main_one_can_compile(python):
    script = """
import threading
hlopass.enable(strict=True)
lowered = jax.jit(layer.step).lower(*layer.shapes())
threading.Thread(target=lambda: (threading.main_thread().join(), print(len(lowered.compile()(*arguments))))).start()
"""
    assert python("arguments = layer.arguments()" + script).text == "3\n"


@pytest.mark.slow
def test_code_that_no_executable_holds_is_freed(monkeypatch):
    monkeypatch.setattr(loading, "_MAX_UNUSED_KERNELS", 2)
    held, loaded = lower_with_kernels(LAYER.forward, *ARGS[:2]).compile(), loading._runtime().loaded
    counts = []
    for size in range(40, 48):
        layer = Layer(1, (size, 30), (3, 3), (16, 24))
        lower_with_kernels(layer.forward, *layer.shapes()[:2]).compile()
        jax.clear_caches()
        gc.collect()
        counts.append(len(loaded))
    assert counts[-1] == counts[3]
    np.testing.assert_array_equal(held(*ARGS[:2]), LAYER.forward(*ARGS[:2]))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("tensor<1x40x36x24xf32>", "tensor<1x36x40x24xf32>", "called with other shapes or types"),
        ("tensor<1x40x36x40xf32>", "tensor<1x40x36x40xi32>", "called with other shapes or types"),
        ("[1,40,36,24]", "[1,40,36,25]", "cannot load a kernel: its description does not fit its shapes"),
        (r"f32\22,\22shape", r"f64\22,\22shape", "cannot load a kernel: its description does not fit its types"),
        (r"format\22:2", r"format\22:3", "cannot load a kernel: it was made by another version of hlopass"),
        ("row_count", "row_colour", "cannot load a kernel: it was made by another version of hlopass"),
        (r"format\22:2", "format", "cannot load a kernel"),
    ],
)
def test_a_call_that_does_not_fit_its_kernel_is_an_error(old, new, cause):
    text = lower_with_kernels(LAYER.forward, *ARGS[:2]).as_text()
    x = ARGS[0].swapaxes(1, 2) if "36x40x24" in new else ARGS[0]
    assert old in text
    with pytest.raises(jax.errors.JaxRuntimeError, match=cause):
        execute(text.replace(old, new), x, ARGS[1])


def test_the_installed_ffi_is_known():
    assert abi.is_compatible(abi.installed_version())


def test_later_minor_versions_of_the_ffi_are_accepted_by_the_sizes_of_their_structs():
    versions = [(), (0, 2), (0, 3), (0, 7), (0, 40), (1, 0), (1, 5)]
    assert [version for version in versions if abi.is_compatible(version)] == [(0, 3), (0, 7), (0, 40)]
    size = ctypes.sizeof(abi.Api)
    assert [abi.has_all_fields(abi.Api(stated)) for stated in (size - 8, size, size + 64)] == [False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        (
            "hlopass.passes.lib.cpu.runtime.abi.installed_version = lambda: (1, 0)",
            "it does not know version 1.0 of XLA's FFI",
        ),
        ("sys.modules['llvmlite'] = None", "llvmlite"),
        ("import platform; platform.system = lambda: 'Windows'", "known to work only on Linux"),
    ],
)
def test_where_kernels_cannot_run_there_are_forms_and_one_warning(python, sabotage, cause):
    done = python(f"""{sabotage}
import warnings; warnings.simplefilter("always")
hlopass.enable(strict=True)
for each in (layer, Layer(2, (20, 18), (5, 5), (32, 32), groups=32)):
    text = jax.jit(each.step).lower(*each.shapes()).as_text()
    assert "hlopass.kernel" not in text
assert "stablehlo.multiply" in text
""")
    assert done.errors.count("hlopass generates no CPU kernels") == 1 and cause in done.errors


def test_exports_optimize_and_the_command_line_stay_portable(opt):
    stock = jax.jit(LAYER.step).lower(*ARGS).as_text()
    with hlopass.enable(strict=True):
        exported = jax.export.export(jax.jit(LAYER.step))(*ARGS)
        assert TARGET in jax.jit(LAYER.step).lower(*ARGS).as_text()
    texts = (
        exported.mlir_module(),
        str(hlopass.optimize(stock, platform="cpu")),
        opt("--hlopass-pipeline", stdin=stock).text,
    )
    assert all("stablehlo.convolution" in text and TARGET not in text for text in texts)
    assert TARGET not in lower(LAYER.step, *ARGS, kernels=False).as_text()


@pytest.mark.slow
def test_a_serialized_executable_loads_in_another_process(python):
    python("""
import pickle
from jax.experimental.serialize_executable import serialize
hlopass.enable(strict=True)
compiled = jax.jit(layer.step).lower(*layer.shapes()).compile()
assert "hlopass.kernel" in compiled.as_text()
pickle.dump((serialize(compiled), jax.device_get(compiled(*layer.arguments()))), open("step.pickle", "wb"))
""")
    script = """
import pickle, numpy as np
from jax.experimental.serialize_executable import deserialize_and_load
hlopass.enable()
jax.jit(lambda x: x + 1)(1.0)
assert "llvmlite" not in sys.modules
data, expected = pickle.load(open("step.pickle", "rb"))
print(all(map(np.array_equal, deserialize_and_load(*data)(*layer.arguments()), expected)))
"""
    assert python(script).text == "True\n"


@pytest.mark.slow
def test_the_persistent_cache_holds_no_code_and_tells_widths_apart(python, tmp_path):
    script = """
hlopass.enable(strict=True)
arguments = jax.tree.map(jax.numpy.sign, layer.arguments())
print([float(y.sum()) for y in jax.jit(layer.step)(*arguments)])
"""
    cache = {"JAX_COMPILATION_CACHE_DIR": "cache", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    outputs = {python(script, HLOPASS_VECTOR_BITS=bits, **cache).text for bits in ("512", "512", "128")}
    distinct_widths = 2 if Machine.widest().bits > 128 else 1
    assert len(outputs) == 1
    assert len(list((tmp_path / "cache").glob("jit_step*cache"))) == distinct_widths


def test_a_wrong_width_is_an_error(monkeypatch):
    monkeypatch.setenv("HLOPASS_VECTOR_BITS", "64")
    with pytest.raises(ValueError, match="HLOPASS_VECTOR_BITS must be 128, 256 or 512, not '64'"):
        host()


def test_tuning_times_kernels_under_a_key_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOPASS_TUNING_FILE", str(file := tmp_path / "tuning.json"))
    layer = Layer(2, (16, 14), (3, 3), (16, 16), groups=16)
    lower(layer.forward, *layer.shapes()[:2], tune=True, kernels=False)
    portable = json.loads(file.read_text())["entries"]
    lower_with_kernels(layer.forward, *layer.shapes()[:2], tune=True)
    first, second = json.loads(file.read_text())["entries"].items()
    assert dict([first]) == portable and any(name.startswith("generated kernel") for name in second[1]["seconds"])


@pytest.mark.parametrize("kernels", [False, True])
def test_an_op_in_a_long_loop_is_not_too_small(kernels):
    def solve(u, trips):
        stencil = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]], "f")
        return lax.scan(lambda u, _: (u + convolve2d(u, stencil, "same"), None), u, length=trips)[0]

    for trips, is_kept in ((1, True), (10_000, False)):
        text = lower(functools.partial(solve, trips=trips), np.ones((16, 16), "f"), kernels=kernels).as_text()
        assert ("stablehlo.convolution" in text) == is_kept


def test_an_eager_op_is_rewritten_only_if_one_run_pays_for_it(monkeypatch):
    choices, by_model = [], choice.choose_by_model
    monkeypatch.setattr(choice, "choose_by_model", lambda *args: choices.append(by_model(*args)) or choices[-1])
    x, taps = whole_numbers((48_000,), (101,))
    heavy = Layer(1, (12,) * 4, (5,) * 4, (16, 16))
    with hlopass.enable(strict=True):
        jnp.convolve(x, taps)
        convolve2d(x.reshape(200, -1), taps[:49].reshape(7, 7))
        jax.jit(jnp.convolve)(x, taps)
        heavy.forward(*heavy.arguments()[:2])
    assert [bool(chosen.form) for chosen in choices] == [False, False, True, True]


def test_a_module_for_several_platforms_holds_no_kernel():
    with hlopass.enable(strict=True):
        traced = jax.jit(LAYER.step).trace(*ARGS)
        texts = [traced.lower(lowering_platforms=names).as_text() for names in (("cpu",), ("cpu", "cuda"))]
    assert [TARGET in text for text in texts] == [True, False]


@pytest.mark.parametrize("program", ["step", "in a loop", "called twice"])
def test_xla_counts_the_flops_of_kernels(program):
    layer = Layer(4, (40, 36), (3, 3), (24, 24))
    shared = jax.jit(layer.forward)
    fn = {
        "step": layer.step,
        "in a loop": lambda x, kernel, _: lax.fori_loop(0, 5, lambda _, x: layer.forward(x, kernel), x),
        "called twice": lambda x, kernel, _: shared(shared(x, kernel), kernel),
    }[program]
    ours, stock = lower_with_kernels(fn, *layer.shapes()), jax.jit(fn).lower(*layer.shapes())
    assert "stablehlo.convolution" not in ours.as_text()
    assert ours.compile().cost_analysis()["flops"] == pytest.approx(stock.compile().cost_analysis()["flops"], rel=0.02)


def test_an_interrupt_while_a_kernel_loads_comes_after_the_compile(python):
    script = """
import os, signal, threading
from hlopass.passes.lib.cpu.runtime import loading
signal.signal(signal.SIGINT, signal.default_int_handler)
load, threads = loading._LoadedKernel, []

def interrupted(description):
    threads.append(threading.get_ident())
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    return load(description)

hlopass.enable(strict=True)
arguments = layer.arguments()[:2]
lowered, loading._LoadedKernel = jax.jit(layer.forward).lower(*arguments), interrupted
try:
    lowered.compile()
except KeyboardInterrupt:
    print("interrupted", threading.get_ident() in threads)
print(jax.jit(layer.forward)(*arguments).shape)
"""
    assert python(script).text == "interrupted False\n(1, 40, 36, 40)\n"


def test_the_reproducer_shows_the_kernels_of_the_run(opt, tmp_path):
    layer = Layer(4, (40, 36), (5, 5), (32, 32), groups=32)
    lower_with_kernels(layer.forward, *layer.shapes()[:2], dump_to=tmp_path / "dump", huge_pages=False)
    (folder,) = (tmp_path / "dump").iterdir()
    flags = shlex.split((folder / "reproducer.mlir").read_text("utf-8").partition("\n")[0].partition("%s")[2])
    again = opt(folder / "reproducer.mlir", *flags).text
    assert TARGET in again and again == opt(max(folder.glob("*after.mlir"))).text


def test_the_command_line_plans_for_any_width_and_number_of_runs(opt):
    stock = jax.jit(LAYER.forward).lower(*ARGS[:2]).as_text()
    wide = opt("--hlopass-pipeline", "--kernels", "--vector-bits=512", "--check", stdin=stock)
    assert wide.status == 0 and r"bits\22:512" in wide.text
    assert TARGET not in opt("--hlopass-pipeline", "--kernels", "--runs=1", stdin=stock).text
    for flags in (["--kernels", "--vector-bits=64"], ["--vector-bits=256"], ["--runs=0"]):
        assert opt(*flags, stdin=stock).errors.startswith(f"hlopass-opt: error: {flags[-1].partition('=')[0]} ")
