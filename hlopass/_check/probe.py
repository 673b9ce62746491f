"""Finding out, in another process, whether XLA aborts when it compiles a module."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence

import jax

from hlopass._check.execute import Job
from hlopass._diagnostics import describe_crash

_COMMAND = "import sys; sys.path[:] = sys.argv[1:]; from hlopass._check.probe import serve; serve()"
_STARTING = "hlopass: compiling"


def crashes(jobs: Sequence[Job]) -> dict[Job, str]:
    """The jobs that kill the process that compiles them, each with the cause."""
    found = {}
    pending = list(dict.fromkeys(jobs))
    # This process already holds most of a GPU's memory.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    while pending:
        command = [sys.executable, "-c", _COMMAND, *sys.path]
        child = subprocess.run(command, input=pickle.dumps(pending), capture_output=True, env=environment)
        _, *logs = child.stderr.decode(errors="replace").split(_STARTING)
        if child.returncode == 0 or not logs:
            break
        found[pending[len(logs) - 1]] = f"XLA {describe_crash(child.returncode, logs[-1])}"
        pending = pending[len(logs) :]
    return found


def serve() -> None:
    jobs: list[Job] = pickle.load(sys.stdin.buffer)
    jax.config.update("jax_num_cpu_devices", max(job.device_count for job in jobs))
    if all(job.platform == "cpu" for job in jobs):
        jax.config.update("jax_platforms", "cpu")
    for job in jobs:
        print(_STARTING, file=sys.stderr, flush=True)
        # An error that can be caught is harmless, and the parent will meet it itself.
        with contextlib.suppress(Exception):
            job.compile()
    # A crash at exit would be blamed on the last job.
    os._exit(0)
