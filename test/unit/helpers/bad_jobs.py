"""Jobs for the accelerator benchmark's workers, which import them by name."""

import os
import sys
import threading

from benchmarks.gpu.measures import Accuracy, JobResult


def right():
    return JobResult(0.002, 0.1, Accuracy(0.0))


def hanging():
    threading.Event().wait()


def aborting():
    print("F0101 00:00:00.000000 1 conv.cc:7] Check failed: rank <= 3", file=sys.stderr, flush=True)
    os.abort()


def raising():
    raise MemoryError("no room for 3 GiB")
