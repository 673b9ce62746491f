"""Run the work of `hlopass-opt` in a child process, so that a crash or a hang becomes an error message.

MLIR crashes or hangs on some damaged bytecode and on some odd modules. The child is a fork, so it need not import JAX
again. On systems other than Linux there is no child.
"""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator

from hlopass._diagnostics import InputError, SourcePosition, describe_crash

_CHILD_NAME = "hlopass-opt"
# Linux's `PR_SET_PDEATHSIG`, for `prctl`.
_SET_PARENT_DEATH_SIGNAL = 1


def run_isolated(job: Callable[[], int], file: str) -> int:
    """Run `job` in a forked child, and return the exit status that it returns.

    If the child crashes, this raises an `InputError` about `file`. Call it before any other thread has work, because a
    fork keeps only the calling thread.
    """
    if sys.platform != "linux":
        return job()
    # `multiprocessing` closes the child's `sys.stdin`, but not a duplicate of its descriptor.
    stdin = os.dup(0)
    parent = os.getpid()

    def child() -> None:
        # The child dies with a parent that is killed, so it never writes the output after the command has ended.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        # The parent may have died before that request was made.
        if os.getppid() != parent:
            sys.exit(1)
        # A closed pipe or an interrupt ends a command silently.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        with open(stdin) as sys.stdin:
            sys.exit(job())

    process = multiprocessing.get_context("fork").Process(target=child, name=_CHILD_NAME)
    process.start()
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    signal.signal(signal.SIGINT, lambda *_: process.terminate())
    process.join()
    # The status is -n if the signal n ended the child.
    status = process.exitcode or 0
    if -status in (signal.SIGPIPE, signal.SIGINT, signal.SIGTERM):
        # A shell reports death by signal n as 128 + n.
        return 128 - status
    if status == -signal.SIGPROF:
        # The timer of `reading_deadline` ran out.
        raise InputError.at(SourcePosition(file), "the bytecode is damaged: reading it does not end")
    if status < 0:
        raise InputError.at(SourcePosition(file), f"MLIR {describe_crash(status)} on this input, which may be damaged")
    return status


@contextlib.contextmanager
def reading_deadline(source: str | bytes) -> Iterator[None]:
    """End the child by `SIGPROF` if the block spends far longer on bytecode than a sound file of that size takes.

    This does nothing for text, or outside the child.
    """
    if isinstance(source, str) or multiprocessing.current_process().name != _CHILD_NAME:
        yield
        return
    # The limit is in CPU time, so that a busy machine does not reach it: 2 s, and 20 s for each MiB.
    signal.setitimer(signal.ITIMER_PROF, 2 + 20 * len(source) / 2**20)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
