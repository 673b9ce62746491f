"""MLIR crashes or hangs on some damaged bytecode and some odd modules. A child process turns that into an error."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator

from hlopass._diagnostics import InputError, SourcePosition, describe_crash

_CHILD = "hlopass-opt"
_SET_PARENT_DEATH_SIGNAL = 1


def run_isolated(job: Callable[[], int], file: str) -> int:
    """The exit status that `job` returns. Call this before any thread has work: a forked child has only one."""
    if sys.platform != "linux":
        return job()
    # `multiprocessing` closes the child's `sys.stdin`, but not the descriptor under a second one.
    stdin, parent = os.dup(0), os.getpid()

    def child() -> None:
        # It dies with a parent that is killed, and never writes the output after the command has ended.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        if os.getppid() != parent:
            sys.exit(1)
        # A closed pipe or an interrupt ends a command silently.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        with open(stdin) as sys.stdin:
            sys.exit(job())

    process = multiprocessing.get_context("fork").Process(target=child, name=_CHILD)
    process.start()
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    signal.signal(signal.SIGINT, lambda *_: process.terminate())
    process.join()
    status = process.exitcode or 0
    if -status in (signal.SIGPIPE, signal.SIGINT, signal.SIGTERM):
        return 128 - status
    if status == -signal.SIGPROF:
        raise InputError.at(SourcePosition(file), "the bytecode is damaged: reading it does not end")
    if status < 0:
        raise InputError.at(SourcePosition(file), f"MLIR {describe_crash(status)} on this input, which may be damaged")
    return status


@contextlib.contextmanager
def reading_deadline(source: str | bytes) -> Iterator[None]:
    """Ends the child if it spends far longer on bytecode than any sound file of that size takes."""
    if isinstance(source, str) or multiprocessing.current_process().name != _CHILD:
        yield
        return
    signal.setitimer(signal.ITIMER_PROF, 2 + 20 * len(source) / 2**20)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
