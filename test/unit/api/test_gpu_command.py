"""`python -m benchmarks.gpu`, on CPU. Only a job that never ends is given a short time."""

import dataclasses
import re
import runpy
import sys
import time

import bad_jobs
import jax
import numpy as np
import pytest
import reference
from conv_checks import convolutions

from benchmarks.fit import gpu as fit_gpu
from benchmarks.fit import records
from benchmarks.fit.records import Contest, Entry
from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu import jobs, measures
from benchmarks.gpu.jobs import HLOPASS, STOCK, TUNED, BenchmarkHost, Job
from benchmarks.gpu.measures import JaxStep, LayerWork, SingleOp
from benchmarks.gpu.networks import NetworkWork
from benchmarks.gpu.reference import is_wrong, sampled_error, step_error
from benchmarks.gpu.report import report
from benchmarks.programs.architectures import EXAMPLE
from benchmarks.programs.draws import tasks_of
from benchmarks.programs.layer import GPU_LAYERS_4D, Layer
from hlopass.dialect_utils import read_convolution
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.lowerings.base import Zeros
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.targets import target_for

pytestmark = pytest.mark.slow

CUDA, LAYER = target_for("cuda"), Layer(2, (9, 8), (3, 4), (4, 6), stride=2, groups=2)


def job(name, system, measure):
    return Job(Contest(name, "a CPU", (), ()), system, measure, (None,))


def results(todo, path, job_seconds=None, deadline=None):
    with path.open("a") as file:
        gpu.run(todo, file, job_seconds, deadline)
    return gpu.results_of(todo, records.read([path]))


def test_each_failure_is_a_row_with_its_cause_and_the_run_goes_on(tmp_path):
    wrong = SingleOp(tasks_of(LAYER, "cuda")[0], CUDA, Form((), Zeros()), "float32")
    todo = [
        job("hang", TUNED, bad_jobs.hanging)._replace(patience=1e-4),
        job("crash", STOCK, bad_jobs.aborting),
        job("error", TUNED, bad_jobs.raising),
        job("wrong", TUNED, wrong),
        job("right", TUNED, bad_jobs.right),
    ]
    found = results(todo, tmp_path / "times.jsonl", 1e4)
    hang, crash, error, wrong, right = found
    text = report(found)
    assert "| hang | tuned | ran out of time after 1 s |" in text
    assert re.search(r"\| crash \| stock \| .*rank <= 3", text)
    assert "| error | tuned | MemoryError: no room for 3 GiB |" in text
    assert "| wrong | tuned | WRONG: off by" in text and "| right | - | - | 2.000 |" in text
    assert not gpu.has_failed([crash, right]) and gpu.has_failed([crash])
    assert all(gpu.has_failed([entry, right]) for entry in (hang, error, wrong))


def test_jobs_that_the_end_of_the_run_cuts_short_are_left_for_resume(tmp_path):
    todo, path = [job("first", TUNED, bad_jobs.right), job("second", TUNED, bad_jobs.hanging)], tmp_path / "times"
    results(todo[:1], path)
    assert [entry for _, entry in results(todo[1:], path, 1e4, time.monotonic() + 0.2)] == [None]
    found = gpu.results_of(todo, records.read([path]))
    assert gpu.pending(found) == todo[1:] and "1 of 2 jobs were not reached, from second" in report(found)


def test_the_command_checks_and_times_and_writes_what_the_fit_reads(command, pytestconfig, tmp_path):
    def run(*more):
        words = "unet3d_up", "--platform=cuda", "--minutes=1000", "--job-seconds=10000", *more
        return command(sys.executable, "-m", "benchmarks.gpu", *words, PYTHONPATH=str(pytestconfig.rootpath))

    done = run()
    assert done.status == 0 and "went wrong" not in done.text, done.text + done.errors
    assert re.search(r"Other layers, 1 of 1: [\d.]+ times as fast as stock", done.text)
    new = fit_gpu.contests([tmp_path / "gpu-times.jsonl"])[len(fit_gpu.contests()) :]
    assert {entry.name for contest in new for entry in contest.entries} == {"stock", "default", "tuned"}
    assert fit_gpu.fitted(new)["kernels"] > 0
    again = run()
    assert again.status == 2 and "cannot make gpu-times.jsonl: File exists" in again.errors
    # A later entry of a job takes the place of its first.
    with (tmp_path / "gpu-times.jsonl").open("a") as file:
        step = next(records.read([tmp_path / "gpu-times.jsonl"]))
        records.write(file, dataclasses.replace(step, entries=(Entry(HLOPASS, (), 1.0, 1.0, 0.5, "WRONG"),)))
    resumed = run("--resume")
    assert resumed.status == 1 and "| hlopass | WRONG |" in resumed.text and "1 of " not in resumed.errors


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_whole_steps_come_first_and_the_example_leads(platform, tmp_path):
    works = jobs.workloads(False, tmp_path)
    works = {name: works[name] for name in works if name in ("consensus_4d", "vgg11", "dcgan_up", *GPU_LAYERS_4D)}
    todo = jobs.jobs(BenchmarkHost("a device", platform, target_for(platform)), works)
    ours = [job.contest.name.removesuffix(" step") for job in todo if job.system == HLOPASS]
    assert ours == ["consensus_4d", *GPU_LAYERS_4D, "vgg11", "dcgan_up"]
    ranks = [bool(job.forms) + (job.system == TUNED) for job in todo]
    assert ranks == sorted(ranks) and set(ranks) == {0, 1, 2}


def test_its_4d_network_has_the_convolutions_of_the_example(pytestconfig, tmp_path):
    def layers(fn, *args):
        return {read_convolution(op)[0] for op in convolutions(jax.jit(fn).lower(*args).compiler_ir())}

    example = runpy.run_path(str(pytestconfig.rootpath / "examples" / "neighbourhood_consensus.py"))
    scores, truth = example["matches"](np.random.default_rng(0))
    parameters = jax.eval_shape(example["model"].init, jax.random.key(0), scores)
    state = jax.eval_shape(example["optimizer"].init, parameters)
    step, shapes = NetworkWork(EXAMPLE, tmp_path).program()
    assert layers(step, *shapes) == layers(example["train"], parameters, state, scores, truth.astype(np.int32))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_network_is_judged_by_its_reference(platform, tmp_path, monkeypatch):
    monkeypatch.setattr(measures, "_STEP_SECONDS", 0)
    target = target_for(platform)
    monkeypatch.setattr(type(target), "max_timed_forms", 1)
    work = NetworkWork(EXAMPLE._replace(shape=(2, 4, 4, 4, 4, 1)), tmp_path / "reference.npz")
    step, arguments = jax.jit(work.program()[0]), work.arguments()
    assert work.judge(arguments, step(*arguments)).error is None
    JaxStep(dataclasses.replace(work, in_pieces=True), target, is_reference=True)()
    error, wrong = JaxStep(work, target, is_enabled=True)().verdict
    assert error < 1e-4 and not wrong
    leaves = jax.tree.leaves(step(*arguments))
    kernel = max(range(len(leaves)), key=lambda index: leaves[index].size)
    leaves[kernel] = leaves[kernel][::-1]
    assert work.judge(arguments, leaves).is_wrong


def test_the_sampled_reference_agrees_with_the_whole_one():
    rng = np.random.default_rng(0)
    for rank in [1, 2, 3, 4] * 5:
        conv, layout = reference.draw(rng, rank, differentiable=True)
        x, kernel = reference.operands(rng, conv, layout)
        y = reference.convolve(conv, layout, x, kernel)
        assert sampled_error(Problem.from_layout(conv, layout), 2, [x, kernel, y]) == 0
        assert sampled_error(Problem.from_layout(conv, layout), 2, [x, kernel, y + 1]) > 0


@pytest.mark.parametrize("output", range(3))
def test_a_wrong_part_of_any_result_of_a_step_is_found(output):
    problem, arguments = tasks_of(LAYER)[0].problem, LayerWork(LAYER).arguments()
    found = [np.array(result) for result in LAYER.step(*arguments)]
    assert not is_wrong(step_error(problem, arguments, found), 32, is_full_precision=True)
    found[output][:, -1] += 1
    assert is_wrong(step_error(problem, arguments, found), 32)
    found[output].flat[7] = np.nan
    assert step_error(problem, arguments, found) == np.inf


def test_products_in_tf32_are_wrong_only_where_full_precision_is_due():
    layer = Layer(2, (5, 6, 5, 6), (3, 3, 3, 3), (2, 3))
    work = LayerWork(layer)
    arguments = work.arguments()
    in_tf32 = layer.step(*(jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10) for x in arguments))
    assert work.judge(arguments, in_tf32, default_for=CUDA).is_wrong and not work.judge(arguments, in_tf32).is_wrong
    assert not work.judge(arguments, layer.step(*arguments), default_for=CUDA).is_wrong
