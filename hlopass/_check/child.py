"""Compile in another process, because XLA aborts on some modules and never finishes others.

The parent pickles a function and a list of jobs to the child's standard input. The child writes the result of each job
to a file as soon as it has it. If the child dies, the first job without a result is to blame, and a new child takes the
rest.
"""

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

# The child's program. Its arguments are the folder for the results, and then the parent's `sys.path`.
_COMMAND = "import sys; sys.path[:] = sys.argv[2:]; from hlopass._check.child import serve; serve(sys.argv[1])"
# The child prints this to standard error before each job, so that the parent can find the log of the job that crashed.
_JOB_MARKER = "hlopass: compiling"

_Result = TypeVar("_Result")


class ChildFailure(NamedTuple):
    """Why a job has no result."""

    message: str
    is_fatal: bool = False
    """Whether the job ended the child, by a crash or by running out of time. Otherwise it raised, or the child did not
    start.
    """


def run_in_child(
    work: Callable[[CompileJob], _Result],
    jobs: Iterable[CompileJob],
    environment: Mapping[str, str],
    max_seconds: int = 0,
) -> dict[CompileJob, _Result | ChildFailure]:
    """Return what `work` gives for each job in a child process, or a `ChildFailure`. Equal jobs run once.

    `work` and its results must be picklable. `environment` adds to this process's variables. A job that takes longer
    than `max_seconds` is ended, and 0 means no limit.
    """
    results: dict[CompileJob, _Result | ChildFailure] = {}
    pending = list(dict.fromkeys(jobs))
    while pending:
        with tempfile.TemporaryDirectory() as folder:
            child = subprocess.run(
                [sys.executable, "-c", _COMMAND, folder, *sys.path],
                input=pickle.dumps((work, pending, max_seconds)),
                capture_output=True,
                env={**os.environ, **environment},
            )
            results |= {pending[int(file.name)]: pickle.loads(file.read_bytes()) for file in Path(folder).iterdir()}
        pending = [job for job in pending if job not in results]
        startup_log, *job_logs = child.stderr.decode(errors="replace").split(_JOB_MARKER)
        if not job_logs:
            last_line = startup_log.strip().split("\n")[-1]
            cause = last_line or describe_crash(child.returncode)
            return results | dict.fromkeys(pending, ChildFailure(f"a second process did not start: {cause}"))
        # The first job without a result ended the child. A new child takes the others.
        if pending and child.returncode == -signal.SIGALRM:
            results[pending.pop(0)] = ChildFailure(f"XLA did not finish compiling in {max_seconds} s", is_fatal=True)
        elif pending:
            results[pending.pop(0)] = ChildFailure(
                f"XLA {describe_crash(child.returncode, job_logs[-1])}", is_fatal=True
            )
    return results


def serve(folder: str) -> None:
    """Run the jobs on standard input, and write each result to a file in `folder` that is named by the job's index.

    This is the main function of the child.
    """
    work, jobs, max_seconds = pickle.load(sys.stdin.buffer)
    jax.config.update("jax_num_cpu_devices", max(job.device_count for job in jobs))
    if all(job.platform == "cpu" for job in jobs):
        jax.config.update("jax_platforms", "cpu")
    # `TARGET` is the name of the custom call by which a module runs a generated kernel.
    if any(TARGET.encode() in job.bytecode for job in jobs):
        loading.ensure_registered()
    for index, job in enumerate(jobs):
        print(_JOB_MARKER, file=sys.stderr, flush=True)
        # The default action of the alarm ends the process, even while XLA holds the interpreter.
        signal.alarm(max_seconds)
        try:
            result = work(job)
        except Exception as error:
            result = ChildFailure(summarize_error(error))
        signal.alarm(0)
        Path(folder, str(index)).write_bytes(pickle.dumps(result))
    # Skip the interpreter's clean-up, in which XLA may crash.
    os._exit(0)
