"""Set up all unit tests to run on eight simulated CPU devices, and define the fixtures that they share."""

import io
import math
import os
import socket
import subprocess
import sys
import sysconfig
from typing import NamedTuple

import jax
import pytest

# The developer's own settings must not change what a test does.
os.environ.pop("HLOPASS_OPTIONS", None)
os.environ["JAX_PLATFORMS"] = "cpu"
# With this set, each child process would compile hlopass's sources to bytecode again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# The environment's commands are found even if it was not activated.
os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)


class CommandResult(NamedTuple):
    """The exit status, the standard output and the standard error of a command."""

    status: int
    output: bytes
    errors: str

    @property
    def text(self):
        """The standard output as a string."""
        return self.output.decode()


@pytest.fixture
def opt(capfdbinary, monkeypatch, tmp_path):
    """Return a function that runs `hlopass-opt` in `tmp_path`. It stays in this process, to save a second of
    start-up.
    """
    from hlopass._opt.driver import run_command

    monkeypatch.chdir(tmp_path)

    def run(*words, stdin=""):
        data = stdin.encode() if isinstance(stdin, str) else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        try:
            status = run_command([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        output, errors = capfdbinary.readouterr()
        return CommandResult(status, output, errors.decode())

    return run


@pytest.fixture
def command(tmp_path):
    """Return a function that runs a command as a child process in `tmp_path`. Its keywords are environment
    variables.
    """

    def run(*words, **environment):
        words = [str(word) for word in words]
        done = subprocess.run(words, capture_output=True, cwd=tmp_path, env=os.environ | environment, input=b"")
        return CommandResult(done.returncode, done.stdout, done.stderr.decode())

    return run


@pytest.fixture(autouse=True)
def explain_compiles_nothing(monkeypatch):
    """Spare each `explain` of a sharded program a child process. The tests of whole fields override this."""
    monkeypatch.setattr("hlopass._explain._whole_fields_on_cpu", lambda *_: None)


@pytest.fixture
def quick_compiles():
    """Stop LLVM from optimising XLA's loops, which saves a quarter of the time of a test that compiles many
    programs.
    """
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def free_address(monkeypatch):
    """Return an unused address on the loopback interface, for the coordinator of `jax.distributed`."""
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):  # gRPC would go through one even to loopback.
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def every_rewrite_pays(monkeypatch):
    """Make the profitability check accept each op's first proposal, so that a test of values depends on no cost
    model.
    """
    from hlopass.passes.lib.cpu import profitability

    monkeypatch.setattr(profitability.Profitability, "is_negligible", lambda *_: False)
    monkeypatch.setattr(profitability.Profitability, "refusal", lambda *_: None)
    monkeypatch.setattr(profitability, "_CLEAR_SHARE", -math.inf)
