"""Finding out which modules this process must not compile."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from hlopass._check.child import ChildFailure, run_in_child
from hlopass._check.execute import CompileJob

# This process already holds most of a GPU's memory.
_ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}


def find_crashes(jobs: Sequence[CompileJob], suspects: Collection[CompileJob] = ()) -> dict[CompileJob, str]:
    """The jobs that kill the process that compiles them, each with the cause.

    A trial that raises proves nothing, as the child may lack the device or its memory. That is enough to rule out
    one of the `suspects`. Any other job meets its error again in this process, if it is the job's own.
    """
    found = {}
    for job, result in run_in_child(_compile, jobs, _ENVIRONMENT).items():
        if isinstance(result, ChildFailure) and result.is_fatal:
            found[job] = result.message
        elif isinstance(result, ChildFailure) and job in suspects:
            found[job] = f"not run, as XLA may abort on it, and a trial in another process failed: {result.message}"
    return found


def _compile(job: CompileJob) -> None:
    job.compile()
