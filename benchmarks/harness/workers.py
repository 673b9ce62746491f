"""Running jobs in another process, which can be killed when it runs out of time and replaced when XLA aborts it."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from hlopass._diagnostics import describe_crash, summarize_error


class JobFailed(Exception):
    """A job raised an exception, or its process died. The message is the cause."""


class OutOfTime(JobFailed):
    """A job did not finish in the time that it was given."""


class Worker:
    """A process that runs one job after another.

    After any failure the next job gets a new process, since an error on a GPU would also fail all later jobs.
    """

    def __init__(self) -> None:
        self._process: Any = None

    def run(self, job: Callable[[], Any], seconds: float | None) -> Any:
        """Run `job`, which must pickle, and return its result. Raise `JobFailed` if it fails or takes over
        `seconds`.
        """
        if self._process is None:
            self._start()
        logged = self._log.stat().st_size
        try:
            self._pipe.send(job)
            if not self._pipe.poll(seconds):
                raise OutOfTime(f"ran out of time after {seconds:.0f} s")
            if isinstance(result := self._pipe.recv(), JobFailed):
                raise result
        except (EOFError, ConnectionError):
            self._process.join()
            cause = describe_crash(self._process.exitcode, self._log.read_bytes()[logged:].decode(errors="replace"))
            self.close()
            raise JobFailed(cause) from None
        except BaseException:
            self.close()
            raise
        return result

    def close(self) -> None:
        """Kill the process, and wait until it has released its device. A TPU serves only one process at a time."""
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._folder.cleanup()
            self._process = None

    def _start(self) -> None:
        """Start the process, with a pipe for jobs and results, and a file for its standard error."""
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._log.touch()
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, self._log), daemon=True)
        self._process.start()
        far_end.close()


def _serve(pipe: Connection, log: Path) -> None:
    """Run the jobs that come through the pipe. This is the worker's main function, and it ends when its parent does."""

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    with contextlib.suppress(EOFError):
        while True:
            job = pipe.recv()
            try:
                result = job()
            except Exception as error:
                result = JobFailed(f"{type(error).__name__}: {summarize_error(error)}")
            pipe.send(result)
