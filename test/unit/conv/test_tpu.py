"""Checks the values of the TPU's forms, by running them on the CPU, and that only tuning picks one."""

import collections
import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from conv_checks import convolutions, lower, rewrites, rewritten, whole_numbers
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hlopass
from benchmarks.programs.draws import tasks_of
from benchmarks.programs.layer import GPU_LAYERS, Layer
from hlopass.dialect_utils import find_ops, read_convolution
from hlopass.passes.lib.conv.forms.candidates import FormPrefix
from hlopass.passes.lib.conv.forms.form import needs_guard
from hlopass.passes.lib.conv.forms.transforms.drop import is_all_zeros
from hlopass.passes.lib.conv.forms.transforms.toeplitz_blocks import ToeplitzBlocks, ToeplitzGradient
from hlopass.passes.lib.conv.problem.task import Problem, Task
from hlopass.passes.lib.conv.search.choice import forms_to_time
from hlopass.passes.lib.conv.search.planner import best_plans
from hlopass.passes.lib.conv.search.tuning import timed
from hlopass.passes.lib.conv.search.tuning.module import Executable, module_text
from hlopass.passes.lib.targets import target_for
from hlopass.passes.lib.targets.tpu import target as tpu

pytestmark = pytest.mark.usefixtures("quick_compiles")

TPU = target_for("tpu")
FEW_FEATURES = Layer(8, (6, 5, 7, 6), (3,) * 4, (2, 3))


def check(rng, task, form, conv, layout, dtype="float32"):
    """Assert that the form has no gather, keeps the op's rank, and is right, also with a NaN or an infinity as
    input.
    """
    text = module_text(task, TPU, form)
    module = ir.Module.parse(text, make_ir_context())
    assert not find_ops(module, stablehlo.GatherOp, stablehlo.ScatterOp), form
    assert {read_convolution(op)[0].rank for op in convolutions(module)} == {conv.rank}, form
    x, kernel = reference.operands(rng, conv, layout)
    poisoned, compiled = x.copy(), Executable(text, jax.devices()[0])
    poisoned.flat[rng.integers(x.size)] = rng.choice([np.nan, np.inf])
    for data in (x, poisoned):
        y = compiled(jnp.asarray(data, dtype), jnp.asarray(kernel, dtype))
        with np.errstate(invalid="ignore"):
            expected = reference.convolve(conv, layout, data, kernel).astype(y.dtype)
        np.testing.assert_array_equal(np.float32(y), np.float32(expected), f"{form}\n{task}")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_toeplitz_blocks_equal_the_reference_on_ops_with_any_attributes(seed, monkeypatch):
    monkeypatch.setattr(tpu.Tpu, "min_gain", 1e-9)
    rng, used = np.random.default_rng(seed), collections.Counter()
    for rank in [1, 1, 2, 2, 3, 4] * 5:
        conv, layout = reference.draw(rng, rank)
        task = Task(Problem.from_layout(conv, layout))
        if not is_all_zeros(task.problem) and (forms := forms_to_time(task, TPU)):
            form = forms[rng.integers(len(forms))]
            used.update(type(transform).__name__ for transform in form.transforms)
            check(rng, task, form, conv, layout)
    assert {"ToeplitzBlocks", "BlockDiagonal", "ReverseKernel"} <= set(used)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (
            Layer(2, (5, 4, 6, 7), (3,) * 4, (1, 4)),
            ["Toeplitz blocks of 7 on dim 3; Toeplitz blocks of 6 on dim 2", "gradient of Toeplitz"],
        ),
        (
            Layer(2, (5, 150), (3, 5), (2, 3), dtype="bfloat16", channels_first=True),
            ["Toeplitz blocks of 8 on dim 1;", "Toeplitz blocks of 4 on dim 1; Toeplitz blocks of 4 on dim 0"],
        ),
        (Layer(3, (41, 38), (4, 3), (1, 2), stride=2), ["Toeplitz", "gradient of Toeplitz"]),
        (Layer(2, (20, 21), (4, 3), (2, 1), stride=2, transposed=True), ["Toeplitz", "gradient of Toeplitz"]),
        (Layer(2, (70,), (5,), (1, 2), dilation=2, padded=False), ["Toeplitz", "gradient of Toeplitz"]),
        (
            Layer(8, (9, 10), (3, 3), (256, 256), groups=64, dtype="bfloat16"),
            ["of 32 groups", "gradient of a block-diagonal kernel of 32 groups"],
        ),
    ],
    ids=["4-D", "long", "strided", "transposed", "dilated", "grouped"],
)
def test_every_form_that_is_timed_for_a_layer_is_right(layer, words):
    rng, names = np.random.default_rng(0), []
    for task in tasks_of(layer, "tpu"):
        task = dataclasses.replace(task, reversed_kernel=False)
        for form in forms_to_time(task, TPU):
            names.append(str(form))
            assert (form.fallback is not None) == needs_guard(form, task)
            check(rng, task, form, task.problem.conv, task.problem.layout(), layer.dtype)
    assert all(any(word in name for name in names) for word in words), names


@pytest.mark.parametrize(("op", "transform"), [(0, ToeplitzBlocks), (2, ToeplitzGradient)])
def test_an_infinite_tap_stays_infinite(op, transform):
    task = tasks_of(Layer(2, (14,), (3,), (2, 2), padded=False), "tpu")[op]
    conv, layout = task.problem.conv, task.problem.layout()
    x, kernel = (np.ones(shape, np.float32) for shape in reference.shapes(conv, layout)[:2])
    kernel.flat[5] = np.inf
    form = tpu._same_rank_convolution(FormPrefix.unreversed(task.problem).then(transform(0, 4)), task)
    text = module_text(dataclasses.replace(task, fast_math=True), TPU, form)
    y = Executable(text, jax.devices()[0])(jnp.asarray(x), jnp.asarray(kernel))
    np.testing.assert_array_equal(y, reference.convolve(conv, layout, x, kernel))


@pytest.mark.slow
def test_forms_keep_to_the_memory_limit():
    rng, task = np.random.default_rng(0), tasks_of(dataclasses.replace(FEW_FEATURES, batch=64), "tpu")[0]

    def memory(form):
        return Executable(module_text(task, TPU, form), jax.devices()[0]).compiled.get_compiled_memory_stats()

    limit = min(plan.temporary_bytes for plan in best_plans(task, TPU, trusted=False)) - 1
    task = dataclasses.replace(task, memory_limit=limit)
    forms = forms_to_time(task, TPU)
    assert forms and all("loop over" in str(form) and memory(form).temp_size_in_bytes <= limit for form in forms)
    check(rng, task, forms[0], task.problem.conv, task.problem.layout())
    assert not forms_to_time(dataclasses.replace(task, memory_limit=100), TPU)


def test_by_default_every_layer_keeps_its_form():
    for name, layer in GPU_LAYERS.items():
        assert not rewrites(layer.step, *layer.shapes(), platform="tpu", fast_math=True), name


def test_explain_names_the_ops_that_tuning_could_help():
    def rows(layer):
        return hlopass.explain(layer.step, *layer.shapes(), platform="tpu")

    found = rows(GPU_LAYERS["ncnet_middle"])
    assert [(row.tunable, row.rewritten) for row in found.rows] == [(True, False)] * 3
    assert "tune=True would time: Toeplitz blocks of" in found.rows[0].message and "For 3 of these" in str(found)
    for layer in Layer(8, (28, 28), (3, 3), (128, 256)), dataclasses.replace(FEW_FEATURES, dtype="float16"):
        assert not any(row.tunable for row in rows(layer).rows)


class TestTuningOnTheCpu:
    """Tuning for an accelerator, with the CPU standing in as its device."""

    @pytest.fixture(autouse=True)
    def file(self, tmp_path, monkeypatch):
        """Use a fresh tuning file, whose path is returned, and time two forms of each op on the CPU."""
        monkeypatch.setenv("HLOPASS_TUNING_FILE", str(tmp_path / "tuning.json"))
        monkeypatch.setattr(timed, "device_of", lambda platform: jax.devices()[0])
        for platform in ("tpu", "cuda"):
            monkeypatch.setattr(type(target_for(platform)), "max_timed_forms", 2)
        return tmp_path / "tuning.json"

    @pytest.fixture
    def times(self, monkeypatch):
        """Return a queue of fake times for the candidates, the original op's first. Timing more than these fails."""
        queue = []
        monkeypatch.setattr(Executable, "seconds", lambda *_: queue.pop(0))
        return queue

    def test_real_times_choose_and_the_step_is_right(self, file):
        layer = Layer(2, (12, 40), (3, 3), (1, 2))
        args = whole_numbers(*(like.shape for like in layer.shapes()))
        step = lower(layer.step, *args, platform="tpu", tune=True).compile()
        jax.tree.map(np.testing.assert_array_equal, step(*args), layer.step(*args))
        entries = json.loads(file.read_text())["entries"].values()
        assert [len(entry["seconds"]) for entry in entries] == [3] * 3
        assert all(entry["seconds"][entry["form"]] <= entry["seconds"]["original"] for entry in entries)

    def test_the_winner_is_used_and_is_not_planned_again(self, times):
        times += [3.0, 2.0, 1.0]
        args = whole_numbers(*(like.shape for like in FEW_FEATURES.shapes()[:2]))
        (message,) = rewrites(FEW_FEATURES.forward, *args, platform="tpu", tune=True)
        assert message == f"{forms_to_time(tasks_of(FEW_FEATURES, 'tpu')[0], TPU)[1]} (timed)"
        y = rewritten(FEW_FEATURES.forward, *args, platform="tpu", tune=True)
        np.testing.assert_array_equal(y, FEW_FEATURES.forward(*args))

    def test_stock_can_win_at_any_rank(self, times):
        times += [1.0, 2.0, 3.0]
        assert not rewrites(FEW_FEATURES.forward, *FEW_FEATURES.shapes()[:2], platform="tpu", tune=True) and not times

    @pytest.mark.parametrize("platform", ["tpu", "cuda"])
    @pytest.mark.parametrize("form_wins", [True, False])
    def test_a_data_parallel_layer_is_tuned_on_its_shard(self, platform, form_wins, times, file):
        # At full precision, a TPU's Toeplitz blocks pay only with very few features.
        features = (2, 2) if platform == "tpu" else (8, 8)
        layer, mesh = Layer(32, (24, 20), (3, 3), features), Mesh(np.array(jax.devices()), ("data",))
        x, kernel = whole_numbers(*(like.shape for like in layer.shapes()[:2]))
        sharded = jax.device_put(x, NamedSharding(mesh, P("data"))), jax.device_put(kernel, NamedSharding(mesh, P()))
        assert "manual_computation" not in lower(layer.forward, *sharded, platform=platform).as_text()
        times += [3.0 if form_wins else 0.1, 2.0, 1.0]
        with jax.set_mesh(mesh):
            lowered = lower(layer.forward, *sharded, platform=platform, tune=True)
        assert ("manual_computation" in lowered.as_text()) == ("hlopass.planned" in lowered.as_text()) == form_wins
        assert len(json.loads(file.read_text())["entries"]) == 1 and not times
        np.testing.assert_array_equal(lowered.compile()(*sharded), layer.forward(x, kernel))


def test_explain_names_a_data_parallel_layer():
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
    x, kernel, _ = FEW_FEATURES.shapes()
    x = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    (row,) = [row for row in hlopass.explain(FEW_FEATURES.forward, x, kernel, platform="tpu").rows if row.tunable]
    assert row.message.startswith("on each shard, tune=True would time: Toeplitz") and not row.rewritten
