"""Checks `tune=True` and the tuning file. Times are faked wherever a test depends on them."""

import json
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from conv_checks import rewrites, rewritten, whole_numbers

from benchmarks.programs.draws import tasks_of
from benchmarks.programs.layer import Layer
from hlopass.passes.lib.conv.search.choice import forms_to_time
from hlopass.passes.lib.conv.search.tuning import store, timed
from hlopass.passes.lib.conv.search.tuning.module import Executable, module_text
from hlopass.passes.lib.conv.search.tuning.stored_names import stored_name
from hlopass.passes.lib.targets import target_for
from hlopass.passes.lib.targets.cpu.target import Cpu

LAYER = Layer(2, (16, 14), (3, 3), (16, 16), groups=16)
ARGS = whole_numbers(*(like.shape for like in LAYER.shapes()[:2]))


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    """Use a fresh tuning file, whose path is returned, and time two forms of each op."""
    monkeypatch.setenv("HLOPASS_TUNING_FILE", str(tmp_path / "cache" / "tuning.json"))
    monkeypatch.setattr(Cpu, "max_timed_forms", 2)
    return tmp_path / "cache" / "tuning.json"


@pytest.fixture
def times(monkeypatch):
    """Return a queue of fake times for the candidates, the original op's first. Timing more than these fails."""
    queue = []
    monkeypatch.setattr(Executable, "seconds", lambda *_: queue.pop(0))
    return queue


def test_the_winner_is_used_stored_and_not_timed_again(file, times, capsys):
    times += [3.0, 2.0, 1.0]
    (message,) = rewrites(LAYER.forward, *ARGS, tune=True)
    ((key, entry),) = json.loads(file.read_text())["entries"].items()
    assert key.startswith(f"cpu | jax {jax.__version__} | ")
    winner = forms_to_time(tasks_of(LAYER)[0], target_for("cpu"))[1]
    assert entry["form"] == stored_name(winner) and entry["seconds"][entry["form"]] == 1
    assert message == f"{winner} (timed)"
    assert "3 of 3" in capsys.readouterr().err
    np.testing.assert_array_equal(rewritten(LAYER.forward, *ARGS, tune=True), LAYER.forward(*ARGS))


def test_a_winner_is_found_under_its_stored_name_and_reported_under_its_remark(file, times):
    """The second lowering has no times left, so it would fail if the op were timed again."""
    times += [2.0, 1.0]
    first, second = (rewrites(FOUR_D.forward, *FOUR_D.shapes()[:2], tune=True) for _ in range(2))
    (entry,) = json.loads(file.read_text())["entries"].values()
    assert first == second and "taps in on" in entry["form"] and "im2col on" in first[0]


def test_the_original_can_win(times):
    times += [1.0, 2.0, 0.99]
    assert rewrites(LAYER.forward, *ARGS) and not rewrites(LAYER.forward, *ARGS, tune=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "int8", "complex64"])
def test_real_timing_under_a_trace(file, dtype):
    with jax.enable_x64(), warnings.catch_warnings(action="error"):
        args = [a.astype(dtype) for a in ARGS]
        jax.make_jaxpr(lambda: rewrites(LAYER.forward, *args, tune=True) and None)()
    (entry,) = json.loads(file.read_text())["entries"].values()
    assert len(entry["seconds"]) == 3 and min(entry["seconds"].values()) > 0


def test_a_form_that_disagrees_is_not_used(file, times, monkeypatch):
    run, calls = Executable.__call__, iter([0, 1, 0])
    monkeypatch.setattr(Executable, "__call__", lambda *args: run(*args) + next(calls))
    times += [3.0, 2.0]
    with pytest.warns(UserWarning, match="disagrees with 'original'"):
        assert rewrites(LAYER.forward, *ARGS, tune=True)
    assert len(next(iter(json.loads(file.read_text())["entries"].values()))["seconds"]) == 2


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"version": 1, "entr',
        b"\xff\x00\x01",
        b"[]",
        b'{"version": 2, "entries": {}}',
        b'{"version": 1, "entries": {"k": {"form": 3, "seconds": {}}}}',
    ],
)
def test_a_damaged_file_gives_a_warning_and_is_kept(file, times, content):
    file.parent.mkdir()
    file.write_bytes(content)
    times += [3.0, 2.0, 1.0]
    with pytest.warns(UserWarning, match=r"tuning\.json is not used, and is left as it is"):
        assert rewrites(LAYER.forward, *ARGS, tune=True) == rewrites(LAYER.forward, *ARGS, tune=True) != []
    assert file.read_bytes() == content


def test_a_file_of_version_1_opens_as_an_editor_saves_it(file):
    entry = {"form": "original", "seconds": {"original": 0.001}}
    file.parent.mkdir()
    file.write_text(json.dumps({"version": 1, "entries": {"old": entry}}, indent=1), "utf-8-sig", newline="\r\n")
    store.put("new", entry, None)
    assert store.lookup("old") == store.lookup("new") == entry


def test_concurrent_writers_lose_nothing_and_agree(file):
    def write(number):
        store.put(f"own {number}", {"form": "a", "seconds": {}}, None)
        return store.put("shared", {"form": str(number), "seconds": {}}, None)["form"]

    # Each call opens the lock anew, so threads exclude each other just as processes do.
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(write, range(32)))) == 1
    assert len(json.loads(file.read_text())["entries"]) == 33


def test_another_platform_falls_back_to_the_model(file):
    layer = Layer(1, (5,) * 4, (3,) * 4, (4, 4))
    with pytest.warns(UserWarning, match="cannot tune for cuda"):
        tuned = rewrites(layer.forward, *layer.shapes()[:2], platform="cuda", tune=True)
    assert tuned == rewrites(layer.forward, *layer.shapes()[:2], platform="cuda") and not file.exists()


HOST = """
import itertools, sys, jax, hlopass
from benchmarks.programs.layer import Layer
from hlopass.passes.lib.conv.search.tuning.module import Executable

host = int(sys.argv[2])
jax.config.update("jax_cpu_collectives_implementation", None)
address = sys.argv[1]
jax.distributed.initialize(address, 2, host, coordinator_bind_address=address, cluster_detection_method="deactivate")
count = itertools.count()
Executable.seconds = lambda *_: 1.0 if next(count) == host + 1 else 2.0
layer = Layer(2, (16, 14), (3, 3), (16, 16), groups=16)
with hlopass.enable(tune=True, strict=True):
    print(jax.jit(layer.forward).lower(*layer.shapes()[:2]).as_text())
"""


@pytest.mark.slow
def test_hosts_that_time_differently_make_the_same_module(tmp_path, pytestconfig, free_address):
    files = [tmp_path / f"{host}.json" for host in range(2)]
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", HOST, free_address, str(host)],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"HLOPASS_TUNING_FILE": str(file)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for host, file in enumerate(files)
    ]
    first, second = (host.communicate(timeout=200)[0].partition("module @")[2] for host in hosts)
    assert first == second != ""
    assert len({next(iter(json.loads(file.read_text())["entries"].values()))["form"] for file in files}) == 2


FOUR_D = Layer(1, (5,) * 4, (3,) * 4, (4, 4))


@pytest.mark.parametrize("error", [jax.errors.JaxRuntimeError, ValueError])
def test_a_device_without_the_memory_to_tune_gets_the_models_choice(file, monkeypatch, error):
    def full(*_):
        raise error("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(jax, "device_put", full)
    with pytest.warns(UserWarning, match="cannot tune on cpu, so the cost model chooses: RESOURCE_EXHAUSTED"):
        tuned = rewrites(FOUR_D.step, *FOUR_D.shapes(), tune=True)
    assert tuned == rewrites(FOUR_D.step, *FOUR_D.shapes()) and len(tuned) == 3 and not file.exists()


def test_a_form_that_only_another_host_has_gives_the_models_choice(monkeypatch):
    monkeypatch.setattr(timed, "_agree_across_hosts", lambda key, name: "a form of the future")
    with pytest.warns(UserWarning, match="another host of this job chose the form 'a form of the future'"):
        tuned = rewrites(FOUR_D.forward, *FOUR_D.shapes()[:2], tune=True)
    assert tuned == rewrites(FOUR_D.forward, *FOUR_D.shapes()[:2]) != []


def test_a_gpus_input_gradient_is_timed_with_its_reverse():
    layer, cuda = Layer(2, (8, 6), (4, 4), (3, 5), stride=2), target_for("cuda")
    output, gradient, _ = (module_text(task, cuda, None) for task in tasks_of(layer, "cuda"))
    assert "stablehlo.reverse" in gradient and "stablehlo.reverse" not in output


def test_the_keys_of_version_1_are_still_made(file, times):
    """The hashes are from a file that the first release wrote."""
    times += [3.0, 2.0, 1.0] * 3
    rewrites(LAYER.step, *LAYER.shapes(), tune=True)
    assert {key.split()[-1] for key in json.loads(file.read_text())["entries"]} == {
        "d88b4817de884dfa623267fb5c754204",
        "8fafedf8ee863d52f44488b6b409f0c6",
        "c36b0ba6c23569c2e0fecce5513603fd",
    }
