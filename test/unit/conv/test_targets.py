"""Checks what every target promises the planner, and how the GPU targets differ by platform and by device."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from conv_checks import convolutions, highest_rank, rewrite, rewrites
from jax._src import xla_bridge
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context

import hlopass
from benchmarks.programs.draws import tasks_of
from benchmarks.programs.layer import GPU_LAYERS, Layer
from hlopass.passes.lib.conv.forms.form import Form, needs_guard
from hlopass.passes.lib.conv.forms.lowerings.base import Zeros
from hlopass.passes.lib.conv.forms.transforms.drop import is_all_zeros
from hlopass.passes.lib.conv.problem.task import Problem, Task
from hlopass.passes.lib.conv.problem.work import MemoryPass
from hlopass.passes.lib.conv.search.choice import choose_by_model
from hlopass.passes.lib.conv.weights import UnknownWorkError
from hlopass.passes.lib.targets import target_for

WITH_COST_MODEL = ["cpu", "cuda", "rocm"]


def tasks(count):
    """Return up to `count` random tasks of ranks 0 to 6, each of which reads some input."""
    rng = np.random.default_rng(5)
    drawn = (Problem.from_layout(*reference.draw(rng, number % 7)) for number in range(count))
    return [Task(problem, fast_math=rng.random() < 0.3) for problem in drawn if not is_all_zeros(problem)]


@pytest.mark.slow
@pytest.mark.parametrize("platform", WITH_COST_MODEL)
def test_every_form_has_a_cost_and_one_needs_no_guard(platform):
    target = target_for(platform)
    for task in tasks(200):
        forms = target.forms(task)
        assert all(target.form_cost(task, form).seconds > 0 for form in forms) and target.stock_seconds(task) > 0
        assert not all(needs_guard(form, dataclasses.replace(task, fast_math=False)) for form in forms)


@pytest.mark.parametrize("platform", [*WITH_COST_MODEL, "tpu", "metal"])
def test_unknown_work_is_an_error_and_never_free(platform):
    class Sorting(Zeros):
        def work(self, problem):
            return [MemoryPass("sort", 10**9, 1000)]

    with pytest.raises(UnknownWorkError):
        target_for(platform).form_cost(tasks(3)[0], Form((), Sorting()))


@pytest.mark.parametrize("platform", ["rocm", "oneapi"])
def test_other_gpus_get_only_what_would_fail(platform):
    def modules(layer):
        with jax.enable_x64():
            text = jax.jit(layer.step).lower(*layer.shapes()).as_text()
        return rewrite(text, platform)

    assert not modules(GPU_LAYERS["wavenet_dilated"])[1]
    layer = Layer(2, (5, 6, 7, 8), (3,) * 4, (3, 4))
    assert 0 < highest_rank(modules(layer)[0]) <= 3
    # ROCm aborts on a float64 convolution of any rank.
    assert not convolutions(modules(dataclasses.replace(layer, dtype="float64"))[0])


def test_an_export_for_gpu_is_rewritten_for_the_kind_that_is_present(monkeypatch):
    monkeypatch.setattr(xla_bridge, "canonicalize_platform", lambda name: "cuda" if name == "gpu" else name)
    layer = Layer(2, (5, 6, 7, 8), (3,) * 4, (3, 4))
    with hlopass.enable(strict=True):
        exported = jax.export.export(jax.jit(layer.step), platforms=["gpu"])(*layer.shapes())
    assert 0 < highest_rank(ir.Module.parse(exported.mlir_module(), make_ir_context())) <= 3


@pytest.mark.parametrize(
    ("flip", "is_seen"),
    [
        (lambda k: jnp.flip(k, (0, 1)), True),
        (lambda k: jnp.flip(jnp.flip(k.T, 3), 2).T, True),
        (lambda k: jnp.flip(k, 0), False),
        (lambda k: jnp.flip(k, (0, 1, 2)), False),
        (lambda k: jnp.flip(jnp.flip(k, (0, 1)), 0), False),
    ],
)
def test_a_reversed_kernel_is_seen_through_calls_and_transposes(flip, is_seen):
    layer = GPU_LAYERS["dcgan_up"]
    messages = rewrites(lambda x, k: jax.jit(layer.forward)(x, flip(k)), *layer.shapes()[:2], platform="cuda")
    assert bool(messages) != is_seen


@pytest.mark.parametrize(
    ("capabilities", "types"),
    [(["9.0"], {"f16", "bf16", "f32"}), (["8.0", "7.5"], {"f16"}), (["6.1"], set())],
    ids=["Hopper", "Ampere and Turing", "Pascal"],
)
def test_an_older_gpu_is_costed_without_the_matrix_units_that_it_lacks(capabilities, types, monkeypatch):
    monkeypatch.setattr(
        jax, "devices", lambda _: [SimpleNamespace(compute_capability=capability) for capability in capabilities]
    )
    newest, present = target_for("cuda"), target_for("cuda").in_this_process(kernels=True)
    for name, dtype in ("f16", "float16"), ("bf16", "bfloat16"), ("f32", "float32"):
        task = tasks_of(dataclasses.replace(GPU_LAYERS["lattice_4d"], dtype=dtype), "cuda")[0]
        task = dataclasses.replace(task, fast_math=True)
        form = choose_by_model(task, newest).form
        assert (present.form_cost(task, form).seconds > newest.form_cost(task, form).seconds) == (name not in types)
