"""Find the modules that this process must not compile, by compiling each in a child process first.

A failed check inside XLA aborts the process, which no `except` can catch. `check` is meant to report exactly such
programs, so it must survive them.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from hlopass._check.child import ChildFailure, run_in_child
from hlopass._check.execute import CompileJob

# This process already holds most of a GPU's memory, so the child must not reserve any.
_ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}


def find_crashes(jobs: Sequence[CompileJob], suspects: Collection[CompileJob] = ()) -> dict[CompileJob, str]:
    """Return the jobs that kill the process that compiles them, each with the cause.

    A trial that raises an exception proves nothing, because the child may lack the device or its memory. That is enough
    to rule out one of the `suspects`, the jobs that are likely to abort. Any other job is allowed, and if the error was
    its own, it meets it again in this process.
    """
    crashes = {}
    for job, result in run_in_child(_compile, jobs, _ENVIRONMENT).items():
        if isinstance(result, ChildFailure) and result.is_fatal:
            crashes[job] = result.message
        elif isinstance(result, ChildFailure) and job in suspects:
            crashes[job] = f"not run, as XLA may abort on it, and a trial in another process failed: {result.message}"
    return crashes


def _compile(job: CompileJob) -> None:
    """Compile a job in the child, and drop the executable, which cannot be pickled."""
    job.compile()
