"""What `explain` and `check` find: the rows, the verdict on each output, the reference, and the profile.

The layout of their reports is in test_reports.py, and their answer on sharded fields in test_whole_fields.py.
"""

import inspect
import math
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sine_passes  # noqa: F401
from jax.extend.mlir.dialects import stablehlo
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hlopass
from benchmarks.programs.layer import GPU_LAYERS, Layer
from hlopass._check import comparison as comparing
from hlopass._check.accuracy import relative_error
from hlopass._check.execute import CompileJob
from hlopass._check.labels import LabelledModule
from hlopass._check.trial_compile import find_crashes
from hlopass._check.unshard import unsharded
from hlopass.dialect_utils import apply_patterns

X = np.arange(1, 9, dtype=np.float32)
MESH = Mesh(jax.devices()[:4], ("d",))


@pytest.fixture
def no_trial_compile(monkeypatch):
    """Spare a second of start-up to the tests in which XLA does not abort."""
    monkeypatch.setattr(comparing, "find_crashes", lambda *jobs: {})


def two_sines(x):
    """Compute one sine that a pass may rewrite, and one that it must leave alone."""
    y = jnp.sin(x)
    with hlopass.leave_alone():
        return jnp.sin(y)


def test_explain_gives_the_line_the_op_the_form_and_the_reason(capsys):
    explanation = hlopass.explain(two_sines, jax.ShapeDtypeStruct((2, 3), "float32"), passes="sine-to-negate")
    start = inspect.getsourcelines(two_sines)[1]
    rows = [(os.path.basename(r.source), r.op, r.rewritten, r.message, r.gain) for r in explanation.rows]
    assert rows == [
        (f"test_explain_and_check.py:{start + 2}", "sine 2x3xf32", True, "swapped", 2.0),
        (f"test_explain_and_check.py:{start + 4}", "sine 2x3xf32", False, "it is marked", None),
    ]
    printed = capsys.readouterr().out
    assert "swapped" in printed and "2.0x" not in printed
    assert "left alone: it is marked" in printed
    assert "For cpu: 1 rewritten, 1 left alone." in printed


def test_a_notebook_gets_html_and_no_second_copy(capsys, monkeypatch):
    monkeypatch.setattr(sys, "ps1", "In: ", raising=False)
    hlopass.register_pass("needs-escaping")(lambda module, run: run.left_alone(module.body.operations[0], "a < b"))
    page = hlopass.explain(two_sines, X, passes="sine-to-negate,needs-escaping")._repr_html_()
    assert page.count("<tr>") == 2
    assert "a &lt; b" in page
    assert capsys.readouterr().out == ""


def test_explain_takes_static_arguments_and_changes_nothing():
    function = jax.jit(lambda x, name: getattr(jnp, name)(x), static_argnums=1)
    with hlopass.enable(passes="sine-to-multiple"):
        assert [row.pass_name for row in hlopass.explain(function, X, "sin", passes="sine-to-negate").rows] == [
            "sine-to-negate"
        ]
    assert (
        str(hlopass.explain(function, X, "cos", platform="tpu", passes="sine-to-negate"))
        == "Nothing to rewrite for tpu."
    )
    np.testing.assert_allclose(function(X, "sin"), np.sin(X), rtol=1e-5)


def test_check_reports_a_wrong_rewrite_and_names_the_output(no_trial_compile, capsys):
    comparison = hlopass.check(lambda x: {"fine": x + 1, "bad": jnp.sin(x)}, X, passes="sine-to-negate")
    assert not comparison
    assert comparison.stock.ok
    assert comparison.rewritten.error == pytest.approx(np.max(np.sin(X) + X) / np.max(np.abs(np.sin(X))))
    assert "WRONG: result['bad'] differs" in capsys.readouterr().out


def noise_and_signal(x):
    """Return one output that is zero but for rounding, and one that is as small but has no such noise."""
    return jnp.sum(jnp.sin(x) - jnp.sin(x).mean()), jnp.cos(x) * 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_rounding_noise_is_not_wrong_but_a_small_wrong_output_is(seed, no_trial_compile, capsys):
    def replacing(name, kind, build):
        hlopass.register_pass(name)(lambda module, run: apply_patterns(module, {kind: build}))

    replacing(
        "sine-by-tangent",
        stablehlo.SineOp,
        lambda op: stablehlo.multiply(stablehlo.tan(op.operand), stablehlo.cosine(op.operand)),
    )
    replacing("cosine-to-tanh", stablehlo.CosineOp, lambda op: stablehlo.tanh(op.operand))
    x = np.random.default_rng(seed).random(1000, np.float32)
    right = hlopass.check(noise_and_signal, x, passes="sine-by-tangent")
    assert right and [difference.name for difference in right.rewritten.differences] == ["result[0]"]
    assert "that is noise" in " ".join(capsys.readouterr().out.split())
    wrong = hlopass.check(noise_and_signal, x, passes="cosine-to-tanh")
    assert not wrong and wrong.rewritten.problem == "WRONG: result[1] differs from the reference"


def test_noise_that_was_small_by_chance_in_the_first_runs_is_not_wrong(no_trial_compile):
    """Each output is one number that is zero but for rounding. Among so many, some are almost exact in a few runs."""

    def residues(x, factor):
        y = jnp.sin(x)
        return list(jnp.sum((y + 1) * (y - 1) - (y * y - 1), 0) * abs(factor))

    # The sines get other rounding errors, and the factor makes those three times as large.
    patterns = {
        stablehlo.SineOp: lambda op: stablehlo.multiply(stablehlo.tan(op.operand), stablehlo.cosine(op.operand)),
        stablehlo.AbsOp: lambda op: stablehlo.add(stablehlo.add(op.operand, op.operand), op.operand),
    }
    hlopass.register_pass("noisier")(lambda module, run: apply_patterns(module, patterns))
    x = np.random.default_rng(0).random((50, 200), np.float32)
    comparison = hlopass.check(residues, x, np.float32(1), passes="noisier")
    assert comparison and len(comparison.rewritten.differences) > 150


def test_check_lists_every_wrong_output(no_trial_compile):
    comparison = hlopass.check(lambda x: (jnp.sin(x), x, jnp.sin(x[:3])), X, passes="sine-to-negate")
    assert [(difference.name, difference.shape) for difference in comparison.rewritten.differences] == [
        ("result[0]", (8,)),
        ("result[2]", (3,)),
    ]


def test_check_names_the_line_and_the_layer_of_an_op_that_no_pass_handles(no_trial_compile):
    def function(x):
        with jax.named_scope("ranking"):
            return jnp.sort(x)

    spots = [spot for spot, _, _ in hlopass.check(function, np.tile(X, 1000)).hot_spots.rows]
    line = inspect.getsourcelines(function)[1] + 2
    assert any(spot.source.endswith(f"test_explain_and_check.py:{line}") and spot.layer == "ranking" for spot in spots)


@pytest.mark.parametrize("channels_first", [False, True])
def test_explain_names_each_op_of_a_layer_in_120_columns(channels_first):
    def loss(x, kernel):
        numbers = ("NCHW", "OIHW", "NCHW") if channels_first else ("NHWC", "HWIO", "NHWC")
        with jax.named_scope("down"):
            return (jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", None, None, numbers, 32) ** 2).sum()

    shapes = (8, 32, 32, 32), (32, 1, 5, 5) if channels_first else (5, 5, 1, 32)
    explanation = hlopass.explain(jax.grad(loss, (0, 1)), *(np.ones(shape, np.float32) for shape in shapes))
    roles = "output", "input gradient", "kernel gradient"
    assert {(row.layer, row.details) for row in explanation.rows} == {
        ("down", f"{role}, stride 2, 32 groups") for role in roles
    }
    assert max(map(len, str(explanation).splitlines())) <= 120


def test_check_takes_what_jit_takes(no_trial_compile):
    table = jnp.arange(8.0)

    @jax.jit
    def function(params, key, unused, scale):
        jax.debug.callback(lambda: None, ordered=True)
        noise = jax.random.normal(key, (8,)) + jax.pure_callback(np.cos, params["w"], params["w"])
        return scale * noise * table, jax.random.split(key), params["n"] + 1, jnp.linalg.inv(jnp.diag(params["w"]))

    comparison = hlopass.check(function, {"w": X.astype(float), "n": np.int32(3)}, jax.random.key(0), X, 2.0)
    assert comparison.ok
    assert comparison.rewritten.error == 0
    assert comparison.rewritten.seconds > 0


def with_manual_region(x):
    return jax.shard_map(lambda s: jax.lax.psum(s, "d") + s, mesh=MESH, in_specs=P("d"), out_specs=P("d"))(x * 2) + x


def with_constraint(x):
    return jax.lax.with_sharding_constraint(jnp.cumsum(x), NamedSharding(MESH, P("d")))


@pytest.mark.parametrize(("function", "devices"), [(with_constraint, 1), (with_manual_region, 4)])
def test_the_reference_of_a_sharded_program_is_unsharded(function, devices, no_trial_compile):
    x = jax.device_put(X, NamedSharding(MESH, P("d")))
    job = CompileJob.from_module(unsharded(jax.jit(function).lower(x).compiler_ir()), "cpu")
    assert job.device_count == devices
    assert "f32[8]" in job.compile().hlo_modules()[0].to_string().partition("\n")[0].partition("->")[0]
    comparison = hlopass.check(function, x)
    assert comparison.ok
    assert comparison.stock.ok


def test_the_reference_comes_from_cpu_when_the_device_cannot_run_stock(monkeypatch):
    stock = jax.jit(lambda x: x * 2).lower(X).compiler_ir()
    rewritten = jax.jit(lambda x: x + x).lower(X).compiler_ir()
    aborting = CompileJob.from_module(LabelledModule(stock).module, "cuda")
    monkeypatch.setattr(
        comparing, "find_crashes", lambda jobs, *_: {job: "XLA crashed" for job in jobs if job == aborting}
    )
    cpu = jax.extend.backend.get_backend("cpu")
    monkeypatch.setattr(jax.extend.backend, "get_backend", lambda platform: cpu)
    comparison = comparing.compare(comparing.ComparisonInput(stock, rewritten, lambda: stock, "cuda", [X], ["result"]))
    assert (comparison.ok, comparison.stock.problem) == (True, "XLA crashed")
    assert comparison.reference == "stock on cpu, unsharded"


@pytest.mark.slow
def test_the_trial_compile_goes_on_after_a_crash():
    class Aborting(CompileJob):
        def __reduce__(self):
            return eval, ("__import__('types').SimpleNamespace(compile=__import__('os').abort, **%r)" % vars(self),)  # noqa: UP031

    good = CompileJob.from_module(jax.jit(jnp.cos).lower(X).compiler_ir(), "cpu")
    bad = Aborting(b"", "cpu", 1, (), ())
    unreadable = CompileJob(b"no module", "cpu", 1, (), ())
    assert find_crashes([good, bad, unreadable]) == {bad: "XLA crashed (Aborted)"}


def test_a_suspect_is_not_run_when_the_trial_cannot_open_the_device():
    suspect, other = (CompileJob.from_module(jax.jit(fn).lower(X).compiler_ir(), "cuda") for fn in (jnp.cos, jnp.sin))
    found = find_crashes([suspect, other], [suspect])
    (problem,) = found.values()
    assert suspect in found and problem.startswith("not run, as XLA may abort on it") and "cuda" in problem


@pytest.fixture
def gpu_that_aborts(monkeypatch):
    """Let the CPU stand in for a GPU on which XLA aborts for every suspect job, and for the jobs in the
    returned list.
    """
    ruled_out = []
    cpu = jax.extend.backend.get_backend("cpu")
    monkeypatch.setattr(
        comparing, "find_crashes", lambda jobs, suspects=(): dict.fromkeys({*suspects, *ruled_out} & {*jobs}, "abort")
    )
    monkeypatch.setattr(jax.extend.backend, "get_backend", lambda platform: cpu)
    return ruled_out


def unlowerable():
    """Fail as JAX does when it lowers a GPU-only function for CPU."""
    raise ValueError("Only interpret mode is supported on CPU backend.")


def test_a_gpus_reference_for_a_4d_gradient_stays_on_the_device(gpu_that_aborts):
    layer = Layer(1, (4, 5, 3, 6), (3,) * 4, (2, 3))
    stock = jax.jit(layer.step).lower(*layer.shapes()).compiler_ir()
    ours = hlopass.optimize(stock, platform="cuda")
    inputs = jax.device_get(layer.arguments())
    comparison = comparing.compare(comparing.ComparisonInput(stock, ours, unlowerable, "cuda", inputs, "yxk"))
    assert comparison and comparison.stock.problem == "abort" and "with loop nests" in comparison.reference


def test_a_program_that_cpu_cannot_lower_has_no_reference(gpu_that_aborts):
    stock, ours = (jax.jit(fn).lower(X).compiler_ir() for fn in (lambda x: x * 2, lambda x: x + x))
    gpu_that_aborts.append(CompileJob.from_module(LabelledModule(stock).module, "cuda"))
    comparison = comparing.compare(comparing.ComparisonInput(stock, ours, unlowerable, "cuda", [X], ["result"]))
    assert not comparison and comparison.reference.endswith("Only interpret mode is supported on CPU backend.")


def test_a_long_reference_is_announced(capsys):
    for name in ("unet3d_up", "ncnet_middle"):
        layer = GPU_LAYERS[name]
        comparing._announce_slow_reference(jax.jit(layer.forward).lower(*layer.shapes()[:2]).compiler_ir())
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("hlopass: the reference runs on CPU, where one core needs about")


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1.0, 3.0], [1.0, 4.0], 0.25),
        ([math.nan, 3.0], [math.nan, 4.0], 0.25),
        ([math.nan, 4.0], [1.0, 4.0], math.inf),
        ([0.5], [0.0], 0.5),
        ([2**60 + 1], [2**60], math.ulp(0.0)),
        ([], [], 0.0),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(np.array(actual), np.array(expected)) == error


@pytest.mark.parametrize("spec", [jax.P("d"), jax.P(None, "d")], ids=["batch", "space"])
@pytest.mark.parametrize("groups", [1, 16])
def test_a_shard_has_the_role_of_its_layer(spec, groups):
    layer = Layer(8, (32, 24), (3, 3), (16, 16), groups=groups)
    x, kernel, dy = layer.arguments()
    x, dy = jax.device_put((x, dy), jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), spec))
    rows = hlopass.explain(
        layer.step, x, kernel, dy, passes='conv-partition-parallel-dims,conv-select-form{form=" "}'
    ).rows
    unsharded_roles, shard_roles = (
        [row.details for row in rows if row.pass_name == name and row.rewritten]
        for name in ("conv-partition-parallel-dims", "conv-select-form")
    )
    assert shard_roles == unsharded_roles and any(role.startswith("input gradient") for role in shard_roles)


def test_the_profile_has_a_row_for_each_gradient():
    def loss(x, kernel, weights):
        return jnp.square(Layer(8, (32, 32), (3, 3), (32, 32)).forward(x, kernel) @ weights).sum()

    shapes = (8, 32, 32, 32), (3, 3, 32, 32), (32, 200)
    rows = hlopass.check(jax.grad(loss, (0, 1, 2)), *(jnp.ones(shape) for shape in shapes)).hot_spots.rows
    # In JAX 0.10.2, stock's kernel gradient takes the name of the transpose that XLA merges into it.
    timed = {spot.op for spot, stock, ours in rows if ours and (stock or jax.__version_info__ < (0, 12))}
    assert {"conv_general_dilated, input gradient", "conv_general_dilated, kernel gradient"} <= timed
