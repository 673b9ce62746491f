"""Compiling in another process, because XLA aborts on some modules and never finishes others."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax

from hlopass._check.execute import CompileJob
from hlopass._diagnostics import describe_crash, summarize_error
from hlopass.passes.lib.cpu.runtime import loading
from hlopass.passes.lib.cpu.runtime.description import TARGET

_COMMAND = "import sys; sys.path[:] = sys.argv[2:]; from hlopass._check.child import serve; serve(sys.argv[1])"
_STARTING = "hlopass: compiling"

_Result = TypeVar("_Result")


class ChildFailure(NamedTuple):
    message: str
    is_fatal: bool = False
    """Whether the job ended the process. Otherwise it raised, or the process never came to it."""


def run_in_child(
    work: Callable[[CompileJob], _Result],
    jobs: Iterable[CompileJob],
    environment: Mapping[str, str],
    most_seconds: int = 0,
) -> dict[CompileJob, _Result | ChildFailure]:
    """What `work`, which must pickle, gives for each job. With `most_seconds`, one that takes longer is ended."""
    found: dict[CompileJob, _Result | ChildFailure] = {}
    pending = list(dict.fromkeys(jobs))
    while pending:
        with tempfile.TemporaryDirectory() as folder:
            child = subprocess.run(
                [sys.executable, "-c", _COMMAND, folder, *sys.path],
                input=pickle.dumps((work, pending, most_seconds)),
                capture_output=True,
                env={**os.environ, **environment},
            )
            found |= {pending[int(file.name)]: pickle.loads(file.read_bytes()) for file in Path(folder).iterdir()}
        pending = [job for job in pending if job not in found]
        before, *logs = child.stderr.decode(errors="replace").split(_STARTING)
        if not logs:
            cause = before.strip().rpartition("\n")[2] or describe_crash(child.returncode)
            return found | dict.fromkeys(pending, ChildFailure(f"a second process did not start: {cause}"))
        if pending and child.returncode == -signal.SIGALRM:
            found[pending.pop(0)] = ChildFailure(f"XLA did not finish compiling in {most_seconds} s", True)
        elif pending:
            found[pending.pop(0)] = ChildFailure(f"XLA {describe_crash(child.returncode, logs[-1])}", True)
    return found


def serve(folder: str) -> None:
    work, jobs, most_seconds = pickle.load(sys.stdin.buffer)
    jax.config.update("jax_num_cpu_devices", max(job.device_count for job in jobs))
    if all(job.platform == "cpu" for job in jobs):
        jax.config.update("jax_platforms", "cpu")
    if any(TARGET.encode() in job.bytecode for job in jobs):
        loading.start()
    for number, job in enumerate(jobs):
        print(_STARTING, file=sys.stderr, flush=True)
        signal.alarm(most_seconds)
        try:
            result = work(job)
        except Exception as error:
            result = ChildFailure(summarize_error(error))
        signal.alarm(0)
        Path(folder, str(number)).write_bytes(pickle.dumps(result))
    # XLA may crash at exit.
    os._exit(0)
