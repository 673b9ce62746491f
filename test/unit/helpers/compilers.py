"""Helpers for tests that compile for a device that the machine lacks, such as `"h100"`."""

import contextlib

import jax
import pytest

import hlopass
from hlopass._check.child import ChildFailure
from hlopass._check.devices import DEVICES
from hlopass._check.execute import CompileJob


def needs(device):
    """Return a mark that skips a test if the compiler for `device` is not installed."""
    reason = DEVICES[device].why_missing
    return pytest.mark.skipif(reason is not None, reason=str(reason))


def job(device, fn, *args, **options):
    """Lower `fn(*args)` for the device, and return the `CompileJob`. hlopass is on only if there are options."""
    platform = DEVICES[device].platform
    with hlopass.enable(**options) if options else contextlib.nullcontext(), jax.enable_x64(_needs_x64(args)):
        traced = (fn if hasattr(fn, "trace") else jax.jit(fn)).trace(*args)
        return CompileJob.from_module(traced.lower(lowering_platforms=(platform,)).compiler_ir(), platform)


def compiled(device, jobs):
    """Compile a dict of jobs, and return a dict with the `CompiledStats` or the `ChildFailure` of each."""
    results = DEVICES[device].compile(jobs.values())
    return {name: results[job] for name, job in jobs.items()}


def stock_and_ours(device, programs, **options):
    """Compile a dict of `(function, *arguments)` without and with hlopass, and return a dict of pairs of
    `CompiledStats`.

    Every program must compile with hlopass. The first of a pair is None where stock's does not compile.
    """
    stock = compiled(device, {name: job(device, *program) for name, program in programs.items()})
    ours = compiled(device, {name: job(device, *program, strict=True, **options) for name, program in programs.items()})
    assert not {name: result for name, result in ours.items() if isinstance(result, ChildFailure)}
    return {name: (None if isinstance(stock[name], ChildFailure) else stock[name], ours[name]) for name in programs}


def _needs_x64(args):
    """Return whether an argument has a 64-bit dtype, which JAX would otherwise narrow."""
    return any(str(leaf.dtype) in ("float64", "int64", "complex128") for leaf in jax.tree.leaves(args))
