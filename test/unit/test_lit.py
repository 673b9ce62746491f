"""Runs lit on each file of test/lit."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import warm_opt

ROOT = Path(__file__).parents[1] / "lit"


@pytest.fixture(scope="module")
def warm_command():
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as folder:
        words = [warm_opt.__file__, f"{folder}/opt"]
        with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE) as server:
            assert server.stdout.readline()
            yield shlex.join([sys.executable, "-S", *words])
            server.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(str(path.relative_to(ROOT)) for path in ROOT.rglob("*.mlir")))
def test_lit(name, command, warm_command):
    parameters = [] if name == "hlopass-opt.mlir" else [f"--param=opt={warm_command}"]
    result = command("lit", "--verbose", *parameters, ROOT / name)
    if result.status != 0 or "PASS: " not in result.text:
        pytest.fail(result.text + result.errors, pytrace=False)
