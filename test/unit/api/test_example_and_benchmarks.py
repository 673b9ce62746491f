"""The example trains, and the benchmarks measure what they say."""

import importlib.util
import re
import sys

import numpy as np
import pytest

from benchmarks import convolutions, fit_gpu, gpu
from benchmarks.draws import tasks_of
from benchmarks.layer import Layer
from benchmarks.records import Contest
from hlopass.passes.conv.forms.endings.base import Zeros
from hlopass.passes.conv.forms.form import Form
from hlopass.passes.conv.targets import target_for


def test_the_example_learns_and_prints_both_step_times(command, pytestconfig):
    script = pytestconfig.rootpath / "examples" / "neighbourhood_consensus.py"
    done = command(sys.executable, script, "--steps=30", HLOPASS_OPTIONS="strict=true")
    assert done.status == 0, done.errors
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", done.text)]
    assert losses[-1] < 0.6 * losses[0]
    assert re.search(r"with hlopass: [\d.]+ ms\n.*without hlopass: [\d.]+ ms", done.text)


@pytest.mark.parametrize(
    "layer",
    [
        Layer(2, (12, 10), (3, 3), (8, 16), stride=2, groups=4),
        Layer(2, (6, 5), (4, 4), (3, 5), stride=2, transposed=True),
        Layer(2, (4, 5, 3, 6), (3,) * 4, (2, 3)),
    ],
    ids=["strided", "transposed", "4-D"],
)
def test_the_benchmarks_systems_agree_with_its_reference(layer, monkeypatch):
    monkeypatch.setattr(convolutions, "shortest_times", lambda functions, _: dict.fromkeys(functions, 1.0))
    figures = convolutions.measure_layer(layer, {"strict": True})
    assert set(figures) == {"stock JAX", "hlopass", *["PyTorch"] * bool(importlib.util.find_spec("torch"))}
    np.testing.assert_array_less([own.error for own in figures.values()], 1e-6)


def test_the_gpu_command_checks_and_times_each_op_and_writes_what_the_fit_reads(command, pytestconfig, tmp_path):
    words = sys.executable, "-m", "benchmarks.gpu", "unet3d_up", "ncnet_first", "--platform=cuda"
    done = command(*words, PYTHONPATH=str(pytestconfig.rootpath))
    assert done.status == 0 and done.text.count("| right |") == 6 and "failed" not in done.errors, done.errors
    assert re.search(r"Other layers \(1\): [\d.]+ times as fast as stock", done.text)
    new = fit_gpu.contests([tmp_path / "gpu-times.jsonl"])[len(fit_gpu.contests()) :]
    assert {entry.name for contest in new for entry in contest.entries} == {"stock", "default", "tuned"}
    assert fit_gpu.fitted(new)["kernels"] > 0
    again = command(*words, PYTHONPATH=str(pytestconfig.rootpath))
    assert again.status == 2 and "cannot make gpu-times.jsonl: File exists" in again.errors


def test_the_gpu_command_ends_when_its_time_is_up(command, pytestconfig):
    done = command(sys.executable, "-m", "benchmarks.gpu", "--minutes=0.09", PYTHONPATH=str(pytestconfig.rootpath))
    assert done.status == 1 and "Time is up" in done.errors and "Nothing was measured" in done.errors


def test_the_gpu_command_finds_a_wrong_form():
    task = tasks_of(layer := Layer(2, (9,), (3,), (4, 5)), "cuda")[0]
    forms = [("stock", None), ("zeros", Form((), Zeros()))]
    contest = Contest("", "", (task,), tuple(gpu._timed_forms(task, target_for("cuda"), layer.dtype, forms)))
    assert [gpu.is_wrong(contest, entry) for entry in contest.entries] == [False, True]
